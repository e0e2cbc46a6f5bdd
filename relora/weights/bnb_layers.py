"""Reading and rewriting the weight of bitsandbytes' own 4-bit and 8-bit layers.

`stored` is always a layer's `state_dict` without its bias: the quantized values ("codes"), and
their scales.
"""

import copy
from typing import Any

import torch
from bitsandbytes import functional as bnb
from bitsandbytes.nn import Int8Params, Params4bit

from relora.weights.quantize import dequantize, quantize

Stored = dict[str, torch.Tensor]


def layer_attributes(layer: Any, stored: Stored) -> dict[str, Any]:
    """Return the attributes to set on `layer` so that it computes with `stored`."""
    codes, scales = _codes_and_scales(stored, layer.weight.device)
    if "SCB" in stored:
        state = copy.copy(layer.state)  # a pending backward pass still reads the present one
        state.reset_grads()
        state.CB, state.SCB = codes, scales
        return {"weight": Int8Params(codes, False, CB=codes, SCB=scales), "state": state}
    options = scales.blocksize, scales.nested, scales.quant_type, codes.dtype
    weight = Params4bit(codes, False, scales, *options, bnb_quantized=True)
    return {"weight": weight, "quant_state": scales}


def decode(stored: Stored, device: torch.device) -> torch.Tensor:
    codes, scales = _codes_and_scales(stored, device)
    return dequantize(codes if "SCB" in stored else codes.view(torch.uint8), scales)


def encode(matrix: torch.Tensor, like: Stored) -> Stored:
    """Quantize `matrix` with the same settings as `like`."""
    if "SCB" in like:
        codes, scales = quantize(matrix, "int8", False)
        return like | {"weight": codes, "SCB": scales}
    old_codes, old_scales = _codes_and_scales(like, matrix.device)
    codes, scales = bnb.quantize_4bit(
        matrix,
        blocksize=old_scales.blocksize,
        compress_statistics=old_scales.nested,
        quant_type=old_scales.quant_type,
        quant_storage=old_codes.dtype,
    )
    scales.dtype = old_scales.dtype
    return {"weight": codes} | scales.as_dict(packed=True)


def _codes_and_scales(stored: Stored, device: torch.device) -> tuple[torch.Tensor, Any]:
    codes = stored["weight"].to(device)
    if "SCB" in stored:
        return codes, stored["SCB"].to(device)
    statistics = {key: value for key, value in stored.items() if key != "weight"}
    return codes, bnb.QuantState.from_dict(statistics, device)
