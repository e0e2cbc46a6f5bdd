"""Hooks that make a LoRA layer with merged cycles behave as plain PEFT does.

A layer has two forms, which compute the same function up to rounding:
- folded, it is plain PEFT: the original weight, under one adapter with every cycle in it;
- unfolded, for training, its adapter has rank r and `PeftWeights` has the finished cycles.

An unfolded layer presents the folded form to `state_dict`, and to any forward pass that needs the
original weight: with adapters disabled, with another adapter, or with `adapter_names`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from relora.formats.factors import as_factors, full_rank, product
from relora.restart import factors
from relora.util.errors import UserError
from relora.weights.peft_weights import PeftWeights, concatenated, shaped_like

_Change = tuple[Any, dict[str, Any]]  # a module, and the attributes to set on it


class RestartingLayer:
    def __init__(self, weights: PeftWeights, module: str) -> None:
        self.weights, self.module, self.name = weights, module, weights.adapter
        self.layer = layer = weights.layers[module]
        self.rank = layer.r[self.name]  # of the live adapter
        self.is_unfolded = False
        self._unfold_after_load = False
        # Attributes overridden for one forward pass, keyed by layer (or DataParallel replica).
        self._overrides: dict[Any, list[tuple[Any, dict[str, Any], dict[str, Any]]]] = {}
        layer.register_forward_pre_hook(self._before_forward)
        layer.register_forward_hook(self._restore, always_call=True)
        layer.register_state_dict_post_hook(partial(self._save))  # torch sets an attribute on it
        layer.register_load_state_dict_pre_hook(self._before_load)
        layer.register_load_state_dict_post_hook(self._after_load)
        layer._mixed_batch_forward = partial(self._call_folded, layer._mixed_batch_forward)
        layer.get_delta_weight = partial(self._delta_weight, layer.get_delta_weight)

    def unfold(self) -> None:
        """The last r components become the live adapter, and the others are merged."""
        self._restore(self.layer)  # Ctrl-C may have skipped the forward hook
        if not self.is_unfolded:
            a, b = (factor.data for factor in self.weights.factors(self.module))
            self._set_factors(a[-self.rank :], b[:, -self.rank :])
            self.weights.merge(self.module, a[: -self.rank], b[:, : -self.rank])
            self.is_unfolded = True

    def fold(self, compact: bool = False) -> None:
        """Switch to plain PEFT. `compact` drops an untrained cycle and any rank above full rank."""
        self._restore(self.layer)
        if self.weights.has_cycles(self.module):
            if self.layer.merged:
                self.layer.unmerge()
            live = [factor.data for factor in self.weights.factors(self.module)]
            a, b = self.weights.with_cycles(self.module, live)
            if compact and not all(factor.any() for factor in live) and len(a) >= 2 * self.rank:
                a, b = a[: -self.rank], b[:, : -self.rank]
            if compact and len(a) > full_rank(a, b) >= self.rank:
                a, b = shaped_like(as_factors(product(a.cpu(), b.cpu())), live)
            self.weights.forget(self.module)
            self._set_factors(a, b)
        self.is_unfolded = False

    def _set_factors(self, a: torch.Tensor, b: torch.Tensor) -> None:
        """Replace the data of A and B, keeping the Parameter objects that the optimizer holds."""
        for factor, value in zip(self.weights.factors(self.module), (a, b), strict=True):
            factor.data = value.to(factor, copy=True, memory_format=torch.contiguous_format)
            factor.grad = None
        self.layer.r[self.name] = len(a)
        if self.name in self.layer.lora_A and a.ndim == 2:
            self.layer.lora_A[self.name].out_features = len(a)
            self.layer.lora_B[self.name].in_features = len(a)

    def _before_forward(self, layer: Any, _: Any) -> None:
        self._restore(layer)
        if not self.weights.has_cycles(self.module):
            return
        if layer.merged and layer.disable_adapters:
            layer.unmerge()  # PEFT would do so next, on the original weight
        is_active = self.name in layer.active_adapters and not layer.disable_adapters
        if layer.merged:
            return
        if is_active and self.module in self.weights.base_states:
            self._show_frozen(layer)
        else:
            self._show_folded(layer, with_adapter=is_active)

    def _call_folded(self, method: Callable, *args: Any, **kwargs: Any) -> Any:
        self._restore(self.layer)
        try:
            if self.weights.has_cycles(self.module):
                self._show_folded(self.layer, with_adapter=True)
            return method(*args, **kwargs)
        finally:
            self._restore(self.layer)

    def _delta_weight(self, method: Callable, adapter: str) -> torch.Tensor:
        """What PEFT's `merge_adapter` adds to the weight."""
        if self.module not in self.weights.base_states:
            return self._call_folded(method, adapter)
        if adapter != self.name:
            raise UserError(f"{adapter} would merge onto ReLoRA's cycles. Call finish() first.")
        self._restore(self.layer)
        try:
            self._show_frozen(self.layer)
            return method(adapter)
        finally:
            self._restore(self.layer)

    def _show_folded(self, layer: Any, with_adapter: bool) -> None:
        changes = []
        if self.module in self.weights.base_states:
            base = layer.get_base_layer()
            changes.append((base, self.weights.base_attributes(self.module, base)))
        if with_adapter:
            a, b = self.weights.with_cycles(self.module, factors(layer, self.name))
            changes += self._factor_changes(layer, a, b)
        self._override(layer, changes)

    def _show_frozen(self, layer: Any) -> None:
        """Add the frozen factors to the adapter, since a requantized weight lacks that part."""
        if frozen := self.weights.frozen.get(self.module):
            a, b = concatenated(frozen, factors(layer, self.name))
            self._override(layer, self._factor_changes(layer, a, b))

    def _factor_changes(self, layer: Any, a: torch.Tensor, b: torch.Tensor) -> list[_Change]:
        name = self.name
        if name in layer.lora_A:
            return [(layer.lora_A[name], {"weight": a}), (layer.lora_B[name], {"weight": b})]
        return [(layer.lora_embedding_A, {name: a}), (layer.lora_embedding_B, {name: b})]

    def _override(self, layer: Any, changes: list[_Change]) -> None:
        """Set plain attributes that hide the parameters of the same name, until `_restore`."""
        self._overrides[layer] = [(owner, new, dict(vars(owner))) for owner, new in changes]
        for owner, new in changes:
            owner.__dict__.update(new)

    def _restore(self, layer: Any, *_: Any) -> None:
        for owner, new, before in self._overrides.get(layer, ()):
            for key in new:
                vars(owner).pop(key, None)
                if key in before:
                    vars(owner)[key] = before[key]
        self._overrides.pop(layer, None)

    def factor_keys(self, prefix: str, adapter: str) -> list[str]:
        """The names of an adapter's A and B in a `state_dict`."""
        if adapter in self.layer.lora_A:
            return [f"{prefix}lora_{letter}.{adapter}.weight" for letter in "AB"]
        return [f"{prefix}lora_embedding_{letter}.{adapter}" for letter in "AB"]

    def _save(self, layer: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
        self._restore(layer)
        if not self.weights.has_cycles(self.module):
            return
        keys = self.factor_keys(prefix, self.name)
        folded = self.weights.with_cycles(self.module, [state[key].detach() for key in keys])
        state.update(zip(keys, folded, strict=True))
        if not layer.merged:
            for key, tensor in self.weights.base_states.get(self.module, {}).items():
                state[f"{prefix}base_layer.{key}"] = tensor

    def _before_load(self, layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Fold the layer, and resize A and B to the rank of the state that is being loaded."""
        if not any(key.startswith(prefix) for key in state):
            return
        if self.weights.has_cycles(self.module):
            self._check_state(state, prefix)
        self._unfold_after_load = self.is_unfolded
        self.fold()
        a, b = (state.get(key) for key in self.factor_keys(prefix, self.name))
        if a is None or b is None or (self._unfold_after_load and len(a) < self.rank):
            return
        live_a, live_b = self.weights.factors(self.module)
        if (a.shape[1:], len(b)) == (live_a.shape[1:], len(live_b)):  # else torch reports it
            self._set_factors(a, b)

    def _after_load(self, *_: Any) -> None:
        if self._unfold_after_load:
            self._unfold_after_load = False
            self.unfold()

    def _check_state(self, state: dict[str, Any], prefix: str) -> None:
        for adapter, rank in self.layer.r.items():
            saved = state.get(self.factor_keys(prefix, adapter)[0])
            if adapter != self.name and saved is not None and len(saved) != rank:
                raise UserError(
                    f"the adapter {adapter} has rank {rank}, and this state has rank {len(saved)}. "
                    "To copy a ReLoRA adapter, use save_pretrained and load_adapter."
                )
        saved = state.get(f"{prefix}base_layer.weight")
        if saved is not None and self.module in self.weights.base_states:
            original = self.weights.base_states[self.module]["weight"]
            # Compare bytes: 4-bit codes may be stored as floats, some of which are then NaN.
            saved, original = saved.to(original).flatten(), original.flatten()
            if not torch.equal(saved.view(torch.uint8), original.view(torch.uint8)):
                raise UserError(
                    f"this state has another base weight for {self.module} than the one under "
                    "ReLoRA's cycles. Leave the base weights out of it."
                )
