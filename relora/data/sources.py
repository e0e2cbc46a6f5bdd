"""Every kind of source as a stream of records, with a name for its present content."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from relora.data import paths
from relora.data.cache import digest, file_digest, recall, remember
from relora.data.journal import Position
from relora.data.located_records import (
    Located,
    Progress,
    explain_failure,
    read_dataset,
    read_file,
    read_python,
    read_token_files,
)
from relora.data.megatron import TokenFile, open_token_file
from relora.data.options import DataOptions
from relora.data.records import Text
from relora.data.splits import evaluation_files, training_files
from relora.util.errors import UserError, warn

_LARGE_BYTES = 10**9
_MOST_MIXED = 32  # each holds a file open

_Read = Callable[[Progress], Iterator[Located]]


@dataclass
class Source:
    """What one `--dataset` argument stands for."""

    read: _Read
    files: list[Path] = field(default_factory=list)
    version: list[Any] = field(default_factory=list)  # what decides the records, beside the files
    is_large: bool = False
    parts: list[_Read] = field(default_factory=list)  # files or shards, where `read` has several
    mapped: list[TokenFile] = field(default_factory=list)  # which need no tokenising

    def identity(self, options: DataOptions) -> list[Any]:
        """Changes when the records do, and not when the files are moved or copied."""
        columns = [options.text_column, options.prompt_column, options.response_column]
        reading = [options.encoding, options.label_means, options.ignore_fields]
        contents = [[paths.file_format(file), file_digest(file, options)] for file in self.files]
        return [columns, reading, self.version, contents]


def open_sources(names: list[str], options: DataOptions, split: str | None) -> list[Source]:
    """A `split` of None asks for the one that is meant for evaluation."""
    is_training = names == options.dataset and split == options.dataset_split
    chosen = training_files(options) if is_training else {}
    return [_open(name, options, split, chosen.get(name)) for name in names]


def _open(name: str, options: DataOptions, split: str | None, files: list[Path] | None) -> Source:
    if name == paths.STDLIB:
        files = paths.stdlib_files()
        return Source(partial(read_python, files), files)
    if not paths.is_plain(name):
        found = paths.find_paths(name)
        if found and paths.is_saved_dataset(found[0]):
            return _open_saved(found[0], options, split)
        return _open_repository(str(found[0]) if found else name, options, split)
    if files is None:
        if not options.eval_dataset and not Path(name).expanduser().is_dir():
            raise UserError(
                f"{name} has no split {split}. Give --eval_dataset, or --eval_split none."
            )
        files = evaluation_files(name, split)
    if files and paths.file_format(files[0]) == "megatron":
        mapped = list(map(open_token_file, files))
        version = [file.fingerprint() for file in mapped]
        return Source(partial(read_token_files, mapped), version=version, mapped=mapped)
    return _in_parts([partial(read_file, file, options) for file in files], files=files)


def first_records(source: Source, count: int | None) -> Source:
    def read(progress: Progress) -> Iterator[Located]:
        left = count or 0
        for where, record in source.read(progress):
            yield where, record
            left -= not isinstance(record, Text) or record.ends
            if not left:
                return

    version = [*source.version, count]
    return (
        replace(source, read=read, parts=[], version=version, is_large=False) if count else source
    )


def read_sources(
    sources: list[Source], mix: bool, progress: Progress = int, position: Position | None = None
) -> Iterator[Located]:
    """One source after another, or with `mix` a record of each in turn, for a partial reading.

    Reading goes on from `position`, and keeps it up to date.
    """
    at = position or Position()
    if at.left is None:
        at.left, at.read = list(range(len(sources))), [[0, 0] for _ in sources]
    streams = [_read_on(*pair, progress) for pair in zip(sources, at.read, strict=True)]
    while at.left:
        at.turns = at.turns or at.left[: _MOST_MIXED if mix else 1]
        if (item := next(streams[at.turns[0]], None)) is None:
            at.left.remove(at.turns.pop(0))
            continue
        if not isinstance(item[1], Text) or item[1].ends:
            at.turns.pop(0)
        yield item


def _read_on(source: Source, place: list[int], progress: Progress) -> Iterator[Located]:
    """Whole parts are passed over. Within one, the earlier records must be read again."""
    for read in (source.parts or [source.read])[place[0] :]:
        for item in islice(read(progress), place[1], None):
            place[1] += 1
            yield item
        place[:] = place[0] + 1, 0


def _in_parts(parts: list[_Read], **facts: Any) -> Source:
    return Source(
        lambda tell: (item for read in parts for item in read(tell)), parts=parts, **facts
    )


def _open_saved(folder: Path, options: DataOptions, split: str | None) -> Source:
    import datasets

    with explain_failure(str(folder)):
        dataset = datasets.load_from_disk(str(folder))
    if isinstance(dataset, datasets.DatasetDict):
        dataset = dataset[_choose_split(str(folder), list(dataset), split)]
    elif split == options.eval_split and not options.eval_dataset:
        raise UserError(
            f"{folder} has no split {split}. Give --eval_dataset, or --eval_split none."
        )
    elif split == options.dataset_split != "train" and len(options.dataset) == 1:
        raise UserError(f"{folder} has no splits. Leave out --dataset_split.")
    files = [Path(entry["filename"]) for entry in dataset.cache_files]
    row_bytes = sum(file.stat().st_size for file in files) // max(len(dataset), 1)
    read = partial(read_dataset, str(folder), dataset.with_format(None), options, row_bytes)
    return Source(read, files)


def _open_repository(name: str, options: DataOptions, split: str | None) -> Source:
    is_local = Path(name).exists()
    repository, _, config = (name, "", "") if is_local else name.partition(":")
    key = (
        repository,
        config or options.dataset_config,
        split,
        None if is_local else options.dataset_revision,
    )
    try:
        with explain_failure(name):
            shards, version, is_large = (_resolve if is_local else _resolve_once)(*key)
    except UserError as error:
        has_answered = error.__cause__ is None  # and the split is not there
        if is_local or has_answered or not (known := recall(options, "datasets", key)):
            raise
        warn(
            f"the hub does not answer for {name}, so the tokens that were prepared before are used."
        )
        return Source(partial(_fail, error), version=[known["version"]], is_large=known["is_large"])
    if not is_local:
        remember(options, "datasets", key, {"version": version, "is_large": is_large})
    labels = [f"{name}, shard {n + 1}" for n in range(len(shards))] if shards[1:] else [name]
    parts: list[_Read] = [
        partial(_read_shard, *pair, options) for pair in zip(labels, shards, strict=True)
    ]
    return _in_parts(parts, version=[version], is_large=is_large)


def _resolve(
    repository: str, config: str | None, split: str | None, revision: str | None
) -> tuple[list, str, bool]:
    """A function that opens each shard, a name for the present content, and whether it is large."""
    import datasets
    import fsspec

    builder = datasets.load_dataset_builder(repository, config, revision=revision)
    split = _choose_split(repository, list(map(str, builder.config.data_files)), split)
    dataset, files = builder.as_streaming_dataset(split), builder.config.data_files[split]
    sizes = (system.size(path) for system, path in map(fsspec.url_to_fs, files))
    is_large = any(total > _LARGE_BYTES for total in accumulate(sizes))
    shards = [partial(dataset.shard, dataset.num_shards, n) for n in range(dataset.num_shards)]
    # A shard's origin is the hub's commit, or a local file's time: none is read to name it.
    return shards, digest([files, files.origin_metadata]), is_large


_resolve_once = cache(_resolve)  # training a tokenizer asks too


def _fail(error: UserError, _: Progress) -> Iterator[Located]:
    raise UserError(f"{error} To train offline, first run this command with --dry_run online.")


def _read_shard(
    name: str, shard: Callable, options: DataOptions, progress: Progress
) -> Iterator[Located]:
    return read_dataset(name, shard(), options, 0, progress)


def _choose_split(name: str, splits: list[str], wanted: str | None) -> str:
    for split in [wanted] if wanted else ["validation", "valid", "dev", "test"]:
        if split in splits:
            return split
    raise UserError(
        f"{name} has no split {wanted or 'validation or test'}, only: {', '.join(splits)}. "
        "Choose one with --dataset_split or --eval_split."
    )
