"""What the output folder holds, and what the report says about it."""

import json
import re
import subprocess
import sys

import pytest
import torch
import transformers as tf
from merge import tiny
from merge.tiny import assert_same_logits, load, lora, run, save_adapter, save_base, simple_case

import merge_lora
from relora.formats import peft as peft_format
from relora.merge import models as merge

QUERY = "model.layers.0.self_attn.q_proj"


def test_changed_weights_are_rounded_once_and_the_rest_keep_their_bytes(tmp_path):
    base = save_base(tmp_path / "base", dtype=torch.bfloat16)
    odd = {"model.norm.weight": torch.randn(16), "steps": torch.tensor(7), "none": torch.ones(0, 2)}
    tiny.edit_tensors(base, lambda found: found | odd)
    exact = {name: tensor.double() for name, tensor in tiny.tensors(base).items()}
    for seed in (1, 2):
        save_adapter(tmp_path / str(seed), load(base), lora(target_modules=[QUERY]), seed, 0.01)
        A, B = (t.double() for _, t in sorted(tiny.tensors(tmp_path / str(seed)).items()))
        exact[f"{QUERY}.weight"] += 7 / 3 * B @ A
    expected = tiny.tensors(base) | {f"{QUERY}.weight": exact[f"{QUERY}.weight"].bfloat16()}
    out = run([tmp_path / "1", tmp_path / "2"], tmp_path / "out", "--rounding", "nearest")
    torch.testing.assert_close(tiny.tensors(out), expected, atol=0, rtol=0)


def test_a_saved_module_is_taken_exactly(tmp_path):
    simple_case(tmp_path, modules_to_save=["lm_head"])
    head = tiny.tensors(run(tmp_path / "adapter", tmp_path / "out"))["lm_head.weight"]
    assert torch.equal(head, tiny.tensors(tmp_path / "adapter")["base_model.model.lm_head.weight"])


def test_no_adapters_give_a_cast_copy(tmp_path):
    base, out = save_base(tmp_path / "base", "llava"), tmp_path / "out"
    merge.merge(base, [], out, dtype=torch.float16)
    expected = {name: tensor.half() for name, tensor in tiny.tensors(base).items()}
    torch.testing.assert_close(tiny.tensors(out), expected, atol=0, rtol=0)
    model = tf.AutoModelForImageTextToText.from_pretrained(out)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}


@pytest.mark.parametrize("form", ["safetensors", "bin", "bin before 1.6"])
def test_sharded_base_and_output(tmp_path, form):
    model = simple_case(tmp_path, "tied")
    base, state = tmp_path / "base", load(tmp_path / "base").state_dict()
    if form == "safetensors":
        load(base).save_pretrained(tmp_path / "sharded", max_shard_size="4KB")
        base = tmp_path / "sharded"
    else:
        (base / "model.safetensors").unlink()
        state[f"{QUERY}.weight"] = state[f"{QUERY}.weight"].T.contiguous().T
        homes = {name: f"part{len(name) % 2}.bin" for name in state}
        for file in set(homes.values()):
            part = {name: tensor for name, tensor in state.items() if homes[name] == file}
            torch.save(part, base / file, _use_new_zipfile_serialization=form == "bin")
        (base / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))

    out = run(tmp_path / "adapter", tmp_path / "out", "--base", base, "--max_shard_size", "5KB")
    assert_same_logits(out, model)
    index = tiny.read(out / "model.safetensors.index.json")
    shards = {path.name: tiny.load_file(path) for path in out.glob("*.safetensors")}
    assert index["weight_map"] == {name: file for file in shards for name in shards[file]}
    sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in shards.values()]
    assert len(sizes) > 2 and max(sizes) <= 5000 and sum(sizes) == index["metadata"]["total_size"]
    assert not list(out.glob("*.bin*"))


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def companions(folder):
    own = ("config.json", "generation_config.json", "model.safetensors")
    files = (path for path in folder.rglob("*") if path.is_file() and path.name not in own)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_companions_are_copied_and_training_files_are_not(tmp_path):
    simple_case(tmp_path)
    kept = ["tokenizer.model", "chat_template.jinja", "preprocessor_config.json"]
    kept = dict.fromkeys([*kept, "additional_chat_templates/tools.jinja", "LICENSE"], "{}")
    junk = dict.fromkeys(["optimizer.safetensors", "trainer_state.json"], "{}")
    put(tmp_path / "base", kept | junk | {"checkpoint.json": "{}"})
    put(tmp_path / "adapter", junk)
    tiny.edit_json(tmp_path / "base/generation_config.json", max_new_tokens=77)
    out = run(tmp_path / "adapter", tmp_path / "out")
    assert companions(out) == kept
    assert load(out).generation_config.max_new_tokens == 77


OWN = {"tokenizer.json": "own", "tokenizer_config.json": "{}"}
EMBEDDED = {"tokenizer_config.json": '{"chat_template": "embedded"}'}


@pytest.mark.parametrize(
    ("base", "adapter", "inherited"),
    [
        ({"tokenizer.model": "b", "added_tokens.json": "b", "tokenizer.json": "b"}, OWN, {}),
        ({"chat_template.jinja": "b"}, OWN, {"chat_template.jinja": "b"}),
        ({"chat_template.jinja": "b"}, OWN | EMBEDDED, {}),
        (EMBEDDED, OWN, {"chat_template.jinja": "embedded"}),
        (OWN, {"chat_template.jinja": "own"}, OWN),
    ],
)
def test_the_adapters_tokenizer_wins_but_no_template_is_lost(tmp_path, base, adapter, inherited):
    simple_case(tmp_path)
    put(tmp_path / "base", base)
    put(tmp_path / "adapter", adapter)
    assert companions(run(tmp_path / "adapter", tmp_path / "out")) == adapter | inherited


def test_report_measures_the_update_and_what_rounding_takes(tmp_path, capsys):
    simple_case(tmp_path, dtype=torch.bfloat16, target_modules=[QUERY])
    A, B = (tensor for _, tensor in sorted(tiny.tensors(tmp_path / "adapter").items()))
    update, before = 0.003 * 7 / 3 * B @ A, tiny.tensors(tmp_path / "base")[f"{QUERY}.weight"]
    out = run(tmp_path / "adapter", tmp_path / "out", "--weights", "0.003")
    moved = tiny.tensors(out)[f"{QUERY}.weight"].float() - before.float()
    printed = capsys.readouterr()
    size, lost = map(float, re.findall(r"([\d.]+)%", printed.out))
    assert "1 of 21 tensors" in printed.out and "--dtype float32" in printed.err
    assert size == pytest.approx(100 * float(update.norm() / before.float().norm()), rel=0.01)
    kept = float((moved * update).sum() / update.square().sum())
    assert lost == pytest.approx(100 * (1 - kept), abs=0.1)

    run(tmp_path / "adapter", out, "--weights", "0.003", "--dtype", "float32", "--overwrite")
    assert "lost to rounding: 0.0%" in capsys.readouterr().out
    assert tf.AutoModelForCausalLM.from_pretrained(out).dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_verify_catches_a_scale_that_is_a_tenth_off(tmp_path, monkeypatch, dtype):
    simple_case(tmp_path, dtype=dtype)
    run(tmp_path / "adapter", tmp_path / "right", "--verify")
    monkeypatch.setattr(peft_format, "rank_and_scale", lambda config, name: (3, 1.1 * 7 / 3))
    with pytest.raises(SystemExit, match="--verify failed"):
        run(tmp_path / "adapter", tmp_path / "wrong", "--verify")
    assert not list(tmp_path.glob("*wrong*"))


def test_a_run_folder_means_its_newest_checkpoint(tmp_path):
    base = save_base(tmp_path / "base")
    save_adapter(tmp_path / "run/checkpoint-9", load(base), seed=9)
    model = save_adapter(tmp_path / "run/checkpoint-10", load(base), seed=10)
    assert_same_logits(run(tmp_path / "run", tmp_path / "run/merged"), model)


def test_an_adapter_saved_beside_its_base(tmp_path):
    base = save_base(tmp_path / "base")
    model = save_adapter(base, load(base))
    assert_same_logits(run(base, tmp_path / "out"), model)


def test_the_result_does_not_depend_on_the_number_of_threads(tmp_path):
    simple_case(tmp_path, use_dora=True)
    expected = tiny.tensors(run(tmp_path / "adapter", tmp_path / "one"))
    torch.set_num_threads(3)
    try:
        found = tiny.tensors(run(tmp_path / "adapter", tmp_path / "three"))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_an_unknown_architecture_merges_by_name(tmp_path):
    model = simple_case(tmp_path, "gpt2")
    known = tiny.read(tmp_path / "base/config.json")
    tiny.edit_json(tmp_path / "base/config.json", model_type="new", architectures=["NewModel"])
    out = run(tmp_path / "adapter", tmp_path / "out")
    tiny.edit_json(out / "config.json", **known)
    assert_same_logits(out, model)


def test_an_unknown_architecture_keeps_the_float32_tensors_of_a_16_bit_base(tmp_path):
    simple_case(tmp_path, dtype=torch.bfloat16)
    tiny.edit_json(tmp_path / "base/config.json", model_type="new", architectures=["NewModel"])
    norm = {"model.norm.weight": torch.linspace(0.9, 1.1, 16)}
    tiny.edit_tensors(tmp_path / "base", lambda found: found | norm)
    found = tiny.tensors(run(tmp_path / "adapter", tmp_path / "out", "--dtype", "float16"))
    assert torch.equal(found.pop("model.norm.weight"), norm["model.norm.weight"])
    assert {tensor.dtype for tensor in found.values()} == {torch.float16}


def test_the_common_path_imports_neither_transformers_nor_peft(tmp_path):
    model = simple_case(tmp_path)
    flags = ["--adapter", tmp_path / "adapter", "--output_dir", tmp_path / "out"]
    command = [sys.executable, "-X", "importtime", merge_lora.__file__, *flags]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert re.search(r"\| +torch$", imports, re.MULTILINE)
    assert not re.search(r"\| +(transformers|peft)$", imports, re.MULTILINE)
    assert_same_logits(tmp_path / "out", model)
