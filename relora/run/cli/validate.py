"""Checking for options that are out of range, contradict each other or would be ignored."""

import dataclasses
import re
from typing import Any, get_args, get_type_hints

from relora.config import Config, CycleOptions
from relora.data.checks import check_data_options
from relora.methods.table import ignored_options, method_named
from relora.methods.targets import has_single_experts
from relora.optim import OPTIMIZERS
from relora.schedule import Schedule
from relora.util.errors import UserError, did_you_mean, warn
from relora.util.hub import at_revision


def check_options(config: Config) -> None:
    """Raise for what cannot work and warn once about what has no effect. Reads no weights."""
    _check_ranges(config)
    method_named(config.method)
    for option in ("optim", "warm_start_optim"):
        if (name := getattr(config, option)) not in (None, *OPTIMIZERS):
            hint = did_you_mean(name, OPTIMIZERS)
            raise UserError(
                f"--{option} must be one of {', '.join(OPTIMIZERS)}, not {name!r}.{hint}"
            )
    if method_named(config.method).restarts:
        check_cycle(config)
    if bool(config.model_name_or_path) == bool(config.model_config):
        raise UserError(
            "give exactly one of --model_name_or_path (pretrained weights) "
            "and --model_config (random init)."
        )
    if not (config.dataset or (config.eval_only and config.eval_dataset)):
        raise UserError("--dataset is required: files, a folder, a Hub id or python-stdlib.")
    check_data_options(config)
    model = str(config.model_name_or_path or config.model_config)
    if config.model_revision and at_revision(model, config.model_revision) == model:
        warn(f"--model_revision is ignored: {model} is not on the Hub.")
    if config.hub_model_id and (config.eval_only or not config.push_to_hub):
        warn("--hub_model_id is ignored: only a training run with --push_to_hub uploads.")
    _check_answer_options(config)
    for contradicts, message in _contradictions(config):
        if contradicts:
            raise UserError(message)

    defaults = Config()
    ignored = ignored_options(config)
    changed = [name for name in ignored if getattr(config, name) != getattr(defaults, name)]
    if changed:
        names = ", ".join(f"--{name}" for name in changed)
        warn(f"no effect on this run (--method {config.method}): {names}.")


def check_cycle(options: CycleOptions) -> None:
    _check_ranges(options)
    for name in ("restart_init", "optimizer_reset"):
        choices = get_args(get_type_hints(CycleOptions)[name])
        if (value := getattr(options, name)) not in choices:
            raise UserError(f"--{name} must be one of {', '.join(choices)}, not {value!r}.")
    total = (options.relora_warmup_steps or 0) + options.relora_anneal_steps
    if options.relora_steps and total > options.relora_steps:
        raise UserError(
            f"--relora_warmup_steps and --relora_anneal_steps add up to {total}, more than a cycle "
            f"of --relora_steps {options.relora_steps}. Shorten them, or lengthen the cycle."
        )


def is_consistent(config: Config) -> bool:
    return not any(contradicts for contradicts, _ in _contradictions(config))


def check_length(config: Config, schedule: Schedule, is_resumed: bool) -> None:
    """The checks that need the number of steps, which may depend on the data."""
    max_steps = schedule.max_steps
    if config.warm_start_steps >= max_steps and not is_resumed:  # a resume may cut the run short
        raise UserError(
            f"--warm_start_steps {config.warm_start_steps} leaves nothing of a run of "
            f"{max_steps} steps. Shorten the warm start, or lengthen the run."
        )
    if config.warmup_steps >= max_steps:
        warn(f"the run ends at step {max_steps}, within its {config.warmup_steps} warm-up steps.")
    evaluates_midway = 0 < config.eval_steps < max_steps or config.keep_best_checkpoint
    if (config.exports_best or config.early_stopping_patience) and not evaluates_midway:
        warn(
            f"the only evaluation after step 0 is at step {max_steps}, so no other step can be "
            "the best. Lower --eval_steps."
        )


def check_ranks_agree(config: Config, model: Any, processes: int) -> None:
    """Refuse a distributed run whose ranks may use different layers, and so fail to sync."""
    if processes == 1:
        return
    if any(getattr(module, "layerdrop", 0) for module in model.get_decoder().modules()):
        raise UserError(
            "this model has LayerDrop, so each process would skip different blocks. "
            "Use one process, or set its layerdrop to 0 in config.json."
        )
    if "stateless" not in config.optimizers:
        return
    if has_single_experts(list(model.state_dict())) and not config.fsdp:
        raise UserError(
            "each process uses different experts of this model, so the stateless optimizer cannot "
            "average their gradients as they arrive. Use one process, --fsdp or another optimizer."
        )
    has_dropout = any(entry.startswith("module_dropout=") for entry in config.tuner_options or [])
    if has_dropout and config.optim == "stateless":
        raise UserError(
            "with module_dropout each process skips different adapters, so the stateless optimizer "
            "cannot average their gradients as they arrive. Use one process, or another optimizer."
        )


def _check_answer_options(config: Config) -> None:
    try:
        re.compile(config.answer_pattern or "")
    except re.error as error:
        raise UserError(f"--answer_pattern is not a regex: {error}.") from None
    for name in ("answer_pattern", "eval_max_new_tokens"):
        if getattr(config, name) and not config.eval_generations:
            warn(f"--{name} has no effect without --eval_generations.")


def _check_ranges(config: CycleOptions) -> None:
    for option in dataclasses.fields(config):
        interval, value = option.metadata.get("within"), getattr(config, option.name)
        if interval and value is not None:
            low, high = map(float, interval[1:-1].split(","))
            above = value >= low if interval[0] == "[" else value > low
            below = value <= high if interval[-1] == "]" else value < high
            if not (above and below):
                raise UserError(f"--{option.name} must lie in {interval}, not at {value:.12g}.")


def _contradictions(config: Config) -> list[tuple[object, str]]:
    method, optimizers = method_named(config.method), config.optimizers
    needs_whole_layers = {
        "--quantize": config.quantize,
        "--use_dora": config.use_dora,
        "--compile": config.compile,
        "fp16": config.mixed_precision == "fp16",
        "adapters that start from a gradient": "gradient_batch_size" not in ignored_options(config),
    }
    unsplittable = " or ".join(name for name, is_set in needs_whole_layers.items() if is_set)
    ranks_steps = (config.keeps_best or config.early_stopping_patience) and not config.eval_only
    return [
        (
            ranks_steps
            and config.metric_for_best_model == "accuracy"
            and not config.eval_generations,
            "--metric_for_best_model accuracy needs --eval_generations N.",
        ),
        (
            config.tensor_parallel_size > 1 and unsplittable,
            f"--tensor_parallel_size does not work with {unsplittable}. Use --fsdp alone.",
        ),
        (
            config.max_steps and config.num_train_epochs,
            "give --max_steps or --num_train_epochs, not both.",
        ),
        (config.dry_run and config.eval_only, "give --dry_run or --eval_only, not both."),
        (
            config.push_to_hub and not config.hub_model_id,
            "--push_to_hub needs --hub_model_id OWNER/NAME.",
        ),
        (
            config.adapter_rank and (config.model_config or method.grow),
            "--adapter_rank needs a pretrained base, of the same shape as the trained model.",
        ),
        (
            config.warm_start_from and not config.warm_start_steps,
            "--warm_start_from needs --warm_start_steps, the step at which that warm start ended.",
        ),
        (
            config.quantize and not method.adapters,
            f"--quantize needs adapters to train, and --method {config.method} has none. "
            "Use --method relora or lora.",
        ),
        (
            config.double_quantization and config.quantize not in ("nf4", "fp4"),
            "--double_quantization needs --quantize nf4 or fp4.",
        ),
        (
            config.fsdp and not method.shards,
            f"--method {config.method} does not work with FSDP. Use DDP, or relora, lora or full.",
        ),
        (
            config.method == "galore" and config.optim != "adamw",
            "--method galore is a form of AdamW, and takes no other --optim.",
        ),
        (
            config.method == "adalora" and config.optim == "stateless",
            "--method adalora prunes by the gradients of a whole step, which --optim stateless "
            "does not keep. Use another optimizer.",
        ),
        (
            "stateless" in optimizers and config.uses_fp16,
            "the stateless optimizer applies a gradient before fp16's loss scaling can check it. "
            "Use bf16 or float32.",
        ),
    ]
