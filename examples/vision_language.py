"""ReLoRA on a vision-language model such as LLaVA, with each of its three parts tuned or frozen.

python examples/vision_language.py MODEL captions.jsonl OUTPUT_DIR [tower] [projector] [language]

Each line of the file has an "image", which is a path, a "prompt" and a "response".
"""

import json
import sys
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.image_utils import load_image

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # unless relora is installed

from relora import ReLoRA

PARTS = {
    "tower": "vision_tower",
    "projector": "multi_modal_projector",
    "language": "language_model",
}
STEPS = 30


def example(processor: Any, record: dict[str, str]) -> Any:
    """Return the model's inputs for one record, with labels only for the response."""
    prompt = f"{processor.image_token}\n{record['prompt']}\n"
    text, image = (
        prompt + record["response"] + processor.tokenizer.eos_token,
        load_image(record["image"]),
    )
    asked, whole = (
        processor(images=image, text=part, return_tensors="pt") for part in (prompt, text)
    )
    whole["labels"] = whole["input_ids"].clone()
    whole["labels"][:, : asked["input_ids"].shape[1]] = -100
    return whole


def main(base: str, data: str, output_dir: str, *parts: str) -> PeftModel:
    processor = AutoProcessor.from_pretrained(base)
    model = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    tuned = {PARTS[part] for part in parts or ("projector", "language")}
    targets = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and tuned & set(name.split("."))
    ]
    model = get_peft_model(model, LoraConfig(r=4, target_modules=targets))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    restarts = ReLoRA(model, optimizer, relora_steps=10, max_steps=STEPS)
    records = map(json.loads, Path(data).read_text("utf-8").splitlines())
    for record in islice(cycle(records), STEPS):
        model(**example(processor, record)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        restarts.step()
    restarts.finish()
    model.save_pretrained(output_dir)
    return model


if __name__ == "__main__":
    main(*sys.argv[1:])
