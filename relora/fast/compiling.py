"""torch.compile on each block, such that all blocks share a few graphs."""

from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch
from torch import nn

from relora.config import Config
from relora.formats.transformers_model import blocks_of


def compile_blocks(model: Any) -> None:
    # transformers sets and resets a variable inside a block. Under activation checkpointing, the
    # compiler would give up on the whole block for that.
    import_module("torch._dynamo").config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    for block in blocks_of(model):
        block.compile()
    # With frozen embeddings, only the first block's input would not require a gradient, and that
    # block would be compiled separately.
    model.get_input_embeddings().register_forward_hook(_with_gradient)


def uncompiled(config: Config) -> AbstractContextManager:
    """Turn off torch.compile for evaluation, which is too short to be worth compiling."""
    return torch.compiler.set_stance("force_eager") if config.compile else nullcontext()


def _with_gradient(_: nn.Module, args: Any, embedded: torch.Tensor) -> torch.Tensor:
    is_missing = torch.is_grad_enabled() and not embedded.requires_grad
    return embedded.detach().requires_grad_().clone() if is_missing else embedded
