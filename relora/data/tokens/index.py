"""Reading the token cache's index, which has each record's hashes and where its tokens are."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from relora.data.tokens.sequences import INDEX_ENTRY, SENTENCE_ENTRY, Part

_ENTRIES_AT_ONCE = 2**20


def entries_of(part: Part) -> Iterator[np.ndarray]:
    """Yield, in chunks, the index entries of the records that the part has not left out."""
    for chunk in _read(part, "index", INDEX_ENTRY):
        yield chunk[part.sequences.includes(chunk)]


def find_entries(part: Part, is_wanted: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    return np.concatenate([chunk[is_wanted(chunk)] for chunk in entries_of(part)])


def distinct(parts: list[Part], column: str) -> np.ndarray:
    """The hashes in one column of the index, sorted."""
    chunks = [np.unique(chunk[column]) for part in parts for chunk in entries_of(part)]
    return np.unique(np.concatenate([np.empty(0, np.int64), *chunks]))


def sentences_of(parts: list[Part]) -> Iterator[np.ndarray]:
    """The hashes of the long sentences of the parts' documents, a chunk at a time."""
    yield np.empty(0, np.int64)
    for part in parts:
        documents = distinct([part], "old_record")
        for chunk in _read(part, "sentences", SENTENCE_ENTRY):
            yield chunk["sentence"][is_in(chunk["document"], documents)]


def without_entries(part: Part, entries: np.ndarray, tag: str) -> Part:
    """Return the part without these entries. The summary counts their records under `tag`."""
    counts = part.counts + Counter({tag: len(np.unique(entries["number"]))})
    return replace(part, sequences=part.sequences.hide(entries), counts=counts)


def is_in(hashes: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Like `np.isin` for a sorted `ordered`, which `np.isin` would sort again for every chunk."""
    return ordered.searchsorted(hashes, "right") > ordered.searchsorted(hashes)


def _read(part: Part, name: str, entry: np.dtype) -> Iterator[np.ndarray]:
    """Yield an index file in chunks, starting with an empty one. Megatron files have no index."""
    yield np.empty(0, entry)
    if part.folder:
        with (part.folder / name).open("rb") as file:
            while len(chunk := np.fromfile(file, entry, _ENTRIES_AT_ONCE)):
                yield chunk
