"""Reading the settings of `accelerate launch`, from the environment and from its command line."""

import dataclasses
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from relora.config import AUTOCAST_TYPES, Config
from relora.distributed.processes import is_set
from relora.util.errors import UserError, warn

# Matches the launcher, whether it was started as a command or with `python -m`.
_PROGRAM = re.compile(r"(.*/)?accelerate(-launch)?|accelerate\.commands\.\w+")

# The environment variables of an Accelerate FSDP config, each with the values that match how we
# apply FSDP (None: any value). Other values get a warning.
_FSDP_HONOURED: dict[str, tuple[str, ...] | None] = {
    "FSDP_VERSION": ("2",),
    "FSDP_AUTO_WRAP_POLICY": ("TRANSFORMER_BASED_WRAP",),
    "FSDP_SHARDING_STRATEGY": ("FULL_SHARD", "HYBRID_SHARD"),
    "FSDP_RESHARD_AFTER_FORWARD": ("true", "FULL_SHARD", "HYBRID_SHARD"),
    "FSDP_STATE_DICT_TYPE": ("SHARDED_STATE_DICT",),
    "FSDP_ACTIVATION_CHECKPOINTING": None,
    "FSDP_CPU_RAM_EFFICIENT_LOADING": None,
    "FSDP_SYNC_MODULE_STATES": None,
    "FSDP_USE_ORIG_PARAMS": None,
    "FSDP_MIN_NUM_PARAMS": ("100000000.0", "100000000"),  # the launcher's default
}


def with_launcher_settings(config: Config, is_resumed: bool) -> Config:
    """Apply the launcher's settings. The script's flags win, and a resume keeps its batch size."""
    _check_launcher(config)
    config = _with_launcher_parallelism(config)
    precision = config.mixed_precision or _launchers_precision()
    if precision not in (None, "no", *AUTOCAST_TYPES):
        raise UserError(f"the launcher asks for {precision}; use --mixed_precision bf16 or fp16.")
    return dataclasses.replace(
        _with_launcher_fsdp(config),
        mixed_precision=precision,  # type: ignore[arg-type]
        total_batch_size=config.total_batch_size if is_resumed else _total_batch_size(config),
    )


def launcher_process() -> psutil.Process | None:
    """The `accelerate launch` that started this process, if one did."""
    with suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        if any(_PROGRAM.fullmatch(word) for word in parent.cmdline()[:4]):
            return parent
    return None


def _launcher_flag(name: str) -> str | None:
    """The value of one of the launcher's own flags, which come before the script's."""
    if not (launcher := launcher_process()):
        return None
    own = " ".join(launcher.cmdline()).removesuffix(" ".join(sys.argv[1:]))
    given = re.search(rf"--{name.replace('_', '[-_]')}[ =](\S+)", own)
    return given[1] if given else None


def _check_launcher(config: Config) -> None:
    if is_set("ACCELERATE_USE_DEEPSPEED"):
        raise UserError(
            "DeepSpeed is not supported: it undoes a restart's changes to the adapters. "
            "Use FSDP instead (launch/fsdp.yaml, or --fsdp)."
        )
    if is_set("ACCELERATE_USE_MEGATRON_LM"):
        raise UserError(
            "Megatron-LM is not supported. Use FSDP instead (launch/fsdp.yaml, or --fsdp), "
            "with --tensor_parallel_size if you like."
        )
    clipping = _launcher_flag("gradient_clipping")
    if clipping and float(clipping) != config.max_grad_norm:
        raise UserError(
            f"the launcher's --gradient_clipping {clipping} applies only to DeepSpeed. "
            f"Give the script --max_grad_norm {clipping}."
        )


def _with_launcher_parallelism(config: Config) -> Config:
    """Use the launcher's parallel sizes. Its CP and SP both become our sequence parallelism."""

    def size(kind: str) -> int:
        given = os.environ.get(f"PARALLELISM_CONFIG_{kind}_SIZE", "")
        return int(given) if given.isdecimal() else 1

    tensor, sequence = config.tensor_parallel_size, config.sequence_parallel_size
    if is_set("ACCELERATE_USE_PARALLELISM_CONFIG") and config.model_parallel_size == 1:
        tensor, sequence = size("TP"), size("CP") * size("SP")
    return dataclasses.replace(
        config,
        tensor_parallel_size=tensor,
        sequence_parallel_size=sequence,
        fsdp=config.fsdp or tensor > 1,
    )


def _with_launcher_fsdp(config: Config) -> Config:
    if not is_set("ACCELERATE_USE_FSDP"):
        return dataclasses.replace(config, fsdp=config.fsdp or config.fsdp_within_node)
    given = {name: value for name, value in os.environ.items() if name.startswith("FSDP_")}
    ignored = [
        f"{name.lower()}: {value}"
        for name, value in sorted(given.items())
        if (honoured := _FSDP_HONOURED.get(name, ("false", "None"))) and value not in honoured
    ]
    if ignored:
        warn(f"these options of the FSDP config are not honoured: {', '.join(ignored)}.")
    return dataclasses.replace(
        config,
        fsdp=True,
        fsdp_within_node=config.fsdp_within_node or "HYBRID_SHARD" in given.values(),
        gradient_checkpointing=config.gradient_checkpointing
        or is_set("FSDP_ACTIVATION_CHECKPOINTING"),
    )


def _launchers_precision() -> str | None:
    """Return the precision that the user chose, if any. The launcher also exports "no" if unset."""
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if precision != "no":
        return precision
    if _launcher_flag("mixed_precision") == "no":
        return "no"
    if config_file := _launcher_flag("config_file"):
        with suppress(OSError, yaml.YAMLError, AttributeError):
            stated = yaml.safe_load(Path(config_file).read_bytes()).get("mixed_precision")
            return None if stated is None else "no"
    return None


def _total_batch_size(config: Config) -> int | None:
    """Return the total batch size that the launcher's gradient accumulation implies, if any.

    `accelerate launch` exports that flag only for DeepSpeed, so we also read its command line.
    """
    exported = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS")
    micro_batches = _launcher_flag("gradient_accumulation_steps") or exported or "1"
    if micro_batches in ("1", "auto"):
        return config.total_batch_size
    setting = f"the launcher's gradient accumulation of {micro_batches}"
    if not micro_batches.isdecimal():
        raise UserError(f"{setting} must be a whole number, in digits alone.")
    processes = config.data_parallel_size(int(os.environ.get("WORLD_SIZE", 1)))
    total = int(micro_batches) * config.per_device_train_batch_size * processes
    if config.total_batch_size not in (None, total):
        raise UserError(
            f"{setting} gives {total} sequences per step, but --total_batch_size is "
            f"{config.total_batch_size}. Leave out one of the two."
        )
    return total
