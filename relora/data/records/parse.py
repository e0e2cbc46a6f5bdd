"""Parsing a raw record into plain text, a conversation, or token ids."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relora.data.options import DataOptions
from relora.data.records.do_not_learn import is_mark, says_to_learn, unused_fields
from relora.data.records.fields import (
    CONVERSATIONS,
    Fields,
    as_list,
    as_text,
    check_nesting,
    columns_of,
    decoded,
    field_name,
    is_filled,
    turns_if_any,
    without_nulls,
)
from relora.data.records.turns import add_to_response, read_tools, read_turns, refuse_media, role_of
from relora.util.errors import UserError

_MAX_TURNS = 10_000
_PIECE_CHARACTERS = 2**14
_WORD_GAP = re.compile(r"(?<=\S) (?=\S)")
_REJECTED = {"rejected", "rejected_response", "rejected_messages"}
_TOKEN_MASKS = (
    *("completion_mask", "assistant_masks", "assistant_mask", "response_mask", "loss_mask"),
    *("label_mask", "labels_mask", "train_mask", "loss_weight", "loss_weights", "weights"),
)


@dataclass
class _Noted:
    # What the summary counts of a record, such as "unused:FIELD", or "marked" if it is left out.
    notes: set[str] = field(default_factory=set, compare=False, repr=False, kw_only=True)
    split: str | None = field(default=None, compare=False, repr=False, kw_only=True)  # if given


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
    untrained: dict[int, list[tuple[int, int]]] = field(default_factory=dict)  # spans, by message
    template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class Tokens(_Noted):
    ids: list[int]
    trained: np.ndarray


Record = Text | Chat | Tokens
Located = tuple[str, Record]  # "file, line 3" and what is there


@contextmanager
def located(where: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def split_document(parts: Iterable[str]) -> Iterator[Text]:
    """Cut a long document into pieces, to bound the tokenizer's memory.

    The cuts go before spaces if possible, since a token begins there anyway.
    """
    text = ""
    starts = True
    for part in parts:
        text += part
        done = 0
        while len(text) - done > 4 * _PIECE_CHARACTERS:
            earliest, latest = done + _PIECE_CHARACTERS, done + 3 * _PIECE_CHARACTERS
            gap = _WORD_GAP.search(text, earliest, latest)
            cut = gap.start() if gap else text.find("\n", earliest, latest) + 1 or latest
            yield Text(text[done:cut], starts, ends=False)
            done = cut
            starts = False
        text = text[done:]
    yield Text(text, starts)


def parse_record(raw: Any, options: DataOptions) -> Record:
    """Recognise a record from its fields. The caller adds the file and line to an error."""
    if isinstance(raw, str):
        return Text(as_text(raw, "the record"))
    if not isinstance(raw, dict):
        raise UserError(f'a record must be an object such as {{"text": "..."}}, not {raw!r:.40}.')
    check_nesting(raw)
    ignored = set(map(field_name, options.ignore_fields))
    raw = {name: value for name, value in raw.items() if field_name(name) not in ignored}
    columns = columns_of(raw, options)
    fields = Fields(raw)
    names = list(map(field_name, columns))
    fields.update(zip(names, map(raw.get, columns), strict=True))
    value = fields.take(names[0])
    record: Record
    if len(columns) == 2:
        record = _pair(fields, names[0], names[1], options)
    elif names == ["input_ids"]:
        record = _tokens(fields)
    elif names[0] in (*CONVERSATIONS, "chosen") and not options.text_column:
        record = _conversation(as_list(value, names[0]), fields, options)
    elif isinstance(turns := turns_if_any(value, names[0]), list):
        record = _conversation(turns, fields, options)
    else:
        record = Text(as_text(value, names[0]))
    if _is_marked(fields, options, isinstance(record, Chat)):
        record = Text("", notes={"marked"})
    elif isinstance(record, Chat):
        refuse_media(fields.unused())
        if record.tools:
            record.notes.add("tools")
        if not _REJECTED.isdisjoint(fields.unused()):
            record.notes.add("preference pair")
    for name, value in unused_fields(fields, options):
        if name == "split" and isinstance(value, str) and value.strip() and not record.split:
            record.split = value.strip()[:40]
            record.notes.add(f"split:{record.split}")
            fields.take(name)
    record.notes.update(f"unused:{name[:40]}" for name in fields.unused())
    return record


def _is_marked(fields: Fields, options: DataOptions, is_chat: bool) -> bool:
    """Whether the record says that it is not to be learned."""
    marks = [(name, value) for name, value in unused_fields(fields, options) if is_mark(name)]
    if "chosen" in fields.used:  # then `rejected` is an answer, even if it is "yes"
        marks = [(name, value) for name, value in marks if name != "rejected"]
    said = [(name, says_to_learn(name, value, options, is_chat)) for name, value in marks]
    fields.used.update(name for name, is_learned in said if is_learned is not None)
    return any(is_learned is False for _, is_learned in said)


def _tokens(fields: Fields) -> Tokens:
    ids = as_list(fields["input_ids"], "input_ids")
    labels = as_list(fields.take("labels"), "labels") or ids
    for name, values in (("input_ids", ids), ("labels", labels)):
        if len(values) != len(ids) or not set(map(type, values)) <= {int}:
            raise UserError(f"{name} must be a list of whole numbers, one for each token.")
    is_present = _token_mask(fields, "attention_mask", len(ids))
    trained = np.array(labels) != -100
    if (is_present & trained & (np.array(labels) != np.array(ids))).any():
        raise UserError("each label must be its own token or -100: do not shift labels.")
    for name in _TOKEN_MASKS:
        if isinstance(decoded(fields.get(name)), list):
            trained &= _token_mask(fields, name, len(ids))
    return Tokens(np.array(ids)[is_present].tolist(), trained[is_present])


def _token_mask(fields: Fields, name: str, length: int) -> np.ndarray:
    values = as_list(fields.take(name), name) or [1] * length
    if len(values) != length or values.count(0) + values.count(1) != length:
        raise UserError(
            f"{name} must be a list with a 0 or a 1 for each token. "
            f"Change it, or give --ignore_fields {name}."
        )
    return np.array(values, bool)


def _conversation(turns: list[Any], fields: Fields, options: DataOptions) -> Chat:
    """Parse turns. If they end without an answer, look for it in a field such as `chosen`."""
    if not turns or role_of(turns[-1]) != "assistant":
        for name in ("chosen", "completion", "response", "output"):
            if fields.is_unused(name):
                return _chat(turns, _response(fields, name), fields, options)
    return _chat([], turns, fields, options)


def _pair(fields: Fields, asked: str, answered: str, options: DataOptions) -> Chat:
    prompt = turns_if_any(fields[asked], asked)
    response = _response(fields, answered)
    if answered == "chosen" and response and role_of(response[0]) != "assistant":
        return _chat([], response, fields, options)  # which repeats the prompt
    if isinstance(prompt, list):
        return _chat(prompt, response, fields, options)
    text = _prompt_text(fields, asked, options)
    if not text:
        return Chat([], [], [])
    return _chat([{"role": "user", "content": text}], response, fields, options)


def _prompt_text(fields: Fields, asked: str, options: DataOptions) -> str:
    """The prompt, followed by the fields that add to it."""
    parts = [as_text(fields[asked], asked)]
    is_task = asked in ("instruction", "question")
    for name in ("question", "input", "context"):
        if name in fields.used or name not in fields or (options.prompt_column and not is_task):
            continue
        is_text = isinstance(fields[name], str | int | float)
        is_new = is_text and as_text(fields[name], name) not in parts[0]
        if is_new or (is_task and name != "question"):
            parts.append(as_text(fields.take(name), name))
    parts = [part for part in parts if part.strip()]
    if options.chat_template == "alpaca" and len(parts) > 1:
        parts[1] = "### Input:\n" + parts[1]
    return "\n\n".join(parts)


def _response(fields: Fields, name: str) -> list[Any]:
    value = turns_if_any(fields.take(name), name)
    if isinstance(value, list):
        return value
    turn = decoded(value) if name == "chosen" else None
    if isinstance(turn, dict) and turn.keys() & {"role", "from"}:
        return [turn]
    return [{"role": "assistant", "content": as_text(value, name)}]


def _history(fields: Fields) -> list[Any]:
    """Return the turns in `history`, a list of turns or of pairs. Ignore plain text there."""
    history = decoded(fields.get("history"))
    if not isinstance(history, list):
        return []
    turns = []
    for item in history:
        if isinstance(item, list) and len(item) == 2:
            turns.append({"role": "user", "content": item[0]})
            turns.append({"role": "assistant", "content": item[1]})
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


def _chat(context: list[Any], answers: list[Any], fields: Fields, options: DataOptions) -> Chat:
    """A conversation in which the assistant's turns in `answers` are trained on."""
    history = _history(fields)
    if len(history) + len(context) + len(answers) > _MAX_TURNS:
        raise UserError(f"a conversation has over {_MAX_TURNS:,} turns. Split it into several.")
    given = read_turns(context, options)
    answered = read_turns(add_to_response(answers, fields), options)
    turns = given + answered
    if turns and turns[0].message["role"] == "system":
        turns[1:1] = read_turns(history, options)
    elif turns:
        turns = read_turns(_system(fields) + history, options) + turns
    first = len(turns) - len(answered)
    responses = [index for index, turn in enumerate(turns) if index >= first and turn.is_trained]
    untrained = {index: turns[index].untrained for index in responses if turns[index].untrained}
    messages, tools = [turn.message for turn in turns], read_tools(fields, turns)
    return Chat(messages, responses, tools, untrained, _template_kwargs(fields))


def _template_kwargs(fields: Fields) -> dict[str, Any]:
    name = "chat_template_kwargs"
    kwargs = decoded(fields.take(name)) if fields.is_unused(name) else None
    if not isinstance(kwargs, dict | None):
        raise UserError(f"{name} must be a JSON object, not {kwargs!r:.40}.")
    return without_nulls(kwargs or {})
