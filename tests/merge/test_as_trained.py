"""A merge reproduces the trained model: its config, its base's quantization and its last step."""

import json
import shutil

import pytest
import torch
import transformers as tf
from merge import tiny
from merge.tiny import assert_same_logits, load, lora, refusal, run, save_adapter, save_base

from relora.formats.layout import build_config
from relora.formats.model_config import changed_config
from relora.formats.peft import read_peft
from relora.formats.saved_model import find_model
from relora.formats.transformers_model import load_model
from relora.util.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def put(path, content):
    path.write_text(json.dumps(content))


def test_the_config_beside_an_adapter_counts_in_both_scripts(tmp_path):
    base, adapter = save_base(tmp_path / "base"), tmp_path / "adapter"
    model = load(base, rope_parameters=LINEAR, max_position_embeddings=9000, rms_norm_eps=0.1)
    tuned = save_adapter(adapter, model)
    model.config.save_pretrained(adapter)
    tiny.edit_json(adapter / "config.json", use_cache=False, dtype="float16", eos_token_id=7)
    out = run(adapter, tmp_path / "out", "--verify")
    assert_same_logits(out, tuned)
    assert tiny.read(out / "generation_config.json")["eos_token_id"] == [2, 7]
    low = run(adapter, tmp_path / "low", "--to_peft", "--rank", 3)
    assert_same_logits(run(low, tmp_path / "from_low"), tuned)

    assert find_model(str(adapter)).adapter == adapter
    loaded = load_model(base, changes=read_peft(adapter).model_config)
    for config in (tiny.read(out / "config.json"), loaded.base_files.config_of(loaded.model)):
        assert (config["rope_parameters"], config["max_position_embeddings"]) == (LINEAR, 9000)
        assert (config["use_cache"], config["dtype"]) == (True, "float32")


@pytest.mark.parametrize(
    "base",
    [
        {"rope_theta": 9.0, "rope_scaling": None},
        {"rope_theta": 9.0, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 9.0}},
    ],
)
@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({"rope_parameters": LINEAR}, LINEAR),
        ({"rope_parameters": PLAIN}, PLAIN),
        ({"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}, LINEAR),
        ({"rope_theta": 500.0, "rope_scaling": None}, PLAIN),
    ],
)
def test_either_form_of_rope_overrides_either(tmp_path, base, changes, wanted):
    config = changed_config(base, changes)
    assert build_config(tf.LlamaConfig, config, tmp_path).rope_parameters == wanted
    assert changed_config(config, changes) == config


def test_a_classifier_keeps_the_names_of_its_labels(tmp_path):
    labels = {0: "no", 1: "maybe", 2: "yes"}
    base = save_base(tmp_path / "base")
    model = tf.LlamaForSequenceClassification.from_pretrained(base, id2label=labels)
    tuned = save_adapter(tmp_path / "adapter", model, lora(task_type="SEQ_CLS"))
    model.config.save_pretrained(tmp_path / "adapter")
    out = run(tmp_path / "adapter", tmp_path / "out", "--verify")
    assert_same_logits(out, tuned)
    assert load(out).config.id2label == labels


@pytest.mark.parametrize(("kind", "key"), [("llama", "hidden_size"), ("gpt2", "n_positions")])
def test_a_config_that_contradicts_the_bases_shapes_is_refused(tmp_path, capsys, kind, key):
    tiny.simple_case(tmp_path, kind)
    put(tmp_path / "adapter/config.json", {key: 4096})
    assert "4096" in refusal(capsys, tmp_path / "adapter", tmp_path / "out")


def test_adapters_with_different_configs_are_refused(tmp_path, capsys):
    base = save_base(tmp_path / "base")
    for name, value in [("a", 0.1), ("b", 0.2)]:
        save_adapter(tmp_path / name, load(base))
        put(tmp_path / name / "config.json", {"rms_norm_eps": value})
    assert "rms_norm_eps" in refusal(capsys, [tmp_path / "a", tmp_path / "b"], tmp_path / "out")


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("config.json", {"quantization_config": {"quant_method": "bitsandbytes"} | NF4}),
        ("args.json", {"quant_method": "bnb", "quant_bits": 4} | NF4),
    ],
)
def test_qlora_is_merged_into_the_base_that_its_folder_records(tmp_path, capsys, file, content):
    tiny.simple_case(tmp_path)
    adapter = tmp_path / "adapter"
    exact = tiny.tensors(run(adapter, tmp_path / "exact"))
    seen = run(adapter, tmp_path / "seen", "--quantize", "nf4", "--double_quantization")
    put(adapter / file, content)
    capsys.readouterr()
    torch.testing.assert_close(tiny.tensors(run(adapter, tmp_path / "out")), tiny.tensors(seen))
    assert "base: rounded to nf4" in capsys.readouterr().out
    found = tiny.tensors(run(adapter, tmp_path / "none", "--quantize", "none"))
    torch.testing.assert_close(found, exact)


def test_layers_that_qlora_skipped_stay_exact_and_other_quantizers_are_refused(tmp_path, capsys):
    tiny.simple_case(tmp_path, target_modules=["q_proj"])
    config = tmp_path / "adapter/config.json"
    put(config, {"quantization_config": NF4 | {"llm_int8_skip_modules": ["lm_head", "up_proj"]}})
    before = tiny.tensors(tmp_path / "base")
    after = tiny.tensors(run(config.parent, tmp_path / "out"))
    for name in (name for name in before if "_proj" in name):
        assert torch.equal(before[name], after[name]) == ("up_proj" in name)
    put(config, {"quantization_config": {"quant_method": "hqq"}})
    assert "--quantize none" in refusal(capsys, config.parent, tmp_path / "other")


@pytest.fixture
def trainers_folder(tmp_path):
    """Return an output folder of transformers' Trainer, and its newest checkpoint's model."""
    base = save_base(tmp_path / "base")
    save_adapter(tmp_path / "run/checkpoint-9", load(base), seed=9)
    return tmp_path / "run", save_adapter(tmp_path / "run/checkpoint-10", load(base), seed=10)


def test_another_tools_run_means_its_last_step(tmp_path, capsys, trainers_folder):
    folder, newest = trainers_folder
    (folder / "last").symlink_to("checkpoint-10")
    assert_same_logits(run(folder, tmp_path / "newest"), newest)
    put(folder / "trainer_state.json", {"global_step": 12})
    assert "reached step 12" in refusal(capsys, folder, tmp_path / "out")
    final = save_adapter(folder / "final_lora", load(tmp_path / "base"), seed=12)
    assert "final_lora" in refusal(capsys, folder, tmp_path / "out")
    shutil.copytree(folder / "final_lora", folder, dirs_exist_ok=True)
    assert_same_logits(run(folder, tmp_path / "final"), final)
    put(folder / "trainer_state.json", {"global_step": 9})
    assert "reached step 10" in refusal(capsys, folder, tmp_path / "out")


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_damaged_newest_checkpoint_is_not_passed_over(tmp_path, capsys, trainers_folder, file):
    (trainers_folder[0] / "checkpoint-10" / file).unlink()
    assert "checkpoint-10" in refusal(capsys, trainers_folder[0], tmp_path / "out")


def test_a_whole_model_beside_an_adapter_is_not_guessed_at(tmp_path, capsys):
    tuned = tiny.simple_case(tmp_path)
    adapter = shutil.copytree(tmp_path / "base", tmp_path / "adapter", dirs_exist_ok=True)
    assert "--base" in refusal(capsys, adapter, tmp_path / "out")
    assert_same_logits(run(adapter, tmp_path / "out", "--base", adapter), tuned)
    with pytest.raises(UserError, match="a model and an adapter"):
        find_model(str(adapter))


def test_an_adapter_on_an_adapter_is_refused(tmp_path):
    tiny.simple_case(tmp_path)
    second = shutil.copytree(tmp_path / "adapter", tmp_path / "second")
    first = str(tmp_path / "adapter")
    tiny.edit_json(second / "adapter_config.json", base_model_name_or_path=first)
    with pytest.raises(UserError, match="an adapter of its own"):
        find_model(str(second))
