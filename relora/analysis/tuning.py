"""Running a variant at other learning rates: at given ones, or in a search for the best."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from relora.analysis.history import last_peak_rate, read_runs, shown
from relora.config import Config
from relora.run.default_rates import RATES
from relora.util.terminal import say

_FARTHEST = 64  # factor from the first rate, beyond which the search gives up


def at_learning_rate(config: Config, rate: float) -> list[str]:
    """Flags that make `rate` the main peak rate. Other given rates keep their ratio to it."""
    own = last_peak_rate(config)
    return ["--learning_rate", str(rate), *(_scaled_rates(config, rate / own) if own else [])]


def _scaled_rates(config: Config, factor: float) -> list[str]:
    rates = {name: rate for name in RATES if (rate := getattr(config, name)) is not None}
    return [f"--{name}={rate * factor:.12g}" for name, rate in rates.items()]


@dataclass
class RateSearch:
    """Halves or doubles the rates that the first run resolved, until both neighbours are worse."""

    folder: Path
    flags: list[str]
    perplexities: dict[float, float] = field(default_factory=dict)  # by factor

    @property
    def best(self) -> float:
        """The best factor. The lowest wins a tie, so the search goes down if all runs diverged."""
        return min(sorted(self.perplexities), key=self.perplexities.__getitem__, default=1)

    def untried(self) -> list[float]:
        factors = [self.best / 2, self.best * 2] if self.perplexities else [1]
        return [f for f in factors if f not in self.perplexities and max(f, 1 / f) <= _FARTHEST]

    def at_best_rate(self, folder: Path, flags: list[str]) -> tuple[Path, list[str]]:
        return self.scaled(folder, flags, self.best)

    def scaled(self, folder: Path, flags: list[str], factor: float) -> tuple[Path, list[str]]:
        if factor == 1:
            return folder, flags
        first = read_runs([self.folder], None)[0].config
        flags = [*flags, *_scaled_rates(first, factor)]
        return folder.with_name(f"{folder.name}_x{factor:g}"), flags


def tune(
    searches: dict[str, RateSearch], run: Callable[[dict[Path, list[str]]], None]
) -> set[Path]:
    """Run the searches and return every folder tried. `run` trains a {folder: flags} round."""
    folders: set[Path] = set()
    while trials := [(search, f) for search in searches.values() for f in search.untried()]:
        rows = dict(search.scaled(search.folder, search.flags, f) for search, f in trials)
        run(rows)
        for (search, factor), folder in zip(trials, rows, strict=True):
            search.perplexities[factor] = read_runs([folder], None)[0].final_perplexity
        folders.update(rows)
    say("\nEach learning rate that was tried, with its perplexity:")
    for name, search in searches.items():
        first = last_peak_rate(read_runs([search.folder], None)[0].config)
        tried = sorted(search.perplexities.items())
        say(f"  {name}: " + ", ".join(f"{first * f:.3g}: {shown(value)}" for f, value in tried))
    return folders
