"""Megatron's token files: NAME.bin has the tokens, and NAME.idx says where the documents lie."""

import hashlib
import math
import struct
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from relora.data.encode import Encoder
from relora.data.eval_split.hashes import hash_text
from relora.data.records.parse import located
from relora.data.tokens.cache import digest
from relora.data.tokens.sequences import UNTRAINED, Part, TokenSequences
from relora.util.errors import UserError

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, document boundaries
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SAMPLES = 64
_SAMPLE_TOKENS = 2**15


@dataclass(frozen=True)
class TokenFile:
    path: Path
    tokens: np.ndarray
    _offsets: np.ndarray  # of each sequence, in bytes
    _documents: np.ndarray  # each one's first sequence, and last the count of sequences

    def __len__(self) -> int:
        return len(self._documents) - 1

    def start(self, document: Any) -> Any:
        """Return the token offset at which a document starts. Also takes an array of documents."""
        sequence = self._documents[document]
        offset = self._offsets[np.minimum(sequence, len(self._offsets) - 1)] // self.tokens.itemsize
        return np.where(sequence < len(self._offsets), offset, len(self.tokens))

    def samples(self) -> list[np.ndarray]:
        """Return evenly spaced slices of the tokens. They cover all of a small file."""
        step = max(_SAMPLE_TOKENS, len(self.tokens) // _SAMPLES)
        return [self.tokens[at : at + _SAMPLE_TOKENS] for at in range(0, len(self.tokens), step)]

    def fingerprint(self) -> str:
        content = b"".join(sample.astype("<i8").tobytes() for sample in self.samples())
        return f"{len(self)} {len(self.tokens)} {hashlib.sha256(content).hexdigest()}"


def open_token_file(path: Path) -> TokenFile:
    index = path.with_suffix(".idx")
    try:
        data = np.asarray(np.memmap(index, "u1", "r"))
        magic, version, kind, sequences, documents = _HEADER.unpack_from(data.data)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or kind not in _TYPES:
            raise ValueError("it is not a version 1 index of integer tokens")
        lengths = np.frombuffer(data, "<i4", sequences, _HEADER.size)
        offsets = np.frombuffer(data, "<i8", sequences, _HEADER.size + 4 * sequences)
        bounds = np.frombuffer(data, "<i8", documents, _HEADER.size + 12 * sequences)
        tokens = np.asarray(np.memmap(path, _TYPES[kind], "r"))
        size = offsets[-1] + int(lengths[-1]) * tokens.itemsize
        if size != tokens.nbytes:
            raise ValueError(f"it describes {size:,} bytes, and there are {tokens.nbytes:,}")
    except (OSError, ValueError, IndexError, OverflowError, struct.error) as error:
        raise UserError(
            f"cannot read {index} as Megatron's index of {path.name}: {error}. Copy both again."
        ) from error
    if not len(bounds) or bounds[-1] != sequences:  # the writer marked no document ends
        bounds = np.arange(sequences + 1)
    return TokenFile(path, tokens, offsets, bounds)


@dataclass(frozen=True, kw_only=True)
class _MappedSequences(TokenSequences):
    """Sequences read from the memory-mapped file. Without `_starts`, they lie back to back."""

    _path: Path
    _stride: int
    _encoder: Encoder
    _starts: np.ndarray | None

    def stored_count(self) -> int:
        if self._starts is not None:
            return super().stored_count()
        predicted = len(self._tokens) if self._opening else len(self._tokens) - 1
        return math.ceil(predicted / self._stride)

    def _before(self, stored: Any) -> np.ndarray:
        if self._starts is not None:
            return super()._before(stored)
        tokens = np.minimum(np.multiply(stored, self._stride), len(self._tokens))
        tokens += np.multiply(stored, len(self._opening))
        return np.stack([tokens, tokens - stored], axis=-1)

    def _read(self, stored: int) -> np.ndarray:
        start = stored * self._stride if self._starts is None else self._starts[stored]
        length = (self._before(stored + 1) - self._before(stored))[0]
        with located(str(self._path)):
            sequence = self._encoder.checked(self._tokens[start : start + length])
        if sequence[: len(self._opening)].tolist() != self._opening or len(sequence) < length:
            sequence = np.concatenate([np.array(self._opening, np.uint32), sequence])[:length]
        sequence[0] |= UNTRAINED
        return sequence


def map_token_files(files: list[TokenFile], encoder: Encoder, limit: int | None) -> list[Part]:
    """Return a part for each file, with at most `limit` documents in total."""
    parts = []
    for file in files:
        documents = len(file)
        if limit is not None:
            documents = min(documents, limit)
            limit -= documents
        parts.append(_map_file(file, documents, encoder))
    parts = [part for part in parts if len(part.sequences)]
    if not parts:
        raise UserError(f"{files[0].path} has too few tokens to train on.")
    return parts


def _map_file(file: TokenFile, documents: int, encoder: Encoder) -> Part:
    """Map the first `documents`: as running text, or else each as one truncated sequence."""
    with located(str(file.path)):
        for sample in file.samples():
            encoder.checked(sample)
    width = encoder.sequence_length
    counts = Counter(records=documents)
    if encoder.joins_text:
        opening = encoder.opening
        starts = None
        totals = np.empty(0)
    else:
        bounds = file.start(np.arange(documents + 1))
        counts["cut"] = int((np.diff(bounds) > width).sum())
        lengths = np.minimum(np.diff(bounds), width)
        opening = []
        starts = bounds[:-1][lengths > 1]
        lengths = lengths[lengths > 1]
        totals = np.vstack([[0, 0], np.stack([lengths, lengths - 1], axis=1).cumsum(axis=0)])
    sequences = _MappedSequences(
        file.tokens[: file.start(documents)],
        totals,
        packs_examples=False,
        _path=file.path,
        _stride=width - len(opening),
        _encoder=encoder,
        _starts=starts,
        _opening=opening,
    )
    name = digest([file.fingerprint(), documents, [width, encoder.joins_text], *encoder.opening])
    file_hash = hash_text(str(file.tokens[:_SAMPLE_TOKENS].tolist()))  # unchanged by appending
    return Part(sequences, name, counts, width, None, file_hash=file_hash)
