"""Checksums taken while a file is written, so that a large one need not be read back."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_KNOWN: list[dict[Path, str]] = []  # one for each `keeping_digests` that is open


@contextmanager
def keeping_digests() -> Iterator[None]:
    _KNOWN.append({})
    try:
        yield
    finally:
        _KNOWN.pop()


def digest_as_written(path: Path) -> str | None:
    return _KNOWN[-1].get(path) if _KNOWN else None


@contextmanager
def digesting(path: Path, file: Any) -> Iterator[Callable[[Any], int]]:
    """Yield a `write` that also hashes. The digest is kept only if the writes are sequential."""
    if not _KNOWN:
        yield file.write
        return
    digest, length = hashlib.sha256(), 0

    def write(data: Any) -> int:
        nonlocal length
        if file.tell() != length:
            length = -1
            return file.write(data)
        hashing = hasher.submit(digest.update, data)
        count = file.write(data)
        length += count
        hashing.result()
        return count

    with ThreadPoolExecutor(1) as hasher:
        yield write
    if length >= 0:
        _KNOWN[-1][path] = digest.hexdigest()
