"""The structure that every adapter format is read into."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch


@dataclass
class Update:
    """The change `scale * B @ A` of one module, with A (rank, in) and B (out, rank).

    The shapes are the same for embeddings and Conv1D, whose weights take the transpose.
    """

    A: torch.Tensor
    B: torch.Tensor
    scale: float
    embedding: bool = False
    bias: torch.Tensor | None = None  # `scale * bias` is added to the module's bias
    magnitude: torch.Tensor | None = None  # DoRA: each output's weight norm after the update
    experts: int = 0  # if fused: A is (rank, experts * in) and B is (experts * out, rank)


@dataclass
class Adapter:
    """Low-rank updates by module name, and tensors that replace the base's by parameter name.

    Names are the model's own: `model.layers.0.mlp.up_proj`, `model.norm.weight`. A replacement
    also reaches the weights tied to it, unless `config["modules_to_save"]` names its module.
    """

    updates: dict[str, Update] = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    # {layer: {token id: row}}. These rows replace the weight's before its update is added.
    # A tied LM head uses the embedding's rows, unless it has its own here.
    token_rows: dict[str, dict[int, torch.Tensor]] = field(default_factory=dict)
    # As in adapter_config.json: base_model_name_or_path, task_type, fan_in_fan_out, ...
    config: dict[str, Any] = field(default_factory=dict)
    # Entries of the config.json in its folder, for `model_config.changed_config`.
    model_config: dict[str, Any] = field(default_factory=dict)
    # Why this is not plain LoRA (such as another PEFT method), if so. `updates` is then empty.
    not_plain: str | None = None
    peft_folder: Path | None = None  # where PEFT itself can load it from
    is_amended: bool = False  # True if we corrected what we read, so PEFT would misread the folder
    folders: list[Path] = field(default_factory=list)  # where to look for its tokenizer and configs
