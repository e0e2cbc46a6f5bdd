"""Time and peak memory of tokenising as the corpus grows, and the cost of a step's batch.

Run from the repository's root: python -m benchmarks.data_scale [--megabytes 20 200]
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage

from relora.data.batches import step_batch
from relora.data.files.paths import STDLIB, stdlib_files
from relora.data.options import DataOptions
from relora.data.prepare import prepare_data
from relora.data.tokens.tokenizer import load_tokenizer

VOCAB_SIZE = 8192
KINDS = ["text.txt", "text.jsonl", "pairs.json"]


def write_corpus(path: Path, megabytes: int) -> None:
    """The standard library's source, over and over, in records of 1,500 characters."""
    source = "".join(file.read_text("ascii", "ignore") for file in stdlib_files())
    is_array = path.suffix == ".json"
    with path.open("w") as file:
        for count, start in enumerate(cycle(range(0, len(source), 1500))):
            text = source[start : start + 1500]
            if is_array:
                pair = {"prompt": text[:500], "completion": text[500:]}
                text = ("," if count else "[") + json.dumps(pair)
            elif path.suffix == ".jsonl":
                text = json.dumps({"text": text}) + "\n"
            file.write(text)
            if file.tell() > megabytes * 10**6:
                break
        file.write("]" * is_array)


def measure(path: Path, cache: str) -> str:
    tokenizer = load_tokenizer(DataOptions([STDLIB], cache_dir=cache), None, VOCAB_SIZE, False)
    options = DataOptions([str(path)], max_length=1024, packing=True, cache_dir=cache)
    seconds = []
    for _ in ("cold", "cached"):
        start = time.perf_counter()
        data = prepare_data(options, tokenizer, VOCAB_SIZE, None)
        seconds.append(time.perf_counter() - start)
    # Linux counts in KiB. A worker's figure includes the pages that it shares with its parent.
    peak = "{:.0f} / {:.0f}".format(
        *(getrusage(who).ru_maxrss / 1024 for who in (RUSAGE_SELF, RUSAGE_CHILDREN))
    )
    for first in (0, 10**9):
        start = time.perf_counter()
        for step in range(first, first + 100):
            step_batch(
                data.train, step, seed=0, batch_size=64, micro_batch_size=8, rank=0, world_size=1
            )
        seconds.append((time.perf_counter() - start) / 100)
    return (
        f"| {path.name} | {path.stat().st_size / 1e6:.0f} MB "
        f"| {data.train.count_all()[0] / 1e6:.1f} M | {seconds[0]:.1f} s | {seconds[1]:.2f} s "
        f"| {peak} MiB | {seconds[2] * 1000:.1f} ms | {seconds[3] * 1000:.1f} ms |"
    )


def train_tokenizer(cache: str) -> None:
    load_tokenizer(DataOptions([STDLIB], cache_dir=cache), None, VOCAB_SIZE, False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    arguments = parser.parse_args()
    print(
        "| file | size | tokens | first run | cached | peak, main / worker | step 0 | step 10^9 |"
    )
    print("| --- " * 8 + "|")
    # A fresh process for each job, since peak memory never falls.
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        pool.submit(train_tokenizer, folder).result()
        for kind in arguments.kinds:
            for megabytes in arguments.megabytes:
                write_corpus(Path(folder, kind), megabytes)
                print(pool.submit(measure, Path(folder, kind), folder).result(), flush=True)


if __name__ == "__main__":
    main()
