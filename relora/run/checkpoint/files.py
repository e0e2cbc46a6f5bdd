"""Writing and reading the named tensors and the JSON files of a checkpoint."""

import json
from pathlib import Path
from typing import Any

import torch

from relora.formats.weight_files import map_file
from relora.optimizers.unsharded import OnOneRank
from relora.run.checkpoint.write_weights import write_tensors
from relora.sharded import whole


def write_json(folder: Path | None, name: str, content: object) -> None:
    if folder:
        (folder / name).write_text(json.dumps(content) + "\n", encoding="utf-8")


def write_named(folder: Path | None, tensors: dict[str, Any], stem: str) -> None:
    specs = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
    values = (t.fetch() if isinstance(t, OnOneRank) else whole(t) for t in tensors.values())
    write_tensors(folder, specs, values, stem)


def read_named(folder: Path, stem: str) -> dict[str, torch.Tensor]:
    shards = map(map_file, sorted(folder.glob(f"{stem}*.safetensors")))
    return {name: tensor for shard in shards for name, tensor in shard.items()}
