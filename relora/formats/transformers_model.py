"""Building a transformers model: on the meta device, from weight files, or with random weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from relora.formats.base_files import BaseFiles, written_config
from relora.formats.float32 import keys_kept_in_float32
from relora.formats.layout import Layout, build_config, layout_of, untie_parameters
from relora.formats.model_config import changed_config
from relora.formats.weight_files import Unfused, commonest_dtype, map_base
from relora.seeds import derive_seed
from relora.util.errors import UserError, warn
from relora.util.hub import read_json


@dataclass
class LoadedModel:
    model: PreTrainedModel
    base_files: BaseFiles = field(default_factory=BaseFiles)
    # Fused experts whose parameter is still empty, each with the tensors that will fill it.
    unread_experts: dict[nn.Parameter, Unfused] = field(default_factory=dict)


def read_model_config(
    path: Path, trust_remote_code: bool, changes: dict[str, Any] | None = None
) -> PreTrainedConfig:
    """Load a causal LM's config, with `changes` (an adapter's `model_config`) applied."""
    if path.is_dir() and not (path / "config.json").is_file():
        raise UserError(f"{path} has no config.json. Pass the folder of a transformers model.")
    file = path / "config.json" if path.is_dir() else path
    entries = changed_config(read_json(file), changes or {})
    try:
        config = AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
        if changes:
            config = build_config(type(config), entries, path)
    except Exception as error:  # config classes validate with many error types
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{path} has its own code. Read it, then pass --trust_remote_code."
            ) from error
        raise UserError(f"{path} is not a usable model config: {error}") from error
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder or (is_encoder and not getattr(config, "is_decoder", False)):
        raise UserError(f"{path} is a {config.model_type} model, not a causal language model.")
    return config


def auto_class_for(config: PreTrainedConfig) -> Any:
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def build_empty_model(config: PreTrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    """Build the model with its parameters on the meta device, so that it takes no memory."""
    try:
        with init_empty_weights(include_buffers=False):
            model = auto_class_for(config).from_config(
                copy.deepcopy(config), dtype=torch.float32, trust_remote_code=trust_remote_code
            )
    except Exception as error:  # such as a size that the config lacks, or a missing library
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot build a causal language model from this config: {cause}"
        ) from error
    model.tie_weights()
    return model


def load_model(
    folder: Path,
    trust_remote_code: bool = False,
    read_experts: bool = True,
    changes: dict[str, Any] | None = None,
    dtype: torch.dtype | None = None,
) -> LoadedModel:
    """Load a model whose weights stay memory-mapped and read-only until `place` copies them.

    Fusing experts copies all of them. With `read_experts=False`, that is left to `place` too.
    """
    empty = build_empty_model(
        read_model_config(folder, trust_remote_code, changes), trust_remote_code
    )
    # Some models' init code writes into small tensors as they load, and mapped ones are read-only.
    tensors = {name: t if t.ndim > 1 else t.clone() for name, t in map_base(folder).items()}
    layout = layout_of(empty, {}, tensors)
    unused_tensors = {key: tensors[key] for key in layout.unused}
    dtype = dtype or _lossless_dtype(layout, tensors)
    unread = {} if read_experts else _leave_experts_unread(layout, tensors)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its loading report is replaced by the lines below
    try:
        with _skip_init_of_loaded_embeddings():
            model, report = type(empty).from_pretrained(
                None,
                config=copy.deepcopy(empty.config),
                state_dict=tensors,
                dtype=dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                use_kernels=False,  # or a loaded model would run other code than a random one
            )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if unfit := [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]:
        raise UserError(
            f"{folder} does not fit its config.json: {len(unfit)} weights are missing or have "
            f"a different shape, such as {min(unfit)}."
        )
    if unused := report["unexpected_keys"]:
        warn(f"{len(unused)} tensors in {folder} are not used in training, such as {min(unused)}.")
    if unread:
        # Experts are loaded later, so transformers has not recorded their key conversions yet.
        # The export needs those to write the original names back.
        model._weight_conversions = layout.conversions
    stored = model.state_dict(keep_vars=True)
    for name, key in layout.stored_as.items():  # undo a 16-bit load's rounding of float32 tensors
        is_16_bit = name in stored and stored[name].dtype in (torch.bfloat16, torch.float16)
        if is_16_bit and key in tensors and tensors[key].dtype == torch.float32:
            stored[name].data = tensors[key]
    for name, buffer in empty.named_buffers():
        if name not in stored:  # non-persistent buffers, which a 16-bit load has rounded
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, buffer.clone())
    if (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    config = changed_config(read_json(folder / "config.json"), changes or {})
    base_files = BaseFiles(config, written_config(model), layout.stored_as, unused_tensors)
    experts = {model.get_parameter(name): stack for name, stack in unread.items()}
    return LoadedModel(model, base_files, experts)


def _lossless_dtype(layout: Layout, tensors: dict[str, torch.Tensor]) -> torch.dtype:
    """Return the files' 16-bit dtype if that loses nothing, and otherwise float32.

    Loading 16-bit files in float32 copies them all into memory. So where most weights are 16-bit,
    `load_model` puts back the float32 tensors, unless transformers rearranges them as it loads.
    """
    dtypes = {key: tensor.dtype for key, tensor in tensors.items() if tensor.is_floating_point()}
    others = set(dtypes.values()) - {torch.float32}
    if len(others) != 1:
        return torch.float32
    dtype, fp32_keys = others.pop(), {key for key in dtypes if dtypes[key] == torch.float32}
    if commonest_dtype(tensors) == dtype:
        fp32_keys -= {*layout.stored_as.values()}
    return (
        dtype
        if not fp32_keys or fp32_keys <= keys_kept_in_float32(layout, dtype)
        else torch.float32
    )


@contextmanager
def _skip_init_of_loaded_embeddings() -> Iterator[None]:
    """Skip the init of loaded embeddings, since some models' init zeroes their padding row."""
    initialise = PreTrainedModel._initialize_weights

    def unless_loaded(model: PreTrainedModel, module: nn.Module, *options: Any) -> None:
        if not (isinstance(module, nn.Embedding) and hasattr(module.weight, "_is_hf_initialized")):
            initialise(model, module, *options)

    PreTrainedModel._initialize_weights = unless_loaded
    try:
        yield
    finally:
        PreTrainedModel._initialize_weights = initialise


def _leave_experts_unread(layout: Layout, tensors: dict[str, torch.Tensor]) -> dict[str, Unfused]:
    """Replace fused experts in `tensors` with empty tensors, which use no memory until written."""
    unread = {}
    for name in layout.experts.keys() & dict(layout.model.named_parameters()).keys():
        experts = layout.experts[name]
        count, *shape = layout.shapes[name]
        parts = [[tensors[key] for key in keys] for keys in experts]
        joined = [[sum(map(len, own)), *{part.shape[-1] for part in own}] for own in parts]
        if len(joined) == count and all(found == shape for found in joined):
            for key in (key for keys in experts for key in keys):
                del tensors[key]
            unread[name] = Unfused(parts)
            tensors[name] = torch.empty(count, *shape, dtype=unread[name].dtype)
    return unread


def stored_dtype(folder: Path) -> torch.dtype:
    """Return the dtype that most of a saved model's weights have."""
    return commonest_dtype(map_base(folder))


def random_model(empty: PreTrainedModel, seed: int) -> PreTrainedModel:
    torch.manual_seed(seed)  # for tensors that only a module's constructor initialises
    model = type(empty)._from_config(copy.deepcopy(empty.config), dtype=torch.float32)
    for _ in initialise_in_parts(model, seed):
        pass
    return model


def initialise_in_parts(model: PreTrainedModel, seed: int) -> Iterator[list[nn.Module]]:
    """Initialise the modules outside the blocks, then each block, yielding each part's modules.

    Each part has its own seed and is allocated only when its turn comes, so that a model too large
    for one process can start from the same weights.
    """
    parts = [list(block.modules()) for block in blocks_of(model)]
    in_blocks = {module for part in parts for module in part}
    parts.insert(0, [module for module in model.modules() if module not in in_blocks])
    for module in model.modules():
        vars(module)["_is_hf_initialized"] = True
    for number, part in enumerate(parts):
        for module in part:
            vars(module)["_is_hf_initialized"] = False
            for name, parameter in module.named_parameters(recurse=False):
                start = torch.full(parameter.shape, torch.nan) if parameter.is_meta else parameter
                setattr(module, name, nn.Parameter(start.detach().clone()))
        torch.manual_seed(derive_seed("weights", seed, number))
        model.initialize_weights()
        if number == 0:
            model.tie_weights()
        yield part


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the transformer blocks: the items of the outermost `nn.ModuleList`s."""
    blocks = []
    for child in model.children():
        if isinstance(child, nn.ModuleList):
            blocks += [block for block in child if not isinstance(block, nn.ModuleList)]
        else:
            blocks += blocks_of(child)
    return blocks


def tied_weights(model: PreTrainedModel) -> dict[str, str]:
    """Map each tied parameter's name to the name of the parameter that it is tied to."""
    return model.get_expanded_tied_weights_keys(all_submodels=True)


def plain_layout(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Return a meta tensor for each name that the model's weight files would hold."""
    left_out = {*tied_weights(model), *(model._keys_to_ignore_on_save or ())}
    return {name: t.to("meta") for name, t in model.state_dict().items() if name not in left_out}


def untie(model: PreTrainedModel) -> None:
    untie_parameters(model, clone=False)  # `place` copies each of them later
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config.tie_word_embeddings = False
