"""Resuming with another learning rate, or fewer steps."""

import shutil
from dataclasses import replace

import pytest
import torch
import yaml
from tiny import load, logits, losses, rows, snapshot, train, weights

import merge_lora
from relora.data.files.sources import open_sources
from relora.formats.run_folder import open_checkpoint
from relora.schedule import Schedule

AUTO = {"resume_from_checkpoint": "auto"}


def stopped_at(step, folder, **settings):
    """A run that had only reached `step`."""
    whole = train(folder / "whole", **settings, save_steps=step)
    for name in (f"checkpoint-{step}", "warm_start"):
        if (whole / name).is_dir() and open_checkpoint(whole / name).manifest.step <= step:
            shutil.copytree(whole / name, folder / "run" / name)
    return whole, folder / "run"


def test_a_lower_rate_keeps_the_optimizer_and_the_place_in_the_data(tmp_path, fine_tuning, capsys):
    settings = fine_tuning | {"method": "full", "max_steps": 5}
    whole, run = stopped_at(4, tmp_path, **settings)
    train(run, **settings, **AUTO, learning_rate=1e-3)
    assert losses(run) == losses(whole)  # the last loss comes before the first changed update
    start = weights(run / "checkpoint-4")
    for name, lowered in weights(run / "final").items():  # the same Adam step, at a fifth
        expected = (weights(whole / "final")[name] - start[name]) / 5
        torch.testing.assert_close(lowered - start[name], expected, rtol=0, atol=2e-7)

    change = "after step 4: --learning_rate was 0.005, now 0.001"
    assert change in capsys.readouterr().err and change in (run / "final/README.md").read_text()
    train(run, **settings | {"max_steps": 6}, **AUTO, learning_rate=None)
    recorded = open_checkpoint(run / "checkpoint-6").manifest.changes
    assert recorded == [change, "after step 5: --max_steps was 5, now 6"]


def test_rates_that_are_not_given_follow_in_proportion(tmp_path, pretraining):
    settings = pretraining | {"learning_rate": None}
    whole, run = stopped_at(4, tmp_path, **settings)
    rate = yaml.safe_load((whole / "config.yaml").read_text())["learning_rate"]
    train(run, **settings | {"learning_rate": rate / 4}, **AUTO)
    expected = [row["lr"] / (4 if row["step"] > 4 else 1) for row in rows(whole)]
    assert [row["lr"] for row in rows(run)] == pytest.approx(expected)


@pytest.mark.parametrize("optim", ["adamw", "muon", "stateless"])
def test_a_new_rate_may_split_a_parameter_group(tmp_path, fine_tuning, optim):
    settings = fine_tuning | {"method": "full", "optim": optim, "max_steps": 5}
    whole, run = stopped_at(4, tmp_path, **settings)
    train(run, **settings, **AUTO, embedding_learning_rate=0)
    start, straight = weights(run / "checkpoint-4"), weights(whole / "final")
    for name, tensor in weights(run / "final").items():
        assert torch.equal(tensor, (straight if "proj" in name else start)[name])


@pytest.mark.parametrize("options", [{}, {"streaming": True, "shuffle_window": 8}], ids=str)
def test_fewer_steps_lay_the_schedule_out_anew(tmp_path, fine_tuning, options):
    settings = fine_tuning | options | {"method": "lora", "max_steps": 20, "warmup_ratio": 0.1}
    whole, run = stopped_at(4, tmp_path, **settings)
    train(run, **settings | {"max_steps": 8}, **AUTO)
    expected = [5e-3 * Schedule(8, warmup_steps=1).lr_factor(step) for step in range(4, 8)]
    assert [row["lr"] for row in rows(run)[4:]] == pytest.approx(expected)
    assert losses(run)[:5] == losses(whole)[:5]


@pytest.mark.parametrize(
    ("step", "options"),
    [(3, {}), (4, {"quantize": "nf4"}), (2, {"warm_start_steps": 2}), (2, {"warm_start_steps": 4})],
    ids=str,
)
def test_the_step_that_was_reached_means_export_now(tmp_path, fine_tuning, step, options):
    settings = fine_tuning | options
    whole, run = stopped_at(step, tmp_path, **settings)
    train(run, **settings, **AUTO, max_steps=step)
    assert len(losses(run)) == step and rows(run, "eval_loss")[-1]["step"] == step
    for name, source in {"of_run": run, "of_step": whole / f"checkpoint-{step}"}.items():
        merge_lora.main(["--adapter", str(source), "--output_dir", str(tmp_path / name)])
        models = load(tmp_path / name), load(run / "final")
        torch.testing.assert_close(*map(logits, models), rtol=0, atol=1e-5)
    assert losses(train(run, **settings, **AUTO)) == losses(whole)  # and it can still go on


def test_a_length_that_is_left_out_is_kept(tmp_path, fine_tuning):
    settings = fine_tuning | {"max_train_samples": 12}  # an epoch is shorter than the run
    whole, run = stopped_at(5, tmp_path, **settings)
    assert losses(train(run, **settings, **AUTO, max_steps=None)) == losses(whole)


def test_giving_a_length_does_not_turn_streaming_on(tmp_path, fine_tuning, monkeypatch):
    def as_large(*arguments):
        return [replace(source, is_large=True) for source in open_sources(*arguments)]

    monkeypatch.setattr("relora.data.prepare.open_sources", as_large)
    whole, run = stopped_at(4, tmp_path, **fine_tuning, max_steps=None, num_train_epochs=0.3)
    assert losses(train(run, **fine_tuning, **AUTO, max_steps=5)) == losses(whole)[:5]


def test_a_rate_that_does_not_follow_is_named(tmp_path, pretraining, capsys):
    settings = pretraining | {"lora_learning_rate": 0.01, "max_steps": 5}
    train(stopped_at(4, tmp_path, **settings)[1], **settings, **AUTO, learning_rate=1e-5)
    assert "now 1e-05; --lora_learning_rate stays 0.01" in capsys.readouterr().err


def test_a_change_that_could_have_no_effect_is_refused(tmp_path, fine_tuning, refused):
    run = train(tmp_path, **fine_tuning)
    before = snapshot(run)
    assert "is past --max_steps 6" in refused(run, **fine_tuning, **AUTO, max_steps=6)
    assert "no step is left" in refused(run, **fine_tuning, **AUTO, learning_rate=1e-3)
    assert snapshot(run) == before
