"""Every kind of source as a stream of records: files, `save_to_disk` folders and Hub datasets."""

import tokenize
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from relora.data.files import hub, paths
from relora.data.files.megatron import TokenFile, open_token_file
from relora.data.files.readers import json_records, read_lines, table_records
from relora.data.files.splits import evaluation_files, is_of_split, training_files
from relora.data.options import DataOptions
from relora.data.records.fields import names_suffice, without_nulls
from relora.data.records.parse import Located, Record, Text, located, parse_record, split_document
from relora.data.tokens.cache import file_digest
from relora.util.errors import UserError
from relora.util.textfile import stream_text

_MOST_MIXED = 32  # sources read at once; each holds a file open
_RECORDS_TO_FIND_A_COLUMN = 10_000


@dataclass
class Source:
    """What one `--dataset` argument stands for."""

    name: str
    shards: list[Callable[[], Iterator[Located]]]  # each reads a file, or a part of a dataset
    files: list[Path] = field(default_factory=list)
    version: Any = None  # what else decides the records, such as a Hub dataset's commit
    is_large: bool = False
    token_files: list[TokenFile] = field(default_factory=list)  # Megatron's, in place of shards

    def identity(self, options: DataOptions) -> list[Any]:
        """Return a cache key that changes with the records, but not when the files are moved."""
        contents = [[paths.file_format(file), file_digest(file, options)] for file in self.files]
        return [self.version, contents]


@dataclass
class ReadPosition:
    """How far `read_sources` has read, so that interrupted tokenising can continue."""

    started: int = 0  # how many sources have been opened
    places: list[list[int]] = field(default_factory=list)  # [source, shard, record] of open ones
    turn: int = 0  # which of the open ones gives the next record


def open_sources(names: list[str], options: DataOptions, split: str | None) -> list[Source]:
    """Open a source for each name. A `split` of None means the validation or test split."""
    is_training = names == options.dataset and split == options.dataset_split
    chosen = training_files(options, partial(_file_has_split, options)) if is_training else {}
    sources = [_open(name, options, split, chosen.get(name)) for name in names]
    return [_by_split_column(source, options, split) for source in sources]


def read_sources(
    sources: list[Source], mix: bool, position: ReadPosition | None = None
) -> Iterator[Located]:
    """Yield the records of one source after another, starting at `position` and updating it.

    With `mix` the sources take turns, so that a reader that stops early sees a mix of them.
    """
    at = position or ReadPosition()
    max_open = _MOST_MIXED if mix else 1
    streams = [_read_from(place, sources) for place in at.places]
    while streams or at.started < len(sources):
        if at.turn == len(streams):  # a new round, in which further sources replace finished ones
            at.turn = 0
            while len(streams) < max_open and at.started < len(sources):
                at.places.append([at.started, 0, 0])
                streams.append(_read_from(at.places[-1], sources))
                at.started += 1
        item = next(streams[at.turn], None)
        if item is None:
            del streams[at.turn], at.places[at.turn]
            continue
        if ends_record(item[1]):
            at.turn += 1
        yield item


def _read_from(place: list[int], sources: list[Source]) -> Iterator[Located]:
    """Finished shards are skipped. Within a shard, the earlier records must be read again."""
    source, shard, _ = place
    for read in sources[source].shards[shard:]:
        for item in islice(read(), place[2], None):
            place[2] += 1
            yield item
        place[1] += 1
        place[2] = 0


def ends_record(record: Record) -> bool:
    """False for all but the last piece of a long document, which is read in several pieces."""
    return not isinstance(record, Text) or record.ends


def _by_split_column(source: Source, options: DataOptions, split: str | None) -> Source:
    """Filter out the records whose `split` column names another split."""
    if split == "train" and options.train_on_test_files:
        return source
    if split != "train" and not source.files:  # the Hub's dataset has chosen this split by name
        return source

    @cache
    def column_decides() -> bool:
        """False if no record has this split, as in a test file whose column still says `train`."""
        if split == "train" and len(options.dataset) > 1:
            return True
        return _has_split((item for read in source.shards for item in read()), split)

    def read_shard(read: Callable[[], Iterator[Located]]) -> Iterator[Located]:
        for where, record in read():
            if is_of_split(record.split, split) or not column_decides():
                yield where, record

    shards: list[Any] = [partial(read_shard, read) for read in source.shards]
    return replace(source, shards=shards, version=[source.version, split, len(options.dataset) > 1])


def _has_split(records: Iterator[Located], split: str | None) -> bool:
    has_column = False
    for number, (_, record) in enumerate(records):
        if is_of_split(record.split, split):
            return True
        has_column |= bool(record.split)
        if number == _RECORDS_TO_FIND_A_COLUMN and not has_column:
            break
    return False


def _file_has_split(options: DataOptions, file: Path, split: str | None) -> bool:
    return paths.file_format(file) != "megatron" and _has_split(_read_file(file, options), split)


def _open(name: str, options: DataOptions, split: str | None, files: list[Path] | None) -> Source:
    if name == paths.STDLIB:
        files = paths.stdlib_files()
        return Source(name, [partial(_read_python, file) for file in files], files)
    if not paths.is_plain(name):
        found = paths.find_paths(name)
        if not found:
            return _from_shards(name, options, hub.open_on_hub(name, options, split))
        if paths.is_saved_dataset(found[0]):
            return _open_saved(found[0], options, split)
        return _from_shards(name, options, hub.open_clone(found[0], options, split))
    if files is None:
        files = evaluation_files(name, split, partial(_file_has_split, options))
        if not (options.eval_dataset or Path(name).expanduser().is_dir()):
            files = [file for file in files if _file_has_split(options, file, split)]
            if not files:
                raise _no_split(name, split)
    if files and paths.file_format(files[0]) == "megatron":
        return Source(name, [], token_files=[open_token_file(file) for file in files])
    return Source(name, [partial(_read_file, file, options) for file in files], files)


def _open_saved(folder: Path, options: DataOptions, split: str | None) -> Source:
    import datasets

    name = str(folder)
    with hub.explain_failure(name):
        dataset = datasets.load_from_disk(name)
    if isinstance(dataset, datasets.DatasetDict):
        dataset = dataset[hub.choose_split(name, list(dataset), split)]
    elif split == options.eval_split != options.dataset_split and not options.eval_dataset:
        raise _no_split(name, split)
    elif split == options.dataset_split != "train" and len(options.dataset) == 1:
        raise UserError(f"{name} has no splits. Leave out --dataset_split.")
    files = [Path(entry["filename"]) for entry in dataset.cache_files]
    return Source(name, [partial(_read_dataset, name, dataset.with_format, options)], files)


def _from_shards(name: str, options: DataOptions, shards: hub.Shards) -> Source:
    source = Source(name, [], version=shards.version, is_large=shards.is_large)
    for number, load in enumerate(shards.loaders, 1):
        label = f"{name}, shard {number}" if len(shards.loaders) > 1 else name
        source.shards.append(partial(_read_dataset, label, load, options))
    return source


def _no_split(name: str, split: str | None) -> UserError:
    return UserError(f"{name} has no split {split}. Give --eval_dataset, or --eval_split none.")


def _read_file(path: Path, options: DataOptions) -> Iterator[Located]:
    kind = paths.file_format(path)
    if kind == "parquet":
        return _parse(f"{path}, row", enumerate(_parquet_rows(path), 1), options)
    encoding = options.encoding if options.encoding and not _is_unicode(path) else "utf-8"
    pieces = stream_text(path, encoding)
    is_record = partial(names_suffice, options=options)
    if kind == "json":
        return _parse(f"{path}, line", json_records(path, pieces, is_record), options)
    if kind == "table":
        return _parse(f"{path}, line", table_records(path, encoding, is_record), options)
    if options.packing is False:
        lines = (line.rstrip("\n") for line in read_lines(path, pieces))
        return _parse(f"{path}, line", enumerate(lines, 1), options)
    return ((str(path), piece) for piece in split_document(pieces))


def _is_unicode(path: Path) -> bool:
    """Whether the file is Unicode. Pure ASCII does not count, as it may be ISO-2022-JP or such."""
    try:
        return False in {piece.isascii() for piece in stream_text(path)}
    except UserError:
        return False


def _read_python(path: Path) -> Iterator[Located]:
    with tokenize.open(path) as file:
        yield str(path), Text(file.read())


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    with hub.explain_failure(str(path)):
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        decode = _from_arrow
        if "json" in str(file.schema_arrow.types):  # as `datasets` stores values of unlike shapes
            from datasets import Features

            decode = Features.from_arrow_schema(file.schema_arrow).decode_example
        for batch in file.iter_batches(batch_size=256):
            yield from map(decode, batch.to_pylist())


def _read_dataset(name: str, load: Callable[[], Any], options: DataOptions) -> Iterator[Located]:
    with hub.explain_failure(name):
        dataset = load()
        has_json = "Json" in repr(dataset.features)  # then a null is a real value
        rows = dataset if has_json else map(_from_arrow, dataset)
        yield from _parse(f"{name}, row", enumerate(rows, 1), options)


def _from_arrow(row: dict[str, Any]) -> dict[str, Any]:
    return {name: without_nulls(value) for name, value in row.items()}


def _parse(unit: str, rows: Iterable[tuple[Any, Any]], options: DataOptions) -> Iterator[Located]:
    for number, raw in rows:
        where = f"{unit} {number}"
        with located(where):
            record = parse_record(raw, options)
        if isinstance(record, Text) and options.packing is not False:
            for piece in split_document([record.text]):
                piece.notes = record.notes if piece.starts else set()
                piece.split = record.split
                yield where, piece
        else:
            yield where, record
