"""Single tokens' rows in the embedding and the head: new, loaded from an adapter, or to train."""

import torch
from transformers import PreTrainedModel

from relora.formats.adapter import Adapter
from relora.formats.transformers_model import tied_weights, untie
from relora.formats.vocabulary import grow_vocabulary, start_from_mean, token_layers
from relora.formats.weight_files import copied
from relora.methods.targets import Selection
from relora.methods.tokens import end_layers, frozen_matrices, needed_rows, special_targets
from relora.restart import is_transposed
from relora.run.model.start_from_adapter import Rows
from relora.run.plan import Plan
from relora.weights.exact import ExactWeights

TrainedRows = dict[tuple[str, ...], dict[int, torch.Tensor]]  # by the layers that share a matrix


def start_new_tokens(model: PreTrainedModel, plan: Plan) -> None:
    grow_vocabulary(model, plan.new_tokens.grown_to or 0)
    start_from_mean(model, plan.new_tokens.unstarted)


def saved_in_full(
    model: PreTrainedModel, plan: Plan, replaced: dict[str, torch.Tensor], trained: TrainedRows
) -> dict[str, torch.Tensor]:
    """The tensors with new tokens that an adapter must save whole, and not as single rows."""
    if not plan.new_tokens.ids:
        return {}
    ties = tied_weights(model)
    as_rows = {f"{layer}.weight" for layers in trained for layer in layers} - replaced.keys()
    if tied_weights(plan.empty_model) and not ties:  # PEFT would tie their rows again
        as_rows -= {f"{layer}.weight" for layer in end_layers(model)}
    found = {}
    for prefix, layer in token_layers(model).items():
        for name, parameter in layer.named_parameters(prefix):
            if name in replaced or name not in {*as_rows, *ties}:
                found[name] = parameter.data
    return found


def with_tied_head(model: PreTrainedModel, rows: Rows) -> Rows:
    """Give a tied head the embedding's rows, as PEFT does. Untie them if their tokens differ."""
    if not rows:
        return rows
    head, embedding = end_layers(model)
    if f"{head}.weight" not in tied_weights(model):
        return rows
    if embedding in rows:
        rows = {head: rows[embedding]} | rows
    if rows.get(head, {}).keys() != rows.get(embedding, {}).keys():
        untie(model)
    return rows


def rows_to_train(
    model: PreTrainedModel,
    plan: Plan,
    selection: Selection,
    saved: Adapter,
    inherited: Rows,
    recorded: dict[str, list[int]] | None,
) -> TrainedRows:
    """The initial rows to train: of new tokens, needed special tokens and the loaded adapter's."""
    new = plan.new_tokens.ids
    matrices = frozen_matrices(model, selection, bool(tied_weights(plan.empty_model)) and not new)
    needed = recorded
    if needed is None:
        needed = needed_rows(model, matrices, special_targets(plan.data, plan.tokenizer))
    found = {}
    for owner, layers in matrices.items():
        rows = dict(inherited.get(owner, {}))
        for token in [*new, *needed.get(owner, [])]:
            if token not in rows:
                rows[token] = copied(model.get_parameter(f"{owner}.weight").detach()[token]).float()
        if update := saved.updates.get(owner):  # PEFT adds B @ A on top of the trained rows
            a, b = update.A.float(), update.B.float()
            left, right = (a.T, b.T) if is_transposed(model.get_submodule(owner)) else (b, a)
            rows = {token: row + update.scale * left[token] @ right for token, row in rows.items()}
        if rows:
            found[tuple(layers)] = rows
    return found


def replace_rows(weights: ExactWeights, inherited: Rows, kept_apart: set[str]) -> None:
    """Write the loaded adapter's rows into their matrix, except in the layers `kept_apart`."""
    for layer in sorted(inherited.keys() - kept_apart):
        matrix = weights.model.get_parameter(f"{layer}.weight")
        matrix.data = copied(matrix.data, dtype=torch.float32)
        for token, row in inherited[layer].items():
            matrix.data[token] = row
        weights.replaced[f"{layer}.weight"] = matrix.data
