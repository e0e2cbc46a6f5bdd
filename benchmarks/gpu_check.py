"""`make gpu-check`: the GPU tests, two short runs and the benchmarks. Needs no download."""

import argparse
import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from relora.distributed.mesh import HAS_RECENT_FSDP

ROOT = Path(__file__).resolve().parent.parent
RUN = """--model_config llama_tiny --dataset python-stdlib --streaming true --shuffle_window 500
    --max_length 64 --max_steps 24 --warm_start_steps 8 --relora_steps 6 --save_steps 16
    --learning_rate 3e-3 --logging_steps 1 --mixed_precision bf16 --dtype bfloat16"""
TOLERANCE = 0.01  # of a resumed run's losses: a GPU adds in no fixed order


class Failure(Exception):
    pass


def python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        print(done.stdout[-4000:], done.stderr[-4000:], file=sys.stderr)
        raise Failure(f"exit status {done.returncode}")
    return done.stdout.strip()


def gpu_tests() -> str:
    files = "tests/train/test_gpu.py", "tests/train/test_memory.py"
    return python("-m", "pytest", "-q", "-m", "gpu", *files).splitlines()[-1]


def short_run(*flags: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        resume = ["--resume_from_checkpoint", f"{folder}/first/checkpoint-16"]
        losses = []
        for name, more in (("first", []), ("again", resume)):
            python("train_relora.py", *RUN.split(), *flags, *more, f"--output_dir={folder}/{name}")
            rows = map(json.loads, Path(folder, name, "metrics.jsonl").read_text().splitlines())
            losses.append([row["loss"] or torch.nan for row in rows if "loss" in row])
    first, again = torch.tensor(losses)
    gap = (first - again).abs().max()
    result = f"loss {first[0]:.2f} to {first[-1]:.2f} over 2 restarts; resumed within {gap:.0e}"
    if not (first[-1] < first[0] and gap <= TOLERANCE):
        raise Failure(result)
    return result


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="without a GPU, on a tiny shape")
    rehearses = parser.parse_args(argv).rehearse
    if not (rehearses or torch.cuda.is_available()):
        sys.exit("There is no CUDA device, so nothing was checked.")
    sizes = ["--shapes", "tiny", "--rounds", 1] if rehearses else ["--rounds", 3]
    tables = []

    def benchmark() -> str:
        tables.append(python("benchmarks/train.py", *sizes))
        return "below"

    def peaks(*choices: str) -> str:
        if not rehearses and torch.cuda.device_count() < 2:
            return "passed over: it needs two GPUs"
        if "nf4" in choices and not HAS_RECENT_FSDP:
            return "passed over: it needs PyTorch 2.13"
        tiny = ["--", "--model_config", "llama_tiny", "--lora_r", 4] if rehearses else []
        tables.append(f"\n{python('benchmarks/sharding.py', *choices, *tiny)}")
        return "below"

    sharded = ["--layouts", "fsdp", "--methods"]
    steps = [
        ("GPU tests", "pytest", gpu_tests),
        ("training in bf16", "torch", short_run),
        ("training in nf4", "bitsandbytes", lambda: short_run("--quantize", "nf4")),
        ("benchmark", "torch", benchmark),
        ("peaks of each layout", "torch", peaks),
        ("sharded Muon and stateless", "torch", lambda: peaks(*sharded, "muon", "stateless")),
        ("sharded 8-bit state", "bitsandbytes", lambda: peaks(*sharded, "8bit")),
        ("sharded nf4", "bitsandbytes", lambda: peaks(*sharded, "nf4")),
    ]
    has_failed = False
    print(f"| with torch {torch.__version__} | result |\n| --- | --- |", flush=True)
    for name, library, step in steps:
        try:
            result = step() if find_spec(library) else f"passed over: {library} is not installed"
        except Failure as failure:
            result, has_failed = f"FAILED: {failure}", True
        print(f"| {name} | {result} |", flush=True)
    print("", *tables, sep="\n")
    if has_failed:
        sys.exit(1)


if __name__ == "__main__":
    main()
