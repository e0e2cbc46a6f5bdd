"""The tensors of a checkpoint: the model at that step in a standard form, and optimizer state."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from relora.config import Config
from relora.formats.run_folder import DENSE_BASE, Checkpoint
from relora.formats.saved_model import SavedModel
from relora.formats.weight_files import copied
from relora.methods.tuners import is_adalora, load_tuner_state, tuner_state
from relora.optimizers.stateless import Stateless
from relora.restart import ADAPTER, factors, lora_layers, named_factors
from relora.run.checkpoint.files import read_named, write_json, write_named
from relora.run.checkpoint.optimizer_state import load_groups, load_optimizer, write_optimizer
from relora.run.checkpoint.progress import Progress
from relora.run.checkpoint.write_weights import write_adapter, write_model, write_tensors
from relora.run.default_rates import ALL_RATES
from relora.run.plan import Phase
from relora.sharded import assign, whole
from relora.util.hub import read_json
from relora.weights.average import MovingAverage
from relora.weights.exact import ExactWeights
from relora.weights.token_rows import token_rows

_CYCLE_RANKS = "cycle_ranks.json"
_RESERVED_RANKS = "reserved_ranks.json"
_TRAINED_TOKENS = "trained_tokens.json"
_DENSE_HISTORY = "dense_history"
_FROZEN_FACTORS = "frozen_factors"
_RESCALED = "rescaled_adapters"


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
        write_named(folder, named, _FROZEN_FACTORS)
    if weights.changed_scales():
        _write_rescaled(weights, folder)

    write_optimizer(state.optimizer, weights.model, folder)
    if weights.wrapper and not lora_layers(weights.model):
        write_named(folder, tuner_state(weights.wrapper, weights.adapter_tensors()), "tuner")
    if average := state.average:
        specs = {
            name: (torch.float32, tuple(weights.layout[name].shape)) for name in average.names()
        }
        write_tensors(folder, specs, map(average.tensor, specs), "average")
    if state.extra:
        write_named(folder, dict(sorted(state.extra.items())), "extra")
    if weights.ranks:
        write_json(folder, _CYCLE_RANKS, weights.ranks)
    if weights.reserved_ranks:
        write_json(folder, _RESERVED_RANKS, weights.reserved_ranks)
    if ids := {layer: rows.ids for layer, rows in token_rows(weights.model).items()}:
        write_json(folder, _TRAINED_TOKENS, ids)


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
    state.extra = {name: copied(t, device) for name, t in read_named(folder, "extra").items()}
    if not (same_phase or takes_over):
        return
    load_optimizer(state.optimizer, weights.model, folder)
    if same_phase:
        has_same_rates = all(saved.options.get(n) == getattr(state.config, n) for n in ALL_RATES)
        load_groups(state.optimizer, folder, has_same_rates)
    _load_rescaled(weights, folder)
    if saved.scaler:
        state.scaler.load_state_dict(saved.scaler)
    if weights.wrapper and not lora_layers(weights.model):
        load_tuner_state(weights.wrapper, weights.adapter_tensors(), read_named(folder, "tuner"))
    if state.average and same_phase:
        state.average.load(read_named(folder, "average"))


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
    return read_named(folder, _DENSE_HISTORY)


def read_frozen_factors(folder: Path) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """`ExactWeights.frozen`, as it was saved."""
    saved = {name: copied(tensor) for name, tensor in read_named(folder, _FROZEN_FACTORS).items()}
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
    write_named(folder, tensors, _RESCALED)


def _load_rescaled(weights: ExactWeights, folder: Path) -> None:
    saved = read_named(folder, _RESCALED)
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
