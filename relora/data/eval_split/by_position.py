"""Taking every k-th sequence as the eval set, where by_hash.py cannot choose by hash.

This applies to Megatron files, to a text of only a few passages, and to runs begun in checkpoint
formats 1 to 3. Such a run recomputes its eval set on every resume, so these rules must not change.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from relora.data.eval_split.hashes import NO_GROUP
from relora.data.tokens.index import entries_of, find_entries, without_entries
from relora.data.tokens.sequences import Part, Parts


def evenly_spaced(count: int, sequences: int) -> np.ndarray:
    return np.arange(1, count + 1) * (sequences // count) - 1


def hold_out_sequences(parts: Parts, counts: list[int]) -> tuple[Parts, Parts]:
    """Return (train, eval). Eval gets up to `counts[i]` evenly spaced sequences of part i."""
    train, evaluation = [], []
    for part, count in zip(parts, counts, strict=True):
        chosen = np.empty(0, np.int64)
        if count:
            chosen = _with_few_copies(part, evenly_spaced(count, part.first_sequences))
        train.append(replace(part, sequences=part.sequences.drop(chosen)))
        evaluation.append(replace(part, sequences=part.sequences.keep(chosen)))
    if parts:
        _separate_copies(train, evaluation)
    return train, evaluation


def _with_few_copies(part: Part, chosen: np.ndarray) -> np.ndarray:
    """Keep those of `chosen` whose copies, which training loses too, at most double the cost."""
    originals = _index_of([replace(part, sequences=part.sequences.keep(chosen))])
    (copies,) = _find_copies([part], originals)
    copies = copies[~np.isin(copies["number"], originals["number"])]
    copies = copies[copies["row"] < part.first_sequences]
    tokens_of: Counter[int] = Counter()
    for entry in copies:
        tokens_of[entry["old_prompt"] or entry["old_record"]] += int(entry["length"])
    cost: Counter[int] = Counter()
    for entry in np.unique(originals[["row", "number", "old_prompt", "old_record"]]):
        cost[entry["row"]] += tokens_of[entry["old_prompt"] or entry["old_record"]]
    cheapest_first = np.array(sorted(chosen, key=lambda sequence: cost[sequence]))
    costs = np.cumsum([cost[sequence] for sequence in cheapest_first])
    count = np.count_nonzero(costs <= originals["length"].sum())
    return np.sort(cheapest_first[: max(1, count)])


def _separate_copies(train: Parts, evaluation: Parts) -> None:
    """Remove the copies of eval records from `train`, in place.

    Running text is cut anywhere, so one document may be partly in each set. If several copies of it
    are, only the first is kept. Otherwise one copy would train on another's eval text.
    """
    first_copy: dict[int, tuple[int, int]] = {}
    for place, copies in enumerate(_find_copies(train, _index_of(evaluation))):
        index = _index_of([evaluation[place]])
        is_repeat = np.zeros(len(index), bool)
        for position, entry in enumerate(index):
            own = place, entry["number"]
            is_repeat[position] = first_copy.setdefault(entry["old_record"], own) != own
        is_repeat &= index["is_running_text"]
        evaluation[place] = without_entries(evaluation[place], index[is_repeat], "copies")
        is_original = np.isin(copies["number"], index["number"][~is_repeat])
        train[place] = without_entries(train[place], copies[~is_original], "copies")


def _find_copies(parts: Parts, originals: np.ndarray) -> list[np.ndarray]:
    """Return each part's index entries that share a text or first prompt with `originals`."""
    records = np.unique(originals["old_record"])
    prompts = np.setdiff1d(originals["old_prompt"], [NO_GROUP])

    def is_copy(entries: np.ndarray, prompts: np.ndarray) -> np.ndarray:
        return np.isin(entries["old_record"], records) | np.isin(entries["old_prompt"], prompts)

    found = [find_entries(part, lambda entries: is_copy(entries, prompts)) for part in parts]
    shared, uses = np.unique(np.concatenate(found)["old_prompt"], return_counts=True)
    total = sum(part.counts["records"] for part in parts)
    rare_prompts = np.setdiff1d(prompts, shared[uses > max(2, total / 4)])
    return [entries[is_copy(entries, rare_prompts)] for entries in found]


def _index_of(parts: Parts) -> np.ndarray:
    return np.concatenate([chunk for part in parts for chunk in entries_of(part)])
