import hashlib
import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tiny import (
    assert_alike,
    assert_identical,
    eval_losses,
    load,
    logits,
    losses,
    rows,
    save_base,
    snapshot,
    tiny_model,
    train,
    write_corpus,
)

EVERY_STEP = {"lora_dropout": 0.1, "save_steps": 1, "eval_steps": 4}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory, pretraining):
    return train(tmp_path_factory.mktemp("pretrained"), **pretraining, **EVERY_STEP)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, fine_tuning):
    return train(tmp_path_factory.mktemp("tuned"), **fine_tuning, **EVERY_STEP)


def interrupted_at(step, run, folder):
    """The run's folder, moved, with one checkpoint left and metrics that go on past it."""
    shutil.copytree(run / f"checkpoint-{step}", folder / f"checkpoint-{step}")
    for name in ("config.yaml", "metrics.jsonl"):
        shutil.copy(run / name, folder)
    return folder


def checkpoints(run):
    return sorted(int(path.name.partition("-")[2]) for path in run.glob("checkpoint-*"))


@pytest.mark.parametrize("step", [1, 2, 3, 4, 5, 6, 11, 12])
def test_pretraining_resumes_bit_for_bit(tmp_path, pretraining, pretrained, step):
    run = interrupted_at(step, pretrained, tmp_path)
    train(run, **pretraining, **EVERY_STEP, resume_from_checkpoint="auto")
    assert_identical(run, pretrained)


@pytest.mark.parametrize("step", [2, 3, 4, 6])
def test_fine_tuning_resumes_bit_for_bit(tmp_path, fine_tuning, tuned, step):
    run = interrupted_at(step, tuned, tmp_path)
    train(run, **fine_tuning, **EVERY_STEP, resume_from_checkpoint="auto")
    assert_identical(run, tuned)
    name = "adapter/adapter_model.safetensors"
    assert (run / name).read_bytes() == (tuned / name).read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        {"method": "full"},
        {"method": "lora", "warm_start_steps": 2},
        {"mixed_precision": "fp16"},
        {"optimizer_reset": "random", "modules_to_save": ["all-norm", "lm_head"]},
    ],
    ids=str,
)
def test_other_runs_resume_bit_for_bit(tmp_path, fine_tuning, options):
    settings = fine_tuning | options | {"save_steps": 4}
    run = train(tmp_path / "run", **settings)
    again = train(tmp_path / "again", **settings, resume_from_checkpoint=run / "checkpoint-4")
    assert_identical(run, again)


def test_a_fine_tuning_checkpoint_holds_adapters_and_loads_in_peft(base, tuned):
    model = tiny_model()
    per_cycle = sum(3 * sum(p.shape) for name, p in model.named_parameters() if "_proj" in name)
    tensors = list((tuned / "checkpoint-7").rglob("*.safetensors"))
    headers = sum(8 + int.from_bytes(path.read_bytes()[:8], "little") for path in tensors)
    three_cycles_two_moments, step_counters = 4 * per_cycle * (3 + 2), 4 * 28
    size = sum(path.stat().st_size for path in tensors) - headers
    assert size == three_cycles_two_moments + step_counters
    adapted = PeftModel.from_pretrained(load(base), tuned / "checkpoint-7")
    torch.testing.assert_close(logits(adapted), logits(load(tuned / "final")), rtol=0, atol=1e-5)


def test_a_moved_base_is_accepted_and_a_changed_one_refused(tmp_path, corpus, refused):
    base = save_base(tmp_path / "base", corpus, tiny_model())
    settings = {"dataset": corpus, "save_steps": 4}
    run = train(tmp_path / "run", model_name_or_path=base, **settings)
    moved = base.rename(tmp_path / "moved")
    settings |= {"model_name_or_path": moved, "resume_from_checkpoint": run / "checkpoint-4"}
    again = train(tmp_path / "again", **settings)
    assert_identical(run, again)

    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data[7, 7] += 1e-3
    model.save_pretrained(moved)
    assert "is not the base model" in refused(tmp_path / "third", **settings)
    assert "is not the base model" in refused(
        again, **settings | {"resume_from_checkpoint": "auto"}
    )


def test_changes_to_the_run_are_refused_and_listed(tmp_path, fine_tuning, tuned, refused):
    run = interrupted_at(4, tuned, tmp_path / "run")
    before = snapshot(run)
    settings = fine_tuning | EVERY_STEP | {"resume_from_checkpoint": "auto"}
    message = refused(run, **settings, weight_decay=0.1, seed=1, lora_r=4, max_length=16)
    for part in ("--weight_decay was 0.0, now 0.1", "--seed was 42", "--lora_r was 3"):
        assert part in message
    assert "--max_length was 24, now 16" in message
    other = write_corpus(tmp_path / "other.jsonl", seed=9)
    assert "the data's tokens" in refused(run, **settings | {"dataset": other})
    assert {path: data for path, data in snapshot(run).items() if path.name != ".lock"} == before


def test_harmless_changes_are_allowed(tmp_path, fine_tuning, corpus):
    run = train(tmp_path / "run", **fine_tuning, save_steps=4)
    changes = {"dataset": shutil.copy(corpus, tmp_path / "copy.jsonl"), "total_batch_size": None}
    changes |= {"per_device_train_batch_size": 3, "gradient_checkpointing": True}
    resumed = fine_tuning | changes | {"resume_from_checkpoint": run / "checkpoint-4"}
    assert_alike(run, train(tmp_path / "again", **resumed))


@pytest.mark.parametrize("first_length", [5, 6])
def test_a_finished_run_can_grow_even_from_the_end_of_a_cycle(
    tmp_path, fine_tuning, capsys, first_length
):
    settings = fine_tuning | {"lr_scheduler_type": "constant", "resume_from_checkpoint": "auto"}
    run = train(tmp_path / "run", **settings, max_steps=first_length)
    train(run, **settings, max_steps=10)
    assert f"schedule changes after step {first_length}: --max_steps" in capsys.readouterr().err
    straight = train(tmp_path / "straight", **settings, max_steps=10)
    assert losses(run) == losses(straight) and rows(run)[-1]["restarts"] == 3


def test_going_back_sets_the_later_work_aside(tmp_path, fine_tuning, tuned):
    run = shutil.copytree(tuned, tmp_path / "run")
    settings = fine_tuning | EVERY_STEP | {"save_steps": 0}
    train(run, **settings, resume_from_checkpoint=run / "checkpoint-4")
    assert_identical(run, tuned)
    assert_identical(run / "superseded-1", tuned)
    assert (checkpoints(run), checkpoints(run / "superseded-1")) == ([1, 2, 3, 4, 7], [5, 6, 7])


def test_auto_restarts_its_own_attempt_but_no_other(tmp_path, fine_tuning, tuned, refused):
    shutil.rmtree(interrupted_at(1, tuned, tmp_path) / "checkpoint-1")
    settings = fine_tuning | EVERY_STEP | {"resume_from_checkpoint": "auto"}
    assert "holds another run: --seed was 42" in refused(tmp_path, **settings, seed=1)
    assert_identical(train(tmp_path, **settings), tuned)


def test_retention_counts_what_is_on_disk(tmp_path, pretraining, pretrained):
    run = shutil.copytree(pretrained, tmp_path / "run")
    settings = pretraining | EVERY_STEP | {"max_steps": 13, "resume_from_checkpoint": "auto"}
    assert checkpoints(train(run, **settings, save_total_limit=3)) == [11, 12, 13]
    assert (run / "warm_start").is_dir()


def test_the_best_checkpoint_can_be_kept(tmp_path, fine_tuning):
    unrelated = tmp_path / "unrelated.txt"
    unrelated.write_text("0123456789#%&" * 9)
    settings = {"save_steps": 2, "save_total_limit": 1, "keep_best_checkpoint": True}
    run = train(tmp_path / "run", **fine_tuning, **settings, eval_dataset=unrelated, method="full")
    best = min(rows(run, "eval_loss")[1:], key=lambda row: row["eval_loss"])["step"]
    assert best != 7 and checkpoints(run) == [best, 7]


@pytest.mark.parametrize("source", ["tuned", "pretrained"])
@pytest.mark.parametrize("method", ["relora", "full"])
def test_a_new_run_starts_from_a_checkpoints_weights(tmp_path, corpus, request, source, method):
    earlier = request.getfixturevalue(source)
    start = {"model_name_or_path": earlier / "checkpoint-4", "dataset": corpus}
    run = train(tmp_path, **start, method=method)
    assert rows(run)[0]["step"] == 1
    assert eval_losses(run)[0] == pytest.approx(eval_losses(earlier)[1], abs=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_new_run_continues_a_peft_adapter_for_the_original_base(tmp_path, base, corpus, dtype):
    lora = {"r": 5, "lora_alpha": 3, "use_rslora": True, "init_lora_weights": False}
    lora |= {"target_modules": ["q_proj", "up_proj"], "modules_to_save": ["lm_head"]}
    first = get_peft_model(load(base), LoraConfig(**lora))
    first.base_model.model.lm_head.modules_to_save["default"].weight.data *= 1.5
    first.save_pretrained(tmp_path / "first")
    settings = {"model_name_or_path": tmp_path / "first", "dataset": corpus, "dtype": dtype}
    settings |= {"target_modules": ["q_proj", "v_proj"], "save_steps": 4}

    idle = train(tmp_path / "idle", **settings, learning_rate=0)
    torch.testing.assert_close(logits(load(idle / "final")), logits(first), rtol=0, atol=1e-5)
    run = train(tmp_path / "run", **settings)
    adapted = PeftModel.from_pretrained(load(base), run / "adapter")
    torch.testing.assert_close(logits(adapted), logits(load(run / "final")), rtol=0, atol=1e-5)
    shutil.rmtree(tmp_path / "first")
    again = train(tmp_path / "again", **settings, resume_from_checkpoint=run / "checkpoint-4")
    assert_identical(run, again)


def test_a_checkpoint_from_a_later_release_is_refused(tmp_path, fine_tuning, tuned, refused):
    manifest = interrupted_at(4, tuned, tmp_path) / "checkpoint-4" / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    assert "Upgrade" in refused(tmp_path, **fine_tuning, resume_from_checkpoint="auto")


def test_a_run_outlives_the_dense_checkpoint_that_it_started_from(tmp_path, corpus, pretrained):
    parent = shutil.copytree(pretrained, tmp_path / "parent")
    settings = {"model_name_or_path": parent, "dataset": corpus, "dtype": "bfloat16"}
    run = train(tmp_path / "run", **settings, save_steps=4)
    shutil.rmtree(parent)
    again = train(tmp_path / "again", **settings, resume_from_checkpoint=run / "checkpoint-4")
    assert_identical(run, again)


def test_a_checkpoint_is_hashed_as_it_is_written(tmp_path, pretraining, monkeypatch):
    read_back, real = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda f, n: read_back.append(f.name) or real(f, n))
    checkpoint = train(tmp_path, **pretraining) / "checkpoint-12"
    assert read_back and not [name for name in read_back if str(name).endswith(".safetensors")]
    digest = hashlib.sha256((checkpoint / "optimizer.safetensors").read_bytes()).hexdigest()
    assert digest in (checkpoint / "checkpoint.json").read_text()
