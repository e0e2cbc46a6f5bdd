"""Merging cycles into the trainer's quantized layers, which keep them as frozen factors."""

from collections.abc import Sequence
from typing import Any

import torch

from relora.formats.factors import product
from relora.restart import is_transposed
from relora.weights.cycles import MergedCycles, without_tf32
from relora.weights.frozen_factors import Factors, fit_factors


class QuantizedCycles(MergedCycles):
    """Adds quantized layers to `MergedCycles`, which handles all other layers."""

    def __init__(self, model: Any, keep_cycles: bool, device: torch.device | None) -> None:
        super().__init__(model, keep_cycles, device)
        # At first a layer keeps the quantized base, and its frozen factors are its `cycles`. Once
        # it is requantized (its cycles exceed the reserved rank, or are not kept), its frozen
        # factors are stored here. A checkpoint needs them to reproduce the quantized weight.
        self.frozen: dict[str, Factors] = {}
        self.reserved_ranks: dict[str, int] = {}  # the rank allocated for frozen factors

    @torch.no_grad()
    def merge(
        self, module: str, a: torch.Tensor, b: torch.Tensor, ranks: Sequence[int] | None = None
    ) -> None:
        if not len(a) or not self._is_quantized(module):
            return super().merge(module, a, b, ranks)
        past_a, past_b = self.frozen.get(module) or self.cycles.get(module) or (a[:0], b[:, :0])
        self.add_to_exact(module, a, b, ranks)
        a, b = torch.cat([past_a.cpu(), a.cpu()]), torch.cat([past_b.cpu(), b.cpu()], 1)
        self._freeze(module, a.float(), b.float())

    @torch.no_grad()
    def requantize(self, module: str, a: torch.Tensor, b: torch.Tensor) -> None:
        """Make `a` and `b` the layer's frozen factors, and quantize the rest of its weight."""
        layer, target = self.base_layer(module), self._target(module)
        layer.store(target.sub_(self._update(module, a, b)))
        if layer.factors:
            layer.factors.store(a, self.scale(module) * b)
        self.frozen[module] = a, b

    def _is_quantized(self, module: str) -> bool:
        return self.live(f"{module}.weight") is None

    def _freeze(self, module: str, a: torch.Tensor, b: torch.Tensor) -> None:
        """Keep `a` and `b` as frozen factors. What exceeds the reserved rank is quantized."""
        layer = self.base_layer(module)
        if not layer.factors:  # the run had planned no merge here
            self.requantize(module, a[:0], b[:, :0])
        elif len(a) > layer.factors.capacity:
            target, rank = self._target(module), layer.factors.capacity
            with without_tf32():
                a, b = fit_factors(target, self._update(module, a, b), rank, layer.quantized)
            del target
            a, b = (b.T, a.T) if is_transposed(layer) else (a, b)
            self.requantize(module, a.cpu().contiguous(), b.cpu().contiguous() / self.scale(module))
        elif module in self.cycles and module not in self.frozen:
            layer.factors.store(a, self.scale(module) * b)
        else:  # requantize, as a resume will do from just the exact weight and these factors
            self.requantize(module, a, b)

    def _target(self, module: str) -> torch.Tensor:
        """Return the weight that a quantized layer approximates: quantized base plus all cycles.

        Without `keep_cycles` the base is no longer available, so this returns the exact weight.
        """
        name = f"{module}.weight"
        target = self.gather(name, self._rows(name)).to(self._device)
        if self.keep_cycles:
            base = self._copy(self.bases.get(name, self.originals.get(name)), torch.float32)
            target += self.base_layer(module).quantized(base).sub_(base)
        return target

    def _update(self, module: str, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """scale * B @ A, in the shape of the module's weight."""
        experts = self.experts(module)
        with without_tf32():
            update = product(a.to(self._device), self.scale(module) * b.to(self._device), experts)
        update = update if experts else update[0]
        return update.mT if is_transposed(self.base_layer(module)) else update
