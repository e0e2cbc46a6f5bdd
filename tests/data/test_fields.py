"""No field and no mark of a record is lost in silence, in whatever container it comes."""

import csv
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from data.support import (
    make_tokenizer,
    prepare_whole,
    read,
    token_lists,
    trained_texts,
    write_jsonl,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from relora.data.options import DataOptions
from relora.data.records.parse import Text, parse_record
from relora.util.errors import UserError
from relora.util.textfile import read_text


def user(text):
    return {"role": "user", "content": text}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.fixture
def shown(tmp_path, tokenizer):
    """The sequences on one line, with what is trained between « and »."""

    def show(*records, name=None, **flags):
        path = tmp_path / name if name else write_jsonl(tmp_path / "a.jsonl", records)
        data = prepare_whole(path, tokenizer, max_length=512, **flags)
        text = data.examples(tokenizer).partition(" tokens\n")[2].replace("</s>", "")
        return " ".join(text.replace("###", "").split())

    return show


def parse(record, **flags):
    return parse_record(record, DataOptions(**flags))


MARKS = [
    *({name: False} for name in ("loss", "train", "trainable", "kto_tag", "shouldTrain")),
    *({"train": value} for value in (0, "0", "0.0", "FALSE", "no", "f")),
    *({name: 0.0} for name in ("weight", "loss_weight", "Sample Weight", "loss_mask")),
    *({name: True} for name in ("masked", "rejected", "is_bad", "skip", "do_not_train")),
    {"exclude": "yes"},
]
PAIR = {"prompt": "Q", "completion": "A"}
SHAPES = [PAIR, {"messages": [user("Q"), bot("A")]}, {"text": "A"}, {"input_ids": [5, 6]}]


@pytest.mark.parametrize("mark", MARKS, ids=str)
def test_a_mark_holds_on_a_record_a_turn_and_a_part(mark):
    for shape in SHAPES:
        assert parse(shape | mark).notes == {"marked"}
        assert parse(shape | mark, ignore_fields=list(mark)).notes == set()
    assert parse({"messages": [user("Q"), bot("A", **mark), user("Q"), bot("B")]}).responses == [3]
    parts = [{"type": "text", "text": "AA", **mark}, {"type": "text", "text": "B"}]
    assert parse({"messages": [user("Q"), bot(parts)]}).untrained == {1: [(0, 2)]}


def test_marked_records_of_every_shape_give_no_sequence(tmp_path, tokenizer):
    records = [shape | {"train": False} for shape in SHAPES] + [PAIR | {"train": True}]
    data = prepare_whole(write_jsonl(tmp_path / "a.jsonl", records), tokenizer)
    assert [trained_texts(sequence, tokenizer) for sequence in data.train] == [["A</s>"]]
    assert "4 marked as not to be learned" in data.summary()[0]


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        (PAIR | {"weight": "1", "masked": False, "train": "", "label": 1}, {}),
        (PAIR | {"train": "the 8:15 to Leeds", "label": "sports"}, {}),
        ({"prompt": "Q", "chosen": "no", "rejected": "yes"}, {}),
        ({"prompt": "Q", "label": "false"}, {"response_column": "label"}),
    ],
)
def test_other_values_of_those_fields_are_no_marks(record, flags):
    assert parse(record, **flags).responses == [1]


@pytest.mark.parametrize(
    "record",
    [
        *(PAIR | mark for mark in ({"label": 0}, {"label": "bad"}, {"is_correct": False})),
        {"text": "A", "label": False},
    ],
)
def test_a_label_that_may_be_a_class_must_be_explained(record):
    with pytest.raises(UserError, match=r"--label_means mark .* --label_means class"):
        parse(record)
    assert "marked" in parse(record, label_means="mark").notes
    assert "marked" not in parse(record, label_means="class").notes


def test_the_cache_tells_the_meanings_of_a_label_apart(tmp_path, tokenizer):
    path = tmp_path / "a.csv"
    path.write_text("prompt,completion,label\nQ,GOOD,1\nQ,BAD,0\n")
    settled = [{"label_means": "mark"}, {"label_means": "class"}, {"ignore_fields": ["label"]}]
    assert [len(prepare_whole(path, tokenizer, **flags).train) for flags in settled] == [1, 2, 2]
    with pytest.raises(UserError, match="line 3: label is 0"):
        prepare_whole(path, tokenizer)


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_mask_leaves_tokens_untrained(name):
    record = parse({"input_ids": [5, 6, 7], "attention_mask": [1, 1, 0], name: [False, 1.0, 1]})
    assert (record.ids, record.trained.tolist()) == ([5, 6], [False, True])


def answered(*turns):
    return {"messages": [user("Q"), *turns]}


@pytest.mark.parametrize(
    ("record", "flags", "field"),
    [
        (PAIR | {"weight": 0.5}, {}, "weight"),
        (PAIR | {"mask": 0}, {}, "mask"),
        (PAIR | {"images": ["a.png"]}, {}, "images"),
        (PAIR | {"reasoning": {"effort": "high"}}, {}, "reasoning"),
        ({"input_ids": [5, 6], "loss_weight": [0.5, 1]}, {}, "loss_weight"),
        (answered(bot("A", loss_scale="2")), {}, "loss_scale"),
        (answered(bot("A", train_detail=[{"end_offset": 0, "train": False}])), {}, "train_detail"),
        (answered(bot("A", weight=0)), {"train_on_prompts": True}, "weight"),
        (answered(user([{"type": "image_url", "image_url": "a"}, "Q"]), bot("A")), {}, "image_url"),
        (answered(user("Q") | {"audio": "a.wav"}, bot("A")), {}, "audio"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_a_way_out(record, flags, field):
    with pytest.raises(UserError, match=f"--ignore_fields {field}"):
        parse(record, **flags)
    assert "marked" not in parse(record, ignore_fields=[field], **flags).notes


def test_a_picture_beside_plain_text_is_only_an_unused_field():
    assert parse({"text": "A", "image": "a.png"}) == Text("A")


CALL = {"name": "f", "arguments": {"x": 1}}
CALLS = [{"type": "function", "function": CALL}]


@pytest.mark.parametrize(
    "record",
    [
        answered(bot(None, function_call={"name": "f", "arguments": '{"x": 1}'})),
        answered(bot("", functionCall=json.dumps(CALL), tool_calls=None)),
        answered(bot("", tool_calls=CALLS, function_call=CALL)),
        answered(bot("", tool_calls=[{"name": "f", "args": {"x": 1}}])),
        answered(bot("", tool_calls=[{"name": "f", "parameters": {"x": 1}}])),
        answered(bot([{"type": "tool_use", "name": "f", "input": {"x": 1}}])),
        answered({"from": "function_call", "value": json.dumps(CALL)}),
        answered() | {"function_call": CALL},
        {"prompt": "Q", "completion": "", "tool_calls": json.dumps(CALLS)},
    ],
)
def test_a_call_is_trained_wherever_it_stands(record):
    chat = parse(record)
    assert (chat.messages, chat.responses) == ([user("Q"), bot("", tool_calls=CALLS)], [1])


def test_results_and_functions_are_read_in_other_formats():
    tool = {"name": "f", "parameters": {"type": "object"}}
    older = answered(bot("", function_call=CALL), {"role": "function", "content": "R"}, bot("A"))
    result = user([{"type": "tool_result", "content": [{"type": "text", "text": "R"}]}])
    anthropic = answered(bot("", tool_calls=CALLS), result, bot("A"))
    for record in (
        older | {"functions": [tool], "function_call": "auto"},
        anthropic | {"tools": [{"name": "f", "input_schema": {"type": "object"}}]},
    ):
        chat = parse(record)
        assert chat.messages[2:] == [{"role": "tool", "content": "R"}, bot("A")]
        assert (chat.tools, chat.responses) == ([tool], [1, 3])
    system = {"role": "system", "content": "S", "functions": json.dumps([tool])}
    assert parse({"messages": [system, user("Q"), bot("A")]}).tools == [tool]


@pytest.mark.parametrize(
    "record",
    [
        PAIR | {"reasoning": "WHY"},
        PAIR | {"Complex_CoT": "WHY"},
        answered(bot("A")) | {"thinking": "WHY"},
        answered(bot("A", reasoning_content="WHY")) | {"thinking": "WHY", "reasoning": "on"},
        answered(bot("A", thought=["WHY"])),
        answered(bot("A", reasoning_details=[{"type": "reasoning.text", "text": "WHY"}])),
        answered(bot([{"type": "thinking", "thinking": "WHY", "signature": "s"}, "A"])),
        answered(bot(None, reasoning="WHY"), bot("A")),
    ],
)
def test_reasoning_is_trained_wherever_it_stands(record):
    chat = parse(record)
    assert (chat.messages, chat.responses) == ([user("Q"), bot("A", reasoning_content="WHY")], [1])


@pytest.mark.parametrize("setting", [{"reasoning": "on"}, {"tool_calls": False}])
def test_a_setting_in_a_turn_is_no_reasoning_and_no_call(shown, setting):
    assert (
        shown({"messages": [user("Q") | setting, bot("A", **setting)]}) == "User: Q Assistant: «A»"
    )


def test_a_turn_of_reasoning_alone_is_trained(shown):
    assert "«<think> WHY </think>" in shown(answered(bot(None, reasoning_content="WHY")))


def test_reasoning_that_the_response_holds_is_not_repeated():
    record = {"prompt": "Q", "completion": "<think>WHY</think>A", "reasoning": "WHY"}
    assert parse(record).messages[1] == bot("<think>WHY</think>A")


@pytest.mark.parametrize("mark", [{"loss": False}, {"training": "False"}])
def test_a_marked_turn_is_context(shown, mark):
    messages = [user("Q1"), bot("BAD", **mark), user("Q2"), bot("GOOD")]
    assert shown({"messages": messages}) == "User: Q1 Assistant: BAD User: Q2 Assistant: «GOOD»"


@pytest.mark.parametrize(
    ("weights", "expected"),
    [((0, 1, 1), "A «B C»"), ((1, 0, 1), "«A »B «C»"), ((1, 1, 0), "«A B »C«»")],
)
def test_a_marked_part_is_context(shown, weights, expected):
    parts = [
        {"type": "text", "value": t, "weight": w}
        for t, w in zip(["A ", "B ", "C"], weights, strict=True)
    ]
    found = shown({"messages": [user("Q"), bot(parts)]})
    assert found.replace(" »", "» ").replace(
        "« ", " «"
    ) == f"User: Q Assistant: {expected}".replace(" »", "» ")


def test_a_record_that_is_labelled_false_is_counted_and_not_imitated(tmp_path, tokenizer):
    records = [{"prompt": "Q", "completion": str(label), "label": label} for label in (True, False)]
    data = prepare_whole(write_jsonl(tmp_path / "a.jsonl", records), tokenizer)
    assert [trained_texts(sequence, tokenizer) for sequence in data.train] == [["True</s>"]]
    assert data.summary()[0].endswith("0 empty, 1 marked as not to be learned")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [user("Q")], "chosen": [bot("A")], "rejected": [bot("B")]},
        {"prompt": "Q", "chosen": [user("Q"), bot("A")], "rejected": [user("Q"), bot("B")]},
        {"chosen": [user("Q"), bot("A")], "rejected": [user("Q"), bot("B")]},
        {"messages": [user("Q")], "chosen": bot("A"), "rejected": bot("B")},
        {"query": "Q", "response": "A", "rejected_response": "B"},
        {"messages": [user("Q")], "response": "A", "rejected_response": "B"},
    ],
)
def test_a_preference_record_trains_what_was_chosen(shown, record):
    assert shown(record) == "User: Q Assistant: «A»"


@pytest.mark.parametrize(
    ("record", "flags", "before"),
    [
        ({"instruction": "I", "question": "Q", "answer": "A"}, {}, "User: I Q"),
        ({"prompt": "I", "input": "Q", "output": "A"}, {}, "User: I Q"),
        ({"prompt": "I Q", "input": "Q", "output": "A"}, {}, "User: I Q"),
        (
            {"system": [{"type": "text", "text": "S"}], "prompt": "Q", "output": "A"},
            {},
            "System: S User: Q",
        ),
        (
            {"query": "Q", "response": "A", "history": [["P", "R"]]},
            {},
            "User: P Assistant: R User: Q",
        ),
        (
            {"q": "Q", "output": "A", "history": [user("P"), bot("R")]},
            {"prompt_column": "q"},
            "User: P Assistant: R User: Q",
        ),
        ({"prompt": json.dumps([user("Q")]), "completion": json.dumps([bot("A")])}, {}, "User: Q"),
        ({"dialog": str([user("Q"), bot("A")])}, {"text_column": "dialog"}, "User: Q"),
        ({"prompt": '[{"role": "cook"}]', "completion": "A"}, {}, 'User: [{"role": "cook"}]'),
    ],
)
def test_every_field_reaches_the_prompt(shown, record, flags, before):
    assert shown(record, **flags) == f"{before} Assistant: «A»"


def test_what_is_not_used_is_named_also_when_the_tokens_are_cached(tmp_path, tokenizer):
    records = [PAIR | {"hint": "H", "notes": None}, answered(bot("A")) | {"Source": "S"}]
    for _ in range(2):
        data = prepare_whole(write_jsonl(tmp_path / "a.jsonl", records), tokenizer)
        assert data.summary()[0].endswith("fields not used: hint, source")


def test_stray_quotes_fuse_no_records_and_real_ones_keep_their_lines(tmp_path, capsys):
    path = tmp_path / "a.tsv"
    path.write_text('id\ttext\n1\t"To be\n2\tApple\n3\t15"\n')
    assert [record.text for record in read(path)] == ['"To be', "Apple", '15"']
    assert "line 2: a quote" in capsys.readouterr().err
    for text in ("two\nlines", "def f():\n\treturn"):
        path.write_text(f'id\ttext\n1\t"{text}"\n')
        assert [record.text for record in read(path)] == [text]


def test_the_cache_tells_encodings_apart(tmp_path, shown):
    (tmp_path / "a.csv").write_bytes("prompt,response\nQ,w Łodzi\n".encode("cp1250"))
    assert shown(name="a.csv", encoding="cp1252").endswith("«w £odzi»")
    assert shown(name="a.csv", encoding="cp1250").endswith("«w Łodzi»")
    for encoding, message in [("utf-8", "line 2 is not text in utf-8"), ("polish", "is not known")]:
        with pytest.raises(UserError, match=message):
            shown(name="a.csv", encoding=encoding)


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(["plain words", "Grüße", "🙂🙂", "日本語", "{}", "\n"]), max_size=900),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_unicode_needs_no_flag(tmp_path_factory, words, encoding):
    text, path = "The start: " + " ".join(words), tmp_path_factory.mktemp("text") / "a.txt"
    path.write_bytes(text.encode(encoding))
    assert read_text(path) == text


words = st.sampled_from(["the", "null", "007", 'a "b", c', "two\nlines", "é"])


def optional(required, **others):
    """With the keys in one order, since Arrow gives all objects of a kind the same."""
    keys = [*required, *others]
    found = st.fixed_dictionaries(required, optional=others)
    return found.map(lambda record: {key: record[key] for key in keys if key in record})


arguments = st.sampled_from(
    [{"city": "Oslo"}, {"count": 2}, {"where": {"x": 1}}, {"where": {"y": [2]}}]
)
calls = st.lists(
    st.builds(lambda a: {"name": "f", "arguments": a}, arguments), min_size=1, max_size=2
)
turns = st.tuples(
    words.map(user),
    optional({"role": st.just("assistant"), "content": words}, tool_calls=calls, weight=st.just(1)),
)
tools = st.lists(
    st.builds(lambda a: {"name": "f", "parameters": a}, arguments), min_size=1, max_size=2
)
records = st.one_of(
    optional({"messages": turns.map(list)}, system=words, tools=tools),
    optional({"instruction": words, "output": words}, input=words, history=st.just([["P", "R"]])),
    optional({"prompt": words, "completion": words}, label=st.booleans()),
    st.fixed_dictionaries({"text": words}),
)


@settings(max_examples=25)
@given(st.lists(records, min_size=1, max_size=6))
def test_every_container_gives_the_same_tokens(tmp_path_factory, records):
    folder, tokenizer = tmp_path_factory.mktemp("containers"), make_tokenizer()
    records = [*records, {"text": "the end"}]
    names = list(dict.fromkeys(name for record in records for name in record))
    write_jsonl(folder / "a.jsonl", records)
    with (folder / "a.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, names)
        writer.writeheader()
        writer.writerows(
            {k: json.dumps(v) if isinstance(v, list) else v for k, v in r.items()} for r in records
        )
    table = pyarrow.table({name: [record.get(name) for record in records] for name in names})
    pyarrow.parquet.write_table(table, folder / "a.parquet")
    datasets.Dataset(table).save_to_disk(folder / "saved")

    def tokens(name):
        sequences = prepare_whole(folder / name, tokenizer, max_length=999, packing=False).train
        return token_lists(sequences), [sequence.labels.tolist() for sequence in sequences]

    assert tokens("a.jsonl") == tokens("a.csv") == tokens("a.parquet") == tokens("saved")


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="an older datasets")
def test_values_that_datasets_stores_as_json_are_read_as_they_were(tmp_path):
    calls = [
        {"name": "f", "arguments": {"b": 1, "a": None}},
        {"name": "f", "arguments": {"a": 0.5}},
    ]
    records = [
        {"messages": [user("Q"), bot("A", tool_calls=calls)]},
        {"messages": [user([{"type": "text", "text": "Q"}]), bot("A")]},
    ]
    dataset = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    expected = read(write_jsonl(tmp_path / "a.jsonl", records))
    assert read(tmp_path / "a.parquet") == expected == read(tmp_path / "saved")
