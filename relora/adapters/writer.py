"""The weights and the config of a plain model, as the trainer and the merge both write them."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from relora.adapters.stream import Change, Totals, merged_blocks
from relora.hub import QUANTIZATION_KEYS
from relora.shards import MAX_SHARD_SIZE, Specs, write_shards


def write_plain_model(
    folder: Path,
    config: dict[str, Any],
    specs: Specs,
    tensors: Iterable[tuple[str, torch.Tensor, list[Change]]],
    rounding: str,
    max_shard_size: int = MAX_SHARD_SIZE,
) -> Totals:
    """`tensors` has the stored name, the starting value and the changes of each of `specs`."""
    totals, tasks = Totals(), ((*task, specs[task[0]][0]) for task in tensors)
    folder.mkdir(exist_ok=True)
    write_shards(folder, specs, merged_blocks(tasks, totals, rounding), max_shard_size)
    (folder / "config.json").write_text(json.dumps(_unquantized(config), indent=2) + "\n")
    return totals


def set_dtype(config: dict[str, Any], dtype: torch.dtype) -> None:
    """Under whichever of its two names the config and its parts have it."""
    if "torch_dtype" not in config:
        config["dtype"] = None
    for part in (part for part in (config, *config.values()) if isinstance(part, dict)):
        for key in part.keys() & {"dtype", "torch_dtype"}:
            part[key] = str(dtype).removeprefix("torch.")


def _unquantized(config: dict[str, Any]) -> dict[str, Any]:
    """The weights are plain, also where the config came from a quantized model."""
    return {
        key: _unquantized(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in QUANTIZATION_KEYS
    }
