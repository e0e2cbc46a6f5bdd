"""The eval loss of an export, computed from its files beside the model that was trained."""

import itertools
import math
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

from relora.fast.casts import cast_activations
from relora.fast.head import skip_logits_if_possible
from relora.fast.kernels import set_attention
from relora.fast.packed import attends_by_example
from relora.formats.transformers_model import blocks_of, load_model
from relora.formats.weight_files import copied
from relora.loss import autocast
from relora.run.checkpoint.state import TrainState
from relora.run.checkpoint.stopping import Stoppable, StopRequests
from relora.run.metrics.evaluate import mean_loss, own_batches
from relora.run.plan import Plan
from relora.weights.precision import LowPrecisionLinear, bridge_to_float32

_MAX_BATCHES = 16  # each batch reads the whole export again


def export_loss(
    folder: Path, state: TrainState, plan: Plan, accelerator: Accelerator, stop: StopRequests
) -> float:
    """The loss of the export in `folder`, from at most `_MAX_BATCHES` evenly spread batches.

    If the eval set has more, the loss is an estimate: the trained model's loss on all of them, plus
    the difference between the two models on these.
    """
    live, stride = state.weights.model, batch_stride(plan, accelerator)
    batches = own_batches(plan.data.eval, plan, accelerator)
    chosen = list(itertools.islice(batches, stride // 2, None, stride))

    def loss_of(model: nn.Module) -> float:
        return mean_loss(Stoppable(model, stop), chosen, plan, accelerator)

    loss = loss_of(_streamed_model(folder, live, plan, accelerator.device))
    if stride == 1:
        return loss
    eval_loss = state.progress.eval_loss
    return math.nan if eval_loss is None else eval_loss + loss - loss_of(live)


def batch_stride(plan: Plan, accelerator: Accelerator) -> int:
    """`export_loss` takes one in this many batches."""
    count = sum(1 for _ in own_batches(plan.data.eval, plan, accelerator))
    return max(1, math.ceil(count / _MAX_BATCHES))


@torch.no_grad()
def _streamed_model(folder: Path, live: Any, plan: Plan, device: torch.device) -> nn.Module:
    """Load an export so that each block's weights are on the device only while they are used.

    The device may only have had room for the model quantized or sharded.
    """
    config = plan.config
    loaded = load_model(folder, config.trust_remote_code, read_experts=False)
    model = loaded.model.requires_grad_(False)
    in_blocks = {module for block in blocks_of(model) for module in block.modules()}
    low_precision = _keep_embeddings_in_dtype(model, getattr(torch, str(config.dtype)))
    streamed = in_blocks | {model.get_input_embeddings()} if low_precision else in_blocks
    head, live_head = (m.get_output_embeddings().weight for m in (model, live))
    for module in list(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            dtype = parameter.dtype if parameter in low_precision else torch.float32
            read = _ReadOnUse(loaded.unread_experts.get(parameter, parameter.data), device, dtype)
            if module in streamed and parameter.ndim > 1:
                parametrize.register_parametrization(module, name, read, unsafe=True)
                # `model.device` is that of the first parameter, so none may stay on the CPU.
                stand_in = nn.Parameter(torch.empty(0, device=device), requires_grad=False)
                module.get_submodule(f"parametrizations.{name}").original = stand_in
            elif parameter is head and _is_same(parameter.data, live_head, dtype):
                parameter.data = live_head.data  # a second copy could exceed training's peak
            else:
                parameter.data = read(parameter)
    for buffer in model.buffers():
        buffer.data = buffer.to(device, torch.float32 if buffer.is_floating_point() else None)
    cast_activations(model, config)
    if config.attn_implementation:
        set_attention(model, config.attn_implementation)
    if attends_by_example(live):
        model.set_attn_implementation(live.config._attn_implementation)
    if config.fast_paths:
        with autocast(config, device):
            skip_logits_if_possible(model, device)
    return model


def _is_same(stored: torch.Tensor, live: torch.Tensor, dtype: torch.dtype) -> bool:
    if isinstance(live, DTensor) or (live.dtype, live.shape) != (dtype, stored.shape):
        return False
    pairs = zip(stored.split(1024), live.split(1024), strict=True)
    return all(torch.equal(copied(rows, live.device, dtype), own) for rows, own in pairs)


def _keep_embeddings_in_dtype(model: Any, dtype: torch.dtype) -> set[torch.Tensor]:
    """Keep the embedding and the head in `dtype`, as float32 copies could raise peak memory.

    Returns their weights, or an empty set if they must be float32.
    """
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if dtype == torch.float32 or type(head) is not nn.Linear or head.weight.dtype != dtype:
        return set()
    bridge_to_float32(embedding, dtype)
    model.set_output_embeddings(LowPrecisionLinear(head))
    return {embedding.weight, head.weight}


class _ReadOnUse(nn.Module):
    """A parametrization that copies a weight from its file to the device each time it is used."""

    def __init__(self, stored: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.stored, self.device, self.dtype = stored, device, dtype

    def forward(self, _: torch.Tensor) -> torch.Tensor:
        return copied(self.stored, self.device, self.dtype)
