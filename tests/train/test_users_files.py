"""A run, a merge and a plot delete or replace only what they wrote."""

import itertools
import random
import shutil
from pathlib import Path

import pytest
import torch
from tiny import assert_identical, load, save_base, snapshot, tiny_model, train

import merge_lora
import plot_runs
import train_relora

AUTO = {"resume_from_checkpoint": "auto", "save_steps": 2, "save_total_limit": 1}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, fine_tuning):
    return train(tmp_path_factory.mktemp("finished"), **fine_tuning, **AUTO)


@pytest.fixture
def run(tmp_path, finished):
    return shutil.copytree(finished, tmp_path / "run")


def put(folder, *names):
    """Files whose content is unlike any other's."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"mine: {folder / name}\n")
    return {folder / name: (folder / name).read_bytes() for name in names}


def in_place(files):
    return all(path.is_file() and path.read_bytes() == data for path, data in files.items())


def merge(adapter, output, *flags):
    merge_lora.main(["--adapter", str(adapter), "--output_dir", str(output), "--overwrite", *flags])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.yaml", "db: !env DB_URL\nkey: keep-me\n"),
        ("config.yaml", "max_steps: 7\n"),
        ("metrics.jsonl", '{"step": 1, "accuracy": 0.5}\n'),
    ],
)
def test_a_users_file_of_our_name_is_refused_before_any_write(
    tmp_path, fine_tuning, refused, name, text
):
    put(tmp_path, "adapter/mine.py")
    (tmp_path / name).write_text(text)
    before = snapshot(tmp_path)
    assert f"{name} was not written by a run" in refused(tmp_path, **fine_tuning, **AUTO)
    assert snapshot(tmp_path) == before


def test_a_run_starts_among_a_users_files_and_leaves_them(tmp_path, fine_tuning, finished):
    names = ["adapter/mine.py", "final/notes/a.txt", "checkpoint-0/x", ".lock", ".notes.partial"]
    files = put(tmp_path, *names, ".thesis.0a1b2c3d.partial", ".initial.weights.partial/w")
    assert_identical(train(tmp_path, **fine_tuning, **AUTO), finished)
    assert in_place(files)


def test_repeating_a_finished_run_changes_nothing(run, fine_tuning, capsys):
    put(run, "final/q4.gguf", "final/generation_config.json")
    before, times = snapshot(run), {path: path.stat().st_mtime_ns for path in run.glob("[!.]*")}
    train(run, **fine_tuning, **AUTO)
    assert "nothing is changed" in capsys.readouterr().out
    assert snapshot(run) == before and times == {path: path.stat().st_mtime_ns for path in times}


def test_a_finished_run_exports_again_what_is_missing_or_asked_for_anew(run, fine_tuning, finished):
    shutil.rmtree(run / "final")
    assert_identical(train(run, **fine_tuning, **AUTO), finished)
    train(run, **fine_tuning, **AUTO, export_dtype="bfloat16")
    assert '"bfloat16"' in (run / "final" / "config.json").read_text()
    assert not list(run.glob("*superseded*"))


def test_extending_a_run_keeps_added_files_and_sets_edited_ones_aside(run, fine_tuning, capsys):
    added = put(run, "final/q4.gguf", "adapter/eval/scores.csv", "checkpoint-7/notes.txt")
    edited = put(run, "final/generation_config.json", "final/chat_template.jinja", "config.yaml")
    train(run, **fine_tuning, **AUTO, max_steps=10)
    assert in_place(added) and set(edited.values()) <= set(snapshot(run).values())
    assert {path.name for path in (run / "final.superseded-1").iterdir()} == {
        "generation_config.json",
        "chat_template.jinja",
    }
    assert [path.name for path in (run / "checkpoint-7").iterdir()] == ["notes.txt"]
    assert "final.superseded-1" in capsys.readouterr().err
    load(run / "final")


def test_only_the_runs_own_checkpoints_are_retired(tmp_path, run, fine_tuning):
    other = train(tmp_path / "other", **fine_tuning, max_steps=2)
    shutil.copytree(other / "checkpoint-2", run / "checkpoint-2")
    shutil.copytree(run / "checkpoint-7", run / "checkpoint-1")
    put(run, "checkpoint-0/model.safetensors")
    foreign = {p: data for n in range(3) for p, data in snapshot(run / f"checkpoint-{n}").items()}
    train(run, **fine_tuning, **AUTO, max_steps=10)
    assert in_place(foreign)
    assert sorted(int(path.name[11:]) for path in run.glob("checkpoint-*")) == [0, 1, 2, 10]


def test_a_folder_of_format_1_resumes_and_retires_its_checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy"))
    run = Path("fine_tuning")
    files = put(run, "final/q4.gguf")
    flags = f"--output_dir {run} --resume_from_checkpoint auto --save_total_limit 1"
    train_relora.main(f"--config {run}/config.yaml {flags}".split())
    assert [path.name for path in run.glob("checkpoint-*")] == ["checkpoint-9"]
    assert in_place(files) and not list(run.glob("*superseded*"))


def test_a_models_folder_cannot_become_a_run(tmp_path, corpus, fine_tuning, refused, monkeypatch):
    base = save_base(tmp_path / "base", corpus, tiny_model())
    (tmp_path / "link").symlink_to(base)
    before = snapshot(base)
    assert "names a model" in refused(tmp_path / "link", model_name_or_path=base, dataset=corpus)
    assert "names a model" in refused(base, **fine_tuning, **AUTO)
    assert snapshot(base) == before
    monkeypatch.chdir(tmp_path)
    assert "names a model" in refused(
        "owner/model", model_name_or_path="owner/model", dataset=corpus
    )


@pytest.mark.parametrize(
    ("dataset", "output"), [("data", "data/run"), ("data", "data"), ("data/**/*.json*", "data/a/b")]
)
def test_what_a_run_writes_is_never_its_data(tmp_path, base, corpus, dataset, output):
    (tmp_path / "data").mkdir()
    shutil.copy(corpus, tmp_path / "data")
    settings = AUTO | {"model_name_or_path": base, "dataset": tmp_path / dataset}
    run = train(tmp_path / output, **settings, cache_dir=tmp_path / "data" / "cache")
    merge(run / "adapter", tmp_path / "data" / "merged")
    assert (train(run, **settings, max_steps=8) / "checkpoint-8").is_dir()


def test_evaluation_does_not_append_to_a_users_metrics(tmp_path, fine_tuning, capsys):
    files = put(tmp_path, "metrics.jsonl")
    train(tmp_path, **fine_tuning, eval_only=True)
    assert in_place(files) and "eval_loss" in capsys.readouterr().out


def test_a_merge_replaces_the_earlier_model_and_nothing_else(tmp_path, finished, capsys):
    out = tmp_path / "out"
    merge(finished, out, "--max_shard_size", "20KB")
    stale = put(out, "model-00009-of-00009.safetensors", "pytorch_model.bin", "tokenizer.model")
    files = put(out, "thesis.tex", "model_q4.gguf", "lora.safetensors", "old/config.json", "run.py")
    merge(finished, out)
    assert in_place(files) and not any(map(Path.exists, stale))
    assert [path.name for path in out.glob("model*.safetensors*")] == ["model.safetensors"]
    assert list(tmp_path.iterdir()) == [out] and not capsys.readouterr().err
    torch.testing.assert_close(load(out).state_dict(), load(finished / "final").state_dict())


def test_a_merge_sets_aside_a_config_that_is_no_models(tmp_path, finished, run, capsys):
    (data,) = put(tmp_path / "app-3.1", "config.json").values()
    merge(finished, tmp_path / "app-3.1")
    assert (tmp_path / "app-3.1.superseded-1" / "config.json").read_bytes() == data
    assert "app-3.1.superseded-1" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        merge(finished, run / "checkpoint-7")


def test_a_plot_replaces_only_its_own_picture(tmp_path, finished):
    (data,) = put(tmp_path, "curves.png").values()
    for _ in range(2):
        plot_runs.main([str(finished), "--output_dir", str(tmp_path), "--no_spectra"])
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "curves.png",
        "curves.superseded-1.png",
    ]
    assert (tmp_path / "curves.superseded-1.png").read_bytes() == data


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_scattered_files_outlive_a_run_a_resume_an_extension_and_a_merge(
    tmp_path, fine_tuning, pretraining, seed
):
    rng, run, scattered, numbers = random.Random(seed), tmp_path / "run", [], itertools.count()
    settings = (pretraining if seed % 2 else fine_tuning) | AUTO | {"save_total_limit": 2}
    settings |= {"ema_decay": 0.5}
    folders = ["", "final", "adapter", "ema", "merged", "superseded-1", "final/deep/er"]
    folders += ["warm_start", *(f"checkpoint-{step}" for step in range(0, 12, 2))]
    names = ["q4.gguf", "README.md", ".x.partial", ".final.0a1b2c3d.partial", ".lock", "w.bin"]

    def scatter(*more):
        for _ in range(12):
            path = run / rng.choice(folders) / rng.choice([*names, *more])
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                scattered.append(f"mine {next(numbers)}".encode())
                path.write_bytes(scattered[-1])

    scatter()
    train(run, **settings | {"max_steps": 6})
    for changes in [
        {"max_steps": 6, "resume_from_checkpoint": run / "checkpoint-4"},
        {"max_steps": 6},
        {"max_steps": 11},
    ]:
        scatter("config.yaml", "metrics.jsonl")
        train(run, **settings | changes)
    scatter()
    merge(run / "checkpoint-11", tmp_path / "run" / "merged")
    assert len(scattered) > 30 and set(scattered) <= set(snapshot(tmp_path).values())
