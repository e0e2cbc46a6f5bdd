"""Files as people save them are read correctly, or refused with their line."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
from data.support import read, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

from relora.data.files.readers import MAX_NESTING, MAX_RECORD_CHARACTERS, json_records
from relora.data.records.parse import Text
from relora.util.errors import UserError
from relora.util.textfile import read_text

TEXTS = ["café \u2013 “quoted”, then; more", "null", "NA", 'two\nlines "here"', "007", " spaced "]
EXPECTED = [Text(text) for text in TEXTS]
RECORDS = [{"id": [None, 1, "x", {}, [2], 0.5][i], "text": text} for i, text in enumerate(TEXTS)]


def table(delimiter=",", header=("id", "text")):
    out = io.StringIO()
    rows = [(index, text)[-len(header) :] for index, text in enumerate(TEXTS)]
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return out.getvalue()


LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
LAYOUTS = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "blank lines.JSONL": "\n" + LINES.replace("}\n", "}\n \n"),
    "array.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(RECORDS),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": RECORDS}),
    "capitals.jsonl ": LINES.replace('"text"', '" Text "'),
    "commas.csv": table(),
    "semicolons.CSV": table(";"),
    "one column.csv": table(";", ["text"]),
    "tabs.tsv": table("\t"),
    "title.csv": "Text\nExported today, by me\n\n" + table(header=("ID", "TEXT ")) + ",\n\n",
    "excel.csv": "sep=;\n" + table(";"),
}
SAVED_AS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows": lambda text: text.replace("\n", "\r\n").encode(),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_every_layout_gives_the_same_records(tmp_path, saved_as):
    for name, content in LAYOUTS.items():
        (tmp_path / name).write_bytes(SAVED_AS[saved_as](content))
        assert read(tmp_path / name) == EXPECTED, name
        assert read_text(tmp_path / name) == content, name


@pytest.mark.parametrize(
    ("ending", "compress"),
    [
        ("gz", gzip.compress),
        ("BZ2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda raw: pyarrow.compress(raw, "zstd", asbytes=True)),
    ],
)
def test_compressed_files_are_read_and_truncated_ones_refused(tmp_path, ending, compress):
    path = tmp_path / f"c4-train.00000-of-01024.json.{ending}"
    packed = compress(LINES.encode() * 30)
    path.write_bytes(packed)
    assert read(path) == EXPECTED * 30
    path.write_bytes(packed[:-20])
    with pytest.raises(UserError, match="cannot be read"):
        read(path)


def test_every_frame_of_a_zstd_file_is_read(tmp_path):
    (tmp_path / "a.jsonl.zst").write_bytes(pyarrow.compress(LINES.encode(), "zstd", True) * 2)
    assert read(tmp_path / "a.jsonl.zst") == EXPECTED * 2


@pytest.mark.parametrize("name", ["a[1].jsonl", "zip::a.jsonl"])
def test_a_name_is_no_pattern_and_no_url(tmp_path, name):
    assert read(write_jsonl(tmp_path / name, RECORDS)) == EXPECTED


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"Text": TEXTS}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "Grüße"), ("cp1250", "Łódź"), ("gbk", "我住在北京"), ("utf-16-le", "Москва")],
)
def test_other_encodings_are_read_only_when_named(tmp_path, encoding, text):
    (tmp_path / "a.txt").write_bytes(f"{text}\n".encode(encoding))
    with pytest.raises(UserError, match=r"a\.txt, line \d is not text.*--encoding"):
        read(tmp_path)
    (tmp_path / "b.txt").write_bytes(f"{text}\n".encode())
    (tmp_path / "c.txt").write_bytes("plain\n".encode("utf-16"))
    assert read(tmp_path, encoding=encoding, packing=False) == [*[Text(text)] * 2, Text("plain")]


def test_a_wrapper_of_any_size_is_streamed(monkeypatch):
    monkeypatch.setattr("relora.data.files.readers.MAX_RECORD_CHARACTERS", 1000)
    records = [{"text": f"record {n}"} for n in range(40_000)]

    def read_wrapper(wrapper):
        text = json.dumps(wrapper)
        pieces = iter([text[at : at + 999] for at in range(0, len(text), 999)])
        return pieces, (v for _, v in json_records("a.json", pieces, lambda names: "text" in names))

    pieces, found = read_wrapper({"about": {"v": 1}, "ids": [10**9] * 9, "data": records, "n": 2})
    assert next(found) == records[0]
    assert pieces.__length_hint__() > 500
    assert list(found) == records[1:]
    assert list(read_wrapper({"ids": [10**9] * 30_000, "data": records[:2]})[1]) == records[:2]
    for wrapper, message in [
        ({"train": records, "more": records}, "more seems to be one of several splits"),
        ({"test": records, "train": records}, "test seems to be one of several splits"),
        ({"messages": [{"role": "user"}] * 999}, "a record has over"),
    ]:
        with pytest.raises(UserError, match=message):
            list(read_wrapper(wrapper)[1])


def test_a_csv_field_may_be_long(tmp_path):
    (tmp_path / "a.csv").write_text(f'id,text\n1,"{"word " * 40_000}"\n')
    assert read(tmp_path / "a.csv", packing=False) == [Text("word " * 40_000)]


def test_quotes_in_a_raw_tsv_are_text(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Go," she said\n2\t"unclosed\n3\tend\n')
    assert read(tmp_path / "a.tsv") == [Text('"Go," she said'), Text('"unclosed'), Text("end")]


def test_lines_above_the_header_are_reported(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("My data\n" + table())
    read(tmp_path / "a.csv")
    assert "header is on line 2" in capsys.readouterr().err


@settings(max_examples=30)
@given(st.lists(st.dictionaries(st.text(), st.text() | st.booleans()), max_size=5), st.data())
def test_json_may_be_interrupted_anywhere(records, data):
    text = json.dumps(records, indent=data.draw(st.sampled_from([None, 1])))
    cut = data.draw(st.integers(1, len(text)))
    pieces = [" " * 2**16 + text[:cut], text[cut:]]
    assert [value for _, value in json_records("a.json", iter(pieces), bool)] == records


GOOD = b'{"text": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b'{"text": "b\n' + GOOD, "line 2: .* not valid JSON"),
        ("a.jsonl", GOOD * 9000 + b'{"text": "b"\n' + GOOD, "line 9001: .* not valid JSON"),
        ("a.jsonl", GOOD + b'\n{"txt": "b"}\n', "line 3: .*columns: txt.*--text_column"),
        ("a.jsonl", GOOD + b'{"text": {"en": "b"}}', "line 2: text must be text"),
        ("a.jsonl", GOOD + b'{"text": "a", "Text": "b"}', "line 2: several columns"),
        ("a.jsonl", GOOD + b'{"text": "\\ud83d"}', "line 2: .*half a character"),
        ("a.jsonl", GOOD + b"17\n", "line 2: a record must be an object"),
        ("a.json", b"[\n" + GOOD + GOOD + b"]", "line 3: .*lacks a comma"),
        ("a.json", b'["a", {"txt": "b"}]', "line 1, item 2: .*columns: txt"),
        ("a.json", b"[\n" + GOOD, "closing bracket"),
        ("a.csv", b'id,text\n1,"x\ny"\n2,a,b\n', "line 4: 3 fields, but the header has 2"),
        ("a.csv", b'id,text\n1,a\n2,"open\n3,b\n', "line 3: broken quoting"),
        ("a.csv", b"1,a\n2,b\nid,text\n3,c\n", "header seems to be on line 3, below rows"),
        ("a.csv", b"text,text\na,b\n", "line 2: several columns"),
        ("a.csv", b"id;body\n1;a\n", "columns: id, body"),
        ("a.txt", "é\n".encode() + "é\n".encode("cp1252"), "line 2 is not text in utf-8"),
        (
            "a.txt",
            "ok\nこれは文章\n".encode("shift_jis") + b"\x81A",
            "line . is not text.*--encoding",
        ),
        ("a.txt", b"PK\x03\x04\0\0\x08\0", "line 1 is not text.*NUL"),
        ("a.parquet", b"not parquet", "cannot read"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_broken_file_is_named_with_its_line_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as error:
        read(tmp_path / name)
    assert str(tmp_path / name) in str(error.value)


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '\n{"text": "'), ("a.csv", 'text\n"'), ("a.txt", "\n")]
)
def test_a_record_past_the_size_limit_is_refused(tmp_path, name, start):
    (tmp_path / name).write_text(start + "x" * (MAX_RECORD_CHARACTERS + 1) + '"}')
    with pytest.raises(UserError, match="line 2: a record has over 16,000,000"):
        read(tmp_path / name, packing=False)


def test_nesting_is_accepted_up_to_its_limit(tmp_path):
    def nested(depth):
        (tmp_path / "a.jsonl").write_text(f'{{"text": "a", "x": {"[" * depth}{"]" * depth}}}')
        return read(tmp_path / "a.jsonl")

    assert nested(MAX_NESTING - 1) == [Text("a")]
    for depth in (MAX_NESTING, 100_000):
        with pytest.raises(UserError, match="line 1: a record is nested over"):
            nested(depth)


def test_joined_files_may_each_have_a_byte_order_mark(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    path.write_bytes((b"\xef\xbb\xbf" + path.read_bytes()) * 2)
    assert read(path) == [Text("a")] * 2
