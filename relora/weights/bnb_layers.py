"""Reading and rewriting the weight of bitsandbytes' own 4-bit and 8-bit layers.

`stored` is always a layer's `state_dict` without its bias: the codes, and their scales.
"""

import copy
from typing import Any

import torch
from bitsandbytes import functional as bnb
from bitsandbytes.nn import Int8Params, Params4bit
from torch.nn.functional import pad

from relora.seeds import derive_seed
from relora.weights.quantize import dequantize, quantize

Stored = dict[str, torch.Tensor]


def layer_attributes(layer: Any, stored: Stored) -> dict[str, Any]:
    """What to set on `layer`, so that it computes with `stored`."""
    codes, scales = _codes_and_scales(stored, layer.weight.device)
    if "SCB" in stored:
        state = copy.copy(layer.state)  # a pending backward pass still reads the present one
        state.reset_grads()
        state.CB, state.SCB = codes, scales
        return {"weight": Int8Params(codes, False, CB=codes, SCB=scales), "state": state}
    options = scales.blocksize, scales.nested, scales.quant_type, codes.dtype
    weight = Params4bit(codes, False, scales, *options, bnb_quantized=True)
    return {"weight": weight, "quant_state": scales}


def with_update(stored: Stored, update: torch.Tensor, name: str) -> Stored:
    """`stored` plus `update`, quantized as `stored` is.

    The stored values lie on the grid, so rounding to nearest would lead back to them and drop any
    small update. Stochastic rounding keeps it on average.
    """
    codes, scales = _codes_and_scales(stored, update.device)
    if "SCB" in stored:
        levels = torch.linspace(-1, 1, 255, device=update.device)
        exact = dequantize(codes, scales) + update
        codes, scales = quantize(_onto_grid(exact, levels, exact.shape[1], name), "int8", False)
        return stored | {"weight": codes, "SCB": scales}
    dtype = scales.dtype
    exact = dequantize(codes.view(torch.uint8), scales) + update
    codes, scales = bnb.quantize_4bit(
        _onto_grid(exact, scales.code.unique(), scales.blocksize, name),
        blocksize=scales.blocksize,
        compress_statistics=scales.nested,
        quant_type=scales.quant_type,
        quant_storage=codes.dtype,
    )
    scales.dtype = dtype
    return {"weight": codes} | scales.as_dict(packed=True)


def _codes_and_scales(stored: Stored, device: torch.device) -> tuple[torch.Tensor, Any]:
    codes = stored["weight"].to(device)
    if "SCB" in stored:
        return codes, stored["SCB"].to(device)
    statistics = {key: value for key, value in stored.items() if key != "weight"}
    return codes, bnb.QuantState.from_dict(statistics, device)


def _onto_grid(exact: torch.Tensor, levels: torch.Tensor, block: int, name: str) -> torch.Tensor:
    """Each entry goes to the level above or below it, with a chance that follows the distance.

    `levels` run from -1 to 1, in units of the largest entry of each block.
    """
    blocks = pad(exact.flatten(), (0, -exact.numel() % block)).view(-1, block)
    largest = blocks.abs().amax(1, keepdim=True).clamp(min=1e-30)
    values = blocks / largest
    index = torch.searchsorted(levels, values, out_int32=True).clamp(1, len(levels) - 1)
    below, above = levels[index - 1], levels[index]
    generator = torch.Generator(exact.device).manual_seed(derive_seed("rounding", name))
    noise = torch.rand(values.shape, generator=generator, device=exact.device)
    rounded = torch.where(values > below.lerp(above, noise), above, below) * largest
    return rounded.flatten()[: exact.numel()].view_as(exact)
