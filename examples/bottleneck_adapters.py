"""Bottleneck adapters after each MLP, beside ReLoRA on the attention. For models shaped like Llama.

python examples/bottleneck_adapters.py HuggingFaceTB/SmolLM2-135M book.txt OUTPUT_DIR

They are not linear, so they never merge. To load the result, pass `with_bottlenecks(base)` to PEFT.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # unless relora is installed

from examples.text_batches import text_batches
from relora import ReLoRA


def with_bottlenecks(base: str, width: int = 8) -> Any:
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    size = model.config.hidden_size
    for block in model.model.layers:
        block.bottleneck = nn.Sequential(nn.Linear(size, width), nn.GELU(), nn.Linear(width, size))
        for parameter in block.bottleneck[-1].parameters():
            nn.init.zeros_(parameter)  # so the model starts as it was
        block.mlp.register_forward_hook(lambda _, x, y, block=block: y + block.bottleneck(y))
    return model


def main(base: str, text: str, output_dir: str) -> PeftModel:
    lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], modules_to_save=["bottleneck"])
    model = get_peft_model(with_bottlenecks(base), lora)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    restarts = ReLoRA(model, optimizer, relora_steps=10, max_steps=30)
    for ids in text_batches(base, text, steps=30):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        restarts.step()
    restarts.finish()
    model.save_pretrained(output_dir)
    return model


if __name__ == "__main__":
    main(*sys.argv[1:])
