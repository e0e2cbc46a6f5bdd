"""Which tokens' rows are trained although their matrix is frozen.

A base model's chat tokens were never seen in pretraining, so their rows of the head are nearly
identical. No adapter in the blocks can then make the end token likelier than those near-duplicates,
and the model never learns to stop.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from relora.formats.transformers_model import tied_weights
from relora.formats.vocabulary import token_layers
from relora.formats.weight_files import copied
from relora.methods.targets import Selection, takes_adapter
from relora.util.errors import UserError
from relora.weights.token_rows import TokenRows

_SEQUENCES_SEARCHED = 5000  # about this many training sequences, evenly spaced
_DUPLICATE_DISTANCE = 0.1  # as a share of a row's mean distance from all others
_BLOCK = 4096  # rows of the matrix that are in float32 at once


def special_targets(data: Any, tokenizer: Any) -> list[int]:
    """The special and added tokens that the training data asks the model to produce."""
    special = np.array([*tokenizer.get_added_vocab().values(), *tokenizer.all_special_ids])
    is_target = np.zeros(len(special), bool)
    for number in range(0, len(data.train), len(data.train) // _SEQUENCES_SEARCHED + 1):
        is_target |= np.isin(special, data.train[number].labels)
    return sorted(set(special[is_target].tolist()))


def frozen_matrices(
    model: PreTrainedModel, selection: Selection, base_is_tied: bool
) -> dict[str, list[str]]:
    """Map each frozen matrix that may get trained rows to the layers that share it, head first."""
    head, embedding = end_layers(model)
    sharing = [name.removesuffix(".weight") for name in _sharing(model, f"{head}.weight")]
    found = {sharing[0]: sharing}
    # On a tied base, PEFT would give the embedding's rows to the head too.
    if not base_is_tied and embedding not in sharing:
        found[embedding] = [embedding]
    found |= {name: [name] for name in token_layers(model) if name not in (head, embedding)}
    learning = {*selection.adapted, *(name.removesuffix(".weight") for name in selection.trained)}
    return {owner: layers for owner, layers in found.items() if learning.isdisjoint(layers)}


def end_layers(model: PreTrainedModel) -> tuple[str, str]:
    """The names of the head and of the embedding."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_output_embeddings()], names[model.get_input_embeddings()]


def needed_rows(
    model: PreTrainedModel, matrices: dict[str, list[str]], targets: list[int]
) -> dict[str, list[int]]:
    """Return the tokens whose rows to train, for each matrix.

    For the head, these are the `targets` whose rows are near-duplicates. For the embedding, they
    are those of the head's tokens whose embedding rows are near-duplicates too.
    """
    head, embedding = end_layers(model)
    if not any(head in layers for layers in matrices.values()):
        return {}
    padding = getattr(model.get_input_embeddings(), "padding_idx", None)
    needed = {}
    for owner, layers in matrices.items():
        if head not in layers and embedding not in layers:
            continue
        matrix = getattr(model.get_submodule(owner), "weight", torch.empty(0))
        targets = needed[owner] = _near_duplicates(matrix, targets, padding)
    return needed


def add_token_rows(model: nn.Module, layers: list[str], rows: dict[int, torch.Tensor]) -> None:
    for name in layers:
        if not takes_adapter(layer := model.get_submodule(name)):
            raise UserError(
                f"the tokens {sorted(rows)} must be trained in {name}, but a "
                f"{type(layer).__name__} cannot train single rows. Add --modules_to_save {name}."
            )
    model.add_module(f"{layers[0].replace('.', '_')}_rows", TokenRows(layers, rows))


def _sharing(model: PreTrainedModel, name: str) -> list[str]:
    ties = tied_weights(model)
    owner = ties.get(name, name)
    return [owner, *(tied for tied, source in ties.items() if source == owner)]


def _near_duplicates(matrix: torch.Tensor, tokens: Iterable[int], padding: int | None) -> list[int]:
    """Return the tokens whose row is nearly equal to another row, or nearly zero."""
    ids = [token for token in tokens if token < len(matrix)]
    if not ids:
        return []
    rows = matrix.detach()[ids].float()
    # Track each row's two smallest distances, since the smallest is that to itself.
    least, total = rows.norm(dim=1, keepdim=True), torch.zeros(len(ids))
    if padding in ids:  # its row is zero on purpose; some models zero it whenever they load
        least[ids.index(padding)] = torch.inf
    for block in matrix.detach().split(_BLOCK):
        distances = torch.cdist(rows, copied(block, dtype=torch.float32))
        least = torch.cat([least, distances], 1).topk(2, largest=False).values
        total += distances.sum(1)
    is_duplicate = least[:, 1] <= _DUPLICATE_DISTANCE * total / len(matrix)
    return torch.tensor(ids)[is_duplicate].tolist()
