"""What only a CUDA device can show: `pytest -m gpu`."""

import json
import os

import pytest
import torch
from launching import needs_recent_fsdp
from tiny import (
    ROOT,
    arguments,
    eval_losses,
    losses,
    run_process,
    save_base,
    tiny_model,
    torchrun,
    train,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "options",
    [
        *[{"mixed_precision": precision} for precision in ("no", "bf16", "fp16")],
        *[{"quantize": kind, "dtype": "bfloat16"} for kind in ("nf4", "fp4", "int8")],
        {"quantize": "nf4", "double_quantization": True, "merge_on_cpu": True},
        {"optim": "paged_adamw_8bit", "lora_r": 128},
        {"optim": "muon", "restart_init": "gradient", "mixed_precision": "bf16"},
        {"use_dora": True, "lora_init": "pissa", "ema_decay": 0.5},
        {"compile": True, "gradient_checkpointing": True, "mixed_precision": "bf16"},
        {"mixed_precision": "no", "tf32": True},
        {"use_liger_kernel": True},
        *[{"method": name} for name in ("full", "galore", "llamapro", "adalora", "vera", "boft")],
    ],
    ids=str,
)
def test_a_run_learns_and_resumes(tmp_path, corpus, options):
    if "quantize" in options or "8bit" in options.get("optim", ""):
        pytest.importorskip("bitsandbytes")
    if options.get("use_liger_kernel"):
        pytest.importorskip("liger_kernel")
    # bitsandbytes pages only the state of tensors with 100,000 entries or more.
    base = save_base(tmp_path / "base", corpus, tiny_model(intermediate_size=1024))
    settings = {"model_name_or_path": base, "dataset": corpus, "save_steps": 4} | options
    run = train(tmp_path / "run", **settings)
    assert eval_losses(run)[-1] < eval_losses(run)[0]
    again = train(tmp_path / "again", **settings, resume_from_checkpoint=run / "checkpoint-4")
    assert losses(again) == pytest.approx(losses(run), abs=1e-3)


def test_packed_examples_give_the_losses_of_a_mask(tmp_path, base):
    rows = ({"input_ids": list(range(start, start + 3 + start % 7))} for start in range(200))
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"model_name_or_path": base, "dataset": data, "packing": True}
    masked = train(tmp_path / "masked", **settings, attn_implementation="sdpa")
    assert losses(train(tmp_path / "run", **settings)) == pytest.approx(losses(masked), abs=0.02)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        *[({"fsdp": fsdp}, {}) for fsdp in (False, True)],
        *[({f"{kind}_parallel_size": 2}, {}) for kind in ("tensor", "sequence")],
        *[({"fsdp": True}, {"optim": optim}) for optim in ("muon", "stateless", "adamw_8bit")],
        pytest.param({"fsdp": True}, {"quantize": "nf4"}, marks=needs_recent_fsdp),
    ],
    ids=str,
)
def test_two_gpus_equal_one(tmp_path, pretraining, layout, options):
    if "quantize" in options or options.get("optim") == "adamw_8bit":
        pytest.importorskip("bitsandbytes")
    pretraining = pretraining | options | {"mixed_precision": "no"}
    argv = arguments(output_dir=tmp_path / "two", **pretraining, **layout)
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    done = run_process(torchrun(2, ROOT / "train_relora.py", *argv), CUDA_VISIBLE_DEVICES=devices)
    assert "2 cuda process" in done.stdout and done.returncode == 0, done.stderr
    alone = train(tmp_path / "one", **pretraining)
    assert losses(tmp_path / "two") == pytest.approx(losses(alone), abs=1e-3)
