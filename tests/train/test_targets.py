import pytest
import torch
from peft import PeftModel
from tiny import eval_losses, load, logits, save_base, tiny_model, train, weights
from transformers.models.opt.modeling_opt import OPTAttention

from relora.methods.targets import select_targets, without_layer_numbers
from relora.util.errors import UserError


def selected(kind, targets, saved=None, from_scratch=False):
    selection = select_targets(tiny_model(kind), targets, saved, from_scratch)
    return selection.adapted, without_layer_numbers(sorted(selection.trained))


def test_all_linear_takes_conv1d_and_leaves_the_head():
    adapted, trained = selected("gpt2", ["all-linear"])
    kinds = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    assert adapted == [f"transformer.h.{layer}.{kind}" for layer in (0, 1) for kind in kinds]
    assert trained == []


@pytest.mark.parametrize(
    "targets", [["q_proj", "v_proj"], ["q_proj,v_proj"], [r".*\.(q|v)_proj"], ["[qv]{1,2}_proj"]]
)
def test_names_and_regexes(targets):
    expected = [f"model.layers.{n}.self_attn.{kind}_proj" for n in (0, 1) for kind in "qv"]
    assert selected("llama", targets)[0] == expected


def test_a_parents_name_takes_its_layers_and_layer_1_is_not_layer_11():
    model = tiny_model(num_hidden_layers=12)
    adapted = select_targets(model, ["layers.1.mlp"], None, False).adapted
    assert adapted == [f"model.layers.1.mlp.{kind}_proj" for kind in ("gate", "up", "down")]


def test_norms_among_the_targets_and_saved_modules_are_trained_in_full():
    adapted, trained = selected("llama", ["all-embedding", "all-norm", "up_proj"], ["up_proj"])
    assert adapted == ["model.embed_tokens"]
    assert trained == [
        "model.layers.N.input_layernorm.weight",
        "model.layers.N.mlp.up_proj.weight",
        "model.layers.N.post_attention_layernorm.weight",
        "model.norm.weight",
    ]


def test_from_scratch_biases_stay_trainable_unless_none_is_asked_for():
    assert "model.layers.N.self_attn.q_proj.bias" in selected("qwen2", None, from_scratch=True)[1]
    assert selected("qwen2", None, ["none"], from_scratch=True)[1] == []


@pytest.mark.parametrize(
    ("targets", "saved", "message"),
    [
        (
            ["q_proj", "query"],
            None,
            r"--target_modules query matches nothing.*layers.N.mlp.up_proj",
        ),
        (None, ["lm_haed"], "--modules_to_save lm_haed matches nothing. Did you mean lm_head"),
        (["(q"], None, "not a valid regex"),
        (["all-norm"], None, "nothing is left to adapt"),
    ],
)
def test_mistakes_are_named(targets, saved, message):
    with pytest.raises(UserError, match=message):
        selected("llama", targets, saved)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
@pytest.mark.parametrize(
    ("targets", "saved", "stays_tied"),
    [
        (["all-embedding", "all-linear"], None, False),
        (["lm_head"], None, False),
        (["all-embedding"], ["lm_head", "all-norm"], False),
        (["all-linear"], ["all-embedding"], True),
        (["all-linear"], ["lm_head"], True),
    ],
)
def test_tied_weights_are_exported_as_they_were_trained(
    tmp_path, corpus, kind, targets, saved, stays_tied
):
    base = save_base(tmp_path / "base", corpus, tiny_model(kind))
    settings = {"model_name_or_path": base, "dataset": corpus, "save_steps": 4}
    settings |= {"target_modules": targets, "modules_to_save": saved}
    run = train(tmp_path / "run", **settings)

    final = load(run / "final")
    assert final.config.tie_word_embeddings == stays_tied
    assert torch.equal(final.lm_head.weight, final.get_input_embeddings().weight) == stays_tied
    adapted = PeftModel.from_pretrained(load(base), run / "adapter")
    torch.testing.assert_close(logits(adapted), logits(final), rtol=0, atol=1e-5)
    again = train(
        tmp_path / "eval", model_name_or_path=run / "final", dataset=corpus, eval_only=True
    )
    assert eval_losses(again)[-1] == pytest.approx(eval_losses(run)[-1], abs=1e-5)
    resumed = train(tmp_path / "resumed", **settings, resume_from_checkpoint=run / "checkpoint-4")
    torch.testing.assert_close(weights(resumed / "final"), final.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target_modules": "out_proj"}, "nothing that this run trains"),
        ({"target_modules": ["q_proj", "out_proj"], "lora_init": "pissa"}, "start at random"),
    ],
)
def test_adapters_that_the_model_bypasses_are_refused(
    tmp_path, corpus, refused, monkeypatch, options, cause
):
    attend = OPTAttention.forward

    def reading_the_weight(self, *args, **kwargs):
        layer = self.out_proj
        layer.forward = lambda x: torch.nn.functional.linear(x, layer.weight, layer.bias)
        return attend(self, *args, **kwargs)

    monkeypatch.setattr(OPTAttention, "forward", reading_the_weight)
    base = save_base(tmp_path / "base", corpus, tiny_model("opt"))
    assert cause in refused(tmp_path / "run", model_name_or_path=base, dataset=corpus, **options)


def test_excluded_modules_get_no_adapter(tmp_path, base, fine_tuning):
    run = train(tmp_path, **fine_tuning, exclude_modules=["mlp", "layers.0"])
    before, after = weights(base), weights(run / "final")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {f"model.layers.1.self_attn.{letter}_proj.weight" for letter in "qkvo"}


def test_the_embeddings_adapters_can_have_a_rate_of_their_own(tmp_path, base, fine_tuning):
    targets = {"target_modules": ["q_proj", "embed_tokens"], "lora_plus_ratio": 4}
    run = train(tmp_path, **fine_tuning, **targets, lora_embedding_learning_rate=0)
    before, after = weights(base), weights(run / "final")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {f"model.layers.{n}.self_attn.q_proj.weight" for n in (0, 1)}
