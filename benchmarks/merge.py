"""Time and peak memory of merge_lora.py, beside PEFT's merge and a plain copy of the files.

Each is a whole process, on a Llama of 1.1B random bf16 weights with a rank-16 all-linear adapter.
Linux only. The inputs are kept in FOLDER for the next run; they and an output take 21 GB.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[1] / "merge_lora.py"
SHAPES = {"1.1B": (2048, 5632, 22), "4.4B": (4096, 11264, 24)}  # width, MLP width, layers
PEFT = """
import sys, peft, transformers
base, adapter, output = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(base)
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)
"""


def build(folder: Path, width: int, inner: int, layers: int) -> None:
    sys.path[0] = str(SCRIPT.parent)
    import torch
    import transformers

    from relora.formats.adapter import Adapter, Update
    from relora.formats.peft import write_peft
    from relora.formats.weight_files import write_shards
    from relora.util.files import atomic_folder

    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(num_key_value_heads=4, dtype="bfloat16", **sizes)
    config.architectures = ["LlamaForCausalLM"]
    with torch.device("meta"):
        state = transformers.LlamaForCausalLM(config).state_dict()
    specs = {name: (torch.bfloat16, tuple(tensor.shape)) for name, tensor in state.items()}
    updates = {
        name.removesuffix(".weight"): Update(
            0.01 * torch.randn(16, tensor.shape[1]), 0.01 * torch.randn(len(tensor), 16), 2.0
        )
        for name, tensor in state.items()
        if name.endswith("_proj.weight")
    }
    with atomic_folder(folder) as staging:
        config.save_pretrained(staging / "base")
        weights = (torch.randn(tensor.shape).mul_(0.02).bfloat16() for tensor in state.values())
        write_shards(staging / "base", specs, weights)
        (staging / "adapter").mkdir()
        write_peft(Adapter(updates, config={"task_type": "CAUSAL_LM"}), staging / "adapter")


def measure(command: list, inputs: Path, output: Path) -> tuple[float, float]:
    """Seconds and peak resident MB, mapped files included."""
    for path in inputs.glob("*/*"):  # every command starts with its inputs in the page cache
        with path.open("rb") as file:
            while file.read(2**20):
                pass
    os.sync()  # or this command waits for the disk to finish with the previous one
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"failed: {list(map(str, command))}")
    shutil.rmtree(output)
    return seconds, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=3, help="0 only builds the inputs")
    args = parser.parse_args()
    for size, shape in SHAPES.items():
        if not (args.folder / size).exists():
            # In a process of its own, since a child's peak memory starts from its parent's.
            builder = multiprocessing.Process(target=build, args=(args.folder / size, *shape))
            builder.start()
            builder.join()

    output = args.folder / "output"
    commands: dict[str, list] = {}
    for size in SHAPES:
        base, adapter = args.folder / size / "base", args.folder / size / "adapter"
        flags = ["--base", base, "--adapter", adapter, "--output_dir", output]
        commands[f"{size} merge_lora.py"] = [sys.executable, SCRIPT, *flags]
        if size == "1.1B":
            commands[f"{size} PEFT"] = [sys.executable, "-c", PEFT, base, adapter, output]
            copy = ["cp", "-r", "--reflink=never", base, output]
            commands[f"{size} cp"] = copy
            commands[f"{size} cp, sync"] = ["sh", "-c", '"$@" && sync', "sh", *copy]
    rounds = [
        [measure(run, args.folder / name.split()[0], output) for name, run in commands.items()]
        for _ in range(args.repeats)
    ]
    for name, results in zip(commands, zip(*rounds, strict=True), strict=bool(rounds)):
        seconds, memory = zip(*results, strict=True)
        spread = f"({min(seconds):.1f} to {max(seconds):.1f})"
        print(f"{name:20} {statistics.median(seconds):6.1f} s {spread:16} {max(memory):6.0f} MB")


if __name__ == "__main__":
    main()
