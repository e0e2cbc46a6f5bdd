"""Other tuners, several adapters, quantized training and real models."""

import peft
import pytest
import torch
import transformers as tf
from merge import tiny
from merge.tiny import assert_same_logits, load, lora, run, save_adapter, save_base
from tiny import needs_pinned_transformers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", lora(init_lora_weights="pissa")),
        ("llama", lora(init_lora_weights="olora")),
        ("tied", peft.LoHaConfig(r=2, alpha=5, target_modules=["q_proj", "lm_head"])),
        ("gpt2", peft.IA3Config()),
        pytest.param("dinov2", lora(), marks=needs_pinned_transformers),
    ],
    ids=["pissa", "olora", "loha on a tied head", "ia3", "fused on disk"],
)
def test_what_cannot_be_streamed_is_merged_by_peft(tmp_path, capsys, kind, config):
    model = save_adapter(tmp_path / "adapter", load(save_base(tmp_path / "base", kind)), config)
    assert_same_logits(run(tmp_path / "adapter", tmp_path / "out", "--verify"), model)
    assert "loads the model" in capsys.readouterr().err


def test_weights_scale_each_adapters_own_difference(tmp_path):
    base = save_base(tmp_path / "base")
    configs = [
        lora(),
        lora(use_dora=True, r=2, modules_to_save=["lm_head"]),
        peft.IA3Config(),
    ]
    weights, start = [0.5, -1.5, 2], tiny.tensors(base)
    expected = tiny.tensors(base)
    for seed, (config, weight) in enumerate(zip(configs, weights, strict=True)):
        model = save_adapter(tmp_path / str(seed), load(base), config, seed)
        for name, tensor in model.merge_and_unload().state_dict().items():
            expected[name] += weight * (tensor - start[name])
    adapters = [tmp_path / str(seed) for seed in range(3)]
    out = run(adapters, tmp_path / "out", "--weights", *weights, "--verify")
    torch.testing.assert_close(tiny.tensors(out), expected)


@pytest.mark.parametrize(
    ("kind", "quantize", "double"),
    [("llama", "nf4", False), ("llama", "fp4", True), ("gpt2", "nf4", True), ("llama", "int8", 0)],
)
def test_qlora_merges_into_the_base_as_it_was_quantized(tmp_path, kind, quantize, double):
    base = save_base(tmp_path / "base", kind, hidden_size=64, intermediate_size=128)
    options = {"bnb_4bit_quant_type": quantize, "bnb_4bit_use_double_quant": bool(double)}
    bits = {"load_in_8bit": True} if quantize == "int8" else {"load_in_4bit": True, **options}

    def quantized():
        return load(base, quantization_config=tf.BitsAndBytesConfig(**bits), device_map="cpu")

    save_adapter(tmp_path / "adapter", quantized(), lora(target_modules=["q_proj", "c_attn"]))
    flags = ["--quantize", quantize, *["--double_quantization"] * double]
    out = run(tmp_path / "adapter", tmp_path / "out", *flags, "--verify")
    # Dequantized, since int8 layers also round their inputs, which no plain model can imitate.
    expected = peft.PeftModel.from_pretrained(load(base), tmp_path / "adapter")
    state = quantized().dequantize().state_dict()
    for name, parameter in expected.named_parameters():
        value = state.get(name.removeprefix("base_model.model.").replace(".base_layer", ""))
        if value is not None:
            is_conv1d = kind == "gpt2" and ".c_" in name and value.dim() == 2
            parameter.data = value.float().T if is_conv1d else value.float()
    assert_same_logits(out, expected)
    plain = run(tmp_path / "adapter", tmp_path / "plain")
    assert (tiny.logits(load(plain)) - tiny.logits(expected)).abs().max() > 1e-2


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"])
def test_trained_adapter_on_a_hub_model(tmp_path, capsys, name):
    try:
        tokenizer = tf.AutoTokenizer.from_pretrained(name)
        model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip("the Hub cannot be reached")
    torch.manual_seed(0)
    model = peft.get_peft_model(model, lora(r=8, lora_alpha=16, task_type="CAUSAL_LM"))
    text = tokenizer("The harbour of Quillmarsh exports blue turnips.", return_tensors="pt")
    batch = {"input_ids": text.input_ids, "labels": text.input_ids}
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    untrained = model(**batch).loss.item()
    for _ in range(6):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval().save_pretrained(tmp_path / "adapter")

    out = run(tmp_path / "adapter", tmp_path / "out", "--verify")
    assert "verified" in capsys.readouterr().out
    trained = model(**batch).loss.item()
    assert trained < untrained - 1
    assert load(out)(**batch).loss.item() < untrained - 1
    exact = run(tmp_path / "adapter", tmp_path / "exact", "--dtype", "float32")
    assert load(exact)(**batch).loss.item() == pytest.approx(trained, abs=1e-4)
    assert tf.AutoTokenizer.from_pretrained(out).get_vocab() == tokenizer.get_vocab()
