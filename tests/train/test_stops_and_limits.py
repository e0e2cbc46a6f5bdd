"""Broken output streams, absurd sizes, a lack of memory, and text that a terminal would obey."""

import dataclasses
import json
import logging
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from tiny import ROOT, arguments, losses, snapshot, train

from relora.config import Config
from relora.util.errors import UserError, explain_out_of_memory
from relora.util.terminal import printable

ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b\r\u202e"


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["closed pipe", "full pipe", "full disk"])
def test_a_broken_output_stream_costs_no_save(tmp_path, fine_tuning, stream):
    reader, writer = os.pipe()
    target = os.open("/dev/full", os.O_WRONLY) if stream == "full disk" else writer
    argv = arguments(output_dir=tmp_path, **fine_tuning, max_steps=10**6, save_steps=0)
    command = [sys.executable, ROOT / "train_relora.py", *argv]
    with subprocess.Popen(command, stdout=target, stderr=target) as process:
        try:
            metrics = tmp_path / "metrics.jsonl"
            wait_for(lambda: metrics.exists() and metrics.read_text().count("\n") > 3)
            if stream == "closed pipe":
                os.close(reader)
            elif stream == "full pipe":
                with open(f"/proc/self/fd/{writer}", "wb", buffering=0) as filler:  # noqa: PTH123
                    os.set_blocking(filler.fileno(), False)
                    wait_for(lambda: not filler.write(b"x" * 2**16) and not filler.write(b"x"))
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert (tmp_path / f"checkpoint-{len(losses(tmp_path))}" / "checkpoint.json").is_file()


def test_a_run_finishes_although_nothing_can_be_printed(tmp_path, fine_tuning, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w", encoding="ascii") as closed:
        monkeypatch.setattr(sys, "stdout", closed)
        monkeypatch.setattr(sys, "stderr", None)
        train(tmp_path, **fine_tuning, max_steps=2, sample_prompt="é")
    assert (tmp_path / "final").is_dir()


@pytest.mark.parametrize(
    "options",
    [
        {"per_device_train_batch_size": "1e9", "total_batch_size": None},
        {"total_batch_size": "1e9"},
        {"max_steps": "1e30"},
        {"lora_r": "1e9"},
        {"rank_pattern": "q_proj=1000000000"},
        {"max_length": "1e30"},
    ],
    ids=str,
)
def test_absurd_sizes_are_refused_with_their_limit(tmp_path, fine_tuning, refused, options):
    message = refused(tmp_path, **fine_tuning, **options)
    assert f"--{next(iter(options))}" in message and ("1e" in message or "100000" in message)


NUMBERS = [f.name for f in dataclasses.fields(Config) if "int" in str(f.type).split("Literal")[0]]
NUMBERS += [
    f.name for f in dataclasses.fields(Config) if "float" in str(f.type).split("Literal")[0]
]


@pytest.mark.slow
@pytest.mark.parametrize("name", NUMBERS)
def test_no_huge_number_ends_in_a_traceback(tmp_path, fine_tuning, name):
    try:
        train(tmp_path, **fine_tuning | {"max_steps": 4, name: "1e40"})
    except SystemExit as stop:
        assert stop.code == 2 or str(stop.code).startswith("error:")
    else:
        assert (tmp_path / "final").is_dir()


@pytest.mark.parametrize(
    ("phase", "victim", "advice"),
    [
        ("preparing the data", "relora.run.make_plan.prepare_data", "--max_length"),
        ("loading the model", "relora.run.model.load.place", "--quantize"),
        ("training", "torch.Tensor.backward", "--gradient_checkpointing"),
        ("restarting the adapters", "relora.restart.reinit", "--merge_on_cpu"),
        ("evaluating", "relora.data.batches._EVAL_BATCHES_SORTED_TOGETHER", "--per_device"),
        ("saving a checkpoint", "relora.run.checkpoint.files.write_tensors", "--merge_on_cpu"),
        ("exporting the model", "relora.run.export.final.write_model", "merge_lora.py"),
    ],
)
@pytest.mark.slow
def test_running_out_of_memory_names_the_phase_and_loses_nothing(
    tmp_path, fine_tuning, refused, monkeypatch, phase, victim, advice
):
    class Greedy:
        def __call__(self, *args, **kwargs):
            torch.empty(2**60, dtype=torch.uint8)

        __rmul__ = __call__

    settings = fine_tuning | {"resume_from_checkpoint": "auto", "lr_scheduler_type": "constant"}
    run = train(tmp_path / "run", **settings, max_steps=2)
    before = snapshot(run / "checkpoint-2")
    with monkeypatch.context() as patch:
        patch.setattr(victim, Greedy())
        message = refused(run, **settings)
    assert f"out of memory while {phase}" in message and advice in message
    assert snapshot(run / "checkpoint-2") == before
    assert losses(train(run, **settings)) == losses(train(tmp_path / "straight", **settings))


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("Tried to allocate 2.00 GiB"), MemoryError()], ids=repr
)
def test_other_allocators_are_recognised_and_other_errors_are_not(error):
    with pytest.raises(UserError, match="while training"), explain_out_of_memory("training"):
        raise error
    with pytest.raises(RuntimeError, match="shapes"), explain_out_of_memory("training"):
        raise RuntimeError("shapes differ")


def test_a_run_that_cannot_fit_is_warned_of(tmp_path, fine_tuning, monkeypatch, capsys):
    little = psutil.virtual_memory()._replace(total=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: little)
    train(tmp_path, **fine_tuning, max_steps=1)
    assert "may be killed for running out of memory" in capsys.readouterr().err


def test_control_characters_never_reach_the_terminal(tmp_path, base, fine_tuning, capsys):
    data = tmp_path / f"a{ESCAPES}.jsonl"
    data.write_text(json.dumps([{"prompt": f"log {n}", "response": ESCAPES} for n in range(4)]))
    train(tmp_path / "a", model_name_or_path=base, dataset=data, dry_run=True, max_length=60)
    train(tmp_path / ESCAPES, **fine_tuning, max_steps=1, sample_prompt=ESCAPES)
    data.write_text(json.dumps({ESCAPES: 1}))
    with pytest.raises(SystemExit):
        train(tmp_path / "b", model_name_or_path=base, dataset=data)
    shown = capsys.readouterr()
    assert shown.out.count(printable(ESCAPES)) >= 4 and "\\x1b[2J" in shown.err
    assert not set(shown.out + shown.err) & set("\x1b\x07\x9b\r\u202e")


def test_bitsandbytes_does_not_warn_of_a_kernel_that_no_run_uses(tmp_path, fine_tuning):
    from bitsandbytes.backends.cpu import ops

    ops.logger.setLevel("NOTSET")
    train(tmp_path, **fine_tuning, max_steps=1)
    assert not ops.logger.isEnabledFor(logging.WARNING)
