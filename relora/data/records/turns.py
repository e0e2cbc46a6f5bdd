"""Reading a conversation's turns from the formats that different tools write."""

import re
from dataclasses import dataclass
from typing import Any

from relora.data.options import DataOptions
from relora.data.records.do_not_learn import is_mark, says_to_learn, unused_fields
from relora.data.records.fields import (
    ROLES,
    Fields,
    as_list,
    as_switch,
    as_text,
    decoded,
    field_name,
)
from relora.util.errors import UserError

REASONING = ("reasoning_content", "thinking", "reasoning")  # as chat templates call it
_THOUGHTS = (
    *REASONING,
    *("think", "thought", "thoughts", "chain_of_thought", "cot", "complex_cot"),
    *("reasoning_text", "reasoning_trace", "reasoning_steps"),
    *("reasoning_details", "thinking_blocks"),
)
_BODIES = ("value", "content", "refusal")
_CALLS = ("tool_calls", "tool_call", "function_calls", "function_call", "tool_use")
_ARGUMENTS = ("arguments", "args", "input", "parameters")
# Where the prompt ended in <think>, as DeepSeek-R1's does, a response has only the closing tag.
_INLINE_REASONING = re.compile(
    r"\s*<think>(.*?)</think>\s*|((?:(?!<think>).)*?)\n</think>\n\s*", re.DOTALL
)
_MEDIA = re.compile(r"(input_)?(image|audio|video)s?(_(url|path|file)s?)?")


@dataclass
class Turn:
    message: dict[str, Any]  # as chat templates take it
    is_trained: bool
    untrained: list[tuple[int, int]]  # character ranges of the content that get no loss


def role_of(turn: Any) -> str | None:
    return ROLES.get(_speaker(Fields(turn))) if isinstance(turn, dict) else None


def read_turns(raw: list[Any], options: DataOptions) -> list[Turn]:
    turns: list[Turn] = []
    for item in raw:
        if not isinstance(item, dict):
            raise _not_a_turn(item)
        for fields in _split_off_results(Fields(item, options.ignore_fields), options):
            turn = _read_turn(fields, options)
            if options.drop_system_messages and turn.message["role"] == "system":
                continue
            if turns and turn.is_trained and _only_reasons(turns[-1]):
                # As a turn of its own, reasoning would teach the model to stop before it answers.
                earlier = _take_thoughts(Fields(turns.pop().message))
                _set_reasoning(turn.message, earlier + _take_thoughts(Fields(turn.message)))
            turns.append(turn)
    return turns


def add_to_response(turns: list[Any], record: Fields) -> list[Any]:
    """Move the reasoning and tool calls in a record's top-level fields into its last response."""
    thoughts, calls = _take_thoughts(record), _take_calls(record)
    if not (thoughts or calls):
        return turns
    if not turns or role_of(turns[-1]) != "assistant":
        turns = [*turns, {"role": "assistant"}]
    last = Fields(turns[-1])
    # Many datasets repeat in a column what the response already holds.
    content = str(last.get("content") or last.get("value"))
    thoughts = [thought for thought in thoughts if thought.strip() not in content]
    _set_reasoning(last, _take_thoughts(last) + thoughts)
    own = _take_calls(last)
    last["tool_calls"] = own + [call for call in calls if call not in own]
    return [*turns[:-1], last]


def split_inline_reasoning(content: str) -> tuple[str | None, str]:
    """Split a response into its leading <think> reasoning (None if absent) and its answer."""
    found = _INLINE_REASONING.match(content) if "</think>" in content else None
    return (
        ((found[1] or found[2] or "").strip(), content[found.end() :]) if found else (None, content)
    )


def has_reasoning(message: dict[str, Any]) -> bool:
    in_field = any(isinstance(message.get(key), str) for key in REASONING)
    return in_field or split_inline_reasoning(message["content"])[0] is not None


def refuse_media(names: list[str]) -> None:
    for name in filter(_MEDIA.fullmatch, names):
        raise UserError(
            f"this record has {name}, but only text can be trained on. Remove such records, or "
            f"give --ignore_fields {name} if their responses make sense without it."
        )


def _speaker(turn: Fields) -> str:
    return str(turn.take("from") or turn.take("role")).strip().lower()


def _not_a_turn(turn: Any) -> UserError:
    return UserError(
        "a turn needs role and content, or from and value, and a role among "
        f"{', '.join(ROLES)}; this one is {turn!r:.80}."
    )


def _split_off_results(turn: Fields, options: DataOptions) -> list[Fields]:
    """Make tool results turns of their own. Anthropic's format puts them in the user's turn."""
    if not isinstance(turn.get("content"), list):
        return [turn]
    results = []
    others = []
    for part in turn["content"]:
        if isinstance(part, dict) and part.get("type") == "tool_result":
            result = {"content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            results.append(Fields({"role": "tool", **result}, options.ignore_fields))
        else:
            others.append(part)
    turn["content"] = others
    return results if results and not others else [*results, turn]


def _read_turn(turn: Fields, options: DataOptions) -> Turn:
    speaker = _speaker(turn)
    role = ROLES.get(speaker)
    if role is None or _has_unknown_body(turn):
        raise _not_a_turn(turn)
    refuse_media(turn.unused())
    bodies = [turn.take(name) for name in _BODIES]
    content = next((body for body in bodies if body not in (None, "", [])), "")
    thoughts, calls = _take_thoughts(turn), _take_calls(turn)
    untrained: list[tuple[int, int]] = []
    if speaker in _CALLS and content:
        calls += _tool_calls(content)
        content = ""
    elif isinstance(content, list):
        content, untrained = _join_parts(content, thoughts, calls, options)

    # Pass other fields on to the template, except those it would mistake for reasoning or calls.
    message = {name: turn[name] for name in turn.unused() if name not in (*_THOUGHTS, *_CALLS)}
    message |= {"role": role, "content": as_text(content, "a turn's content")}
    _set_reasoning(message, thoughts, next(filter(turn.get, REASONING), REASONING[0]))
    if calls:
        message["tool_calls"] = calls
    is_all_marked = sum(end - start for start, end in untrained) == len(message["content"])
    has_text = message["content"].strip() and not is_all_marked
    is_response = role == "assistant" and bool(has_text or calls or thoughts)
    return Turn(message, is_response and _is_learned(turn, options), untrained)


def _has_unknown_body(turn: Fields) -> bool:
    """Whether the content seems to be under an unknown key. Arrow may omit a null content."""
    if any(turn.get(name) not in (None, []) for name in (*_BODIES, *_CALLS, *_THOUGHTS)):
        return False
    others = {name for name in turn.unused() if not is_mark(name)}
    return bool(others - {"role", "name", "tool_call_id", "tools", "functions"})


def _is_learned(fields: Fields, options: DataOptions) -> bool:
    for name, value in unused_fields(fields, options):
        if is_mark(name) and says_to_learn(name, value, options) is False:
            if options.train_on_prompts:
                raise UserError(
                    f"{name} marks a turn or a part as not to be learned, but --train_on_prompts "
                    f"trains on everything. Leave that flag out, or give --ignore_fields {name}."
                )
            return False
    return True


def _join_parts(
    parts: list[Any], thoughts: list[str], calls: list[Any], options: DataOptions
) -> tuple[str, list[tuple[int, int]]]:
    """Return the parts' text and its untrained spans. Also appends to `thoughts` and `calls`."""
    content = ""
    untrained = []
    for raw in parts:
        part = Fields(raw if isinstance(raw, dict) else {"text": raw}, options.ignore_fields)
        kind = field_name(str(part.take("type") or "text"))
        if kind in map(field_name, options.ignore_fields):
            continue
        refuse_media([kind, *part.unused()])
        bodies = [part.take(name) for name in ("text", "value", kind)]
        body = next((body for body in bodies if body not in (None, "")), "")
        is_learned = _is_learned(part, options)
        if kind in (*_THOUGHTS, *_CALLS) and not is_learned:
            raise UserError(f"a part of the type {kind} cannot be left untrained. Mark its turn.")
        if kind in _CALLS:
            calls += _tool_calls(body or raw)
        elif kind in _THOUGHTS and (body or kind in part or not part.unused()):
            thoughts += _as_thoughts(body, kind)
        elif "text" in kind and (body != "" or all(map(is_mark, part.unused()))):
            start = len(content)
            content += as_text(body, "a part of a turn")
            if not is_learned:
                untrained.append((start, len(content)))
        else:
            raise UserError(
                f"a turn has a part that is not text: {raw!r:.60}. "
                f"Remove it, or give --ignore_fields {kind}."
            )
    return content, untrained


def _only_reasons(turn: Turn) -> bool:
    message = turn.message
    return turn.is_trained and not message["content"].strip() and "tool_calls" not in message


def _take_thoughts(fields: Fields) -> list[str]:
    names = [name for name in fields if name in _THOUGHTS and fields.is_unused(name)]
    # A value such as `on` says whether the model reasons, and is not its reasoning.
    names = [name for name in names if as_switch(fields[name]) is None]
    return [thought for name in names for thought in _as_thoughts(fields.take(name), name)]


def _as_thoughts(value: Any, name: str) -> list[str]:
    """Read reasoning from a string, or from a list of steps or blocks."""
    steps = []
    for step in value if isinstance(value, list) else [value]:
        text = step.get("text", step.get("thinking")) if isinstance(step, dict) else step
        if not isinstance(text, str):
            raise UserError(
                f"{name} must be the text of the reasoning, not {value!r:.40}. "
                f"Change it, or give --ignore_fields {name}."
            )
        steps.append(as_text(text, name))
    return ["\n".join(steps)] if "".join(steps).strip() else []


def _set_reasoning(message: dict[str, Any], thoughts: list[str], name: str = REASONING[0]) -> None:
    """Store all reasoning under a single key, since a template reads only one."""
    if thoughts:
        for other in _THOUGHTS:
            message.pop(other, None)
        message[name] = "\n\n".join(dict.fromkeys(thoughts))


def _take_calls(fields: Fields) -> list[dict[str, Any]]:
    """Read only the first field with calls: exports repeat `tool_calls` as `function_call`."""
    names = [name for name in _CALLS if name in fields and fields.is_unused(name)]
    # In a request, `auto` and `none` say whether the model may call.
    names = [name for name in names if fields[name] not in ("auto", "none", True, False)]
    fields.used.update(names)
    return _tool_calls(fields[names[0]]) if names else []


def _tool_calls(value: Any) -> list[dict[str, Any]]:
    calls = decoded(value) or []
    return [_tool_call(decoded(call)) for call in (calls if isinstance(calls, list) else [calls])]


def _tool_call(call: Any) -> dict[str, Any]:
    """A call in the shape that chat templates expect, with its arguments decoded."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise UserError(f"a tool call must be JSON with a name and arguments, not {call!r:.60}.")
    arguments = decoded(next(filter(None, map(function.get, _ARGUMENTS)), {}))
    if function.keys().isdisjoint(_ARGUMENTS) and function.keys() - {"name", "id", "type"}:
        raise UserError(f"a tool call must have its arguments under that name: {call!r:.80}.")
    outer = {"id": call["id"]} if call.get("id") else {}
    function = {"name": function["name"], "arguments": arguments}
    return {**outer, "type": "function", "function": function}


def read_tools(record: Fields, turns: list[Turn]) -> list[Any]:
    """Return the tool definitions, from the record or from its first (system) turn."""
    for fields in (record, *(Fields(turn.message) for turn in turns[:1])):
        for name in ("tools", "functions"):
            tools = as_list(fields.take(name), name) if fields.is_unused(name) else []
            if tools:
                return [_tool(decoded(tool)) for tool in tools]
    return []


def _tool(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    # Anthropic's name for what chat templates read as `parameters`.
    return {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
