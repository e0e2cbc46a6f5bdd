"""Getting the output folder ready without overwriting anything, and deleting old checkpoints."""

import dataclasses
import itertools
import os
import re
import shutil
from pathlib import Path

from relora.config import Config
from relora.formats.run_folder import (
    CONFIG,
    EXPORTS,
    GENERATIONS,
    MANIFEST,
    METRICS,
    WARM_START,
    Checkpoint,
    is_own_generations,
    numbered_checkpoints,
)
from relora.run.checkpoint import own_files
from relora.run.checkpoint.changes import run_differences
from relora.run.checkpoint.resume import is_own
from relora.util.errors import UserError, warn
from relora.util.files import (
    atomic_remove,
    atomic_write,
    explain_full_disk,
    find_leftovers,
    remove_files,
    remove_leftovers,
)
from relora.util.hub import holds_weights

# Format 1's temporary names had no marker of ours, so a file with such a name may be the user's.
_NAMES = "|".join([r"checkpoint-\d+", WARM_START, CONFIG, METRICS, *EXPORTS])
_UNMARKED_LEFTOVER = re.compile(rf"\.({_NAMES})\.[0-9a-f]{{8}}\.partial")


def run_files(folder: Path) -> list[Path]:
    names = [CONFIG, METRICS, WARM_START, *EXPORTS]
    found = [folder / name for name in names if (folder / name).exists()]
    return [*found, *numbered_checkpoints(folder).values()]


def check_folder_is_not_foreign(config: Config) -> None:
    """Refuse a folder that holds a model or another program's files. Writes nothing."""
    folder = Path(str(config.output_dir))
    if own_files.own_checkpoints(folder, None) or (folder / WARM_START / MANIFEST).is_file():
        return
    inputs = [config.model_name_or_path, config.model_config, config.tokenizer]
    names = [Path(name).expanduser().resolve() for name in inputs if name]
    hides_hub_id = not folder.exists() and folder.resolve() in names
    if holds_weights(folder) or hides_hub_id:
        raise UserError(
            f"{folder} names a model, and that name would then load this run's checkpoint. "
            "Choose another --output_dir."
        )
    is_run = own_files.written_options(folder) is not None
    for name, is_ours in {
        CONFIG: is_run,
        METRICS: own_files.holds_own_metrics(folder, None),
    }.items():
        if os.path.lexists(folder / name) and not is_ours:
            raise UserError(
                f"{folder / name} was not written by a run, and would be replaced. "
                "Choose another --output_dir, such as a new folder inside that one."
            )


def check_folder_is_free(config: Config, checkpoint: Checkpoint | None) -> None:
    """Refuse a folder that already holds a run, unless that run is the one being resumed."""
    folder = Path(str(config.output_dir))
    found = [path for path in run_files(folder) if _is_a_result(path)]
    if not found or (checkpoint and is_own(config, checkpoint)):
        return
    problem = f"{folder} already holds a run ({found[-1].name})"
    if own_files.written_options(folder) is None:
        raise UserError(f"{problem}. Choose another --output_dir.")
    if config.resume_from_checkpoint != "auto":
        raise UserError(
            f"{problem}. Choose another --output_dir, or go on with --resume_from_checkpoint auto."
        )
    if folder / "final" in found:
        raise UserError(f"{problem}, finished and with no checkpoint. Choose another --output_dir.")


def check_is_same_attempt(config: Config, unmeasured_rates: list[str]) -> None:
    """When `auto` finds no checkpoint, refuse to start over if config.yaml has other options."""
    folder = Path(str(config.output_dir))
    options = own_files.written_options(folder)
    rates = {name: getattr(config, name) for name in unmeasured_rates}
    if options and (changed := run_differences(options | rates, config)):
        raise UserError(
            f"{folder} holds another run: {'; '.join(changed)}. "
            "Choose another --output_dir, or delete that one."
        )


def prepare_folder(config: Config, checkpoint: Checkpoint | None) -> None:
    """Return the folder to its state at `checkpoint`. Later files move to superseded-N/."""
    folder = Path(str(config.output_dir))
    for name in remove_leftovers(folder):
        warn(f"{folder / name} was only half written or deleted; its remains are removed.")
    for path, name in _unmarked_leftovers(folder).items():
        aside = _set_aside(folder, [path])
        warn(f"{folder / name} was only half written or deleted; its remains are in {aside}.")
    if foreign := _foreign_files(config, checkpoint):
        names = " and ".join(path.name for path in foreign)
        warn(f"{names}: not as this run left it, and so moved to {_set_aside(folder, foreign)}.")
    if later := _later_work(config, checkpoint):
        aside = _set_aside(folder, later)
        with explain_full_disk(aside):
            for path in filter(Path.is_file, [folder / CONFIG, *own_files.logs(folder)]):
                shutil.copy(path, aside)
        step = checkpoint.manifest.step if checkpoint else 0
        warn(f"what was saved after step {step} has been moved to {aside}.")
    metrics = (checkpoint.folder / METRICS).read_text("utf-8") if checkpoint else ""
    atomic_write(folder / CONFIG, own_files.options_as_text(dataclasses.asdict(config)))
    atomic_write(folder / METRICS, metrics)
    if saved := _saved_generations(checkpoint):
        atomic_write(folder / GENERATIONS, saved.read_bytes())
    elif is_own_generations(folder / GENERATIONS):
        (folder / GENERATIONS).unlink()


def preview_folder(config: Config, checkpoint: Checkpoint | None) -> None:
    """Warn of what `prepare_folder` would do."""
    folder = Path(str(config.output_dir))
    for path in find_leftovers(folder):
        warn(f"{path} was only half written or deleted, and would be removed.")
    moved = [*_unmarked_leftovers(folder), *_foreign_files(config, checkpoint)]
    if moved := [*moved, *_later_work(config, checkpoint)]:
        names = ", ".join(path.name for path in moved)
        warn(f"these would be moved aside, to {_next_aside(folder)}: {names}.")


def delete_old_checkpoints(
    folder: Path, limit: int | None, spared: Path | None, run_id: str | None = None
) -> None:
    """Apply --save_total_limit. Call it only after a good save, since it keeps the newest."""
    checkpoints = own_files.own_checkpoints(folder, run_id) if limit else []
    for path in (old.folder for old in checkpoints[: -(limit or 1)] if old.folder != spared):
        own = own_files.checkpoint_files(path)
        if set(path.rglob("*")) <= {*own, *(file.parent for file in own)}:
            atomic_remove(path)
        else:
            remove_files(path, own)
            warn(f"{path} was deleted, except for the files in it that this run did not write.")


def _is_a_result(path: Path) -> bool:
    """False for a folder that is named like a checkpoint or an export but does not hold one."""
    return path.is_file() or holds_weights(path) or (path / MANIFEST).exists()


def _unmarked_leftovers(folder: Path) -> dict[Path, str]:
    """Format 1's temporary files, each with the name that it would have had when complete."""
    matches = (_UNMARKED_LEFTOVER.fullmatch(path.name) for path in sorted(folder.glob(".*")))
    return {folder / match[0]: match[1] for match in matches if match}


def _foreign_files(config: Config, checkpoint: Checkpoint | None) -> list[Path]:
    folder = Path(str(config.output_dir))
    are_ours = {
        folder / CONFIG: own_files.written_options(folder) is not None,
        folder / METRICS: own_files.holds_own_metrics(folder, checkpoint),
    }
    if config.eval_generations or _saved_generations(checkpoint):
        are_ours[folder / GENERATIONS] = is_own_generations(folder / GENERATIONS)
    return [path for path in are_ours if os.path.lexists(path) and not are_ours[path]]


def _saved_generations(checkpoint: Checkpoint | None) -> Path | None:
    path = checkpoint.folder / GENERATIONS if checkpoint else None
    return path if path and is_own_generations(path) else None


def _later_work(config: Config, checkpoint: Checkpoint | None) -> list[Path]:
    """The checkpoints after `checkpoint`, and the exports too if there are any such checkpoints."""
    folder = Path(str(config.output_dir))
    step = checkpoint.manifest.step if checkpoint else 0
    later = [path for number, path in numbered_checkpoints(folder).items() if number > step]
    if step < config.warm_start_steps and (folder / WARM_START).exists():
        later.append(folder / WARM_START)
    if checkpoint:
        later = [path for path in later if path.resolve() != checkpoint.folder.resolve()]
    exports = [folder / name for name in EXPORTS if holds_weights(folder / name)]
    return [*later, *exports] if later else []


def _next_aside(folder: Path) -> Path:
    names = (folder / f"superseded-{number}" for number in itertools.count(1))
    return next(path for path in names if not os.path.lexists(path))


def _set_aside(folder: Path, paths: list[Path]) -> Path:
    aside = _next_aside(folder)
    with explain_full_disk(aside):
        aside.mkdir()
        for path in paths:
            path.rename(aside / path.name)
    return aside
