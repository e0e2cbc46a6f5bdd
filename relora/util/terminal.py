"""Printing that cannot harm: users' text stays text, and a broken stream costs no save."""

import os
import re
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

# Control characters but tab and newline, those that reorder a line, and halves of characters.
_NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """With every character that a terminal would obey written out, as in `\\x1b`."""
    return _NOT_TEXT.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(*lines: object) -> None:
    """Print once for the whole job, not once per process."""
    if os.environ.get("RANK", "0") == "0":
        print(*map(printable, lines), sep="\n", flush=True)


@contextmanager
def tolerant_output() -> Iterator[None]:
    """What a closed pipe or a full disk does not take is dropped."""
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
    """A pipe that nobody reads fills up, and a write to it then waits forever."""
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
