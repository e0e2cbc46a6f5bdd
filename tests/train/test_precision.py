import bitsandbytes as bnb
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tiny import (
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
)
from transformers.pytorch_utils import Conv1D

import train_relora
from relora.formats.rounding import round_to
from relora.restart import factors, lora_layers
from relora.weights.codes import Quantization
from relora.weights.precision import QuantizedLinear

PRECISIONS = [
    {"quantize": "nf4"},
    {"quantize": "nf4", "double_quantization": True, "dtype": "bfloat16"},
    {"quantize": "fp4"},
    {"quantize": "int8"},
    {"dtype": "bfloat16"},
    {"dtype": "float16"},
]
CPU = torch.device("cpu")
LAYER = "model.layers.1.mlp.up_proj"

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")


@pytest.mark.parametrize("warm_start", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
def test_twenty_tiny_updates_all_reach_the_export(
    tmp_path, base, fine_tuning, monkeypatch, precision, warm_start
):
    updates, live = [], []
    real_restart = train_relora.restart_adapters

    def watched_restart(state, plan, step):
        layer = lora_layers(state.weights.model)[LAYER]
        a, b = factors(layer)
        updates.append(5 / 3 * b.detach().double() @ a.detach().double())
        real_restart(state, plan, step)
        live.append(layer.base_layer.weight.detach().clone())

    monkeypatch.setattr(train_relora, "restart_adapters", watched_restart)
    # The last step, at the floor of its dip, adds next to nothing to the 20 merged cycles.
    cycles = {"relora_steps": 2, "warm_start_steps": warm_start, "max_steps": warm_start + 41}
    settings = {"learning_rate": 2e-6, "lr_scheduler_type": "constant", "export_dtype": "float32"}
    run = train(tmp_path, **fine_tuning, **precision, **cycles, **settings)

    start = weights(run / "warm_start" if warm_start else base)[f"{LAYER}.weight"]
    final = weights(run / "final")[f"{LAYER}.weight"]
    assert len(updates) == 20
    assert all(0 < update.norm() < 1e-4 * start.norm() for update in updates)
    assert (final - start - sum(updates)).norm() < 0.003 * sum(updates).norm()

    # A 16-bit live weight follows the sum, as if that had been rounded once.
    if "quantize" not in precision:
        exact = (start + sum(updates)).float()
        expected = round_to(exact, live[-1].dtype, "stochastic", f"{LAYER}.weight")
        assert (live[-1] - expected).norm() < 0.3 * (live[-1] - live[0]).norm()


@pytest.mark.parametrize("warm_start", [0, 2])
@pytest.mark.parametrize(
    "precision",
    [*PRECISIONS, {"quantize": "nf4", "mixed_precision": "bf16", "gradient_checkpointing": True}],
    ids=str,
)
@pytest.mark.slow
def test_low_precision_runs_resume_bit_for_bit(tmp_path, fine_tuning, precision, warm_start):
    settings = fine_tuning | precision | {"warm_start_steps": warm_start, "lora_dropout": 0.1}
    settings |= {"relora_steps": 2, "save_steps": 5, "max_steps": 8}
    run = train(tmp_path / "run", **settings)
    resume = {"resume_from_checkpoint": run / "checkpoint-5", "merge_on_cpu": True}
    assert_identical(run, train(tmp_path / "again", **settings, **resume))


@pytest.mark.parametrize("optim", ["adamw_8bit", "paged_adamw", "paged_adamw_8bit"])
def test_bitsandbytes_optimizers_resume_bit_for_bit(tmp_path, fine_tuning, optim):
    settings = fine_tuning | {"optim": optim, "lora_r": 128, "save_steps": 4}
    run = train(tmp_path / "run", **settings)
    state = load_file(run / "checkpoint-4" / "optimizer.safetensors")
    assert any(tensor.dtype == torch.uint8 for tensor in state.values()) == ("8bit" in optim)
    assert eval_losses(run)[-1] < eval_losses(run)[0]
    again = train(tmp_path / "again", **settings, resume_from_checkpoint=run / "checkpoint-4")
    assert_identical(run, again)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "mixtral"])
@pytest.mark.parametrize("precision", [{"quantize": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_low_precision_follows_float32_and_exports_an_adapter_for_the_exact_base(
    tmp_path, corpus, kind, precision
):
    base = save_base(tmp_path / "base", corpus, tiny_model(kind))
    settings = {"model_name_or_path": base, "dataset": corpus}
    settings["target_modules"] = ["all-linear", "all-embedding", "all-norm"]
    exact = losses(train(tmp_path / "exact", **settings))
    run = train(tmp_path / "run", **settings, **precision)
    assert losses(run) != exact and losses(run) == pytest.approx(exact, abs=0.02)
    adapted = PeftModel.from_pretrained(load(base), run / "adapter")
    torch.testing.assert_close(logits(adapted), logits(load(run / "final")), rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("conv1d", [False, True])
def test_the_quantized_layer_computes_what_bitsandbytes_own_does(kind, conv1d):
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(128, 64), torch.randn(5, 128, requires_grad=True)
    theirs = bnb.nn.Linear4bit(128, 64, quant_type=kind, compress_statistics=False)
    theirs.load_state_dict(linear.state_dict())
    if conv1d:
        original, linear = linear, Conv1D(64, 128)
        linear.load_state_dict({"weight": original.weight.T, "bias": original.bias})
    ours = QuantizedLinear(linear, Quantization(kind, False, CPU))
    outputs = [layer(x) for layer in (ours, theirs.to("cpu"))]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in outputs))
    before = ours.weight
    with torch.no_grad():
        ours.eval()(x.detach())
    assert torch.equal(ours.weight, before) and ours.codes.codes.nbytes == 128 * 64 // 2


def test_the_loss_is_logged_on_both_sides_of_a_quantized_restart(tmp_path, fine_tuning):
    run = train(tmp_path, **fine_tuning, quantize="nf4", eval_steps=3)
    sides = rows(run, "loss_before_restart")
    assert [row["step"] for row in sides] == [3, 6]
    assert [row["loss_after_restart"] for row in sides] == eval_losses(run)[1:3]
    for row in sides:
        assert row["loss_before_restart"] == pytest.approx(row["loss_after_restart"], abs=1e-6)


@pytest.mark.parametrize(("rate", "warns"), [(1e-5, True), (5e-3, False)])
def test_final_is_rounded_once_with_a_warning_if_that_costs_much(
    tmp_path, corpus, capsys, rate, warns
):
    base = save_base(tmp_path / "base", corpus, tiny_model().bfloat16())
    settings = {"model_name_or_path": base, "dataset": corpus, "learning_rate": rate}
    settings["rounding"] = "nearest"
    run = train(tmp_path / "run", **settings)
    assert ("of the update" in capsys.readouterr().err) == warns
    rounded = load_file(run / "final" / "model.safetensors")
    train(run, **settings, resume_from_checkpoint="auto", export_dtype="float32")
    exact = {name: tensor.bfloat16() for name, tensor in weights(run / "final").items()}
    torch.testing.assert_close(rounded, exact, rtol=0, atol=0)


def test_final_keeps_the_float32_tensors_of_a_16_bit_base(tmp_path, corpus):
    model = tiny_model().bfloat16()
    model.model.norm.weight.data = torch.full((32,), 1.001)
    base = save_base(tmp_path / "base", corpus, model)
    run = train(tmp_path / "run", model_name_or_path=base, dataset=corpus, sample_prompt="the")
    before, after = (load_file(folder / "model.safetensors") for folder in (base, run / "final"))
    assert {name: t.dtype for name, t in after.items()} == {n: t.dtype for n, t in before.items()}
    assert torch.equal(after["model.norm.weight"], before["model.norm.weight"])
