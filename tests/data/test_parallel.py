"""Worker processes change neither the tokens nor the errors."""

import multiprocessing
import os
import select
import signal
import sys
import time

import pytest
import torch
from data.support import documents, make_tokenizer, pairs, prepare, write_jsonl

from relora.data.tokens.parallel import parallel_map
from relora.util.errors import UserError

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores"
)


@pytest.fixture
def small_batches(monkeypatch):
    return lambda: monkeypatch.setattr("relora.data.encode._BATCH_RECORDS", 3)


def test_results_come_in_order_from_several_processes_with_bounded_reading():
    items = iter(range(10**6))
    results = parallel_map(lambda item: (item, os.getpid()), items)
    numbers, processes = zip(*(next(results) for _ in range(30)), strict=True)
    results.close()
    assert numbers == tuple(range(30))
    assert len(set(processes)) >= 3
    assert next(items) < 200


def test_workers_end_when_their_parent_is_killed():
    def parent():
        results = parallel_map(lambda _: bytes(10**6), iter(range(100)))
        for _ in range(12):
            next(results)
        time.sleep(0.3)  # for the workers to fill their pipe
        os.kill(os.getpid(), signal.SIGKILL)

    # Every descendant inherits the writing end, as it does the cache's lock.
    reading, writing = os.pipe()
    process = multiprocessing.get_context("fork").Process(target=parent)
    process.start()
    os.close(writing)
    all_ended = select.select([reading], [], [], 60)[0]
    os.close(reading)
    assert all_ended
    process.join()
    assert process.exitcode == -signal.SIGKILL


def test_workers_give_the_same_sequences_and_leave_the_random_state(tmp_path, small_batches):
    path = write_jsonl(tmp_path / "a.jsonl", pairs(60) + documents(60))
    alone = prepare(path, make_tokenizer(), cache_dir=str(tmp_path / "one"), packing=True)
    small_batches()
    state = torch.get_rng_state()
    shared = prepare(path, make_tokenizer(), cache_dir=str(tmp_path / "two"), packing=True)
    assert (shared.fingerprint, shared.summary()) == (alone.fingerprint, alone.summary())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("bad", [{"input_ids": [1, 9999]}, {"txt": "a"}])
def test_a_mistake_deep_in_a_file_is_still_one_line(tmp_path, tokenizer, small_batches, bad):
    small_batches()
    path = write_jsonl(tmp_path / "a.jsonl", [*pairs(90), bad])
    with pytest.raises(UserError) as error:
        prepare(path, tokenizer)
    assert str(error.value).startswith(f"{path}, line 91: ")
    assert "\n" not in str(error.value)
