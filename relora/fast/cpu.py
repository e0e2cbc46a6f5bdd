"""What training on CPUs needs to be fast."""

import ctypes
import os
import platform

import psutil
import torch

from relora.config import Config

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def use_all_cores() -> None:
    """Accelerate and torchrun give each process one thread, unless their user says otherwise."""
    launcher = psutil.Process().parent()
    was_launched = {"ACCELERATE_MIXED_PRECISION", "TORCHELASTIC_RUN_ID"} & os.environ.keys()
    if not launcher or not was_launched or os.environ.get("OMP_NUM_THREADS") != "1":
        return
    try:
        flags = " ".join(launcher.cmdline()).replace("-", "_")
        if "OMP_NUM_THREADS" in launcher.environ() or "num_cpu_threads_per_process" in flags:
            return
    except psutil.Error:
        return
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(psutil.cpu_count(logical=False) or 1, allowed or 1)
    torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def is_short_of_memory(config: Config) -> bool:
    """Under these options, a heap that keeps its freed blocks loses most of what they save."""
    checkpoints = config.gradient_checkpointing or config.activation_offloading
    widens = config.dtype in ("bfloat16", "float16") and config.mixed_precision in (None, "no")
    saves_state = any(name == "stateless" or "8bit" in name for name in config.optimizers)
    return bool(checkpoints or widens or saves_state or config.quantize or config.fsdp)


def reuse_freed_memory() -> None:
    """glibc gives large blocks back to the system, and every step then faults them in anew."""
    _set_malloc_option(_M_MMAP_MAX, 0)
    _set_malloc_option(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """The opposite, for runs whose large temporaries would leave the heap full of holes."""
    _set_malloc_option(_M_MMAP_THRESHOLD, 2**20)


def _set_malloc_option(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
