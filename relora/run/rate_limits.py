"""Lowers the default learning rates for a pretrained model that is sensitive to its weights.

Models of one width can differ tenfold in how much a step of a given size changes their loss. The
gradient on a few training sequences measures that, with no change to the weights.
"""

import dataclasses
import math

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import nn
from transformers import PreTrainedModel

from relora.config import Config
from relora.loss import autocast, predict
from relora.optim import adapter_parameters, embeddings_and_vectors
from relora.run.default_rates import rates_to_measure
from relora.run.model.sanity_check import discarding_gradients
from relora.run.plan import Phase, Plan
from relora.seeds import seed_dropout
from relora.sharded import whole
from relora.util.errors import explain_out_of_memory
from relora.util.terminal import say

_SEQUENCES, _LENGTH = 4, 128
# The most that a step at the peak rate may change the loss of such a sequence, to first order and
# in nats per token. Other optimizers take AdamW's row. See docs/reference/defaults.md.
_LIMITS = {
    "adamw": {"matrices": 2.0, "adapters": 1.0, "embeddings": 0.07},
    "stateless": {"matrices": 14.0, "adapters": 5.0, "embeddings": 0.2},
    "sgd": {"matrices": 3.0, "adapters": 0.15, "embeddings": 1.0},
}


@explain_out_of_memory("training")
def limit_default_rates(model: PreTrainedModel, plan: Plan, phase: Phase) -> Config:
    """`plan.config` with each default rate at most its limit. A rate that was given stays."""
    config, names = plan.config, rates_to_measure(plan.given)
    if not names:
        return config
    limits = _LIMITS.get(phase.optim, _LIMITS["adamw"])
    slopes = _loss_slopes(model, plan, phase.optim)
    highest = {
        kind: limits[kind] / slope if slope > 0 else math.inf for kind, slope in slopes.items()
    }
    if config.lora_init != "random":  # these start along directions in which the loss curves most
        highest["adapters"] /= 2
    highest = {kind: _two_digits(rate) for kind, rate in highest.items()}

    rates = {"learning_rate": min(config.learning_rate or 0, highest["matrices"])}
    if config.lora_learning_rate is None:  # the adapters, if any, take --learning_rate
        rates["learning_rate"] = min(rates["learning_rate"], highest["adapters"])
    elif phase.method.adapters:
        rates["lora_learning_rate"] = min(config.lora_learning_rate, highest["adapters"])
    else:  # a warm start, whose adapters do not exist yet
        share = rates["learning_rate"] / (config.learning_rate or 1)
        rates["lora_learning_rate"] = _two_digits(config.lora_learning_rate * share)
    if highest["embeddings"] < rates["learning_rate"]:
        rates["embedding_learning_rate"] = highest["embeddings"]

    rates = {name: rate for name, rate in rates.items() if name in names}
    (rates,) = broadcast_object_list([rates])  # other hardware may round differently
    if lowered := [f"--{n} {rate:g}" for n, rate in rates.items() if rate != getattr(config, n)]:
        say(f"lowered to suit the size of this model's gradients: {' '.join(lowered)}")
    return dataclasses.replace(config, **rates)


def _two_digits(rate: float) -> float:
    return float(f"{rate:.2g}")


def _loss_slopes(model: PreTrainedModel, plan: Plan, optim: str) -> dict[str, float]:
    """For each kind of parameter, the change in the loss divided by the step's learning rate."""
    kinds = dict.fromkeys(model.parameters(), "matrices")
    kinds |= dict.fromkeys(adapter_parameters(model), "adapters")
    kinds |= dict.fromkeys(embeddings_and_vectors(model), "embeddings")
    # Adam moves each entry by about the rate, so its slope is the gradient's L1 norm. SGD moves
    # each entry by the rate times its gradient, so its slope is the squared L2 norm.
    order = 2 if optim == "sgd" else 1
    samples = []
    for number in range(_SEQUENCES):
        slopes = dict.fromkeys(_LIMITS["adamw"], 0.0)
        for parameter, norm in _gradient_norms(model, plan, number, order).items():
            slopes[kinds[parameter]] += norm**order
        samples.append(list(slopes.values()))
    # A gradient that overflows in fp16 is left out.
    medians = torch.tensor(samples).nan_to_num(torch.nan, torch.nan).nanquantile(0.5, dim=0)
    return dict(zip(slopes, medians.tolist(), strict=True))


def _gradient_norms(
    model: PreTrainedModel, plan: Plan, number: int, order: int
) -> dict[nn.Parameter, float]:
    """Every process takes the same sequence, so the rates do not depend on how many there are."""
    config, train = plan.config, plan.data.train
    ids = torch.from_numpy(train[number * len(train) // _SEQUENCES].input_ids)[None, :_LENGTH]
    seed_dropout(number, "rates")

    def norm(gradient: torch.Tensor) -> torch.Tensor:
        return torch.linalg.vector_norm(gradient, order, dtype=torch.float32)

    # Compiling for this one shape would take longer than the pass.
    with torch.compiler.set_stance("force_eager"), discarding_gradients(model, norm) as norms:
        with autocast(config, PartialState().device):
            prediction = predict(model, {"input_ids": ids, "labels": ids})
        # The tokens' gradients add up like noise, so this is the mean loss of a full sequence.
        (prediction.loss / math.sqrt(prediction.count * _LENGTH)).backward()
    return {p: whole(norms[p]).item() for p in model.parameters() if p in norms}
