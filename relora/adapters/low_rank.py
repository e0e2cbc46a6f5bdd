"""Updates at a lower rank: the same one at the layer's full rank, or the closest one below it."""

from dataclasses import dataclass, replace

import torch

from relora.adapters.plain import Adapter, Update


@dataclass
class Share:
    """Sums of squares over an adapter's updates, before and after their rank is lowered."""

    whole: float = 0.0
    kept: float = 0.0

    def add(self, squares: torch.Tensor, rank: int) -> None:
        """`squares` are the squared singular values, largest first."""
        self.whole += squares.sum().item()
        self.kept += squares[..., :rank].sum().item()

    @property
    def value(self) -> float:
        return self.kept / self.whole if self.whole else 1.0


def full_rank(a: torch.Tensor, b: torch.Tensor, experts: int = 0) -> int:
    return min(a.shape[1:].numel(), len(b)) // (experts or 1)


def product(a: torch.Tensor, b: torch.Tensor, experts: int = 0) -> torch.Tensor:
    """B @ A, of shape (experts or 1, outputs, inputs)."""
    a, b = _by_expert(a, b, experts)
    return b @ a


def as_factors(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A and B whose `product` is exactly `matrices`: one of the two is the identity."""
    experts, outputs, inputs = matrices.shape
    identity = torch.eye(min(outputs, inputs), device=matrices.device).expand(experts, -1, -1)
    return _joined(identity, matrices) if inputs <= outputs else _joined(matrices, identity)


def at_most_full_rank(update: Update) -> Update:
    if len(update.A) <= full_rank(update.A, update.B, update.experts):
        return update
    return _with_factors(update, *as_factors(product(update.A, update.B, update.experts)))


def closest_adapter(adapter: Adapter, rank: int) -> tuple[Adapter, Share]:
    """With one scale for all layers, since servers read no other."""
    share, scale = Share(), next((u.scale for u in adapter.updates.values() if u.scale), 1.0)
    updates = {}
    for module, update in adapter.updates.items():
        ratio = update.scale / scale
        bias = None if update.bias is None else ratio * update.bias.float()
        update = replace(update, B=ratio * update.B.float(), scale=scale, bias=bias)
        a, b = _by_expert(update.A, update.B, update.experts)
        # B @ A = left @ core @ right.T, with orthonormal sides: only the core needs an SVD.
        (left, b), (right, a) = torch.linalg.qr(b), torch.linalg.qr(a.mT)
        u, values, v = torch.linalg.svd(b @ a.mT, full_matrices=False)
        share.add(values.square(), rank)
        roots = values[:, :rank, None].sqrt()
        factors = _joined(roots * v[:, :rank] @ right.mT, left @ u[..., :rank] * roots.mT)
        updates[module] = _with_factors(update, *factors)
    return replace(adapter, updates=updates, peft_folder=None), share


def closest_factors(
    matrices: torch.Tensor, rank: int, share: Share
) -> tuple[torch.Tensor, torch.Tensor]:
    """A and B for a dense update of shape (experts or 1, outputs, inputs)."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    size = wide.norm().clamp(min=1e-30)  # so that no square underflows
    # The eigenvectors of the smaller Gram matrix take a fraction of an SVD's time.
    squares, vectors = torch.linalg.eigh((wide / size) @ (wide / size).mT)
    share.add(squares.flip(-1).clamp(min=0) * size**2, rank)
    top = vectors.flip(-1)[..., :rank]
    return _joined(top.mT, matrices @ top) if is_tall else _joined(top.mT @ matrices, top)


def _by_expert(a: torch.Tensor, b: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    a, b, count = a.flatten(1).float(), b.flatten(1).float(), experts or 1
    return a.unflatten(1, (count, -1)).transpose(0, 1), b.unflatten(0, (count, -1))


def _joined(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return a.transpose(0, 1).flatten(1).contiguous(), b.flatten(0, 1).contiguous()


def _with_factors(update: Update, a: torch.Tensor, b: torch.Tensor) -> Update:
    """A convolution's factors get their kernel's axes back."""
    a, b = a.view(-1, *update.A.shape[1:]), b.view(len(b), -1, *update.B.shape[2:])
    return replace(update, A=a, B=b)
