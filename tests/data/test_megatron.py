"""Token files that megatron-core has written."""

import shutil
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from data.megatron.write import DOCUMENTS
from data.support import documents, make_tokenizer, prepare, prepare_whole, token_lists, write_jsonl
from tiny import assert_identical, eval_losses, train

from relora.util.errors import UserError

FILES = Path(__file__).with_name("megatron")
TOKENS = [list(chain(*document)) for document in DOCUMENTS]


@pytest.mark.parametrize("name", ["uint16", "uint16.idx", "int32.bin", "int32.*"])
@pytest.mark.parametrize("width", [16, 17, len(list(chain(*TOKENS))) - 1])
def test_the_tokens_are_read_in_place_as_running_text(tmp_path, tokenizer, name, width):
    sequences = prepare_whole(FILES / name, tokenizer, max_length=width, cache_dir=tmp_path).train
    stream = list(chain(*TOKENS))
    expected = [stream[start : start + width] for start in range(0, len(stream) - 1, width)]
    assert token_lists(sequences) == expected
    assert [sequence.labels.tolist() for sequence in sequences] == [
        [-100, *sequence[1:]] for sequence in expected
    ]
    assert sequences.count_all() == (total := sum(map(len, expected)), total - len(expected))
    assert len(list(tmp_path.glob("tokens/*"))) == 1  # the evaluation data's


def test_their_sequences_open_as_the_tokenizer_opens_a_text():
    sequences = prepare_whole(FILES / "uint16", make_tokenizer("<s> $A"), max_length=16).train
    assert [token for ids in token_lists(sequences) for token in ids[1:]] == list(chain(*TOKENS))
    assert {ids[0] for ids in token_lists(sequences)} == {0}
    assert sequences.count_all()[0] == sum(map(len, token_lists(sequences)))


def test_without_packing_they_are_the_sequences_of_the_same_documents_as_json(tmp_path, tokenizer):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": ids} for ids in TOKENS])
    flags = {"max_length": 12, "packing": False, "max_train_samples": 30}
    mapped, read = (prepare_whole(n, tokenizer, **flags).train for n in (FILES / "uint16", path))
    assert (token_lists(mapped), mapped.count_all()) == (token_lists(read), read.count_all())


@pytest.fixture
def other(tmp_path):
    """A file with other tokens than `uint16`."""
    shutil.copy(FILES / "int32.idx", tmp_path)
    (np.fromfile(FILES / "int32.bin", "<i4") + 1).tofile(tmp_path / "int32.bin")
    return tmp_path / "int32.bin"


def test_one_of_them_may_be_set_aside_for_evaluation(tokenizer, other):
    names = [str(FILES / "uint16.bin"), str(other)]
    data = prepare("", tokenizer, dataset=names, eval_dataset=names[1:])
    assert "of 40 records" in data.summary()[0]
    with pytest.raises(UserError, match="also in the evaluation data"):
        prepare(names[0], tokenizer, eval_dataset=[str(FILES / "int32.bin")])


def test_a_trained_file_holds_out_only_the_sequences_that_it_did_before(tokenizer, other):
    first = prepare(FILES / "uint16", tokenizer, max_length=16)
    again = partial(prepare, FILES / "uint16", tokenizer, trained=first.trained_records())
    assert token_lists(again(max_length=16).eval) == token_lists(first.eval) != []
    assert len(again(max_length=20).eval) == 0
    both = again(max_length=16, dataset=[str(FILES / "uint16"), str(other)])
    assert [len(part.sequences) > 0 for part in both.eval_parts] == [False, True]


def test_a_folder_takes_them_and_is_refused_if_text_lies_beside_them(tmp_path, tokenizer):
    folder = shutil.copytree(FILES, tmp_path / "data")
    assert "of 80 records" in prepare(folder, tokenizer).summary()[0]
    write_jsonl(folder / "text.jsonl", documents(30))
    with pytest.raises(UserError, match="both Megatron's tokens and text"):
        prepare(folder, tokenizer)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("uint16.bin", lambda raw: raw[:-2], "describes .* bytes, and there are"),
        ("uint16.idx", lambda raw: raw[:60], "cannot read"),
        ("uint16.idx", lambda raw: b"TNTIDX" + raw[6:], "not a version 1 index"),
        ("uint16.bin", lambda raw: raw[:-2] + b"\xff\xff", "65535 is outside"),
    ],
)
def test_damage_is_named(tmp_path, tokenizer, name, damage, message):
    folder = shutil.copytree(FILES, tmp_path / "data")
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        prepare(folder / "uint16", tokenizer)


def test_a_run_trains_on_them_beside_text_and_resumes(tmp_path, fine_tuning, corpus, other):
    options = fine_tuning | {"dataset": [FILES / "uint16", corpus], "save_steps": 4}
    options |= {"eval_dataset": other, "max_eval_samples": 5}
    run = train(tmp_path / "run", **options)
    assert eval_losses(run)[-1] != eval_losses(run)[0]
    assert_identical(
        train(tmp_path / "again", **options, resume_from_checkpoint=run / "checkpoint-4"), run
    )
