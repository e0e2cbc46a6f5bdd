"""A quantized matrix (bitsandbytes' codes and scales), on one device or sharded by FSDP."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from relora.sharded import assign, whole
from relora.weights.frozen_factors import FrozenFactors
from relora.weights.quantize import dequantize, quantize


@dataclass(frozen=True)
class Quantization:
    kind: str
    double: bool
    device: torch.device
    mesh: DeviceMesh | None = None  # under FSDP
    dtype: torch.dtype = torch.float32  # of the frozen factors

    def new_codes(self) -> "Codes":
        return ShardedCodes(self) if self.mesh else Codes(self)

    def new_factors(self, rank: int, inputs: int, outputs: int) -> FrozenFactors | None:
        if not rank:
            return None
        a, b_t = (
            torch.zeros(rank, size, dtype=self.dtype, device=self.device)
            for size in (inputs, outputs)
        )
        return FrozenFactors(a, b_t, is_sharded=self.mesh is not None)


class Codes(nn.Module):
    def __init__(self, quantization: Quantization) -> None:
        super().__init__()
        self.quantization = quantization

    def store(self, matrix: torch.Tensor) -> None:
        """Quantize and keep `matrix`, which is unsharded and has shape (outputs, inputs)."""
        how = self.quantization
        self._keep(*quantize(matrix.detach().to(how.device), how.kind, how.double))

    def decode(self, dtype: torch.dtype) -> torch.Tensor:
        return dequantize(*self.read(), dtype)

    def read(self) -> tuple[torch.Tensor, Any]:
        """Return the whole matrix's codes and scales."""
        return self.codes, self.scales

    def _keep(self, codes: torch.Tensor, scales: Any) -> None:
        self.codes, self.scales = codes, scales


class ShardedCodes(Codes):
    """The codes and the blocks' scales are frozen parameters, which FSDP shards like any other.

    Each rank quantizes the whole matrix, so the codes equal those of a single-process run.
    """

    scale_bytes: torch.Tensor

    def read(self) -> tuple[torch.Tensor, Any]:
        scales = whole(self.scale_bytes).view(self._scale_dtype)
        if self._state:
            state = copy.copy(self._state)
            state.absmax = scales
            return whole(self.codes), state
        return whole(self.codes), scales

    def _keep(self, codes: torch.Tensor, scales: Any) -> None:
        self._state = None
        if not torch.is_tensor(scales):  # a 4-bit QuantState: only its absmax is worth sharding
            self._state, scales = scales, scales.absmax
            self._state.absmax = None
        self._scale_dtype = scales.dtype
        # The scales are stored as bytes, since FSDP would cast float32 scales to bf16.
        for name, value in {"codes": codes, "scale_bytes": scales.view(torch.uint8)}.items():
            if name in self._parameters:
                assign(self.get_parameter(name), value)
            else:
                self.register_parameter(name, nn.Parameter(value, requires_grad=False))
