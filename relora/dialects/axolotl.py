"""The settings of Axolotl. Each key is a regex."""

import re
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
    ignored,
    is_off,
    listed,
    nested,
    refused,
    required,
    switch,
    unless_off,
    word,
)
from relora.dialects.tables import MICRO_BATCH_SIZE, SCHEDULES, special_tokens


def _new_tokens(value: Any) -> Options:
    """Axolotl's early examples name roles under `tokens`."""
    return special_tokens(value) if isinstance(value, dict) else {"add_tokens": listed(value)}


def _anneal(value: Any) -> Options:
    changes_no_rate = is_off(value) or count(value) == 1
    return {"relora_anneal_steps": "0" if changes_no_rate else value}


def _unfrozen(value: Any) -> Options:
    """Axolotl's patterns match the start of a parameter's name, and their dots are literal."""
    patterns = [str(pattern) for pattern in listed(value)]
    if any(re.search(r"\[\d*(:\d*)?\]$", pattern) for pattern in patterns):
        raise Unsupported("it names some rows of a matrix; only those of new tokens train alone")
    regex = "|".join(re.sub(r"\.(?!\+)", r"\\.", pattern) for pattern in patterns)
    return {"freeze_modules": [".*"], "trainable_modules": [f"^(?:{regex}).*"], "_unfrozen": True}


def _model_config(value: Any) -> Options:
    """In Axolotl, `model_config` is a mapping of config overrides. Ours is a config's name."""
    if not isinstance(value, dict):
        return {"model_config": value}
    return applied(_CONFIG_CHANGES, value)


_CONFIG_CHANGES = nested(
    {
        "output_router_logits": "output_router_logits",
        "router_aux_loss_coef": "_router_weight",
        "use_cache": ignored,
    }
)
_SPEED_PLUGINS = "liger|cut_cross_entropy|kernels|expert_parallel"
_NO_SUCH_TRACKER = refused("runs are tracked by wandb, TensorBoard and metrics.jsonl")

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
            "bnb_4bit_(compute_dtype|quant_storage)": ignored,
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
    "micro_batch_size": MICRO_BATCH_SIZE,
    "batch_size": "_batch_per_process",
    "num_epochs": "_epochs",
    "lr_scheduler": choice(
        "lr_scheduler_type",
        SCHEDULES
        | {"cosine": "cosine", "linear": "linear"}
        | {"constant": {"lr_scheduler_type": "constant", "_no_warmup": True}},
    ),
    **{name: unless_off(name) for name in ("evals_per_epoch", "saves_per_epoch")},
    "loss_watchdog_threshold": "max_loss",
    "loss_watchdog_patience": unless_off("_patience"),
    "cosine_min_lr_ratio": "_cosine_floor",
    "embedding_lr": "embedding_learning_rate",
    "fp8": switch(_note_fp8="products are computed in bf16, since there is no FP8 here."),
    # Keep only `eager`, since only it may change the result, as with Gemma 2's soft cap.
    "attn_implementation": choice("attn_implementation", {"eager": "eager", ".*": {}}),
    "eager_attention": switch(attn_implementation="eager"),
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
    "shuffle_merged_datasets": required("the training data is always shuffled"),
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
        debug is_\\w+ .*_attention flash_.* .*_attn_.*
        liger_.* sdpa_varlen experts_implementation use_(\\w+_)?kernels use_(scatter|sonic)moe
        (moe|dsv4|expert_parallel|nvfp4)_.* expert_backend
        lora_(.*_kernel|fan_in_fan_out|on_cpu) (chunked|cut)_cross_entropy.* tiled_mlp.*
        layer_offloading selective_checkpointing
        dataset_(prepared_path|processes|keep_in_memory) skip_prepare_dataset pad_to_.*
        (eval_)?sample_packing.* .*multipack.* batch_flattening shuffle_before_merging_datasets
        (wandb|mlflow|hf_mlflow|comet|trackio|otel|gradio|ray|bench|generation|profiler|gc)_.*
        use_otel_metrics do_\\w+_eval generate_samples
        eval_(table_size|causal_lm_metrics) device world_size gpu_memory_limit
        hf_use_auth_token dp_\\w+_size fp32_norm.* merge_(lora|method) image_.*
        peft_autocast_adapter_dtype qlora_sharded_model_loading deepcompile
        embeddings_skip_upcast freeze_mm_modules
        quantize_moe_experts dynamic_checkpoint max_prompt_len fp8_.* heads_k_stride
        torchdistx_path num_(dataset_shards_to_save|generation_samples) experimental_.*
        llama4_linearized_experts ple_cpu_offload
        preprocess_iterable resources_per_worker total_\\w+_tokens axolotl_config_path""",
        ignored,
    ),
    # Axolotl's examples have these keys, but Axolotl reads none of them.
    **each("adam_eps eta_min base_model_ignore_patterns gptq_disable_exllama", ignored),
}


def defaults(_: Options) -> dict[str, str]:
    """Return Axolotl's defaults that differ from ours."""
    return {
        "max_length": "512",
        "drop_long_examples": "true",
        "val_set_size": "0",
        "per_device_train_batch_size": "1",
        "min_lr_ratio": "0",
        "save_total_limit": "4",
        "relora_warmup_steps": "10",
        "prune_ratio": "0.9",
        "momentum": "0",
        "warmup_ratio": "0.03",
        "warmup_steps": "100",
        "saves_per_epoch": "1",
    }
