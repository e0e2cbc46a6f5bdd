"""What a record means: plain text, a conversation, or tokens."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relora.data.fields import (
    CONVERSATIONS,
    Fields,
    as_list,
    as_text,
    check_nesting,
    columns_of,
    decoded,
    is_filled,
    plain_name,
    turns_if_any,
)
from relora.data.options import DataOptions
from relora.data.turns import MEDIA, is_false, is_zero, read_turn
from relora.errors import UserError

ALPACA_INPUT = "\n\n### Input:\n"
_MAX_TURNS = 10_000
_PIECE_CHARACTERS = 2**14
_WORD_GAP = re.compile(r"(?<=\S) (?=\S)")
_MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")


@dataclass
class _Noted:
    # What the summary counts of a record: "unused:FIELD", "warning:MESSAGE" or a plain word.
    notes: set[str] = field(default_factory=set, compare=False, repr=False, kw_only=True)


@dataclass
class Text(_Noted):
    """A document, or a piece of a long one."""

    text: str
    starts: bool = True
    ends: bool = True


@dataclass
class Chat(_Noted):
    messages: list[dict[str, Any]]
    responses: list[int]  # which messages are trained on
    tools: list[Any]
    untrained: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # parts of those


@dataclass
class Tokens(_Noted):
    ids: list[int]
    trained: np.ndarray


Record = Text | Chat | Tokens


def split_document(parts: Iterable[str]) -> Iterator[Text]:
    """Bound the tokenizer's memory by cutting before spaces, where tokens begin anyway."""
    text, starts = "", True
    for part in parts:
        text += part
        done = 0
        while len(text) - done > 4 * _PIECE_CHARACTERS:
            earliest, latest = done + _PIECE_CHARACTERS, done + 3 * _PIECE_CHARACTERS
            gap = _WORD_GAP.search(text, earliest, latest)
            cut = gap.start() if gap else text.find("\n", earliest, latest) + 1 or latest
            yield Text(text[done:cut], starts, ends=False)
            done, starts = cut, False
        text = text[done:]
    yield Text(text, starts)


def parse_record(raw: Any, options: DataOptions) -> Record:
    """Recognise a record from its fields. The caller adds the file and line to an error."""
    if isinstance(raw, str):
        return Text(as_text(raw, "the record"))
    if not isinstance(raw, dict):
        raise UserError(f'a record must be an object such as {{"text": "..."}}, not {raw!r:.40}.')
    check_nesting(raw)
    columns, fields = columns_of(raw, options), Fields(raw)
    names = list(map(plain_name, columns))
    fields.update(zip(names, map(raw.get, columns), strict=True))
    value = fields.take(names[0])
    record: Record
    if len(columns) == 2:
        record = _pair(fields, names[0], names[1], options)
    elif names == ["input_ids"]:
        record = _tokens(fields)
    elif names[0] in (*CONVERSATIONS, "chosen") and not options.text_column:
        record = _conversation(as_list(value, names[0]), fields)
    elif isinstance(turns := turns_if_any(value, names[0]), list):
        record = _conversation(turns, fields)
    else:
        record = Text(as_text(value, names[0]))
    if any(is_filled(fields.take(name)) for name in _MEDIA_FIELDS):
        record.notes.add(MEDIA)
    record.notes.update(f"unused:{name[:40]}" for name in fields.unused())
    return record


def _tokens(fields: Fields) -> Tokens:
    ids = as_list(fields["input_ids"], "input_ids")
    arrays = []
    for name in ("input_ids", "labels", "attention_mask", "completion_mask"):
        values = as_list(fields.take(name), name) or ([1] * len(ids) if "mask" in name else ids)
        if len(values) != len(ids) or not set(map(type, values)) <= {int}:
            raise UserError(f"{name} must be a list of whole numbers, one for each token.")
        arrays.append(np.array(values))
    tokens, labels, _, in_completion = np.stack(arrays)[:, arrays[2] != 0]
    if ((labels != tokens) & (labels != -100)).any():
        raise UserError("each label must be its own token or -100: do not shift labels.")
    return Tokens(tokens.tolist(), (labels != -100) & (in_completion != 0))


def _conversation(turns: list[Any], fields: Fields) -> Chat:
    """A preference record's turns are the context of its chosen answer, unless they end in one."""
    has_answer = turns and read_turn(turns[-1], set()).message["role"] == "assistant"
    if has_answer or "chosen" in fields.used or not is_filled(fields.get("chosen")):
        return _chat([], turns, fields)
    return _chat(turns, _response(fields, "chosen"), fields)


def _pair(fields: Fields, asked: str, answered: str, options: DataOptions) -> Chat:
    prompt, response = turns_if_any(fields[asked], asked), _response(fields, answered)
    if (
        answered == "chosen"
        and response
        and read_turn(response[0], set()).message["role"] != "assistant"
    ):
        return _chat([], response, fields)  # which repeats the prompt
    if not isinstance(prompt, list):
        parts = [as_text(prompt, asked)]
        is_task = asked in ("instruction", "question")
        for name in (
            ("question", "input", "context") if is_task or not options.prompt_column else ()
        ):
            if name in fields.used or name not in fields:
                continue
            is_text = isinstance(fields[name], str | int | float)
            if (is_task and name != "question") or (
                is_text and as_text(fields[name], name) not in parts[0]
            ):
                parts.append(as_text(fields.take(name), name))
        if not (parts := list(filter(str.strip, parts))):
            return Chat([], [], [])
        joint = ALPACA_INPUT if options.chat_template == "alpaca" and parts[1:] else "\n\n"
        text = joint.join(filter(None, [parts[0], "\n\n".join(parts[1:])]))
        prompt = [{"role": "user", "content": text}]
    return _chat(prompt, response, fields)


def _response(fields: Fields, name: str) -> list[Any]:
    value = turns_if_any(fields.take(name), name)
    if (
        name == "chosen"
        and isinstance(turn := decoded(value), dict)
        and turn.keys() & {"role", "from"}
    ):
        return [turn]
    return (
        value
        if isinstance(value, list)
        else [{"role": "assistant", "content": as_text(value, name)}]
    )


def _history(fields: Fields) -> list[Any]:
    """Pairs of a prompt and a response, or turns. Mere text under that name is no history."""
    if not isinstance(history := decoded(fields.get("history")), list):
        return []
    turns = []
    for item in history:
        if isinstance(item, list) and len(item) == 2:
            turns += [
                {"role": "user", "content": item[0]},
                {"role": "assistant", "content": item[1]},
            ]
        elif isinstance(item, dict):
            turns.append(item)
        else:
            raise UserError("history must be a list of [prompt, response] pairs, or of turns.")
    fields.take("history")
    return turns


def _system(fields: Fields) -> list[Any]:
    name = "system" if is_filled(fields.get("system")) else "system_prompt"
    value = fields.get(name)
    if isinstance(value, str) and re.match(r"""\[\{["'](type|text|value)["']""", value):
        value = decoded(value)
    if not (isinstance(value, list) or (isinstance(value, str) and value.strip())):
        return []
    fields.take(name)
    return [{"role": "system", "content": value}]


def _chat(context: list[Any], answers: list[Any], fields: Fields) -> Chat:
    """A conversation in which the assistant's turns in `answers` are trained on."""
    history, notes = _history(fields), set[str]()
    if len(history) + len(context) + len(answers) > _MAX_TURNS:
        raise UserError(f"a conversation has over {_MAX_TURNS:,} turns. Split it into several.")
    turns = [read_turn(turn, notes) for turn in context + answers]
    has_system = bool(turns) and turns[0].message["role"] == "system"
    earlier = history if has_system or not turns else _system(fields) + history
    turns[has_system:has_system] = [read_turn(turn, notes) for turn in earlier]
    first = len(turns) - len(answers)
    responses = [index for index, turn in enumerate(turns) if index >= first and turn.is_trained]

    marks = [name for name in ("label", "kto_tag", "train", "loss") if is_false(fields.get(name))]
    fields.used |= {
        *marks,
        *(name for name in ("label", "kto_tag") if str(fields.get(name)).lower() == "true"),
    }
    if marks or is_zero(fields.take("loss_weight"), notes):
        responses, notes = [], notes | {"marked"}
    untrained = {index: turns[index].untrained for index in responses if turns[index].untrained}
    tools = list(map(decoded, as_list(fields.take("tools"), "tools")))
    return Chat([turn.message for turn in turns], responses, tools, untrained, notes=notes)
