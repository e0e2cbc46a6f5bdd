"""Rows of tokens on disk: written as a stream, read through a memory map."""

import hashlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from relora.data.journal import Journal

# A stored token is its id with these two flags.
UNTRAINED = np.uint32(1 << 31)
_STARTS_EXAMPLE = np.uint32(1 << 30)


class Row(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray
    position_ids: np.ndarray


@dataclass(frozen=True)
class Rows:
    _tokens: np.ndarray
    _totals: np.ndarray  # the counts of tokens and of targets before each row, and after the last
    packs_examples: bool
    shuffle_window: int | None = None  # set for streamed data, whose end is not known
    _held_out: range = range(0)
    _is_held_out_part: bool = False

    def __len__(self) -> int:
        held_out = len(self._held_out)
        return held_out if self._is_held_out_part else self._stored_rows() - held_out

    def __getitem__(self, index: int) -> Row:
        tokens = self._read(self._stored_index(index))
        ids = (tokens & (_STARTS_EXAMPLE - 1)).astype(np.int64)
        places = np.arange(len(ids))
        example_starts = np.maximum.accumulate(np.where(tokens & _STARTS_EXAMPLE, places, 0))
        return Row(ids, np.where(tokens & UNTRAINED, -100, ids), places - example_starts)

    def count(self, index: int) -> tuple[int, int]:
        """The tokens and the targets of one row, without reading it."""
        stored = self._stored_index(index)
        tokens, targets = self._before(stored + 1) - self._before(stored)
        return int(tokens), int(targets)

    def count_all(self) -> tuple[int, int]:
        held = np.array(self._held_out, np.int64)
        counts = (self._before(held + 1) - self._before(held)).sum(axis=0)
        rest = self._before(self._stored_rows()) - counts
        tokens, targets = counts if self._is_held_out_part else rest
        return int(tokens), int(targets)

    def hold_out(self, count: int, among_first: int) -> tuple["Rows", "Rows"]:
        """The other rows, and `count` evenly spaced ones."""
        stride = among_first // count
        rest = replace(self, _held_out=range(stride - 1, stride * count, stride))
        return rest, replace(rest, _is_held_out_part=True)

    def includes(self, stored: np.ndarray) -> np.ndarray:
        """Which of these row numbers, counted before any were held out, are in this part."""
        return np.isin(stored, self._held_out) == self._is_held_out_part

    def none(self) -> "Rows":
        return replace(self, _held_out=range(0), _is_held_out_part=True)

    def _stored_rows(self) -> int:
        return len(self._totals) - 1

    def _before(self, stored: Any) -> np.ndarray:
        """The counts of tokens and of targets before a row, or before each of several."""
        return self._totals[stored]

    def _read(self, stored: int) -> np.ndarray:
        return self._tokens[self._totals[stored, 0] : self._totals[stored + 1, 0]]

    def _stored_index(self, index: int) -> int:
        if not 0 <= index < len(self):
            raise IndexError(index)
        if self._is_held_out_part:
            return self._held_out[index]
        if not self._held_out:
            return index
        return index + min(index // (self._held_out.step - 1), len(self._held_out))


def write_rows(
    folder: Path,
    rows: Iterable[list[np.ndarray]],
    rows_hashed: int | None,
    journal: Journal | None = None,
) -> dict[str, Any]:
    """Store rows, and return facts about them; among these, a hash of the first `rows_hashed`."""
    journal, content = journal or Journal(), hashlib.sha256()
    with journal.open(folder / "tokens") as token_file, journal.open(folder / "totals") as totals:
        tokens = targets = 0
        if journal.rows:
            earlier = open_rows(folder, False, None)
            for (start, _), entry in islice(pairwise(earlier._totals), rows_hashed):
                content.update(entry.tobytes() + earlier._tokens[start : entry[0]].tobytes())
            tokens, targets = earlier.count_all()
        elif not journal.sizes:
            totals.write(struct.pack("<qq", 0, 0))
        for examples in rows:
            row, start = np.concatenate(examples).astype("<u4", copy=False), 0
            for example in examples:
                row[start] |= _STARTS_EXAMPLE | UNTRAINED
                start += len(example)
            journal.rows += 1
            tokens += len(row)
            targets += int(np.count_nonzero(row < UNTRAINED))
            token_file.write(row.data)
            totals.write(entry := struct.pack("<qq", tokens, targets))
            journal.packs_examples |= len(examples) > 1
            if rows_hashed is None or journal.rows <= rows_hashed:
                content.update(entry + row.tobytes())
    facts = {"rows": journal.rows, "hash": content.hexdigest()}
    return facts | {"packs_examples": journal.packs_examples}


def open_rows(folder: Path, packs_examples: bool, shuffle_window: int | None) -> Rows:
    # Plain arrays over the maps: slicing the memmap subclass is several times slower.
    tokens = np.asarray(np.memmap(folder / "tokens", "<u4", "r"))
    totals = np.asarray(np.memmap(folder / "totals", "<i8", "r")).reshape(-1, 2)
    return Rows(tokens, totals, packs_examples, shuffle_window)
