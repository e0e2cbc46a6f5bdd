"""Subsets of a source's records: a slice, the first few, a random sample, or no duplicates."""

import hashlib
import json
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from relora.data.files.sources import Source, ends_record, read_sources
from relora.data.options import SLICE, DataOptions
from relora.data.records.parse import Located
from relora.util.errors import UserError

_Reader = Callable[[], Iterator[Located]]


def training_subset(source: Source, options: DataOptions) -> Source:
    if source.token_files and (options.drop_duplicates or options.separate_documents):
        raise _megatron_error(source)
    source = sliced(source, options.dataset_slice)
    if count := options.draw_records:
        source = _derived(source, partial(_read_drawn, source, count), ["drawn", count])
    if (count := options.max_train_samples) and source.shards:  # see also map_token_files
        source = replace(sliced(source, f":{count}"), is_large=False)
    return source


def sliced(source: Source, bounds: str | None) -> Source:
    """Return a slice of the source. `bounds` is as in `datasets`: `:1000`, `95%:` or `-100:`."""
    if bounds is None:
        return source

    def read() -> Iterator[Located]:
        count = cache(partial(_count, source))  # reads all; only for % or negative bounds
        found = re.fullmatch(SLICE, bounds)
        assert found, "check_data_options refuses other bounds"
        start, stop = (_position(bound, count) for bound in found.groups())
        for number, item in _numbered(source):
            if number >= (start or 0) and stop != 0:
                yield item
            if stop is not None and number + 1 >= stop and ends_record(item[1]):
                return  # before the next record is parsed

    return _derived(source, read, bounds)


def without_duplicates(sources: list[Source], mix: bool) -> Source:
    """Join the sources into one that keeps only the first of any equal records."""

    def read() -> Iterator[Located]:
        seen: set[bytes] = set()
        pieces = []
        for item in read_sources(sources, mix):
            pieces.append(item)
            if ends_record(item[1]):
                contents = [vars(piece) | {"notes": None, "split": None} for _, piece in pieces]
                text = json.dumps(contents, default=lambda value: np.asarray(value, str).tolist())
                digest = hashlib.blake2b(text.encode(), digest_size=16).digest()
                if digest not in seen:
                    yield from pieces
                seen.add(digest)
                pieces = []

    name = ", ".join(source.name for source in sources)
    files = [file for source in sources for file in source.files]
    versions = [[source.version, len(source.files)] for source in sources]
    return Source(name, [read], files, versions, any(source.is_large for source in sources))


def _derived(source: Source, read: _Reader, how: object) -> Source:
    if source.token_files:
        raise _megatron_error(source)
    if not source.shards:
        return source
    return replace(source, shards=[read], version=[source.version, how])


def _megatron_error(source: Source) -> UserError:
    return UserError(
        f"{source.name} is a Megatron dataset, so it cannot be sliced, sampled, deduplicated "
        "or separated into documents. --max_train_samples takes its first documents."
    )


def _read_drawn(source: Source, count: int) -> Iterator[Located]:
    """Yield `count` records: the whole source as often as it fits, and then a random sample."""
    total = _count(source)
    repeats, rest = divmod(count, total) if total else (0, 0)
    for _ in range(repeats):
        yield from read_sources([source], mix=False)
    drawn = set(random.Random(0).sample(range(total), rest))  # one cache entry for any --seed
    yield from (item for number, item in _numbered(source) if number in drawn)


def _position(bound: str | None, count: Callable[[], int]) -> int | None:
    if not bound:
        return None
    position = round(int(bound[:-1]) * count() / 100) if bound.endswith("%") else int(bound)
    return max(0, count() + position) if position < 0 else position


def _numbered(source: Source) -> Iterator[tuple[int, Located]]:
    """Yield the records with their numbers. The pieces of a long document share one number."""
    number = 0
    for item in read_sources([source], mix=False):
        yield number, item
        number += ends_record(item[1])


def _count(source: Source) -> int:
    return sum(ends_record(record) for _, record in read_sources([source], mix=False))
