"""LoReFT: keep the weights frozen, and learn a low-rank edit of the prompt's hidden states.

python examples/loreft.py HuggingFaceTB/SmolLM2-135M book.txt OUTPUT_DIR

The prompt is each sequence's first 8 tokens. To load the result, pass `with_edits(base)` to PEFT.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.utils.constants import DUMMY_TARGET_MODULES
from torch import nn
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # unless relora is installed

from examples.text_batches import text_batches

PROMPT, POSITIONS = 8, [0, 1, 6, 7]  # edit the prompt's first two and last two tokens


class Edit(nn.Module):
    """h + R.T (W h + b - R h), where R has orthonormal rows."""

    def __init__(self, size: int, rank: int) -> None:
        super().__init__()
        self.directions = nn.Parameter(torch.randn(size, rank))
        self.source = nn.Linear(size, rank)
        self.source.weight.data, self.source.bias.data = (
            self.rows().detach().clone(),
            torch.zeros(rank),
        )

    def rows(self) -> torch.Tensor:
        return torch.linalg.qr(self.directions).Q.T.contiguous()

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if hidden.shape[1] < PROMPT:  # one new token of a generation
            return hidden
        chosen, rows, edited = hidden[:, POSITIONS], self.rows(), hidden.clone()
        edited[:, POSITIONS] = chosen + (self.source(chosen) - chosen @ rows.T) @ rows
        return edited


def with_edits(base: str, rank: int = 4) -> Any:
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    for block in model.model.layers:
        block.loreft = Edit(model.config.hidden_size, rank)
        block.register_forward_hook(lambda block, _, hidden: block.loreft(hidden))
    return model


def main(base: str, text: str, output_dir: str) -> PeftModel:
    only_edits = LoraConfig(target_modules=DUMMY_TARGET_MODULES, modules_to_save=["loreft"])
    model = get_peft_model(with_edits(base), only_edits)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=4e-3)
    for ids in text_batches(base, text, steps=30):
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < PROMPT, -100)
        model(input_ids=ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(output_dir)
    return model


if __name__ == "__main__":
    main(*sys.argv[1:])
