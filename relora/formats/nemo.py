"""NeMo 1.x archives: Megatron's fused and sharded factors, under transformers' Llama names."""

import io
import re
import tarfile
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import IO, Any

import torch
import yaml

from relora.formats.adapter import Adapter, Update
from relora.formats.weight_files import explain_damage
from relora.util.errors import UserError

CONFIG, WEIGHTS = "model_config.yaml", "model_weights.ckpt"
_KEY = re.compile(
    r"model\.(?:module\.)?(?:decoder|language_model\.encoder)\.layers\.(\d+)\.\w+\.adapter_layer\."
    r"(?:lora_unfused_\w+\.|lora_)(\w+)_adapter\.linear_(in|out)\.weight"
)
_MODULES = {
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "dense_attention": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "4htoh": "mlp.down_proj",
}


def read_nemo(path: Path) -> Adapter:
    """Read a `.nemo` archive in place, or the folder that it unpacks to."""
    with explain_damage(path):
        files = _files(path)
        if CONFIG not in files:
            raise UserError(f"{path} has no model_config.yaml. Pass a whole NeMo 1.x archive.")
        config = yaml.safe_load(files[CONFIG])
        lora = (config.get("peft") or {}).get("lora_tuning")
        if not lora or lora.get("weight_tying"):
            raise UserError(f"{path} is not a LoRA without weight_tying. Merge it with NeMo.")
        rank = lora["adapter_dim"]
        scale = (rank if lora.get("alpha") is None else lora["alpha"]) / rank

        updates = {}
        for (layer, kind), shards in _shards(path, files, config).items():
            A = torch.cat(shards["in"], dim=1 if kind in ("dense_attention", "4htoh") else 0)
            if len(A) != rank:
                raise UserError(f"layer {layer} of {path} has rank {len(A)}, not {rank}. Check it.")
            for part, B in _unfuse(kind, shards["out"], config).items():
                module = f"model.layers.{layer}.{_MODULES[part]}"
                if module in updates:
                    raise UserError(f"{path} adapts {module} twice. Merge it with NeMo.")
                updates[module] = Update(A, B, scale)
    return Adapter(updates, config={"task_type": "CAUSAL_LM"})


def rank_files(path: Path, config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Each file of weights, with its tensor-parallel rank and the number of its first layer."""
    ranks = config.get("tensor_model_parallel_size") or 1
    stages = config.get("pipeline_model_parallel_size") or 1
    is_virtual = (config.get("virtual_pipeline_model_parallel_size") or 1) > 1
    if is_virtual or config["num_layers"] % stages or config.get("standalone_embedding_stage"):
        raise UserError(f"{path} has virtual or uneven pipeline stages. Merge it with NeMo.")
    files = {}
    for stage, rank in product(range(stages), range(ranks)):
        folder = f"mp_rank_{rank:02d}/" if ranks > 1 else ""
        folder = f"tp_rank_{rank:02d}_pp_rank_{stage:03d}/" if stages > 1 else folder
        files[folder + WEIGHTS] = rank, stage * config["num_layers"] // stages
    return files


def attention_groups(config: dict[str, Any]) -> tuple[int, list[int]]:
    """Qkv is stored group by group: their number, and each one's query, key and value rows."""
    heads = config["num_attention_heads"]
    groups = config.get("num_query_groups") or heads
    size = config.get("kv_channels") or config["hidden_size"] // heads
    return groups, [heads // groups * size, size, size]


def load_rank(file: IO[bytes]) -> dict[str, Any]:
    with torch.serialization.safe_globals([io.BytesIO]):  # in which Transformer Engine keeps notes
        return torch.load(file, map_location="cpu", weights_only=True)


def _files(path: Path) -> dict[str, bytes]:
    wanted = CONFIG, WEIGHTS
    if path.is_dir():
        found = (file for name in wanted for file in path.rglob(name) if file.is_file())
        return {file.relative_to(path).as_posix(): file.read_bytes() for file in found}
    with tarfile.open(path) as archive:
        return {
            member.name.removeprefix("./"): file.read()
            for member in archive
            if member.isfile() and member.name.endswith(wanted)
            if (file := archive.extractfile(member))
        }


def _shards(
    path: Path, files: dict[str, bytes], config: dict[str, Any]
) -> dict[tuple[int, str], dict[str, list[torch.Tensor]]]:
    """For each layer and adapter, the "in" and "out" factors of every tensor-parallel rank."""
    ranks = config.get("tensor_model_parallel_size") or 1
    shards: dict[tuple[int, str], Any] = defaultdict(lambda: {"in": [], "out": []})
    for name, (_, first_layer) in rank_files(path, config).items():
        if name not in files:
            raise UserError(f"{path} lacks {name}. Pass a whole NeMo 1.x LoRA archive.")
        for key, tensor in load_rank(io.BytesIO(files.pop(name))).items():
            if key.endswith("_extra_state"):  # Transformer Engine's notes, not weights
                continue
            match = _KEY.fullmatch(key)
            if not match or match[2] not in (*_MODULES, "kqv", "hto4h"):
                raise UserError(f"{key} in {path} is no known LoRA factor. Merge it with NeMo.")
            shards[first_layer + int(match[1]), match[2]][match[3]].append(tensor)
    if unread := [name for name in files if name.endswith(".ckpt")]:
        raise UserError(
            f"{path} holds {unread[0]}, a rank that its config does not have. Check it."
        )
    for (layer, kind), factors in shards.items():
        if not len(factors["in"]) == len(factors["out"]) == ranks:
            raise UserError(f"{path} lacks a factor of {kind} in layer {layer}. Copy it again.")
    return shards


def _unfuse(
    kind: str, shards: list[torch.Tensor], config: dict[str, Any]
) -> dict[str, torch.Tensor]:
    if kind == "kqv":
        groups, rows = attention_groups(config)
        parts = torch.cat(shards).unflatten(0, (groups, sum(rows))).split(rows, dim=1)
        return {name: part.flatten(0, 1) for name, part in zip("qkv", parts, strict=True)}
    if kind == "hto4h" and "glu" in config["activation"]:  # each rank: its gate half, its up half
        gate, up = zip(*(shard.chunk(2) for shard in shards), strict=True)
        return {"gate": torch.cat(gate), "up": torch.cat(up)}
    return {"up" if kind == "hto4h" else kind: torch.cat(shards)}
