"""Every option of a training run, with its help line. The data options are in data/options.py."""

import math
from dataclasses import dataclass
from typing import Literal

from relora.data.options import DataOptions
from relora.util.option import option

DType = Literal["float32", "bfloat16", "float16"]
AUTOCAST_TYPES = {"bf16": "bfloat16", "fp16": "float16"}


_POSITIVE, _NOT_NEGATIVE = "(0, inf)", "[0, inf)"
# Upper limits far above any real use. They catch typos that would run for hours or overflow.
_BATCH, _RANK, _FACTOR = "[1, 1e6]", "[1, 1e5]", "[0, 1e15]"


@dataclass(frozen=True)
class ModelOptions:
    model_name_or_path: str | None = option(
        None, "start from these weights: a folder, a Hub id, a checkpoint or a PEFT LoRA adapter"
    )
    model_config: str | None = option(
        None,
        "start from random weights: a config file, a folder, a Hub id or a name in recipes/models",
    )
    model_revision: str | None = option(None, "a branch, tag or commit of that model on the Hub")
    tokenizer: str | None = option(
        None, "a folder or Hub id (default: the model's, or else one trained on the data)"
    )
    vocab_multiple: int = option(
        1,
        "grow the embedding to at least the tokenizer's size rounded up to a multiple of this",
        within="[1, 1e5]",
    )
    dtype: DType | None = option(
        None,
        "the dtype of frozen weights, and of those that --optim stateless trains "
        "(default: float32, or a GPU's autocast type)",
    )
    mixed_precision: Literal["no", "bf16", "fp16"] | None = option(
        None, "autocast type (default: the launcher's; else, on a GPU, --dtype's or bf16)"
    )
    quantize: Literal["nf4", "fp4", "int8"] | None = option(
        None, "quantize the frozen linear layers to 4 or 8 bits"
    )
    double_quantization: bool = option(False, "quantize the 4-bit scales too")
    merge_on_cpu: bool = option(
        False, "merge on the CPU at each restart, to save GPU memory", harmless=True
    )
    gradient_checkpointing: bool = option(
        False, "recompute each block's activations in the backward pass", harmless=True
    )
    activation_offloading: bool = option(
        False, "gradient checkpointing that keeps each block's input in CPU memory", harmless=True
    )
    fast_paths: bool = option(
        True,
        "use our faster layers; set false if you edit the model's or PEFT's code",
        harmless=True,
    )
    compile: bool = option(False, "compile each block with torch.compile", harmless=True)
    attn_implementation: str | None = option(
        None, "eager, sdpa, flash_attention_2, flex_attention or a Hub kernel", harmless=True
    )
    tf32: bool | None = option(None, "multiply float32 matrices in TensorFloat-32", harmless=True)
    use_liger_kernel: bool = option(
        False, "use Liger's norms, MLPs and rotary embeddings", harmless=True
    )
    fsdp: bool = option(False, "shard weights, gradients and optimizer state", harmless=True)
    fsdp_within_node: bool = option(
        False, "shard within each node and replicate between nodes", harmless=True
    )
    tensor_parallel_size: int = option(
        1, "split each layer over this many processes; implies --fsdp", harmless=True, within=_RANK
    )
    sequence_parallel_size: int = option(
        1, "split each sequence over this many processes", harmless=True, within=_RANK
    )
    trust_remote_code: bool = option(False, "run the model's own Python files", harmless=True)


@dataclass(frozen=True)
class MethodOptions:
    method: str = option("relora", "relora, lora, full, galore, llamapro or a PEFT tuner's name")
    lora_r: int = option(16, "rank of the adapters", within=_RANK)
    lora_alpha: float = option(32.0, "scale updates B @ A by alpha / r", within="(0, 1e15]")
    lora_dropout: float = option(0.0, "dropout on the adapters' input", within="[0, 1)")
    target_modules: list[str] | None = option(
        None,
        "modules to adapt: all-linear (default), all-experts, all-embedding, all-norm, "
        "names or a regex",
    )
    exclude_modules: list[str] | None = option(None, "modules to leave out of --target_modules")
    modules_to_save: list[str] | None = option(
        None,
        "modules to train in full, named as in --target_modules, or none "
        "(default: with --model_config, every module that is not adapted; otherwise none)",
    )
    router_aux_loss_coef: float | None = option(
        None,
        "coefficient of an MoE model's load-balancing loss "
        "(default: the model's, if its config has output_router_logits, and otherwise 0)",
        within=_FACTOR,
    )
    output_router_logits: bool = option(
        False, "add the load-balancing loss, with the model's own coefficient"
    )


@dataclass(frozen=True)
class VariantOptions:
    use_rslora: bool = option(False, "scale updates by alpha / sqrt(r)")
    use_dora: bool = option(False, "DoRA: train magnitude and direction separately")
    lora_plus_ratio: float = option(
        1.0, "LoRA+: B's learning rate divided by A's", within="(0, 1e15]"
    )
    train_bias: Literal["none", "lora_only", "all"] = option(
        "none", "also train the biases: of the adapted layers, or all"
    )
    rank_pattern: list[str] | None = option(None, "other ranks for some layers, as NAME=RANK")
    alpha_pattern: list[str] | None = option(None, "other alphas for some layers, as NAME=ALPHA")
    lora_init: Literal["random", "pissa", "olora", "lora_ga"] = option(
        "random", "how the first cycle's adapters are initialized"
    )
    gradient_batch_size: int = option(
        8, "batch size for --lora_init lora_ga and --restart_init gradient", within=_BATCH
    )
    tuner_options: list[str] | None = option(None, "a PEFT tuner's own options, as NAME=VALUE")
    galore_rank: int = option(128, "rank of GaLore's subspace, capped per layer", within=_POSITIVE)
    galore_update_steps: int = option(200, "steps between GaLore's SVDs", within=_POSITIVE)
    galore_scale: float = option(0.25, "factor on GaLore's updates", within="(0, 1e15]")
    llamapro_blocks: int | None = option(
        None, "blocks that LLaMA Pro inserts (default: a quarter of the depth)", within="[1, 1e4]"
    )
    freeze_modules: list[str] | None = option(
        None, "modules that --method full leaves frozen, named as in --target_modules"
    )
    trainable_modules: list[str] | None = option(
        None, "modules to train even if --freeze_modules or --freeze_layers covers them"
    )
    freeze_layers: float = option(
        0.0,
        "with --method full, freeze the embeddings and this fraction of the lowest blocks",
        within="[0, 1]",
    )


@dataclass(frozen=True)
class CycleOptions:
    warm_start_steps: int = option(
        0, "train all weights for this many steps before adding adapters", within=_NOT_NEGATIVE
    )
    warm_start_from: str | None = option(
        None, "reuse the warm start of the run in this folder", harmless=True
    )
    relora_steps: int | None = option(
        None, "steps between restarts (default: 2000)", within=_POSITIVE
    )
    relora_warmup_steps: int | None = option(
        None,
        "steps of re-warmup after a restart or the warm start; 0 for none "
        "(default: a tenth of the cycle, at most 100)",
        within=_NOT_NEGATIVE,
    )
    relora_anneal_steps: int = option(
        0, "lower the learning rate over this many steps before a restart", within=_NOT_NEGATIVE
    )
    restart_init: Literal["random", "gradient", "orthogonal"] = option(
        "random",
        "how each cycle's adapters are initialized: a random A (the paper), A from the gradient, "
        "or A and B both orthonormal",
    )
    optimizer_reset: Literal["zero", "magnitude", "random", "none"] = option(
        "magnitude", "what a restart does to the adapters' optimizer state"
    )
    prune_ratio: float = option(
        0.99,
        "fraction of the optimizer state that a magnitude or random reset zeroes",
        within="[0, 1]",
    )


@dataclass(frozen=True)
class OptimizerOptions:
    optim: str = option(
        "adamw",
        "adamw, adamw_8bit, paged_adamw, paged_adamw_8bit, sgd, muon, "
        "or stateless, which trains all weights in about LoRA's memory",
    )
    warm_start_optim: str | None = option(None, "the warm start's optimizer (default: --optim)")
    learning_rate: float | None = option(
        None,
        "peak learning rate (default: chosen from the method, the optimizer, and the model's width "
        "and gradients)",
        within=_FACTOR,
    )
    lora_learning_rate: float | None = option(
        None, "the adapters' learning rate (default: --learning_rate, if given)", within=_FACTOR
    )
    lora_embedding_learning_rate: float | None = option(
        None,
        "learning rate of adapters on embeddings (default: the other adapters')",
        within=_FACTOR,
    )
    embedding_learning_rate: float | None = option(
        None,
        "learning rate of embeddings, head, norms and biases (default: --learning_rate, if given)",
        within=_FACTOR,
    )
    lr_scheduler_type: Literal["cosine", "linear", "constant", "warmup_stable_decay"] = option(
        "cosine", "the learning rate schedule, to which the re-warmups are added"
    )
    warmup_steps: int = option(0, "steps of warm-up at the run's start", within=_NOT_NEGATIVE)
    warmup_ratio: float | None = option(
        None,
        "warm-up as a fraction of the run; with --warmup_steps too, the shorter one is used",
        within="[0, 1]",
    )
    new_schedule_after_warm_start: bool = option(
        False, "start the warm-up and the decay again after the warm start, as in the paper"
    )
    schedule_span: Literal["phase", "cycle"] | None = option(
        None,
        "use the schedule of the paper's code: a warm-up from 0 and a full decay in each phase "
        "(the warm start, and the rest) or in each cycle",
    )
    decay_steps: int | None = option(
        None, "decay steps of warmup_stable_decay (default: a fifth of the run)", within=_POSITIVE
    )
    min_lr_ratio: float = option(0.1, "final learning rate divided by the peak", within="[0, 1]")
    weight_decay: float = option(0.0, "weight decay of the trained matrices", within=_FACTOR)
    adam_beta1: float = option(0.9, "decay of the first moment", within="[0, 1)")
    adam_beta2: float = option(0.999, "decay of the second moment", within="[0, 1)")
    adam_epsilon: float = option(1e-8, "Adam's epsilon", within=_POSITIVE)
    momentum: float | None = option(None, "for muon (default: 0.95) or sgd (0.9)", within="[0, 1)")
    ema_decay: float | None = option(
        None, "keep a moving average of the weights, and export it as ema/", within="(0, 1)"
    )
    ema_steps: int | None = option(
        None,
        "steps between moving average updates (default: 1, or on a GPU 0.1 / (1 - decay))",
        harmless=True,
        within=_POSITIVE,
    )
    max_grad_norm: float = option(1.0, "clip the gradient norm; 0 for never", within=_NOT_NEGATIVE)


@dataclass(frozen=True)
class LengthOptions:
    max_steps: int | None = option(None, "optimizer steps, warm start included", within="[1, 1e12]")
    num_train_epochs: float | None = option(
        None, "epochs to train for (default: 1, without --max_steps)", within="(0, 1e6]"
    )
    per_device_train_batch_size: int = option(
        8, "sequences per micro-batch, or auto", harmless=True, within=_BATCH
    )
    auto_find_batch_size: bool = option(
        False, "use the largest micro-batch that fits, at the same total batch size", harmless=True
    )
    device_memory: float | None = option(
        None,
        "GiB per device to plan for; --dry_run then assumes a GPU (default: this device's)",
        harmless=True,
        within="(0, 1e6]",
    )
    total_batch_size: int | None = option(
        None,
        "sequences per optimizer step, over all processes (default: one micro-batch on each)",
        within=_BATCH,
    )


@dataclass(frozen=True)
class EvaluationOptions:
    eval_generations: int | None = option(
        None,
        "answer this many held-out prompts at each evaluation, and log the accuracy",
        harmless=True,
        within="[0, 1e6]",
    )
    answer_pattern: str | None = option(
        None,
        "a regex: compare its group in the last match (default: compare whole answers)",
        harmless=True,
    )
    eval_max_new_tokens: int | None = option(
        None,
        "the longest answer (default: twice the longest reference, and at least 32)",
        harmless=True,
        within="[1, 1e6]",
    )
    load_best_model_at_end: bool | None = option(
        None,
        "export the best evaluated step (default: only with --early_stopping_patience)",
        harmless=True,
    )
    metric_for_best_model: Literal["loss", "accuracy"] | None = option(
        None, "what the best step is best in (default: loss)", harmless=True
    )
    early_stopping_patience: int | None = option(
        None,
        "end the run after this many evaluations without a gain; 0 for never",
        harmless=True,
        within=_NOT_NEGATIVE,
    )

    @property
    def exports_best(self) -> bool:
        if self.load_best_model_at_end is None:
            return bool(self.early_stopping_patience)
        return self.load_best_model_at_end


@dataclass(frozen=True)
class RunOptions:
    output_dir: str | None = option(
        None, "the run's folder (default: runs/RECIPE, or runs/METHOD)", harmless=True
    )
    seed: int = option(42, "seeds the init, the data order and dropout", within="[0, 4e9]")
    logging_steps: int = option(10, "steps between log lines", harmless=True, within=_POSITIVE)
    eval_steps: int = option(
        500, "steps between evaluations; 0 for first and last", harmless=True, within=_NOT_NEGATIVE
    )
    save_steps: int = option(
        500, "steps between checkpoints; 0 for the last alone", harmless=True, within=_NOT_NEGATIVE
    )
    evals_per_epoch: float | None = option(
        None, "evaluations per epoch; overrides --eval_steps", harmless=True, within=_POSITIVE
    )
    saves_per_epoch: float | None = option(
        None, "checkpoints per epoch; overrides --save_steps", harmless=True, within=_POSITIVE
    )
    save_total_limit: int | None = option(
        None, "keep only this many of the newest checkpoints", harmless=True, within=_POSITIVE
    )
    keep_best_checkpoint: bool = option(
        False, "evaluate each checkpoint, and never delete the best one", harmless=True
    )
    resume_from_checkpoint: str | None = option(
        None, "a checkpoint's folder, or auto for the newest intact one if any", harmless=True
    )
    max_nonfinite_steps: int = option(
        5, "stop after this many NaN or inf steps in a row", harmless=True, within=_POSITIVE
    )
    max_loss: float | None = option(
        None,
        "count a step with a higher loss towards --max_nonfinite_steps",
        harmless=True,
        within=_POSITIVE,
    )
    report_to: list[Literal["none", "wandb", "tensorboard"]] | None = option(
        None, "trackers that mirror metrics.jsonl", harmless=True
    )
    run_name: str | None = option(
        None, "the run's name in wandb (default: the folder's)", harmless=True
    )
    wandb_project: str | None = option(None, "default: $WANDB_PROJECT, or relora", harmless=True)
    wandb_entity: str | None = option(None, "the team (default: wandb's own)", harmless=True)
    wandb_mode: Literal["online", "offline", "disabled"] | None = option(
        None, "offline uploads nothing (default: $WANDB_MODE, or online)", harmless=True
    )
    export_dtype: DType | None = option(
        None, "the dtype of final/ (default: the base model's)", harmless=True
    )
    rounding: Literal["stochastic", "nearest"] | None = option(
        None,
        "how weights are rounded to 16 bits (default: stochastic, or a resumed run's own)",
        harmless=True,
    )
    adapter_rank: int | None = option(
        None,
        "limit the rank of the exported adapter/ (default: no limit)",
        harmless=True,
        within=_RANK,
    )
    sample_prompt: str | None = option(
        None, "a prompt for the model to continue or answer at the end", harmless=True
    )
    push_to_hub: bool = option(False, "upload the result when the run ends", harmless=True)
    hub_model_id: str | None = option(None, "the Hub repository, as OWNER/NAME", harmless=True)
    hub_private_repo: bool = option(True, "false allows a public repository", harmless=True)
    hub_export: Literal["final", "adapter", "ema"] = option(
        "final", "which export to upload", harmless=True
    )
    ddp_timeout: int = option(
        1800, "seconds to wait for the other processes", harmless=True, within="[1, 1e9]"
    )
    dry_run: bool = option(
        False, "prepare the data, check and print the plan; do not train", harmless=True
    )
    eval_only: bool = option(False, "evaluate the model; do not train", harmless=True)


@dataclass(frozen=True)
class Config(
    RunOptions,
    EvaluationOptions,
    LengthOptions,
    OptimizerOptions,
    CycleOptions,
    VariantOptions,
    MethodOptions,
    DataOptions,
    ModelOptions,
):
    """All options. Each is a flag and a recipe key of the same name."""

    @property
    def optimizers(self) -> list[str]:
        """The run's optimizers in order: --warm_start_optim if it differs, and then --optim."""
        has_own = self.warm_start_steps and self.warm_start_optim not in (None, self.optim)
        return [str(self.warm_start_optim), self.optim] if has_own else [self.optim]

    @property
    def keeps_best(self) -> bool:
        """Whether --save_total_limit must spare the best checkpoint."""
        return self.keep_best_checkpoint or self.exports_best

    @property
    def uses_fp16(self) -> bool:
        return self.mixed_precision == "fp16" or self.dtype == "float16"

    @property
    def model_parallel_size(self) -> int:
        """How many processes work on the same sequences."""
        return self.tensor_parallel_size * self.sequence_parallel_size

    def data_parallel_size(self, processes: int) -> int:
        """How many processes, or model-parallel groups of them, get different sequences."""
        return max(1, processes // max(1, self.model_parallel_size))

    def global_batch_size(self, processes: int) -> int:
        without_accumulation = self.per_device_train_batch_size * self.data_parallel_size(processes)
        return self.total_batch_size or without_accumulation

    def local_batch_size(self, processes: int) -> int:
        """The most sequences that one process gets in a step."""
        return math.ceil(self.global_batch_size(processes) / self.data_parallel_size(processes))
