"""transformers' `generate` on the model in training, which is left exactly as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, StoppingCriteriaList

from relora.fast.compiling import uncompiled
from relora.fast.packed import attends_by_example
from relora.loss import autocast
from relora.run.plan import Plan


def context_length(plan: Plan) -> int:
    """The most tokens that a prompt and its answer may have together."""
    limit = getattr(plan.empty_model.config.get_text_config(), "max_position_embeddings", None) or 0
    return max(limit, plan.data.longest) if limit > 0 else 10**9


@torch.no_grad()
def generate(
    model: Any,
    prompts: list[list[int]],
    plan: Plan,
    max_new_tokens: int,
    is_interrupted: Callable[[], bool] = lambda: False,
    **sampling: Any,
) -> list[list[int]]:
    """Return each prompt's new tokens, with the stop token if it came. Greedy without `sampling`.

    Under FSDP every process must call this.
    """
    device, pad = model.device, plan.stop_ids[0]
    rows = [torch.tensor(prompt) for prompt in prompts]
    input_ids = pad_sequence(rows, True, pad, padding_side="left")
    mask = pad_sequence([torch.ones_like(row) for row in rows], True, 0, padding_side="left")
    width = input_ids.shape[1]
    with _set_up_to_generate(model), autocast(plan.config, device), uncompiled(plan.config):
        # Replace the model's own settings, which may ask for beams or a repetition penalty.
        model.generation_config = GenerationConfig(
            max_new_tokens=min(max_new_tokens, context_length(plan) - width),
            eos_token_id=plan.stop_ids,
            pad_token_id=pad,
            use_cache=True,
            **sampling,
        )
        output = model.generate(
            input_ids=input_ids.to(device),
            attention_mask=mask.to(device),
            stopping_criteria=StoppingCriteriaList([lambda *_, **__: is_interrupted()]),
            synced_gpus=plan.config.fsdp,  # each forward pass gathers weights from all processes
        )
    answers = []
    for tokens in output[:, width:].tolist():
        text = list(takewhile(lambda token: token not in plan.stop_ids, tokens))
        answers.append(tokens[: len(text) + 1])
    return answers


@contextmanager
def _set_up_to_generate(model: Any) -> Iterator[None]:
    attention = model.config._attn_implementation
    is_packed = attends_by_example(model)  # that attention cannot use a key-value cache
    # Some models keep state from generating, such as Qwen-VL's position offsets.
    attributes: dict[nn.Module, dict[str, Any]] = {m: dict(vars(m)) for m in model.modules()}
    try:
        if is_packed:
            model.set_attn_implementation("sdpa")
        model.eval()
        yield
    finally:
        if is_packed:
            model.set_attn_implementation(attention)
        for module, before in attributes.items():
            vars(module).clear()
            vars(module).update(before)
