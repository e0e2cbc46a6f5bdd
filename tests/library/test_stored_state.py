"""The `state_dict` of a `ReLoRA`, as the release of format 2 wrote it."""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model

from relora import ReLoRA

# After five steps of `loop`, with the model's outputs then and after four steps more.
STORED = Path(__file__).with_name("format_2_state.pt")
INPUTS = torch.arange(30.0).view(5, 6).cos()


def loop():
    layer = torch.nn.Linear(6, 8, bias=False)
    layer.weight.data = torch.arange(48.0).view(8, 6).sin()
    lora = LoraConfig(r=2, lora_alpha=3, target_modules=["0"])
    model = get_peft_model(torch.nn.Sequential(layer), lora)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.05)
    restarts = ReLoRA(model, optimizer, relora_steps=3, relora_warmup_steps=1)

    def train(steps):
        for _ in range(steps):
            model(INPUTS).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            restarts.step()
        return model(INPUTS).detach()

    return optimizer, restarts, train


def test_it_loads_and_goes_on_as_it_would_have():
    stored = torch.load(STORED)
    optimizer, restarts, train = loop()
    optimizer.load_state_dict(stored["optimizer"])
    restarts.load_state_dict(stored["restarts"])
    torch.testing.assert_close(train(0), stored["outputs"])
    torch.testing.assert_close(train(4), stored["later_outputs"])
