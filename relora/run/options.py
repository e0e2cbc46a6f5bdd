"""Computing the defaults that depend on the device, the model or the data."""

import dataclasses
import math
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import PreTrainedModel

from relora.config import AUTOCAST_TYPES, Config
from relora.data.prepare import Data
from relora.distributed.processes import runs_on_cpu
from relora.formats.saved_model import SavedModel
from relora.loss import configured_router_weight
from relora.methods.llamapro import default_block_count
from relora.methods.table import ignored_options, method_named
from relora.run.default_rates import default_rates
from relora.run.memory.estimate import Estimate, device_capacity
from relora.run.memory.peaks import plans_for_cpu
from relora.schedule import Schedule, default_cycle, rewarmup_steps


def resolve_options(
    given: Config,
    model: PreTrainedModel,
    data: Data,
    processes: int,
    steps_done: int,
    source: SavedModel | None,
) -> Config:
    """Return `given` with those defaults filled in, and with epochs and ratios turned to steps."""
    method, sequences, on_cpu = method_named(given.method), len(data.train), plans_for_cpu(given)
    batch_size = given.global_batch_size(processes)
    steps_per_epoch = sequences / batch_size
    max_steps = given.max_steps
    if max_steps is None:
        max_steps = math.ceil((given.num_train_epochs or 1) * sequences / batch_size)
        max_steps = max(max_steps, steps_done)  # older releases may have had more sequences
    precision = given.mixed_precision or _default_precision(given.dtype, on_cpu)

    resolved: dict[str, Any] = {
        "total_batch_size": batch_size,
        "max_steps": max_steps,
        "fsdp": given.fsdp and processes > 1,
        "mixed_precision": precision,
        "dtype": given.dtype or _default_dtype(precision, on_cpu),
        "rounding": given.rounding or "stochastic",
        "ema_steps": given.ema_steps or _default_ema_steps(given.ema_decay or 0, on_cpu),
        "gradient_checkpointing": given.gradient_checkpointing or given.activation_offloading,
    }
    if processes == 1:
        resolved |= {"tensor_parallel_size": 1, "sequence_parallel_size": 1}
    elif given.sequence_parallel_size > 1:
        resolved["attn_implementation"] = None  # sequence parallelism brings its own attention
    if given.learning_rate is None:
        resolved |= default_rates(given, model)
    if given.output_router_logits and given.router_aux_loss_coef is None:
        resolved["router_aux_loss_coef"] = configured_router_weight(model)
    if given.warmup_ratio:
        steps = math.ceil(round(given.warmup_ratio * max_steps, 9))
        resolved["warmup_steps"] = min(steps, given.warmup_steps or steps)
    if given.evals_per_epoch:
        resolved["eval_steps"] = math.ceil(steps_per_epoch / given.evals_per_epoch)
    if given.saves_per_epoch:
        resolved["save_steps"] = math.ceil(steps_per_epoch / given.saves_per_epoch)
    if given.relora_steps is None and "relora_steps" not in ignored_options(given):
        slow_steps = (given.relora_warmup_steps or 0) + given.relora_anneal_steps
        resolved["relora_steps"] = default_cycle(slow_steps)
    if not method.restarts:
        resolved["restart_init"] = "random"
    if method.grow:
        resolved["llamapro_blocks"] = given.llamapro_blocks or default_block_count(model)
    for name in ("num_train_epochs", "warmup_ratio", "evals_per_epoch", "saves_per_epoch"):
        resolved[name] = None  # converted to steps above
    config = dataclasses.replace(given, **resolved)
    if not given.auto_find_batch_size or given.eval_only:
        return config
    # Plan for the smallest device, since all ranks must run the same number of micro-batches.
    capacity = min(gather_object([device_capacity(config)]))
    estimate = Estimate(model, config, data.longest, steps_done, source)
    return estimate.with_largest_micro_batch(config, processes, capacity)


def schedule_of(config: Config, max_steps: int) -> Schedule:
    method = method_named(config.method)
    rewarmup = rewarmup_steps(config.relora_steps or 1, config.relora_warmup_steps)
    return Schedule(
        max_steps=max_steps,
        shape=config.lr_scheduler_type,
        warmup_steps=config.warmup_steps,
        decay_steps=config.decay_steps,
        min_lr_ratio=config.min_lr_ratio,
        warm_start_steps=config.warm_start_steps,
        relora_steps=config.relora_steps if method.restarts else None,
        relora_warmup_steps=0 if method.keeps_optimizer else rewarmup,
        relora_anneal_steps=config.relora_anneal_steps,
        new_schedule_after_warm_start=config.new_schedule_after_warm_start
        and not method.keeps_optimizer,
        span=config.schedule_span,
    )


def _default_precision(dtype: str | None, on_cpu: bool) -> str:
    if on_cpu:
        return "no"
    if dtype is None:
        return "bf16" if _has_bf16() else "no"
    return {"bfloat16": "bf16", "float16": "fp16", "float32": "no"}[dtype]


def _default_dtype(precision: str, on_cpu: bool) -> str:
    return "float32" if on_cpu else AUTOCAST_TYPES.get(precision, "float32")


def _default_ema_steps(decay: float, on_cpu: bool) -> int:
    """The average is in CPU memory, so a GPU run updates it only ten times per 1 / (1 - decay)."""
    return 1 if on_cpu else max(1, round(0.1 / (1 - decay)))


def _has_bf16() -> bool:
    if runs_on_cpu():  # a dry run for a GPU that is not here
        return True
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return getattr(torch.get_device_module(), "is_bf16_supported", lambda: False)()
