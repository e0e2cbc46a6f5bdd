"""Finding the runs below a folder, and telling which are seeds of one experiment."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from relora.analysis.history import History
from relora.formats.run_folder import CONFIG, is_run_folder


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """Replace each folder that is not a run by the runs below it, except those inside a run."""
    found = []
    for folder in folders:
        below = [] if is_run_folder(folder) else sorted(folder.rglob(CONFIG))
        runs = {config.parent for config in below if is_run_folder(config.parent)}
        found += sorted(run for run in runs if runs.isdisjoint(run.parents)) or [folder]
    return found


def group_seeds(runs: Sequence[History]) -> list[History]:
    """Give one label to runs whose paths differ only in `seed_N`, or options only in --seed."""
    by_options = defaultdict(list)
    for run in runs:
        by_options[repr(asdict(run.config) | {"seed": 0, "output_dir": 0, "run_name": 0})].append(
            run
        )
    labels = {}
    for alike in by_options.values():
        # Two runs with the same options and seed differ in their code, as a fork and its baseline.
        are_seeds = len(alike) > 1 and len({run.config.seed for run in alike}) == len(alike)
        for run in alike:
            unnamed = f"{alike[0].label} and its other seeds" if are_seeds else run.label
            labels[run.folder] = _without_seed(run) or unnamed
    return [replace(run, label=labels[run.folder]) for run in runs]


def _without_seed(run: History) -> str | None:
    """Return the run's label with its seed removed, or None if the label has no seed in it."""
    label, count = re.subn(rf"(?i)[/_-]?seed[_-]?{run.config.seed}(?!\d)", "", run.label)
    return label.strip("/_-") or run.folder.resolve().parent.name if count else None
