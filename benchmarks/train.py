"""Training speed and memory, beside stock PEFT, TRL and full training. Needs no download.

    python benchmarks/train.py [--shapes 60m ...] [--variants nf4 ...] [--method lora]
        [-- trainer flags]

Each contender has its own process. They take short turns, and every ratio is taken within one
round of turns, so that a machine whose speed drifts slows them alike.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.contenders import GPU, METHODS, SHAPES, VARIANTS

SCRIPT = Path(__file__).resolve().with_name("contenders.py")
CYCLE = 200
PEERS = {
    "stock": "stock PEFT",
    "stock_tuned": "stock PEFT with our allocator settings",
    "trl": "TRL",
    "trl_tuned": "TRL with our allocator settings",
    "trl_liger": "TRL with Liger",
    "full": "our full training",
}
NEEDS = {
    "trl": ["trl", "datasets"],
    "trl_tuned": ["trl", "datasets"],
    "trl_liger": ["trl", "datasets", "liger_kernel"],
    "nf4": ["bitsandbytes"],
}
Figures = dict[str, dict[str, float]]  # by contender


def can_run(name: str) -> bool:
    if absent := [library for library in NEEDS.get(name, []) if not find_spec(library)]:
        print(f"Passed over {name}: {', '.join(absent)} is not installed.", flush=True)
    return not absent


def measure(
    contenders: list[str], shape: str, variant: str, rounds: int, flags: list[str]
) -> list[Figures]:
    """Each round's figures, and last those of the finished processes."""

    def start(name: str) -> subprocess.Popen:
        command = [sys.executable, str(SCRIPT), name, shape, variant, folder, str(rounds + 1)]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with Path(folder, f"{name}.log").open("w") as log:
            process = subprocess.Popen(command + flags, **pipes, stderr=log, text=True)
        return stack.enter_context(process)

    def turn(name: str, process: subprocess.Popen) -> dict[str, float]:
        print(file=process.stdin, flush=True)
        for line in process.stdout or []:
            if line.startswith('{"'):
                return json.loads(line)
        sys.exit(f"{name} has failed:\n{Path(folder, f'{name}.log').read_text()[-3000:]}")

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        turn("inputs", start("inputs"))
        processes = {name: start(name) for name in contenders}
        results = [
            {n: turn(n, process) for n, process in processes.items()} for _ in range(rounds + 2)
        ]
    return results[1:]  # the first turn warms up


def column(method: str, shape: str, results: list[Figures]) -> dict[str, str]:
    def spread(values: list[float], form: str) -> str:
        return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    *rounds, end = results
    tokens, ours = SHAPES[shape].rows * SHAPES[shape].length, end[method]
    seconds = statistics.median(each[method]["seconds"] for each in rounds)
    peers = {name: title for name, title in PEERS.items() if name in end and name != method}
    cells = {"tokens/s": f"{tokens / seconds:,.0f}"}
    for name, title in peers.items():
        ratios = [each[name]["seconds"] / each[method]["seconds"] for each in rounds]
        cells[f"speed against {title}"] = spread(ratios, ".2f")
    cells["peak MB"] = f"{ours['memory'] / 1e6:,.0f}"
    for name, title in peers.items():
        cells[f"memory against {title}"] = f"{ours['memory'] / end[name]['memory']:.2f}"
    work = tokens * ours["flops_a_token"] / end["product"]["flops"]
    shares = [work * each["product"]["seconds"] / each[method]["seconds"] for each in rounds]
    cells["share of a large product's speed"] = f"{statistics.median(shares):.0%}"
    if "restart" in ours:
        cells[f"a restart, of a {CYCLE}-step cycle"] = f"{ours['restart'] / (CYCLE * seconds):.2%}"
    return cells


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = ["350m", "1b", "1.3b", "7b_4_layers"] if GPU else ["60m", "smollm2_135m"]
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=shapes)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["plain"])
    parser.add_argument("--method", choices=METHODS, default="relora", help="of this trainer")
    # Liger needs a GPU, and the allocator settings matter only on a CPU.
    peers = [name for name in PEERS if not name.endswith("_tuned" if GPU else "_liger")]
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=peers)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("flags", nargs="*", help="for the trainer, such as --compile")
    args = parser.parse_args(argv)

    others = [name for name in args.peers if name != args.method and can_run(name)]
    contenders, columns = [args.method, *others, "product"], {}
    for variant in filter(can_run, args.variants):
        for shape in args.shapes:
            results = measure(contenders, shape, variant, args.rounds, args.flags)
            columns[f"{shape}, {variant}"] = column(args.method, shape, results)
    device = torch.cuda.get_device_name() if GPU else f"CPU, {torch.get_num_threads()} threads"
    print(f"\n| {device} | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for row in next(iter(columns.values()), {}):
        print(f"| {row} | {' | '.join(cells[row] for cells in columns.values())} |")


if __name__ == "__main__":
    main()
