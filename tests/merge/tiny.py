"""Tiny models, adapters with random factors, and ways to look at what a merge wrote."""

import json

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import merge_lora

VOCABULARY = 50
TOKENS = torch.randint(3, 40, (2, 9), generator=torch.Generator().manual_seed(0))
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
DECODER = SHAPE | {"num_key_value_heads": 2}
EXPERTS = DECODER | {"num_local_experts": 11, "num_experts_per_tok": 4, "num_hidden_layers": 1}
VISION = {"image_size": 8, "patch_size": 4, "hidden_size": 12, "intermediate_size": 20}
VISION |= {"num_hidden_layers": 2, "num_attention_heads": 2}
BART = {f"{side}_layers": 1 for side in ("encoder", "decoder")}
BART |= {f"{side}_ffn_dim": 24 for side in ("encoder", "decoder")}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "tied": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "biased": ("LlamaForCausalLM", DECODER | {"attention_bias": True, "mlp_bias": True}),
    "gpt2": ("GPT2LMHeadModel", SHAPE),
    "neox": ("GPTNeoXForCausalLM", SHAPE),
    "bert": ("BertForMaskedLM", SHAPE),
    "t5": ("T5ForConditionalGeneration", SHAPE | {"d_kv": 4, "d_ff": 24, "num_layers": 1}),
    "bart": ("BartForConditionalGeneration", BART | {"vocab_size": VOCABULARY, "d_model": 16}),
    "mixtral": ("MixtralForCausalLM", EXPERTS),
    "qwen_moe": ("Qwen3MoeForCausalLM", EXPERTS | {"moe_intermediate_size": 8}),
    "gpt_oss": ("GptOssForCausalLM", EXPERTS | {"intermediate_size": 16, "head_dim": 4}),
    "vit": ("ViTForImageClassification", VISION),
    "dinov2": ("Dinov2ForImageClassification", VISION | {"use_swiglu_ffn": True}),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_index": 49,
        },
    ),
}


def save_base(folder, kind="llama", dtype=torch.float32, **options):
    torch.manual_seed(0)
    name, shape = MODELS[kind]
    cls = getattr(tf, name)
    model = cls(cls.config_class(**json.loads(json.dumps(shape | options))))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    model.to(dtype).save_pretrained(folder)
    return folder


def load(folder, **options):
    """Load as the class that the config names, insisting that no weight is left at random."""
    cls = getattr(tf, read(folder / "config.json")["architectures"][0])
    model, info = cls.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not info["missing_keys"]
    return model


def lora(**options):
    return peft.LoraConfig(**{"r": 3, "lora_alpha": 7, "target_modules": "all-linear"} | options)


def save_adapter(folder, model, config=None, seed=1, std=0.1):
    """Move every trainable tensor off its init, save, and return the unmerged model."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, config or lora())
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += std * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def logits(model):
    inputs = {"input_ids": TOKENS}
    pixels = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    if model.config.model_type in ("vit", "dinov2"):
        inputs = {"pixel_values": pixels}
    if model.config.model_type == "llava":
        inputs = {"input_ids": torch.cat([torch.full((2, 4), 49), TOKENS], 1)}
        inputs["pixel_values"] = pixels
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = TOKENS
    return model(**inputs)[0]


def assert_same_logits(folder, model):
    torch.testing.assert_close(logits(load(folder)), logits(model), atol=5e-5, rtol=1e-4)


def run(adapter, output, *flags):
    adapters = adapter if isinstance(adapter, list) else [adapter]
    merge_lora.main([str(x) for x in ["--adapter", *adapters, "--output_dir", output, *flags]])
    return output


def refusal(capsys, adapter, output, *flags):
    """Run a merge that must exit with status 2 and write nothing, and return its error line."""
    before = set(output.parent.rglob("*"))
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        run(adapter, output, *flags)
    assert stop.value.code == 2
    assert set(output.parent.rglob("*")) == before
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("error: ")
    return last


def read(path):
    return json.loads(path.read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps(read(path) | changes))


def tensors(folder):
    files = folder.glob("*.safetensors")
    return {name: t.clone() for path in files for name, t in load_file(path).items()}


def edit_tensors(folder, edit):
    (path,) = folder.glob("*.safetensors")
    save_file(edit(tensors(folder)), path, metadata={"format": "pt"})


def rename_tensors(folder, old, new):
    edit_tensors(folder, lambda found: {key.replace(old, new): t for key, t in found.items()})


def simple_case(root, kind="llama", dtype=torch.float32, **options):
    """Save `root/base` and `root/adapter`, and return the unmerged model."""
    base = save_base(root / "base", kind, dtype)
    return save_adapter(root / "adapter", load(base), lora(**options))
