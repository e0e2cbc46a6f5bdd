"""Train a causal language model with ReLoRA: high rank through low-rank updates.

accelerate launch train_relora.py                  # the demo
accelerate launch train_relora.py --config RECIPE [flags]
python train_relora.py --help

A step's batch, learning rate and random numbers depend only on the seed and the step number, so a
resumed run is exact. docs/hacking.md shows how to change the method.
"""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from accelerate import Accelerator

from relora.distributed import processes
from relora.inits import start_cycle
from relora.loss import autocast, predict
from relora.methods.tuners import is_adalora, orthogonality_penalty
from relora.optim import build_optimizer, clip_gradients, set_learning_rate
from relora.optimizers.stateless import Stateless
from relora.rank import refusing_new_factors, used_entries
from relora.reset import reset_optimizer
from relora.restart import merge_and_reinit, named_factors
from relora.run.checkpoint import stopping
from relora.run.checkpoint.progress import Progress
from relora.run.checkpoint.save import OutputFolder
from relora.run.checkpoint.state import TrainState, restore_training_state
from relora.run.cli.parse import parse_config
from relora.run.cli.validate import check_options
from relora.run.commands.eval_only import evaluate_only
from relora.run.commands.start import locked_folder, plan_run, print_plan
from relora.run.export.final import export
from relora.run.export.report import report_result
from relora.run.metrics.evaluate import evaluate
from relora.run.metrics.logger import Monitor
from relora.run.model import prepare
from relora.run.model.load import free_device_memory, load_weights
from relora.run.plan import Phase, Plan
from relora.run.rate_limits import limit_default_rates
from relora.seeds import seed_dropout
from relora.util.errors import exit_on_user_error, explain_out_of_memory
from relora.weights.average import MovingAverage


def compute_losses(state: TrainState, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the named terms of a micro-batch's loss. The loop adds them up and logs each one.

    Each term is summed over the predicted tokens, so the micro-batch size cannot skew the gradient.
    """
    prediction = predict(state.model, batch, with_logits=False)
    losses = {"loss": prediction.loss}
    if prediction.router_loss is not None:
        losses["router_loss"] = prediction.router_loss * prediction.count
    if is_adalora(peft_model := state.weights.wrapper):
        losses["orthogonality_loss"] = orthogonality_penalty(peft_model) * prediction.count
    return losses


def should_restart(state: TrainState, plan: Plan) -> bool:
    """Called after each adapter step but the last. All processes must return the same answer."""
    return state.progress.step in plan.schedule.restart_steps


def restart_adapters(state: TrainState, plan: Plan, step: int) -> None:
    """Merge the adapters (W += scale * B @ A), reinitialize them and reset their optimizer state.

    The learning rate's re-warmup after a restart is in relora/schedule.py.
    """
    config, model, seed = plan.config, state.weights.model, plan.config.seed
    old_factors = merge_and_reinit(model, seed, step, merge=state.weights.merge)
    sample_loss = partial(prepare.loss_on_sample, model, plan, step)
    start_cycle(model, state.weights.merge, config.restart_init, seed, step, sample_loss)
    factors, masks = named_factors(model), used_entries(old_factors)
    reset_optimizer(
        state.optimizer, factors, config.optimizer_reset, config.prune_ratio, seed, step, masks
    )


def set_up_phase(
    phase: Phase, plan: Plan, progress: Progress, accelerator: Accelerator
) -> TrainState:
    """Build a phase's model and optimizer, from the newest checkpoint (such as the warm start)."""
    config, is_resumed = plan.config, progress.step > phase.start
    source = plan.weights_at(progress.checkpoint)
    weights, selection = load_weights(plan, phase, source, is_resumed, accelerator)
    model = weights.model
    reached = prepare.prepare_model(model, plan, accelerator.device)
    if not is_resumed:
        prepare.start_first_cycle(weights, plan, phase.start)
    prepare.try_largest_micro_batch(model, selection, plan, phase)
    if progress.step == plan.steps_done:  # later phases reuse the first phase's learning rates
        config = limit_default_rates(model, plan, phase)
    optimizer = build_optimizer(model, config, phase.optim, selection.projected)
    # We use PyTorch's own scaler, autocast and FSDP: Accelerate enables no scaler or FSDP on a CPU.
    scaler = torch.amp.GradScaler(accelerator.device.type, enabled=config.mixed_precision == "fp16")
    if isinstance(optimizer, Stateless):  # it averages the gradients itself, in place of DDP
        optimizer.gradient_order = reached
    elif not config.fsdp:  # with FSDP, load_weights has already sharded the model
        accelerator.ddp_handler = prepare.ddp_options(model, selection, config, reached)
        model = accelerator.prepare(model)
    state = TrainState(model, weights, optimizer, scaler, config, progress, phase.start)
    if config.ema_decay and phase == plan.phases[-1]:
        steps = phase.end - phase.start
        state.average = MovingAverage(weights, config.ema_decay, config.ema_steps or 1, steps)
    if progress.checkpoint:
        restore_training_state(state, progress.checkpoint, phase)
    return state


@explain_out_of_memory("training")
def train_phase(
    end: int,
    state: TrainState,
    plan: Plan,
    folder: OutputFolder,
    accelerator: Accelerator,
    monitor: Monitor,
    stop: stopping.StopRequests,
) -> None:
    """Train up to step `end`. The warm start and every method use this one loop."""
    config, schedule, model = plan.config, plan.schedule, state.weights.model
    optimizer, scaler, progress = state.optimizer, state.scaler, state.progress
    rank, world_size = accelerator.process_index, accelerator.num_processes

    def restart_if_due() -> None:
        is_between_steps = config.warm_start_steps < progress.step < schedule.max_steps
        if plan.phases[-1].method.restarts and is_between_steps and should_restart(state, plan):
            with monitor.logging_restart(model, progress), refusing_new_factors(model):
                restart_adapters(state, plan, progress.step)
            progress.restarts, progress.last_restart = progress.restarts + 1, progress.step

    def evaluate_if_due() -> None:
        if progress.step not in progress.evaluations and plan.evaluates_at(progress.step):
            evaluation = evaluate(model, plan, accelerator, progress.step, stop)
            monitor.log_evaluation(evaluation, progress)

    if progress.step == plan.saved_max_steps:  # if --max_steps was raised, do the skipped restart
        restart_if_due()
    evaluate_if_due()  # at step 0, or if a stop signal interrupted this step's evaluation

    batch = plan.batch(progress.step, rank, world_size)
    while progress.step < end and not progress.has_ended(config):  # by early stopping
        step, began = progress.step, time.perf_counter()
        lr = set_learning_rate(optimizer, schedule.lr_factor(step, progress.last_restart))

        losses: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(()))
        for number, micro_batch in enumerate(batch.micro_batches, 1):
            stop.check(number)  # a stop signal drops this step, which has changed no weight yet
            seed_dropout(config.seed, step, rank // config.tensor_parallel_size, number)
            with state.accumulating(accelerator, is_last=number == len(batch.micro_batches)):
                with autocast(config, accelerator.device):
                    terms = compute_losses(state, micro_batch)
                loss = torch.stack([*terms.values()]).sum() / batch.targets
                # DDP averages the ranks' gradients, and the step needs their sum.
                accelerator.backward(scaler.scale(loss * world_size))
            for name, term in terms.items():
                losses[name] = losses[name] + term.detach() / batch.targets
            del terms, term, loss  # their graph would fragment a CPU's heap in the next pass

        scaler.unscale_(optimizer)
        norm = clip_gradients(optimizer, config.max_grad_norm)
        progress.tokens += batch.tokens
        # Build the next batch while the GPU is busy. sum_over_ranks is the step's only GPU sync.
        batch = plan.batch(step + 1, rank, world_size)
        signals, grad_norm, *totals = processes.sum_over_ranks(
            accelerator, len(stop.signals), norm if rank == 0 else 0.0, *losses.values()
        )
        stop.share(signals)
        row = {"step": step + 1, **dict(zip(losses, totals, strict=True))}
        row |= {"lr": lr, "grad_norm": grad_norm}  # the gradients are there until zero_grad

        is_finite = math.isfinite(sum(totals) + grad_norm)
        if is_finite:
            optimizer.step()
            state.after_update(step)
        scaler.update()
        optimizer.zero_grad()
        progress.step, progress.eval_loss = step + 1, None
        progress.loss = row["loss"] if is_finite else None
        stopping.count_bad_step(state, sum(totals), grad_norm)

        restart_if_due()

        monitor.count_step(time.perf_counter() - began)
        is_bad_step = progress.nonfinite_steps or not is_finite
        if schedule.is_due(progress.step, config.logging_steps) or is_bad_step:
            monitor.log_step(row, progress, model, skipped=not is_finite)
        evaluate_if_due()
        if progress.step == config.warm_start_steps:
            progress.checkpoint = folder.save(state, as_warm_start=True)
        has_diverged = progress.nonfinite_steps >= config.max_nonfinite_steps
        if folder.needs_checkpoint(progress) or has_diverged:
            progress.checkpoint = folder.save(state)
        if has_diverged:
            stopping.exit_after_bad_steps(state, accelerator)


def train(plan: Plan, progress: Progress, folder: OutputFolder, accelerator: Accelerator) -> Plan:
    """Run the phases that are left, and export the result. Returns the plan that was followed."""
    with ExitStack() as cleanup:
        monitor = None
        for phase in plan.phases_left(progress.step):  # the warm start, then the adapters
            state = set_up_phase(phase, plan, progress, accelerator)
            if monitor is None:  # write to the output folder only after a model has loaded
                plan = folder.prepare(state.config)  # state.config has the final learning rates
                monitor = cleanup.enter_context(Monitor(plan, progress, folder.run_id, accelerator))
                stop = cleanup.enter_context(stopping.stop_requests(accelerator))
                cleanup.enter_context(stop.exiting(progress))
            with folder.saving_if_stopped(state):
                train_phase(phase.end, state, plan, folder, accelerator, monitor, stop)
            if progress.has_ended(plan.config):
                if best := folder.better_step(progress):  # by --load_best_model_at_end
                    del state
                    free_device_memory(accelerator)
                    state = set_up_phase(*best, accelerator)
                export(state, progress, plan, folder, accelerator, monitor, stop)
                break
            del state
            free_device_memory(accelerator)
    return plan


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error(), ExitStack() as cleanup:
        given = parse_config(argv)  # as the user gave them; plan.config adds computed defaults
        check_options(given)
        cleanup.enter_context(processes.launched(given))
        accelerator = Accelerator(**processes.accelerator_options(given))
        processes.set_up_process(given, accelerator)
        if given.dry_run:
            return print_plan(given, accelerator)
        if given.eval_only:
            return evaluate_only(given, accelerator)

        cleanup.enter_context(locked_folder(given, accelerator))
        plan, folder = plan_run(given, accelerator)  # tokenize the data, find any checkpoint
        progress = Progress.at(folder.identity, plan.checkpoint)
        is_new = not folder.is_finished(progress)
        plan = train(plan, progress, folder, accelerator) if is_new else plan
        report_result(plan, accelerator, is_new)


if __name__ == "__main__":
    main()
