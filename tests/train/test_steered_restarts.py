"""A fork decides when to restart, and at what rank and scale."""

import pytest
import torch
from launching import FSDP, launch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from tiny import IDS, assert_alike, assert_identical, load, logits, rows, train, weights

import train_relora
from relora.analysis.history import read_runs
from relora.rank import lower_rank
from relora.restart import factors, lora_layers
from relora.schedule import DIP_FLOOR

UP = "model.layers.1.mlp.up_proj"
STEPS, RANKS = [2, 7, 8], [1, 3, 2]  # the restarts, and the rank after each
real_restart = train_relora.restart_adapters


@pytest.fixture
def asked(monkeypatch):
    """Restarts after STEPS, and lists the steps after which the loop has asked."""
    steps = []

    def should_restart(state, plan):
        steps.append(state.progress.step)
        return state.progress.step in STEPS

    monkeypatch.setattr(train_relora, "should_restart", should_restart)
    return steps


@pytest.fixture
def jumps(monkeypatch, asked):
    """Gives each cycle its rank from RANKS, and lists how far each restart moves the logits."""
    moved = []

    def restart(state, plan, step):
        model, rank = state.weights.model, RANKS[state.progress.restarts]
        before = model(IDS).logits.detach()
        real_restart(state, plan, step)
        lower_rank(model, state.optimizer, state.weights.merge, rank)
        if plan.config.restart_init != "orthogonal":
            for layer in lora_layers(model).values():
                layer.scaling["default"] = 5 / rank
        moved.append(float((model(IDS).logits.detach() - before).norm() / before.norm()))

    monkeypatch.setattr(train_relora, "restart_adapters", restart)
    return moved


def test_its_restarts_are_counted_logged_and_warmed_up(tmp_path, fine_tuning, asked, capsys):
    options = {"max_steps": 12, "relora_steps": 100, "relora_warmup_steps": 2}
    run = train(tmp_path, **fine_tuning, **options, lr_scheduler_type="constant")
    assert asked == list(range(1, 12))
    assert [(row["step"], row["restart"]) for row in rows(run, "restart")] == [
        (2, 1),
        (7, 2),
        (8, 3),
    ]
    low, half = DIP_FLOOR, (1 + DIP_FLOOR) / 2
    factors = [1, 1, low, half, 1, 1, 1, low, low, half, 1, 1]
    assert [row["lr"] / 5e-3 for row in rows(run)] == pytest.approx(factors)
    printed = capsys.readouterr()
    assert "step 7: restart 2" in printed.out and "plain LoRA" not in printed.err

    (history,) = read_runs([run], None)
    history.rows[:] = [row for row in history.rows if "lr" not in row or row["step"] == 12]
    assert [rate / 5e-3 for rate in history.rates().values()] == pytest.approx(factors)


def test_each_step_is_asked_once_across_a_warm_start_resumes_and_an_extension(
    tmp_path, pretraining, asked
):
    options = pretraining | {"save_steps": 2, "resume_from_checkpoint": "auto"}
    train(tmp_path / "run", **options | {"max_steps": 7})
    train(tmp_path / "run", **options | {"max_steps": 10})
    assert asked == [3, 4, 5, 6, 7, 8, 9]
    resume = {"max_steps": 10, "resume_from_checkpoint": tmp_path / "run" / "checkpoint-8"}
    assert_identical(train(tmp_path / "resumed", **options | resume), tmp_path / "run")
    assert asked[7:] == [9]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bfloat16", "optimizer_reset": "none"},
        {"quantize": "nf4", "relora_steps": 4},
        *[
            pytest.param(options, marks=pytest.mark.slow)
            for options in (
                {"optim": "muon", "restart_init": "orthogonal"},
                {"optim": "adamw_8bit", "use_dora": True},
                {"optim": "stateless", "lora_init": "pissa"},
                {"target_modules": ["all-linear", "all-embedding"], "ema_decay": 0.5},
            )
        ],
    ],
    ids=str,
)
def test_cycles_of_other_ranks_and_scales_export_and_resume(tmp_path, fine_tuning, jumps, options):
    options = fine_tuning | {"max_steps": 11, "save_steps": 5} | options
    run = train(tmp_path / "run", **options)
    assert max(jumps) < (0.01 if "dtype" in options else 1e-5)
    if "quantize" not in options:
        adapted = AutoPeftModelForCausalLM.from_pretrained(run / "adapter")
        torch.testing.assert_close(logits(adapted), logits(load(run / "final")), atol=1e-4, rtol=0)
    for step in (5, 10):
        resume = {"resume_from_checkpoint": run / f"checkpoint-{step}"}
        assert_identical(train(tmp_path / str(step), **options, **resume), run)


@pytest.mark.parametrize("reset", ["none", "magnitude"])
def test_the_update_has_the_sum_of_the_ranks(tmp_path, fine_tuning, base, jumps, reset):
    run = train(tmp_path, **fine_tuning, max_steps=11, relora_warmup_steps=0, optimizer_reset=reset)
    update = weights(run / "final")[f"{UP}.weight"] - weights(base)[f"{UP}.weight"]
    assert torch.linalg.matrix_rank(update, rtol=1e-4) == 3 + sum(RANKS)
    adapter = load_file(run / "adapter" / "adapter_model.safetensors")
    assert len(adapter[f"base_model.model.{UP}.lora_A.weight"]) == 3 + sum(RANKS)


def test_pruning_counts_only_the_components_in_use(tmp_path, fine_tuning, jumps):
    run = train(tmp_path, **fine_tuning, max_steps=8, save_steps=7, prune_ratio=0.75)
    moment = load_file(run / "checkpoint-7" / "optimizer.safetensors")
    assert moment[f"{UP}.lora_B.default.weight/exp_avg"].count_nonzero() == 52 * RANKS[0] / 4


@pytest.mark.parametrize("way", ["replace", "resize", "too high"])
def test_any_other_way_to_change_the_rank_is_refused(
    tmp_path, fine_tuning, monkeypatch, refused, way
):
    def restart(state, plan, step):
        real_restart(state, plan, step)
        layer = state.weights.model.get_submodule(UP)
        a, _ = factors(layer)
        if way == "replace":
            layer.lora_A["default"].weight = torch.nn.Parameter(a.detach().clone())
        elif way == "resize":
            a.data = a.data[:1]
        else:
            lower_rank(state.weights.model, state.optimizer, state.weights.merge, 4)

    monkeypatch.setattr(train_relora, "restart_adapters", restart)
    error = refused(tmp_path, **fine_tuning)
    assert "--lora_r" in error if way == "too high" else UP in error and "lower_rank" in error


@pytest.mark.slow
def test_two_processes_equal_one_and_resume_its_checkpoint(tmp_path, fine_tuning, jumps):
    options = fine_tuning | {"max_steps": 11, "save_steps": 5}
    alone = train(tmp_path / "alone", **options)
    resume = {"resume_from_checkpoint": alone / "checkpoint-5"}
    jobs = {
        "ddp": {},
        "fsdp": FSDP,
        "tensor": {"tensor_parallel_size": 2},
        "resumed": FSDP | resume,
    }
    steering = {name: {"restart_after": STEPS, "cycle_ranks": RANKS} for name in jobs}
    done = launch(tmp_path, 2, [(name, options | own) for name, own in jobs.items()], **steering)
    assert done.returncode == 0, done.stderr
    for name in jobs:
        assert_alike(tmp_path / name, alone)
