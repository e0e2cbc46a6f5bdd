"""What an export needs from the base model's files, but transformers drops on loading."""

import copy
import json
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class BaseFiles:
    config: dict[str, Any] = field(default_factory=dict)  # the original config.json
    as_loaded: dict[str, Any] = field(default_factory=dict)  # `written_config` just after loading
    stored_as: dict[str, str] = field(default_factory=dict)  # each tensor's name in the files
    # Tensors that the model does not load, such as a multi-token prediction head.
    unused: dict[str, torch.Tensor] = field(default_factory=dict)

    def config_of(self, model: Any) -> dict[str, Any]:
        """Return the original config.json with the changes made since loading.

        Keeping the original's form lets older tools still read it.
        """
        return _updated(copy.deepcopy(self.config), self.as_loaded, written_config(model))


def written_config(model: Any) -> dict[str, Any]:
    """Return the config as transformers saves it, without `dtype`, which depends on the files."""
    config = json.loads(model.config.to_json_string())
    return {key: value for key, value in config.items() if key != "dtype"}


def with_length(config: dict[str, Any], loaded: Any, length: int) -> dict[str, Any]:
    """Return `config` with a context length of at least `length`, and the same model outputs.

    With dynamic RoPE, the config is returned unchanged.
    """
    config, loaded = copy.deepcopy(config), loaded.get_text_config()
    text = config.get("text_config") or config
    key = loaded.attribute_map.get("max_position_embeddings", "max_position_embeddings")
    limit = text.get(key) or loaded.max_position_embeddings
    if limit >= length:
        return config
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    for part in (rope, *rope.values()):  # there may be one for each type of layer
        kind = part.get("rope_type", part.get("type")) if isinstance(part, dict) else None
        if kind == "dynamic":  # it scales beyond the stated length, so that must not change
            return config
        if kind in ("yarn", "longrope", "su", "llama3"):  # pin defaults that depend on the length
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
