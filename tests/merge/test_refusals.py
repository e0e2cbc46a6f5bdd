"""Bad input ends in a one-line error that names the cause, and no file is changed."""

import errno
import json
import os
import shutil
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import torch
from merge import tiny
from merge.tiny import load, refusal, run, save_adapter, save_base

from relora.merge import models as merge

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("original")
    tiny.simple_case(root)
    return root


@pytest.fixture
def root(original, tmp_path):
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    named = {"base_model_name_or_path": str(tmp_path / "base")}
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", **named)
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def copied(found, old, new):
    return found | {key.replace(old, new): t.clone() for key, t in found.items() if old in key}


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda found: {}, "no LoRA factors"),
        (lambda found: {A: found[A]}, "q_proj lacks its LoRA B"),
        (lambda found: found | {B: found[B] * torch.nan}, "q_proj in"),
        (lambda found: found | {B: torch.zeros(0)}, "empty"),
        (lambda found: found | {B: torch.ones(17, 3)}, "q_proj (17, 16) does not fit"),
        (lambda found: found | {f"{QUERY}.lora_C.weight": torch.ones(1)}, "lora_C"),
        (lambda found: found | {f"{QUERY}.lora_magnitude_vector": torch.ones(16)}, "magnitude"),
        (lambda found: found | {"v_head.weight": torch.ones(1)}, "v_head.weight"),
        (lambda found: found | {"model.norm.weight": torch.ones(5)}, "model.norm.weight (5,)"),
        (lambda found: found | {"model.norm.weight": torch.ones(16) / 0}, "model.norm.weight"),
        (lambda found: copied(found, "layers.0", "layers.7"), "layers.7"),
        (lambda found: copied(found, "model.layers.0", "layers.0"), "twice"),
    ],
)
def test_every_adapter_tensor_is_used_once_or_named(root, capsys, edit, cause):
    tiny.edit_tensors(root / "adapter", edit)
    assert cause in refusal(capsys, root / "adapter", root / "out")


def test_an_untrained_adapter_is_refused(root, capsys):
    tiny.edit_tensors(root / "adapter", lambda found: {key: 0 * t for key, t in found.items()})
    assert "are zero" in refusal(capsys, root / "adapter", root / "out")


def test_an_untrained_layer_warns(root, capsys):
    tiny.edit_tensors(root / "adapter", lambda found: found | {B: torch.zeros(16, 3)})
    run(root / "adapter", root / "out")
    printed = capsys.readouterr()
    assert "1 of the 14 updates" in printed.err and "13 of 21 tensors" in printed.out


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"r": 8}, "has rank 3"),
        ({"lora_alpha": "7"}, "lora_alpha"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"peft_type": "lora"}, "peft_type"),
        ({"use_dora": True}, "lacks its LoRA magnitude"),
        ({"init_lora_weights": "lora_ga"}, "lora_ga changed the base"),
        ({"init_lora_weights": "corda"}, "corda changed the base"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4 changed the base"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"peft_type": "IA3"}, "only one of the adapter and the model"),
        ({"base_model_name_or_path": None}, "--base"),
        ({"base_model_name_or_path": "/moved/away"}, "--base"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapter_configs_that_would_merge_wrongly(root, capsys, changes, cause):
    tiny.edit_json(root / "adapter/adapter_config.json", **changes)
    assert cause in refusal(capsys, root / "adapter", root / "out")


def test_prompt_tuning_has_no_merged_form(root, capsys):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    save_adapter(root / "prompt", load(root / "base"), config)
    assert "no merged form" in refusal(capsys, root / "prompt", root / "out")


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes", "fp8"])
def test_quantized_bases_are_refused_by_name(root, capsys, method):
    tiny.edit_json(root / "base/config.json", quantization_config={"quant_method": method})
    assert f"with {method}" in refusal(capsys, root / "adapter", root / "out")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_quantized_weights_are_noticed_without_a_config(root, capsys, dtype):
    tiny.edit_tensors(root / "base", lambda found: {key: t.to(dtype) for key, t in found.items()})
    assert str(dtype) in refusal(capsys, root / "adapter", root / "out")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--weights", "1", "2"], "--weights"),
        (["--weights", "nan"], "--weights"),
        (["--weights", "1e9", "--dtype", "float16"], "infinite in torch.float16"),
        (["--max_shard_size", "big"], "5GB"),
        (["--double_quantization"], "--quantize"),
        (["--to_peft"], "already"),
        (["--to_peft", "--verify"], "--verify"),
        (["--verfy"], "--verfy"),
    ],
)
def test_bad_flags(root, capsys, flags, cause):
    assert cause in refusal(capsys, root / "adapter", root / "out", *flags)


def test_a_cast_that_overflows_an_untouched_tensor(root, capsys):
    tiny.edit_tensors(root / "base", lambda t: t | {"model.norm.weight": torch.full((16,), 1e6)})
    assert "model.norm" in refusal(capsys, root / "adapter", root / "out", "--dtype", "float16")


def test_adapters_of_different_bases(root, capsys):
    save_adapter(root / "other", load(save_base(root / "base2")))
    assert "base2" in refusal(capsys, [root / "adapter", root / "other"], root / "out")


@pytest.mark.parametrize("typed", ["./adaptr", "adaptr", "base/../adaptr", "adapter/nothing"])
def test_a_mistyped_path_is_not_a_hub_error(root, capsys, monkeypatch, typed):
    def not_found(*args, **kwargs):
        raise OSError("401 Client Error")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", not_found)
    monkeypatch.chdir(root)
    line = refusal(capsys, typed, root / "out")
    assert f"there is no folder {typed}" in line and "401" not in line


@pytest.mark.parametrize("shard", ["../model.safetensors", "/model.safetensors", "..\\m", 7])
def test_an_index_cannot_point_outside_its_folder(root, capsys, shard):
    (root / "base/model.safetensors").rename(root / "model.safetensors")
    index = json.dumps({"weight_map": {"lm_head.weight": shard}})
    (root / "base/model.safetensors.index.json").write_text(index)
    assert "not a file beside it" in refusal(capsys, root / "adapter", root / "out")


def test_an_index_that_lists_more_than_the_shards_hold(root, capsys):
    (root / "base/model.safetensors").rename(root / "base/a.safetensors")
    index = json.dumps({"weight_map": {"lost.weight": "a.safetensors"}})
    (root / "base/model.safetensors.index.json").write_text(index)
    assert "lost.weight" in refusal(capsys, root / "adapter", root / "out")


@pytest.mark.parametrize("name", ["adapter/adapter_model.bin", "m_step_1.pt"])
def test_a_pickle_is_never_executed(root, capsys, name):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(root / "executed"),)

    (root / "adapter/adapter_model.safetensors").unlink()
    torch.save({"x": MakesAFolder()}, root / name)
    assert "more than tensors" in refusal(capsys, root / name, root / "out")
    assert not (root / "executed").exists()


@pytest.mark.parametrize("output", ["base", "adapter", "base/inside", ".", "link"])
@pytest.mark.parametrize("flags", [[], ["--to_peft", "--rank", 2]], ids=str)
def test_an_input_is_never_the_output(root, capsys, output, flags):
    (root / "link").symlink_to(root / "base")
    before = contents(root)
    error = refusal(capsys, root / "adapter", root / output, "--overwrite", *flags)
    assert "overlaps the input" in error
    assert contents(root) == before


@pytest.mark.parametrize("output", ["notes", "notes/out", "work"])
def test_places_that_cannot_become_the_output(root, capsys, monkeypatch, output):
    (root / "notes").write_text("mine")
    (root / "work").mkdir()
    monkeypatch.chdir(root / "work")
    assert output in refusal(capsys, root / "adapter", root / output, "--overwrite")


def test_a_model_in_the_hubs_cache_is_never_the_output(root, capsys, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(root / "cache"))
    cached = shutil.copytree(root / "base", root / "cache/models--me--m/snapshots/abc")
    flags = ["--base", "me/m", "--to_peft", "--rank", 1, "--overwrite"]
    assert "Hub cache" in refusal(capsys, root / "adapter", cached, *flags)


def test_the_target_of_a_linked_input_is_never_the_output(root, capsys):
    shutil.copytree(root / "base", root / "links", copy_function=os.symlink)
    flags = ["--base", root / "links", "--overwrite"]
    assert "overlaps the input" in refusal(capsys, root / "adapter", root / "base", *flags)


def test_an_existing_folder_is_replaced_whole_or_kept_whole(root, capsys, monkeypatch):
    out = run(root / "adapter", root / "out", "--max_shard_size", "5KB")
    before = contents(root)
    assert "--overwrite" in refusal(capsys, root / "adapter", out)

    def full_disk(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(merge, "copy_side_files", full_disk)
        assert "disk is full" in refusal(capsys, root / "adapter", out, "--overwrite")
    assert contents(root) == before
    run(root / "adapter", out, "--overwrite")
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]


def test_too_little_disk_is_said_before_the_work(root, capsys, monkeypatch):
    size = sum(tensor.nbytes for tensor in tiny.tensors(root / "base").values())
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size * 0.75))
    assert "MB free" in refusal(capsys, root / "adapter", root / "out")
    run(root / "adapter", root / "out", "--dtype", "bfloat16")


@pytest.mark.parametrize("flags", [["--verify"], ["--dtype", "bfloat16"]])
def test_nan_in_a_tensor_that_the_adapter_leaves_alone(tmp_path, capsys, flags):
    tiny.simple_case(tmp_path)
    name = "model.embed_tokens.weight"
    tiny.edit_tensors(
        tmp_path / "base",
        lambda found: found | {name: found[name].index_fill(0, torch.tensor(1), torch.nan)},
    )
    assert f"{name} holds NaN" in refusal(capsys, tmp_path / "adapter", tmp_path / "out", *flags)


@pytest.mark.parametrize("part", ["lora_magnitude_vector", "lm_head"])
@pytest.mark.parametrize("flags", [[], ["--to_peft", "--rank", "2"]])
def test_nan_outside_an_adapters_factors(tmp_path, capsys, part, flags):
    tiny.simple_case(tmp_path, use_dora=True, modules_to_save=["lm_head"])
    tiny.edit_tensors(
        tmp_path / "adapter",
        lambda found: found | {key: t * torch.nan for key, t in found.items() if part in key},
    )
    assert "NaN" in refusal(capsys, tmp_path / "adapter", tmp_path / "out", *flags)
