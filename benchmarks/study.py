"""docs/reference/pretraining-study.md: every method on one tiny LLaMA, one core a run.

    python benchmarks/study.py [--stages tune seeds ...] [--jobs 2] [-- trainer flags]

Finished runs are kept and interrupted ones resumed, so the same command can be run again.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from compare_methods import TRAINER
from relora.config import Config
from relora.run.cli.parse import parse_config

# The option that sets each recipe's rate for the blocks' matrices, and its first trial.
TUNED = {
    "small_full": ("learning_rate", 4.2e-3),
    "small_relora_best": ("lora_learning_rate", 1e-2),
    "small_relora_lean": ("lora_learning_rate", 1e-2),
    "small_relora": ("lora_learning_rate", 8e-3),
    "small_lora": ("lora_learning_rate", 8e-3),
    "small_galore": ("galore_scale", 0.6),
    "small_full_muon": ("learning_rate", 5e-3),
    "small_full_stateless": ("learning_rate", 1.2e-2),
}
# small_relora_best less one ingredient. A random A is shorter, which a larger alpha makes up for.
CONTROLS = [
    "--restart_init random --lora_alpha 48",
    "--restart_init gradient --gradient_batch_size 32",
]


def perplexity(args: argparse.Namespace, recipe: str, changes: str) -> float:
    """Of the recipe with `changes`, which name the run's folder. Infinite if it diverges."""
    flags = ["--config", recipe, *args.flags, *changes.split()]
    plain, changed = vars(parse_config(["--config", recipe, *args.flags])), parse_config(flags)
    named = {"seed", TUNED[recipe][0]}
    parts = [f"{k}={v}" for k, v in vars(changed).items() if k in named or v != plain[k]]
    folder = args.output_dir / recipe / ",".join(parts)
    if (folder / "final").is_dir():
        check_is_current(folder, changed)
    else:
        flags += ["--output_dir", str(folder), "--resume_from_checkpoint", "auto"]
        done = subprocess.run(
            [sys.executable, TRAINER, *flags],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        if "non-finite" in done.stderr or "not finite" in done.stderr:
            return math.inf
        if done.returncode:
            sys.exit(done.stderr)
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row["eval_perplexity"] for row in rows if "eval_loss" in row][-1] or math.inf


def check_is_current(folder: Path, config: Config) -> None:
    """A finished run stands only for the options that it had. None is filled in by the trainer."""
    saved = vars(parse_config(["--config", str(folder / "config.yaml")]))
    wanted = vars(config) | {"output_dir": None, "cache_dir": None}
    for options in (saved, wanted):  # the checkout may have moved
        options["model_config"] = Path(str(options["model_config"])).name
    for name, value in wanted.items():
        if value not in (None, saved[name]):
            sys.exit(f"{folder} ran with {name} {saved[name]}, not {value}. Use another folder.")


def next_rate(results: dict[float, float]) -> float:
    """Double or halve until the best rate has a worse one on each side, then close in."""
    rates = sorted(results)
    best = min(rates, key=results.__getitem__)
    if best == rates[-1]:
        return best * 2
    if best == rates[0]:
        return best / 2
    place = rates.index(best)
    neighbour = min(rates[place - 1], rates[place + 1], key=results.__getitem__)
    return float(f"{math.sqrt(best * neighbour):.2g}")


def tune(args: argparse.Namespace, recipe: str) -> str:
    option, first = TUNED[recipe]
    results: dict[float, float] = {}
    for _ in range(args.trials):
        rate = next_rate(results) if results else first
        results[rate] = perplexity(args, recipe, f"--{option} {rate} --seed {args.seeds[0]}")
    trials = ", ".join(f"{rate:g}: {value:.2f}" for rate, value in sorted(results.items()))
    return f"{recipe}, {option}: {trials}"


def over_seeds(args: argparse.Namespace, recipe: str) -> str:
    values = [perplexity(args, recipe, f"--seed {seed}") for seed in args.seeds]
    each = ", ".join(f"{value:.2f}" for value in values)
    return f"{recipe}: {statistics.mean(values):.2f} ({each})"


def control(args: argparse.Namespace, changes: str) -> str:
    value = perplexity(args, "small_relora_best", f"{changes} --seed {args.seeds[0]}")
    return f"small_relora_best {changes}: {value:.2f}"


def main() -> None:
    stages = ["tune", "seeds", "controls"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages)
    parser.add_argument("--recipes", nargs="+", choices=TUNED, default=list(TUNED))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--trials", type=int, default=3, help="rates tried for each recipe")
    parser.add_argument("--jobs", type=int, default=2, help="runs side by side")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/study"))
    parser.add_argument("flags", nargs="*", help="for every run; use another --output_dir too")
    args = parser.parse_args()
    work: dict[str, tuple[Callable, list]] = {
        "tune": (tune, args.recipes),
        "seeds": (over_seeds, args.recipes),
        "controls": (control, CONTROLS),
    }
    with ThreadPoolExecutor(args.jobs) as pool:
        for stage in args.stages:
            print(f"\n{stage}: held-out perplexity", flush=True)
            action, items = work[stage]
            for line in pool.map(action, [args] * len(items), items):
                print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
