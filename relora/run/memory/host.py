"""The most CPU memory and disk space that a run needs, beside its device's memory."""

import math
from typing import NamedTuple

import torch

from relora.config import Config
from relora.methods.table import storage_of
from relora.optim import adapter_parameters
from relora.run.memory.estimate import trainable_on_meta
from relora.run.memory.peaks import count_trainable, optimizer_bytes
from relora.run.plan import Phase, Plan
from relora.weights.placement import storage_types


class HostNeeds(NamedTuple):
    memory: float  # bytes of tensors in CPU memory, for one process
    disk: float  # bytes in the output folder


class _PhaseSizes(NamedTuple):
    memory: float
    checkpoint: float
    adapter: float


def host_needs(plan: Plan) -> HostNeeds:
    config, model = plan.config, plan.empty_model
    sizes = {phase: _phase_sizes(plan, phase) for phase in plan.phases}
    stored = plan.base_files.config if plan.source else {}
    dtype = config.export_dtype or stored.get("dtype") or stored.get("torch_dtype") or "float32"
    final = getattr(torch, dtype).itemsize * model.num_parameters()
    disk = final * (2 if config.ema_decay else 1) + sizes[plan.phases[-1]].adapter

    # An old checkpoint is deleted only after the next one is complete, and a warm start never.
    kept = (config.save_total_limit or math.inf) + config.keeps_best + len(sizes)
    for phase in sorted(sizes, key=lambda phase: -sizes[phase].checkpoint):
        count = min(kept, _saves(config, phase))
        disk, kept = disk + count * sizes[phase].checkpoint, kept - count
    return HostNeeds(max(size.memory for size in sizes.values()), disk)


def _phase_sizes(plan: Plan, phase: Phase) -> _PhaseSizes:
    config, method = plan.config, phase.method
    model, selection = trainable_on_meta(plan.empty_model, method, config, plan.steps_done)
    storage, parameters = storage_of(config, method, phase.optim), dict(model.named_parameters())
    in_adapters = sum(parameter.numel() for parameter in adapter_parameters(model))
    in_model = model.num_parameters() - in_adapters
    optimizer = optimizer_bytes(model, selection, config, phase.optim)
    average = 4 * in_model if config.ema_decay else 0

    if method.adapters and plan.source and not plan.source.is_dense and not phase.start:
        # The finished cycles are kept apart from the base, until they reach a layer's full rank.
        exact = 4 * min(in_adapters * len(plan.schedule.restart_steps), 2 * in_model)
        weights = adapter = exact + 4 * count_trainable(model)
    else:  # frozen weights that the device holds rounded have a float32 copy in CPU memory
        types = storage_types(model, storage)
        frozen = (name for name, p in parameters.items() if not p.requires_grad)
        exact = 4 * sum(parameters[name].numel() for name in frozen if types[name] != "float32")
        size = getattr(torch, storage.dtype).itemsize if storage.trains_in_dtype else 4
        weights, adapter = size * in_model + 4 * in_adapters, 0

    offloaded = 0
    if config.activation_offloading:
        text = model.config.get_text_config()
        tokens = config.per_device_train_batch_size * plan.data.longest
        offloaded = 4 * tokens * text.hidden_size * text.num_hidden_layers
    paged = optimizer if phase.optim.startswith("paged") else 0
    saving = adapter + 8 * max(parameter.numel() for parameter in parameters.values())
    memory = exact + average + paged + max(offloaded, saving)
    return _PhaseSizes(memory, weights + optimizer + average, adapter)


def _saves(config: Config, phase: Phase) -> int:
    """The most checkpoints that a phase writes. Any evaluated step may be the best so far."""
    intervals = {config.save_steps, config.eval_steps if config.exports_best else 0} - {0}
    return 1 + sum((phase.end - 1) // steps - phase.start // steps for steps in intervals)
