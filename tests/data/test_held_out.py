"""Evaluation text stays out of training, and so do its copies."""

import os
import re
import shutil

import psutil
import pytest
from data.support import make_tokenizer, prepare, read, write_jsonl
from tiny import eval_losses, train

from relora.util.errors import UserError


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b", "aside/c", "aside/deep/d"):
        write_jsonl(tmp_path / "corpus" / f"{name}.jsonl", [{"text": name[-1]}])
    return tmp_path / "corpus"


def letters(*names, **flags):
    return "".join(sorted(record.text for record in read(*names, **flags)))


@pytest.mark.parametrize("dataset", ["corpus", "corpus/**/*.jsonl", "corpus/*"])
@pytest.mark.parametrize("named", ["corpus/aside", "corpus/as*", "corpus/aside/**/*.jsonl", "link"])
def test_evaluation_files_are_left_out_however_they_are_named(folder, dataset, named):
    (folder.parent / "link").symlink_to(folder / "aside")
    os.link(folder / "aside" / "c.jsonl", folder / "hard.jsonl")
    (folder / "soft.jsonl").symlink_to(folder / "aside" / "c.jsonl")
    assert letters(dataset, eval_dataset=[named]) == "ab"


def test_a_file_that_is_named_outright_is_left_out_too(folder):
    assert letters("corpus/a.jsonl", "corpus/b.jsonl", eval_dataset=["corpus/a.jsonl"]) == "b"


def test_a_source_that_is_all_evaluation_data_is_left_out(folder, tokenizer):
    assert letters("corpus/aside/*", "corpus/a.jsonl", eval_dataset=["corpus/aside"]) == "a"
    with pytest.raises(UserError, match="every file of corpus/aside is also in --eval_dataset"):
        prepare("corpus/aside", tokenizer, eval_dataset=["corpus"])


def texts(rows, tokenizer):
    return " ".join(tokenizer.decode(row.input_ids) for row in rows)


def numbers(rows, tokenizer):
    return set(re.findall(r"#(\d+)#", texts(rows, tokenizer)))


def questions(count):
    return [{"prompt": f"What is #{n}#?", "completion": "the river"} for n in range(count)]


def notes(count):
    return [{"text": f"A note on #{n}# and the river"} for n in range(count)]


CHANGES = {
    "exact": lambda record: record,
    "upper case": lambda record: {key: text.upper() for key, text in record.items()},
    "spaces": lambda record: {key: text.replace(" ", "  ") + " " for key, text in record.items()},
    "another answer": lambda record: record | {"completion": "stone"},
}


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("make", [questions, notes])
def test_copies_of_a_held_out_record_are_not_trained_on(tmp_path, tokenizer, make, change, packing):
    path = write_jsonl(tmp_path / "a.jsonl", make(200) + list(map(change, make(200))))
    data = prepare(path, tokenizer, packing=packing, max_length=200)
    held_out, trained = numbers(data.eval, tokenizer), numbers(data.train, tokenizer)
    assert held_out and not held_out & trained and len(trained) > 170
    for rows in (data.train, data.eval):
        counts = [(len(row.input_ids), (row.labels != -100).sum()) for row in rows]
        assert counts == [rows.count(index) for index in range(len(rows))]
        assert tuple(map(sum, zip(*counts, strict=True))) == rows.count_all()


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize("make", [questions, notes])
def test_records_of_the_evaluation_data_are_left_out_of_training(
    tmp_path, tokenizer, make, packing
):
    path = write_jsonl(tmp_path / "a.jsonl", make(60))
    held_out = write_jsonl(tmp_path / "b.jsonl", make(90)[53:] + make(1))
    data = prepare(path, tokenizer, eval_dataset=[str(held_out)], packing=packing, max_length=4096)
    assert numbers(data.train, tokenizer) == set(map(str, range(1, 53)))
    assert len(numbers(data.eval, tokenizer)) == 38
    assert "8 left out as copies" in data.summary()[0]
    with pytest.raises(UserError, match="is also in"):
        prepare(path, tokenizer, eval_dataset=[str(shutil.copy(path, held_out))])


def test_many_answers_to_each_question_cost_training_little(tmp_path, tokenizer):
    records = [q | {"completion": f"{n}"} for q in questions(100) for n in range(16)]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", records), tokenizer)
    assert not numbers(data.eval, tokenizer) & numbers(data.train, tokenizer)
    assert len(data.train) >= 0.96 * len(records)


def test_a_prompt_that_all_records_share_does_not_make_them_copies(tmp_path, tokenizer):
    records = [{"prompt": "Write a poem.", "completion": f"#{n}#"} for n in range(100)]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", records), tokenizer)
    assert (len(data.train), len(data.eval)) == (98, 2)
    with pytest.raises(UserError, match="copies of each other"):
        prepare(write_jsonl(tmp_path / "b.jsonl", records[:1] * 9), tokenizer)


def test_chats_without_a_prompt_are_no_copies_of_each_other(tmp_path, tokenizer):
    chats = [
        {"messages": [{"role": "system", "content": "Talk."}, {"role": "assistant", "content": n}]}
        for n in range(11)
    ]
    path = write_jsonl(tmp_path / "a.jsonl", questions(90) + chats[1:])
    held_out = write_jsonl(tmp_path / "b.jsonl", chats[:1])
    assert len(prepare(path, tokenizer, eval_dataset=[str(held_out)]).train) == 100


@pytest.fixture
def book(tmp_path):
    lines = [
        f"#{n}# the quick river sings of the stone and the stone sings of it\n" for n in range(500)
    ]
    (tmp_path / "book.txt").write_text("".join(lines))
    (tmp_path / "head.txt").write_text("".join(lines[:20]))
    return tmp_path / "book.txt"


def test_a_copy_of_a_long_text_does_not_train_its_held_out_rows(book, tokenizer):
    data = prepare(book, tokenizer, dataset=[str(book), str(shutil.copy(book, f"{book}.md"))])
    held_out = numbers(data.eval, tokenizer)
    assert held_out and not held_out & numbers(data.train, tokenizer)


def test_an_excerpt_of_the_training_text_is_refused(book, tokenizer):
    with pytest.raises(UserError, match="100% of the evaluation text lies inside"):
        prepare(book, tokenizer, eval_dataset=[str(book.with_name("head.txt"))])


def test_many_evaluation_sources_hold_no_file_open(tmp_path, book, tokenizer):
    files = [str(write_jsonl(tmp_path / f"{n}.jsonl", [note])) for n, note in enumerate(notes(20))]
    before = psutil.Process().num_fds()
    data = prepare(book, tokenizer, eval_dataset=files)
    assert len(data.eval_sources) == 20 and psutil.Process().num_fds() < before + 5


def test_evaluating_a_run_takes_its_own_held_out_rows_and_no_trained_ones(
    tmp_path, base, refused, capsys
):
    path = write_jsonl(tmp_path / "a.jsonl", notes(100))
    run = train(tmp_path / "run", model_name_or_path=base, dataset=path)
    evaluating = {"model_name_or_path": run / "final", "eval_only": True}
    again = train(tmp_path / "again", **evaluating, dataset=path, max_length=None)
    assert eval_losses(again) == pytest.approx(eval_losses(run)[-1:], abs=1e-5)

    seen = write_jsonl(tmp_path / "seen.jsonl", notes(3))
    assert "trained on every record" in refused(tmp_path / "no", **evaluating, eval_dataset=seen)
    new = write_jsonl(tmp_path / "new.jsonl", notes(103)[100:])
    train(tmp_path / "mixed", **evaluating, eval_dataset=[seen, new])
    assert "3 left out as copies" in capsys.readouterr().out
    alone = train(tmp_path / "alone", **evaluating, eval_dataset=new)
    assert eval_losses(tmp_path / "mixed") == eval_losses(alone)
