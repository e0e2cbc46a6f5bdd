"""LongLoRA with restarts: shifted sparse attention in training, and trained embeddings and norms.

python examples/longlora.py HuggingFaceTB/SmolLM2-135M book.txt OUTPUT_DIR [LENGTH]

The result is used with ordinary attention. Beyond the model's own length, also scale its positions.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # unless relora is installed

from examples.text_batches import text_batches
from relora import ReLoRA

GROUPS = 4


def shifted_sparse_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Tokens attend within their group. Half of the heads shift their groups by half a group.

    The shifted heads begin with a half group: rolling the sequence would let its start see its end.
    """
    heads, length = query.shape[1:3]
    key, value = (part.repeat_interleave(heads // part.shape[1], 1) for part in (key, value))
    size, halves = max(2, length // GROUPS), []
    for own, first in ((slice(heads // 2), size), (slice(heads // 2, None), size // 2)):
        cuts = list(range(first, length, size))
        groups = zip(
            *(part[:, own].tensor_split(cuts, 2) for part in (query, key, value)), strict=True
        )
        scale = options.get("scaling")
        outputs = [
            scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale) for q, k, v in groups
        ]
        halves.append(torch.cat(outputs, 2))
    return torch.cat(halves, 1).transpose(1, 2), None


def main(base: str, text: str, output_dir: str, length: str = "1024") -> PeftModel:
    AttentionInterface.register("shifted_sparse", shifted_sparse_attention)
    model = AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, attn_implementation="shifted_sparse"
    )
    in_full = ["embed_tokens", "input_layernorm", "post_attention_layernorm", "model.norm"]
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    model = get_peft_model(model, LoraConfig(r=4, target_modules=targets, modules_to_save=in_full))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    restarts = ReLoRA(model, optimizer, relora_steps=10, max_steps=30)
    for ids in text_batches(base, text, steps=30, length=int(length)):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        restarts.step()
    restarts.finish()
    model.set_attn_implementation("sdpa")
    model.save_pretrained(output_dir)
    return model


if __name__ == "__main__":
    main(*sys.argv[1:])
