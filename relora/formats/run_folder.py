"""The files of a run's folder, and each checkpoint's manifest with its checksums.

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
    read_json,
)

FORMAT_VERSION = 4
MANIFEST = "checkpoint.json"
WARM_START = "warm_start"
CONFIG, METRICS, GENERATIONS = "config.yaml", "metrics.jsonl", "generations.jsonl"
EXPORTS = ("final", "adapter", "ema")
# This file records each export's checksums, and what the last complete exports were made from.
EXPORT_RECORD = ".relora-exports.json"
DENSE_BASE = "base"
# This file is in each checkpoint and the run's folder, but not in exports, which get published.
TRAINED_RECORDS = "trained_records.npz"
_GENERATION = re.compile(rb'\{"step": \d+, "prompt": .*, "correct": \w+, "stopped": \w+\}\r?\n')


class DamagedCheckpoint(UserError):
    """A checkpoint with a file that is missing or has changed since it was saved."""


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
    first_format: int = FORMAT_VERSION  # the format of the release that started the run
    changes: list[str] = field(default_factory=list)  # the rates and lengths that resumes changed
    # For each resume into a new folder: the old folder, its run_id and the step that was resumed.
    earlier_folders: list[tuple[str, str, int]] = field(default_factory=list)
    is_streamed: bool | None = None  # whether the data is; None up to format 3
    # One process's share of a step when the run began, by which --optim stateless chooses its rule.
    tokens_per_process: int | None = None  # None up to format 3


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest
    format_version: int = FORMAT_VERSION


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write checkpoint.json. Call this last, since it records every other file's checksum."""
    content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    content["sha256"] = checksums(folder)
    content["checksum"] = json_digest(content)
    (folder / MANIFEST).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def checksums(folder: Path) -> dict[str, str | None]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    names = [path.relative_to(folder).as_posix() for path in paths]
    return dict(zip(names, file_digests(paths), strict=True))


def unchanged_files(folder: Path, recorded: dict[str, str]) -> list[Path]:
    """Return the files that still match their `recorded` checksums."""
    found = zip(recorded, file_digests(folder / name for name in recorded), strict=True)
    return [folder / name for name, digest in found if digest == recorded[name]]


def open_checkpoint(folder: Path, verify: bool = True) -> Checkpoint:
    """Read a checkpoint's manifest. With `verify`, also compare every file with its checksum."""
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
    if content.pop("checksum", None) != json_digest(content):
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
    """Return the run's checkpoint-N folders by step, oldest first."""
    matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in run.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), run / match[0]) for match in matches if match))


def newest_intact_checkpoint(run: Path) -> Checkpoint | None:
    candidates = list(numbered_checkpoints(run).items())
    if (run / WARM_START).is_dir():
        try:
            warm_start = open_checkpoint(run / WARM_START, verify=False)
            candidates.append((warm_start.manifest.step, warm_start.folder))
        except DamagedCheckpoint as error:
            warn(f"{error} Skipping it.")
    for step, folder in sorted(candidates, key=lambda candidate: -candidate[0]):
        try:
            checkpoint = open_checkpoint(folder)
            if checkpoint.manifest.step == step:
                return checkpoint
            warn(f"{folder} is a copy of step {checkpoint.manifest.step}. Skipping it.")
        except DamagedCheckpoint as error:
            warn(f"{error} Skipping it.")
    return None


def manifest_to_resume(run: str | None, resume: str | None) -> Manifest | None:
    """Return the manifest that --resume_from_checkpoint selects, if any. No weights are read."""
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
    """Whether `path` is one of the files or folders that a run writes into its output folder."""
    names = [METRICS, TRAINED_RECORDS, WARM_START, *EXPORTS, "wandb", "tensorboard"]
    is_named_so = path.name in names or re.search(r"(checkpoint|superseded)-\d+$", path.name)
    return bool(is_named_so or is_own_generations(path)) and is_run_folder(path.parent)


def is_own_generations(path: Path) -> bool:
    """Whether a run wrote this generations.jsonl. Users give their own data that name too."""
    with suppress(OSError):
        if path.name == GENERATIONS:
            with path.open("rb") as file:
                return bool(_GENERATION.fullmatch(file.readline()))
    return False


def json_digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def file_digests(paths: Iterable[Path]) -> list[str | None]:
    def digest(path: Path) -> str | None:
        if not path.is_file():
            return None
        if known := digest_as_written(path):
            return known
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(digest, paths))
