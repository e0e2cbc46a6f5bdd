"""Keeps grouped-query attention off sdpa's math kernel, whose memory is quadratic in the length.

On CUDA, only the flash and cuDNN kernels take grouped key heads, and they need 16 bits and Ampere.
The memory-efficient kernel runs everywhere, but needs a key head for each query head.
"""

from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

from relora.weights.precision import compute_dtype


class _Ungrouped(NamedTuple):
    """Stands in for an attention module, so that transformers does not repeat the heads again."""

    is_causal: bool


def replace_sdpa() -> None:
    AttentionInterface.register("sdpa", sdpa)


def sdpa(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *args: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """transformers' sdpa, with the key and value heads repeated if the flash kernel cannot run."""
    groups = getattr(module, "num_key_value_groups", 1)
    if groups > 1 and query.is_cuda and not has_flash_kernel(query, options.get("dropout")):
        key, value = repeat_kv(key, groups), repeat_kv(value, groups)
        module = _Ungrouped(getattr(module, "is_causal", True))
    return sdpa_attention_forward(module, query, key, value, *args, **options)


def has_flash_kernel(query: torch.Tensor, dropout: float | None) -> bool:
    """Whether PyTorch's flash attention can train on `query`, which ends in the head size."""
    if not (query.is_cuda and compute_dtype(query).itemsize == 2):
        return False
    size = query.shape[-1]
    fits = size <= 192 or (224 < size <= 256 and not dropout)  # the limits of consumer GPUs
    return fits and _gpu_has_flash_kernel()


@torch.compiler.assume_constant_result
def _gpu_has_flash_kernel() -> bool:
    is_built = torch.backends.cuda.is_flash_attention_available()  # not so on Windows
    return bool(is_built and torch.version.cuda) and torch.cuda.get_device_capability()[0] >= 8
