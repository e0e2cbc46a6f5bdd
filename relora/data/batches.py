"""Building each step's batch. It depends only on the seed and the step, so it needs no state."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from relora.data.tokens.mixture import AnySequences, Mixture

_EVAL_BATCHES_SORTED_TOGETHER = 64


@dataclass(frozen=True)
class StepBatch:
    micro_batches: list[dict[str, Tensor]]  # only those of this rank
    targets: int  # predicted tokens, over all ranks
    tokens: int  # tokens other than padding, over all ranks


def step_batch(
    sequences: AnySequences,
    step: int,
    *,
    seed: int,
    batch_size: int,
    micro_batch_size: int,
    rank: int,
    world_size: int,
    widths: Sequence[int] = (),
    max_tokens: int | None = None,
) -> StepBatch:
    """Return this rank's micro-batches for `step`, which counts from 0.

    Steps take consecutive slices of the data, which is shuffled again for each epoch. A micro-batch
    is padded to the first of `widths` that is long enough. It has fewer sequences if it would
    otherwise exceed `max_tokens`.
    """
    positions = range(step * batch_size, (step + 1) * batch_size)
    indices = [_sequence_at(position, sequences, seed) for position in positions]
    tokens, targets = map(sum, zip(*map(sequences.count, indices), strict=True))
    micro_batches = _micro_batches(
        sequences, indices, micro_batch_size, rank, world_size, widths, max_tokens
    )
    return StepBatch(list(micro_batches), targets, tokens)


def eval_batches(
    sequences: AnySequences,
    *,
    micro_batch_size: int,
    rank: int,
    world_size: int,
    widths: Sequence[int] = (),
    max_tokens: int | None = None,
) -> Iterator[dict[str, Tensor]]:
    """Yield this rank's share of the eval set. Every rank gets the same number of batches."""
    size = micro_batch_size * world_size * _EVAL_BATCHES_SORTED_TOGETHER
    for start in range(0, len(sequences), size):
        indices = range(start, min(start + size, len(sequences)))
        yield from _micro_batches(
            sequences, indices, micro_batch_size, rank, world_size, widths, max_tokens
        )


def micro_batch_size_for(length: int, micro_batch_size: int, max_tokens: int | None) -> int:
    return max(1, min(micro_batch_size, max_tokens // length)) if max_tokens else micro_batch_size


def _sequence_at(position: int, sequences: AnySequences, seed: object) -> int:
    if isinstance(sequences, Mixture) and sequences.shares:  # each part has epochs of its own
        number, drawn = sequences.draw(position)
        part = sequences.parts[number]
        return sequences.firsts[number] + _sequence_at(drawn, part, f"{seed}/{number}")
    epoch, offset = divmod(position, len(sequences))
    # Shuffle a stream's first epoch window by window, so that reading more keeps the order.
    window = sequences.shuffle_window if sequences.shuffle_window and epoch == 0 else len(sequences)
    start = offset - offset % window
    size = min(window, len(sequences) - start)
    return start + _permute(offset - start, size, f"{seed} {epoch} {start}")


def _permute(index: int, size: int, key: str) -> int:
    """Return one entry of a random permutation of range(size), without computing the others.

    A Feistel network permutes all numbers of an even bit length. Applying it again until the result
    is below `size` ("cycle walking") gives a permutation of range(size).
    """
    bits = (size.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(6):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise)) % (1 << bits)
        index = left << bits | right
        if index < size:
            return index


def _micro_batches(
    sequences: AnySequences,
    indices: Iterable[int],
    size: int,
    rank: int,
    world_size: int,
    widths: Sequence[int],
    max_tokens: int | None,
) -> Iterator[dict[str, Tensor]]:
    # Batch similar lengths together to save padding. Ranks take turns, which balances their load.
    by_length = sorted(indices, key=lambda index: -sequences.count(index)[0])
    own = by_length[rank::world_size]
    start = 0
    while start * world_size < len(by_length):
        # Use the longest sequence of any rank, so that all run the same number of micro-batches.
        longest = sequences.count(by_length[start * world_size])[0]
        count = micro_batch_size_for(longest, size, max_tokens)
        yield _collate(sequences, own[start : start + count], widths)
        start += count


def _collate(
    sequences: AnySequences, indices: list[int], widths: Sequence[int]
) -> dict[str, Tensor]:
    """Pad on the right, so causal attention needs no mask. No indices give one padding sequence."""
    chosen = [sequences[index] for index in indices]
    longest = max((len(sequence.input_ids) for sequence in chosen), default=2)
    shape = len(chosen) or 1, next((width for width in widths if width >= longest), longest)
    batch = {"input_ids": torch.zeros(shape, dtype=torch.long), "labels": torch.full(shape, -100)}
    if sequences.packs_examples:
        batch["position_ids"] = torch.arange(shape[1]).repeat(shape[0], 1)
    for name, tensor in batch.items():
        for row, sequence in zip(tensor.numpy(), chosen, strict=False):
            row[: len(sequence.input_ids)] = getattr(sequence, name)
    return batch
