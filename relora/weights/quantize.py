"""bitsandbytes' formats, for the trainer and the merge alike."""

from typing import Any

import torch


def quantize(matrix: torch.Tensor, kind: str, double: bool) -> tuple[torch.Tensor, Any]:
    """The codes and the scales of a weight of shape (outputs, inputs)."""
    from bitsandbytes import functional as bnb

    if kind == "int8":
        return bnb.int8_vectorwise_quant(matrix.to(torch.float16, copy=True).contiguous())[:2]
    options = {"blocksize": 64, "quant_type": kind, "compress_statistics": double}
    return bnb.quantize_4bit(matrix.float().contiguous(), **options)


def dequantize(codes: torch.Tensor, scales: Any) -> torch.Tensor:
    from bitsandbytes import functional as bnb

    if codes.dtype == torch.int8:
        return bnb.int8_vectorwise_dequant(codes, scales)
    return bnb.dequantize_4bit(codes, scales).view(scales.shape)
