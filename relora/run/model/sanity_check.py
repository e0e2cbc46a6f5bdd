"""A tiny forward and backward pass that detects models that this loop would train wrongly."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from relora.config import Config
from relora.fast import packed
from relora.loss import no_router_loss, router_weight
from relora.methods.targets import has_single_experts, text_modules, without_layer_numbers
from relora.util.errors import UserError, explain_out_of_memory, warn

_LENGTH, _HALF = 8, 4


@explain_out_of_memory("training")
def probe(model: Any, config: Config, device: torch.device) -> list[nn.Parameter]:
    """Refuse a model that fails on text, is not causal or has nothing that would be trained.

    Returns the trained parameters that get a gradient, in the order that they get it. The tokens
    are fixed, so every rank finds the same order.
    """
    kind = model.config.model_type
    ids = torch.arange(3, 3 + _LENGTH, device=device)[None]
    asked = {"output_router_logits": True} if router_weight(model) else {}
    try:
        with _influence_of_tokens(model) as sizes, discarding_gradients(model) as reached:
            output = model.eval()(input_ids=ids, use_cache=False, **asked)
            output.logits[:, :_HALF].float().square().mean().backward()
    except Exception as error:  # whatever the architecture's own code raises
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        fix = " Try --dtype float32." if re.search("(?i)float16|half", cause) else ""
        raise UserError(
            f"this {kind} model fails on a few tokens of text ({cause}).{fix}"
        ) from error
    if config.router_aux_loss_coef and not torch.is_tensor(getattr(output, "aux_loss", None)):
        raise no_router_loss(model)

    looks_ahead = any(size[_HALF:].sum() > 1e-4 * size.sum() for size in sizes)
    if looks_ahead or output.logits.shape[:2] != ids.shape:
        raise UserError(
            f"this {kind} model is not causal: a token's prediction depends on later tokens."
        )

    unreached = [n for n, p in model.named_parameters() if p.requires_grad and p not in reached]
    _check_reach(model, config, unreached)
    return list(reached)


def keeps_examples_apart(model: Any) -> bool:
    """Whether a packed example's output is independent of the example before it."""
    positions = torch.arange(_HALF, device=model.device).repeat(2)[None]
    return _halves_are_independent(model, position_ids=positions)


def check_sequences_can_split(model: Any) -> None:
    """Refuse a model that sequence parallelism would change. This replaces the model's attention.

    Each rank sees only a part of a sequence. So only attention may mix tokens, and a token's
    position must come from `position_ids`.
    """
    refusal = f"--sequence_parallel_size changes what this {model.config.model_type} model predicts"
    attention_inputs = []

    def attention(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> Any:
        if "sliding_window" not in options and getattr(module.config, "sliding_window", None):
            raise UserError(f"{refusal}, since its sliding window would be lost. Leave it out.")
        attention_inputs.append([part.detach().float() for part in (query, key, value)])
        mask = None if options.get("sliding_window") else mask  # the ranks build that mask anew
        return packed.attention(module, query, key, value, mask, **options)

    packed.attend_by_example(model, "relora_packed_check", attention)
    if not _halves_are_independent(model, bounds_on_cpu=np.array([0, _HALF, _LENGTH])):
        raise UserError(f"{refusal}, since not only attention mixes its tokens. Leave it out.")

    # Compare what the first layer gives to attention. Rounding grows from layer to layer, and in
    # bf16 it can move the logits as much as a wrong position does.
    in_sequence = attention_inputs[0]
    attention_inputs.clear()
    positions = torch.arange(_HALF, _LENGTH, device=model.device)[None]
    with torch.no_grad():
        model.eval()(input_ids=3 + positions, position_ids=positions, use_cache=False)
    for alone, whole in zip(attention_inputs[0], in_sequence, strict=True):
        if (alone - whole[:, :, _HALF:]).norm() > 0.02 * alone.norm():
            raise UserError(f"{refusal}, since it numbers the positions by itself. Leave it out.")


def _halves_are_independent(model: Any, **inputs: Any) -> bool:
    """Whether the output for the second half of a sequence is independent of the first half.

    The gradient shows that exactly. Comparing two outputs would not, since rounding can make a
    router pick other experts.
    """
    ids = torch.arange(3, 3 + _LENGTH, device=model.device)[None]
    was_training = model.training
    try:
        with _influence_of_tokens(model) as sizes, discarding_gradients(model):
            output = model.eval()(input_ids=ids, use_cache=False, **inputs)
            output.logits[:, _HALF:].float().square().mean().backward()
    except TypeError:  # the model does not take these inputs
        return False
    finally:
        model.train(was_training)
    return bool(sizes) and all(size[:_HALF].sum() <= 1e-5 * size.sum() for size in sizes)


@contextmanager
def _influence_of_tokens(model: Any) -> Iterator[list[torch.Tensor]]:
    """Yields a list that a backward pass fills with the gradient's norm at each token."""
    sizes = []

    def note(gradient: torch.Tensor) -> None:
        per_token = gradient.flatten(0, -2)[-_LENGTH:]  # skip any virtual prompt tokens
        if len(per_token) == _LENGTH:
            sizes.append(per_token.float().norm(dim=1))

    def watch(module: Any, args: Any, embedded: torch.Tensor) -> torch.Tensor:
        embedded = embedded if embedded.requires_grad else embedded.detach().requires_grad_()
        embedded.register_hook(note)
        return embedded.clone()

    with model.get_input_embeddings().register_forward_hook(watch):
        yield sizes


@contextmanager
def discarding_gradients(
    model: nn.Module, summarise: Callable[[Any], Any] = lambda gradient: None
) -> Iterator[dict[nn.Parameter, Any]]:
    """Free each gradient as it arrives, since all may not fit. Yields a dict of their summaries."""
    reached = {}

    def discard(parameter: nn.Parameter) -> None:
        reached[parameter] = summarise(parameter.grad)
        parameter.grad = None

    with ExitStack() as hooks:
        for parameter in model.parameters():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(discard))
        yield reached


def _check_reach(model: Any, config: Config, unreached: list[str]) -> None:
    missed = [name for name in unreached if not has_single_experts([name])]
    if not missed:
        return
    if len(missed) == sum(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(
            f"nothing that this run trains, such as {missed[0]}, gets a gradient from text. "
            "Choose other modules to train."
        )
    if any(name.endswith("_rows.weight") for name in missed):
        raise UserError(
            "this model reads its head's weight directly, so single rows of it cannot be trained, "
            "and it could not learn its special tokens. Add the head to --modules_to_save."
        )
    adapters = [name.partition(".lora_")[0] for name in missed if ".lora_" in name]
    kinds = ", ".join(without_layer_numbers(adapters))
    # These inits subtract the initial B @ A from the weight. A model that reads the weight
    # directly skips the adapter, which would add it back.
    is_offset = config.lora_init != "random" or config.restart_init == "orthogonal"
    if is_offset and {f"{name}.base_layer" for name in adapters} & {*text_modules(model)}:
        raise UserError(
            f"the adapters of {kinds} get no gradient from text, so they can only start at random. "
            "Leave them out of --target_modules."
        )
    if adapters:
        warn(f"{_LENGTH} tokens of text do not reach these adapters, which may not learn: {kinds}.")
