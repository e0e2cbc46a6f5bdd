"""A cache that processes and runs can share, and that an interruption cannot corrupt."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from relora.data.options import DataOptions
from relora.util.errors import UserError
from relora.util.files import atomic_folder, atomic_write, remove_leftovers
from relora.util.locks import file_lock

# Raise this whenever the same input would be read, tokenised or stored differently.
_VERSION = 4
_QUICK_TO_HASH_BYTES = 2**20
# Every other data option is part of the key of cached tokens, a newly added one too.
_NOT_IN_KEYS = {
    *("dataset", "eval_dataset", "eval_split", "hub_commits"),  # the key has their content
    "max_length",  # the key has the effective length for this model
    *("cache_dir", "dataset_weights", "val_set_size", "max_eval_samples"),  # affect no token
}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def options_key(options: DataOptions) -> dict[str, Any]:
    """The values of the options that may change the tokens."""
    names = {option.name for option in dataclasses.fields(DataOptions)} - _NOT_IN_KEYS
    values = {name: getattr(options, name) for name in names}
    return values | {"chat_template": options.read_chat_template() or options.chat_template}


def cached(options: DataOptions, kind: str, key: Any, build: Callable[[Path], object]) -> Path:
    """Return the cache folder for `key`. If it is missing, one process builds it as others wait."""
    entry = Path(options.cache_dir).expanduser() / kind / digest([_VERSION, key])
    folder = entry / "content"
    if _is_complete(folder):
        return folder
    try:
        entry.mkdir(parents=True, exist_ok=True)
        with file_lock(entry / "lock", wait=True):
            if not _is_complete(folder):
                remove_leftovers(entry)
                with atomic_folder(folder) as staging:
                    build(staging)
                    sizes = {file.name: file.stat().st_size for file in staging.iterdir()}
                    atomic_write(staging / "sizes.json", json.dumps(sizes))
    except OSError as error:
        raise UserError(
            f"cannot fill the cache {options.cache_dir}: {error}. Choose another with --cache_dir."
        ) from error
    return folder


def _is_complete(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "sizes.json").read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def file_digest(path: Path, options: DataOptions) -> str:
    """Hash a file's content. A large file's hash is cached until the file is touched."""

    def compute() -> str:
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from error

    stat = path.stat()
    if options.streaming:  # only the start of a huge corpus may ever be read
        return f"{path.name} {stat.st_size} {stat.st_mtime_ns}"
    if stat.st_size < _QUICK_TO_HASH_BYTES:
        return compute()
    key = [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    folder = cached(options, "hashes", key, lambda new: (new / "sha256").write_text(compute()))
    return (folder / "sha256").read_text()
