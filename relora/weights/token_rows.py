"""Trains a few tokens' rows of a frozen embedding or head, as a small separate parameter."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional


class TokenRows(nn.Module):
    """Float32 rows that stand in for those of a matrix, as PEFT's `trainable_token_indices` do.

    The module is a direct child of the model, so FSDP keeps it gathered for a whole forward pass.
    """

    index: torch.Tensor

    def __init__(self, layers: list[str], rows: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self.layers = layers  # the one that owns the matrix, then those that are tied to it
        self.ids = sorted(rows)
        self.weight = nn.Parameter(torch.stack([rows[token].float() for token in self.ids]))
        self.register_buffer("index", torch.tensor(self.ids), persistent=False)

    def connect(self, model: nn.Module) -> None:
        """Make the layers use these rows. Call it after the layers were quantized or replaced."""
        for layer in map(model.get_submodule, self.layers):
            forward = self._look_up if isinstance(layer, nn.Embedding) else self._project
            layer.forward = partial(forward, layer)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return the logits of these tokens only, without the head's bias."""
        return functional.linear(hidden, self.weight.to(hidden.dtype))

    def _project(self, head: Any, hidden: torch.Tensor) -> torch.Tensor:
        logits, own = type(head).forward(head, hidden), self.logits(hidden)
        if head.bias is not None:
            own = own + head.bias[self.index]
        return logits.index_copy(-1, self.index, own.to(logits.dtype))

    def _look_up(self, embedding: Any, ids: torch.Tensor) -> torch.Tensor:
        places = torch.searchsorted(self.index, ids.contiguous()).clamp(max=len(self.ids) - 1)
        own = functional.embedding(places, self.weight) * getattr(embedding, "embed_scale", 1)
        is_own = self.index[places] == ids
        return torch.where(is_own[..., None], own, type(embedding).forward(embedding, ids))


def token_rows(model: nn.Module) -> dict[str, TokenRows]:
    """Map the name of each layer that has trained token rows to those rows."""
    children = [child for child in model.children() if isinstance(child, TokenRows)]
    return {layer: rows for rows in children for layer in rows.layers}


def row_parameters(model: nn.Module) -> set[nn.Parameter]:
    return {rows.weight for rows in token_rows(model).values()}
