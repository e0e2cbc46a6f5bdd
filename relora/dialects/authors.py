"""The settings of the paper's code, github.com/Guitaricet/relora. Each key is a regex."""

from pathlib import Path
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
    is_on,
    number,
    refused,
    required,
    switch,
    word,
)
from relora.dialects.tables import OPTIMIZERS
from relora.formats.run_folder import MANIFEST
from relora.util.hub import read_json


def _use_peft(value: Any) -> Options:
    return {"_adapter": "lora" if is_on(value) else "full", "_use_peft": is_on(value)}


def _relora(value: Any) -> Options:
    """Translate `relora`: a boolean in Axolotl, and the cycle length in the paper's code."""
    if word(value)[:1].isdigit() and count(value):
        return {"_restarts": True, "_adapter": "lora", "relora_steps": value}
    return {"_restarts": is_on(value)}


def _warmed_up(value: Any) -> Options:
    if not (manifest := Path(str(value)).expanduser() / MANIFEST).is_file():
        raise Unsupported("it is no checkpoint of this trainer; --warm_start_steps trains one")
    steps = str(read_json(manifest).get("step"))
    return {"warm_start_from": value, "warm_start_steps": steps, "_warmed_up": True}


def _pruning(kind: str) -> Rule:
    def rule(value: Any) -> Options:
        pruning = {"optimizer_reset": kind, "prune_ratio": value, "_prunes": True}
        return pruning if number(value) else {}

    return rule


AUTHORS: dict[str, Rule] = {
    "use_peft": _use_peft,
    "relora": _relora,
    "cycle_length": "_cycle_length",
    "restart_warmup_steps": "_restart_warmup",
    "num_training_steps": "max_steps",
    "batch_size": "per_device_train_batch_size",
    "lr": "learning_rate",
    "optimizer": choice(
        "optim", OPTIMIZERS | {name: name for name in ("paged_adamw_8bit", "sgd", "muon")}
    ),
    "scheduler": choice(
        "lr_scheduler_type",
        {
            name: {"lr_scheduler_type": name.removesuffix("_restarts"), "_scheduler": name}
            for name in ("cosine", "cosine_restarts", "linear")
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
    "load_optimizer_state_on_resume": required("a resume always restores the optimizer"),
    "warmed_up_model|continue_from": _warmed_up,
    "activation_checkpointing": "gradient_checkpointing",
    "distributed_type": choice("fsdp", {"ddp": "false", "fsdp": "true"}),
    "megatron_dataset_config": refused("give its .bin files as --dataset", unless="dataset"),
    "max_train_tokens": refused("give --max_steps", unless="max_steps"),
    **each("train_scaling adjust_step skip_batches continue_from_peft", refused()),
    "train_ln": required("name what to train in full with --modules_to_save"),
    **each("tags comment workers profile wandb_watch force_keep_original use_hf_model", ignored),
}


def resolve_command(options: Options) -> None:
    """Apply the rules for a config written for the paper's code, before choosing the method."""
    has_method = options.keys() & {"method", "_use_peft"}
    if not has_method and (options.get("_restarts") or "lora_r" in options):
        raise Unsupported(
            "without --use_peft, the paper's code ignores --relora and --lora_r and trains all "
            "weights. Add --use_peft, or leave those out"
        )
    if "relora_steps" not in options:
        options.setdefault("_adapter", "full")
    if "lr_scheduler_type" not in options:
        options["_scheduler"] = "cosine"
    if not is_off(options.get("weight_decay")):
        options["_note_decay"] = "unlike in the paper's code, norms and biases get no weight decay."


def resolve_schedule(options: Options) -> None:
    """Set our schedule options from --scheduler and related flags, once the method is chosen."""
    scheduler, method = options.get("_scheduler"), options.get("method", "relora")
    if options.get("_warmed_up") and method == "full":
        raise Unsupported(
            "--warmed_up_model starts a new optimizer, which full training here does not. "
            "Go on with --resume_from, or start a new run with --model_name_or_path"
        )
    if options.get("_reset") == "random" and options.get("_prunes"):
        raise Unsupported("a pruning flag needs --reset_optimizer_on_relora false")
    if scheduler == "linear" and number(options.setdefault("min_lr_ratio", "0")):
        raise Unsupported("--scheduler linear ends at 0. Leave out --min_lr_ratio")
    if scheduler in (None, "cosine_restarts"):
        if "_restart_warmup" in options:
            options.setdefault("relora_warmup_steps", options["_restart_warmup"])
    elif method == "relora":
        options.setdefault("relora_warmup_steps", "0")
        if not is_off(options.get("_restart_warmup")):
            options["_note_warmup"] = "--restart_warmup_steps needs --scheduler cosine_restarts."
    if cycle := options.get("_cycle_length"):
        _resolve_cycle_length(options, cycle, scheduler, method)
    if scheduler:
        options.setdefault("schedule_span", "phase")


def _resolve_cycle_length(options: Options, cycle: str, scheduler: str | None, method: str) -> None:
    """Translate --cycle_length, the period of both the schedule and the optimizer resets."""
    if method == "relora":
        options.setdefault("relora_steps", cycle)
    steps = count(options.get("max_steps", "inf")) - count(options.get("warm_start_steps", 0))
    if count(cycle) == count(options.get("relora_steps", 0)):
        if scheduler == "cosine" and method == "relora":
            options.setdefault("schedule_span", "cycle")
    elif count(cycle) != steps:
        raise Unsupported(
            "cycle_length must be that of --relora, or the number of steps to train: "
            "the rate warms up again at the restarts, and nowhere else"
        )
    elif method == "relora":  # the first period never ends
        options |= {"optimizer_reset": "none", "relora_warmup_steps": "0"}


def defaults(options: Options) -> dict[str, str]:
    """Return the defaults of the paper's code that differ from ours."""
    found = {
        "max_steps": "10000",
        "max_length": "512",
        "learning_rate": "1e-4",
        "warmup_steps": "1000",
        "seed": "0",
        "lora_r": "128",
        "lora_dropout": "0.1",
        "eval_steps": "1000",
        "save_steps": "10000",
    }
    if "model_name_or_path" in options and options.get("method", "relora") in ("relora", "lora"):
        found["modules_to_save"] = "all-embedding,all-norm,(lm_head|embed_out)"
        found["train_bias"] = "all"
    if Path(str(options.get("dataset")), "validation").is_dir():  # as their pretokenize.py saves it
        found["eval_split"] = "validation"
    return found
