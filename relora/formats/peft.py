"""PEFT's adapter folders, read and written without importing PEFT."""

import json
import math
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from relora.formats.adapter import Adapter, Update
from relora.formats.model_config import read_beside
from relora.formats.run_folder import MANIFEST
from relora.formats.weight_files import explain_damage, map_file, map_weights, write_shards
from relora.util.errors import UserError
from relora.util.hub import TRAINED_IN_FULL, holds_model, is_model_file, read_json
from relora.util.terminal import say

_PREFIX = "base_model.model."
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_PARTS = {
    "lora_A.weight": "A",
    "lora_B.weight": "B",
    "lora_B.bias": "bias",
    "lora_embedding_A": "A",
    "lora_embedding_B": "B",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
# Options that are honoured here or that only shape training. PEFT keeps adding variants, so any
# other option that is set counts as one.
_PLAIN_OPTIONS = re.compile(
    "r|bias|revision|auto_mapping|base_model_name_or_path|inference_mode|fan_in_fan_out|"
    "init_lora_weights|ensure_weight_tying|megatron_core|qalora_group_size|eva_config|"
    "runtime_config|merge_weights|use_(rslora|dora)|lora_(alpha|bias|dropout|dtype)|lorap_.*|"
    "(peft|task|swift)_type|peft_version|(rank|alpha|layers)_pattern|layers_to_transform|"
    "target_(modules|parameters)|exclude_modules|modules_to_save|(target_)?modules_to_tie|"
    "trainable_token_indices|"
    "lr_ratio|model_key_mapping"  # ms-swift 1's LoRA+, and its names for a model's layers
)
_OTHER_WEIGHTS = re.compile(
    r"(?!adapter_|optimizer|scheduler|scaler|rng_state|random_states|sampler|training_args|"
    r"recipe_state|pytorch_model_fsdp|\.).*\.(bin|safetensors|pt|pth|ckpt)"
)
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


def read_peft(folder: Path, mapped: bool = False) -> Adapter:
    """Read an adapter folder. With `mapped`, its tensors are read-only views of the file."""
    path = folder / "adapter_config.json"
    config, tensors = read_json(path), map_weights(folder, "adapter")
    hides_dora = "use_dora" not in config and any("lora_magnitude" in key for key in tensors)
    config |= {"use_dora": True} if hides_dora else {}  # as torchtune writes it
    others = _other_weights(folder)
    with explain_damage(path):
        _check_types(config)
        trained = [p for p in others if p.name in TRAINED_IN_FULL and not _not_plain(config)]
        for file in trained:
            tensors |= map_file(file)
            say(f"taking the fully trained weights in {file} too")
        adapter = from_peft_keys(
            config, {key: tensor if mapped else tensor.clone() for key, tensor in tensors.items()}
        )
    adapter.peft_folder, adapter.companions = folder, [folder]
    adapter.model_config = read_beside(folder)
    adapter.is_amended = hides_dora or bool(trained)
    if unread := [file for file in others if file not in trained]:
        raise UserError(
            f"{unread[0]} may hold trained weights, but cannot be applied with the adapter. "
            "If the model does not need it, move it out of that folder."
        )
    return adapter


def _other_weights(folder: Path) -> list[Path]:
    """Not so a whole model beside the adapter, nor the training state in a checkpoint of ours."""
    if (folder / MANIFEST).is_file():
        return []
    found = [path for path in sorted(folder.iterdir()) if _OTHER_WEIGHTS.fullmatch(path.name)]
    return [path for path in found if not (is_model_file(path.name) and holds_model(folder))]


def from_peft_keys(config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Adapter:
    _check_types(config)
    adapter = Adapter(config=config, not_plain=_not_plain(config))
    parts: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, tensor in tensors.items():
        module, _, part = key.removeprefix(_PREFIX).partition(".lora_")
        if key.endswith(_TOKEN_ROWS):
            layer = module.removesuffix(_TOKEN_ROWS)
            adapter.token_rows[layer] = _rows_by_token(config, layer, tensor)
            continue
        if not part or adapter.not_plain:
            # Beside a trained module, PEFT may save it again and the frozen one that it replaces.
            name = re.sub(
                r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.)", "", key
            )
            if ".original_module." not in key:
                adapter.tensors[name.removeprefix(_PREFIX)] = tensor
            continue
        role = _PARTS.get("lora_" + part.replace(".default", ""))
        if role is None or role in parts[module]:
            raise UserError(f"the adapter's tensor {key} is no part of a LoRA layer. Check it.")
        parts[module] |= {role: tensor} | ({"embedding": True} if "embedding" in part else {})

    if config.get("trainable_token_indices") and not adapter.token_rows:
        raise UserError("the adapter lacks the rows of its trainable_token_indices. Save it again.")
    for module, found in parts.items():
        needed = {"A", "B", "magnitude"} if config.get("use_dora") else {"A", "B"}
        needed |= {"bias"} if config.get("lora_bias") else set()
        if odd := needed ^ (found.keys() - {"embedding"}):
            state = "lacks its" if min(odd) in needed else "has, against its config, a"
            raise UserError(f"the adapter's {module} {state} LoRA {min(odd)}. Save it again.")
        rank, scale = rank_and_scale(config, module)
        # The rank of stacked experts is checked once the model has told their number.
        if len(found["A"]) != rank and not config.get("target_parameters"):
            raise UserError(
                f"{module} has rank {len(found['A'])}, but adapter_config.json gives it {rank}, "
                "so its scale is unknown. Use the config that was saved with these weights."
            )
        adapter.updates[module] = Update(scale=scale, **found)
    return adapter


def _rows_by_token(
    config: dict[str, Any], layer: str, rows: torch.Tensor
) -> dict[int, torch.Tensor]:
    ids = config.get("trainable_token_indices") or []
    if isinstance(ids, dict):  # a tied head may be saved without being named
        ids = ids[next((name for name in ids if layer.endswith(name)), next(iter(ids)))]
    if len(ids) != len(rows) or min(ids, default=-1) < 0:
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

    Targets, ranks and scales follow from the updates; other options are `adapter.config`'s. The
    stacks of one module must be in the model's order.
    """
    if adapter.not_plain or adapter.config.get("target_parameters"):
        raise ValueError("only LoRA on whole modules can be written")
    tensors: dict[str, torch.Tensor] = {}
    ranks, alphas = {}, {}
    stacks = [name for name, update in adapter.updates.items() if update.experts]
    for module, update in adapter.updates.items():
        factor = "lora_embedding_{}" if update.embedding else "lora_{}.weight"
        parts = {factor.format("A"): update.A, factor.format("B"): update.B}
        key = module
        if experts := update.experts:  # a module's first parameter is nested deepest
            key = module.rpartition(".")[0]
            later = stacks[stacks.index(module) + 1 :]
            key += ".base_layer" * sum(name.rpartition(".")[0] == key for name in later)
            a = update.A.unflatten(1, (experts, -1)).transpose(0, 1).flatten(0, 1)
            b = update.B.unflatten(0, (experts, -1)).permute(1, 2, 0).flatten(1)
            parts = {"lora_A.weight": a, "lora_B.weight": b}
        extras = {"lora_B.bias": update.bias, "lora_magnitude_vector": update.magnitude}
        parts |= {part: tensor for part, tensor in extras.items() if tensor is not None}
        tensors |= {f"{key}.{part}": tensor.float() for part, tensor in parts.items()}
        pattern, alpha = f"^{re.escape(module)}", update.scale * len(update.A)
        ranks[pattern], alphas[pattern] = len(update.A), int(alpha) if alpha % 1 == 0 else alpha
    for name, tensor in adapter.tensors.items():
        module, _, leaf = name.rpartition(".")
        wrappers = (module in adapter.updates) + sum(n.rpartition(".")[0] == module for n in stacks)
        if module in adapter.token_rows:
            module += ".token_adapter.base_layer"
        tensors[f"{module}{'.base_layer' * wrappers}.{leaf}".removeprefix(".")] = tensor
    for layer, rows in adapter.token_rows.items():
        tensors[layer + _TOKEN_ROWS] = torch.stack(list(rows.values()))

    rank, alpha = max(zip(ranks.values(), alphas.values(), strict=True))  # servers make room for r
    kept = {key: value for key, value in adapter.config.items() if not key.startswith("layers_")}
    config = kept | {
        "peft_type": "LORA",
        "target_modules": [name for name in adapter.updates if name not in stacks],
        **({"target_parameters": stacks, "lora_dropout": 0.0} if stacks else {}),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {pattern: value for pattern, value in ranks.items() if value != rank},
        "alpha_pattern": {pattern: value for pattern, value in alphas.items() if value != alpha},
        "use_rslora": False,
        "use_dora": any(update.magnitude is not None for update in adapter.updates.values()),
        "lora_bias": any(update.bias is not None for update in adapter.updates.values()),
    }
    if token_ids := {layer: list(rows) for layer, rows in adapter.token_rows.items()}:
        config["trainable_token_indices"] = token_ids
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2, default=sorted) + "\n")
    specs = {_PREFIX + key: (tensor.dtype, tuple(tensor.shape)) for key, tensor in tensors.items()}
    blocks = (tensor.cpu() for tensor in tensors.values())
    write_shards(folder, specs, blocks, sys.maxsize, "adapter_model")  # PEFT reads no shards


def _check_types(config: dict[str, Any]) -> None:
    """A hand-edited `"false"` is true, and would change the scale in silence."""
    kinds: dict[str, Any] = {"base_model_name_or_path": str, "task_type": str, "auto_mapping": dict}
    kinds |= dict.fromkeys(["use_rslora", "use_dora", "lora_bias", "fan_in_fan_out"], bool)
    kinds |= dict.fromkeys(["modules_to_save", "target_parameters"], list)
    wrong = [key for key, kind in kinds.items() if not isinstance(config.get(key), kind | None)]
    rows = config.get("trainable_token_indices") or []
    for indices in rows.values() if isinstance(rows, dict) else [rows]:
        if not isinstance(indices, list) or not all(isinstance(index, int) for index in indices):
            wrong.append("trainable_token_indices")
    for key in ("modules_to_save", "target_parameters"):
        wrong += [key] * (key in wrong or not all(type(n) is str for n in config.get(key) or ()))
    if config.get("peft_type") == "LORA":
        wrong += [key for key in ("r", "lora_alpha") if type(config.get(key)) not in (int, float)]
    if wrong or not re.fullmatch("[A-Z0-9_]+", config.get("peft_type") or ""):
        key = wrong[0] if wrong else "peft_type"
        raise UserError(f"adapter_config.json has {key}: {json.dumps(config.get(key))}. Mend it.")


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
