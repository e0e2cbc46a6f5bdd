"""Moves a loaded model's weights to the device in their training dtype, one block at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from relora.formats.rounding import round_to
from relora.formats.transformers_model import blocks_of
from relora.formats.weight_files import Unfused, copied
from relora.weights.codes import Quantization
from relora.weights.exact import ExactWeights
from relora.weights.experts import QuantizedStack, Stack
from relora.weights.precision import (
    LowPrecisionLinear,
    QuantizedLinear,
    bridge_to_float32,
    can_be_low_precision,
    is_plain_linear,
    quantizable_layers,
)

# Gemma 3n multiplies this layer's 4 x 4 weight with float32 activations itself, in training only.
_READ_DIRECTLY = ".altup.correction_coefs."


@dataclass(frozen=True)
class Storage:
    """How frozen weights are held: --dtype, --quantize and --double_quantization."""

    dtype: str
    quantize: str | None
    double_quantization: bool
    trains_in_dtype: bool = False  # whether trained matrices are held in `dtype` too


class Sharding(NamedTuple):
    mesh: DeviceMesh
    shard: Callable[[nn.Module], object]  # makes a module one FSDP unit


def storage_types(model: PreTrainedModel, storage: Storage) -> dict[str, str]:
    """Map each parameter's name to its storage type: float32, or that of --quantize or --dtype."""
    quantizable = {*quantizable_layers(model).values()}
    quantizable |= {module for module in model.modules() if isinstance(module, Stack)}
    types = {}
    for name, parameter in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        if not can_be_low_precision(module, parameter):
            types[name] = "float32"
        elif parameter.requires_grad:
            types[name] = storage.dtype if storage.trains_in_dtype else "float32"
        elif storage.quantize and module in quantizable:
            types[name] = storage.quantize
        else:
            types[name] = storage.dtype
        if _READ_DIRECTLY in name and types[name] == storage.dtype:
            types[name] = "float32"
    return types


def quantized_layers(model: PreTrainedModel, storage: Storage) -> set[str]:
    """Return the layers that `place` will quantize, named without PEFT's `.base_layer`."""
    types = storage_types(model, storage).items()
    names = (name.removesuffix(".weight") for name, kind in types if kind == storage.quantize)
    return {name.removesuffix(".base_layer") for name in names}


def place(
    weights: ExactWeights,
    storage: Storage,
    device: torch.device,
    sharding: Sharding | None,
    unread: dict[nn.Parameter, Unfused],
    frozen_ranks: dict[str, int],
) -> None:
    """Copy, round or quantize every tensor onto `device`, and record the originals in `weights`.

    `frozen_ranks` has the rank to reserve for a quantized layer's finished cycles.
    """
    model = weights.model
    types = storage_types(model, storage)
    pending = {parameter: (name, types[name]) for name, parameter in model.named_parameters()}
    paths = {module: name for name, module in model.named_modules()}
    mesh = sharding.mesh if sharding else None
    quantization = Quantization(
        str(storage.quantize),
        storage.double_quantization,
        device,
        mesh,
        getattr(torch, storage.dtype),
    )
    for unit in [*blocks_of(model), model]:
        for module in list(unit.modules()):
            if module not in paths:
                continue
            quantized: torch.Tensor | Unfused | None = None
            for parameter in module.parameters(recurse=False):
                name, kind = pending.pop(parameter, ("", ""))  # a tied one is placed once
                stored = unread.get(parameter, parameter.data)
                plain = name.replace(".base_layer", "")
                if name and kind != "float32" and not parameter.requires_grad:
                    # Exports use the name of a tie's source, which may come later in the model.
                    weights.originals[weights.tied.get(plain, plain)] = stored
                if name != plain and weights.keep_cycles:
                    weights.bases[plain] = stored
                if kind == storage.quantize:
                    quantized = stored
                elif name:
                    moved = copied(stored, device)
                    parameter.data = round_to(moved, getattr(torch, kind), weights.rounding, plain)
            for name, buffer in module.named_buffers(recurse=False):
                is_float = buffer.is_floating_point()
                setattr(
                    module, name, buffer.to(device, torch.float32 if is_float else None, copy=True)
                )
            path = paths.pop(module)
            rank = frozen_ranks.get(path.removesuffix(".base_layer"), 0)
            _adapt_module(model, path, quantized, quantization, rank)
        if sharding:
            sharding.shard(unit)


def _adapt_module(
    model: nn.Module, path: str, quantized: Any, quantization: Quantization, frozen_rank: int
) -> None:
    module = model.get_submodule(path)
    low_dtypes = {p.dtype for p in module.parameters(recurse=False)} - {torch.float32}
    if isinstance(module, Stack):
        if quantized is not None:
            model.set_submodule(path, QuantizedStack(module, quantized, quantization, frozen_rank))
    elif quantized is not None:
        model.set_submodule(path, QuantizedLinear(module, quantization, frozen_rank))
    elif low_dtypes and is_plain_linear(module):
        model.set_submodule(path, LowPrecisionLinear(module))
    elif low_dtypes:
        bridge_to_float32(module, low_dtypes.pop())
