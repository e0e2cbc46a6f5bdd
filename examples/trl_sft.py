"""ReLoRA in TRL's SFTTrainer. Needs `pip install trl`.

python examples/trl_sft.py HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl OUTPUT_DIR
"""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # unless relora is installed

from relora import ReLoRACallback


def main(base: str, data: str, output_dir: str) -> SFTTrainer:
    on_gpu = torch.cuda.is_available()
    trainer = SFTTrainer(
        base,
        SFTConfig(
            output_dir, max_steps=30, learning_rate=1e-3, per_device_train_batch_size=2, bf16=on_gpu
        ),
        train_dataset=Dataset.from_json(data),
        peft_config=LoraConfig(r=4, task_type="CAUSAL_LM", target_modules="all-linear"),
        callbacks=[ReLoRACallback(relora_steps=10, relora_warmup_steps=2)],
    )
    trainer.train()
    trainer.save_model()  # three cycles of rank 4, as one adapter of rank 12
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
