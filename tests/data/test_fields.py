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

from relora.errors import UserError
from relora.textfile import read_text


def user(text):
    return {"role": "user", "content": text}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.fixture
def shown(tmp_path, tokenizer):
    """The rows on one line, with what is trained between « and »."""

    def show(*records, name=None, **flags):
        path = tmp_path / name if name else write_jsonl(tmp_path / "a.jsonl", records)
        data = prepare_whole(path, tokenizer, max_length=512, **flags)
        text = data.examples(tokenizer).partition(" tokens\n")[2].replace("</s>", "")
        return " ".join(text.replace("###", "").split())

    return show


@pytest.mark.parametrize(
    "mark", [{"loss": False}, {"train": False}, {"loss_weight": 0.0}, {"training": "False"}]
)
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
    assert [trained_texts(row, tokenizer) for row in data.train] == [["True</s>"]]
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


def test_what_is_not_used_is_named_also_when_the_tokens_are_cached(tmp_path, tokenizer, capsys):
    picture = [{"type": "image", "image": "a.png"}, {"type": "text", "text": "Q"}]
    records = [
        {"prompt": "Q", "output": "A", "hint": "H", "notes": None, "images": ["a.png"]},
        {"messages": [user(picture), bot("A", weight=0.5)], "Source": "S"},
    ]
    for _ in range(2):
        data = prepare_whole(write_jsonl(tmp_path / "a.jsonl", records), tokenizer)
        assert data.summary()[0].endswith("fields not used: hint, source")
        warnings = capsys.readouterr().err
        assert "have images" in warnings and "weights other than 0 and 1" in warnings


def test_stray_quotes_fuse_no_records_and_real_ones_keep_their_lines(tmp_path, capsys):
    path = tmp_path / "a.tsv"
    path.write_text('id\ttext\n1\t"To be\n2\tApple\n3\t15"\n')
    assert [record.text for record in read(path)] == ['"To be', "Apple", '15"']
    assert "line 2: a quote" in capsys.readouterr().err
    for text in ("two\nlines", "def f():\n\treturn"):
        path.write_text(f'id\ttext\n1\t"{text}"\n')
        assert [record.text for record in read(path)] == [text]


def test_a_legacy_encoding_is_named_or_warned_of(tmp_path, shown, capsys):
    (tmp_path / "a.csv").write_bytes("prompt,response\nQ,w Łodzi\n".encode("cp1250"))
    for _ in range(2):  # the second time from the cache
        assert shown(name="a.csv").endswith("«w £odzi»")
        assert "Windows-1252" in (warning := capsys.readouterr().err) and "--encoding" in warning
    assert shown(name="a.csv", encoding="cp1250").endswith("«w Łodzi»")
    assert not capsys.readouterr().err
    for encoding, message in [("utf-8", "line 2 is not text in utf-8"), ("polish", "is not known")]:
        with pytest.raises(UserError, match=message):
            shown(name="a.csv", encoding=encoding)


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(["plain words", "Grüße", "🙂🙂", "日本語", "{}", "\n"]), max_size=900),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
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
        rows = prepare_whole(folder / name, tokenizer, max_length=999, packing=False).train
        return token_lists(rows), [row.labels.tolist() for row in rows]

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
