"""Which tokens a run adds to its base, and how many rows the embedding then has."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from relora.formats.peft import read_peft
from relora.formats.run_folder import Checkpoint
from relora.formats.saved_model import SavedModel
from relora.formats.vocabulary import (
    check_can_grow,
    token_layers,
    token_parameters,
    vocabulary_size,
)

_MOST_SHOWN = 20


@dataclass(frozen=True)
class NewTokens:
    ids: list[int]  # the tokens whose rows are trained
    unstarted: list[int]  # those of `ids` whose rows have yet to be initialised
    grown_to: int | None  # the embedding's size, if that is larger than the base model's
    saved_rows: int  # the embedding's size in the weights that the run starts from


def plan_new_tokens(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    added: list[int],
    source: SavedModel | None,
    checkpoint: Checkpoint | None,
    multiple: int,
) -> NewTokens:
    """Plan the embedding's growth. `model` has the base's shape; `added` are the new token ids."""
    base_rows = saved_rows = vocabulary_size(model)
    needed_rows = math.ceil(len(tokenizer) / multiple) * multiple
    if source and source.adapter and needed_rows > base_rows:
        saved_rows = _rows_of_adapter(model, source.adapter)
    earlier = checkpoint.manifest.new_tokens if checkpoint else []
    unstarted = [token for token in added if token not in earlier]
    size = max([saved_rows, *(token + 1 for token in unstarted)])
    if multiple > 1 and not checkpoint:
        padding = range(size, needed_rows)
        unstarted, size = [*unstarted, *padding], size + len(padding)
    grown_to = checkpoint.manifest.grown_to if checkpoint else None
    if size > base_rows:
        grown_to = size
    # An adapter must hold every row that its base lacks.
    ids = sorted({*earlier, *unstarted, *range(base_rows, size)})
    if ids and ids[-1] >= min(base_rows, *map(len, token_parameters(model))):
        check_can_grow(model)
    return NewTokens(ids, unstarted, grown_to, saved_rows)


def token_names(tokenizer: PreTrainedTokenizerBase, ids: Iterable[int]) -> str:
    names = [name or "(unused)" for name in tokenizer.convert_ids_to_tokens(sorted(ids))]
    if len(names) > _MOST_SHOWN:
        names[_MOST_SHOWN:] = [f"and {len(names) - _MOST_SHOWN:,} more"]
    return " ".join(names)


def _rows_of_adapter(model: PreTrainedModel, folder: Path) -> int:
    """The embedding's size with the adapter, which may hold a longer matrix or extra rows."""
    adapter, size = read_peft(folder, mapped=True), vocabulary_size(model)
    for layer in token_layers(model):
        size = max(size, len(adapter.tensors.get(f"{layer}.weight", ())))
        while size in adapter.token_rows.get(layer, ()):
            size += 1
    return size
