"""A checkpoint's optimizer state. It is stored by parameter name, and so fits any sharding."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor

from relora.formats.weight_files import copied
from relora.optim import state_owners
from relora.optimizers.unsharded import OnOneRank, announced
from relora.run.checkpoint.files import read_named, write_json, write_named
from relora.sharded import assign
from relora.util.hub import read_json

_SCALARS = "optimizer.json"
_GROUP = "param_groups."  # optimizer keys are PARAMETER/KEY, or param_groups.NUMBER/KEY


def write_optimizer(
    optimizer: torch.optim.Optimizer, model: nn.Module, folder: Path | None
) -> None:
    saved, owners = {}, state_owners(optimizer)
    for name, parameter in model.named_parameters():
        moments = optimizer.state.get(parameter, {})
        if parameter in owners:
            moments = announced(moments, owners[parameter])
        for key, value in moments.items():
            saved[f"{name}/{key}"] = value
    for number, group in enumerate(optimizer.param_groups):  # may hold optimizer state
        for key in group.keys() - {"params"}:
            saved[f"{_GROUP}{number}/{key}"] = group[key]
    saved = dict(sorted(saved.items()))  # under FSDP, every rank must gather in the same order
    tensors = {name: v for name, v in saved.items() if isinstance(v, torch.Tensor | OnOneRank)}
    write_named(folder, tensors, "optimizer")
    write_json(folder, _SCALARS, {n: value for n, value in saved.items() if n not in tensors})


def load_optimizer(optimizer: Any, model: nn.Module, folder: Path) -> None:
    """Load the optimizer's state by parameter name, so the number of processes may differ."""
    parameters, owners = dict(model.named_parameters()), state_owners(optimizer)
    saved = read_json(folder / _SCALARS) | read_named(folder, "optimizer")
    for path_of_value, value in saved.items():
        name, _, key = path_of_value.partition("/")
        if name.startswith(_GROUP):
            continue
        parameter = parameters[name]
        if not parameter.requires_grad:  # trained in the warm start, and frozen since
            continue
        if parameter in owners and owners[parameter] != distributed.get_rank():
            continue
        moments = optimizer.state[parameter]
        if not moments and getattr(optimizer, "is_paged", False):  # it allocates paged memory
            optimizer.init_state(optimizer.param_groups[0], parameter, 0, 0)
        is_sharded = isinstance(parameter, DTensor) and parameter not in owners
        if not torch.is_tensor(value):
            moments[key] = value
        elif torch.is_tensor(moments.get(key)):
            assign(moments[key], copied(value))
        elif is_sharded and value.shape == parameter.shape:
            moments[key] = torch.empty_like(parameter)
            assign(moments[key], copied(value))
        else:
            moments[key] = copied(value, parameter.device)


def load_groups(optimizer: torch.optim.Optimizer, folder: Path, has_same_rates: bool) -> None:
    """Load the parameter groups' entries, in which some optimizers keep state."""
    saved: dict[int, dict[str, Any]] = defaultdict(dict)
    for path, value in (read_json(folder / _SCALARS) | read_named(folder, "optimizer")).items():
        if path.startswith(_GROUP):
            name, _, key = path.partition("/")
            saved[int(name.removeprefix(_GROUP))][key] = value
    if not has_same_rates:
        # Parameters are grouped by their rate, so the groups may differ now. Keep what all shared.
        shared = {
            key: value
            for key, value in saved[0].items()
            if key not in ("lr", "peak_lr")
            and all(repr(group.get(key)) == repr(value) for group in saved.values())
        }
        saved = dict.fromkeys(range(len(optimizer.param_groups)), shared)
    for number, entries in saved.items():
        group = optimizer.param_groups[number]
        for key, value in entries.items():
            if torch.is_tensor(value):
                value = copied(value, group["params"][0].device)
            group[key] = tuple(value) if isinstance(group.get(key), tuple) else value


def optimized_parameters(folder: Path) -> set[str]:
    return {key.partition("/")[0] for key in read_named(folder, "optimizer")}
