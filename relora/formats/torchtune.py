"""Fixing torchtune's DoRA adapters, which have PEFT's format but their magnitudes reordered."""

from typing import Any

import torch

from relora.formats.adapter import Adapter
from relora.formats.layout import Layout
from relora.formats.weight_files import copied


def may_be_reordered(adapter: Adapter) -> bool:
    """Whether the magnitudes may be in torchtune's order. Only the base's weights can tell."""
    return bool(adapter.is_amended and adapter.config.get("use_dora"))


def order_magnitudes(adapter: Adapter, layout: Layout, stored: dict[str, torch.Tensor]) -> None:
    """Put the DoRA magnitudes of q_proj and k_proj into transformers' row order, in place.

    torchtune's RoPE pairs adjacent rows of a head, and transformers' pairs its two halves. A
    magnitude starts as its row's norm and stays near it, which shows the order that it is in.
    """
    if not adapter.is_amended:
        return
    config: Any = layout.config.get("text_config") or layout.config
    queries = config.get("num_attention_heads")
    counts = {"q_proj": queries, "k_proj": config.get("num_key_value_heads") or queries}
    for module, update in adapter.updates.items():
        heads = counts.get(module.rpartition(".")[2])
        key = layout.stored_as.get(layout.resolve(f"{module}.weight") or "")
        given = update.magnitude
        if not (heads and key) or given is None or given.shape != stored[key].shape[:1]:
            continue
        norms = copied(stored[key], dtype=torch.float32).norm(dim=1)
        ordered = given.view(heads, -1, 2).transpose(1, 2).flatten()
        if (ordered - norms).norm() < 0.7 * (given - norms).norm():
            update.magnitude = ordered
