"""Sequences lose and repeat no token, and what is cut, dropped or held out is accounted for."""

import random
from collections import Counter

import numpy as np
import pytest
from data.support import (
    documents,
    make_tokenizer,
    pairs,
    prepare,
    prepare_whole,
    sentence,
    token_lists,
    write_jsonl,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from relora.util.errors import UserError


def joined(sequences):
    return [token for ids in token_lists(sequences) for token in ids]


@settings(max_examples=25)
@given(st.lists(st.text("ab é\n", min_size=1).filter(str.strip), min_size=1), st.integers(3, 12))
def test_packed_text_is_every_token_once_in_order(tmp_path_factory, texts, max_length):
    tokenizer = make_tokenizer()
    path = write_jsonl(tmp_path_factory.mktemp("text") / "a.jsonl", [{"text": t} for t in texts])
    data = prepare_whole(path, tokenizer, max_length=max_length)
    assert joined(data.train) == [i for text in texts for i in [*tokenizer.encode(text), 1]]
    lengths = [len(ids) for ids in token_lists(data.train)]
    assert set(lengths[:-2]) <= {max_length}
    assert 2 <= min(lengths) <= max(lengths) <= max_length
    assert all(
        sequence.labels.tolist() == [-100, *sequence.input_ids[1:]] for sequence in data.train
    )
    assert not data.packs_examples


@pytest.mark.parametrize("opening", [[0], [0, 2]])
@settings(max_examples=25)
@given(st.lists(st.text("ab é", min_size=1).filter(str.strip), min_size=1), st.integers(3, 12))
def test_every_sequence_of_text_opens_once_as_the_tokenizer_opens_a_text(
    tmp_path_factory, opening, texts, max_length
):
    tokenizer = make_tokenizer("<s> $A" if opening == [0] else "<s> <|start|> $A")
    path = write_jsonl(tmp_path_factory.mktemp("text") / "a.jsonl", [{"text": t} for t in texts])
    sequences = prepare_whole(path, tokenizer, max_length=max_length).train
    for ids in token_lists(sequences):
        assert ids[: len(opening)] == opening and ids[len(opening)] not in opening
        assert len(ids) <= max_length
    predicted = [
        token
        for sequence in sequences
        for token in sequence.labels
        if token not in (-100, *opening)
    ]
    assert predicted == [i for text in texts for i in [*tokenizer.encode(text)[len(opening) :], 1]]


@pytest.mark.parametrize("packing", [None, True])
def test_with_no_length_examples_are_whole_and_running_text_is_in_usual_sequences(
    tmp_path, packing
):
    records = [{"input_ids": [5] * 3000}, {"input_ids": [6] * 9}, {"text": "Z" * 2100}]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    data = prepare_whole(path, make_tokenizer(), max_length=None, packing=packing)
    lengths = Counter(map(len, token_lists(data.train)))
    assert (lengths[3000], lengths[9], lengths[1024], data.longest) == (1, 1, 2, 3000)


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(0, 99), min_size=2, max_size=12), min_size=1, max_size=30))
def test_packed_examples_are_each_whole_and_once(tmp_path_factory, examples):
    records = [{"input_ids": ids} for ids in examples]
    path = write_jsonl(tmp_path_factory.mktemp("ids") / "a.jsonl", records)
    found = []
    for sequence in prepare_whole(path, make_tokenizer(), max_length=12, packing=True).train:
        assert len(sequence.input_ids) <= 12
        assert ((sequence.labels == -100) == (sequence.position_ids == 0)).all()
        found += map(
            list, np.split(sequence.input_ids, np.flatnonzero(sequence.position_ids == 0)[1:])
        )
    assert sorted(found) == sorted(examples)


def test_packed_examples_leave_little_room(tmp_path, tokenizer):
    rng = random.Random(0)
    records = [{"input_ids": [5] * rng.randint(10, 100)} for _ in range(2500)]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    sequences = prepare_whole(path, tokenizer, max_length=256, packing=True).train
    assert len(joined(sequences)) == sum(len(record["input_ids"]) for record in records)
    assert len(joined(sequences)) > 0.97 * 256 * len(sequences)


@pytest.mark.parametrize("gap", ["\n\n\n    x ", ""])
def test_a_long_text_file_is_one_document_with_its_line_breaks(tmp_path, gap):
    tokenizer, rng = make_tokenizer("$A </s>"), random.Random(0)
    text = gap.join(sentence(rng, 9) for _ in range(3000)) if gap else "語" * 70_000
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    sequences = prepare_whole(tmp_path / "a.txt", tokenizer, max_length=4096).train
    assert joined(sequences) == tokenizer.encode(text)


@pytest.mark.parametrize("around", ["$A", "<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("text", ["<s>the", "<s>the</s>"])
def test_a_document_has_one_start_and_one_trained_end_token(tmp_path, around, text):
    tokenizer = make_tokenizer(around)
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text}])
    sequence = prepare_whole(path, tokenizer).train[0]
    assert tokenizer.decode(sequence.input_ids) == "<s>the</s>"
    assert sequence.labels[-1] == tokenizer.eos_token_id == tokenizer.pad_token_id


def test_unpacked_documents_are_cut_as_by_their_tokenizer(tmp_path):
    tokenizer, lines = make_tokenizer("$A </s>"), ["the", "the quick river " * 9]
    (tmp_path / "a.txt").write_text("\n\n".join(lines))
    data = prepare_whole(tmp_path / "a.txt", tokenizer, packing=False, max_length=8)
    assert token_lists(data.train) == tokenizer(lines, truncation=True, max_length=8)["input_ids"]


def test_cut_dropped_and_empty_records_are_counted(tmp_path, tokenizer):
    long = "the " * 99
    records = [
        *[{"prompt": "Q", "completion": "A"}],
        *[{"prompt": "Q", "completion": long}] * 2,
        *[{"prompt": long, "completion": "A"}] * 3,
        *[{"prompt": "Q", "completion": None}, {"text": " "}, {"messages": []}, {"input_ids": []}],
        {"input": "", "output": "A"},
    ]
    data = prepare_whole(write_jsonl(tmp_path / "a.jsonl", records), tokenizer)
    tokens = len(joined(data.train))
    targets = sum(int((sequence.labels != -100).sum()) for sequence in data.train)
    assert data.summary()[0] == (
        f"train data: 3 sequences, {tokens} tokens, {targets} predicted; of 11 records, "
        "2 cut at --max_length, 3 dropped with nothing left to predict, 5 empty"
    )
    assert "### User:\nQ\n\n### Assistant:\n«A</s>»" in data.examples(tokenizer)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"prompt": "the " * 99, "completion": "A"}], "nothing to train on.*Raise --max_length"),
        ([], "nothing to train on"),
        ([{"text": "the"}], "only one sequence"),
    ],
)
def test_too_little_data_is_an_error(tmp_path, tokenizer, records, message):
    with pytest.raises(UserError, match=message):
        prepare(write_jsonl(tmp_path / "a.jsonl", records), tokenizer)


@pytest.mark.parametrize(("count", "most", "held"), [(2, None, 1), (260, None, 4), (260, 3, 3)])
def test_the_held_out_sequences_are_a_share_that_is_not_trained_on(
    tmp_path, tokenizer, count, most, held
):
    path = write_jsonl(tmp_path / "a.jsonl", documents(count))
    data = prepare(path, tokenizer, packing=False, max_eval_samples=most)
    whole = token_lists(prepare_whole(path, tokenizer, packing=False).train)
    assert len(data.eval) == held
    parts = token_lists(data.train) + token_lists(data.eval)
    assert Counter(map(tuple, parts)) == Counter(map(tuple, whole))
    for sequences in (data.train, data.eval):
        assert sequences.count_all()[0] == len(joined(sequences))


def test_evaluating_needs_no_training_data(tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", pairs(5))
    data = prepare("", tokenizer, 0, dataset=[], eval_dataset=[str(path)], max_length=99)
    assert (len(data.train), len(data.eval)) == (0, 5)
    assert [line.split(":")[0] for line in data.summary()] == ["eval data"]
