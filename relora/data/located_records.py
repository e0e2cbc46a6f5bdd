"""The records of one file or dataset, each with its place for messages."""

import tokenize
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from relora.data import paths
from relora.data.fields import names_suffice, without_nulls
from relora.data.megatron import TokenFile
from relora.data.options import DataOptions
from relora.data.readers import read_json, read_lines, read_table
from relora.data.records import Record, Text, Tokens, parse_record, split_document
from relora.util.errors import UserError
from relora.util.textfile import stream_text

Progress = Callable[[int], object]
_Numbered = tuple[int | str, Any]
Located = tuple[str, Record]  # "file, line 3" and what is there


@contextmanager
def located(where: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def read_file(path: Path, options: DataOptions, progress: Progress) -> Iterator[Located]:
    pieces = stream_text(path, progress, options.encoding)
    is_record = partial(names_suffice, options=options)
    kind = paths.file_format(path)
    rows: Iterable[_Numbered]
    if kind == "text" and options.packing is not False:
        return ((str(path), piece) for piece in split_document(pieces))
    if kind == "parquet":
        return _parse(f"{path}, row", enumerate(_read_parquet(path, progress), 1), options)
    if kind == "text":
        rows = enumerate((line.rstrip("\n") for line in read_lines(path, pieces)), 1)
    elif kind == "json":
        rows = read_json(path, pieces, is_record)
    else:
        rows = read_table(path, pieces, is_record, options.encoding)
    return _parse(f"{path}, line", rows, options)


def _parse(unit: str, rows: Iterable[_Numbered], options: DataOptions) -> Iterator[Located]:
    for number, raw in rows:
        where = f"{unit} {number}"
        with located(where):
            record = parse_record(raw, options)
        if isinstance(record, Text) and options.packing is not False:
            for piece in split_document([record.text]):
                piece.notes = record.notes if piece.starts else set()
                yield where, piece
        else:
            yield where, record


def read_token_files(files: list[TokenFile], _: Progress) -> Iterator[Located]:
    for file in files:
        for number in range(len(file)):
            ids = file.tokens[file.start(number) : file.start(number + 1)].tolist()
            yield f"{file.path}, document {number + 1}", Tokens(ids, np.ones(len(ids), bool))


def _from_arrow(row: dict[str, Any]) -> dict[str, Any]:
    return {name: without_nulls(value) for name, value in row.items()}


def read_python(files: list[Path], progress: Progress) -> Iterator[Located]:
    for path in files:
        with tokenize.open(path) as file:
            yield str(path), Text(file.read())
        progress(path.stat().st_size)


def _read_parquet(path: Path, progress: Progress) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    with explain_failure(str(path)):
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        decode = _from_arrow
        if "json" in str(file.schema_arrow.types):  # as `datasets` stores values of unlike shapes
            from datasets import Features

            decode = Features.from_arrow_schema(file.schema_arrow).decode_example
        for batch in file.iter_batches(batch_size=256):
            yield from map(decode, batch.to_pylist())
            progress(path.stat().st_size * len(batch) // file.metadata.num_rows)


def read_dataset(
    name: str, dataset: Any, options: DataOptions, row_bytes: int, progress: Progress
) -> Iterator[Located]:
    with explain_failure(name):
        has_json = "Json" in repr(dataset.features)  # whose nulls are the record's own
        for number, raw in enumerate(dataset if has_json else map(_from_arrow, dataset), 1):
            yield from _parse(f"{name}, row", [(number, raw)], options)
            progress(row_bytes)


@contextmanager
def explain_failure(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub's client, datasets and Arrow share no base class
        mend = "Check that its files are whole, and --dataset_config if it has several."
        if not Path(name).exists():
            mend = "No local file has this name; check it, --dataset_config and the connection."
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise UserError(f"cannot read the dataset {name}: {cause}. {mend}") from error
