"""Tokenising that is interrupted, and a node that cannot reach the hub."""

from itertools import count

import pytest
from data.support import documents, pairs, prepare, token_lists, write_jsonl

from relora.data import encode
from relora.data.files import sources
from relora.data.records.parse import Text
from relora.data.tokens import parallel, token_cache


@pytest.mark.parametrize(
    ("records", "flags"),
    [
        (documents, {}),
        (documents, {"packing": False}),
        (pairs, {"packing": True}),
        (documents, {"streaming": True, "shuffle_window": 40, "sequences_needed": 50}),
    ],
)
@pytest.mark.parametrize("workers", [False, True])
def test_it_goes_on_where_it_stopped(tmp_path, tokenizer, monkeypatch, records, flags, workers):
    for seed in range(3):
        write_jsonl(tmp_path / "data" / f"{seed}.jsonl", records(150, seed))
    other = write_jsonl(tmp_path / "other.jsonl", records(150, 2))
    flags = flags | {"dataset": [str(tmp_path / "data"), str(other)]}
    monkeypatch.setattr(encode, "_BATCH_RECORDS", 16)
    monkeypatch.setattr(parallel, "_ITEMS_WITHOUT_WORKERS", 1 if workers else 1000)
    monkeypatch.setattr(token_cache, "_SECONDS_BETWEEN_SAVES", 0)
    real_save, saves, stops = token_cache._Writer.save_if_due, count(1), set()

    def save(self, position):
        if next(saves) in stops:
            raise KeyboardInterrupt
        real_save(self, position)

    monkeypatch.setattr(token_cache._Writer, "save_if_due", save)
    whole = prepare(other, tokenizer, **flags, cache_dir=tmp_path / "whole")
    batches, saves = next(saves) - 1, count(1)
    stops.update({batches // 3, 2 * batches // 3})
    for _ in stops:
        with pytest.raises(KeyboardInterrupt):
            prepare(other, tokenizer, **flags, cache_dir=tmp_path / "cut")
    resumed = prepare(other, tokenizer, **flags, cache_dir=tmp_path / "cut")

    assert next(saves) - 1 <= batches + len(stops)  # only the interrupted batches were repeated
    assert token_lists(resumed.train) == token_lists(whole.train)
    assert (resumed.fingerprint, resumed.summary()) == (whole.fingerprint, whole.summary())


def test_the_saved_position_does_not_grow_with_the_sources():
    record = ("here", Text("a"))
    many = [sources.Source(str(n), [lambda: iter([record] * 3)]) for n in range(500)]
    position = sources.ReadPosition()
    sizes = [len(position.places) for _ in sources.read_sources(many, True, position)]
    assert (len(sizes), max(sizes)) == (1500, 32)
