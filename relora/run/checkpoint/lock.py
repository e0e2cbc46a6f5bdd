"""A lock on the output folder, so that only one run writes to it at a time."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from relora.util.errors import UserError
from relora.util.locks import file_lock

_LOCK = ".lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    is_new = not folder.exists()
    with ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(file_lock(_lock_file(folder), wait=False))
        except Timeout:
            raise _in_use(folder) from None
        except OSError as error:
            raise UserError(
                f"cannot write to {folder} ({error.strerror}). Choose another --output_dir."
            ) from error
        try:
            yield
        finally:
            if is_new and all(path.name.startswith(_LOCK) for path in folder.iterdir()):
                shutil.rmtree(folder, ignore_errors=True)


def check_can_lock(folder: Path) -> None:
    """Raise the error that `locked` would raise, without writing anything."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"cannot write to {folder}. Choose another --output_dir.")
    if sys.platform == "win32":
        return
    import fcntl

    # There may be no lock file yet, or no flock on this file system.
    with suppress(OSError), _lock_file(folder).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # FileLock would write the file
        except BlockingIOError:
            raise _in_use(folder) from None


def _lock_file(folder: Path) -> Path:
    is_taken = (folder / _LOCK).exists() and (folder / _LOCK).stat().st_size  # we leave it empty
    return folder / (".relora.lock" if is_taken else _LOCK)


def _in_use(folder: Path) -> UserError:
    return UserError(
        f"another run is writing to {folder}. Wait for it, or choose another --output_dir."
    )
