"""How the base was quantized while an adapter was trained on it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from relora.formats.adapter import Adapter
from relora.formats.layout import Layout
from relora.formats.model_config import trained_config_path
from relora.util.errors import UserError
from relora.util.hub import holds_model, quantization_entries, read_json
from relora.weights.quantize import dequantize, quantize

_EXACT_INSTEAD = "Pass --quantize none to merge into the unquantized base."


@dataclass(frozen=True)
class Quantization:
    kind: str  # nf4, fp4 or int8
    double: bool = False
    skipped: tuple[str, ...] = ()  # as transformers' llm_int8_skip_modules

    def __str__(self) -> str:
        return f"rounded to {self.kind}, as QLoRA saw it (--quantize none leaves it exact)"

    def quantizers(self, layout: Layout) -> dict[str, Callable[[torch.Tensor], torch.Tensor]]:
        """Map each quantized weight to a function that rounds it as bitsandbytes does."""
        from relora.weights.precision import quantizable_layers  # which imports transformers

        names = [f"{n}.weight" for n in quantizable_layers(layout.model) if not self._skips(n)]
        if rearranged := layout.converted.intersection(names):
            raise UserError(f"{min(rearranged)} is stored in another layout. {_EXACT_INSTEAD}")
        stored = [name for name in names if name in layout.stored_as]
        return {name: partial(self._values, name in layout.transposed) for name in stored}

    def _values(self, transposed: bool, weight: torch.Tensor) -> torch.Tensor:
        if transposed:  # Conv1D becomes a linear layer first, which changes what a block holds
            return self._values(False, weight.T).T
        return dequantize(*quantize(weight, self.kind, self.double))

    def _skips(self, module: str) -> bool:
        return any(re.match(key, module) or f".{key}." in f".{module}." for key in self.skipped)


def recorded_quantization(adapters: list[Adapter]) -> Quantization | None:
    """Return how the base was quantized in training, according to the adapters' files."""
    found = set(map(_recorded, adapters))
    if len(found) > 1:
        raise UserError(
            "the adapters were trained on differently quantized bases. Choose one with --quantize."
        )
    return next(iter(found), None)


def _recorded(adapter: Adapter) -> Quantization | None:
    if adapter.config.get("init_lora_weights") == "loftq":  # which quantizes the base by itself
        return None
    folders = list(adapter.folders)
    if base := adapter.config.get("base_model_name_or_path"):
        folders.append(Path(base))
    for folder in folders:
        if not (settings := _settings_in(folder)):
            continue
        method = settings.get("quant_method") or "bitsandbytes"
        if method in ("bitsandbytes", "bnb"):
            return _from_bitsandbytes(settings)
        # Only the adapter's own record matters here. A quantized base is refused elsewhere, so the
        # user must have passed an unquantized one.
        if folder in adapter.folders and method not in ("fp8", "mxfp4"):
            raise UserError(
                f"the adapter in {folder} was trained on a base quantized with {method}, "
                f"which cannot be reproduced here. {_EXACT_INSTEAD}"
            )
    return None


def _settings_in(folder: Path) -> dict[str, Any]:
    """Return the folder's `quantization_config`, or ms-swift's arguments, with similar keys."""
    config = trained_config_path(folder)
    if config and (entries := quantization_entries(read_json(config))):
        return entries[0]
    if holds_model(folder):  # a model's args.json is from an earlier run
        return {}
    for path in filter(Path.is_file, [folder / "args.json", folder / "sft_args.json"]):
        arguments = read_json(path)
        if bits := arguments.get("quant_bits") or arguments.get("quantization_bit"):
            return arguments | {"load_in_8bit": bits == 8}
    return {}


def _from_bitsandbytes(settings: dict[str, Any]) -> Quantization:
    skipped = tuple(settings.get("llm_int8_skip_modules") or ())
    if settings.get("load_in_8bit"):
        return Quantization("int8", skipped=skipped)
    kind = "nf4" if settings.get("bnb_4bit_quant_type") == "nf4" else "fp4"
    return Quantization(kind, bool(settings.get("bnb_4bit_use_double_quant")), skipped)
