import json
import math

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tiny import (
    SHAPES,
    VOCAB,
    assert_alike,
    assert_identical,
    eval_losses,
    load,
    logits,
    losses,
    rows,
    save_base,
    tiny_model,
    train,
    weights,
    write_corpus,
)
from transformers import AutoTokenizer

from relora.formats.base_files import BaseFiles
from relora.formats.transformers_model import build_empty_model, random_model
from relora.run.checkpoint.write_weights import write_random_model


def compute_eval_loss(model, tokenizer, path):
    """By transformers' own loss, one unpadded document at a time."""
    total = count = 0
    for line in path.read_text().splitlines():
        ids = [*tokenizer(json.loads(line)["text"]).input_ids, tokenizer.eos_token_id]
        ids = torch.tensor([ids])
        total += model(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1)
        count += ids.numel() - 1
    return total / count


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("start", ["model_name_or_path", "model_config"])
def test_final_reproduces_the_last_evaluation_after_ending_mid_cycle(tmp_path, corpus, kind, start):
    base = save_base(tmp_path / "base", corpus, tiny_model(kind))
    held_out = write_corpus(tmp_path / "held_out.jsonl", seed=1, documents=7)
    data = {"dataset": corpus, "eval_dataset": held_out, "packing": False, "max_length": 64}
    warm_start = 2 if start == "model_config" else 0
    run = train(tmp_path / "run", **data, **{start: base}, warm_start_steps=warm_start)

    first, last = eval_losses(run)
    assert last < first
    final, tokenizer = load(run / "final"), AutoTokenizer.from_pretrained(run / "final")
    assert compute_eval_loss(final, tokenizer, held_out) == pytest.approx(last, abs=1e-5)
    saved = [load_file(folder / "model.safetensors").keys() for folder in (base, run / "final")]
    assert saved[0] == saved[1]
    if start == "model_name_or_path":
        adapted = PeftModel.from_pretrained(load(base), run / "adapter")
        torch.testing.assert_close(logits(adapted), logits(final), rtol=0, atol=1e-5)


def test_metrics_follow_the_schedule(tmp_path, pretraining, capsys):
    settings = {"lr_scheduler_type": "constant", "lora_learning_rate": 0.01, "eval_steps": 5}
    (tmp_path / "other.txt").write_text("So that no training row loses a held-out record.")
    run = train(tmp_path, **pretraining, **settings, eval_dataset=tmp_path / "other.txt")
    logged = rows(run)
    assert [row["step"] for row in logged] == list(range(1, 13))
    cycle = [1e-5, 0.01, 0.01]
    assert [row["lr"] for row in logged] == pytest.approx([0.0025, 0.005, *cycle * 3, 1e-5])
    assert [row["restarts"] for row in logged] == [0] * 4 + [1] * 3 + [2] * 3 + [3] * 2
    assert [row["tokens"] for row in logged] == [4 * 24 * step for step in range(1, 13)]
    evaluations = rows(run, "eval_loss")
    assert [row["step"] for row in evaluations] == [0, 5, 10, 12]
    assert evaluations[-1]["eval_perplexity"] == math.exp(evaluations[-1]["eval_loss"])
    shown = capsys.readouterr()
    assert "after steps 5, 8, 11" in shown.out and "trainable of" in shown.out
    assert "tokens/s" in shown.out and "\r" not in shown.out + shown.err


def test_accumulation_equals_one_large_batch(tmp_path, pretraining):
    settings = pretraining | {"total_batch_size": 7, "packing": False}
    at_once = train(tmp_path / "once", **settings, per_device_train_batch_size=7)
    in_parts = train(tmp_path / "parts", **settings, per_device_train_batch_size=2)
    assert_alike(at_once, in_parts)
    norms = [[row["grad_norm"] for row in rows(run)] for run in (at_once, in_parts)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


def test_activation_checkpointing_changes_nothing_behind_frozen_embeddings(tmp_path, fine_tuning):
    settings = fine_tuning | {"lora_dropout": 0.2}
    recomputed = train(tmp_path / "recomputed", **settings, gradient_checkpointing=True)
    assert_identical(recomputed, train(tmp_path / "stored", **settings))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_autocast_follows_float32(tmp_path, pretraining, precision):
    exact = losses(train(tmp_path / "exact", **pretraining))
    mixed = losses(train(tmp_path / "mixed", **pretraining, mixed_precision=precision))
    assert mixed != exact and mixed == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize(
    "change",
    [
        {"optimizer_reset": "none"},
        {"optimizer_reset": "zero"},
        {"optimizer_reset": "random"},
        {"relora_warmup_steps": 0},
        {"relora_anneal_steps": 1},
        {"method": "lora"},
        {"lora_dropout": 0.1},
        {"max_grad_norm": 0},
        {"weight_decay": 0.5},
        {"seed": 1},
    ],
    ids=str,
)
def test_each_ingredient_can_be_changed_alone(tmp_path, pretraining, reference, change):
    assert losses(train(tmp_path, **pretraining, **change))[-1] != losses(reference)[-1]


@pytest.fixture(scope="module")
def reference(tmp_path_factory, pretraining):
    return train(tmp_path_factory.mktemp("reference"), **pretraining)


@pytest.mark.parametrize("method", ["relora", "lora", "full"])
def test_a_shared_warm_start_equals_ones_own(tmp_path, pretraining, reference, method):
    shared = train(tmp_path / "shared", **pretraining, method=method, warm_start_from=reference)
    alone = pretraining | ({"warm_start_steps": 0} if method == "full" else {})
    assert_identical(shared, train(tmp_path / "alone", **alone, method=method))


def test_a_warm_start_of_another_length_or_model_is_refused(
    tmp_path, pretraining, reference, refused
):
    settings = pretraining | {"warm_start_from": reference}
    assert "ended at step 2" in refused(tmp_path / "run", **settings | {"warm_start_steps": 3})
    tiny_model(num_hidden_layers=1).config.save_pretrained(tmp_path / "other")
    other = {"model_config": tmp_path / "other"}
    assert "another model" in refused(tmp_path / "run", **settings | other)


def test_pretraining_trains_everything_and_fine_tuning_only_the_targets(
    tmp_path, base, fine_tuning, reference
):
    warm = weights(reference / "warm_start")
    assert changed(warm, weights(reference / "final")) == warm.keys()
    tuned = weights(train(tmp_path, **fine_tuning) / "final")
    assert changed(weights(base), tuned) == {name for name in tuned if "_proj" in name}


def test_epochs_set_the_length(tmp_path, fine_tuning):
    held_out = write_corpus(tmp_path / "held_out.jsonl", documents=3)
    data = {"packing": False, "eval_dataset": held_out, "total_batch_size": 64}
    run = train(tmp_path / "run", **fine_tuning, **data, max_steps=None, num_train_epochs=1.5)
    assert len(losses(run)) == math.ceil(1.5 * 150 / 64)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_uniform_logits_evaluate_to_the_log_of_the_vocabulary(tmp_path, corpus, batch_size):
    model = tiny_model()
    model.lm_head.weight.data.zero_()
    base = save_base(tmp_path / "base", corpus, model)
    settings = {"model_name_or_path": base, "per_device_train_batch_size": batch_size}
    run = train(tmp_path / "run", **settings, eval_dataset=corpus, packing=False, eval_only=True)
    assert eval_losses(run) == pytest.approx([math.log(VOCAB)], abs=1e-6)


@pytest.mark.parametrize("part", ["final", "checkpoint-12", "."])
def test_eval_only_gives_the_runs_own_figure(tmp_path, corpus, reference, part):
    run = train(tmp_path, model_name_or_path=reference / part, dataset=corpus, eval_only=True)
    assert eval_losses(run) == pytest.approx(eval_losses(reference)[-1:], abs=1e-6)


def test_a_dry_run_needs_no_weights_and_writes_no_run(tmp_path, corpus, capsys):
    base = save_base(tmp_path / "base", corpus, tiny_model())
    (base / "model.safetensors").unlink()
    run = train(tmp_path / "run", model_name_or_path=base, dataset=corpus, dry_run=True)
    shown = capsys.readouterr().out
    assert "after steps 3, 6" in shown and "«" in shown and "FSDP over 8" in shown
    assert not run.exists()


@pytest.mark.parametrize("kind", SHAPES)
def test_a_random_init_is_the_architectures_own_whole_or_block_by_block(tmp_path, kind):
    stock = tiny_model(kind)
    ours = random_model(build_empty_model(stock.config), seed=3).state_dict()
    for name, tensor in stock.state_dict().items():
        assert ours[name].std().item() == pytest.approx(tensor.std().item(), rel=0.3), name
    write_random_model(build_empty_model(stock.config), BaseFiles(), 3, tmp_path)
    torch.testing.assert_close(weights(tmp_path), ours, rtol=0, atol=0)


def test_full_training_takes_a_warm_start_of_another_optimizer(tmp_path, pretraining, reference):
    run = train(tmp_path, **pretraining, method="full", optim="muon", warm_start_from=reference)
    assert losses(run)[:3] == pytest.approx(losses(reference)[:3]) and len(losses(run)) == 12


def test_another_methods_checkpoint_is_no_warm_start(tmp_path, pretraining, refused):
    cold = pretraining | {"warm_start_steps": 0}
    galore = train(tmp_path / "galore", **cold, method="galore", save_steps=2)
    assert "no fully trained" in refused(tmp_path / "run", **pretraining, warm_start_from=galore)


def test_a_cycle_of_one_step_has_no_default_dip(tmp_path, fine_tuning):
    run = train(tmp_path, **fine_tuning, relora_steps=1, relora_warmup_steps=None)
    assert min(row["lr"] for row in rows(run)) > 5e-4


def test_a_cycle_that_sets_the_baselines_warm_up_cannot_change(tmp_path, pretraining, refused):
    settings = pretraining | {"method": "lora", "resume_from_checkpoint": "auto"}
    train(tmp_path, **settings, relora_steps=10)
    assert "--relora_steps was 10" in refused(tmp_path, **settings, relora_steps=50)
