"""Activation memory per token, computed from the widths of a model's layers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from relora.config import Config
from relora.fast.activations import is_plain_rms_norm, is_swiglu_mlp
from relora.fast.casts import has_bf16_residual
from relora.weights.experts import Stack
from relora.weights.precision import is_plain_linear

# A model with such a setting changes what its head returns, so its loss is not chunked.
_CHANGES_LOGITS = re.compile("final_logit_softcapping|logits?_(scal|soft_cap).*|lm_head_multiplier")


@dataclass(frozen=True)
class BlockBytes:
    saved: float  # kept for the backward pass
    working: float  # needed in addition while the block runs
    widest: float  # one tensor of the MLP's width


@dataclass(frozen=True)
class _Product:
    """A matrix multiplication, with its input and output widths for one token."""

    name: str
    inputs: float
    outputs: float
    is_adapted: bool


def compute_bytes(config: Config) -> int:
    """Return the bytes per number in a matmul."""
    return 4 if config.mixed_precision == "no" else 2


def residual_bytes(config: Config) -> int:
    return 2 if has_bf16_residual(config) else 4


def block_bytes(
    model: PreTrainedModel, block: nn.Module, config: Config, length: int, on_cpu: bool
) -> BlockBytes:
    text, size = model.config.get_text_config(), compute_bytes(config)
    hidden = model.get_input_embeddings().weight.shape[1]
    products = list(_products(block, getattr(text, "num_experts_per_tok", None) or 1))
    widest = max((product.inputs for product in products), default=hidden)
    norms = [module for module in block.modules() if "Norm" in type(module).__name__]

    # Two outputs, the attention's and the MLP's, are only added to the residual stream.
    numbers = sum(product.outputs for product in products) - 2 * hidden
    numbers += widest * _mlp_intermediates(block, products, config)
    if not on_cpu:
        numbers += _repeated_keys_and_values(block, config)
    numbers /= config.tensor_parallel_size
    numbers += 3 * hidden  # the inputs of q, k and v, of the attention's output, and of the MLP
    saved = size * numbers
    for norm in norms:  # each saves its input, and only our RMSNorm does not upcast it first
        is_lean = config.fast_paths and is_plain_rms_norm(norm)
        saved += hidden * (residual_bytes(config) if is_lean else 4)
    saved += sum(_adapter_bytes(product, config) for product in products if product.is_adapted)

    drops = getattr(text, "attention_dropout", 0) or getattr(text, "attn_pdrop", 0)
    scores = 0  # fused attention stores no scores, but on a CPU it does not support dropout
    if (config.attn_implementation or text._attn_implementation) == "eager" or (drops and on_cpu):
        scores = 4 * getattr(text, "num_attention_heads", 0) * length
    saved += scores * (3 if drops else 1)
    # The gradients of two tensors of the MLP's width, of the residual stream and of the scores.
    widest /= config.tensor_parallel_size
    working = 2 * size * widest + 3 * residual_bytes(config) * hidden + 2 * scores
    return BlockBytes(saved, working, size * widest)


def has_chunked_loss(model: PreTrainedModel, config: Config) -> bool:
    settings = vars(model.config.get_text_config()).items()
    changes = any(_CHANGES_LOGITS.fullmatch(k) and value not in (None, 1) for k, value in settings)
    is_adapted = isinstance(model.get_output_embeddings(), BaseTunerLayer)
    return config.fast_paths and not (changes or is_adapted)


def learns(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _products(module: nn.Module, experts_visited: int) -> Iterator[_Product]:
    for name, child in module.named_children():
        is_adapted = isinstance(child, BaseTunerLayer)
        layer = child.get_base_layer() if is_adapted else child  # type: ignore[operator]
        is_stack = isinstance(layer, Stack)
        if is_stack or is_plain_linear(layer):
            outputs, inputs = layer.weight.shape[-2:]  # type: ignore[index]
            if isinstance(layer, Conv1D) or getattr(layer, "transposed", False):
                outputs, inputs = inputs, outputs
            count = experts_visited if is_stack else 1
            yield _Product(name, count * inputs, count * outputs, is_adapted)
        elif isinstance(child, nn.ModuleList) and "expert" in name:
            for expert in list(child)[:experts_visited]:
                yield from _products(expert, 1)
        else:
            yield from _products(child, experts_visited)


def _mlp_intermediates(block: nn.Module, products: list[_Product], config: Config) -> int:
    """How many tensors of the MLP's width are saved between its first products and its last."""
    if config.fast_paths and any(map(is_swiglu_mlp, block.modules())):
        # Checkpointing recomputes one. Only with dropout is it alive beside two gradients.
        return 1 if config.gradient_checkpointing and config.lora_dropout else 0
    if any(type(module).__name__ == "NewGELUActivation" for module in block.modules()):
        return 4  # it is not fused, so each elementary operation saves a tensor
    is_gated = any(re.search("gate|w3", product.name) for product in products)
    return 2 if is_gated else 1


def _repeated_keys_and_values(block: nn.Module, config: Config) -> int:
    """The numbers that a GPU adds where its attention kernel needs a key head for each query head.

    That is so for packed examples, in float32, and before Ampere, which is where fp16 is used.
    """
    if config.mixed_precision == "bf16" and not (config.packing or config.separate_documents):
        return 0
    groups = max(getattr(module, "num_key_value_groups", 1) for module in block.modules())
    widths = {product.name: product.outputs for product in _products(block, 1)}
    return int((groups - 1) * (widths.get("k_proj", 0) + widths.get("v_proj", 0)))


def _adapter_bytes(product: _Product, config: Config) -> float:
    size = compute_bytes(config)
    total: float = size * config.lora_r
    if config.use_dora:
        total += 2 * size * product.outputs
    if config.lora_dropout:  # the fast path saves a mask, and PEFT the dropped input as well
        total += product.inputs * (1 if config.fast_paths and not config.use_dora else 2 * size)
    return total
