"""Where each turn's text lies in a rendered conversation.

A template may move, merge, cut or drop turns. So the conversation is rendered once more, with a
number on both sides of every piece of text. Its structure stays, and the template treats it alike.
"""

import re
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from relora.data.records import Chat
from relora.data.templates import MEND
from relora.data.turns import REASONING
from relora.util.errors import UserError

# Digits pass through tojson, repr and upper. An even number opens a piece, and the next closes it.
_PREFIX = "97310862"
MARK = re.compile(_PREFIX + r"(\d{7})")
_MARKUP = re.compile(r"</?\w+>|<\|\w+\|?>|\[/?[A-Z_]+\]|/\w*think")


class Piece(NamedTuple):
    turn: int
    is_learned: bool = True
    call: int | None = None  # its number within the turn


class Point(NamedTuple):
    position: int
    number: int  # of its mark


@dataclass
class Marked:
    messages: list[dict[str, Any]]
    pieces: list[Piece]

    def piece_at(self, point: Point) -> Piece:
        return self.pieces[point.number // 2]

    def lost(self, points: list[Point]) -> list[Piece]:
        """The pieces that the template has left out. A call is there if any part of it is."""
        seen = {point.number for point in points}
        shown: list[Piece] = []
        lost: list[Piece] = []
        for index, piece in enumerate(self.pieces):
            (shown if {2 * index, 2 * index + 1} <= seen else lost).append(piece)
        calls = {piece for piece in shown if piece.call is not None}
        return [piece for piece in lost if piece not in calls]


def mark_of(number: int) -> str:
    return f"{_PREFIX}{number:07}"


def mark(chat: Chat, template: str) -> Marked:
    """Marks go inside any spaces, and around no tag that the template may look for."""
    marked = Marked([], [])

    def enclose(text: str, piece: Piece) -> str:
        if not (core := text.strip()):
            return text
        number = 2 * len(marked.pieces)
        marked.pieces.append(piece)
        return text.replace(core, mark_of(number) + core + mark_of(number + 1), 1)

    def in_pieces(text: str, turn: int, untrained: list[tuple[int, int]]) -> str:
        tags = [tag.span() for tag in _MARKUP.finditer(text) if tag[0] in template]
        cuts, result = sorted({0, len(text), *sum([*tags, *untrained], ())}), ""
        for start, end in pairwise(cuts):
            part, is_learned = text[start:end], not any(a <= start < b for a, b in untrained)
            is_tag = any(a <= start < b for a, b in tags)
            result += part if is_tag else enclose(part, Piece(turn, is_learned))
        return result

    def in_call(call: dict[str, Any], piece: Piece) -> dict[str, Any]:
        function = dict(call["function"], name=enclose(str(call["function"]["name"]), piece))
        if isinstance(arguments := function["arguments"], dict):
            function["arguments"] = {
                key: enclose(value, piece) if isinstance(value, str) else value
                for key, value in arguments.items()
            }
        return {**call, "function": function}

    for turn, message in enumerate(map(dict, chat.messages)):
        for key in [key for key in REASONING if isinstance(message.get(key), str)][:1]:
            same = [other for other in REASONING if message.get(other) == message[key]]
            message |= dict.fromkeys(same, in_pieces(message[key], turn, []))
        message["content"] = in_pieces(message["content"], turn, chat.untrained.get(turn, []))
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                in_call(call, Piece(turn, call=number)) for number, call in enumerate(calls)
            ]
        marked.messages.append(message)
    return marked


def find_points(with_marks: str, text: str) -> list[Point]:
    """The marks' places in `text`, which is the same conversation rendered without them."""
    parts, position, points = MARK.split(with_marks), 0, []
    for before, number in zip(parts[::2], map(int, parts[1::2]), strict=False):
        position += len(before)
        points.append(Point(position, number))
    if (bare := "".join(parts[::2])) == text:
        return points
    if "".join(bare.split()) != "".join(text.split()):
        raise UserError(f"the chat template rewrites this text, which hides its turns. {MEND}")
    # It has trimmed other spaces: count what is not a space.
    solid = [index for index, character in enumerate(text) if not character.isspace()]
    counts = accumulate(len("".join(before.split())) for before in parts[:-1:2])
    return [
        Point(solid[count - 1] + 1 if number % 2 else solid[count], number)
        for count, (_, number) in zip(counts, points, strict=True)
    ]
