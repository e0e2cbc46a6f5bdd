"""--sample_prompt: what the model writes, and whether it stops."""

import dataclasses
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from relora.data.chat.templates import Template
from relora.distributed.processes import on_main
from relora.formats.saved_model import SavedModel, model_of_run
from relora.methods.table import EVALUATION
from relora.run.metrics.generate import context_length, generate
from relora.run.model.load import free_device_memory, load_weights
from relora.run.model.prepare import prepare_model
from relora.run.plan import Phase, Plan
from relora.util.errors import explain_out_of_memory

_TEXT_TOKENS, _CHAT_TOKENS = 80, 256  # a response needs room to end


def load_for_evaluation(plan: Plan, accelerator: Accelerator) -> PreTrainedModel:
    weights, _ = load_weights(plan, Phase(EVALUATION, 0, 0), plan.source, False, accelerator)
    prepare_model(weights.model, plan, accelerator.device)
    return weights.model


def load_result(plan: Plan, accelerator: Accelerator) -> PreTrainedModel:
    """Load the run's result in training's types and sharding, so that it fits as training did."""
    free_device_memory(accelerator)
    run = Path(str(plan.config.output_dir))
    source = SavedModel(str(run / "final"))
    if plan.config.quantize:  # quantizing final/ would round the run's updates away
        source = plan.on_current_base(on_main(accelerator, lambda: model_of_run(run)))
    plan = dataclasses.replace(plan, config=dataclasses.replace(plan.config, eval_only=True))
    return load_for_evaluation(plan.starting_from(source, None), accelerator)


@explain_out_of_memory("sampling from the model")
def sample(model: PreTrainedModel, plan: Plan) -> str:
    """Generate from --sample_prompt. Returns the text with special tokens, and how it ended."""
    prompt, decode = _prompt_ids(plan), plan.tokenizer.decode
    if len(prompt) >= context_length(plan):
        return f"No sample: the {len(prompt)} tokens of --sample_prompt fill the model's context."
    torch.manual_seed(plan.config.seed)
    limit = _CHAT_TOKENS if plan.data.end_token else _TEXT_TOKENS
    (tokens,) = generate(model, [prompt], plan, limit, do_sample=True, temperature=0.7, top_k=20)
    ending = f"The model had not stopped after {len(tokens)} tokens."
    if tokens[-1] in plan.stop_ids:
        ending = f"The model stopped by itself after {len(tokens)} tokens, at {decode(tokens[-1])}."
    return f"A sample:\n\n{decode(prompt + tokens)}\n\n{ending}"


def _prompt_ids(plan: Plan) -> list[int]:
    tokenizer, text = plan.tokenizer, str(plan.config.sample_prompt)
    if plan.data.end_token:  # the data has chats
        template = Template(tokenizer, tokenizer.get_chat_template())
        kwargs = plan.data.thinking_modes[0][0] if plan.data.thinking_modes else {}
        chat = template.apply([{"role": "user", "content": text}], [], True, kwargs)
        return tokenizer(chat, add_special_tokens=False).input_ids
    ids = tokenizer(text).input_ids
    return ids[:-1] if ids[1:] and ids[-1] == tokenizer.eos_token_id else ids
