"""Fused experts: one tensor of shape (experts, outputs, inputs), as MoE models store them.

To be adapted or quantized, such a tensor becomes a `Stack`: a layer with a `weight`. During the
forward pass, the model's own code finds the dequantized and adapted tensor under the old name.
"""

from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.utils.checkpoint import checkpoint

from relora.formats.peft import rank_and_scale
from relora.formats.weight_files import copied
from relora.sharded import row_split
from relora.weights.codes import Quantization
from relora.weights.precision import compute_dtype

_PIECE = 2**28  # numbers that are quantized at once, which bounds the float32 copy


class Stack(nn.Module):
    def __init__(self, weight: nn.Parameter, transposed: bool) -> None:
        super().__init__()
        self.weight, self.transposed, self.shape = weight, transposed, weight.shape

    @property
    def fused_experts(self) -> int:
        return self.shape[0]

    @property
    def in_features(self) -> int:
        return self.shape[1 if self.transposed else 2]

    @property
    def out_features(self) -> int:
        return self.shape[2 if self.transposed else 1]

    def forward(self, dtype: torch.dtype) -> torch.Tensor:
        return self.weight.to(dtype)


class QuantizedStack(Stack):
    def __init__(
        self, stack: Stack, weight: Any, quantization: Quantization, frozen_rank: int
    ) -> None:
        nn.Module.__init__(self)
        self.transposed, self.shape = stack.transposed, stack.shape
        self.split = row_split(self.shape, quantization.mesh)
        self._experts_in_a_piece = max(1, _PIECE // self.shape[1:].numel())
        starts = range(0, self.shape[0], self._experts_in_a_piece)
        self.pieces: Any = nn.ModuleList(quantization.new_codes() for _ in starts)
        sides = (self.fused_experts * size for size in (self.in_features, self.out_features))
        self.factors = quantization.new_factors(frozen_rank, *sides)
        self.store(copied(weight, quantization.device))

    def store(self, weight: torch.Tensor) -> None:
        for codes, piece in zip(self.pieces, weight.split(self._experts_in_a_piece), strict=True):
            codes.store(piece.flatten(0, 1))

    def quantized(self, weight: torch.Tensor) -> torch.Tensor:
        """Quantize and store `weight`, and return its dequantized value."""
        self.store(weight)
        return self._decode(torch.float32).to(weight.device)

    def forward(self, dtype: torch.dtype) -> torch.Tensor:
        weight = self._decode(dtype)
        if self.factors:
            self.factors.add_to(weight, self.transposed)
        return weight

    def _decode(self, dtype: torch.dtype) -> torch.Tensor:
        pieces = [codes.decode(dtype) for codes in self.pieces]
        return (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).view(self.shape)


class StackLora(nn.Module, LoraLayer):
    """An adapter for each expert: A is (r, experts * inputs) and B is (experts * outputs, r).

    The rank has an axis of its own, so cycles can be concatenated as for any other layer.
    """

    r: dict[str, int]
    scaling: dict[str, float]
    lora_A: Any
    lora_B: Any
    in_features: int
    out_features: int

    def __init__(self, stack: Stack, name: str, config: LoraConfig, adapter: str) -> None:
        super().__init__()
        self.base_layer = stack
        self.experts = stack.shape[0]
        LoraLayer.__init__(self, stack)
        rank, self.scaling[adapter] = rank_and_scale(config.to_dict(), name)
        self.r[adapter] = rank
        self._active_adapter = adapter
        with stack.weight.device:
            self.lora_A[adapter] = nn.Linear(self.experts * self.in_features, rank, bias=False)
            self.lora_B[adapter] = nn.Linear(rank, self.experts * self.out_features, bias=False)

    def _get_in_out_features(self, stack: Stack) -> tuple[int, int]:
        return stack.in_features, stack.out_features

    def forward(self, dtype: torch.dtype) -> torch.Tensor:
        weight = self.base_layer(dtype)
        (name,) = self.r
        if self.disable_adapters:
            return weight
        a = self.lora_A[name].weight.unflatten(1, (self.experts, -1)).transpose(0, 1)
        b = self.lora_B[name].weight.unflatten(0, (self.experts, -1))
        left, right = (a.mT, b.mT) if self.base_layer.transposed else (b, a)
        return weight.baddbmm(left.to(dtype), right.to(dtype), alpha=self.scaling[name])


def stack_names(model: nn.Module) -> list[str]:
    """Return the names of the fused expert tensors that are not yet a `Stack`."""
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3 and "Experts" in type(module).__name__
    ]


def make_stacks(model: nn.Module, names: Iterable[str]) -> None:
    """Turn those of `names` that are fused experts' tensors into layers of the same name."""
    wanted = set(names)
    for name in filter(wanted.__contains__, stack_names(model)):
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        transposed = getattr(owner, "is_transposed", False)
        owner.add_module(leaf, Stack(owner._parameters.pop(leaf), transposed))  # type: ignore[arg-type]
        owner.forward = MethodType(_forward, owner)


def plain_name(model: nn.Module, name: str) -> str:
    """Return the name that this tensor has in the unmodified transformers model."""
    module = name.rpartition(".")[0]
    return module if isinstance(model.get_submodule(module), Stack | StackLora) else name


def _forward(experts: nn.Module, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Run the experts with their `Stack` layers replaced by plain tensors.

    This is checkpointed, or autograd would keep a dequantized copy of every block's experts.
    """
    stacks = {n: m for n, m in experts.named_children() if isinstance(m, Stack | StackLora)}

    def run(x: torch.Tensor, *args: Any) -> torch.Tensor:
        plain = (p.dtype for p in experts.parameters(recurse=False) if p.ndim == 3)
        dtype = next(plain, compute_dtype(x))
        vars(experts).update({name: stack(dtype) for name, stack in stacks.items()})
        try:
            return type(experts).forward(experts, x, *args, **kwargs)
        finally:
            for name in stacks:
                del vars(experts)[name]

    return checkpoint(run, x, *args, use_reentrant=False, preserve_rng_state=False)
