"""The README's picture: each method's quality against its peak memory.

    python benchmarks/draw_methods.py QUALITY MEMORY docs/methods.png

Both are folders of compare_methods.py. They differ since Python itself is most of the memory of a
model that is small enough to train for long. docs/reference/defaults.md has the two commands.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from relora.analysis.history import History, read_runs

LABELS = {
    "qlora": "QLoRA",
    "qrelora": "QLoRA with restarts",
    "lora": "LoRA",
    "relora": "ReLoRA",
    "stateless": "all weights, stateless",
    "full": "all weights, AdamW",
}


def runs_of(folder: Path, row: str) -> list[History]:
    """Each seed's, at the best of the rates that were tried on it."""
    best = []
    for seed in sorted(folder.glob("seed_*/")) or [folder]:
        trials = read_runs([*seed.glob(f"{row}/"), *seed.glob(f"{row}_x*/")], None)
        best.append(min(trials, key=lambda run: run.final_perplexity))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("quality", "memory", "picture"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    panel = figure.subplots()
    for row, label in LABELS.items():
        perplexity = fmean(run.final_perplexity for run in runs_of(args.quality, row))
        memory = max(runs_of(args.memory, row)[0].series("peak_memory").values()) / 2**30
        colour = "C1" if "relora" in row else "C0"
        panel.plot(memory, perplexity, "o", color=colour, markersize=9)
        panel.annotate(label, (memory, perplexity), xytext=(9, -4), textcoords="offset points")
    panel.set(title="Learning a new domain: lower and further left is better", xlim=(1, 4.8))
    panel.set(xlabel="peak memory with SmolLM2-135M, GiB", ylabel="perplexity of a tiny LLaMA")
    panel.grid(alpha=0.25)
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
