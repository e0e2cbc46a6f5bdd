"""--sequence_parallel_size: each rank has a part of every sequence, as in DeepSpeed Ulysses.

Only attention looks across tokens. Before it, an all-to-all gives each rank whole sequences for a
share of the heads, and another undoes that after it. Everywhere else the ranks are data-parallel,
each with its own tokens.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import distributed
from torch.distributed import ProcessGroup
from torch.distributed.nn.functional import all_to_all_single
from torch.nn.functional import pad

from relora.fast import packed
from relora.util.errors import UserError

_IGNORED = -100


def check_can_split(model: Any, size: int, tensor_parallel_size: int) -> None:
    text = model.config.get_text_config()
    refusal = f"--sequence_parallel_size {size} cannot be used with a {text.model_type} model"
    kinds = set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds or model.config._attn_implementation != "sdpa" or not model.is_backend_compatible():
        raise UserError(f"{refusal}: its layers are not all plain attention.")
    rope = str(getattr(text, "rope_parameters", None))
    if any(kind in rope for kind in ("dynamic", "longrope", "llama_4_scaling")):
        raise UserError(f"{refusal}: its rotary embeddings depend on the sequence length.")
    heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    if heads % (size * tensor_parallel_size):
        raise UserError(f"{refusal}: its {heads} key heads do not divide among the processes.")


def part_of_sequences(
    batch: dict[str, torch.Tensor], part: int, parts: int
) -> dict[str, torch.Tensor]:
    """Return the slice number `part` of each sequence, padded to divide into `parts`.

    The labels are shifted first, since a part's last token predicts the next part's first.
    """
    batch_size, width = batch["input_ids"].shape
    padding = -width % parts
    positions = pad(
        batch.get("position_ids", torch.arange(width).repeat(batch_size, 1)), (0, padding)
    )
    whole = {
        "input_ids": pad(batch["input_ids"], (0, padding)),
        "shifted_labels": pad(batch["labels"][:, 1:], (0, padding + 1), value=_IGNORED),
        "position_ids": positions,
    }
    own = {name: tensor.chunk(parts, 1)[part].contiguous() for name, tensor in whole.items()}
    return own | {"row_positions": positions}


def attend_across_ranks(model: Any, group: ProcessGroup) -> None:
    packed.attend_by_example(model, "relora_packed_split", partial(_attention, group))


@torch.compiler.disable
def _attention(
    group: ProcessGroup, module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    width, window = options.get("max_length_q"), options.get("sliding_window")
    if width in (None, query.shape[2]):  # a start-up check, whose sequence is not split
        return packed.attention(module, query, key, value, mask, **options)
    query, key, value = (_all_to_all(part, 1, 2, group) for part in (query, key, value))
    mask = None
    if window and window < width:
        mask = _window_mask(options["bounds_on_cpu"], width, window, query.device)
    output, _ = packed.attention(module, query, key, value, mask, **options)
    return _all_to_all(output, 1, 2, group), None  # (batch, length, heads, head size)


def _all_to_all(
    x: torch.Tensor, split_axis: int, join_axis: int, group: ProcessGroup
) -> torch.Tensor:
    sent = torch.stack(x.chunk(distributed.get_world_size(group), split_axis))
    received = all_to_all_single(torch.empty_like(sent), sent, group=group)
    return torch.cat(received.unbind(), join_axis)


def _window_mask(bounds: np.ndarray, width: int, window: int, device: torch.device) -> torch.Tensor:
    lengths = np.diff(bounds)
    examples = torch.from_numpy(np.arange(len(lengths)).repeat(lengths)).to(device).view(-1, width)
    is_near = torch.ones(width, width, dtype=torch.bool, device=device).tril().triu(1 - window)
    return (is_near & (examples[:, :, None] == examples[:, None, :]))[:, None]
