"""Preference tuning of a finished run, with ReLoRA in TRL's DPOTrainer. Needs `pip install trl`.

python examples/trl_dpo.py runs/finetune/final preferences.jsonl OUTPUT_DIR

Each record has a `prompt`, a `chosen` and a `rejected` answer. Give each as a list of messages to
have the model's chat template applied.
"""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # unless relora is installed

from relora import ReLoRACallback


def main(model: str, preferences: str, output_dir: str) -> DPOTrainer:
    arguments = DPOConfig(
        output_dir,
        max_steps=30,
        learning_rate=1e-4,
        beta=0.1,
        per_device_train_batch_size=2,
        bf16=torch.cuda.is_available(),
    )
    # No `ref_model` is needed. TRL disables the adapter to get its reference, and that gives the
    # model that it began with, even after restarts.
    trainer = DPOTrainer(
        model,
        args=arguments,
        train_dataset=Dataset.from_json(preferences),
        peft_config=LoraConfig(r=4, task_type="CAUSAL_LM", target_modules="all-linear"),
        callbacks=[ReLoRACallback(relora_steps=10, relora_warmup_steps=2)],
    )
    trainer.train()
    trainer.save_model()  # an adapter for `model`, which merge_lora.py turns into a plain model
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
