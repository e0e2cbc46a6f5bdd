"""ReLoRA in transformers' Trainer, with a classification head that is trained in full.

python examples/trainer_classifier.py distilbert/distilbert-base-uncased reviews.jsonl OUTPUT_DIR

Each line of the file has a "text" and a "label", which counts from 0.
"""

import sys
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # unless relora is installed

from relora import ReLoRACallback


def main(base: str, data: str, output_dir: str) -> Trainer:
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = Dataset.from_json(data).map(lambda row: tokenizer(row["text"], truncation=True))
    splits = rows.train_test_split(test_size=0.1, seed=0)
    model = AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=max(rows["label"]) + 1, pad_token_id=tokenizer.pad_token_id
    )
    lora = LoraConfig(r=4, task_type="SEQ_CLS", target_modules="all-linear")
    trainer = Trainer(
        get_peft_model(model, lora),
        TrainingArguments(output_dir, max_steps=60, learning_rate=2e-3),
        train_dataset=splits["train"],
        eval_dataset=splits["test"],
        processing_class=tokenizer,
        callbacks=[ReLoRACallback(relora_steps=20)],
    )
    trainer.train()
    print(trainer.evaluate())
    trainer.save_model()  # the head, and three cycles of rank 4 as one adapter of rank 12
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
