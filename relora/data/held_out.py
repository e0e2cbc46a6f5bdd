"""Evaluation rows: taken from the training data or given apart, and never trained on."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from relora.data.keys import NO_PROMPT
from relora.data.options import DataOptions
from relora.data.overlap import excerpt_share, find_copies, index_of, without
from relora.data.tokenised import Tokenised
from relora.util.errors import UserError

_HOLD_OUT_ONE_IN = 50
_MOST_HELD_OUT = 1000
Parts = list[Tokenised]


def held_out_count(rows: int, options: DataOptions, share_of_all: float = 1.0) -> int:
    """At least one row, and at most half."""
    size, most = options.val_set_size, options.max_eval_samples
    if size is None:
        size, most = 1 / _HOLD_OUT_ONE_IN, most or _MOST_HELD_OUT
    count = round(size * rows if size < 1 else size * share_of_all, 9)
    return max(1, min(math.ceil(min(count, (most or math.inf) * share_of_all)), rows // 2))


def held_out_counts(parts: Parts, options: DataOptions) -> list[int]:
    sizes = list(map(_first_rows, parts))
    total, size = sum(sizes), options.val_set_size or 0
    if (size if size >= 1 else size * total) > total / 2:
        raise UserError(f"--val_set_size {size:g} is over half of the {total:,} rows. Lower it.")
    return [held_out_count(rows, options, rows / total) if rows > 1 else 0 for rows in sizes]


def hold_out(parts: Parts, counts: list[int]) -> tuple[Parts, Parts]:
    """Of each part, the rows to train on, and up to its count of evenly spaced ones."""
    train, held_out = [], []
    for part, count in zip(parts, counts, strict=True):
        chosen = np.empty(0, np.int64)
        if count:
            chosen = _with_few_copies(part, evenly_spaced(count, _first_rows(part)))
        train.append(replace(part, rows=part.rows.drop(chosen)))
        held_out.append(replace(part, rows=part.rows.keep(chosen)))
    return _separate_copies(train, held_out)


def evenly_spaced(count: int, rows: int) -> np.ndarray:
    return np.arange(1, count + 1) * (rows // count) - 1


def without_copies(parts: Parts, others: Parts) -> Parts:
    """`parts`, less every record that `others` have too."""
    originals = np.concatenate([index_of(part) for part in others])
    return list(map(without, parts, find_copies(parts, originals)))


def untrained_only(evaluation: Parts, training: Parts) -> Parts:
    """For a model that has been trained already, it is the evaluation that loses its copies."""
    wanted = np.concatenate([index_of(part) for part in evaluation])
    trained = np.concatenate(find_copies(training, wanted))
    return list(map(without, evaluation, find_copies(evaluation, trained)))


def check_is_no_excerpt(evaluation: Parts, training: Parts) -> None:
    if (share := excerpt_share(evaluation, training)) > 0.5:
        raise UserError(
            f"{share:.0%} of the evaluation text lies inside training documents. Remove it from "
            "them, or leave out --eval_dataset to hold out a share."
        )


def _first_rows(part: Tokenised) -> int:
    """A longer run reads further into a stream, so only its first window decides anything."""
    return min(len(part.rows), part.rows.shuffle_window or len(part.rows))


def _with_few_copies(part: Tokenised, chosen: np.ndarray) -> np.ndarray:
    """A held-out row costs training its copies too. Together they may at most double the cost."""
    originals = index_of(replace(part, rows=part.rows.keep(chosen)))
    (copies,) = find_copies([part], originals)
    copies = copies[~np.isin(copies["number"], originals["number"])]
    copies = copies[copies["row"] < _first_rows(part)]
    tokens_of: Counter[int] = Counter()
    for entry in copies:
        tokens_of[_shared_key(entry)] += int(entry["length"])
    cost: Counter[int] = Counter()
    for entry in originals:
        cost[entry["row"]] += tokens_of[_shared_key(entry)]
    cheapest_first = np.array(sorted(chosen, key=lambda row: cost[row]))
    costs = np.cumsum([cost[row] for row in cheapest_first])
    count = np.count_nonzero(costs <= originals["length"].sum())
    return np.sort(cheapest_first[: max(1, count)])


def _shared_key(entry: np.void) -> int:
    return int(entry["record"] if entry["prompt"] == NO_PROMPT else entry["prompt"])


def _separate_copies(train: Parts, held_out: Parts) -> tuple[Parts, Parts]:
    """A document may lie on both sides, since running text is cut anywhere. Its copies may not."""
    indexes = [index_of(part) for part in held_out]
    copies = find_copies(train, np.concatenate(indexes))
    original_of: dict[int, tuple[int, int]] = {}
    for place, (index, found) in enumerate(zip(indexes, copies, strict=True)):
        is_repeat = np.zeros(len(index), bool)
        for position, entry in enumerate(index):
            own = place, entry["number"]
            is_repeat[position] = original_of.setdefault(entry["record"], own) != own
        is_repeat &= index["is_running_text"]
        held_out[place] = without(held_out[place], index[is_repeat])
        is_original = np.isin(found["number"], index["number"][~is_repeat])
        train[place] = without(train[place], found[~is_original])
    return train, held_out
