"""The config.json in an adapter's folder, which holds the model's settings as it was trained."""

import copy
import re
from pathlib import Path
from typing import Any

from relora.util.errors import UserError
from relora.util.hub import read_json

TRAINED_CONFIG = "base_model_config.json"
# Ignored keys: they say how the model was loaded or trained, or follow from the adapter's tensors.
_IGNORED_KEYS = re.compile(
    r"_.*|.*(version|path|dtype|drop|dropout|dropout_prob|dropout_rate|loss_coef)|output_.*|"
    r"(quantization|compression)_config|quantization|architectures|auto_map|model_type|use_cache|"
    r"return_dict|gradient_checkpointing|pretraining_tp|init.*|vocab_size.*|tie_word_embeddings"
)
# These keys are applied even if the base's config.json does not have them.
_SETTINGS = re.compile(
    r"rope_.*|.*rotary_.*|.*max_position_embeddings|.*sliding_window.*|max_window_layers|"
    r"attention_chunk_size|layer_types|id2label|label2id|problem_type|(bos|eos|pad)_token_id|"
    r".*softcapping|.*norm_eps.*|hidden_act.*|num_experts_per_tok"
)
_SHAPES = re.compile(r".*_(size|dim|heads|layers|experts|bias)|n_(embd|layer|head|inner)|d_.*")


def trained_config_path(folder: Path) -> Path | None:
    """Return the folder's model config: our base_model_config.json, or else a config.json."""
    return next(filter(Path.is_file, [folder / TRAINED_CONFIG, folder / "config.json"]), None)


def read_trained_config(folder: Path) -> dict[str, Any]:
    """Return the entries of the folder's model config that may affect predictions."""
    path = trained_config_path(folder)
    return _relevant_entries(read_json(path)) if path else {}


def changed_config(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a base's config with the `changes` from `read_trained_config` applied."""
    config = copy.deepcopy(config)
    if not changes:
        return config
    _apply(config, changes)
    # If only one of the two has a nested text_config, match it with the other's top level.
    nested = [isinstance(part.get("text_config"), dict) for part in (config, changes)]
    if nested == [True, False]:
        _apply(config["text_config"], changes)
    elif nested == [False, True]:
        _apply(config, changes["text_config"])
    return config


def _relevant_entries(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _relevant_entries(value) if _is_sub_config(key, value) else value
        for key, value in config.items()
        if not _IGNORED_KEYS.fullmatch(key)
    }


def _is_sub_config(key: str, value: Any) -> bool:
    return key.endswith("_config") and isinstance(value, dict)


def _apply(config: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in (changes | _rope_in_both_forms(config, changes)).items():
        current = config.get(key)
        if value == current or (value is None and key.endswith("_token_id")):
            continue
        if _is_sub_config(key, value) and _is_sub_config(key, current):
            _apply(config[key], value)
        elif _SETTINGS.fullmatch(key):
            config[key] = value
        elif _SHAPES.fullmatch(key):
            if None not in (value, current):  # None means that the size is derived from others
                raise UserError(
                    f"the config.json beside the adapter has {key}: {value}, and the base has "
                    f"{current}. Pass the base that the adapter was trained on."
                )
        elif key in config:
            config[key] = value


def _rope_in_both_forms(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return the RoPE changes in the base's own form, whose old values would win otherwise.

    transformers 5 has `rope_parameters` for the earlier `rope_theta` and `rope_scaling`.
    """
    unscaled = {"rope_theta", "partial_rotary_factor"}
    if new := changes.get("rope_parameters"):
        if not config.keys() & {"rope_theta", "rope_scaling"}:
            return {}
        rope = new.get("full_attention", new)  # some models have one for each kind of layer
        is_scaled = rope.keys() - unscaled - {"rope_type"}
        theta = rope.get("rope_theta", config.get("rope_theta"))
        return {"rope_theta": theta, "rope_scaling": rope if is_scaled else None}
    if not (parameters := copy.deepcopy(config.get("rope_parameters"))):
        return {}
    rope = parameters.get("full_attention", parameters)
    if changes.get("rope_theta"):
        rope["rope_theta"] = changes["rope_theta"]
    if "rope_scaling" not in changes:
        return {"rope_parameters": parameters}
    for key in rope.keys() - unscaled:
        del rope[key]
    scaling = changes["rope_scaling"] or {}
    rope |= {"rope_type": scaling.get("type", "default")} | scaling
    return {"rope_parameters": parameters, "rope_scaling": rope if scaling else None}
