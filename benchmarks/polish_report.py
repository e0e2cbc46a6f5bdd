"""The Polish study's table and picture, from its file of results.

python benchmarks/polish_report.py benchmarks/polish_results.jsonl docs/methods.png
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Result = dict[str, Any]

# From least memory to most.
_LABELS = {
    "qlora": "LoRA on nf4",
    "qrelora": "ReLoRA on nf4",
    "lora": "LoRA",
    "relora": "ReLoRA",
    "stateless": "full training, stateless",
    "full": "full training, AdamW",
}


def read_results(path: Path) -> list[Result]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _of(results: list[Result], kind: str, row: str) -> list[Result]:
    return [result for result in results if (result["kind"], result["row"]) == (kind, row)]


def table(results: list[Result]) -> str:
    """A line for each long run, with its losses before and after."""
    lines = [["method", "seed", "learning rate", "Polish", "English", "peak MiB", "tokens/s"]]
    lines.append(["---"] * len(lines[0]))
    for row, label in _LABELS.items():
        costs = ["", ""]
        for cost in _of(results, "cost", row):
            costs = [f"{cost['peak_memory'] / 2**20:,.0f}", str(cost["tokens_per_second"])]
        for run in _of(results, "long", row):
            losses = [f"{run[f'{t}_before']:.3f} to {run[t]:.3f}" for t in ("polish", "english")]
            lines.append([label, str(run["seed"]), f"{run['learning_rate']:g}", *losses, *costs])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def draw(results: list[Result], path: Path) -> None:
    """What each method learns and forgets, and the memory that it takes. A dot is a seed."""
    rows = [row for row in _LABELS if _of(results, "long", row)]
    figure = Figure(figsize=(9, 1.1 + 0.36 * len(rows)), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    for place, row in enumerate(rows):
        colour = "C1" if "relora" in row else "C0"
        for run in _of(results, "long", row):
            if run["given_rate"]:  # leave out the extra runs at the default rate
                panels[0].plot(run["polish"], place, "o", color=colour)
                panels[1].plot(run["english"], place, "o", color=colour)
        for cost in _of(results, "cost", row):
            panels[2].barh(place, cost["peak_memory"] / 2**30, height=0.5, color=colour)
    titles = ["loss on Polish, which it learns", "loss on English, which it forgets", "peak GiB"]
    for panel, title in zip(panels, titles, strict=True):
        panel.set_xlabel(title)
        panel.grid(alpha=0.25)
        panel.set_axisbelow(True)
        panel.margins(x=0.15)
    panels[0].set_yticks(range(len(rows)), [_LABELS[row] for row in rows])
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    figure.suptitle("SmolLM2-135M after training on Polish. Further left is better.")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    if not (results := read_results(args.results)):
        parser.error(f"{args.results} has no results.")
    print(table(results))
    draw(results, args.picture)


if __name__ == "__main__":
    main()
