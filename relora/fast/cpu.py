"""Thread and malloc settings that speed up training on CPUs."""

import ctypes
import os
import platform

import psutil
import torch

from relora.config import Config

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def use_all_cores() -> None:
    """Divide the cores among the processes, unless the user chose a number of threads.

    By default, Accelerate and torchrun give each process only one thread.
    """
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
    """Whether the run uses options that save memory, which `reuse_freed_memory` would defeat."""
    checkpoints = config.gradient_checkpointing or config.activation_offloading
    upcasts = config.dtype in ("bfloat16", "float16") and config.mixed_precision in (None, "no")
    saves_state = any(name == "stateless" or "8bit" in name for name in config.optimizers)
    return bool(checkpoints or upcasts or saves_state or config.quantize or config.fsdp)


def reuse_freed_memory() -> None:
    """Make glibc keep freed memory. Otherwise each step page-faults its large tensors in again."""
    _set_malloc_option(_M_MMAP_MAX, 0)
    _set_malloc_option(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """Make glibc return large freed blocks to the system, so that the heap does not fragment."""
    _set_malloc_option(_M_MMAP_THRESHOLD, 2**20)


def _set_malloc_option(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
