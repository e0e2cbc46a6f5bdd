"""Training speed and memory, beside stock PEFT and full training. Needs no download.

    python benchmarks/train.py [--shapes 60m ...] [--rounds 7] [-- trainer flags]

Each contender has its own process. They take short turns, and every ratio is taken within one
round of turns, so that a machine whose speed drifts slows them alike.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
WARM_UP_STEPS, STEPS_A_TURN = (3, 5) if GPU else (1, 1)
CYCLE = 200


class Shape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int
    tie_word_embeddings: bool
    rank: int
    rows: int
    length: int
    trains_embeddings: bool = True  # and norms and the head, as in pretraining


SHAPES = {
    "60m": Shape(512, 1376, 8, 8, 8, 32100, False, 128, 8, 256),
    "350m_4_layers": Shape(1024, 2736, 4, 16, 16, 32100, False, 128, 4, 512),
    "smollm2_135m": Shape(576, 1536, 30, 9, 3, 49152, True, 16, 4, 256, trains_embeddings=False),
    "350m": Shape(1024, 2736, 24, 16, 16, 32100, False, 128, 32, 512),
    "1.3b": Shape(2048, 5461, 24, 32, 32, 32100, False, 128, 8, 512),
}
DEFAULT_SHAPES = ["350m", "1.3b"] if GPU else ["60m", "350m_4_layers", "smollm2_135m"]


def model_config(shape: Shape) -> dict[str, Any]:
    return {"model_type": "llama", **dict(list(shape._asdict().items())[:7])}


def seconds(action: Callable[[], object]) -> float:
    synchronize = torch.cuda.synchronize if GPU else lambda: None
    synchronize()
    start = time.perf_counter()
    action()
    synchronize()
    return time.perf_counter() - start


def take_turns(
    step: Callable[[], object], args: argparse.Namespace, **work: float
) -> Iterator[dict[str, float]]:
    """After a warm-up, a turn for each line of input. Yields `work` a second, and peak memory."""
    from relora.metrics import peak_memory

    for _ in range(WARM_UP_STEPS):
        step()
    if args.profile:
        with torch.profiler.profile() as profile:
            step()
        order = "self_device_time_total" if GPU else "self_cpu_time_total"
        print(profile.key_averages().table(sort_by=order, row_limit=16))
        return
    for _ in sys.stdin:
        time_a_step = statistics.median(seconds(step) for _ in range(STEPS_A_TURN))
        torch.cuda.empty_cache()  # the others need the room
        rates = {name: amount / time_a_step for name, amount in work.items()}
        yield rates | {"memory": peak_memory(DEVICE)}


def this_trainer(shape: Shape, args: argparse.Namespace, method: str) -> Iterator[dict[str, float]]:
    from accelerate import Accelerator

    from relora.cli import parse_config
    from relora.distributed import accelerator_options, launched, set_up_process
    from relora.run.monitor import Monitor
    from relora.run.setup import locked_folder, plan_run
    from relora.run.summary import flops_per_token
    from train_relora import restart_adapters, set_up_phase, train_phase

    Path("model.json").write_text(json.dumps(model_config(shape)))
    for name, count in (("train", 8 * shape.rows), ("eval", 1)):
        rows = (random.choices(range(shape.vocab_size), k=shape.length) for _ in range(count))
        Path(f"{name}.jsonl").write_text("".join(f'{{"input_ids": {row}}}\n' for row in rows))
    argv = f"""--model_config model.json --dataset train.jsonl --eval_dataset eval.jsonl
        --method {method} --max_length {shape.length} --max_steps 1000
        --per_device_train_batch_size {shape.rows} --mixed_precision {"bf16" if GPU else "no"}
        --cache_dir cache --output_dir run""".split()
    if method == "relora":
        argv += ["--lora_r", str(shape.rank)]
        argv += [] if shape.trains_embeddings else ["--modules_to_save", "none"]
    with launched(parse_config(argv + args.flags)) as config, contextlib.ExitStack() as stack:
        accelerator = Accelerator(**accelerator_options(config))
        stack.enter_context(locked_folder(config, accelerator))
        plan, checkpoints = plan_run(set_up_process(config, accelerator), accelerator)
        state = set_up_phase(plan.phases[-1], plan, checkpoints, accelerator)
        checkpoints.prepare_folder()
        monitor = stack.enter_context(Monitor(plan, checkpoints.progress, accelerator))

        def step() -> None:
            end = checkpoints.progress.step + 1
            train_phase(end, state, plan, checkpoints, accelerator, monitor, signals=[])

        tokens = shape.rows * shape.length
        flops = tokens * flops_per_token(state.weights.model, shape.length)
        for result in take_turns(step, args, speed=tokens, flops=flops):
            if method == "relora":
                restart = seconds(lambda: restart_adapters(state, plan, CYCLE))
                result["restart"] = restart / (CYCLE * tokens / result["speed"])
            yield result


def stock_peft(shape: Shape, args: argparse.Namespace) -> Iterator[dict[str, float]]:
    """PEFT's layers, the model's own loss and fused AdamW; on a GPU, frozen weights in bf16."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**model_config(shape)))
    model = get_peft_model(model, LoraConfig(r=shape.rank, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        parameter.requires_grad |= shape.trains_embeddings and "base_layer" not in name
        if GPU and not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()
    trained = [parameter for parameter in model.to(DEVICE).parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=3e-4, weight_decay=0, fused=True)

    def step() -> None:
        ids = torch.randint(shape.vocab_size, (shape.rows, shape.length), device=DEVICE)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=GPU):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return take_turns(step, args, speed=shape.rows * shape.length)


def ceiling(args: argparse.Namespace) -> Iterator[dict[str, float]]:
    size, dtype = (8192, torch.bfloat16) if GPU else (3072, torch.float32)
    matrix = torch.randn(size, size, device=DEVICE, dtype=dtype)
    product = torch.empty_like(matrix)
    return take_turns(lambda: torch.mm(matrix, matrix, out=product), args, flops=2 * size**3)


@contextlib.contextmanager
def in_own_process(
    contender: str, shape: str, flags: list[str]
) -> Iterator[Callable[[], dict[str, float]]]:
    """Yields the function that gives the contender a turn, once it has had an uncounted one."""
    command = [sys.executable, str(Path(__file__).resolve()), "--contender", contender]
    command += ["--shapes", shape, "--", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:

        def turn() -> dict[str, float]:
            print(file=it.stdin, flush=True)
            for line in it.stdout or []:
                if line.startswith("{"):
                    return json.loads(line)
            sys.exit(f"{contender} has failed on {shape}.")

        turn()
        yield turn


def report(shape: str, rounds: list[dict[str, dict[str, float]]]) -> None:
    def spread(values: list[float], form: str) -> str:
        return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    print(f"\n{shape}: median (least to most) of {len(rounds)} rounds")
    for name in ("relora", "stock", "full"):
        speed = spread([results[name]["speed"] for results in rounds], ",.0f")
        memory = spread([results[name]["memory"] / 1e6 for results in rounds], ",.0f")
        print(f"  {name:8}{speed} tokens/s, {memory} MB")
    for what, other in [
        (what, other) for other in ("stock", "full") for what in ("speed", "memory")
    ]:
        ratios = [results["relora"][what] / results[other][what] for results in rounds]
        print(f"  {what} against {other}: {spread(ratios, '.2f')}")
    shares = [results["relora"]["flops"] / results["ceiling"]["flops"] for results in rounds]
    peak = statistics.median(results["ceiling"]["flops"] for results in rounds)
    restarts = [results["relora"]["restart"] for results in rounds]
    print(
        f"  share of a large product's {peak / 1e9:,.0f} GFLOP/s:",
        spread(shares, ".0%"),
    )
    print(f"  a restart, of a {CYCLE}-step cycle:", spread(restarts, ".2%"), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=DEFAULT_SHAPES)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--contender", help="measure this one here, and print its figures")
    parser.add_argument("--profile", action="store_true", help="with --contender: time by operator")
    parser.add_argument("flags", nargs="*", help="for the trainer, such as --compile")
    args = parser.parse_args()

    shape = SHAPES[args.shapes[0]]
    contenders = {
        "relora": lambda: this_trainer(shape, args, "relora"),
        "stock": lambda: stock_peft(shape, args),
        "full": lambda: this_trainer(shape, args, "full"),
        "ceiling": lambda: ceiling(args),
    }
    if args.contender:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for result in contenders[args.contender]():
                print(json.dumps(result), flush=True)
        return
    print(torch.cuda.get_device_name() if GPU else f"CPU, {torch.get_num_threads()} threads")
    for name in args.shapes:
        with contextlib.ExitStack() as stack:
            turns = {
                who: stack.enter_context(in_own_process(who, name, args.flags))
                for who in contenders
            }
            report(name, [{who: turn() for who, turn in turns.items()} for _ in range(args.rounds)])


if __name__ == "__main__":
    main()
