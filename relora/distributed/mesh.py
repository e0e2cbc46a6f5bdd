"""The device mesh: how the model and the sequences are spread over the processes.

Adjacent ranks form a tensor-parallel group. Adjacent groups split each sequence between them
(sequence parallelism), and the remaining dimension is data-parallel.
"""

import os
from datetime import timedelta
from typing import Any

import torch
from accelerate import PartialState
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import PreTrainedModel

from relora.config import Config
from relora.distributed.sequence_parallel import check_can_split
from relora.distributed.tensor_parallel import layer_styles, split_layers
from relora.fast.casts import has_bf16_residual
from relora.methods.targets import has_single_experts
from relora.util.errors import UserError
from relora.weights.placement import Sharding

# An older FSDP cannot shard integer parameters, or reduce the gradients of unused ones.
HAS_RECENT_FSDP = torch.__version__ >= "2.13.dev0"


def check_layout(model: PreTrainedModel, config: Config) -> None:
    """Refuse a model that cannot be split as the options ask. `model` may be on the meta device."""
    if config.fsdp and not HAS_RECENT_FSDP:
        fix = f"needs PyTorch 2.13, and this is {torch.__version__}. Upgrade it, or use DDP."
        if config.quantize:
            raise UserError(f"--fsdp with --quantize {fix}")
        if has_single_experts(list(model.state_dict())):
            raise UserError(f"--fsdp with experts that are separate layers {fix}")
    if config.tensor_parallel_size > 1:
        layer_styles(model, config.tensor_parallel_size)
    if config.sequence_parallel_size > 1:
        check_can_split(model, config.sequence_parallel_size, config.tensor_parallel_size)


def sequence_group(config: Config) -> ProcessGroup:
    """The process group of the ranks that hold the parts of the same sequences."""
    sizes = {"data": config.data_parallel_size(PartialState().num_processes)}
    sizes |= {"sequence": config.sequence_parallel_size, "tensor": config.tensor_parallel_size}
    return _mesh(sizes, config).get_group("sequence")


def fsdp_sharding(model: PreTrainedModel, config: Config) -> Sharding:
    """Set up FSDP, which shards over the ranks that hold the same tensor-parallel part."""
    world, tensor = PartialState().num_processes, config.tensor_parallel_size
    span = int(os.environ.get("LOCAL_WORLD_SIZE", world)) if config.fsdp_within_node else world
    sizes = {"replicate": world // span} if span < world else {}
    sizes["shard"] = span // tensor
    styles: dict[str, str] = {}
    if tensor > 1:
        every = _mesh(sizes | {"tensor": tensor}, config)
        mesh, styles = every[tuple(sizes)], layer_styles(model, tensor)
    else:
        mesh = _mesh(sizes, config)

    def shard(unit: nn.Module) -> None:
        inside = set(unit.modules())
        if names := [name for name in styles if model.get_submodule(name) in inside]:
            split_layers({model.get_submodule(n): styles.pop(n) for n in names}, every["tensor"])
        # Reshard the root too, so that parameters are always sharded outside forward and backward.
        policy = _precision_policy(unit, config, mesh.device_type)
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, mp_policy=policy)

    return Sharding(mesh, shard)


def _precision_policy(unit: nn.Module, config: Config, device_type: str) -> MixedPrecisionPolicy:
    """Under bf16, all-gather blocks in bf16. The embeddings and the head are not cast."""
    is_cast = has_bf16_residual(config) and not isinstance(unit, PreTrainedModel)
    if device_type == "cpu":  # its layer norm cannot mix 16 and 32 bits
        is_cast = is_cast and not any(isinstance(m, nn.LayerNorm) for m in unit.modules())
    types: Any = (torch.bfloat16, torch.float32) if is_cast else (None, None)
    return MixedPrecisionPolicy(types[0], types[1], cast_forward_inputs=False)


def _mesh(sizes: dict[str, int], config: Config) -> DeviceMesh:
    device_type = PartialState().device.type
    mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():  # they do not inherit the default group's timeout
        group.set_timeout(timedelta(seconds=config.ddp_timeout))
    return mesh
