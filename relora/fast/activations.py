"""Gated MLPs and RMS norms that recompute their cheap activations instead of storing them.

A module is patched only if its own `forward` matches our formula on a test input.
"""

import copy
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from relora.fast.hooks import is_hooked


def recompute_activations(model: nn.Module, checkpointing: bool) -> None:
    for module in model.modules():
        if is_swiglu_mlp(module):
            module.forward = MethodType(_swiglu_mlp if checkpointing else _recomputing_mlp, module)
        elif is_plain_rms_norm(module):
            module.forward = MethodType(_rms_norm, module)


def _swiglu_mlp(mlp: Any, x: torch.Tensor) -> torch.Tensor:
    """The MLP's forward under activation checkpointing, which already recomputes activations."""
    if is_hooked(mlp.act_fn):
        return type(mlp).forward(mlp, x)
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    return mlp.down_proj(_SwiGLU.apply(gate, up, [], is_hooked(mlp.down_proj)))


def _recomputing_mlp(mlp: Any, x: torch.Tensor) -> torch.Tensor:
    """The MLP's forward. Backward recomputes the input of `down_proj` from `gate` and `up`."""
    if is_hooked(mlp.act_fn):
        return type(mlp).forward(mlp, x)
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    recomputed_silu: list[torch.Tensor] = []
    hidden = _SwiGLU.apply(gate, up, recomputed_silu, is_hooked(mlp.down_proj))
    address, count = hidden.data_ptr(), hidden.numel()
    gate, up = gate.detach(), up.detach()

    def recompute(shape: torch.Size) -> torch.Tensor:
        recomputed_silu[:] = [functional.silu(gate)]
        return (recomputed_silu[0] * up).view(shape)

    def pack(saved: torch.Tensor) -> Callable[[], torch.Tensor]:
        if saved.data_ptr() == address and saved.numel() == count and saved.is_contiguous():
            return partial(recompute, saved.shape)
        kept = saved.detach()  # keeping its graph would create a reference cycle
        return lambda: kept

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda restore: restore()):
        return mlp.down_proj(hidden)


class _SwiGLU(torch.autograd.Function):
    """silu(gate) * up.

    Backward takes silu(gate) out of `recomputed_silu`, if it is there by then. It overwrites the
    output's gradient, unless `is_hooked` says that a hook may have kept that tensor.
    """

    @staticmethod
    def forward(
        ctx: Any, gate: torch.Tensor, up: torch.Tensor, recomputed_silu: list, is_hooked: bool
    ) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        ctx.recomputed_silu, ctx.is_hooked = recomputed_silu, is_hooked
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> Any:
        gate, up = ctx.saved_tensors
        silu = ctx.recomputed_silu.pop() if ctx.recomputed_silu else functional.silu(gate)
        d_up = silu.mul_(dy)
        d_gate = dy * up if ctx.is_hooked else dy.mul_(up)
        torch.ops.aten.silu_backward(d_gate, gate, grad_input=d_gate)
        return d_gate, d_up, None, None


def _rms_norm(norm: Any, x: torch.Tensor) -> torch.Tensor:
    """Computes in float32, but saves its input and returns its output in the input's type."""
    weight = norm.weight.to(x.dtype)
    if x.device.type == "cpu":
        return _RMSNorm.apply(x, weight, norm.variance_epsilon)
    with torch.autocast(x.device.type, enabled=False):  # or it would save a float32 copy of x
        return functional.rms_norm(x, x.shape[-1:], weight, norm.variance_epsilon)


class _RMSNorm(torch.autograd.Function):
    """RMSNorm for CPUs, since PyTorch has a fused kernel only for GPUs."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        exact = x.float()
        mean_square = torch.linalg.vector_norm(exact, dim=-1, keepdim=True).square_() / x.shape[-1]
        inverse = (mean_square + eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse)
        return (exact * inverse).mul_(weight.float()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> Any:
        x, weight, inverse = (saved.float() for saved in ctx.saved_tensors)
        scaled = dy.float() * inverse
        product = scaled * x
        d_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        pull = (product @ weight)[..., None] * inverse.square() / x.shape[-1]
        return scaled.mul_(weight).addcmul_(x, pull, value=-1), d_weight, None


def is_swiglu_mlp(mlp: nn.Module) -> bool:
    if dict(mlp.named_children()).keys() != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return False
    parts = dict.fromkeys(["gate_proj", "down_proj"], nn.Identity()) | {"up_proj": torch.neg}
    return _computes(mlp, parts, lambda x: functional.silu(x) * -x)


def is_plain_rms_norm(norm: Any) -> bool:
    weight, eps = torch.linspace(-2, 3, 8), getattr(norm, "variance_epsilon", None)
    return (
        type(norm).__name__.endswith("RMSNorm")
        and eps is not None
        and [parameter.ndim for parameter in norm.parameters()] == [1]
        and _computes(norm, {"weight": weight}, lambda x: functional.rms_norm(x, [8], weight, eps))
    )


def _computes(module: nn.Module, parts: dict[str, Any], expected: Callable) -> bool:
    """Whether the class's `forward` equals `expected` when its attributes are set to `parts`.

    The test input is large enough to trigger any clamp.
    """
    if type(module).forward.__code__.co_argcount != 2:
        return False
    stand_in = copy.copy(module)
    vars(stand_in).update(parts)
    x = torch.linspace(-50, 90, 48).view(2, 3, 8)
    try:
        return torch.allclose(type(module).forward(stand_in, x), expected(x), atol=1e-5)
    except (RuntimeError, TypeError, AttributeError):
        return False
