"""Merging into a NeMo 1.x model to give a new `.nemo` file, one rank's shard at a time."""

import re
import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import torch

from relora.formats.adapter import Adapter, Update
from relora.formats.nemo import NEMO_CONFIG, NEMO_LAYER, attention_groups, load_rank, open_nemo
from relora.formats.rounding import round_to
from relora.formats.streaming import Totals
from relora.formats.weight_files import explain_damage, has_nan
from relora.util.errors import UserError
from relora.util.files import atomic_folder

_KEY = re.compile(rf"{NEMO_LAYER}\.(?:self_attention|mlp)\.(\w+)\.weight")
# Megatron Core's names and the older ones, with the layers of a Llama that each holds.
_PARTS = {
    **dict.fromkeys(["linear_qkv", "query_key_value"], ("q_proj", "k_proj", "v_proj")),
    **dict.fromkeys(["linear_proj", "dense"], ("o_proj",)),
    **dict.fromkeys(["linear_fc1", "dense_h_to_4h"], ("gate_proj", "up_proj")),
    **dict.fromkeys(["linear_fc2", "dense_4h_to_h"], ("down_proj",)),
}
_Weighted = dict[str, list[tuple[Update, float]]]  # by module


def is_nemo_model(path: Path) -> bool:
    return (path / NEMO_CONFIG).is_file() or (path.is_file() and path.suffix.lower() == ".nemo")


def merge_into_nemo(
    base: Path, adapters: list[tuple[Adapter, float]], output: Path, rounding: str = "stochastic"
) -> str:
    """Write `base` plus each weighted adapter into `output`, and return a report."""
    updates: _Weighted = {}
    for adapter, weight in adapters:
        extras = (u.bias is not None or u.magnitude is not None for u in adapter.updates.values())
        if adapter.not_plain or adapter.tensors or adapter.token_rows or any(extras):
            raise UserError("only plain LoRA can be merged into a NeMo model.")
        for module, update in adapter.updates.items():
            updates.setdefault(module, []).append((update, weight))
    name = f"{base.resolve().name.removesuffix('.nemo')}.nemo"
    totals = Totals()
    used: set[str] = set()
    with (
        open_nemo(base) as archive,
        atomic_folder(output, lambda old: filter(Path.is_file, [old / name])) as staging,
        tarfile.open(staging / name, "w", format=tarfile.PAX_FORMAT) as merged,
    ):
        for path, member in archive.members.items():
            if not member.isfile():
                merged.addfile(member)
                continue
            with archive.open(path) as content, tempfile.TemporaryFile(dir=staging) as scratch:
                if path not in archive.ranks:
                    merged.addfile(member, content)
                    continue
                with explain_damage(base):
                    shutil.copyfileobj(content, scratch)  # seeking in a compressed file is slow
                    scratch.seek(0)
                    state = load_rank(scratch)
                place = archive.ranks[path]
                used |= _merge_rank(state, updates, archive.config, *place, rounding, totals)
                scratch.seek(0)
                torch.save(state, scratch)
                del state
                member.size = scratch.tell()
                member.pax_headers = {}  # these may hold the old size
                scratch.seek(0)
                merged.addfile(member, scratch)
        if unused := updates.keys() - used:
            raise UserError(f"{base} has no weight for {min(unused)}. Is it the adapter's base?")
    report = [f"wrote {output / name}", f"weights changed: {len(totals.changed)} tensors"]
    remedy = "--rounding stochastic" if rounding == "nearest" else "a base in float32"
    return "\n".join([*report, *totals.report(remedy)])


def _merge_rank(
    state: dict[str, Any],
    updates: _Weighted,
    config: dict[str, Any],
    rank: int,
    first_layer: int,
    rounding: str,
    totals: Totals,
) -> set[str]:
    """Change one rank's weights, and return the modules whose updates went in."""
    ranks = config.get("tensor_model_parallel_size") or 1
    used = set()
    for key, weight in state.items():
        if torch.is_tensor(weight) and has_nan(weight):
            raise UserError(f"{key} in the base holds NaN. Use intact weights.")
        match = _KEY.fullmatch(key)
        if not match or match[2] not in _PARTS:
            continue
        parts = _PARTS[match[2]]
        if "gate_proj" in parts and "glu" not in config.get("activation", ""):
            parts = ("up_proj",)
        block = "mlp" if ".mlp." in key else "self_attn"
        modules = [f"model.layers.{first_layer + int(match[1])}.{block}.{part}" for part in parts]
        if not updates.keys() & set(modules):
            continue
        if key.replace("4h.", "4h_2.") in state.keys() - {key}:
            raise UserError(f"{key} has its gate in dense_h_to_4h_2, which is not supported.")
        start = weight.float()
        exact = start.clone()
        for module, target in zip(modules, _views(exact, parts, config, ranks), strict=True):
            for update, share in updates.get(module, []):
                a, b = update.A.float(), update.B.float()
                if parts[0] in ("o_proj", "down_proj"):  # split along their inputs
                    a = a.tensor_split(ranks, 1)[rank]
                else:
                    b = b.tensor_split(ranks)[rank]
                if (len(b), a.shape[1]) != (target.shape[:-1].numel(), target.shape[-1]):
                    raise UserError(f"the update of {module} does not fit {key}. Check --base.")
                target += (share * update.scale * b @ a).view(target.shape)
                used.add(module)
        name = f"{modules[0]}/{rank}"
        state[key] = round_to(exact, weight.dtype, rounding, name)
        if not state[key].isfinite().all():
            raise UserError(f"{key} would be NaN or infinite. Check the adapter and --weights.")
        totals.add(Totals.of(name, start, exact, state[key]))
    return used


def _views(
    weight: torch.Tensor, parts: tuple[str, ...], config: dict[str, Any], ranks: int
) -> tuple[torch.Tensor, ...]:
    """Split one rank's fused weight into views of its parts: gate and up, or Q, K and V."""
    if len(parts) < 3:
        return weight.chunk(len(parts))
    groups, rows = attention_groups(config)
    if len(weight) * ranks != groups * sum(rows) or groups % ranks:
        raise UserError("the base's attention weights do not have the heads that its config names.")
    return weight.unflatten(0, (-1, sum(rows))).split(rows, dim=1)
