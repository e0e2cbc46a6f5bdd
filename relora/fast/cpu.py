"""What training on CPUs needs to be fast."""

import ctypes
import os
import platform
from typing import Any

import psutil
import torch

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


def reuse_freed_memory() -> None:
    """glibc gives large blocks back to the system, and every step then faults them in anew."""
    _set_malloc_option(_M_MMAP_MAX, 0)
    _set_malloc_option(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_freed_memory() -> None:
    """The opposite, for FSDP, whose gathered blocks would leave the heap full of holes."""
    _set_malloc_option(_M_MMAP_THRESHOLD, 2**20)


def _set_malloc_option(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)


class Float32Muon(torch.optim.Muon):
    """Muon orthogonalises in bfloat16, whose products most CPUs can only emulate, slowly."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None):
                state, momentum, lr = self.state[weight], group["momentum"], group["lr"]
                if "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                average = state["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
                update = weight.grad.lerp(average, momentum) if group["nesterov"] else average
                gain = max(1, len(weight) / len(weight.T)) ** 0.5
                if group["adjust_lr_fn"] == "match_rms_adamw":
                    gain = 0.2 * max(weight.shape) ** 0.5
                weight.mul_(1 - lr * group["weight_decay"])
                weight.add_(_orthogonalised(update, group), alpha=-lr * gain)


def _orthogonalised(matrix: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
    """Newton-Schulz iterations, on the side that makes the smaller Gram matrix."""
    (a, b, c), is_tall = group["ns_coefficients"], len(matrix) > len(matrix.T)
    x = matrix.T if is_tall else matrix
    x = x / x.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x
