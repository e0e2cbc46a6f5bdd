import copy

import pytest
import torch
from bitsandbytes import functional
from bitsandbytes.optim import AdamW8bit, PagedAdamW8bit, PagedAdamW32bit

from relora.reset import reset_optimizer

RATE = 0.01
OPTIMIZERS = [torch.optim.AdamW, AdamW8bit, PagedAdamW8bit, PagedAdamW32bit]

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")


def trained(kind, steps=30):
    """Large enough that the 8-bit optimizers keep codes, and no multiple of their block."""
    torch.manual_seed(0)
    adapter, norm = (torch.nn.Parameter(torch.randn(70, 90)) for _ in range(2))
    optimizer = kind([adapter, norm], lr=RATE, weight_decay=0)
    for _ in range(steps):
        adapter.grad, norm.grad = torch.randn(2, 70, 90)
        optimizer.step()
    return optimizer, adapter, norm


def moments(state):
    if "exp_avg" in state:
        return [state["exp_avg"].clone(), state["exp_avg_sq"].clone()]
    if state["state1"].dtype == torch.float32:
        return [state["state1"].clone(), state["state2"].clone()]
    return [
        functional.dequantize_blockwise(
            state[f"state{n}"], absmax=state[f"absmax{n}"], code=state[f"qmap{n}"], blocksize=256
        )
        for n in (1, 2)
    ]


def next_update(optimizer, parameter, gradient):
    before, parameter.grad = parameter.detach().clone(), gradient
    optimizer.step()
    return (parameter - before).abs().max().item()


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("mode", ["magnitude", "random"])
def test_pruning_clears_the_same_entries_of_both_moments(kind, mode):
    optimizer, adapter, norm = trained(kind)
    first, second = moments(optimizer.state[adapter])
    untouched = copy.deepcopy(optimizer.state[norm])

    reset_optimizer(optimizer, {"a": adapter}, mode, 0.9, seed=0, step=30)

    new_first, new_second = moments(optimizer.state[adapter])
    kept = new_second != 0
    assert kept.sum() == 630
    assert torch.equal(new_first, first * kept) and torch.equal(new_second, second * kept)
    assert (first[kept].abs().min() >= first[~kept].abs().max()) == (mode == "magnitude")
    torch.testing.assert_close(optimizer.state[norm], untouched, rtol=0, atol=0)
    # A's gradient right after a restart: momentum with no variance would explode here.
    assert next_update(optimizer, adapter, torch.zeros(70, 90)) < RATE


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(("mode", "ratio"), [("zero", 0.5), ("magnitude", 1.0)])
def test_after_a_full_reset_the_first_update_is_that_of_a_new_optimizer(kind, mode, ratio):
    optimizer, adapter, _ = trained(kind)
    reset_optimizer(optimizer, {"a": adapter}, mode, ratio, seed=0, step=30)
    assert not any(moment.any() for moment in moments(optimizer.state[adapter]))
    assert next_update(optimizer, adapter, torch.randn(70, 90)) == pytest.approx(RATE, rel=0.02)


@pytest.mark.parametrize(("mode", "ratio"), [("none", 0.9), ("magnitude", 0.0)])
def test_the_reset_can_be_turned_off(mode, ratio):
    optimizer, adapter, _ = trained(torch.optim.AdamW)
    before = copy.deepcopy(optimizer.state[adapter])
    reset_optimizer(optimizer, {"a": adapter}, mode, ratio, seed=0, step=30)
    torch.testing.assert_close(optimizer.state[adapter], before, rtol=0, atol=0)


def test_ties_are_pruned_to_the_exact_count_in_a_tensor_too_large_for_quantile():
    size = 2**24 + 16
    parameter = torch.nn.Parameter(torch.empty(size))
    optimizer = torch.optim.AdamW([parameter])
    optimizer.state[parameter] = {"exp_avg": torch.ones(size), "exp_avg_sq": torch.ones(size)}
    reset_optimizer(optimizer, {"a": parameter}, "magnitude", 0.75, seed=0, step=1)
    assert optimizer.state[parameter]["exp_avg"].count_nonzero() == size // 4


def test_a_random_reset_depends_on_seed_and_step():
    def mask(seed, step):
        optimizer, adapter, _ = trained(torch.optim.AdamW, steps=1)
        reset_optimizer(optimizer, {"a": adapter}, "random", 0.5, seed, step)
        return optimizer.state[adapter]["exp_avg"] == 0

    assert torch.equal(mask(0, 1), mask(0, 1))
    assert not torch.equal(mask(0, 1), mask(0, 2)) and not torch.equal(mask(0, 1), mask(1, 1))


TORCH_OPTIMIZERS = {
    name: getattr(torch.optim, name)
    for name in [
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adamax",
        "ASGD",
        "Muon",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
    ]
} | {"AMSGrad": lambda *args, **kwargs: torch.optim.Adam(*args, amsgrad=True, **kwargs)}


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_after_a_zero_reset_any_optimizer_steps_as_a_new_one_does(name):
    optimizer, adapter, _ = trained(lambda p, lr, weight_decay: TORCH_OPTIMIZERS[name](p, lr=lr))
    reset_optimizer(optimizer, {"a": adapter}, "zero", 0.9, seed=0, step=30)
    fresh = torch.nn.Parameter(adapter.detach().clone())
    adapter.grad = fresh.grad = torch.randn(70, 90)
    optimizer.step()
    TORCH_OPTIMIZERS[name]([fresh], lr=RATE).step()
    torch.testing.assert_close(adapter, fresh)


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_after_pruning_any_optimizer_takes_a_step_of_the_usual_size(name):
    optimizer, adapter, _ = trained(lambda p, lr, weight_decay: TORCH_OPTIMIZERS[name](p, lr=lr))
    reset_optimizer(optimizer, {"a": adapter}, "magnitude", 0.9, seed=0, step=30)
    assert 0 < next_update(optimizer, adapter, torch.randn(70, 90)) < 100 * RATE


def test_an_unknown_mode_is_an_error():
    optimizer, adapter, _ = trained(torch.optim.AdamW)
    with pytest.raises(ValueError, match="project"):
        reset_optimizer(optimizer, {"a": adapter}, "project", 0.9, seed=0, step=30)
