"""Train a causal language model with ReLoRA: high rank through low-rank updates.

accelerate launch train_relora.py                  # the demo
accelerate launch train_relora.py --config RECIPE [flags]
python train_relora.py --help

A step's batch, learning rate and random numbers depend on the seed and the step alone, which is
what makes a resume exact. docs/hacking.md shows how to change the method.
"""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from accelerate import Accelerator

from relora.inits import start_cycle
from relora.loss import autocast, predict
from relora.methods.tuners import is_adalora, orthogonality_penalty
from relora.optim import build_optimizer, set_learning_rate, trained_parameters
from relora.reset import reset_optimizer
from relora.restart import merge_and_reinit, named_factors
from relora.run import stopping
from relora.run.checkpoint import TrainState
from relora.run.cli import parse_config
from relora.run.distributed import accelerator_options, launched, set_up_process, sum_over_ranks
from relora.run.evaluation import held_out_losses
from relora.run.largest_pass import try_largest_pass
from relora.run.loading import load_weights
from relora.run.monitor import Monitor
from relora.run.plan import Phase, Plan
from relora.run.preparation import ddp_options, loss_on_sample, prepare_model, start_first_cycle
from relora.run.results import export, report_result
from relora.run.saving import Checkpoints
from relora.run.setup import evaluate_only, locked_folder, plan_run, print_plan
from relora.run.stopping import count_nonfinite
from relora.seeds import seed_dropout
from relora.util.errors import exit_on_user_error, explain_out_of_memory
from relora.weights.average import MovingAverage


def compute_losses(state: TrainState, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The terms of a micro-batch's training loss. They are added up, and each is logged.

    Each is a sum over the predicted tokens, so that no split of a step changes its gradient.
    """
    prediction = predict(state.model, batch, with_logits=False)
    losses = {"loss": prediction.loss}
    if prediction.router_loss is not None:
        losses["router_loss"] = prediction.router_loss * prediction.count
    if is_adalora(peft_model := state.weights.wrapper):
        losses["orthogonality_loss"] = orthogonality_penalty(peft_model) * prediction.count
    return losses


def restart_adapters(state: TrainState, plan: Plan, step: int) -> None:
    """W += s * B @ A, new adapters, and an optimizer that forgets the old ones.

    The third ingredient, the re-warmup, is part of the schedule.
    """
    config, model, seed = plan.config, state.weights.model, plan.config.seed
    merge_and_reinit(model, seed, step, merge=state.weights.merge)
    sample_loss = partial(loss_on_sample, model, plan, step)
    start_cycle(model, state.weights.merge, config.restart_init, seed, step, sample_loss)
    factors = named_factors(model)
    reset_optimizer(
        state.optimizer, factors, config.optimizer_reset, config.prune_ratio, seed, step
    )


def set_up_phase(
    phase: Phase, plan: Plan, checkpoints: Checkpoints, accelerator: Accelerator
) -> TrainState:
    """From the newest checkpoint, if any: the adapter phase loads the saved warm start."""
    config, is_resumed = plan.config, checkpoints.progress.step > phase.start
    weights, selection = load_weights(plan, phase, checkpoints.source, is_resumed, accelerator)
    model = weights.model
    unreached = prepare_model(model, plan, accelerator.device)
    if not is_resumed:
        start_first_cycle(weights, plan, phase.start)
    try_largest_pass(model, selection, plan)
    optimizer = build_optimizer(model, config, selection.projected)
    # On a CPU, Accelerate enables neither a scaler nor FSDP, so those and autocast are PyTorch's.
    scaler = torch.amp.GradScaler(accelerator.device.type, enabled=config.mixed_precision == "fp16")
    if not config.fsdp:  # which has sharded the model as it loaded
        accelerator.ddp_handler = ddp_options(model, selection, config, unreached)
        model = accelerator.prepare(model)
    state = TrainState(model, weights, optimizer, scaler, phase.start)
    if config.ema_decay and phase == plan.phases[-1]:
        steps = phase.end - phase.start
        state.average = MovingAverage(weights, config.ema_decay, config.ema_steps or 1, steps)
    checkpoints.restore(state, phase)
    return state


@explain_out_of_memory("training")
def train_phase(
    end: int,
    state: TrainState,
    plan: Plan,
    checkpoints: Checkpoints,
    accelerator: Accelerator,
    monitor: Monitor,
    stop: stopping.StopRequests,
) -> None:
    """Train up to step `end`. The warm start and every method use this one loop."""
    config, schedule, progress = plan.config, plan.schedule, checkpoints.progress
    model, optimizer, scaler = state.model, state.optimizer, state.scaler
    rank, world_size = accelerator.process_index, accelerator.num_processes

    def restart_if_due() -> None:
        if progress.step in schedule.restart_steps:
            with monitor.logging_restart(state.weights.model, progress.step):
                restart_adapters(state, plan, progress.step)
            progress.restarts += 1

    def evaluate_if_due() -> None:
        is_ranked = config.keep_best_checkpoint and schedule.is_due(
            progress.step, config.save_steps
        )
        if progress.step == 0 or schedule.is_due(progress.step, config.eval_steps) or is_ranked:
            stoppable = stopping.Stoppable(state.weights.model, stop)
            loss, by_source = held_out_losses(stoppable, plan, accelerator)
            progress.eval_loss = loss if math.isfinite(loss) else None
            monitor.log_evaluation(loss, by_source)

    if progress.restarts < schedule.restarts_done(progress.step):
        restart_if_due()  # a finished run that is extended owes the restart after its last step
    if progress.eval_loss is None:
        evaluate_if_due()  # the first evaluation, or one that a stop has cut short

    batch = plan.batch(progress.step, rank, world_size)
    for step in range(progress.step, end):
        began = time.perf_counter()
        lr = set_learning_rate(optimizer, schedule.lr_factor(step))

        losses: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(()))
        for number, micro_batch in enumerate(batch.micro_batches, 1):
            stop.check(number)  # nothing has changed yet, so a stop drops the step under way
            seed_dropout(config.seed, step, rank, number)
            with ExitStack() as until_backward:
                if number < len(batch.micro_batches):
                    until_backward.enter_context(accelerator.no_sync(model))
                with autocast(config, accelerator.device):
                    terms = compute_losses(state, micro_batch)
                # Ranks average their gradients, and these shares must add up.
                loss = torch.stack([*terms.values()]).sum() / batch.targets
                accelerator.backward(scaler.scale(loss * world_size))
            for name, term in terms.items():
                losses[name] = losses[name] + term.detach() / batch.targets

        scaler.unscale_(optimizer)
        max_norm = config.max_grad_norm or math.inf
        norm = accelerator.clip_grad_norm_(trained_parameters(optimizer), max_norm)
        # The next batch is made while the device works. Then comes the step's only wait for it.
        tokens, batch = batch.tokens, plan.batch(step + 1, rank, world_size)
        stops, grad_norm, *totals = sum_over_ranks(
            accelerator, len(stop.signals), norm * (rank == 0), *losses.values()
        )
        stop.share(stops)
        row = {"step": step + 1, **dict(zip(losses, totals, strict=True))}
        row |= {"lr": lr, "grad_norm": grad_norm}  # the gradients are there until zero_grad

        is_finite = math.isfinite(sum(totals) + grad_norm)
        if is_finite:
            optimizer.step()
            state.after_update(step)
        scaler.update()
        optimizer.zero_grad()
        progress.step, progress.tokens = step + 1, progress.tokens + tokens
        progress.eval_loss = None
        count_nonfinite(progress, sum(totals), grad_norm, scaler)

        restart_if_due()

        monitor.count_step(time.perf_counter() - began)
        if schedule.is_due(progress.step, config.logging_steps) or not is_finite:
            monitor.log_step(row, state.weights.model, skipped=not is_finite)
        evaluate_if_due()
        if progress.step == config.warm_start_steps:
            checkpoints.save(state, as_warm_start=True)
        if progress.nonfinite_steps >= config.max_nonfinite_steps:
            checkpoints.save(state)
            stopping.exit_after_skipped_steps(progress, accelerator)
        if schedule.is_due(progress.step, config.save_steps):
            checkpoints.save(state)
            checkpoints.retire()


def save_unsaved_steps(state: TrainState, plan: Plan, checkpoints: Checkpoints) -> None:
    step, newest = checkpoints.progress.step, checkpoints.newest
    if step > (newest.manifest.step if newest else 0):
        checkpoints.save(state, as_warm_start=step == plan.config.warm_start_steps)
        checkpoints.retire()


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error(), ExitStack() as cleanup:
        config = cleanup.enter_context(launched(parse_config(argv)))
        accelerator = Accelerator(**accelerator_options(config))
        config = set_up_process(config, accelerator)
        if config.dry_run:
            return print_plan(config, accelerator)
        if config.eval_only:
            return evaluate_only(config, accelerator)

        cleanup.enter_context(locked_folder(config, accelerator))
        plan, checkpoints = plan_run(config, accelerator)  # checks, data, where to go on from
        if checkpoints.run_is_finished():
            return report_result(plan, accelerator, is_new=False)

        monitor = None
        for phase in plan.phases_left(checkpoints.progress.step):  # warm start, then adapters
            state = set_up_phase(phase, plan, checkpoints, accelerator)
            if monitor is None:  # the folder changes only once a model has loaded
                checkpoints.prepare_folder()
                monitor = cleanup.enter_context(Monitor(plan, checkpoints.progress, accelerator))
                stop = cleanup.enter_context(stopping.stop_requests(accelerator))
            try:
                train_phase(phase.end, state, plan, checkpoints, accelerator, monitor, stop)
            except stopping.Stopped:
                save_unsaved_steps(state, plan, checkpoints)
                stop.exit(checkpoints.progress.step)
            if phase == plan.phases[-1]:
                export(state, plan, checkpoints, accelerator, monitor)
            del state
            accelerator.free_memory()  # before the next model loads
        report_result(plan, accelerator)


if __name__ == "__main__":
    main()
