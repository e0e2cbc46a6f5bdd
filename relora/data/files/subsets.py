"""A part of a source's records: a slice, the first few, a random sample, or each one once."""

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
    if (count := options.max_train_samples) and source.shards:  # token files have their own way
        source = replace(sliced(source, f":{count}"), is_large=False)
    return source


def sliced(source: Source, bounds: str | None) -> Source:
    """`bounds` is as in `datasets`: `:1000`, `95%:` or `-100:`."""
    if bounds is None:
        return source

    def read() -> Iterator[Located]:
        count = cache(partial(_count, source))  # it takes a pass, which plain numbers do not need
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
    """One source, with the first of each set of equal records."""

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
        f"{source.name} is read in place, so it cannot be sliced, drawn from, freed of duplicates "
        "or separated into documents. --max_train_samples takes its first documents."
    )


def _read_drawn(source: Source, count: int) -> Iterator[Located]:
    """Every record as often as fits in `count`, and then the rest at random."""
    total = _count(source)
    repeats, rest = divmod(count, total) if total else (0, 0)
    for _ in range(repeats):
        yield from read_sources([source], mix=False)
    drawn = set(random.Random(0).sample(range(total), rest))  # runs of all seeds share the tokens
    yield from (item for number, item in _numbered(source) if number in drawn)


def _position(bound: str | None, count: Callable[[], int]) -> int | None:
    if not bound:
        return None
    position = round(int(bound[:-1]) * count() / 100) if bound.endswith("%") else int(bound)
    return max(0, count() + position) if position < 0 else position


def _numbered(source: Source) -> Iterator[tuple[int, Located]]:
    """The pieces of a long document have one number."""
    number = 0
    for item in read_sources([source], mix=False):
        yield number, item
        number += ends_record(item[1])


def _count(source: Source) -> int:
    return sum(ends_record(record) for _, record in read_sources([source], mix=False))
