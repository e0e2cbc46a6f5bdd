"""What --dataset may name, and how much of a large source is read."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
from data.support import documents, prepare, read, token_lists, write_jsonl

from relora.data.batches import step_batch
from relora.data.checks import check_data_options
from relora.data.files import paths, sources
from relora.data.files.paths import find_paths, stdlib_files
from relora.data.options import DataOptions
from relora.data.records.parse import Text
from relora.util.errors import UserError

CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/c4-train.*.json.gz}
  - {split: validation, path: en/c4-validation.*.json.gz}
- config_name: other
  data_files:
  - {split: train, path: en/c4-validation.*.json.gz}
---
"""


def texts(*values):
    return [Text(value) for value in values]


@pytest.fixture
def c4(tmp_path, monkeypatch):
    """Local shards laid out like allenai/c4, read by the same code as a hub dataset."""
    monkeypatch.setattr("relora.data.files.hub._LARGE_BYTES", 1000)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    folder = tmp_path / "c4"
    (folder / "en").mkdir(parents=True)
    (folder / "README.md").write_text(CARD)
    for seed, name in enumerate(["train.00000", "train.00001", "train.00002", "validation.00000"]):
        lines = [json.dumps({**row, "url": "u"}) for row in documents(1100, seed)]
        (folder / f"en/c4-{name}.json.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    return folder


def test_folders_globs_and_lists_give_the_files_in_order(tmp_path):
    write_jsonl(tmp_path / "b.jsonl", [{"text": "b"}])
    write_jsonl(tmp_path / "sub/c.json", [{"text": "c"}])
    for name in ("a.txt", "README.md", "LICENSE.txt", ".hidden.txt", "photo.png"):
        (tmp_path / name).write_text("a")
    assert read(tmp_path) == texts("a", "b", "c")
    assert read(tmp_path / "**/*.json*") == texts("b", "c")
    assert read(tmp_path / "sub", tmp_path / "a.txt") == texts("c", "a")


def test_evaluation_files_in_a_folder_are_not_trained_on(tmp_path):
    for name in ("train", "test", "mine"):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name}])
    assert read(tmp_path) == texts("mine", "train")
    assert read(tmp_path, eval_dataset=[str(tmp_path / "mine.jsonl")]) == texts("train")
    assert read(tmp_path, split=None, eval_dataset=[str(tmp_path)]) == texts("test")


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Files below the working folder, each with its own name as its text."""
    monkeypatch.chdir(tmp_path)
    return lambda *names: [write_jsonl(Path(name), [{"text": name}]) for name in names]


@pytest.mark.parametrize("dataset", ["c", "c/**/*.jsonl"])
@pytest.mark.parametrize(
    ("training", "testing"),
    [
        ("train.jsonl", "test.jsonl"),
        ("training.jsonl", "testing.jsonl"),
        ("trainset.jsonl", "devset.jsonl"),
        ("myTrainData.jsonl", "myValData.jsonl"),
        ("qa_train.jsonl", "qa_held-out.jsonl"),
        ("train/0.jsonl", "Validation/0.jsonl"),
        ("training_data/train.jsonl", "training_data/test2.jsonl"),
        ("gsm_train/en/0.jsonl", "gsm_test/en/0.jsonl"),
    ],
)
def test_test_files_beside_training_files_are_not_trained_on(write, dataset, training, testing):
    names = [f"c/{training}", f"c/{testing}"]
    write(*names)
    assert read(dataset) == texts(names[0])
    with pytest.raises(UserError, match=f"{names[1]} is named like evaluation data"):
        read(*names)  # as a shell expands a glob
    assert read(*names, eval_dataset=names[1:]) == texts(names[0])
    assert len(read(dataset, train_on_test_files=True)) == 2


@pytest.mark.parametrize("name", ["c/test.jsonl", "c/blood_test.jsonl", "c/holdout/0.jsonl"])
def test_a_name_that_may_be_a_coincidence_is_refused(write, name):
    write("c/data.jsonl", name)
    for dataset in (["c"], ["c/**/*.jsonl"], sorted(Path("c").iterdir())):
        with pytest.raises(UserError, match="--train_on_test_files"):
            read(*dataset)
    assert read(name) == texts(name)


def test_a_split_for_evaluation_is_left_out_of_its_folder(write):
    write("c/data.jsonl", "c/probe.jsonl")
    assert read("c", eval_split="probe") == texts("c/data.jsonl")


def test_a_source_with_a_weight_is_refused_if_it_is_all_evaluation_data(write):
    write("a.jsonl", "c/b.jsonl")
    flags = {"eval_dataset": ["c/b.jsonl"], "dataset_weights": [1, 2]}
    with pytest.raises(UserError, match="is all evaluation data"):
        read("a.jsonl", "c/b.jsonl", **flags)
    with pytest.raises(UserError, match="c is all evaluation data"):
        read("a.jsonl", "c", **flags)


def test_names_that_only_resemble_test_data_are_trained_on(write):
    names = [f"dev/test/c/{name}.jsonl" for name in ("contest", "developer", "latest", "values")]
    write(*names, "other/a.jsonl")
    assert read("dev/test/c") == read("dev/test/c/*") == read(*names) == texts(*names)
    assert read("dev/test") == texts(*names)
    assert read(names[0], "other/a.jsonl") == texts(names[0], "other/a.jsonl")


@pytest.mark.parametrize("dataset", ["c", "c/**/*.jsonl"])
def test_linked_folders_are_read_once(write, dataset):
    write("c/own/a.jsonl", "disk/b.jsonl", "outside.jsonl")
    links = {"c/x": "disk", "c/y": "disk", "c/loop": "c", "c/up": ".", "disk/back": "c"}
    for link, target in links.items():
        Path(link).symlink_to(Path(target).absolute())
    assert read(dataset) == texts("c/own/a.jsonl", "disk/b.jsonl")
    Path("c/gone.jsonl").symlink_to("unmounted")
    with pytest.raises(UserError, match=r"c/gone\.jsonl is a broken link to unmounted"):
        read(dataset)


@pytest.mark.parametrize("name", ["b.xlsx", "b.jsonl.zip", "part-00001"])
def test_a_file_that_may_be_data_is_not_passed_over(write, name):
    write("c/a.jsonl", f"c/{name}")
    with pytest.raises(UserError, match=f"c/{name} has no known ending"):
        read("c")
    assert read("c/**/*.jsonl") == texts("c/a.jsonl")


def test_the_work_of_opening_files_follows_their_number(write, monkeypatch):
    looked_at, real = [], paths.file_format
    monkeypatch.setattr(paths, "file_format", lambda path: looked_at.append(path) or real(path))

    def work(count):
        names = list(map(str, write(*(f"a{count}/{n}.jsonl" for n in range(count)))))
        write(*(f"b{count}/{n}.jsonl" for n in range(count)))
        looked_at.clear()
        sources.open_sources(names, DataOptions(names, eval_dataset=[f"b{count}"]), "train")
        return len(looked_at)

    assert 0 < work(50) <= 5 * work(10)


def test_a_folder_from_save_to_disk(tmp_path):
    train, test = (datasets.Dataset.from_dict({"text": [name]}) for name in ("a", "b"))
    train.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "two")
    assert read(tmp_path / "one") == read(tmp_path / "two") == texts("a")
    assert read(tmp_path / "two", split=None) == texts("b")
    with pytest.raises(UserError, match="no split dev, only: train, test"):
        read(tmp_path / "two", split="dev")


def test_a_repository_has_configs_and_splits(c4, tokenizer):
    validation = [Text(row["text"]) for row in documents(1100, seed=3)]
    assert read(c4, dataset_config="en", split="validation") == validation
    assert read(c4, dataset_config="other") == validation
    with pytest.raises(UserError, match="--dataset_config"):
        read(c4)
    flags = {"dataset_config": "en", "eval_split": "validation", "max_eval_samples": 3}
    data = prepare(c4, tokenizer, 1, packing=False, shuffle_window=10, **flags)
    assert [tokenizer.decode(ids[:-1]) for ids in token_lists(data.eval)] == [
        record.text for record in validation[:3]
    ]


def test_a_large_source_is_read_only_as_far_as_needed(c4, tokenizer):
    (c4 / "en/c4-train.00002.json.gz").write_bytes(b"never opened")
    flags = {"dataset_config": "en", "shuffle_window": 50}
    assert len(prepare(c4, tokenizer, 60, **flags).train) == 100
    with pytest.raises(UserError, match="cannot read"):
        prepare(c4, tokenizer, 60, streaming=False, **flags)


def test_reading_further_keeps_the_earlier_batches_and_the_fingerprint(c4, tokenizer):
    def steps(data):
        layout = {"seed": 1, "batch_size": 7, "micro_batch_size": 7, "rank": 0, "world_size": 1}
        batches = (step_batch(data.train, step, **layout) for step in range(14))
        return [batch.micro_batches[0]["input_ids"].tolist() for batch in batches]

    short, *longer = (
        prepare(c4, tokenizer, needed, dataset_config="en", shuffle_window=50)
        for needed in (98, 300, 10**6)
    )
    assert len(short.train) < len(longer[0].train) < len(longer[1].train) < 10**6
    for data in longer:
        assert steps(data) == steps(short)
        assert token_lists(data.eval) == token_lists(short.eval)
        assert data.fingerprint == short.fingerprint


def test_streamed_sources_are_mixed(tmp_path, tokenizer):
    names = [
        str(write_jsonl(tmp_path / f"{n}.jsonl", [f"{n}{i}" for i in range(100)])) for n in "ab"
    ]
    data = prepare("", tokenizer, 4, dataset=names, streaming=True, packing=False, shuffle_window=4)
    assert {tokenizer.decode(ids)[0] for ids in token_lists(data.train)} == {"a", "b"}


def test_the_built_in_corpus_is_the_library_without_its_tests():
    files = stdlib_files()
    root = next(file for file in files if file.name == "argparse.py").parent
    folders = {part for file in files for part in file.relative_to(root).parts[:-1]}
    assert "json" in folders
    assert not folders & {"test", "tests", "site-packages"}


def test_only_what_looks_like_a_hub_id_goes_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "data/train.jsonl", [])
    assert find_paths("allenai/c4") == find_paths("allenai/c4:en") == []
    for name in ("data/trian", "dta/train.jsonl", "dat", "data/*.csv", ""):
        with pytest.raises(UserError, match="no file or folder matches"):
            find_paths(name)
    with pytest.raises(UserError, match=r"Did you mean data/train\.jsonl"):
        find_paths("data/trian.jsonl")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"text_column": "a", "response_column": "b"}, "contradicts"),
        ({"eval_split": "train"}, "the split that is trained on"),
        ({"eval_dataset": ["missing.txt"]}, "no file or folder"),
        ({"dataset": [__file__]}, "no known ending"),
        ({"chat_template": "missing.jinja"}, "is not a file"),
    ],
)
def test_mistaken_options_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        check_data_options(DataOptions(**flags))


@pytest.mark.parametrize(
    "flags", [{"max_length": 1}, {"max_eval_samples": 0}, {"shuffle_window": 1}]
)
def test_numbers_out_of_range_are_refused(tmp_path, base, corpus, refused, flags):
    (name,) = flags
    assert f"--{name} must" in refused(tmp_path, model_name_or_path=base, dataset=corpus, **flags)


def test_a_file_cannot_be_its_own_evaluation_split(tmp_path, tokenizer):
    with pytest.raises(UserError, match="has no split test"):
        prepare(write_jsonl(tmp_path / "a.jsonl", documents(50)), tokenizer, eval_split="test")


def test_checking_options_imports_nothing_heavy():
    code = "import sys, relora.data.options; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "datasets", "numpy"} & set(loaded)


@pytest.mark.parametrize(
    ("dataset", "flags", "message"),
    [
        ("c", {"dataset_config": "en"}, "cannot choose among the files"),
        ("c", {"dataset_revision": "v2"}, "only for Hub datasets"),
        ("c", {"dataset_split": "dev"}, "no file of the split dev"),
        ("c/a.jsonl", {"dataset_split": "dev"}, "no file of the split dev"),
    ],
)
def test_a_choice_that_local_files_cannot_honour_is_refused(write, dataset, flags, message):
    write("c/a.jsonl")
    with pytest.raises(UserError, match=message):
        read(dataset, split=flags.get("dataset_split", "train"), **flags)


@pytest.mark.parametrize("dataset", ["c", "c/*.jsonl", "c/dev.jsonl"])
def test_another_split_can_be_trained_on(write, dataset):
    write("c/train.jsonl", "c/dev.jsonl", "c/test.jsonl")
    assert read(dataset, split="dev", dataset_split="dev") == texts("c/dev.jsonl")
