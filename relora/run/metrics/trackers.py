"""wandb and TensorBoard, which mirror metrics.jsonl."""

import dataclasses
import importlib.util
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker

from relora.config import Config
from relora.util.errors import UserError, warn

_SECONDS_TO_FINISH = 20


def check_trackers(config: Config) -> None:
    for name in config.report_to or []:
        if name != "none" and importlib.util.find_spec(name) is None:
            raise UserError(f"--report_to {name} needs that package: pip install {name}")


class _Wandb(WandBTracker):
    exit_code = 0

    def start(self) -> None:
        super().start()
        self.run.define_metric("*", step_metric="step")

    def log(self, values: dict[str, Any], step: int) -> None:
        """Log the step as a value. wandb drops steps below its highest, as after a resume."""
        self.run.log(values | {"step": step})

    def finish(self) -> None:
        self.run.finish(exit_code=self.exit_code)


class Mirror:
    """Logs to a tracker in a separate thread, so that training continues if it fails or hangs."""

    def __init__(self, tracker: GeneralTracker) -> None:
        self.pending: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._tracker, self._has_failed = tracker, False
        self._thread = threading.Thread(target=self._feed, daemon=True)
        self._thread.start()

    def log_table(self, step: int, name: str, rows: list[Any]) -> None:
        """Log named tuples as a table, if the tracker has tables."""
        if isinstance(self._tracker, _Wandb):
            import wandb

            with self._reporting_errors():
                table = wandb.Table(list(rows[0]._fields), list(map(list, rows)))
                self.pending.put({"step": step, name: table})

    def close(self, has_finished: bool) -> None:
        if isinstance(self._tracker, _Wandb) and not has_finished:
            self._tracker.exit_code = 1
        self.pending.put(None)
        self._thread.join(_SECONDS_TO_FINISH)
        if self._thread.is_alive():
            self._report(f"no answer in {_SECONDS_TO_FINISH} seconds")
            for child in psutil.Process().children():
                with suppress(psutil.Error):
                    if child.name() == f"{self._tracker.name}-core":  # wandb waits for it at exit
                        child.kill()

    def _feed(self) -> None:
        for metrics in iter(self.pending.get, None):
            values = {key: value for key, value in metrics.items() if key != "step"}
            with self._reporting_errors():
                self._tracker.log(values, step=metrics["step"])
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
            warn(f"{self._tracker.name} has failed ({cause}). metrics.jsonl is complete.")
        self._has_failed = True


def start_trackers(config: Config, folder: Path, step: int, run_id: str) -> list[Mirror]:
    trackers: list[GeneralTracker] = []
    if "tensorboard" in (config.report_to or []):
        purge_step = step + 1 if step else None  # hides what an interrupted attempt logged later
        trackers.append(TensorBoardTracker("tensorboard", folder, purge_step=purge_step))
    if "wandb" in (config.report_to or []):
        trackers.append(
            _Wandb(
                config.wandb_project or os.environ.get("WANDB_PROJECT", "relora"),
                entity=config.wandb_entity,
                mode=config.wandb_mode,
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
                f"cannot start {tracker.name}: {error} Fix that, or leave out --report_to."
            ) from error
    return [Mirror(tracker) for tracker in trackers]
