"""A cache that processes and runs can share, and that an interruption cannot corrupt."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from relora.data.options import DataOptions
from relora.util.errors import UserError
from relora.util.files import atomic_folder, atomic_write, remove_leftovers

# Raise this whenever the same input would be read, tokenised or stored differently.
_VERSION = 2
_QUICK_TO_HASH_BYTES = 2**20


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def cached(options: DataOptions, kind: str, key: Any, build: Callable[[Path], object]) -> Path:
    """The folder that `build` fills for this key. One process builds, while the others wait."""
    folder = _folder(options, kind, key)
    entry = folder.parent
    if _is_whole(folder):
        return folder
    try:
        entry.mkdir(parents=True, exist_ok=True)
        with FileLock(entry / "lock"):
            if not _is_whole(folder):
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


def _folder(options: DataOptions, kind: str, key: Any) -> Path:
    return Path(options.cache_dir).expanduser() / kind / digest([_VERSION, key]) / "content"


def remember(options: DataOptions, kind: str, key: Any, value: Any) -> None:
    """Unlike an entry of `cached`, a later value replaces it."""
    path = Path(options.cache_dir).expanduser() / kind / f"{digest(key)}.json"
    with suppress(OSError):  # a cache may be read-only
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic_write(path, json.dumps(value))


def recall(options: DataOptions, kind: str, key: Any) -> Any:
    path = Path(options.cache_dir).expanduser() / kind / f"{digest(key)}.json"
    return json.loads(path.read_bytes()) if path.is_file() else None


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "sizes.json").read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def file_digest(path: Path, options: DataOptions) -> str:
    """A hash of the content. That of a large file is kept until the file is touched."""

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
