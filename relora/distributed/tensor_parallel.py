"""--tensor_parallel_size: the blocks' linear layers are split by transformers' `_tp_plan`.

Each parameter is a DTensor, so that restarts, optimizers and checkpoints know how it is split.
While a layer runs, hooks swap in this rank's local tensors, so the layer's own code needs no
change.
"""

import re
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from transformers import PreTrainedModel

from relora.util.errors import UserError
from relora.weights.precision import compute_dtype

_BY_OUTPUTS = ("colwise", "colwise_gather_output")
_BY_INPUTS = ("rowwise", "rowwise_split_input")
_PER_HEAD = "replicated_with_grad_allreduce"  # such as a norm that each rank applies to its heads
# We do not split the embedding, the head, experts or routers, so their plan entries are ignored.
_LEFT_WHOLE = re.compile(r"embed|lm_head|expert|router|\.gate$")


def layer_styles(model: PreTrainedModel, size: int) -> dict[str, str]:
    """How each layer is split. Refuses a model that cannot be split `size` ways."""
    refusal = f"--tensor_parallel_size {size} cannot split a {model.config.model_type} model"
    plan = {key: style for key, style in model._tp_plan.items() if not _LEFT_WHOLE.search(key)}
    styles = {}
    for name, module in model.named_modules():
        if style := plan.get(re.sub(r"\.\d+\.", ".*.", name)):
            is_linear = type(getattr(module, "base_layer", module)).__name__.endswith("Linear")
            if style != _PER_HEAD and not (is_linear and style in (*_BY_OUTPUTS, *_BY_INPUTS)):
                raise UserError(f"{refusal}: {name} needs the style {style}. Use --fsdp.")
            styles[name] = style
    is_planned = [re.sub(r"\.\d+\.", ".*.", name) in plan for name, _ in model.named_parameters()]
    if not styles or any(is_planned):
        raise UserError(f"{refusal}: transformers has no plan for its layers alone. Use --fsdp.")

    text = model.config.get_text_config()
    counts = [text.num_attention_heads, getattr(text, "num_key_value_heads", None) or size]
    for name, style in styles.items():
        if style != _PER_HEAD:
            layer: Any = model.get_submodule(name)
            counts.append(layer.out_features if style in _BY_OUTPUTS else layer.in_features)
    if uneven := [count for count in counts if count % size]:
        raise UserError(
            f"{refusal}: its heads and widths must divide evenly, and {uneven[0]} does not."
        )
    return styles


def split_axis(parameter_name: str, style: str) -> int | None:
    """The axis to shard, or None for a replicated parameter, such as A in a colwise layer."""
    if style in _BY_OUTPUTS and "lora_A" not in parameter_name:
        return 0
    if style in _BY_INPUTS and not ("lora_B" in parameter_name or parameter_name.endswith("bias")):
        return 1
    return None


def split_layers(styles: dict[nn.Module, str], mesh: DeviceMesh) -> None:
    """Shard a block's layers in place, with their adapters, and add the hooks that run them."""
    inputs = _Inputs(mesh)
    for layer, style in styles.items():
        _split_layer(layer, style, mesh, inputs)


class _Inputs:
    """Prepares the inputs of a block's layers, whose gradients the ranks must add up.

    Layers that take the same input, such as q, k and v, share one all-reduce of its gradient.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self._last: tuple[torch.Tensor, torch.Tensor] | None = None  # as given, and as prepared

    def prepare(self, x: torch.Tensor, style: str) -> torch.Tensor:
        if style in _BY_OUTPUTS:
            if self._last is None or self._last[0] is not x:
                self._last = x, _local(self._replicated(x))
            return self._last[1]
        self._last = None  # or it would keep an activation alive
        if style == "rowwise_split_input":
            return _local(self._replicated(x).redistribute(placements=[Shard(-1)]))
        return x  # the layer before has split it

    def _replicated(self, x: torch.Tensor) -> DTensor:
        """Cast first, so that the gradient is sent in the autocast type and not in float32."""
        return DTensor.from_local(x.to(compute_dtype(x)), self._mesh, [Replicate()])


def _split_layer(layer: nn.Module, style: str, mesh: DeviceMesh, inputs: _Inputs) -> None:
    slots: list[tuple[Any, str]] = []  # a module's parameters, and a name among them
    for name, parameter in list(layer.named_parameters()):
        axis = split_axis(name, style)
        placement = Replicate() if axis is None else Shard(axis)
        part = distribute_tensor(parameter.data, mesh, [placement], src_data_rank=None).clone()
        path, _, leaf = name.rpartition(".")
        owner = layer.get_submodule(path)
        owner.register_parameter(leaf, nn.Parameter(part, parameter.requires_grad))
        slots.append((owner._parameters, leaf))
    set_aside: list[Any] = []

    def enter(_: nn.Module, args: tuple) -> tuple:
        for parameters, leaf in slots:
            set_aside.append(parameters[leaf])
            parameters[leaf] = _local(parameters[leaf])
            if leaf == "bias" and style in _BY_INPUTS:  # the ranks' outputs are added up
                parameters[leaf] = parameters[leaf] / mesh.size()
        return inputs.prepare(args[0], style), *args[1:]

    def leave(_: nn.Module, args: tuple, output: Any) -> Any:
        for parameters, leaf in slots:
            parameters[leaf] = set_aside.pop(0)
        if output is None or style in ("colwise", _PER_HEAD):  # None if forward() raised
            return output
        placement = Partial() if style in _BY_INPUTS else Shard(-1)
        return DTensor.from_local(output, mesh, [placement]).full_tensor()

    layer.register_forward_pre_hook(enter)
    layer.register_forward_hook(leave, always_call=True)


def _local(tensor: Any) -> Any:
    """This rank's part of a DTensor. If it is replicated, the ranks' gradients are summed."""
    is_whole = tensor.placements[0].is_replicate()
    return tensor.to_local(grad_placements=[Partial()] if is_whole else None)
