"""Writing files and folders atomically, without ever deleting a user's own files."""

import errno
import filecmp
import itertools
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from relora.util.errors import UserError, warn
from relora.util.hub import is_model_file

_MARK = "relora-"  # in a temporary name, it tells our leftovers from other programs'


@contextmanager
def atomic_folder(
    target: Path, own_files: Callable[[Path], Iterable[Path]] | None = None
) -> Iterator[Path]:
    """Yield an empty folder that replaces `target` once the block has ended without an error.

    Given the old folder, `own_files` names the files that may be deleted; the others are kept.
    Without it, the whole folder counts as ours.
    """
    staging = temporary_name(target)
    try:
        with explain_full_disk(target):
            staging.mkdir(parents=True)
            yield staging
            for path in [*staging.rglob("*"), staging]:
                _flush(path)
            # A rename cannot replace a folder, so move the old one aside first. If it may hold a
            # user's files, it must not get a temporary name, which a later run would delete.
            aside = superseded_name(target) if own_files else temporary_name(target)
            replaced = target.rename(aside) if os.path.lexists(target) else None
            staging.rename(target)
            _flush(target.parent)
        if replaced and own_files:
            _clean_up_old_folder(replaced, target, own_files)
        elif replaced:
            shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def atomic_write(target: Path, content: str | bytes) -> None:
    staging = temporary_name(target)
    try:
        with explain_full_disk(target):
            staging.write_bytes(content.encode() if isinstance(content, str) else content)
            _flush(staging)
            staging.replace(target)
    finally:
        staging.unlink(missing_ok=True)


def atomic_remove(folder: Path) -> None:
    shutil.rmtree(folder.rename(temporary_name(folder)), ignore_errors=True)


def remove_files(folder: Path, files: Iterable[Path]) -> None:
    """Delete `files`, and the folders up to `folder` that this empties."""
    for file in list(files):
        file.unlink()
        with suppress(OSError):
            for parent in file.relative_to(folder).parents:
                (folder / parent).rmdir()


def find_leftovers(folder: Path) -> list[Path]:
    return sorted(folder.glob(f".*.{_MARK}{'[0-9a-f]' * 8}.partial"))


def remove_leftovers(folder: Path) -> list[str]:
    """Delete our temporary files from killed processes, and return their targets' names."""
    leftovers = find_leftovers(folder)
    for path in leftovers:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    return [path.name[1:].rsplit(".", 2)[0] for path in leftovers]


@contextmanager
def explain_full_disk(target: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # safetensors and tokenizers raise their own error types, so match the OS's message.
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(code) in str(error):
                raise UserError(
                    f"the disk is full: cannot write {target} ({os.strerror(code)}). "
                    "What was saved before is intact; free some space and run again."
                ) from error
        raise


def temporary_name(target: Path, tag: str | None = None) -> Path:
    """Return a name beside `target` that `remove_leftovers` recognises. `tag` is 8 hex digits."""
    return target.with_name(f".{target.name}.{_MARK}{tag or uuid.uuid4().hex[:8]}.partial")


def superseded_name(path: Path) -> Path:
    """Return an unused name beside `path`, to move it out of the way."""
    stem, suffix = (path.stem, path.suffix) if path.is_file() else (path.name, "")
    names = (path.with_name(f"{stem}.superseded-{n}{suffix}") for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def rename_unless_ours(path: Path, signature: str) -> None:
    """Move `path` aside unless it contains our `signature`, so that no user's file is lost."""
    if path.exists() and not (path.is_file() and signature.encode() in path.read_bytes()):
        warn(f"{path} may be yours, and is now {path.rename(superseded_name(path))}.")


def _clean_up_old_folder(old: Path, new: Path, own_files: Callable[[Path], Iterable[Path]]) -> None:
    if _is_folder(old):
        remove_files(old, own_files(old))
        _move_back(old, new)
    if os.path.lexists(old):
        warn(f"{new} held files that were in the way and may be yours. They are now in {old}.")


def _move_back(old: Path, new: Path) -> None:
    """Return a user's files to their place, unless they would replace or override a model's."""
    for path in sorted(old.glob("*")):
        place = new / path.name
        if _is_folder(path) and place.is_dir():
            _move_back(path, place)
        elif path.is_file() and place.is_file() and filecmp.cmp(path, place, shallow=False):
            path.unlink()
        elif not place.exists() and not is_model_file(path.name):
            path.rename(place)
    with suppress(OSError):
        old.rmdir()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
