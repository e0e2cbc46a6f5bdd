"""Work is done once, redone when its input changes, and survives interruptions."""

import multiprocessing
import os
import shutil
import signal
import time
from dataclasses import make_dataclass

import pytest
from data.support import documents, make_tokenizer, pairs, prepare, token_lists, write_jsonl

from relora.data.options import DataOptions
from relora.data.prepare import prepare_data
from relora.data.tokens import cache, token_cache
from relora.data.tokens.tokenizer import load_tokenizer
from relora.util.errors import UserError
from relora.util.option import option

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture(autouse=True)
def builds(tmp_path, monkeypatch):
    """Gives each test its own cache, and counts how often any process fills it."""
    monkeypatch.setenv("RELORA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    log, write_sequences = tmp_path / "builds", token_cache._write_sequences

    def logged(*arguments):
        with log.open("a") as file:
            file.write("x")
        return write_sequences(*arguments)

    monkeypatch.setattr(token_cache, "_write_sequences", logged)
    return lambda: len(log.read_text())


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", pairs(120))


def exit_codes(*jobs):
    processes = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_a_moved_file_and_a_saved_tokenizer_find_the_same_tokens(tmp_path, path, tokenizer, builds):
    first = prepare(path, tokenizer, 10)
    tokenizer.save_pretrained(tmp_path / "checkpoint")
    saved = load_tokenizer(DataOptions(), tmp_path / "checkpoint", 0, False)
    again = prepare(shutil.copy(path, tmp_path / "b.jsonl"), saved, 1000)
    assert (builds(), again.fingerprint) == (1, first.fingerprint)
    assert again.summary() == first.summary()


def test_the_fingerprint_follows_the_tokens_and_not_the_file(tmp_path, path, tokenizer, builds):
    (tmp_path / "b.json").write_text(path.read_text(), encoding="utf-16")
    assert (
        prepare(tmp_path / "b.json", tokenizer).fingerprint == prepare(path, tokenizer).fingerprint
    )
    assert builds() == 2


def test_other_options_or_another_tokenizer_give_other_tokens(path):
    changes = [
        {},
        {"max_length": 28},
        {"packing": True, "max_length": 200},
        {"max_length": 200, "train_on_prompts": True},
        {"prompt_column": "completion", "response_column": "prompt"},
        {"text_column": "prompt"},
        {"chat_template": "{% for m in messages %}{{ m.content }}</s>{% endfor %}"},
        {"max_eval_samples": 1},
    ]
    results = [prepare(path, make_tokenizer(), **flags) for flags in changes]
    results += [
        prepare(path, make_tokenizer("<s> $A")),
        prepare(path, make_tokenizer(vocab_size=270)),
    ]
    assert len({data.fingerprint for data in results}) == len(results)


def test_a_new_data_option_is_part_of_the_keys(tmp_path, path, tokenizer, builds, monkeypatch):
    forked = make_dataclass(
        "Forked",
        [("lowercase", bool, option(False, "as a fork might add"))],
        bases=(DataOptions,),
        frozen=DataOptions.__dataclass_params__.frozen,
    )
    monkeypatch.setattr(cache, "DataOptions", forked)
    for lowercase in (False, True, False):
        options = forked(dataset=[str(path)], lowercase=lowercase)
        prepare_data(options, tokenizer, len(tokenizer), None)
        load_tokenizer(options, None, 300, False)
    assert builds() == len(list(tmp_path.glob("cache/tokenizers/*"))) == 2


def test_options_that_change_no_token_find_the_same_entry(path, tokenizer, builds):
    for flags in ({}, {"val_set_size": 0.1}, {"max_eval_samples": 1}, {"dataset_weights": [2]}):
        prepare(path, tokenizer, **flags)
    assert builds() == 1


@pytest.mark.parametrize("padding", [0, 2**20])
def test_an_edit_is_noticed_at_the_same_size_and_time(path, tokenizer, padding):
    path.write_text(path.read_text() + " " * padding)
    before, stat = prepare(path, tokenizer), path.stat()
    path.write_text(path.read_text().replace("river", "stone"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert prepare(path, tokenizer).fingerprint != before.fingerprint


@needs_fork
def test_of_several_processes_one_does_the_work(path, tokenizer, builds, monkeypatch):
    write_sequences = token_cache._write_sequences
    monkeypatch.setattr(
        token_cache, "_write_sequences", lambda *a: time.sleep(0.3) or write_sequences(*a)
    )
    assert exit_codes(*[lambda: prepare(path, tokenizer)] * 3) == [0, 0, 0]
    assert builds() == 1


@needs_fork
def test_a_kill_while_tokenising_leaves_nothing_behind(tmp_path, path, tokenizer):
    def killed():
        write_sequences = token_cache._write_sequences
        token_cache._write_sequences = lambda *a: (
            write_sequences(*a) or os.kill(os.getpid(), signal.SIGKILL)
        )
        prepare(path, tokenizer)

    assert exit_codes(killed) == [-signal.SIGKILL]
    assert list(tmp_path.rglob("*.partial"))
    clean = prepare(path, tokenizer, cache_dir=str(tmp_path / "other"))
    assert token_lists(prepare(path, tokenizer).train) == token_lists(clean.train)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_truncated_cache_is_filled_again(tmp_path, path, tokenizer):
    expected = token_lists(prepare(path, tokenizer).train)
    next((tmp_path / "cache").rglob("content/tokens")).write_bytes(b"half")
    assert token_lists(prepare(path, tokenizer).train) == expected


def test_a_cache_that_cannot_be_written_is_explained(path, tokenizer):
    with pytest.raises(UserError, match="--cache_dir"):
        prepare(path, tokenizer, cache_dir=str(path))


def test_a_trained_tokenizer_is_reproducible_and_reads_any_text(tmp_path):
    def train(records, cache, vocab_size=310):
        path = write_jsonl(tmp_path / "a.jsonl", records)
        options = DataOptions(dataset=[str(path)], cache_dir=str(tmp_path / cache))
        return load_tokenizer(options, None, vocab_size, False)

    first, text = train(documents(200), "one"), "  unseen 語\t🙂 .\n"
    assert len(first) == 310
    assert first.decode(first.encode(text)) == text
    assert len(first.encode(" river")) == 1
    assert train(documents(200), "two").get_vocab() == first.get_vocab()
    assert len(train([{"prompt": "zebra", "completion": "x"}], "one").encode("zebra")) == 1
    with pytest.raises(UserError, match="at least 257"):
        train(documents(9), "one", vocab_size=100)


@pytest.mark.parametrize("config", ['{"model_type": "gpt2"}', '{"model_type": "llama"}', "{"])
def test_a_folder_without_a_tokenizer_is_refused(tmp_path, config):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(UserError, match="--tokenizer"):
        load_tokenizer(DataOptions(), tmp_path, 0, False)
