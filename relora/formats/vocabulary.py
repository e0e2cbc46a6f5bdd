"""Adding rows for new tokens to a model's embeddings and LM head."""

import copy
from collections.abc import Sequence

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from relora.formats.weight_files import copied
from relora.util.errors import UserError

_BLOCK = 4096  # rows of a matrix that are in float32 at once


def vocabulary_size(model: PreTrainedModel) -> int:
    return model.config.get_text_config().vocab_size


def token_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the embedding, the LM head, and the per-layer embedding of some Gemma models."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if module in ends or name.endswith("embed_tokens_per_layer")
    }


def token_parameters(model: PreTrainedModel) -> set[nn.Parameter]:
    """Return the weights and biases of `token_layers`, without any norm inside an embedding."""
    return {p for layer in token_layers(model).values() for p in layer.parameters(recurse=False)}


def check_can_grow(empty: PreTrainedModel) -> None:
    """Refuse a model that `resize_token_embeddings` would leave at odds with its own config."""
    refusal = f"this {empty.config.model_type} model cannot take new tokens"
    remedy = "Train with the base's own tokens, and no --vocab_multiple."
    size, grown = vocabulary_size(empty), copy.deepcopy(empty)
    try:
        grow_vocabulary(grown, size + 1)
    except (AttributeError, NotImplementedError) as error:
        raise UserError(f"{refusal}, since transformers cannot resize it. {remedy}") from error
    with torch.device("meta"):
        reloaded = type(grown)._from_config(grown.config).state_dict()
    before, handled = empty.state_dict(), token_parameters(grown)
    for name, tensor in grown.state_dict(keep_vars=True).items():
        rows_fit = tensor in handled and len(before[name]) == size
        is_known = rows_fit or tensor.shape == before[name].shape
        if not is_known or tensor.shape != reloaded[name].shape:
            raise UserError(f"{refusal}, since {name} would not grow by their rows. {remedy}")


def grow_vocabulary(model: PreTrainedModel, size: int) -> None:
    """Grow the vocabulary to at least `size` tokens. New rows are the mean of the old ones."""
    before = vocabulary_size(model)
    if size > before:
        with no_init_weights():
            # `mean_resizing` would add random noise to the mean.
            model.resize_token_embeddings(size, mean_resizing=False)
        start_from_mean(model, range(before, size))


def start_from_mean(model: PreTrainedModel, ids: Sequence[int]) -> None:
    """Set the rows `ids` to the mean of all rows before them, which leaves out unused padding.

    A new token is then as likely as an average one, so the model's predictions hardly change.
    """
    for parameter in token_parameters(model):
        if ids and not parameter.is_meta:
            rows = copied(parameter.data)  # a mapped tensor is read-only
            old = rows[: min(ids)]
            sums = [block.sum(0, dtype=torch.float32) for block in old.split(_BLOCK)]
            rows[list(ids)] = (torch.stack(sums).sum(0) / len(old)).to(rows.dtype)
            parameter.data = rows
