"""Marks: fields such as `weight: 0` that exclude a record, a turn or a part from the loss."""

from collections.abc import Iterator
from typing import Any

from relora.data.options import DataOptions
from relora.data.records.fields import Fields, as_switch, decoded, field_name
from relora.util.errors import UserError

METADATA = ("metadata", "meta_data", "meta")
_WEIGHTS = {
    *("weight", "loss", "loss_weight", "loss_scale", "sample_weight", "train_weight"),
    *("loss_mask", "step_loss_mask", "train_detail", "training_detail"),
}
_LEARNED_IF_TRUE = {
    *("train", "training", "trainable", "train_on", "should_train", "use_for_training", "learn"),
    *("compute_loss", "calculate_loss", "kto_tag", "desirable", "keep", "include"),
    *_WEIGHTS,
}
_LEARNED_IF_FALSE = {
    *("mask", "masked", "rejected", "bad", "undesirable", "skip", "ignore", "ignored"),
    *("exclude", "excluded", "discard", "do_not_train", "do_not_learn", "no_train", "no_loss"),
}
# These may judge the response, or say what class the text belongs to.
_LABELS = {"label", "correct", "good", "accepted", "approved", "chosen", "preferred", "reward"}
_BAD_LABELS = {"-1", "-1.0", "bad", "rejected", "undesirable", "incorrect", "wrong"}
_MARKS = _LEARNED_IF_TRUE | _LEARNED_IF_FALSE | _LABELS


def is_mark(name: str) -> bool:
    return name.removeprefix("is_") in _MARKS


def unused_fields(fields: Fields, options: DataOptions) -> Iterator[tuple[str, Any]]:
    """The names and values of the unused fields, and of the fields inside `metadata`."""
    for name in fields.unused():
        outer, _, inner = name.partition(".")  # pandas flattens an object into metadata.train
        if outer not in METADATA:
            yield name, fields[name]
        elif outer not in map(field_name, options.ignore_fields):
            nested = {inner: fields[name]} if inner else decoded(fields[name])
            if isinstance(nested, dict):
                nested = {str(key): value for key, value in nested.items()}
                yield from unused_fields(Fields(nested, options.ignore_fields), options)


def says_to_learn(name: str, value: Any, options: DataOptions, is_chat: bool = True) -> bool | None:
    """Return whether this field says to train on its record, or None if it says neither."""
    kind = name.removeprefix("is_")
    switch = as_switch(value)
    is_boolean = str(value).strip().lower() in ("true", "false")
    if kind in _LABELS:
        if options.label_means == "class":
            return None
        if switch is not False and str(value).strip().lower() not in _BAD_LABELS:
            return switch
        is_kto = is_chat and name == "label" and is_boolean
        if options.label_means == "mark" or is_kto:
            return False
        raise UserError(
            f"{name} is {value}, which may mark a bad example or name a class. Give "
            "--label_means mark to leave such examples out, or --label_means class to train on all."
        )
    if kind == "mask" and switch is not None and not is_boolean:
        raise UserError(
            f"{name} is {value}, which tools use both for what is learned and for what is not. "
            f"Rename it to train or masked, or give --ignore_fields {name}."
        )
    if switch is None:
        if kind in _WEIGHTS and isinstance(decoded(value), int | float | list):
            raise UserError(
                f"{name} is {value!s:.40}, but a record, a turn or a part can only have the weight "
                f"0 or 1. Change it, or give --ignore_fields {name} to train on all alike."
            )
        return None
    return switch if kind in _LEARNED_IF_TRUE else not switch
