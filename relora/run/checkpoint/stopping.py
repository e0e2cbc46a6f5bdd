"""Ending a run early, with a checkpoint of its finished steps: on a signal, or when it diverges."""

import itertools
import math
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

import psutil
from accelerate import Accelerator
from torch import distributed, nn

from relora.distributed.processes import first_rank_decides
from relora.optimizers.stateless import Stateless
from relora.run.checkpoint.progress import Progress
from relora.run.checkpoint.state import TrainState
from relora.run.cli.launcher import launcher_process
from relora.util.terminal import discard_blocked_output, say

_SECONDS_BEFORE_PAUSE = 3  # `accelerate launch` kills a single process 5 seconds after a signal


class Stopped(Exception):
    """Raised on every rank before the same forward pass. The weights are as of the last step."""


@dataclass
class StopRequests:
    accelerator: Accelerator
    launcher: psutil.Process | None
    signals: list[int] = field(default_factory=list)  # those that this rank has received

    def check(self, micro_batch_number: int) -> None:
        """Raise Stopped if a stop was requested. Call it before each forward pass."""
        if self.launcher and self.launcher.pid != os.getppid():  # only the launcher was killed
            self.signals.append(signal.SIGTERM)
        try:
            stops = first_rank_decides(self.accelerator, micro_batch_number, bool(self.signals))
        except distributed.DistError:  # the launcher, which hosts the ranks' store, has died
            stops = True
        if stops:
            raise Stopped

    def share(self, signals_on_all_ranks: float) -> None:
        """Request a stop if any rank got a signal. `check` only hears the first rank to call it."""
        if signals_on_all_ranks:
            self.signals.append(signal.SIGTERM)

    @contextmanager
    def exiting(self, progress: Progress) -> Iterator[None]:
        """Turn `Stopped` into the exit status of the signal."""
        try:
            yield
        except Stopped:
            say(f"\nStopped at step {progress.step}. Go on with --resume_from_checkpoint auto.")
            self.accelerator.wait_for_everyone()
            raise SystemExit(128 + (self.signals or [signal.SIGTERM])[0]) from None


class Stoppable(nn.Module):
    """Wraps a model, as DDP does, to check for a stop request before each eval batch."""

    def __init__(self, module: nn.Module, stop: StopRequests) -> None:
        super().__init__()
        self.module, self._stop, self._batch_numbers = module, stop, itertools.count(1)

    def forward(self, **inputs: Any) -> Any:
        self._stop.check(next(self._batch_numbers))
        return self.module(**inputs)


@contextmanager
def stop_requests(accelerator: Accelerator) -> Iterator[StopRequests]:
    """Record stop signals instead of exiting on them. A second Ctrl-C interrupts at once."""
    stop = StopRequests(accelerator, launcher_process())

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in stop.signals:
            raise KeyboardInterrupt
        stop.signals.append(number)
        discard_blocked_output()
        with suppress(OSError, RuntimeError):  # the stream may be closed, or in mid-write
            print("\nStopping, with a checkpoint.", file=sys.stderr, flush=True)

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            restore.enter_context(handling_stop_signals(note))
            # With several processes the launcher hosts their store, so it must not be paused.
            if stop.launcher and "LOCAL_RANK" not in os.environ:
                restore.enter_context(_pausing_after_signal(stop.launcher))
        yield stop


@contextmanager
def handling_stop_signals(handler: Any) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in _stop_signals()}
    try:
        yield
    finally:
        for number, old_handler in previous.items():
            signal.signal(number, old_handler)


def _stop_signals() -> list[int]:
    """The signals that terminals and job schedulers send to stop a process."""
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32":
        numbers += [signal.SIGUSR1, signal.SIGUSR2]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
            numbers.append(signal.SIGHUP)
    return numbers


@contextmanager
def _pausing_after_signal(launcher: psutil.Process) -> Iterator[None]:
    """Suspend the launcher shortly before it would kill this process, until the block ends.

    A thread does it, since Python runs no signal handler during a long backward pass.
    """
    reader, writer = socket.socketpair()
    has_ended = threading.Event()

    def pause() -> None:
        while reader.recv(1)[0] not in _stop_signals():  # each signal writes its number
            pass
        if not has_ended.wait(_SECONDS_BEFORE_PAUSE):
            with suppress(psutil.Error):
                launcher.suspend()
                has_ended.wait()
                launcher.resume()

    writer.setblocking(False)
    previous = signal.set_wakeup_fd(writer.fileno())
    thread = threading.Thread(target=pause, daemon=True)
    thread.start()
    with reader, writer:
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            has_ended.set()
            writer.send(bytes([signal.SIGTERM]))  # wakes the thread
            thread.join()


def count_bad_step(state: TrainState, loss: float, grad_norm: float) -> None:
    """Count consecutive steps with a non-finite loss or gradient, or a loss above --max_loss."""
    progress = state.progress
    if math.isfinite(loss + grad_norm):
        is_too_high = loss > (state.config.max_loss or math.inf)
        progress.nonfinite_steps = progress.nonfinite_steps + 1 if is_too_high else 0
    elif not (math.isfinite(loss) and state.scaler.get_scale() > 1):  # else fp16 lowers its scale
        progress.nonfinite_steps += 1


def exit_after_bad_steps(state: TrainState, accelerator: Accelerator) -> NoReturn:
    count, step, limit = state.progress.nonfinite_steps, state.progress.step, state.config.max_loss
    problem = "a non-finite loss or gradient"
    outcome = f"Their updates were skipped, and checkpoint-{step} holds the state before them"
    if limit:
        problem = f"a loss above --max_loss {limit:g}, or {problem}"
        outcome = f"The run is saved as checkpoint-{step}"
    elif isinstance(state.optimizer, Stateless):
        outcome = (
            "The stateless optimizer still updated each matrix whose own gradient was finite, "
            f"and checkpoint-{step} includes those updates"
        )
    exit_diverged(f"{count} steps in a row had {problem}. {outcome}", state, accelerator)


def exit_diverged(cause: str, state: TrainState, accelerator: Accelerator) -> NoReturn:
    accelerator.wait_for_everyone()
    other_type = " or with bf16 instead of fp16" if state.config.uses_fp16 else ""
    raise SystemExit(
        f"error: {cause}. Resume from an earlier checkpoint, or start a new run, with a lower "
        f"learning rate{other_type}."
    )
