"""Evaluation text stays out of training, and so do its copies."""

import itertools
import os
import random
import re
import shutil

import psutil
import pytest
from data.support import make_tokenizer, prepare, read, token_lists, write_jsonl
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


def texts(sequences, tokenizer):
    return " ".join(tokenizer.decode(sequence.input_ids) for sequence in sequences)


def numbers(sequences, tokenizer):
    return set(re.findall(r"#(\d+)#", texts(sequences, tokenizer)))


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
    for sequences in (data.train, data.eval):
        counts = [
            (len(sequence.input_ids), (sequence.labels != -100).sum()) for sequence in sequences
        ]
        assert counts == [sequences.count(index) for index in range(len(sequences))]
        assert tuple(map(sum, zip(*counts, strict=True))) == sequences.count_all()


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
    assert len(data.train) + len(data.eval) == 100 and 1 <= len(data.eval) <= 4
    with pytest.raises(UserError, match="copies of each other"):
        prepare(write_jsonl(tmp_path / "b.jsonl", records[:1] * 9), tokenizer)


def chat(*turns, system=None):
    roles = itertools.cycle(["user", "assistant"])
    opening = [{"role": "system", "content": system}] if system else []
    return {"messages": opening + [{"role": next(roles), "content": turn} for turn in turns]}


SHARED_PROMPTS = {
    "five prompts": lambda n: chat(f"Write poem {n % 5}.", f"#{n}#"),
    "sixty prompts": lambda n: chat(f"Write poem {n % 60}.", f"#{n}#"),
    "other system turns": lambda n: chat(f"Sum up part {n % 200}.", "stone", system=f"#{n}#"),
    "other later turns": lambda n: chat(f"Help me with order {n % 200}.", "Yes", f"#{n}#", "No"),
}


@pytest.mark.parametrize("make", SHARED_PROMPTS.values(), ids=SHARED_PROMPTS)
def test_a_shared_prompt_costs_training_little(tmp_path, tokenizer, make):
    path = write_jsonl(tmp_path / "a.jsonl", map(make, range(600)))
    assert len(prepare(path, tokenizer, max_length=200).train) >= 0.96 * 600
    given = write_jsonl(tmp_path / "b.jsonl", map(make, range(600, 660)))
    data = prepare(path, tokenizer, max_length=200, eval_dataset=[str(given)])
    assert (len(data.train), len(data.eval)) == (600, 60)
    resumed = prepare(
        path, tokenizer, None, data.trained_records(), max_length=200, eval_dataset=[str(given)]
    )
    assert (len(resumed.train), len(resumed.eval)) == (600, 60)


def test_other_answers_to_an_evaluation_prompt_are_not_trained_on(tmp_path, tokenizer):
    records = [q | {"completion": f"{n}"} for q in questions(100) for n in range(8)]
    given = write_jsonl(tmp_path / "b.jsonl", questions(2))
    data = prepare(write_jsonl(tmp_path / "a.jsonl", records), tokenizer, eval_dataset=[str(given)])
    assert numbers(data.train, tokenizer) == set(map(str, range(2, 100)))


def test_a_record_with_very_many_copies_stays_in_training(tmp_path, tokenizer):
    held_out = numbers(
        prepare(write_jsonl(tmp_path / "a.jsonl", notes(300)), tokenizer).eval, tokenizer
    )
    repeated = min(held_out)
    path = write_jsonl(tmp_path / "b.jsonl", notes(300) + [notes(300)[int(repeated)]] * 100)
    assert numbers(prepare(path, tokenizer, packing=False).eval, tokenizer) == held_out - {repeated}


def test_data_that_cycles_through_tasks_is_judged_on_all_of_them(tmp_path, tokenizer):
    records = [chat(f"Task #{n % 5}#: {n}", "stone") for n in range(2000)]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", records), tokenizer)
    assert numbers(data.eval, tokenizer) == set("01234") and 25 < len(data.eval) < 55


@pytest.mark.parametrize("make", [questions, notes])
def test_the_split_depends_on_nothing_but_the_records(tmp_path, tokenizer, make):
    def sides(records, tokenizer=tokenizer, **flags):
        path = write_jsonl(tmp_path / "a.jsonl", records)
        data = prepare(path, tokenizer, **{"packing": False} | flags)
        return numbers(data.train, tokenizer), numbers(data.eval, tokenizer)

    train, held_out = sides(make(400))
    assert len(held_out) > 3 and len(train | held_out) == 400
    assert sides(make(400)[::-1]) == (train, held_out)
    assert sides(make(400), make_tokenizer("<s> $A", vocab_size=280)) == (train, held_out)
    assert sides(make(400), packing=True, max_length=20_000) == (train, held_out)
    assert sides(make(400), streaming=True) == (train, held_out)
    early_train, early = sides(make(400), streaming=True, shuffle_window=200)
    assert (early_train, early) == (train, {n for n in held_out if int(n) < 200})
    more_train, more_held_out = sides(make(600))
    assert more_train > train and more_held_out >= held_out
    assert sides(make(400), max_eval_samples=2)[1] == sides(make(400), val_set_size=2)[1] < held_out


@pytest.mark.parametrize("packing", [True, False])
def test_a_stream_with_copies_keeps_its_batches_in_a_longer_run(tmp_path, tokenizer, packing):
    path = write_jsonl(tmp_path / "a.jsonl", random.Random(0).choices(questions(40), k=2000))
    flags = {"streaming": True, "shuffle_window": 20, "val_set_size": 10, "packing": packing}
    short = prepare(path, tokenizer, 40, **flags)
    long = prepare(path, tokenizer, 80, short.trained_records(), **flags)
    assert (len(short.train), len(long.train)) == (40, 80)
    assert token_lists(long.train)[:40] == token_lists(short.train)
    assert token_lists(long.eval) == token_lists(short.eval)
    assert not numbers(long.eval, tokenizer) & numbers(long.train, tokenizer)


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


def test_a_copy_of_a_long_text_does_not_train_its_held_out_sequences(book, tokenizer):
    data = prepare(book, tokenizer, dataset=[str(book), str(shutil.copy(book, f"{book}.md"))])
    held_out = numbers(data.eval, tokenizer)
    assert held_out and not held_out & numbers(data.train, tokenizer)


@pytest.mark.parametrize("around", ["$A", "<s> $A", "<s> <|start|> $A"])
def test_one_long_text_holds_out_passages_that_an_edit_does_not_move(book, around):
    tokenizer = make_tokenizer(around)
    opening = tokenizer.encode("")
    data = prepare(book, tokenizer, val_set_size=0.1, max_length=4000)
    train, held_out = numbers(data.train, tokenizer), numbers(data.eval, tokenizer)
    assert 20 < len(held_out) < 100 and not held_out & train and len(train | held_out) > 495
    book.write_text("A preface.\n" * 9 + book.read_text() + "An appendix.\n" * 200)
    edited = prepare(book, tokenizer, val_set_size=0.1, max_length=100)
    inner = set(map(str, range(40, 460)))
    assert not numbers(edited.eval, tokenizer) & train & inner
    assert not numbers(edited.train, tokenizer) & held_out & inner
    for ids in token_lists(edited.train) + token_lists(edited.eval):
        assert ids[: len(opening)] == opening and len(ids) <= 100


def test_one_of_many_long_documents_is_held_out_whole(tmp_path, tokenizer):
    records = [{"text": "".join(f"#{n}# sings {k}.\n" for k in range(150))} for n in range(150)]
    data = prepare(write_jsonl(tmp_path / "a.jsonl", records), tokenizer, max_length=2000)
    held_out = numbers(data.eval, tokenizer)
    assert 1 <= len(held_out) <= 6 and not held_out & numbers(data.train, tokenizer)


def test_a_licence_that_all_documents_share_is_evaluated_only_in_the_eval_documents(
    tmp_path, tokenizer
):
    licence = "".join(f"The stone may copy clause {k} of the river.\n" for k in range(150))
    own = ("".join(f"#{n}# sings {k}.\n" for k in range(150)) for n in range(300))
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": licence + text} for text in own])
    data = prepare(path, tokenizer, max_length=2000)
    documents = len(numbers(data.eval, tokenizer))
    assert 1 <= texts(data.eval, tokenizer).count("clause 20 ") == documents <= 12
    assert "clause 20 " not in texts(data.train, tokenizer)
    assert f"{300 - documents} left out as copies" in data.summary()[0]
    resumed = prepare(path, tokenizer, None, data.trained_records(), max_length=2000)
    assert token_lists(resumed.eval) == token_lists(data.eval)


@pytest.mark.parametrize("size", [0.6, 60])
def test_an_eval_set_of_over_half_the_records_is_refused(tmp_path, tokenizer, size):
    with pytest.raises(UserError, match="is over half of the 100 records"):
        prepare(write_jsonl(tmp_path / "a.jsonl", questions(100)), tokenizer, val_set_size=size)


def test_a_text_of_one_passage_holds_out_a_sequence(tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": " ".join(f"#{n}#" for n in range(40))}])
    data = prepare(path, tokenizer, max_length=16)
    assert len(data.eval) == 1 and len(data.train) > 8
    resumed = prepare(path, tokenizer, None, data.trained_records(), max_length=16)
    assert token_lists(resumed.eval) == token_lists(data.eval)


def test_an_excerpt_of_the_training_text_is_refused(book, tokenizer):
    with pytest.raises(UserError, match="100% of the evaluation text lies inside"):
        prepare(book, tokenizer, eval_dataset=[str(book.with_name("head.txt"))])
    trained = prepare(book, tokenizer).trained_records()
    with pytest.raises(UserError, match="100% of the evaluation text lies inside"):
        prepare(
            "", tokenizer, 0, trained, dataset=[], eval_dataset=[str(book.with_name("head.txt"))]
        )


def test_many_evaluation_sources_hold_no_file_open(tmp_path, book, tokenizer):
    files = [str(write_jsonl(tmp_path / f"{n}.jsonl", [note])) for n, note in enumerate(notes(20))]
    before = psutil.Process().num_fds()
    data = prepare(book, tokenizer, eval_dataset=files)
    assert len(data.eval_sources) == 20 and psutil.Process().num_fds() < before + 5


def test_evaluating_a_run_takes_its_own_held_out_sequences_and_no_trained_ones(
    tmp_path, base, refused, capsys
):
    path = write_jsonl(tmp_path / "a.jsonl", notes(100))
    run = train(tmp_path / "run", model_name_or_path=base, dataset=path)
    evaluating = {"model_name_or_path": run / "final", "eval_only": True}
    again = train(tmp_path / "again", **evaluating, dataset=path, max_length=None)
    assert eval_losses(again) == pytest.approx(eval_losses(run)[-1:], abs=1e-5)
    assert f"{run / 'final'}: held-out loss {eval_losses(again)[0]:.4f}" in capsys.readouterr().out

    seen = write_jsonl(tmp_path / "seen.jsonl", notes(3))
    assert "trained on every record" in refused(tmp_path / "no", **evaluating, eval_dataset=seen)
    new = write_jsonl(tmp_path / "new.jsonl", notes(103)[100:])
    train(tmp_path / "mixed", **evaluating, eval_dataset=[seen, new])
    assert "3 left out as already trained on" in capsys.readouterr().out
    alone = train(tmp_path / "alone", **evaluating, eval_dataset=new)
    assert eval_losses(tmp_path / "mixed") == eval_losses(alone)


def test_a_model_that_goes_on_is_not_judged_on_what_it_has_learnt(tmp_path, base, refused, planned):
    """Each run has other records and holds out more, so the hashes alone would not do."""
    path = write_jsonl(tmp_path / "a.jsonl", questions(100))
    flags = {"dataset": path, "max_length": 64, "max_steps": 2, "method": "lora"}
    first = train(tmp_path / "first", model_name_or_path=base, **flags)
    learnt, held_out = planned()
    for start in ("final", "adapter", "checkpoint-2", "."):
        write_jsonl(path, questions(110))
        train(
            tmp_path / "dry",
            model_name_or_path=first / start,
            **flags,
            val_set_size=0.3,
            dry_run=True,
        )
        assert planned()[1] == set(range(110)) - learnt > held_out

    shutil.rmtree(first / "checkpoint-2")
    write_jsonl(path, questions(150)[100:])
    second = train(tmp_path / "second", model_name_or_path=first / "final", **flags)
    learnt |= planned()[0]
    write_jsonl(path, questions(150))
    train(
        tmp_path / "dry",
        model_name_or_path=second / "final",
        **flags,
        val_set_size=0.3,
        dry_run=True,
    )
    assert planned()[1] == set(range(150)) - learnt

    seen = write_jsonl(tmp_path / "seen.jsonl", [q | {"completion": "new"} for q in questions(150)])
    flags |= {
        "model_name_or_path": second / "final",
        "dataset": write_jsonl(tmp_path / "b.jsonl", notes(9)),
    }
    train(tmp_path / "dry", **flags, eval_dataset=seen, dry_run=True)
    assert planned()[1] == set(range(150)) - learnt
    write_jsonl(path, [questions(150)[n] for n in learnt])
    assert "trained on every record" in refused(tmp_path / "no", **flags | {"dataset": path})
    assert not list(second.glob("*/trained_records.npz"))[1:]  # in the checkpoint, and in no export


def test_a_document_whose_passages_were_trained_on_is_not_evaluated_on_whole(
    tmp_path, base, refused
):
    rng = random.Random(0)
    sentences = (" ".join(rng.choices(["red", "fox", "tree", "sees"], k=14)) for _ in range(840))
    documents = [{"text": ". ".join(itertools.islice(sentences, 70))} for _ in range(12)]
    data = {"dataset": write_jsonl(tmp_path / "documents.jsonl", documents), "max_steps": 1}
    first = train(tmp_path / "first", model_name_or_path=base, **data)
    error = refused(tmp_path / "next", model_name_or_path=first / "final", **data, packing=False)
    assert "trained on" in error and "--eval_dataset" in error
