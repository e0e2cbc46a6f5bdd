"""Hashes of the records that a model was trained on, so that no later run evaluates on them."""

from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from relora.data.tokens.index import is_in, sentences_of
from relora.data.tokens.sequences import Parts
from relora.util.errors import UserError

_MAX_SENTENCES = 2**20  # all of a large corpus would take a tenth of its tokens' size


@dataclass(frozen=True)
class TrainedRecords:
    """The training records of a run, and of the earlier runs that it continues."""

    hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # sorted
    sentences: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    # A run on data with this fingerprint repeats the split. The parts listed in `by_position` are
    # split by position. In the others, every record that is not in `hashes` is in the eval set.
    fingerprint: str = ""
    by_position: tuple[int, ...] = ()
    # Documents of which only some passages were trained on. Unpacked, each is a single record.
    partly_trained: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # sorted

    def includes(self, entries: np.ndarray) -> np.ndarray:
        """Return a mask of the index entries that were trained on, or whose group was."""
        records, groups = entries["record"], entries["group"]
        is_trained = is_in(records, self.hashes) | is_in(groups, self.hashes)
        return is_trained | is_in(records, self.partly_trained)

    def to_bytes(self) -> bytes:
        buffer = BytesIO()
        np.savez(buffer, **vars(self))
        return buffer.getvalue()

    @classmethod
    def load(cls, path: Path) -> "TrainedRecords":
        try:
            with np.load(path) as saved:
                split = str(saved["fingerprint"]), tuple(saved["by_position"].tolist())
                return cls(saved["hashes"], saved["sentences"], *split, saved["partly_trained"])
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            raise UserError(
                f"{path}, which lists the records that this model was trained on, cannot be "
                f"read: {error}. Restore it, or start from one of the run's checkpoints."
            ) from error


def first_sentences(parts: Parts) -> np.ndarray:
    found = np.empty(0, np.int64)
    for chunk in sentences_of(parts):
        found = np.union1d(found, chunk)
        if len(found) >= _MAX_SENTENCES:
            break
    return found
