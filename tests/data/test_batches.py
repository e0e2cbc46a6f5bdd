"""The batch of a step, over any processes, and what a model makes of it."""

import math

import pytest
import torch
import transformers
from data.support import make_tokenizer, pairs, prepare_whole, token_lists, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from relora.data.batches import eval_batches, step_batch
from relora.run.model.sanity_check import keeps_examples_apart

SEQUENCES = 37
SHAPE = {"vocab_size": 330, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def sequences(tmp_path_factory):
    """Sequence i repeats the token i + 1, and the sequences differ in length."""
    records = [{"input_ids": [i + 1] * (2 + i * 5 % 11)} for i in range(SEQUENCES)]
    path = write_jsonl(tmp_path_factory.mktemp("sequences") / "a.jsonl", records)
    return prepare_whole(path, make_tokenizer()).train


def batch(sequences, step, batch_size, micro=99, rank=0, world=1, seed=0):
    layout = {"micro_batch_size": micro, "rank": rank, "world_size": world}
    return step_batch(sequences, step, seed=seed, batch_size=batch_size, **layout)


def sequence_numbers(micro_batches):
    firsts = [token for micro in micro_batches for token in micro["input_ids"][:, 0].tolist()]
    return sorted(token - 1 for token in firsts if token)


def targets(micro_batches):
    return sum(int((micro["labels"][:, 1:] != -100).sum()) for micro in micro_batches)


def build(name, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SHAPE, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def summed_loss(model, micro_batches):
    total = 0.0
    for micro in micro_batches:
        labels = micro.pop("labels")
        logits = model(**micro, use_cache=False).logits
        total += cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="sum").item()
    return total


@settings(max_examples=40)
@given(st.integers(0, 10**12), st.integers(1, 50), st.integers(1, 5), st.integers(1, 5))
def test_ranks_share_out_the_batch_of_one_process(sequences, step, batch_size, micro, world):
    shares = [batch(sequences, step, batch_size, micro, rank, world) for rank in range(world)]
    together = [micro for share in shares for micro in share.micro_batches]
    numbers = sequence_numbers(together)
    assert len(numbers) == batch_size
    assert numbers == sequence_numbers(batch(sequences, step, batch_size).micro_batches)
    assert all(len(each["labels"]) <= micro for each in together)
    assert {len(share.micro_batches) for share in shares} == {math.ceil(batch_size / world / micro)}
    assert {share.targets for share in shares} == {targets(together)}
    assert {share.tokens for share in shares} == {sum(len(sequences[n].labels) for n in numbers)}


def test_each_epoch_is_another_order_of_all_sequences(sequences):
    def epoch(number, seed):
        steps = range(number * SEQUENCES, (number + 1) * SEQUENCES)
        return tuple(
            sequence_numbers(batch(sequences, s, 1, seed=seed).micro_batches)[0] for s in steps
        )

    orders = {epoch(number, seed) for number in (0, 1, 10**9) for seed in (0, 1)}
    assert len(orders) == 6
    assert all(sorted(order) == list(range(SEQUENCES)) != list(order) for order in orders)
    assert epoch(1, 1) in orders


def test_sequences_of_like_length_share_a_micro_batch(sequences):
    step = batch(sequences, 0, SEQUENCES, micro=4)
    assert sum(micro["labels"].numel() for micro in step.micro_batches) < 1.1 * step.tokens
    assert set(step.micro_batches[0]) == {"input_ids", "labels"}


@pytest.mark.parametrize(("micro", "world"), [(1, 1), (4, 3), (50, 2), (2, 40)])
def test_evaluation_covers_each_sequence_once(sequences, micro, world, monkeypatch):
    monkeypatch.setattr("relora.data.batches._EVAL_BATCHES_SORTED_TOGETHER", 2)
    shares = [
        list(eval_batches(sequences, micro_batch_size=micro, rank=rank, world_size=world))
        for rank in range(world)
    ]
    together = [each for share in shares for each in share]
    assert len({len(share) for share in shares}) == 1
    assert sequence_numbers(together) == list(range(SEQUENCES))
    assert targets(together) == sum(len(ids) - 1 for ids in token_lists(sequences))


@pytest.mark.parametrize(
    ("name", "settings"), [("llama", {"num_key_value_heads": 1}), ("gpt2", {})]
)
def test_packing_and_padding_leave_the_loss_of_each_example(tmp_path, tokenizer, name, settings):
    model = build(name, initializer_range=0.5, **settings)
    assert keeps_examples_apart(model)
    assert model.training
    model.eval()
    path = write_jsonl(tmp_path / "a.jsonl", pairs(12))

    def loss(packing, micro):
        data = prepare_whole(path, tokenizer, packing=packing, max_length=160)
        assert data.packs_examples == packing
        batches = eval_batches(data.eval, micro_batch_size=micro, rank=0, world_size=1)
        return summed_loss(model, batches)

    alone = loss(False, 1)
    assert loss(False, 5) == pytest.approx(alone, rel=1e-5)
    assert loss(True, 3) == pytest.approx(alone, rel=1e-5)


@pytest.mark.parametrize("name", ["bloom", "mamba"])
def test_a_model_that_lets_examples_meet_is_found_out(name):
    assert not keeps_examples_apart(build(name))
