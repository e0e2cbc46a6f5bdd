"""Tokenising sources into the cache. If interrupted, it continues where it stopped."""

import hashlib
import json
import os
import shutil
import struct
import sys
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from relora.data.encode import EncodedRecord, Encoder, describe_counts, record_batches
from relora.data.eval_split.hashes import Hashes
from relora.data.files.sources import ReadPosition, Source, read_sources
from relora.data.options import DataOptions
from relora.data.tokens.cache import cached, options_key
from relora.data.tokens.packing import Packer, Segment
from relora.data.tokens.parallel import parallel_map
from relora.data.tokens.sequences import (
    INDEX_ENTRY,
    SENTENCE_ENTRY,
    STARTS_EXAMPLE,
    UNTRAINED,
    Part,
    TokenSequences,
)
from relora.util.errors import UserError
from relora.util.files import atomic_write
from relora.util.terminal import say

_FILES = ("tokens", "totals", "index", "sentences")
_SECONDS_BETWEEN_SAVES = 30.0
_MAPPED_FROM_BYTES = 2**24  # a mapping holds a file open, and there may be hundreds of small ones


def tokenise(
    sources: list[Source],
    encoder: Encoder,
    options: DataOptions,
    limit: int | None,
    window: int | None = None,
) -> Part:
    """Tokenise up to `limit` sequences, or load them. `window` is a stream's shuffle window."""

    def build(folder: Path) -> None:
        work = folder.with_name("unfinished")  # kept if tokenising is interrupted
        work.mkdir(exist_ok=True)
        packer = Packer(encoder.sequence_length, encoder.opening, bool(options.packing))
        with _Writer(work, packer, limit) as writer:
            _write_sequences(sources, bool(limit or window), encoder, writer)
        _check_has_sequences(sources, writer.progress)
        facts = asdict(writer.progress) | {"hash": _hash_sequences(work, window)}
        (folder / "facts.json").write_text(json.dumps(facts))
        (work / "progress.json").unlink(missing_ok=True)  # before the files that it describes
        for name in _FILES:
            (work / name).rename(folder / name)
        shutil.rmtree(work)

    contents = [source.identity(options) for source in sources]
    key = [contents, options_key(options), encoder.identity, limit, window]
    folder = cached(options, "tokens", key, build)
    facts = json.loads((folder / "facts.json").read_text())
    sequences = TokenSequences(
        *_load_arrays(folder), facts["packs_examples"], window, encoder.opening
    )
    counts = Counter(facts["counts"])
    return Part(sequences, facts["hash"], counts, facts["longest"], folder, len(sequences) == limit)


@dataclass
class _Progress:
    position: dict[str, Any] = field(default_factory=dict)  # a `ReadPosition`
    counts: dict[str, int] = field(default_factory=dict)
    segments: int = 0
    rows: int = 0  # sequences written; the name is a key in the cache's files
    tokens: int = 0
    targets: int = 0
    longest: int = 0
    packs_examples: bool = False


class _Writer(ExitStack):
    """Appends records to the files of an unfinished cache entry, from where it was last saved."""

    def __init__(self, folder: Path, packer: Packer, limit: int | None) -> None:
        super().__init__()
        self.limit = limit
        self._packer = packer
        self._saved = folder / "progress.json"
        self._saved_at = time.monotonic()
        self._files = {name: self.enter_context((folder / name).open("ab")) for name in _FILES}
        saved = json.loads(self._saved.read_bytes()) if self._saved.is_file() else {}
        self.progress = _Progress(**saved.get("progress", {}))
        for tokens, hashes, *facts in saved.get("pending", []):
            packer.add(Segment(np.array(tokens, np.uint32), Hashes(*hashes), *facts))
        for name, file in self._files.items():
            file.truncate(saved["sizes"][name] if saved else 0)
        if not saved:
            self._files["totals"].write(struct.pack("<qq", 0, 0))

    def add(self, record: EncodedRecord) -> None:
        progress = self.progress
        for tag in record.tags:
            progress.counts[tag] = progress.counts.get(tag, 0) + 1
        if record.sentences and record.examples:
            entries = [(sentence, record.hashes.record) for sentence in record.sentences]
            self._files["sentences"].write(np.array(entries, SENTENCE_ENTRY).tobytes())
        is_running_text = "running text" in record.tags
        for tokens in record.examples:
            progress.segments += 1
            passages = record.passages or [(0, record.hashes)]
            for (start, hashes), (end, _) in pairwise([*passages, (len(tokens), record.hashes)]):
                segment = Segment(tokens[start:end], hashes, progress.segments, is_running_text)
                for sequence in self._packer.add(segment):
                    self._write(sequence)

    def finish(self) -> None:
        for sequence in self._packer.finish():
            self._write(sequence)

    def save_if_due(self, position: dict[str, Any]) -> None:
        """Save the progress from time to time. `position` is just after the last record added."""
        if time.monotonic() - self._saved_at < _SECONDS_BETWEEN_SAVES:
            return
        sizes = {}
        for name, file in self._files.items():
            file.flush()
            os.fsync(file.fileno())
            sizes[name] = os.fstat(file.fileno()).st_size
        self.progress.position = position
        state = {"progress": vars(self.progress), "pending": self._packer.pending(), "sizes": sizes}
        atomic_write(self._saved, json.dumps(state, default=np.ndarray.tolist))
        self._saved_at = time.monotonic()

    def _write(self, segments: list[Segment]) -> None:
        progress = self.progress
        if progress.rows == self.limit:
            return
        sequence = np.concatenate([segment.tokens for segment in segments])
        sequence = sequence.astype("<u4", copy=False)
        entries = []
        start = 0
        for segment in segments:
            if start == 0 or not segment.is_running_text:
                sequence[start] |= STARTS_EXAMPLE | UNTRAINED
            progress.packs_examples |= bool(start and sequence[start] & STARTS_EXAMPLE)
            place = progress.rows, start, len(segment.tokens)
            entries.append((*segment.hashes, segment.number, segment.is_running_text, *place))
            start += len(segment.tokens)
        progress.rows += 1
        progress.tokens += len(sequence)
        progress.targets += int(np.count_nonzero(sequence < UNTRAINED))
        progress.longest = max(progress.longest, len(sequence))
        self._files["tokens"].write(sequence.data)
        self._files["totals"].write(struct.pack("<qq", progress.tokens, progress.targets))
        self._files["index"].write(np.array(entries, INDEX_ENTRY).tobytes())


def _write_sequences(sources: list[Source], mix: bool, encoder: Encoder, writer: _Writer) -> None:
    progress = writer.progress
    if progress.position:
        say(f"tokenising resumes after {progress.counts['records']:,} records")
    position = ReadPosition(**progress.position)
    # Reading runs a few batches ahead of writing, so each batch carries its own read position.
    batches = record_batches(read_sources(sources, mix, position))
    jobs = ((batch, asdict(position)) for batch in batches)
    results = parallel_map(lambda job: (encoder.encode(job[0]), job[1]), jobs)
    seconds = 0.5 if sys.stderr.isatty() else 30  # a log file keeps every refresh
    with tqdm(
        desc="tokenising", total=writer.limit, unit=" sequences", delay=2, mininterval=seconds
    ) as bar:
        for records, position_after in results:
            for record in records:
                writer.add(record)
                if progress.rows == writer.limit:
                    return
            writer.save_if_due(position_after)
            bar.update(progress.rows - bar.n)
    writer.finish()


def _check_has_sequences(sources: list[Source], progress: _Progress) -> None:
    if progress.rows:
        return
    names = ", ".join(source.name for source in sources)
    counts = Counter(progress.counts)
    fix = "Check the file and its columns"
    if counts["dropped"] or counts["too long"]:
        fix = "Raise --max_length"
    raise UserError(f"{names} has nothing to train on: {describe_counts(counts)}. {fix}.")


def _hash_sequences(folder: Path, count: int | None) -> str:
    """Hash the first `count` sequences. Resuming compares this hash, so it must never change."""
    _, totals = _load_arrays(folder)
    content = hashlib.sha256()
    with (folder / "tokens").open("rb") as tokens:  # through a mapping, all would become resident
        for before, after in islice(pairwise(totals), count):
            content.update(after.tobytes() + tokens.read(4 * (after[0] - before[0])))
    return content.hexdigest()


def _load_arrays(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    return _load(folder / "tokens", "<u4"), _load(folder / "totals", "<i8").reshape(-1, 2)


def _load(path: Path, dtype: str) -> np.ndarray:
    if path.stat().st_size < _MAPPED_FROM_BYTES:
        return np.fromfile(path, dtype)
    # A plain array over the map: slicing the memmap subclass is several times slower.
    return np.asarray(np.memmap(path, dtype, "r"))
