"""Putting a loaded model's weights on the device, a block at a time, in the type they train in."""

from collections.abc import Callable

import torch
from torch import nn
from transformers import PreTrainedModel

from relora.config import Config
from relora.model import blocks_of
from relora.shards import copied
from relora.weights.exact import ExactWeights
from relora.weights.precision import (
    FrozenLinear,
    QuantizedLinear,
    bridge_to_float32,
    can_be_narrow,
    is_plain_linear,
    quantizable_layers,
)


def storage_types(model: PreTrainedModel, config: Config) -> dict[str, str]:
    """For each parameter, a --quantize or --dtype value. What is trained stays in float32."""
    quantizable = set(quantizable_layers(model).values())
    types = {}
    for name, parameter in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        if parameter.requires_grad or not can_be_narrow(module, parameter):
            types[name] = "float32"
        elif config.quantize and module in quantizable:
            types[name] = config.quantize
        else:
            types[name] = config.dtype or "float32"
    return types


def place(
    weights: ExactWeights,
    config: Config,
    device: torch.device,
    shard: Callable[[nn.Module], object] | None,
) -> None:
    """Copy, round or quantize every tensor. `weights` is told where the exact ones remain."""
    model = weights.model
    types = storage_types(model, config)
    pending = {parameter: (name, types[name]) for name, parameter in model.named_parameters()}
    paths = {module: name for name, module in model.named_modules()}
    for unit in [*blocks_of(model), model]:
        for module in list(unit.modules()):
            if module not in paths:
                continue
            quantized = False
            for parameter in module.parameters(recurse=False):
                name, kind = pending.pop(parameter, ("", ""))  # a tied one is placed once
                if name and kind != "float32":
                    weights.originals[name.replace(".base_layer", "")] = parameter.data
                if kind == config.quantize:
                    quantized = True
                elif name:
                    parameter.data = copied(parameter.data, device, getattr(torch, kind))
            for name, buffer in module.named_buffers(recurse=False):
                is_float = buffer.is_floating_point()
                setattr(
                    module, name, buffer.to(device, torch.float32 if is_float else None, copy=True)
                )
            _adapt_module(model, paths.pop(module), quantized, config, device)
        if shard:
            shard(unit)


def _adapt_module(
    model: nn.Module, path: str, quantized: bool, config: Config, device: torch.device
) -> None:
    module = model.get_submodule(path)
    narrow = {parameter.dtype for parameter in module.parameters(recurse=False)} - {torch.float32}
    if quantized:
        layer = QuantizedLinear(module, str(config.quantize), config.double_quantization, device)
        model.set_submodule(path, layer)
    elif narrow and is_plain_linear(module):
        model.set_submodule(path, FrozenLinear(module))
    elif narrow:
        bridge_to_float32(module, narrow.pop())
