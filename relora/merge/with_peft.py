"""Merging what cannot be streamed: the model is loaded, and PEFT does it."""

import hashlib
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from relora.formats.adapter import Adapter
from relora.formats.layout import Layout, build_config, layout_of, untie_parameters
from relora.formats.peft import readable_by_peft, write_peft
from relora.formats.peft_experts import name_parameters
from relora.formats.streaming import Change, same_values
from relora.util.errors import UserError
from relora.util.hub import read_json


def needs_peft(adapter: Adapter, layout: Layout) -> str | None:
    """Return why PEFT must merge this adapter, or None if it can be streamed."""
    init = str(adapter.config.get("init_lora_weights"))
    if init in ("lora_ga", "corda", "astra") or init.startswith("pissa_niter"):
        raise UserError(
            f"the init {init} changed the base in a way that the adapter does not record. "
            "Save it with PEFT's path_initial_model_for_weight_conversion; or pass the changed "
            "model as --base, and set init_lora_weights to true in adapter_config.json."
        )
    for option in ("layer_replication", "alora_invocation_tokens", "num_virtual_tokens"):
        if adapter.config.get(option):
            raise UserError(f"an adapter with {option} has no merged form. Use it unmerged.")
    if adapter.not_plain:
        return adapter.not_plain
    for name in [*adapter.tensors, *(f"{module}.weight" for module in adapter.updates)]:
        if layout.resolve(name.removesuffix("weight") + "in_proj_weight"):
            return f"the attention module of {name}"
    owners = {name.rpartition(".")[0] for name in layout.rearranged}
    for module in [*adapter.updates, *(name.rpartition(".")[0] for name in adapter.tensors)]:
        if module.replace(".base_layer", "") in owners:
            return f"{module}, which is stored in another layout"
    return None


def load_in_fp32(folder: Path, layout: Layout, entries: dict[str, Any] | None = None) -> Any:
    """Load the model in fp32, with the class, vocabulary and labels of the output.

    `entries`, if given, are used instead of the folder's config.json.
    """
    import transformers  # slow to import, and a streamed merge does not need it

    transformers.logging.disable_progress_bar()  # --verify loads four times
    cls, wanted = type(layout.model), layout.model.config
    config = build_config(type(wanted), entries or read_json(folder / "config.json"), folder)
    config.id2label, config.label2id = wanted.id2label, wanted.label2id
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # weights that the files lack must be the same in every load
        model = cls.from_pretrained(
            folder, config=config, dtype=torch.float32, ignore_mismatched_sizes=layout.resized
        )
        vocabulary = getattr(wanted.get_text_config(), "vocab_size", None)
        if vocabulary != getattr(config.get_text_config(), "vocab_size", None):
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model.requires_grad_(False)


def merge_into(model: Any, adapter: Adapter, layout: Layout | None = None) -> Any:
    """Merge the adapter with PEFT's own code, and return the model with its weights untied."""
    wrapped = attach(model, adapter, layout)
    untie_parameters(wrapped)  # or PEFT adds a head's update to the embedding too
    with _explain_peft_errors("merge", "Use it unmerged."):
        return wrapped.merge_and_unload(safe_merge=True)


def tensors_changed_by_peft(
    model: Any, adapter: Adapter, layout: Layout
) -> dict[str, torch.Tensor]:
    """Merge into `model` in place with PEFT, and return the changed tensors by name in memory."""
    before = {name: _fingerprint(tensor) for name, tensor in model.state_dict().items()}
    state = merge_into(model, adapter, layout).state_dict()
    if new := state.keys() - before.keys():
        raise UserError(f"the adapter adds {min(new)}, which the base lacks. Use it unmerged.")
    return {name: tensor for name, tensor in state.items() if _fingerprint(tensor) != before[name]}


def changes_by_peft(
    model: Any, adapter: Adapter, weight: float, layout: Layout, stored: dict[str, torch.Tensor]
) -> dict[str, Change]:
    """Return PEFT's merge as replacement tensors, to be weighted, rounded and written as usual."""
    from transformers.core_model_loading import revert_weight_conversion

    changed = tensors_changed_by_peft(model, adapter, layout)
    rearranged = layout.rearranged
    if changed.keys() & rearranged:  # one stored tensor may be made of several in memory
        state = {name: tensor for name, tensor in model.state_dict().items() if name in rearranged}
        changed = {name: tensor for name, tensor in changed.items() if name not in rearranged}
        for key, tensor in revert_weight_conversion(model, state).items():
            if key not in stored or stored[key].shape != tensor.shape:
                raise UserError(f"{key} is stored in an unknown layout. Save the base again.")
            if not same_values(tensor, stored[key]):
                changed[key] = tensor
                layout.add_as_stored(key, tensor)
    return {name: Change(weight, tensor) for name, tensor in changed.items()}


def attach(model: Any, adapter: Adapter, layout: Layout | None) -> Any:
    """Wrap `model` with PEFT and load the adapter, refusing any missing or unused tensor."""
    import peft

    names = layout or layout_of(model, {}, {})

    def resolve(name: str) -> str:
        return names.resolve(name) or name

    def resolve_module(module: str) -> str:
        return resolve(f"{module}.weight").removesuffix(".weight")

    named = name_parameters(adapter, names)
    with tempfile.TemporaryDirectory() as scratch:
        folder = None if named.is_amended else adapter.peft_folder
        if folder is None or any(resolve_module(module) != module for module in adapter.updates):
            folder = Path(scratch)
            order = {name: number for number, name in enumerate(model.state_dict())}
            modules = sorted(named.updates, key=lambda module: order.get(module, 0))
            updates = {resolve_module(module): named.updates[module] for module in modules}
            tensors = {resolve(name): t for name, t in adapter.tensors.items()}
            rows = {resolve_module(layer): own for layer, own in adapter.token_rows.items()}
            write_peft(replace(named, updates=updates, tensors=tensors, token_rows=rows), folder)
        else:
            folder = readable_by_peft(folder, Path(scratch))
        with _explain_peft_errors("load", "Check its adapter_config.json and --base."):
            config = peft.PeftConfig.from_pretrained(folder)
            config.base_model_name_or_path = model.name_or_path
            wrapped = peft.get_peft_model(model, config)
            result = wrapped.load_adapter(str(folder), "default", torch_device="cpu")
    # With a changed vocabulary, PEFT saves a second copy of a saved module, and of a tied head that
    # shares the embedding's trained rows, and then ignores it.
    copies = [".modules_to_save."]
    copies += [f"{n}." for n, m in wrapped.named_modules() if _shares_rows(m)]
    extra = [key for key in result.unexpected_keys if not any(part in key for part in copies)]
    if unused := [*extra, *result.missing_keys]:
        raise UserError(f"{unused[0]} is in only one of the adapter and the model. Check --base.")
    return wrapped.eval()


def _shares_rows(module: Any) -> bool:
    return bool(getattr(getattr(module, "token_adapter", None), "tied_adapter", None))


@contextmanager
def _explain_peft_errors(action: str, remedy: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*tie_word_embeddings")  # ties are handled here
        try:
            yield
        except Exception as error:
            raise UserError(f"PEFT cannot {action} this adapter ({error!r}). {remedy}") from error


def _fingerprint(tensor: torch.Tensor) -> bytes:
    return hashlib.sha1(tensor.detach().contiguous().numpy().tobytes()).digest()
