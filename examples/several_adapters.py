"""Several adapters on one base. Inactive adapters are moved to CPU memory or to disk.

python examples/several_adapters.py HuggingFaceTB/SmolLM2-135M "A prompt" RUN/adapter OTHER/adapter
"""

import sys
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer


class Switchboard:
    def __init__(self, base: Any, folders: dict[str, str], swap_dir: Path | None = None) -> None:
        """With `swap_dir`, an idle adapter is saved there, as it may have been trained since."""
        self.folders, self.swap_dir, self.device = dict(folders), swap_dir, base.device
        self.active, folder = next(iter(folders.items()))
        self.model = PeftModel.from_pretrained(base, folder, self.active, is_trainable=True)

    def use(self, name: str) -> PeftModel:
        if name == (idle := self.active):
            return self.model
        if name not in self.model.peft_config:
            self.model.load_adapter(self.folders[name], name, is_trainable=True)
        self.move(name, self.device)
        self.model.set_adapter(name)
        self.active = name
        if self.swap_dir:
            self.model.save_pretrained(self.swap_dir, selected_adapters=[idle])
            self.folders[idle] = str(self.swap_dir / idle)
            self.model.delete_adapter(idle)
        else:
            self.move(idle, torch.device("cpu"))
        return self.model

    def move(self, name: str, device: torch.device) -> None:
        for path, parameter in self.model.named_parameters():
            if name in path.split("."):
                parameter.data = parameter.data.to(device)


def main(base: str, prompt: str, *adapters: str) -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    tokenizer = AutoTokenizer.from_pretrained(base)
    folders = {f"adapter_{number}": folder for number, folder in enumerate(adapters)}
    board = Switchboard(AutoModelForCausalLM.from_pretrained(base).to(device), folders)
    for name, folder in folders.items():
        inputs = tokenizer(prompt, return_tensors="pt").to(device)
        output = board.use(name).eval().generate(**inputs, max_new_tokens=30)
        print(f"{folder}: {tokenizer.decode(output[0])!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
