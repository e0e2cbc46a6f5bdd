"""Runs that each format version wrote. Later releases must open them, so never regenerate them.

Each run went to step 9. Its metrics are whole; of its checkpoints, step 5's is kept.
"""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import pytest
from tiny import eval_losses, losses

import merge_lora
import plot_runs
import train_relora
from relora.data import paths
from relora.saved import Manifest, write_manifest

STORED = Path(__file__).with_name("format_1")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


def trainer(run, flags):
    train_relora.main(f"--config {run}/config.yaml {flags}".split())


@pytest.mark.parametrize(
    ("run", "checkpoint"),
    [
        ("fine_tuning", "checkpoint-5"),
        *[("pretraining", c) for c in ("checkpoint-5", "warm_start")],
    ],
)
def test_a_stored_checkpoint_resumes_to_the_stored_losses(run, checkpoint, capsys):
    trainer(run, f"--resume_from_checkpoint {run}/{checkpoint} --output_dir again")
    assert "going on from" in capsys.readouterr().out
    for measure in (losses, eval_losses):
        assert measure(Path("again")) == pytest.approx(measure(STORED / run), abs=1e-4)


@pytest.mark.parametrize(
    ("run", "base"), [("fine_tuning", ["--base", "base"]), ("pretraining", [])]
)
def test_a_stored_checkpoint_merges_into_the_model_that_it_held(run, base):
    merge_lora.main(["--adapter", run, *base, "--output_dir", "merged"])
    trainer(run, "--eval_only --model_name_or_path merged --output_dir plain")
    trainer(run, f"--eval_only --resume_from_checkpoint {run}/checkpoint-5 --output_dir held")
    assert eval_losses(Path("plain")) == pytest.approx(eval_losses(Path("held")), abs=1e-5)


def test_a_checkpoint_of_format_2_resumes_from_its_dense_history():
    """On the base and the corpus of format 1, in bf16 with stochastic rounding."""
    run = shutil.copytree(STORED.with_name("format_2") / "narrow", Path("narrow"))
    assert list(run.glob("checkpoint-5/dense_history*"))
    trainer(run, f"--resume_from_checkpoint {run}/checkpoint-5 --output_dir again")
    for measure in (losses, eval_losses):
        assert measure(Path("again")) == pytest.approx(measure(run), abs=1e-4)


def test_stored_metrics_are_plotted(capsys):
    plot_runs.main(["fine_tuning", "pretraining", "--no_spectra"])
    assert capsys.readouterr().out.count("  9  ") == 2


def test_a_run_that_trained_on_its_evaluation_files_goes_on_with_a_warning(capsys):
    """Format 1 read all of corpus/, so its tokens are those of the two files in one."""
    lines = Path("corpus.jsonl").read_text().splitlines(keepends=True)
    Path("corpus/z").mkdir(parents=True)
    Path("corpus/a.jsonl").write_text("".join(lines[:50]))
    Path("corpus/z/b.jsonl").write_text("".join(lines[50:]))
    flags = "--dataset corpus --eval_dataset corpus/z --save_steps 5"
    trainer("fine_tuning", f"{flags} --output_dir old --rules_version 1")
    manifest = json.loads(Path("old/checkpoint-5/checkpoint.json").read_text())
    del manifest["options"]["rules_version"]
    Path("old/checkpoint-5/checkpoint.json").unlink()
    fields = {field.name: manifest[field.name] for field in dataclasses.fields(Manifest)}
    write_manifest(Path("old/checkpoint-5"), Manifest(**fields))
    paths.warn_once.cache_clear()
    capsys.readouterr()

    trainer("fine_tuning", f"{flags} --output_dir again --resume_from_checkpoint old/checkpoint-5")
    assert "goes on training on 1 evaluation file" in capsys.readouterr().err
    trainer("fine_tuning", f"{flags} --output_dir new")
    assert losses(Path("old")) == losses(Path("again")) != losses(Path("new"))


def test_a_run_cannot_change_its_rules_on_the_way(capsys):
    trainer("fine_tuning", "--output_dir run --save_steps 5")
    flags = "--output_dir again --resume_from_checkpoint run/checkpoint-5 --rules_version 1"
    with pytest.raises(SystemExit):
        trainer("fine_tuning", f"{flags} --rounding stochastic")
    assert "--rules_version was 2, now 1" in capsys.readouterr().err


def test_a_run_whose_tokens_are_corrected_goes_on_with_a_warning(capsys):
    """Format 1 left out an `input` beside a `prompt`, as if the file had none."""
    records = [{"prompt": f"the {n}", "output": "red fox"} for n in range(30)]
    Path("pairs.json").write_text(json.dumps(records))
    flags = "--dataset pairs.json --max_length 60 --save_steps 5"
    for version in (1, 2):
        trainer("fine_tuning", f"{flags} --output_dir old{version} --rules_version {version}")
    Path("pairs.json").write_text(json.dumps([record | {"input": "x"} for record in records]))

    trainer("fine_tuning", f"{flags} --output_dir again --resume_from_checkpoint old1/checkpoint-5")
    assert "goes on with the new tokens" in capsys.readouterr().err
    assert losses(Path("again"))[:5] == losses(Path("old1"))[:5] and len(losses(Path("again"))) == 9
    with pytest.raises(SystemExit):
        trainer(
            "fine_tuning", f"{flags} --output_dir new --resume_from_checkpoint old2/checkpoint-5"
        )


def test_a_run_keeps_its_own_values_when_its_shipped_recipe_has_changed(monkeypatch, capsys):
    Path("recipes").mkdir()
    text = Path("pretraining/config.yaml").read_text()
    changed = re.sub(r"(?m)^(lora_)?learning_rate: .*", r"\1learning_rate: 0.5", text)
    Path("recipes/shipped.yaml").write_text(changed + "new_schedule_after_warm_start: true\n")
    monkeypatch.setattr("relora.recipe._SHIPPED", Path("recipes"))
    resume = "--config shipped --resume_from_checkpoint pretraining/checkpoint-5 --output_dir"
    train_relora.main(f"{resume} again".split())
    assert "keeps its own --learning_rate" in capsys.readouterr().err
    assert losses(Path("again")) == pytest.approx(losses(STORED / "pretraining"), abs=1e-4)
    with pytest.raises(SystemExit):
        train_relora.main(f"{resume} other --learning_rate 0.5".split())
