"""Thread and malloc settings that speed up training on CPUs."""

import ctypes
import os
import platform

import psutil
import torch
from torch import nn

from relora.config import Config
from relora.fast.decoding import decode_into_one_buffer

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_SMALL_BLOCK, _MEDIUM_BLOCK = 2**20, 2**25  # bytes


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
    return bool(config.quantize) or frees_tensors_early(config)


def frees_tensors_early(config: Config) -> bool:
    """Whether the run saves memory by freeing tensors within a step, which leaves many holes."""
    checkpoints = config.gradient_checkpointing or config.activation_offloading
    upcasts = config.dtype in ("bfloat16", "float16") and config.mixed_precision in (None, "no")
    saves_state = any("8bit" in name for name in config.optimizers)
    return bool(checkpoints or upcasts or saves_state or config.fsdp)


def avoid_page_faults(model: nn.Module, config: Config) -> None:
    """Reuse as much freed memory as the run can afford. Call this once the model is loaded."""
    if not is_short_of_memory(config):
        return reuse_freed_memory()
    largest_reused = _SMALL_BLOCK
    if not frees_tensors_early(config):  # a quantized run returns the blocks that leave large holes
        largest_reused = _MEDIUM_BLOCK
        reuse_freed_memory(up_to=largest_reused)
    if not config.compile:
        decode_into_one_buffer(model, largest_reused)


def reuse_freed_memory(up_to: int | None = None) -> None:
    """Make glibc keep freed blocks. Otherwise each step page-faults its large tensors in again."""
    if up_to:
        _set_malloc_option(_M_MMAP_THRESHOLD, up_to)
    else:
        _set_malloc_option(_M_MMAP_MAX, 0)
    _set_malloc_option(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """Make glibc return large freed blocks to the system, so that the heap does not fragment."""
    _set_malloc_option(_M_MMAP_THRESHOLD, _SMALL_BLOCK)


def _set_malloc_option(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
