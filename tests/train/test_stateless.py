"""--optim stateless: each matrix is updated inside the backward pass."""

import copy
import re

import pytest
import torch
from architectures import shapes
from launching import FSDP, UNEVEN, launch, reports
from safetensors.torch import load_file
from tiny import (
    assert_alike,
    assert_identical,
    eval_losses,
    losses,
    rows,
    save_base,
    tiny_model,
    train,
    weights,
)
from torch.utils.flop_counter import FlopCounterMode

import train_relora
from relora.formats.transformers_model import load_model
from relora.optimizers import stateless
from relora.optimizers.stateless import Stateless

STATELESS = {"method": "full", "optim": "stateless"}


def optimizer_for(*matrices, lr, rule="orthogonal", seed=0, weight_decay=0.0):
    groups = [{"params": list(matrices), "lr": lr, "weight_decay": weight_decay, "rule": rule}]
    return Stateless(groups, seed, betas=(0.9, 0.95), eps=1e-8)


def step(optimizer, loss):
    with optimizer.last_micro_batch():
        loss.backward()
    optimizer.step()


def change_by(gradient, tokens=1):
    weight = torch.nn.Parameter(torch.zeros_like(gradient))
    optimizer = optimizer_for(weight, lr=0.1)
    optimizer.tokens_per_process = tokens
    step(optimizer, (weight * gradient).sum())
    assert not optimizer.state
    return weight.detach()


def change_by_muon(gradient):
    weight = torch.nn.Parameter(torch.zeros_like(gradient))
    weight.grad = gradient
    torch.optim.Muon([weight], 0.1, 0.0, momentum=0.0, adjust_lr_fn="match_rms_adamw").step()
    return weight.detach()


@pytest.mark.parametrize(
    ("shape", "tokens"), [((12, 20), 1), ((200, 128), 1), ((160, 300), 5120), ((160, 300), None)]
)
def test_where_that_is_cheap_a_matrix_moves_as_under_muon_with_no_momentum(shape, tokens):
    gradient = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    ours = change_by(gradient, tokens)
    assert (ours - change_by_muon(gradient)).norm() < 0.03 * ours.norm()  # Muon computes in bf16


@pytest.mark.parametrize("is_tall", [False, True])
@pytest.mark.parametrize("blocks", [[32] * 5, [27] * 4 + [25]])
def test_elsewhere_each_block_does(blocks, is_tall):
    torch.manual_seed(0)
    gradient = torch.randn(sum(blocks), 200) * torch.logspace(-3, 3, 200)
    parts = torch.nn.functional.normalize(gradient, dim=0).split(blocks)
    ours = change_by(gradient.T.contiguous(), 4000).T if is_tall else change_by(gradient, 4000)
    assert (ours - torch.cat([*map(change_by_muon, parts)])).norm() < 0.03 * ours.norm()


@pytest.mark.parametrize("rank", [1, 3, 32])
@pytest.mark.parametrize("size", [1e-30, 1e-9, 1.0, 1e12])
def test_the_update_is_bounded_whatever_the_gradient(rank, size):
    """Rounding gives a low-rank Gram matrix negative eigenvalues, which must not blow up."""
    torch.manual_seed(0)
    gradient = torch.randn(160, rank) @ torch.randn(rank, 2500) * size
    largest = torch.linalg.matrix_norm(change_by(gradient)[:32], 2) / (0.1 * 0.2 * 50)
    assert (0.6 if size > 1e-20 else 0) <= largest < 1.25


def test_the_work_is_linear_in_the_entries():
    def flops_per_entry(width):
        with FlopCounterMode(display=False) as counter:
            change_by(torch.ones(width, 2 * width))
        return counter.get_total_flops() / (2 * width**2)

    assert 0 < flops_per_entry(1024) <= flops_per_entry(256) < 256


@pytest.mark.parametrize("shape", [(8, 12), (160, 200), (200, 160), (200, 133)])
def test_each_fused_expert_is_a_matrix_of_its_own(shape):
    torch.manual_seed(0)
    gradient = torch.randn(3, *shape) * torch.tensor([1.0, 100.0, 0.0])[:, None, None]
    stack = change_by(gradient, tokens=6000)  # enough for one whole matrix, but not for three
    torch.testing.assert_close(stack, torch.stack([*map(change_by, gradient)]))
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
    optimizer = optimizer_for(weight, lr=0.1, rule=rule, weight_decay=0.1)
    step(optimizer, (weight * gradient).sum())
    before = copy.deepcopy([weight, optimizer.state_dict()["state"]])
    step(optimizer, (weight * gradient.index_fill(0, torch.tensor(1), bad)).sum())
    torch.testing.assert_close([weight, optimizer.state_dict()["state"]], before, rtol=0, atol=0)
    assert not optimizer.applied_norms[0].isfinite()
    step(optimizer, (weight * gradient).sum())
    assert (weight < before[0]).all()


def test_steps_that_were_applied_in_part_are_reported_so(
    tmp_path, fine_tuning, monkeypatch, capsys
):
    compute_losses = train_relora.compute_losses

    def overflow_between_the_blocks(state, batch):
        def spoil(_module, _inputs, output):
            output.register_hook(lambda gradient: gradient * torch.nan)

        with state.weights.model.model.layers[0].register_forward_hook(spoil):
            return compute_losses(state, batch)

    monkeypatch.setattr(train_relora, "compute_losses", overflow_between_the_blocks)
    with pytest.raises(SystemExit, match="checkpoint-2 includes those updates") as stop:
        train(tmp_path, **fine_tuning, **STATELESS, max_nonfinite_steps=2, weight_decay=0.1)
    assert "fp16" not in stop.value.code
    assert "skipped, except in matrices whose own gradient was finite" in capsys.readouterr().out
    before, after = weights(fine_tuning["model_name_or_path"]), weights(tmp_path / "checkpoint-2")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if re.search(r"layers\.1\..*proj|lm_head", name)}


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
    runs = [
        train(tmp_path / str(n), **settings | {"per_device_train_batch_size": n}) for n in (5, 2)
    ]
    assert_alike(*runs, tolerance=1e-3)


@pytest.mark.parametrize("rule", ["orthogonal", "rows"])
def test_bf16_gradients_are_summed_in_float32(rule):
    torch.manual_seed(0)
    gradients = (torch.randn(256, 32, 48) + 0.1 * torch.randn(32, 48)).bfloat16()

    def change(dtype):
        weight = torch.nn.Parameter(torch.zeros(32, 48, dtype=dtype))
        optimizer = optimizer_for(weight, lr=0.1, rule=rule)
        for gradient in gradients[1:]:
            with optimizer.earlier_micro_batch():
                (weight * gradient).sum().backward()
        step(optimizer, (weight * gradients[0]).sum())
        return weight.detach().float()

    # What remains is the one rounding of the weight itself.
    torch.testing.assert_close(change(torch.bfloat16), change(torch.float32), rtol=2**-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_matrix_that_the_last_micro_batch_misses_is_updated_once(dtype):
    early, late, unused = (torch.nn.Parameter(torch.ones(4, 6, dtype=dtype)) for _ in range(3))
    optimizer = optimizer_for(early, late, unused, lr=0.5, weight_decay=0.1)
    with optimizer.earlier_micro_batch():
        early.sum().backward()
    step(optimizer, late.sum())
    torch.testing.assert_close(early, late)
    assert (early < 0.95).all() and (unused == 1).all()
    before = early.clone()
    step(optimizer, late.sum())
    assert torch.equal(early, before)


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


@pytest.fixture
def wide(tmp_path, corpus):
    """Too wide to orthogonalize whole in a step of a few sequences."""
    model = tiny_model(hidden_size=136, intermediate_size=160, num_hidden_layers=1)
    base = save_base(tmp_path / "wide", corpus, model)
    return {"model_name_or_path": base, "dataset": corpus, **STATELESS}


@pytest.mark.parametrize(("batch", "in_blocks"), [(4, True), (200, False)])
def test_the_size_of_a_step_chooses_the_rule(tmp_path, wide, monkeypatch, batch, in_blocks):
    shapes_seen, rule = set(), stateless.orthogonalised_in_blocks
    monkeypatch.setattr(
        stateless, "orthogonalised_in_blocks", lambda g: shapes_seen.add(g.shape) or rule(g)
    )
    sizes = {"total_batch_size": batch, "per_device_train_batch_size": batch}
    run = train(tmp_path / "run", **wide, **sizes, max_steps=2)
    assert shapes_seen == ({(136, 136), (136, 160), (160, 136)} if in_blocks else set())
    assert eval_losses(run)[-1] < eval_losses(run)[0]


@pytest.mark.slow
def test_blocks_work_in_every_layout_and_outlast_a_resume_on_one_process(tmp_path, wide):
    """A new run on one process would have enough tokens to orthogonalize whole matrices."""
    settings = wide | {"total_batch_size": 200, "per_device_train_batch_size": 100}
    settings |= {"max_steps": 4, "save_steps": 1, "warm_start_steps": 2}
    jobs = {"ddp": {}, "fsdp": FSDP, "tensor": {"tensor_parallel_size": 2}}
    done = launch(tmp_path, 2, [(name, settings | layout) for name, layout in jobs.items()])
    assert done.returncode == 0, done.stderr
    checkpoint = tmp_path / "ddp/checkpoint-1"
    resumed = train(tmp_path / "resumed", **settings, resume_from_checkpoint=checkpoint)
    for name in jobs:
        assert_alike(tmp_path / name, resumed, tolerance=1e-3)
    assert losses(train(tmp_path / "new", **settings)) != pytest.approx(losses(resumed), abs=1e-2)


@pytest.mark.parametrize(
    ("stored", "frozen"),
    [(torch.bfloat16, None), (torch.bfloat16, "q_proj"), (torch.float32, "q_proj")],
)
def test_a_checkpoint_holds_bf16_weights_in_bf16(tmp_path, corpus, stored, frozen):
    base = save_base(tmp_path / "base", corpus, tiny_model().to(stored))
    settings = {"model_name_or_path": base, "dataset": corpus, "dtype": "bfloat16", **STATELESS}
    settings |= {"freeze_modules": frozen, "save_steps": 2, "max_steps": 4}
    run = train(tmp_path / "run", **settings)
    resumed = train(tmp_path / "again", **settings, resume_from_checkpoint=run / "checkpoint-2")
    assert_identical(resumed, run)
    for checkpoint in (run / "checkpoint-4", resumed / "checkpoint-4"):
        saved = load_file(checkpoint / "model.safetensors")
        for name, tensor in saved.items():
            matrix = stored if frozen and frozen in name else torch.bfloat16
            assert tensor.dtype == (matrix if tensor.ndim > 1 else torch.float32), name
        # Loading upcasts nothing, since that would copy the model into the host's memory.
        torch.testing.assert_close(load_model(checkpoint).model.state_dict(), saved, rtol=0, atol=0)


@pytest.mark.parametrize("options", [STATELESS, {"method": "lora", "target_modules": "q_proj"}])
def test_a_weight_that_gemma_3n_reads_directly_stays_in_float32(tmp_path, corpus, options):
    base = save_base(tmp_path / "base", corpus, shapes.tiny_model("gemma3n_text"))
    settings = {"model_name_or_path": base, "dataset": corpus, "dtype": "bfloat16", "max_steps": 3}
    run = train(tmp_path / "run", **settings, **options, mixed_precision="no")
    assert eval_losses(run)[-1] < eval_losses(run)[0]


def test_adapters_stay_in_float32_and_restart(tmp_path, fine_tuning):
    narrow = {"dtype": "bfloat16", "quantize": "nf4"}
    run = train(tmp_path, **fine_tuning, **narrow, optim="stateless", max_steps=4)
    factors = load_file(run / "checkpoint-4/adapter_model.safetensors").values()
    assert all(not torch.equal(factor, factor.bfloat16().float()) for factor in factors)
    assert len(rows(run, "restart")) == 1


@pytest.mark.parametrize(
    "method",
    ["relora", "full", *(pytest.param(m, marks=pytest.mark.slow) for m in ("galore", "adalora"))],
)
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
        (STATELESS | {"method": "adalora"}, "gradients of a whole step"),
        ({"warm_start_steps": 2, "warm_start_optim": "stateles"}, "Did you mean stateless"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, fine_tuning, refused, options, cause):
    assert cause in refused(tmp_path, **fine_tuning, **options)


@pytest.mark.parametrize(
    "method",
    [
        "llamapro",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("lora", "vera", "boft", "fourierft", "miss", "ia3", "loha", "lokr", "oft")
        ),
    ],
)
def test_other_methods_learn(tmp_path, corpus, method):
    """LLaMA Pro's new blocks begin as copies of their neighbours."""
    base = save_base(tmp_path / "base", corpus, tiny_model(num_hidden_layers=8))
    options = {"oft": "oft_block_size=4"}.get(method)
    settings = {"method": method, "optim": "stateless", "tuner_options": options, "max_steps": 4}
    run = train(tmp_path / "run", model_name_or_path=base, dataset=corpus, **settings)
    assert eval_losses(run)[-1] < eval_losses(run)[0]


@pytest.mark.slow
def test_replicas_stay_equal_and_match_one_process(tmp_path, fine_tuning):
    """A LoRA layer's gradients arrive in one order for few tokens, and in the other for many."""
    full = fine_tuning | STATELESS | UNEVEN
    lora = full | {"method": "lora", "target_modules": "q_proj", "max_length": 64}
    jobs = {"full": full, "lora": lora | {"total_batch_size": 3}}
    narrow = {"one_pass": {"total_batch_size": 4}, "two_passes": {}}
    jobs |= {name: full | {"dtype": "bfloat16"} | batch for name, batch in narrow.items()}
    done = launch(tmp_path, 2, jobs.items())
    assert done.returncode == 0, done.stderr
    for name, settings in jobs.items():
        first, second = reports(tmp_path, name)
        assert first["checksum"] == second["checksum"]
        alone = train(tmp_path / f"{name}_alone", **settings)
        assert_alike(tmp_path / name, alone, tolerance=2e-2 if name in narrow else 1e-3)
    assert [report["most_gradients"] for report in reports(tmp_path, "one_pass")] == [1, 1]
