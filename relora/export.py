"""The exact weights as a plain transformers model or as one PEFT adapter, a tensor at a time.

Under FSDP every rank calls these functions, and only the one that was given a folder writes.
"""

import copy
import itertools
import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from relora.adapters.peft_format import write_peft
from relora.adapters.plain import Adapter, Update
from relora.errors import UserError
from relora.files import explain_full_disk
from relora.model import initialise_in_parts, plain_layout
from relora.restart import ADAPTER, factors, is_transposed, lora_layers, magnitude
from relora.sharded import whole
from relora.shards import write_shards
from relora.weights.exact import ExactWeights
from relora.weights.experts import plain_name


def write_model(
    model: PreTrainedModel,
    layout: dict[str, torch.Tensor],
    tensor_named: Callable[[str], torch.Tensor],
    folder: Path | None,
    dtype: torch.dtype,
    in_float32: Collection[str] = (),
) -> None:
    """`layout` has a meta tensor for each name. The files, and `in_float32`, use names on disk."""

    def on_disk(source: Callable[[str], torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        # A conversion may join or split tensors, but only within one layer.
        for _, names in itertools.groupby(layout, key=_layer_of):
            layer = {plain_name(model, name): source(name) for name in names}
            for name, tensor in revert_weight_conversion(model, layer).items():
                yield name, _rounded(tensor, torch.float32 if name in in_float32 else dtype)

    specs = {name: (meta.dtype, tuple(meta.shape)) for name, meta in on_disk(layout.__getitem__)}
    write_tensors(folder, specs, (tensor for _, tensor in on_disk(tensor_named)), "model")
    if folder:
        architecture = next(c for c in type(model).__mro__ if not c.__name__.startswith("FSDP"))
        config = copy.deepcopy(model.config)
        config.architectures = [architecture.__name__]
        for part in [config, *filter(None, (getattr(config, key) for key in config.sub_configs))]:
            part.dtype = dtype
        if model._auto_class:
            custom_object_save(architecture, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():  # save_pretrained would refuse what many hub models ship
            model.generation_config.to_json_file(folder / "generation_config.json")


def write_random_model(empty: PreTrainedModel, seed: int, folder: Path) -> None:
    """The weights of `random_model`, with one block in memory at a time."""
    model = copy.deepcopy(empty)
    paths = {module: name for name, module in model.named_modules()}
    layout, parts = plain_layout(model), initialise_in_parts(model, seed)
    ready: dict[str, torch.Tensor] = {}
    held = dict(model.named_buffers())

    def tensor_named(name: str) -> torch.Tensor:
        while name not in ready and name not in held:
            for module in next(parts):
                for full_name, parameter in module.named_parameters(paths[module], recurse=False):
                    ready[full_name] = parameter.data
                    parameter.data = torch.empty(0)
        tensor = ready.pop(name) if name in ready else held[name]
        if tensor.isnan().any():
            raise UserError(
                f"{name} is initialised only by its constructor, which FSDP does not run. "
                "Save a random model yourself, and pass it as --model_name_or_path."
            )
        return tensor

    with explain_full_disk(folder):
        write_model(model, layout, tensor_named, folder, torch.float32)


def write_adapter(weights: ExactWeights, base: str, folder: Path | None) -> None:
    """For LoRA, the remembered cycles and the live factors side by side, as one of their rank."""
    adapter = Adapter(updates=_lora_updates(weights))
    if weights.keep_cycles:
        trained = {name: weights.tensor(name, False).cpu() for name in sorted(weights.trained())}
        adapter.tensors = weights.replaced | trained
        # PEFT trains a copy of a saved module, so both ends of a tie must be saved.
        ties = {name: source for name, source in weights.tied.items() if source in adapter.tensors}
        adapter.tensors |= {name: adapter.tensors[source] for name, source in ties.items()}
    saved_modules = _saved_modules(weights, adapter)
    loose = [name for name in adapter.tensors if name.rpartition(".")[0] not in saved_modules]
    adapter.config = {
        "base_model_name_or_path": base,
        "task_type": "CAUSAL_LM",
        "modules_to_save": saved_modules or None,
    }
    if folder and adapter.updates:
        linear = [name for name, u in adapter.updates.items() if not (u.embedding or u.experts)]
        adapter.config["fan_in_fan_out"] = any(map(is_transposed, map(weights.base_layer, linear)))
        adapter.config["bias"] = "all" if any(name.endswith("bias") for name in loose) else "none"
        write_peft(adapter, folder)
    elif folder:
        _write_tuner(weights, adapter, folder)


def _lora_updates(weights: ExactWeights) -> dict[str, Update]:
    live, updates = lora_layers(weights.model), {}
    in_order = dict(weights.model.named_modules())
    for module in (name for name in in_order if name in live or name in weights.cycles):
        current = [whole(factor) for factor in factors(live[module])] if module in live else []
        norms = magnitude(live[module]) if module in live else None
        a, b = weights.all_factors(module, current)
        updates[module] = Update(
            a,
            b,
            weights.scale(module),
            embedding=isinstance(weights.base_layer(module), torch.nn.Embedding),
            magnitude=None if norms is None else whole(norms),
            experts=weights.experts(module),
        )
    return updates


def _write_tuner(weights: ExactWeights, adapter: Adapter, folder: Path) -> None:
    # AdaLoRA is saved with its pruned ranks as zeros, since PEFT cannot load a rank of 0.
    wrapper: Any = weights.wrapper
    live, config = wrapper.active_peft_config, copy.deepcopy(wrapper.active_peft_config)
    if wrapper.peft_type == "ADALORA":
        config.rank_pattern = None
    wrapper.peft_config[ADAPTER] = config
    tensors = get_peft_model_state_dict(wrapper, save_embedding_layers=False)
    wrapper.peft_config[ADAPTER] = live
    for name, tensor in adapter.tensors.items():
        module, _, leaf = name.rpartition(".")
        inside = ".base_layer" * hasattr(weights.model.get_submodule(module), "base_layer")
        tensors[f"base_model.model.{module}{inside}.{leaf}"] = tensor
    vars(config).update(adapter.config)
    config.save_pretrained(folder)
    specs = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
    write_shards(folder, specs, (t.cpu() for t in tensors.values()), sys.maxsize, "adapter_model")


def write_tensors(
    folder: Path | None,
    specs: dict[str, tuple[torch.dtype, tuple[int, ...]]],
    tensors: Iterable[torch.Tensor],
    stem: str,
) -> None:
    if folder:
        folder.mkdir(exist_ok=True)
        write_shards(folder, specs, (tensor.cpu() for tensor in tensors), stem=stem)
    else:
        deque(tensors, maxlen=0)  # producing them is this rank's part in gathering them


def _saved_modules(weights: ExactWeights, adapter: Adapter) -> list[str]:
    """The outermost modules that are saved whole. PEFT loads other tensors by name alone."""
    owners = {name.rpartition(".")[0] for name in adapter.tensors} - adapter.updates.keys()
    unsaved = weights.layout.keys() - adapter.tensors.keys()
    saved = [owner for owner in owners if not any(n.startswith(f"{owner}.") for n in unsaved)]
    return sorted(name for name in saved if not any(name.startswith(f"{o}.") for o in saved))


def _layer_of(name: str) -> str:
    match = re.match(r".*?\.\d+\.", name)
    return match[0] if match else name.rpartition(".")[0]


def _rounded(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor
