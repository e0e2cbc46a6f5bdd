"""Whether a run fits its device, and the flags that would make it fit."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from accelerate import Accelerator, PartialState

from relora.config import Config
from relora.distributed.mesh import check_layout
from relora.methods.table import ignored_options, method_named
from relora.run.cli.validate import is_consistent
from relora.run.memory.estimate import USABLE, Estimate, device_capacity
from relora.run.memory.host import host_needs
from relora.run.memory.peaks import GIB, plans_for_cpu
from relora.run.plan import Plan
from relora.schedule import default_cycle
from relora.util.errors import UserError, warn

_COLUMNS = ("weights", "gradients", "optimizer", "activations", "temporary", "overhead", "total")
_SHARDS = (2, 4, 8, 16, 32, 64)
Flags = dict[str, Any]
# Advice fills at most this share of a device, where it can: a "24 GB" card has less than 24 GiB.
_ADVISED_SHARE = 0.8
# The README's table of methods, from most memory to least, less its first row: full AdamW.
_LEANER_METHODS: list[Flags] = [
    {"method": "full", "optim": "stateless"},
    {"method": "relora"},
    {"method": "relora", "quantize": "nf4"},
    {"method": "lora", "quantize": "nf4"},
]


def verdict(plan: Plan) -> list[str]:
    """Whether the run fits this device, what would, and what it needs of the host."""
    needs, *advice = _verdict(plan, estimate_of(plan), PartialState().num_processes)
    lines = ["This run does not fit the device." if advice else "This run fits the device.", needs]
    lines += advice
    memory, disk = (f"{size / GIB:,.1f} GiB" for size in host_needs(plan))
    lines.append(f"disk: about {disk} for checkpoints and exports")
    if not plans_for_cpu(plan.config):  # on a CPU, the first line counts this
        lines.append(f"host memory: up to {memory} of tensors in each process")
    return lines


def memory_table(plan: Plan) -> str:
    """Return a table of peak memory for each way to launch the run."""
    config, estimate, processes = plan.config, estimate_of(plan), PartialState().num_processes
    own = "one device" if processes == 1 else f"{'FSDP' if config.fsdp else 'DDP'} over {processes}"
    if config.model_parallel_size > 1:
        own = "this launch"
    peaks = {own: estimate.peak(config, processes)}
    for count in _SHARDS if is_consistent(_sharded(plan, 2)) else ():
        peaks.setdefault(f"FSDP over {count}", estimate.peak(_sharded(plan, count), count))
    for kind in ("tensor", "sequence"):
        size = max(2, getattr(plan.given, f"{kind}_parallel_size"))
        if split := _split(plan, kind, size):
            peaks[f"{kind} over {size}"] = estimate.peak(split, size)
    lines = [f"{'GiB a device':18}{_cells(_COLUMNS)}  during"]
    for launch, peak in peaks.items():
        values = [f"{getattr(peak, column) / GIB:.2f}" for column in _COLUMNS]
        lines.append(f"  {launch:16}{_cells(values)}  {peak.during}")
    return "\n".join(lines)


def warn_if_too_large(plan: Plan, accelerator: Accelerator) -> None:
    """Warn in advance, since the OS usually kills a process that runs out of RAM with no error."""
    config, processes = plan.config, accelerator.num_processes
    if config.dry_run or not (accelerator.device.type == "cpu" or config.device_memory):
        return
    estimate = estimate_of(plan)
    if estimate.peak(config, processes).total > device_capacity(config):
        advice = "; ".join(_verdict(plan, estimate, processes))
        warn(f"this run may be killed for running out of memory. It {advice}.")


def estimate_of(plan: Plan) -> Estimate:
    return _estimate(plan, plan.config)


def _estimate(plan: Plan, config: Config) -> Estimate:
    return Estimate(plan.empty_model, config, plan.data.longest, plan.steps_done, plan.source)


def _verdict(plan: Plan, estimate: Estimate, processes: int) -> list[str]:
    config, capacity = plan.config, device_capacity(plan.config)

    def needs(config: Config, processes: int, estimate: Estimate = estimate) -> str:
        return f"{estimate.peak(config, processes).total / GIB:.1f} GiB"

    def fitted(
        config: Config, processes: int, savings: list[Flags], estimate: Estimate = estimate
    ) -> str | None:
        for room in (capacity * _ADVISED_SHARE / USABLE, capacity):
            if found := _fitting(estimate, config, processes, room, savings):
                return f"{_flags(plan, found)} ({needs(found, processes, estimate)})"
        return None

    line = f"needs {needs(config, processes)} of {round(capacity / GIB, 1):g}"
    if estimate.fits(config, processes, capacity):
        return [line]
    if estimate.peak(config, processes).total <= capacity:
        line += f", which leaves less than {1 - USABLE:.0%} to spare"
    lossless = _lossless_savings(plan)
    if flags := fitted(config, processes, lossless):
        return [line, f"it fits with {flags}"]
    lines = [line]
    leaner = (fitted(c, processes, lossless, _estimate(plan, c)) for c in _leaner_methods(plan))
    if other_method := next(filter(None, leaner), None):
        lines.append(f"it fits by the next method in the README's table, with {other_method}")
    flags = fitted(config, processes, [*lossless, *_costly_savings(plan)])
    if flags and flags != other_method:
        lines.append(f"it fits, at some cost in quality, with {flags}")
    can_shard = is_consistent(_sharded(plan, 2)) and not plans_for_cpu(config)
    for count in _SHARDS if can_shard else ():
        if count > (config.total_batch_size or 1) and lines[1:]:
            break  # each device needs a sequence, so these would need a larger batch too
        if count >= processes and (flags := fitted(_sharded(plan, count), count, lossless)):
            return [*lines, f"it fits on {count} such devices with {flags}"]
    return lines if lines[1:] else [line, "no flags make it fit: train a smaller model"]


def _leaner_methods(plan: Plan) -> Iterator[Config]:
    """The run with each method of the README's table that needs less memory than its own."""
    config, has_adapters = plan.config, bool(method_named(plan.config.method).adapters)
    if plan.steps_done:  # a resume cannot change its method
        return
    for flags in _LEANER_METHODS:
        if has_adapters and "quantize" not in flags:
            continue
        if has_adapters and config.method != "relora":  # keep the user's own kind of adapter
            flags = flags | {"method": config.method}
        elif config.optim == "stateless" and not has_adapters:  # the adapters' rows use AdamW
            flags = {"optim": "adamw"} | flags
        leaner = dataclasses.replace(config, **flags)
        if leaner != config and is_consistent(leaner):
            yield dataclasses.replace(leaner, relora_steps=config.relora_steps or default_cycle())


def _lossless_savings(plan: Plan) -> list[Flags]:
    """Return the memory-saving flags that cost only time."""
    checkpointing, merging = {"gradient_checkpointing": True}, {"merge_on_cpu": True}
    if not plan.empty_model.supports_gradient_checkpointing:
        return [merging]
    return [checkpointing, merging, checkpointing | {"activation_offloading": True}]


def _costly_savings(plan: Plan) -> list[Flags]:
    """Return the usable memory-saving flags that change the result, the least harmful first."""
    config, savings = plan.config, list[Flags]()
    if "gradient_batch_size" not in ignored_options(config):
        savings.append({"gradient_batch_size": 1})
    if config.dtype == "float32" and plans_for_cpu(config):
        savings.append({"dtype": "bfloat16"})
    elif config.dtype == "float32":
        savings.append({"dtype": "bfloat16", "mixed_precision": "bf16"})
    if config.optim == "adamw" and config.method != "galore":
        savings.append({"optim": "adamw_8bit"})
    if method_named(config.method).adapters and config.tensor_parallel_size == 1:
        if not config.quantize:
            savings.append({"quantize": "int8"})
        four_bits = {"quantize": "fp4" if config.quantize == "fp4" else "nf4"}
        savings += [four_bits, four_bits | {"double_quantization": True}]
    if not config.warm_start_from:
        savings.append({"warm_start_steps": 0})
    shorter = (2**power for power in range(20, 7, -1))
    return savings + [{"max_length": length} for length in shorter if length < plan.data.longest]


def _fitting(
    estimate: Estimate, config: Config, processes: int, capacity: float, savings: list[Flags]
) -> Config | None:
    """Return a config that fits, or None.

    Add `savings` in order until the run fits, drop the needless ones, then grow the micro-batch.
    """

    def taking(chosen: list[Flags]) -> Config:
        flags = {name: value for saving in chosen for name, value in saving.items()}
        return dataclasses.replace(config, **flags)

    def suffice(chosen: list[Flags]) -> bool:
        sizes = [1]
        if "stateless" in config.optimizers:  # it needs less memory without gradient accumulation
            sizes.append(config.total_batch_size or 1)
        trials = (taking([*chosen, {"per_device_train_batch_size": size}]) for size in sizes)
        return any(estimate.fits(trial, processes, capacity) for trial in trials)

    starts = (savings[:count] for count in range(len(savings) + 1))
    taken = next(filter(suffice, starts), None)
    if taken is None:
        return None
    for saving in taken[-2::-1]:
        others = [other for other in taken if other is not saving]
        if suffice(others):
            taken = others
    return estimate.with_largest_micro_batch(taking(taken), processes, capacity)


def _flags(plan: Plan, found: Config) -> str:
    """What the user would add to the command to get `found`."""
    flags = {name: value for name, value in vars(found).items() if value != vars(plan.config)[name]}
    flags.pop("relora_steps", None)  # the default for another method
    if "per_device_train_batch_size" in flags and not plan.given.total_batch_size:
        flags["total_batch_size"] = found.total_batch_size  # or it would shrink too
    return " ".join(f"--{name} {value}".removesuffix(" True") for name, value in flags.items())


def _sharded(plan: Plan, processes: int) -> Config:
    plain: Flags = {"fsdp": True, "tensor_parallel_size": 1, "sequence_parallel_size": 1}
    total = dataclasses.replace(plan.given, **plain).global_batch_size(processes)
    return dataclasses.replace(plan.config, total_batch_size=max(total, processes), **plain)


def _split(plan: Plan, kind: str, size: int) -> Config | None:
    """Return the config with `kind` (tensor or sequence) parallelism, or None if unsupported."""
    sizes: Flags = {"tensor_parallel_size": 1, "sequence_parallel_size": 1}
    sizes[f"{kind}_parallel_size"] = size
    config = dataclasses.replace(plan.config, fsdp=kind == "tensor", **sizes)
    try:
        check_layout(plan.empty_model, config)
    except UserError:
        return None
    return config if is_consistent(config) else None


def _cells(texts: Sequence[str]) -> str:
    return "".join(f"{text:>12}" for text in texts)
