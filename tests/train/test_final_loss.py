"""The held-out loss of final/, where that is not the model in training."""

import pytest
from tiny import eval_losses, rows, save_base, tiny_model, train, write_corpus

from relora.run.export import final
from relora.run.metrics import evaluate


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


@pytest.mark.parametrize(("negligible", "is_measured"), [(0.001, False), (0, True)])
def test_of_much_data_a_sample_decides_whether_to_measure(
    tmp_path, fine_tuning, monkeypatch, negligible, is_measured
):
    monkeypatch.setattr(evaluate, "_FEW_BATCHES", 1)
    monkeypatch.setattr(evaluate, "_NEGLIGIBLE", negligible)
    other = write_corpus(tmp_path / "other.jsonl", seed=1, documents=40)
    run = train(tmp_path / "run", **fine_tuning, eval_dataset=other, export_dtype="float16")
    assert bool(rows(run, "final_loss")) == is_measured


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
