"""What a checkpoint's manifest says, whether its files are intact, and which weights it means.

The merge tool reads this too, so it imports neither transformers nor PEFT.
"""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relora.util.digests import digest_as_written
from relora.util.errors import UserError, warn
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

FORMAT_VERSION = 4
MANIFEST = "checkpoint.json"
WARM_START = "warm_start"
CONFIG, METRICS = "config.yaml", "metrics.jsonl"
EXPORTS = ("final", "adapter", "ema")
# The checksums of each export's files, and what the last complete set was made from.
EXPORT_RECORD = ".relora-exports.json"
DENSE_BASE = "base"
# In each checkpoint and in the run's folder. Exports get published, so they have none.
TRAINED_RECORDS = "trained_records.npz"


class DamagedCheckpoint(UserError):
    """A checkpoint that is not as it was written."""


@dataclass
class Manifest:
    step: int
    tokens: int
    restarts: int
    options: dict[str, Any]
    data_fingerprint: str
    base: str | None  # the pretrained model that the run started from
    base_fingerprint: str  # of its files, or of the config of a random init
    base_dtype: str
    run_id: str
    last_restart: int = 0
    loss: float | None = None
    eval_loss: float | None = None
    nonfinite_steps: int = 0
    scaler: dict[str, Any] = field(default_factory=dict)
    new_tokens: list[int] = field(default_factory=list)  # the ids that the run adds to its base
    grown_to: int | None = None  # the embedding's rows, if the base has fewer
    first_format: int = FORMAT_VERSION  # that of the release which began the run


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class SavedModel:
    """A plain model, and maybe a PEFT adapter on it."""

    base: str  # a folder or a hub id
    adapter: Path | None = None
    fingerprint: str | None = None  # that the base must have
    is_dense: bool = False  # whether the base is a checkpoint's own weights

    def checked_fingerprint(self) -> str:
        """Reads the whole base, downloading it if need be."""
        folder = model_folder(self.base)
        found = _digest(_file_digests([folder / "config.json", *weight_files(folder)]))
        if self.fingerprint not in (None, found):
            raise UserError(
                f"{self.base} is not the base model that {self.adapter} was trained on: its "
                "weights or its config.json differ. Pass the original."
            )
        return found


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Call this last: it records the checksum of every other file."""
    content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    content["sha256"] = checksums(folder)
    content["checksum"] = _digest(content)
    (folder / MANIFEST).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def checksums(folder: Path) -> dict[str, str | None]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    names = [path.relative_to(folder).as_posix() for path in paths]
    return dict(zip(names, _file_digests(paths), strict=True))


def unchanged_files(folder: Path, recorded: dict[str, str]) -> list[Path]:
    """The files that are still as `checksums` found them."""
    found = zip(recorded, _file_digests(folder / name for name in recorded), strict=True)
    return [folder / name for name, digest in found if digest == recorded[name]]


def open_checkpoint(folder: Path, verify: bool = True) -> Checkpoint:
    """With `verify`, every file is read and compared with its checksum."""
    try:
        content = read_json(folder / MANIFEST)
    except UserError as error:
        raise DamagedCheckpoint(f"{folder} is not a whole checkpoint: {error}") from error
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade relora."
        )
    if content.pop("checksum", None) != _digest(content):
        raise DamagedCheckpoint(f"{folder} is damaged: {MANIFEST} has changed since it was saved.")
    recorded = content.pop("sha256")
    if verify:
        intact = set(unchanged_files(folder, recorded))
        for name in recorded:
            if folder / name not in intact:
                fault = (
                    "has changed since it was saved" if (folder / name).is_file() else "is missing"
                )
                raise DamagedCheckpoint(f"{folder} is damaged: {name} {fault}.")
    version = content.pop("format_version")
    content.setdefault("first_format", version)
    return Checkpoint(folder, Manifest(**content), version)


def numbered_checkpoints(run: Path) -> dict[int, Path]:
    """Oldest first."""
    matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in run.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), run / match[0]) for match in matches if match))


def newest_intact_checkpoint(run: Path) -> Checkpoint | None:
    candidates = list(numbered_checkpoints(run).items())
    if (run / WARM_START).is_dir():
        try:
            warm_start = open_checkpoint(run / WARM_START, verify=False)
            candidates.append((warm_start.manifest.step, warm_start.folder))
        except DamagedCheckpoint as error:
            warn(f"{error} Passing over it.")
    for step, folder in sorted(candidates, key=lambda candidate: -candidate[0]):
        try:
            checkpoint = open_checkpoint(folder)
            if checkpoint.manifest.step == step:
                return checkpoint
            warn(f"{folder} is a copy of step {checkpoint.manifest.step}. Passing over it.")
        except DamagedCheckpoint as error:
            warn(f"{error} Passing over it.")
    return None


def manifest_to_resume(run: str | None, resume: str | None) -> Manifest | None:
    """That of the checkpoint that these two flags lead to, if any. Its weights are not read."""
    if not resume:
        return None
    folder = Path(str(run if resume == "auto" else resume)).expanduser()
    places = [folder, *reversed(numbered_checkpoints(folder).values()), folder / WARM_START]
    for place in places:
        with suppress(UserError):
            return open_checkpoint(place, verify=False).manifest
    return None


def is_run_folder(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and (folder / METRICS).is_file()


def is_run_output(path: Path) -> bool:
    """Whether this is one of the entries that a run makes in its folder."""
    names = [METRICS, TRAINED_RECORDS, WARM_START, *EXPORTS, "wandb", "tensorboard"]
    is_named_so = path.name in names or re.search(r"(checkpoint|superseded)-\d+$", path.name)
    return bool(is_named_so) and is_run_folder(path.parent)


def find_model(name: str) -> SavedModel:
    """The weights that a model, an adapter, a checkpoint or a run folder stands for."""
    folder = model_folder(name, weights=False)
    if is_run_folder(folder):
        last = last_step(folder)  # first, since it refuses a run whose last step is lost
        return _final(folder) if needs_quantized_base(folder) else last
    if (folder / MANIFEST).is_file():
        return checkpoint_model(open_checkpoint(folder))
    if not _holds_adapter(name):
        refuse_quantized(folder)
        if Path(name).expanduser().is_dir():
            return SavedModel(str(folder.resolve()))
        return SavedModel(f"{name.partition('@')[0]}@{folder.name}")  # the hub's commit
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
    """On the hub, its weights are downloaded."""
    if not (model_folder(name, weights=False) / "adapter_config.json").is_file():
        return False
    folder = model_folder(name)
    return holds_weights(folder, "adapter") or not holds_model(folder)


def needs_quantized_base(run: Path) -> bool:
    """Whether the run has found itself worse on the exact base, which final/ then does not hold."""
    if not is_run_folder(run):
        return False
    rows = (run / METRICS).read_bytes()
    return b'"exact_base_loss"' in rows.rpartition(b'"eval_loss"')[2]


def last_step(run: Path) -> SavedModel:
    """The last step of a run that has ended, or else the last one that it has saved."""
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


def _final(run: Path) -> SavedModel:
    return SavedModel(str((run / "final").resolve()))


def check_is_last_step(run: Path, chosen: Path) -> None:
    """For the folder of transformers' Trainer, which records its step beside what it saves."""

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
    """0 if there is none. A pattern also reads a file that a kill has cut short."""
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
    return _digest(read_json(path / "config.json" if path.is_dir() else path))


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _file_digests(paths: Iterable[Path]) -> list[str | None]:
    def digest(path: Path) -> str | None:
        if not path.is_file():
            return None
        if known := digest_as_written(path):
            return known
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(digest, paths))
