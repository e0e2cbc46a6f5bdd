"""A base that is stored quantized is refused, with a command that dequantizes it."""

import json
import shlex

import pytest
import torch
import transformers as tf
from merge import tiny
from merge.tiny import load, refusal, run, save_base
from tiny import tiny_config, train

from relora.formats.saved_model import find_model
from relora.formats.transformers_model import load_model
from relora.merge import dequantize
from relora.util.errors import UserError

FP8 = {"quant_method": "fp8", "weight_block_size": [8, 8]}


def to_fp8(base, suffix, rows, columns):
    """Quantize the base with a scale per block of this size, and return the dequantized values."""
    torch.manual_seed(0)
    exact, stored = tiny.tensors(base), tiny.tensors(base)
    for name in [name for name in exact if name.endswith("_proj.weight")]:
        height, width = exact[name].shape
        scale = torch.rand(-(-height // rows), -(-width // columns)) / 100 + 0.01
        each = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:height, :width]
        stored[name] = (exact[name] / each).to(torch.float8_e4m3fn)
        stored[name + suffix] = scale if scale.numel() > 1 else scale.squeeze()
        stored[name.replace("weight", "input_scale")] = torch.ones(())
        exact[name] = (stored[name].float() * each).bfloat16()
    tiny.edit_tensors(base, lambda _: stored)
    return exact


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("config.json", {"compression_config": {"quant_method": "compressed-tensors"}}),
        ("config.json", {"text_config": {"quantization_config": FP8}}),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
    ],
)
def test_any_config_that_says_so_is_refused_before_weights_are_read(tmp_path, file, content):
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(UserError, match=r"relora\.merge\.dequantize"):
        find_model(str(tmp_path))


@pytest.mark.parametrize(
    ("suffix", "block"), [("_scale", (99, 99)), ("_scale", (1, 99)), ("_scale_inv", (16, 16))]
)
def test_the_command_in_the_refusal_gives_a_base_that_works(tmp_path, capsys, suffix, block):
    tiny.simple_case(tmp_path)
    exact = to_fp8(tmp_path / "base", suffix, *block)
    with pytest.raises(UserError, match=r"relora\.merge\.dequantize"):
        load_model(tmp_path / "base")
    command = refusal(capsys, tmp_path / "adapter", tmp_path / "out").partition("python -m ")[2]
    module, model, _ = shlex.split(command)
    assert module == dequantize.__name__
    dequantize.main([model, str(tmp_path / "plain")])
    torch.testing.assert_close(tiny.tensors(tmp_path / "plain"), exact, rtol=0, atol=0)
    run(tmp_path / "adapter", tmp_path / "out", "--base", tmp_path / "plain")


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_dequantizing_agrees_with_transformers(tmp_path, kind):
    if kind == "fp8":
        base, entries = save_base(tmp_path / "base", dtype=torch.bfloat16), FP8
        to_fp8(base, "_scale_inv", 8, 8)
        options = tf.FineGrainedFP8Config(dequantize=True)
    else:
        base = save_base(tmp_path / "base", "gpt_oss", hidden_size=64, intermediate_size=32)
        stored, entries = tiny.tensors(base), {"quant_method": "mxfp4"}
        for name in [name for name in stored if stored[name].ndim == 3]:
            experts, inputs, outputs = stored.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            stored[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            stored[f"{name}_scales"] = torch.randint(120, 127, groups, dtype=torch.uint8)
        tiny.edit_tensors(base, lambda _: stored)
        options = tf.Mxfp4Config(dequantize=True)
    tiny.edit_json(base / "config.json", quantization_config=entries)
    dequantize.main([str(base), str(tmp_path / "plain")])
    wanted = load(base, quantization_config=options).to(torch.bfloat16).state_dict()
    found = load_model(tmp_path / "plain").model.to(torch.bfloat16).state_dict()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_other_codes_are_not_dequantized(tmp_path):
    base = save_base(tmp_path / "base")
    tiny.edit_tensors(base, lambda found: {key: t.to(torch.int8) for key, t in found.items()})
    with pytest.raises(SystemExit):
        dequantize.main([str(base), str(tmp_path / "plain")])
    assert not (tmp_path / "plain").exists()


def test_a_random_init_takes_only_the_shape_of_a_quantized_model(tmp_path, corpus):
    tiny_config(quantization_config=FP8).save_pretrained(tmp_path / "shape")
    out = train(tmp_path / "run", model_config=tmp_path / "shape", dataset=corpus)
    assert "quantization_config" not in tiny.read(out / "final/config.json")
