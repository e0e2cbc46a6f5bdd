"""Matching each adapter tensor to a stored tensor, and checking that it fits before writing."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch

from relora.formats.adapter import Adapter, Update
from relora.formats.layout import Layout, rows_by_weight, set_option
from relora.formats.peft_experts import name_parameters
from relora.formats.streaming import Change, same_values
from relora.util.errors import UserError, did_you_mean, warn

_WRONG_BASE = "Pass the --base that the adapter was trained on."


@dataclass
class MergePlan:
    tensors: dict[str, torch.Tensor]  # what the output starts from, by stored name
    changes: dict[str, list[Change]] = field(default_factory=lambda: defaultdict(list))
    adopted: dict[str, torch.Tensor] = field(default_factory=dict)  # new or resized by an adapter


def find_changes(adapter: Adapter, weight: float, layout: Layout) -> dict[str, Change]:
    """Return what a plain adapter does to each tensor, keyed by the tensor's name in memory."""
    changes: dict[str, Change] = defaultdict(lambda: Change(weight))
    for name, tensor in adapter.tensors.items():
        known = _resolve(name, layout)
        if known in changes or tensor.shape != layout.shapes[known]:
            raise _shape_error(name, tensor.shape, layout.shapes[known])
        changes[known].replacement = tensor
    saved_modules = "|".join(map(re.escape, adapter.config.get("modules_to_save") or ()))
    for name, tensor in adapter.tensors.items():
        # PEFT trains a copy of a saved module; any other tensor is loaded into the shared one.
        if not (saved_modules and re.search(rf"({saved_modules})\.", name)):
            for twin in layout.twins(_resolve(name, layout)):
                changes.setdefault(twin, Change(weight, tensor))
    for name, rows in rows_by_weight(adapter, layout).items():
        shape = layout.shapes[_resolve(name, layout)]
        needed = (max(rows) + 1, *rows[max(rows)].shape)
        if needed[0] > shape[0] or needed[1:] != shape[1:]:
            raise _shape_error(name, needed, shape)
        changes[name].token_rows = rows

    for module, update in name_parameters(adapter, layout).updates.items():
        is_parameter = update.experts or not layout.resolve(f"{module}.weight")
        target = (is_parameter and layout.resolve(module)) or _resolve(f"{module}.weight", layout)
        shape, change = layout.shapes[target], changes[target]
        A, B = update.A.flatten(1), update.B.flatten(1)  # a convolution's kernel joins its inputs
        matrix = (shape[0], math.prod(shape[1:]))
        if update.experts:
            A, B = A.unflatten(1, (shape[0], -1)).transpose(0, 1), B.unflatten(0, (shape[0], -1))
            matrix = (shape[1], shape[2])
        change.transposed = target in layout.transposed
        product = (A.shape[-1], B.shape[-2]) if change.transposed else (B.shape[-2], A.shape[-1])
        fits_magnitude = update.magnitude is None or update.magnitude.numel() == len(B)
        if product != matrix or B.shape[-1] != A.shape[-2] or not fits_magnitude or change.update:
            raise _shape_error(module, product, shape)
        change.update = replace(update, A=A, B=B)
        if update.bias is not None:
            bias = _resolve(f"{module}.bias", layout)
            if update.bias.shape != layout.shapes[bias]:
                raise _shape_error(f"{module}.lora_B.bias", update.bias.shape, layout.shapes[bias])
            # As a matrix of one column, a bias takes an update of rank 1.
            changes[bias].update = Update(torch.ones(1, 1), update.bias[:, None], update.scale)
    return dict(changes)


def plan_merge(
    stored: dict[str, torch.Tensor], layout: Layout, adapters: list[dict[str, Change]]
) -> MergePlan:
    """Key the changes by stored name instead of name in memory, and update `layout.config`."""
    plan = MergePlan(dict(stored))
    changes = defaultdict(list)
    for adapter in adapters:
        for name, change in adapter.items():
            changes[name].append(change)
    untie = not all(_stays_tied(group, adapters) for group in layout.ties)
    for group in layout.ties:
        present = [name for name in group if name in layout.stored_as]
        for name in group:
            if name in present or not present:
                continue
            if untie:
                _add(name, stored[layout.stored_as[present[0]]], layout, plan)
            else:
                changes.pop(name, None)  # the stored weight it is tied to gets the same change
    if untie and hasattr(layout.model, "model_dim"):
        warn("the tied weights now differ; config.json still ties them, as T5 scales by that flag")
    elif untie:
        set_option(layout.config, "tie_word_embeddings", False)
        warn("the adapter changes tied weights differently, so the output has them untied")

    for name, own in changes.items():
        if name in layout.experts:
            for expert, key, rows in layout.expert_parts(name, stored):
                plan.changes[key] += [change.expert(expert, rows) for change in own]
        else:
            _fit_shape(name, own, layout, plan)
            plan.changes[layout.stored_as[name]] += own
    if layout.resized:
        for name in layout.stored_as.keys() - changes.keys() - layout.experts.keys():
            _fit_shape(name, [], layout, plan)
    _check_complete(layout, plan)
    return plan


def _check_complete(layout: Layout, plan: MergePlan) -> None:
    """Refuse a weight that no file holds, since every load would give it new random values."""
    model = layout.model
    if model is None or (model.base_model is model and not plan.adopted):
        return  # a model with no head may have parts that it never uses, such as a pooler
    present = {*layout.stored_as, *layout.converted}
    optional = model._keys_to_ignore_on_load_missing or ()
    for name, _ in model.named_parameters():
        if present.isdisjoint(layout.twins(name)) and not any(
            re.search(pattern, name) for pattern in optional
        ):
            raise UserError(
                f"neither the base nor the adapter has {name}, so it would load at random. Pass a "
                "--base that has it, or train the adapter with that module in modules_to_save."
            )


def _resolve(name: str, layout: Layout) -> str:
    if target := layout.resolve(name):
        return target
    hint = did_you_mean(name, layout.shapes)
    raise UserError(f"the adapter changes {name}, which the base lacks.{hint} {_WRONG_BASE}")


def _shape_error(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> UserError:
    return UserError(
        f"the adapter's {name} {tuple(found)} does not fit the base's {tuple(wanted)}, "
        f"or is there twice. {_WRONG_BASE}"
    )


def _stays_tied(group: list[str], adapters: list[dict[str, Change]]) -> bool:
    return all(
        name in changes and changes[name].same_as(changes[group[0]])
        for changes in adapters
        if changes.keys() & set(group)
        for name in group
    )


def _add(name: str, tensor: torch.Tensor, layout: Layout, plan: MergePlan) -> None:
    from transformers.core_model_loading import revert_weight_conversion

    (key,) = revert_weight_conversion(layout.model, {name: tensor})
    layout.stored_as[name], plan.tensors[key] = key, tensor


def _new_tensor(
    change: Change, base: torch.Tensor | None, shape: torch.Size
) -> torch.Tensor | None:
    """Return the adapter's version of a new or resized tensor, or None if it has none."""
    tensor = change.replacement
    if tensor is None and base is not None and max(change.token_rows, default=-1) >= len(base):
        tensor = torch.cat([base, base.new_zeros(shape[0] - len(base), *shape[1:])])
    if tensor is None or not change.token_rows:
        return tensor
    rows = torch.stack(list(change.token_rows.values())).float()
    return tensor.float().index_copy(0, torch.tensor(list(change.token_rows)), rows)


def _fit_shape(name: str, changes: list[Change], layout: Layout, plan: MergePlan) -> None:
    """Give a new or resized tensor a starting value of the right shape in `plan`."""
    base, shape = plan.tensors.get(layout.stored_as.get(name, "")), layout.shapes[name]
    if base is not None and base.shape == shape:
        return
    offered = [_new_tensor(change, base, shape) for change in changes]
    own = [tensor for tensor in offered if tensor is not None]
    if own:
        if not all(same_values(own[0], other) for other in own[1:]):
            raise UserError(f"each adapter brings its own new {name}. Merge them one at a time.")
        fitted = own[0]
        if any(change.weight != 1 for change in changes):
            warn(f"what is new in {name} has no value in the base, so --weights does not scale it")
            vocabulary = getattr(layout.model.config.get_text_config(), "vocab_size", None)
            if base is not None and shape == (vocabulary, *base.shape[1:]):
                fitted = torch.cat([base[: shape[0]], fitted[len(base) :]])
        plan.adopted[name] = fitted
    elif (
        layout.resized and base is not None and base.shape[1:] == shape[1:] and len(base) > shape[0]
    ):
        fitted = base[: shape[0]]
    elif base is not None and name.endswith("final_logits_bias"):  # as transformers resizes it
        fitted = torch.nn.functional.pad(base, (0, shape[1] - base.shape[1]))
    else:
        raise UserError(
            f"{name} must be {tuple(shape)}, and neither the base nor the adapter has that. "
            "Save the adapter with this module in modules_to_save."
        )
    if base is None:
        _add(name, fitted, layout, plan)
    else:
        plan.tensors[layout.stored_as[name]] = fitted
