"""Block expansion (LLaMA Pro, Wu et al., 2024): new blocks that start as the identity."""

import copy
import dataclasses
import math
import re

import torch
from transformers import PreTrainedModel

from relora.config import Config
from relora.formats.transformers_model import LoadedModel, build_empty_model
from relora.methods.targets import OUTPUT_PROJECTIONS, Selection, decoder_blocks
from relora.util.errors import UserError


def default_block_count(model: PreTrainedModel) -> int:
    return math.ceil(len(decoder_blocks(model)) / 4)


def expand(loaded: LoadedModel, config: Config) -> LoadedModel:
    """Return a deeper model. Each new block copies the previous one, with zeroed output layers."""
    model = loaded.model
    blocks = decoder_blocks(model)
    count = config.llamapro_blocks or 1
    if count > len(blocks):
        raise UserError(f"--llamapro_blocks {count} is more than the model's {len(blocks)} blocks.")
    depth, new = len(blocks) + count, _positions(len(blocks) + count, count)
    sources = [index - sum(position <= index for position in new) for index in range(depth)]

    deeper_config = copy.deepcopy(model.config)
    text_config = deeper_config.get_text_config()
    for name, value in list(vars(text_config).items()):
        if "layer" in name and isinstance(value, list) and len(value) == len(blocks):
            setattr(text_config, name, [value[source] for source in sources])
    text_config.num_hidden_layers = depth
    deeper = build_empty_model(deeper_config, config.trust_remote_code)
    deeper.generation_config = model.generation_config

    prefix = blocks[0].rpartition(".")[0]
    state = {k: v for k, v in model.state_dict().items() if not k.startswith(f"{prefix}.")}
    for index, source in enumerate(sources):
        for name, tensor in model.get_submodule(blocks[source]).state_dict().items():
            is_output = index in new and re.search(
                rf"(^|\.)({OUTPUT_PROJECTIONS})(\.|_bias|$)", name
            )
            state[f"{prefix}.{index}.{name}"] = torch.zeros_like(tensor) if is_output else tensor
    try:
        deeper.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise UserError(_unsupported(model, "its blocks differ by their position")) from error
    deeper.tie_weights()
    if not next(model.parameters()).is_meta:
        ids = torch.arange(4)[None]
        with torch.no_grad():
            before, after = (m.eval()(input_ids=ids).logits.float() for m in (model, deeper))
        if not torch.allclose(before, after, rtol=0.02, atol=0.02 * before.std().item()):
            raise UserError(_unsupported(model, "its new blocks would not start as the identity"))
    unused = _renumbered(loaded.base_files.unused, prefix, sources)
    return LoadedModel(deeper, dataclasses.replace(loaded.base_files, stored_as={}, unused=unused))


def select_new_blocks(model: PreTrainedModel, config: Config) -> Selection:
    blocks = decoder_blocks(model)
    new = [blocks[index] for index in _positions(len(blocks), config.llamapro_blocks or 1)]
    return Selection([], {n for b in new for n, _ in model.get_submodule(b).named_parameters(b)})


def _renumbered(
    tensors: dict[str, torch.Tensor], prefix: str, sources: list[int]
) -> dict[str, torch.Tensor]:
    """Renumber the checkpoint's unused tensors: each follows its block, or stays past the last."""
    in_block = re.compile(rf"((?:{re.escape(prefix)}|{prefix.rpartition('.')[2]})\.)(\d+)(\..*)")
    moved = {}
    for key, tensor in tensors.items():
        if not (match := in_block.fullmatch(key)):
            moved[key] = tensor
            continue
        number = int(match[2])
        places = [place for place, source in enumerate(sources) if source == number]
        for place in places or [number + len(sources) - len(set(sources))]:
            moved[f"{match[1]}{place}{match[3]}"] = tensor
    return moved


def _positions(depth: int, count: int) -> list[int]:
    return [(number + 1) * depth // count - 1 for number in range(count)]


def _unsupported(model: PreTrainedModel, reason: str) -> str:
    return f"--method llamapro does not work on {type(model).__name__}: {reason}."
