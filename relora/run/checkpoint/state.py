"""The tensors of a checkpoint: the model at that step in a standard form, and optimizer state."""

import json
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import distributed, nn
from torch.distributed.tensor import DTensor

from relora.config import Config
from relora.formats.run_folder import DENSE_BASE, Checkpoint
from relora.formats.saved_model import SavedModel
from relora.formats.weight_files import copied, map_file
from relora.methods.tuners import is_adalora, load_tuner_state, tuner_state
from relora.optim import state_owners
from relora.optimizers.stateless import Stateless
from relora.optimizers.unsharded import OnOneRank, announced
from relora.restart import ADAPTER, factors, lora_layers, named_factors
from relora.run.checkpoint.progress import Progress
from relora.run.checkpoint.write_weights import write_adapter, write_model, write_tensors
from relora.run.default_rates import ALL_RATES
from relora.run.plan import Phase
from relora.sharded import assign, whole
from relora.util.hub import read_json
from relora.weights.average import MovingAverage
from relora.weights.exact import ExactWeights
from relora.weights.token_rows import token_rows

_SCALARS = "optimizer.json"
_CYCLE_RANKS = "cycle_ranks.json"
_RESERVED_RANKS = "reserved_ranks.json"
_TRAINED_TOKENS = "trained_tokens.json"
_DENSE_HISTORY = "dense_history"
_FROZEN_FACTORS = "frozen_factors"
_RESCALED = "rescaled_adapters"
_GROUP = "param_groups."  # optimizer keys are PARAMETER/KEY, or param_groups.NUMBER/KEY


@dataclass
class TrainState:
    """The model, optimizer and counters of one phase of training. A checkpoint saves these."""

    model: nn.Module  # as the loop calls it, under DDP if there are several processes
    weights: ExactWeights  # `.model` is the model itself, and `.wrapper` its PeftModel
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    config: Config
    progress: Progress
    first_step: int  # of the phase
    average: MovingAverage | None = None
    extra: dict[str, torch.Tensor] = field(default_factory=dict)  # for your own code; saved too

    def __post_init__(self) -> None:
        if isinstance(self.optimizer, Stateless):
            self.optimizer.tokens_per_process = self.progress.tokens_per_process

    def accumulating(self, accelerator: Accelerator, is_last: bool) -> AbstractContextManager:
        """The context for one micro-batch. Ranks sync their gradients only in a step's last one."""
        if isinstance(self.optimizer, Stateless):
            return (
                self.optimizer.last_micro_batch()
                if is_last
                else self.optimizer.earlier_micro_batch()
            )
        return nullcontext() if is_last else accelerator.no_sync(self.model)

    def after_update(self, step: int) -> None:
        """Run AdaLoRA's pruning, which needs the gradients, and update the moving average."""
        if (wrapper := self.weights.wrapper) and is_adalora(wrapper):
            wrapper.base_model.update_and_allocate(step - self.first_step)
        if self.average:
            self.average.update(step + 1 - self.first_step)


def write_checkpoint(
    state: TrainState, base: str | None, folder: Path | None, target: Path
) -> None:
    """Write `state` to `folder`, later renamed to `target`. Under FSDP, other ranks pass None."""
    weights = state.weights
    has_adapters = weights.wrapper is not None
    if not weights.keep_cycles:
        write_model(
            weights.model,
            weights.base_files,
            weights.layout,
            lambda name: weights.tensor(name, with_adapter=False),
            folder / DENSE_BASE if folder and has_adapters else folder,
            torch.float32,
            in_bfloat16=weights.held_in_bfloat16(),
        )
        base = str(target.resolve() / DENSE_BASE)
    if has_adapters:
        write_adapter(weights, str(base), folder)
    if weights.dense:
        _write_dense_history(weights, folder)
    if frozen := sorted(weights.frozen.items()):
        named = {f"{m}.{k}": t for m, pair in frozen for k, t in zip("AB", pair, strict=True)}
        _write_named(folder, named, _FROZEN_FACTORS)
    if weights.changed_scales():
        _write_rescaled(weights, folder)

    _write_optimizer(state, folder)
    if weights.wrapper and not lora_layers(weights.model):
        _write_named(folder, tuner_state(weights.wrapper, weights.adapter_tensors()), "tuner")
    if average := state.average:
        specs = {
            name: (torch.float32, tuple(weights.layout[name].shape)) for name in average.names()
        }
        write_tensors(folder, specs, map(average.tensor, specs), "average")
    if state.extra:
        _write_named(folder, dict(sorted(state.extra.items())), "extra")
    if weights.ranks:
        _write_json(folder, _CYCLE_RANKS, weights.ranks)
    if weights.reserved_ranks:
        _write_json(folder, _RESERVED_RANKS, weights.reserved_ranks)
    if ids := {layer: rows.ids for layer, rows in token_rows(weights.model).items()}:
        _write_json(folder, _TRAINED_TOKENS, ids)


def restore_training_state(state: TrainState, checkpoint: Checkpoint, phase: Phase) -> None:
    """Load everything in a checkpoint except the weights.

    The phase after a warm start takes over the optimizer's state only if its method keeps that
    state and it uses the same optimizer.
    """
    folder, saved, weights = checkpoint.folder, checkpoint.manifest, state.weights
    same_phase = saved.step > phase.start
    warm_start_optim = saved.options.get("warm_start_optim") or saved.options["optim"]
    takes_over = phase.method.keeps_optimizer and warm_start_optim == phase.optim
    device = weights.model.device
    state.extra = {name: copied(t, device) for name, t in _read_named(folder, "extra").items()}
    if not (same_phase or takes_over):
        return
    _load_optimizer(state, folder)
    if same_phase:
        has_same_rates = all(saved.options.get(n) == getattr(state.config, n) for n in ALL_RATES)
        _load_groups(state.optimizer, folder, has_same_rates)
    _load_rescaled(weights, folder)
    if saved.scaler:
        state.scaler.load_state_dict(saved.scaler)
    if weights.wrapper and not lora_layers(weights.model):
        load_tuner_state(weights.wrapper, weights.adapter_tensors(), _read_named(folder, "tuner"))
    if state.average and same_phase:
        state.average.load(_read_named(folder, "average"))


def optimized_parameters(folder: Path) -> set[str]:
    return {key.partition("/")[0] for key in _read_named(folder, "optimizer")}


def read_trained_tokens(checkpoint: SavedModel) -> dict[str, list[int]] | None:
    """For each layer, the ids of the tokens whose rows are trained. The model has the values."""
    path = (checkpoint.adapter or Path(checkpoint.base)) / _TRAINED_TOKENS
    return read_json(path) if path.is_file() else None


def read_cycle_ranks(folder: Path) -> dict[str, list[int]]:
    """The rank of each cycle in each module's merged factors. Format 1 has none: all are r."""
    return read_json(folder / _CYCLE_RANKS) if (folder / _CYCLE_RANKS).is_file() else {}


def read_reserved_ranks(folder: Path) -> dict[str, int]:
    return read_json(folder / _RESERVED_RANKS) if (folder / _RESERVED_RANKS).is_file() else {}


def read_dense_history(folder: Path) -> dict[str, torch.Tensor]:
    """MODULE.weight, .A and .B for each module whose cycles add up to more than its full rank."""
    return _read_named(folder, _DENSE_HISTORY)


def read_frozen_factors(folder: Path) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """`ExactWeights.frozen`, as it was saved."""
    saved = {name: copied(tensor) for name, tensor in _read_named(folder, _FROZEN_FACTORS).items()}
    modules = sorted({name.rpartition(".")[0] for name in saved})
    return {module: (saved[f"{module}.A"], saved[f"{module}.B"]) for module in modules}


def _write_rescaled(weights: ExactWeights, folder: Path | None) -> None:
    """Save each B whose scale has changed, with that scale.

    The saved adapter has B converted to the first scale, and converting it back would round.
    """
    tensors: dict[str, torch.Tensor] = {}
    live = named_factors(weights.model)
    for module, scale in weights.changed_scales().items():
        tensors[f"{module}.B"] = live[f"{module}.B"]
        tensors[f"{module}.scale"] = torch.tensor([scale], dtype=torch.float64)
    _write_named(folder, tensors, _RESCALED)


def _load_rescaled(weights: ExactWeights, folder: Path) -> None:
    saved = _read_named(folder, _RESCALED)
    for module, layer in lora_layers(weights.model).items():
        if f"{module}.scale" in saved:
            layer.scaling[ADAPTER] = saved[f"{module}.scale"].item()
            assign(factors(layer)[1], copied(saved[f"{module}.B"]))


def _write_dense_history(weights: ExactWeights, folder: Path | None) -> None:
    """Save the merged weight and the current A and B of each module in `weights.dense`.

    The saved adapter combines them, and a resume needs them separately.
    """
    live = {n: f for n, f in named_factors(weights.model).items() if n[:-2] in weights.dense}
    sums = {f"{m}.weight": weights.layout[f"{m}.weight"] for m in sorted(weights.dense)}
    specs = {name: (torch.float32, tuple(t.shape)) for name, t in (live | sums).items()}
    tensors = chain(map(whole, live.values()), (weights.tensor(name, False) for name in sums))
    write_tensors(folder, specs, tensors, _DENSE_HISTORY)


def _write_optimizer(state: TrainState, folder: Path | None) -> None:
    saved, owners = {}, state_owners(state.optimizer)
    for name, parameter in state.weights.model.named_parameters():
        moments = state.optimizer.state.get(parameter, {})
        if parameter in owners:
            moments = announced(moments, owners[parameter])
        for key, value in moments.items():
            saved[f"{name}/{key}"] = value
    for number, group in enumerate(state.optimizer.param_groups):  # may hold optimizer state
        for key in group.keys() - {"params"}:
            saved[f"{_GROUP}{number}/{key}"] = group[key]
    saved = dict(sorted(saved.items()))  # under FSDP, every rank must gather in the same order
    tensors = {name: v for name, v in saved.items() if isinstance(v, torch.Tensor | OnOneRank)}
    _write_named(folder, tensors, "optimizer")
    _write_json(folder, _SCALARS, {n: value for n, value in saved.items() if n not in tensors})


def _write_json(folder: Path | None, name: str, content: object) -> None:
    if folder:
        (folder / name).write_text(json.dumps(content) + "\n", encoding="utf-8")


def _write_named(folder: Path | None, tensors: dict[str, Any], stem: str) -> None:
    specs = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
    values = (t.fetch() if isinstance(t, OnOneRank) else whole(t) for t in tensors.values())
    write_tensors(folder, specs, values, stem)


def _read_named(folder: Path, stem: str) -> dict[str, torch.Tensor]:
    shards = map(map_file, sorted(folder.glob(f"{stem}*.safetensors")))
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def _load_optimizer(state: TrainState, folder: Path) -> None:
    """Load the optimizer's state by parameter name, so the number of processes may differ."""
    optimizer: Any = state.optimizer
    parameters, owners = dict(state.weights.model.named_parameters()), state_owners(optimizer)
    saved = read_json(folder / _SCALARS) | _read_named(folder, "optimizer")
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


def _load_groups(optimizer: torch.optim.Optimizer, folder: Path, has_same_rates: bool) -> None:
    """Load the parameter groups' entries, in which some optimizers keep state."""
    saved: dict[int, dict[str, Any]] = defaultdict(dict)
    for path, value in (read_json(folder / _SCALARS) | _read_named(folder, "optimizer")).items():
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
