"""ReLoRA in a plain loop, on a small convolutional network that learns to imitate another.

python examples/plain_loop.py OUTPUT_DIR
"""

import sys
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # unless relora is installed

from relora import ReLoRA

STEPS = 200


def network(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16 * 4 * 4, 12))


def main(output_dir: str) -> PeftModel:
    teacher = network(seed=1).requires_grad_(False)
    model = get_peft_model(network(seed=0), LoraConfig(r=2, target_modules=["0", "3"]))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    restarts = ReLoRA(model, optimizer, relora_steps=50, relora_warmup_steps=5)

    for step in range(1, STEPS + 1):
        images = torch.randn(64, 3, 6, 6)
        loss = nn.functional.mse_loss(model(images), teacher(images))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if restarts.step():
            print(f"step {step}: loss {loss.item():.4f}, restarted")

    restarts.finish()
    model.save_pretrained(output_dir)  # four cycles of rank 2, as one adapter of rank 8
    return model


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "runs/plain_loop")
