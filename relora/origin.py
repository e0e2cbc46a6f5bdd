"""What a model's folder holds that transformers does not keep, and an export must."""

import copy
import json
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Origin:
    config: dict[str, Any] = field(default_factory=dict)  # as its file has it
    as_loaded: dict[str, Any] = field(default_factory=dict)  # as transformers would write that
    stored_as: dict[str, str] = field(default_factory=dict)  # each tensor's name in the files
    unused: dict[str, torch.Tensor] = field(default_factory=dict)  # such as multi-token prediction

    def config_of(self, model: Any) -> dict[str, Any]:
        """The original with what has changed since, which older readers still understand."""
        return _updated(copy.deepcopy(self.config), self.as_loaded, written_config(model))


def origin_of(model: Any) -> Origin:
    return getattr(model, "origin", None) or Origin()


def written_config(model: Any) -> dict[str, Any]:
    """Less the type, which is that of the files and not of the model in memory."""
    config = json.loads(model.config.to_json_string())
    return {key: value for key, value in config.items() if key != "dtype"}


def _updated(config: dict, before: dict, after: dict) -> dict:
    for key, value in after.items():
        if key in before and before[key] == value:
            continue
        is_nested = all(isinstance(part.get(key), dict) for part in (config, after))
        config[key] = _updated(config[key], before.get(key) or {}, value) if is_nested else value
    return config
