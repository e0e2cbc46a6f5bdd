"""Gated MLPs and RMS norms that recompute their cheap activations instead of storing them.

A module is patched only if its own `forward` matches our formula on a test input.
"""

import copy
from collections.abc import Callable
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
        elif type(module).__name__.endswith("RMSNorm") and _is_plain_rms_norm(module):
            module.forward = MethodType(_rms_norm, module)


def _swiglu_mlp(mlp: Any, x: torch.Tensor) -> torch.Tensor:
    """The MLP's forward under activation checkpointing, which already recomputes activations."""
    if is_hooked(mlp.act_fn):
        return type(mlp).forward(mlp, x)
    return mlp.down_proj(_SwiGLU.apply(mlp.gate_proj(x), mlp.up_proj(x)))


def _recomputing_mlp(mlp: Any, x: torch.Tensor) -> torch.Tensor:
    """The MLP's forward. Backward recomputes the input of `down_proj` from `gate` and `up`."""
    if is_hooked(mlp.act_fn):
        return type(mlp).forward(mlp, x)
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    hidden = _SwiGLU.apply(gate, up)
    address, count, inputs = hidden.data_ptr(), hidden.numel(), (gate.detach(), up.detach())

    def pack(saved: torch.Tensor) -> Callable[[], torch.Tensor]:
        if saved.data_ptr() == address and saved.numel() == count and saved.is_contiguous():
            shape = saved.shape
            return lambda: _swiglu(*inputs).view(shape)
        kept = saved.detach()  # keeping its graph would create a reference cycle
        return lambda: kept

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda restore: restore()):
        return mlp.down_proj(hidden)


def _swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return functional.silu(gate).mul_(up)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return _swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> Any:
        gate, up = ctx.saved_tensors
        d_gate = dy * up
        torch.ops.aten.silu_backward(d_gate, gate, grad_input=d_gate)
        return d_gate, _swiglu(gate, dy)


def _rms_norm(norm: Any, x: torch.Tensor) -> torch.Tensor:
    weight = norm.weight.float()  # FSDP may have gathered it in 16 bits
    if x.device.type == "cpu":
        return _RMSNorm.apply(x.float(), weight, norm.variance_epsilon)
    return functional.rms_norm(x.float(), x.shape[-1:], weight, norm.variance_epsilon)


class _RMSNorm(torch.autograd.Function):
    """RMSNorm for CPUs, since PyTorch has a fused kernel only for GPUs."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_() / x.shape[-1]
        inverse = (mean_square + eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse)
        return (x * inverse).mul_(weight)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> Any:
        x, weight, inverse = ctx.saved_tensors
        scaled = dy * inverse
        product = scaled * x
        d_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        pull = (product @ weight)[..., None] * inverse.square() / x.shape[-1]
        return scaled.mul_(weight).addcmul_(x, pull, value=-1), d_weight, None


def is_swiglu_mlp(mlp: nn.Module) -> bool:
    if dict(mlp.named_children()).keys() != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return False
    parts = dict.fromkeys(["gate_proj", "down_proj"], nn.Identity()) | {"up_proj": torch.neg}
    return _computes(mlp, parts, lambda x: functional.silu(x) * -x)


def _is_plain_rms_norm(norm: Any) -> bool:
    weight, eps = torch.linspace(-2, 3, 8), getattr(norm, "variance_epsilon", None)
    return (
        eps is not None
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
