"""Run a ReLoRA recipe beside its baselines, all from one warm start.

    python compare_methods.py paper_60m [--ablation] [--launcher "accelerate launch"] [flags]

Other flags go to every run. After an interruption, the same command goes on where it stopped.
"""

import argparse
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from relora.cli import parse_config
from relora.errors import ArgumentParser, UserError, exit_on_user_error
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


def parse_arguments(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("recipe", help="a YAML file or a shipped recipe's name")
    parser.add_argument("--ablation", action="store_true", help="add the ablation's four rows")
    parser.add_argument("--launcher", help="what starts the trainer (default: this Python)")
    parser.add_argument("--output_dir", help="holds a folder a row (default: runs/compare_RECIPE)")
    return parser.parse_known_args(argv)


def run_row(launcher: list[str], flags: list[str], folder: Path) -> int:
    flags = [*flags, "--output_dir", str(folder), "--resume_from_checkpoint", "auto"]
    say(f"\n{folder.name}: {shlex.join([*launcher, TRAINER.name, *flags])}")
    try:
        process = subprocess.Popen([*launcher, TRAINER, *flags])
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


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error():
        args, flags = parse_arguments(argv)
        folder = Path(args.output_dir or f"runs/compare_{Path(args.recipe).stem}").expanduser()
        launcher = shlex.split(args.launcher) if args.launcher else [sys.executable]
        shared = ["--config", args.recipe, *flags]
        config = parse_config(shared)
        if config.method != "relora":
            raise UserError(f"{args.recipe} is a recipe for {config.method}; give one for relora.")
        for name, changes in (BASELINES | ABLATION if args.ablation else BASELINES).items():
            row = [*shared, *changes.split()]
            if name != "full" and parse_config(row).warm_start_steps and not config.dry_run:
                row += ["--warm_start_from", str(folder / "full")]
            status = run_row(launcher, row, folder / name)
            if status == 1 and name != "full" and has_diverged(folder / name):
                say(f"{name} has diverged, as one row of the ablation does in the paper.")
            elif status:
                sys.exit(status)
        say(f"\nTo compare them: python plot_runs.py {folder}/*")


if __name__ == "__main__":
    main()
