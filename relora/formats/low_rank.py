"""Changing an adapter's rank: without loss for serving, or by a truncated SVD for a lower rank."""

from dataclasses import dataclass, replace

import torch
from torch.nn.functional import pad

from relora.formats.adapter import Adapter, Update
from relora.formats.factors import as_factors, by_expert, full_rank, join_experts

_NEGLIGIBLE = 1e-7  # relative to the largest singular value; about float32's precision


@dataclass
class Share:
    """The squared norm of an adapter's updates, before and after their rank is lowered."""

    total: float = 0.0
    kept: float = 0.0

    def add(self, squares: torch.Tensor, rank: int) -> None:
        """Count one update, given its squared singular values, largest first."""
        self.total += squares.sum().item()
        self.kept += squares[..., :rank].sum().item()

    @property
    def value(self) -> float:
        return self.kept / self.total if self.total else 1.0


def for_serving(adapter: Adapter) -> Adapter:
    """Return the same updates with one rank and one scale, in factors that round well to bf16.

    Inference servers ignore per-layer ranks and alphas, and round the factors as they load them.
    """
    updates = {module: _balanced(update) for module, update in adapter.updates.items()}
    rank = max((len(update.A) for update in updates.values()), default=0)
    for module, update in updates.items():
        if missing := rank - len(update.A):
            a = pad(update.A.flatten(1), (0, 0, 0, missing))
            b = pad(update.B.flatten(1), (0, missing))
            updates[module] = _with_factors(update, a, b)
    return replace(adapter, updates=updates, peft_folder=None)


def closest_adapter(adapter: Adapter, rank: int) -> tuple[Adapter, Share]:
    share, updates = Share(), {}
    for module, update in adapter.updates.items():
        a, b, squares = _singular_factors(update)
        share.add(squares * update.scale**2, rank)
        updates[module] = _with_factors(update, *join_experts(a[:, :rank], b[..., :rank]))
    return for_serving(replace(adapter, updates=updates)), share


def closest_factors(
    matrices: torch.Tensor, rank: int, share: Share
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the best A and B of this rank for an update of shape (experts or 1, out, in)."""
    matrices = matrices.cpu() if matrices.is_mps else matrices  # MPS has no eigh
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    size = wide.norm().clamp(min=1e-30)  # so that no square underflows
    # The eigenvectors of the smaller Gram matrix take a fraction of an SVD's time.
    squares, vectors = torch.linalg.eigh((wide / size) @ (wide / size).mT)
    share.add(squares.flip(-1).clamp(min=0) * size**2, rank)
    top = vectors.flip(-1)[..., :rank]
    return join_experts(top.mT, matrices @ top) if is_tall else join_experts(top.mT @ matrices, top)


def _balanced(update: Update) -> Update:
    """Rewrite an update with scale 1, no unused rank, and balanced factors that do not cancel."""
    if len(update.A) >= full_rank(update.A, update.B, update.experts):
        # At full rank, an identity factor is as good as singular vectors, and much faster.
        a, b = by_expert(update.A.cpu(), update.B.cpu(), update.experts, torch.float64)
        a, b = as_factors((b @ a).float())
    else:
        a, b, squares = _singular_factors(update)
        is_needed = squares > _NEGLIGIBLE**2 * squares[:, :1]
        rank = max(1, int(is_needed.sum(1).max()))
        a, b = join_experts(a[:, :rank], b[..., :rank])
    b = update.scale * b
    if a.any() and b.any():  # a power of two scales exactly, and keeps both in fp16's range
        gain = 2 ** (b.norm() / a.norm()).sqrt().log2().round()
        a, b = a * gain, b / gain
    bias = None if update.bias is None else update.scale * update.bias.float()
    return replace(_with_factors(update, a, b), scale=1.0, bias=bias)


def _singular_factors(update: Update) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return `sqrt(S) V^T`, `U sqrt(S)` and `S^2` from the SVD of each expert's B @ A.

    This is computed in float64, since the factors may be far larger than their product.
    """
    a, b = by_expert(update.A.cpu(), update.B.cpu(), update.experts, torch.float64)
    basis, triangle = torch.linalg.qr(a.mT)
    b = b @ triangle.mT
    vectors = torch.linalg.eigh(b.mT @ b).eigenvectors.flip(-1)
    a, b = (basis @ vectors).mT, b @ vectors
    values = b.norm(dim=1, keepdim=True)
    roots = values.sqrt().clamp(min=1e-30)
    return (a * roots.mT).float(), (b / roots).float(), values[:, 0].square()


def _with_factors(update: Update, a: torch.Tensor, b: torch.Tensor) -> Update:
    """Return `update` with new factors, reshaped to have a convolution's kernel axes again."""
    a, b = a.view(-1, *update.A.shape[1:]), b.view(len(b), -1, *update.B.shape[2:])
    return replace(update, A=a, B=b)
