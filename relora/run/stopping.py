"""Ending a run early, after a whole step and a save: on a signal, or when it diverges."""

import math
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch
from accelerate import Accelerator

from relora.config import Config
from relora.saved import Manifest
from relora.terminal import discard_blocked_output, say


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


def count_nonfinite(
    progress: Manifest, loss: float, grad_norm: float, scaler: torch.amp.GradScaler
) -> None:
    """Skipped steps in a row. Those of an fp16 scaler that is finding its range do not count."""
    if math.isfinite(loss + grad_norm):
        progress.nonfinite_steps = 0
    elif not (math.isfinite(loss) and scaler.get_scale() > 1):
        progress.nonfinite_steps += 1


def must_stop(progress: Manifest, config: Config, was_asked: bool) -> bool:
    has_diverged = progress.nonfinite_steps >= config.max_nonfinite_steps
    return has_diverged or (was_asked and progress.step != config.max_steps)


def exit_early(
    progress: Manifest, config: Config, signals: list[int], accelerator: Accelerator
) -> NoReturn:
    """After the save that `must_stop` has called for."""
    if progress.nonfinite_steps >= config.max_nonfinite_steps:
        exit_diverged(
            f"{progress.nonfinite_steps} steps in a row had a non-finite loss or gradient. Their "
            f"updates were skipped, and checkpoint-{progress.step} holds the state before them",
            accelerator,
        )
    say(f"\nStopped at step {progress.step}. Go on with --resume_from_checkpoint auto.")
    accelerator.wait_for_everyone()
    raise SystemExit(128 + (signals or [signal.SIGTERM])[0])


def exit_diverged(cause: str, accelerator: Accelerator) -> NoReturn:
    accelerator.wait_for_everyone()
    raise SystemExit(
        f"error: {cause}. Start a new run, from a checkpoint with --model_name_or_path if you "
        "like, with a lower learning rate or with bf16 instead of fp16."
    )
