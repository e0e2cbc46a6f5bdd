"""Evaluation rows: taken from the training data or given apart, and never trained on."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from relora.data.copies import NO_PROMPT, excerpt_share, find_copies, index_of
from relora.data.mixture import rows_by_group
from relora.data.options import DataOptions
from relora.data.rows import Part
from relora.util.errors import UserError

_HOLD_OUT_ONE_IN = 50
_MOST_HELD_OUT = 1000
Parts = list[Part]


def held_out_count(rows: int, options: DataOptions, share_of_all: float = 1.0) -> int:
    """At least one of the rows, and at most half. They are `share_of_all` of the data."""
    size = options.val_set_size
    most = options.max_eval_samples
    if size is None:
        size = 1 / _HOLD_OUT_ONE_IN
        most = most or _MOST_HELD_OUT
    count = round(size * rows if size < 1 else size * share_of_all, 9)
    if most:
        count = min(count, most * share_of_all)
    return max(1, min(math.ceil(count), rows // 2))


def held_out_counts(parts: Parts, options: DataOptions) -> list[int]:
    sizes = [_first_rows(part) for part in parts]
    total = sum(sizes)
    size = options.val_set_size or 0
    if (size if size >= 1 else size * total) > total / 2:
        raise UserError(f"--val_set_size {size:g} is over half of the {total:,} rows. Lower it.")
    return [held_out_count(rows, options, rows / total) if rows > 1 else 0 for rows in sizes]


def evenly_spaced(count: int, rows: int) -> np.ndarray:
    return np.arange(1, count + 1) * (rows // count) - 1


def hold_out(parts: Parts, counts: list[int], options: DataOptions) -> tuple[Parts, Parts]:
    """Of each part, the rows to train on, and up to its count of evenly spaced ones."""
    train, held_out = [], []
    for part, count in zip(parts, counts, strict=True):
        chosen = np.empty(0, np.int64)
        if count:
            chosen = _with_few_copies(part, evenly_spaced(count, _first_rows(part)))
        train.append(replace(part, rows=part.rows.drop(chosen)))
        held_out.append(replace(part, rows=part.rows.keep(chosen)))
    _separate_copies(train, held_out)
    if not all(rows_by_group(train)):
        raise UserError(
            f"the records of {', '.join(options.dataset)} are copies of each other, so none can "
            "be held out. Add data, or give --eval_dataset."
        )
    if not any(rows_by_group(held_out)):
        raise UserError(
            f"{', '.join(options.dataset)} fills only one row, so none can be held out. "
            "Add data, lower --max_length or give --eval_dataset."
        )
    return train, held_out


def without_evaluation_records(training: Parts, evaluation: Parts) -> Parts:
    kept = list(map(_without, training, find_copies(training, index_of(evaluation))))
    if not all(rows_by_group(kept)):
        raise UserError(
            "every record of a --dataset is also in the evaluation data. Keep the two apart, "
            "or leave out --eval_dataset to hold out a share."
        )
    _check_is_no_excerpt(evaluation, training)
    return kept


def without_trained_records(evaluation: Parts, training: Parts) -> Parts:
    """For a model that has been trained already, it is the evaluation that loses its copies."""
    trained = np.concatenate(find_copies(training, index_of(evaluation)))
    kept = list(map(_without, evaluation, find_copies(evaluation, trained)))
    if not any(rows_by_group(kept)):
        raise UserError(
            "the model was trained on every record of this evaluation. Give other data, or for "
            "its run's own held-out rows, --config with that run's config.yaml."
        )
    _check_is_no_excerpt(evaluation, training)
    return kept


def _check_is_no_excerpt(evaluation: Parts, training: Parts) -> None:
    share = excerpt_share(evaluation, training)
    if share > 0.5:
        raise UserError(
            f"{share:.0%} of the evaluation text lies inside training documents. Remove it from "
            "them, or leave out --eval_dataset to hold out a share."
        )


def _first_rows(part: Part) -> int:
    """A longer run reads further into a stream, so only its first window decides anything."""
    return min(len(part.rows), part.rows.shuffle_window or len(part.rows))


def _with_few_copies(part: Part, chosen: np.ndarray) -> np.ndarray:
    """A held-out row costs training its copies too. Together they may at most double the cost."""
    originals = index_of([replace(part, rows=part.rows.keep(chosen))])
    (copies,) = find_copies([part], originals)
    copies = copies[~np.isin(copies["number"], originals["number"])]
    copies = copies[copies["row"] < _first_rows(part)]
    tokens_of: Counter[int] = Counter()
    for entry in copies:
        tokens_of[_shared_hash(entry)] += int(entry["length"])
    cost: Counter[int] = Counter()
    for entry in originals:
        cost[entry["row"]] += tokens_of[_shared_hash(entry)]
    cheapest_first = np.array(sorted(chosen, key=lambda row: cost[row]))
    costs = np.cumsum([cost[row] for row in cheapest_first])
    count = np.count_nonzero(costs <= originals["length"].sum())
    return np.sort(cheapest_first[: max(1, count)])


def _shared_hash(entry: np.void) -> int:
    return int(entry["record"] if entry["prompt"] == NO_PROMPT else entry["prompt"])


def _separate_copies(train: Parts, held_out: Parts) -> None:
    """Remove the copies of held-out records from `train`, in place.

    Running text is cut anywhere, so a document may lie on both sides. Of several copies that do,
    only the first stays: the others would train what it holds out, and hold out what it trains.
    """
    first_copy: dict[int, tuple[int, int]] = {}
    for place, copies in enumerate(find_copies(train, index_of(held_out))):
        index = index_of([held_out[place]])
        is_repeat = np.zeros(len(index), bool)
        for position, entry in enumerate(index):
            own = place, entry["number"]
            is_repeat[position] = first_copy.setdefault(entry["record"], own) != own
        is_repeat &= index["is_running_text"]
        held_out[place] = _without(held_out[place], index[is_repeat])
        is_original = np.isin(copies["number"], index["number"][~is_repeat])
        train[place] = _without(train[place], copies[~is_original])


def _without(part: Part, entries: np.ndarray) -> Part:
    counts = part.counts + Counter(copies=len(np.unique(entries["number"])))
    return replace(part, rows=part.rows.hide(entries), counts=counts)
