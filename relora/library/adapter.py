"""The PEFT adapter that ReLoRA trains. Keeps its config in step with its layers' ranks."""

import copy
import json
import re
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import nn

from relora.library.checks import check_frozen, check_layers, peft_model_in
from relora.library.layer import RestartingLayer
from relora.restart import ADAPTER, adapter_name, lora_layers
from relora.util.errors import UserError
from relora.weights.peft_weights import PeftWeights

_LIVE_RANKS = "relora_ranks.json"  # in the folder of an adapter that was saved in training


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay Ctrl-C until the block ends. Also works as a decorator."""
    # only the main thread gets signals
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []
    previous = signal.signal(signal.SIGINT, lambda *_: received.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if received:
            signal.raise_signal(signal.SIGINT)


class RestartingAdapter:
    """Switches all layers between plain PEFT ("folded") and training at rank r; see `layer.py`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.name = str(adapter_name(next(iter(lora_layers(model).values()))))
        self.weights = PeftWeights(model, self.name)
        self.layers = {name: RestartingLayer(self.weights, name) for name in self.weights.layers}
        wrappers: dict[str, Callable] = {
            "save_pretrained": self._save_pretrained,
            "load_adapter": self._load_adapter,
            "add_adapter": self._add_adapter,
            "add_weighted_adapter": self._call_folded,
            "unload": self._unload,
            "merge_and_unload": self._unload,
        }
        for method, wrapper in wrappers.items():
            if hasattr(model, method):
                setattr(model, method, partial(wrapper, getattr(model, method)))
        model.register_load_state_dict_post_hook(self._update_config)

    @classmethod
    def of(cls, wrapped: nn.Module) -> "RestartingAdapter":
        """Return the instance that is already attached to this model, or else a new one."""
        model = peft_model_in(wrapped)
        check_layers(model)
        owners = [getattr(h, "__self__", None) for h in model._load_state_dict_post_hooks.values()]
        known = [owner for owner in owners if isinstance(owner, cls)]
        for adapter in known:
            if adapter.is_unfolded() and not adapter.is_active():
                raise UserError(
                    f"ReLoRA is training the adapter {adapter.name}, which is not the active one. "
                    "Choose it with set_adapter, or finish() its run first."
                )
        return next((adapter for adapter in known if adapter.is_active()), None) or cls(model)

    def is_active(self) -> bool:
        layers = lora_layers(self.model)
        return layers == self.weights.layers and {*map(adapter_name, layers.values())} == {
            self.name
        }

    def is_unfolded(self) -> bool:
        return any(layer.is_unfolded for layer in self.layers.values())

    @uninterrupted()
    def unfold(self, rank: int | None = None) -> None:
        """Switch to the training form. If `rank` is given, train at that rank from now on."""
        check_frozen(self.weights.layers)
        if rank and any(layer.rank != rank for layer in self.layers.values()):
            self.fold()
            if rank > min(self._ranks().values()):
                raise UserError(f"lora_r={rank} is above the rank of the model's adapter.")
            for layer in self.layers.values():
                layer.rank = rank
        for layer in self.layers.values():
            layer.unfold()
        self._update_config()

    @uninterrupted()
    def fold(self, compact: bool = False) -> None:
        for layer in self.layers.values():
            layer.fold(compact)
        self._update_config()

    def _ranks(self) -> dict[str, int]:
        return {module: layer.r[self.name] for module, layer in self.weights.layers.items()}

    def _update_config(self, *_: Any) -> None:
        if self.name in getattr(self.model, "peft_config", {}):  # not after an unload
            self._set_config(self._ranks())

    def _set_config(self, ranks: dict[str, int]) -> None:
        """Write `ranks` to the PEFT config, with alphas that keep each layer's scale unchanged."""
        config = copy.copy(self.model.peft_config[self.name])  # another adapter may share it
        prefix = "base_model.model." if isinstance(self.model, PeftModel) else ""
        sizes = {}
        for module, rank in ranks.items():
            layer = self.weights.layers[module]
            alpha = round(layer.scaling[self.name] * (rank**0.5 if config.use_rslora else rank), 12)
            layer.lora_alpha[self.name] = alpha = int(alpha) if alpha == int(alpha) else alpha
            sizes["^" + re.escape(module.removeprefix(prefix))] = rank, alpha
        (config.r, config.lora_alpha), _ = Counter(sizes.values()).most_common(1)[0]
        config.rank_pattern = {key: r for key, (r, _) in sizes.items() if r != config.r}
        config.alpha_pattern = {key: a for key, (_, a) in sizes.items() if a != config.lora_alpha}
        self.model.peft_config[self.name] = config

    def _save_pretrained(
        self, save: Callable, save_directory: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Save the folded form without folding the model: under DDP, only one rank may save."""
        if not self.is_unfolded():
            return save(save_directory, *args, **kwargs)
        state = kwargs.get("state_dict") or self.model.state_dict()
        ranks = self._ranks()
        for module, layer in self.layers.items():
            key = layer.factor_keys(f"{module}.", self.name)[0]
            if key in state:
                ranks[module] = len(state[key])
        try:
            self._set_config(ranks)
            save(save_directory, *args, **kwargs | {"state_dict": state})
        finally:
            self._update_config()
        folder = Path(save_directory, "" if self.name == ADAPTER else self.name)
        if folder.is_dir():
            (folder / _LIVE_RANKS).write_text(json.dumps(self._ranks()) + "\n", encoding="utf-8")

    def _load_adapter(
        self, load: Callable, model_id: Any, adapter_name: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        is_own = adapter_name == self.name
        trains = self.is_unfolded() or (is_own and kwargs.get("is_trainable"))
        self.fold()
        try:
            result = load(model_id, adapter_name, *args, **kwargs)
            if is_own and Path(model_id, _LIVE_RANKS).is_file():
                saved = json.loads(Path(model_id, _LIVE_RANKS).read_bytes())
                for module, layer in self.layers.items():
                    layer.rank = saved.get(module, layer.rank)
            return result
        finally:
            if trains:
                self.unfold()

    def _add_adapter(self, add: Callable, *args: Any, **kwargs: Any) -> Any:
        is_copy = self.model.peft_config.get(self.name) in (*args, *kwargs.values())
        if is_copy and any(map(self.weights.has_cycles, self.layers)):
            raise UserError(
                f"a copy of the adapter {self.name} at its present rank would lack the finished "
                "cycles. Copy it with save_pretrained and load_adapter, or call finish() first."
            )
        return self._call_folded(add, *args, **kwargs)

    def _call_folded(self, method: Callable, *args: Any, **kwargs: Any) -> Any:
        trains = self.is_unfolded()
        self.fold()
        try:
            return method(*args, **kwargs)
        finally:
            if trains:
                self.unfold()

    def _unload(self, unload: Callable, *args: Any, **kwargs: Any) -> Any:
        self.fold()
        return unload(*args, **kwargs)
