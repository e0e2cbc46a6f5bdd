"""Weights held in 16, 8 or 4 bits. Arithmetic is in float32 or the autocast type."""

import re
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from relora.formats.weight_files import copied
from relora.sharded import local, row_split
from relora.weights.codes import Quantization


def compute_dtype(x: torch.Tensor) -> torch.dtype:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def is_plain_linear(module: nn.Module) -> bool:
    """False for subclasses that compute something more, such as the routers of some MoE models."""
    return isinstance(module, Conv1D) or (
        isinstance(module, nn.Linear)
        and bool(re.search("(?<!Grouped)Linear$", type(module).__name__))
    )


def quantizable_layers(model: Any) -> dict[str, nn.Module]:
    """Return the layers that --quantize applies to: all linear layers except the head."""
    owners = [module for module in model.modules() if list(module.parameters(recurse=False))]
    head = model.get_output_embeddings() or owners[-1]  # a classifier's head comes last
    in_head = set(head.modules())
    return {n: m for n, m in model.named_modules() if is_plain_linear(m) and m not in in_head}


class LowPrecisionLinear(nn.Linear):
    """Stands in for a Linear or Conv1D layer whose weight is held in 16 bits."""

    def __init__(self, layer: nn.Module) -> None:
        nn.Module.__init__(self)
        weight: Any = layer.weight
        self.transposed = isinstance(layer, Conv1D)
        self.out_features, self.in_features = (weight.T if self.transposed else weight).shape
        self.weight, self.bias = weight, layer.bias  # type: ignore[assignment]

    def matrix(self, dtype: torch.dtype) -> torch.Tensor:
        """The weight as (outputs, inputs)."""
        weight = local(self.weight)  # under tensor parallelism
        return (weight.T if self.transposed else weight).to(dtype)

    def product(
        self, x: torch.Tensor, backward: bool = False, into: torch.Tensor | None = None
    ) -> torch.Tensor:
        """x @ W.T, or in the backward pass x @ W. It is added in place to `into`, if given."""
        matrix = self.matrix(x.dtype)
        if into is not None:
            return into.addmm_(x, matrix if backward else matrix.T)
        return x @ matrix if backward else functional.linear(x, matrix)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self._parameters.get("weight")  # a quantized layer has none
        output = _LowPrecisionProduct.apply(input.to(compute_dtype(input)), weight, self)
        return output if self.bias is None else output + self.bias.to(output.dtype)


class QuantizedLinear(LowPrecisionLinear):
    """A linear layer that stores a quantized weight and dequantizes it for each matmul.

    We avoid bitsandbytes' own layers: they cast a trained bias in place, repack or alias their
    codes after a forward pass, and keep activations that checkpointing should free.
    """

    def __init__(self, layer: nn.Module, quantization: Quantization, frozen_rank: int = 0) -> None:
        super().__init__(layer)
        weight: Any = self._parameters.pop("weight")
        self.split = row_split(weight.shape, quantization.mesh)
        self.codes = quantization.new_codes()
        self.factors = quantization.new_factors(frozen_rank, self.in_features, self.out_features)
        self.store(copied(weight, quantization.device))

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and "codes" in self._modules:
            matrix = self.codes.decode(torch.float32)
            if self.factors:
                self.factors.add_to(matrix[None])
            return matrix.T if self.transposed else matrix
        return super().__getattr__(name)

    def store(self, weight: torch.Tensor) -> None:
        self.codes.store(weight.T if self.transposed else weight)

    def quantized(self, weight: torch.Tensor) -> torch.Tensor:
        """Quantize and store `weight`, and return its dequantized value."""
        self.store(weight)
        matrix = self.codes.decode(torch.float32).to(weight.device)
        return matrix.T if self.transposed else matrix

    def matrix(self, dtype: torch.dtype) -> torch.Tensor:
        """Return the dequantized weight, without the frozen factors, for one matmul."""
        return self.codes.decode(dtype)

    def product(
        self, x: torch.Tensor, backward: bool = False, into: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Multiply by W and the frozen factors separately: a 16-bit sum would round them away."""
        result = super().product(x, backward, into)
        if self.factors:
            a, b = self.factors.read(x.dtype)
            first, second = (b, a) if backward else (a.T, b.T)
            result.view(-1, result.shape[-1]).addmm_(x.reshape(-1, x.shape[-1]) @ first, second)
        return result


class _LowPrecisionProduct(torch.autograd.Function):
    """x @ W.T, which converts W again in the backward pass instead of saving an upcast copy."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, _weight: Any, layer: LowPrecisionLinear) -> torch.Tensor:
        ctx.layer = layer
        if ctx.needs_input_grad[1]:
            ctx.save_for_backward(x)
        return layer.product(x)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, Any, None]:
        d_weight = None
        if ctx.needs_input_grad[1]:
            x, rows = ctx.saved_tensors[0].flatten(0, -2), dy.flatten(0, -2)
            d_weight = x.T @ rows if ctx.layer.transposed else rows.T @ x
        return ctx.layer.product(dy, backward=True), d_weight, None


def can_be_low_precision(module: nn.Module, parameter: torch.Tensor) -> bool:
    """Norms, biases and routers are small and sensitive, so they always stay in float32."""
    is_experts = parameter.ndim == 3 and re.search("Experts|^Stack$", type(module).__name__)
    is_matrix = is_plain_linear(module) or isinstance(module, nn.Embedding)
    return bool(is_experts) or (is_matrix and parameter is module.weight)


def bridge_to_float32(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast the float inputs of an embedding or fused experts to `dtype`, the output to float32."""

    def cast(x: Any, dtype: torch.dtype) -> Any:
        if isinstance(x, tuple):
            return tuple(cast(part, dtype) for part in x)
        return x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x

    module.register_forward_pre_hook(lambda _module, args: cast(args, dtype))
    module.register_forward_hook(lambda _module, _args, output: cast(output, torch.float32))
