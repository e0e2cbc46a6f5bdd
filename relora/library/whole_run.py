"""A PEFT model that saves, loads and disables its finished cycles along with its live adapter."""

import copy
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn

from relora.formats.low_rank import as_factors, full_rank, product
from relora.formats.peft import init_changes_base
from relora.restart import ADAPTER, factors, lora_layers
from relora.util.errors import UserError
from relora.util.hub import read_json
from relora.weights.foreign import ForeignWeights, check_layers, shaped_like

_LIVE_RANKS = "relora_ranks.json"  # beside an adapter that was saved in training


class WholeRun:
    """The model is in one of two forms, which compute the same function.

    Folded, it is plain PEFT: the original base, and one adapter with every cycle in it.
    Unfolded, for training, its adapter has rank r and `weights` holds the finished cycles.
    """

    def __init__(self, model: Any) -> None:
        check_layers(model)
        self.model, self.layers = model, lora_layers(model)
        self.name = next(n for m in self.layers.values() for n in m.active_adapters if n in m.r)
        self._config = model.peft_config[self.name]
        if init_changes_base(self._config.to_dict()):
            raise UserError(
                f"init_lora_weights={self._config.init_lora_weights!r} has changed the base, so no "
                "adapter would fit the original. Use the default, or train_relora.py --lora_init."
            )
        self._ranks = {module: layer.r[self.name] for module, layer in self.layers.items()}
        self.weights: ForeignWeights | None = None
        self.merge_on_cpu = False
        self._was_loaded = False
        model.register_load_state_dict_post_hook(self._note_loading)
        wrappers: dict[str, Callable] = {
            "save_pretrained": self._save_pretrained,
            "load_adapter": self._load_adapter,
            "add_adapter": self._add_adapter,
            "disable_adapter": self._disable_adapter,
            "disable_adapters": partial(self._switch, False),  # as transformers names them
            "enable_adapters": partial(self._switch, True),
            **dict.fromkeys(["unload", "merge_and_unload"], self._when_folded),
        }
        for method, wrapper in wrappers.items():
            if hasattr(model, method):
                setattr(model, method, partial(wrapper, getattr(model, method)))

    @classmethod
    def of(cls, model: nn.Module) -> "WholeRun":
        if "_relora_run" not in vars(model):
            vars(model)["_relora_run"] = cls(model)
        return vars(model)["_relora_run"]

    def unfold(self, rank: int | None = None) -> ForeignWeights:
        """The last r components become the live adapter, and the others are merged."""
        if rank and {rank} != set(self._ranks.values()):
            self.fold()
            if rank > min(layer.r[self.name] for layer in self.layers.values()):
                raise UserError(f"lora_r={rank} is above the rank of the model's adapter.")
            self._ranks = dict.fromkeys(self._ranks, rank)
        if self.weights is None:
            for module, layer in self.layers.items():
                if any(p.requires_grad for p in layer.get_base_layer().parameters() if p.ndim > 1):
                    raise UserError(
                        f"the weight of {module} is trained under its adapter, so no adapter can "
                        "hold the run. Freeze it, or move it to modules_to_save."
                    )
            self.weights = ForeignWeights(self.model, keep_cycles=True, on_cpu=self.merge_on_cpu)
            vars(self.model)["_relora_weights"] = self.weights
            for module, layer in self.layers.items():
                (a, b), rank = (factor.data for factor in factors(layer)), self._ranks[module]
                self._set_factors(module, a[-rank:].clone(), b[:, -rank:].clone())
                self.weights.merge(module, a[:-rank], b[:, :-rank])
            self._config = self._config_of({name: factors(m) for name, m in self.layers.items()})
            self.model.peft_config[self.name] = self._config
        return self.weights

    def fold(self, keep_idle: bool = True) -> None:
        """Without `keep_idle`, the adapter is only for use: no larger than it needs to be."""
        if self.weights is not None:
            whole = self._whole_factors(keep_idle)
            self.weights.detach()
            self.weights = None
            del vars(self.model)["_relora_weights"]
            for module, (a, b) in whole.items():
                self._set_factors(module, a, b)
        self.model.peft_config[self.name] = self._config_of(self._whole_factors())

    def check_is_whole(self) -> None:
        """A `state_dict` of the model has merged weights, and not the cycles in them."""
        if self._was_loaded and self.weights and not self.weights.shows_cycles():
            raise UserError(
                "load_state_dict has put weights from other cycles into the model. Load the "
                "ReLoRA's state_dict of that time too, or use save_pretrained and load_adapter."
            )
        self._was_loaded = False

    def _note_loading(self, *_: Any) -> None:
        self._was_loaded = True

    def _whole_factors(self, keep_idle: bool = True) -> dict[str, list[torch.Tensor]]:
        self.check_is_whole()
        whole = {}
        for module, layer in self.layers.items():
            live = whole[module] = [factor.detach() for factor in factors(layer)]
            if self.weights and module in self.weights.cycles:
                is_kept = keep_idle or all(factor.any() for factor in live)
                flat = self.weights.all_factors(module, live if is_kept else ())
                if not keep_idle and len(flat[0]) > full_rank(flat[0], flat[1]) >= len(live[0]):
                    flat = as_factors(product(flat[0], flat[1]))
                whole[module] = shaped_like(flat, [factor.cpu() for factor in live])
        return whole

    def _set_factors(self, module: str, a: torch.Tensor, b: torch.Tensor) -> None:
        """The parameters stay the objects that the optimizer knows."""
        layer = self.layers[module]
        for factor, value in zip(factors(layer), (a, b), strict=True):
            factor.data, factor.grad = value.to(factor).contiguous(), None
        layer.r[self.name], layer.lora_alpha[self.name] = len(a), self._alpha(module, len(a))
        if self.name in layer.lora_A and a.ndim == 2:
            layer.lora_A[self.name].out_features = layer.lora_B[self.name].in_features = len(a)

    def _alpha(self, module: str, rank: int) -> float:
        """The one that keeps the layer's scale at this rank."""
        scale = self.layers[module].scaling[self.name]
        alpha = round(scale * (rank**0.5 if self._config.use_rslora else rank), 12)
        return int(alpha) if alpha == int(alpha) else alpha

    def _config_of(self, whole: Mapping[str, Sequence[torch.Tensor]]) -> Any:
        prefix = "base_model.model." if isinstance(self.model, PeftModel) else ""
        sizes = {
            "^" + re.escape(module.removeprefix(prefix)): (len(a), self._alpha(module, len(a)))
            for module, (a, _) in whole.items()
        }
        config = copy.copy(self._config)
        (config.r, config.lora_alpha), _ = Counter(sizes.values()).most_common(1)[0]
        config.rank_pattern = {key: r for key, (r, _) in sizes.items() if r != config.r}
        config.alpha_pattern = {key: a for key, (_, a) in sizes.items() if a != config.lora_alpha}
        return config

    def _save_pretrained(
        self, save: Callable, save_directory: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Saves the folded form without taking it: under DDP, only one rank may be here."""
        if self.weights is None:
            return save(save_directory, *args, **kwargs)
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        state, whole = (
            dict(kwargs.get("state_dict") or self.model.state_dict()),
            self._whole_factors(),
        )
        for module, layer in self.layers.items():
            state |= dict(zip(map(names.get, factors(layer)), whole[module], strict=True))
        # PEFT saves the weight of an adapted embedding too.
        state |= {names[self.weights.live(n)]: t for n, t in self.weights.originals.items()}
        self.model.peft_config[self.name] = self._config_of(whole)
        try:
            save(save_directory, *args, **kwargs | {"state_dict": state})
        finally:
            self.model.peft_config[self.name] = self._config
        if (folder := Path(save_directory, "" if self.name == ADAPTER else self.name)).is_dir():
            (folder / _LIVE_RANKS).write_text(json.dumps(self._ranks) + "\n", encoding="utf-8")
        return None

    def _load_adapter(
        self,
        load: Callable,
        model_id: Any,
        adapter_name: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        trains = self.weights is not None or kwargs.get("is_trainable", False)
        self.fold()
        hook = self.model.register_load_state_dict_pre_hook(self._take_saved_ranks)
        try:
            result = load(model_id, adapter_name, *args, **kwargs)
            if adapter_name == self.name and (path := Path(model_id) / _LIVE_RANKS).is_file():
                saved = read_json(path)
                self._ranks = {module: saved.get(module, r) for module, r in self._ranks.items()}
            return result
        finally:
            hook.remove()
            self.unfold() if trains else self.fold()

    def _add_adapter(self, add: Callable, *args: Any, **kwargs: Any) -> None:
        """The new adapter needs the original base, so from now on the cycles run beside it."""
        trains = self.weights is not None
        try:
            self._when_folded(add, *args, **kwargs)
        finally:
            if trains:
                self.unfold()

    def _when_folded(self, method: Callable, *args: Any, **kwargs: Any) -> Any:
        self.fold()
        return method(*args, **kwargs)

    def _take_saved_ranks(self, model: nn.Module, state: dict[str, Any], *_: Any) -> None:
        names = {parameter: name for name, parameter in model.named_parameters()}
        for module, layer in self.layers.items():
            live_a, live_b = factors(layer)
            a, b = state.get(names[live_a]), state.get(names[live_b])
            if a is None or b is None:
                continue
            if (a.shape[1:], len(b)) == (live_a.shape[1:], len(live_b)):  # or PEFT says what is off
                self._set_factors(module, a.clone(), b.clone())

    @contextmanager
    def _disable_adapter(self, disable: Callable) -> Iterator[None]:
        """The original model, as a teacher or a reference needs it."""
        if is_outermost := not getattr(self.model, "_adapters_disabled", False):
            self._switch(False, lambda: None)
        try:
            with disable():
                yield
        finally:
            if is_outermost:
                self._switch(True, lambda: None)

    def _switch(self, is_on: bool, switch_live_adapter: Callable) -> None:
        if self.weights and self.weights.cycles:
            for layer in (layer for layer in self.layers.values() if layer.merged):
                layer.unmerge()  # PEFT would do so later, on the wrong weight
            self.weights.show_cycles() if is_on else self.weights.show_base()
        switch_live_adapter()
