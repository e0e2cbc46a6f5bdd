"""Finding the fields of a record, and reading their values."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from relora.data.files.readers import MAX_NESTING, MAX_RECORD_CHARACTERS, TOO_DEEP, TOO_LARGE
from relora.data.options import DataOptions
from relora.util.errors import UserError, did_you_mean

CONVERSATIONS = ("messages", "conversations", "conversation")
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call", "tool_use"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython"], "tool"),
    **dict.fromkeys(["function_response", "tool_response", "tool_result"], "tool"),
}
_PROMPTS = ("instruction", "prompt", "question", "input")
_RESPONSES = ("output", "completion", "response", "answer")
# Booleans, as JSON, databases and spreadsheets in several languages write them.
_SWITCHES = {
    **dict.fromkeys(["true", "t", "yes", "y", "on", "wahr", "vrai", "verdadero"], True),
    **dict.fromkeys(["false", "f", "no", "n", "off", "falsch", "faux", "falso"], False),
}
# A list of turns, as a table's cell holds it.
_LIST_IN_TEXT = re.compile(
    r"""\s*\[\s*\{(?=[^{}]*?["'](role|from|content|value)["']\s*:).*\}\s*\]\s*""", re.DOTALL
)


class Fields(dict[str, Any]):
    """A record's values by their snake_case names. It tracks which fields `take` has read."""

    def __init__(self, raw: dict[str, Any], ignored: Iterable[str] = ()) -> None:
        super().__init__((field_name(name), value) for name, value in raw.items())
        for name in ignored:
            self.pop(field_name(name), None)
        self.used: set[str] = set()

    def take(self, name: str) -> Any:
        self.used.add(name)
        return self.get(name)

    def is_unused(self, name: str) -> bool:
        return name not in self.used and is_filled(self.get(name))

    def unused(self) -> list[str]:
        return list(filter(self.is_unused, self))


def is_filled(value: Any) -> bool:
    """False for a blank value, which is how tables and Arrow represent an absent field."""
    return value not in (None, "", [], "[]") and value == value


def columns_of(raw: dict[str, Any], options: DataOptions) -> tuple[str, ...]:
    """Return the column that holds the whole record, or the prompt and response columns.

    A table may mix record formats, so columns that are blank in this record may be passed over.
    """
    columns = _choose_columns(tuple(raw), options)
    filled = tuple(name for name, value in raw.items() if is_filled(value))
    if set(columns) <= set(filled) or not names_suffice(filled, options):
        return columns
    other = _choose_columns(filled, options)
    return other if len(other) == 2 or set(columns).isdisjoint(filled) else columns


def names_suffice(names: tuple[str, ...], options: DataOptions) -> bool:
    try:
        _choose_columns(names, options)
    except UserError:
        return False
    return True


@lru_cache(maxsize=256)
def field_name(name: str) -> str:
    """Convert a name with capitals, spaces, hyphens or camelCase to snake_case."""
    return re.sub(r"[\s-]+|(?<=[a-z]{2})(?=[A-Z][a-z]{2})", "_", name.strip()).lower()


def _choose_columns(names: tuple[str, ...], options: DataOptions) -> tuple[str, ...]:
    return _columns(names, options.text_column, options.prompt_column, options.response_column)


@lru_cache(maxsize=256)
def _columns(
    names: tuple[str, ...], text: str | None, prompt: str | None, response: str | None
) -> tuple[str, ...]:
    listed = ", ".join(name.strip()[:40] for name in names[:20]) or "none"

    def find(flag: str | None, usual: tuple[str, ...] = ()) -> str | None:
        for wanted in [flag] if flag else usual:
            matches = [name for name in names if field_name(name) == field_name(wanted)]
            if flag and flag in names and [m.strip() for m in matches].count(flag) == 1:
                return flag
            if len(matches) > 1:
                raise UserError(f"several columns are called {wanted}. Rename all but one.")
            if matches:
                return matches[0]
        if flag:
            raise UserError(f"no column {flag} among: {listed}.{did_you_mean(flag, names)}")
        return None

    wants_pair = prompt or response
    if not wants_pair and (column := find(text, ("input_ids", *CONVERSATIONS))):
        return (column,)
    asked = find(prompt, _PROMPTS)
    answered = find(response, _RESPONSES)
    if asked and answered and asked != answered:
        return asked, answered
    if not wants_pair and (column := find(None, ("text",))):
        return (column,)
    asked = asked or find(None, ("query",))
    answered = answered or find(None, ("chosen",))
    if asked and answered and asked != answered:
        return asked, answered
    if answered and not response and field_name(answered) == "chosen":
        return (answered,)
    raise UserError(
        f"cannot tell what to train on from the columns: {listed}. Add the missing field, or "
        "give --text_column, or --prompt_column and --response_column."
    )


def check_nesting(record: dict[str, Any]) -> None:
    level: list[Any] = [record]
    for _ in range(MAX_NESTING):
        inner = (v for item in level for v in (item.values() if isinstance(item, dict) else item))
        level = [value for value in inner if isinstance(value, dict | list)]
        if not level:
            return
    raise UserError(TOO_DEEP)


def as_text(value: Any, name: str) -> str:
    if value is None or value != value:  # pandas writes NaN for a missing value
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise UserError(f"{name} must be text, not {value!r:.40}.")
    if len(value) > MAX_RECORD_CHARACTERS:
        raise UserError(TOO_LARGE)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = ascii(value[error.start])
        raise UserError(f"{name} holds half a character, {half}. Remove it.") from None
    return value


def as_switch(value: Any) -> bool | None:
    """Return the boolean that a value spells, such as "yes" or 0, or None for any other value."""
    if isinstance(value, str):
        word = value.strip().lower()
        if not re.fullmatch(r"[01]([.,]0+)?", word):
            return _SWITCHES.get(word)
        return word.startswith("1")
    return bool(value) if value in (0, 1) else None


def as_list(value: Any, name: str) -> list[Any]:
    """Return the value as a list. Tables and many exports store lists as JSON strings."""
    value = decoded(value) or []
    if not isinstance(value, list):
        raise UserError(f"{name} must be a JSON list, not {value!r:.40}.")
    return value


def decoded(value: Any) -> Any:
    """Parse a string of JSON, or a Python literal as pandas writes it. Return others unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if value.startswith(("[{'", "[['", '[["', "{'")):
                return ast.literal_eval(value)
        return value
    except RecursionError:
        raise UserError(TOO_DEEP) from None


def turns_if_any(value: Any, name: str) -> Any:
    """Parse a string that holds a list of turns. Return any other value unchanged."""
    if not isinstance(value, str) or not _LIST_IN_TEXT.fullmatch(value):
        return value
    found = decoded(value)
    if isinstance(found, str) and re.search("'(role|from)': '(user|human|assistant|gpt)'", found):
        raise UserError(f"{name} holds turns that are not valid JSON. Write it with json.dumps.")
    are_turns = isinstance(found, list) and all(
        isinstance(turn, dict) and str(turn.get("role") or turn.get("from")).lower() in ROLES
        for turn in found
    )
    return found if are_turns else value


def without_nulls(value: Any) -> Any:
    """Remove null values. Arrow adds them so that all objects in a column have the same keys."""
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(without_nulls, value))
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return value
