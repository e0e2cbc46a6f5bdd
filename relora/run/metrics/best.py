"""Which evaluated step is the best, and whether the run has stopped improving."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from relora.config import Config

Evaluations = dict[int, dict[str, Any]]  # the lines of metrics.jsonl with an eval_loss, by step


def read_metrics(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text("utf-8").splitlines()))


def evaluations_in(lines: Iterable[dict[str, Any]]) -> Evaluations:
    return {line["step"]: line for line in lines if "eval_loss" in line}


def score(evaluation: dict[str, Any], metric: str | None) -> float:
    """The metric such that higher is better. One that is missing or not finite is the worst."""
    value = evaluation.get(f"eval_{metric or 'loss'}")
    if value is None or not math.isfinite(value):
        return -math.inf
    return value if metric == "accuracy" else -value


def ranked_steps(evaluations: Evaluations, config: Config, metric: str | None = None) -> list[int]:
    """The steps that could be exported, best first. The lower loss breaks a tie in accuracy."""
    metric = metric or config.metric_for_best_model
    own = _own_evaluations(evaluations, config)
    return sorted(own, key=lambda n: (score(own[n], metric), score(own[n], "loss")), reverse=True)


def is_out_of_patience(config: Config, evaluations: Evaluations, step: int) -> bool:
    """Whether `step` ends --early_stopping_patience evaluations in a row without a gain."""
    if not config.early_stopping_patience or step not in evaluations:
        return False
    metric, own = config.metric_for_best_model or "loss", _own_evaluations(evaluations, config)
    scores = [score(line, metric) for line in own.values() if f"eval_{metric}" in line]
    since_gain = len(scores) - 1 - scores.index(max(scores)) if scores else 0
    return since_gain >= config.early_stopping_patience


def _own_evaluations(evaluations: Evaluations, config: Config) -> Evaluations:
    """Leave out step 0, and another run's warm start, which may have had another eval set."""
    first = config.warm_start_steps if config.warm_start_from else 0
    return {step: line for step, line in evaluations.items() if step > first}
