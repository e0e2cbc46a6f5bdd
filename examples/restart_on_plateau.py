"""Restart when the training loss has stopped falling, and not every --relora_steps steps.

python examples/restart_on_plateau.py [the flags of train_relora.py]

A cycle ends once the smoothed loss has had no new low for a quarter of --relora_steps.
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # unless relora is installed

import train_relora
from relora.run.checkpoint import TrainState
from relora.run.plan import Plan

SMOOTHING = 0.1  # the weight of the newest step in the moving average of the loss


def should_restart(state: TrainState, plan: Plan) -> bool:
    step, loss = state.progress.step, state.progress.loss  # the same on every process
    if loss is None:  # the step was skipped
        return False
    # Checkpoints hold `state.extra`, so a resumed run decides as an uninterrupted one would.
    first = torch.tensor([loss, loss, step], dtype=torch.float64)
    average, lowest, lowest_at = state.extra.get("plateau", first).tolist()
    average += SMOOTHING * (loss - average)
    is_warming_up = step <= state.progress.last_restart + plan.schedule.relora_warmup_steps
    if average < lowest or is_warming_up:
        lowest, lowest_at = average, step
    has_stalled = step - lowest_at >= (plan.config.relora_steps or 0) / 4
    if has_stalled:
        lowest, lowest_at = average, step
    state.extra["plateau"] = torch.tensor([average, lowest, lowest_at], dtype=torch.float64)
    return has_stalled


if __name__ == "__main__":
    train_relora.should_restart = should_restart
    train_relora.main()
