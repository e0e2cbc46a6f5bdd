"""Mapping a model's parameter names, which adapters use, to the tensors in its weight files."""

import copy
import json
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from relora.formats.adapter import Adapter
from relora.formats.streaming import same_values
from relora.util.errors import UserError, warn

# These model types use nn.Linear, are stored as they are in memory, and have no tensor that
# must stay in float32. They can be merged without importing transformers.
_STORED_AS_IS = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3")
_LANGUAGE_TASKS = {"CAUSAL_LM": "AutoModelForCausalLM", "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM"}
_TASKS_WITH_A_NEW_HEAD = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}


@dataclass
class Layout:
    """Where a model's tensors are stored. Names are those in memory, unless marked as stored."""

    config: dict[str, Any]  # config.json, as the output will have it
    shapes: dict[str, torch.Size]
    stored_as: dict[str, str]
    loaded_into: dict[str, str] = field(default_factory=dict)  # stored name -> name in memory
    transposed: set[str] = field(default_factory=set)  # kept as (in, out)
    ties: list[list[str]] = field(default_factory=list)
    converted: set[str] = field(default_factory=set)  # rearranged by transformers as it loads
    # For each fused tensor, the stored names of every expert's parts.
    experts: dict[str, list[tuple[str, ...]]] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)  # stored names that the model has no place for
    conversions: list[Any] = field(default_factory=list)  # those of transformers that apply
    rename: Callable[[str], str] = str
    model: Any = None  # on the meta device
    is_unknown: bool = False  # transformers cannot build the model, so names are all we have
    resized: bool = False  # the adapters change the vocabulary size or the labels

    @property
    def rearranged(self) -> set[str]:
        """The converted tensors that cannot be streamed, which is all of them but fused experts."""
        return self.converted - self.experts.keys()

    def add_as_stored(self, key: str, tensor: torch.Tensor) -> None:
        """Register a stored tensor under its stored name, so that an adapter can refer to it."""
        self.shapes[key] = tensor.shape
        self.stored_as[key] = key

    def expert_parts(
        self, name: str, stored: dict[str, torch.Tensor]
    ) -> Iterator[tuple[int, str, slice]]:
        """Yield (expert, stored name, rows in that expert) for each part of a fused tensor."""
        for expert, keys in enumerate(self.experts.get(name, ())):
            start = 0
            for key in keys:
                yield expert, key, slice(start, start + len(stored[key]))
                start += len(stored[key])

    def twins(self, name: str) -> list[str]:
        """Return every name of a tensor: more than one if it is tied."""
        return next((group for group in self.ties if name in group), [name])

    def resolve(self, name: str) -> str | None:
        """Find the model's name for `name`, allowing for old names and for a `model.` prefix."""
        if name in self.shapes:
            return name
        spellings = [name, name.removeprefix("model."), f"model.{name}"]
        candidates = [*map(self.rename, spellings), *spellings]
        return next((found for found in candidates if found in self.shapes), None)


def find_layout(
    folder: Path,
    config: dict[str, Any],
    stored: dict[str, torch.Tensor],
    adapters: list[Adapter],
    needs_model: bool = False,
    trust_remote_code: bool = False,
) -> Layout:
    """Return the base's layout. The model is built on the meta device only if that is needed."""
    as_is = Layout(config, {n: t.shape for n, t in stored.items()}, {n: n for n in stored})
    names_suffice = not needs_model and all(_names_suffice(a, as_is) for a in adapters)
    if names_suffice and config.get("model_type") in _STORED_AS_IS:
        return as_is
    names = [name for adapter in adapters for name in adapter.tensors]
    names += [f"{module}.weight" for a in adapters for module in [*a.updates, *a.token_rows]]
    layouts = []
    cause = "its config.json names no model class"
    for class_name in _class_names(config, adapters):
        try:
            layouts.append(_inspect(folder, config, stored, class_name, trust_remote_code))
        except Exception as error:  # a class that this config lacks, or code that may not run
            cause = str(error).split("\n")[0][:200]
            continue
        if all(map(layouts[-1].resolve, names)):
            break
    if not layouts and names_suffice:
        if any(adapter.config.get("fan_in_fan_out") for adapter in adapters):
            as_is.transposed = set(stored)
        return replace(as_is, is_unknown=True)
    if not layouts:
        remedy = "Pass --trust_remote_code" if "auto_map" in config else "Update transformers"
        raise UserError(f"cannot build the model of {folder}/config.json ({cause}). {remedy}.")
    layout = max(layouts, key=lambda layout: sum(bool(layout.resolve(name)) for name in names))
    resized = _resized_config(layout, adapters)
    if resized == config:
        return layout
    try:
        layout = _inspect(folder, resized, stored, type(layout.model), trust_remote_code)
    except AssertionError as error:  # such as a padding token beyond the new vocabulary
        raise UserError(
            f"the adapter's vocabulary does not fit ({error}). Check --base."
        ) from error
    return replace(layout, resized=True)


def rows_by_weight(adapter: Adapter, layout: Layout) -> dict[str, dict[int, torch.Tensor]]:
    """Return the adapter's trained token rows by weight name, including a tied LM head."""
    found: dict[str, dict[int, torch.Tensor]] = {}
    for layer, rows in adapter.token_rows.items():
        name = layout.resolve(f"{layer}.weight") or f"{layer}.weight"
        if name in layout.transposed:  # an embedding
            found = dict.fromkeys(layout.twins(name), rows) | found
        found[name] = rows
    return found


def set_option(config: dict[str, Any], key: str, value: Any) -> None:
    for part in (config, config.get("text_config")):
        if isinstance(part, dict):
            part[key] = value


def _names_suffice(adapter: Adapter, layout: Layout) -> bool:
    """Whether the adapter can be merged by tensor name alone, without building the model.

    Nothing may be renamed or resized, or be an LM head or an embedding, since those may be tied.
    """
    vocabulary = layout.config.get("vocab_size")
    if adapter.not_plain or adapter.token_rows or not vocabulary:
        return False
    if adapter.config.get("target_parameters"):
        return False
    shapes: dict[str, Any] = {name: tensor.shape for name, tensor in adapter.tensors.items()}
    shapes |= {f"{name}.weight": layout.shapes.get(f"{name}.weight") for name in adapter.updates}
    return not any(update.embedding for update in adapter.updates.values()) and all(
        shape and shape == layout.shapes.get(name) and shape[0] != vocabulary
        for name, shape in shapes.items()
    )


def _class_names(config: dict[str, Any], adapters: list[Adapter]) -> Iterator[str]:
    """Return the model classes that the adapters may have been trained on, the likeliest first."""
    tasks = _LANGUAGE_TASKS | _TASKS_WITH_A_NEW_HEAD
    first, last = [], []
    has_head = re.search("For|Head", str(config.get("architectures")))
    for adapter in adapters:
        task = adapter.config.get("task_type")
        named = (adapter.config.get("auto_mapping") or {}).get("base_model_class")
        last.append(tasks.get(task or "", named))
        if adapter.not_plain or task in _TASKS_WITH_A_NEW_HEAD or not has_head:
            first.append(last[-1])
    custom = [name for name in config.get("auto_map") or () if name.startswith("AutoModel")]
    own = sorted(custom, key=len, reverse=True) + (config.get("architectures") or [])
    return filter(None, dict.fromkeys([*first, *own, *last, "AutoModel"]))


def build_config(cls: Any, config: dict[str, Any], folder: Path) -> Any:
    """Return the config that transformers would load from `folder` if its file held `config`."""
    with tempfile.TemporaryDirectory() as scratch:  # Infinity is only decoded from a file
        (Path(scratch) / "config.json").write_text(json.dumps(config), encoding="utf-8")
        return cls.from_pretrained(scratch, name_or_path=str(folder))


def _inspect(
    folder: Path, config: dict[str, Any], stored: dict[str, torch.Tensor], cls: Any, trust: bool
) -> Layout:
    import transformers

    found = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    built = build_config(type(found), config, folder)
    cls = getattr(transformers, cls) if isinstance(cls, str) else cls
    with torch.device("meta"):
        is_auto = hasattr(cls, "from_config")
        model = cls.from_config(built, trust_remote_code=trust) if is_auto else cls(built)
    return layout_of(model, config, stored)


def layout_of(model: Any, config: dict[str, Any], stored: dict[str, torch.Tensor]) -> Layout:
    import transformers
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    state = model.state_dict()
    transforms = get_model_conversion_mapping(model)
    renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]

    def rename(key: str) -> tuple[str, str | None]:
        prefix = model.base_model_prefix
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
        return (key, None) if name not in state and key in state else (name, pattern)

    def rename_only(key: str) -> str:
        name, converter_pattern = rename(key)
        return key if converter_pattern else name

    layout = Layout(config, {name: tensor.shape for name, tensor in state.items()}, {}, model=model)
    layout.rename = rename_only
    stacks: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = rename(key)
        layout.loaded_into[key] = name
        if name not in state:
            layout.unused.append(key)
        if pattern is None and name in state:
            layout.stored_as[name] = key
            continue
        if key not in state:  # adapters from older transformers use the stored names
            layout.add_as_stored(key, stored[key])
        if pattern is not None:
            converter = next(c for c in converters if pattern in c.source_patterns)
            first, *others = converter.target_patterns
            layout.converted |= {name, *(name.replace(first, other) for other in others)}
            steps = [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations]
            if steps[0] == ("MergeModulelist", 0) and steps[1:] in ([], [("Concatenate", 1)]):
                stacks[name][converter.source_patterns.index(pattern)].append(key)
    layout.conversions = [transform for transform in transforms if transform.was_used()]
    for name, parts in stacks.items():
        layout.experts[name] = list(zip(*(parts[part] for part in sorted(parts)), strict=True))

    for prefix, module in model.named_modules(remove_duplicate=False):
        flipped = isinstance(module, nn.Embedding | transformers.Conv1D)
        if flipped or getattr(module, "is_transposed", False):
            layout.transposed |= {name for name, _ in module.named_parameters(prefix, False)}
    layout.ties = _tied_groups(layout, stored)
    return layout


def _tied_groups(layout: Layout, stored: dict[str, torch.Tensor]) -> list[list[str]]:
    """Return the groups of tied names. As in transformers, unequal stored tensors are not tied."""
    names = defaultdict(list)
    for name, parameter in layout.model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    groups = [group for group in names.values() if len(group) > 1]
    for group in groups:
        present = [name for name in group if name in layout.stored_as]
        for name in present[1:]:
            if not same_values(*(stored[layout.stored_as[n]] for n in (present[0], name))):
                group.remove(name)
    return groups


def _resized_config(layout: Layout, adapters: list[Adapter]) -> dict[str, Any]:
    """Return the config with the vocabulary size and the labels of the adapters' own tensors."""
    config, built = copy.deepcopy(layout.config), layout.model.config
    vocabulary = getattr(built.get_text_config(), "vocab_size", 0)
    size = None
    for adapter in adapters:
        last_token = max((max(rows) for rows in adapter.token_rows.values()), default=-1)
        if last_token >= (size or vocabulary or 0):
            size = last_token + 1
            _check_new_rows(adapter, layout, range(vocabulary, size))
        for name, tensor in adapter.tensors.items():
            shape = layout.shapes.get(layout.resolve(name) or "")
            if (
                not (shape and tensor.shape)
                or tensor.shape == shape
                or tensor.shape[1:] != shape[1:]
            ):
                continue
            if shape[0] == vocabulary:
                size = len(tensor)
            elif shape[0] == built.num_labels:
                config.pop("num_labels", None)
                config["id2label"] = {str(label): f"LABEL_{label}" for label in range(len(tensor))}
                config["label2id"] = {f"LABEL_{label}": label for label in range(len(tensor))}
    if size:
        warn(f"the adapter changes the vocabulary from {vocabulary} to {size} tokens")
        set_option(config, "vocab_size", size)
        if hasattr(built.get_text_config(), "vocab_size_per_layer_input"):  # as transformers does
            set_option(config, "vocab_size_per_layer_input", size)
    return config


def _check_new_rows(adapter: Adapter, layout: Layout, new: range) -> None:
    """Refuse new tokens whose rows the adapter did not save: their random values are lost."""
    from relora.formats.vocabulary import token_layers  # which imports transformers

    trained = rows_by_weight(adapter, layout)
    saved = {layout.resolve(name) for name in adapter.tensors}
    for layer in token_layers(layout.model):
        weight = f"{layer}.weight"
        if saved.isdisjoint(layout.twins(weight)) and set(new).difference(trained.get(weight, ())):
            raise UserError(
                f"the adapter adds tokens, but lacks some of their rows in {weight}, which would "
                "be random. Train it with that layer in modules_to_save or trainable_token_indices."
            )


def untie_parameters(model: nn.Module, clone: bool = True) -> None:
    """Untie shared parameters. Without `clone`, they share memory until one is replaced."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if uses[parameter] > 1:
                data = parameter.data.clone() if clone else parameter.data
                setattr(module, name, nn.Parameter(data, parameter.requires_grad))
