"""metrics.jsonl, and the progress display and trackers that mirror it."""

import dataclasses
import importlib.util
import json
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker
from tqdm import tqdm

from relora.config import Config
from relora.util.errors import UserError, warn
from relora.util.files import explain_full_disk
from relora.util.terminal import printable

# The first name that matches counts.
_PEAK_TERAFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}
_PEAK_TERAFLOPS |= {"A100": 312, "L40S": 362}
_SECONDS_TO_FINISH = 20


def check_trackers(config: Config) -> None:
    for name in config.report_to or []:
        if name != "none" and importlib.util.find_spec(name) is None:
            raise UserError(f"--report_to {name} needs that package: pip install {name}")


def append_row(path: Path, row: dict[str, Any]) -> None:
    """JSON has no NaN or infinity, so those become null."""
    finite = {key: value if math.isfinite(value) else None for key, value in row.items()}
    with explain_full_disk(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(finite) + "\n")


def evaluation_row(
    step: int, loss: float, by_source: dict[str, float] | None = None
) -> dict[str, Any]:
    row = {"step": step, "eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700))}
    return row | {f"eval_loss/{name}": value for name, value in (by_source or {}).items()}


def peak_memory(device: torch.device) -> int:
    """In bytes: what PyTorch has allocated on a GPU, or else the process's resident set."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def peak_flops(device: torch.device, precision: str | None) -> float | None:
    """A GPU's dense 16-bit peak by its maker's data sheet; None where that is not known."""
    if device.type != "cuda" or precision == "no":
        return None
    name = torch.cuda.get_device_name(device)
    return next((tera * 1e12 for kind, tera in _PEAK_TERAFLOPS.items() if kind in name), None)


class Metrics:
    """For the main process. A terminal gets a bar; a log file gets a line for each row."""

    def __init__(self, config: Config, path: Path, step: int, run_id: str) -> None:
        self._path, self._max_steps = path, config.max_steps or 0
        trackers = _start_trackers(config, path.parent, step, run_id)
        self._mirrors = [_Mirror(tracker) for tracker in trackers]
        self._first_step, self._began = step, time.monotonic()
        self._bar = tqdm(
            total=self._max_steps,
            initial=step,
            unit="step",
            dynamic_ncols=True,
            file=sys.stdout,  # Accelerate's launcher pipes standard error
            disable=not sys.stdout.isatty(),
        )

    def advance(self) -> None:
        self._bar.update()

    def say(self, message: str) -> None:
        tqdm.write(printable(message))
        sys.stdout.flush()

    def log(self, row: dict[str, Any]) -> None:
        append_row(self._path, row)
        step = row["step"]
        for mirror in self._mirrors:
            mirror.rows.put(row)
        if "loss" in row:
            status = f"loss {row['loss']:.4f}, {row['tokens_per_second']:,.0f} tokens/s"
            self._bar.set_postfix_str(status)
            if self._bar.disable:
                pace = (time.monotonic() - self._began) / (step - self._first_step)
                left = tqdm.format_interval(pace * (self._max_steps - step))
                self.say(
                    f"step {step}/{self._max_steps}: {status}, lr {row['lr']:.2e}, {left} left"
                )

    def close(self) -> None:
        self._bar.close()
        for mirror in self._mirrors:
            mirror.close()


class _Mirror:
    """Feeds a tracker from a thread of its own, so that the run goes on if it fails or hangs."""

    def __init__(self, tracker: GeneralTracker) -> None:
        self.rows: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._tracker, self._has_failed = tracker, False
        self._thread = threading.Thread(target=self._feed, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.rows.put(None)
        self._thread.join(_SECONDS_TO_FINISH)
        if self._thread.is_alive():
            self._report(f"no answer in {_SECONDS_TO_FINISH} seconds")
            for child in psutil.Process().children():
                with suppress(psutil.Error):
                    if child.name() == f"{self._tracker.name}-core":  # wandb waits for it at exit
                        child.kill()

    def _feed(self) -> None:
        for row in iter(self.rows.get, None):
            values = {key: value for key, value in row.items() if key != "step"}
            with self._reporting_errors():
                self._tracker.log(values, step=row["step"])
        with self._reporting_errors():
            self._tracker.finish()

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each tracker has its own types
            self._report(repr(error))

    def _report(self, cause: str) -> None:
        if not self._has_failed:
            warn(f"{self._tracker.name} has failed ({cause}). metrics.jsonl has every row.")
        self._has_failed = True


def _start_trackers(config: Config, folder: Path, step: int, run_id: str) -> list[GeneralTracker]:
    trackers = []
    if "tensorboard" in (config.report_to or []):
        purge_step = step + 1 if step else None  # hides what an interrupted attempt logged later
        trackers.append(TensorBoardTracker("tensorboard", folder, purge_step=purge_step))
    if "wandb" in (config.report_to or []):
        trackers.append(
            WandBTracker(
                config.wandb_project or os.environ.get("WANDB_PROJECT", "relora"),
                id=run_id,
                resume="allow",
                name=config.run_name or folder.resolve().name,
                dir=os.environ.get("WANDB_DIR", folder),
                config=dataclasses.asdict(config),
                allow_val_change=True,
            )
        )
    for tracker in trackers:
        try:
            tracker.start()
        except Exception as error:  # wandb's own types, for a missing login or connection
            raise UserError(
                f"cannot start {tracker.name}: {error} Mend that, or leave out --report_to."
            ) from error
    return trackers
