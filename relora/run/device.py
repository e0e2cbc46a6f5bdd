"""The options that depend on the device, the launcher or the checkpoint to resume."""

import dataclasses
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import torch
import yaml

from relora.config import AUTOCAST_TYPES, Config
from relora.formats.run_folder import options_to_resume
from relora.util.errors import UserError
from relora.util.launcher import launcher_flag


def runs_on_cpu() -> bool:
    is_asked = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("true", "1")
    return is_asked or not torch.accelerator.is_available()


def with_device_defaults(config: Config) -> Config:
    """A flag wins, then the launcher, then what a resumed run began with, and last the device."""
    on_cpu, saved = (
        runs_on_cpu(),
        options_to_resume(config.output_dir, config.resume_from_checkpoint),
    )
    precision = config.mixed_precision or _launchers_precision() or saved.get("mixed_precision")
    if precision not in (None, "no", *AUTOCAST_TYPES):
        raise UserError(f"the launcher asks for {precision}; use --mixed_precision bf16 or fp16.")
    if precision is None and not on_cpu:
        wanted = config.dtype or ("bfloat16" if _has_bf16() else "float32")
        precision = next((name for name, dtype in AUTOCAST_TYPES.items() if dtype == wanted), None)
    dtype = "float32" if on_cpu else AUTOCAST_TYPES.get(precision or "no", "float32")
    # The average lies in the CPU's memory. A tenth of its horizon is often enough to fetch for it.
    ema_steps = 1 if on_cpu else max(1, round(0.1 / (1 - min(config.ema_decay or 0, 1 - 1e-9))))
    return dataclasses.replace(
        config,
        mixed_precision=precision or "no",  # type: ignore[arg-type]
        dtype=config.dtype or saved.get("dtype", dtype),
        total_batch_size=config.total_batch_size if saved else _with_launchers_accumulation(config),
        ema_steps=config.ema_steps or (saved.get("ema_steps", 1) if saved else ema_steps),
    )


def set_up_kernels(config: Config) -> None:
    """A dry run may be on a login node, with neither the GPU nor its libraries."""
    if config.dry_run:
        return
    is_cuda = not runs_on_cpu() and torch.cuda.is_available()
    if config.tf32 and not (is_cuda and torch.cuda.is_tf32_supported()):
        raise UserError("--tf32 needs an NVIDIA GPU of the Ampere generation or a later one.")
    if config.use_liger_kernel and runs_on_cpu():
        raise UserError("--use_liger_kernel needs a GPU, and there is none. Leave it out.")
    if config.use_liger_kernel and not find_spec("liger_kernel"):
        raise UserError("--use_liger_kernel needs Liger: pip install liger-kernel.")
    if config.tf32 is not None and is_cuda:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32


def _has_bf16() -> bool:
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return getattr(torch.get_device_module(), "is_bf16_supported", lambda: False)()


def _launchers_precision() -> str | None:
    """`accelerate launch` exports "no" also when nobody has asked for it."""
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if precision != "no":
        return precision
    if launcher_flag("mixed_precision") == "no":
        return "no"
    if config_file := launcher_flag("config_file"):
        with suppress(OSError, yaml.YAMLError, AttributeError):
            stated = yaml.safe_load(Path(config_file).read_bytes()).get("mixed_precision")
            return None if stated is None else "no"
    return None


def _with_launchers_accumulation(config: Config) -> int | None:
    """The rows in a step. `accelerate launch` exports its flag only to DeepSpeed."""
    exported = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS")
    passes = launcher_flag("gradient_accumulation_steps") or exported or "1"
    if passes in ("1", "auto"):
        return config.total_batch_size
    setting = f"the launcher's gradient accumulation of {passes}"
    if not passes.isdecimal():
        raise UserError(f"{setting} must be a whole number, in digits alone.")
    processes = int(os.environ.get("WORLD_SIZE", 1))
    rows = int(passes) * config.per_device_train_batch_size * processes
    if config.total_batch_size not in (None, rows):
        raise UserError(
            f"{setting} makes a step of {rows} rows, and the run's own options one of "
            f"{config.total_batch_size}. Leave out one of the two."
        )
    return rows
