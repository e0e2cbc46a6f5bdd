"""Run a ReLoRA recipe beside its baselines.

    python compare_methods.py paper_60m [--ablation] [--seeds 1 2 3] [--launcher COMMAND] [flags]
    python compare_methods.py finetune --dataset chats.jsonl [--tune] [--rows lora relora] [flags]

Other flags go to every run. After an interruption, the same command goes on where it stopped.
"""

import argparse
import math
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import fmean

import psutil
import torch

import plot_runs
from relora.analysis.history import read_runs, shown
from relora.analysis.tuning import RateSearch, tune
from relora.config import Config
from relora.formats.run_folder import is_run_folder
from relora.run.cli import parse_config
from relora.run.stopping import handling_stop_signals
from relora.util.errors import ArgumentParser, UserError, exit_on_user_error
from relora.util.terminal import say

TRAINER = Path(__file__).resolve().with_name("train_relora.py")

# What each row changes in the recipe. Full training is first: it makes the warm start.
BASELINES = {
    "full": "--method full",
    "relora": "",
    "lora_warm_start": "--method lora",
    "lora": "--method lora --warm_start_steps 0",
}
# With the last three rows above, these are the paper's ablation.
ABLATION = {
    "restarts": "--warm_start_steps 0 --optimizer_reset none --relora_warmup_steps 0",
    "restarts_reset": "--warm_start_steps 0 --relora_warmup_steps 0",
    "restarts_dips": "--warm_start_steps 0 --optimizer_reset none",
    "restarts_reset_dips": "--warm_start_steps 0",
}
# In place of the baselines, for a pretrained model with no warm start.
FINETUNING = {
    "full": "--method full",
    "stateless": "--method full --optim stateless",
    "lora": "--method lora",
    "relora": "",
    "qlora": "--method lora --quantize nf4",
    "qrelora": "--quantize nf4",
}
# The paper's perplexities on C4, with 130M parameters.
_PAPER = {"full": "23.65", "relora": "25.04", "lora_warm_start": "25.46", "lora": "34.17"}
_PAPER |= {"restarts": "34.25", "restarts_reset": "diverges", "restarts_dips": "34.29"}
_PAPER |= {"restarts_reset_dips": "29.77"}


def parse_arguments(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("recipe", help="a YAML file or a shipped recipe's name")
    parser.add_argument("--ablation", action="store_true", help="add the ablation's four rows")
    parser.add_argument("--rows", nargs="+", action="extend", help="run only these rows")
    parser.add_argument("--tune", action="store_true", help="first find each row's learning rate")
    parser.add_argument(
        "--seeds", nargs="+", action="extend", type=int, help="run each row with each of these"
    )
    parser.add_argument(
        "--jobs", type=int, help="rows side by side (default: one a GPU or core; 1 with a launcher)"
    )
    parser.add_argument("--launcher", help="what starts the trainer (default: this Python)")
    parser.add_argument("--output_dir", help="holds a folder a row (default: runs/compare_RECIPE)")
    return parser.parse_known_args(argv)


def start_row(
    launcher: list[str], flags: list[str], folder: Path, share: dict[str, str]
) -> subprocess.Popen:
    """`share` is an environment that confines it to a GPU or some cores. It then keeps a log."""
    flags = [*flags, "--output_dir", str(folder), "--resume_from_checkpoint", "auto"]
    command = shlex.join([*launcher, TRAINER.name, *flags])
    with ExitStack() as files:
        output = None
        if share:
            log = folder.with_name(f"{folder.name}.log")
            log.parent.mkdir(parents=True, exist_ok=True)
            output = files.enter_context(log.open("a"))
            command += f" &> {log}"
        say(f"\n{folder.name}: {command}")
        try:
            return subprocess.Popen(
                [*launcher, TRAINER, *flags], env=os.environ | share, stdout=output, stderr=output
            )
        except OSError as error:
            raise UserError(f"cannot run --launcher {launcher[0]}: {error.strerror}.") from None


def _stop_rows(rows: list[subprocess.Popen]) -> None:
    """Ask the trainers to save and stop, and wait until they have."""
    trainers = []
    for row in rows:
        with suppress(psutil.Error):
            trainers += _trainers_under(psutil.Process(row.pid))
    for trainer in trainers:
        with suppress(psutil.Error):
            trainer.terminate()
    for row in rows:
        row.wait()
    for trainer in trainers:  # a launcher may end before its trainers do
        with suppress(psutil.Error):
            while trainer.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.1)


def _trainers_under(process: psutil.Process) -> list[psutil.Process]:
    """Not their launcher, which would kill them a few seconds after a signal, saved or not."""
    found = []
    for child in process.children():
        with suppress(psutil.Error):
            is_fork = child.cmdline() == process.cmdline()  # such as a worker that tokenises
            if str(TRAINER) in child.cmdline() and not is_fork:
                found += _trainers_under(child)
    return found or [process]


def _has_diverged(folder: Path) -> bool:
    return is_run_folder(folder) and read_runs([folder], None)[0].final_perplexity == math.inf


def _shares(jobs: int | None, rows: int) -> list[dict[str, str]]:
    """For each row that runs at a time, its GPU or its cores."""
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


def _run_rows(
    rows: dict[Path, list[str]], launcher: list[str], shares: list[dict[str, str]]
) -> None:
    """A row waits for the one whose warm start it takes. After a failure, no other starts."""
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
                    running[folder] = start_row(launcher, rows[folder], folder, share), share
                else:
                    time.sleep(0.1)
                for folder, (process, _) in list(running.items()):
                    if process.poll() is not None:
                        finish(folder)
        finally:
            _stop_rows([process for process, _ in running.values()])
    if signals or failures:
        sys.exit(128 + signals[0] if signals else failures[0])


def _is_finetuning(config: Config) -> bool:
    return bool(config.model_name_or_path) and not config.warm_start_steps


def _chosen_rows(args: argparse.Namespace, config: Config) -> dict[str, str]:
    rows = FINETUNING if _is_finetuning(config) else BASELINES
    if args.ablation:
        rows = rows | ABLATION
    for name in args.rows or []:
        if name not in rows:
            raise UserError(f"--rows {name} is none of this recipe's: {', '.join(rows)}.")
    return {name: changes for name, changes in rows.items() if name in (args.rows or rows)}


def _report(labels: dict[Path, str], config: Config, output_dir: Path) -> None:
    runs = read_runs(list(labels), list(labels.values()))
    plot_runs.main(
        [*map(str, labels), "--labels", *labels.values(), "--output_dir", str(output_dir)]
    )
    table = [["row", "perplexity", "each seed", "learning rate", "the paper, 130M"]]
    for label in dict.fromkeys(labels.values()):
        seeds = [run for run in runs if run.label == label]
        values = [run.final_perplexity for run in seeds]
        each = ", ".join(map(shown, values))
        rate = f"{seeds[0].last_peak_rate:.3g}"
        table.append([label, shown(fmean(values)), each, rate, _PAPER.get(label, "")])
    if _is_finetuning(config):  # the paper's figures are of pretraining
        table = [cells[:-1] for cells in table]
    say("")
    plot_runs.print_table(table)


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error():
        args, flags = parse_arguments(argv)
        folder = Path(args.output_dir or f"runs/compare_{Path(args.recipe).stem}").expanduser()
        launcher = shlex.split(args.launcher) if args.launcher else [sys.executable]
        shared = ["--config", args.recipe, *flags]
        config = parse_config(shared)
        if config.method != "relora":
            raise UserError(f"{args.recipe} is a recipe for {config.method}; give one for relora.")
        if args.jobs is not None and args.jobs < 1:
            raise UserError("--jobs must be at least 1.")
        chosen = _chosen_rows(args, config)
        jobs = args.jobs or (1 if args.launcher or config.dry_run else None)
        # With tuning, each row has a rate of its own, and so its own warm start.
        shares_warm_start = "full" in chosen and not (args.tune or config.dry_run)

        def row(name: str, seed: int | None) -> tuple[Path, list[str]]:
            own = folder if seed is None else folder / f"seed_{seed}"
            row_flags = [*shared, *chosen[name].split()]
            if seed is not None:
                row_flags += ["--seed", str(seed)]
            if shares_warm_start and name != "full" and parse_config(row_flags).warm_start_steps:
                row_flags += ["--warm_start_from", str(own / "full")]
            return own / name, row_flags

        def run(rows: dict[Path, list[str]]) -> None:
            _run_rows(rows, launcher, _shares(jobs, len(rows)))

        seeds = args.seeds or [None]
        searches = {name: RateSearch(*row(name, seeds[0])) for name in chosen}
        done = tune(searches, run) if args.tune and not config.dry_run else set()
        rows, labels = {}, {}
        for seed in seeds:
            for name in chosen:
                own, row_flags = searches[name].at_best_rate(*row(name, seed))
                labels[own] = name
                if own not in done:
                    rows[own] = row_flags
        run(rows)
        if begun := {own: name for own, name in labels.items() if is_run_folder(own)}:
            _report(begun, config, folder)


if __name__ == "__main__":
    main()
