"""What a run's starting model has been trained on, if that model is from a run of this trainer."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from relora.config import Config
from relora.data.eval_split.trained import TrainedRecords
from relora.data.files.paths import STDLIB, files_below, find_paths
from relora.data.options import DataOptions
from relora.data.prepare import Data
from relora.formats.run_folder import CONFIG, MANIFEST, TRAINED_RECORDS, Checkpoint, open_checkpoint
from relora.formats.saved_model import SavedModel
from relora.run.checkpoint.old_formats import recover_trained_records
from relora.run.checkpoint.own_files import own_checkpoints, written_options
from relora.run.make_plan import make_plan
from relora.util.errors import UserError, warn

_DATA_OPTIONS = {option.name for option in dataclasses.fields(DataOptions)} - {"cache_dir"}


class Run(NamedTuple):
    folder: Path  # of a checkpoint, or of the run
    options: dict[str, Any]
    data_fingerprint: str | None = None  # None unless `folder` is a checkpoint


def find_run(model: str | Path | None) -> Run | None:
    """The run that wrote `model`, which is a checkpoint, a run's folder or an export. Or None."""
    if not model or not (folder := Path(model).expanduser().resolve()).is_dir():
        return None
    is_set_aside = folder.parent.name.startswith("superseded-")
    for place in (folder, folder.parent.parent if is_set_aside else folder.parent):
        if (place / MANIFEST).is_file():
            return _run_of(open_checkpoint(place, verify=False))
        options = written_options(place)
        # The model that a run started from may lie in its folder too.
        if options and Path(str(options["model_name_or_path"])).resolve() != folder:
            is_listed_export = place != folder and (place / TRAINED_RECORDS).is_file()
            checkpoints = [] if is_listed_export else own_checkpoints(place, None)
            return _run_of(checkpoints[-1]) if checkpoints else Run(place, options)
    return None


def trained_records(
    config: Config, source: SavedModel | None, checkpoint: Checkpoint | None
) -> TrainedRecords:
    """The records that the model that `config` starts or resumes from has been trained on."""

    def prepare(options: Config) -> Data:
        return make_plan(options, source, checkpoint, 1, by_position=True).data

    def records_of(run: Run | None, later: list[Run]) -> TrainedRecords:
        if run is None or run in later:
            return TrainedRecords()
        if (run.folder / TRAINED_RECORDS).is_file():
            return TrainedRecords.load(run.folder / TRAINED_RECORDS)
        earlier = records_of(find_run(run.options["model_name_or_path"]), [*later, run])
        is_resumed = bool(config.resume_from_checkpoint and checkpoint and not later)
        try:
            as_trained = _as_trained(config, run, is_resumed)
            # For a new run, a different fingerprint most likely means that the files were edited.
            may_be_same = is_resumed or not run.data_fingerprint
            has_same_files = may_be_same and _has_older_files(as_trained, run)
            fingerprint = run.data_fingerprint
            return recover_trained_records(
                as_trained, prepare, fingerprint, has_same_files, earlier
            )
        except UserError as error:
            if is_resumed and not config.eval_only:
                raise
            warn(
                f"{run.folder} is from a release that did not list the records that it trained on, "
                f"so they cannot be kept out of the evaluation: {error}"
            )
            return dataclasses.replace(earlier, fingerprint="")

    if checkpoint:
        return records_of(_run_of(checkpoint), [])
    # Another tool's adapter may have a base model that this trainer wrote.
    base = source.base if source else None
    return records_of(find_run(config.model_name_or_path) or find_run(base), [])


def data_options(run: Run, config: Config) -> dict[str, Any]:
    """The run's data options. If `config` names the same file names, they count as moved there."""
    options = {name: value for name, value in run.options.items() if name in _DATA_OPTIONS}
    for name in ("dataset", "eval_dataset"):
        if _file_names(getattr(config, name)) == _file_names(options[name]):
            options[name] = getattr(config, name)
    return options


def _run_of(checkpoint: Checkpoint) -> Run:
    return Run(checkpoint.folder, checkpoint.manifest.options, checkpoint.manifest.data_fingerprint)


def _as_trained(config: Config, run: Run, is_resumed: bool) -> Config:
    """A Config that loads the data that `run` was trained on."""
    options = data_options(run, config)
    if is_resumed and not config.eval_only:  # files may be renamed; other changes are refused later
        options = {name: getattr(config, name) for name in _DATA_OPTIONS}
    others = {*options["dataset"], *options["eval_dataset"]} - {STDLIB, *config.dataset}
    for name in sorted(others - set(config.eval_dataset)):
        if options["streaming"] or not find_paths(name):
            raise UserError(f"{name} is streamed or on the Hub, so it is not read again.")
    return Config(
        **options,
        method="full",
        max_steps=run.options["max_steps"],
        total_batch_size=run.options["total_batch_size"],
        cache_dir=config.cache_dir,
        trust_remote_code=config.trust_remote_code,
    )


def _has_older_files(config: Config, run: Run) -> bool:
    """Whether every data file was last modified before the run was saved."""
    saved = (run.folder / (MANIFEST if run.data_fingerprint else CONFIG)).stat().st_mtime
    return all(
        file.stat().st_mtime <= saved for name in config.dataset for file in files_below(name)
    )


def _file_names(sources: list[str]) -> list[str]:
    return [Path(source).name for source in sources]
