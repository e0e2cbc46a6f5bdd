"""Quantization with bitsandbytes, shared by the trainer and the merge script."""

import copy
import math
from typing import Any

import torch


def quantize(matrix: torch.Tensor, kind: str, double: bool) -> tuple[torch.Tensor, Any]:
    """Quantize a weight of shape (outputs, inputs). Return its integer codes and their scales."""
    from bitsandbytes import functional as bnb

    if kind == "int8":
        return bnb.int8_vectorwise_quant(matrix.to(torch.float16, copy=True).contiguous())[:2]
    options = {"blocksize": 64, "quant_type": kind, "compress_statistics": double}
    return bnb.quantize_4bit(matrix.float().contiguous(), **options)


def dequantize(
    codes: torch.Tensor, scales: Any, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """Dequantize directly to `dtype`, since a float32 copy would be most of the memory traffic."""
    from bitsandbytes import functional as bnb

    if codes.dtype == torch.int8 and dtype == torch.float32:
        return bnb.int8_vectorwise_dequant(codes, scales)
    if codes.dtype == torch.int8:
        return torch.mul(codes, scales[:, None] / 127, out=torch.empty_like(codes, dtype=dtype))
    scales.dtype = dtype  # bitsandbytes decodes into the type that its state names
    # Each block of consecutive weights shares a scale. bitsandbytes' AVX-512 kernel takes the wrong
    # one if a block spans two rows, so decode as a row for each block, or else as a single row.
    blocks, size = copy.copy(scales), math.prod(scales.shape)
    width = size if size % scales.blocksize else scales.blocksize
    blocks.shape = torch.Size([size // width, width])
    return bnb.dequantize_4bit(codes, blocks).view(scales.shape)
