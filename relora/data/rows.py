"""Rows of tokens on disk: written as a stream, read through a memory map."""

import hashlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from relora.data.journal import Encoded, Journal

# A stored token is its id with these two flags.
UNTRAINED = np.uint32(1 << 31)
_STARTS_EXAMPLE = np.uint32(1 << 30)
_MAPPED_FROM_BYTES = 2**24  # a mapping holds a file open, and there may be hundreds of small ones

# Beside the tokens lies an index of where each record is, and one of the documents' sentences.
INDEX_ENTRY = np.dtype(
    [
        *[("record", "<i8"), ("prompt", "<i8"), ("number", "<i8"), ("is_running_text", "?")],
        *[("row", "<i8"), ("start", "<i4"), ("length", "<i4")],
    ]
)
SENTENCE_ENTRY = np.dtype([("sentence", "<i8"), ("record", "<i8")])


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
    # Row numbers as stored, in order: all that there are, or with `_drops` those that are not.
    _listed: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    _drops: bool = True
    _hidden: dict[int, list[slice]] = field(default_factory=dict)  # parts of stored rows

    def __len__(self) -> int:
        return self._stored_rows() - len(self._listed) if self._drops else len(self._listed)

    def __getitem__(self, index: int) -> Row:
        tokens = self._visible(self._stored_index(index))
        ids = (tokens & (_STARTS_EXAMPLE - 1)).astype(np.int64)
        places = np.arange(len(ids))
        example_starts = np.maximum.accumulate(np.where(tokens & _STARTS_EXAMPLE, places, 0))
        return Row(ids, np.where(tokens & UNTRAINED, -100, ids), places - example_starts)

    def count(self, index: int) -> tuple[int, int]:
        """The tokens and the targets of one row, mostly without reading it."""
        tokens, targets = self._count(self._stored_index(index))
        return int(tokens), int(targets)

    def count_all(self) -> tuple[int, int]:
        counts = (self._before(self._listed + 1) - self._before(self._listed)).sum(axis=0)
        if self._drops:
            counts = self._before(self._stored_rows()) - counts
        for stored in self._hidden:
            counts -= self._before(stored + 1) - self._before(stored) - self._count(stored)
        return int(counts[0]), int(counts[1])

    def keep(self, stored: np.ndarray) -> "Rows":
        return replace(self, _listed=stored, _drops=False)

    def drop(self, stored: np.ndarray) -> "Rows":
        change = np.union1d if self._drops else np.setdiff1d
        return replace(self, _listed=change(self._listed, stored).astype(np.int64))

    def hide(self, entries: np.ndarray) -> "Rows":
        """Without the records of these index entries, and without the rows that this empties."""
        hidden = {stored: list(parts) for stored, parts in self._hidden.items()}
        for stored, start, length in entries[["row", "start", "length"]].tolist():
            hidden.setdefault(stored, []).append(slice(start, start + length))
        rows = replace(self, _hidden=hidden)
        emptied = [stored for stored in hidden if not rows._count(stored)[1]]
        for stored in emptied:
            del hidden[stored]
        return rows.drop(np.array(emptied))

    def includes(self, entries: np.ndarray) -> np.ndarray:
        """Which of these index entries are of records that can be seen."""
        included = np.isin(entries["row"], self._listed) != self._drops
        for position in np.flatnonzero(np.isin(entries["row"], list(self._hidden))):
            entry = entries[position]
            included[position] = all(p.start != entry["start"] for p in self._hidden[entry["row"]])
        return included

    def _count(self, stored: int) -> np.ndarray:
        if stored not in self._hidden:
            return self._before(stored + 1) - self._before(stored)
        tokens = self._visible(stored)
        return np.array([len(tokens), np.count_nonzero(tokens < UNTRAINED)])

    def _visible(self, stored: int) -> np.ndarray:
        tokens = self._read(stored)
        if stored in self._hidden:
            tokens = np.delete(tokens, np.r_[tuple(self._hidden[stored])])
            tokens[:1] |= _STARTS_EXAMPLE | UNTRAINED
        return tokens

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
        if self._drops:
            return index + int(self._kept_before_each_dropped.searchsorted(index, "right"))
        return int(self._listed[index])

    @cached_property
    def _kept_before_each_dropped(self) -> np.ndarray:
        return self._listed - np.arange(len(self._listed))


def write_rows(
    folder: Path, rows: Iterable[list[Encoded]], rows_hashed: int | None, journal: Journal
) -> dict[str, Any]:
    """Store rows, and return facts about them; among these, a hash of the first `rows_hashed`."""
    content = hashlib.sha256()
    with (
        journal.open(folder / "tokens") as token_file,
        journal.open(folder / "totals") as totals,
        journal.open(folder / "index") as index,
    ):
        tokens = targets = 0
        if journal.rows:
            earlier = open_rows(folder, False, None)
            for (start, _), entry in islice(pairwise(earlier._totals), rows_hashed):
                content.update(entry.tobytes() + earlier._tokens[start : entry[0]].tobytes())
            tokens, targets = earlier.count_all()
        elif not journal.sizes:
            totals.write(struct.pack("<qq", 0, 0))
        for parts in rows:
            row = np.concatenate([part.tokens for part in parts]).astype("<u4", copy=False)
            entries, start = [], 0
            for part in parts:
                if start == 0 or not part.is_running_text:
                    row[start] |= _STARTS_EXAMPLE | UNTRAINED
                    journal.packs_examples |= start > 0
                entries.append((*part[1:], journal.rows, start, len(part.tokens)))
                start += len(part.tokens)
            index.write(np.array(entries, INDEX_ENTRY).tobytes())
            journal.rows += 1
            journal.longest = max(journal.longest, len(row))
            tokens += len(row)
            targets += int(np.count_nonzero(row < UNTRAINED))
            token_file.write(row.data)
            totals.write(entry := struct.pack("<qq", tokens, targets))
            if rows_hashed is None or journal.rows <= rows_hashed:
                content.update(entry + row.tobytes())
    facts = {"rows": journal.rows, "longest": journal.longest, "hash": content.hexdigest()}
    return facts | {"packs_examples": journal.packs_examples}


def open_rows(folder: Path, packs_examples: bool, shuffle_window: int | None) -> Rows:
    tokens, totals = _load(folder / "tokens", "<u4"), _load(folder / "totals", "<i8")
    return Rows(tokens, totals.reshape(-1, 2), packs_examples, shuffle_window)


def _load(path: Path, dtype: str) -> np.ndarray:
    if path.stat().st_size < _MAPPED_FROM_BYTES:
        return np.fromfile(path, dtype)
    # A plain array over the map: slicing the memmap subclass is several times slower.
    return np.asarray(np.memmap(path, dtype, "r"))
