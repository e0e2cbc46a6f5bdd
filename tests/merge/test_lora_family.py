"""The reloaded output computes what the unmerged PEFT model computes."""

import pytest
import torch
import transformers as tf
from merge import tiny
from merge.tiny import assert_same_logits, load, lora, run, save_adapter, save_base, simple_case

from relora.formats import layout
from relora.formats import streaming as stream

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["down_proj", "gate_up_proj"]}
CASES = {
    "plain": ("llama", {}),
    "rslora": ("llama", {"use_rslora": True}),
    "dora": ("biased", {"use_dora": True}),
    "lora_bias": ("biased", {"lora_bias": True}),
    "all biases": ("biased", {"bias": "all", "target_modules": ["q_proj"]}),
    "own biases": ("biased", {"bias": "lora_only", "lora_bias": True}),
    "embedding and head": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "dora embedding": ("llama", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "saved modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "conv1d": ("gpt2", {}),
    "conv1d dora": ("gpt2", {"use_dora": True}),
    "conv1d and head": ("gpt2", {"target_modules": ["c_proj", "lm_head"]}),
    "renamed head": ("neox", {"target_modules": ["dense", "lm_head"]}),
    "encoder": ("bert", {"bias": "all"}),
    "encoder embedding": ("bert", {"target_modules": ["word_embeddings"]}),
    "encoder-decoder": ("t5", {}),
    "t5 head": ("t5", {"target_modules": ["q", "lm_head"]}),
    "bart head": ("bart", {"modules_to_save": ["lm_head"]}),
    "vision-language": ("llava", {}),
    "convolution": ("vit", {"target_modules": ["projection"], "use_dora": True}),
    "mixtral": ("mixtral", {}),
    "qwen experts": ("qwen_moe", EXPERTS),
    "one expert tensor": ("qwen_moe", EXPERTS | {"target_parameters": ["gate_up_proj"]}),
    "expert patterns": ("mixtral", EXPERTS | {"alpha_pattern": {"experts.down_proj": 20}}),
    "saved experts": ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
    "transposed square experts": ("gpt_oss", EXPERTS),
}


@pytest.fixture(autouse=True)
def several_blocks_a_tensor(monkeypatch):
    monkeypatch.setattr(stream, "_BLOCK", 100)


@pytest.mark.parametrize("case", CASES)
def test_streamed_merge_matches_the_unmerged_model(tmp_path, capsys, case):
    kind, options = CASES[case]
    model = simple_case(tmp_path, kind, **options)
    assert_same_logits(run(tmp_path / "adapter", tmp_path / "out"), model)
    assert "loads the model" not in capsys.readouterr().err
    assert (tiny.logits(load(tmp_path / "base")) - tiny.logits(model)).abs().max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_verify_accepts_each_case_in_bf16(tmp_path, capsys, case):
    kind, options = CASES[case]
    simple_case(tmp_path, kind, torch.bfloat16, **options)
    run(tmp_path / "adapter", tmp_path / "out", "--verify")
    assert "verified" in capsys.readouterr().out


def test_patterns_tell_layer_1_from_layer_11(tmp_path):
    base = save_base(tmp_path / "base", num_hidden_layers=12)
    patterns = {"rank_pattern": {"1.self_attn.q_proj": 5}, "alpha_pattern": {"1.mlp.up_proj": 30}}
    config = lora(target_modules=["q_proj", "up_proj"], use_rslora=True, **patterns)
    model = save_adapter(tmp_path / "adapter", load(base), config)
    assert_same_logits(run(tmp_path / "adapter", tmp_path / "out"), model)


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({}, True),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
)
def test_tied_weights_are_untied_only_when_they_come_to_differ(tmp_path, options, stays_tied):
    model = simple_case(tmp_path, "tied", **options)
    out = run(tmp_path / "adapter", tmp_path / "out")
    assert_same_logits(out, model)
    assert tiny.read(out / "config.json")["tie_word_embeddings"] == stays_tied
    assert ("lm_head.weight" in tiny.tensors(out)) != stays_tied


@pytest.mark.parametrize(
    ("kind", "size", "options"),
    [
        ("llama", 57, {}),
        ("llama", 43, {"target_modules": ["embed_tokens"]}),
        ("tied", 57, {}),
        ("tied", 57, {"target_modules": ["embed_tokens"]}),
        ("tied", 43, {"modules_to_save": ["embed_tokens"]}),
        ("bart", 57, {}),
        ("llava", 57, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_changed_vocabulary(tmp_path, kind, size, options):
    model = load(save_base(tmp_path / "base", kind))
    model.resize_token_embeddings(size, mean_resizing=False)
    model = save_adapter(tmp_path / "adapter", model, lora(**options))
    assert_same_logits(run(tmp_path / "adapter", tmp_path / "out", "--verify"), model)


def test_new_rows_that_nobody_saved_are_refused(tmp_path, capsys):
    model = load(save_base(tmp_path / "base"))
    model.resize_token_embeddings(57, mean_resizing=False)
    save_adapter(tmp_path / "adapter", model, lora(target_modules=["embed_tokens"]))
    assert "lm_head.weight" in tiny.refusal(capsys, tmp_path / "adapter", tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "task", "cls"),
    [
        ("tied", "SEQ_CLS", tf.AutoModelForSequenceClassification),
        ("bert", "TOKEN_CLS", tf.AutoModelForTokenClassification),
    ],
)
def test_new_classification_head(tmp_path, kind, task, cls):
    model = cls.from_pretrained(save_base(tmp_path / "base", kind), num_labels=5)
    config = lora(task_type=task, target_modules=["q_proj", "query"])
    model = save_adapter(tmp_path / "adapter", model, config)
    assert_same_logits(run(tmp_path / "adapter", tmp_path / "out", "--verify"), model)


@pytest.mark.parametrize(
    ("kind", "folder", "old", "new"),
    [
        ("llama", "adapter", "model.layers", "layers"),
        ("llama", "adapter", "model.layers", "model.model.layers"),
        ("gpt2", "base", "transformer.", ""),
        ("neox", "adapter", "lm_head", "embed_out"),
        ("llava", "adapter", "model.language_model", "language_model.model"),
    ],
)
def test_other_spellings_of_a_name(tmp_path, kind, folder, old, new):
    targets = ["q_proj", "c_attn", "dense"] + ["lm_head"] * (kind != "llama")
    model = simple_case(tmp_path, kind, target_modules=targets)
    assert any(old in name for name in tiny.tensors(tmp_path / folder))
    tiny.rename_tensors(tmp_path / folder, old, new)
    assert_same_logits(run(tmp_path / "adapter", tmp_path / "out", "--verify"), model)


def test_a_head_stored_apart_is_not_tied_whatever_the_config_says(tmp_path):
    base = save_base(tmp_path / "base", "t5")  # as Flan-T5 is stored
    tiny.edit_tensors(base, lambda found: found | {"lm_head.weight": torch.randn(50, 16)})
    model = save_adapter(tmp_path / "adapter", load(base), lora(target_modules=["lm_head"]))
    assert_same_logits(run(tmp_path / "adapter", tmp_path / "out"), model)


def test_a_base_saved_without_its_head_is_untied_too(tmp_path):
    model = simple_case(tmp_path, "gpt2", target_modules=["wte"], task_type="CAUSAL_LM")
    tiny.edit_json(tmp_path / "base/config.json", architectures=["GPT2Model"])
    merged = tf.AutoModelForCausalLM.from_pretrained(run(tmp_path / "adapter", tmp_path / "out"))
    torch.testing.assert_close(tiny.logits(merged), tiny.logits(model))


def test_a_weight_that_nobody_saved_is_refused(tmp_path, capsys):
    model = tf.BertForSequenceClassification.from_pretrained(save_base(tmp_path / "base", "bert"))
    save_adapter(tmp_path / "adapter", model, lora(task_type="SEQ_CLS", target_modules=["query"]))
    assert "has bert.pooler.dense" in tiny.refusal(capsys, tmp_path / "adapter", tmp_path / "out")


def test_adapter_on_single_experts_from_older_transformers(tmp_path):
    simple_case(tmp_path, "mixtral", target_modules=["q_proj"])
    module = "model.layers.0.block_sparse_moe.experts.10.w3"
    A, B = torch.randn(3, 16), torch.randn(24, 3)
    factors = {f"{module}.lora_A.weight": A, f"{module}.lora_B.weight": B}
    tiny.edit_tensors(tmp_path / "adapter", lambda _: factors)
    merged = tiny.tensors(run(tmp_path / "adapter", tmp_path / "out"))
    expected = tiny.tensors(tmp_path / "base")
    expected[f"{module}.weight"] += 7 / 3 * B @ A
    torch.testing.assert_close(merged, expected)


@pytest.mark.parametrize("model_type", layout._STORED_AS_IS)
def test_models_merged_by_name_alone_are_stored_as_they_are(model_type):
    from transformers.conversion_mapping import get_model_conversion_mapping

    with torch.device("meta"):
        config = tf.AutoConfig.for_model(model_type, num_hidden_layers=1)
        model = tf.AutoModelForCausalLM.from_config(config)
    transforms = get_model_conversion_mapping(model)
    assert not any(hasattr(transform, "operations") for transform in transforms)
    assert not any(isinstance(module, tf.Conv1D) for module in model.modules())
