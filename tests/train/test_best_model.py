"""Exporting the best step, and ending a run that has stopped improving."""

import shutil

import pytest
import torch
from peft import PeftModel
from tiny import eval_losses, load, logits, losses, rows, snapshot, train, weights, write_questions

import merge_lora
import train_relora
from relora.analysis.history import read_runs
from relora.config import Config
from relora.formats.run_folder import numbered_checkpoints
from relora.formats.saved_model import find_model
from relora.run.cli.parse import parse_config
from relora.run.metrics.best import is_out_of_patience, ranked_steps
from relora.util.errors import UserError

AUTO = {"resume_from_checkpoint": "auto"}
BEST = {"load_best_model_at_end": True}


@pytest.fixture
def scripted(monkeypatch):
    """Give each evaluated step the loss, and maybe the accuracy, that the test names."""

    def script(losses, accuracies=None):
        def evaluate(model, plan, accelerator, step, stop):
            evaluation = real(model, plan, accelerator, step, stop)
            evaluation.metrics["eval_loss"] = losses[step]
            if accuracies:
                evaluation.metrics["eval_accuracy"] = accuracies[step]
            return evaluation

        monkeypatch.setattr(train_relora, "evaluate", evaluate)

    real = train_relora.evaluate
    return script


@pytest.fixture(scope="module")
def overfitting(tmp_path_factory, base):
    """Two sentences, learnt by heart. The loss on others falls at first, and then rises."""
    folder = tmp_path_factory.mktemp("overfitting")
    (folder / "few.txt").write_text("the red fox sees a tall tree. the red fox finds a tall tree.")
    (folder / "others.txt").write_text("a tall tree finds the red fox near water every morning.")
    settings = {"model_name_or_path": base, "dataset": folder / "few.txt", "method": "full"}
    settings |= {"eval_dataset": folder / "others.txt", "learning_rate": 0.01, "max_steps": 20}
    return settings | {"eval_steps": 2, "lr_scheduler_type": "constant"}


def merged(run, folder):
    merge_lora.main(["--adapter", str(run), "--output_dir", str(folder)])
    return weights(folder)


def assert_same_weights(first, second, tolerance=0):
    torch.testing.assert_close(first, second, rtol=0, atol=tolerance)


def test_a_run_that_overfits_names_its_best_step_and_can_then_export_it(
    tmp_path, overfitting, capsys
):
    settings = overfitting | {"keep_best_checkpoint": True, "save_steps": 2, "save_total_limit": 1}
    run = train(tmp_path / "run", **settings)
    best = min(rows(run, "eval_loss")[1:], key=lambda row: row["eval_loss"])
    advice = capsys.readouterr().err
    assert f"step {best['step']} had a better held-out loss than the exported step 20" in advice
    assert "--resume_from_checkpoint auto --load_best_model_at_end." in advice

    train(run, **settings, **AUTO, **BEST)
    assert "better held-out loss" not in capsys.readouterr().err and len(losses(run)) == 20
    exported = overfitting | {"model_name_or_path": run / "final", "eval_only": True}
    assert eval_losses(train(tmp_path / "eval", **exported)) == [best["eval_loss"]]
    assert f"steps: {best['step']}\n" in (run / "final/README.md").read_text()
    assert read_runs([run], None)[0].final_perplexity == best["eval_perplexity"]

    train(run, **settings, **AUTO, load_best_model_at_end=False)
    assert_same_weights(weights(run / "final"), weights(run / "checkpoint-20"))


def test_a_best_step_with_no_checkpoint_is_not_promised(tmp_path, overfitting, capsys):
    run = train(tmp_path, **overfitting)
    assert "It has no checkpoint, so train again with --load_best" in capsys.readouterr().err
    train(run, **overfitting, **AUTO, **BEST)
    printed = capsys.readouterr()
    assert "has no checkpoint" in printed.err and "The exports are of step 20" in printed.out


@pytest.mark.parametrize(
    "options",
    [
        {},
        *[
            pytest.param(options, marks=pytest.mark.slow)
            for options in (
                {"quantize": "nf4", "sample_prompt": "fox"},
                {"add_tokens": "zorblax", "ema_decay": 0.5, "sample_prompt": "fox"},
                {"warm_start_steps": 5, "relora_steps": 1, "adapter_rank": 2, "ema_decay": 0.5},
                {"method": "ia3"},
            )
        ],
    ],
    ids=str,
)
def test_every_export_and_the_merge_are_the_best_step(tmp_path, fine_tuning, scripted, options):
    scripted({0: 1, 2: 9, 4: 7, 6: 8, 7: 8})
    settings = fine_tuning | options | {"eval_steps": 2, "lr_scheduler_type": "constant"}
    run = train(tmp_path / "run", **settings, **BEST, save_steps=0, save_total_limit=1)
    assert list(numbered_checkpoints(run)) == [4, 7]
    assert rows(run, "exported_step") == [{"step": 7, "exported_step": 4}]

    plain = train(tmp_path / "plain", **settings, save_steps=4)
    cut = {"resume_from_checkpoint": plain / "checkpoint-4", "max_steps": 4}
    short = train(tmp_path / "short", **settings | cut)
    assert losses(run) == losses(plain)
    assert not torch.equal(logits(load(run / "final")), logits(load(plain / "final")))
    for export in ("final", "adapter", "ema"):
        files = [sorted((folder / export).glob("*.safetensors")) for folder in (run, short)]
        assert [f.read_bytes() for f in files[0]] == [f.read_bytes() for f in files[1]]
    assert_same_weights(merged(run, tmp_path / "merged"), weights(run / "final"), 1e-6)
    if not options:
        adapted = PeftModel.from_pretrained(load(settings["model_name_or_path"]), run / "adapter")
        assert_same_weights(logits(adapted), logits(load(run / "final")), 1e-5)
        shutil.rmtree(run / "checkpoint-4")
        assert find_model(str(run)).base == str(run / "final")


def test_accuracy_can_choose_the_step(tmp_path, base, scripted, refused, capsys):
    scripted({0: 9, 1: 5, 2: 4, 3: 3}, {0: 1.0, 1: 0.5, 2: 0.5, 3: 0.0})
    settings = {"model_name_or_path": base, "dataset": write_questions(tmp_path / "q.jsonl")}
    settings |= {"max_length": 64, "max_steps": 3, "eval_steps": 1, "save_steps": 1} | AUTO
    settings |= {"eval_generations": 4, "val_set_size": 4, "eval_max_new_tokens": 1}
    run = train(tmp_path / "run", **settings)
    assert "--load_best_model_at_end --metric_for_best_model accuracy." in capsys.readouterr().err
    train(run, **settings, **BEST, metric_for_best_model="accuracy")
    assert rows(run, "exported_step")[0]["exported_step"] == 2
    assert "--answer_pattern was None" in refused(run, **settings, answer_pattern="t")
    no_answers = settings | BEST | {"metric_for_best_model": "accuracy", "eval_generations": None}
    assert "needs --eval_generations" in refused(tmp_path / "other", **no_answers)


def test_a_damaged_best_checkpoint_gives_way_to_the_next_best(tmp_path, fine_tuning, scripted):
    scripted({0: 9, 1: 2, 2: 1, 3: 3})
    settings = fine_tuning | {"max_steps": 3, "eval_steps": 1, "save_steps": 1} | AUTO
    run = train(tmp_path, **settings)
    (run / "checkpoint-2/adapter_model.safetensors").write_bytes(b"")
    assert rows(train(run, **settings, **BEST), "exported_step")[0]["exported_step"] == 1


def test_patience_ends_the_run_and_survives_a_resume(
    tmp_path, fine_tuning, scripted, refused, capsys
):
    scripted({0: 1, 1: 5, 2: 6, 3: 4, 4: 4, 5: 7, 6: 5, 7: 3, 8: 2, 9: 1})
    settings = fine_tuning | {"max_steps": 9, "eval_steps": 1, "save_steps": 4}
    run = train(tmp_path / "run", **settings, early_stopping_patience=3)
    assert "ended early at step 6, after 3 evaluation(s)" in capsys.readouterr().out
    assert len(losses(run)) == 6 and rows(run, "exported_step")[0]["exported_step"] == 3
    assert_same_weights(merged(run, tmp_path / "merged"), weights(run / "final"), 1e-6)

    moved = train(tmp_path / "moved", **settings, resume_from_checkpoint=run / "checkpoint-4")
    assert rows(moved, "step") == rows(run, "step")
    assert_same_weights(merged(moved, tmp_path / "merged_too"), weights(run / "final"))

    train(moved, **settings, **AUTO, export_dtype="float32")  # it still finds the other folder
    assert rows(moved, "exported_step")[0]["exported_step"] == 3

    before = snapshot(run)
    message = refused(run, **settings, **AUTO, learning_rate=1e-4)
    assert "no step is left" in message and "Raise --early_stopping_patience" in message
    train(run, **settings, **AUTO)
    assert snapshot(run) == before and "nothing is changed" in capsys.readouterr().out
    train(run, **settings, **AUTO, early_stopping_patience=4)
    assert len(losses(run)) == 9 and not rows(run, "exported_step")
    assert_same_weights(merged(run, tmp_path / "merged_last"), weights(run / "final"), 1e-6)


def test_patience_can_end_a_warm_start_and_keep_the_last_step(tmp_path, pretraining, scripted):
    scripted({0: 9, 1: 5, 2: 6})
    settings = pretraining | {"warm_start_steps": 4, "eval_steps": 1}
    run = train(tmp_path, **settings, early_stopping_patience=1, load_best_model_at_end=False)
    assert list(numbered_checkpoints(run)) == [2] and len(losses(run)) == 2
    assert_same_weights(weights(run / "final"), weights(run / "checkpoint-2"))
    assert find_model(str(run)).base == str(run / "checkpoint-2")


def test_going_on_without_patience_keeps_the_best_step(tmp_path, fine_tuning, scripted):
    scripted({0: 9, 1: 1, 2: 2, 3: 3, 4: 4})
    settings = fine_tuning | AUTO | {"max_steps": 4, "eval_steps": 1, "save_total_limit": 1}
    train(tmp_path, **settings, early_stopping_patience=1)
    train(tmp_path, **settings, early_stopping_patience=0)
    assert rows(tmp_path, "exported_step") == [{"step": 4, "exported_step": 1}]


def test_another_runs_warm_start_does_not_compete(tmp_path, pretraining, scripted):
    scripted({0: 9, 1: 1, 2: 2, 3: 7, 4: 6, 5: 8})
    settings = pretraining | {"max_steps": 5, "eval_steps": 1}
    first = train(tmp_path / "first", **settings)
    run = train(tmp_path / "run", **settings, warm_start_from=first, early_stopping_patience=2)
    assert rows(run, "exported_step") == [{"step": 5, "exported_step": 4}]


def test_evaluations_from_before_the_answers_use_up_no_patience():
    evaluations = {step: {"eval_loss": 1.0} for step in range(5)}
    evaluations[4]["eval_accuracy"] = 0.0
    config = Config(early_stopping_patience=1, metric_for_best_model="accuracy")
    assert not any(
        is_out_of_patience(config, dict([*evaluations.items()][: n + 1]), n) for n in (3, 4)
    )


def test_a_run_with_one_evaluation_to_choose_from_says_so(tmp_path, fine_tuning, capsys):
    train(tmp_path, **fine_tuning, **BEST, dry_run=True)
    assert "no other step can be the best. Lower --eval_steps" in capsys.readouterr().err


def test_a_loss_that_is_not_finite_is_never_the_best():
    found = {0: 0.1, 1: None, 2: 3.0, 3: float("nan"), 4: 3.0}
    evaluations = {step: {"eval_loss": loss} for step, loss in found.items()}
    assert ranked_steps(evaluations, Config())[:2] == [2, 4]
    patience = [
        is_out_of_patience(Config(early_stopping_patience=n), evaluations, 4) for n in (2, 3)
    ]
    assert patience == [True, False]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--load_best_model_at_end True --metric_for_best_model eval_loss", (True, "loss", None)),
        ("--early_stop_interval 2 --greater_is_better false", (True, None, 2)),
        ("--metric_for_best_model rouge --greater_is_better true", (False, None, None)),
        ("--load_best_model_at_end --metric_for_best_model rouge", "one of loss, accuracy"),
        ("--load_best_model_at_end --greater_is_better true", "would choose the worst loss"),
        ("--early_stopping_threshold 0.1", "no such feature"),
    ],
)
def test_other_tools_keys(flags, expected):
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            parse_config(flags.split())
    else:
        config = parse_config(flags.split())
        found = config.exports_best, config.metric_for_best_model, config.early_stopping_patience
        assert found == expected
