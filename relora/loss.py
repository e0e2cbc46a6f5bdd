"""A micro-batch's summed token loss, and the held-out loss.

The training loss is `compute_losses` in train_relora.py. Editing it leaves evaluation alone.
"""

import itertools
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn import functional

from relora.config import AUTOCAST_TYPES, Config
from relora.data.batches import eval_batches
from relora.data.mixture import AnyRows
from relora.distributed import sum_over_ranks
from relora.errors import explain_out_of_memory
from relora.fast.compiling import uncompiled
from relora.fast.head import can_skip_logits, forward_without_logits
from relora.fast.packed import example_boundaries
from relora.router import router_weight
from relora.run.plan import Plan

IGNORED = -100


@dataclass
class Prediction:
    loss: torch.Tensor  # the cross-entropy, summed over the predicted tokens
    targets: torch.Tensor  # those tokens, of shape (count,)
    logits: torch.Tensor | None  # for each of them, of shape (count, vocabulary), if asked for
    router_loss: torch.Tensor | None  # a mixture of experts' balancing loss, with its weight

    @property
    def count(self) -> int:
        return len(self.targets)


def predict(
    model: nn.Module, batch: dict[str, torch.Tensor], with_logits: bool = False
) -> Prediction:
    """One forward pass. Without the logits it takes much less memory, as they never all exist."""
    plain: Any = getattr(model, "module", model)  # inside DDP
    # Found while the labels are on the CPU, so that nothing waits for the device.
    shifted = functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED).flatten()
    positions = (shifted != IGNORED).nonzero().flatten()
    device = plain.device
    inputs: dict[str, Any] = {
        name: _send(tensor, device) for name, tensor in batch.items() if name != "labels"
    }
    if "position_ids" in batch:
        inputs |= example_boundaries(plain, batch["position_ids"], partial(_send, device=device))
    targets, positions = _send(shifted[positions], device), _send(positions, device)
    router = plain.router_weight if hasattr(plain, "router_weight") else router_weight(plain)
    if router and plain.training:
        inputs["output_router_logits"] = True

    if not with_logits and can_skip_logits(plain):
        output, loss = forward_without_logits(model, inputs, positions, targets)
    else:
        output = model(**inputs, use_cache=False)
        every = output.logits.flatten(0, 1).float()
        loss = functional.cross_entropy(every, _send(shifted, device), reduction="sum")
    balance = getattr(output, "aux_loss", None)
    router_loss = router * balance if router and torch.is_tensor(balance) else None
    return Prediction(loss, targets, every[positions] if with_logits else None, router_loss)


@explain_out_of_memory("evaluating")
@torch.no_grad()
def held_out_loss(
    model: nn.Module,
    plan: Plan,
    accelerator: Accelerator,
    max_batches: int | None = None,
    rows: AnyRows | None = None,
) -> float:
    """The loss per predicted token, over all ranks' batches."""
    batches = eval_batches(
        rows or plan.data.eval,
        micro_batch_size=plan.config.per_device_train_batch_size,
        rank=accelerator.process_index,
        world_size=accelerator.num_processes,
        widths=plan.widths,
        max_tokens=plan.max_tokens,
    )
    model.eval()
    losses, count = [], 0
    for batch in itertools.islice(batches, max_batches):
        with autocast(plan.config, accelerator.device), uncompiled(plan.config):
            prediction = predict(model, batch)
        losses.append(prediction.loss)
        count += prediction.count
    model.train()
    total, targets = sum_over_ranks(accelerator, sum(torch.stack(losses).tolist()), count)
    return total / targets


def held_out_losses(
    model: nn.Module, plan: Plan, accelerator: Accelerator
) -> tuple[float, dict[str, float]]:
    """Over all the evaluation data, and by source if there are several."""
    if not (sources := plan.data.eval_sources):
        return held_out_loss(model, plan, accelerator), {}
    losses = {n: held_out_loss(model, plan, accelerator, rows=rows) for n, rows in sources.items()}
    total = sum(losses[name] * rows.count_all()[1] for name, rows in sources.items())
    return total / plan.data.eval.count_all()[1], losses


def autocast(config: Config, device: torch.device) -> AbstractContextManager:
    name = AUTOCAST_TYPES.get(config.mixed_precision or "no")
    return torch.autocast(device.type, getattr(torch, name) if name else None, enabled=bool(name))


def _send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Without waiting for the device, except on MPS, which may read the tensor once it is gone."""
    tensor = tensor.pin_memory() if device.type == "cuda" else tensor
    return tensor.to(device, non_blocking=device.type != "mps")
