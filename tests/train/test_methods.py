import re

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tiny import (
    assert_identical,
    eval_losses,
    load,
    logits,
    losses,
    rows,
    save_base,
    tiny_config,
    tiny_model,
    train,
    weights,
)
from transformers import AutoConfig, AutoModelForImageTextToText

import train_relora
from relora.run.cli.parse import parse_config

TUNERS = ["adalora", "vera", "boft", "fourierft", "miss", "ia3", "loha", "lokr", "oft"]
VARIANTS = [
    {},
    {"use_rslora": True, "lora_plus_ratio": 4},
    {"use_dora": True},
    {"rank_pattern": ["q_proj=2", "layers.1.mlp=5"], "alpha_pattern": "v_proj=1.5"},
    {"lora_init": "pissa"},
    {"lora_init": "olora"},
    {"lora_init": "lora_ga"},
    {"lora_init": "pissa", "use_dora": True, "use_rslora": True},
    {"optim": "muon"},
    {"optim": "sgd", "learning_rate": 0.3},
]
ADAPTED = r"_proj\.weight"
# Options, and the tensors that they should change.
CASES = [
    *[({"method": m} | variant, ADAPTED) for m in ("relora", "lora") for variant in VARIANTS],
    ({"restart_init": "gradient", "lora_dropout": 0.1}, ADAPTED),
    ({"restart_init": "gradient", "optim": "muon", "use_dora": True}, ADAPTED),
    ({"restart_init": "orthogonal", "optim": "muon", "optimizer_reset": "zero"}, ADAPTED),
    ({"restart_init": "orthogonal", "use_dora": True, "lora_init": "pissa"}, ADAPTED),
    *[({"method": name}, ADAPTED) for name in TUNERS],
    ({"method": "vera", "modules_to_save": "all-norm"}, f"{ADAPTED}|norm"),
    ({"method": "full"}, "."),
    ({"method": "full", "optim": "muon"}, "."),
    ({"method": "full", "embedding_learning_rate": 0}, "_proj"),
    ({"method": "full", "freeze_layers": 0.5}, r"layers\.1|model\.norm|lm_head"),
    ({"method": "full", "freeze_modules": ["mlp", "all-embedding"]}, "attn|norm|lm_head"),
    ({"method": "galore", "galore_rank": 20, "galore_update_steps": 3}, "."),
    ({"method": "llamapro"}, r"layers\.2"),
]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture
def live(monkeypatch):
    """The logits of the model in memory: around each restart, and at the end."""
    seen = {"restarts": []}
    real_restart, real_export = train_relora.restart_adapters, train_relora.export

    def restart(state, plan, step):
        before = logits(state.weights.model)
        real_restart(state, plan, step)
        seen["restarts"].append((before, logits(state.weights.model)))
        state.weights.model.train()

    def export(state, *rest):
        seen["end"] = logits(state.weights.model)
        real_export(state, *rest)

    monkeypatch.setattr(train_relora, "restart_adapters", restart)
    monkeypatch.setattr(train_relora, "export", export)
    return seen


@pytest.fixture(scope="module")
def base_loss(tmp_path_factory, fine_tuning):
    return eval_losses(train(tmp_path_factory.mktemp("eval"), **fine_tuning, eval_only=True))[0]


def assert_close(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=2e-5)


def assert_trains_resumes_and_exports(tmp_path, base, settings, live):
    run = train(tmp_path / "run", **settings, save_steps=4)
    assert eval_losses(run)[-1] < eval_losses(run)[0]
    assert_close(logits(load(run / "final")), live["end"])
    for before, after in live["restarts"]:
        assert_close(before, after)
    if (run / "adapter").exists():
        assert_close(logits(PeftModel.from_pretrained(load(base), run / "adapter")), live["end"])
    again = train(tmp_path / "again", **settings, resume_from_checkpoint=run / "checkpoint-4")
    assert_identical(run, again)
    return run


@pytest.mark.parametrize(("options", "intended"), CASES, ids=[str(case[0]) for case in CASES])
@pytest.mark.slow
def test_every_method_trains_resumes_and_exports(
    tmp_path, base, fine_tuning, base_loss, live, options, intended
):
    run = assert_trains_resumes_and_exports(tmp_path, base, fine_tuning | options, live)
    assert eval_losses(run)[0] == pytest.approx(base_loss, abs=1e-5)
    assert (run / "adapter").exists() == intended.startswith(ADAPTED)
    before, after = weights(base), weights(run / "final")
    changed = {
        name for name in after if not torch.equal(after[name], before.get(name, torch.ones(0)))
    }
    assert changed == {name for name in after if re.search(intended, name)}
    evaluated = train(
        tmp_path / "eval", **fine_tuning | {"model_name_or_path": run}, eval_only=True
    )
    assert eval_losses(evaluated)[0] == pytest.approx(eval_losses(run)[-1], abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True, "target_modules": ["all-linear", "all-embedding"]},
        {"lora_init": "pissa", "train_bias": "all"},
        {"lora_init": "lora_ga", "train_bias": "lora_only", "gradient_checkpointing": True},
        {"restart_init": "gradient", "gradient_checkpointing": True},
        {"restart_init": "orthogonal", "target_modules": ["all-linear", "all-embedding"]},
        {"method": "ia3"},
        {"method": "adalora"},
        {"method": "llamapro"},
    ],
    ids=str,
)
def test_methods_on_conv1d_with_biases_and_a_tied_head(tmp_path, corpus, live, options):
    model = tiny_model("gpt2")
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.02)
    base = save_base(tmp_path / "base", corpus, model)
    settings = {"model_name_or_path": base, "dataset": corpus} | options
    run = assert_trains_resumes_and_exports(tmp_path, base, settings, live)
    if kind := options.get("train_bias"):
        before, after = weights(base), weights(run / "final")
        names = ["transformer.h.0.mlp.c_fc.bias", "transformer.ln_f.bias"]
        assert [not torch.equal(before[n], after[n]) for n in names] == [True, kind == "all"]


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True, "lora_init": "lora_ga"},
        {"restart_init": "gradient"},
        {"restart_init": "orthogonal"},
        {"method": "loha"},
        {"method": "galore"},
        {"method": "llamapro"},
        {"method": "full", "freeze_layers": 0.5},
    ],
    ids=str,
)
def test_methods_after_a_warm_start(tmp_path, base, pretraining, live, options):
    assert_trains_resumes_and_exports(tmp_path, base, pretraining | options, live)


@pytest.mark.parametrize(
    "options",
    [{"method": name} for name in ["lora", *TUNERS]]
    + [*VARIANTS[1:], {"optim": "adamw_8bit"}]
    + [{"restart_init": init} for init in ("gradient", "orthogonal")],
    ids=str,
)
@pytest.mark.slow
def test_adapters_on_a_quantized_bfloat16_base(tmp_path, base, fine_tuning, options):
    run = train(tmp_path, **fine_tuning | options, quantize="int8", dtype="bfloat16")
    assert eval_losses(run)[-1] < eval_losses(run)[0]
    adapted = PeftModel.from_pretrained(load(base), run / "adapter")
    assert_close(logits(adapted), logits(load(run / "final")))


def test_biases_are_trained_beside_quantized_weights(tmp_path, corpus):
    base = save_base(tmp_path / "base", corpus, tiny_model("gpt2"))
    settings = {"model_name_or_path": base, "dataset": corpus, "quantize": "nf4"}
    run = train(tmp_path / "run", **settings, train_bias="all")
    assert weights(run / "final")["transformer.h.0.mlp.c_fc.bias"].any()
    adapted = PeftModel.from_pretrained(load(base), run / "adapter")
    assert_close(logits(adapted), logits(load(run / "final")))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            {"method": "prompt_tuning"},
            "cannot be merged into a plain model: it adds virtual tokens",
        ),
        ({"method": "poly"}, "cannot be merged"),
        ({"method": "ln_tuning"}, "cannot be merged"),
        ({"method": "vera", "tuner_options": "rank=4"}, "It has: r, "),
        ({"method": "vera", "tuner_options": "r=four"}, "r must be a number"),
        ({"method": "boft", "tuner_options": "boft_block_size=7"}, "divisible"),
        (
            {"method": "fourierft", "tuner_options": "init_weights=false"},
            "not start as the identity",
        ),
        ({"method": "vera", "fsdp": True}, "does not work with FSDP"),
        ({"method": "galore", "fsdp": True}, "does not work with FSDP"),
        ({"method": "galore", "optim": "sgd"}, "no other --optim"),
        ({"method": "galore", "quantize": "nf4"}, "has none"),
        ({"method": "full", "quantize": "nf4"}, "has none"),
        ({"method": "llamapro", "quantize": "nf4"}, "has none"),
        ({"method": "llamapro", "llamapro_blocks": 3}, "more than the model's 2 blocks"),
        ({"method": "full", "freeze_modules": ".*"}, "nothing to train"),
        ({"lora_init": "lora_ga", "lora_r": 9}, "a rank of at most 8"),
        ({"rank_pattern": "q_proj"}, "takes NAME=NUMBER"),
        ({"rank_pattern": "query=2"}, "matches no adapted layer"),
        ({"train_bias": "all"}, "finds no bias"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_with_the_reason(
    tmp_path, fine_tuning, refused, options, reason
):
    assert reason in refused(tmp_path, **fine_tuning, **options)


def test_bone_is_miss_and_tuner_options_reach_the_tuner(tmp_path, fine_tuning):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("tuner_options:\n  r: 4\n")
    assert parse_config(["--config", str(recipe)]).tuner_options == ["r=4"]
    run = train(tmp_path / "run", **fine_tuning, method="bone", config=recipe)
    tensors = load_file(run / "adapter" / "adapter_model.safetensors")
    assert all("miss_block" in name and len(tensor) == 4 for name, tensor in tensors.items())


def test_adalora_prunes_to_its_budget_and_its_penalty_acts(tmp_path, fine_tuning):
    run = train(tmp_path / "run", **fine_tuning, method="adalora", tuner_options="target_r=5")
    tensors = load_file(run / "adapter" / "adapter_model.safetensors")
    ranks = [int(tensor.count_nonzero()) for name, tensor in tensors.items() if "lora_E" in name]
    assert sum(ranks) == 5 * 14 and len(set(ranks)) > 1
    options = ["target_r=5", "orth_reg_weight=0"]
    free = losses(train(tmp_path / "free", **fine_tuning, method="adalora", tuner_options=options))
    assert free[0] == losses(run)[0] and free[-1] != losses(run)[-1]


@pytest.mark.slow
@pytest.mark.parametrize("method", TUNERS)
def test_each_tuner_really_learns_with_its_defaults(tmp_path, fine_tuning, method):
    run = train(tmp_path, **fine_tuning, method=method, max_steps=60, learning_rate=0.03)
    assert eval_losses(run)[-1] < eval_losses(run)[0] - 0.05


def test_lora_plus_multiplies_the_rate_of_b(tmp_path, fine_tuning):
    run = train(tmp_path, **fine_tuning, method="lora", lora_plus_ratio=4, max_steps=1)
    tensors = load_file(run / "checkpoint-1" / "adapter_model.safetensors")
    largest = max(tensor.abs().max() for name, tensor in tensors.items() if "lora_B" in name)
    assert largest.item() == pytest.approx(4 * rows(run)[0]["lr"], rel=1e-3)


def test_block_expansion_spreads_its_blocks_and_keeps_each_layers_kind(tmp_path, corpus):
    base = save_base(tmp_path / "base", corpus, tiny_model("gemma2", num_hidden_layers=4))
    settings = {"model_name_or_path": base, "dataset": corpus, "method": "llamapro"}
    final = load(train(tmp_path / "run", **settings, llamapro_blocks=2) / "final")
    kinds = load(base).config.layer_types
    assert final.config.layer_types == [kinds[index] for index in (0, 1, 1, 2, 3, 3)]
    for new, old in zip((0, 1, 3, 4), load(base).model.layers, strict=True):
        torch.testing.assert_close(final.model.layers[new].state_dict(), old.state_dict())


def test_block_expansion_refuses_blocks_that_cannot_be_the_identity(tmp_path, corpus, refused):
    model = tiny_model("opt", do_layer_norm_before=False)
    model.model.decoder.layers[1].final_layer_norm.weight.data.normal_()
    settings = {
        "model_name_or_path": save_base(tmp_path / "base", corpus, model),
        "dataset": corpus,
    }
    assert "not start as the identity" in refused(tmp_path / "run", **settings, method="llamapro")


@pytest.mark.parametrize("method", ["relora", "full"])
def test_a_vision_language_model_is_tuned_on_text_and_keeps_its_tower(tmp_path, corpus, method):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision = AutoConfig.for_model("clip_vision_model", **sizes, num_hidden_layers=1, image_size=32)
    config = AutoConfig.for_model("llava", text_config=tiny_config(), vision_config=vision)
    base = save_base(tmp_path / "base", corpus, AutoModelForImageTextToText.from_config(config))
    run = train(tmp_path / "run", model_name_or_path=base, dataset=corpus, method=method)

    before, after = (load_file(folder / "model.safetensors") for folder in (base, run / "final"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert before.keys() == after.keys() and any("vision_tower" in name for name in after)
    assert changed and all(name.startswith("language_model") for name in changed)
    assert eval_losses(run)[-1] < eval_losses(run)[0]


def test_fused_experts_are_named_in_the_summary_and_can_be_saved_whole(
    tmp_path, corpus, refused, capsys
):
    base = save_base(tmp_path / "base", corpus, tiny_model("mixtral"))
    settings = {"model_name_or_path": base, "dataset": corpus}
    train(tmp_path / "run", **settings, dry_run=True)
    assert re.search(r"adapted: self_attn.*\n  frozen: .*mlp.experts", capsys.readouterr().out)
    assert "all-experts" in refused(tmp_path / "run", **settings, target_modules="w1")


def test_an_average_taken_every_few_steps_has_the_same_horizon(tmp_path, fine_tuning):
    settings = {"method": "full", "ema_decay": 0.7, "ema_steps": 3, "save_steps": 1}
    run, name = train(tmp_path, **fine_tuning, **settings), "model.norm.weight"
    shares = {3: 0.7**4 - 0.7**7, 6: 0.7 - 0.7**4, 7: 1 - 0.7}
    total = sum(share * weights(run / f"checkpoint-{step}")[name] for step, share in shares.items())
    torch.testing.assert_close(weights(run / "ema")[name], total / sum(shares.values()))


def test_frozen_modules_can_be_made_trainable_again(tmp_path, base, fine_tuning):
    settings = {"method": "full", "freeze_layers": 1, "trainable_modules": "layers.0.mlp.up_proj"}
    before, after = weights(base), weights(train(tmp_path, **fine_tuning, **settings) / "final")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"model.layers.0.mlp.up_proj.weight", "model.norm.weight", "lm_head.weight"}


@pytest.mark.parametrize("options", [{}, {"quantize": "nf4"}, {"method": "full"}], ids=str)
def test_the_moving_average_is_that_of_the_effective_weights(tmp_path, fine_tuning, options):
    settings = fine_tuning | options | {"ema_decay": 0.7, "save_steps": 1, "warm_start_steps": 1}
    run = train(tmp_path / "run", **settings)
    average = weights(run / "ema")

    shares = 0.7 ** torch.arange(5, -1, -1)
    models = [load(run / f"checkpoint-{step}") for step in range(2, 8)]
    if options.get("method") != "full":
        for model in models:
            model.model.layers[1].mlp.up_proj.merge()
    steps = torch.stack([model.model.layers[1].mlp.up_proj.weight for model in models])
    expected = torch.einsum("s,soi->oi", shares / shares.sum(), steps)
    torch.testing.assert_close(average["model.layers.1.mlp.up_proj.weight"], expected)

    again = train(tmp_path / "again", **settings, resume_from_checkpoint=run / "checkpoint-4")
    torch.testing.assert_close(weights(again / "ema"), average, rtol=0, atol=0)
    exported = fine_tuning | {"model_name_or_path": run / "ema"}
    (row,) = rows(run, "ema_loss")
    assert eval_losses(train(tmp_path / "eval", **exported, eval_only=True)) == [row["ema_loss"]]


def test_block_expansion_keeps_a_layer_that_follows_the_blocks(tmp_path, corpus):
    base = save_base(tmp_path / "base", corpus, tiny_model())
    tensors = {name: t.clone() for name, t in load_file(base / "model.safetensors").items()}
    extra = {"model.layers.2.eh_proj.weight": torch.arange(6.0).view(2, 3)}
    save_file(tensors | extra, base / "model.safetensors")
    run = train(tmp_path / "run", model_name_or_path=base, dataset=corpus, method="llamapro")
    final = load_file(run / "final" / "model.safetensors")
    assert final["model.layers.3.eh_proj.weight"].tolist() == [[0, 1, 2], [3, 4, 5]]
