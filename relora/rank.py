"""Training a cycle at a lower rank than --lora_r.

A and B keep their shapes, because the optimizer, DDP and FSDP hold references to them. Instead, we
zero some rank components (a row of A and the matching column of B). Those get no gradient, so they
stay zero until the next restart.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from relora.reset import reset_optimizer
from relora.restart import Merge, adapter_name, factors, lora_layers
from relora.sharded import assign, whole
from relora.util.errors import UserError


@torch.no_grad()
def lower_rank(
    model: nn.Module, optimizer: torch.optim.Optimizer, merge: Merge, rank: int | Mapping[str, int]
) -> None:
    """Train only the first `rank` components until the next restart. The output is unchanged.

    `rank` is one number, or a mapping from each layer's name to its rank.
    """
    for name, layer in lora_layers(model).items():
        live_a, live_b = factors(layer)
        kept = rank if isinstance(rank, int) else rank[name]
        if not 0 < kept <= len(live_a):
            raise UserError(
                f"a cycle's rank must be from 1 to {len(live_a)} in {name}, not {kept}. "
                "Set --lora_r to the highest rank of any cycle."
            )
        a, b = whole(live_a).clone(), whole(live_b).clone()
        if a[kept:].any() and b[:, kept:].any():  # as after PiSSA's or the orthogonal init
            merge(name, a[kept:].clone(), b[:, kept:].clone())
        a[kept:], b[:, kept:] = 0, 0
        assign(live_a, a)
        assign(live_b, b)
        # Momentum would move the unused components away from zero.
        unused = _entry_masks(name, a, b, torch.arange(len(a)) >= kept)
        own = {f"{name}.A": live_a, f"{name}.B": live_b}
        reset_optimizer(optimizer, own, "zero", prune_ratio=1, seed=0, step=0, masks=unused)


def used_components(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """A mask of length r, which is false where `lower_rank` has turned a component off."""
    return a.flatten(1).any(1) | b.transpose(0, 1).flatten(1).any(1)


def used_entries(old: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor] | None:
    """Return masks that limit `reset_optimizer` to the components in use, or None if all are.

    `old` is the result of `merge_and_reinit`.
    """
    masks: dict[str, torch.Tensor] = {}
    for name in (key.removesuffix(".A") for key in old if key.endswith(".A")):
        a, b = old[f"{name}.A"], old[f"{name}.B"]
        masks |= _entry_masks(name, a, b, used_components(a, b))
    return None if torch.cat([mask.flatten() for mask in masks.values()]).all() else masks


def _entry_masks(
    name: str, a: torch.Tensor, b: torch.Tensor, components: torch.Tensor
) -> dict[str, torch.Tensor]:
    return {
        f"{name}.A": components.view(-1, *[1] * (a.ndim - 1)),
        f"{name}.B": components.view(-1, *[1] * (b.ndim - 2)),
    }


@contextmanager
def refusing_new_factors(model: nn.Module) -> Iterator[None]:
    """Raise if the enclosed restart replaces or resizes A or B, since that would break resuming."""

    def layout() -> dict[str, list]:
        return {
            name: [layer.r[adapter_name(layer)], *((id(f), f.shape) for f in factors(layer))]
            for name, layer in lora_layers(model).items()
        }

    before = layout()
    yield
    after = layout()
    if changed := sorted(name for name in before | after if before.get(name) != after.get(name)):
        raise UserError(
            f"the restart replaced or resized the adapter of {changed[0]}. Change its factors in "
            "place, and give a cycle another rank with relora.rank.lower_rank."
        )
