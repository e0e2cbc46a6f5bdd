"""Finding the runs below a folder, and telling which are seeds of one experiment."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from relora.analysis.history import History
from relora.formats.run_folder import CONFIG, is_run_folder


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """A folder that only holds runs stands for all of them. Folders inside a run do not count."""
    found = []
    for folder in folders:
        below = [] if is_run_folder(folder) else sorted(folder.rglob(CONFIG))
        runs = {config.parent for config in below if is_run_folder(config.parent)}
        found += sorted(run for run in runs if runs.isdisjoint(run.parents)) or [folder]
    return found


def group_seeds(runs: Sequence[History]) -> list[History]:
    """Gives one label to runs whose paths differ only in `seed_N`, or whose options in --seed."""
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
    """None if the path does not name the run's seed."""
    label, count = re.subn(rf"(?i)[/_-]?seed[_-]?{run.config.seed}(?!\d)", "", run.label)
    return label.strip("/_-") or run.folder.resolve().parent.name if count else None
