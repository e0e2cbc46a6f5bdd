"""--optim stateless: each matrix is updated inside the backward pass."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny import (
    arguments,
    assert_alike,
    assert_identical,
    eval_losses,
    rows,
    run_process,
    save_base,
    tiny_model,
    torchrun,
    train,
    weights,
)

import train_relora
from relora.config import Config
from relora.fast.stateless import Stateless
from relora.run.checks import check_ranks_agree
from relora.util.errors import UserError

STATELESS = {"method": "full", "optim": "stateless"}
UNEVEN = {"packing": False, "total_batch_size": 5}


def optimizer_for(*matrices, lr, rule="orthogonal", seed=0):
    groups = [{"params": list(matrices), "lr": lr, "weight_decay": 0.0, "rule": rule}]
    return Stateless(groups, seed, betas=(0.9, 0.95), eps=1e-8)


def step(optimizer, loss):
    with optimizer.last_pass():
        loss.backward()
    optimizer.step()


@pytest.mark.parametrize("shape", [(12, 20), (20, 12)])
def test_a_matrix_moves_as_under_muon_with_no_momentum(shape):
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.zeros(shape)) for _ in range(2))
    optimizer = optimizer_for(ours, lr=0.1)
    muon = torch.optim.Muon([theirs], 0.1, 0.0, momentum=0.0, adjust_lr_fn="match_rms_adamw")
    for gradient in torch.randn(3, *shape):
        step(optimizer, (ours * gradient).sum())
        theirs.grad = gradient.clone()
        muon.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()  # Muon computes in bf16
    assert not optimizer.state


def test_each_fused_expert_is_a_matrix_of_its_own():
    torch.manual_seed(0)
    gradient = torch.randn(3, 8, 12) * torch.tensor([1.0, 100.0, 0.0])[:, None, None]
    stack = torch.nn.Parameter(torch.zeros(3, 8, 12))
    single = [torch.nn.Parameter(torch.zeros(8, 12)) for _ in range(3)]
    step(optimizer_for(stack, *single, lr=0.1), ((stack + torch.stack(single)) * gradient).sum())
    torch.testing.assert_close(stack, torch.stack(single))
    assert stack[0].any() and not stack[2].any()


@pytest.mark.parametrize("rule", ["orthogonal", "rows"])
def test_bf16_weights_keep_updates_far_below_their_precision(rule):
    gradient = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))

    def change(dtype, seed=0):
        weight = torch.nn.Parameter(torch.ones(64, 64, dtype=dtype))
        optimizer = optimizer_for(weight, lr=1e-4, rule=rule, seed=seed)
        for _ in range(200):
            step(optimizer, (weight * gradient).sum())
        return weight.detach().float() - 1

    exact, rounded = change(torch.float32), change(torch.bfloat16)
    assert (rounded * exact).sum() / exact.square().sum() == pytest.approx(1, abs=0.05)
    assert torch.equal(rounded, change(torch.bfloat16))
    assert not torch.equal(rounded, change(torch.bfloat16, seed=1))


@pytest.mark.parametrize("rule", ["orthogonal", "rows"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_gradient_that_is_not_finite_is_never_applied(rule, bad):
    weight, gradient = torch.nn.Parameter(torch.ones(4, 6)), torch.ones(4, 6)
    optimizer = optimizer_for(weight, lr=0.1, rule=rule)
    step(optimizer, (weight * gradient.index_fill(0, torch.tensor(1), bad)).sum())
    assert torch.equal(weight, torch.ones(4, 6))
    assert not optimizer.applied_norms[0].isfinite()
    step(optimizer, (weight * gradient).sum())
    assert (weight < 1).all()


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16", "gradient_checkpointing": True}])
def test_one_matrix_has_a_gradient_at_a_time(tmp_path, fine_tuning, monkeypatch, options):
    """From the first probe on. The norms' gradients wait for the end of the step."""
    load_weights, most, held = train_relora.load_weights, [], set()

    def watched(*given):
        exact, selection = load_weights(*given)
        matrices = [p for p in exact.model.parameters() if p.ndim == 2]
        held.update(p.dtype for p in matrices)
        for matrix in matrices:
            matrix.register_post_accumulate_grad_hook(
                lambda _: most.append(sum(p.grad is not None for p in matrices))
            )
        return exact, selection

    monkeypatch.setattr(train_relora, "load_weights", watched)
    run = train(tmp_path, **fine_tuning, **STATELESS, **options, packing=False, max_length=None)
    assert set(most) == {1}
    assert held == {getattr(torch, options.get("dtype", "float32"))}
    state = load_file(run / "checkpoint-7/optimizer.safetensors")
    assert max(tensor.ndim for tensor in state.values()) == 1
    assert eval_losses(run)[-1] < eval_losses(run)[0] - 0.3


def test_the_split_of_a_batch_changes_only_the_rounding(tmp_path, fine_tuning):
    settings = fine_tuning | STATELESS | UNEVEN
    runs = [train(tmp_path / str(n), **settings, per_device_train_batch_size=n) for n in (5, 2)]
    assert_alike(*runs, tolerance=1e-3)


def test_many_passes_accumulate_well_in_bf16():
    torch.manual_seed(0)
    gradients = torch.randn(256, 32, 48) + 0.1 * torch.randn(32, 48)

    def change(dtype):
        weight = torch.nn.Parameter(torch.zeros(32, 48, dtype=dtype))
        for gradient in gradients[1:]:
            (weight * gradient).sum().backward()
        step(optimizer_for(weight, lr=0.1), (weight * gradients[0]).sum())
        return weight.detach().float().flatten()

    assert torch.cosine_similarity(change(torch.float32), change(torch.bfloat16), 0) > 0.995


def test_the_logged_norm_is_that_of_the_whole_gradient(tmp_path, fine_tuning):
    adamw = train(tmp_path / "adamw", **fine_tuning, method="full", max_steps=1)
    ours = train(tmp_path / "ours", **fine_tuning, **STATELESS, max_steps=1)
    assert rows(ours)[0]["grad_norm"] == pytest.approx(rows(adamw)[0]["grad_norm"], rel=1e-5)


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "mixtral"])
def test_a_bf16_run_trains_every_matrix_and_resumes_exactly(tmp_path, corpus, kind):
    base = save_base(tmp_path / "base", corpus, tiny_model(kind).bfloat16())
    settings = {"model_name_or_path": base, "dataset": corpus, "dtype": "bfloat16", **STATELESS}
    settings |= {"save_steps": 4, "per_device_train_batch_size": 2, "ema_decay": 0.5}
    run = train(tmp_path / "run", **settings)
    resumed = train(tmp_path / "again", **settings, resume_from_checkpoint=run / "checkpoint-4")
    assert_identical(resumed, run)
    before, after = weights(base), weights(run / "final")
    assert [n for n, w in before.items() if w.ndim > 1 and torch.equal(w, after[n])] == []


def test_adapters_stay_in_float32_and_restart(tmp_path, fine_tuning):
    narrow = {"dtype": "bfloat16", "quantize": "nf4"}
    run = train(tmp_path, **fine_tuning, **narrow, optim="stateless", max_steps=4)
    factors = load_file(run / "checkpoint-4/adapter_model.safetensors").values()
    assert all(not torch.equal(factor, factor.bfloat16().float()) for factor in factors)
    assert len(rows(run, "restart")) == 1


@pytest.mark.parametrize("method", ["relora", "full"])
def test_the_warm_start_alone_may_be_stateless(tmp_path, pretraining, method):
    settings = pretraining | {"method": method, "warm_start_optim": "stateless", "save_steps": 1}
    run = train(tmp_path / "run", **settings)

    def has_matrices(checkpoint):
        state = load_file(run / checkpoint / "optimizer.safetensors")
        return any(tensor.ndim > 1 for tensor in state.values())

    assert not has_matrices("warm_start") and has_matrices("checkpoint-3")
    resumed = train(tmp_path / "again", **settings, resume_from_checkpoint=run / "checkpoint-1")
    assert_identical(resumed, run)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (STATELESS | {"mixed_precision": "fp16"}, "bf16 or float32"),
        ({"warm_start_steps": 2, "warm_start_optim": "stateles"}, "Did you mean stateless"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, fine_tuning, refused, options, cause):
    assert cause in refused(tmp_path, **fine_tuning, **options)


def test_ranks_that_may_reach_other_experts_are_refused():
    model = torch.nn.ModuleDict({"experts": torch.nn.ModuleList([torch.nn.Linear(2, 2)])})
    check_ranks_agree(Config(**STATELESS), model, processes=1)
    check_ranks_agree(Config(**STATELESS), tiny_model("mixtral"), processes=2)  # fused experts
    with pytest.raises(UserError, match="Use one process"):
        check_ranks_agree(Config(**STATELESS), model, processes=2)


@pytest.mark.slow
def test_replicas_stay_equal_and_match_one_process(tmp_path, fine_tuning):
    settings = fine_tuning | STATELESS | UNEVEN | {"per_device_train_batch_size": 2}
    jobs = {"wide": settings, "narrow": settings | {"dtype": "bfloat16"}}
    listed = [{"argv": arguments(output_dir=tmp_path / name, **jobs[name])} for name in jobs]
    (tmp_path / "jobs.json").write_text(json.dumps(listed))
    done = run_process(torchrun(2, Path(__file__).with_name("jobs.py"), tmp_path / "jobs.json"))
    assert done.returncode == 0, done.stderr
    for name in jobs:
        first, second = (
            json.loads((tmp_path / f"{name}.rank{n}.json").read_text()) for n in (0, 1)
        )
        assert first["checksum"] == second["checksum"]
    assert_alike(tmp_path / "wide", train(tmp_path / "alone", **settings), tolerance=1e-3)
