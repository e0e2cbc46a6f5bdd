import json
import runpy
import sys

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tiny import (
    ROOT,
    arguments,
    assert_identical,
    eval_losses,
    load,
    logits,
    losses,
    rows,
    save_base,
    tiny_model,
    train,
)
from transformers import AutoModelForSequenceClassification

import train_relora
from relora.analysis.history import read_runs
from relora.schedule import Schedule

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LAYER = "model.layers.1.mlp.up_proj"


def example(name, run_name="example"):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name=run_name)


def rank(adapter):
    return json.loads((adapter / "adapter_config.json").read_text())["r"]


@pytest.fixture
def fork(monkeypatch, fine_tuning):
    """Run an example that edits the script, and undo its edit afterwards."""
    for name in ("compute_losses", "should_restart", "restart_adapters"):
        monkeypatch.setattr(train_relora, name, getattr(train_relora, name))
    monkeypatch.setattr(Schedule, "restart_steps", Schedule.restart_steps)

    def run(name, folder, **options):
        monkeypatch.setattr(
            sys, "argv", [name, *arguments(output_dir=folder, **fine_tuning | options)]
        )
        example(name, "__main__")
        return folder

    return run


def assert_resumes(fork, name, run, **options):
    resumed = fork(
        name, run.with_name("resumed"), resume_from_checkpoint=run / "checkpoint-4", **options
    )
    assert_identical(resumed, run)


def test_plain_loop(tmp_path):
    script = example("plain_loop")
    model, network = script["main"](str(tmp_path)), script["network"]
    images = torch.randn(64, 3, 6, 6)
    found, wanted = PeftModel.from_pretrained(network(0), tmp_path)(images), network(1)(images)
    torch.testing.assert_close(found, model(images))
    assert (found - wanted).norm() < 0.8 * (network(0)(images) - wanted).norm()
    assert rank(tmp_path) == 8


def test_trainer_classifier(tmp_path, base, corpus):
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    labelled = (json.dumps({"text": text, "label": int("fox" in text)}) for text in texts)
    (tmp_path / "data.jsonl").write_text("\n".join(labelled))
    trainer = example("trainer_classifier")["main"](
        str(base), str(tmp_path / "data.jsonl"), str(tmp_path)
    )
    plain = AutoModelForSequenceClassification.from_pretrained(base, pad_token_id=0)
    torch.testing.assert_close(
        logits(PeftModel.from_pretrained(plain, tmp_path)), logits(trainer.model)
    )
    assert rank(tmp_path) == 12


def test_trl_sft(tmp_path, base, corpus):
    trainer = example("trl_sft")["main"](str(base), str(corpus), str(tmp_path))
    loaded = PeftModel.from_pretrained(load(base), tmp_path)
    torch.testing.assert_close(logits(loaded), logits(trainer.model))
    update = (
        loaded.merge_and_unload().get_submodule(LAYER).weight
        - load(base).get_submodule(LAYER).weight
    )
    assert torch.linalg.matrix_rank(update, rtol=1e-4) == 12


def test_trl_dpo_moves_a_finished_run_towards_the_chosen_answers(tmp_path, fine_tuning):
    final = train(tmp_path / "run", **fine_tuning) / "final"
    pair = {"prompt": "the red fox", "chosen": " sees water", "rejected": " finds a tree"}
    (tmp_path / "pairs.jsonl").write_text(f"{json.dumps(pair)}\n" * 4)
    paths = map(str, (final, tmp_path / "pairs.jsonl", tmp_path / "dpo"))
    trainer = example("trl_dpo")["main"](*paths)
    history = trainer.state.log_history
    assert [row["step"] for row in history if "restart" in row] == [10, 20]
    margins = [row["rewards/margins"] for row in history if "rewards/margins" in row]
    assert 0 < margins[0] < margins[1] < margins[-1]  # a restart leaves the reference as it was
    loaded = PeftModel.from_pretrained(load(final), tmp_path / "dpo")
    torch.testing.assert_close(logits(loaded), logits(trainer.model))


def test_z_loss_is_trained_and_logged_apart_and_not_evaluated(tmp_path, fine_tuning, fork):
    plain, run = train(tmp_path / "plain", **fine_tuning), fork("z_loss", tmp_path / "run")
    assert rows(run)[0]["z_loss"] == pytest.approx(1e-2 * losses(run)[0] ** 2, rel=0.05)
    assert losses(run)[0] == pytest.approx(losses(plain)[0], abs=1e-5)
    assert eval_losses(run)[0] == eval_losses(plain)[0]
    assert rows(run)[0]["grad_norm"] != pytest.approx(rows(plain)[0]["grad_norm"], rel=1e-4)


def test_z_loss_keeps_the_experts_balanced(tmp_path, corpus, fork):
    base = save_base(tmp_path / "base", corpus, tiny_model("mixtral"))
    options = {"model_name_or_path": base, "router_aux_loss_coef": 0.1, "max_steps": 1}
    assert rows(fork("z_loss", tmp_path / "run", **options))[0]["router_loss"] > 0


def test_growing_cycles_move_the_dips_the_marks_and_the_replay(tmp_path, fork):
    options = {"max_steps": 16, "relora_steps": 2, "lr_scheduler_type": "constant"}
    run = fork("growing_cycles", tmp_path / "run", **options, save_steps=4)
    assert [row["step"] - 1 for row in rows(run) if row["lr"] < 1e-4] == [2, 6, 14]
    assert read_runs([run], None)[0].restart_steps == [2, 6, 14]
    assert_resumes(fork, "growing_cycles", run, **options)


def test_a_partial_restart_adds_its_share_of_the_rank(tmp_path, base, fork):
    run = fork("partial_restart", tmp_path / "run", save_steps=1, optimizer_reset="zero")
    assert rank(run / "adapter") == 3 + 2 + 2
    state = load_file(run / "checkpoint-3/optimizer.safetensors")
    assert state[f"{LAYER}.lora_B.default.weight/exp_avg"].any(0).sum() == 1
    adapted = PeftModel.from_pretrained(load(base), run / "adapter")
    torch.testing.assert_close(logits(adapted), logits(load(run / "final")))
    assert_resumes(fork, "partial_restart", run, optimizer_reset="zero")


def test_carried_momentum_is_the_old_gradient_seen_through_the_new_factor(tmp_path, base, fork):
    """At full rank nothing is lost, so B's momentum must be the dense one times the new A."""
    options = {"lora_r": 32, "target_modules": "up_proj", "save_steps": 1, "relora_steps": 1}
    run = fork("carry_adam_state", tmp_path / "run", **options, relora_warmup_steps=0, max_steps=2)
    fork("carry_adam_state", tmp_path / "lora", **options, relora_warmup_steps=0, max_steps=1)

    def dense_momentum(checkpoint):
        adapter = load_file(checkpoint / "adapter_model.safetensors")
        a = adapter[f"base_model.model.{LAYER}.lora_A.weight"]
        for history in checkpoint.glob("dense_history*"):  # beyond full rank, the live A is there
            a = load_file(history)[f"{LAYER}.A"]
        state = load_file(checkpoint / "optimizer.safetensors")
        return state[f"{LAYER}.lora_B.default.weight/exp_avg"] @ torch.linalg.inv(a.T)

    before, after = (dense_momentum(f / "checkpoint-1") for f in (tmp_path / "lora", run))
    assert (after - before).norm() < 1e-2 * before.norm()


def test_restarts_on_a_plateau_resume(tmp_path, fork):
    options = {"max_steps": 14, "relora_steps": 4, "learning_rate": 1e-5, "save_steps": 4}
    run = fork("restart_on_plateau", tmp_path / "run", **options)
    restarts = read_runs([run], None)[0].restart_steps
    assert restarts and restarts != [4, 8, 12]
    assert_resumes(fork, "restart_on_plateau", run, **options)


def test_the_rank_is_halved_at_each_restart(tmp_path, fork):
    run = fork("rank_schedule", tmp_path / "run", lora_r=4, save_steps=4)
    assert rank(run / "adapter") == 4 + 2 + 1
