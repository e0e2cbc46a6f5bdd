"""The closest PEFT adapter of a given rank, to an adapter or to a run's dense weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from relora.formats.adapter import Adapter, Update
from relora.formats.layout import find_layout
from relora.formats.low_rank import Share, closest_adapter, closest_factors, for_serving
from relora.formats.model_config import read_trained_config
from relora.formats.peft_experts import name_parameters
from relora.formats.run_folder import MANIFEST, open_checkpoint
from relora.formats.saved_model import SavedModel
from relora.formats.streaming import Change, Totals, merged_blocks
from relora.formats.torchtune import may_be_reordered, order_magnitudes
from relora.formats.weight_files import copied, map_base
from relora.merge import with_peft
from relora.merge.changes import find_changes
from relora.util.errors import UserError
from relora.util.hub import model_folder, read_json


def needs_base(adapter: Adapter | None, saved: SavedModel | None) -> bool:
    """Whether the base's weights are needed, because the factors alone do not give the update."""
    if adapter is None or (saved and saved.is_dense):
        return True
    has_stacks = adapter.config.get("target_parameters")
    return bool(adapter.not_plain or has_stacks or may_be_reordered(adapter))


def pretrained_base(saved: SavedModel, given: str | None = None) -> str:
    """Return the pretrained model that a checkpoint's run started from, if it is unchanged."""
    folder = saved.adapter or Path(saved.base)
    if not (folder / MANIFEST).exists():
        raise UserError(
            f"{folder} names no base, and the run's last checkpoint is gone. "
            "Pass the run's adapter/, if it has one."
        )
    manifest = open_checkpoint(folder, verify=False).manifest
    if manifest.base is None:
        raise UserError(f"{folder} was trained from a random init, so an adapter has no base.")
    SavedModel(given or manifest.base, folder, manifest.base_fingerprint).checked_fingerprint()
    return given or manifest.base


def closest(
    adapter: Adapter | None,
    saved: SavedModel | None,
    base: str | None,
    rank: int,
    trust_remote_code: bool = False,
    device: torch.device | None = None,
) -> tuple[Adapter, str]:
    """Return the closest adapter of this rank for `base`, and a line on how much it keeps.

    `saved` is the model that `adapter` applies to.
    """
    if adapter and not needs_base(adapter, saved):
        found, share = closest_adapter(adapter, rank)
    else:
        folder = Path(saved.base) if saved and saved.is_dense else model_folder(str(base))
        found, share = _from_models(adapter, folder, str(base), rank, trust_remote_code, device)
    report = f"rank {rank} keeps {share.value:.1%} of the update's squared norm"
    if found.tensors:
        report += f"; {len(found.tensors)} tensors are saved whole"
    return found, report


def _from_models(
    adapter: Adapter | None, folder: Path, base: str, rank: int, trust: bool, device: Any
) -> tuple[Adapter, Share]:
    # Imported here, since they import transformers and factors alone do not need it.
    from relora.formats.transformers_model import load_model
    from relora.formats.vocabulary import grow_vocabulary, vocabulary_size
    from relora.methods.targets import select_targets
    from relora.restart import is_transposed
    from relora.run.checkpoint.write_weights import peft_options
    from relora.weights.experts import stack_names

    changes: dict[str, Change] = {}
    if adapter:
        config, stored = read_json(folder / "config.json"), map_base(folder)
        layout = find_layout(folder, config, stored, [adapter], True, trust)
        order_magnitudes(adapter, layout, stored)
        if with_peft.needs_peft(adapter, layout) and adapter.not_plain:
            tuned = with_peft.load_in_fp32(folder, layout)
            merged = with_peft.tensors_changed_by_peft(tuned, adapter, layout)
            changes = {name: Change(1, tensor) for name, tensor in merged.items()}
        elif folder == model_folder(base):
            return closest_adapter(name_parameters(adapter, layout), rank)
        else:
            changes = find_changes(adapter, 1, layout)

    model = load_model(folder, trust).model
    pretrained = load_model(model_folder(base), trust).model
    if folder != model_folder(base):  # a run may have added tokens
        grow_vocabulary(pretrained, vocabulary_size(model))
    before = pretrained.state_dict()
    after = model.state_dict()
    shapes = {name: tensor.shape for name, tensor in after.items()}
    shapes |= {n: c.replacement.shape for n, c in changes.items() if c.replacement is not None}
    if shapes != {name: tensor.shape for name, tensor in before.items()}:
        raise UserError(f"the tuned model has other shapes than {base}, so no adapter fits both.")
    stacks = stack_names(model)
    layers = {f"{n}.weight": n for n in select_targets(model, None, None, False).adapted}
    found = Adapter(folders=[folder])
    if adapter:
        found = Adapter(folders=adapter.folders, model_config=adapter.model_config)
    if read_trained_config(folder) != read_trained_config(model_folder(base)):
        found.model_config = read_trained_config(folder)
    share = Share()
    has_conv1d = False
    for name, start in before.items():
        task = name, after[name], [changes[name]] if name in changes else [], torch.float32
        exact = torch.cat([*merged_blocks([task], Totals())]).view(start.shape)
        update = exact.to(device) - copied(start, device, torch.float32)
        if not update.any():
            continue
        if name not in layers and name not in stacks:
            found.tensors[name] = exact
            continue
        owner = model.get_submodule(name.rpartition(".")[0])
        has_conv1d |= is_transposed(owner)
        is_flipped = is_transposed(owner) or getattr(owner, "is_transposed", False)
        matrices = (update.mT if is_flipped else update).unsqueeze(0).flatten(0, -3)
        a, b = (factor.cpu() for factor in closest_factors(matrices, rank, share))
        experts = len(update) if name in stacks else 0
        found.updates[layers.get(name, name)] = Update(a, b, 1.0, experts=experts)
    if not found.updates:
        raise UserError(f"no linear layer differs from that of {base}, so no adapter is needed.")
    options = peft_options(found, base, before) | {"fan_in_fan_out": has_conv1d}
    return for_serving(replace(found, config=options)), share
