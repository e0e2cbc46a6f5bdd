"""The lines of metrics.jsonl, and the measurements in them."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from transformers import PreTrainedModel

from relora.methods.targets import decoder_blocks, model_width
from relora.util.files import explain_full_disk
from relora.weights.codes import Codes
from relora.weights.experts import QuantizedStack
from relora.weights.frozen_factors import FrozenFactors
from relora.weights.precision import QuantizedLinear

# The first key that is part of the GPU's name is used, so longer keys come first.
_PEAK_TERAFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}
_PEAK_TERAFLOPS |= {"A100": 312, "L40S": 362}


def describe_evaluation(metrics: dict[str, Any]) -> str:
    line = f"held-out loss {metrics['eval_loss']:.4f}, perplexity {metrics['eval_perplexity']:.2f}"
    if "eval_accuracy" in metrics:
        line += f", accuracy {metrics['eval_accuracy']:.1%}"
    for key, value in metrics.items():
        if key.startswith("eval_loss/"):
            line += f"; {key.removeprefix('eval_loss/')} {value:.4f}"
    return line


def append_metrics(path: Path, metrics: dict[str, Any]) -> None:
    """Append one line to the file. JSON has no NaN or infinity, so those become null."""
    finite = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
    with explain_full_disk(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(finite) + "\n")


def eval_metrics(
    step: int, loss: float, by_source: dict[str, float] | None = None
) -> dict[str, Any]:
    metrics = {"step": step, "eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700))}
    return metrics | {f"eval_loss/{name}": value for name, value in (by_source or {}).items()}


def peak_memory(device: torch.device) -> int:
    """Peak bytes: those that PyTorch allocated on a CUDA GPU, or else the resident set size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def peak_flops(device: torch.device, precision: str | None) -> float | None:
    """The GPU's peak dense 16-bit FLOP/s from its data sheet, or None if that is not known."""
    if device.type != "cuda" or precision == "no":
        return None
    name = torch.cuda.get_device_name(device)
    return next((tera * 1e12 for kind, tera in _PEAK_TERAFLOPS.items() if kind in name), None)


def flops_per_token(model: PreTrainedModel, length: int) -> float:
    """The FLOPs of training on one token: 6 per trained weight, and 4 per frozen weight.

    A frozen weight needs no gradient. Recomputation is not counted, and only the experts that a
    token visits are.
    """
    config = model.config.get_text_config()
    experts_visited = getattr(config, "num_experts_per_tok", 1)
    total = 6.0 * len(decoder_blocks(model)) * model_width(model) * length  # causal attention
    for module in {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}:
        if isinstance(module, nn.Embedding | Codes | FrozenFactors):
            continue
        if isinstance(module, QuantizedLinear):
            total += 4 * module.in_features * module.out_features
        if isinstance(module, QuantizedStack):
            total += 4 * module.shape[1:].numel() * experts_visited
        for weight in module.parameters(recurse=False):
            cost = 6 if weight.requires_grad else 4
            if weight.ndim == 3:
                total += cost * weight.shape[1:].numel() * experts_visited
            elif weight.ndim > 1:
                total += cost * weight.numel()
    return total
