"""Splitting records into a training and an eval set by hash, so that copies land on one side.

Records go to the eval set a group at a time. A group is all answers to one prompt, or all passages
of one document. A large group would take too much, so its records are assigned one by one.
"""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

import numpy as np

from relora.data.eval_split.by_position import hold_out_sequences
from relora.data.eval_split.hashes import NO_GROUP
from relora.data.eval_split.trained import TrainedRecords, first_sentences
from relora.data.options import DataOptions
from relora.data.tokens.index import (
    distinct,
    entries_of,
    find_entries,
    is_in,
    sentences_of,
    without_entries,
)
from relora.data.tokens.mixture import sequences_by_group
from relora.data.tokens.sequences import Part, Parts
from relora.util.errors import UserError

_DEFAULT_SHARE = 0.02
_DEFAULT_CAP = 1000
# A group is large if it has over 2% of the records, a threshold clipped to these two bounds.
_ALWAYS_SMALL, _ALWAYS_LARGE = 4, 100
_FEW_PASSAGES = 10  # with fewer, one passage would be too large a share of the text
_NONE = np.empty(0, np.int64)
_RECORD = np.dtype([("record", "<i8"), ("group", "<i8"), ("number", "<i8")])


@dataclass(frozen=True)
class Split:
    train: Parts
    eval: Parts
    by_position: tuple[int, ...] = ()  # indices of the parts that are split by position

    def trained_records(self, before: TrainedRecords, fingerprint: str) -> TrainedRecords:
        """Return what the model will have been trained on, if the run reads all of `train`."""
        large = _large_groups([_first_records(part) for part in self.train])
        not_copies = np.concatenate([large, distinct(self.eval, "group"), [NO_GROUP]])
        all_groups = distinct(self.train, "group")
        groups = np.setdiff1d(all_groups, not_copies)
        partly = np.union1d(before.partly_trained, np.intersect1d(all_groups, not_copies))
        files = np.array(
            [p.file_hash for p in self.train if not p.folder and p.sequences], np.int64
        )
        hashes = np.concatenate([before.hashes, distinct(self.train, "record"), groups, files])
        sentences = np.union1d(before.sentences, first_sentences(self.train))
        return TrainedRecords(np.unique(hashes), sentences, fingerprint, self.by_position, partly)


def eval_share(options: DataOptions) -> float | None:
    """Return the eval set's fraction of the data, or None if --val_set_size is a count."""
    size = _DEFAULT_SHARE if options.val_set_size is None else options.val_set_size
    return size if size < 1 else None


def max_eval_records(options: DataOptions) -> int | None:
    return options.max_eval_samples or (_DEFAULT_CAP if options.val_set_size is None else None)


def eval_sequence_counts(parts: Parts, options: DataOptions) -> list[int]:
    """Return how many sequences (at most half) each part gives to an eval set by position."""
    total = sum(part.first_sequences for part in parts)
    counts = []
    for part in parts:
        count = _count(part.first_sequences, part.first_sequences / total, options)
        counts.append(min(max(1, math.ceil(count)), part.first_sequences // 2))
    return counts


def hold_out(
    parts: Parts, options: DataOptions, trained: TrainedRecords, keeps_split: bool
) -> Split:
    """Split off an eval set from the records that are not in `trained`.

    With `keeps_split`, all of those records are taken, which repeats an earlier run's split.
    """
    records = [_first_records(part) for part in parts]
    large = _large_groups(records)
    by_position = trained.by_position
    if not keeps_split:
        by_position = tuple(
            n for n, part in enumerate(parts) if _needs_positions(part, records[n], trained)
        )
    sizes = [len(own) or part.first_sequences for part, own in zip(parts, records, strict=True)]
    _check_size(options, max(sum(sizes), sum(part.first_sequences for part in parts)))

    counts = eval_sequence_counts(parts, options)
    train_by_position, eval_by_position = hold_out_sequences(
        [parts[n] for n in by_position], [counts[n] for n in by_position]
    )
    in_eval_by_position = distinct(eval_by_position, "record")

    chosen = [np.empty(0, _RECORD)]
    for number, own in enumerate(records):
        if keeps_split and number not in by_position:
            chosen.append(own[~is_in(own["record"], trained.hashes)])
        elif number not in by_position:
            chosen.append(_choose(own, large, trained, sizes[number] / sum(sizes), options))
    # Other sources may have further answers to the chosen prompts.
    every, held = np.concatenate(records), np.concatenate(chosen)
    held = np.concatenate([held, every[is_in(every["group"], _small_groups(held, large))]])
    eval_records = np.setdiff1d(
        held["record"], np.concatenate([trained.hashes, in_eval_by_position])
    )
    stays = ~np.isin(every["record"], held["record"]) | is_in(every["group"], trained.hashes)
    training_groups = _small_groups(every[stays], large)
    groups = _small_groups(every[is_in(every["record"], eval_records)], large)
    groups = np.setdiff1d(groups, training_groups)

    train, evaluation = [], []
    for number, part in enumerate(parts):
        if number in by_position:
            own_train, own_eval = train_by_position.pop(0), eval_by_position.pop(0)
            own_train = _without_copies(own_train, eval_records)
        else:
            own_train, own_eval = _split_part(part, eval_records, groups, large, options)
            own_train, own_eval = _without_boilerplate(own_train, own_eval, training_groups)
            own_train = _without_copies(own_train, in_eval_by_position)
        train.append(own_train)
        evaluation.append(own_eval)
    _check_both_sides(train, evaluation, options, trained)
    return Split(train, evaluation, by_position)


def keep_apart(
    training: Parts, evaluation: Parts, trained: TrainedRecords, is_same_data: bool
) -> Split:
    """Remove `trained` records from a given eval set, and the eval records from `training`."""
    evaluation = [_without_trained(part, trained) for part in evaluation]
    if not is_same_data:
        _check_is_not_excerpt(evaluation, [trained.sentences])
    if not training:
        return Split(training, evaluation)
    records = [_first_records(part) for part in training]
    groups = np.setdiff1d(
        distinct(evaluation, "group"), np.append(_large_groups(records), NO_GROUP)
    )
    # An eval set may contain most of the prompts, each with dozens of answers in the training data.
    # Removing all those would cost too much training data, so treat such groups as large.
    every = np.concatenate(records)
    shared, sizes = np.unique(every["group"][is_in(every["group"], groups)], return_counts=True)
    eval_records = distinct(evaluation, "record")
    if sizes[sizes > _ALWAYS_SMALL].sum() > max(len(eval_records), _DEFAULT_SHARE * len(every)):
        groups = np.setdiff1d(groups, shared[sizes > _ALWAYS_SMALL])
    files = [part.file_hash for part in evaluation if len(part.sequences)]
    training = [_without_copies(_unless_among(p, files), eval_records, groups) for p in training]
    if not all(sequences_by_group(training)):
        raise UserError(
            "every record of a --dataset is also in the evaluation data. Keep the two apart, "
            "or leave out --eval_dataset to split off an eval set."
        )
    _check_is_not_excerpt(evaluation, sentences_of(training))
    return Split(training, evaluation)


def _first_records(part: Part) -> np.ndarray:
    """Return the records and passages in `part.first_sequences`, once each even if cut in two."""
    found = []
    for chunk in entries_of(part):
        own = chunk[chunk["row"] < part.first_sequences][list(_RECORD.names or ())].astype(_RECORD)
        is_new = np.ones(len(own), bool)
        is_new[1:] = own[1:] != own[:-1]
        found.append(own[is_new])
    return np.concatenate(found)


def _large_groups(records: list[np.ndarray]) -> np.ndarray:
    every = np.concatenate([np.empty(0, _RECORD), *records])
    _, first = np.unique(every["record"], return_index=True)  # exact copies count once
    groups, sizes = np.unique(every["group"][first], return_counts=True)
    limit = np.clip(_DEFAULT_SHARE * len(first), _ALWAYS_SMALL, _ALWAYS_LARGE)
    return groups[sizes > min(limit, max(2, len(first) / 2))]  # a tiny file may have one prompt


def _small_groups(records: np.ndarray, large: np.ndarray) -> np.ndarray:
    return np.setdiff1d(records["group"], np.append(large, NO_GROUP))


def _keys(records: np.ndarray, large: np.ndarray) -> np.ndarray:
    """Return a hash from 0 to 1 for each record. The lowest ones go to the eval set."""
    is_alone = (records["group"] == NO_GROUP) | is_in(records["group"], large)
    return np.where(is_alone, records["record"], records["group"]) / 2**64 + 0.5


def _count(size: int, share_of_all: float, options: DataOptions) -> float:
    """Return the eval set's size for a part of `size`, which is `share_of_all` of the data."""
    share = eval_share(options)
    count = (options.val_set_size or 0) * share_of_all if share is None else share * size
    return min(round(count, 9), (max_eval_records(options) or math.inf) * share_of_all)


def _needs_positions(part: Part, records: np.ndarray, trained: TrainedRecords) -> bool:
    if not part.folder:
        return part.file_hash not in trained.hashes
    passages = len(np.unique(records["record"]))
    is_short = passages < min(_FEW_PASSAGES, part.first_sequences)
    return bool(part.counts["running text"] and is_short and not trained.includes(records).any())


def _choose(
    records: np.ndarray,
    large: np.ndarray,
    trained: TrainedRecords,
    share_of_all: float,
    options: DataOptions,
) -> np.ndarray:
    """Choose a part's eval records: those with the lowest keys that were never trained on."""
    keys, is_new = _keys(records, large), ~trained.includes(records)
    all_keys, share = np.unique(keys), eval_share(options)
    if len(all_keys) < 2 or not is_new.any():
        return records[:0]
    if share is None:  # a count, in which a document is one record however many passages it has
        pairs = np.unique(np.stack([keys[is_new], records["number"][is_new]]), axis=1)
        new_keys, sizes = np.unique(pairs[0], return_counts=True)
        budget = math.ceil(_count(len(records), share_of_all, options))
    else:
        new_keys, sizes = np.unique(keys[is_new], return_counts=True)
        budget = min(math.ceil(2 * share * len(records)), len(records) // 2)
    # Skip a record with very many copies, since removing them would cost too much training data.
    budget = max(budget, sizes.min())
    fits = sizes <= budget
    count = int((sizes[fits].cumsum() <= budget).sum())
    if share is not None:
        # Count already trained records too, so that the next lowest keys replace them.
        below = int((np.setdiff1d(all_keys, new_keys[~fits]) < share).sum())
        cap = max_eval_records(options)
        count = min(count, below, math.ceil(cap * share_of_all) if cap else count)
    return records[is_new & is_in(keys, new_keys[fits][: max(1, count)])]


def _split_part(
    part: Part, records: np.ndarray, groups: np.ndarray, large: np.ndarray, options: DataOptions
) -> tuple[Part, Part]:
    """Return two views of the part: one without the eval `records`, and one with only those."""
    first_sequences = part.first_sequences
    held = find_entries(part, lambda e: is_in(e["record"], records) & (e["row"] < first_sequences))
    sequences = np.unique(held["row"])
    others = find_entries(part, lambda e: is_in(e["row"], sequences) & ~is_in(e["record"], records))
    evaluation = replace(part, sequences=part.sequences.keep(sequences).hide(others))

    def is_left_out(entries: np.ndarray) -> np.ndarray:
        # Only streamed data has sequences after `first_sequences`. Remove from them the copies of
        # eval records, and the records that would be in the eval set without streaming.
        cap = max_eval_records(options) or math.inf
        is_low = _keys(entries, large) < np.minimum(cap / entries["number"], share)
        is_copy = is_in(entries["record"], records) | is_in(entries["group"], groups)
        return (entries["row"] >= first_sequences) & (is_low | is_copy)

    share = eval_share(options) or 0
    left_out = np.concatenate([held, find_entries(part, is_left_out)])
    return replace(part, sequences=part.sequences.hide(left_out)), evaluation


def _without_boilerplate(
    train: Part, evaluation: Part, training_groups: np.ndarray
) -> tuple[Part, Part]:
    """Drop from `evaluation` the copies of its passages that came from training documents.

    A licence in an eval document may be in hundreds of others, and would then decide the eval loss.
    """
    copies = find_entries(evaluation, lambda entries: is_in(entries["group"], training_groups))
    evaluation = without_entries(evaluation, copies, "copies")
    return replace(train, counts=evaluation.counts), evaluation


def _without_copies(part: Part, records: np.ndarray, groups: np.ndarray = _NONE) -> Part:
    copies = find_entries(part, lambda e: is_in(e["record"], records) | is_in(e["group"], groups))
    return without_entries(part, copies, "copies")


def _without_trained(part: Part, trained: TrainedRecords) -> Part:
    part = _unless_among(part, trained.hashes)
    return without_entries(part, find_entries(part, trained.includes), "trained before")


def _unless_among(part: Part, hashes: Container[int]) -> Part:
    """Empty the part if it is a Megatron file in `hashes`. Such files are compared as a whole."""
    if part.folder or part.file_hash not in hashes:
        return part
    return replace(part, sequences=part.sequences.keep(_NONE))


def _check_size(options: DataOptions, total: int) -> None:
    size = options.val_set_size or 0
    if (size if size >= 1 else size * total) > total / 2:
        raise UserError(f"--val_set_size {size:g} is over half of the {total:,} records. Lower it.")


def _check_both_sides(
    train: Parts, evaluation: Parts, options: DataOptions, trained: TrainedRecords
) -> None:
    """Refuse an empty side. If earlier training leaves no eval records, the caller decides."""
    names = ", ".join(options.dataset)
    if all(sequences_by_group(train)) and (
        any(sequences_by_group(evaluation)) or len(trained.hashes)
    ):
        return
    if all(part.counts["records"] < 2 for part in train):
        raise UserError(
            f"{names} fills only one sequence, so none is left for the eval set. "
            "Add data, lower --max_length or give --eval_dataset."
        )
    raise UserError(
        f"the records of {names} are copies of each other, so none is left for the eval set. "
        "Add data, or give --eval_dataset."
    )


def _check_is_not_excerpt(evaluation: Parts, trained_sentences: Iterable[np.ndarray]) -> None:
    sentences = np.unique(np.concatenate(list(sentences_of(evaluation))))
    if not len(sentences):
        return
    is_trained = np.zeros(len(sentences), bool)
    for chunk in trained_sentences:
        is_trained |= np.isin(sentences, chunk)
    if is_trained.mean() > 0.5:
        raise UserError(
            f"{is_trained.mean():.0%} of the evaluation text lies inside training documents. "
            "Evaluate on other text, or leave out --eval_dataset to split off an eval set."
        )
