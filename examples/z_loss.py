"""A second loss term: the z-loss, which keeps the softmax's normaliser near 1.

python examples/z_loss.py [the flags of train_relora.py]
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # unless relora is installed

import train_relora
from relora.loss import predict
from relora.methods.tuners import is_adalora, orthogonality_penalty
from relora.run.checkpoint import TrainState

WEIGHT = 1e-2


def compute_losses(state: TrainState, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    prediction = predict(state.model, batch, with_logits=True)
    assert prediction.logits is not None
    # Sum over the tokens, like the main loss. It is logged as z_loss, and not used in evaluation.
    z_loss = WEIGHT * prediction.logits.logsumexp(-1).square().sum()
    losses = {"loss": prediction.loss, "z_loss": z_loss}
    if prediction.router_loss is not None:
        losses["router_loss"] = prediction.router_loss * prediction.count
    if is_adalora(peft_model := state.weights.wrapper):
        losses["orthogonality_loss"] = orthogonality_penalty(peft_model) * prediction.count
    return losses


if __name__ == "__main__":
    train_relora.compute_losses = compute_losses
    train_relora.main()
