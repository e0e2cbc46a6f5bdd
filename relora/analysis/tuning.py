"""The search for a run's learning rate: halve or double it until both neighbours are worse."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from relora.analysis.history import read_runs, shown
from relora.util.terminal import say

_FARTHEST = 64  # factor from the first rate, beyond which the search gives up


@dataclass
class RateSearch:
    """The first trial is the run as it is. The others multiply the rates that it resolved."""

    folder: Path
    flags: list[str]
    perplexities: dict[float, float] = field(default_factory=dict)  # by factor

    @property
    def best(self) -> float:
        """The lowest wins a tie, so that a search in which all have diverged goes down."""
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
        for name in ("learning_rate", "lora_learning_rate"):
            if (rate := getattr(first, name)) is not None:
                flags = [*flags, f"--{name}", str(rate * factor)]
        return folder.with_name(f"{folder.name}_x{factor:g}"), flags


def tune(
    searches: dict[str, RateSearch], run: Callable[[dict[Path, list[str]]], None]
) -> set[Path]:
    """`run` trains a round of trials, given as folders with flags. Returns all those folders."""
    folders: set[Path] = set()
    while trials := [(search, f) for search in searches.values() for f in search.untried()]:
        rows = dict(search.scaled(search.folder, search.flags, f) for search, f in trials)
        run(rows)
        for (search, factor), folder in zip(trials, rows, strict=True):
            search.perplexities[factor] = read_runs([folder], None)[0].final_perplexity
        folders.update(rows)
    say("\nEach learning rate that was tried, with its perplexity:")
    for name, search in searches.items():
        first = read_runs([search.folder], None)[0].last_peak_rate
        tried = sorted(search.perplexities.items())
        say(f"  {name}: " + ", ".join(f"{first * f:.3g}: {shown(value)}" for f, value in tried))
    return folders
