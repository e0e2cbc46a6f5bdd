"""Which modules get an adapter, and which are trained in full."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from relora.config import Config
from relora.formats.transformers_model import blocks_of, tied_weights
from relora.util.errors import UserError, did_you_mean
from relora.weights.experts import stack_names
from relora.weights.precision import is_plain_linear

# The layers through which a block writes to the residual stream.
OUTPUT_PROJECTIONS = "o_proj|out_proj|down_proj|c_proj|dense|dense_4h_to_h|fc2|fc_out|w2|wo"
# Mamba's kernels read these layers' weights directly, which would bypass an adapter.
_READ_DIRECTLY = re.compile(r"\.(mixer|mamba)\.(out|dt)_proj$")
# Text gives these layers no gradient. They choose tokens to attend to, or serve images, sound or an
# encoder, or the model reads their weight without calling them.
_GETS_NO_GRADIENT = re.compile(
    r"\.(indexer|encoder_attn|cross_attn|crossattention|pooler|patcher|image_encoder|"
    r"visual_projection|embed_tokens_extend|correction_coefs|router\.classifier)(\.|$)"
)


@dataclass(frozen=True)
class Selection:
    adapted: list[str]  # modules
    trained: set[str]  # parameters
    projected: set[str] = field(default_factory=set)  # the trained parameters that GaLore updates


def select_adapted(model: PreTrainedModel, config: Config) -> Selection:
    from_scratch = config.model_config is not None
    excluded = matching_modules(model, config.exclude_modules or [], "--exclude_modules")
    targets, saved = config.target_modules, config.modules_to_save
    return select_targets(model, targets, saved, from_scratch, excluded)


def select_unfrozen(model: PreTrainedModel, config: Config) -> Selection:
    names = _matching_parameters(model, config.freeze_modules or [], "--freeze_modules")
    if config.freeze_layers:
        blocks = decoder_blocks(model)
        lower = map(re.escape, blocks[: round(config.freeze_layers * len(blocks))])
        names |= _matching_parameters(model, ["all-embedding", *lower], "--freeze_layers")
    for tie in tied_weights(model).items():
        if names.intersection(tie):
            names.update(tie)
    trained = parameters_of(model, text_modules(model)) - names
    trained |= _matching_parameters(model, config.trainable_modules or [], "--trainable_modules")
    if not trained:
        raise UserError("--freeze_modules and --freeze_layers leave nothing to train.")
    return Selection([], trained)


def _matching_parameters(model: PreTrainedModel, patterns: list[str], flag: str) -> set[str]:
    """A pattern may name modules or single parameters."""
    every, found = parameters_of(model, list(_parameter_owners(model))), set()
    for pattern in _split(patterns):
        named = set(filter(_regex(pattern, flag).fullmatch, every))
        found |= named or parameters_of(model, matching_modules(model, [pattern], flag))
    return found


def select_projected(model: PreTrainedModel, config: Config) -> Selection:
    targets = matching_modules(model, config.target_modules or ["all-linear"], "--target_modules")
    matrices = {n for n in parameters_of(model, targets) if model.get_parameter(n).ndim == 2}
    return Selection([], parameters_of(model, text_modules(model)) | matrices, matrices)


def select_targets(
    model: PreTrainedModel,
    target_modules: list[str] | None,
    modules_to_save: list[str] | None,
    from_scratch: bool,
    excluded: Sequence[str] = (),
) -> Selection:
    """Choose what to adapt. Modules in both lists, and targeted norms, are trained in full."""
    saved = []
    if modules_to_save not in (None, ["none"]):
        saved = matching_modules(model, modules_to_save or [], "--modules_to_save")
    adapted = []
    for pattern in _split(target_modules or ["all-linear"]):
        if experts := _expert_targets(model, pattern):
            adapted += _trainable_by_peft(model, experts)
            continue
        matches = matching_modules(model, [pattern], "--target_modules")
        norms = [name for name in matches if _is_norm(model.get_submodule(name))]
        adaptable = [name for name in matches if takes_adapter(model.get_submodule(name))]
        if not norms and not adaptable:
            raise UserError(
                f"--target_modules {pattern} matches {matches[0]}, a "
                f"{type(model.get_submodule(matches[0])).__name__}, and only linear layers and "
                "embeddings take adapters. To train it in full, name it in --modules_to_save."
            )
        saved += norms
        adapted += _trainable_by_peft(model, adaptable) if pattern == "all-linear" else adaptable
    left_out = [*saved, *excluded]
    wanted = set(adapted) - set(left_out) - parameters_of(model, left_out)
    adapted = [
        name for name in [*dict(model.named_modules()), *stack_names(model)] if name in wanted
    ]
    if not adapted:
        raise UserError(
            "nothing is left to adapt: every target is a norm, excluded or in --modules_to_save. "
            "Add a linear layer to --target_modules, or use --method full."
        )
    if modules_to_save is None and from_scratch:
        trained = parameters_of(model, text_modules(model))
        trained -= {*adapted, *(f"{name}.weight" for name in adapted)}
    else:
        trained = parameters_of(model, saved)
    return Selection(adapted, trained)


def _expert_targets(model: PreTrainedModel, pattern: str) -> list[str]:
    """Return the experts for `all-experts`, or the fused ones if no linear layer matches."""
    owners, text = _parameter_owners(model), text_modules(model)
    stacks = stack_names(model)
    if pattern != "all-experts":
        regex = _regex(pattern, "--target_modules")
        is_linear = any(regex.fullmatch(n) and is_plain_linear(m) for n, m in owners.items())
        return [] if is_linear else list(filter(regex.fullmatch, stacks))
    found = [
        name for name in text if re.search(r"experts?\.", name) and is_plain_linear(owners[name])
    ]
    found += [name for name in stacks if name.rpartition(".")[0] in text]
    if not found:
        raise UserError(
            f"--target_modules all-experts: {type(model).__name__} has no experts that are linear "
            "layers or stacks of them. Use all-linear."
        )
    return found


def _trainable_by_peft(model: PreTrainedModel, names: list[str]) -> list[str]:
    """Drop the layers that get no gradient, and those whose adapter keys PEFT renames on load."""
    rules = [
        rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)
    ]
    keys = {name: f"base_model.model.{name}.lora_A.weight" for name in names}
    loadable = [n for n, key in keys.items() if rename_source_key(key, rules, [])[0].endswith(key)]
    return [name for name in loadable if not _GETS_NO_GRADIENT.search(name)]


def _regex(pattern: str, flag: str) -> re.Pattern:
    try:
        return re.compile(rf"(.*\.)?(?:{pattern})(\..*)?")
    except re.error as error:
        raise UserError(f"{flag} {pattern} is not a valid regex ({error.msg}).") from None


def matching_modules(model: PreTrainedModel, patterns: list[str], flag: str) -> list[str]:
    """Return the modules that own parameters and match a pattern, or lie inside a match."""
    head = model.get_output_embeddings()
    keywords: dict[str, Callable[[str, nn.Module], bool]] = {
        "all-linear": lambda name, module: (
            is_plain_linear(module) and module is not head and not _READ_DIRECTLY.search(name)
        ),
        "all-embedding": lambda _, module: isinstance(module, nn.Embedding),
        "all-experts": lambda name, _: re.search(r"experts?(\.|$)", name) is not None,
        "all-norm": lambda _, module: _is_norm(module),
    }
    owners = _parameter_owners(model)
    found = []
    for pattern in _split(patterns):
        if pattern in keywords:
            matches = [
                name for name in text_modules(model) if keywords[pattern](name, owners[name])
            ]
        else:
            matches = list(filter(_regex(pattern, flag).fullmatch, owners))
        if not matches:
            short = [*keywords, *(name.rpartition(".")[2] for name in owners)]
            experts = " For its fused experts, use all-experts." if stack_names(model) else ""
            raise UserError(
                f"{flag} {pattern} matches nothing.{did_you_mean(pattern, short)} "
                f"This model has: {', '.join(without_layer_numbers(list(owners)))}.{experts}"
            )
        found += matches
    return found


def text_modules(model: PreTrainedModel) -> list[str]:
    """The modules with parameters that text passes through: no vision tower, no projector."""
    owners = _parameter_owners(model)
    if model.config.get_text_config() is model.config:
        return list(owners)
    reached = {*model.get_decoder().modules(), model.get_output_embeddings()}
    return [name for name, module in owners.items() if module in reached]


def model_width(model: PreTrainedModel) -> int:
    """Return `hidden_size`, or the embedding's width for a model whose config lacks it."""
    width = getattr(model.config.get_text_config(), "hidden_size", None)
    return width or model.get_input_embeddings().weight.shape[1]


def decoder_blocks(model: PreTrainedModel) -> list[str]:
    blocks = set(blocks_of(model.get_decoder()))
    return [name for name, module in model.named_modules() if module in blocks]


def may_leave_gradients_out(model: PreTrainedModel, selection: Selection) -> bool:
    """Whether a trained parameter may get no gradient, as in a vision tower or an unused expert."""
    is_multimodal = model.config.get_text_config() is not model.config
    return is_multimodal or has_single_experts([*selection.adapted, *selection.trained])


def has_single_experts(names: list[str]) -> bool:
    return any(re.search(r"experts\.\w*\d+\.", name) for name in names)


def parameters_of(model: nn.Module, modules: list[str]) -> set[str]:
    return {
        name
        for module in modules
        for name, _ in model.get_submodule(module).named_parameters(module, recurse=False)
    }


def without_layer_numbers(names: list[str]) -> list[str]:
    return list(dict.fromkeys(re.sub(r"\.\d+(?=\.|$)", ".N", name) for name in names))


def _parameter_owners(model: nn.Module) -> dict[str, nn.Module]:
    return {name: m for name, m in model.named_modules() if list(m.parameters(recurse=False))}


def _split(patterns: list[str]) -> list[str]:
    """Split patterns such as `q_proj,v_proj` at commas, except inside a regex's braces."""
    parts = (part for pattern in patterns for part in re.split(r",(?![^{]*})", pattern))
    return [part.strip() for part in parts if part.strip()]


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def takes_adapter(module: nn.Module) -> bool:
    """True for plain linear layers and for embeddings that look up ids.

    A position embedding may take other inputs than ids, which its adapter could not handle.
    """
    is_lookup = type(module).forward is nn.Embedding.forward or hasattr(module, "embed_scale")
    return is_plain_linear(module) or (isinstance(module, nn.Embedding) and is_lookup)
