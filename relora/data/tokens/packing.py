"""Packing tokens into training sequences."""

from bisect import bisect_left, insort
from collections import deque
from typing import NamedTuple

import numpy as np

from relora.data.eval_split.hashes import Hashes
from relora.data.tokens.sequences import TOKEN, UNTRAINED

_EXAMPLES_PACKED_TOGETHER = 1000


class Segment(NamedTuple):
    """An example or a passage of running text. All but the tokens goes into the cache's index."""

    tokens: np.ndarray
    hashes: Hashes
    number: int  # in the order of reading; the passages of a document share it
    is_running_text: bool


class Packer:
    """Joins running text and cuts it into sequences of `length`, each starting with `opening`.

    Examples are never cut here: one that is longer than `length` gets a sequence of its own.
    """

    def __init__(self, length: int, opening: list[int], packs_examples: bool) -> None:
        self._length = length
        self._opening = opening
        self._packs_examples = packs_examples
        self._text: deque[Segment] = deque()
        self._text_length = 0
        self._examples: list[Segment] = []

    def pending(self) -> list[Segment]:
        """Return the segments not packed yet. Adding them to a new packer restores this one."""
        return [*self._text, *self._examples]

    def add(self, segment: Segment) -> list[list[Segment]]:
        """Add a segment, and return the sequences that it completes."""
        if segment.is_running_text:
            self._text.append(segment)
            self._text_length += len(segment.tokens)
            sequences = []
            # Leave at least two tokens, since a last sequence of one token has nothing to predict.
            while self._text_length >= self._length + 2:
                sequences.append(self._cut_sequence(self._length))
            return sequences
        if not self._packs_examples:
            return [[segment]]
        self._examples.append(segment)
        return self._best_fit() if len(self._examples) == _EXAMPLES_PACKED_TOGETHER else []

    def finish(self) -> list[list[Segment]]:
        sequences = self._best_fit()
        if self._text_length == self._length + 1 and not self._opening:
            sequences.append(self._cut_sequence(self._length - 1))
        while self._text:
            sequence = self._cut_sequence(self._length)
            if sum(len(segment.tokens) for segment in sequence) > 1:
                sequences.append(sequence)
        return sequences

    def _cut_sequence(self, length: int) -> list[Segment]:
        opening = np.array(self._missing_opening(), np.uint32) | UNTRAINED
        room = length - len(opening)
        sequence = []
        while self._text and room:
            segment = self._text.popleft()
            if len(segment.tokens) > room:
                self._text.appendleft(segment._replace(tokens=segment.tokens[room:]))
                segment = segment._replace(tokens=segment.tokens[:room])
            sequence.append(segment)
            room -= len(segment.tokens)
            self._text_length -= len(segment.tokens)
        sequence[0] = sequence[0]._replace(tokens=np.concatenate([opening, sequence[0].tokens]))
        return sequence

    def _missing_opening(self) -> list[int]:
        """Return the opening tokens to prepend. At a document's start, some or all are there."""
        opening = self._opening
        first = (self._text[0].tokens[: len(opening)] & TOKEN).tolist()
        for count in range(len(opening)):
            if first[: len(opening) - count] == opening[count:]:
                return opening[:count]
        return opening

    def _best_fit(self) -> list[list[Segment]]:
        """Pack the examples, longest first, each into the fullest sequence that has room for it."""
        sequences: list[list[Segment]] = []
        room: list[tuple[int, int]] = []  # (free tokens, sequence), in ascending order
        for example in sorted(self._examples, key=lambda example: -len(example.tokens)):
            fullest = bisect_left(room, (len(example.tokens), 0))
            if fullest == len(room):
                room.append((self._length, len(sequences)))
                sequences.append([])
            free, sequence = room.pop(fullest)
            sequences[sequence].append(example)
            insort(room, (free - len(example.tokens), sequence))
        self._examples = []
        # Restore the data's order, or the first sequences would hold all the longest examples.
        return sorted(sequences, key=lambda sequence: sequence[0].number)
