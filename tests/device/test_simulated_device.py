"""What a GPU would meet, as far as it can be counted on a simulated one."""

import json
import random
import sys
from pathlib import Path

import pytest
import yaml
from tiny import (
    ROOT,
    arguments,
    eval_losses,
    losses,
    run_process,
    save_base,
    tiny_model,
    train,
)

pytestmark = pytest.mark.slow

CONFIGURATIONS = {
    "default": {},
    "float32": {"mixed_precision": "no"},
    "fp16": {"mixed_precision": "fp16"},
    "nf4": {"quantize": "nf4"},
    "int8": {"quantize": "int8", "merge_on_cpu": True},
    "dropout": {"lora_dropout": 0.1, "gradient_checkpointing": True},
    "warm_start": {"warm_start_steps": 2},
    "muon": {"optim": "muon", "restart_init": "orthogonal"},
    "dora": {"use_dora": True, "restart_init": "gradient"},
    "average": {"ema_decay": 0.99},
    "full": {"method": "full"},
    "stateless": {"method": "full", "optim": "stateless"},
    "galore": {"method": "galore", "galore_rank": 4},
    "packed": {"packing": True},
}
WIDE = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1}
WIDE_WEIGHTS = 3 * 512 * 1024 + 3 * 512 * 512


def write_rows(path, count, longest):
    rng = random.Random(0)
    rows = ([rng.randrange(9)] * rng.randint(2, longest) for _ in range(count))
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory, base, corpus, fine_tuning):
    folder = tmp_path_factory.mktemp("simulated")
    short = {"dataset": write_rows(folder / "short.jsonl", 200, 9)}
    jobs = {}
    for name, options in CONFIGURATIONS.items():
        jobs[name] = fine_tuning | options | {"save_steps": 4} | (short if name == "packed" else {})
        checkpoint = folder / name / "checkpoint-4"
        jobs[f"{name}_resumed"] = jobs[name] | {"resume_from_checkpoint": checkpoint}
    begun = train(folder / "on_cpu", **fine_tuning, save_steps=4) / "checkpoint-4"
    jobs["from_cpu"] = fine_tuning | {"resume_from_checkpoint": begun}
    wide = save_base(folder / "wide_base", corpus, tiny_model(**WIDE).bfloat16())
    jobs["wide"] = fine_tuning | {"model_name_or_path": wide, "lora_r": 4, "total_batch_size": 1}
    jobs["wide_nf4"] = jobs["wide"] | {"quantize": "nf4", "max_steps": 2, "relora_steps": 1}
    jobs["uneven"] = fine_tuning | {"dataset": write_rows(folder / "uneven.jsonl", 40, 256)}
    jobs["uneven"] |= {"max_length": 256, "max_steps": 30, "total_batch_size": 1}
    listed = [arguments(output_dir=folder / name, **options) for name, options in jobs.items()]
    (folder / "jobs.json").write_text(json.dumps(listed))
    done = run_process([sys.executable, Path(__file__).with_name("jobs.py"), folder / "jobs.json"])
    assert done.returncode == 0, done.stderr
    return folder


def report(folder, name):
    found = json.loads((folder / f"{name}.json").read_text())
    assert not found["error"], found["error"]
    return found


def own_waits(counts):
    inside = (str(ROOT / "relora"), str(ROOT / "train_relora.py"))
    own = {place: count for place, count in counts["waits"].items() if place.startswith(inside)}
    return {place.rpartition(":")[2]: count for place, count in own.items()}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_a_run_learns_and_resumes(folder, name):
    for job in (name, f"{name}_resumed"):
        assert "1 sim process" in report(folder, job)["printed"]
    assert eval_losses(folder / name)[-1] < eval_losses(folder / name)[0]
    assert losses(folder / f"{name}_resumed") == losses(folder / name)


@pytest.mark.parametrize(
    ("name", "said", "precision"),
    [
        ("default", "frozen weights in bfloat16, autocast bf16", "bf16"),
        ("float32", "frozen weights in float32, autocast no", "no"),
        ("from_cpu", "frozen weights in float32, autocast no", "no"),
    ],
)
def test_bf16_is_the_default_unless_a_flag_or_a_checkpoint_says_otherwise(
    folder, name, said, precision
):
    assert said in report(folder, name)["printed"]
    options = yaml.safe_load((folder / name / "config.yaml").read_text())
    assert options["mixed_precision"] == precision


def test_the_device_computes_what_the_cpu_does(folder):
    for name in ("float32", "from_cpu"):
        assert losses(folder / name) == pytest.approx(losses(folder / "on_cpu"), abs=1e-5)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_our_code_waits_for_the_device_once_a_step(folder, name):
    assert own_waits(report(folder, name)["steps"][4]) == {"sum_over_ranks": 1}


def test_a_restart_sends_the_base_as_it_is_stored_and_adds_on_the_device(folder):
    restarts = report(folder, "wide")["restarts"]
    assert len(restarts) == 2
    for restart in restarts:
        assert 2 <= restart["blocking_bytes"] / WIDE_WEIGHTS <= 2.8
        on_host = sum(count for key, count in restart["made"].items() if key.startswith("cpu"))
        assert on_host < 0.2 * WIDE_WEIGHTS <= restart["made"]["sim addmm_ torch.float32"]


def test_nf4_is_decoded_straight_into_the_compute_type(folder):
    made = report(folder, "wide_nf4")["steps"][1]["made"]
    decoded = {key: count for key, count in made.items() if "dequantize" in key}
    assert decoded.keys() == {"sim dequantize_4bit torch.bfloat16"}
    assert made["sim _to_copy torch.bfloat16"] < 0.5 * WIDE_WEIGHTS < sum(decoded.values())


def test_a_run_meets_few_shapes(folder):
    assert {width for _, width in report(folder, "uneven")["shapes"]} == {64, 128, 192, 256}
