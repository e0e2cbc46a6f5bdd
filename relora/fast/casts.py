"""Keeps activations in the autocast type, where autocast alone would leave them in float32."""

import re
from typing import Any

import torch
from torch import nn

from relora.config import Config
from relora.weights.precision import bridge_to_float32, compute_dtype

# transformers' names for the norms whose output goes to q, k and v, or to gate and up.
_BEFORE_PROJECTIONS = re.compile(r"\.(input|post_attention|pre_feedforward)_layernorm$")


def has_bf16_residual(config: Config) -> bool:
    """Whether the residual stream is bf16, and not float32. In fp16 it could overflow."""
    return (config.mixed_precision, config.dtype) == ("bf16", "bfloat16")


def cast_activations(model: Any, config: Config) -> None:
    """Cast a norm's output once, so that the projections after it share one 16-bit input.

    For a bf16 residual stream, also cast the output of all else that would turn it to float32.
    """
    if config.mixed_precision in (None, "no"):
        return
    for name, module in model.named_modules():
        if type(module).__name__ == "DbrxExperts":  # its inputs must all have one type
            bridge_to_float32(module, torch.float32)
        is_embedding = isinstance(module, nn.Embedding) or module is model.get_input_embeddings()
        gives_float32 = is_embedding or re.search("Norm|Experts", type(module).__name__)
        if _BEFORE_PROJECTIONS.search(name) or (gives_float32 and has_bf16_residual(config)):
            module.register_forward_hook(_to_autocast_type)


def _to_autocast_type(_module: nn.Module, _args: Any, output: Any) -> Any:
    is_float = torch.is_tensor(output) and output.is_floating_point()
    return output.to(compute_dtype(output)) if is_float else output
