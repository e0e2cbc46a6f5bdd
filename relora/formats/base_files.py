"""What a model's folder holds that transformers does not keep, and an export must."""

import copy
import json
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class BaseFiles:
    config: dict[str, Any] = field(default_factory=dict)  # as its file has it
    as_loaded: dict[str, Any] = field(default_factory=dict)  # as transformers would write that
    stored_as: dict[str, str] = field(default_factory=dict)  # each tensor's name in the files
    unused: dict[str, torch.Tensor] = field(default_factory=dict)  # such as multi-token prediction

    def config_of(self, model: Any) -> dict[str, Any]:
        """The original with what has changed since, which older readers still understand."""
        return _updated(copy.deepcopy(self.config), self.as_loaded, written_config(model))


def written_config(model: Any) -> dict[str, Any]:
    """Less the type, which is that of the files and not of the model in memory."""
    config = json.loads(model.config.to_json_string())
    return {key: value for key, value in config.items() if key != "dtype"}


def with_length(config: dict[str, Any], loaded: Any, length: int) -> dict[str, Any]:
    """A config.json that states `length` positions, and whose model computes what `loaded` does."""
    config, loaded = copy.deepcopy(config), loaded.get_text_config()
    text = config.get("text_config") or config
    key = loaded.attribute_map.get("max_position_embeddings", "max_position_embeddings")
    limit = text.get(key) or loaded.max_position_embeddings
    if limit >= length:
        return config
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    for part in (rope, *rope.values()):  # there may be one for each type of layer
        kind = part.get("rope_type", part.get("type")) if isinstance(part, dict) else None
        if kind == "dynamic":  # it stretches by itself, from the stated length on
            return config
        if kind in ("yarn", "longrope", "su", "llama3"):  # their defaults follow the stated length
            original = getattr(loaded, "original_max_position_embeddings", None)
            original = original or part.setdefault("original_max_position_embeddings", limit)
            part["factor"] = part.get("factor") or limit / original
    text[key] = length
    return config


def _updated(config: dict, before: dict, after: dict) -> dict:
    for key, value in after.items():
        if key in before and before[key] == value:
            continue
        is_nested = all(isinstance(part.get(key), dict) for part in (config, after))
        config[key] = _updated(config[key], before.get(key) or {}, value) if is_nested else value
    return config
