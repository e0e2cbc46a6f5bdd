"""The plan of --eval_only, which leaves out what the run behind the model has trained on."""

import dataclasses
from pathlib import Path
from typing import Any

from relora.config import Config
from relora.data.options import DataOptions
from relora.data.paths import STDLIB, find_paths
from relora.formats.run_folder import MANIFEST, Checkpoint, SavedModel, open_checkpoint
from relora.run.ownership import written_options
from relora.run.plan import Plan, make_plan
from relora.util.errors import UserError
from relora.util.terminal import say

_DATA_OPTIONS = {option.name for option in dataclasses.fields(DataOptions)} - {"cache_dir"}


def evaluation_plan(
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
