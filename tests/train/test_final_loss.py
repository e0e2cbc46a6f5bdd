"""The held-out loss of final/, where that is not the model in training."""

import os
import signal

import pytest
from tiny import assert_identical, eval_losses, rows, save_base, tiny_model, train, write_corpus

import train_relora
from relora.run.export import final, loss


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen2", {"quantize": "nf4"}),
        ("mixtral", {"dtype": "bfloat16"}),
        ("gpt2", {"export_dtype": "bfloat16", "rounding": "nearest"}),
    ],
    ids=str,
)
def test_the_run_reports_the_loss_of_final_too(tmp_path, corpus, capsys, kind, options):
    base = save_base(tmp_path / "base", corpus, tiny_model(kind))
    data = {"dataset": corpus, "eval_dataset": write_corpus(tmp_path / "other.jsonl", seed=1)}
    run = train(tmp_path / "run", model_name_or_path=base, **data, **options, max_eval_samples=8)
    (row,) = rows(run, "final_loss")
    assert f"{row['final_loss']:.4f}" in capsys.readouterr().out
    assert f"of this export: {round(row['final_loss'], 4)}" in (run / "final/README.md").read_text()
    exported = {"model_name_or_path": run / "final", "max_eval_samples": 8, "eval_only": True}
    (expected,) = eval_losses(train(tmp_path / "eval", **exported, **data))
    assert row["final_loss"] == pytest.approx(expected, abs=1e-6)
    assert row["final_loss"] != eval_losses(run)[-1]


def test_nothing_is_measured_twice_in_float32(tmp_path, fine_tuning):
    assert not rows(train(tmp_path, **fine_tuning), "final_loss")


@pytest.mark.parametrize("options", [{"quantize": "nf4"}, {"ema_decay": 0.5}], ids=str)
def test_a_large_eval_set_does_not_read_the_export_more_often(
    tmp_path, fine_tuning, monkeypatch, capsys, options
):
    reads, read = [], loss._ReadOnUse.forward
    monkeypatch.setattr(loss._ReadOnUse, "forward", lambda m, x: reads.append(m) or read(m, x))
    data = {"eval_dataset": write_corpus(tmp_path / "other.jsonl", seed=1, documents=300)}
    data |= {"per_device_train_batch_size": 2}
    run = train(tmp_path / "run", **fine_tuning, **data, **options)
    assert 0 < max(map(reads.count, set(reads))) <= 16 + 2  # two passes check the head
    assert "(estimated from a sample)" in capsys.readouterr().out

    name = "ema" if "ema_decay" in options else "final"
    (row,) = rows(run, f"{name}_loss")
    exported = fine_tuning | {"model_name_or_path": run / name, "eval_only": True}
    (exact,) = eval_losses(train(tmp_path / "eval", **exported, **data))
    assert row["sample_share"] < 0.5
    assert abs(row[f"{name}_loss"] - exact) < abs(eval_losses(run)[-1] - exact) / 2


@pytest.mark.parametrize(("trained", "is_shared"), [("none", True), ("lm_head", False)])
def test_a_head_that_the_device_has_already_is_not_copied(
    tmp_path, corpus, monkeypatch, trained, is_shared
):
    addresses, build = set(), loss._streamed_model

    def watched(folder, live, *rest):
        model = build(folder, live, *rest)
        addresses.update(m.get_output_embeddings().weight.data_ptr() for m in (model, live))
        return model

    monkeypatch.setattr(loss, "_streamed_model", watched)
    base = save_base(tmp_path / "base", corpus, tiny_model().bfloat16())
    settings = {"model_name_or_path": base, "dataset": corpus, "dtype": "bfloat16"}
    train(tmp_path / "run", **settings, modules_to_save=trained)
    assert (len(addresses) == 1) == is_shared


def test_a_signal_stops_the_measuring_and_a_resume_exports(tmp_path, fine_tuning, monkeypatch):
    settings = fine_tuning | {"export_dtype": "bfloat16", "resume_from_checkpoint": "auto"}
    straight, export = train(tmp_path / "straight", **settings), train_relora.export
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(
            train_relora, "export", lambda *a: os.kill(os.getpid(), signal.SIGTERM) or export(*a)
        )
        train(tmp_path / "run", **settings)
    assert_identical(train(tmp_path / "run", **settings), straight)


def quantized_run(folder, corpus, kind, **options):
    model = tiny_model(kind, initializer_range=0.3)  # large weights, which fp4 changes much
    base = save_base(folder / "base", corpus, model)
    run = train(folder / "run", model_name_or_path=base, dataset=corpus, quantize="fp4", **options)
    (row,) = rows(run, "final_loss")
    assert row["final_loss"] == pytest.approx(eval_losses(run)[-1], abs=1e-4)
    return run, row


def test_final_keeps_a_quantization_that_the_run_has_made_up_for(tmp_path, corpus):
    options = {"method": "lora", "use_dora": True, "max_steps": 40, "learning_rate": 0.02}
    run, row = quantized_run(tmp_path, corpus, "llama", **options, lora_r=8, val_set_size=0.2)
    assert row["exact_base_loss"] > row["final_loss"] + 0.01
    assert "quantized to fp4" in (run / "final/README.md").read_text()
    assert str(round(row["exact_base_loss"], 4)) in (run / "adapter/README.md").read_text()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {}),
        ("qwen2", {"warm_start_steps": 2}),
        ("mixtral", {"target_modules": ["all-linear", "all-experts"]}),
    ],
    ids=str,
)
def test_the_model_as_trained_has_its_restarts(tmp_path, corpus, monkeypatch, kind, options):
    monkeypatch.setattr(final, "_REALLY_WORSE", -10)
    quantized_run(tmp_path, corpus, kind, **options)
