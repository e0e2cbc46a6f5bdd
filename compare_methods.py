"""Train a ReLoRA recipe and its baselines, and compare them in a table with one row per variant.

    python compare_methods.py paper_60m [--ablation] [--seeds 1 2 3] [--launcher COMMAND] [flags]
    python compare_methods.py finetune --dataset chats.jsonl --relora_steps 200 [--tune] [flags]
    python compare_methods.py demo --rows relora --row mine="--optimizer_reset zero" \\
        --learning_rates 1e-3 3e-3 1e-2 --seeds 1 2

Other flags go to every run. After an interruption, run the same command again to resume.
"""

import argparse
import math
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import plot_runs
from relora.analysis.figures import draw_loss_by_rate
from relora.analysis.history import read_runs, shown
from relora.analysis.jobs import device_shares, run_rows
from relora.analysis.results import Result, mean_and_std, write_csv
from relora.analysis.tuning import RateSearch, at_learning_rate, tune
from relora.config import Config
from relora.formats.run_folder import is_run_folder
from relora.run.cli.parse import parse_config
from relora.util.errors import ArgumentParser, UserError, exit_on_user_error, warn
from relora.util.terminal import say

TRAINER = Path(__file__).resolve().with_name("train_relora.py")

# The flags that each variant adds to the recipe. "full" runs first: others reuse its warm start.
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
# Used instead of BASELINES when fine-tuning a pretrained model with no warm start.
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
    parser.add_argument("--rows", nargs="+", action="extend", help="run only these variants")
    parser.add_argument(
        "--row",
        action="append",
        default=[],
        metavar='NAME="FLAGS"',
        help="add a variant of your own; built-in variants then run only if --rows names them",
    )
    rates = parser.add_mutually_exclusive_group()
    rates.add_argument("--tune", action="store_true", help="first find each row's learning rate")
    rates.add_argument(
        "--learning_rates", nargs="+", action="extend", type=float, help="try each of these rates"
    )
    parser.add_argument(
        "--seeds", nargs="+", action="extend", type=int, help="run each row with each of these"
    )
    parser.add_argument(
        "--jobs", type=int, help="parallel runs (default: one per GPU or core; 1 with --launcher)"
    )
    parser.add_argument("--launcher", help="such as 'accelerate launch' (default: this Python)")
    parser.add_argument(
        "--output_dir", help="where the runs are saved (default: runs/compare_RECIPE)"
    )
    return parser.parse_known_args(argv)


def _is_finetuning(config: Config) -> bool:
    return bool(config.model_name_or_path) and not config.warm_start_steps


def _built_in_rows(args: argparse.Namespace, config: Config) -> dict[str, list[str]]:
    rows = FINETUNING if _is_finetuning(config) else BASELINES
    if args.ablation:
        rows = rows | ABLATION
    for name in args.rows or []:
        if name not in rows:
            raise UserError(f"--rows {name} is unknown. This recipe has: {', '.join(rows)}.")
    names = args.rows or ([] if args.row else rows)
    return {name: flags.split() for name, flags in rows.items() if name in names}


def _own_rows(texts: list[str], built_in: dict[str, list[str]]) -> dict[str, list[str]]:
    rows: dict[str, list[str]] = {}
    for text in texts:
        match = re.fullmatch(r"(\w[\w-]*)=(.*)", text, re.DOTALL)  # the name becomes a folder
        if not match:
            raise UserError(
                f'--row {text} is not NAME="FLAGS", with letters, digits, _ or - in NAME.'
            )
        if match[1] in rows | built_in:
            raise UserError(f"two rows are named {match[1]}. Rename one.")
        try:
            rows[match[1]] = shlex.split(match[2])
        except ValueError as error:
            raise UserError(f"--row {text}: {error}.") from None
    return rows


def _report(folders: dict[tuple[str, float | None], list[Path]], config: Config, to: Path) -> None:
    """Print and plot the results. `folders` maps (row, learning rate or None) to a run per seed."""
    labels = {
        seed: f"{name} at {rate:g}" if rate else name
        for (name, rate), seeds in folders.items()
        for seed in seeds
    }
    plot_runs.main([*map(str, labels), "--labels", *labels.values(), "--output_dir", str(to)])
    results = [Result(name, read_runs(seeds, None)) for (name, _), seeds in folders.items()]
    table = [["row", "perplexity", "std", "each seed", "learning rate", "the paper, 130M"]]
    for result in results:
        mean, std = mean_and_std(result.perplexities)
        cells = [result.name, shown(mean), "" if math.isnan(std) else f"{std:.2f}"]
        cells += [", ".join(map(shown, result.perplexities)), f"{result.learning_rate:.3g}"]
        table.append([*cells, _PAPER.get(result.name, "")])
    if _is_finetuning(config):  # the paper's figures are of pretraining
        table = [cells[:-1] for cells in table]
    say("")
    plot_runs.print_table(table)
    write_csv(results, to / "results.csv")
    say(f"The table is in {to / 'results.csv'}")
    if any(rate for _, rate in folders):
        draw_loss_by_rate(results, to / "loss_by_rate.png")
        say(f"Drawn: {to / 'loss_by_rate.png'}")
    if plain := sorted({result.name for result in results if result.never_restarted}):
        warn(
            f"these ReLoRA rows never restarted: {', '.join(plain)}. "
            "Their results are plain LoRA's. Give a shorter --relora_steps."
        )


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
        if not all(0 < rate < math.inf for rate in args.learning_rates or []):
            raise UserError("--learning_rates must be above 0.")
        built_in = _built_in_rows(args, config)
        chosen = built_in | _own_rows(args.row, built_in)
        jobs = args.jobs or (1 if args.launcher or config.dry_run else None)
        # With --tune, each variant has its own learning rate, so each needs its own warm start.
        shares_warm_start = "full" in built_in and not (args.tune or config.dry_run)

        def row(name: str, seed: int | None, rate: float | None = None) -> tuple[Path, list[str]]:
            parent, row_flags = folder, [*shared, *chosen[name]]
            row_config = parse_config(row_flags)  # refuses a mistyped flag before any run starts
            if rate is not None:
                parent /= f"lr_{rate:g}"
                row_flags += at_learning_rate(row_config, rate)
            if seed is not None:
                parent /= f"seed_{seed}"
                row_flags += ["--seed", str(seed)]
            # The flags of a user's row may change the warm start, so it trains its own.
            can_share = shares_warm_start and name in built_in and name != "full"
            if can_share and row_config.warm_start_steps:
                row_flags += ["--warm_start_from", str(parent / "full")]
            return parent / name, row_flags

        def run(rows: dict[Path, list[str]]) -> None:
            run_rows(rows, [*launcher, str(TRAINER)], device_shares(jobs, len(rows)))

        seeds, rates = args.seeds or [None], args.learning_rates or [None]
        searches = {name: RateSearch(*row(name, seeds[0])) for name in chosen}
        done = tune(searches, run) if args.tune and not config.dry_run else set()
        rows, keys = {}, {}
        for seed, rate, name in product(seeds, rates, chosen):
            own, row_flags = searches[name].at_best_rate(*row(name, seed, rate))
            keys[own] = name, rate
            if own not in done:
                rows[own] = row_flags
        run(rows)
        begun = defaultdict(list)
        for own in filter(is_run_folder, keys):
            begun[keys[own]].append(own)
        if begun:
            _report(begun, config, folder)


if __name__ == "__main__":
    main()
