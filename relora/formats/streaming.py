"""Merging updates into weights one block of rows at a time, so that little memory is needed."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from relora.formats.adapter import Update
from relora.formats.rounding import round_to
from relora.formats.weight_files import (
    MAX_SHARD_SIZE,
    Specs,
    drop_mapped_pages,
    has_nan,
    write_shards,
)
from relora.util.errors import UserError, warn
from relora.util.hub import QUANTIZATION_KEYS

_BLOCK = 2**18  # elements; small enough that a block's temporaries stay in the CPU cache
_BLOCKS_PER_DROP = 32
_TOLERATED_LOSS = 0.1


@dataclass
class Change:
    """What one adapter does to one tensor. `weight` scales its whole difference from the base."""

    weight: float
    replacement: torch.Tensor | None = None
    update: Update | None = None  # for fused experts, the factors have an expert axis
    transposed: bool = False
    token_rows: dict[int, torch.Tensor] = field(default_factory=dict)

    def expert(self, index: int, rows: slice = slice(None)) -> "Change":
        part = replace(self)
        if self.replacement is not None:
            part.replacement = self.replacement[index][rows]
        if self.update:
            part.update = replace(self.update, A=self.update.A[index], B=self.update.B[index][rows])
        return part

    def factors(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return two matrices whose product has the weight's own layout."""
        assert self.update
        A, B = self.update.A, self.update.B
        return (A.mT, B.mT) if self.transposed else (B, A)

    def same_as(self, other: "Change") -> bool:
        if self.update and other.update:
            plain = self.update.magnitude is None and self.update.scale == other.update.scale
            if not (plain and all(map(same_values, self.factors(), other.factors()))):
                return False
        elif self.update or other.update:
            return False
        pairs = [(self.replacement, other.replacement)]
        for token in self.token_rows.keys() | other.token_rows.keys():
            pairs.append((self.token_rows.get(token), other.token_rows.get(token)))
        return all(same_values(*pair) for pair in pairs)


_Task = tuple[str, torch.Tensor, list[Change], torch.dtype]


@dataclass
class Totals:
    """Sums over the changed weights W and their updates D, to measure what rounding loses."""

    changed: set[str] = field(default_factory=set)
    base: float = 0.0  # |W|^2
    update: float = 0.0  # |D|^2
    kept: float = 0.0  # <round(W + D) - W, D>

    @classmethod
    def of(
        cls, name: str, start: torch.Tensor, exact: torch.Tensor, rounded: torch.Tensor
    ) -> "Totals":
        start, exact = start.flatten(), exact.flatten()
        update, kept = exact - start, rounded.flatten().to(start.dtype, copy=True).sub_(start)
        sums = start.dot(start).item(), update.dot(update).item(), kept.dot(update).item()
        return cls({name}, *sums) if sums[1] else cls(base=sums[0], kept=sums[2])

    def add(self, other: "Totals") -> None:
        self.changed |= other.changed
        self.base += other.base
        self.update += other.update
        self.kept += other.kept

    @property
    def lost(self) -> float:
        """The fraction of the update that was lost to rounding."""
        return max(0.0, 1 - self.kept / self.update) if self.update else 0.0

    def report(self, remedy: str) -> list[str]:
        """Return the report's lines, and warn of a large loss with `remedy` as the fix."""
        if not self.update:
            return []
        if self.lost > _TOLERATED_LOSS:
            warn(f"rounding loses {self.lost:.0%} of the update; {remedy} keeps it")
        size = math.sqrt(self.update / self.base) if self.base else math.inf
        return [
            f"size of the update: {100 * size:.3g}% of the norm of those weights",
            f"lost to rounding: {self.lost:.1%} of the update",
        ]


def inner_update(tensor: torch.Tensor, dtype: torch.dtype) -> list[Change]:
    """Return a no-op change if `tensor` will be cast, so that it gets the chosen rounding.

    Tensors without a change are rounded to nearest, which could drop an update merged earlier.
    """
    return [] if tensor.dtype == dtype else [Change(0)]


def same_values(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return first is second
    first, second = _matrix(first), _matrix(second)
    return all(torch.equal(first[rows], second[rows]) for rows in _row_blocks(first))


def merged_blocks(
    tensors: Iterable[_Task], totals: Totals, rounding: str = "nearest"
) -> Iterator[torch.Tensor]:
    """Yield each tensor with its changes, summed in fp32 and rounded once to its dtype."""
    # Having freed one large buffer, glibc keeps smaller ones for reuse. Otherwise it returns each
    # block's temporaries to the system, and their page faults take as long as the arithmetic.
    torch.empty(2**24, dtype=torch.uint8)
    jobs = (job for task in tensors for job in _jobs(*task, rounding))
    threads = torch.get_num_threads()
    # Each block gets one thread, since it is too small to split. Merging also overlaps writing.
    pool = ThreadPoolExecutor(min(threads, 8), initializer=torch.set_num_threads, initargs=(1,))
    try:
        running = deque(pool.submit(job) for job in islice(jobs, 16))
        while running:
            block, sums = running.popleft().result()
            running.extend(pool.submit(job) for job in islice(jobs, 1))
            totals.add(sums)
            yield block
    finally:
        pool.shutdown()
        torch.set_num_threads(threads)


def _jobs(
    name: str,
    base: torch.Tensor,
    changes: list[Change],
    dtype: torch.dtype,
    rounding: str,
    offset: int = 0,
) -> Iterator[Callable]:
    if any(change.update and change.update.A.dim() == 3 for change in changes):
        for expert, weight in enumerate(base):
            own = [change.expert(expert) for change in changes]
            yield from _jobs(name, weight, own, dtype, rounding, expert * weight.numel())
        return
    if not base.is_floating_point() and changes:  # counters and indices cannot be blended
        base = next(change.replacement for change in changes if change.replacement is not None)
        changes = []
    matrix = base.reshape(len(base), -1) if any(c.update for c in changes) else _matrix(base)
    adapters = [(_adapted_rows(matrix, change), change.weight) for change in changes]

    def merge_rows(rows: slice) -> tuple[torch.Tensor, Totals]:
        if not changes and has_nan(matrix[rows]):
            raise UserError(f"{name} holds NaN, so the model is not written. Use intact weights.")
        if not changes and matrix.dtype == dtype:
            return matrix[rows].flatten(), Totals()
        exact = start = matrix[rows].to(_compute_dtype(matrix))
        for adapt, weight in adapters:
            block = adapt(rows, start)
            alone = exact is start and weight == 1  # a replacement then stays exact
            exact = block if alone else exact.add(block - start, alpha=weight)
        first = offset + rows.start * matrix.shape[1]
        # With no update to keep, the nearest value is the best.
        rounded = round_to(exact, dtype, rounding if changes else "nearest", name, first)
        sums = Totals.of(name, start, exact, rounded) if changes else Totals()
        # Scalars may overflow: they are old attention mask values, which transformers ignores.
        overflow = not changes and base.dim() and (rounded.isinf() & exact.isfinite()).any()
        if overflow or not math.isfinite(sums.kept):
            raise UserError(
                f"{name} would be NaN or infinite in {dtype}. Check the base, the adapter and its "
                "weight in the merge, or write a type with a wider range."
            )
        return rounded.flatten(), sums

    yield from (partial(merge_rows, rows) for rows in _row_blocks(matrix))


def _compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.reshape(-1, 1)


def _row_blocks(matrix: torch.Tensor) -> Iterator[slice]:
    # Use multiples of 16 rows, since BLAS sums in a different order for very few rows.
    step = max(16, _BLOCK // max(1, matrix.shape[1]) // 16 * 16)
    for count, start in enumerate(range(0, len(matrix), step)):
        if count % _BLOCKS_PER_DROP == 0:
            drop_mapped_pages()
        yield slice(start, start + step)


def _adapted_rows(base: torch.Tensor, change: Change) -> Callable[..., torch.Tensor]:
    """Return a function that maps (rows, the base's values there) to the adapted values."""
    precision, update = _compute_dtype(base), change.update
    if update:
        left, right = change.factors()
        right = right.to(precision).contiguous()

    def summed(rows: slice, block: torch.Tensor) -> torch.Tensor:
        if change.replacement is not None:
            block = change.replacement.reshape(base.shape)[rows].to(precision)
        if tokens := [token for token in change.token_rows if rows.start <= token < rows.stop]:
            values = torch.stack([change.token_rows[token] for token in tokens]).to(precision)
            block = block.index_copy(0, torch.tensor(tokens) - rows.start, values)
        return block.addmm(left[rows].to(precision), right, alpha=update.scale) if update else block

    if not update or update.magnitude is None:
        return summed
    # DoRA rescales each output's weights. If transposed, those are a column, so read twice.
    magnitude = update.magnitude.flatten()
    if change.transposed:
        squares = (
            summed(rows, base[rows].to(precision)).square().sum(0) for rows in _row_blocks(base)
        )
        gain = magnitude / sum(squares, torch.zeros(())).sqrt()
        return lambda rows, block: summed(rows, block) * gain

    def normalised(rows: slice, block: torch.Tensor) -> torch.Tensor:
        block = summed(rows, block)
        return block * (magnitude[rows] / block.norm(dim=1))[:, None]

    return normalised


def write_plain_model(
    folder: Path,
    config: dict[str, Any],
    specs: Specs,
    tensors: Iterable[tuple[str, torch.Tensor, list[Change]]],
    rounding: str,
    max_shard_size: int = MAX_SHARD_SIZE,
) -> Totals:
    """Write a merged model. `tensors` yields (stored name, base value, changes) for each spec."""
    totals = Totals()
    tasks = ((name, start, changes, specs[name][0]) for name, start, changes in tensors)
    folder.mkdir(exist_ok=True)
    write_shards(folder, specs, merged_blocks(tasks, totals, rounding), max_shard_size)
    (folder / "config.json").write_text(json.dumps(_unquantized(config), indent=2) + "\n")
    return totals


def set_dtype(config: dict[str, Any], dtype: torch.dtype) -> None:
    """Set `dtype` or `torch_dtype`, whichever is used, in the config and its sub-configs."""
    if "torch_dtype" not in config:
        config["dtype"] = None
    for part in (config, *config.values()):
        if isinstance(part, dict):
            for key in part.keys() & {"dtype", "torch_dtype"}:
                part[key] = str(dtype).removeprefix("torch.")


def _unquantized(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config without quantization entries, since we write unquantized weights."""
    return {
        key: _unquantized(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in QUANTIZATION_KEYS
    }
