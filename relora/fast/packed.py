"""Attention within each example of a packed sequence, without an attention mask.

A mask takes memory quadratic in the sequence length, and rules out the flash kernel.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv
from transformers.masking_utils import sdpa_mask

from relora.fast.sdpa import has_flash_kernel, sdpa
from relora.weights.precision import compute_dtype

_NAME = "relora_packed"
# sdpa prefers cuDNN on an H100, and cuDNN builds a plan for each new length of an example.
_WITHOUT_CUDNN = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.OVERRIDEABLE,
    SDPBackend.MATH,
]


def attend_by_example(model: Any, name: str = _NAME, function: Callable | None = None) -> None:
    """Replace sdpa with per-example attention, if possible. `name` must start with `_NAME`."""
    is_sdpa = model.config._attn_implementation == "sdpa" or attends_by_example(model)
    if is_sdpa and model.is_backend_compatible():
        AttentionInterface.register(name, function or attention)
        AttentionMaskInterface.register(name, _mask)
        model.set_attn_implementation(name)


def attends_by_example(model: Any) -> bool:
    return str(model.config._attn_implementation).startswith(_NAME)


def example_boundaries(model: Any, positions: torch.Tensor, send: Callable) -> dict[str, Any]:
    """Return the model's kwargs that mark where examples start. `positions` must be on the CPU."""
    if not (attends_by_example(model) or "flash" in str(model.config._attn_implementation)):
        return {}
    bounds, seq_len = _bounds(positions), positions.shape[1]
    arguments = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], send(bounds))
    arguments |= {"max_length_q": seq_len, "max_length_k": seq_len}
    if attends_by_example(model):  # as an array, since DDP and FSDP move tensors to the device
        arguments["bounds_on_cpu"] = bounds.numpy()
    return arguments


def _bounds(positions: torch.Tensor) -> torch.Tensor:
    """Where each example starts in the flattened batch, and where the last one ends."""
    starts = positions.diff(prepend=positions[:, :1]) != 1
    return torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten().int()


def _mask(*, kv_length: int, local_size: int | None = None, **options: Any) -> Any:
    """Return a mask only for padding, or for a sliding window shorter than the sequence."""
    has_window = local_size is not None and local_size < kv_length
    if has_window or options.get("attention_mask") is not None:
        return sdpa_mask(kv_length=kv_length, local_size=local_size, **options)
    return None


@torch.compiler.disable  # its shapes change with every batch
def attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Inputs are (batch, heads, seq_len, head_dim). The output has heads and seq_len swapped."""
    batch_size, heads, seq_len, head_size = query.shape
    bounds, positions = options.get("bounds_on_cpu"), options.get("position_ids")
    if bounds is None and positions is not None and positions.ndim == 2:
        bounds = _bounds(positions.cpu().expand(batch_size, -1)).numpy()
    if mask is not None or bounds is None or options.get("position_bias") is not None:
        return sdpa(module, query, key, value, mask, **options)

    dtype, on_device = compute_dtype(query), options.get("cu_seq_lens_q")
    if on_device is not None and _has_varlen_kernel(query, value, options.get("dropout")):
        value_size = value.shape[-1]
        if value_size < head_size:  # as in DeepSeek's attention; the kernel needs equal sizes
            value = functional.pad(value, (0, head_size - value_size))
        key, value = (repeat_kv(part, heads // key.shape[1]) for part in (key, value))
        q, k, v = (part.transpose(1, 2).flatten(0, 1).to(dtype) for part in (query, key, value))
        causal: Any = {"scale": options.get("scaling"), "window_size": (-1, 0)}
        output: Any = varlen_attn(q, k, v, on_device, on_device, seq_len, seq_len, **causal)
        if value_size < head_size:
            output = output[..., :value_size].contiguous()
    else:
        lengths = np.diff(bounds).tolist()
        pieces = (part.transpose(1, 2).flatten(0, 1).split(lengths) for part in (query, key, value))
        examples = ([p.transpose(0, 1)[None] for p in parts] for parts in zip(*pieces, strict=True))
        with sdpa_kernel(_WITHOUT_CUDNN):
            output = torch.cat(
                [sdpa(module, q, k, v, None, **options)[0][0] for q, k, v in examples]
            )
    return output.unflatten(0, (batch_size, seq_len)), None


def _has_varlen_kernel(query: torch.Tensor, value: torch.Tensor, dropout: float | None) -> bool:
    fits = value.shape[-1] <= query.shape[-1] and query.shape[-1] % 8 == 0 and not dropout
    return fits and has_flash_kernel(query, dropout)
