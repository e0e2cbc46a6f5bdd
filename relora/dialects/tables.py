"""Rules for transformers' settings, and for our own keys when other tools' values are used.

Each key is a regex.
"""

import re
from pathlib import Path
from typing import Any

from relora.dialects.rules import (
    Options,
    Rule,
    Unsupported,
    choice,
    each,
    ignored,
    is_off,
    is_on,
    listed,
    nested,
    refused,
    sliced_split,
    steps_or_share,
    switch,
    unless_off,
    word,
)
from relora.util.errors import UserError
from relora.util.hub import read_json

AXOLOTL_TOOL, AUTHORS_TOOL, SWIFT_TOOL = "Axolotl", "the paper's authors", "ms-swift"

OPTIMIZERS = {
    "adam(_zero)?|(optimi_)?adamw(_(torch|torch_fused|hf|apex_fused))?": "adamw",
    "(ao_)?adamw_(bnb_|torch_)?8bit": "adamw_8bit",
    "adamw_torch_4bit|ao_adamw_(4bit|fp8)": {
        "optim": "adamw_8bit",
        "_note_optim": "AdamW's state is held in bitsandbytes' 8 bits, which is the least here.",
    },
    "paged_adamw(_32bit)?": "paged_adamw",
}
SCHEDULES = {"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine"}
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
NF4 = {"quantize": "nf4", "_double": "true"}


def _precision(name: str) -> Rule:
    def rule(value: Any) -> Options:
        if word(value) == "auto":
            return {}
        return {"mixed_precision": name} if is_on(value) else {f"_no_{name}": True}

    return rule


def _strategy(action: str) -> Rule:
    never, each_epoch = {f"{action}_steps": "0"}, {f"{action}s_per_epoch": "1"}
    return choice(
        f"{action}_steps",
        {"steps": {}, "no|false": {f"_{action}": never}, "epoch": {f"_{action}": each_epoch}},
    )


def _sharding(value: Any) -> Options:
    if is_off(value) or word(value) == "no_shard":
        return {"fsdp": "false"}
    if "hybrid" in word(value):
        return {"fsdp_within_node": "true"}
    is_known = re.search("true|yes|on|^1$|shard|wrap|fsdp", word(value))
    return {"fsdp": "true" if is_known else value}


def _counted_datasets(value: Any) -> Options:
    """ms-swift writes a random sample of a dataset's records as NAME#500."""
    found = [
        None if Path(str(name)).exists() else re.fullmatch(r"(.+)#(\d+)", str(name))
        for name in listed(value)
    ]
    if not any(found):
        return {"dataset": value}
    if len(counts := {match and match[2] for match in found}) > 1:
        raise Unsupported("--draw_records is one count for all sources; see --dataset_weights")
    return {"dataset": [match[1] for match in found if match], "draw_records": counts.pop()}


def special_tokens(value: Any) -> Options:
    if not isinstance(value, dict):
        return {"special_tokens": value}
    roles = dict(value)
    added = roles.pop("additional_special_tokens", None)
    pairs = {"special_tokens": [f"{role}={token}" for role, token in roles.items() if token]}
    return pairs | {"add_tokens": listed(added)} if added else pairs


def _token(value: Any) -> Options:
    """Reject a Hub token. This does not use `refused`, whose message would print the token."""
    if is_off(value) or word(value).startswith("<"):  # transformers saves it as <HUB_TOKEN>
        return {}
    raise UserError("the run would save the token with its options. Set HF_TOKEN, not hub_token.")


def _deepspeed(value: Any) -> Options:
    """Ignore a DeepSpeed config, but reject one that sets the schedule, optimizer or batch size."""
    if is_off(value):
        return {}
    if not isinstance(value, dict):
        if not Path(str(value)).is_file():
            if re.fullmatch(r"(.*deepspeed_configs/)?zero\d\w*(\.json)?", str(value)):
                return {}  # one that Axolotl or ms-swift ships, which only shards
            raise Unsupported("there is no such file. DeepSpeed is not used here, so leave it out")
        value = read_json(Path(str(value)))
    overrides = [key for key in _DEEPSPEED_OVERRIDES.split() if value.get(key, "auto") != "auto"]
    if overrides:
        raise Unsupported(
            f"it sets {', '.join(overrides)}. Give those as options, and leave it out"
        )
    return {}


_DEEPSPEED_OVERRIDES = """scheduler optimizer gradient_clipping gradient_accumulation_steps
    train_batch_size train_micro_batch_size_per_gpu"""
MICRO_BATCH_SIZE = choice(
    "per_device_train_batch_size", {"auto": {"auto_find_batch_size": "true"}}, strict=False
)

# Our own keys, for which other tools accept other values.
OWN: dict[str, Rule] = {
    "optim": choice("optim", OPTIMIZERS, strict=False),
    "lr_scheduler_type": choice(
        "lr_scheduler_type",
        SCHEDULES | {"constant": {"lr_scheduler_type": "constant", "_constant": True}},
        strict=False,
    ),
    "dtype": choice("dtype", DTYPES, strict=False),
    "quantize": choice("quantize", {"4bit": NF4, "8bit": "int8"}, strict=False),
    "max_steps": choice("max_steps", {"-1": {}}, strict=False),
    "resume_from_checkpoint": choice(
        "resume_from_checkpoint", {"true": "auto", "false": {}}, False
    ),
    "warmup_steps": steps_or_share("warmup_steps", "warmup_ratio"),
    "eval_steps": steps_or_share("eval_steps", "_eval_share"),
    "save_steps": steps_or_share("save_steps", "_save_share"),
    "per_device_train_batch_size": MICRO_BATCH_SIZE,
    "activation_offloading": choice(
        "activation_offloading", {"legacy|disk|hidden_states": "true"}, strict=False
    ),
    "dataset_split": sliced_split("dataset_split", "dataset_slice"),
    "eval_split": sliced_split("eval_split", "eval_slice"),
    "metric_for_best_model": lambda value: {"_best_metric": word(value).removeprefix("eval_")},
    "fsdp": _sharding,
    "dataset": _counted_datasets,
    "special_tokens": special_tokens,
}

TRANSFORMERS: dict[str, Rule] = {
    "gradient_accumulation(_steps)?": "_accumulation",
    "bf16|bfloat16": _precision("bf16"),
    "fp16|float16": _precision("fp16"),
    "eval(uation)?_strategy": _strategy("eval"),
    "save_strategy": _strategy("save"),
    "torch_compile": lambda value: {} if word(value) == "auto" else {"compile": value},
    "load_in_4bit": switch(**NF4),
    "load_in_8bit": switch(quantize="int8"),
    "dataset_name|dataset_path|train_file": "dataset",
    "dataset_config_name": "dataset_config",
    "validation_file|val_dataset": "eval_dataset",
    "tokenizer_name|tokenizer_config": "tokenizer",
    "block_size|max_seq_length|sequence_len": "max_length",
    "deepspeed": _deepspeed,
    "accelerator_config": unless_off(
        nested(
            {
                "gradient_accumulation_kwargs": unless_off(nested({"sync_.*": ignored})),
                "dispatch_batches|even_batches|use_seedable_sampler|non_blocking": ignored,
            }
        )
    ),
    "dataloader_drop_last": refused("the last step of an epoch is filled from the next one"),
    "group_by_length": refused("the data is always shuffled; --packing avoids padding"),
    "hub_strategy": refused("only the result is uploaded, at the end", harmless="end|every_save"),
    "hub_revision": refused("the upload goes to the main branch", harmless="main"),
    "(push_to_)?hub_token": _token,
    "use_cpu": refused("launch with launch/cpu.yaml"),
    **each("ignore_data_skip parallelism_config do_predict", refused()),
    "early_stop_interval": "early_stopping_patience",
    "greater_is_better": lambda value: {"_greater_is_better": is_on(value)},
    **each("lr_scheduler_kwargs optim_args", refused(harmless="{}")),
    **each(
        "neftune_noise_alpha label_smoothing_factor early_stop.* (train_)?sampling_strategy",
        refused(harmless="random"),
    ),
    **each("data_seed", refused("--seed orders the data too", harmless="42")),
    **each(
        """do_(train|eval) overwrite_(output_dir|cache) per_device_eval_batch_size eval_batch_size
        eval_(accumulation_steps|on_start|delay) logging_(dir|strategy|first_step) log_level
        dataloader_.* ddp(_.*)? local_rank disable_tqdm remove_unused_columns
        gradient_checkpointing_kwargs save_(safetensors|only_model|first_step) hub_always_push
        torch_(compile_.*|empty_cache_steps) include_.*
        low_cpu_mem_usage preprocessing_num_workers fsdp_.*
        average_tokens_across_devices (bf|fp)16_full_eval activation_checkpointing_kwargs use_cache
        liger_kernel_config (log|save)_on_each_node logging_nan_inf_filter log_level_replica
        prediction_loss_only eval_(do_concat_batches|use_gather_object) batch_eval_metrics
        full_determinism label_names length_column_name skip_memory_metrics project trackio_.*""",
        ignored,
    ),
}
