"""A file lock between processes that is released even if its holder is killed."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_LEASE_SECONDS = 60.0


@contextmanager
def file_lock(path: Path, wait: bool) -> Iterator[None]:
    """Hold the lock. Without `wait`, raise filelock.Timeout if a live process has it."""
    with ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(path, blocking=wait, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            # Some network file systems have no flock. A lease runs out when its holder dies.
            timeout = -1 if wait else 1.5 * _LEASE_SECONDS
            lease = path.with_name(f"{path.name}.lease")
            held.enter_context(
                filelock.SoftFileLease(lease, lease_duration=_LEASE_SECONDS, timeout=timeout)
            )
        yield
