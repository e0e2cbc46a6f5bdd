"""A model's rows for new tokens, in its embedding and its head."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from relora.formats.weight_files import copied

_BLOCK = 4096  # rows of a matrix that are in float32 at once


def vocabulary_size(model: PreTrainedModel) -> int:
    return model.config.get_text_config().vocab_size


def grow_vocabulary(model: PreTrainedModel, size: int) -> None:
    """To at least `size` rows. The new ones are the mean of the old."""
    before = vocabulary_size(model)
    if size > before:
        with no_init_weights():
            model.resize_token_embeddings(size, mean_resizing=False)  # whose mean has random noise
        start_from_mean(model, range(before, size))


def start_from_mean(model: PreTrainedModel, ids: Sequence[int]) -> None:
    """Each of these rows becomes the mean of those before them, which leaves out spare rows.

    A new token is then as likely as an average one, so the model's predictions hardly change.
    """
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    for parameter in {*head.parameters(), *embedding.parameters()}:
        if ids and not parameter.is_meta:
            rows = copied(parameter.data)  # a mapped tensor is read-only
            old = rows[: min(ids)]
            sums = [block.sum(0, dtype=torch.float32) for block in old.split(_BLOCK)]
            rows[list(ids)] = (torch.stack(sums).sum(0) / len(old)).to(rows.dtype)
            parameter.data = rows
