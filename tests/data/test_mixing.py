"""Several sources: their weights, their caps, and an eval loss for each."""

from collections import Counter

import pytest
from data.support import documents, prepare, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import assert_identical, rows, train, write_corpus

from relora.data.batches import step_batch
from relora.data.tokens.mixture import Mixture
from relora.util.errors import UserError


@pytest.fixture
def names(tmp_path):
    """A sequence's first token tells its source, and its second its place there."""
    return [
        str(write_jsonl(tmp_path / f"{n}.jsonl", [{"input_ids": [n, i]} for i in range(size)]))
        for n, size in enumerate([11, 200, 50])
    ]


def drawn(data, steps, world_size=1):
    options = {"seed": 1, "batch_size": 10, "micro_batch_size": 3, "world_size": world_size}
    return [
        sorted(
            tuple(ids.tolist())
            for rank in range(world_size)
            for batch in step_batch(data.train, step, rank=rank, **options).micro_batches
            for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True)
            if (labels != -100).any()
        )
        for step in range(steps)
    ]


@settings(max_examples=25)
@given(st.lists(st.floats(0.01, 50), min_size=2, max_size=5))
def test_the_shares_hold_at_every_point(weights):
    mixture, counts = Mixture([], weights), Counter()
    for position in range(200):
        part, earlier = mixture.draw(position)
        assert earlier == counts[part]
        counts[part] += 1
        for n, weight in enumerate(weights):
            assert abs(counts[n] - (position + 1) * weight / sum(weights)) < len(weights)


def test_each_source_goes_through_its_own_epochs_on_any_number_of_processes(names, tokenizer):
    data = prepare(names[0], tokenizer, dataset=names, dataset_weights=[5, 3, 2])
    steps = drawn(data, 8)
    assert steps == drawn(data, 8, world_size=3)
    assert all(Counter(source for source, _ in step) == {0: 5, 1: 3, 2: 2} for step in steps)
    times = Counter(sequence for step in steps for sequence in step)
    assert {count for sequence, count in times.items() if sequence[0] == 0} == {
        4
    }  # one of 11 is held out
    assert {count for sequence, count in times.items() if sequence[0]} == {1}
    assert not {tuple(sequence.input_ids.tolist()) for sequence in data.eval} & times.keys()
    assert "0 50.0% (10 sequences)" in data.summary()[0]


def test_streamed_sources_are_read_by_their_share_and_keep_their_order(names, tokenizer):
    flags = {
        "dataset": names[1:],
        "dataset_weights": [3, 1],
        "streaming": True,
        "shuffle_window": 10,
    }
    short, long = (prepare(names[0], tokenizer, count, **flags) for count in (40, 120))
    assert [len(part) for part in short.train.parts] == [40, 20]
    assert (drawn(short, 4), short.fingerprint) == (drawn(long, 4), long.fingerprint)


@pytest.mark.parametrize("weights", [[1], [1, 0, 1], [1, -1, 1], [1, float("nan"), 1]])
def test_wrong_weights_are_refused(names, tokenizer, weights):
    with pytest.raises(UserError, match="a number above 0 for each of the 3"):
        prepare(names[0], tokenizer, dataset=names, dataset_weights=weights)


def test_a_cap_holds_for_each_source_and_counts_a_long_document_once(tmp_path, names, tokenizer):
    long = write_jsonl(tmp_path / "long.jsonl", [{"text": "the " * 30_000}, *documents(30)])
    data = prepare(names[0], tokenizer, dataset=[*names, str(long)], max_train_samples=20)
    assert f"of {11 + 3 * 20} records" in data.summary()[0]


@pytest.mark.parametrize(("size", "count"), [(None, 2), (0.05, 8), (7, 7), (0, 1)])
def test_the_held_out_share_can_be_chosen(names, tokenizer, size, count):
    """A share is a bound on the hashes, so about that many of the 200 records lie below it."""
    data = prepare(names[1], tokenizer, val_set_size=size)
    assert (len(data.eval), len(data.train)) == (count, 200 - count)


def test_each_evaluation_source_has_the_loss_that_it_has_alone(tmp_path, fine_tuning, corpus):
    files = [
        write_corpus(tmp_path / f"{name}.jsonl", n, 5 * n) for n, name in ((1, "news"), (2, "v1.2"))
    ]
    options = fine_tuning | {
        "dataset": [corpus, write_corpus(tmp_path / "more.jsonl", 3, 9)],
        "dataset_weights": [1, 2],
        "save_steps": 4,
    }
    run = train(tmp_path / "run", **options, eval_dataset=files)
    resumed = {"resume_from_checkpoint": run / "checkpoint-4"}
    assert_identical(train(tmp_path / "again", **options, eval_dataset=files, **resumed), run)

    last = rows(run, "eval_loss")[-1]
    for file in files:
        alone = {"model_name_or_path": run / "final", "eval_dataset": file, "eval_only": True}
        (row,) = rows(train(tmp_path / file.stem, **alone), "eval_loss")
        assert last[f"eval_loss/{file.stem}"] == pytest.approx(row["eval_loss"], abs=1e-5)
    low, high = sorted(last[f"eval_loss/{file.stem}"] for file in files)
    assert low < last["eval_loss"] < high
