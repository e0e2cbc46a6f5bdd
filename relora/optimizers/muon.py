"""Muon's orthogonalized update, a linear-time form of it, and a Muon that is fast on a CPU."""

import math

import torch
from torch.nn.functional import pad

from relora.weights.cycles import without_tf32

# A Newton-Schulz step maps each singular value s to A * s + B * s**3 + C * s**5.
_A, _B, _C, _STEPS = 3.4445, -4.775, 2.0315, 5
_BLOCK_SIZE = 32  # a larger block learns a little better, and costs more
_TINY = 1e-7  # a smaller norm is treated as this, so that a zero gradient stays zero


class Float32Muon(torch.optim.Muon):
    """Muon in float32 on a CPU. PyTorch's uses bfloat16 matmuls, which are slow on most CPUs.

    It corresponds to adjust_lr_fn="match_rms_adamw" with the default Newton-Schulz iterations.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None):
                state, momentum, lr = self.state[weight], group["momentum"], group["lr"]
                if "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                average = state["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
                update = weight.grad.lerp(average, momentum) if group["nesterov"] else average
                weight.mul_(1 - lr * group["weight_decay"])
                weight.add_(orthogonalised(update), alpha=-lr * muon_gain(weight))


def muon_gain(weight: torch.Tensor) -> float:
    """Return the factor that gives Muon's update the size of AdamW's, so one lr suits both."""
    return 0.2 * max(weight.shape[-2:]) ** 0.5


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """Move the singular values of a matrix, or a batch of them, near 1 by Newton-Schulz steps."""
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if is_tall else matrix  # the side that makes the smaller Gram matrix
    x = x.to(torch.bfloat16 if x.is_cuda else torch.float32)
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=_TINY)
    add_product = torch.addmm if x.ndim == 2 else torch.baddbmm
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x.mT if is_tall else x


def orthogonalised_in_blocks(matrix: torch.Tensor) -> torch.Tensor:
    """Normalize a wide matrix's columns, then orthogonalize each block of 32 rows on its own.

    A tall matrix is treated as its transpose. The time is linear in the number of entries.
    A float32 `matrix` is overwritten.
    """
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    x = (matrix.mT if is_tall else matrix).float()
    rows = x.shape[-2]
    count = math.ceil(rows / _BLOCK_SIZE)
    if rows % count:
        x = pad(x, (0, 0, 0, -rows % count))
    result = x.square()  # this buffer is used twice, and has the memory layout of `x`
    x.mul_(result.sum(-2, keepdim=True).clamp_(min=_TINY**2).rsqrt_())
    blocks = x.unflatten(-2, (count, -1))
    with without_tf32():  # the Gram matrix squares the condition number, so it needs every bit
        whitening = _inverse_square_root((blocks @ blocks.mT).flatten(0, -3))
        whitening = whitening.unflatten(0, blocks.shape[:-2])
        torch.matmul(whitening, blocks, out=result.view(blocks.shape))
    return result[..., :rows, :].mT if is_tall else result[..., :rows, :]


def _inverse_square_root(grams: torch.Tensor) -> torch.Tensor:
    """Given a batch of X @ X.T, return each Q for which Q @ X is `orthogonalised(X)`.

    The Newton-Schulz steps run on the small Q, so they never read X.
    """
    size = grams.shape[-1]
    identity = torch.eye(size, device=grams.device).expand_as(grams)
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1).clamp_(min=_TINY**2)
    pair = torch.cat([identity, grams], 2).mul_(squared_norms.rsqrt_()[:, None, None])
    for _ in range(_STEPS):  # `pair` is Q beside Q @ X @ X.T
        gram = pair[..., size:] @ pair[..., :size].mT
        pair = pair.baddbmm(gram.baddbmm(gram, gram, beta=_B, alpha=_C), pair, beta=_A)
    return pair[..., :size]
