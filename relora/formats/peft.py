"""PEFT's adapter folders, read and written without importing PEFT."""

import json
import math
import re
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from relora.formats.adapter import Adapter, Update
from relora.formats.model_config import read_trained_config
from relora.formats.run_folder import MANIFEST
from relora.formats.weight_files import explain_damage, has_nan, map_file, map_weights, write_shards
from relora.util.errors import UserError
from relora.util.hub import TRAINED_IN_FULL, holds_model, is_model_file, read_json
from relora.util.terminal import say

_PREFIX = "base_model.model."
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.)")
# torch.compile, activation checkpointing and FSDP 1 put these into the names of what they wrap.
# A config may have them in a regex, with the dot escaped.
_TORCH_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\\*\.")
_PARTS = {
    "lora_A.weight": "A",
    "lora_B.weight": "B",
    "lora_B.bias": "bias",
    "lora_embedding_A": "A",
    "lora_embedding_B": "B",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
# Options that we implement or that only affect training. PEFT keeps adding LoRA variants, so any
# other option that is set is treated as a variant.
_PLAIN_OPTIONS = re.compile(
    "r|bias|revision|auto_mapping|base_model_name_or_path|inference_mode|fan_in_fan_out|"
    "init_lora_weights|ensure_weight_tying|megatron_core|qalora_group_size|eva_config|"
    "trainable_token_indices|runtime_config|merge_weights|"
    "use_(rslora|dora)|lora_(alpha|bias|dropout|dtype)|lorap_.*|"
    "(peft|task|swift)_type|peft_version|(rank|alpha|layers)_pattern|layers_to_transform|"
    "target_(modules|parameters)|exclude_modules|modules_to_save|(target_)?modules_to_tie|"
    "lr_ratio|model_key_mapping"  # ms-swift 1's LoRA+, and its names for a model's layers
)
_OTHER_WEIGHTS = re.compile(
    r"(?!adapter_|optimizer|scheduler|scaler|rng_state|random_states|sampler|training_args|"
    r"recipe_state|pytorch_model_fsdp|\.).*\.(bin|safetensors|pt|pth|ckpt)"
)
_TYPES: dict[str, Any] = {"base_model_name_or_path": str, "task_type": str, "auto_mapping": dict}
_TYPES |= dict.fromkeys(["use_rslora", "use_dora", "lora_bias", "fan_in_fan_out"], bool)
_TYPES |= dict.fromkeys(["modules_to_save", "target_parameters"], list)
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


def read_peft(folder: Path, mapped: bool = False) -> Adapter:
    """Read an adapter folder. With `mapped`, its tensors are read-only views of the file."""
    path = folder / "adapter_config.json"
    config, tensors = read_json(path), map_weights(folder, "adapter")
    hides_dora = "use_dora" not in config and any("lora_magnitude" in key for key in tensors)
    if hides_dora:  # as torchtune writes it
        config["use_dora"] = True
    others = _other_weights(folder)
    with explain_damage(path):
        for file in others:
            if file.name not in TRAINED_IN_FULL or _not_plain(config):
                raise UserError(
                    f"{file} may hold trained weights, but cannot be applied with the adapter. "
                    "If the model does not need it, move it out of that folder."
                )
            tensors |= map_file(file)
            say(f"also loading the fully trained weights in {file}")
        if not mapped:
            tensors = {key: tensor.clone() for key, tensor in tensors.items()}
        adapter = from_peft_keys(config, tensors)
    return replace(
        adapter,
        peft_folder=folder,
        folders=[folder],
        model_config=read_trained_config(folder),
        is_amended=hides_dora or bool(others),
    )


def _other_weights(folder: Path) -> list[Path]:
    """Return the weight files that are not the adapter, a complete model, or a trainer's state."""
    if (folder / MANIFEST).is_file():
        return []
    found = [path for path in sorted(folder.iterdir()) if _OTHER_WEIGHTS.fullmatch(path.name)]
    return [path for path in found if not (is_model_file(path.name) and holds_model(folder))]


def from_peft_keys(config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Adapter:
    config, tensors = _with_plain_names(config, tensors)
    _check_types(config)
    adapter = Adapter(config=config, not_plain=_not_plain(config))
    parts: dict[str, dict[str, Any]] = defaultdict(dict)
    embeddings = set()
    for key, tensor in tensors.items():
        module, _, part = key.removeprefix(_PREFIX).partition(".lora_")
        if key.endswith(_TOKEN_ROWS):
            layer = module.removesuffix(_TOKEN_ROWS)
            adapter.token_rows[layer] = _rows_by_token(config, layer, tensor)
        elif part and not adapter.not_plain:
            role = _PARTS.get("lora_" + part.replace(".default", ""))
            if role is None or role in parts[module]:
                raise UserError(f"the adapter's tensor {key} is not a LoRA parameter. Check it.")
            parts[module][role] = tensor
            if "embedding" in part:
                embeddings.add(module)
        elif ".original_module." not in key:  # the frozen module that a trained copy replaces
            adapter.tensors[_WRAPPERS.sub("", key).removeprefix(_PREFIX)] = tensor

    if config.get("trainable_token_indices") and not adapter.token_rows:
        raise UserError("the adapter lacks the rows of its trainable_token_indices. Save it again.")
    options = {"magnitude": "use_dora", "bias": "lora_bias"}
    needed = {"A", "B", *(role for role, option in options.items() if config.get(option))}
    for module, found in parts.items():
        if odd := needed ^ found.keys():
            state = "lacks its" if min(odd) in needed else "has an unexpected"
            raise UserError(f"the adapter's {module} {state} LoRA {min(odd)}. Save it again.")
        rank, scale = rank_and_scale(config, module)
        # The rank of fused experts is checked later, when their number is known from the model.
        if len(found["A"]) != rank and not config.get("target_parameters"):
            raise UserError(
                f"{module} has rank {len(found['A'])}, but adapter_config.json gives it {rank}, "
                "so its scale is unknown. Use the config that was saved with these weights."
            )
        adapter.updates[module] = Update(scale=scale, embedding=module in embeddings, **found)
    return adapter


def readable_by_peft(folder: Path, scratch: Path) -> Path:
    """Return `folder`, or a copy in `scratch` without wrapper names such as `_orig_mod`."""
    config, tensors = read_json(folder / "adapter_config.json"), map_weights(folder, "adapter")
    plain_config, plain_tensors = _with_plain_names(config, tensors)
    if plain_config == config and plain_tensors.keys() == tensors.keys():
        return folder
    (scratch / "adapter_config.json").write_text(json.dumps(plain_config))
    write_adapter_weights(plain_tensors, scratch)
    return scratch


def _with_plain_names(
    config: dict[str, Any], tensors: dict[str, torch.Tensor]
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    renamed = {_TORCH_WRAPPERS.sub("", key): tensor for key, tensor in tensors.items()}
    if len(renamed) < len(tensors):
        raise UserError(
            "the adapter has a tensor twice, with and without a wrapper such as _orig_mod in its "
            "name. Save it again."
        )
    return json.loads(_TORCH_WRAPPERS.sub("", json.dumps(config))), renamed


def _rows_by_token(
    config: dict[str, Any], layer: str, rows: torch.Tensor
) -> dict[int, torch.Tensor]:
    ids = config.get("trainable_token_indices") or []
    if isinstance(ids, dict):  # a tied head may be saved without being named
        ids = ids[next((name for name in ids if layer.endswith(name)), next(iter(ids)))]
    if (
        not ids
        or len(ids) != len(rows)
        or not all(type(token) is int and token >= 0 for token in ids)
    ):
        raise UserError(
            f"the adapter's trainable_token_indices do not fit its rows of {layer}. "
            "Use the config that was saved with these weights."
        )
    return dict(zip(ids, rows, strict=True))


def rank_and_scale(config: dict[str, Any], name: str) -> tuple[int, float]:
    def look_up(patterns: str, default: str) -> Any:
        for pattern, value in (config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return value
        return config[default]

    rank, alpha = look_up("rank_pattern", "r"), look_up("alpha_pattern", "lora_alpha")
    return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def write_peft(adapter: Adapter, folder: Path) -> None:
    """Write a plain adapter into an existing folder, with its factors in fp32.

    Targets, ranks and scales come from the updates, and other options from `adapter.config`. A
    module's fused expert tensors must be in the model's order.
    """
    if adapter.not_plain or adapter.config.get("target_parameters"):
        raise ValueError("only LoRA on whole modules can be written")
    text = json.dumps(_peft_config(adapter), indent=2, default=sorted)
    (folder / "adapter_config.json").write_text(text + "\n")
    write_adapter_weights({_PREFIX + key: t for key, t in _peft_tensors(adapter).items()}, folder)


def write_adapter_weights(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    """Write adapter_model.safetensors from tensors that already have PEFT's names."""
    if broken := [key for key, tensor in tensors.items() if has_nan(tensor)]:
        raise UserError(
            f"{broken[0]} holds NaN, so the adapter is not written. Use intact weights."
        )
    specs = {key: (tensor.dtype, tuple(tensor.shape)) for key, tensor in tensors.items()}
    blocks = (tensor.cpu() for tensor in tensors.values())
    write_shards(folder, specs, blocks, sys.maxsize, "adapter_model")  # PEFT reads no shards


def _peft_tensors(adapter: Adapter) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    # PEFT wraps a module once for its own LoRA, and once for each of its fused expert tensors. The
    # first wrapper is the innermost, and each one around it adds `.base_layer` to its keys.
    owners = [n.rpartition(".")[0] if u.experts else n for n, u in adapter.updates.items()]
    for number, update in enumerate(adapter.updates.values()):
        a, b = update.A, update.B
        if update.experts:
            a = a.unflatten(1, (update.experts, -1)).transpose(0, 1).flatten(0, 1)
            b = b.unflatten(0, (update.experts, -1)).permute(1, 2, 0).flatten(1)
        key = owners[number] + ".base_layer" * owners[number + 1 :].count(owners[number])
        factor = "lora_embedding_{}" if update.embedding else "lora_{}.weight"
        extras = {"lora_B.bias": update.bias, "lora_magnitude_vector": update.magnitude}
        parts = {factor.format("A"): a, factor.format("B"): b, **extras}
        tensors |= {f"{key}.{part}": t.float() for part, t in parts.items() if t is not None}
    for name, tensor in adapter.tensors.items():
        module, _, leaf = name.rpartition(".")
        inside = ".base_layer" * owners.count(module)
        if module in adapter.token_rows:
            inside = ".token_adapter.base_layer"
        tensors[f"{module}{inside}.{leaf}".removeprefix(".")] = tensor
    for layer, rows in adapter.token_rows.items():
        tensors[layer + _TOKEN_ROWS] = torch.stack(list(rows.values()))
    return tensors


def _peft_config(adapter: Adapter) -> dict[str, Any]:
    ranks, alphas = {}, {}
    for module, update in adapter.updates.items():
        pattern = f"^{re.escape(module)}"
        ranks[pattern] = len(update.A)
        alpha = update.scale * len(update.A)
        alphas[pattern] = int(alpha) if alpha % 1 == 0 else alpha
    # Servers size buffers by r.
    rank, alpha = max(zip(ranks.values(), alphas.values(), strict=True))
    config = {key: value for key, value in adapter.config.items() if not key.startswith("layers_")}
    config.pop("init_lora_weights", None)  # PEFT reruns the init on load, which may reject the rank
    config |= {
        "peft_type": "LORA",
        "target_modules": [name for name, update in adapter.updates.items() if not update.experts],
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {pattern: value for pattern, value in ranks.items() if value != rank},
        "alpha_pattern": {pattern: value for pattern, value in alphas.items() if value != alpha},
        "use_rslora": False,
        "use_dora": any(update.magnitude is not None for update in adapter.updates.values()),
        "lora_bias": any(update.bias is not None for update in adapter.updates.values()),
    }
    if stacks := [name for name, update in adapter.updates.items() if update.experts]:
        config |= {"target_parameters": stacks, "lora_dropout": 0.0}
    if token_ids := {layer: list(rows) for layer, rows in adapter.token_rows.items()}:
        config["trainable_token_indices"] = token_ids
    return config


def _check_types(config: dict[str, Any]) -> None:
    """Refuse values of the wrong type: a hand-edited string `"false"` would count as true."""
    wrong = [key for key, kind in _TYPES.items() if not isinstance(config.get(key), kind | None)]
    if not re.fullmatch("[A-Z0-9_]+", config.get("peft_type") or ""):
        wrong.append("peft_type")
    elif config["peft_type"] == "LORA":
        wrong += [key for key in ("r", "lora_alpha") if type(config.get(key)) not in (int, float)]
    for key in ("modules_to_save", "target_parameters"):
        if key not in wrong and not all(isinstance(name, str) for name in config.get(key) or ()):
            wrong.append(key)
    if wrong:
        value = json.dumps(config.get(wrong[0]))
        raise UserError(f"adapter_config.json has {wrong[0]}: {value}. Correct it.")


def init_changes_base(config: dict[str, Any]) -> bool:
    init = config.get("init_lora_weights")
    return config.get("peft_type") == "LORA" and init not in _INITS_THAT_KEEP_THE_BASE


def _not_plain(config: dict[str, Any]) -> str | None:
    if config["peft_type"] != "LORA":
        return f"the tuner {config['peft_type']}"
    if init_changes_base(config):
        return f"the init {config['init_lora_weights']}"
    variants = (key for key, value in config.items() if value and not _PLAIN_OPTIONS.fullmatch(key))
    return next((f"the option {key}" for key in variants), None)
