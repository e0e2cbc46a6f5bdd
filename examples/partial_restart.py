"""Restart only the larger half of the rank components. The rest keep their optimizer state.

python examples/partial_restart.py [the flags of train_relora.py]
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # unless relora is installed

import train_relora
from relora.reset import reset_optimizer
from relora.restart import factors, lora_layers, merge_and_reinit, named_factors
from relora.run.checkpoint import TrainState
from relora.run.plan import Plan
from relora.sharded import whole


def restart_adapters(state: TrainState, plan: Plan, step: int) -> None:
    config, model = plan.config, state.weights.model
    components, masks = {}, {}
    for name, layer in lora_layers(model).items():
        a, b = map(whole, factors(layer))
        sizes = a.norm(dim=1) * b.norm(dim=0)
        chosen = torch.isin(torch.arange(len(a)), sizes.topk((len(a) + 1) // 2).indices.cpu())
        components[name] = chosen
        masks[f"{name}.A"], masks[f"{name}.B"] = chosen[:, None], chosen[None, :]
    merge_and_reinit(model, config.seed, step, state.weights.merge, components)
    mode, ratio = config.optimizer_reset, config.prune_ratio
    reset_optimizer(state.optimizer, named_factors(model), mode, ratio, config.seed, step, masks)


if __name__ == "__main__":
    train_relora.restart_adapters = restart_adapters
    train_relora.main()
