"""Merging adapters into a base model's files, or converting an adapter to PEFT's format."""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants

from relora.formats.adapter import Adapter
from relora.formats.float32 import keys_kept_in_float32
from relora.formats.layout import Layout, find_layout
from relora.formats.model_config import TRAINED_CONFIG, changed_config, trained_config_path
from relora.formats.peft import write_peft
from relora.formats.run_folder import DENSE_BASE, MANIFEST, is_run_folder
from relora.formats.side_files import copy_side_files, find_side_files
from relora.formats.streaming import inner_update, set_dtype, write_plain_model
from relora.formats.torchtune import order_magnitudes
from relora.formats.weight_files import MAX_SHARD_SIZE, Specs, commonest_dtype, map_base
from relora.merge import with_peft
from relora.merge.changes import MergePlan, find_changes, plan_merge
from relora.merge.qlora import Quantization
from relora.merge.tokens import check_tokenizers, finish_tokenizer, format_version
from relora.merge.verify import verify_output
from relora.util.errors import UserError, warn
from relora.util.files import atomic_folder
from relora.util.hub import base_entries, is_model_file, model_folder, read_json


def merge(
    base: Path,
    adapters: list[tuple[Adapter, float]],
    output: Path,
    *,
    dtype: torch.dtype | None = None,
    max_shard_size: int = MAX_SHARD_SIZE,
    rounding: str = "stochastic",
    quantization: Quantization | None = None,
    verify: bool = False,
    trust_remote_code: bool = False,
) -> str:
    """Replace the model in `output` with `base` plus each weighted adapter, and return a report."""
    stored, base_config = map_base(base), read_json(base / "config.json")
    unweighted = [adapter for adapter, _ in adapters]
    folders = [folder for adapter in unweighted for folder in adapter.folders]
    config = _config_as_trained(base_config, unweighted)
    needs_model = verify or quantization is not None
    layout = find_layout(base, deepcopy(config), stored, unweighted, needs_model, trust_remote_code)
    layout.resized |= config != base_config  # new labels or positions may resize weights
    check_tokenizers(base, folders, layout.config)
    quantizers = quantization.quantizers(layout) if quantization else {}

    def load_base() -> Any:
        model = with_peft.load_in_fp32(base, layout, config)
        for name, quantize in quantizers.items():
            model.get_parameter(name).copy_(quantize(model.get_parameter(name)))
        return model

    changes = []
    for adapter, weight in adapters:
        order_magnitudes(adapter, layout, stored)
        if reason := with_peft.needs_peft(adapter, layout):
            warn(f"{reason} cannot be streamed: PEFT merges it, which loads the model in fp32")
            changes.append(with_peft.changes_by_peft(load_base(), adapter, weight, layout, stored))
        else:
            changes.append(find_changes(adapter, weight, layout))
    plan = plan_merge(stored, layout, changes)
    specs = _specs(plan, stored, layout, dtype)
    size = sum(kind.itemsize * math.prod(shape) for kind, shape in specs.values())
    _check_disk(output, size)
    if plan.adopted and "auto_map" not in layout.config:  # a new head may make it another class
        layout.config["architectures"] = [type(layout.model).__name__]
    if dtype:
        set_dtype(layout.config, dtype)
    checkpoints = [folder for folder in (base, base.parent) if (folder / MANIFEST).exists()]

    def tasks() -> Iterator[tuple]:
        by_key = {layout.stored_as[name]: quantize for name, quantize in quantizers.items()}
        for key, tensor in plan.tensors.items():
            if key in by_key:
                tensor = by_key[key](tensor)
            inner = inner_update(tensor, specs[key][0]) if checkpoints else []
            yield key, tensor, plan.changes.get(key, inner)

    verdict = []
    with atomic_folder(output, _earlier_model) as staging:
        totals = write_plain_model(staging, layout.config, specs, tasks(), rounding, max_shard_size)
        copy_side_files(find_side_files([base, *folders]), staging)
        finish_tokenizer(staging, base, folders or checkpoints, trust_remote_code)
        if verify:
            verdict = [verify_output(load_base, adapters, plan.adopted, layout, staging, rounding)]
    report = [
        f"wrote {output} ({size / 1e6:,.1f} MB)",
        f"base: {quantization or 'as it is stored'}",
        f"weights changed: {len(totals.changed)} of {len(specs)} tensors",
        *totals.report("--rounding stochastic" if rounding == "nearest" else "--dtype float32"),
    ]
    return "\n".join([*report, *verdict])


def convert(adapter: Adapter, base: str | None, output: Path) -> str:
    """Replace the model in `output` with the adapter in PEFT's format, and return a report."""
    if base:
        adapter.config.pop("revision", None)  # it belongs to the previous base
        adapter.config |= base_entries(base)
    with atomic_folder(output, _earlier_model) as staging:
        write_peft(adapter, staging)
        files = find_side_files(adapter.folders)
        for folder in adapter.folders:
            config = trained_config_path(folder) or trained_config_path(folder / DENSE_BASE)
            if config and adapter.model_config:
                files[TRAINED_CONFIG] = config
        copy_side_files(files, staging)
        if base and format_version(adapter.folders):
            with suppress(UserError):  # a conversion does not need the base
                finish_tokenizer(staging, model_folder(base, weights=False), adapter.folders)
    return f"wrote {output}: a PEFT adapter on {len(adapter.updates)} modules"


def check_output(output: Path, inputs: list[Path], overwrite: bool) -> Path:
    """Return `output` as an absolute path, after checking that writing there destroys nothing."""
    place = output.expanduser().resolve()
    for source in inputs:
        # Check the files too, since those of a cached or symlinked model are elsewhere.
        for path in [source, *source.glob("*")]:
            if place.is_relative_to(source.resolve()) or path.resolve().is_relative_to(place):
                raise UserError(f"{output} overlaps the input {source}. Pass another --output_dir.")
    if place.is_relative_to(Path(constants.HF_HUB_CACHE).resolve()):
        raise UserError(f"{output} is inside the Hub cache. Pass another --output_dir.")
    if Path.cwd().is_relative_to(place) or os.path.ismount(place):
        raise UserError(f"{output} is in use and cannot be replaced. Pass a new folder inside it.")
    parent = next(path for path in place.parents if path.exists())
    if place.is_file() or not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"no folder can be made at {output}. Pass another --output_dir.")
    if is_run_folder(place) or (place / MANIFEST).exists():
        raise UserError(f"{output} is a training run or a checkpoint. Pass another --output_dir.")
    if place.exists() and any(place.iterdir()) and not overwrite:
        raise UserError(f"{output} is not empty. Pass --overwrite to replace the model in it.")
    return place


def _earlier_model(folder: Path) -> list[Path]:
    """Return the model files that --overwrite may delete: none, if the folder has no weights."""
    paths = [path for path in folder.iterdir() if is_model_file(path.name) and not path.is_dir()]
    has_weights = any(path.suffix in (".safetensors", ".bin") for path in paths)
    return paths if has_weights else []


def _config_as_trained(config: dict[str, Any], adapters: list[Adapter]) -> dict[str, Any]:
    """Return the base's config with each adapter's changes, and refuse changes that conflict."""
    for adapter in adapters:
        config = changed_config(config, adapter.model_config)
    for adapter in adapters:
        own = changed_config(config, adapter.model_config)
        if differing := [key for key in own if own[key] != config.get(key)]:
            raise UserError(
                f"the config.json files beside the adapters differ in {differing[0]}. "
                "Give them the same value."
            )
    return config


def _specs(
    plan: MergePlan, stored: dict[str, torch.Tensor], layout: Layout, dtype: torch.dtype | None
) -> Specs:
    """Return the dtype and shape of each output tensor.

    Without `dtype`, a tensor keeps its dtype in the base, and a new one gets the most common dtype.
    A tensor that transformers keeps in float32 is never rounded.
    """
    usual = commonest_dtype(stored)
    if layout.model is not None:
        sensitive = keys_kept_in_float32(layout, dtype or usual)
    elif layout.is_unknown and usual != torch.float32:  # trust the files' choice
        sensitive = {key for key, tensor in stored.items() if tensor.dtype == torch.float32}
    else:
        sensitive = set()
    specs = {}
    for key, tensor in plan.tensors.items():
        kind = stored.get(key, tensor).dtype
        if kind.is_floating_point and key in sensitive and (dtype or plan.changes.get(key)):
            kind = torch.float32
        elif kind.is_floating_point:
            kind = dtype or (kind if key in stored else usual)
        specs[key] = (kind, tuple(tensor.shape))
    return specs


def _check_disk(output: Path, needed: int) -> None:
    free = shutil.disk_usage(next(path for path in output.resolve().parents if path.exists())).free
    if free < needed:
        raise UserError(
            f"{output} needs {needed / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free. "
            "Free some space or pass another --output_dir."
        )
