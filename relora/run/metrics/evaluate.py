"""Computing the eval loss, of the model being trained or of an export loaded from its files."""

import itertools
import math
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.utils import parametrize

from relora.data.batches import eval_batches
from relora.data.tokens.mixture import AnySequences
from relora.distributed.processes import sum_over_ranks
from relora.fast.compiling import uncompiled
from relora.fast.head import skip_logits_if_possible
from relora.fast.kernels import set_attention
from relora.fast.packed import attends_by_example
from relora.formats.transformers_model import blocks_of, load_model
from relora.formats.weight_files import copied
from relora.loss import autocast, predict
from relora.run.plan import Plan
from relora.util.errors import explain_out_of_memory
from relora.weights.precision import LowPrecisionLinear, bridge_to_float32

_FEW_BATCHES = 16
_NEGLIGIBLE = 0.001  # in nats per token


@explain_out_of_memory("evaluating")
@torch.no_grad()
def compute_eval_loss(
    model: nn.Module,
    plan: Plan,
    accelerator: Accelerator,
    max_batches: int | None = None,
    sequences: AnySequences | None = None,
) -> float:
    """The loss per predicted token, over all ranks' batches."""
    if not len(plan.data.eval):  # an old checkpoint's eval set may be lost; see old_formats.py
        return math.nan
    batches = eval_batches(
        sequences or plan.data.eval,
        micro_batch_size=plan.config.per_device_train_batch_size,
        rank=accelerator.process_index // plan.config.model_parallel_size,
        world_size=plan.config.data_parallel_size(accelerator.num_processes),
        widths=plan.widths,
        max_tokens=plan.max_tokens,
    )
    model.eval()
    losses, count = [], 0
    for batch in itertools.islice(batches, max_batches):
        with autocast(plan.config, accelerator.device), uncompiled(plan.config):
            prediction = predict(model, plan.own_tokens(batch, accelerator.process_index))
        losses.append(prediction.loss)
        count += prediction.count
    model.train()
    total, targets = sum_over_ranks(accelerator, sum(torch.stack(losses).tolist()), count)
    return total / targets


def compute_eval_losses(
    model: nn.Module, plan: Plan, accelerator: Accelerator
) -> tuple[float, dict[str, float]]:
    """The loss over the whole eval set, and the loss of each source if there are several."""
    if not (sources := plan.data.eval_sources):
        return compute_eval_loss(model, plan, accelerator), {}
    losses = {
        n: compute_eval_loss(model, plan, accelerator, sequences=sequences)
        for n, sequences in sources.items()
    }
    total = sum(losses[name] * sequences.count_all()[1] for name, sequences in sources.items())
    return total / plan.data.eval.count_all()[1], losses


def export_losses(
    folder: Path, live: Any, plan: Plan, accelerator: Accelerator
) -> tuple[float, dict[str, float]]:
    model = _streamed_model(folder, live, plan, accelerator.device)
    return compute_eval_losses(model, plan, accelerator)


def loss_if_different(
    folder: Path, live: Any, plan: Plan, accelerator: Accelerator
) -> float | None:
    """The eval loss of the export in `folder`, or None if there is no need to compute it.

    That is so with no eval set, or with a large one on whose first batches the export's loss
    matches that of `live`, the model being trained. A quantized run is always measured in full.
    """
    if not len(plan.data.eval):
        return None
    model = _streamed_model(folder, live, plan, accelerator.device)
    batch_size = plan.config.per_device_train_batch_size * accelerator.num_processes
    if len(plan.data.eval) > 4 * _FEW_BATCHES * batch_size and not plan.config.quantize:
        exported = compute_eval_loss(model, plan, accelerator, _FEW_BATCHES)
        if abs(exported - compute_eval_loss(live, plan, accelerator, _FEW_BATCHES)) < _NEGLIGIBLE:
            return None
    return compute_eval_losses(model, plan, accelerator)[0]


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
    for module in list(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            dtype = parameter.dtype if parameter in low_precision else torch.float32
            read = _ReadOnUse(loaded.unread_experts.get(parameter, parameter.data), device, dtype)
            if module in streamed and parameter.ndim > 1:
                parametrize.register_parametrization(module, name, read, unsafe=True)
                # `model.device` is that of the first parameter, so none may stay on the CPU.
                stand_in = nn.Parameter(torch.empty(0, device=device), requires_grad=False)
                module.get_submodule(f"parametrizations.{name}").original = stand_in
            else:
                parameter.data = read(parameter)
    for buffer in model.buffers():
        buffer.data = buffer.to(device, torch.float32 if buffer.is_floating_point() else None)
    if config.attn_implementation:
        set_attention(model, config.attn_implementation)
    if attends_by_example(live):
        model.set_attn_implementation(live.config._attn_implementation)
    if config.fast_paths:
        with autocast(config, device):
            skip_logits_if_possible(model, device)
    return model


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
