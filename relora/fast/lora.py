"""A faster `forward` for PEFT's LoRA layers, which picks the cheapest order of matmuls."""

from types import MethodType
from typing import Any

import torch
from torch import nn

from relora.fast.hooks import is_hooked
from relora.inits import linear_lora_layers
from relora.restart import ADAPTER, factors, is_transposed, magnitude
from relora.weights.precision import LowPrecisionLinear, compute_dtype


def speed_up_lora(model: nn.Module) -> None:
    for layer in linear_lora_layers(model).values():
        if magnitude(layer) is None:
            # with `partial`, torch.compile would compile each layer separately
            layer.forward = MethodType(_forward, layer)


def _forward(layer: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    base, dropout, scale = layer.base_layer, layer.lora_dropout[ADAPTER], layer.scaling[ADAPTER]
    is_usual = layer.active_adapters == [ADAPTER] and not (layer.disable_adapters or layer.merged)
    parts = base, dropout, layer.lora_A[ADAPTER], layer.lora_B[ADAPTER]
    if args or kwargs or not is_usual or is_hooked(*parts):
        return type(layer).forward(layer, x, *args, **kwargs)
    a, b = factors(layer)
    inputs, outputs = a.shape[1], b.shape[0]
    tokens = x.reshape(-1, inputs).to(compute_dtype(x))
    # Forming W + BA in both forward and backward costs 2 * r * inputs * outputs. A separate LoRA
    # branch costs r * (inputs + outputs) more for each token.
    sum_is_cheaper = len(tokens) * (inputs + outputs) > 2 * inputs * outputs
    drops = layer.training and not isinstance(dropout, nn.Identity)
    is_frozen = not any(p.requires_grad for p in base.parameters() if p.ndim > 1)
    # In 16 bits or fewer, the sum would round the update away.
    is_low_precision = isinstance(base, LowPrecisionLinear)
    if is_frozen and not drops and is_low_precision and not torch.compiler.is_compiling():
        result = _low_precision_product(tokens, base, a, b, scale)
        result = result if base.bias is None else result + base.bias.to(tokens.dtype)
    elif is_frozen and not drops and not is_low_precision and sum_is_cheaper:
        weight = base.weight.T if is_transposed(base) else base.weight
        result = _SummedProduct.apply(tokens, weight, a, b, scale)
        result = result if base.bias is None else result + base.bias.to(tokens.dtype)
    else:
        if drops and type(dropout) is nn.Dropout and not torch.compiler.is_compiling():
            projected = _DroppedProduct.apply(tokens, a.to(tokens.dtype), dropout.p)
        else:
            projected = dropout(tokens) @ a.to(tokens.dtype).T
        result = base(tokens).addmm_(projected * scale, b.to(tokens.dtype).T)
    return result.view(*x.shape[:-1], outputs)


def _low_precision_product(
    x: torch.Tensor, base: LowPrecisionLinear, a: torch.Tensor, b: torch.Tensor, scale: float
) -> torch.Tensor:
    """x @ W.T + s x @ A.T @ B.T, summed in one tensor in both forward and backward.

    W's product comes last. Activation checkpointing stops at a block's last saved tensor, so it
    does not recompute that product for the block's last layer.
    """
    result = _AdapterProduct.apply(x, base, a, b, scale)
    with torch.no_grad():
        base.product(x, into=result)
    return result


class _AdapterProduct(torch.autograd.Function):
    """The adapter's part of `_low_precision_product`. Its backward covers W's part too."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, base: Any, a: torch.Tensor, b: torch.Tensor, scale: float
    ) -> torch.Tensor:
        a, b = a.to(x.dtype), b.to(x.dtype)
        projected = (x @ a.T).mul_(scale)
        ctx.save_for_backward(x, a, b, projected)
        ctx.base, ctx.scale = base, scale
        return projected @ b.T

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> Any:
        x, a, b, projected = ctx.saved_tensors
        d_projected = (dy @ b).mul_(ctx.scale)
        da, db = d_projected.T @ x, (projected.T @ dy).T  # a CPU is faster at wide results
        del x  # if it was recomputed, this makes room for its gradient
        dx = None
        if ctx.needs_input_grad[0]:
            dx = ctx.base.product(dy, backward=True, into=d_projected @ a)
        return dx, None, da, db, None


class _DroppedProduct(torch.autograd.Function):
    """dropout(x) @ A.T. Saves x and a boolean mask for backward, not a dropped-out copy of x."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, a: torch.Tensor, p: float) -> torch.Tensor:
        ctx.gain = 1 / (1 - p) if p < 1 else 0
        if x.device.type == "cpu":
            # A CPU draws random numbers slowly, so each draw of 64 bits decides four elements.
            bits = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
            lowest = min(round(p * 2**16), 2**16 - 1) - 2**15
            is_kept = (bits.view(torch.int16)[: x.numel()] >= lowest).view(x.shape)
            dropped, factor = _as_numbers(is_kept, x.dtype).mul_(x), a * ctx.gain
        else:
            (dropped, is_kept), factor = torch.native_dropout(x, p, True), a
        ctx.save_for_backward(x, a, is_kept)
        return dropped @ factor.T

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> Any:
        (x, a, is_kept), dy = ctx.saved_tensors, dy * ctx.gain
        mask = _as_numbers(is_kept, x.dtype)
        dx = (dy @ a).mul_(mask) if ctx.needs_input_grad[0] else None
        return dx, dy.T @ mask.mul_(x), None


def _as_numbers(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return mask.view(torch.uint8).to(dtype)  # a CPU converts bytes faster than booleans


class _SummedProduct(torch.autograd.Function):
    """x @ (W + s B A).T, with gradients for x and the factors. Backward recomputes the sum."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, w: torch.Tensor, a: torch.Tensor, b: torch.Tensor, scale: float
    ) -> torch.Tensor:
        ctx.save_for_backward(x, w, a, b)
        ctx.scale = scale
        return x @ _summed(w, a, b, scale, x.dtype).T

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> Any:
        x, w, a, b = ctx.saved_tensors
        dx = dy @ _summed(w, a, b, ctx.scale, dy.dtype) if ctx.needs_input_grad[0] else None
        a, b = (a * ctx.scale).to(dy.dtype), (b * ctx.scale).to(dy.dtype)
        if w.numel() < 2 * len(a) * sum(w.shape):  # at a high rank, the dense gradient is cheaper
            dense = dy.T @ x
            return dx, None, b.T @ dense, dense @ a.T, None
        return dx, None, (x.T @ (dy @ b)).T, dy.T @ (x @ a.T), None


def _summed(
    w: torch.Tensor, a: torch.Tensor, b: torch.Tensor, scale: float, dtype: torch.dtype
) -> torch.Tensor:
    with torch.autocast(w.device.type, enabled=False):  # summed in float32, rounded once
        return torch.addmm(w, b, a, alpha=scale).to(dtype)
