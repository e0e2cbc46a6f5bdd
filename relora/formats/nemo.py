"""Reading NeMo 1.x adapters: Megatron's fused, sharded factors get transformers' Llama names."""

import io
import re
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import IO, Any

import torch
import yaml

from relora.formats.adapter import Adapter, Update
from relora.formats.weight_files import explain_damage
from relora.util.errors import UserError

NEMO_CONFIG = "model_config.yaml"
NEMO_LAYER = r"model\.(?:module\.)?(?:decoder|language_model\.encoder)\.layers\.(\d+)"
_KEY = re.compile(
    rf"{NEMO_LAYER}\.\w+\.adapter_layer\."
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


@dataclass
class Archive:
    members: dict[str, tarfile.TarInfo]
    open: Callable[[str], Any]
    config: dict[str, Any]
    # Each file of weights, with its tensor-parallel rank and the number of its first layer.
    ranks: dict[str, tuple[int, int]]


@contextmanager
def open_nemo(path: Path) -> Iterator[Archive]:
    """Open a `.nemo` archive without unpacking it, or the folder that it was unpacked to."""
    members: dict[str, tarfile.TarInfo] = {}

    def open_member(name: str) -> Any:
        return (path / name).open("rb") if path.is_dir() else tar.extractfile(members[name])

    with ExitStack() as stack:
        with explain_damage(path):
            if path.is_dir():
                for file in filter(Path.is_file, sorted(path.rglob("*"))):
                    name = file.relative_to(path).as_posix()
                    members[name] = tarfile.TarInfo(f"./{name}")
                    members[name].size = file.stat().st_size
            else:
                tar = stack.enter_context(tarfile.open(path))
                members |= {member.name.removeprefix("./"): member for member in tar}
            if NEMO_CONFIG not in members:
                raise UserError(f"{path} has no {NEMO_CONFIG}. NeMo 2 is not supported.")
            with open_member(NEMO_CONFIG) as content:
                config = yaml.safe_load(content)
            ranks = _rank_files(path, config, list(members))
        yield Archive(members, open_member, config, ranks)


def read_nemo(path: Path) -> Adapter:
    with open_nemo(path) as archive, explain_damage(path):
        config = archive.config
        lora = (config.get("peft") or {}).get("lora_tuning")
        if not lora or lora.get("weight_tying"):
            raise UserError(f"{path} is not a LoRA without weight_tying. Merge it with NeMo.")
        rank = lora["adapter_dim"]
        scale = (rank if lora.get("alpha") is None else lora["alpha"]) / rank

        updates = {}
        for (layer, kind), shards in _shards(path, archive).items():
            A = torch.cat(shards["in"], dim=1 if kind in ("dense_attention", "4htoh") else 0)
            if len(A) != rank:
                raise UserError(f"layer {layer} of {path} has rank {len(A)}, not {rank}. Check it.")
            for part, B in _unfuse(kind, shards["out"], config).items():
                module = f"model.layers.{layer}.{_MODULES[part]}"
                if module in updates:
                    raise UserError(f"{path} adapts {module} twice. Merge it with NeMo.")
                updates[module] = Update(A, B, scale)
    return Adapter(updates, config={"task_type": "CAUSAL_LM"})


def _rank_files(path: Path, config: dict[str, Any], names: list[str]) -> dict[str, tuple[int, int]]:
    if any(name.startswith("model_weights/") for name in names):
        raise UserError(
            f"{path} is a distributed checkpoint (zarr or torch_dist), which is not supported. "
            "Merge it with NeMo, or pass a base in transformers' format."
        )
    ranks = config.get("tensor_model_parallel_size") or 1
    stages = config.get("pipeline_model_parallel_size") or 1
    is_virtual = (config.get("virtual_pipeline_model_parallel_size") or 1) > 1
    if is_virtual or config["num_layers"] % stages or config.get("standalone_embedding_stage"):
        raise UserError(f"{path} has virtual or uneven pipeline stages. Merge it with NeMo.")
    files = {}
    for stage, rank in product(range(stages), range(ranks)):
        folder = f"mp_rank_{rank:02d}/" if ranks > 1 else ""
        folder = f"tp_rank_{rank:02d}_pp_rank_{stage:03d}/" if stages > 1 else folder
        files[f"{folder}model_weights.ckpt"] = rank, stage * config["num_layers"] // stages
    if odd := files.keys() ^ {name for name in names if name.endswith("model_weights.ckpt")}:
        raise UserError(f"{path} does not have the ranks that its config names: see {min(odd)}.")
    return files


def attention_groups(config: dict[str, Any]) -> tuple[int, list[int]]:
    """Return the number of groups in a fused QKV weight, and the Q, K and V rows in each group."""
    heads = config["num_attention_heads"]
    groups = config.get("num_query_groups") or heads
    size = config.get("kv_channels") or config["hidden_size"] // heads
    return groups, [heads // groups * size, size, size]


def load_rank(file: IO[bytes]) -> dict[str, Any]:
    with torch.serialization.safe_globals([io.BytesIO]):  # for Transformer Engine's extra state
        return torch.load(file, map_location="cpu", weights_only=True)


def _shards(path: Path, archive: Archive) -> dict[tuple[int, str], dict[str, list[torch.Tensor]]]:
    """Return every tensor-parallel rank's "in" and "out" factors, by layer and adapter."""
    ranks = archive.config.get("tensor_model_parallel_size") or 1
    shards: dict[tuple[int, str], Any] = defaultdict(lambda: {"in": [], "out": []})
    for name, (_, first_layer) in archive.ranks.items():
        with archive.open(name) as content:
            state = load_rank(io.BytesIO(content.read()))
        for key, tensor in state.items():
            if key.endswith("_extra_state"):  # Transformer Engine's metadata, not weights
                continue
            match = _KEY.fullmatch(key)
            if not match or match[2] not in (*_MODULES, "kqv", "hto4h"):
                raise UserError(f"{key} in {path} is not a known LoRA factor. Merge it with NeMo.")
            shards[first_layer + int(match[1]), match[2]][match[3]].append(tensor)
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
    if kind == "hto4h" and "glu" in config["activation"]:  # each shard is its gate, then its up
        gate, up = zip(*(shard.chunk(2) for shard in shards), strict=True)
        return {"gate": torch.cat(gate), "up": torch.cat(up)}
    return {"up" if kind == "hto4h" else kind: torch.cat(shards)}
