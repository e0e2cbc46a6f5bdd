import functools
import re

import pytest
import torch
from architectures.shapes import tiny_model
from peft import PeftModel
from safetensors.torch import load_file
from tiny import (
    assert_identical,
    eval_losses,
    load,
    logits,
    rows,
    save_base,
    train,
    weights,
)

import train_relora
from relora.restart import factors, lora_layers
from relora.weights.experts import QuantizedStack

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STACK = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def moe(tmp_path_factory, corpus):
    """The options that fine-tune a base of 4 experts, at r = 3."""

    @functools.cache
    def options(kind, dtype=torch.float32, **changes):
        model = tiny_model(kind).to(dtype)
        model.config.update(changes)
        folder = save_base(tmp_path_factory.mktemp(kind), corpus, model)
        return {"model_name_or_path": folder, "dataset": corpus, "max_eval_samples": 8}

    return options


def changed(base, run):
    before, after = weights(base["model_name_or_path"]), weights(run / "final")
    return {
        name: after[name] - before[name] for name in before if (after[name] != before[name]).any()
    }


def under_peft(base, run):
    return PeftModel.from_pretrained(load(base["model_name_or_path"]), run / "adapter")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *[(kind, {}) for kind in ("olmoe", "mixtral", "gpt_oss")],
        ("olmoe", {"quantize": "nf4", "double_quantization": True}),
        ("gpt_oss", {"quantize": "int8", "gradient_checkpointing": True}),
        ("mixtral", {"dtype": "bfloat16", "use_rslora": True, "rank_pattern": "gate_up_proj=2"}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_expert_gets_its_own_cycles(tmp_path, moe, monkeypatch, kind, options):
    cycles, base = [], moe(kind)

    def watched(function):
        def call(state, *rest):
            layer = lora_layers(state.weights.model)[STACK]
            a, b = (factor.detach().clone() for factor in factors(layer))
            pairs = zip(a.chunk(4, 1), b.chunk(4), strict=True)
            cycles.append(layer.scaling["default"] * torch.stack([b @ a for a, b in pairs]))
            function(state, *rest)

        return call

    for name in ("restart_adapters", "export"):
        monkeypatch.setattr(train_relora, name, watched(getattr(train_relora, name)))
    settings = base | options | {"target_modules": "all-experts", "max_steps": 9}
    run = train(tmp_path / "run", **settings, save_steps=4)

    updates, expected = changed(base, run), sum(cycles).mT if kind == "gpt_oss" else sum(cycles)
    assert [name.partition(".mlp.")[2] for name in updates] == [
        "experts.gate_up_proj",
        "experts.down_proj",
    ] * 2
    torch.testing.assert_close(updates[STACK], expected, rtol=0, atol=1e-7)
    assert torch.linalg.matrix_rank(updates[STACK], rtol=1e-4).tolist() == [9] * 4
    merged = under_peft(base, run).merge_and_unload().state_dict()
    torch.testing.assert_close(merged, weights(run / "final"), rtol=0, atol=1e-6)
    assert eval_losses(run)[-1] < eval_losses(run)[0]
    resume = {"resume_from_checkpoint": run / "checkpoint-4"}
    assert_identical(train(tmp_path / "resumed", **settings, **resume), run)


def test_the_model_in_training_is_the_exported_one_and_a_new_run_can_go_on_from_it(tmp_path, moe):
    base = moe("gpt_oss")
    run = train(tmp_path / "run", **base, target_modules=["all-linear", "all-experts"])
    for start in ("final", "adapter"):
        again = train(tmp_path / start, **base | {"model_name_or_path": run / start}, max_steps=1)
        assert eval_losses(again)[0] == pytest.approx(eval_losses(run)[-1], abs=1e-5)
    torch.testing.assert_close(logits(under_peft(base, again)), logits(load(again / "final")))


def test_after_a_warm_start_and_the_reset_clears_the_experts_state(tmp_path, moe):
    settings = moe("olmoe") | {"target_modules": "all-experts", "warm_start_steps": 1}
    settings |= {"optimizer_reset": "zero", "quantize": "nf4", "ema_decay": 0.5}
    run = train(tmp_path / "run", **settings, save_steps=1)
    key = f"{STACK}.lora_B.default.weight/exp_avg"
    moments = [load_file(run / f"checkpoint-{n}/optimizer.safetensors")[key] for n in (3, 4)]
    assert moments[0].any() and not moments[1].any()
    resume = {"resume_from_checkpoint": run / "checkpoint-5"}
    assert_identical(train(tmp_path / "resumed", **settings, **resume), run)


def test_shared_experts_count_and_their_gate_does_not(tmp_path, moe):
    run = train(tmp_path, **moe("qwen2_moe"), target_modules="all-experts")
    assert {name.partition(".mlp.")[2] for name in changed(moe("qwen2_moe"), run)} == {
        *(f"shared_expert.{name}_proj.weight" for name in ("gate", "up", "down")),
        *(f"experts.{name}_proj" for name in ("gate_up", "down")),
    }


@pytest.mark.parametrize("target", ["layers.1.self_attn.q_proj", "layers.1.mlp.experts.down_proj"])
def test_only_the_named_layer_changes(tmp_path, moe, target):
    run = train(tmp_path, **moe("qwen3_moe"), target_modules=target)
    assert [name.removesuffix(".weight") for name in changed(moe("qwen3_moe"), run)] == [
        f"model.{target}"
    ]


def test_quantize_covers_experts_without_adapters_and_the_share_is_true(
    tmp_path, moe, monkeypatch, capsys
):
    base, found, export = moe("mixtral", torch.bfloat16), [], train_relora.export

    def look(state, *rest):
        found.extend(m for m in state.model.modules() if isinstance(m, QuantizedStack))
        export(state, *rest)

    monkeypatch.setattr(train_relora, "export", look)
    run = train(tmp_path, **base, quantize="nf4")
    assert len(found) == 4
    assert all("self_attn" in name for name in changed(base, run))
    sizes = {name: t.numel() for name, t in weights(base["model_name_or_path"]).items()}
    kinds = "self_attn|experts"
    share = sum(n for name, n in sizes.items() if re.search(kinds, name)) / sum(sizes.values())
    assert f"frozen weights in nf4 ({share:.0%} of them" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("llama", {"target_modules": "all-experts"}, "has no experts"),
        ("olmoe", {"target_modules": "all-experts", "use_dora": True}, "--use_dora"),
        ("olmoe", {"target_modules": "all-experts", "lora_dropout": 0.1}, "--lora_dropout"),
        ("olmoe", {"target_modules": "all-experts", "lora_init": "pissa"}, "--lora_init"),
        ("olmoe", {"target_modules": "all-experts", "restart_init": "gradient"}, "--restart_init"),
        ("olmoe", {"target_modules": "all-experts", "method": "loha"}, "fused experts"),
        ("llama", {"router_aux_loss_coef": 0.1}, "no balancing loss"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, moe, refused, kind, options, cause):
    assert cause in refused(tmp_path, **moe(kind), **options)


@pytest.mark.parametrize("kind", ["qwen3_moe", "jetmoe"])
def test_the_balancing_loss_has_a_weight_and_a_column_of_its_own(tmp_path, moe, capsys, kind):
    def run(name, base, **options):
        folder = train(tmp_path / name, **base, method="full", max_steps=1, **options)
        return rows(folder)[0], eval_losses(folder)[0], capsys.readouterr()

    off, held_out, printed = run("off", moe(kind))
    assert "router_loss" not in off and "balancing loss: off" in printed.out
    one, same_held_out, printed = run("one", moe(kind), router_aux_loss_coef=1.0)
    assert "balancing loss: on, with weight 1" in printed.out and "micro" not in printed.err
    assert (one["loss"], same_held_out) == (off["loss"], held_out)
    assert one["grad_norm"] != pytest.approx(off["grad_norm"], rel=1e-3)

    turned_on = moe(kind, output_router_logits=True)
    own = getattr(tiny_model(kind).config, "aux_loss_coef", 0.001)
    assert run("own", turned_on)[0]["router_loss"] == pytest.approx(own * one["router_loss"])
    asked = run("asked", moe(kind), output_router_logits=True)[0]
    assert asked["router_loss"] == pytest.approx(own * one["router_loss"])
    assert run("zero", turned_on, router_aux_loss_coef=0)[0] == off
    assert "change the gradient" in run("split", turned_on, per_device_train_batch_size=2)[2].err
