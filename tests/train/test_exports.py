"""What final/ and adapter/ hold beside the trained weights."""

import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from tiny import save_base, tiny_config, tiny_model, train
from transformers import AutoConfig, AutoTokenizer

import merge_lora


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def old_base(tmp_path, corpus):
    """As transformers 4 wrote it, with a tensor and files that training does not use."""
    base = save_base(tmp_path / "base", corpus, tiny_model("qwen2").bfloat16())
    config = {
        k: v
        for k, v in config_in(base).items()
        if k not in ("rope_parameters", "dtype", "layer_types")
    }
    config |= {"rope_theta": 5e5, "torch_dtype": "bfloat16", "transformers_version": "4.40.0"}
    (base / "config.json").write_text(json.dumps(config))
    tensors = {name: t.clone() for name, t in load_file(base / "model.safetensors").items()}
    save_file(
        tensors | {"mtp.norm.weight": torch.arange(32.0).bfloat16()}, base / "model.safetensors"
    )
    (base / "preprocessor_config.json").write_text("{}")
    (base / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return base


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({}, {}),
        ({"warm_start_steps": 2}, {}),
        ({"method": "full"}, {}),
        ({"target_modules": "lm_head"}, {"tie_word_embeddings": False}),
        ({"export_dtype": "float16"}, {"torch_dtype": "float16"}),
        ({"method": "llamapro"}, {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3}),
    ],
    ids=str,
)
def test_final_is_the_base_but_for_what_the_run_changed(
    tmp_path, old_base, corpus, options, changed
):
    settings = {"model_name_or_path": old_base, "dataset": corpus, "save_steps": 4} | options
    first = train(tmp_path / "first", **settings)
    run = train(tmp_path / "run", **settings, resume_from_checkpoint=first / "checkpoint-4")
    merge_lora.main(["--adapter", str(run), "--output_dir", str(tmp_path / "merged")])
    assert config_in(run / "final") == config_in(old_base) | changed
    assert config_in(tmp_path / "merged")["rope_theta"] == 5e5
    for folder in (run / "final", tmp_path / "merged"):
        assert load_file(folder / "model.safetensors")["mtp.norm.weight"].tolist() == [*range(32)]
    for name in ("preprocessor_config.json", "tokenizer_config.json", "generation_config.json"):
        assert (run / "final" / name).read_bytes() == (old_base / name).read_bytes()


def test_a_random_init_keeps_the_keys_of_its_config(tmp_path, corpus):
    config = tiny_config().to_diff_dict() | {"rope_theta": 5e5}
    del config["rope_parameters"]
    (tmp_path / "shape.json").write_text(json.dumps(config))
    run = train(
        tmp_path / "run", model_config=tmp_path / "shape.json", dataset=corpus, warm_start_steps=2
    )
    assert config_in(run / "final")["rope_theta"] == 5e5
    assert AutoConfig.from_pretrained(run / "final").rope_parameters["rope_theta"] == 5e5


def test_the_template_of_the_run_replaces_that_of_the_base(tmp_path, old_base):
    settings = {"eos_token": "<|endoftext|>", "chat_template": "{{ 'old' }}"}
    (old_base / "tokenizer_config.json").write_text(json.dumps(settings))
    records = (json.dumps({"prompt": "the" * n, "completion": "fox"}) for n in range(1, 10))
    (data := tmp_path / "chats.jsonl").write_text("\n".join(records))
    run = train(
        tmp_path / "run",
        model_name_or_path=old_base,
        dataset=data,
        chat_template="plain",
        max_length=60,
    )
    template = AutoTokenizer.from_pretrained(run / "final").chat_template
    stored = json.loads((run / "final/tokenizer_config.json").read_text())["chat_template"]
    assert "old" not in template and stored == template


@pytest.mark.parametrize("export", ["final", "adapter"])
def test_the_card_describes_the_run_without_its_paths(
    tmp_path, old_base, corpus, export, monkeypatch
):
    data = shutil.copy(corpus, tmp_path / "my ``` notes.jsonl")
    run = train(
        tmp_path / "run", model_name_or_path=old_base, dataset=data, cache_dir=tmp_path / "cache"
    )
    card = ModelCard.load(run / export / "README.md")
    loss = json.loads((run / "checkpoint-7/checkpoint.json").read_text())["eval_loss"]
    assert card.data.license == "apache-2.0" and card.data.base_model is None
    assert all(
        part in card.text for part in ("my ``` notes", "````yaml", "lora_r: 3", str(round(loss, 4)))
    )
    assert not any(part in card.content for part in (tmp_path.name, str(tmp_path.parent)))
    monkeypatch.chdir(tmp_path)
    exec(card.text.split("```python")[1].split("```")[0], names := {"folder": run / export})
    assert (
        names["model"](**names["tokenizer"]("the fox", return_tensors="pt")).logits.isfinite().all()
    )
