"""How an option is declared. Its name is then a flag and a recipe key."""

from dataclasses import field
from typing import Any


def option(default: Any, help: str, *, harmless: bool = False, within: str = "") -> Any:
    """`harmless` options may differ on resume. `within` is an interval, such as "[0, 1)"."""
    metadata = {"help": help, "harmless": harmless, "within": within}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)
