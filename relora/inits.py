"""Adapters that start otherwise than at random: at the start of a run, or of every cycle.

PiSSA, OLoRA, LoRA-GA and the orthogonal init start with B @ A other than zero, and take that much
off the weight. Here that is one more cycle, of -B @ A, so that checkpoints and exports still refer
to the original base.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from peft.tuners.lora import LoraLayer
from torch import distributed, nn

from relora.formats.factors import orthonormal
from relora.restart import ADAPTER, Merge, adapter_name, factors, is_transposed, lora_layers
from relora.seeds import generator_for
from relora.sharded import assign, whole

Loss = Callable[[], torch.Tensor]
_Factors = tuple[torch.Tensor, torch.Tensor]
_LORA_GA_GAMMA = 16  # its authors' default; larger makes the first factors smaller


def start_adapters(
    model: nn.Module, merge: Merge, init: str, weight_of: Callable[[str], torch.Tensor], loss: Loss
) -> None:
    """Turn a run's first adapters into PiSSA's, OLoRA's or LoRA-GA's.

    `weight_of` gives a layer's exact weight, and `loss` is this rank's on a sample of the data.
    """
    linear = linear_lora_layers(model)
    from_gradient = visit_gradients(linear, loss, _lora_ga) if init == "lora_ga" else {}
    for name, layer in linear.items():
        if init != "lora_ga":
            weight = weight_of(name).T if is_transposed(layer) else weight_of(name)
            a, b = _pissa(layer, weight) if init == "pissa" else _olora(layer, weight)
        elif name in from_gradient:
            a, b = from_gradient[name]
        else:
            continue  # no gradient reaches it
        _start_from(model, merge, name, a, b)


def start_cycle(
    model: nn.Module, merge: Merge, init: str, seed: int, step: int, loss: Loss
) -> None:
    """Turn a restart's random adapters into `init`'s. The model's function stays as it is."""
    if init == "gradient":
        align_with_gradient(model, loss)
    elif init == "orthogonal":
        # With B at zero, A has no gradient. With neither at zero, a step moves 2 r directions.
        for name, layer in linear_lora_layers(model).items():
            generator = generator_for("orthogonal", seed, step, name)
            a, b = (torch.empty(factor.shape) for factor in factors(layer))
            for factor in (a, b):
                torch.nn.init.orthogonal_(factor, generator=generator)
            _start_from(model, merge, name, a, b)
    elif init != "random":
        raise ValueError(f"unknown restart init {init!r}")


def _start_from(
    model: nn.Module, merge: Merge, name: str, a: torch.Tensor, b: torch.Tensor
) -> None:
    live_a, live_b = factors(model.get_submodule(name))
    a, b = (_from_rank_0(factor.to(live_a.device)) for factor in (a, b))
    assign(live_a, a)
    assign(live_b, b)
    merge(name, a.to(live_a.dtype), -b.to(live_b.dtype))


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


_Result = TypeVar("_Result")
_POWER_ITERATIONS = 4


def align_with_gradient(model: nn.Module, loss: Loss) -> None:
    """Replace each random A by the top right singular vectors of its layer's gradient.

    B must be zero, so the model's function stays as it is. `loss` is this rank's, on a sample.
    Embeddings, and layers that get no finite gradient, keep their random A.
    """
    layers = linear_lora_layers(model)
    starts = {layer: whole(factors(layer)[0]).float() for layer in layers.values()}
    found = visit_gradients(layers, loss, lambda layer, g: top_inputs(g, starts[layer]))
    for name, a in found.items():
        assign(factors(layers[name])[0], _from_rank_0(a))
    model.zero_grad()


def top_inputs(gradient: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    """Orthonormal rows, by power iteration from `start`: far cheaper than a whole SVD."""
    basis = start[: min(gradient.shape)].T
    for _ in range(_POWER_ITERATIONS):
        basis = orthonormal(gradient.T @ orthonormal(gradient @ basis))
    rows = torch.cat([basis.T, start[len(basis.T) :]])  # a rank may exceed the layer's sides
    return torch.where(rows.isfinite().all(), rows, start)


def linear_lora_layers(model: nn.Module) -> dict[str, LoraLayer]:
    layers = lora_layers(model).items()
    linear = {n: m for n, m in layers if adapter_name(m) in m.lora_A and factors(m)[0].ndim == 2}
    return {name: layer for name, layer in linear.items() if not hasattr(layer, "experts")}


def visit_gradients(
    layers: dict[str, LoraLayer],
    loss: Loss,
    visit: Callable[[LoraLayer, torch.Tensor], _Result],
) -> dict[str, _Result]:
    """One backward pass, in which each layer's dense gradient exists only during its `visit`."""
    found = {}

    def tap(name: str, layer: LoraLayer) -> Any:
        def receive(gradient: torch.Tensor) -> None:
            if distributed.is_initialized():
                distributed.all_reduce(gradient)
            found[name] = visit(layer, gradient)

        return layer.register_forward_hook(lambda _, args, out: _Tap.apply(out, args[0], receive))

    hooks = [tap(name, layer) for name, layer in layers.items()]
    with torch.compiler.set_stance("force_eager"):  # compiled code would not see the new hooks
        loss().backward()
    for hook in hooks:
        hook.remove()
    return found


def _from_rank_0(tensor: torch.Tensor) -> torch.Tensor:
    """A decomposition may come out otherwise on another node's hardware."""
    tensor = tensor.contiguous()
    if distributed.is_initialized():
        distributed.broadcast(tensor, 0)
    return tensor


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, x: torch.Tensor, receive: Callable) -> torch.Tensor:
        ctx.save_for_backward(x)
        ctx.receive = receive
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (x,) = ctx.saved_tensors
        ctx.receive(gradient.flatten(0, -2).T.float() @ x.flatten(0, -2).float())
        return gradient, None, None
