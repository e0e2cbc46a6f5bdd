"""Evaluation rows taken from the training data, where none are given."""

import math
from dataclasses import replace

from relora.data.options import DataOptions
from relora.data.tokenised import Tokenised
from relora.errors import UserError

_HOLD_OUT_ONE_IN = 50
_MOST_HELD_OUT = 1000
Groups = list[list[Tokenised]]  # each has a weight, or a held-out loss, of its own


def held_out_count(rows: int, options: DataOptions, share_of_all: float = 1.0) -> int:
    """At least one row, and at most half."""
    size, most = options.val_set_size, options.max_eval_samples
    if size is None:
        size, most = 1 / _HOLD_OUT_ONE_IN, most or _MOST_HELD_OUT
    count = round(size * rows if size < 1 else size * share_of_all, 9)
    return max(1, min(math.ceil(min(count, (most or math.inf) * share_of_all)), rows // 2))


def hold_out(groups: Groups, options: DataOptions) -> tuple[Groups, Groups]:
    def among_first(part: Tokenised) -> int:
        return min(len(part.rows), part.rows.shuffle_window or len(part.rows))

    total = sum(among_first(part) for group in groups for part in group)
    size = options.val_set_size or 0
    if (size if size >= 1 else size * total) > total / 2:
        raise UserError(f"--val_set_size {size:g} is over half of the {total:,} rows. Lower it.")
    train: Groups = [[] for _ in groups]
    held_out: Groups = [[] for _ in groups]
    for number, group in enumerate(groups):
        for part in group:
            if (rows := among_first(part)) < 2:
                train[number].append(part)
                continue
            rest, aside = part.rows.hold_out(held_out_count(rows, options, rows / total), rows)
            train[number].append(replace(part, rows=rest))
            held_out[number].append(replace(part, rows=aside))
        if not held_out[number]:
            raise UserError(
                f"{options.dataset[number] if groups[1:] else ', '.join(options.dataset)} fills "
                "only one row, so none can be held out. "
                "Add data, lower --max_length or give --eval_dataset."
            )
    return train, held_out
