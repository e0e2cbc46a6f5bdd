"""Adapters as servers read them: one rank, one alpha, and factors in bf16."""

import pytest
import torch
from merge.tiny import read

from relora.formats.adapter import Adapter, Update
from relora.formats.low_rank import for_serving
from relora.formats.peft import read_peft, write_peft


def dense(update, dtype=torch.float32):
    count = update.experts or 1
    a = update.A.to(dtype).double().flatten(1).unflatten(1, (count, -1)).transpose(0, 1)
    return update.scale * update.B.to(dtype).double().flatten(1).unflatten(0, (count, -1)) @ a


def distance(found, wanted):
    return (found - wanted).norm() / wanted.norm()


def cancelling(outputs, inputs, rank):
    """Return an update as after PiSSA: the trained factors minus their large initial values."""
    a, b = torch.randn(rank, inputs), torch.randn(outputs, rank)
    moved = [factor + 1e-4 * torch.randn_like(factor) for factor in (a, b)]
    return Update(torch.cat([moved[0], a]), torch.cat([moved[1], -b], 1), 2.0)


@pytest.fixture
def adapter():
    torch.manual_seed(0)
    updates = {
        "wide": cancelling(40, 32, 6),
        "narrow": cancelling(8, 32, 6),
        "biased": Update(torch.randn(3, 32), torch.randn(20, 3), 0.3, bias=torch.randn(20)),
        "embedding": Update(torch.randn(2, 50), torch.randn(32, 2), 4.0, embedding=True),
        "convolution": Update(torch.randn(2, 3, 4, 4), torch.randn(9, 2, 1, 1), 1.5),
        "experts.up": Update(torch.randn(4, 5 * 16), torch.randn(5 * 24, 4), 0.5, experts=5),
    }
    return Adapter(updates)


def test_the_updates_stay_and_bf16_costs_them_little(adapter):
    served = for_serving(adapter).updates
    for name, update in adapter.updates.items():
        assert distance(dense(served[name]), dense(update)) < 1e-6
        assert distance(dense(served[name], torch.bfloat16), dense(update)) < 0.005
    bias = served["biased"].scale * served["biased"].bias
    torch.testing.assert_close(bias, 0.3 * adapter.updates["biased"].bias)


def test_there_is_one_rank_and_one_alpha(adapter, tmp_path):
    del adapter.updates["biased"], adapter.updates["experts.up"]
    write_peft(for_serving(adapter), tmp_path)
    config = read(tmp_path / "adapter_config.json")
    assert (config["r"], config["rank_pattern"], config["alpha_pattern"]) == (12, {}, {})
    assert {len(update.A) for update in read_peft(tmp_path).updates.values()} == {12}


def test_repeated_and_untrained_factors_take_no_rank():
    torch.manual_seed(0)
    a, b = torch.randn(3, 32), torch.randn(40, 6)
    updates = {
        "repeated": Update(torch.cat([a, a]), b, 1.0),
        "untrained": Update(torch.randn(6, 32), torch.zeros(40, 6), 1.0),
    }
    served = for_serving(Adapter(updates)).updates
    assert {len(update.A) for update in served.values()} == {3}
    assert not dense(served["untrained"]).any()
