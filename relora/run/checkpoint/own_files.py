"""Which files in the output folder the run wrote. It deletes or replaces no others."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from relora.formats.run_folder import (
    CONFIG,
    EXPORT_RECORD,
    GENERATIONS,
    MANIFEST,
    METRICS,
    Checkpoint,
    Manifest,
    is_own_generations,
    numbered_checkpoints,
    open_checkpoint,
    unchanged_files,
)
from relora.util.errors import UserError
from relora.util.files import atomic_write
from relora.util.hub import read_json

_EXPORT_OPTIONS = ["export_dtype", "rounding", "adapter_rank"]
_BEST_OPTIONS = ["load_best_model_at_end", "metric_for_best_model", "early_stopping_patience"]


def options_as_text(options: dict[str, Any]) -> str:
    return yaml.safe_dump(options, sort_keys=False, allow_unicode=True)


def written_options(folder: Path) -> dict[str, Any] | None:
    """The options in config.yaml, or None unless the file is exactly as a run would write it."""
    with suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        text = (folder / CONFIG).read_text("utf-8")
        options = yaml.safe_load(text)
        is_complete = isinstance(options, dict) and {"relora_steps", "eval_only"} <= options.keys()
        if is_complete and options_as_text(options) == text:
            return options
    return None


def holds_own_metrics(folder: Path, checkpoint: Checkpoint | None) -> bool:
    """Whether metrics.jsonl is the checkpoint's copy followed only by lines that a run logs."""
    with suppress(OSError):
        saved = (checkpoint.folder / METRICS).read_bytes() if checkpoint else b""
        found = (folder / METRICS).read_bytes()
        *lines, last = found.removeprefix(saved).split(b"\n")
        is_metrics_line = re.compile(rb'\{"step": \d+, "').match
        if lines and not saved and b'"eval_loss"' not in lines[0]:  # a run begins by evaluating
            return False
        has_ending = b'{"step": '.startswith(last[:9])
        return found.startswith(saved) and all(map(is_metrics_line, lines)) and has_ending
    return False


def logs(folder: Path) -> list[Path]:
    """The files that grow with the run. Each checkpoint has a copy, from which a resume goes on."""
    return [folder / METRICS, *filter(is_own_generations, [folder / GENERATIONS])]


def own_checkpoints(folder: Path, run_id: str | None) -> list[Checkpoint]:
    """The checkpoints of `run_id` (by default the newest's), oldest first. No copies or links."""
    found = []
    for step, path in numbered_checkpoints(folder).items():
        with suppress(UserError):
            checkpoint = open_checkpoint(path, verify=False)
            if checkpoint.manifest.step == step and not path.is_symlink():
                found.append(checkpoint)
    return [c for c in found if c.manifest.run_id == (run_id or found[-1].manifest.run_id)]


def checkpoint_files(folder: Path) -> list[Path]:
    """The checkpoint's files that are unchanged. Weights are not hashed, since that is slow."""
    listed = read_json(folder / MANIFEST)["sha256"]
    weights = [folder / name for name in listed if name.endswith(".safetensors")]
    others = {name: digest for name, digest in listed.items() if folder / name not in weights}
    return [folder / MANIFEST, *filter(Path.is_file, weights), *unchanged_files(folder, others)]


def export_files(target: Path, moved_to: Path) -> list[Path]:
    """The unedited files of the export `target`, which has been moved to `moved_to`."""
    return unchanged_files(moved_to, _read_record(target.parent)["files"].get(target.name, {}))


def record_export(target: Path, files: dict[str, str | None]) -> None:
    recorded = _read_record(target.parent)["files"] | {target.name: files}
    atomic_write(target.parent / EXPORT_RECORD, json.dumps({"files": recorded}, indent=1))


def record_finish(folder: Path, manifest: Manifest) -> None:
    """Record that the exports are complete. `manifest` is that of the run's last step."""
    stopped_early = manifest.step < manifest.options["max_steps"]
    record = _read_record(folder) | {"made_from": _origin(manifest), "stopped_early": stopped_early}
    atomic_write(folder / EXPORT_RECORD, json.dumps(record, indent=1))


def is_finished(folder: Path, manifest: Manifest) -> bool:
    """Whether the run has no step left, and all its exports are there."""
    record = _read_record(folder)
    files = [folder / export / name for export, names in record["files"].items() for name in names]
    has_ended = manifest.step == manifest.options["max_steps"] or record.get("stopped_early", False)
    is_current = record.get("made_from") == _origin(manifest)
    return has_ended and is_current and all(map(Path.exists, files))


def _origin(manifest: Manifest) -> list[Any]:
    """What decides the exports. Unset `_BEST_OPTIONS` are left out, as format 3 had none."""
    options = manifest.options
    best = [f"{name}={options[name]}" for name in _BEST_OPTIONS if options[name] is not None]
    return [manifest.run_id, manifest.step, *(options[name] for name in _EXPORT_OPTIONS), *best]


def _read_record(folder: Path) -> dict[str, Any]:
    try:
        return {"files": {}} | read_json(folder / EXPORT_RECORD)
    except UserError:  # format 1 wrote no such file
        return {"files": {}}
