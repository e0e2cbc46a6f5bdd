"""Merging into a NeMo 1.x model, which gives a `.nemo` file again. One rank is held at a time."""

import copy
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

from relora.formats.adapter import Adapter, Update
from relora.formats.nemo import CONFIG, WEIGHTS, attention_groups, load_rank, rank_files
from relora.formats.rounding import round_to
from relora.formats.streaming import Totals
from relora.formats.weight_files import explain_damage
from relora.util.errors import UserError
from relora.util.files import atomic_folder

_KEY = re.compile(
    r"model\.(?:module\.)?(?:decoder|language_model\.encoder)\.layers\.(\d+)\."
    r"(?:self_attention|mlp)\.(\w+)\.weight"
)
# Megatron Core's names and the older ones, with the layers of a Llama that each holds.
_PARTS = {
    **dict.fromkeys(["linear_qkv", "query_key_value"], ("q_proj", "k_proj", "v_proj")),
    **dict.fromkeys(["linear_proj", "dense"], ("o_proj",)),
    **dict.fromkeys(["linear_fc1", "dense_h_to_4h"], ("gate_proj", "up_proj")),
    **dict.fromkeys(["linear_fc2", "dense_4h_to_h"], ("down_proj",)),
}
_Weighted = dict[str, list[tuple[Update, float]]]  # by module


def is_nemo_model(path: Path) -> bool:
    return (path / CONFIG).is_file() or (path.is_file() and path.suffix.lower() == ".nemo")


def merge_into_nemo(
    base: Path, adapters: list[tuple[Adapter, float]], output: Path, rounding: str = "stochastic"
) -> str:
    """Write `base` plus each weighted adapter into `output`, and return a report."""
    updates: _Weighted = {}
    for adapter, weight in adapters:
        extras = (u.bias is not None or u.magnitude is not None for u in adapter.updates.values())
        if adapter.not_plain or adapter.tensors or any(extras):
            raise UserError("only plain LoRA can be merged into a NeMo model.")
        for module, update in adapter.updates.items():
            updates.setdefault(module, []).append((update, weight))
    name, totals, used = f"{base.resolve().name.removesuffix('.nemo')}.nemo", Totals(), set[str]()

    with _members(base) as members:
        with explain_damage(base):
            config, ranks = _layout(base, members)
        with (
            atomic_folder(
                output, lambda old: [path for path in [old / name] if path.is_file()]
            ) as staging,
            tarfile.open(staging / name, "w", format=tarfile.PAX_FORMAT) as archive,
        ):
            for path, (member, open_member) in members.items():
                if path not in ranks:
                    with open_member() as content:
                        archive.addfile(member, content)
                    continue
                with tempfile.TemporaryFile(dir=staging) as scratch:
                    with explain_damage(base), open_member() as content:
                        shutil.copyfileobj(content, scratch)  # a packed member is slow to seek in
                        scratch.seek(0)
                        state = load_rank(scratch)
                    used |= _merge_rank(state, updates, config, *ranks[path], rounding, totals)
                    scratch.seek(0)
                    torch.save(state, scratch)
                    del state
                    (member := copy.copy(member)).size = scratch.tell()
                    member.pax_headers = {}
                    scratch.seek(0)
                    archive.addfile(member, scratch)
            if unused := updates.keys() - used:
                raise UserError(
                    f"{base} has no weight for {min(unused)}. Is it the adapter's base?"
                )
    report = [f"wrote {output / name}", f"weights changed: {len(totals.changed)} tensors"]
    return "\n".join([*report, *totals.report("--rounding stochastic")])


@contextmanager
def _members(base: Path) -> Iterator[dict[str, tuple[tarfile.TarInfo, Any]]]:
    """By name: each entry, and a function that opens it."""
    if base.is_dir():
        files = {p.relative_to(base).as_posix(): p for p in sorted(base.rglob("*")) if p.is_file()}
        members = {name: tarfile.TarInfo(f"./{name}") for name in files}
        for name, member in members.items():
            member.size = files[name].stat().st_size
        yield {name: (members[name], partial(path.open, "rb")) for name, path in files.items()}
        return
    with ExitStack() as stack:
        with explain_damage(base):
            archive = stack.enter_context(tarfile.open(base))
            listed = archive.getmembers()
        yield {
            m.name.removeprefix("./"): (
                m,
                partial(archive.extractfile, m) if m.isfile() else nullcontext,
            )
            for m in listed
        }


def _layout(
    base: Path, members: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, tuple[int, int]]]:
    if CONFIG not in members:
        raise UserError(f"{base} has no {CONFIG}. NeMo 2's checkpoints are not read here.")
    if any(name.startswith("model_weights/") for name in members):
        raise UserError(
            f"{base} is a distributed checkpoint (zarr or torch_dist), which is not read here. "
            "Merge it with NeMo, or pass the model in transformers' format as --base."
        )
    with members[CONFIG][1]() as file:
        config = yaml.safe_load(file)
    ranks = rank_files(base, config)
    if odd := ranks.keys() ^ {name for name in members if name.endswith(WEIGHTS)}:
        raise UserError(f"{base} does not have the ranks that its config names: see {min(odd)}.")
    return config, ranks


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
    ranks, used = config.get("tensor_model_parallel_size") or 1, set()
    for key, weight in state.items():
        if not (match := _KEY.fullmatch(key)) or match[2] not in _PARTS:
            continue
        parts = _PARTS[match[2]]
        parts = (
            parts[1:] if parts[0] == "gate_proj" and "glu" not in config["activation"] else parts
        )
        block = "mlp" if ".mlp." in key else "self_attn"
        modules = [f"model.layers.{first_layer + int(match[1])}.{block}.{part}" for part in parts]
        if not updates.keys() & set(modules):
            continue
        if key.replace("4h.", "4h_2.") in state.keys() - {key}:
            raise UserError(f"{key} has its gate in dense_h_to_4h_2, a layout not read here.")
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
    """A rank has its own gate and up halves, and whole groups of query, key and value heads."""
    if len(parts) < 3:
        return weight.chunk(len(parts))
    groups, rows = attention_groups(config)
    if len(weight) * ranks != groups * sum(rows) or groups % ranks:
        raise UserError("the base's attention weights do not have the heads that its config names.")
    return weight.unflatten(0, (-1, sum(rows))).split(rows, dim=1)
