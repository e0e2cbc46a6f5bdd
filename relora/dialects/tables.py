"""The settings of transformers, ms-swift, the paper's authors and Axolotl. Each key is a regex."""

import re
from pathlib import Path
from typing import Any

from relora.dialects.axolotl_data import (
    evaluation_sets,
    fallback_template,
    pretraining_sets,
    training_sets,
)
from relora.dialects.rules import (
    Options,
    Rule,
    Unsupported,
    applied,
    choice,
    count,
    each,
    is_off,
    is_on,
    listed,
    nested,
    no_bearing,
    number,
    refused,
    required,
    sliced_split,
    steps_or_share,
    switch,
    unless_off,
    word,
)
from relora.formats.run_folder import MANIFEST
from relora.util.errors import UserError
from relora.util.hub import read_json

AXOLOTL_TOOL, AUTHORS_TOOL = "Axolotl", "the paper's authors"

_OPTIMIZERS = {
    "adam(_zero)?|(optimi_)?adamw(_(torch|torch_fused|hf|apex_fused))?": "adamw",
    "(ao_)?adamw_(bnb_|torch_)?8bit": "adamw_8bit",
    "adamw_torch_4bit|ao_adamw_(4bit|fp8)": {
        "optim": "adamw_8bit",
        "_note_optim": "AdamW's state is held in bitsandbytes' 8 bits, which is the least here.",
    },
    "paged_adamw(_32bit)?": "paged_adamw",
}
_SCHEDULES = {"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine"}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_NF4 = {"quantize": "nf4", "_double": "true"}
_INITS = {"true": "random", "pissa": "pissa", "olora": "olora", "lora[-_]ga": "lora_ga"}
_METHODS = "lora|full|llamapro|adalora|vera|boft|fourierft|bone|ia3"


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


def _tuner(option: str) -> Rule:
    return lambda value: {"tuner_options": [f"{option}={value}"]}


def _relora(value: Any) -> Options:
    """Axolotl's is a switch, and the authors' is the length of a cycle."""
    if word(value)[:1].isdigit() and count(value):
        return {"_restarts": True, "_adapter": "lora", "relora_steps": value}
    return {"_restarts": is_on(value)}


def _warmed_up(value: Any) -> Options:
    if not (manifest := Path(str(value)).expanduser() / MANIFEST).is_file():
        raise Unsupported("it is no checkpoint of this trainer; --warm_start_steps trains one")
    return {"warm_start_from": value, "warm_start_steps": str(read_json(manifest).get("step"))}


def _pruning(kind: str) -> Rule:
    return lambda value: {"optimizer_reset": kind, "prune_ratio": value} if number(value) else {}


def _special_tokens(value: Any) -> Options:
    if not isinstance(value, dict):
        return {"special_tokens": value}
    roles = dict(value)
    added = roles.pop("additional_special_tokens", None)
    pairs = {"special_tokens": [f"{role}={token}" for role, token in roles.items() if token]}
    return pairs | {"add_tokens": listed(added)} if added else pairs


def _token(value: Any) -> Options:
    """Not `refused`, whose message would show the value."""
    if is_off(value) or word(value).startswith("<"):  # transformers saves it as <HUB_TOKEN>
        return {}
    raise UserError("a token is no option, since runs record those. Set HF_TOKEN, not hub_token.")


def _new_tokens(value: Any) -> Options:
    """Axolotl's early examples name roles under `tokens`."""
    return _special_tokens(value) if isinstance(value, dict) else {"add_tokens": listed(value)}


def _anneal(value: Any) -> Options:
    changes_no_rate = is_off(value) or count(value) == 1
    return {"relora_anneal_steps": "0" if changes_no_rate else value}


def _deepspeed(value: Any) -> Options:
    """Its file may override the schedule, the optimizer or the batch."""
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


def _unfrozen(value: Any) -> Options:
    """Axolotl's patterns match the start of a parameter's name, and their dots are literal."""
    patterns = [str(pattern) for pattern in listed(value)]
    if any(re.search(r"\[\d*(:\d*)?\]$", pattern) for pattern in patterns):
        raise Unsupported("it names some rows of a matrix; only those of new tokens train alone")
    regex = "|".join(re.sub(r"\.(?!\+)", r"\\.", pattern) for pattern in patterns)
    return {"freeze_modules": [".*"], "trainable_modules": [f"^(?:{regex}).*"], "_unfrozen": True}


def _model_config(value: Any) -> Options:
    """Axolotl's changes the model's config, and ours names one."""
    if not isinstance(value, dict):
        return {"model_config": value}
    return applied(_CONFIG_CHANGES, value)


_DEEPSPEED_OVERRIDES = """scheduler optimizer gradient_clipping gradient_accumulation_steps
    train_batch_size train_micro_batch_size_per_gpu"""
_CONFIG_CHANGES = nested(
    {
        "output_router_logits": "output_router_logits",
        "router_aux_loss_coef": "_router_weight",
        "use_cache": no_bearing,
    }
)
_SPEED_PLUGINS = "liger|cut_cross_entropy|kernels|expert_parallel"
_NO_SUCH_TRACKER = refused("runs are tracked by wandb, TensorBoard and metrics.jsonl")
_ROWS_IN_A_PASS = choice(
    "per_device_train_batch_size", {"auto": {"auto_find_batch_size": "true"}}, strict=False
)

# Our own keys, which other tools give other values.
OWN: dict[str, Rule] = {
    "optim": choice("optim", _OPTIMIZERS, strict=False),
    "lr_scheduler_type": choice("lr_scheduler_type", _SCHEDULES, strict=False),
    "dtype": choice("dtype", _DTYPES, strict=False),
    "quantize": choice("quantize", {"4bit": _NF4, "8bit": "int8"}, strict=False),
    "max_steps": choice("max_steps", {"-1": {}}, strict=False),
    "resume_from_checkpoint": choice(
        "resume_from_checkpoint", {"true": "auto", "false": {}}, False
    ),
    "warmup_steps": steps_or_share("warmup_steps", "warmup_ratio"),
    "eval_steps": steps_or_share("eval_steps", "_eval_share"),
    "save_steps": steps_or_share("save_steps", "_save_share"),
    "per_device_train_batch_size": _ROWS_IN_A_PASS,
    "activation_offloading": choice(
        "activation_offloading", {"legacy|disk|hidden_states": "true"}, strict=False
    ),
    "dataset_split": sliced_split("dataset_split", "dataset_slice"),
    "eval_split": sliced_split("eval_split", "eval_slice"),
    "fsdp": _sharding,
    "dataset": _counted_datasets,
    "special_tokens": _special_tokens,
}

TRANSFORMERS: dict[str, Rule] = {
    "gradient_accumulation(_steps)?": "_accumulation",
    "bf16|bfloat16": _precision("bf16"),
    "fp16|float16": _precision("fp16"),
    "eval(uation)?_strategy": _strategy("eval"),
    "save_strategy": _strategy("save"),
    "torch_compile": lambda value: {} if word(value) == "auto" else {"compile": value},
    "load_in_4bit": switch(**_NF4),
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
                "gradient_accumulation_kwargs": unless_off(nested({"sync_.*": no_bearing})),
                "dispatch_batches|even_batches|use_seedable_sampler|non_blocking": no_bearing,
            }
        )
    ),
    "dataloader_drop_last": refused("the last step of an epoch is filled from the next one"),
    "group_by_length": refused("rows are always shuffled; --packing saves the padding"),
    "hub_strategy": refused("only the result is uploaded, at the end", harmless="end|every_save"),
    "hub_revision": refused("the upload goes to the main branch", harmless="main"),
    "(push_to_)?hub_token": _token,
    "use_cpu": refused("launch with launch/cpu.yaml"),
    **each("ignore_data_skip parallelism_config do_predict", refused()),
    "load_best_model_at_end": refused("--keep_best_checkpoint keeps it; merge_lora.py exports it"),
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
        metric_for_best_model greater_is_better torch_(compile_.*|empty_cache_steps) include_.*
        low_cpu_mem_usage preprocessing_num_workers fsdp_.*
        average_tokens_across_devices (bf|fp)16_full_eval activation_checkpointing_kwargs use_cache
        liger_kernel_config (log|save)_on_each_node logging_nan_inf_filter log_level_replica
        prediction_loss_only eval_(do_concat_batches|use_gather_object) batch_eval_metrics
        full_determinism label_names length_column_name skip_memory_metrics project trackio_.*""",
        no_bearing,
    ),
}

SWIFT: dict[str, Rule] = {
    "model|model_id_or_path": "model_name_or_path",
    "(tuner|train|sft)_type": choice("method", {m: {"_adapter": m} for m in _METHODS.split("|")}),
    "lora_rank": "lora_r",
    "lora_bias": "train_bias",
    "lorap_lr_ratio|loraplus_lr_ratio": "lora_plus_ratio",
    "init_weights|peft_init_lora_weights": choice("lora_init", _INITS),
    "lora_ga_batch_size": "gradient_batch_size",
    "target_regex|lora_target_modules|galore_target_modules": "target_modules",
    "freeze_parameters(_regex)?": "freeze_modules",
    "freeze_parameters_ratio": "freeze_layers",
    "trainable_parameters(_regex)?": "trainable_modules",
    "torch_dtype": choice("dtype", _DTYPES | {"auto": {}}, strict=False),
    "attn_impl": choice("attn_implementation", {"flash_attn": "flash_attention_2"}, strict=False),
    "quant_bits": choice("quantize", {"4": _NF4, "8": "int8"}),
    "quant_method": refused("only bitsandbytes' formats are offered", harmless="bnb"),
    "bnb_4bit_quant_type": "_4bit_type",
    "bnb_4bit_use_double_quant|use_double_quant": "_double_if_4bit",
    "split_dataset_ratio": "val_set_size",
    "interleave_prob": "dataset_weights",
    "shuffle_buffer_size": "shuffle_window",
    "(truncation|excess_length)_strategy": choice(
        "drop_long_examples", {"delete|drop": "true", "right|truncate": "false"}
    ),
    "loss_scale": choice("train_on_prompts", {"default": "false", "all": "true"}),
    "use_galore": switch(_galore=True),
    "galore_update_proj_gap": "galore_update_steps",
    "llamapro_num_new_blocks": "llamapro_blocks",
    "vera_rank": _tuner("r"),
    **{f"vera_{name}": _tuner(name) for name in ("d_initial", "projection_prng_key")},
    **{f"fourier_{name}": _tuner(name) for name in ("n_frequency", "scaling")},
    **{
        f"boft_{n}": _tuner(f"boft_{n}")
        for n in ("block_size", "block_num", "n_butterfly_factor", "dropout")
    },
    **{
        f"adalora_{n}": _tuner(n)
        for n in ("target_r", "init_r", "tinit", "tfinal", "beta1", "beta2", "orth_reg_weight")
    },
    "template": refused("the tokenizer's own is used, or --chat_template", unless="chat_template"),
    "system|default_system_message": refused("give each record a `system` field"),
    **each("freeze_(vit|aligner)", required("only the language model is tuned")),
    **each(
        "adapters lisa_.* reft_.* galore_.* freeze_llm new_special_tokens columns rope_scaling",
        refused(),
    ),
    "(sequence|context)_parallel_(size|degree)": "sequence_parallel_size",
    "model_(author|name)": refused("it is not written into records; put it in the data"),
    **each(
        """model_type use_hf dataset_num_proc load_from_cache_file lazy_tokenize
        strict add_version check_model padding_(free|side) device_map max_memory swanlab_.*
        tuner_backend bnb_4bit_(compute_dtype|quant_storage)""",
        no_bearing,
    ),
}

AUTHORS: dict[str, Rule] = {
    "use_peft": lambda value: {"_adapter": "lora" if is_on(value) else "full"},
    "relora": _relora,
    "cycle_length": "_cycle_length",
    "restart_warmup_steps": "relora_warmup_steps",
    "num_training_steps": "max_steps",
    "batch_size": "per_device_train_batch_size",
    "lr": "learning_rate",
    "optimizer": choice(
        "optim", _OPTIMIZERS | {name: name for name in ("paged_adamw_8bit", "sgd", "muon")}
    ),
    "scheduler": choice(
        "lr_scheduler_type",
        {
            "cosine_restarts": "cosine",
            **{s: {"lr_scheduler_type": s, "_no_rewarmup": True} for s in ("cosine", "linear")},
        },
    ),
    "reset_optimizer_on_relora": lambda value: {"_reset": "random" if is_on(value) else "none"},
    **{f"optimizer_{kind}_pruning": _pruning(kind) for kind in ("random", "magnitude")},
    "clip_grad_norm": "max_grad_norm",
    "eval_every": "eval_steps",
    "save_every": "save_steps",
    "save_dir": "output_dir",
    "keep_checkpoints": "save_total_limit",
    "autoresume|auto_resume_from_checkpoints": switch(resume_from_checkpoint="auto"),
    "resume_from": "resume_from_checkpoint",
    "warmed_up_model|continue_from": _warmed_up,
    "activation_checkpointing": "gradient_checkpointing",
    "distributed_type": choice("fsdp", {"ddp": "false", "fsdp": "true"}),
    "megatron_dataset_config": refused("give its .bin files as --dataset", unless="dataset"),
    "max_train_tokens": refused("give --max_steps", unless="max_steps"),
    **each("train_scaling adjust_step skip_batches continue_from_peft", refused()),
    "train_ln": required("name what to train in full with --modules_to_save"),
    **each("tags comment workers profile force_keep_original use_hf_model", no_bearing),
}

AXOLOTL: dict[str, Rule] = {
    "base_model": "model_name_or_path",
    "revision_of_model": "model_revision",
    "lora_model_dir": "_start_from",
    "base_model_config": "_base_config",
    "reinit_weights": switch(_random_init=True),
    "model_type|type_of_model": refused(
        "only causal language models are trained",
        harmless=r"\w*(causallm|conditionalgeneration|lmheadmodel|imagetexttotext)",
    ),
    "model_config|overrides_of_model_config": unless_off(_model_config),
    "model_quantization_config": unless_off("_stored_as"),
    "model_quantization_config_kwargs": nested({"dequantize": switch(_dequantized=True)}),
    "bnb_config_kwargs": nested(
        {
            "bnb_4bit_use_double_quant": "_double_if_4bit",
            "bnb_4bit_quant_type": "_4bit_type",
            "bnb_4bit_(compute_dtype|quant_storage)": no_bearing,
        }
    ),
    "resize_token_embeddings_to_32x": switch(vocab_multiple="32"),
    "mean_resizing_embeddings": required("new tokens start from the mean of the old ones"),
    "tokenizer_use_mistral_common": switch(_own_template=True),
    "unfrozen_parameters": unless_off(_unfrozen),
    "dataset_exact_deduplication": "drop_duplicates",
    "pretrain_multipack_attn": "_keeps_apart",
    "pretraining_sample_concatenation": "_concatenates",
    "hub_model_id": lambda value: {"hub_model_id": value, "_push": True} if value else {},
    "datasets": training_sets,
    "test_datasets": evaluation_sets,
    "pretraining_dataset": pretraining_sets,
    "chat_template": fallback_template,
    "chat_template_jinja": "_jinja",
    "tokens": _new_tokens,
    "eot_tokens": lambda value: {
        "special_tokens": [f"required={token}" for token in listed(value)]
    },
    "sample_packing": "_packing",
    "train_on_inputs": "train_on_prompts",
    "adapter": choice("method", {"q?lora": {"_adapter": "lora"}, "none|": {"_adapter": "full"}}),
    "lora_target_linear": switch(target_modules=["all-linear"]),
    "lora_target_parameters": "target_modules",
    "lora_modules_to_save": "modules_to_save",
    "lora_exclude_modules": "exclude_modules",
    "loraplus_lr_embedding": "_embedding_plus_rate",
    **{f"lora_{name}": name for name in ("rank_pattern", "alpha_pattern")},
    **{f"peft_{name}": name for name in ("use_dora", "use_rslora")},
    "relora_steps": lambda value: (
        {} if is_off(value) else {"_restarts": True, "relora_steps": value}
    ),
    "jagged_restart_steps": lambda value: {"_jagged": True, "relora_steps": value},
    "(jagged_restart|relora)_warmup_steps": lambda value: {
        "relora_warmup_steps": "10" if is_off(value) else value
    },
    "(jagged_restart|relora)_anneal_steps": _anneal,
    "relora_prune_ratio": "prune_ratio",
    "relora_prune_method": choice(
        "optimizer_reset",
        {"magnitude": "magnitude", "random": "random", "reset": {"_reset": "random"}},
    ),
    "relora_cpu_offload": "merge_on_cpu",
    "micro_batch_size": _ROWS_IN_A_PASS,
    "batch_size": "_rows_a_process",
    "num_epochs": "_epochs",
    "lr_scheduler": choice(
        "lr_scheduler_type",
        _SCHEDULES
        | {"cosine": "cosine", "linear": "linear"}
        | {"constant": {"lr_scheduler_type": "constant", "_no_warmup": True}},
    ),
    **{name: unless_off(name) for name in ("evals_per_epoch", "saves_per_epoch")},
    "loss_watchdog_threshold": "max_loss",
    "loss_watchdog_patience": unless_off("_patience"),
    "cosine_min_lr_ratio": "_cosine_floor",
    "embedding_lr": "embedding_learning_rate",
    "fp8": switch(_note_fp8="products are computed in bf16, since there is no FP8 here."),
    "float32": switch(mixed_precision="no"),
    "tf32": lambda value: {} if word(value) == "auto" else {"tf32": value},
    "gradient_checkpointing": choice(
        "gradient_checkpointing",
        {
            "offload(_disk)?|unsloth": {
                "gradient_checkpointing": "true",
                "activation_offloading": "true",
            }
        },
        strict=False,
    ),
    "fsdp_config": lambda value: {"fsdp": "true"} if value else {},
    "use_wandb": switch(report_to=["wandb"]),
    "wandb_project": lambda value: {"wandb_project": value, "report_to": ["wandb"]},
    "wandb_name": "run_name",
    "wandb_mode": choice("wandb_mode", {"disabled": {"_no_wandb": True}}, strict=False),
    "wandb_run_id": refused("a run has an id of its own, which a resume keeps"),
    "wandb_log_model": refused("nothing but metrics goes to wandb; see --push_to_hub"),
    "push_dataset_to_hub": refused("prepared tokens stay in --cache_dir"),
    **each(
        """use_(mlflow|comet|trackio|swanlab) mlflow_experiment_name
        (comet|trackio)_project_name swanlab_project""",
        _NO_SUCH_TRACKER,
    ),
    "ray_num_workers": "_ray_workers",
    "use_ray": switch(_uses_ray=True),
    "cls_model_config": refused("the model's own config is read", harmless=r"\w+textconfig"),
    "use_tensorboard": switch(report_to=["tensorboard"]),
    "shuffle_merged_datasets": required("rows are always shuffled"),
    "plugins": refused(harmless=rf"\[('[\w.]*({_SPEED_PLUGINS})[\w.]*',? ?)*\]"),
    **each(
        """liger_use_token_scaling peft_ensure_weight_tying tokenizer_legacy
        expert_parallel_token_capacity nonexpert_quantization gemma4_(fp8|nf4)_nonexpert
        nvfp4_merge_aware""",
        refused(),
    ),
    **each(
        """rl trl vllm ebft qat quantization .*reward_model num_labels trainer_cls gptq peft
        (dpo|kto|orpo|simpo|cpo|rl|rpo|eaft|pose|qgalore|dion|lr|scaling_softmax)_.*
        (kd|grokfast|spectrum|lm_eval|nemo_gym)_.* (use_)?mora diffusion hatchery llmcompressor
        use_(pose|eaft) scaling_softmax center_rewards_coefficient precompute_ref_log_probs
        shrink_embeddings dense_mixer added_tokens_overrides fix_untrained_tokens
        peft_(layers?_.*|trainable_token_indices) (overrides_of_)?model_kwargs use_onebitllms
        dataset_shard_.* min_sample_len eval_sequence_len curriculum_sampling chat_template_kwargs
        cosine_constant_lr_ratio embedding_lr_scale adam_(beta3|epsilon2) optim_target_modules
        noisy_embedding_alpha s2_attention max_packed_sequence_len role_boundaries""",
        refused(),
    ),
    **each(
        """(tokenizer|processor)_(type|use_fast|save_jinja_files|kwargs)
        debug is_\\w+ .*_attention flash_.* attn_implementation .*_attn_.*
        liger_.* sdpa_varlen experts_implementation use_(\\w+_)?kernels use_(scatter|sonic)moe
        (moe|dsv4|expert_parallel|nvfp4)_.* expert_backend
        lora_(.*_kernel|fan_in_fan_out|on_cpu) (chunked|cut)_cross_entropy.* tiled_mlp.*
        layer_offloading selective_checkpointing
        dataset_(prepared_path|processes|keep_in_memory) skip_prepare_dataset pad_to_.*
        (eval_)?sample_packing.* .*multipack.* batch_flattening shuffle_before_merging_datasets
        (wandb|mlflow|hf_mlflow|comet|trackio|otel|gradio|ray|bench|generation|profiler|gc)_.*
        use_otel_metrics do_\\w+_eval generate_samples
        eval_(table_size|max_new_tokens|causal_lm_metrics) device world_size gpu_memory_limit
        hf_use_auth_token dp_\\w+_size fp32_norm.* merge_(lora|method) image_.*
        peft_autocast_adapter_dtype qlora_sharded_model_loading deepcompile
        embeddings_skip_upcast freeze_mm_modules
        quantize_moe_experts dynamic_checkpoint max_prompt_len fp8_.* heads_k_stride
        torchdistx_path num_(dataset_shards_to_save|generation_samples) experimental_.*
        llama4_linearized_experts ple_cpu_offload
        preprocess_iterable resources_per_worker total_\\w+_tokens axolotl_config_path""",
        no_bearing,
    ),
    # Its examples have these, and it reads none of them.
    **each("adam_eps eta_min base_model_ignore_patterns gptq_disable_exllama", no_bearing),
}

# Where those tools' defaults differ from ours.
DEFAULTS: dict[str, dict[str, str]] = {
    AXOLOTL_TOOL: {
        "max_length": "512",
        "drop_long_examples": "true",
        "val_set_size": "0",
        "per_device_train_batch_size": "1",
        "min_lr_ratio": "0",
        "save_total_limit": "4",
        "relora_warmup_steps": "10",
        "prune_ratio": "0.9",
        "momentum": "0",
    },
    AUTHORS_TOOL: {
        "max_length": "512",
        "learning_rate": "1e-4",
        "warmup_steps": "1000",
        "seed": "0",
        "lora_r": "128",
        "lora_dropout": "0.1",
    },
}
