"""--eval_only: compute the eval loss, leaving out records that the model was trained on."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from relora.config import Config
from relora.distributed.processes import on_main
from relora.formats.run_folder import CONFIG, METRICS
from relora.methods.table import EVALUATION
from relora.run.checkpoint.earlier_runs import data_options, find_run, trained_records
from relora.run.checkpoint.own_files import holds_own_metrics
from relora.run.checkpoint.resume import find_start
from relora.run.hub_commits import with_hub_commits
from relora.run.metrics.evaluate import compute_eval_losses
from relora.run.metrics.measure import append_metrics, eval_metrics
from relora.run.model.load import load_weights
from relora.run.model.prepare import prepare_model
from relora.run.plan import Phase, make_plan
from relora.util.errors import warn
from relora.util.terminal import say


def evaluate_only(given: Config, accelerator: Accelerator) -> None:
    source, checkpoint = on_main(accelerator, lambda: find_start(given))
    # Use the dataset commits that the model's run trained on, so that the eval set is the same.
    run = find_run(checkpoint.folder if checkpoint else given.model_name_or_path)
    of_run = data_options(run, given) if run else {}
    given = dataclasses.replace(given, hub_commits=given.hub_commits or of_run.get("hub_commits"))
    given = with_hub_commits(given, accelerator)
    splits_eval_set = not (given.eval_dataset or given.eval_split)
    if splits_eval_set and given.dataset == of_run.get("dataset"):
        given = _with_layout_of_run(given, of_run)
    trained = trained_records(given, source, checkpoint)
    plan = make_plan(given, source, checkpoint, accelerator.num_processes, trained)
    if source and source.fingerprint:
        on_main(accelerator, source.checked_fingerprint)
    weights, _ = load_weights(plan, Phase(EVALUATION, 0, 0), source, False, accelerator)
    prepare_model(weights.model, plan, accelerator.device)
    step = checkpoint.manifest.step if checkpoint else 0
    metrics = eval_metrics(step, *compute_eval_losses(weights.model, plan, accelerator))
    say(plan.data.summary()[-1], json.dumps(metrics))
    if given.output_dir and accelerator.is_main_process:
        _log(metrics, Path(given.output_dir))


def _log(metrics: dict[str, Any], folder: Path) -> None:
    if (folder / CONFIG).exists():  # never add to a training run's metrics
        return
    if (folder / METRICS).exists() and not holds_own_metrics(folder, None):
        warn(f"{folder / METRICS} was not written by a run, so the result is not added to it.")
    else:
        folder.mkdir(parents=True, exist_ok=True)
        append_metrics(folder / METRICS, metrics)


def _with_layout_of_run(config: Config, of_run: dict[str, Any]) -> Config:
    """Default the data options to those of the model's run, since the eval set depends on them."""
    defaults = Config()
    not_given = [name for name in of_run if getattr(config, name) == getattr(defaults, name)]
    return dataclasses.replace(config, **{name: of_run[name] for name in not_given})
