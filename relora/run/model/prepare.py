"""Preparing a loaded model to train: speed options, DDP's options and the adapters' first init."""

import inspect
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import DistributedDataParallelKwargs, PartialState
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from relora.config import Config
from relora.data.batches import micro_batch_size_for
from relora.distributed.mesh import sequence_group
from relora.distributed.sequence_parallel import attend_across_ranks
from relora.fast.activations import recompute_activations
from relora.fast.casts import cast_activations
from relora.fast.compiling import compile_blocks
from relora.fast.cpu import avoid_page_faults
from relora.fast.head import skip_logits_if_possible
from relora.fast.kernels import apply_liger, set_attention
from relora.fast.lora import speed_up_lora
from relora.fast.packed import attend_by_example, attends_by_example
from relora.fast.sdpa import replace_sdpa
from relora.formats.transformers_model import blocks_of
from relora.inits import start_adapters, start_cycle
from relora.loss import autocast, predict
from relora.methods.targets import Selection, has_single_experts, may_leave_gradients_out
from relora.methods.tuners import SKIP_MODULES
from relora.restart import lora_layers
from relora.run.memory.peaks import count_trainable, optimizer_bytes
from relora.run.model.sanity_check import (
    check_sequences_can_split,
    discarding_gradients,
    keeps_examples_apart,
    probe,
)
from relora.run.plan import Phase, Plan
from relora.seeds import seed_dropout
from relora.util.errors import UserError, explain_out_of_memory
from relora.weights.exact import ExactWeights


def prepare_model(model: PreTrainedModel, plan: Plan, device: torch.device) -> list[nn.Parameter]:
    """Turn on activation checkpointing, the fast paths and the compiler, as the options ask.

    Returns the trained parameters that get a gradient from text, in the order that they get it.
    """
    config = plan.config
    replace_sdpa()
    cast_activations(model, config)
    if config.attn_implementation:
        set_attention(model, config.attn_implementation)
    if config.use_liger_kernel:
        apply_liger(model)
    probing = partial(autocast, config, device)  # some models cannot run in 16 bits without it
    with probing():
        reached = probe(model, config, device)
    _reduce_unused_experts(model)
    if plan.data.packs_examples:
        with probing():
            if not keeps_examples_apart(model):
                flag = "separate_documents" if config.separate_documents else "packing"
                raise UserError(
                    "this architecture lets packed examples attend to each other. "
                    f"Use --{flag} false."
                )
            if config.fast_paths and not config.attn_implementation:
                attend_by_example(model)
            if attends_by_example(model) and not keeps_examples_apart(model):
                model.set_attn_implementation("sdpa")
    if config.sequence_parallel_size > 1:
        with probing():
            check_sequences_can_split(model)
        attend_across_ranks(model, sequence_group(config))
    if config.gradient_checkpointing:
        enable = getattr(
            model, "activation_checkpointing_enable", model.gradient_checkpointing_enable
        )
        if config.activation_offloading and device.type not in ("cpu", "mps"):  # no separate RAM
            enable = partial(enable, offload=True)
        enable({"use_reentrant": False})  # reentrant gives no gradients if embeddings are frozen
    if config.fast_paths:
        with probing():
            skip_logits_if_possible(model, device)
        speed_up_lora(model)
        if device.type == "cpu":
            avoid_page_faults(model, config)
    if config.compile:  # the compiler fuses and recomputes activations by itself
        compile_blocks(model)
    elif config.fast_paths and not config.use_liger_kernel:
        recompute_activations(model, config.gradient_checkpointing)
    model.train()
    return reached


def _reduce_unused_experts(model: PreTrainedModel) -> None:
    """Make FSDP reduce unused experts too, since each rank's tokens go to different experts."""
    for block in blocks_of(model):
        if isinstance(block, FSDPModule) and has_single_experts(list(block.state_dict())):
            block.set_reduce_scatter_unused_params(True)


def ddp_options(
    model: PreTrainedModel, selection: Selection, config: Config, reached: list[nn.Parameter]
) -> DistributedDataParallelKwargs:
    has_gaps = may_leave_gradients_out(model, selection) or config.method in SKIP_MODULES
    has_gaps |= len(reached) < sum(parameter.requires_grad for parameter in model.parameters())
    return _DDPOptions(find_unused_parameters=has_gaps, gradient_as_bucket_view=True)


class _DDPOptions(DistributedDataParallelKwargs):
    def to_kwargs(self) -> dict[str, Any]:
        """Turn off the broadcast of buffers in each forward pass. Its name depends on torch."""
        names = inspect.signature(DistributedDataParallel).parameters
        name = "forward_sync_buffers" if "forward_sync_buffers" in names else "broadcast_buffers"
        return super().to_kwargs() | {name: False}


def loss_on_sample(model: PreTrainedModel, plan: Plan, step: int) -> torch.Tensor:
    """The loss on this rank's share of --gradient_batch_size sequences, for gradient inits."""
    config, job = plan.config, PartialState()
    if job.num_processes > 1 and has_single_experts(list(lora_layers(model))):
        raise UserError(
            "adapters on single experts cannot start from the gradient on several processes, "
            "since each uses different experts. Leave the experts out of --target_modules."
        )
    batch = plan.batch(step, job.process_index, job.num_processes, config.gradient_batch_size)
    seed_dropout(config.seed, step, job.process_index, "sample")
    with autocast(config, job.device):
        prediction = predict(model, batch.micro_batches[0])
    balancing = 0 if prediction.router_loss is None else prediction.router_loss * prediction.count
    return prediction.loss + balancing


def start_first_cycle(weights: ExactWeights, plan: Plan, step: int) -> None:
    """Initialise the first adapters by --lora_init, or by --restart_init if that is `random`."""
    config, model = plan.config, weights.model
    loss = partial(loss_on_sample, model, plan, step)

    def weight_of(layer: str) -> torch.Tensor:
        return weights.tensor(f"{layer}.weight", with_adapter=False)

    if config.lora_init == "random":
        start_cycle(model, weights.merge, config.restart_init, config.seed, step, loss)
    else:
        start_adapters(model, weights.merge, config.lora_init, weight_of, loss)
    model.zero_grad()


@explain_out_of_memory("training")
def try_largest_micro_batch(
    model: PreTrainedModel, selection: Selection, plan: Plan, phase: Phase
) -> None:
    """Run the largest micro-batch now, so that the run does not run out of memory hours later.

    It is skipped if sequences are about equally long. The micro-batch is made of repeated tokens,
    and runs while as much GPU memory is allocated as the optimizer's state will take.
    """
    config, job = plan.config, PartialState()
    longest = max(part.longest for part in plan.data.train_parts)
    if plan.data.usual_length > 0.9 * longest:
        return  # any step is about as large
    local_batch_size = config.local_batch_size(job.num_processes)
    max_sequences = min(config.per_device_train_batch_size, local_batch_size)
    shapes = {(micro_batch_size_for(longest, max_sequences, plan.max_tokens), longest)}
    if plan.max_tokens:
        shapes.add((max_sequences, min(longest, plan.max_tokens // max_sequences)))

    shards = job.num_processes if config.fsdp else 1
    size = optimizer_bytes(model, selection, config, phase.optim)
    frees_gradients = phase.optim == "stateless"
    if frees_gradients and any(batch_size < local_batch_size for batch_size, _ in shapes):
        size += 4 * count_trainable(model)  # the gradients that it sums over micro-batches
    if job.device.type == "cpu":  # memory that is never written would take no room
        size = 0
    room_for_optimizer = torch.empty(size // shards, dtype=torch.uint8, device=job.device)
    tokens = torch.from_numpy(plan.data.train[0].input_ids)
    for batch_size, length in sorted(shapes):
        ids = tokens[torch.arange(length) % len(tokens)].repeat(batch_size, 1)
        batch = plan.own_tokens({"input_ids": ids, "labels": ids}, job.process_index)
        with autocast(config, job.device):
            loss = predict(model, batch).loss
        with discarding_gradients(model) if frees_gradients else nullcontext():
            loss.backward()
    model.zero_grad()
    del room_for_optimizer
