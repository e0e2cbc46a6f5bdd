"""A run's options and metrics, and the table that compares runs."""

import json
import math
import os
import re
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from relora.config import Config
from relora.formats.run_folder import MANIFEST, is_run_folder, numbered_checkpoints
from relora.formats.side_files import read_json_or_empty
from relora.methods.table import method_named
from relora.run.cli.parse import parse_config
from relora.run.options import schedule_of
from relora.util.errors import UserError, warn
from relora.util.terminal import printable, say
from relora.util.textfile import read_text


@dataclass(frozen=True)
class History:
    folder: Path
    label: str
    config: Config
    rows: list[dict[str, Any]]

    def series(self, key: str) -> dict[int, float]:
        """Return the metric `key` by step. A value that was not finite is NaN."""
        found = ((row["step"], row[key]) for row in self.rows if key in row)
        return {step: math.nan if value is None else value for step, value in found}

    def last(self, key: str) -> float:
        return next(reversed(self.series(key).values()), math.nan)

    @property
    def exported_step(self) -> int:
        """The step that final/ holds or will hold: the last, unless the run chose its best."""
        return int(max(self.series("exported_step").values(), default=self.config.max_steps or 0))

    @property
    def final_perplexity(self) -> float:
        """The exported step's perplexity: inf if the run diverged, NaN if it is unfinished."""
        final = self.series("eval_perplexity").get(self.exported_step)
        if final is not None:
            return math.inf if math.isnan(final) else final
        limit = self.config.max_nonfinite_steps
        recent = [row for row in self.rows if "loss" in row][-limit:]
        is_too_high = self.last("loss") > (self.config.max_loss or math.inf)
        has_diverged = is_too_high or sum("skipped" in row for row in recent) == limit
        return math.inf if has_diverged else math.nan

    def rates(self) -> dict[int, float]:
        """Return the learning rate by step, recomputed because the log can miss a short re-warmup.

        If the schedule disagrees with the log, as in an edited trainer, return the logged rates.
        """
        logged, config = self.series("lr"), self.config
        if not logged or not config.max_steps:
            return logged
        schedule = schedule_of(config, config.max_steps)
        steps = range(1, max(logged) + 1)
        restarts = [0, *self.restart_steps]
        latest = {step: restarts[bisect_left(restarts, step) - 1] for step in steps}
        factors = {step: schedule.lr_factor(step - 1, latest[step]) for step in steps}
        first, later = config.learning_rate or 0.0, last_peak_rate(config)
        rates = {
            step: factor * (later if step > config.warm_start_steps else first)
            for step, factor in factors.items()
        }
        fits = all(math.isclose(rates[step], lr, rel_tol=1e-6) for step, lr in logged.items())
        return rates if fits else logged

    @property
    def restart_steps(self) -> list[int]:
        """The logged restart steps. Checkpoint format 1 logged only a count, of equal cycles."""
        config, logged = self.config, list(self.series("restart"))
        unlogged = int(next(reversed(self.series("restarts").values()), 0)) - len(logged)
        cycle = config.relora_steps or 0
        first = [config.warm_start_steps + cycle * n for n in range(1, unlogged + 1)]
        return first + logged


def last_peak_rate(config: Config) -> float:
    """Return the main phase's peak learning rate: the adapters', or else --learning_rate."""
    if method_named(config.method).adapters and config.lora_learning_rate is not None:
        return config.lora_learning_rate
    return config.learning_rate or 0.0


def read_runs(folders: Sequence[Path], labels: Sequence[str] | None) -> list[History]:
    """Without `labels`, each run is named by the part of its path that the others lack."""
    if labels and len(labels) != len(folders):
        raise UserError(f"there are {len(folders)} runs but {len(labels)} --labels; give one each.")
    shared = os.path.commonpath([folder.resolve().parent for folder in folders])
    labels = labels or [folder.resolve().relative_to(shared).as_posix() for folder in folders]
    runs = []
    for folder, label in zip(folders, labels, strict=True):
        if is_run_folder(folder):
            config = parse_config(["--config", str(folder / "config.yaml")])
            label = printable(re.sub(r"[\t\n]", " ", label))
            runs.append(History(folder, label, config, _read_rows(folder / "metrics.jsonl")))
        elif folder.is_file():  # as `runs/*` may match
            warn(f"{folder} is a file, not a run, and is left out.")
        else:
            raise UserError(
                f"{folder} is not a run: it has no config.yaml and metrics.jsonl. "
                "Pass the trainer's --output_dir."
            )
    if not runs:
        raise UserError("there is no run to plot. Pass the trainer's --output_dir.")
    return runs


def comparison_table(runs: Sequence[History]) -> list[list[str]]:
    """Speed is the median of the last phase; memory is the peak of the whole run."""
    table = [["run", "step", "perplexity", "trainable", "tokens/s", "peak MB"]]
    for run in runs:
        speeds = run.series("tokens_per_second")
        late = [speed for step, speed in speeds.items() if step > run.config.warm_start_steps]
        step = min(run.exported_step, max(run.series("eval_perplexity"), default=0))
        total = run.config.max_steps
        figures = [
            (run.last("trainable_parameters"), ",.0f"),
            (statistics.median(late or speeds.values() or [math.nan]), ",.0f"),
            (max(run.series("peak_memory").values(), default=math.nan) / 1e6, ",.0f"),
        ]
        cells = ["-" if math.isnan(value) else format(value, form) for value, form in figures]
        perplexity = run.final_perplexity
        cells.insert(
            0, shown(run.last("eval_perplexity") if math.isnan(perplexity) else perplexity)
        )
        table.append([run.label, str(step) if step == total else f"{step} of {total}", *cells])
    return table


def seeds_table(runs: Sequence[History]) -> list[list[str]]:
    """Return the mean and the range of the perplexity, for each label that several runs share."""
    table = [["label", "runs", "mean perplexity", "least", "most"]]
    for label in dict.fromkeys(run.label for run in runs):
        values = [run.final_perplexity for run in runs if run.label == label]
        if len(values) > 1:
            mean = statistics.fmean(values)
            ends = (mean, mean) if math.isnan(mean) else (min(values), max(values))
            table.append([label, str(len(values)), *map(shown, (mean, *ends))])
    return table


def shown(perplexity: float) -> str:
    if math.isnan(perplexity):
        return "unfinished"
    return "diverges" if math.isinf(perplexity) else f"{perplexity:.2f}"


def mark_incomparable(runs: Sequence[History]) -> list[History]:
    """Add the eval set's number to each label, if the runs differ in tokenizer or eval data.

    Their perplexities are then not comparable, and the labels keep them from being averaged.
    """
    sets: list[History] = []  # the first run on each
    marked = []
    for run in runs:
        causes = [_unlike_in(first, run) for first in sets]
        if [] in causes:
            number = causes.index([]) + 1
        else:
            sets.append(run)
            number = len(sets)
            if causes:
                say(
                    f"The perplexities of {sets[0].label} and {run.label} cannot be compared: "
                    f"they differ in {', '.join(causes[0])}."
                )
        marked.append(replace(run, label=f"{run.label} [held-out set {number}]"))
    return marked if len(sets) > 1 else list(runs)


def _unlike_in(first: History, run: History) -> list[str]:
    vocabulary, data, options = _evaluation_of(first)
    own_vocabulary, own_data, own_options = _evaluation_of(run)
    if vocabulary and own_vocabulary and vocabulary != own_vocabulary:
        return ["their tokenizers"]
    if data and data == own_data:
        return []
    causes = [f"--{name}" for name, value in options.items() if own_options.get(name) != value]
    if not (causes or run.config.eval_dataset) and data and own_data:
        return ["the data that their eval sets were split from"]
    return causes


def _evaluation_of(run: History) -> tuple[Any, str | None, dict[str, Any]]:
    """Return the run's vocabulary and data fingerprint (if still on disk) and its eval options."""
    names = [
        "eval_dataset",
        "eval_split",
        "eval_slice",
        "max_eval_samples",
        "max_length",
        "packing",
    ]
    names += ["chat_template", "train_on_prompts", "separate_documents", "drop_system_messages"]
    names += ["text_column", "prompt_column", "response_column"]
    if not run.config.eval_dataset:
        names += ["dataset", "dataset_config", "dataset_slice", "val_set_size"]
    last = [run.folder, *numbered_checkpoints(run.folder).values()][-1]
    data = read_json_or_empty(last / MANIFEST).get("data_fingerprint")
    vocabulary = read_json_or_empty(last / "tokenizer.json").get("model", {}).get("vocab")
    return vocabulary, data, {name: getattr(run.config, name) for name in names}


def _read_rows(path: Path) -> list[dict[str, Any]]:
    lines = read_text(path).rstrip().split("\n")
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line) if line.strip() else {"step": 0}
            if not all(value is None or isinstance(value, int | float) for value in row.values()):
                raise ValueError(line)
            rows.append(row | {"step": int(row["step"])})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            if number < len(lines):
                raise UserError(f"{path}, line {number}: not a JSON object of metrics.") from None
            warn(f"{path} ends in a half-written line, which is left out.")
    return rows
