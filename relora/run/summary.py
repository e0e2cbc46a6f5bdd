"""What a run is about to do, and the memory that it will need."""

import copy
import math
import re
from collections.abc import Sequence

import psutil
from accelerate import Accelerator
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel

from relora.config import Config
from relora.formats.transformers_model import LoadedModel, blocks_of
from relora.loss import router_weight, set_router_weight
from relora.methods.table import Method, make_trainable, separate_experts, untie_adapted
from relora.methods.targets import Selection, decoder_blocks, without_layer_numbers
from relora.optim import hidden_matrices
from relora.run.checks import can_shard
from relora.run.plan import Plan, storage_of
from relora.util.errors import explain_out_of_memory, warn
from relora.weights.experts import QuantizedStack
from relora.weights.placement import storage_types
from relora.weights.precision import QuantizedLinear

# Per parameter, with the scales of 4-bit blocks of 64.
_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "nf4": 0.5625, "fp4": 0.5625}


@explain_out_of_memory("loading the model")
def trainable_outline(plan: Plan, method: Method) -> tuple[PreTrainedModel, Selection]:
    """The model as `method` would train it, on the meta device."""
    model = copy.deepcopy(plan.empty_model)
    if method.grow and not plan.is_grown:
        model = method.grow(LoadedModel(model), plan.config).model
    selection = method.select(model, plan.config)
    untie_adapted(model, selection.adapted)
    separate_experts(model, selection, plan.config)
    make_trainable(model, method, selection, plan.config)
    return model, selection


def count_trainable(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def flops_per_token(model: PreTrainedModel, length: int) -> float:
    """What training must compute: a frozen matrix has no gradient, so it costs 4 and not 6.

    Recomputation is not counted, and experts count by the share that a token visits.
    """
    config = model.config.get_text_config()
    total = 6.0 * len(decoder_blocks(model)) * config.hidden_size * length  # causal attention
    for module in {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}:
        if isinstance(module, QuantizedLinear):
            total += 4 * module.in_features * module.out_features
        if isinstance(module, QuantizedStack):
            total += 4 * module.shape[1:].numel() * getattr(config, "num_experts_per_tok", 1)
        for weight in [] if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            visited = (
                getattr(config, "num_experts_per_tok", 1) / len(weight) if weight.ndim == 3 else 1
            )
            total += (
                (weight.ndim > 1) * (6 if weight.requires_grad else 4) * weight.numel() * visited
            )
    return total


def summarise(plan: Plan, world_size: int, device: str) -> str:
    config, schedule = plan.config, plan.schedule
    start = config.model_name_or_path or "a random init"
    size = plan.empty_model.num_parameters()
    lines = [f"model: {type(plan.empty_model).__name__}, {size:,} parameters, from {start}"]
    for phase in plan.phases:
        model, selection = trainable_outline(plan, phase.method)
        name = config.method if phase.end == schedule.max_steps else "warm start"
        lines.append(
            f"steps {phase.start + 1}-{phase.end}: {name}, {count_trainable(model):,} trainable "
            f"of {model.num_parameters():,} parameters"
        )
        frozen = [
            n for n, p in model.named_parameters() if not p.requires_grad and ".base_layer" not in n
        ]
        adapted = [name for name, m in model.named_modules() if isinstance(m, BaseTunerLayer)]
        parts = {
            "adapted": adapted,
            "trained in full": sorted(selection.trained),
            "frozen": frozen,
        }
        if selection.adapted or frozen:
            lines += [f"  {part}: {_kinds(names)}" for part, names in parts.items() if names]
    if restarts := schedule.restart_steps:
        shown = [*restarts] if len(restarts) <= 8 else [*restarts[:3], "...", restarts[-1]]
        lines.append(
            f"restarts: {len(restarts)}, after steps {', '.join(map(str, shown))}; "
            f"reset {config.optimizer_reset}, warm-up {schedule.relora_warmup_steps}"
        )
    batch, length = config.total_batch_size or 1, plan.data.longest
    passes = math.ceil(math.ceil(batch / world_size) / config.per_device_train_batch_size)
    epochs = schedule.max_steps * batch / len(plan.data.train)
    tokens = round(epochs * plan.data.train.count_all()[0], -2)
    return "\n".join(
        [
            *lines,
            *_router_lines(plan, passes * world_size),
            *plan.data.summary(),
            f"batch: {batch} rows of up to {length} tokens a step, in {passes} pass(es) on each "
            f"of {world_size} {device} process(es){' under FSDP' * config.fsdp}",
            f"length: {schedule.max_steps:,} steps, {epochs:.2f} epochs, ~{tokens:,.0f} tokens",
            f"precision: {_frozen_weights(model, config)}, autocast {config.mixed_precision}",
            f"output: {config.output_dir}",
        ]
    )


def _frozen_weights(model: PreTrainedModel, config: Config) -> str:
    if not config.quantize:
        return f"frozen weights in {config.dtype}"
    types = storage_types(model, storage_of(config))
    frozen = {n: p.numel() for n, p in model.named_parameters() if not p.requires_grad}
    share = sum(size for n, size in frozen.items() if types[n] == config.quantize)
    share /= sum(frozen.values())
    return f"frozen weights in {config.quantize} ({share:.0%} of them; the rest in {config.dtype})"


def _router_lines(plan: Plan, parts: int) -> list[str]:
    model = copy.deepcopy(plan.empty_model)
    if plan.config.router_aux_loss_coef is not None:
        set_router_weight(model, plan.config.router_aux_loss_coef)
    weight = router_weight(model)
    if weight and parts > 1:
        warn(
            f"the experts' balancing loss is taken over each of a batch's {parts} micro-batches "
            "apart, so --per_device_train_batch_size and the process count change the gradient."
        )
    if not (weight or any("xpert" in type(module).__name__ for module in model.modules())):
        return []
    return [f"experts' balancing loss: {f'on, with weight {weight:g}' if weight else 'off'}"]


def memory_per_device(
    model: PreTrainedModel, selection: Selection, config: Config, shards: int
) -> dict[str, float]:
    """Bytes of a `trainable_outline`, split `shards` ways. Activations are not counted."""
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
            sum(size[p] * (2 + p.requires_grad) for p in unit) for unit in units
        )
    return memory


def optimizer_bytes(model: PreTrainedModel, selection: Selection, config: Config) -> int:
    per_number = 2 if "8bit" in config.optim else 4 if config.optim == "sgd" else 8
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
    config, outlines = plan.config, _outlines(plan)
    columns = ["weights", "gradients", "optimizer", "gathered"]
    lines = [f"{'GiB a device, less activations':32}" + _cells([*columns, "total"])]
    for shards in (1, 2, 4, 8, 16, 64) if can_shard(config) else (1,):
        memory = _heaviest(outlines, config, shards)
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
    needed = sum(_heaviest(_outlines(plan), plan.config, shards).values())
    if needed > (present := psutil.virtual_memory().total):
        warn(
            f"this run needs over {needed / 2**30:.1f} GiB, and the machine has "
            f"{present / 2**30:.1f}. It may be killed for running out of memory: try a lower "
            "--lora_r, --dtype bfloat16, --quantize nf4 or no --warm_start_steps."
        )


def _outlines(plan: Plan) -> list[tuple[PreTrainedModel, Selection]]:
    return [trainable_outline(plan, phase.method) for phase in plan.phases]


def _heaviest(
    outlines: list[tuple[PreTrainedModel, Selection]], config: Config, shards: int
) -> dict[str, float]:
    estimates = (memory_per_device(*outlined, config, shards) for outlined in outlines)
    return max(estimates, key=lambda estimate: sum(estimate.values()))


def _cells(texts: Sequence[str]) -> str:
    return "".join(f"{text:>11}" for text in texts)


def _kinds(names: list[str]) -> str:
    """Each kind of layer once, and the blocks that they lie in."""
    modules = [re.sub(r"\.(weight|bias)$", "", name) for name in names]
    kinds = list(
        dict.fromkeys(name.rpartition(".N.")[2] for name in without_layer_numbers(modules))
    )
    blocks = sorted({int(match[1]) for name in modules if (match := re.search(r"\.(\d+)\.", name))})
    in_blocks = f" ({len(blocks)} blocks, {blocks[0]} to {blocks[-1]})" if blocks else ""
    return ", ".join(kinds[:12] + ["..."] * (len(kinds) > 12)) + in_blocks
