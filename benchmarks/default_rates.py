"""Whether each method's default learning rate improves pretrained models. Downloads them.

    python benchmarks/default_rates.py [--models ID ...] [--rows NAME ...] [--steps 12 100]

The text is the language reference that comes with Python, with every tenth topic held out.
"""

import argparse
import contextlib
import sys
import tempfile
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import train_relora
from compare_methods import FINETUNING
from relora.analysis.history import History, read_runs

MODELS = ["HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m", "distilbert/distilgpt2"]
ROWS = FINETUNING | {
    "pissa": "--lora_init pissa",
    "sgd": "--optim sgd",
    "full_sgd": "--method full --optim sgd",
}


def fine_tune(model: str, row: str, steps: int) -> History:
    texts = [text for _, text in sorted(topics.items())]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(None):
        train = (text for number, text in enumerate(texts) if number % 10)
        Path(folder, "train.txt").write_text("\n\n".join(train), "utf-8")
        Path(folder, "eval.txt").write_text(
            "\n\n".join(text[:1200] for text in texts[::10]), "utf-8"
        )
        flags = f"""--config finetune --model_name_or_path {model} --dataset {folder}/train.txt
            --eval_dataset {folder}/eval.txt --max_length 128 --total_batch_size 2 --eval_steps 0
            --max_steps {steps} --save_steps 0 --output_dir {folder}/run {ROWS[row]}"""
        train_relora.main(flags.split())
        return read_runs([Path(folder, "run")], None)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--steps", nargs="+", type=int, default=[12, 100])
    args = parser.parse_args()
    print("| model | row | steps | rate | embeddings' rate | loss before | after |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for model, steps, row in product(args.models, args.steps, args.rows):
        run = fine_tune(model, row, steps)
        rates = run.config.learning_rate, run.config.embedding_learning_rate or ""
        losses = (f"{loss:.3f}" for loss in run.series("eval_loss").values())
        print("|", " | ".join(map(str, [model, row, steps, *rates, *losses])), "|", flush=True)


if __name__ == "__main__":
    main()
