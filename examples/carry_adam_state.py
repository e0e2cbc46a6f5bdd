"""In place of the reset, carry AdamW's state into the new adapters' subspace.

python examples/carry_adam_state.py [the flags of train_relora.py]
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # unless relora is installed

import train_relora
from relora.restart import factors, lora_layers, merge_and_reinit
from relora.run.checkpoint import TrainState
from relora.run.plan import Plan
from relora.sharded import local, whole


def restart_adapters(state: TrainState, plan: Plan, step: int) -> None:
    model = state.weights.model
    old = merge_and_reinit(model, plan.config.seed, step, merge=state.weights.merge)
    for name, layer in lora_layers(model).items():
        a, b = factors(layer)
        of_a, of_b = state.optimizer.state[a], state.optimizer.state[b]
        # With G the dense gradient, B's is G @ A.T: so undo the old A, and apply the new one.
        momentum, variance = local(of_b["exp_avg"]), local(of_b["exp_avg_sq"])
        momentum.copy_(momentum @ torch.linalg.pinv(old[f"{name}.A"]).T @ whole(a).T)
        # The new components are random, so each can expect the old ones' mean.
        variance.copy_(variance.mean(1, keepdim=True))
        of_a["exp_avg"].zero_()  # A's gradient is B.T @ G, and B is now zero


if __name__ == "__main__":
    train_relora.restart_adapters = restart_adapters
    train_relora.main()
