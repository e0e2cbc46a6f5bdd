"""Peak memory per process in each layout, beside the estimate of --dry_run.

    python benchmarks/sharding.py [--layouts one fsdp ...] [--methods relora nf4 ...] [-- flags]

A whole run of the paper's 350M model is measured: init, steps, a restart, a checkpoint and the
export. Its batch is tiny, so that the weights make the peak.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

FLAGS = """--model_config llama_350m --dataset python-stdlib --max_length 16 --max_eval_samples 4
    --total_batch_size 4 --max_steps 3 --relora_steps 2 --lora_r 128"""
SAVINGS = {
    "nf4": "--quantize nf4",
    "muon": "--optim muon",
    "8bit": "--method full --optim adamw_8bit",
    "stateless": "--method full --optim stateless",
}
LAYOUTS = {
    "one": "",
    "fsdp": "--fsdp",
    "tensor": "--tensor_parallel_size {}",
    "sequence": "--sequence_parallel_size {}",
}


def one_rank(argv: list[str]) -> None:
    import train_relora
    from relora.run.memory.advice import estimate_of
    from relora.run.metrics.measure import peak_memory

    set_up_phase, noted = train_relora.set_up_phase, []

    def noting_memory(phase: Any, plan: Any, progress: Any, accelerator: Any) -> Any:
        estimate = estimate_of(plan).peak(plan.config, accelerator.num_processes)
        noted.append((accelerator.device, peak_memory(accelerator.device), estimate.total))
        return set_up_phase(phase, plan, progress, accelerator)

    train_relora.set_up_phase = noting_memory
    train_relora.main(argv)
    device, before, estimate = noted[0]
    print(f"\nmemory {before} {peak_memory(device)} {estimate}\n", flush=True)


def main() -> None:
    if "LOCAL_RANK" in os.environ:
        return one_rank(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--processes", type=int, default=2, help="of each layout but `one`")
    parser.add_argument("--methods", nargs="+", default=["relora"], help=f"or {', '.join(SAVINGS)}")
    parser.add_argument("flags", nargs="*", help="for every run, such as --dtype bfloat16")
    args = parser.parse_args()
    print("run       layout    GiB on the fullest rank: peak, before loading, growth, estimate")
    for run in args.methods:
        method = SAVINGS.get(run, f"--method {run}")
        for layout in args.layouts:
            count = 1 if layout == "one" else args.processes
            flags = [*f"{FLAGS} {method} {LAYOUTS[layout].format(count)}".split(), *args.flags]
            with tempfile.TemporaryDirectory() as folder:
                command = [sys.executable, "-m", "torch.distributed.run"]
                command += ["--master_addr=127.0.0.1", f"--nproc_per_node={count}"]
                command += [__file__, *flags, "--output_dir", folder]
                done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            lines = [
                line.split()[1:] for line in done.stdout.splitlines() if line.startswith("memory ")
            ]
            ranks = [[float(word) / 2**30 for word in words] for words in lines]
            before, peak, estimate = max(ranks, key=lambda figures: figures[1])
            figures = (f"{value:.2f}" for value in (peak, before, peak - before, estimate))
            print(f"{run:10}{layout:8}", *figures, sep="  ", flush=True)


if __name__ == "__main__":
    main()
