"""The held-out loss of an export, from its files, in less memory than training took."""

from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.utils import parametrize

from relora.fast.head import skip_logits_if_possible
from relora.fast.kernels import set_attention
from relora.fast.packed import attend_by_example
from relora.loss import autocast, held_out_loss, held_out_losses
from relora.model import blocks_of, load_model
from relora.run.plan import Plan
from relora.shards import copied

_FEW_BATCHES = 16
_NEGLIGIBLE = 0.001  # in nats per token


def export_losses(
    folder: Path, plan: Plan, accelerator: Accelerator
) -> tuple[float, dict[str, float]]:
    return held_out_losses(_streamed_model(folder, plan, accelerator.device), plan, accelerator)


def loss_if_different(
    folder: Path, live: nn.Module, plan: Plan, accelerator: Accelerator
) -> float | None:
    """None if there is much held-out data, and on a sample the export predicts as `live` does."""
    model = _streamed_model(folder, plan, accelerator.device)
    batch_size = plan.config.per_device_train_batch_size * accelerator.num_processes
    if len(plan.data.eval) > 4 * _FEW_BATCHES * batch_size and not plan.config.quantize:
        exported = held_out_loss(model, plan, accelerator, _FEW_BATCHES)
        if abs(exported - held_out_loss(live, plan, accelerator, _FEW_BATCHES)) < _NEGLIGIBLE:
            return None
    return held_out_losses(model, plan, accelerator)[0]


@torch.no_grad()
def _streamed_model(folder: Path, plan: Plan, device: torch.device) -> nn.Module:
    """A device that held the model quantized or sharded cannot hold all its blocks at once."""
    config = plan.config
    model = load_model(folder, config.trust_remote_code, read_experts=False).requires_grad_(False)
    in_blocks = {module for block in blocks_of(model) for module in block.modules()}
    for module in list(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            read = _Read(model.unread_experts.get(parameter, parameter.data), device)
            if module in in_blocks and parameter.ndim > 1:
                parametrize.register_parametrization(module, name, read, unsafe=True)
            else:
                parameter.data = read(parameter)
    for buffer in model.buffers():
        buffer.data = buffer.to(device, torch.float32 if buffer.is_floating_point() else None)
    if config.attn_implementation:
        set_attention(model, config.attn_implementation)
    if config.fast_paths:
        with autocast(config, device):
            if plan.data.packs_examples and not config.attn_implementation:
                attend_by_example(model)
            skip_logits_if_possible(model, device)
    return model


class _Read(nn.Module):
    """Stands for a weight that stays in its file, and is on the device only while it is used."""

    def __init__(self, stored: Any, device: torch.device) -> None:
        super().__init__()
        self.stored, self.device = stored, device

    def forward(self, _: torch.Tensor) -> torch.Tensor:
        return copied(self.stored, self.device, torch.float32)
