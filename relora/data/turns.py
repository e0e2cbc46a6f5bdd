"""One turn of a conversation, from any of the ways in which tools write it."""

from dataclasses import dataclass
from typing import Any

from relora.data.fields import ROLES, as_list, as_text, decoded, is_filled, plain_name
from relora.errors import UserError

REASONING = ("reasoning_content", "thinking", "reasoning")
MEDIA = "warning:{count} record(s) have images, sound or video. Only their text is trained on."
_WEIGHTED = "warning:{count} record(s) have weights other than 0 and 1, which are taken as 1."
_MARKS = ("weight", "loss", "train", "training", "loss_weight", "loss_scale")


@dataclass
class Turn:
    message: dict[str, Any]  # as chat templates take it
    is_trained: bool
    untrained: list[tuple[int, int]]  # parts of its content


def read_turn(turn: Any, notes: set[str]) -> Turn:
    items = turn.items() if isinstance(turn, dict) else []
    message = {plain_name(key): value for key, value in items if value not in (None, [])}
    speaker = str(message.pop("from", None) or message.get("role")).strip().lower()
    # Arrow leaves out a content that is null.
    has_body = message.keys() & {"content", "value", "tool_calls", *REASONING}
    if speaker not in ROLES or (not has_body and message.keys() - {"role", "name", *_MARKS}):
        raise UserError(
            "a turn needs role and content, or from and value, and a role among "
            f"{', '.join(ROLES)}; this one is {turn!r:.80}."
        )
    content = message.pop("value", message.get("content"))
    untrained: list[tuple[int, int]] = []
    if speaker in ("function_call", "tool_call") and content:
        calls = decoded(content)
        message["tool_calls"], content = calls if isinstance(calls, list) else [calls], ""
    elif isinstance(content, list):
        content, untrained = _join_parts(content, message, notes)
    if "tool_calls" in message:
        calls = as_list(message["tool_calls"], "tool_calls")
        message["tool_calls"] = [_tool_call(call) for call in calls]
    message |= {"role": ROLES[speaker], "content": as_text(content, "a turn's content")}
    is_all_marked = sum(end - start for start, end in untrained) == len(message["content"])
    has_text = message["content"].strip() and not is_all_marked
    is_response = message["role"] == "assistant" and (has_text or "tool_calls" in message)
    return Turn(message, bool(is_response) and _is_learned(message, notes), untrained)


def is_false(value: Any) -> bool:
    return value is False or (isinstance(value, str) and value.strip().lower() == "false")


def is_zero(value: Any, notes: set[str]) -> bool:
    """Of a loss weight, which a table holds as text."""
    number = decoded(value)
    if isinstance(number, int | float) and number == number and number not in (0, 1):
        notes.add(_WEIGHTED)
    return number == 0 or is_false(value)


def _is_learned(marked: dict[str, Any], notes: set[str]) -> bool:
    return not any(is_zero(marked[name], notes) for name in _MARKS if name in marked)


def _join_parts(
    parts: list[Any], message: dict[str, Any], notes: set[str]
) -> tuple[str, list[tuple[int, int]]]:
    content, untrained = "", []
    for part in ({"text": part} if isinstance(part, str) else part for part in parts):
        if not isinstance(part, dict):
            raise UserError(f"a turn has a part that is not text: {part!r:.40}.")
        kind = str(part.get("type") or "text")
        text = next((part[k] for k in ("text", "value", kind) if is_filled(part.get(k))), "")
        if any(medium in kind for medium in ("image", "audio", "video")):
            notes.add(MEDIA)
        elif kind in REASONING:
            message[REASONING[0]] = message.get(REASONING[0], "") + as_text(text, "reasoning")
        elif kind == "tool_call":
            message["tool_calls"] = [*message.get("tool_calls", []), decoded(text)]
        elif "text" in kind and (text or part.keys() <= {"type", "text", "value", *_MARKS}):
            start, content = len(content), content + as_text(text, "a turn")
            if not _is_learned(part, notes):
                untrained.append((start, len(content)))
        else:
            raise UserError(f"a turn has a part that is not text: {part!r:.60}.")
    return content, untrained


def _tool_call(call: Any) -> dict[str, Any]:
    """A call in the shape that chat templates expect, with its arguments decoded."""
    outer = call if isinstance(call, dict) and "function" in call else {"function": call}
    function = outer["function"]
    if not isinstance(function, dict) or "name" not in function:
        raise UserError(f"a tool call must be JSON with a name and arguments, not {call!r:.60}.")
    arguments = decoded(function.get("arguments") or {})
    return {**outer, "type": "function", "function": {**function, "arguments": arguments}}
