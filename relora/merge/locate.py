"""Finding and reading the adapter that `--adapter` names, and finding its base model."""

from dataclasses import replace
from pathlib import Path

import torch

from relora.formats.adapter import Adapter
from relora.formats.nemo import NEMO_CONFIG, read_nemo
from relora.formats.opennmt import read_opennmt
from relora.formats.peft import read_peft
from relora.formats.run_folder import DENSE_BASE, MANIFEST, is_run_folder, numbered_checkpoints
from relora.formats.saved_model import SavedModel, check_is_last_step, find_model, model_of_run
from relora.formats.swift import read_swift
from relora.formats.weight_files import copied
from relora.util.errors import UserError, warn
from relora.util.hub import at_revision, holds_model, holds_weights, model_folder, read_json

_CONFIG = "adapter_config.json"
_OTHER_FORMATS = {
    "*adapters.safetensors": "MLX's",
    "adapters.npz": "MLX's",
    "*.gguf": "llama.cpp's GGUF",
    "*.lora.h5": "Keras'",
    "*.onnx_adapter": "ONNX Runtime's",
    "lit_model.pth.lora": "LitGPT's",
    "pytorch_adapter.bin": "AdapterHub's",
    "pytorch_lora_weights.*": "Diffusers'",
    "context/model.yaml": "NeMo 2's",
}


def resolve_adapter(name: str) -> tuple[Path | None, SavedModel | None]:
    """Return the file or folder that holds the adapter, and the base model that it names.

    A checkpoint of fully trained weights has no adapter, and is its own base.
    """
    path = Path(name).expanduser()
    if path.is_file() and not path.name.startswith(("adapter_model.", _CONFIG)):
        _refuse_other_formats(path)
        return path, None
    folder = path.parent if path.is_file() else model_folder(name)
    if is_run_folder(folder) or (folder / MANIFEST).is_file():
        saved = model_of_run(folder) if is_run_folder(folder) else find_model(str(folder))
        return saved.adapter, replace(saved, is_dense=saved.is_dense or not saved.adapter)
    if (folder / NEMO_CONFIG).is_file():
        return folder, None
    _refuse_other_formats(folder)
    chosen = folder if (folder / _CONFIG).is_file() else _inner_adapter(folder)
    check_is_last_step(folder, chosen)
    if chosen != folder:
        return resolve_adapter(str(chosen))
    config = read_json(folder / _CONFIG)
    base = config.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        return folder, None
    # A model beside the adapter may be a base that training has changed, or a merge of the two.
    if holds_model(folder) and Path(base).resolve() != folder.resolve():
        return folder, None
    return folder, SavedModel(at_revision(base, config.get("revision")))


def _inner_adapter(folder: Path) -> Path:
    """Return the only adapter in a subfolder. Of checkpoint-N folders, only the newest counts."""
    steps = list(numbered_checkpoints(folder).values())
    # SWIFT keeps every adapter in a subfolder, and PEFT those not named "default".
    inner = [p.parent for p in folder.glob(f"*/{_CONFIG}") if p.parent.name != "extra_states"]
    others = [path for path in inner if path.resolve() not in map(Path.resolve, steps)]
    choices = [*steps[-1:], *others]
    if len(choices) != 1:
        names = ", ".join(sorted(map(str, choices))) or f"a folder with {_CONFIG}"
        raise UserError(f"{folder} holds {len(choices) or 'no'} adapters. Pass one: {names}.")
    if steps and holds_weights(folder):
        raise UserError(f"{folder} holds weights that may be newer than {steps[-1]}. Pass that.")
    return choices[0]


def _refuse_other_formats(path: Path) -> None:
    for pattern, owner in _OTHER_FORMATS.items():
        is_found = path.match(pattern) if path.is_file() else any(path.glob(pattern))
        if is_found and not holds_weights(path):
            raise UserError(
                f"{path} is in {owner} format, which is not supported. "
                "Merge it with that tool, or export it as a PEFT adapter."
            )


def read_any_adapter(path: Path) -> Adapter:
    """Detect an adapter's format, read it, and run the checks that do not need the base."""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(262)
        is_tar = start[257:] == b"ustar" or start[:3] == b"\x1f\x8b\x08"
        adapter = read_nemo(path) if is_tar else read_opennmt(path)
    elif not (path / _CONFIG).is_file():
        adapter = read_nemo(path)
    elif read_json(path / _CONFIG).get("swift_type"):
        adapter = read_swift(path)
    else:
        adapter = read_peft(path, mapped=True)

    if not adapter.updates and not (adapter.not_plain and adapter.tensors):
        raise UserError(f"{path} holds no LoRA factors. Save the adapter again, unsharded.")
    _check_trained(adapter, path)
    return adapter


def _check_trained(adapter: Adapter, path: Path) -> None:
    untrained = set()
    # Just after a restart, our updates are zero and all that was learnt may be in the base.
    has_more = bool(adapter.tensors or adapter.token_rows or (path / DENSE_BASE).is_dir())
    for module, update in adapter.updates.items():
        has_more |= update.magnitude is not None or update.bias is not None
        for factor in (update.A, update.B):
            if factor.dim() < 2 or not factor.numel() or not factor.is_floating_point():
                raise UserError(f"{module} in {path} has an empty or bad factor. Save it again.")
            values = copied(factor, dtype=torch.float32)
            if not values.any():
                untrained.add(module)
            if not torch.isfinite(values.sum() * update.scale):
                raise UserError(
                    f"{module} in {path} is NaN or infinite. Use an earlier checkpoint."
                )
    zero, total = len(untrained), len(adapter.updates)
    if zero == total and not has_more:
        raise UserError(f"all updates in {path} are zero, as before training. Pass a trained one.")
    if zero:
        warn(f"{zero} of the {total} updates in {path} are zero, as they are before training")
