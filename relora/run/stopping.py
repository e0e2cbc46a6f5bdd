"""SIGTERM, Ctrl-C and a closed terminal ask for a stop at the end of the step."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from relora.terminal import discard_blocked_output


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Yields the list of the signals received so far. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        discard_blocked_output()
        with suppress(OSError, RuntimeError):  # the stream may be closed, or in mid-write
            print("\nStopping after this step, with a checkpoint.", file=sys.stderr, flush=True)

    may_handle = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, note) for number in numbers if may_handle}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
