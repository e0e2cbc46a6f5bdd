"""--sample_prompt: what the exported model writes, and whether it stops."""

from pathlib import Path

import torch

from relora.data.chat.templates import Template
from relora.fast.kernels import remove_liger
from relora.formats.side_files import stop_ids
from relora.formats.transformers_model import load_model, stored_dtype
from relora.run.plan import Plan
from relora.util.errors import explain_out_of_memory

_TEXT_TOKENS, _CHAT_TOKENS = 80, 256  # a response needs room to end


@explain_out_of_memory("sampling from the model")
def sample(folder: Path, plan: Plan, device: torch.device) -> str:
    """Generate from --sample_prompt. Returns the text with special tokens, and how it ended."""
    config, tokenizer = plan.config, plan.tokenizer
    if config.fsdp or config.quantize:  # the whole model may not fit the device
        device = torch.device("cpu")
    remove_liger()
    model = load_model(folder, config.trust_remote_code).model
    model = model.to(device, torch.float32 if device.type == "cpu" else stored_dtype(folder))
    prompt = _prompt_ids(plan)
    inputs = torch.tensor([prompt], device=device)
    room = getattr(model.config, "max_position_embeddings", 1024) - len(prompt)
    if room < 1:
        return f"No sample: the {len(prompt)} tokens of --sample_prompt fill the model's context."
    torch.manual_seed(config.seed)
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=min(room, _CHAT_TOKENS if plan.data.end_token else _TEXT_TOKENS),
        do_sample=True,
        temperature=0.7,
        top_k=20,
        pad_token_id=tokenizer.eos_token_id,
    )[0].tolist()
    count = len(output) - len(prompt)
    ending = f"The model had not stopped after {count} tokens."
    if output[-1] in stop_ids(model.generation_config.to_dict()):
        ending = (
            f"The model stopped by itself after {count} tokens, at {tokenizer.decode(output[-1])}."
        )
    return f"A sample:\n\n{tokenizer.decode(output, skip_special_tokens=False)}\n\n{ending}"


def _prompt_ids(plan: Plan) -> list[int]:
    tokenizer, text = plan.tokenizer, str(plan.config.sample_prompt)
    if plan.data.end_token:  # the data has chats
        template = Template(tokenizer, tokenizer.get_chat_template())
        kwargs = plan.data.thinking_modes[0][0] if plan.data.thinking_modes else {}
        chat = template.apply([{"role": "user", "content": text}], [], True, kwargs)
        return tokenizer(chat, add_special_tokens=False).input_ids
    ids = tokenizer(text).input_ids
    return ids[:-1] if ids[1:] and ids[-1] == tokenizer.eos_token_id else ids
