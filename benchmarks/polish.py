"""SmolLM2-135M learns Polish in six ways: the study behind the README's table.

    apt-get download manpages-pl && dpkg -x manpages-pl*.deb pl
    python benchmarks/polish.py pl wikitext2_test.txt --dtype bfloat16 --mixed_precision bf16

Other flags go to every run, like those two. Leave them out on a processor without bf16.
Each finished run adds a line to --results and is not repeated. An interrupted run resumes.
"""

import argparse
import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.polish_data import read_pages, write_splits
from benchmarks.polish_report import Result, draw, read_results, table
from compare_methods import FINETUNING, TRAINER
from relora.analysis.history import History, read_runs
from relora.analysis.jobs import run_rows

# The kinds of run. A trial scores a learning rate, and a cost run measures memory and speed.
STEPS = {"long": 600, "trial": 60, "cost": 12}
CYCLE = {"long": 200, "trial": 30, "cost": 6}  # --relora_steps, for the two ReLoRA rows
SHARED = """--config finetune --max_length 128 --per_device_train_batch_size 4 --total_batch_size 4
    --eval_steps 0 --keep_best_checkpoint false --save_total_limit 1 --export_dtype float32"""
# Every row trains the blocks' linear layers, and nothing else.
FULL_RANK, LOW_RANK = "--freeze_modules all-embedding all-norm", "--lora_r 4"
# A trial is shorter than a long run's first cycle, in which ReLoRA is LoRA. So they share a rate.
TRIALS_OF = {"relora": "lora", "qrelora": "qlora"}
# Of rates whose trials end within this loss, the lowest wins: a longer run prefers a lower rate.
TIE = 0.01


@dataclass(frozen=True)
class Study:
    folder: Path
    results: Path
    flags: list[str]

    def run(self, kind: str, row: str, rate: float | None, seed: int = 1) -> Result:
        """Return a run's figures, and train it if it has none. A `rate` of None is the default."""
        key = {"kind": kind, "row": row, "given_rate": rate, "seed": seed}
        for result in read_results(self.results):
            if key.items() <= result.items():
                return result
        folder = self.folder / "_".join(map(str, key.values()))
        flags = [*self._flags(kind, row, rate, seed), *self.flags]
        run_rows({folder: flags}, [sys.executable, str(TRAINER)], [{}])
        result = key | _figures(kind, read_runs([folder], None)[0])
        with self.results.open("a") as file:
            file.write(json.dumps(result) + "\n")
        return result

    def _flags(self, kind: str, row: str, rate: float | None, seed: int) -> list[str]:
        held_out = ["polish", "english"] if kind == "long" else ["tuning"]
        layers = FULL_RANK if "--method full" in FINETUNING[row] else LOW_RANK
        flags = f"{SHARED} {FINETUNING[row]} {layers} --seed {seed}".split()
        flags += ["--max_steps", str(STEPS[kind])]
        flags += ["--dataset", str(self.folder / "train.jsonl"), "--eval_dataset"]
        flags += [str(self.folder / f"{name}.jsonl") for name in held_out]
        if kind == "cost":
            flags += ["--logging_steps", "1", "--max_eval_samples", "4"]
        if row in TRIALS_OF:
            flags += ["--relora_steps", str(CYCLE[kind])]
        return flags + (["--learning_rate", str(rate)] if rate else [])

    def best_rate(self, row: str) -> float:
        """Halve or double the default rate until neither neighbour is better in a trial."""
        default = self.run("trial", row, None)
        losses = {default["learning_rate"]: default["tuning"]}
        while True:
            best = min(rate for rate in losses if losses[rate] <= min(losses.values()) + TIE)
            untried = [rate for rate in (best / 2, best * 2) if rate not in losses]
            if not untried:
                return best
            losses[untried[0]] = self.run("trial", row, untried[0])["tuning"]


def _figures(kind: str, run: History) -> Result:
    figures: Result = {"learning_rate": run.config.learning_rate}
    figures |= {name: run.last(name) for name in ("tokens", "trainable_parameters", "restarts")}
    if kind == "cost":
        speed = statistics.median(run.series("tokens_per_second").values())
        return figures | {"peak_memory": run.last("peak_memory"), "tokens_per_second": round(speed)}
    keys = {name: f"eval_loss/{name}" for name in ("polish", "english")}
    for name, key in (keys if kind == "long" else {"tuning": "eval_loss"}).items():
        before, after = run.series(key).values()
        figures |= {f"{name}_before": round(before, 4), name: round(after, 4)}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("pages", type=Path, help="the folder of the unpacked manual pages")
    parser.add_argument("english", type=Path, help="a UTF-8 text on which to measure forgetting")
    parser.add_argument("--rows", nargs="+", choices=FINETUNING, default=list(FINETUNING))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/polish"))
    parser.add_argument("--results", type=Path, help="default: results.jsonl in --output_dir")
    args, flags = parser.parse_known_args()
    if not (pages := read_pages(args.pages)):
        parser.error(f"{args.pages} has no manual pages. Unpack manpages-pl into it.")
    write_splits(pages, args.english.read_text("utf-8"), args.output_dir)
    study = Study(args.output_dir, args.results or args.output_dir / "results.jsonl", flags)

    for row in args.rows:
        rate = study.best_rate(TRIALS_OF.get(row, row))
        study.run("long", row, rate)
        study.run("cost", row, None)
        if row in ("lora", "relora"):
            study.run("long", row, None)  # shows whether their order depends on the rate
        if row == "relora":
            study.run("long", row, rate, seed=2)  # shows the noise
            study.run("trial", row, rate)  # shows what a restart does in a short run
    results = read_results(study.results)
    print("\n" + table(results))
    draw(results, args.output_dir / "methods.png")


if __name__ == "__main__":
    main()
