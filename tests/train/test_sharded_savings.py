"""Under FSDP: quantized bases, and the optimizers that need whole tensors."""

import pytest
from launching import FSDP, UNEVEN, launch, needs_recent_fsdp, reports
from tiny import assert_alike, assert_identical, losses, save_base, tiny_model, train

pytestmark = pytest.mark.slow

OPTIMIZERS = ["muon", "stateless", "8bit"]
NF4, *QUANTIZED = (
    pytest.param(name, marks=needs_recent_fsdp) for name in ("nf4", "nf4_warm", "int8", "experts")
)
PAST_THE_BOUND = {"relora_steps": 2, "max_steps": 15, "save_steps": 13}  # of the frozen factors


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded_savings")


@pytest.fixture(scope="module")
def recipes(folder, pretraining, fine_tuning, corpus):
    """Each has three restarts. A trained embedding is large enough for 8-bit state."""
    common = UNEVEN | {"save_steps": 6, "max_steps": 12}
    nf4 = {"quantize": "nf4", "double_quantization": True}
    moe = save_base(folder / "moe", corpus, tiny_model("mixtral"))
    experts = {"model_name_or_path": moe, "dataset": corpus, "target_modules": "all-experts"}
    recipes = {
        "muon": pretraining | {"optim": "muon", "restart_init": "orthogonal"},
        "stateless": pretraining | {"optim": "stateless"},
        "8bit": pretraining | {"optim": "adamw_8bit"},
        "nf4": fine_tuning | nf4 | {"gradient_checkpointing": True, "optim": "paged_adamw_8bit"},
        "nf4_warm": pretraining | nf4 | {"ema_decay": 0.5},
        "int8": fine_tuning | {"quantize": "int8", "use_dora": True},
        "experts": experts | nf4,
    }
    return {name: recipe | common for name, recipe in recipes.items()}


@pytest.fixture(scope="module")
def alone(folder, recipes):
    return {name: train(folder / f"alone_{name}", **recipe) for name, recipe in recipes.items()}


@pytest.fixture(scope="module")
def two(folder, recipes, alone):
    jobs = [(name, recipe | FSDP) for name, recipe in recipes.items()]
    for name in (*OPTIMIZERS, "nf4"):
        for start, run in {"two": folder / name, "one": alone[name]}.items():
            resume = {"resume_from_checkpoint": run / "checkpoint-6"}
            jobs.append((f"{name}_from_{start}", recipes[name] | FSDP | resume))
    jobs.append(("bf16", recipes["nf4"] | FSDP | {"mixed_precision": "bf16", "dtype": "bfloat16"}))
    for name in ("experts", "nf4"):
        long = recipes[name] | FSDP | PAST_THE_BOUND
        resume = {"resume_from_checkpoint": folder / f"{name}_long" / "checkpoint-13"}
        jobs += [(f"{name}_long", long), (f"{name}_long_again", long | resume)]
    done = launch(folder, 2, jobs)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize("name", [*OPTIMIZERS, NF4, *QUANTIZED])
def test_two_processes_equal_one(two, alone, name):
    assert losses(two / name) == pytest.approx(losses(alone[name]), abs=1e-4)


@needs_recent_fsdp
def test_codes_pass_through_a_block_that_is_gathered_in_bf16(two, alone):
    assert losses(two / "bf16") == pytest.approx(losses(alone["nf4"]), abs=0.03)


@needs_recent_fsdp
def test_a_quantized_run_exports_the_model_of_one_process(two, alone):
    assert_alike(two / "nf4", alone["nf4"])


@pytest.mark.parametrize("name", [*OPTIMIZERS, NF4])
def test_a_checkpoint_resumes_on_any_number_of_processes(tmp_path, two, recipes, alone, name):
    assert_identical(two / f"{name}_from_two", two / name)
    on_one = train(tmp_path, **recipes[name], resume_from_checkpoint=two / name / "checkpoint-6")
    for run in (on_one, two / f"{name}_from_one"):
        assert losses(run) == pytest.approx(losses(alone[name]), abs=1e-4)


@needs_recent_fsdp
@pytest.mark.parametrize("name", ["experts", "nf4"])
def test_sharded_frozen_factors_are_fitted_as_on_one_process(tmp_path, two, recipes, name):
    assert_identical(two / f"{name}_long_again", two / f"{name}_long")
    on_one = train(tmp_path, **recipes[name] | PAST_THE_BOUND)
    assert losses(two / f"{name}_long") == pytest.approx(losses(on_one), abs=1e-3)


@needs_recent_fsdp
def test_each_rank_holds_half_of_the_codes_and_its_own_part_of_the_state(two):
    first, second = reports(two, "nf4")
    assert 0.45 < first["codes"] < 0.55 and 0.45 < second["codes"] < 0.55
    assert first["parameters_with_state"] == second["parameters_with_state"] == 14  # of 28
