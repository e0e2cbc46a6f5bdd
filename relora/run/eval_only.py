"""--eval_only: the held-out loss, without the records that the model's run has trained on."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from relora.config import Config
from relora.data.options import DataOptions
from relora.data.paths import STDLIB, find_paths
from relora.formats.run_folder import (
    CONFIG,
    MANIFEST,
    METRICS,
    Checkpoint,
    SavedModel,
    open_checkpoint,
)
from relora.methods.table import EVALUATION
from relora.run.commits import with_hub_commits
from relora.run.distributed import on_main
from relora.run.evaluation import held_out_losses
from relora.run.loading import load_weights
from relora.run.metrics import append_row, evaluation_row
from relora.run.ownership import holds_own_metrics, written_options
from relora.run.plan import Phase, Plan, make_plan
from relora.run.preparation import prepare_model
from relora.run.resume import find_start
from relora.util.errors import UserError, warn
from relora.util.terminal import say

_DATA_OPTIONS = {option.name for option in dataclasses.fields(DataOptions)} - {"cache_dir"}


def evaluate_only(given: Config, accelerator: Accelerator) -> None:
    source, checkpoint = on_main(accelerator, lambda: find_start(given))
    # A run's held-out rows are those of the commit that it has trained on.
    commits = given.hub_commits or _data_options_of_run(given, checkpoint).get("hub_commits")
    given = dataclasses.replace(given, hub_commits=commits)
    given = with_hub_commits(given, accelerator)
    plan = _evaluation_plan(given, source, checkpoint, accelerator.num_processes)
    if source and source.fingerprint:
        on_main(accelerator, source.checked_fingerprint)
    weights, _ = load_weights(plan, Phase(EVALUATION, 0, 0), source, False, accelerator)
    prepare_model(weights.model, plan, accelerator.device)
    step = checkpoint.manifest.step if checkpoint else 0
    row = evaluation_row(step, *held_out_losses(weights.model, plan, accelerator))
    say(plan.data.summary()[-1], json.dumps(row))
    if given.output_dir and accelerator.is_main_process:
        _log(row, Path(given.output_dir))


def _log(row: dict[str, Any], folder: Path) -> None:
    if (folder / CONFIG).exists():  # a run's own record stays as it is
        return
    if (folder / METRICS).exists() and not holds_own_metrics(folder, None):
        warn(f"{folder / METRICS} was not written by a run, so the result is not added to it.")
    else:
        folder.mkdir(parents=True, exist_ok=True)
        append_row(folder / METRICS, row)


def _evaluation_plan(
    config: Config, source: SavedModel | None, checkpoint: Checkpoint | None, world_size: int
) -> Plan:
    if not (of_run := _data_options_of_run(config, checkpoint)):
        return make_plan(config, source, checkpoint, world_size)
    holds_out = not (config.eval_dataset or config.eval_split)
    if _file_names(config.dataset) == _file_names(of_run["dataset"]):
        of_run["dataset"] = config.dataset  # which may have moved
        if holds_out:
            config = _with_layout_of_run(config, of_run)
    plan = make_plan(config, source, checkpoint, world_size)
    if of_run["streaming"] or not _are_local([*of_run["dataset"], *of_run["eval_dataset"]]):
        say("The run's training data is not on this disk, so it is not searched for these records.")
        return plan
    as_trained = Config(
        **of_run,
        method="full",
        tokenizer=config.tokenizer,
        cache_dir=config.cache_dir,
        trust_remote_code=config.trust_remote_code,
    )
    trained = make_plan(as_trained, source, None, world_size).data
    if holds_out and trained.fingerprint == plan.data.fingerprint:
        return plan
    return make_plan(config, source, checkpoint, world_size, trained.train_parts)


def _data_options_of_run(config: Config, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Empty unless the model is a run's folder, an export in one, or a checkpoint."""
    options = checkpoint.manifest.options if checkpoint else None
    if config.model_name_or_path and not checkpoint:
        folder = Path(config.model_name_or_path).expanduser().resolve()
        if (folder / MANIFEST).is_file():
            options = open_checkpoint(folder, verify=False).manifest.options
        elif folder.is_dir():
            options = written_options(folder) or written_options(folder.parent)
    return {name: value for name, value in (options or {}).items() if name in _DATA_OPTIONS}


def _with_layout_of_run(config: Config, of_run: dict[str, Any]) -> Config:
    """Held-out rows depend on the options that make rows, so those not given are the run's."""
    defaults = Config()
    not_given = [name for name in of_run if getattr(config, name) == getattr(defaults, name)]
    return dataclasses.replace(config, **{name: of_run[name] for name in not_given})


def _file_names(sources: list[str]) -> list[str]:
    return [Path(source).name for source in sources]


def _are_local(sources: list[str]) -> bool:
    try:
        return all(source == STDLIB or find_paths(source) for source in sources)
    except UserError:
        return False
