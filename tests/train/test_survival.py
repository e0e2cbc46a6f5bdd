import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from tiny import (
    arguments,
    assert_identical,
    load,
    losses,
    rows,
    run_process,
    save_base,
    snapshot,
    tiny_model,
    train,
    weights,
)
from transformers import AutoTokenizer

import train_relora
from relora.formats.run_folder import numbered_checkpoints, open_checkpoint
from relora.run.checkpoint.lock import locked
from relora.run.metrics import evaluate as evaluation

AUTO = {"resume_from_checkpoint": "auto", "save_steps": 2, "lora_dropout": 0.1}


@pytest.fixture(scope="module")
def reference(tmp_path_factory, pretraining):
    return train(tmp_path_factory.mktemp("reference"), **pretraining, **AUTO)


def unfinished(reference, folder):
    return shutil.copytree(reference, folder, ignore=shutil.ignore_patterns("final", "*-1[02]"))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"warm_start_steps": 12}, {"quantize": "nf4"}], ids=str)
def test_twenty_kills_at_random_moments_change_nothing(tmp_path, fine_tuning, options):
    settings = fine_tuning | AUTO | options | {"max_steps": 200, "save_total_limit": 1}
    reference = train(tmp_path / "reference", **settings)
    killer = Path(__file__).with_name("killer.py")
    done = run_process(
        [sys.executable, killer, *arguments(output_dir=tmp_path / "run", **settings)]
    )
    assert done.returncode == 0, done.stderr
    assert_identical(tmp_path / "run", reference)
    assert not list((tmp_path / "run").glob(".*.partial"))


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


def change_the_step(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"step": 9}))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("base/model.safetensors", flip_a_byte),
        ("adapter_model.safetensors", lambda path: os.truncate(path, 100)),
        ("optimizer.safetensors", Path.unlink),
        ("checkpoint.json", Path.unlink),
        ("checkpoint.json", lambda path: os.truncate(path, 100)),
        ("checkpoint.json", change_the_step),
    ],
)
def test_auto_passes_over_a_damaged_checkpoint_and_says_so(
    tmp_path, pretraining, reference, refused, capsys, name, damage
):
    run = unfinished(reference, tmp_path / "run")
    damage(run / "checkpoint-8" / name)
    named = AUTO | {"resume_from_checkpoint": run / "checkpoint-8"}
    assert name in refused(run, **pretraining, **named)

    train(run, **pretraining, **AUTO, save_total_limit=1)
    shown = capsys.readouterr()
    assert "checkpoint-8" in shown.err and "Skipping it" in shown.err
    assert "after step 6" in shown.out
    assert_identical(run, reference)


def test_a_half_written_checkpoint_and_metrics_row_are_cleared(
    tmp_path, pretraining, reference, capsys
):
    run = unfinished(reference, tmp_path / "run")
    leftover = (run / "checkpoint-8").rename(run / ".checkpoint-8.0a1b2c3d.partial")
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 13, "lo')
    assert_identical(train(run, **pretraining, **AUTO), reference)
    assert "checkpoint-8 was only half written" in capsys.readouterr().err
    assert not leftover.exists()


def test_a_full_disk_leaves_the_last_checkpoint_intact(tmp_path, pretraining, reference, refused):
    run = unfinished(reference, tmp_path / "run")
    before = snapshot(run / "checkpoint-8")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        message = refused(run, **pretraining, **AUTO, save_total_limit=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "the disk is full" in message and "checkpoint-10" in message
    assert snapshot(run / "checkpoint-8") == before and not list(run.glob("*checkpoint-10*"))
    assert_identical(train(run, **pretraining, **AUTO), reference)


def signal_in_call(patch, module, name, call, number=signal.SIGTERM):
    """Returns the list that counts the function's calls."""
    real, calls = getattr(module, name), []

    def signalled(*arguments, **options):
        calls.append(name)
        if len(calls) == call:
            signal.raise_signal(number)
        return real(*arguments, **options)

    patch.setattr(module, name, signalled)
    return calls


@pytest.mark.parametrize(
    ("number", "step"), [(signal.SIGTERM, 5), (signal.SIGINT, 1), (signal.SIGUSR1, 2)]
)
def test_a_signal_in_a_steps_last_pass_finishes_it_saves_and_exits(
    tmp_path, pretraining, reference, monkeypatch, number, step
):
    signal_in_call(monkeypatch, train_relora, "compute_losses", step, number)
    handler = signal.getsignal(number)
    with pytest.raises(SystemExit) as stop:
        train(tmp_path, **pretraining, **AUTO)
    assert stop.value.code == 128 + number and signal.getsignal(number) == handler
    assert len(losses(tmp_path)) == step and (tmp_path / f"checkpoint-{step}").is_dir()
    assert_identical(train(tmp_path, **pretraining, **AUTO), reference)


@pytest.fixture(scope="module")
def many_passes(tmp_path_factory, pretraining):
    """Four passes a step, and three in the evaluation after every second step."""
    settings = pretraining | AUTO | {"per_device_train_batch_size": 1, "max_steps": 6}
    settings |= {"eval_steps": 2, "val_set_size": 3, "max_eval_samples": 3, "save_steps": 0}
    return settings, train(tmp_path_factory.mktemp("many_passes"), **settings)


@pytest.mark.parametrize(
    ("module", "name", "call", "saved"),
    [
        (train_relora, "compute_losses", 2, []),
        (train_relora, "compute_losses", 10, ["warm_start"]),
        (train_relora, "compute_losses", 22, ["checkpoint-5", "warm_start"]),
        (evaluation, "autocast", 5, ["warm_start"]),
        (evaluation, "autocast", 8, ["checkpoint-4", "warm_start"]),
        (evaluation, "autocast", 11, ["checkpoint-6", "warm_start"]),
    ],
    ids=["step 1", "step 3", "step 6", "evaluation 2", "evaluation 4", "last evaluation"],
)
def test_a_signal_cuts_a_step_or_an_evaluation_short(
    tmp_path, many_passes, monkeypatch, module, name, call, saved
):
    settings, straight = many_passes
    calls = signal_in_call(monkeypatch, module, name, call)
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path, **settings)
    assert len(calls) == call
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == saved
    assert_identical(train(tmp_path, **settings), straight)


def test_the_best_checkpoint_is_kept_although_a_stop_cut_its_evaluation_short(
    tmp_path, fine_tuning, monkeypatch
):
    unrelated = tmp_path / "unrelated.txt"
    unrelated.write_text("0123456789#%&" * 9)
    settings = fine_tuning | AUTO | {"eval_dataset": unrelated, "method": "full", "save_steps": 2}
    settings |= {"save_total_limit": 1, "keep_best_checkpoint": True, "max_eval_samples": 2}
    settings |= {"per_device_train_batch_size": 1}
    signal_in_call(monkeypatch, evaluation, "autocast", 3)  # the first batch after step 2
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path / "run", **settings)
    assert open_checkpoint(tmp_path / "run/checkpoint-2").manifest.eval_loss is None
    assert list(numbered_checkpoints(train(tmp_path / "run", **settings))) == [2, 7]


def test_two_runs_cannot_write_one_folder(tmp_path, fine_tuning, refused):
    with locked(tmp_path):
        assert "another run is writing" in refused(tmp_path, **fine_tuning, **AUTO)


def poisoned(folder, corpus, bad_rows):
    """Ten rows, and a base whose embedding of one token, found in `bad_rows` of them, is inf."""
    base = save_base(folder / "base", corpus, model := tiny_model())
    (token,) = AutoTokenizer.from_pretrained(base)("#").input_ids
    model.model.embed_tokens.weight.data[token] = torch.inf
    model.save_pretrained(base)
    texts = ["the red fox # sees"] * bad_rows + ["a tall tree finds"] * (10 - bad_rows)
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    settings = {"model_name_or_path": base, "dataset": data, "eval_dataset": corpus}
    return settings | {"packing": False, "total_batch_size": 1, "max_eval_samples": 4}


def test_a_non_finite_step_is_skipped_and_logged(tmp_path, corpus):
    settings = poisoned(tmp_path, corpus, bad_rows=1) | {"method": "lora", "save_steps": 1}
    run = train(tmp_path / "run", **settings, max_steps=10, logging_steps=100)
    (row,) = rows(run, "skipped")
    assert row["loss"] is None and 1 < row["step"] < 10
    files = [
        (run / f"checkpoint-{row['step'] + offset}" / "adapter_model.safetensors").read_bytes()
        for offset in (-1, 0, 1)
    ]
    assert files[0] == files[1] != files[2]


def test_several_non_finite_steps_stop_the_run_with_good_weights_saved(tmp_path, corpus):
    with pytest.raises(SystemExit, match="3 steps in a row"):
        train(tmp_path / "run", **poisoned(tmp_path, corpus, bad_rows=10), max_nonfinite_steps=3)
    saved = load(tmp_path / "run" / "checkpoint-3")
    assert all(p.isfinite().all() for name, p in saved.named_parameters() if "lora" in name)
    assert not (tmp_path / "run" / "final").exists()


def test_a_diverging_run_never_retires_its_last_good_checkpoint(tmp_path, fine_tuning):
    settings = {"method": "full", "learning_rate": 1e12, "weight_decay": 1, "max_steps": 20}
    with pytest.raises(SystemExit, match="with a lower learning rate"):
        train(tmp_path, **fine_tuning, **settings, save_steps=1, save_total_limit=1)
    kept = list(tmp_path.glob("checkpoint-*"))
    assert kept and all(t.isfinite().all() for folder in kept for t in weights(folder).values())


def test_an_fp16_scaler_finding_its_range_does_not_stop_the_run(tmp_path, corpus):
    model = tiny_model()
    model.lm_head.weight.data *= 300
    base = save_base(tmp_path / "base", corpus, model)
    settings = {"mixed_precision": "fp16", "max_nonfinite_steps": 2, "max_steps": 12}
    run = train(tmp_path / "run", model_name_or_path=base, dataset=corpus, **settings)
    assert 2 < len(rows(run, "skipped")) < 12
