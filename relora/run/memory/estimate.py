"""The peak memory of a run on each device, counted on the meta device."""

import copy
import dataclasses
import os
from bisect import bisect_left

import psutil
import torch
from accelerate import PartialState
from transformers import PreTrainedModel

from relora.config import Config
from relora.formats.peft import rank_and_scale
from relora.formats.saved_model import SavedModel
from relora.formats.transformers_model import LoadedModel
from relora.methods.table import (
    FULL_RANK,
    Method,
    make_trainable,
    method_named,
    separate_experts,
    untie_adapted,
)
from relora.methods.targets import Selection
from relora.restart import live_rank, lora_layers
from relora.run.memory.peaks import GIB, Peak, PhaseMemory
from relora.run.model.frozen_ranks import merges_left, restart_schedule
from relora.util.errors import explain_out_of_memory
from relora.util.hub import read_json
from relora.weights.experts import make_stacks, stack_names

USABLE = (
    0.9  # fraction of a device's memory; the rest covers fragmentation and the estimate's error
)


class Estimate:
    """Builds the models once, then estimates memory for any options that keep the same layers."""

    def __init__(
        self,
        empty: PreTrainedModel,
        config: Config,
        longest: int,
        steps_done: int,
        source: SavedModel | None,
    ) -> None:
        self.longest = longest
        methods = [method_named(config.method)]
        if config.warm_start_steps and not config.warm_start_from:
            methods.append(FULL_RANK)
        self._phases = [(m, *trainable_on_meta(empty, m, config, steps_done)) for m in methods]
        for _, model, _ in self._phases:  # so that fused experts count as layers
            make_stacks(model, stack_names(model))
        self._starting_ranks = _starting_ranks(self._phases[0][1], config, steps_done, source)

    def peak(self, config: Config, processes: int) -> Peak:
        length = min(self.longest, config.max_length or self.longest)
        phases = self._phases if config.warm_start_steps else self._phases[:1]
        memories = (
            PhaseMemory(*phase, config, length, processes, self._starting_ranks) for phase in phases
        )
        moments = [moment for memory in memories for moment in memory.peaks()]
        return max(moments, key=lambda moment: moment.total)

    def fits(self, config: Config, processes: int, capacity: float) -> bool:
        return self.peak(config, processes).total <= USABLE * capacity

    def with_largest_micro_batch(self, config: Config, processes: int, capacity: float) -> Config:
        """Return `config` with the largest micro-batch that fits (1 to the local batch size)."""

        def with_size(size: int) -> Config:
            return dataclasses.replace(config, per_device_train_batch_size=size)

        sizes = range(1, config.local_batch_size(processes) + 1)
        # Try the largest first: the stateless optimizer needs less memory without accumulation.
        if self.fits(with_size(sizes[-1]), processes, capacity):
            return with_size(sizes[-1])
        size = bisect_left(
            sizes, True, key=lambda size: not self.fits(with_size(size), processes, capacity)
        )
        return with_size(max(1, size))


def _starting_ranks(
    model: PreTrainedModel, config: Config, steps_done: int, source: SavedModel | None
) -> dict[str, int]:
    """Return, for each adapted layer, the rank of the adapter that the run started from."""
    saved = read_json(source.adapter / "adapter_config.json") if source and source.adapter else {}
    if saved.get("peft_type") != "LORA" or not {"r", "lora_alpha"} <= saved.keys():
        return {}
    own_cycles = 0
    if steps_done > config.warm_start_steps:  # a checkpoint's rank includes this run's own cycles
        done = restart_schedule(config).restarts_done(steps_done)
        own_cycles = merges_left(config) - merges_left(config, done) + 1
    return {
        name: max(0, rank_and_scale(saved, name)[0] - own_cycles * live_rank(layer))
        for name, layer in lora_layers(model).items()
    }


def device_capacity(config: Config) -> float:
    """Return the device's total bytes. Free memory varies, and a resume must get the same value."""
    if config.device_memory:
        return config.device_memory * GIB
    device = PartialState().device
    if device.type in ("cpu", "mps"):
        return psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return torch.accelerator.get_memory_info(device)[1]


@explain_out_of_memory("loading the model")
def trainable_on_meta(
    empty: PreTrainedModel, method: Method, config: Config, steps_done: int
) -> tuple[PreTrainedModel, Selection]:
    """The model as `method` would train it, on the meta device."""
    model = copy.deepcopy(empty)
    if method.grow and steps_done <= config.warm_start_steps:  # later checkpoints are grown already
        model = method.grow(LoadedModel(model), config).model
    selection = method.select(model, config)
    untie_adapted(model, selection.adapted)
    separate_experts(model, selection, config)
    make_trainable(model, method, selection, config)
    return model, selection
