"""Run a ReLoRA recipe beside its baselines, all from one warm start.

    python compare_methods.py paper_60m [--ablation] [--seeds 1 2 3] [--launcher COMMAND] [flags]

Other flags go to every run. After an interruption, the same command goes on where it stopped.
"""

import argparse
import math
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from statistics import fmean

import torch

import plot_runs
from relora.analysis.history import read_runs
from relora.cli import parse_config
from relora.errors import ArgumentParser, UserError, exit_on_user_error
from relora.saved import is_run_folder
from relora.terminal import say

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
    parser.add_argument("--seeds", nargs="+", type=int, help="run each row with each of these")
    parser.add_argument(
        "--jobs", type=int, help="rows side by side (default: one a GPU or core; 1 with a launcher)"
    )
    parser.add_argument("--launcher", help="what starts the trainer (default: this Python)")
    parser.add_argument("--output_dir", help="holds a folder a row (default: runs/compare_RECIPE)")
    return parser.parse_known_args(argv)


def run_row(
    launcher: list[str], flags: list[str], folder: Path, share: dict[str, str] | None = None
) -> int:
    """`share` is an environment that confines it to a GPU or some cores. It then keeps a log."""
    flags = [*flags, "--output_dir", str(folder), "--resume_from_checkpoint", "auto"]
    log = folder.with_name(f"{folder.name}.log")
    say(
        f"\n{folder.name}: {shlex.join([*launcher, TRAINER.name, *flags])}"
        + f" &> {log}" * bool(share)
    )
    with ExitStack() as files:
        output = None
        if share:
            log.parent.mkdir(parents=True, exist_ok=True)
            output = files.enter_context(log.open("a"))
        try:
            process = subprocess.Popen(
                [*launcher, TRAINER, *flags],
                env=os.environ | (share or {}),
                stdout=output,
                stderr=output,
            )
        except OSError as error:
            raise UserError(f"cannot run --launcher {launcher[0]}: {error.strerror}.") from None
    try:
        return process.wait()
    except KeyboardInterrupt:  # the trainer has it too, and is saving
        return process.wait() or 130


def has_diverged(run: Path) -> bool:
    """Whether the last row of metrics is one that is not finite."""
    metrics = run / "metrics.jsonl"
    return metrics.is_file() and "null" in metrics.read_text("utf-8").rstrip().rpartition("\n")[2]


def _shares(jobs: int | None, rows: int) -> list[dict[str, str]]:
    """For each row that runs at a time, its GPU or its cores."""
    gpus = [str(number) for number in range(torch.cuda.device_count())]
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(gpus)).split(",")[: len(gpus)]
    cores = torch.get_num_threads()
    count = min(rows, jobs or len(gpus) or (1 if torch.accelerator.is_available() else cores))
    threads = {"OMP_NUM_THREADS": str(max(1, cores // count))}
    return [
        threads | ({"CUDA_VISIBLE_DEVICES": gpus[n % len(gpus)]} if gpus else {})
        for n in range(count)
    ]


def _run_rows(
    rows: dict[Path, list[str]], launcher: list[str], shares: list[dict[str, str]]
) -> None:
    """A row waits for the one whose warm start it takes. After a failure, no other starts."""
    free, started, failures = list(shares), dict[Path, Future](), list[int]()

    def run(folder: Path, *share: dict[str, str]) -> None:
        status = run_row(launcher, rows[folder], folder, *share)
        if status == 1 and folder.name != "full" and has_diverged(folder):
            say(f"{folder.name} has diverged, as one row of the ablation does in the paper.")
        elif status:
            failures.append(status)
            say(
                f"{folder.name} has stopped with status {status}."
                + f" See {folder}.log" * len(share)
            )

    def run_beside_others(folder: Path) -> None:
        if "--warm_start_from" in rows[folder]:
            started[folder.with_name("full")].result()
        if not failures:
            run(folder, share := free.pop())
            free.append(share)

    if len(shares) == 1:
        for folder in takewhile(lambda _: not failures, rows):
            run(folder)
    else:
        with ThreadPoolExecutor(len(shares)) as pool:
            for folder in sorted(
                rows, key=lambda f: (f.name != "full", "--warm_start_from" in rows[f])
            ):
                started[folder] = pool.submit(run_beside_others, folder)
            try:
                for future in started.values():
                    future.result()
            except KeyboardInterrupt:  # the trainers have it too, and are saving
                failures.append(130)
    if failures:
        sys.exit(failures[0])


def _report(folders: list[Path], output_dir: Path) -> None:
    labels = [folder.name for folder in folders]
    plot_runs.main([*map(str, folders), "--labels", *labels, "--output_dir", str(output_dir)])
    runs, table = (
        read_runs(folders, labels),
        [["row", "perplexity", "each seed", "the paper, 130M"]],
    )
    for label in dict.fromkeys(labels):
        own = [run for run in runs if run.label == label]
        values = [
            math.inf if has_diverged(run.folder) else run.last("eval_perplexity") for run in own
        ]
        cells = [f"{value:.2f}".replace("inf", "diverges") for value in (fmean(values), *values)]
        table.append([label, cells[0], ", ".join(cells[1:]), _PAPER.get(label, "")])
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
        rows = {}
        for seed in args.seeds or [None]:
            own = folder if seed is None else folder / f"seed_{seed}"
            for name, changes in (BASELINES | ABLATION if args.ablation else BASELINES).items():
                row = [*shared, *changes.split(), *([] if seed is None else ["--seed", str(seed)])]
                if name != "full" and parse_config(row).warm_start_steps and not config.dry_run:
                    row += ["--warm_start_from", str(own / "full")]
                rows[own / name] = row
        jobs = args.jobs or (1 if args.launcher or config.dry_run else None)
        _run_rows(rows, launcher, _shares(jobs, len(rows)))
        if finished := [row for row in rows if is_run_folder(row)]:
            _report(finished, folder)


if __name__ == "__main__":
    main()
