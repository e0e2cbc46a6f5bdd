"""A tiny Trainer with the callback. As a script, it trains into the folder that it is given."""

import sys

import torch
from peft import LoraConfig, get_peft_model
from tiny import VOCAB, tiny_model
from transformers import Trainer, TrainingArguments

from relora import ReLoRACallback


def sequences(seed, count=32):
    ids = torch.randint(VOCAB, (count, 12), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in ids]


def make_trainer(folder, model=None, name="default", cycle=None, task="CAUSAL_LM", **options):
    model = model or tiny_model()
    torch.manual_seed(0)
    lora = LoraConfig(r=3, lora_alpha=5, target_modules="all-linear", task_type=task)
    defaults = {"max_steps": 9, "learning_rate": 5e-3, "save_steps": 1, "logging_steps": 1}
    defaults |= {"per_device_train_batch_size": 2, "use_cpu": True, "disable_tqdm": True}
    cycle = {"relora_steps": 3, "relora_warmup_steps": 1, "prune_ratio": 0.6} | (cycle or {})
    return Trainer(
        get_peft_model(model, lora, adapter_name=name),
        TrainingArguments(str(folder), **defaults | options),
        train_dataset=sequences(0),
        eval_dataset=sequences(1, 4),
        callbacks=[ReLoRACallback(**cycle)],
    )


if __name__ == "__main__":
    for folder, checkpoint in [("whole", None), ("resumed", f"{sys.argv[1]}/whole/checkpoint-4")]:
        trainer = make_trainer(f"{sys.argv[1]}/{folder}", ddp_find_unused_parameters=False)
        trainer.train(checkpoint)
        trainer.save_model()
        trainer.accelerator.wait_for_everyone()
