"""Token sequences, as the cache stores them and as training reads them."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# A token is stored as a uint32: its id, with these two flags in the top bits.
UNTRAINED = np.uint32(1 << 31)
STARTS_EXAMPLE = np.uint32(1 << 30)
TOKEN = STARTS_EXAMPLE - 1  # the bits of the id

# The cache has an index of where each record lies ("row" is the number of its sequence), and an
# index of the documents' sentences.
INDEX_ENTRY = np.dtype(
    [
        *[("record", "<i8"), ("group", "<i8"), ("old_record", "<i8"), ("old_prompt", "<i8")],
        *[("number", "<i8"), ("is_running_text", "?")],
        *[("row", "<i8"), ("start", "<i4"), ("length", "<i4")],
    ]
)
SENTENCE_ENTRY = np.dtype([("sentence", "<i8"), ("document", "<i8")])


class TokenSequence(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray
    position_ids: np.ndarray


@dataclass(frozen=True)
class TokenSequences:
    """A view of the stored sequences. It may leave out whole sequences, or records inside them.

    An argument named `stored` counts all stored sequences, and `index` only those in the view.
    """

    _tokens: np.ndarray
    _totals: np.ndarray  # cumulative counts of tokens and of targets, starting at 0
    packs_examples: bool
    shuffle_window: int | None = None  # set for streamed data, whose end is not known
    _opening: list[int] = field(default_factory=list)  # starts each sequence of running text
    # Sorted numbers of stored sequences: those left out if `_drops`, else those kept.
    _listed: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    _drops: bool = True
    _hidden: dict[int, list[slice]] = field(default_factory=dict)  # hidden records, by `stored`

    def __len__(self) -> int:
        return self.stored_count() - len(self._listed) if self._drops else len(self._listed)

    def __getitem__(self, index: int) -> TokenSequence:
        tokens = self._visible(self._stored_index(index))
        ids = (tokens & TOKEN).astype(np.int64)
        places = np.arange(len(ids))
        example_starts = np.maximum.accumulate(np.where(tokens & STARTS_EXAMPLE, places, 0))
        return TokenSequence(ids, np.where(tokens & UNTRAINED, -100, ids), places - example_starts)

    def count(self, index: int) -> tuple[int, int]:
        """Return a sequence's numbers of tokens and of targets, usually without reading it."""
        tokens, targets = self._count(self._stored_index(index))
        return int(tokens), int(targets)

    def count_all(self) -> tuple[int, int]:
        counts = (self._before(self._listed + 1) - self._before(self._listed)).sum(axis=0)
        if self._drops:
            counts = self._before(self.stored_count()) - counts
        for stored in self._hidden:
            counts -= self._before(stored + 1) - self._before(stored) - self._count(stored)
        return int(counts[0]), int(counts[1])

    def keep(self, stored: np.ndarray) -> "TokenSequences":
        return replace(self, _listed=stored, _drops=False)

    def drop(self, stored: np.ndarray) -> "TokenSequences":
        change = np.union1d if self._drops else np.setdiff1d
        return replace(self, _listed=change(self._listed, stored).astype(np.int64))

    def take(self, indices: np.ndarray) -> "TokenSequences":
        """Return a view of the sequences at `indices`, which must be in ascending order."""
        stored = np.array([self._stored_index(index) for index in indices], np.int64)
        hidden = {
            sequence: self._hidden[sequence]
            for sequence in stored.tolist()
            if sequence in self._hidden
        }
        return replace(self.keep(stored), _hidden=hidden)

    def head(self, count: int) -> "TokenSequences":
        """Return a view of the first `count` sequences. `count` must be less than `len(self)`."""
        end = self._stored_index(count)
        hidden = {sequence: parts for sequence, parts in self._hidden.items() if sequence < end}
        listed = self._listed[self._listed < end]
        return replace(self, _totals=self._totals[: end + 1], _listed=listed, _hidden=hidden)

    def hide(self, entries: np.ndarray) -> "TokenSequences":
        """Return a view without these index entries' records, or the sequences left empty."""
        hidden = {stored: list(parts) for stored, parts in self._hidden.items()}
        for stored, start, length in entries[["row", "start", "length"]].tolist():
            hidden.setdefault(stored, []).append(slice(start, start + length))
        sequences = replace(self, _hidden=hidden)
        emptied = [stored for stored in hidden if not sequences._count(stored)[1]]
        for stored in emptied:
            del hidden[stored]
        return sequences.drop(np.array(emptied))

    def includes(self, entries: np.ndarray) -> np.ndarray:
        """Return a mask of the index entries whose records are in this view."""
        included = np.isin(entries["row"], self._listed) != self._drops
        included &= entries["row"] < self.stored_count()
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
            lacks_opening = (tokens[: len(self._opening)] & TOKEN).tolist() != self._opening
            if lacks_opening and len(tokens) and not tokens[0] & STARTS_EXAMPLE:
                tokens = np.concatenate([np.array(self._opening, np.uint32) | UNTRAINED, tokens])
            tokens[:1] |= STARTS_EXAMPLE | UNTRAINED
        return tokens

    def stored_count(self) -> int:
        return len(self._totals) - 1

    def _before(self, stored: Any) -> np.ndarray:
        """Return the numbers of tokens and of targets before a sequence. Also takes an array."""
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


@dataclass(frozen=True)
class Part:
    """The sequences of one cache entry, or of one Megatron file."""

    sequences: TokenSequences
    hash: str
    counts: Counter[str]  # how many records have each tag, such as "cut"
    longest: int  # the length of the longest sequence
    folder: Path | None  # in the cache
    is_partial: bool = False  # reading stopped once the run had enough
    group: int = 0  # parts of a group share a weight in training, or an eval loss
    sequences_needed: int = 0  # how many the run needs, if the data is streamed
    file_hash: int = 0  # of a Megatron file, whose records have no hashes

    @property
    def first_sequences(self) -> int:
        """How many sequences the eval set is chosen from: all, or a stream's first window.

        A longer run reads further into a stream, and that must not change its eval set.
        """
        return min(
            self.sequences.stored_count(),
            self.sequences.shuffle_window or self.sequences.stored_count(),
        )


Parts = list[Part]
