"""Resolves options that depend on several of another tool's settings, and adds its defaults."""

import os

from relora.dialects import authors, axolotl, swift
from relora.dialects.rules import Options, Unsupported, count, is_off, listed, number, word
from relora.dialects.tables import AUTHORS_TOOL, AXOLOTL_TOOL, SWIFT_TOOL

_DEFAULTS = {
    AXOLOTL_TOOL: axolotl.defaults,
    AUTHORS_TOOL: authors.defaults,
    SWIFT_TOOL: swift.defaults,
}
# If one of these is given, none of the others takes a default.
_SET_TOGETHER = [
    {"max_steps", "num_train_epochs"},
    {"warmup_steps", "warmup_ratio"},
    {"eval_steps", "evals_per_epoch"},
    {"save_steps", "saves_per_epoch"},
    {"val_set_size", "eval_dataset", "eval_split"},
]


def combine(options: Options, tool: str) -> None:
    """Turn the intermediate options, whose names start with an underscore, into ours."""
    swift.resolve_flags(options)
    if tool == SWIFT_TOOL:
        swift.resolve_command(options)
    if tool == AUTHORS_TOOL:
        authors.resolve_command(options)
    _choose_method(options, tool)
    authors.resolve_schedule(options)
    _choose_reset(options, tool)
    _choose_batch(options, tool)
    _choose_model(options)
    _choose_packing(options)
    _choose_best_metric(options)
    if "_jinja" in options:  # a dataset's own template comes first
        options.setdefault("chat_template", options["_jinja"])
    if options.get("_own_template"):
        options.setdefault("chat_template", "own")
    if "_router_weight" in options and not is_off(options.get("output_router_logits")):
        options.setdefault("router_aux_loss_coef", options["_router_weight"])
    if "_cosine_floor" in options and options.get("lr_scheduler_type", "cosine") == "cosine":
        options.setdefault("min_lr_ratio", options["_cosine_floor"])
    if options.get("_no_warmup"):  # transformers warms up only constant_with_warmup
        options["warmup_steps"] = "0"
        options.pop("warmup_ratio", None)
    if "max_loss" in options and tool == AXOLOTL_TOOL:
        options.setdefault("max_nonfinite_steps", options.get("_patience", "3"))
    if "lora_plus_ratio" in options and tool == AXOLOTL_TOOL:
        rate = options.get("_embedding_plus_rate", "1e-6")
        options.setdefault("lora_embedding_learning_rate", rate)
    if options.get("quantize") == "nf4":
        options["quantize"] = options.get("_4bit_type", "nf4")
        if double := options.get("_double_if_4bit", options.get("_double")):
            options.setdefault("double_quantization", double)
    if options.get("_no_wandb"):
        options["report_to"] = [
            name for name in listed(options.get("report_to", [])) if name != "wandb"
        ]
    if options.get("_push"):  # Axolotl uploads whenever it has a hub_model_id
        options.setdefault("push_to_hub", "true")
    if options.get("_no_bf16"):
        options.setdefault("mixed_precision", "no")
    if "_epochs" in options and "max_steps" not in options:
        options["num_train_epochs"] = options["_epochs"]
    for action in ("eval", "save"):
        _choose_interval(options, action)


def take_defaults(options: Options, tool: str) -> list[str]:
    """Add the tool's defaults that matter for this run, and return them as flags."""
    defaults = _DEFAULTS[tool](options) if tool else {}
    method = word(options.get("method", "relora"))
    unused = set(options).union(*(group for group in _SET_TOGETHER if group & options.keys()))
    if method != "relora":
        unused |= {"relora_warmup_steps", "prune_ratio"}
    if method not in ("relora", "lora"):
        unused |= {"lora_r", "lora_dropout"}
    if word(options.get("optim")) != "sgd":
        unused.add("momentum")
    else:
        unused.add("adam_beta2")
    if word(options.get("lr_scheduler_type")) == "constant":
        unused.add("min_lr_ratio")
    taken = {name: value for name, value in defaults.items() if name not in unused}
    options |= taken
    return [f"--{name} {value}" for name, value in taken.items()]


def _choose_model(options: Options) -> None:
    base = options.get("model_name_or_path")
    if options.get("_base_config", base) != base:
        raise Unsupported("base_model_config must be base_model: copy that config.json into it")
    if "_stored_as" in options and not options.get("_dequantized"):
        raise Unsupported("model_quantization_config needs dequantize: true; see --quantize")
    if options.get("_unfrozen") and options.get("method") != "full":
        raise Unsupported("unfrozen_parameters beside an adapter, which it would freeze too")
    if "_start_from" in options:
        options["model_name_or_path"] = options["_start_from"]
    if options.get("_random_init") and base:
        options["model_config"] = options.pop("model_name_or_path")


def _choose_packing(options: Options) -> None:
    """Set the packing options. Axolotl keeps documents apart unless pretraining joins them."""
    packs = not is_off(options.get("_packing", options.get("packing")))
    if options.get("_is_pretraining") and not packs:
        if is_off(options.get("_concatenates")):  # one truncated document per sequence
            options.setdefault("packing", "false")
            options.setdefault("drop_long_examples", "false")
    elif options.get("_is_pretraining"):
        options.setdefault("separate_documents", options.get("_keeps_apart", "true"))
    elif options.get("_has_text"):
        options.setdefault("separate_documents", "true")
    # text stays packed, since it would be truncated otherwise
    if "_packing" in options and (packs or not options.get("_has_text")):
        options["packing"] = options["_packing"]


def _choose_best_metric(options: Options) -> None:
    """Other tools have more metrics. Naming one is harmless until something is chosen by it."""
    users = ("load_best_model_at_end", "early_stopping_patience", "keep_best_checkpoint")
    is_used = not all(is_off(options.get(name)) for name in users)
    metric = options.get("_best_metric", "loss")
    if "_best_metric" in options and (is_used or metric in ("loss", "accuracy")):
        options["metric_for_best_model"] = metric
    is_greater = options.get("_greater_is_better")
    if is_used and (metric, is_greater) in (("loss", True), ("accuracy", False)):
        raise Unsupported(f"greater_is_better {word(is_greater)} would choose the worst {metric}")


def _choose_method(options: Options, tool: str) -> None:
    restarts, adapter = options.get("_restarts"), options.get("_adapter")
    if options.get("_jagged") and not restarts:
        raise Unsupported(
            "jagged_restart_steps without relora: re-warmups come only with restarts here"
        )
    if adapter is None and tool == AXOLOTL_TOOL:
        adapter = "full"
    if "method" in options:
        return
    if restarts and adapter == "full":
        raise Unsupported("ReLoRA needs `adapter: lora` or --use_peft")
    has_cycle = restarts or (restarts is None and "relora_steps" in options)
    if options.get("_galore"):
        options["method"] = "galore"
    elif adapter not in (None, "lora"):
        options["method"] = adapter
    elif adapter or restarts is not None:
        options["method"] = "relora" if has_cycle else "lora"


def _choose_reset(options: Options, tool: str) -> None:
    if options.get("method", "relora") != "relora":
        return
    reset = options.get("_reset", "random" if tool == AUTHORS_TOOL else None)
    if reset and options.setdefault("optimizer_reset", reset) == "random":
        options.setdefault("prune_ratio", "0.999")  # what Axolotl and the authors call a reset


def _choose_batch(options: Options, tool: str) -> None:
    per_process = options.get("_batch_per_process")
    if "_accumulation" in options:
        usual = 1 if tool in (AXOLOTL_TOOL, SWIFT_TOOL) else 8
        size = options.get("per_device_train_batch_size", usual)
        per_process = count(size) * count(options["_accumulation"])
    if per_process is None:
        return
    sharing = count(options.get("sequence_parallel_size", 1))
    sharing *= count(options.get("tensor_parallel_size", 1))
    processes = count(os.environ.get("WORLD_SIZE", 1))
    if options.get("_uses_ray"):  # use the batch size that its Ray workers would give
        processes = count(options.get("_ray_workers", 1))
    total = count(per_process) * max(1, processes // max(1, sharing))
    if count(options.setdefault("total_batch_size", f"{total:.12g}")) != total:
        raise Unsupported(
            f"gradient accumulation gives a batch of {total:g} sequences, which differs from "
            "--total_batch_size. Leave out one of the two"
        )


def _choose_interval(options: Options, action: str) -> None:
    """Set the eval or save interval from a fraction of the run, or from transformers' strategy."""
    share = options.get(f"_{action}_share")
    if share and "max_steps" in options:
        steps = round(number(share) * number(options["max_steps"]))
        options[f"{action}_steps"] = str(max(1, steps))
    elif share:
        epochs = number(options.get("num_train_epochs", 1))
        options[f"{action}s_per_epoch"] = str(1 / number(share) / epochs)
    options |= options.get(f"_{action}", {})
