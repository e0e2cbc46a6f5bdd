"""A base and adapters, from their files to those of a plain model."""

import json
import math
import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from relora.formats.adapter import Adapter
from relora.formats.layout import Layout, find_layout
from relora.formats.model_config import TRAINED_CONFIG, changed_config, config_beside
from relora.formats.peft import write_peft
from relora.formats.run_folder import DENSE_BASE, MANIFEST, is_run_folder
from relora.formats.side_files import copy_companions, count_tokens, find_companions, stop_ids
from relora.formats.streaming import inner_update, set_dtype, write_plain_model
from relora.formats.torchtune import order_magnitudes
from relora.formats.weight_files import MAX_SHARD_SIZE, Specs, map_base
from relora.merge import with_peft
from relora.merge.changes import Plan, find_changes, make_plan
from relora.merge.end_tokens import finish_tokenizer
from relora.merge.qlora import Quantization
from relora.merge.verify import verify as verify_output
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
    stored, own_config = map_base(base), read_json(base / "config.json")
    alone = [adapter for adapter, _ in adapters]
    as_trained = _config_as_trained(own_config, alone)
    files = find_companions([base, *(folder for adapter in alone for folder in adapter.companions)])
    needs_model = verify or quantization is not None
    layout = find_layout(base, deepcopy(as_trained), stored, alone, needs_model, trust_remote_code)
    layout.resized |= as_trained != own_config  # labels and learned positions have weights
    _check_tokenizer(files, base, layout.config)
    quantized = quantization.weights(layout) if quantization else []

    def rounded(name: str, tensor: torch.Tensor) -> torch.Tensor:
        assert quantization
        return quantization.values(tensor, name in layout.transposed)

    def load_base() -> Any:
        model = with_peft.load_model(base, layout, as_trained)
        for name in quantized:
            model.get_parameter(name).copy_(rounded(name, model.get_parameter(name)))
        return model

    _check_disk(output, _size(_specs(stored, stored, dtype)))
    changes = []
    for adapter, weight in adapters:
        order_magnitudes(adapter, layout, stored)
        if reason := with_peft.needs_peft(adapter, layout):
            warn(f"{reason} cannot be streamed: PEFT merges it, which loads the model in fp32")
            changes.append(with_peft.changes_by_peft(load_base(), adapter, weight, layout, stored))
        else:
            changes.append(find_changes(adapter, weight, layout))
    plan = make_plan(stored, layout, changes)
    specs = _specs(plan.tensors, stored, dtype)
    _check_disk(output, _size(specs))  # again, for heads that were untied or added

    is_checkpoint = any((folder / MANIFEST).exists() for folder in (base, base.parent))

    def tasks() -> Iterator[tuple]:
        names = {layout.stored_as[name]: name for name in quantized}
        for key, tensor in plan.tensors.items():
            tensor = rounded(names[key], tensor) if key in names else tensor
            inner = inner_update(tensor, specs[key][0]) if is_checkpoint else []
            yield key, tensor, plan.changes.get(key, inner)

    with atomic_folder(output, _earlier_model) as staging:
        config = _output_config(layout, plan, dtype)
        totals = write_plain_model(staging, config, specs, tasks(), rounding, max_shard_size)
        copy_companions(files, staging)
        _add_stop_tokens(own_config, config, staging)
        if version := _format_version(alone[-1].companions if alone else [base, base.parent]):
            finish_tokenizer(version, base, staging, trust_remote_code)
        verdict = []
        if verify:
            floats = {kind for kind, _ in specs.values() if kind.is_floating_point}
            coarsest = max(floats, key=lambda kind: torch.finfo(kind).eps)
            verdict.append(
                verify_output(
                    load_base, adapters, plan.adopted, layout, staging, coarsest, rounding
                )
            )
    report = [
        f"wrote {output} ({_size(specs) / 1e6:,.1f} MB)",
        f"base: {quantization or 'as it is stored'}",
        f"weights changed: {len(totals.changed)} of {len(specs)} tensors",
        *totals.report("--rounding stochastic" if rounding == "nearest" else "--dtype float32"),
    ]
    return "\n".join([*report, *verdict])


def convert(adapter: Adapter, base: str | None, output: Path) -> str:
    """Replace the model in `output` with the adapter in PEFT's format, and return a report."""
    if base:
        adapter.config |= base_entries(base)
    with atomic_folder(output, _earlier_model) as staging:
        write_peft(adapter, staging)
        files = find_companions(adapter.companions)
        for folder in adapter.companions if adapter.model_config else ():
            if config := config_beside(folder) or config_beside(folder / DENSE_BASE):
                files[TRAINED_CONFIG] = config
        copy_companions(files, staging)
        if base and (version := _format_version(adapter.companions)):
            with suppress(UserError):  # a conversion does not need the base
                finish_tokenizer(version, model_folder(base, weights=False), staging)
    return f"wrote {output}: a PEFT adapter on {len(adapter.updates)} modules"


def check_output(output: Path, inputs: list[Path], overwrite: bool) -> Path:
    """The real place of `output`, once it is sure that writing there loses nothing."""
    place = output.expanduser().resolve()
    for source in inputs:
        # The files too, since those of a cached or linked model lie elsewhere.
        for path in [source, *(source.iterdir() if source.is_dir() else ())]:
            if place.is_relative_to(source.resolve()) or path.resolve().is_relative_to(place):
                raise UserError(f"{output} overlaps the input {source}. Pass another --output_dir.")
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


def _format_version(folders: list[Path]) -> int | None:
    """None unless one of the folders is a checkpoint of ours."""
    manifests = (read_json(file) for folder in folders for file in folder.glob(MANIFEST))
    return next((manifest.get("format_version") for manifest in manifests), None)


def _earlier_model(folder: Path) -> list[Path]:
    """What --overwrite may delete. With no weights beside it, a config.json is no model's."""
    paths = [path for path in folder.iterdir() if is_model_file(path.name) and not path.is_dir()]
    has_weights = any(path.suffix in (".safetensors", ".bin") for path in paths)
    return paths if has_weights else []


def _config_as_trained(config: dict[str, Any], adapters: list[Adapter]) -> dict[str, Any]:
    """The base's, with each adapter's changes. An adapter may not undo another's."""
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


def _add_stop_tokens(before: dict[str, Any], after: dict[str, Any], folder: Path) -> None:
    """Where there is a generation config, `generate` reads no end token from config.json."""
    path = folder / "generation_config.json"
    if after.get("eos_token_id") != before.get("eos_token_id") and path.is_file():
        settings = read_json(path)
        stops = list(dict.fromkeys([*stop_ids(settings), *stop_ids(after)]))
        path.write_text(json.dumps(settings | {"eos_token_id": stops}, indent=2) + "\n")


def _check_tokenizer(files: dict[str, Path | str], base: Path, config: dict[str, Any]) -> None:
    """Some bases have more tokens than rows themselves, and never use the last ones."""

    def rows_of(config: dict[str, Any]) -> int:
        text = config.get("text_config")
        rows = (text if isinstance(text, dict) else config).get("vocab_size")
        return rows if isinstance(rows, int) else sys.maxsize

    tokens, rows = count_tokens(files), rows_of(config)
    has_shrunk = rows < rows_of(read_json(base / "config.json"))
    if tokens > rows and (has_shrunk or tokens > count_tokens(find_companions([base]))):
        raise UserError(
            f"the tokenizer has {tokens} tokens and the embedding {rows} rows, so the last ones "
            "would crash the model. Save the adapter with its embedding, its head and its own "
            "tokenizer; if those tokens were never trained, remove the tokenizer beside it."
        )


def _specs(
    tensors: dict[str, torch.Tensor], stored: dict[str, torch.Tensor], dtype: torch.dtype | None
) -> Specs:
    """A tensor keeps the dtype that the base has for it, and a new one takes the commonest."""
    counts = Counter(tensor.dtype for tensor in stored.values() if tensor.is_floating_point())
    specs = {}
    for key, tensor in tensors.items():
        kind = stored.get(key, tensor).dtype
        if kind.is_floating_point:
            kind = dtype or (kind if key in stored else counts.most_common(1)[0][0])
        specs[key] = (kind, tuple(tensor.shape))
    return specs


def _size(specs: Specs) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in specs.values())


def _check_disk(output: Path, needed: int) -> None:
    free = shutil.disk_usage(next(path for path in output.resolve().parents if path.exists())).free
    if free < needed:
        raise UserError(
            f"{output} needs {needed / 1e6:,.1f} MB, and its disk has {free / 1e6:,.1f} MB free. "
            "Free some space or pass another --output_dir."
        )


def _output_config(layout: Layout, plan: Plan, dtype: torch.dtype | None) -> dict[str, Any]:
    config = layout.config
    if plan.adopted and "auto_map" not in config:  # a new head may make it another class
        config["architectures"] = [type(layout.model).__name__]
    if dtype:
        set_dtype(config, dtype)
    return config
