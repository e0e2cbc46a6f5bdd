"""Alternatives to LoRA's default init, for the start of a run or of every cycle.

PiSSA, OLoRA, LoRA-GA and the orthogonal init start with a non-zero B @ A, and subtract it from the
weight. We record that subtraction as an extra merge of -B @ A, so that checkpoints and exports
still refer to the original base model.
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
    """Initialize a run's first adapters with PiSSA, OLoRA or LoRA-GA.

    `weight_of(name)` returns a layer's exact weight. `loss()` returns this process's loss on a
    sample of the data.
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
    """Apply --restart_init to the new random adapters, without changing the model's output."""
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

    B must be zero, so that the model's output does not change. `loss` is as in `start_adapters`.
    Embeddings, and layers that get no finite gradient, keep their random A.
    """
    layers = linear_lora_layers(model)
    starts = {layer: whole(factors(layer)[0]).float() for layer in layers.values()}
    found = visit_gradients(layers, loss, lambda layer, g: top_inputs(g, starts[layer]))
    for name, a in found.items():
        assign(factors(layers[name])[0], _from_rank_0(a))
    model.zero_grad()


def top_inputs(gradient: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    """Approximate the top right singular vectors by power iteration, far cheaper than an SVD."""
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
    """Run one backward pass, and return `visit(layer, gradient of its full weight)` by layer name.

    Each of those gradients is freed after its `visit`, so they are never all in memory.
    """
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
    """Broadcast rank 0's result, since an SVD or QR can differ on another node's hardware."""
    tensor = tensor.contiguous()
    if distributed.is_initialized():
        distributed.broadcast(tensor, 0)
    return tensor


class _Tap(torch.autograd.Function):
    """An identity whose backward pass hands the frozen weight's gradient to `receive`."""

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
