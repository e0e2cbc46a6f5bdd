"""What a checkpoint's manifest says, whether the checkpoint is whole, and which weights it means.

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

from relora.digests import digest_as_written
from relora.errors import UserError, warn
from relora.hub import at_revision, holds_weights, model_folder, read_json, weight_files

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
WARM_START = "warm_start"
CONFIG, METRICS = "config.yaml", "metrics.jsonl"
EXPORTS = ("final", "adapter", "ema")
DENSE_BASE = "base"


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
    eval_loss: float | None = None
    nonfinite_steps: int = 0
    scaler: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest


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
    expected = content["sha256"] if verify else {}
    found = _file_digests(folder / name for name in expected)
    for name, digest in zip(expected, found, strict=True):
        if digest != expected[name]:
            fault = "has changed since it was saved" if digest else "is missing"
            raise DamagedCheckpoint(f"{folder} is damaged: {name} {fault}.")
    del content["format_version"], content["sha256"]
    return Checkpoint(folder, Manifest(**content))


def numbered_checkpoints(run: Path) -> dict[int, Path]:
    """Oldest first."""
    matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in run.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), run / match[0]) for match in matches if match))


def newest_whole_checkpoint(run: Path) -> Checkpoint | None:
    candidates = list(numbered_checkpoints(run).items())
    if (run / WARM_START).is_dir():
        try:
            warm_start = open_checkpoint(run / WARM_START, verify=False)
            candidates.append((warm_start.manifest.step, warm_start.folder))
        except DamagedCheckpoint as error:
            warn(f"{error} Passing over it.")
    for step, folder in sorted(candidates, key=lambda candidate: -candidate[0]):
        try:
            if (checkpoint := open_checkpoint(folder)).manifest.step == step:
                return checkpoint
            warn(f"{folder} is a copy of step {checkpoint.manifest.step}. Passing over it.")
        except DamagedCheckpoint as error:
            warn(f"{error} Passing over it.")
    return None


def options_to_resume(run: str | None, resume: str | None) -> dict[str, Any]:
    """Those of the checkpoint that these two flags lead to, if any. Its weights are not read."""
    folder = Path(str(run if resume == "auto" else resume)).expanduser()
    places = [folder, *reversed(numbered_checkpoints(folder).values()), folder / WARM_START]
    for place in places if resume else ():
        with suppress(UserError):
            return open_checkpoint(place, verify=False).manifest.options
    return {}


def is_run_folder(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and (folder / METRICS).is_file()


def is_run_output(path: Path) -> bool:
    """Whether this is one of the entries that a run makes in its folder."""
    names = [METRICS, WARM_START, *EXPORTS, "wandb", "tensorboard"]
    is_named_so = path.name in names or re.search(r"(checkpoint|superseded)-\d+$", path.name)
    return bool(is_named_so) and is_run_folder(path.parent)


def find_model(name: str) -> SavedModel:
    """The weights that a model, an adapter, a checkpoint or a run folder stands for."""
    folder = model_folder(name, weights=False)
    if is_run_folder(folder):
        if checkpoint := newest_whole_checkpoint(folder):
            return checkpoint_model(checkpoint)
        if not (folder / "final").is_dir():
            raise UserError(f"the run in {folder} has no whole checkpoint and no final/ yet.")
        return find_model(str(folder / "final"))
    if (folder / MANIFEST).is_file():
        return checkpoint_model(open_checkpoint(folder))
    has_adapter = (folder / "adapter_config.json").is_file()
    if has_adapter and not holds_weights(model_folder(name), ("model", "pytorch_model")):
        config = read_json(folder / "adapter_config.json")
        if not (base := config.get("base_model_name_or_path")):
            raise UserError(f"{folder}/adapter_config.json has no base_model_name_or_path. Add it.")
        return SavedModel(
            find_model(at_revision(base, config.get("revision"))).base, model_folder(name)
        )
    return SavedModel(str(folder.resolve()) if Path(name).expanduser().is_dir() else name)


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
