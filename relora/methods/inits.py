"""Adapters that start otherwise than at random: at the start of a run, or of every cycle.

PiSSA, OLoRA, LoRA-GA and the orthogonal init start with B @ A other than zero, and take that much
off the weight. Here that is one more cycle, of -B @ A, so that checkpoints and exports still refer
to the original base.
"""

from collections.abc import Callable

import torch
from peft.tuners.lora import LoraLayer

from relora.config import Config
from relora.gradient import align_with_gradient, linear_lora_layers, main_ranks, visit_gradients
from relora.methods.table import cycle_init
from relora.restart import ADAPTER, factors, is_transposed, lora_layers
from relora.seeds import generator_for
from relora.sharded import assign
from relora.weights.cycles import MergedCycles
from relora.weights.exact import ExactWeights

_Factors = tuple[torch.Tensor, torch.Tensor]
_LORA_GA_GAMMA = 16  # its authors' default; larger makes the first factors smaller


def start_first_cycle(
    weights: ExactWeights, config: Config, step: int, loss: Callable[[], torch.Tensor]
) -> None:
    """--lora_init decides how the first adapters start, or else --restart_init does."""
    start_adapters(weights, config.lora_init, loss)
    if config.lora_init == "random":
        start_cycle(weights, cycle_init(config), config.seed, step, loss)
    weights.model.zero_grad()


def start_adapters(weights: ExactWeights, init: str, loss: Callable[[], torch.Tensor]) -> None:
    """Turn randomly initialised adapters into `init`'s. `loss` is this rank's, on a sample."""
    layers = lora_layers(weights.model)

    def matrix(name: str) -> torch.Tensor:
        weight = weights.tensor(f"{name}.weight", with_adapter=False)
        return weight.T if is_transposed(layers[name]) else weight

    if init == "random":
        return
    linear = linear_lora_layers(weights.model)
    from_gradient = visit_gradients(linear, loss, _lora_ga) if init == "lora_ga" else {}
    for name, layer in linear.items():
        if init != "lora_ga":
            a, b = {"pissa": _pissa, "olora": _olora}[init](layer, matrix(name))
        elif name in from_gradient:
            a, b = from_gradient[name]
        else:
            continue  # no gradient reaches it
        _start_from(weights, name, a, b)


def start_cycle(
    weights: MergedCycles, init: str, seed: int, step: int, loss: Callable[[], torch.Tensor]
) -> None:
    """Turn a restart's random adapters into `init`'s. The model's function stays as it is."""
    if init == "gradient":
        align_with_gradient(weights.model, loss)
    elif init == "orthogonal":
        # With B at zero, A has no gradient. With neither at zero, a step moves 2 r directions.
        for name, layer in linear_lora_layers(weights.model).items():
            generator = generator_for("orthogonal", seed, step, name)
            a, b = (torch.empty(factor.shape) for factor in factors(layer))
            for factor in (a, b):
                torch.nn.init.orthogonal_(factor, generator=generator)
            _start_from(weights, name, a, b)
    elif init != "random":
        raise ValueError(f"unknown restart init {init!r}")


def _start_from(weights: MergedCycles, name: str, a: torch.Tensor, b: torch.Tensor) -> None:
    live_a, live_b = factors(weights.model.get_submodule(name))
    a, b = (main_ranks(factor.to(live_a.device)) for factor in (a, b))
    assign(live_a, a)
    assign(live_b, b)
    weights.merge(name, a.to(live_a.dtype), -b.to(live_b.dtype))


def _pissa(layer: LoraLayer, weight: torch.Tensor) -> _Factors:
    left, values, right = _top_directions(weight, layer.r[ADAPTER])
    roots = (values / layer.scaling[ADAPTER]).sqrt()
    return roots[:, None] * right, left * roots


def _olora(layer: LoraLayer, weight: torch.Tensor) -> _Factors:
    q, r = torch.linalg.qr(weight)
    return r[: layer.r[ADAPTER]], q[:, : layer.r[ADAPTER]]


def _lora_ga(layer: LoraLayer, gradient: torch.Tensor) -> _Factors:
    rank = layer.r[ADAPTER]
    left, _, right = _top_directions(gradient, 2 * rank)
    size = len(gradient) ** 0.25 / _LORA_GA_GAMMA**0.5
    return size * right[:rank], size * left[:, rank:]


def _top_directions(matrix: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    """A truncated SVD whose signs do not depend on rounding."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    left, values, right = left[:, :count], values[:count], right[:count]
    signs = right.gather(1, right.abs().argmax(1, keepdim=True)).sign()
    return left * signs.T, values, right * signs
