"""The memory estimate of --dry_run, beside the peaks of real runs on this machine.

    python benchmarks/memory.py [--points NAME ...]

Each point is a whole run in a process of its own: loading, evaluation, two steps, a restart, a
checkpoint and the export. `tensors` is the most that PyTorch had allocated. `process` is the peak
resident set on a CPU, and on a GPU what the allocator had reserved.
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
import weakref
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import train_relora
from relora.data.options import DataOptions
from relora.data.tokens.tokenizer import load_tokenizer
from relora.run.memory.advice import estimate_of
from relora.run.memory.peaks import GIB
from relora.run.metrics.measure import peak_memory

aten = torch.ops.aten
# Narrow and deep, which gives the most memory for the least arithmetic.
SHAPE = {"hidden_size": 256, "num_hidden_layers": 16, "num_attention_heads": 4}
SHAPE |= {"intermediate_size": 896, "num_key_value_heads": 2, "head_dim": 64}
SHAPE |= {"vocab_size": 16384, "max_position_embeddings": 4096}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama"},
    "wide": {"model_type": "llama", "hidden_size": 768, "intermediate_size": 2688},
    "qwen3": {"model_type": "qwen3"},
    "gemma2": {"model_type": "gemma2"},
    "gpt2": {"model_type": "gpt2"},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4},
}
_BF16 = "--dtype bfloat16 --mixed_precision bf16"
_CHECKPOINTING = "--gradient_checkpointing"
# The model, the rows of a pass, their length, and other flags.
POINTS = {
    "small": ("llama", 1, 256, ""),
    "rows": ("llama", 8, 256, ""),
    "checkpointing": ("llama", 8, 256, _CHECKPOINTING),
    "bf16": ("llama", 16, 128, _BF16),
    "bf16_checkpointing": ("llama", 16, 128, f"{_BF16} {_CHECKPOINTING}"),
    "nf4": ("llama", 4, 256, "--quantize nf4"),
    "wide_nf4": ("wide", 2, 256, f"{_BF16} --quantize nf4"),
    "wide_int8": ("wide", 2, 256, f"{_BF16} --quantize int8 {_CHECKPOINTING}"),
    "wide_full": ("wide", 1, 128, "--method full --mixed_precision bf16"),
    "full": ("llama", 2, 256, "--method full --total_batch_size 4"),
    "stateless": ("wide", 1, 128, f"--method full --optim stateless {_BF16}"),
    "stateless_sums": (
        "wide",
        1,
        128,
        f"--method full --optim stateless {_BF16} --total_batch_size 3",
    ),
    "stateless_passes": ("llama", 2, 256, "--method full --optim stateless --total_batch_size 4"),
    "plain": ("llama", 4, 256, "--fast_paths false --lora_dropout 0.1"),
    "dora": ("llama", 2, 256, "--use_dora"),
    "eager": ("llama", 1, 1024, "--attn_implementation eager"),
    **{name: (name, 4, 256, "") for name in ("qwen3", "gemma2", "gpt2", "mixtral")},
    "long": ("llama", 2, 2048, ""),
}


class TensorPeak(TorchDispatchMode):
    """What torch.cuda.max_memory_allocated would say, for any device."""

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.now = self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _quickly(op, *args, **(kwargs or {}))
        if any(returned.alias_info for returned in op._schema.returns):
            return result
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            if not tensor.is_meta and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, key: int) -> None:
        self.now -= self.live.pop(key)


def _quickly(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Most CPUs multiply bf16 matrices tens of times more slowly than float32 ones."""
    is_product = op in (aten.mm.default, aten.mm.out, aten.addmm_.default) and "alpha" not in kwargs
    if not (is_product and args[0].is_cpu and args[0].dtype == torch.bfloat16):
        return op(*args, **kwargs)
    product = args[-2].float() @ args[-1].float()
    if "out" in kwargs:
        return kwargs["out"].copy_(product)
    return args[0].add_(product) if len(args) == 3 else product.bfloat16()


def measure(flags: list[str]) -> tuple[Any, int, int]:
    """The estimated peak of a run, and the measured bytes of its tensors and its process."""
    plans, plan_run = [], train_relora.plan_run

    def noting_plan(*args: Any) -> Any:
        plans.append(plan_run(*args))
        return plans[0]

    train_relora.plan_run = noting_plan  # type: ignore[assignment]
    try:
        with TensorPeak() as tensors, contextlib.redirect_stdout(None):
            train_relora.main(flags)
    finally:
        train_relora.plan_run = plan_run
    plan = plans[0][0]
    estimate = estimate_of(plan).peak(plan.config, 1)
    if torch.cuda.is_available():
        return estimate, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return estimate, tensors.peak, peak_memory(torch.device("cpu"))


def measure_forked(flags: list[str]) -> tuple[Any, int, int]:
    """A forked process does not count the libraries' pages that its parent has read."""
    own = psutil.Process()
    libraries = own.parent().memory_info().rss - own.memory_info().rss
    estimate, tensors, process = measure(flags)
    return estimate, tensors, process if torch.cuda.is_available() else process + libraries


def save_model(name: str, folder: Path, text: Path) -> None:
    config = AutoConfig.for_model(**(SHAPE | MODELS[name]), bos_token_id=0, eos_token_id=0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    load_tokenizer(DataOptions(dataset=[str(text)]), None, 512, False).save_pretrained(folder)


def _apart(function: Any, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", nargs="+", choices=POINTS, default=list(POINTS))
    names = parser.parse_args().points
    print("| model | sequences x length | flags | tensors | estimate | process | estimate |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        text = folder / "text.txt"
        text.write_text(Path(argparse.__file__).read_text())
        for name in names:
            model, rows, length, own = POINTS[name]
            if not (folder / model).exists():
                _apart(save_model, model, folder / model, text)
            flags = f"""--model_name_or_path {folder / model} --dataset {text} --max_length {length}
                --per_device_train_batch_size {rows} --max_steps 2 --relora_steps 1
                --max_eval_samples 1 --output_dir {folder}/runs/{name} --cache_dir {folder} {own}"""
            peak, tensors, process = _apart(measure_forked, flags.split())
            cells = [model, f"{rows} x {length}", own and f"`{own}`"]
            for measured, estimate in ((tensors, peak.tensors), (process, peak.total)):
                cells += [f"{measured / GIB:.2f}", f"{estimate / measured - 1:+.0%}"]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
