"""Check every architecture that AutoModelForCausalLM offers, or those named, and print the table.

make sweep
PYTHONPATH=.:tests python -m architectures.sweep [--bf16] [--experts] [MODEL_TYPE ...]
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

import tiny
import torch
import transformers
from architectures.checks import check, check_with_gpu_types
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAULT = "FAULT"
_WITH_IMPORTS_DONE = multiprocessing.get_context("forkserver")
_WITH_IMPORTS_DONE.set_forkserver_preload(["architectures.checks"])


def outcome(kind, check, **options):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(RELORA_CACHE=folder, OMP_NUM_THREADS="1")
        corpus = tiny.write_corpus(Path(folder) / "corpus.jsonl", documents=40)
        try:
            refusal = check(kind, Path(folder), corpus, **options)
            result = f"refused: {refusal}" if refusal else "passes"
        except (Exception, SystemExit) as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            result = f"{FAULT} at {Path(place.filename).name}:{place.lineno}: {error!r}"[:400]
    print(kind, result, file=sys.stderr, flush=True)
    return result


def outcome_apart(kind, **options):
    """In a process of its own, so that a crash is one row of the table."""
    try:
        with ProcessPoolExecutor(1, _WITH_IMPORTS_DONE) as process:
            return process.submit(outcome, kind, **options).result()
    except BrokenProcessPool:
        return f"{FAULT}: the process died"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--experts", action="store_true", help="adapt the experts too")
    parser.add_argument("--bf16", action="store_true", help="with a GPU's default types")
    args = parser.parse_args()
    options = {"target_modules": ["all-linear", "all-experts"]} if args.experts else {}
    options["check"] = check_with_gpu_types if args.bf16 else check
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(partial(outcome_apart, **options), args.kinds))
    groups = defaultdict(list)
    for kind, result in zip(args.kinds, results, strict=True):
        groups[result.replace(f" {kind} ", " ")].append(kind)
    print("| result | count | `model_type` |\n| --- | --- | --- |")
    for result, kinds in sorted(groups.items(), key=lambda group: -len(group[1])):
        print(f"| {result} | {len(kinds)} | {', '.join(kinds)} |")
    sys.exit(any(result.startswith(FAULT) for result in results))


if __name__ == "__main__":
    main()
