"""The model and the optimizer of one phase."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from accelerate import Accelerator
from torch import nn
from transformers import PreTrainedModel

from relora.data.batches import check_examples_are_isolated, eval_batches, step_batch
from relora.distributed import replicate
from relora.errors import UserError, explain_out_of_memory
from relora.fast.activations import recompute_activations
from relora.fast.cpu import reuse_freed_memory
from relora.fast.head import head_gives_the_logits
from relora.fast.lora import speed_up_lora
from relora.loss import SummedLoss, mean_loss
from relora.methods.inits import start_adapters, start_cycle
from relora.methods.table import cycle_init, ignored_options
from relora.methods.targets import has_single_experts, may_leave_gradients_out
from relora.methods.tuners import is_adalora, orthogonality_penalty
from relora.model import blocks_of
from relora.optim import build_optimizer
from relora.run.loading import load_weights
from relora.run.plan import Phase, Plan
from relora.saved import SavedModel
from relora.seeds import seed_dropout
from relora.weights.average import MovingAverage
from relora.weights.exact import ExactWeights


@dataclass
class Learner:
    model: PreTrainedModel  # with its PEFT layers
    weights: ExactWeights
    loss_of: SummedLoss
    parallel_loss_of: nn.Module  # the same under DDP, which averages gradients over the ranks
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    average: MovingAverage | None
    first_step: int
    apply_restart_init: Callable[[int], None]  # to the new adapters, after this many steps

    def after_update(self, step: int) -> None:
        """What follows the optimizer's step while the gradients are still there."""
        if (wrapper := self.weights.wrapper) and is_adalora(wrapper):
            wrapper.base_model.update_and_allocate(step - self.first_step)
        if self.average:
            self.average.update(step + 1 - self.first_step)


def build_learner(
    plan: Plan, phase: Phase, source: SavedModel | None, step: int, accelerator: Accelerator
) -> Learner:
    config, resuming = plan.config, step > phase.start
    weights, selection = load_weights(plan, phase, source, resuming, accelerator)
    model, wrapper = weights.model, weights.wrapper
    loss_of = prepare_loss(plan, model, accelerator)
    if is_adalora(wrapper):
        loss_of.penalty = lambda: orthogonality_penalty(wrapper)
    needs_gradient = "gradient_batch_size" not in ignored_options(config)
    if needs_gradient and accelerator.num_processes > 1 and has_single_experts(selection.adapted):
        raise UserError(
            "adapters on single experts cannot start from the gradient on several processes, "
            "since each reaches other experts. Leave the experts out of --target_modules."
        )
    sample_loss = partial(_sample_loss, plan, loss_of, accelerator)

    def apply_restart_init(step: int) -> None:
        start_cycle(weights, cycle_init(config), config.seed, step, lambda: sample_loss(step))

    if not resuming:
        start_adapters(weights, config.lora_init, lambda: sample_loss(step))
        if config.lora_init == "random":
            apply_restart_init(step)
        model.zero_grad()
    is_averaged = config.ema_decay and phase == plan.phases[-1]
    has_gaps = may_leave_gradients_out(model, selection) or config.method in ("loha", "lokr")
    return Learner(
        model,
        weights,
        loss_of,
        loss_of if config.fsdp else replicate(loss_of, accelerator, has_gaps),
        build_optimizer(model, config, selection.projected),
        torch.amp.GradScaler(accelerator.device.type, enabled=config.mixed_precision == "fp16"),
        MovingAverage(weights, config.ema_decay) if config.ema_decay and is_averaged else None,
        phase.start,
        apply_restart_init,
    )


def prepare_loss(plan: Plan, model: PreTrainedModel, accelerator: Accelerator) -> SummedLoss:
    config = plan.config
    if plan.data.packs_examples:
        check_examples_are_isolated(model)
    if config.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise UserError(f"{type(model).__name__} does not support --gradient_checkpointing.")
        enable = getattr(
            model, "activation_checkpointing_enable", model.gradient_checkpointing_enable
        )
        enable({"use_reentrant": False})  # the other form loses gradients behind frozen embeddings
    chunked = config.fast_paths and head_gives_the_logits(model, accelerator.device)
    if config.fast_paths:
        speed_up_lora(model)
        if accelerator.device.type == "cpu" and not config.fsdp:
            reuse_freed_memory()
    if config.compile:  # the compiler fuses and recomputes activations by itself
        for block in blocks_of(model):
            block.compile()
    elif config.fast_paths:
        recompute_activations(model, config.gradient_checkpointing)
    return SummedLoss(model, config.mixed_precision, accelerator.device, chunked).train()


def _sample_loss(
    plan: Plan, loss_of: SummedLoss, accelerator: Accelerator, step: int
) -> torch.Tensor:
    """This rank's share of --gradient_batch_size rows, in one pass."""
    config = plan.config
    batch = step_batch(
        plan.data.train,
        step,
        seed=config.seed,
        batch_size=config.gradient_batch_size,
        micro_batch_size=config.gradient_batch_size,
        rank=accelerator.process_index,
        world_size=accelerator.num_processes,
    )
    seed_dropout(config.seed, step, accelerator.process_index, "sample")
    return loss_of(**batch.micro_batches[0])


@explain_out_of_memory("evaluating")
def held_out_loss(
    plan: Plan, loss_of: SummedLoss, accelerator: Accelerator, max_batches: int | None = None
) -> float:
    batches = eval_batches(
        plan.data.eval,
        micro_batch_size=plan.config.per_device_train_batch_size,
        rank=accelerator.process_index,
        world_size=accelerator.num_processes,
    )
    return mean_loss(loss_of, itertools.islice(batches, max_batches), accelerator)
