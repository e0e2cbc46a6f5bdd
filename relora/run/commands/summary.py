"""The summary that a run prints before its first step."""

import copy
import math
import re

from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel

from relora.config import Config
from relora.loss import router_weight, set_router_weight
from relora.methods.table import FULL_RANK, method_named, storage_of
from relora.methods.targets import without_layer_numbers
from relora.run.default_rates import rates_to_measure
from relora.run.memory.estimate import trainable_on_meta
from relora.run.memory.peaks import count_trainable, plans_for_cpu
from relora.run.metrics.answers import describe_prompts
from relora.run.plan import Plan
from relora.util.errors import warn
from relora.weights.placement import storage_types

_MANY_EPOCHS = 30


def summarise(plan: Plan, world_size: int, device: str) -> str:
    config, schedule = plan.config, plan.schedule
    start = config.model_name_or_path or "a random init"
    size = plan.empty_model.num_parameters()
    lines = [f"model: {type(plan.empty_model).__name__}, {size:,} parameters, from {start}"]
    for phase in plan.phases:
        model, selection = trainable_on_meta(
            plan.empty_model, phase.method, config, plan.steps_done
        )
        name = "warm start" if phase.method is FULL_RANK else config.method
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
            f"reset {config.optimizer_reset}, re-warmup {schedule.relora_warmup_steps}"
        )
    elif method_named(config.method).restarts:
        lines.append(
            f"restarts: none, since the run fits in one cycle of {config.relora_steps} steps"
        )
    batch, length = config.total_batch_size or 1, plan.data.longest
    micro_batches = math.ceil(
        config.local_batch_size(world_size) / config.per_device_train_batch_size
    )
    micro_batch_text = f"{micro_batches} micro-batch(es)"
    if config.auto_find_batch_size:
        micro_batch_text += f" of up to {config.per_device_train_batch_size} sequences (auto)"
    if device == "cpu" and not plans_for_cpu(config):
        device = "GPU"
    epochs = schedule.max_steps * batch / len(plan.data.train)
    if epochs > _MANY_EPOCHS and not config.early_stopping_patience:
        warn(
            f"the run goes over its data {epochs:,.0f} times, so the model will probably memorize "
            "it. Shorten the run, or add --early_stopping_patience."
        )
    tokens = round(schedule.max_steps * plan.tokens_per_step, -2)
    return "\n".join(
        [
            *lines,
            *_router_lines(plan, micro_batches * world_size),
            *plan.data.summary(),
            *describe_prompts(plan),
            f"batch: {batch} sequences of up to {length} tokens per step, "
            f"in {micro_batch_text} on each of {world_size} {device} process(es)"
            f"{' under FSDP' if config.fsdp else ''}",
            *_split_lines(config),
            f"length: {schedule.max_steps:,} steps, {epochs:.2f} epochs, ~{tokens:,.0f} tokens",
            f"optimizer: {' and then '.join(config.optimizers)}, {_peak_rates(plan)}",
            f"precision: {_frozen_weights(model, config)}, autocast {config.mixed_precision}",
            f"output: {config.output_dir}",
        ]
    )


def _split_lines(config: Config) -> list[str]:
    sizes = {"layer": config.tensor_parallel_size, "sequence": config.sequence_parallel_size}
    return [f"each {part} is split over {n} processes" for part, n in sizes.items() if n > 1]


def _peak_rates(plan: Plan) -> str:
    config = plan.config
    text = f"peak rate {config.learning_rate:.3g}"
    if config.lora_learning_rate is not None and method_named(config.method).adapters:
        text += f", for the adapters {config.lora_learning_rate:.3g}"
    if config.embedding_learning_rate is not None:
        text += f", for the embeddings {config.embedding_learning_rate:.3g}"
    if rates_to_measure(plan.given):
        text += " (or less, if the loaded model's gradients are large)"
    return text


def _frozen_weights(model: PreTrainedModel, config: Config) -> str:
    storage = storage_of(config, method_named(config.method), config.optim)
    if storage.trains_in_dtype:
        return f"weights in {config.dtype}"
    if not config.quantize or all(p.requires_grad for p in model.parameters()):
        return f"frozen weights in {config.dtype}"
    types = storage_types(model, storage)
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
            f"the experts' balancing loss is computed separately on {parts} micro-batches "
            "per step, so --per_device_train_batch_size and the process count change the gradient."
        )
    if not (weight or any("xpert" in type(module).__name__ for module in model.modules())):
        return []
    return [f"experts' balancing loss: {f'on, with weight {weight:g}' if weight else 'off'}"]


def _kinds(names: list[str]) -> str:
    """List each kind of layer in `names` once, followed by the range of their blocks."""
    modules = [re.sub(r"\.(weight|bias)$", "", name) for name in names]
    kinds = list(
        dict.fromkeys(name.rpartition(".N.")[2] for name in without_layer_numbers(modules))
    )
    blocks = sorted({int(match[1]) for name in modules if (match := re.search(r"\.(\d+)\.", name))})
    in_blocks = f" ({len(blocks)} blocks, {blocks[0]} to {blocks[-1]})" if blocks else ""
    if len(kinds) > 12:
        kinds = [*kinds[:12], "..."]
    return ", ".join(kinds) + in_blocks
