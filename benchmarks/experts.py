"""What the frozen weights of a mixture of experts take on the device, in bf16 and in nf4.

python benchmarks/experts.py
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

SHAPE = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 3500}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 8, "num_local_experts": 32}


def held_bytes(value: Any, seen: set[int]) -> int:
    """Of every frozen tensor that a model or its quantized layers hold, however they hold it."""
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if torch.is_tensor(value):
        return 0 if value.requires_grad else value.nbytes
    if isinstance(value, torch.nn.Module) or type(value).__name__ == "QuantState":
        value = vars(value)
    parts = (
        value.values()
        if isinstance(value, dict)
        else value
        if isinstance(value, list | tuple)
        else ()
    )
    return sum(held_bytes(part, seen) for part in parts)


def one_run(argv: list[str]) -> None:
    import train_relora
    from relora.run.metrics.measure import peak_memory

    export = train_relora.export

    def measure(state: Any, *rest: Any) -> None:
        model = state.weights.model
        print(json.dumps([held_bytes(model, set()), peak_memory(model.device)]))
        export(state, *rest)

    train_relora.export = measure  # type: ignore[assignment]
    train_relora.main(argv)


def main() -> None:
    from relora.data.options import DataOptions
    from relora.data.tokens.tokenizer import load_tokenizer

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("mixtral", **SHAPE))
    experts = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    size = model.num_parameters()
    print(f"{size:,} parameters, {experts / size:.0%} of them experts")
    with tempfile.TemporaryDirectory() as folder:
        model.bfloat16().save_pretrained(f"{folder}/base")
        data = DataOptions(dataset=["python-stdlib"])
        load_tokenizer(data, None, 1024, False).save_pretrained(f"{folder}/base")
        common = f"""--model_name_or_path {folder}/base --dataset python-stdlib --max_length 32
            --streaming true --shuffle_window 100
            --max_eval_samples 1 --total_batch_size 1 --max_steps 2 --relora_steps 1
            --target_modules all-linear all-experts --lora_r 2 --dtype bfloat16"""
        for name, flags in {"bf16": "", "nf4": "--quantize nf4"}.items():
            command = [
                sys.executable,
                __file__,
                *f"{common} {flags} --output_dir {folder}/{name}".split(),
            ]
            lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            held, peak = json.loads(next(line for line in lines.splitlines() if line[:1] == "["))
            share = held / (2 * size)
            print(f"{name}: {held / 1e6:.0f} MB, {share:.2f} of bf16; peak {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    one_run(sys.argv[1:]) if sys.argv[1:] else main()
