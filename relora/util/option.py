"""How an option is declared. Its name is then a flag and a recipe key."""

from dataclasses import field
from typing import Any


def option(default: Any, help: str, *, harmless: bool = False, within: str = "") -> Any:
    """Declare an option as a dataclass field.

    A `harmless` option may change on resume. `within` is the allowed range, such as "[0, 1)".
    """
    metadata = {"help": help, "harmless": harmless, "within": within}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)
