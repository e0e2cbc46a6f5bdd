"""Gradient-aligned adapters: A spans the inputs along which the dense gradient is largest."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from peft.tuners.lora import LoraLayer
from torch import distributed, nn

from relora.restart import adapter_name, factors, lora_layers
from relora.sharded import assign, whole
from relora.weights.experts import StackLora

_Result = TypeVar("_Result")
_POWER_ITERATIONS = 4


def align_with_gradient(model: nn.Module, loss: Callable[[], torch.Tensor]) -> None:
    """Replace each random A by the top right singular vectors of its layer's gradient.

    B must be zero, so the model's function stays as it is. `loss` is this rank's, on a sample.
    Embeddings, and layers that get no finite gradient, keep their random A.
    """
    layers = linear_lora_layers(model)
    starts = {layer: whole(factors(layer)[0]).float() for layer in layers.values()}
    found = visit_gradients(layers, loss, lambda layer, g: top_inputs(g, starts[layer]))
    for name, a in found.items():
        assign(factors(layers[name])[0], main_ranks(a))
    model.zero_grad()


def top_inputs(gradient: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    """Orthonormal rows, by power iteration from `start`: far cheaper than a whole SVD."""
    basis = start[: min(gradient.shape)].T
    for _ in range(_POWER_ITERATIONS):
        basis = _orthonormal(gradient.T @ _orthonormal(gradient @ basis))
    rows = torch.cat([basis.T, start[len(basis.T) :]])  # a rank may exceed the layer's sides
    return torch.where(rows.isfinite().all(), rows, start)


def linear_lora_layers(model: nn.Module) -> dict[str, LoraLayer]:
    layers = lora_layers(model).items()
    linear = {n: m for n, m in layers if adapter_name(m) in m.lora_A and factors(m)[0].ndim == 2}
    return {name: layer for name, layer in linear.items() if not isinstance(layer, StackLora)}


def visit_gradients(
    layers: dict[str, LoraLayer],
    loss: Callable[[], torch.Tensor],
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


def main_ranks(tensor: torch.Tensor) -> torch.Tensor:
    """A decomposition may come out otherwise on another node's hardware."""
    tensor = tensor.contiguous()
    if distributed.is_initialized():
        distributed.broadcast(tensor, 0)
    return tensor


def _orthonormal(columns: torch.Tensor) -> torch.Tensor:
    """With signs that do not depend on rounding."""
    q, r = torch.linalg.qr(columns)
    return q * torch.where(r.diagonal() < 0, -1.0, 1.0)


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
