"""Computes the LM head and the cross-entropy in chunks, so the full logits are never in memory."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from relora.fast.hooks import is_hooked
from relora.weights.precision import LowPrecisionLinear, compute_dtype
from relora.weights.token_rows import TokenRows, token_rows

# Logits in one chunk. A GPU needs more of them to stay busy.
_CHUNK = {"cpu": 2**24}
_GPU_CHUNK = 2**26


def logits_in_a_chunk(device_type: str, is_trained: bool) -> int:
    """A GPU's chunks are larger for a trained head, since each adds to its whole gradient."""
    return _CHUNK.get(device_type, 2 * _GPU_CHUNK if is_trained else _GPU_CHUNK)


@torch.no_grad()
def head_gives_the_logits(model: PreTrainedModel, device: torch.device) -> bool:
    """Whether the head is a plain linear layer whose output the model returns unchanged.

    This is false for a head with an adapter, and for a model that caps or scales its logits.
    """
    head = model.get_output_embeddings()
    if type(head) not in (nn.Linear, LowPrecisionLinear):
        return False
    ids = torch.arange(3, device=device)[None]
    large = torch.linspace(-1000, 1000, 3 * head.out_features, device=device).view(1, 3, -1)
    stand_in = torch.ones(1, 1, 1, device=device)
    try:
        for returned in (large, stand_in):
            with _replaced_head(model, lambda _, returned=returned: returned.clone()):  # type: ignore[misc]
                if not torch.equal(model(input_ids=ids, use_cache=False).logits, returned):
                    return False
    except (RuntimeError, IndexError):  # the model processes the head's output further
        return False
    return True


class _ChunkingHead:
    """Replaces a head's `forward`. While `targets` is set, it returns the loss, not logits."""

    def __init__(self, head: nn.Linear, trained: TokenRows | None) -> None:
        self._head, self._logits, self._trained = head, head.forward, trained
        self.targets: tuple[torch.Tensor, torch.Tensor] | None = None  # positions and tokens

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        if self.targets is None:
            return self._logits(hidden)
        return chunked_loss(self._head, *self.targets, hidden, self._trained)


def skip_logits_if_possible(model: PreTrainedModel, device: torch.device) -> None:
    if head_gives_the_logits(model, device):
        head, layers = model.get_output_embeddings(), token_rows(model).items()
        trained = next((rows for name, rows in layers if model.get_submodule(name) is head), None)
        head.forward = _ChunkingHead(head, trained)


def can_skip_logits(model: PreTrainedModel) -> bool:
    if not isinstance(getattr(model.get_output_embeddings(), "forward", None), _ChunkingHead):
        return False
    watched = [] if isinstance(model, FSDPModule) else [model]  # FSDP has hooks of its own there
    return not is_hooked(model.get_output_embeddings(), *watched)


def forward_without_logits(
    model: nn.Module,
    inputs: dict[str, torch.Tensor],
    positions: torch.Tensor,
    targets: torch.Tensor,
) -> tuple[Any, torch.Tensor]:
    """Return the model's output without logits, and the summed loss. `model` may be in DDP."""
    plain: Any = getattr(model, "module", model)
    head = plain.get_output_embeddings().forward
    head.targets = positions, targets
    try:
        output = model(**inputs, use_cache=False)
    finally:
        head.targets = None
    loss = output.logits.sum()
    return dataclasses.replace(output, logits=None), loss


@contextmanager
def _replaced_head(
    model: PreTrainedModel, function: Callable[[torch.Tensor], torch.Tensor]
) -> Iterator[None]:
    """Temporarily replace the head's `forward` with `function`."""
    head = model.get_output_embeddings()
    patched = vars(head).get("forward")  # already patched if token rows are trained
    head.forward = function
    try:
        yield
    finally:
        del head.forward
        if patched:
            head.forward = patched


def chunked_loss(
    head: nn.Linear,
    positions: torch.Tensor,
    targets: torch.Tensor,
    hidden: torch.Tensor,
    trained: TokenRows | None = None,
) -> torch.Tensor:
    """Return the summed loss at `positions` of the flattened batch. Others get no logits."""
    rows = hidden.flatten(0, 1).index_select(0, positions)
    rows = rows.to(compute_dtype(rows))
    needs_grad = torch.is_grad_enabled()
    token_logits, index = (trained.logits(rows), trained.index) if trained else (None, None)
    loss = _ChunkedLoss.apply(
        rows, head.weight, head.bias, token_logits, index, targets, needs_grad
    )
    return loss.view(1, 1, 1).clone()  # FSDP warns of an output that is a view


class _ChunkedLoss(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass, so backward only has to scale them.

    `rows` has one hidden state for each target. `token_logits` has the logits of the tokens in
    `index` (see `TokenRows`), which replace those that `weight` would give.
    """

    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        token_logits: torch.Tensor | None,
        index: torch.Tensor,
        targets: torch.Tensor,
        needs_grad: bool,
    ) -> torch.Tensor:
        ctx.gradients = d_rows, d_weight, d_bias, d_token_logits = [
            torch.zeros_like(tensor, dtype=torch.float32) if needs_grad and needed else None  # type: ignore[arg-type]
            for tensor, needed in zip(
                (rows, weight, bias, token_logits), ctx.needs_input_grad, strict=False
            )
        ]
        most = logits_in_a_chunk(rows.device.type, weight.requires_grad)
        weight, loss = weight.to(rows.dtype), rows.new_zeros((), dtype=torch.float32)
        chunks = math.ceil(len(rows) * len(weight) / most)
        size = math.ceil(len(rows) / chunks) if chunks else 1
        # Pad the vocabulary to a multiple of 16 for faster matmuls. The softmax ignores the -inf.
        vocab = len(weight)
        padding = 0 if rows.device.type == "mps" else -vocab % 16  # MPS ignores strides
        buffer = rows.new_empty(size, vocab + padding)
        buffer_fp32 = buffer.float()  # the buffer itself, if that is float32
        for start in range(0, len(rows), size):
            x, wanted = rows[start : start + size], targets[start : start + size, None]
            buffer[:, vocab:] = -torch.inf
            torch.mm(x, weight.T, out=buffer[: len(x), :vocab])
            logits = buffer_fp32[: len(x)].copy_(buffer[: len(x)])
            if token_logits is not None:
                logits.index_copy_(1, index, token_logits[start : start + size].float())
            if bias is not None:
                logits[:, :vocab] += bias
            torch.log_softmax(logits, 1, out=logits)
            loss -= logits.gather(1, wanted).sum()
            if not needs_grad:
                continue
            logits.exp_().scatter_(1, wanted, -1.0, reduce="add")
            if d_bias is not None:
                d_bias += logits[:, :vocab].sum(0)
            if d_token_logits is not None:
                d_token_logits[start : start + size] = logits.index_select(1, index)
                logits.index_fill_(1, index, 0)
            d_logits = buffer[: len(x)].copy_(logits)[:, :vocab]
            if d_rows is not None:
                d_rows[start : start + size] = d_logits @ weight
            if d_weight is not None and x.dtype == torch.float32:
                d_weight.addmm_(d_logits.T, x)
            elif d_weight is not None and x.dtype == torch.bfloat16:
                d_weight += d_logits.T @ x
            elif d_weight is not None:
                # A sum over thousands of tokens may overflow fp16, whatever the loss scale.
                bound = x.abs().sum(0, dtype=torch.float32).max()
                shrink = (2 * bound / torch.finfo(x.dtype).max).clamp(min=1)
                d_weight.addcmul_(d_logits.T @ (x / shrink), shrink[None])
        return loss

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> Any:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = (None if part is None else part.mul_(scale) for part in gradients)
        return *scaled, None, None, None
