"""How the scripts tell users what went wrong."""

import argparse
import difflib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from relora.util.terminal import printable, tolerant_output

_SMALLER_MODEL = "--dtype bfloat16, --quantize nf4, or --fsdp on several devices"
# What to suggest after running out of memory, by phase.
_LESS_MEMORY = {
    "preparing the data": "a lower --max_length, shorter records, or --streaming true",
    "loading the model": f"a lower --lora_r, {_SMALLER_MODEL}",
    "training": "a lower --per_device_train_batch_size or --max_length, --gradient_checkpointing, "
    f"--optim adamw_8bit, no --warm_start_steps, {_SMALLER_MODEL}",
    "restarting the adapters": "--merge_on_cpu, or a lower --gradient_batch_size",
    "evaluating": "a lower --per_device_train_batch_size",
    "generating answers": "a lower --per_device_train_batch_size or --eval_max_new_tokens",
    "saving a checkpoint": "--merge_on_cpu, or a lower --per_device_train_batch_size",
    "exporting the model": "--merge_on_cpu, or merge_lora.py on the last checkpoint",
    "sampling from the model": "without --sample_prompt",
    "merging": "without --verify and --quantize, which hold more than a block of rows",
    "analysing the runs": "--no_spectra",
}
# Not every allocator raises an out-of-memory error type, so the message is checked too.
_NO_MEMORY = re.compile(
    "out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc|STATUS_ALLOC_FAILED",
    re.IGNORECASE,
)


class UserError(Exception):
    """A mistake in options or input. The message names the cause and the fix."""


class _OutOfMemory(UserError):
    pass


class ArgumentParser(argparse.ArgumentParser):
    """An argument parser that raises `UserError` for a wrong flag."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Wrap a script: print a `UserError` as one line and exit with 2. Ignore failed prints."""
    with tolerant_output():
        try:
            yield
        except UserError as error:
            line = printable(" ".join(str(error).split("\n")))
            print("error:", line, file=sys.stderr, flush=True)
            raise SystemExit(2) from None


@contextmanager
def explain_out_of_memory(phase: str) -> Iterator[None]:
    """Turn running out of memory into a `UserError` with advice for the innermost `phase`."""
    advice = _LESS_MEMORY[phase]
    try:
        yield
    except _OutOfMemory:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, UserError) else error
        has_the_type = isinstance(cause, MemoryError) or "OutOfMemory" in repr(type(cause))
        has_the_text = isinstance(cause, RuntimeError | OSError) and _NO_MEMORY.search(str(cause))
        if not (has_the_type or has_the_text):
            raise
        asked = re.search(r"allocate ([\d.]+ \w+)", str(cause))
        size = f" ({asked[1]} could not be allocated)" if asked else ""
        raise _OutOfMemory(
            f"out of memory while {phase}{size}. What was saved before is intact. Try {advice}."
        ) from error


def warn(message: str) -> None:
    """Print a warning once for the whole job, not once per process."""
    if os.environ.get("RANK", "0") == "0":
        print("warning:", printable(message), file=sys.stderr, flush=True)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a suggestion to append to an error, or "" if no known name is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
