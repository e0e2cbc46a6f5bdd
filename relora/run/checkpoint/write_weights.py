"""The exact weights as a plain transformers model or as one PEFT adapter, a tensor at a time.

Under FSDP every rank calls these functions, and only the one that was given a folder writes.
"""

import copy
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from relora.formats.adapter import Adapter, Update
from relora.formats.base_files import BaseFiles
from relora.formats.float32 import names_kept_in_float32
from relora.formats.low_rank import for_serving
from relora.formats.peft import write_adapter_weights, write_peft
from relora.formats.streaming import (
    Change,
    Totals,
    inner_update,
    same_values,
    set_dtype,
    write_plain_model,
)
from relora.formats.transformers_model import initialise_in_parts, plain_layout
from relora.formats.weight_files import Specs, write_shards
from relora.rank import used_components
from relora.restart import ADAPTER, factors, is_transposed, lora_layers, magnitude
from relora.sharded import whole
from relora.util.errors import UserError
from relora.util.files import explain_full_disk
from relora.util.hub import base_entries
from relora.weights.exact import ExactWeights
from relora.weights.experts import plain_name
from relora.weights.token_rows import token_rows


def write_model(
    model: PreTrainedModel,
    base_files: BaseFiles,
    layout: dict[str, torch.Tensor],
    tensor_named: Callable[[str], torch.Tensor],
    folder: Path | None,
    dtype: torch.dtype,
    in_float32: Collection[str] = (),
    rounding: str = "nearest",
    before: Mapping[str, torch.Tensor] | None = None,
    in_bfloat16: Collection[str] = (),
) -> Totals:
    """Write a plain transformers model, and return the measured rounding error.

    `layout` has a meta tensor for each name that `tensor_named` accepts. `before` has the base
    model's tensors, against which rounding is measured. `before` and `in_float32` use the tensors'
    names on disk. `in_bfloat16` has the names in `layout` whose values bf16 holds exactly.
    """

    def on_disk(source: Callable[[str], torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        # A conversion may join or split tensors, but only within one layer.
        for _, names in itertools.groupby(layout, key=_layer_of):
            layer = {plain_name(model, name): source(name) for name in names}
            for name in [name for name in layer if name in base_files.stored_as]:
                yield base_files.stored_as[name], layer.pop(name)
            yield from revert_weight_conversion(model, layer).items()

    def exact_tensor(name: str) -> torch.Tensor:
        return tensor_named(name).bfloat16() if name in in_bfloat16 else tensor_named(name)

    def tasks() -> Iterator[tuple[str, torch.Tensor, list[Change]]]:
        for key, exact in on_disk(exact_tensor):
            start, exact = (before or {}).get(key), exact.cpu()
            if start is None or start.shape != exact.shape:
                yield key, exact, inner_update(exact, specs[key][0])
            else:
                yield key, start, [] if same_values(start, exact) else [Change(1, exact)]
        yield from ((key, tensor, []) for key, tensor in base_files.unused.items())

    if not folder:
        _join_gathers(tensor for _, tensor in on_disk(tensor_named))
        return Totals()
    architecture = next(c for c in type(model).__mro__ if not c.__name__.startswith("FSDP"))
    sensitive = names_kept_in_float32(architecture, model.config, dtype)

    def as_written(name: str) -> torch.Tensor:
        kind = torch.float32 if plain_name(model, name) in sensitive else dtype
        kind = torch.bfloat16 if name in in_bfloat16 else kind
        return layout[name].to(kind) if layout[name].is_floating_point() else layout[name]

    specs: Specs = {}
    for key, meta in on_disk(as_written):
        specs[key] = torch.float32 if key in in_float32 else meta.dtype, tuple(meta.shape)
    specs |= {key: (tensor.dtype, tuple(tensor.shape)) for key, tensor in base_files.unused.items()}
    config = base_files.config_of(model) | {"architectures": [architecture.__name__]}
    set_dtype(config, dtype)
    totals = write_plain_model(folder, config, specs, tasks(), rounding)
    for own_code in (architecture, type(model.config)) if model._auto_class else ():
        custom_object_save(own_code, folder)
    if model.can_generate():  # save_pretrained would refuse what many Hub models ship
        model.generation_config.to_json_file(folder / "generation_config.json")
    return totals


def write_random_model(
    empty: PreTrainedModel, base_files: BaseFiles, seed: int, folder: Path
) -> None:
    """Write the weights that `random_model` would create, with one block in memory at a time."""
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
        write_model(model, base_files, layout, tensor_named, folder, torch.float32)


def write_adapter(
    weights: ExactWeights, base: str, folder: Path | None, to_resume: bool = True
) -> None:
    """Write one PEFT adapter. For LoRA it holds the finished cycles and the current A and B."""
    adapter = Adapter(updates=_lora_updates(weights, to_resume))
    if weights.keep_cycles:
        trained = {name: weights.tensor(name, False).cpu() for name in sorted(weights.trained())}
        adapter.tensors = weights.replaced | trained
        adapter.token_rows = _token_rows(weights, adapter)
        # PEFT trains a copy of a saved module, so both of two tied weights must be saved.
        ties = {name: source for name, source in weights.tied.items() if source in adapter.tensors}
        adapter.tensors |= {name: adapter.tensors[source] for name, source in ties.items()}
    adapter.config = peft_options(adapter, base, weights.layout)
    if folder and adapter.updates:
        linear = [name for name, u in adapter.updates.items() if not (u.embedding or u.experts)]
        adapter.config["fan_in_fan_out"] = any(map(is_transposed, map(weights.base_layer, linear)))
        write_peft(adapter if to_resume else for_serving(adapter), folder)
    elif folder:
        _write_tuner(weights, adapter, folder)


def peft_options(adapter: Adapter, base: str, all_names: Iterable[str]) -> dict[str, Any]:
    """The adapter_config.json entries that make PEFT load the fully trained tensors.

    A module that is saved whole goes in `modules_to_save`. PEFT finds other tensors by name.
    """
    owners = {name.rpartition(".")[0] for name in adapter.tensors} - adapter.updates.keys()
    unsaved = set(all_names) - adapter.tensors.keys()
    whole = [owner for owner in owners if not any(n.startswith(f"{owner}.") for n in unsaved)]
    outermost = sorted(name for name in whole if not any(name.startswith(f"{o}.") for o in whole))
    loose = [name for name in adapter.tensors if name.rpartition(".")[0] not in outermost]
    options = base_entries(base) | {"task_type": "CAUSAL_LM"}
    if adapter.updates:
        options["bias"] = "all" if any(name.endswith("bias") for name in loose) else "none"
    return options | {"modules_to_save": outermost or None}


def _lora_updates(weights: ExactWeights, to_resume: bool) -> dict[str, Update]:
    live, updates = lora_layers(weights.model), {}
    in_order = dict(weights.model.named_modules())
    for module in (name for name in in_order if name in live or name in weights.cycles):
        current = []
        if module in live:
            a, b = map(whole, factors(live[module]))
            kept: Any = slice(None) if to_resume else used_components(a, b)
            current = [a[kept], weights.at_first_scale(module, b[:, kept])]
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


def _token_rows(weights: ExactWeights, adapter: Adapter) -> dict[str, dict[int, torch.Tensor]]:
    """The trained rows by layer and token id. If PEFT cannot load them, add the matrix instead.

    PEFT loads single rows only with LoRA, and only in a layer that the adapter changes in no other
    way. Otherwise the whole matrix goes into `adapter.tensors`.
    """
    found = {}
    changed = {*adapter.updates, *(name.rpartition(".")[0] for name in adapter.tensors)}
    for rows in dict.fromkeys(token_rows(weights.model).values()):
        owner = rows.layers[0]
        if adapter.updates and changed.isdisjoint(rows.layers):
            found[owner] = dict(zip(rows.ids, whole(rows.weight), strict=True))
        else:
            adapter.tensors[f"{owner}.weight"] = weights.tensor(f"{owner}.weight", False).cpu()
            adapter.updates.pop(owner, None)  # the matrix already includes this update
    return found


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
    write_adapter_weights(tensors, folder)


def write_tensors(
    folder: Path | None,
    specs: Specs,
    tensors: Iterable[torch.Tensor],
    stem: str,
) -> None:
    if folder:
        folder.mkdir(exist_ok=True)
        write_shards(folder, specs, (tensor.cpu() for tensor in tensors), stem=stem)
    else:
        _join_gathers(tensors)


def _join_gathers(tensors: Iterable[torch.Tensor]) -> None:
    """On a rank that does not write, take part in the all-gather of each tensor.

    Wait for each one. NCCL's timeout starts when a gather is queued, so a rank that queued them
    all at once would time out while the main rank is still writing.
    """
    for tensor in tensors:
        torch.get_device_module(tensor.device).synchronize()


def _layer_of(name: str) -> str:
    match = re.match(r".*?\.\d+\.", name)
    return match[0] if match else name.rpartition(".")[0]
