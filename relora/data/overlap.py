"""Keeping the copies of evaluation records out of training.

A copy has the same text, or the same prompt with another answer. The cache has an index of where
each record lies in the rows, and copies are hidden as their rows are read.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from relora.data.keys import NO_PROMPT
from relora.data.rows import INDEX_ENTRY, SENTENCE_ENTRY
from relora.data.tokenised import Tokenised

_ENTRIES_AT_ONCE = 2**20


def index_of(part: Tokenised) -> np.ndarray:
    """The entries of the records in the part's rows."""
    return np.concatenate([np.empty(0, INDEX_ENTRY), *_entries(part)])


def find_copies(parts: list[Tokenised], originals: np.ndarray) -> list[np.ndarray]:
    """For each part, the entries that repeat one of `originals`."""
    records = np.unique(originals["record"])
    prompts = np.setdiff1d(originals["prompt"], [NO_PROMPT])
    found = [_matching(part, records, prompts) for part in parts]

    # A prompt that much of the data has, such as "Write a poem", does not tell records apart.
    distinct, uses = np.unique(np.concatenate(found)["prompt"], return_counts=True)
    total = sum(part.counts["records"] for part in parts)
    common = distinct[uses > max(2, total / 4)]
    return [e[np.isin(e["record"], records) | ~np.isin(e["prompt"], common)] for e in found]


def without(part: Tokenised, entries: np.ndarray) -> Tokenised:
    counts = part.counts.copy()
    counts["copies"] += len(np.unique(entries["number"]))
    return replace(part, rows=part.rows.hide(entries), counts=counts)


def excerpt_share(evaluation: list[Tokenised], training: list[Tokenised]) -> float:
    """The share of the evaluation's long sentences that lie inside other training documents."""
    chunks = [chunk for part in evaluation for chunk in _read(part, "sentences", SENTENCE_ENTRY)]
    wanted = np.concatenate([np.empty(0, SENTENCE_ENTRY), *chunks])
    if not len(wanted):
        return 0.0
    sentences, records = np.unique(wanted["sentence"]), np.unique(wanted["record"])
    is_trained = np.zeros(len(sentences), bool)
    for part in training:
        for chunk in _read(part, "sentences", SENTENCE_ENTRY):
            is_trained |= np.isin(sentences, chunk["sentence"][~np.isin(chunk["record"], records)])
    return float(is_trained.mean())


def _matching(part: Tokenised, records: np.ndarray, prompts: np.ndarray) -> np.ndarray:
    found = [np.empty(0, INDEX_ENTRY)]
    for chunk in _entries(part):
        found.append(chunk[np.isin(chunk["record"], records) | np.isin(chunk["prompt"], prompts)])
    return np.concatenate(found)


def _entries(part: Tokenised) -> Iterator[np.ndarray]:
    for chunk in _read(part, "index", INDEX_ENTRY):
        yield chunk[part.rows.includes(chunk)]


def _read(part: Tokenised, name: str, entry: np.dtype) -> Iterator[np.ndarray]:
    if part.folder is None:  # tokens that are mapped in place have no index
        return
    with (part.folder / name).open("rb") as file:
        while len(chunk := np.fromfile(file, entry, _ENTRIES_AT_ONCE)):
            yield chunk
