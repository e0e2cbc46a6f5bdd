"""--eval_only: evaluate a model, leaving out records that the model was trained on."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from relora.config import Config
from relora.distributed.processes import on_main
from relora.formats.run_folder import CONFIG, GENERATIONS, METRICS, is_own_generations
from relora.run.checkpoint.earlier_runs import data_options, find_run, trained_records
from relora.run.checkpoint.own_files import holds_own_metrics
from relora.run.checkpoint.resume import find_start
from relora.run.checkpoint.stopping import StopRequests
from relora.run.export.sample import load_for_evaluation, sample
from relora.run.hub_commits import with_hub_commits
from relora.run.make_plan import make_plan
from relora.run.metrics.answers import append_answers, describe_prompts, show_answers
from relora.run.metrics.evaluate import Evaluation, evaluate
from relora.run.metrics.measure import append_metrics, describe_evaluation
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
    say(plan.data.summary()[-1], *describe_prompts(plan))
    model = load_for_evaluation(plan, accelerator)
    evaluation = evaluate(
        model, plan, accelerator, plan.steps_done, StopRequests(accelerator, None)
    )
    if given.output_dir and accelerator.is_main_process:
        _log(evaluation, Path(given.output_dir))
    if evaluation.answers:
        say(*show_answers(evaluation.answers))
    if given.sample_prompt:
        say(sample(model, plan), "")
    name = checkpoint.folder if checkpoint else given.model_name_or_path or given.model_config
    say(f"{name}: {describe_evaluation(evaluation.metrics)}", json.dumps(evaluation.metrics))


def _log(evaluation: Evaluation, folder: Path) -> None:
    if (folder / CONFIG).exists():  # never add to a training run's metrics
        return
    are_ours = {METRICS: holds_own_metrics(folder, None)}
    if evaluation.answers:
        are_ours[GENERATIONS] = is_own_generations(folder / GENERATIONS)
    for name, is_ours in are_ours.items():
        if (folder / name).exists() and not is_ours:
            warn(f"{folder / name} was not written by a run, so the result is not added to it.")
            return
    folder.mkdir(parents=True, exist_ok=True)
    if evaluation.answers:
        append_answers(folder / GENERATIONS, evaluation.answers)
    append_metrics(folder / METRICS, evaluation.metrics)


def _with_layout_of_run(config: Config, of_run: dict[str, Any]) -> Config:
    """Default the data options to those of the model's run, since the eval set depends on them."""
    defaults = Config()
    not_given = [name for name in of_run if getattr(config, name) == getattr(defaults, name)]
    return dataclasses.replace(config, **{name: of_run[name] for name in not_given})
