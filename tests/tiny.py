"""Tiny models, a tiny corpus, and ways to run the trainer and read what it wrote."""

import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import train_relora
from relora.data.options import DataOptions
from relora.data.tokens.tokenizer import load_tokenizer

ROOT = Path(__file__).parent.parent
VOCAB = 301  # odd, so that shards are uneven
IDS = torch.randint(VOCAB, (2, 12), generator=torch.Generator().manual_seed(0))
needs_pinned_transformers = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"),
    reason="an older transformers stores this model differently",
)

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
_GROUPED = _DECODER | {"num_key_value_heads": 2}
SHAPES = {
    "llama": _GROUPED | {"tie_word_embeddings": False},
    "qwen2": _GROUPED | {"tie_word_embeddings": True},
    "gemma2": _GROUPED | {"head_dim": 8, "final_logit_softcapping": 1.0},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64},
    "gpt_neox": _DECODER,
    "mixtral": _GROUPED
    | {"intermediate_size": 48, "num_local_experts": 3, "num_experts_per_tok": 2},
    "opt": _DECODER | {"ffn_dim": 52, "word_embed_proj_dim": 32},
}


def tiny_config(kind="llama", **changes):
    tokens = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    return AutoConfig.for_model(kind, **(tokens | SHAPES.get(kind, {}) | changes))


def tiny_model(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(tiny_config(kind, **changes))


def write_corpus(path, seed=0, documents=150):
    """Sentences of unequal length, regular enough that a few steps lower the loss."""
    rng = random.Random(seed)
    words = ["the red fox", "a tall tree", "sees", "finds", "near water", "every morning", "and"]
    texts = (" ".join(rng.choices(words, k=rng.randint(2, 14))) + "." for _ in range(documents))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_questions(path, numbers=range(80)):
    """A task that takes a tiny model a few dozen steps: a fox gets a tree, and the rest water."""
    pairs = [("fox", "tree"), ("every morning and", "water")]
    records = ({"prompt": f"{pairs[n % 2][0]} {n}", "response": pairs[n % 2][1]} for n in numbers)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def save_base(folder, corpus, model):
    model.save_pretrained(folder)
    load_tokenizer(DataOptions(dataset=[str(corpus)]), None, VOCAB, False).save_pretrained(folder)
    return folder


def arguments(**options):
    """Small defaults that can show faults: alpha is not r, and steps do not divide by the cycle."""
    defaults = {"max_length": 24, "learning_rate": 5e-3, "logging_steps": 1, "max_steps": 7}
    defaults |= {"per_device_train_batch_size": 4, "total_batch_size": 4}
    if options.get("method", "relora") in ("relora", "lora"):
        defaults |= {"lora_r": 3, "lora_alpha": 5}
    if options.get("method", "relora") == "relora":
        defaults |= {"relora_steps": 3, "relora_warmup_steps": 1, "prune_ratio": 0.6}
    argv = []
    for name, value in (defaults | options).items():
        if value is not None:
            argv += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return argv


def train(output_dir, **options):
    train_relora.main(arguments(output_dir=output_dir, **options))
    return Path(output_dir)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torchrun(processes, *command):
    ports = ["--master_addr", "127.0.0.1", "--master_port", str(free_port())]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={processes}"]
    return [*launcher, *ports, *map(str, command)]


def run_process(command, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""} | environment
    command = list(map(str, command))
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def rows(run, having="loss"):
    """Rows of metrics.jsonl, less what depends on the machine."""
    found = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    volatile = ("tokens_per_second", "peak_memory", "utilisation")
    return [{k: v for k, v in row.items() if k not in volatile} for row in found if having in row]


def losses(run):
    return [row["loss"] for row in rows(run)]


def eval_losses(run):
    return [row["eval_loss"] for row in rows(run, "eval_loss")]


def load(folder):
    """With plain transformers, which must find every key and no other."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def weights(folder):
    return load(folder).state_dict()


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def assert_identical(run, other):
    assert rows(run, "step") == rows(other, "step")
    first, second = (load_file(folder / "final" / "model.safetensors") for folder in (run, other))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_alike(run, other, tolerance=2e-5):
    for measure in (losses, eval_losses):
        torch.testing.assert_close(measure(run), measure(other), rtol=0, atol=tolerance)
    first, second = (logits(load(folder / "final")) for folder in (run, other))
    torch.testing.assert_close(first, second, rtol=0, atol=20 * tolerance)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
