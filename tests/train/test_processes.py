"""Real processes on loopback. All the runs of one process count share a launch."""

import shutil
import signal

import pytest
from launching import FSDP, UNEVEN, launch, reports
from tiny import (
    assert_alike,
    assert_identical,
    losses,
    rows,
    save_base,
    tiny_model,
    train,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("processes")


@pytest.fixture(scope="module")
def recipes(folder, pretraining, fine_tuning, corpus):
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    gpt2 = save_base(folder / "gpt2", corpus, tiny_model("gpt2", **no_dropout))
    common = UNEVEN | {"save_steps": 2, "eval_steps": 4}
    narrow = {"dtype": "bfloat16", "gradient_checkpointing": True, "optimizer_reset": "random"}
    tied = {"model_name_or_path": gpt2, "dataset": corpus}
    moe = save_base(folder / "moe", corpus, tiny_model("mixtral"))
    experts = {"model_name_or_path": moe, "dataset": corpus, "target_modules": "all-experts"}
    return {
        "experts": experts | common,
        "pretraining": pretraining | common,
        "aligned": pretraining | common | {"restart_init": "gradient"},
        "orthogonal": fine_tuning | common | {"restart_init": "orthogonal"},
        "narrow": fine_tuning | common | narrow,
        "dense": fine_tuning | common | narrow | {"lora_r": 14, "max_steps": 10},
        "narrow_warm": fine_tuning | common | narrow | {"warm_start_steps": 2},
        "tied": tied | common | {"modules_to_save": "lm_head", "train_bias": "all"},
        "untied": tied | common | {"target_modules": ["all-linear", "all-embedding"]},
    }


@pytest.fixture(scope="module")
def alone(folder, recipes):
    return {name: train(folder / f"alone_{name}", **recipe) for name, recipe in recipes.items()}


@pytest.fixture(scope="module")
def two(folder, recipes, alone):
    pretraining = recipes["pretraining"]
    noisy = pretraining | {"lora_dropout": 0.1}
    from_one = {"resume_from_checkpoint": alone["pretraining"] / "checkpoint-6"}
    jobs = [(f"fsdp_{name}", recipe | FSDP) for name, recipe in recipes.items()]
    jobs += [("ddp", pretraining), ("ddp_narrow", recipes["narrow"])]
    jobs += [("ddp_aligned", recipes["aligned"]), ("ddp_experts", recipes["experts"])]
    jobs += [("one_to_ddp", pretraining | from_one), ("one_to_fsdp", pretraining | from_one | FSDP)]
    jobs += [("fsdp_fp16", pretraining | FSDP | {"mixed_precision": "fp16"})]
    bf16 = {"mixed_precision": "bf16", "dtype": "bfloat16"}
    jobs += [(f"bf16_{name}", recipes[name] | FSDP | bf16) for name in ("pretraining", "tied")]
    dense = {"resume_from_checkpoint": folder / "fsdp_dense" / "checkpoint-8"}
    jobs += [("dense_resumed", recipes["dense"] | FSDP | dense)]
    jobs += [("bad_input", pretraining | {"resume_from_checkpoint": folder / "absent"})]
    signals = {}
    for kind, options in {"ddp": noisy, "fsdp": noisy | FSDP}.items():
        resume = {"resume_from_checkpoint": folder / f"{kind}_stopped" / "checkpoint-5"}
        jobs += [(f"{kind}_noisy", options), (f"{kind}_stopped", options)]
        jobs += [(f"{kind}_resumed", options | resume)]
        resume = {"resume_from_checkpoint": folder / f"{kind}_cut" / "checkpoint-7"}
        jobs += [(f"{kind}_cut", options), (f"{kind}_cut_resumed", options | resume)]
        signals[f"{kind}_stopped"] = {"signal_at": 5}
        signals[f"{kind}_cut"] = {"signal_at": 8, "mid_step": True}
    done = launch(folder, 2, jobs, **signals)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        *[(name, "pretraining") for name in ("ddp", "one_to_ddp", "one_to_fsdp")],
        *[(f"fsdp_{name}", name) for name in ("pretraining", "tied", "untied")],
        *[(f"fsdp_{name}", name) for name in ("aligned", "orthogonal", "experts")],
        ("ddp_experts", "experts"),
        ("ddp_aligned", "aligned"),
    ],
)
def test_two_processes_equal_one(two, alone, name, recipe):
    assert_alike(two / name, alone[recipe], tolerance=5e-6)
    assert [row["lr"] for row in rows(two / name)] == [row["lr"] for row in rows(alone[recipe])]


@pytest.mark.parametrize("name", ["ddp_narrow", "fsdp_narrow", "fsdp_narrow_warm", "fsdp_dense"])
def test_two_processes_equal_one_with_bfloat16_weights(two, alone, name):
    assert_alike(two / name, alone[name.partition("_")[2]])


def test_fp16_works_under_fsdp(two, alone):
    assert losses(two / "fsdp_fp16") == pytest.approx(losses(alone["pretraining"]), abs=0.02)


@pytest.mark.parametrize("name", ["pretraining", "tied"])
def test_blocks_can_be_gathered_in_bf16(two, alone, name):
    assert losses(two / f"bf16_{name}") == pytest.approx(losses(alone[name]), abs=0.03)


def test_a_history_beyond_full_rank_resumes_under_fsdp(two):
    assert list((two / "fsdp_dense" / "checkpoint-8").glob("dense_history*"))
    assert_identical(two / "dense_resumed", two / "fsdp_dense")


def test_fsdp_really_shards_and_a_restart_gathers_only_factors(two):
    for report in reports(two, "fsdp_pretraining"):
        assert 0.45 < report["weights"] < 0.55 and 0.45 < report["state"] < 0.55
        assert report["gathered"] and all(3 in shape for shape in report["gathered"])
    assert [report["weights"] for report in reports(two, "ddp")] == [1, 1]


@pytest.mark.parametrize("name", ["ddp", "fsdp_pretraining"])
@pytest.mark.parametrize("step", [2, 6])
def test_a_checkpoint_of_two_processes_resumes_on_one(tmp_path, two, recipes, alone, name, step):
    checkpoint = two / name / f"checkpoint-{step}"
    run = train(tmp_path, **recipes["pretraining"], resume_from_checkpoint=checkpoint)
    assert_alike(run, alone["pretraining"], tolerance=5e-6)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_signal_to_one_rank_stops_both_and_the_resume_is_exact(two, kind):
    assert [report["status"] for report in reports(two, f"{kind}_stopped")] == [143, 143]
    assert len(losses(two / f"{kind}_stopped")) == 5
    assert_identical(two / f"{kind}_resumed", two / f"{kind}_noisy")


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_both_ranks_drop_the_step_under_way_and_the_resume_is_exact(two, kind):
    assert [report["status"] for report in reports(two, f"{kind}_cut")] == [143, 143]
    assert len(losses(two / f"{kind}_cut")) == 7
    assert_identical(two / f"{kind}_cut_resumed", two / f"{kind}_noisy")


def test_bad_input_that_only_the_main_rank_sees_ends_every_rank(two):
    assert [report["status"] for report in reports(two, "bad_input")] == [2, 2]


def test_three_uneven_shards_equal_one_process_and_pass_over_damage(two, recipes, alone):
    damaged = shutil.copytree(two / "ddp", two / "two_to_three")
    (damaged / "checkpoint-12" / "optimizer.safetensors").write_bytes(b"")
    pretraining = recipes["pretraining"] | FSDP
    jobs = [
        ("three", pretraining),
        ("two_to_three", pretraining | {"resume_from_checkpoint": "auto"}),
    ]
    done = launch(two, 3, [*jobs, ("three_rank_2", recipes["untied"] | FSDP | {"lora_r": 2})])
    assert done.returncode == 0 and "Skipping it" in done.stderr, done.stderr
    assert all(report["weights"] < 0.36 for report in reports(two, "three"))
    for name, _ in jobs:
        assert_alike(two / name, alone["pretraining"], tolerance=5e-6)
    # At rank 2, the third process holds no row of A at all.
    assert_alike(two / "three_rank_2", train(two / "rank_2", **recipes["untied"], lora_r=2))


def test_other_methods_on_two_processes_equal_one(tmp_path, fine_tuning):
    sharded = [
        {"use_dora": True, "lora_init": "pissa", "ema_decay": 0.5},
        {"lora_init": "lora_ga", "use_rslora": True, "lora_plus_ratio": 2},
        {"method": "lora", "lora_init": "olora", "rank_pattern": "q_proj=1"},
        {"optim": "sgd", "learning_rate": 0.1},
        {"method": "llamapro"},
        {"method": "full", "freeze_layers": 0.5, "ema_decay": 0.5},
    ]
    replicated = [{"method": "adalora"}, {"method": "vera"}, {"method": "galore", "galore_rank": 4}]
    cases = [options | FSDP for options in sharded] + replicated + sharded[:2]
    jobs = [
        (str(n), fine_tuning | UNEVEN | {"save_steps": 4} | case) for n, case in enumerate(cases)
    ]
    resume = {"resume_from_checkpoint": tmp_path / "0" / "checkpoint-4"}
    done = launch(tmp_path, 2, [*jobs, ("resumed", jobs[0][1] | resume)])
    assert done.returncode == 0, done.stderr
    assert_identical(tmp_path / "resumed", tmp_path / "0")
    for name, options in jobs:
        alone = train(tmp_path / f"alone_{name}", **options)
        assert_alike(tmp_path / name, alone)
        averages = [
            [row["ema_loss"] for row in rows(run, "ema_loss")] for run in (tmp_path / name, alone)
        ]
        assert averages[0] == pytest.approx(averages[1], abs=2e-5)


def test_when_a_rank_is_killed_the_job_ends_and_can_resume(tmp_path, pretraining):
    options = pretraining | FSDP | {"save_steps": 2, "resume_from_checkpoint": "auto"}
    options |= UNEVEN
    killed = launch(tmp_path, 2, [("run", options)], run={"signal_at": 6, "signal": signal.SIGKILL})
    assert killed.returncode != 0
    done = launch(tmp_path, 2, [("run", options), ("straight", options)])
    assert "after step 4" in done.stdout
    assert_identical(tmp_path / "run", tmp_path / "straight")
