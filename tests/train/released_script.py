"""Train a causal language model with ReLoRA: high rank through low-rank updates.

accelerate launch train_relora.py                  # the demo
accelerate launch train_relora.py --config RECIPE [flags]
python train_relora.py --help
"""

import gc
import math
from collections.abc import Sequence

import torch

from relora.cli import parse_config
from relora.distributed import sync_gradients
from relora.errors import exit_on_user_error
from relora.optim import clip_gradients, set_learning_rate
from relora.reset import reset_optimizer
from relora.restart import merge_and_reinit, named_factors
from relora.run.chores import Run
from relora.run.learner import Learner
from relora.run.session import finish, open_run
from relora.seeds import seed_dropout


def train(run: Run, learner: Learner, end: int) -> None:
    """Train up to step `end`. The warm start and every method use this one loop.

    A step's batch, learning rate and random numbers depend on the seed and the step alone,
    which is what makes a resume exact.
    """
    config, schedule = run.config, run.plan.schedule
    loss_of, optimizer, scaler = learner.parallel_loss_of, learner.optimizer, learner.scaler
    rank, world_size = run.accelerator.process_index, run.accelerator.num_processes

    if run.state.restarts < schedule.restarts_done(run.state.step):
        restart(run, learner, run.state.step)  # a finished run grows from the end of a cycle

    for step in range(run.state.step, end):
        lr = set_learning_rate(optimizer, schedule.lr_factor(step))

        batch = run.batch(step)
        loss = torch.zeros((), device=run.accelerator.device)
        for number, micro_batch in enumerate(batch.micro_batches, 1):
            seed_dropout(config.seed, step, rank, number)
            with sync_gradients(loss_of, number == len(batch.micro_batches)):
                share = loss_of(**micro_batch) / batch.targets
                scaler.scale(share * world_size).backward()  # ranks average; the shares must add
            loss += share.detach()

        scaler.unscale_(optimizer)
        step_loss, grad_norm = run.agree_on(loss, clip_gradients(optimizer, config.max_grad_norm))
        if math.isfinite(step_loss + grad_norm):
            optimizer.step()
            learner.after_update(step)
        scaler.update()
        optimizer.zero_grad()

        if step + 1 in schedule.restart_steps:
            restart(run, learner, step + 1)

        run.record(learner, batch, step_loss, grad_norm, lr)
        if run.evaluation_is_due():
            run.evaluate(learner)
        if run.save_is_due():
            run.save(learner)


def restart(run: Run, learner: Learner, step: int) -> None:
    """W += s * B @ A, new adapters, and an optimizer that forgets the old ones.

    The third ingredient, the learning rate's dip, is part of the schedule.
    """
    config = run.config
    with run.restarting(learner, step):
        merge_and_reinit(learner.model, config.seed, step, merge=learner.weights.merge)
        learner.apply_restart_init(step)  # nothing, for the paper's random restarts
        reset_optimizer(
            learner.optimizer,
            named_factors(learner.model),
            config.optimizer_reset,
            config.prune_ratio,
            config.seed,
            step,
        )


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error(), open_run(parse_config(argv)) as run:
        if run is None:  # --dry_run or --eval_only
            return
        *warm_starts, main_phase = run.plan.phases
        for phase in warm_starts:
            if run.state.step < phase.end:
                train(run, run.start_phase(phase), phase.end)
                gc.collect()  # frees the full-rank optimizer before the next model loads
        learner = run.start_phase(main_phase)
        train(run, learner, main_phase.end)
        finish(run, learner)


if __name__ == "__main__":
    main()
