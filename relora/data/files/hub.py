"""Datasets that the `datasets` library opens: those on the Hub, and local clones of them."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub

from relora.data.options import DataOptions
from relora.data.tokens.cache import cached, digest
from relora.util.errors import UserError, warn
from relora.util.files import atomic_write

_LARGE_BYTES = 10**9
_CACHED = "cached "  # the prefix of `version` for a copy in the cache of `datasets`


class Shards(NamedTuple):
    loaders: list[Callable[[], Any]]  # each returns an iterable of rows
    version: str  # changes when the content does
    is_large: bool


class _Request(NamedTuple):
    repository: str
    config: str | None
    split: str | None  # None means the validation or test split
    revision: str | None


def commit_key(name: str, options: DataOptions) -> str:
    """Return the dataset's name in --hub_commits."""
    revision = f"@{options.dataset_revision}" if options.dataset_revision else ""
    return f"datasets/{name.partition(':')[0]}{revision}"


def latest_commit(name: str, options: DataOptions) -> str | None:
    """Ask the Hub for the dataset's commit. If that fails, return the last one seen, if any."""
    folder = Path(options.cache_dir).expanduser() / "commits"
    last_seen = folder / digest(commit_key(name, options))
    repository, revision = name.partition(":")[0], options.dataset_revision
    try:
        commit = str(huggingface_hub.dataset_info(repository, revision=revision, timeout=30).sha)
    except Exception as error:  # the Hub's client raises its own types and its HTTP library's
        if not last_seen.is_file():
            return None
        cause = type(error).__name__
        warn(f"the Hub gave no commit for {name} ({cause}), so the one seen last is used.")
        return last_seen.read_text()
    with suppress(OSError):  # a cache may be read-only
        folder.mkdir(parents=True, exist_ok=True)
        atomic_write(last_seen, commit)
    return commit


def open_clone(folder: Path, options: DataOptions, split: str | None) -> Shards:
    with explain_failure(str(folder)):
        return _resolve(_Request(str(folder), options.dataset_config, split, None))


def open_on_hub(name: str, options: DataOptions, split: str | None) -> Shards:
    repository, _, config = name.partition(":")
    commit = options.commit_of(commit_key(name, options))
    revision = commit or options.dataset_revision
    wanted = _Request(repository, config or options.dataset_config, split, revision)
    if not commit:
        return _open_now(wanted)
    attempts = [partial(_open_recorded, wanted, options), partial(_open_now, wanted)]
    if huggingface_hub.is_offline_mode():  # the cache of `datasets` has the rows themselves
        attempts.reverse()
    with suppress(UserError):
        return attempts[0]()
    return attempts[1]()


def _open_now(wanted: _Request) -> Shards:
    with explain_failure(wanted.repository):
        return _resolve_once(wanted)


def _open_recorded(wanted: _Request, options: DataOptions) -> Shards:
    """Open a fixed commit. Its metadata is cached, so the Hub is needed only to read records."""

    def record(folder: Path) -> None:
        shards = _open_now(wanted)
        if shards.version.startswith(_CACHED):  # a cached copy is sharded differently
            raise UserError(f"the Hub does not answer for {wanted.repository}.")
        (folder / "facts.json").write_text(json.dumps([len(shards.loaders), *shards[1:]]))

    def load(index: int) -> Any:
        with explain_failure(wanted.repository, "To train offline, first do a --dry_run online."):
            shards = _resolve_once(wanted)
            if shards.version != version:
                raise ConnectionError("the Hub does not answer")
        return shards.loaders[index]()

    folder = cached(options, "datasets", wanted, record)
    count, version, is_large = json.loads((folder / "facts.json").read_bytes())
    return Shards([partial(load, index) for index in range(count)], version, is_large)


def _resolve(wanted: _Request) -> Shards:
    import datasets
    import fsspec

    repository = wanted.repository
    builder = datasets.load_dataset_builder(repository, wanted.config, revision=wanted.revision)
    if not builder.config.data_files:  # the Hub does not answer, and `datasets` has a copy
        return _cached_copy(builder, wanted)
    split = choose_split(repository, list(map(str, builder.config.data_files)), wanted.split)
    files = builder.config.data_files[split]
    sizes = (system.size(path) for system, path in map(fsspec.url_to_fs, files))
    is_large = any(total > _LARGE_BYTES for total in accumulate(sizes))
    dataset = builder.as_streaming_dataset(split)
    count = dataset.num_shards
    loaders: list[Callable[[], Any]] = [partial(dataset.shard, count, n) for n in range(count)]
    # `origin_metadata` is the Hub commit or a local file's mtime, so the version reads no file.
    return Shards(loaders, digest([files, files.origin_metadata]), is_large)


_resolve_once = cache(_resolve)  # training a tokenizer opens the same dataset


def _cached_copy(builder: Any, wanted: _Request) -> Shards:
    """Open the copy that `datasets` cached. It picks its newest, so check the revision here."""
    commit = Path(builder.cache_dir).name
    if wanted.revision not in (None, "main", commit):
        raise ConnectionError(f"the Hub does not answer, and the cached copy is of {commit}")
    split = choose_split(wanted.repository, list(builder.info.splits), wanted.split)
    version = _CACHED + digest([wanted.repository, builder.config.name, split, commit])
    is_large = (builder.info.download_size or 0) > _LARGE_BYTES
    return Shards([partial(builder.as_dataset, split)], version, is_large)


def choose_split(name: str, splits: list[str], wanted: str | None) -> str:
    for split in [wanted] if wanted else ["validation", "valid", "dev", "test"]:
        if split in splits:
            return split
    raise UserError(
        f"{name} has no split {wanted or 'validation or test'}, only: {', '.join(splits)}. "
        "Choose one with --dataset_split or --eval_split."
    )


@contextmanager
def explain_failure(name: str, fix: str = "") -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the Hub's client, datasets and Arrow share no base class
        usual = "Check that its files are complete, and --dataset_config if it has several."
        if not Path(name).exists():
            usual = "No local file has this name; check it, --dataset_config and the connection."
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise UserError(f"cannot read the dataset {name}: {cause}. {fix or usual}") from error
