"""On a quantized base, finished cycles run as frozen factors, so a restart keeps the model."""

import pytest
import torch
from tiny import (
    IDS,
    assert_identical,
    eval_losses,
    losses,
    save_base,
    tiny_model,
    train,
    write_corpus,
)

import train_relora
from relora.run.memory.advice import estimate_of
from relora.run.model import prepare
from relora.weights.codes import Quantization
from relora.weights.frozen_factors import FrozenFactors, fit_factors
from relora.weights.precision import QuantizedLinear
from relora.weights.quantize import dequantize, quantize

SLOW = pytest.mark.slow
EXPERTS = {"target_modules": ["all-linear", "all-experts"]}
LAYER = "model.layers.1.mlp.up_proj"


class Measured(Exception):
    """Ends a run before its first step."""


def quantized(matrix):
    return dequantize(*quantize(matrix, "nf4", False))


def recipe(folder, corpus, kind="llama"):
    """Large weights, so that the quantization error is far above a cycle's update."""
    base = save_base(folder / "base", corpus, tiny_model(kind, initializer_range=0.2))
    return {"model_name_or_path": base, "dataset": corpus, "quantize": "nf4"}


def logits_and_gradient(model):
    """The gradient is that of the embeddings, which passes through every layer."""
    embedded = model.get_input_embeddings()(IDS).detach().requires_grad_()
    output = model.eval()(inputs_embeds=embedded).logits
    model.train()
    return output.detach(), torch.autograd.grad(output.square().mean(), embedded)[0] * 100


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"double_quantization": True}),
        ("gpt2", {"quantize": "int8"}),
        ("mixtral", EXPERTS),
        ("llama", {"restart_init": "orthogonal", "max_steps": 4}),
        pytest.param("llama", {"lora_init": "pissa", "quantize": "fp4"}, marks=SLOW),
        pytest.param("llama", {"restart_init": "gradient"}, marks=SLOW),
        pytest.param("gpt2", {"use_dora": True}, marks=SLOW),
        pytest.param("llama", {"warm_start_steps": 1, "max_steps": 8}, marks=SLOW),
        pytest.param("llama", {"fast_paths": False, "max_steps": 13}, marks=SLOW),
        pytest.param("llama", {"lora_r": 12}, marks=SLOW),  # whose cycles outgrow the full rank
    ],
    ids=str,
)
def test_a_restart_changes_neither_the_logits_nor_their_gradient(
    tmp_path, corpus, monkeypatch, kind, options
):
    real_restart, pairs = train_relora.restart_adapters, []

    def restart(state, plan, step):
        before = logits_and_gradient(state.weights.model)
        real_restart(state, plan, step)
        pairs.append((before, logits_and_gradient(state.weights.model)))

    monkeypatch.setattr(train_relora, "restart_adapters", restart)
    train(tmp_path / "run", **recipe(tmp_path, corpus, kind) | options)
    assert pairs
    for before, after in pairs:
        torch.testing.assert_close(before, after, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "init", ["pissa", *(pytest.param(i, marks=SLOW) for i in ("olora", "lora_ga"))]
)
def test_an_init_that_offsets_the_weight_starts_from_the_quantized_base(tmp_path, corpus, init):
    settings = recipe(tmp_path, corpus) | {"method": "lora", "max_steps": 1}
    plain, offset = (
        train(tmp_path / "a", **settings),
        train(tmp_path / "b", **settings, lora_init=init),
    )
    assert eval_losses(offset)[0] == pytest.approx(eval_losses(plain)[0], abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"target_modules": "q_proj"}, marks=SLOW),
        pytest.param({"eval_only": True, "lora_r": 1}, marks=SLOW),
    ],
    ids=str,
)
def test_a_run_from_an_adapter_starts_at_the_model_that_was_trained(tmp_path, corpus, options):
    settings = recipe(tmp_path, corpus)
    settings["eval_dataset"] = write_corpus(tmp_path / "other.jsonl", seed=1, documents=10)
    first = train(tmp_path / "first", **settings)
    settings |= {"model_name_or_path": first / "adapter", "max_steps": 1}
    second = train(tmp_path / "second", **settings | options)
    assert eval_losses(first)[-1] < eval_losses(first)[0] - 0.1
    assert eval_losses(second)[0] == pytest.approx(eval_losses(first)[-1], abs=1e-5)


def test_a_starting_adapter_past_the_bound_gets_a_warning(tmp_path, corpus, capsys):
    settings = recipe(tmp_path, corpus) | {"max_steps": 1, "method": "lora"}
    settings["model_name_or_path"] = train(tmp_path / "first", **settings, lora_r=9) / "adapter"
    for rank, warns in [(3, False), (2, True)]:
        train(tmp_path / str(rank), **settings, lora_r=rank)
        assert ("--lora_r 3" in capsys.readouterr().err) == warns


@pytest.mark.parametrize(
    ("kind", "layer", "options"),
    [
        ("llama", LAYER, {}),
        pytest.param("gpt2", "transformer.h.1.mlp.c_fc", {}, marks=SLOW),
        pytest.param("mixtral", "model.layers.1.mlp.experts.down_proj", EXPERTS, marks=SLOW),
    ],
)
def test_past_the_bound_the_weight_stays_near_the_quantized_base_plus_every_cycle(
    tmp_path, corpus, monkeypatch, kind, layer, options
):
    real_restart, errors, start = train_relora.restart_adapters, [], []

    def restart(state, plan, step):
        base = state.weights.base_layer(layer)

        def error():
            live = base(torch.float32) if kind == "mixtral" else base.weight
            exact = state.weights.tensor(f"{layer}.weight", with_adapter=False)
            return live - exact, exact

        start[:] = start or error()
        real_restart(state, plan, step)
        lost, update = (now - first for now, first in zip(error(), start, strict=True))
        errors.append((lost.norm() / update.norm()).item())

    monkeypatch.setattr(train_relora, "restart_adapters", restart)
    train(
        tmp_path / "run", **recipe(tmp_path, corpus, kind), **options, relora_steps=2, max_steps=15
    )
    assert max(errors[:4]) < 1e-4 < min(errors[4:]) and max(errors) < 0.3


def test_fitted_factors_lose_less_than_the_largest_directions_alone():
    torch.manual_seed(0)
    base, update = quantized(torch.randn(96, 64)), 0.1 * torch.randn(96, 24) @ torch.randn(24, 64)
    target = base + update

    def lost(low_rank):
        return (quantized(target - low_rank) + low_rank - target).norm()

    a, b = fit_factors(target, update, 8, quantized)
    left, values, right = torch.linalg.svd(update, full_matrices=False)
    largest = left[:, :8] * values[:8] @ right[:8]
    assert lost(b @ a) < 0.95 * lost(largest) < lost(torch.zeros(()))


def test_in_bf16_an_update_below_the_weights_rounding_still_counts():
    torch.manual_seed(0)
    quantization = Quantization("nf4", False, torch.device("cpu"), dtype=torch.bfloat16)
    layer, x = (
        QuantizedLinear(torch.nn.Linear(64, 48, bias=False), quantization, 5),
        torch.randn(4000, 64),
    )
    a, b = torch.randn(3, 64), 1e-4 * torch.randn(48, 3)
    with torch.autocast("cpu", torch.bfloat16):
        before = layer(x).float()
        layer.factors.store(a, b)
        change = layer(x).float() - before
    expected = x @ (b @ a).T
    assert (change * expected).sum() / expected.square().sum() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"double_quantization": True, "dtype": "bfloat16", "ema_decay": 0.5}),
        pytest.param("llama", {"warm_start_steps": 2, "quantize": "int8"}, marks=SLOW),
        pytest.param("gpt2", {"restart_init": "orthogonal", "use_dora": True}, marks=SLOW),
        pytest.param("mixtral", EXPERTS, marks=SLOW),
    ],
    ids=str,
)
def test_a_run_past_the_bound_resumes_bit_for_bit(tmp_path, corpus, kind, options):
    settings = recipe(tmp_path, corpus, kind) | {
        "relora_steps": 2,
        "max_steps": 17,
        "save_steps": 13,
    }
    run = train(tmp_path / "run", **settings | options)
    assert list(run.glob("checkpoint-13/frozen_factors*"))
    resume = {"resume_from_checkpoint": run / "checkpoint-13"}
    assert_identical(run, train(tmp_path / "again", **settings | options, **resume))


@SLOW
def test_a_merge_that_the_run_did_not_plan_goes_into_the_codes(tmp_path, corpus, monkeypatch):
    """As a fork may make one."""

    def start(weights, plan, step):
        before = weights.base_layer(LAYER).weight
        a, b = torch.randn(3, 32), 0.1 * torch.randn(52, 3)
        weights.merge(LAYER, a, b)
        torch.testing.assert_close(
            weights.base_layer(LAYER).weight, quantized(before + 5 / 3 * b @ a)
        )

    monkeypatch.setattr(prepare, "start_first_cycle", start)
    settings = recipe(tmp_path, corpus) | {"method": "lora", "save_steps": 4}
    run = train(tmp_path / "run", **settings)
    resume = {"resume_from_checkpoint": run / "checkpoint-4"}
    assert_identical(run, train(tmp_path / "again", **settings, **resume))


@SLOW
def test_an_extended_run_reserves_more_and_equals_a_longer_one(tmp_path, corpus):
    settings = recipe(tmp_path, corpus) | {"lr_scheduler_type": "constant", "eval_steps": 3}
    whole = train(tmp_path / "whole", **settings, max_steps=13)
    train(tmp_path / "run", **settings, max_steps=6)
    run = train(tmp_path / "run", **settings, max_steps=13, resume_from_checkpoint="auto")
    assert losses(run) == losses(whole)


@SLOW
@pytest.mark.parametrize("step", [3, 13], ids=["cycles", "dense"])
def test_a_checkpoint_without_frozen_factors_resumes(tmp_path, corpus, monkeypatch, step):
    """As those of formats 1 to 3 are, whatever their number of cycles."""
    settings = recipe(tmp_path, corpus) | {"relora_steps": 2, "max_steps": 15, "save_steps": step}
    run = train(tmp_path / "run", **settings)
    monkeypatch.setattr("relora.run.model.load.read_frozen_factors", lambda folder: {})
    again = train(tmp_path / "again", **settings, resume_from_checkpoint=run / f"checkpoint-{step}")
    assert eval_losses(again) == pytest.approx(eval_losses(run), abs=0.02)


@pytest.mark.parametrize(
    ("options", "rank"),
    [
        ({"method": "lora"}, 0),
        ({}, 6),
        pytest.param({"max_steps": 30, "dtype": "bfloat16"}, 12, marks=SLOW),
        pytest.param({"lora_init": "pissa"}, 9, marks=SLOW),
        pytest.param({"method": "lora", "from_adapter": True}, 9, marks=SLOW),
    ],
    ids=str,
)
def test_the_estimate_counts_the_factors_that_the_run_reserves(
    tmp_path, corpus, monkeypatch, options, rank
):
    settings, options = recipe(tmp_path, corpus), dict(options)
    if options.pop("from_adapter", False):
        settings["model_name_or_path"] = train(tmp_path / "first", **settings) / "adapter"

    def measure(model, plan, device):
        held = [m for m in model.modules() if isinstance(m, FrozenFactors)]
        assert {m.capacity for m in held} == {rank} - {0}
        with_factors = estimate_of(plan).peak(plan.config, 1).weights
        monkeypatch.setattr("relora.run.memory.peaks.frozen_rank", lambda *_: 0)
        counted = with_factors - estimate_of(plan).peak(plan.config, 1).weights
        assert counted == pytest.approx(sum(m.a.nbytes + m.b_t.nbytes for m in held))
        raise Measured

    monkeypatch.setattr(prepare, "prepare_model", measure)
    with pytest.raises(Measured):
        train(tmp_path / "run", **settings | options)
