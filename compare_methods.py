"""Run a ReLoRA recipe beside its baselines.

    python compare_methods.py paper_60m [--ablation] [--seeds 1 2 3] [--launcher COMMAND] [flags]
    python compare_methods.py finetune --dataset chats.jsonl [--tune] [--rows lora relora] [flags]

Other flags go to every run. After an interruption, the same command goes on where it stopped.
"""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import plot_runs
from relora.analysis.history import read_runs, shown
from relora.analysis.jobs import device_shares, run_rows
from relora.analysis.tuning import RateSearch, tune
from relora.config import Config
from relora.formats.run_folder import is_run_folder
from relora.run.cli import parse_config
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
            run_rows(rows, [*launcher, str(TRAINER)], device_shares(jobs, len(rows)))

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
