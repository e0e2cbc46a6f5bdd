"""Finding the weights that a path or Hub id stands for: a model, an adapter or a run."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from relora.formats.run_folder import (
    CONFIG,
    DENSE_BASE,
    EXPORT_RECORD,
    MANIFEST,
    METRICS,
    WARM_START,
    Checkpoint,
    DamagedCheckpoint,
    file_digests,
    is_run_folder,
    json_digest,
    newest_intact_checkpoint,
    numbered_checkpoints,
    open_checkpoint,
)
from relora.util.errors import UserError
from relora.util.hub import (
    at_revision,
    holds_model,
    holds_weights,
    model_folder,
    read_json,
    refuse_quantized,
    weight_files,
)
from relora.util.terminal import say


@dataclass(frozen=True)
class SavedModel:
    """A plain model, and maybe a PEFT adapter on it."""

    base: str  # a folder or a Hub id
    adapter: Path | None = None
    fingerprint: str | None = None  # the fingerprint that the base must have, if known
    is_dense: bool = False  # whether the base is a checkpoint's own weights

    def checked_fingerprint(self) -> str:
        """Hash the base's files, downloading them if needed, and refuse an unexpected result."""
        folder = model_folder(self.base)
        found = json_digest(file_digests([folder / "config.json", *weight_files(folder)]))
        if self.fingerprint not in (None, found):
            raise UserError(
                f"{self.base} is not the base model that {self.adapter} was trained on: its "
                "weights or its config.json differ. Pass the original."
            )
        return found


def find_model(name: str) -> SavedModel:
    """Return the weights that a model, an adapter, a checkpoint or a run folder stands for."""
    folder = model_folder(name, weights=False)
    if is_run_folder(folder):
        result = model_of_run(folder)  # first, since it refuses a run whose result is lost
        return _final(folder) if needs_quantized_base(folder) else result
    if (folder / MANIFEST).is_file():
        return checkpoint_model(open_checkpoint(folder))
    if not _holds_adapter(name):
        refuse_quantized(folder)
        if Path(name).expanduser().is_dir():
            return SavedModel(str(folder.resolve()))
        return SavedModel(f"{name.partition('@')[0]}@{folder.name}")  # pinned to the Hub commit
    check_is_last_step(folder, folder)
    config = read_json(folder / "adapter_config.json")
    base = config.get("base_model_name_or_path")
    if not base:
        raise UserError(f"{folder}/adapter_config.json has no base_model_name_or_path. Add it.")
    if holds_model(folder):
        raise UserError(
            f"{folder} holds a model and an adapter, which may be merged into it already. "
            "Move one of them to a folder of its own."
        )
    base = at_revision(base, config.get("revision"))
    found = None if _holds_adapter(base) else find_model(base)
    if found is None or found.adapter:
        raise UserError(
            f"the base of {folder}, {base}, has an adapter of its own. Merge that with "
            "merge_lora.py, and name the result as base_model_name_or_path in adapter_config.json."
        )
    return SavedModel(found.base, folder)


def _holds_adapter(name: str) -> bool:
    """Whether `name` is an adapter. To tell, this may download its weights from the Hub."""
    if not (model_folder(name, weights=False) / "adapter_config.json").is_file():
        return False
    folder = model_folder(name)
    return holds_weights(folder, "adapter") or not holds_model(folder)


def needs_quantized_base(run: Path) -> bool:
    """Whether the run's last eval was worse on the unquantized base, so final/ does not use it."""
    if not is_run_folder(run):
        return False
    metrics = (run / METRICS).read_bytes()
    return b'"exact_base_loss"' in metrics.rpartition(b'"eval_loss"')[2]


def model_of_run(run: Path) -> SavedModel:
    """Return the weights of a run's exported step, or of its last saved one if it is unfinished."""
    if step := _last_number(run / METRICS, r'"exported_step": (\d+)'):
        return _earlier_step(run, step)
    logged = _last_number(run / METRICS, r'^\{"step": (\d+)')
    has_ended = logged == _last_number(run / CONFIG, r"^max_steps: (\d+)")
    ended_at = logged if has_ended else 0
    exported = ended_at  # format 1 kept no record
    if (run / EXPORT_RECORD).is_file():
        exported = read_json(run / EXPORT_RECORD).get("made_from", [None, 0])[1]
    last = max(ended_at, exported, *numbered_checkpoints(run))
    checkpoint = newest_intact_checkpoint(run)
    if checkpoint and checkpoint.manifest.step >= last:
        if not has_ended:
            say(f"the run in {run} is unfinished: taking its step {checkpoint.manifest.step}")
        return checkpoint_model(checkpoint)
    if exported == last and holds_model(run / "final"):
        return _final(run)
    if checkpoint is None:
        raise UserError(f"the run in {run} has no whole checkpoint and no final/ yet.")
    raise UserError(
        f"the run in {run} reached step {last}, but has no whole copy of it. Resume the run, or "
        f"pass {checkpoint.folder} to take step {checkpoint.manifest.step}."
    )


def _earlier_step(run: Path, step: int) -> SavedModel:
    """The weights of a run that stopped early, or exported its best step and not its last."""
    for folder in (run / f"checkpoint-{step}", run / WARM_START):
        with suppress(DamagedCheckpoint):
            if open_checkpoint(folder, verify=False).manifest.step == step:
                return checkpoint_model(open_checkpoint(folder))
    is_exported = (run / EXPORT_RECORD).is_file() and "made_from" in read_json(run / EXPORT_RECORD)
    if is_exported and holds_model(run / "final"):
        return _final(run)
    raise UserError(f"the run in {run} has no whole copy of its best step, {step}. Resume the run.")


def _final(run: Path) -> SavedModel:
    return SavedModel(str((run / "final").resolve()))


def check_is_last_step(run: Path, chosen: Path) -> None:
    """Refuse an adapter that is older than the last step in a transformers Trainer's folder."""

    def step_of(folder: Path) -> int:
        return _last_number(folder / "trainer_state.json", r'"global_step": (\d+)')

    steps = {path: step for step, path in numbered_checkpoints(run).items()}
    step = steps.get(chosen, step_of(chosen))
    last = max([step_of(run), *steps.values()])
    if 0 < step < last:
        raise UserError(
            f"the run in {run} reached step {last}, but the adapter in {chosen} is of step {step}. "
            "Pass the checkpoint that you want."
        )


def _last_number(path: Path, pattern: str) -> int:
    """Return the last number that `pattern` finds, or 0. A regex also reads a truncated file."""
    text = path.read_text("utf-8", errors="replace") if path.is_file() else ""
    numbers = re.findall(pattern, text, re.MULTILINE)
    return int(numbers[-1]) if numbers else 0


def checkpoint_model(checkpoint: Checkpoint) -> SavedModel:
    folder, manifest = checkpoint.folder.resolve(), checkpoint.manifest
    if not (folder / "adapter_config.json").is_file():
        return SavedModel(str(folder), is_dense=True)
    if (folder / DENSE_BASE).is_dir():
        return SavedModel(str(folder / DENSE_BASE), folder, is_dense=True)
    return SavedModel(str(manifest.base), folder, manifest.base_fingerprint)


def config_fingerprint(path: Path) -> str:
    return json_digest(read_json(path / "config.json" if path.is_dir() else path))
