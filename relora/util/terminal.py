"""Safe printing: control characters are escaped, and a broken stdout cannot interrupt a save."""

import os
import re
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

# Control characters except tab and newline, bidirectional overrides, and lone surrogates.
_NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Return the text with the terminal's control characters escaped, as in `\\x1b`."""
    return _NOT_TEXT.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(*lines: object) -> None:
    """Print once for the whole job, not once per process."""
    if os.environ.get("RANK", "0") == "0":
        print(*map(printable, lines), sep="\n", flush=True)


@contextmanager
def tolerant_output() -> Iterator[None]:
    """Drop output that cannot be written, as to a closed pipe or a full disk, and do not raise."""
    streams = _Tolerant(sys.stdout), _Tolerant(sys.stderr)
    try:
        with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
            yield
    finally:
        for stream in streams:
            try:
                stream.real.flush()
            except OSError:  # Python would try once more as it exits, and change the exit status
                _discard(stream.real)


def discard_blocked_output() -> None:
    """Send stdout or stderr to /dev/null if it is a full pipe, where a write would hang."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):  # a stream that has no descriptor cannot block
            if not select.select([], [stream], [], 1)[1]:
                _discard(stream)


def _discard(stream: Any) -> None:
    with suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


class _Tolerant:
    def __init__(self, stream: Any) -> None:
        self.real = stream or open(os.devnull, "w")  # noqa: PTH123, SIM115  # None after `>&-`

    def write(self, text: str) -> int:
        encoding = getattr(self.real, "encoding", None) or "utf-8"
        with suppress(OSError):
            self.real.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self.real.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)
