"""Converting between LoRA factors and the matrices B @ A, one matrix for each fused expert."""

import torch


def full_rank(a: torch.Tensor, b: torch.Tensor, experts: int = 0) -> int:
    return min(a.shape[1:].numel(), len(b)) // (experts or 1)


def product(a: torch.Tensor, b: torch.Tensor, experts: int = 0) -> torch.Tensor:
    """Return B @ A, of shape (experts or 1, outputs, inputs)."""
    a, b = by_expert(a, b, experts)
    return b @ a


def as_factors(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return A and B whose `product` is exactly `matrices`: one of the two is the identity."""
    experts, outputs, inputs = matrices.shape
    identity = torch.eye(min(outputs, inputs), device=matrices.device).expand(experts, -1, -1)
    if inputs <= outputs:
        return join_experts(identity, matrices)
    return join_experts(matrices, identity)


def by_expert(
    a: torch.Tensor, b: torch.Tensor, experts: int, dtype: torch.dtype = torch.float32
) -> tuple[torch.Tensor, torch.Tensor]:
    a, b, count = a.flatten(1).to(dtype), b.flatten(1).to(dtype), experts or 1
    return a.unflatten(1, (count, -1)).transpose(0, 1), b.unflatten(0, (count, -1))


def join_experts(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return a.transpose(0, 1).flatten(1).contiguous(), b.flatten(0, 1).contiguous()


def orthonormal(columns: torch.Tensor) -> torch.Tensor:
    """Orthonormalize the columns by QR, with the signs fixed so that rounding cannot flip them."""
    q, r = torch.linalg.qr(columns)
    return q * torch.where(r.diagonal(dim1=-2, dim2=-1) < 0, -1.0, 1.0).unsqueeze(-2)
