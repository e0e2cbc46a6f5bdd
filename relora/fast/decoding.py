"""On a CPU, dequantizes large weights into one buffer that all layers share.

A new tensor for each weight takes longer to page-fault in than to fill. A GPU's allocator reuses
memory without our help.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from relora.weights.precision import QuantizedLinear
from relora.weights.quantize import dequantize

_PIECE = 15 * 2**14  # numbers; in float32 they stay below 1 MiB, which glibc always reuses


def decode_into_one_buffer(model: nn.Module, size: int) -> None:
    """Patch the layers whose weight takes at least `size` bytes in float32."""
    buffer = torch.empty(0, dtype=torch.uint8)
    for layer in model.modules():
        if not isinstance(layer, QuantizedLinear):
            continue
        if 4 * layer.in_features * layer.out_features >= size:
            layer.matrix = partial(_matrix, layer, buffer)  # type: ignore[method-assign]


def _matrix(layer: QuantizedLinear, buffer: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    size = layer.out_features * layer.in_features * dtype.itemsize
    if len(buffer) < size:
        buffer.set_(buffer.new_empty(size).untyped_storage())
    numbers, start = buffer[:size].view(dtype), 0
    for codes, scales in _pieces(*layer.codes.read()):  # bitsandbytes takes no `out` on a CPU
        piece = dequantize(codes, scales, dtype).view(-1)
        numbers[start : start + len(piece)] = piece
        start += len(piece)
    return numbers.view(layer.out_features, layer.in_features)


def _pieces(codes: torch.Tensor, scales: Any) -> Iterator[tuple[torch.Tensor, Any]]:
    """Split a quantized matrix into consecutive parts, each with its codes and scales."""
    from bitsandbytes import functional as bnb

    if codes.dtype == torch.int8:
        rows = max(1, _PIECE // codes.shape[1])
        yield from zip(codes.split(rows), scales.split(rows), strict=True)
        return
    absmax, block, total = scales.absmax, scales.blocksize, scales.shape.numel()
    if scales.nested:
        absmax = bnb.dequantize_blockwise(absmax, scales.state2) + scales.offset
    for start in range(0, total, _PIECE):
        shape, end = (min(_PIECE, total - start),), start + _PIECE
        own = absmax[start // block : end // block]
        state = bnb.QuantState(own, shape, blocksize=block, quant_type=scales.quant_type)
        yield codes[start // 2 : end // 2], state
