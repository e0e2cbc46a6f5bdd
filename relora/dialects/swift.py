"""The settings of ms-swift's `swift sft`, as of version 4.6. Each key is a regex."""

import math
import os
import re
from typing import Any

from relora.dialects.rules import (
    Options,
    Rule,
    Unsupported,
    choice,
    count,
    each,
    ignored,
    is_off,
    listed,
    number,
    refused,
    required,
    switch,
    unless_off,
    word,
)
from relora.dialects.tables import DTYPES, NF4

_INITS = {"true": "random", "pissa": "pissa", "olora": "olora", "lora[-_]ga": "lora_ga"}
_METHODS = ("lora", "full", "llamapro", "adalora", "vera", "boft", "fourierft", "bone", "ia3")
_ADALORA = "target_r init_r tinit tfinal deltaT beta1 beta2 orth_reg_weight"
# Where ms-swift configures a tuner otherwise than this trainer does.
_TUNER_DEFAULTS = {
    "adalora": ["tinit=0", "tfinal=0"],
    "vera": ["projection_prng_key=0"],
    "fourierft": ["n_frequency=2000", "scaling=300"],
    "bone": ["r=4"],
    "ia3": ["feedforward_modules=.*mlp.*"],
}


def _tuner(option: str) -> Rule:
    return lambda value: {"tuner_options": [f"{option}={value}"]}


def _starting_with(option: str) -> Rule:
    """Match prefixes of parameter names, so `model.layers.1` also covers `model.layers.10`."""
    return lambda value: {option: [f"^{re.escape(str(start))}.*" for start in listed(value)]}


def _containing(option: str) -> Rule:
    return lambda value: {option: [f"^.*(?:{pattern}).*" for pattern in listed(value)]}


def _frozen_share(value: Any) -> Options:
    if number(value) != 1:
        raise Unsupported("it counts parameters, not blocks. Use --freeze_layers", "freeze_layers")
    return {"freeze_modules": [".*"]}


def _eval_fraction(value: Any) -> Options:
    if number(value) >= 1:
        raise Unsupported("it must be below 1, or nothing is left to train on")
    return {"val_set_size": value}


SWIFT: dict[str, Rule] = {
    "model|model_id_or_path": "model_name_or_path",
    "(tuner|train|sft)_type": choice("method", {name: {"_adapter": name} for name in _METHODS}),
    "lora_rank": "lora_r",
    "lora_bias": "train_bias",
    "lorap_lr_ratio|loraplus_lr_ratio": "lora_plus_ratio",
    "init_weights|peft_init_lora_weights": choice("lora_init", _INITS),
    "lora_ga_batch_size": "_ga_batch_size",
    "lora_ga_iters": "_ga_batches",
    "lora_ga_(direction|scale|stable_gamma)": refused(harmless="arb2r|stable|16"),
    "lora_target_modules": "target_modules",
    "target_regex": "_target_regex",
    "galore_target_modules": _containing("target_modules"),
    "freeze_parameters": _starting_with("freeze_modules"),
    "freeze_parameters_regex": _containing("freeze_modules"),
    "freeze_parameters_ratio": unless_off(_frozen_share),
    "trainable_parameters": _starting_with("trainable_modules"),
    "trainable_parameters_regex": _containing("trainable_modules"),
    "torch_dtype": choice("dtype", DTYPES | {"auto": {}}, strict=False),
    "attn_impl": choice("attn_implementation", {"flash_attn": "flash_attention_2"}, strict=False),
    "quant_bits": choice(
        "quantize", {"4": NF4 | {"_bits": True}, "8": {"quantize": "int8", "_bits": True}}
    ),
    "quant_method": unless_off(choice("quantize", {"bnb": {"_bnb": True}})),
    "bnb_4bit_quant_type": "_4bit_type",
    "bnb_4bit_use_double_quant|use_double_quant": "_double_if_4bit",
    "split_dataset_ratio": _eval_fraction,
    "interleave_prob": lambda value: {"dataset_weights": value, "_interleaves": True},
    "shuffle_buffer_size": "shuffle_window",
    "(truncation|excess_length)_strategy": choice(
        "drop_long_examples", {"delete|drop": "true", "right|truncate": "false"}
    ),
    # With thinking off, an empty <think> block is a part of the prompt here.
    "loss_scale": choice(
        "train_on_prompts", {r"default|(default\+)?ignore_empty_think": "false", "all": "true"}
    ),
    "use_galore": switch(_galore=True),
    "galore_update_proj_gap": "galore_update_steps",
    "llamapro_num_new_blocks": "llamapro_blocks",
    "vera_rank": _tuner("r"),
    "vera_dropout": _tuner("vera_dropout"),
    **{f"vera_{name}": _tuner(name) for name in ("d_initial", "projection_prng_key")},
    **{f"fourier_{name}": _tuner(name) for name in ("n_frequency", "scaling")},
    **{
        f"boft_{name}": _tuner(f"boft_{name}")
        for name in ("block_size", "block_num", "n_butterfly_factor", "dropout")
    },
    **{f"adalora_{name}": _tuner(name) for name in _ADALORA.split()},
    "template": refused("the tokenizer's own is used, or --chat_template", unless="chat_template"),
    "system|default_system_message": refused("give each record a `system` field"),
    "use_hf": required("ModelScope is not read. Download from it, and name the folder"),
    **each("freeze_(vit|aligner)", required("only the language model is tuned")),
    **each(
        "adapters lisa_.* reft_.* galore_.* freeze_llm new_special_tokens columns rope_scaling",
        refused(),
    ),
    "(sequence|context)_parallel_(size|degree)": "sequence_parallel_size",
    "model_(author|name)": refused("it is not written into records; put it in the data"),
    **each(
        """model_type dataset_num_proc load_from_cache_file lazy_tokenize
        strict add_version check_model padding_(free|side) device_map max_memory swanlab_.*
        tuner_backend bnb_4bit_(compute_dtype|quant_storage)""",
        ignored,
    ),
}


def resolve_flags(options: Options) -> None:
    """Resolve the ms-swift flags that depend on other flags, whichever tool the config is for."""
    if "_target_regex" in options:  # it replaces --target_modules, and matches whole names
        options["target_modules"] = [f"^(?:{options['_target_regex']})$"]
    if options.keys() & {"_ga_batch_size", "_ga_batches"}:
        size = count(options.get("_ga_batch_size", 2)) * count(options.get("_ga_batches", 2))
        options.setdefault("gradient_batch_size", f"{size:g}")
    if options.get("_interleaves") and "max_steps" not in options:
        raise Unsupported("interleave_prob needs --max_steps, since an epoch is longer here")


def resolve_command(options: Options) -> None:
    """Apply the rules for a config written for ms-swift, before choosing the method."""
    adapter = options.setdefault("_adapter", "lora")
    tuner = word(options.get("method", adapter))
    if options.get("_galore") and tuner not in ("full", "galore"):
        raise Unsupported("--use_galore needs --tuner_type full, since it cannot train adapters")
    if options.get("_bits") and not options.get("_bnb"):
        raise Unsupported("ms-swift ignores --quant_bits without --quant_method bnb. Add that")
    trains_vectors = any(
        not is_off(options.get(name)) for name in ("use_dora", "train_bias", "modules_to_save")
    )
    if "lora_plus_ratio" in options and trains_vectors:
        raise Unsupported(
            "ms-swift's LoRA+ also changes the rates of DoRA, biases and --modules_to_save, "
            "and this trainer's does not. Leave out those, or --lorap_lr_ratio"
        )
    if tuner == "vera" and "target_modules" not in options:
        raise Unsupported("ms-swift's VeRA adapts only layers of one shape. Give --target_modules")

    own = list(_TUNER_DEFAULTS.get(tuner, []))
    if tuner == "adalora":
        own += [f"lora_alpha={number(options.pop('lora_alpha', 32)):g}"]
        own += [f"lora_dropout={options.pop('lora_dropout', 0.05)}"]
    if own:  # a later entry wins
        options["tuner_options"] = own + listed(options.get("tuner_options", []))
    if options.get("_constant"):
        options["_no_warmup"] = True
    if not options.keys() & {"total_batch_size", "_accumulation"}:
        size = count(options.get("per_device_train_batch_size", 1))
        size *= count(os.environ.get("WORLD_SIZE", 1))
        options["_accumulation"] = math.ceil(16 / max(1, size))


def defaults(options: Options) -> dict[str, str]:
    """Return ms-swift's defaults that differ from ours."""
    method = word(options.get("method"))
    found = {
        "learning_rate": "1e-5" if method in ("full", "galore") else "1e-4",
        "num_train_epochs": "3",
        "per_device_train_batch_size": "1",
        "gradient_checkpointing": "true",
        "schedule_span": "phase",
        "min_lr_ratio": "0",
        "weight_decay": "0.1",
        "adam_beta2": "0.95",
        "momentum": "0",
        "router_aux_loss_coef": "0",
        "lora_r": "8",
        "lora_dropout": "0.05",
        "val_set_size": "0",
        "drop_long_examples": "true",
        "packing": "false",
    }
    if "lora_plus_ratio" in options:
        found["lora_embedding_learning_rate"] = "1e-6"
    if options.get("lora_init") == "lora_ga":
        found["gradient_batch_size"] = "4"
    if method == "galore":
        found |= {"galore_update_steps": "50", "galore_scale": "1"}
    if method == "llamapro":
        found["llamapro_blocks"] = "4"
    return found
