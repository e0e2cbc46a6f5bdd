"""A restart: merge each adapter's update into its weight, and reinitialize the adapter."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from relora.seeds import generator_for
from relora.sharded import assign, own_range, whole

ADAPTER = "default"  # PEFT's name for a model's only adapter

Merge = Callable[[str, torch.Tensor, torch.Tensor], None]


@torch.no_grad()
def merge_and_reinit(
    model: nn.Module,
    seed: int,
    step: int,
    merge: Merge,
    components: Mapping[str, torch.Tensor] | None = None,
) -> dict[str, torch.Tensor]:
    """Merge every adapter into its weight and reinitialize it. The model's output is unchanged.

    A and B are overwritten in place, because the optimizer and DDP hold references to them.
    `merge(name, A, B)` adds a layer's update to its weight.
    `components` has a mask of length r for each layer: only those rank components restart.
    Returns the old factors (A and B), keyed as in `named_factors`.
    """
    old = {}
    for name, layer in lora_layers(model).items():
        a, b = (whole(factor).clone() for factor in factors(layer))
        old[f"{name}.A"], old[f"{name}.B"] = a, b
        chosen: Any = components[name].to(a.device) if components else slice(None)
        merge(name, a[chosen], b[:, chosen])
        reinit(layer, generator_for("init", seed, step, name))
        if components:  # restore the components that do not restart
            live_a, live_b = factors(layer)
            assign(live_a, torch.where(chosen.view(-1, *[1] * (a.ndim - 1)), whole(live_a), a))
            assign(live_b, torch.where(chosen.view(-1, *[1] * (b.ndim - 2)), whole(live_b), b))
    return old


def reinit(layer: LoraLayer, generator: torch.Generator) -> None:
    """Apply LoRA's default init: a random A and a zero B, or the reverse for an embedding."""
    a, b = factors(layer)
    new_a, new_b = torch.zeros(a.shape), torch.zeros(b.shape)
    if adapter_name(layer) in layer.lora_embedding_A:
        new_b.normal_(generator=generator)
    else:
        rows = new_a.view(len(a) * getattr(layer, "experts", 1), -1)
        nn.init.kaiming_uniform_(rows, a=5**0.5, generator=generator)
    assign(a, new_a)
    assign(b, new_b)


def add_update(
    rows: torch.Tensor,
    weight: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    scale: float,
    transposed: bool,
    experts: int = 0,
) -> None:
    """Add scale * B @ A to `rows`, which are this rank's part of `weight` in float32."""
    a, b = a.flatten(1), b.flatten(1)  # fold a convolution's kernel axes into its input axis
    if experts:  # fused MoE weights have one matrix, and one A and B, per expert
        a, b = a.unflatten(1, (experts, -1)).transpose(0, 1), b.unflatten(0, (experts, -1))
    left, right = (a.mT, b.mT) if transposed else (b, a)
    left = left[own_range(weight, 0)]
    right = right[own_range(weight, 0)] if experts else right[:, own_range(weight, 1)]
    # With one memory layout, repeating this merge later uses the same kernel and rounds alike.
    left, right = (factor.to(rows).contiguous() for factor in (left, right))
    if experts:
        rows.baddbmm_(left, right, alpha=scale)
    else:
        rows.view(len(left), right.shape[1]).addmm_(left, right, alpha=scale)


def lora_layers(model: nn.Module) -> dict[str, LoraLayer]:
    return {name: layer for name, layer in model.named_modules() if is_lora(layer)}


def is_lora(layer: nn.Module) -> bool:
    """True for a LoRA layer with an active adapter, but not for AdaLoRA's three-factor subclass."""
    is_plain = isinstance(layer, LoraLayer) and not hasattr(layer, "lora_E")
    return is_plain and adapter_name(layer) is not None


def adapter_name(layer: LoraLayer) -> str | None:
    return next((name for name in layer.active_adapters if name in layer.r), None)


def factors(layer: LoraLayer, name: str | None = None) -> tuple[nn.Parameter, nn.Parameter]:
    """Return A, of shape (r, inputs), and B, of shape (outputs, r). Convolutions have more axes.

    They are the active adapter's, unless `name` is given.
    """
    name = name or adapter_name(layer)
    if name in layer.lora_embedding_A:
        return layer.lora_embedding_A[name], layer.lora_embedding_B[name]
    return layer.lora_A[name].weight, layer.lora_B[name].weight


def live_rank(layer: nn.Module) -> int:
    """The rank of the adapter in training, or 0 if the layer has none."""
    return len(factors(layer)[0]) if is_lora(layer) else 0


def magnitude(layer: LoraLayer) -> nn.Parameter | None:
    """Return DoRA's magnitude vector, if any. A restart keeps it, and merges into the direction."""
    vectors, name = layer.lora_magnitude_vector, adapter_name(layer)
    return vectors[name].weight if name in vectors else None


def named_factors(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        f"{name}.{letter}": factor
        for name, layer in lora_layers(model).items()
        for letter, factor in zip("AB", factors(layer), strict=True)
    }


def is_transposed(layer: nn.Module) -> bool:
    """Embeddings and GPT-2's Conv1D store their weight as (inputs, outputs)."""
    base = getattr(layer, "base_layer", layer)
    return isinstance(base, nn.Embedding | Conv1D) or getattr(base, "transposed", False) is True
