"""The result of a comparison: each variant's mean and standard deviation over its seeds."""

import csv
import io
import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from relora.analysis.history import History, last_peak_rate
from relora.util.files import atomic_write, rename_unless_ours

_CSV_HEADER = "row,learning_rate,seeds,loss_mean,loss_std,perplexity_mean,perplexity_std\n"


@dataclass(frozen=True)
class Result:
    """One variant at one learning rate."""

    name: str
    seeds: list[History]

    @property
    def learning_rate(self) -> float:
        """The mean, since a default rate can differ a little with the adapters' random init."""
        return statistics.fmean(last_peak_rate(run.config) for run in self.seeds)

    @property
    def never_restarted(self) -> bool:
        """True for ReLoRA that ended within its first cycle, and so was plain LoRA."""
        return all(run.config.method == "relora" and not run.restart_steps for run in self.seeds)

    @property
    def perplexities(self) -> list[float]:
        return [run.final_perplexity for run in self.seeds]

    @property
    def losses(self) -> list[float]:
        return [math.log(perplexity) for perplexity in self.perplexities]


def mean_and_std(values: list[float]) -> tuple[float, float]:
    """The sample standard deviation is NaN for one seed, and if a run diverged or is unfinished."""
    mean = statistics.fmean(values)
    return mean, statistics.stdev(values) if len(values) > 1 and math.isfinite(mean) else math.nan


def write_csv(results: list[Result], path: Path) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for result in results:
        figures = (*mean_and_std(result.losses), *mean_and_std(result.perplexities))
        cells = ["" if math.isnan(figure) else f"{figure:.6g}" for figure in figures]
        writer.writerow([result.name, f"{result.learning_rate:g}", len(result.seeds), *cells])
    rename_unless_ours(path, _CSV_HEADER.strip())
    atomic_write(path, _CSV_HEADER + text.getvalue())
