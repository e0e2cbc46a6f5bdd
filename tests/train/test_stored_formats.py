"""Runs that each format version wrote. Later releases must open them, so never regenerate them.

Each run went to step 9. Its metrics are whole; of its checkpoints, step 5's is kept.
"""

import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from tiny import eval_losses, losses, rows

import merge_lora
import plot_runs
import train_relora
from relora.data.chat.format import ChatFormat
from relora.formats.run_folder import FORMAT_VERSION, checksums, json_digest, open_checkpoint
from relora.optimizers import stateless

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
    assert "resuming from" in capsys.readouterr().out
    for measure in (losses, eval_losses):
        assert measure(Path("again")) == pytest.approx(measure(STORED / run), abs=1e-4)


@pytest.mark.parametrize(
    ("run", "base"), [("fine_tuning", ["--base", "base"]), ("pretraining", [])]
)
def test_a_stored_checkpoint_merges_into_the_model_that_it_held(run, base):
    merge_lora.main(["--adapter", f"{run}/checkpoint-5", *base, "--output_dir", "merged"])
    Path("new.txt").write_text("Today the red fox finds a tall tree near water.")
    flags = "--eval_only --eval_dataset new.txt"
    trainer(run, f"{flags} --model_name_or_path merged --output_dir plain")
    trainer(run, f"{flags} --resume_from_checkpoint {run}/checkpoint-5 --output_dir held")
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


def test_a_run_keeps_its_own_values_when_its_shipped_recipe_has_changed(monkeypatch, capsys):
    Path("recipes").mkdir()
    text = Path("pretraining/config.yaml").read_text()
    changed = re.sub(r"(?m)^(lora_)?learning_rate: .*", r"\1learning_rate: 0.5", text)
    Path("recipes/shipped.yaml").write_text(changed + "new_schedule_after_warm_start: true\n")
    monkeypatch.setattr("relora.run.cli.recipes._SHIPPED", Path("recipes"))
    resume = "--config shipped --resume_from_checkpoint pretraining/checkpoint-5 --output_dir"
    train_relora.main(f"{resume} again".split())
    assert "keeps its own --learning_rate" in capsys.readouterr().err
    assert losses(Path("again")) == pytest.approx(losses(STORED / "pretraining"), abs=1e-4)
    train_relora.main(f"{resume} other --learning_rate 0.01".split())  # a flag does count
    assert "after step 5: --learning_rate was 0.02, now 0.01" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        train_relora.main(f"{resume} refused --new_schedule_after_warm_start".split())


@pytest.mark.parametrize("run", ["experts", "fourierft"])
def test_format_1_goes_on_with_the_layers_and_the_seed_that_it_had(run):
    """PEFT then adapted one more layer of the mixture, and FourierFT had PEFT's own seed."""
    trainer(run, f"--resume_from_checkpoint {run}/checkpoint-5 --output_dir again --save_steps 7")
    trainer(run, "--resume_from_checkpoint again/checkpoint-7 --output_dir later")
    for measure in (losses, eval_losses):
        assert measure(Path("later")) == pytest.approx(measure(STORED / run), abs=1e-4)


def test_a_run_whose_rows_have_changed_with_the_release_goes_on(capsys):
    """Its prompts spell the end token, which format 2 read as that token."""
    run = shutil.copytree(STORED.with_name("format_2") / "chats", Path("chats"))
    shutil.copy(run / "chats.jsonl", ".")
    trainer(run, "--resume_from_checkpoint chats/checkpoint-5 --output_dir again --save_steps 7")
    assert "into other sequences" in capsys.readouterr().err
    assert losses(Path("again"))[:5] == losses(run)[:5] and len(losses(Path("again"))) == 10

    Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace("red", "tall"))
    with pytest.raises(SystemExit):
        trainer(run, "--resume_from_checkpoint again/checkpoint-7 --output_dir later")


def test_an_earlier_run_is_still_refused_if_its_plain_text_has_changed(capsys):
    Path("corpus.jsonl").write_text(Path("corpus.jsonl").read_text().replace("red", "tall"))
    with pytest.raises(SystemExit):
        trainer("fine_tuning", "--resume_from_checkpoint fine_tuning/checkpoint-5 --output_dir no")
    assert "the files have changed" in capsys.readouterr().err


def test_a_resumed_run_remembers_the_format_that_it_began_in():
    trainer("fine_tuning", "--resume_from_checkpoint fine_tuning/checkpoint-5 --output_dir again")
    last = open_checkpoint(Path("again/checkpoint-9"))
    assert (last.format_version, last.manifest.first_format) == (FORMAT_VERSION, 1)


# The records, each of which spells its number, that the stored runs of format 3 held out.
HELD_OUT = {
    "notes": {5, 9, 10, 14, 15, 18, 19, 20, 29},
    "packed": {8, 17, 23, 24, 26, 28, 30, 37, 39},
    "column": {4, 9, 14, 19, 24, 29, 34, 39},
}


@pytest.fixture
def format_3():
    """On the base of format 1. Its data is older than its checkpoints, as it was when they ran."""
    shutil.copytree(STORED.with_name("format_3"), ".", dirs_exist_ok=True)
    for run in HELD_OUT:
        os.utime(f"{run}.jsonl", (0, 0))


@pytest.fixture
def other_rendering(monkeypatch):
    """Stands for a release that makes other tokens of the same chats."""
    render = ChatFormat.render

    def longer(self, chat, *arguments):
        first = chat.messages[0] | {"content": chat.messages[0]["content"] + " and"}
        return render(self, replace(chat, messages=[first, *chat.messages[1:]]), *arguments)

    monkeypatch.setattr(ChatFormat, "render", longer)


def resume_twice(run):
    """First from the stored checkpoint, and then from one that the migrated run has saved."""
    trainer(run, f"--resume_from_checkpoint {run}/checkpoint-5 --output_dir again --save_steps 7")
    trainer(run, "--resume_from_checkpoint again/checkpoint-7 --output_dir later")
    assert rows(Path("later"), "step") == rows(Path("again"), "step")
    assert len(losses(Path("later"))) == 9


@pytest.mark.parametrize("run", ["notes", "packed"])
def test_format_3_goes_on_with_its_own_rows_on_both_sides(format_3, planned, run):
    resume_twice(run)
    assert planned()[1] == HELD_OUT[run]
    for measure in (losses, eval_losses):
        assert measure(Path("later")) == pytest.approx(measure(Path(run)), abs=1e-4)


@pytest.fixture
def in_blocks(monkeypatch):
    """The gradients that are orthogonalized in blocks. In a new run, even tiny ones will be."""
    seen, rule = [], stateless.orthogonalised_in_blocks
    monkeypatch.setattr(stateless, "_SMALL_SIDE", 0)
    monkeypatch.setattr(stateless, "orthogonalised_in_blocks", lambda g: seen.append(g) or rule(g))
    return seen


@pytest.mark.parametrize("checkpoint", ["checkpoint-5", "warm_start"])
def test_format_3_keeps_its_stateless_rule(format_3, in_blocks, checkpoint):
    """Its bf16 weights are stored in float32. Step 6 ends its warm start."""
    flags = f"--resume_from_checkpoint stateless/{checkpoint} --output_dir again --save_steps 7"
    trainer("stateless", flags)
    trainer("stateless", "--resume_from_checkpoint again/checkpoint-7 --output_dir later")
    for measure in (losses, eval_losses):
        assert measure(Path("later")) == pytest.approx(measure(Path("stateless")), abs=1e-3)
    assert not in_blocks


def test_a_new_run_from_an_old_warm_start_takes_todays_stateless_rule(format_3, in_blocks):
    trainer("stateless", "--warm_start_from stateless --output_dir new")
    assert in_blocks


def test_format_3_keeps_its_held_out_records_and_drops_its_test_split(format_3, planned):
    resume_twice("column")
    train_split = {n for n in range(40) if n % 7}
    assert planned() == (train_split - HELD_OUT["column"], train_split & HELD_OUT["column"])


def test_unpacked_chats_that_render_otherwise_stay_held_out(format_3, other_rendering, planned):
    resume_twice("column")
    assert planned()[1] == HELD_OUT["column"] - {14}  # which is of the test split


@pytest.mark.parametrize("run", ["packed", "column"])
def test_a_run_whose_held_out_records_are_lost_reports_no_loss(
    format_3, other_rendering, capsys, run
):
    """The packed chats now share their rows with others, and the unpacked ones were edited."""
    if run == "column":
        Path("column.jsonl").write_text(Path("column.jsonl").read_text().partition("\n")[2])
    resume_twice(run)
    assert eval_losses(Path("later")) == eval_losses(Path(run))[:2]  # of steps 0 and 3
    printed = capsys.readouterr()
    assert "no further held-out loss" in printed.err and "Held-out perplexity" not in printed.out


def as_if_saved_here(checkpoint):
    """A checkpoint names its base by an absolute path, which its checksums cover."""
    for file in checkpoint.glob("*.json"):
        file.write_text(file.read_text().replace("/runs/base", str(Path("base").resolve())))
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    del manifest["checksum"]
    manifest["sha256"]["adapter_config.json"] = checksums(checkpoint)["adapter_config.json"]
    manifest["checksum"] = json_digest(manifest)
    (checkpoint / "checkpoint.json").write_text(json.dumps(manifest))


def test_a_new_run_from_format_3_is_not_judged_on_what_that_has_learnt(format_3, planned):
    as_if_saved_here(Path("packed/checkpoint-5"))
    Path("more.jsonl").write_text('{"prompt": "#40#", "completion": "and"}\n')
    flags = "--model_name_or_path packed/checkpoint-5 --output_dir new --dry_run"
    trainer("packed", f"{flags} --dataset packed.jsonl more.jsonl --val_set_size 0.5")
    assert planned()[1] == HELD_OUT["packed"] | {40}

    with Path("packed.jsonl").open("a") as file:  # now nothing says which rows it held out
        file.write(Path("more.jsonl").read_text())
    with pytest.raises(SystemExit):
        trainer("packed", flags)
