"""Running a comparison's variants (the rows of its table) as processes, in parallel if possible."""

import math
import os
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import torch

from relora.analysis.history import read_runs
from relora.formats.run_folder import is_run_folder
from relora.run.checkpoint.stopping import handling_stop_signals
from relora.util.errors import UserError
from relora.util.terminal import say


def start_row(
    command: list[str], flags: list[str], folder: Path, share: dict[str, str]
) -> subprocess.Popen:
    """Start one run. If `share` limits it to a GPU or some cores, its output goes to a log file."""
    flags = [*flags, "--output_dir", str(folder), "--resume_from_checkpoint", "auto"]
    shown = shlex.join([*command[:-1], Path(command[-1]).name, *flags])
    with ExitStack() as files:
        output = None
        if share:
            log = folder.with_name(f"{folder.name}.log")
            log.parent.mkdir(parents=True, exist_ok=True)
            output = files.enter_context(log.open("a"))
            shown += f" &> {log}"
        say(f"\n{folder.name}: {shown}")
        try:
            return subprocess.Popen(
                [*command, *flags], env=os.environ | share, stdout=output, stderr=output
            )
        except OSError as error:
            raise UserError(f"cannot run --launcher {command[0]}: {error.strerror}.") from None


def _stop_rows(rows: list[subprocess.Popen], script: str) -> None:
    """Ask the trainers to save and stop, and wait until they have."""
    trainers = []
    for row in rows:
        with suppress(psutil.Error):
            trainers += _trainers_under(psutil.Process(row.pid), script)
    for trainer in trainers:
        with suppress(psutil.Error):
            trainer.terminate()
    for row in rows:
        row.wait()
    for trainer in trainers:  # a launcher may end before its trainers do
        with suppress(psutil.Error):
            while trainer.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)


def _trainers_under(process: psutil.Process, script: str) -> list[psutil.Process]:
    """Return the trainers, not their launcher, which on a signal would kill them as they save."""
    found = []
    for child in process.children():
        with suppress(psutil.Error):
            is_fork = child.cmdline() == process.cmdline()  # such as a worker that tokenises
            if script in child.cmdline() and not is_fork:
                found += _trainers_under(child, script)
    return found or [process]


def _has_diverged(folder: Path) -> bool:
    return is_run_folder(folder) and read_runs([folder], None)[0].final_perplexity == math.inf


def device_shares(jobs: int | None, rows: int) -> list[dict[str, str]]:
    """Return, for each parallel job, the environment variables that give it a GPU or cores."""
    gpus = [str(number) for number in range(torch.cuda.device_count())]
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(gpus)).split(",")[: len(gpus)]
    cores = torch.get_num_threads()
    count = min(rows, jobs or len(gpus) or (1 if torch.accelerator.is_available() else cores))
    if count <= 1:
        return [{}]
    threads = {"OMP_NUM_THREADS": str(max(1, cores // count))}
    return [
        threads | ({"CUDA_VISIBLE_DEVICES": gpus[n % len(gpus)]} if gpus else {})
        for n in range(count)
    ]


def run_rows(rows: dict[Path, list[str]], command: list[str], shares: list[dict[str, str]]) -> None:
    """Train every row, each after the one whose warm start it uses. A failure stops new starts.

    `command` is the launcher and then the training script.
    """
    waiting, free = list(rows), list(shares)
    if len(shares) > 1:  # first the rows that others wait for, and last those that wait
        waiting.sort(
            key=lambda folder: (folder.name != "full", "--warm_start_from" in rows[folder])
        )
    running: dict[Path, tuple[subprocess.Popen, dict[str, str]]] = {}
    failures: list[int] = []
    signals: list[int] = []

    def can_start(folder: Path) -> bool:
        lacks_warm_start = (
            "--warm_start_from" in rows[folder] and folder.with_name("full") in running
        )
        return bool(free) and not (failures or lacks_warm_start)

    def finish(folder: Path) -> None:
        process, share = running.pop(folder)
        free.append(share)
        status = process.returncode
        is_awaited = any(str(folder) in flags for flags in rows.values())
        if status == 1 and not is_awaited and _has_diverged(folder):
            say(f"{folder.name} has diverged.")
        elif status:
            failures.append(status)
            pointer = f" See {folder}.log" if share else ""
            say(f"{folder.name} has stopped with status {status}.{pointer}")

    with handling_stop_signals(lambda number, _: signals.append(number)):
        try:
            while not signals and (running or (waiting and not failures)):
                if waiting and can_start(waiting[0]):
                    folder, share = waiting.pop(0), free.pop()
                    running[folder] = start_row(command, rows[folder], folder, share), share
                else:
                    time.sleep(0.1)
                for folder, (process, _) in list(running.items()):
                    if process.poll() is not None:
                        finish(folder)
        finally:
            _stop_rows([process for process, _ in running.values()], command[-1])
    if signals or failures:
        sys.exit(128 + signals[0] if signals else failures[0])
