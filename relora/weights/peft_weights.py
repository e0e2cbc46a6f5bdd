"""Tracks the merged cycles of a PEFT model that the user's own code has loaded."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from relora.formats.factors import full_rank
from relora.restart import factors, is_transposed, lora_layers
from relora.weights.cycles import MergedCycles, without_tf32
from relora.weights.frozen_factors import Factors, fit_factors, max_frozen_rank


class PeftWeights(MergedCycles):
    """Sums each layer's updates without the base weight and the LoRA scale; `show` applies both.

    A sum is then exactly what a saved adapter holds, so a run resumes from one bit for bit.
    """

    def __init__(self, model: nn.Module, adapter: str) -> None:
        super().__init__(model, keep_cycles=True, device=None)
        self.adapter, self.layers = adapter, lora_layers(model)
        self.rounding = "stochastic"
        self.merge_on_cpu = False
        # CPU copies of the original weights of the layers whose cycles were merged into the weight.
        # The other layers run their finished cycles as part of a higher-rank adapter.
        self.base_states: dict[str, dict[str, torch.Tensor]] = {}
        # For requantized layers: the part of the cycles that still runs as frozen factors.
        self.frozen: dict[str, Factors] = {}
        self._on_device: dict[str, list[torch.Tensor]] = {}
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        weights = {module: self.live(f"{module}.weight") for module in self.layers}
        self.rewritable = {m for m, w in weights.items() if _can_rewrite(w) and uses[w] == 1}

    def merge(
        self, module: str, a: torch.Tensor, b: torch.Tensor, ranks: Sequence[int] | None = None
    ) -> None:
        if not len(a):
            return
        if not self.has_cycles(module):
            name, base = f"{module}.weight", self.base_layer(module)
            zeros = torch.zeros(()).expand(len(b), a[0].numel())
            self.originals[name] = self.bases[name] = zeros.T if is_transposed(base) else zeros
        if module not in self.base_states and self._should_rewrite(module, a):
            state = self.base_state(module)
            self.base_states[module] = {key: t.to("cpu", copy=True) for key, t in state.items()}
        self._device = torch.device("cpu") if self.merge_on_cpu else self.factors(module)[0].device
        self._on_device.pop(module, None)
        super().merge(module, a, b, ranks)

    def show(self, name: str, rows: torch.Tensor) -> None:
        module = name.removesuffix(".weight")
        if module not in self.base_states:
            return
        base = self.base_states[module]
        update = rows * self.layers[module].scaling[self.adapter]
        if _is_bnb(self.live(name)):
            self._requantize(module, update)
        else:
            original = base["weight"].to(update.device)
            super().show(name, original + update.view(original.shape))

    def forget(self, module: str) -> None:
        """Drop a layer's cycles, and put its original weight back."""
        if module in self.base_states:
            self._set_weight(module, self.base_states.pop(module))
        for by_module in (self.cycles, self.ranks, self.frozen, self._on_device):
            by_module.pop(module, None)
        for by_name in (self.originals, self.bases, self._sums):
            by_name.pop(f"{module}.weight", None)
        self.dense.discard(module)

    def has_cycles(self, module: str) -> bool:
        return module in self.cycles or module in self.dense

    def factors(self, module: str) -> tuple[nn.Parameter, nn.Parameter]:
        """Return A and B of the adapter that ReLoRA trains, even if another one is active."""
        return factors(self.layers[module], self.adapter)

    def with_cycles(self, module: str, live: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The finished cycles and then `live`, as one A and one B on the device of `live`."""
        past = self._on_device.get(module) or shaped_like(self.all_factors(module), live)
        if module not in self.base_states:  # every forward pass needs them
            self._on_device[module] = past
        return concatenated(past, live)

    def base_state(self, module: str) -> dict[str, torch.Tensor]:
        """A rewritable layer's original weight, with its scales if it is quantized."""
        if module in self.base_states:
            return self.base_states[module]
        return {key: t for key, t in self.base_layer(module).state_dict().items() if key != "bias"}

    def base_attributes(self, module: str, base: Any) -> dict[str, Any]:
        """Return the attributes to set on `base` so that it computes with the original weight."""
        if _is_bnb(base.weight):
            from relora.weights.bnb_layers import layer_attributes

            return layer_attributes(base, self.base_states[module])
        return {"weight": self.base_states[module]["weight"].to(base.weight)}

    def scale(self, module: str) -> float:
        return 1.0

    def _should_rewrite(self, module: str, a: torch.Tensor) -> bool:
        """Whether to merge into the weight. Requantizing adds noise, so it waits for high rank."""
        if module not in self.rewritable:
            return False
        if not _is_bnb(self.base_layer(module).weight):
            return True
        rank = sum(self.ranks.get(module, [])) + len(a)
        becomes_dense = rank + self._live_rank(module) > full_rank(*self.factors(module))
        return becomes_dense or rank > self._max_frozen_rank(module)

    def _max_frozen_rank(self, module: str) -> int:
        a, b = self.factors(module)
        return max_frozen_rank(a.shape[1], len(b), at_least=len(a))

    def _requantize(self, module: str, update: torch.Tensor) -> None:
        """Split the original weight plus `update` into new codes and frozen factors."""
        from relora.weights.bnb_layers import decode, encode

        base, device = self.base_states[module], update.device
        target = decode(base, device) + update
        # Use half the maximum: the factors slow every step, as PEFT computes their gradients too.
        rank = (self._max_frozen_rank(module) + 1) // 2
        with without_tf32():
            a, b = fit_factors(target, update, rank, lambda w: decode(encode(w, base), device))
            self._set_weight(module, encode(target - b @ a, base))
        scale, live = self.layers[module].scaling[self.adapter], self.factors(module)[0]
        self.frozen[module] = a.to(live), (b / scale).to(live)

    def _live_rank(self, module: str) -> int:
        return len(self.factors(module)[0])

    def _set_weight(self, module: str, state: dict[str, torch.Tensor]) -> None:
        base = self.base_layer(module)
        if _is_bnb(base.weight):
            from relora.weights.bnb_layers import layer_attributes

            base.support_avx512bf16_for_cpu = False  # that kernel repacks the codes
            for key, value in layer_attributes(base, state).items():
                setattr(base, key, value)
        else:
            base.weight.data.copy_(state["weight"])


def concatenated(past: Sequence[torch.Tensor], live: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Two pairs of factors as one A and one B, with the type and the device of `live`."""
    return [torch.cat([past[axis].to(live[axis]), live[axis]], axis) for axis in (0, 1)]


def shaped_like(flat: Sequence[torch.Tensor], live: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Give the matrices A and B, of any rank, the axes, dtype and device of those in `live`."""
    (a, b), (live_a, live_b) = flat, live
    a, b = a.view(-1, *live_a.shape[1:]), b.view(len(live_b), -1, *live_b.shape[2:])
    return [a.to(live_a), b.to(live_b)]


def _is_bnb(weight: Any) -> bool:
    """Whether bitsandbytes quantized `weight`. Checks the class name to avoid a slow import."""
    kind = type(weight).__name__
    return kind == "Params4bit" or (kind == "Int8Params" and not weight.has_fp16_weights)


def _can_rewrite(weight: Any) -> bool:
    if weight is None or weight.is_meta:
        return False
    is_float = weight.is_floating_point() and weight.dtype.itemsize > 1
    return _is_bnb(weight) or (type(weight) is nn.Parameter and is_float)
