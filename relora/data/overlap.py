"""How many evaluation records also occur in the training data, by a hash of their tokens."""

import hashlib
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from relora.data.journal import Journal
from relora.data.rows import Rows

_FILE = "records"
_ENTRY = np.dtype([("hash", "<i8"), ("row", "<i8")])
_ENTRIES_AT_ONCE = 2**20
_Encoded = Iterable[tuple[np.ndarray, bool]]
_RowStream = Iterator[list[np.ndarray]]


def index_records(
    folder: Path, encoded: _Encoded, journal: Journal, lay_out: Callable[[_Encoded], _RowStream]
) -> _RowStream:
    """The rows of `lay_out(encoded)`. On the way, each record's hash and first row go to a file.

    A long document arrives in pieces, and is known by its first.
    """
    examples = set(map(id, journal.waiting))  # the arrays that are no running text

    def hashed() -> _Encoded:
        records = journal.counts["records"]
        for tokens, is_running_text in encoded:
            if not is_running_text:
                examples.add(id(tokens))
            elif journal.counts["records"] > records:
                journal.documents.append((journal.text_read, _hash(tokens)))
            records = journal.counts["records"]
            journal.text_read += len(tokens) * is_running_text
            yield tokens, is_running_text

    with journal.open(folder / _FILE) as file:
        for number, row in enumerate(lay_out(hashed()), journal.rows):
            hashes = [_hash(part) for part in row if id(part) in examples]
            examples.difference_update(map(id, row))
            journal.text_laid_out += 0 if hashes else len(row[0])
            while journal.documents and journal.documents[0][0] < journal.text_laid_out:
                hashes.append(journal.documents.pop(0)[1])
            file.writelines(struct.pack("<qq", value, number) for value in hashes)
            yield row


def _hash(tokens: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(tokens.data).digest()[:8], "little", signed=True)


def describe_overlap(train: list[tuple[Path, Rows]], evaluation: list[tuple[Path, Rows]]) -> str:
    """Each part is a folder that `index_records` has filled, and those of its rows that count."""
    for folder, _ in [*train, *evaluation]:
        if not (folder / _FILE).exists():
            return f"to compare it with the training data, delete the older cache {folder.parent}"
    held_out = np.concatenate([np.empty(0, np.int64), *_hashes(evaluation)])
    distinct, repeats = np.unique(held_out, return_counts=True)
    is_seen = np.zeros(len(distinct), bool)
    for hashes in _hashes(train) if len(distinct) else []:
        places = np.searchsorted(distinct, hashes) % len(distinct)
        is_seen[places[distinct[places] == hashes]] = True
    if not is_seen.any():
        return "none of its records is in the training data"
    return (
        f"{repeats[is_seen].sum():,} of its {len(held_out):,} records are also in the training data"
    )


def _hashes(parts: list[tuple[Path, Rows]]) -> Iterator[np.ndarray]:
    for folder, rows in parts:
        with (folder / _FILE).open("rb") as file:
            while len(entries := np.fromfile(file, _ENTRY, _ENTRIES_AT_ONCE)):
                yield entries["hash"][rows.includes(entries["row"])]
