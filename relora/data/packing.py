"""Laying tokens out in rows."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator

import numpy as np

from relora.data.journal import Journal

_EXAMPLES_PACKED_TOGETHER = 1000


def make_rows(
    encoded: Iterable[tuple[np.ndarray, bool]],
    max_length: int,
    pack_examples: bool,
    journal: Journal | None = None,
) -> Iterator[list[np.ndarray]]:
    """Yield rows as lists of examples. Running text is joined, then cut at `max_length`."""
    held = journal or Journal()
    for tokens, is_running_text in encoded:
        if is_running_text:
            held.text = np.concatenate([held.text, tokens])
            # Two tokens stay behind, since a last row of one would have nothing to predict.
            while len(held.text) >= max_length + 2:
                yield [held.text[:max_length]]
                held.text = held.text[max_length:]
        elif pack_examples:
            held.waiting.append(tokens)
            if len(held.waiting) == _EXAMPLES_PACKED_TOGETHER:
                yield from _best_fit(held.waiting, max_length)
                held.waiting = []
        else:
            yield [tokens]
    yield from _best_fit(held.waiting, max_length)
    if len(text := held.text) > max_length:
        yield [text[:-2]]
        text = text[-2:]
    if len(text) > 1:
        yield [text]


def _best_fit(examples: list[np.ndarray], max_length: int) -> list[list[np.ndarray]]:
    """Longest first, each into the fullest row that still has room for all of it."""
    rows: list[list[np.ndarray]] = []
    room: list[tuple[int, int]] = []
    for example in sorted(examples, key=len, reverse=True):
        fullest = bisect_left(room, (len(example), 0))
        if fullest == len(room):
            room.append((max_length, len(rows)))
            rows.append([])
        free, row = room.pop(fullest)
        rows[row].append(example)
        insort(room, (free - len(example), row))
    # Back in the data's order, or the first rows would all hold the longest examples.
    position = {id(example): index for index, example in enumerate(examples)}
    return sorted(rows, key=lambda row: position[id(row[0])])
