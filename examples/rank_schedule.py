"""Halve the rank at each restart, from --lora_r down to 1. Each cycle's scale is alpha / its rank.

python examples/rank_schedule.py [the flags of train_relora.py]
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # unless relora is installed

import train_relora
from relora.rank import lower_rank
from relora.restart import ADAPTER, lora_layers
from relora.run.checkpoint import TrainState
from relora.run.plan import Plan

usual_restart = train_relora.restart_adapters


def restart_adapters(state: TrainState, plan: Plan, step: int) -> None:
    config, model = plan.config, state.weights.model
    usual_restart(state, plan, step)
    rank = max(1, config.lora_r // 2 ** (state.progress.restarts + 1))
    lower_rank(model, state.optimizer, state.weights.merge, rank)
    if config.restart_init != "orthogonal":  # B is zero, so a new scale leaves the model as it is
        for layer in lora_layers(model).values():
            layer.scaling[ADAPTER] = config.lora_alpha / rank


if __name__ == "__main__":
    train_relora.restart_adapters = restart_adapters
    train_relora.main()
