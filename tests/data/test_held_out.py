"""Evaluation text stays out of training, and where it does not, the user is told."""

import os
import shutil

import pytest
from data.support import documents, make_tokenizer, pairs, prepare, read, write_jsonl

from relora.errors import UserError


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer()


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b", "aside/c", "aside/deep/d"):
        write_jsonl(tmp_path / "corpus" / f"{name}.jsonl", [{"text": name[-1]}])
    return tmp_path / "corpus"


def letters(*names, **flags):
    return "".join(sorted(record.text for record in read(*names, **flags)))


@pytest.mark.parametrize("dataset", ["corpus", "corpus/**/*.jsonl", "corpus/*"])
@pytest.mark.parametrize("named", ["corpus/aside", "corpus/as*", "corpus/aside/**/*.jsonl", "link"])
def test_evaluation_files_are_left_out_however_they_are_named(corpus, dataset, named):
    (corpus.parent / "link").symlink_to(corpus / "aside")
    os.link(corpus / "aside" / "c.jsonl", corpus / "hard.jsonl")
    (corpus / "soft.jsonl").symlink_to(corpus / "aside" / "c.jsonl")
    assert letters(dataset, eval_dataset=[named]) == "ab"


def test_a_file_that_is_named_outright_is_trained_on(corpus):
    assert letters("corpus/a.jsonl", eval_dataset=["corpus/a.jsonl"]) == "a"


def test_a_source_that_is_all_evaluation_data_is_left_out(corpus, tokenizer):
    assert letters("corpus/aside/*", "corpus/a.jsonl", eval_dataset=["corpus/aside"]) == "a"
    with pytest.raises(UserError, match="every file of corpus/aside is also in --eval_dataset"):
        prepare("corpus/aside", tokenizer, eval_dataset=["corpus"])


@pytest.mark.parametrize(
    ("other", "held_out", "dataset"),
    [
        ("train.txt", "test.txt", "*.txt"),
        ("data.txt", "test.txt", ""),
        ("a/1.txt", "dev/1.txt", "*/*.txt"),
    ],
)
def test_training_on_a_file_named_like_evaluation_data_is_warned_of(
    tmp_path, tokenizer, capsys, other, held_out, dataset
):
    for name in (other, held_out):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{name} the river sings. " * 50)
    prepare(tmp_path / dataset, tokenizer)
    assert f"are trained on: {tmp_path / held_out}." in capsys.readouterr().err
    prepare(tmp_path / dataset, tokenizer, eval_dataset=[str(tmp_path / held_out)])
    prepare(tmp_path / held_out, tokenizer)
    assert "are trained on" not in capsys.readouterr().err


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("make", [documents, pairs])
def test_the_summary_counts_evaluation_records_that_are_trained_on(
    tmp_path, tokenizer, make, packing
):
    records = make(90)
    train = write_jsonl(tmp_path / "a.jsonl", records[:60])

    def note(chosen):
        held_out = [str(write_jsonl(tmp_path / "b.jsonl", chosen))]
        flags = {"eval_dataset": held_out, "packing": packing, "max_length": 200}
        return prepare(train, tokenizer, **flags).summary()[-1]

    assert "; 8 of its 38 records are also in the training data" in note(records[53:] + records[:1])
    assert "; 60 of its 60 records" in note(records[:60])
    assert "; none of its records" in note(records[60:])


@pytest.mark.parametrize("packing", [True, False])
def test_duplicates_among_held_out_rows_are_counted(tmp_path, tokenizer, packing):
    once, twice = (write_jsonl(tmp_path / f"{n}.jsonl", documents(201) * n) for n in (1, 2))
    assert "none of its records" in prepare(once, tokenizer, packing=packing).summary()[-1]
    data = prepare(twice, tokenizer, packing=packing)
    starts = sum((row.input_ids[:-1] == tokenizer.eos_token_id).sum() for row in data.eval)
    count = starts if packing else len(data.eval)
    assert f"; {count} of its {count} records" in data.summary()[-1]


def test_a_copy_of_a_long_text_is_one_record(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text(" ".join(record["text"] for record in documents(3000)))
    copy = [str(shutil.copy(tmp_path / "a.txt", tmp_path / "b.txt"))]
    data = prepare(tmp_path / "a.txt", tokenizer, eval_dataset=copy, max_eval_samples=3)
    assert "; 1 of its 1 records" in data.summary()[-1]
