"""The memory that a run will need, counted on the meta device."""

import copy
from collections.abc import Sequence

import psutil
from accelerate import Accelerator
from torch import nn
from transformers import PreTrainedModel

from relora.config import Config
from relora.formats.transformers_model import LoadedModel, blocks_of
from relora.methods.table import Method, make_trainable, separate_experts, untie_adapted
from relora.methods.targets import Selection
from relora.optim import hidden_matrices
from relora.run.checks import can_shard
from relora.run.options import storage_of
from relora.run.plan import Plan
from relora.util.errors import explain_out_of_memory, warn
from relora.weights.placement import storage_types

# Per parameter, with the scales of 4-bit blocks of 64.
_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "nf4": 0.5625, "fp4": 0.5625}
_OPTIMIZER_BYTES = {
    "adamw_8bit": 2,
    "paged_adamw_8bit": 2,
    "sgd": 4,
}  # others hold two float32 moments


@explain_out_of_memory("loading the model")
def trainable_on_meta(plan: Plan, method: Method) -> tuple[PreTrainedModel, Selection]:
    """The model as `method` would train it, on the meta device."""
    model = copy.deepcopy(plan.empty_model)
    has_grown = plan.checkpoint and plan.checkpoint.manifest.step > plan.config.warm_start_steps
    if method.grow and not has_grown:
        model = method.grow(LoadedModel(model), plan.config).model
    selection = method.select(model, plan.config)
    untie_adapted(model, selection.adapted)
    separate_experts(model, selection, plan.config)
    make_trainable(model, method, selection, plan.config)
    return model, selection


def count_trainable(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def memory_per_device(
    model: PreTrainedModel, selection: Selection, config: Config, shards: int
) -> dict[str, float]:
    """Bytes of a `trainable_on_meta`, split `shards` ways. Activations are not counted."""
    types = storage_types(model, storage_of(config))
    size = {p: p.numel() * _BYTES[types[name]] for name, p in model.named_parameters()}
    trainable = count_trainable(model)
    memory = {
        "weights": sum(size.values()) / shards,
        "gradients": 4 * trainable / shards,
        "optimizer": optimizer_bytes(model, selection, config) / shards,
    }
    if shards > 1:  # the largest unit with its gradients, and the next one on its way
        units = [set(block.parameters()) for block in blocks_of(model)]
        units.append(size.keys() - set().union(*units))
        memory["gathered"] = max(
            sum(size[p] * (3 if p.requires_grad else 2) for p in unit) for unit in units
        )
    return memory


def optimizer_bytes(model: PreTrainedModel, selection: Selection, config: Config) -> int:
    per_number = _OPTIMIZER_BYTES.get(config.optim, 8)
    one_moment = hidden_matrices(model) if config.optim == "muon" else set()
    total = 0
    for name, parameter in model.named_parameters():
        if name in selection.projected:
            short, long = sorted(parameter.shape)
            total += 4 * min(short, config.galore_rank) * (short + 2 * long)
        elif parameter.requires_grad:
            total += (4 if parameter in one_moment else per_number) * parameter.numel()
    return total


def memory_table(plan: Plan) -> str:
    """The heavier phase decides what hardware a run needs."""
    config, models = plan.config, _models_of_phases(plan)
    columns = ["weights", "gradients", "optimizer", "gathered"]
    lines = [f"{'GiB a device, less activations':32}" + _cells([*columns, "total"])]
    for shards in (1, 2, 4, 8, 16, 64) if can_shard(config) else (1,):
        memory = _heaviest(models, config, shards)
        values = [*(memory.get(column, 0) for column in columns), sum(memory.values())]
        launch = f"FSDP over {shards}" if shards > 1 else "one device, or DDP"
        lines.append(f"  {launch:30}" + _cells([f"{value / 2**30:.2f}" for value in values]))
    if (config.total_batch_size or 1) > config.per_device_train_batch_size:
        lines.append("  DDP holds the gradients twice while it accumulates several passes.")
    return "\n".join(lines)


def warn_if_too_large(plan: Plan, accelerator: Accelerator) -> None:
    """When a CPU's memory runs out, the system usually kills the process before it can say so."""
    if accelerator.device.type != "cpu":
        return
    shards = accelerator.num_processes if plan.config.fsdp else 1
    needed = sum(_heaviest(_models_of_phases(plan), plan.config, shards).values())
    if needed > (present := psutil.virtual_memory().total):
        warn(
            f"this run needs over {needed / 2**30:.1f} GiB, and the machine has "
            f"{present / 2**30:.1f}. It may be killed for running out of memory: try a lower "
            "--lora_r, --dtype bfloat16, --quantize nf4 or no --warm_start_steps."
        )


def _models_of_phases(plan: Plan) -> list[tuple[PreTrainedModel, Selection]]:
    return [trainable_on_meta(plan, phase.method) for phase in plan.phases]


def _heaviest(
    models: list[tuple[PreTrainedModel, Selection]], config: Config, shards: int
) -> dict[str, float]:
    estimates = (memory_per_device(*phase, config, shards) for phase in models)
    return max(estimates, key=lambda estimate: sum(estimate.values()))


def _cells(texts: Sequence[str]) -> str:
    return "".join(f"{text:>11}" for text in texts)
