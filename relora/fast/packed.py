"""Attention within each packed example, with no mask over the whole row.

A mask is quadratic in the row and rules out the flash kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from relora.util.errors import UserError
from relora.weights.precision import compute_dtype

_NAME = "relora_packed"


def attend_by_example(model: Any) -> None:
    """Take the place of sdpa, unless the model then lets its examples see each other."""
    if model.config._attn_implementation != "sdpa" or not model.is_backend_compatible():
        return
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    model.set_attn_implementation(_NAME)
    try:
        check_examples_are_isolated(model)
    except UserError:
        model.set_attn_implementation("sdpa")


def example_boundaries(model: Any, positions: torch.Tensor, send: Callable) -> dict[str, Any]:
    """The model's arguments that say where examples start. `positions` is still on the CPU."""
    implementation = str(model.config._attn_implementation)
    if implementation != _NAME and "flash" not in implementation:
        return {}
    bounds, width = _bounds(positions), positions.shape[1]
    arguments = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], send(bounds))
    arguments |= {"max_length_q": width, "max_length_k": width}
    return arguments | ({"bounds_on_cpu": bounds} if implementation == _NAME else {})


def _bounds(positions: torch.Tensor) -> torch.Tensor:
    """Where each example starts in the flattened batch, and where the last one ends."""
    starts = positions.diff(prepend=positions[:, :1]) != 1
    return torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten().int()


def _mask(*, kv_length: int, local_size: int | None = None, **options: Any) -> Any:
    """Only a sliding window that is shorter than the row, or padding, still needs one."""
    has_window = local_size is not None and local_size < kv_length
    if has_window or options.get("attention_mask") is not None:
        return sdpa_mask(kv_length=kv_length, local_size=local_size, **options)
    return None


@torch.compiler.disable  # its shapes change with every batch
def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """From (rows, heads, width, size) to (rows, width, heads, size)."""
    rows, heads, width, _ = query.shape
    bounds, positions = options.get("bounds_on_cpu"), options.get("position_ids")
    if bounds is None and positions is not None and positions.ndim == 2:
        bounds = _bounds(positions.cpu().expand(rows, -1))
    if mask is not None or bounds is None or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)

    dtype, on_device = compute_dtype(query), options.get("cu_seq_lens_q")
    if on_device is not None and _has_varlen_kernel(query, value, dtype, options.get("dropout")):
        key, value = (repeat_kv(part, heads // key.shape[1]) for part in (key, value))
        q, k, v = (part.transpose(1, 2).flatten(0, 1).to(dtype) for part in (query, key, value))
        causal: Any = {"scale": options.get("scaling"), "window_size": (-1, 0)}
        output: Any = varlen_attn(q, k, v, on_device, on_device, width, width, **causal)
    else:
        lengths = bounds.diff().tolist()
        pieces = (part.transpose(1, 2).flatten(0, 1).split(lengths) for part in (query, key, value))
        examples = ([p.transpose(0, 1)[None] for p in parts] for parts in zip(*pieces, strict=True))
        output = torch.cat(
            [sdpa_attention_forward(module, *e, None, **options)[0][0] for e in examples]
        )
    return output.unflatten(0, (rows, width)), None


def _has_varlen_kernel(
    query: torch.Tensor, value: torch.Tensor, dtype: torch.dtype, dropout: Any
) -> bool:
    size = query.shape[-1]
    fits = size == value.shape[-1] and size % 8 == 0 and size <= 128 and not dropout
    is_ampere = query.is_cuda and torch.version.cuda and torch.cuda.get_device_capability()[0] >= 8
    return bool(fits and is_ampere and dtype.itemsize == 2)


def check_examples_are_isolated(model: torch.nn.Module) -> None:
    """Refuse a model whose output for a packed example depends on the example before it."""
    device = next(model.parameters()).device
    positions = torch.tensor([[0, 1, 2, 0, 1, 2]], device=device)
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            first, second = (
                model(
                    input_ids=torch.tensor([[*earlier, 7, 8, 9]], device=device),
                    position_ids=positions,
                    use_cache=False,
                ).logits.float()[0]
                for earlier in ([1, 2, 3], [4, 5, 6])
            )
        # Experts round differently with other tokens beside them, so allow for a little noise.
        change = (first - second).abs()
        isolated = bool(change[3:].mean() <= 1e-3 * change[:3].mean())
    except TypeError:  # the model takes no position_ids
        isolated = False
    finally:
        model.train(was_training)
    if not isolated:
        raise UserError(
            "this architecture lets packed examples attend to each other. Use --packing false."
        )
