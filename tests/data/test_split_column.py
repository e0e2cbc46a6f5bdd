"""A `split` column is honoured as a file's name is, and `metadata` as the record around it."""

import json

import pytest
from data.support import prepare, prepare_whole, trained_texts, write_jsonl

from relora.util.errors import UserError

SPLITS = {"a": "train", "b": "Test", "c": "dev", "d": "", "e": "training"}


@pytest.fixture(params=["jsonl", "csv", "nested"])
def path(request, tmp_path):
    if request.param == "csv":
        path = tmp_path / "data" / "all.csv"
        path.parent.mkdir()
        path.write_text("text,Split\n" + "".join(f"{a},{b}\n" for a, b in SPLITS.items()))
        return path
    wrap = (lambda fields: {"metadata": fields}) if request.param == "nested" else dict
    records = [{"text": text, **wrap({"split": split})} for text, split in SPLITS.items()]
    return write_jsonl(tmp_path / "data" / "all.jsonl", records)


def sides(path, tokenizer, **flags):
    data = prepare(path, tokenizer, packing=False, **flags)
    return [
        "".join(tokenizer.decode(sequence.input_ids[:1]) for sequence in sequences)
        for sequences in (data.train, data.eval)
    ]


def test_test_records_are_not_trained_on_unless_asked_for(path, tokenizer):
    assert sorted("".join(sides(path, tokenizer))) == list("ade")
    assert len("".join(sides(path, tokenizer, train_on_test_files=True))) == 5
    assert len("".join(sides(path, tokenizer, ignore_fields=["split"]))) == 5
    assert sorted("".join(sides(path, tokenizer, max_train_samples=2))) == list("ad")
    assert "splits read: train, training" in prepare(path, tokenizer).summary()[0]


@pytest.mark.parametrize("by_folder", [False, True])
def test_one_file_serves_both_sides(path, tokenizer, by_folder):
    name = path.parent if by_folder else path
    assert sides(name, tokenizer, eval_dataset=[str(name)]) == ["ade", "bc"]
    assert sides(name, tokenizer, eval_split="test") == ["ade", "b"]
    assert sides(name, tokenizer, dataset_split="dev", eval_split="test") == ["c", "b"]
    for flags in ({"dataset_split": "tset"}, {"eval_split": "tset"}):
        with pytest.raises(UserError, match="split tset"):
            prepare(name, tokenizer, **flags)


def test_a_column_with_one_value_gives_way_to_the_command(tmp_path, tokenizer):
    def file(letters, split):
        return str(
            write_jsonl(
                tmp_path / f"{letters}.jsonl", [{"text": a, "split": split} for a in letters]
            )
        )

    given = [file("xy", "train")]
    assert sides(file("ab", "test"), tokenizer, eval_dataset=given) == ["ab", "xy"]
    both = [file("ab", "test"), file("cd", "train")]
    assert sides("", tokenizer, dataset=both, eval_dataset=given) == ["cd", "xy"]


@pytest.mark.parametrize(
    "mark",
    [
        {"metadata": {"do_not_train": True}},
        {"Meta": {"weight": 0}},
        {"metadata": json.dumps({"train": False})},
        {"metadata.doNotTrain": "yes"},
    ],
)
def test_a_mark_inside_metadata_counts_as_one_outside(tmp_path, tokenizer, mark):
    turns = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "turn", **mark},
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "good", "metadata": {"source": "web", "train": True}},
    ]
    records = [{"prompt": "Q", "completion": "record", **mark}, {"messages": turns}]
    path = write_jsonl(tmp_path / "a.jsonl", records)

    def trained(**flags):
        sequences = prepare_whole(path, tokenizer, max_length=200, **flags).train
        return [
            text.removesuffix("</s>")
            for sequence in sequences
            for text in trained_texts(sequence, tokenizer)
        ]

    assert trained() == ["good"]
    assert trained(ignore_fields=["metadata", "meta"]) == ["record", "turn", "good"]
