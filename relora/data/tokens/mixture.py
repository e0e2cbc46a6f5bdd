"""Combining the sequences of several sources into one dataset."""

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, groupby

from relora.data.tokens.sequences import Part, TokenSequence, TokenSequences


class Mixture:
    """The parts, concatenated. With `weights`, training samples them in those proportions."""

    shuffle_window = None

    def __init__(
        self, parts: Sequence["AnySequences"], weights: Sequence[float] | None = None
    ) -> None:
        self.parts = parts
        exact = [Fraction(str(weight)) for weight in weights or []]
        # Each part's share of the positions that the earlier parts have not taken.
        self.shares = [weight / sum(exact[number:]) for number, weight in enumerate(exact)]
        self.packs_examples: bool = any(part.packs_examples for part in parts)
        self.firsts = [0, *accumulate(map(len, parts))]  # each part's first sequence

    def __len__(self) -> int:
        return self.firsts[-1]

    def __getitem__(self, index: int) -> TokenSequence:
        part, own = self._locate(index)
        return part[own]

    def count(self, index: int) -> tuple[int, int]:
        part, own = self._locate(index)
        return part.count(own)

    def count_all(self) -> tuple[int, int]:
        counts = [part.count_all() for part in self.parts]
        return sum(tokens for tokens, _ in counts), sum(targets for _, targets in counts)

    def draw(self, position: int) -> tuple[int, int]:
        """Return the part that supplies the run's `position`-th sequence, and its earlier draws.

        The first part takes its share of the positions, evenly spaced, the second its share of the
        rest, and so on. This needs no state, and the shares always hold to within a few sequences.
        """
        for number, share in enumerate(self.shares):
            taken = int(position * share)
            if taken < int((position + 1) * share):
                return number, taken
            position -= taken
        raise AssertionError("the last part takes all that is left")

    def _locate(self, index: int) -> tuple["AnySequences", int]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        number = bisect_right(self.firsts, index) - 1
        return self.parts[number], index - self.firsts[number]


AnySequences = TokenSequences | Mixture


def join_sequences(
    parts: Sequence[AnySequences], weights: Sequence[float] | None = None
) -> AnySequences:
    return parts[0] if len(parts) == 1 else Mixture(parts, weights)


def sequences_by_group(parts: list[Part]) -> list[AnySequences]:
    groups = groupby(parts, key=lambda part: part.group)
    return [join_sequences([part.sequences for part in group]) for _, group in groups]
