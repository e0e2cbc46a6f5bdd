"""A dry run says and refuses what the run would before its first step, and changes nothing."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import save_base, tiny_model, train

from relora.run.checkpoint.lock import locked


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("finished")
    base = save_base(folder / "base", corpus, tiny_model("qwen2"))
    settings = {"model_name_or_path": base, "dataset": corpus, "save_steps": 4}
    return settings, train(folder / "run", **settings)


def test_it_prints_every_line_that_the_run_does_before_step_one(tmp_path, corpus, capsys):
    base = save_base(tmp_path / "base", corpus, tiny_model("qwen2").bfloat16())
    stored = load_file(base / "model.safetensors") | {"spare.weight": torch.ones(2, 2)}
    save_file(stored, base / "model.safetensors")
    settings = {"model_name_or_path": base, "dataset": corpus, "fsdp": True}
    settings |= {"add_tokens": "zorblax", "target_modules": ["q_proj", "lm_head"]}
    capsys.readouterr()
    assert not train(tmp_path / "run", **settings, dry_run=True).exists()
    dry = capsys.readouterr()
    train(tmp_path / "run", **settings)
    real = capsys.readouterr()
    before = real.out.partition("step 0:")[0]
    answer, _, rest = dry.out.partition("\n\n")
    assert answer.startswith("This run fits the device.") and rest.startswith(before)
    assert set(dry.err.splitlines()) <= set(real.err.splitlines())
    for part in ("new tokens: zorblax", "untied", "rows trained in model.embed_tokens: zorblax"):
        assert part in before
    for part in ("--fsdp has no effect", "such as spare.weight"):
        assert part in dry.err


def test_it_names_the_checkpoint_and_what_would_be_moved_aside(finished, capsys):
    settings, run = finished
    before = contents(run)
    train(run, **settings, resume_from_checkpoint=run / "checkpoint-4", dry_run=True)
    printed = capsys.readouterr()
    assert f"resuming from: {run / 'checkpoint-4'}, after step 4" in printed.out
    assert "superseded-1: checkpoint-7, final, adapter." in printed.err
    train(run, **settings, resume_from_checkpoint="auto", dry_run=True)
    assert "The run is finished" in capsys.readouterr().out
    assert contents(run) == before


def test_it_refuses_a_resume_that_would_change_the_run(finished, refused):
    settings, run = finished
    changed = settings | {"resume_from_checkpoint": "auto", "seed": 5}
    assert "--seed was" in refused(run, **changed, dry_run=True)


def test_it_refuses_a_folder_that_the_run_could_not_take(tmp_path, finished, refused):
    settings, _ = finished
    with locked(tmp_path / "run"):
        assert "another run is writing" in refused(tmp_path / "run", **settings, dry_run=True)
    (tmp_path / "file").touch()
    assert "cannot write to" in refused(tmp_path / "file/run", **settings, dry_run=True)


def test_it_checks_the_weights_or_says_that_it_has_not(tmp_path, finished, refused, capsys):
    base = shutil.copytree(finished[0]["model_name_or_path"], tmp_path / "base")
    settings = finished[0] | {"model_name_or_path": base, "dry_run": True}
    stored = load_file(base / "model.safetensors")
    del stored["model.norm.weight"]
    save_file(stored, base / "model.safetensors")
    assert "such as model.norm.weight" in refused(tmp_path / "run", **settings)
    (base / "model.safetensors").unlink()
    train(tmp_path / "run", **settings)
    assert "not checked until the run starts: the weights" in capsys.readouterr().out
