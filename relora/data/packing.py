"""Laying tokens out in rows."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator

import numpy as np

from relora.data.journal import Encoded, Journal
from relora.data.rows import UNTRAINED

_EXAMPLES_PACKED_TOGETHER = 1000


def make_rows(
    records: Iterable[Encoded], length: int, opening: list[int], pack: bool, journal: Journal
) -> Iterator[list[Encoded]]:
    """Running text is joined and cut at `length`, and each of its rows starts with `opening`.

    Examples are never cut here: one that is longer than `length` has a row of its own.
    """
    text_left = sum(len(part.tokens) for part in journal.text)
    for record in records:
        if record.is_running_text:
            journal.text.append(record)
            text_left += len(record.tokens)
            # Two tokens stay behind, since a last row of one would have nothing to predict.
            while text_left >= length + 2:
                row, taken = _cut_row(journal.text, length, opening)
                text_left -= taken
                yield row
        elif pack:
            journal.waiting.append(record)
            if len(journal.waiting) == _EXAMPLES_PACKED_TOGETHER:
                yield from _best_fit(journal.waiting, length)
                journal.waiting = []
        else:
            yield [record]
    yield from _best_fit(journal.waiting, length)
    if text_left == length + 1 and not opening:
        yield _cut_row(journal.text, length - 1, opening)[0]
    while journal.text:
        row, _ = _cut_row(journal.text, length, opening)
        if sum(len(part.tokens) for part in row) > 1:
            yield row


def _cut_row(text: list[Encoded], length: int, opening: list[int]) -> tuple[list[Encoded], int]:
    """Remove a row from the start of `text`. Also returns how many of its tokens that took."""
    added = np.array(_missing_opening(text[0].tokens, opening), np.uint32) | UNTRAINED
    row, room = [], length - len(added)
    while text and room:
        part = text.pop(0)
        row.append(part._replace(tokens=part.tokens[:room]))
        if len(part.tokens) > room:
            text.insert(0, part._replace(tokens=part.tokens[room:]))
        room -= len(row[-1].tokens)
    row[0] = row[0]._replace(tokens=np.concatenate([added, row[0].tokens]))
    return row, length - len(added) - room


def _missing_opening(tokens: np.ndarray, opening: list[int]) -> list[int]:
    """A row that starts where a document does has its opening already, or the end of it."""
    for count in range(len(opening)):
        if tokens[: len(opening) - count].tolist() == opening[count:]:
            return opening[:count]
    return opening


def _best_fit(examples: list[Encoded], length: int) -> list[list[Encoded]]:
    """Longest first, each into the fullest row that still has room for all of it."""
    rows: list[list[Encoded]] = []
    room: list[tuple[int, int]] = []
    for example in sorted(examples, key=lambda example: -len(example.tokens)):
        fullest = bisect_left(room, (len(example.tokens), 0))
        if fullest == len(room):
            room.append((length, len(rows)))
            rows.append([])
        free, row = room.pop(fullest)
        rows[row].append(example)
        insort(room, (free - len(example.tokens), row))
    # Back in the data's order, or the first rows would all hold the longest examples.
    return sorted(rows, key=lambda row: row[0].number)
