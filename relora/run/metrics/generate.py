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
from relora.util.errors import UserError

_PROBE_TOKENS = 32


def context_length(plan: Plan) -> int:
    """The most tokens that a prompt and its answer may have together."""
    limit = getattr(plan.empty_model.config.get_text_config(), "max_position_embeddings", None) or 0
    return max(limit, plan.data.longest) if limit > 0 else 10**9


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
    width = max(map(len, prompts))
    limit = min(max_new_tokens, context_length(plan) - width)
    output = _generate(model, prompts, plan, is_interrupted, max_new_tokens=limit, **sampling)
    answers = []
    for tokens in output.sequences[:, width:].tolist():
        text = list(takewhile(lambda token: token not in plan.stop_ids, tokens))
        answers.append(tokens[: len(text) + 1])
    return answers


def padding_changes_logits(model: Any, prompt: list[int], plan: Plan) -> bool:
    """True for a model that counts or reads the padding before a prompt, as BART and RWKV do."""
    longer = prompt[:_PROBE_TOKENS]
    shorter = longer[: len(longer) // 2]
    alone, padded = (
        _generate(model, batch, plan, max_new_tokens=1, output_logits=True).logits[0][0]
        for batch in ([shorter], [shorter, longer])
    )
    tolerance = 1e-3 if plan.config.mixed_precision == "no" else 0.1  # 16-bit kernels differ
    return bool((alone - padded).norm() > tolerance * alone.norm())


@torch.no_grad()
def _generate(
    model: Any,
    prompts: list[list[int]],
    plan: Plan,
    is_interrupted: Callable[[], bool] = lambda: False,
    **settings: Any,
) -> Any:
    device, pad = model.device, plan.stop_ids[0]
    rows = [torch.tensor(prompt) for prompt in prompts]
    input_ids = pad_sequence(rows, True, pad, padding_side="left")
    mask = pad_sequence([torch.ones_like(row) for row in rows], True, 0, padding_side="left")
    with _set_up_to_generate(model), autocast(plan.config, device), uncompiled(plan.config):
        # Replace the model's own settings, which may ask for beams or a repetition penalty.
        model.generation_config = GenerationConfig(
            eos_token_id=plan.stop_ids,
            pad_token_id=pad,
            use_cache=True,
            return_dict_in_generate=True,
            **settings,
        )
        try:
            return model.generate(
                input_ids=input_ids.to(device),
                attention_mask=mask.to(device),
                stopping_criteria=StoppingCriteriaList([lambda *_, **__: is_interrupted()]),
                synced_gpus=plan.config.fsdp,  # each forward pass gathers from all processes
            )
        except Exception as error:  # some architectures can be trained, but have no working cache
            raise UserError(
                f"transformers cannot generate with this {model.config.model_type} model "
                f"({error!r:.200}). Leave out --eval_generations and --sample_prompt."
            ) from error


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
