"""Training on a part of a source's records, and on documents that are kept apart."""

import json

import datasets
import pytest
from data.support import make_tokenizer, prepare, prepare_whole, trained_texts, write_jsonl

from relora.util.errors import UserError


@pytest.fixture
def numbered(tmp_path):
    records = [{"prompt": f"Say {n}", "completion": str(n)} for n in range(40)]
    return write_jsonl(tmp_path / "numbers.jsonl", records)


def numbers_in(sequences, tokenizer):
    return [
        int(trained_texts(sequence, tokenizer)[0].removesuffix("</s>")) for sequence in sequences
    ]


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [(":3", [0, 1, 2]), ("37:", [37, 38, 39]), ("10%:15%", [4, 5]), ("-5%:-1", [38])],
)
def test_a_slice_is_that_of_datasets(numbered, tokenizer, bounds, expected):
    data = prepare_whole(numbered, tokenizer, dataset_slice=bounds)
    assert numbers_in(data.train, tokenizer) == expected


def test_one_file_can_be_sliced_for_training_and_evaluation(numbered, tokenizer):
    slices = {"dataset_slice": ":90%", "eval_slice": "80%:", "eval_dataset": [str(numbered)]}
    data = prepare(numbered, tokenizer, **slices)
    assert numbers_in(data.eval, tokenizer) == [*range(32, 40)]
    assert numbers_in(data.train, tokenizer) == [*range(32)]  # less what both slices have


def test_a_saved_dataset_is_sliced_as_a_file_is(tmp_path, numbered, tokenizer):
    records = map(json.loads, numbered.read_text().splitlines())
    datasets.Dataset.from_list(list(records)).save_to_disk(tmp_path / "saved")
    slices = {"dataset_slice": ":90%", "eval_slice": "90%:", "eval_split": "train"}
    for source in (numbered, tmp_path / "saved"):
        assert numbers_in(prepare(source, tokenizer, **slices).eval, tokenizer) == [36, 37, 38, 39]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dataset_slice": "20%"}, "is not a slice"),
        ({"eval_slice": ":5"}, "needs --eval_dataset"),
        ({"dataset_slice": "50:"}, "nothing to train on"),
    ],
)
def test_a_slice_that_cannot_work_is_refused(numbered, tokenizer, flags, message):
    with pytest.raises(UserError, match=message):
        prepare(numbered, tokenizer, **flags)


def test_drawn_records_are_random_and_repeat_only_when_they_must(numbered, tokenizer):
    few = numbers_in(prepare_whole(numbered, tokenizer, draw_records=10).train, tokenizer)
    assert len(set(few)) == 10 and max(few) > 20
    many = numbers_in(prepare_whole(numbered, tokenizer, draw_records=90).train, tokenizer)
    assert len(many) == 90 and {many.count(n) for n in range(40)} == {2, 3}


def test_only_exact_duplicates_are_dropped_across_sources(tmp_path, numbered, tokenizer):
    more = [{"prompt": "Say 3", "completion": "3"}, {"prompt": "say 3", "completion": "3"}]
    sources = [str(numbered), str(write_jsonl(tmp_path / "more.jsonl", more))]
    data = prepare_whole(numbered, tokenizer, dataset=sources, drop_duplicates=True)
    assert numbers_in(data.train, tokenizer) == [*range(40), 3]


def test_separate_documents_start_their_positions_anew(tmp_path):
    tokenizer = make_tokenizer("<s> $A")
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"the river {n}"} for n in range(60)])
    joined, apart = (prepare_whole(path, tokenizer, separate_documents=on) for on in (False, True))
    assert apart.packs_examples and not joined.packs_examples
    assert apart.train.count_all()[1] == sum(
        (sequence.labels != -100).sum() for sequence in apart.train
    )
    for sequence, plain in zip(apart.train, joined.train, strict=True):
        starts = sequence.input_ids == tokenizer.bos_token_id
        assert sequence.input_ids.tolist() == plain.input_ids.tolist()
        assert ((sequence.position_ids == 0) == starts).all() and (
            sequence.labels[starts] == -100
        ).all()


def test_system_messages_can_be_left_out(tmp_path, tokenizer):
    turns = [{"role": role, "content": role.upper()} for role in ("system", "user", "assistant")]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": turns}])
    (sequence,) = prepare_whole(path, tokenizer, drop_system_messages=True).train
    assert (
        tokenizer.decode(sequence.input_ids)
        == "### User:\nUSER\n\n### Assistant:\nASSISTANT</s>\n\n"
    )


def test_the_models_own_template_is_demanded_only_for_chats(tmp_path, numbered):
    tokenizer = make_tokenizer()
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": "the river"}])
    prepare_whole(text, tokenizer, chat_template="own")
    assert tokenizer.chat_template is None
    with pytest.raises(UserError, match="no chat template of its own"):
        prepare_whole(numbered, tokenizer, chat_template="own")


def test_a_stream_without_duplicates_still_takes_from_every_source(tmp_path, numbered, tokenizer):
    more = [{"prompt": f"Say {n}", "completion": str(n)} for n in range(100, 140)]
    sources = [str(numbered), str(write_jsonl(tmp_path / "more.jsonl", more))]
    flags = {"dataset": sources, "drop_duplicates": True, "streaming": True, "shuffle_window": 10}
    data = prepare_whole(numbered, tokenizer, sequences_needed=10, **flags)
    assert {n >= 100 for n in numbers_in(data.train, tokenizer)} == {False, True}


def test_the_rest_of_a_sliced_evaluation_file_is_not_trained_on(tmp_path, numbered, tokenizer):
    more = [{"prompt": f"Say {n}", "completion": str(n)} for n in range(100, 140)]
    flags = {"eval_dataset": [str(write_jsonl(tmp_path / "bench.jsonl", more))], "eval_slice": ":5"}
    assert numbers_in(prepare(tmp_path, tokenizer, **flags).train, tokenizer) == [*range(40)]
