"""How far tokenising has come, kept on disk so that an interrupted run goes on from there."""

import json
import os
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from relora.util.files import atomic_write

_FILE = "journal.json"
_SECONDS_BETWEEN_SAVES = 30.0


class Encoded(NamedTuple):
    """An example or a piece of running text, on its way into a row."""

    tokens: np.ndarray
    record: int  # this key and the next are the same for its copies
    prompt: int
    number: int  # in the order of reading
    is_running_text: bool


@dataclass
class Position:
    """In the reading of several sources, by their numbers."""

    left: list[int] | None = None  # those with records left; None before the first is read
    turns: list[int] = field(default_factory=list)  # those still to be read in this round
    read: list[list[int]] = field(default_factory=list)  # each one's part, and its records so far


@dataclass
class Journal:
    """Each stage keeps here what it holds between two batches of records."""

    position: Position = field(default_factory=Position)
    counts: Counter[str] = field(default_factory=Counter)
    text: list[Encoded] = field(default_factory=list)  # running text, short of a row
    waiting: list[Encoded] = field(default_factory=list)  # examples to be packed
    encoded: int = 0
    rows: int = 0
    longest: int = 0
    packs_examples: bool = False
    sizes: dict[str, int] = field(default_factory=dict)  # of the files that have been written

    def __post_init__(self) -> None:
        self._files: list[IO[bytes]] = []
        self._saved_at = time.monotonic()

    @classmethod
    def load(cls, folder: Path) -> "Journal":
        """A new one, unless the folder holds all that the saved one describes."""
        with suppress(OSError, ValueError):
            saved = json.loads((folder / _FILE).read_bytes())
            if all((folder / name).stat().st_size >= size for name, size in saved["sizes"].items()):
                for name in ("text", "waiting"):
                    saved[name] = [
                        Encoded(np.array(tokens, np.uint32), *rest) for tokens, *rest in saved[name]
                    ]
                saved |= {
                    "position": Position(**saved["position"]),
                    "counts": Counter(saved["counts"]),
                }
                return cls(**saved)
        return cls()

    def open(self, path: Path) -> IO[bytes]:
        """For appending, after the last byte that this journal knows of."""
        self._files.append(file := path.open("ab"))
        file.truncate(self.sizes.get(path.name, 0))
        return file

    def save_if_due(self, position: Position) -> None:
        """`position` is that after the last record to have passed through every stage."""
        if time.monotonic() - self._saved_at < _SECONDS_BETWEEN_SAVES:
            return
        for file in self._files:
            file.flush()
            os.fsync(file.fileno())
            self.sizes[Path(file.name).name] = os.fstat(file.fileno()).st_size
        state = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        text = json.dumps(state | {"position": vars(position)}, default=np.ndarray.tolist)
        atomic_write(Path(self._files[0].name).with_name(_FILE), text)
        self._saved_at = time.monotonic()
