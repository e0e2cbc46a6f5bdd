"""What a restart and a checkpoint cost over 1,000 restarts, on a bf16 base.

python benchmarks/restarts.py
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import train_relora
from relora.data.options import DataOptions
from relora.data.tokens.tokenizer import load_tokenizer
from relora.schedule import Schedule

WIDTH, RANK, RESTARTS = 256, 8, 1000
DENSE_AT = WIDTH // RANK
SHOWN = (8, DENSE_AT, 2 * DENSE_AT, RESTARTS)
SHAPE = {"hidden_size": WIDTH, "intermediate_size": 688, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 4, "vocab_size": 512}


def main() -> None:
    seconds, restart = [], train_relora.restart_adapters

    def timed(*arguments: Any) -> None:
        began = time.process_time()
        restart(*arguments)
        seconds.append(time.process_time() - began)

    train_relora.restart_adapters = timed  # type: ignore[assignment]
    Schedule.is_due = lambda _, step, every: step > RESTARTS or (every == 8 and step in SHOWN)  # type: ignore[method-assign, assignment]
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        base = f"{folder}/base"
        AutoModelForCausalLM.from_config(LlamaConfig(**SHAPE)).bfloat16().save_pretrained(base)
        data = DataOptions(dataset=["python-stdlib"])
        load_tokenizer(data, None, 512, False).save_pretrained(base)
        train_relora.main(
            f"""--model_name_or_path {base} --dataset python-stdlib --streaming true --max_length 8
            --max_eval_samples 1 --total_batch_size 1 --max_steps {RESTARTS + 1} --relora_steps 1
            --lora_r {RANK} --dtype bfloat16 --save_steps 8 --logging_steps 500
            --output_dir {folder}/run""".split()
        )
        print(
            "\n| restart | ms of CPU, median of the five up to it | checkpoint's MB |\n|"
            + " --- |" * 3
        )
        for number in SHOWN:
            files = Path(folder, "run", f"checkpoint-{number}").iterdir()
            size = sum(file.stat().st_size for file in files)
            cost = statistics.median(seconds[number - 5 : number])
            print(f"| {number:,} | {1000 * cost:.0f} | {size / 1e6:.1f} |")


if __name__ == "__main__":
    main()
