"""A micro-batch's forward pass and summed token loss.

The training loss is `compute_losses` in train_relora.py. Editing it does not affect evaluation.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from relora.config import AUTOCAST_TYPES, Config
from relora.fast.head import can_skip_logits, forward_without_logits
from relora.fast.packed import example_boundaries
from relora.util.errors import UserError

IGNORED = -100
# Batch keys that the model does not take. Sequence parallelism replaces "labels" by the other two.
_NOT_MODEL_INPUTS = ("labels", "shifted_labels", "row_positions")
_ROUTER_WEIGHT_NAMES = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


@dataclass
class Prediction:
    loss: torch.Tensor  # the cross-entropy, summed over the predicted tokens
    targets: torch.Tensor  # the ids of the predicted tokens, of shape (count,)
    logits: torch.Tensor | None  # of shape (count, vocabulary); None unless with_logits is true
    router_loss: torch.Tensor | None  # an MoE's load-balancing loss, times its coefficient

    @property
    def count(self) -> int:
        return len(self.targets)


def predict(
    model: nn.Module, batch: dict[str, torch.Tensor], with_logits: bool = False
) -> Prediction:
    """Run a forward pass. `with_logits=False` lets the loss be chunked, which saves much memory."""
    plain: Any = getattr(model, "module", model)  # unwrap DDP
    # Find the predicted positions while the labels are on the CPU, to avoid a GPU sync.
    shifted = _next_tokens(batch).flatten()
    positions = (shifted != IGNORED).nonzero().flatten()
    device = plain.device
    inputs: dict[str, Any] = {
        name: _send(tensor, device)
        for name, tensor in batch.items()
        if name not in _NOT_MODEL_INPUTS
    }
    if "position_ids" in batch:
        position_ids = batch.get("row_positions", batch["position_ids"])
        inputs |= example_boundaries(plain, position_ids, partial(_send, device=device))
    targets, positions = _send(shifted[positions], device), _send(positions, device)
    router = router_weight(plain)
    if router and plain.training:
        inputs["output_router_logits"] = True

    if not with_logits and can_skip_logits(plain):
        output, loss = forward_without_logits(model, inputs, positions, targets)
    else:
        output = model(**inputs, use_cache=False)
        all_logits = output.logits.flatten(0, 1).float()
        loss = functional.cross_entropy(all_logits, _send(shifted, device), reduction="sum")
    balance = getattr(output, "aux_loss", None)
    router_loss = router * balance if router and torch.is_tensor(balance) else None
    return Prediction(loss, targets, all_logits[positions] if with_logits else None, router_loss)


def autocast(config: Config, device: torch.device) -> AbstractContextManager:
    name = AUTOCAST_TYPES.get(config.mixed_precision or "no")
    return torch.autocast(device.type, getattr(torch, name) if name else None, enabled=bool(name))


def _next_tokens(batch: dict[str, torch.Tensor]) -> torch.Tensor:
    if "shifted_labels" in batch:
        return batch["shifted_labels"]
    return functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)


def _send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to the device without blocking, except on MPS, which may read a freed source tensor."""
    tensor = tensor.pin_memory() if device.type == "cuda" else tensor
    return tensor.to(device, non_blocking=device.type != "mps")


def router_weight(model: Any) -> float:
    """Return the coefficient of an MoE model's load-balancing loss, or 0 if that loss is off."""
    is_on = getattr(model.config.get_text_config(), "output_router_logits", False)
    return configured_router_weight(model) if is_on else 0.0


def configured_router_weight(model: Any) -> float:
    config = model.config.get_text_config()
    parts = (config, getattr(config, "ffn_config", None))
    names = _ROUTER_WEIGHT_NAMES
    return next((getattr(part, n) for part in parts for n in names if hasattr(part, n)), 0.0)


def set_router_weight(model: Any, weight: float) -> None:
    config = model.config.get_text_config()
    if hasattr(config, "output_router_logits"):
        config.output_router_logits, config.router_aux_loss_coef = weight > 0, weight
    elif weight:
        raise no_router_loss(model)


def no_router_loss(model: Any) -> UserError:
    return UserError(
        f"--router_aux_loss_coef: {model.config.model_type} models compute no balancing loss. "
        "Leave it out."
    )
