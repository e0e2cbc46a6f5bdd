"""Finding where each turn's text lies in a rendered conversation.

A template may move, merge, cut or drop turns. So the conversation is rendered a second time, with a
numbered marker (a sentinel) on both sides of every piece of text, to see where the pieces went.
"""

import re
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

from relora.data.chat.templates import TRY_ANOTHER
from relora.data.records.parse import Chat
from relora.data.records.turns import REASONING
from relora.util.errors import UserError

# Sentinels are digits, which tojson, repr and upper leave unchanged. An even number opens a piece,
# and the next odd number closes it.
_PREFIX = "97310862"
SENTINEL = re.compile(_PREFIX + r"(\d{7})")
_TAG = re.compile(r"</?\w+>|<\|\w+\|?>|\[/?[A-Z_]+\]|/\w*think")


class Piece(NamedTuple):
    turn: int
    is_trained: bool = True
    call: int | None = None  # its number within the turn, if the piece is part of a tool call


class Sentinel(NamedTuple):
    position: int  # in the text without sentinels
    number: int
    piece: Piece


def sentinel_text(number: int) -> str:
    return f"{_PREFIX}{number:07}"


def add_sentinels(chat: Chat, template: str) -> tuple[Chat, list[Piece]]:
    """Return the chat with sentinels around each piece of text, and the list of those pieces.

    Spaces and tags stay outside the sentinels, since the template may trim or look for them.
    """
    pieces: list[Piece] = []

    def enclose(text: str, piece: Piece) -> str:
        number = 2 * len(pieces)
        pieces.append(piece)
        return sentinel_text(number) + text + sentinel_text(number + 1)

    def enclose_words(text: Any, piece: Piece) -> Any:
        if not isinstance(text, str) or not text.strip():
            return text
        return text.replace(text.strip(), enclose(text.strip(), piece), 1)

    def in_text(text: str, turn: int, untrained: list[tuple[int, int]]) -> str:
        tags = [tag.span() for tag in _TAG.finditer(text) if tag[0] in template]
        in_tags = set(chain(*(range(*span) for span in tags)))
        parts = []
        for start, end in pairwise(sorted({0, len(text), *chain(*tags, *untrained)})):
            piece = Piece(turn, is_trained=not any(a <= start < b for a, b in untrained))
            part = text[start:end]
            parts.append(part if start in in_tags else enclose_words(part, piece))
        return "".join(parts)

    def in_call(call: dict[str, Any], piece: Piece) -> dict[str, Any]:
        name = enclose_words(str(call["function"]["name"]), piece)
        arguments = call["function"]["arguments"]
        if isinstance(arguments, dict):
            arguments = {key: enclose_words(value, piece) for key, value in arguments.items()}
        return call | {"function": {"name": name, "arguments": arguments}}

    messages = [dict(message) for message in chat.messages]
    responses = set(chat.responses)
    for turn, message in enumerate(messages):
        count_before = len(pieces)
        for key in REASONING:
            if isinstance(message.get(key), str):
                message[key] = in_text(message[key], turn, [])
        message["content"] = in_text(message["content"], turn, chat.untrained.get(turn, []))
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"])
            message["tool_calls"] = [in_call(call, Piece(turn, call=n)) for n, call in calls]
        if turn in responses and len(pieces) == count_before:  # it is nothing but tags
            message["content"] += enclose("", Piece(turn))
    return replace(chat, messages=messages), pieces


def find_sentinels(with_sentinels: str, text: str, pieces: list[Piece]) -> list[Sentinel]:
    """Return the sentinels' positions in `text`, the same conversation rendered without them."""
    parts = SENTINEL.split(with_sentinels)
    between = parts[::2]
    numbers = [int(number) for number in parts[1::2]]
    bare = "".join(between)
    if bare == text:
        positions = list(accumulate(map(len, between)))
    elif "".join(bare.split()) == "".join(text.split()):
        # The template has trimmed other spaces, so only the visible characters can be counted.
        visible = [index for index, character in enumerate(text) if not character.isspace()]
        visible.append(len(text))
        counts = accumulate(len("".join(part.split())) for part in between)
        positions = [
            visible[count - 1] + 1 if number % 2 else visible[count]
            for number, count in zip(numbers, counts, strict=False)
        ]
    else:
        raise UserError(
            f"the chat template rewrites this text, so its turns cannot be found. {TRY_ANOTHER}"
        )
    return [Sentinel(at, n, pieces[n // 2]) for n, at in zip(numbers, positions, strict=False)]


def lost_pieces(pieces: list[Piece], with_sentinels: str) -> list[Piece]:
    """Those that the template has left out. A call is there if any part of it is."""
    seen = set(map(int, SENTINEL.findall(with_sentinels)))
    shown = {index for index in range(len(pieces)) if {2 * index, 2 * index + 1} <= seen}
    calls = {pieces[index] for index in shown if pieces[index].call is not None}
    return [piece for n, piece in enumerate(pieces) if n not in shown and piece not in calls]
