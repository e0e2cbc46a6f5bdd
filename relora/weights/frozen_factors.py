"""On a quantized weight, finished cycles run as frozen low-rank factors next to the weight.

Requantizing would round most of a cycle's update away and change the quantization error, which the
adapter has adapted to. So the weight stays as it is until the factors reach `max_frozen_rank`.
"""

from collections.abc import Callable

import torch
from torch import nn

from relora.formats.factors import by_expert, join_experts, orthonormal
from relora.seeds import generator_for
from relora.sharded import assign, whole

Factors = tuple[torch.Tensor, torch.Tensor]  # A and B

_POWER_ITERATIONS = 4
_REFITS = 4


def max_frozen_rank(inputs: int, outputs: int, at_least: int) -> int:
    """The rank at which the factors have an eighth as many entries as the weight."""
    rank = inputs * outputs // (8 * (inputs + outputs))
    return min(max(rank, at_least), inputs, outputs)


def fit_factors(
    target: torch.Tensor,
    update: torch.Tensor,
    rank: int,
    quantized: Callable[[torch.Tensor], torch.Tensor],
) -> Factors:
    """Find A and B of `rank` such that `quantized(target - B @ A) + B @ A` is close to `target`.

    They start as the top singular directions of `update`. Then, as in LoftQ, they are fitted to the
    quantization error. Fused experts have a leading axis, and are fitted one by one.
    """
    start = torch.randn(update.shape[-1], rank, generator=generator_for("frozen factors"))
    basis = start.to(update)
    # Power iteration is far cheaper than an SVD, and gives all processes the same signs.
    for _ in range(_POWER_ITERATIONS):
        basis = orthonormal(update.mT @ orthonormal(update @ basis))
    b = update @ basis
    del update  # this and the in-place steps keep the peak at a few copies of the weight
    for _ in range(_REFITS):
        missed = quantized((-b @ basis.mT).add_(target)).neg_().add_(target)
        basis = orthonormal(missed.mT @ orthonormal(missed @ basis))
        b = missed @ basis
        del missed
    return join_experts(basis.mT, b) if target.ndim == 3 else (basis.T.contiguous(), b)


class FrozenFactors(nn.Module):
    """A frozen A and B, allocated once at the highest rank of the run and padded with zeros.

    FSDP and torch.compile need the fixed shape, and a lack of memory shows at the first step.
    """

    a: torch.Tensor  # (capacity, experts * inputs)
    b_t: torch.Tensor  # (capacity, experts * outputs)

    def __init__(self, a: torch.Tensor, b_t: torch.Tensor, is_sharded: bool) -> None:
        super().__init__()
        self.capacity, self._rank = len(a), 0
        for name, zeros in {"a": a, "b_t": b_t}.items():  # FSDP shards only parameters
            setattr(self, name, nn.Parameter(zeros, requires_grad=False) if is_sharded else zeros)

    def store(self, a: torch.Tensor, b: torch.Tensor) -> None:
        self._rank = len(a)
        for kept, factor in ((self.a, a), (self.b_t, b.T)):
            assign(kept, nn.functional.pad(factor, (0, 0, 0, self.capacity - len(a))))

    def read(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """Return A and B. Under torch.compile they keep their padding, to avoid recompiling."""
        rank = self.capacity if torch.compiler.is_compiling() else self._rank
        return whole(self.a)[:rank].to(dtype), whole(self.b_t)[:rank].to(dtype).T

    def add_to(self, weights: torch.Tensor, transposed: bool = False) -> None:
        """Add B @ A in place to `weights`, which has one matrix for each expert."""
        a, b = by_expert(*self.read(weights.dtype), len(weights), weights.dtype)
        weights.baddbmm_(*((a.mT, b.mT) if transposed else (b, a)))
