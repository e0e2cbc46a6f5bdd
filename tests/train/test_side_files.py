"""Stop tokens, tokenizers, code, paths and the trained length, in every export and merge."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import VOCAB, load, losses, save_base, tiny_config, tiny_model, train
from tokenizers import normalizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import merge_lora
from relora.data.tokens.tokenizer import find_chat_templates
from relora.formats.base_files import with_length
from relora.formats.run_folder import open_checkpoint, write_manifest
from relora.formats.side_files import copy_side_files, find_side_files
from relora.merge.tokens import check_tokenizers
from relora.util.errors import UserError

TEXT = "The Red fox 1234"


def merged(adapter, *flags):
    output = adapter.parent / f"merged_{adapter.name}{len(flags)}"
    merge_lora.main(["--adapter", str(adapter), "--output_dir", str(output), *flags])
    return output


def outputs(run):
    exports = [path for name in ("final", "adapter", "ema") if (path := run / name).exists()]
    sources = [run / "checkpoint-7", run / "warm_start", run / "adapter"]
    return exports + [merged(source) for source in sources if source.exists()]


def stops(folder):
    ids = GenerationConfig.from_pretrained(folder).eos_token_id
    return {
        *AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(torch.tensor(ids).view(-1))
    }


def edit_json(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def save_adapter(folder, base):
    config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(load(base), config).save_pretrained(folder)
    return folder


@pytest.fixture
def own_base(tmp_path, base):
    return shutil.copytree(base, tmp_path / "base")


@pytest.fixture
def chat_base(tmp_path, corpus):
    """It has ChatML's tokens, and stops at neither."""
    base = save_base(tmp_path / "base", corpus, tiny_model(vocab_size=VOCAB + 2))
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(base)
    return base


@pytest.fixture
def chats(tmp_path):
    turns = (("the" + " red" * n, "fox") for n in range(6))
    records = (json.dumps({"prompt": prompt, "completion": reply}) for prompt, reply in turns)
    (tmp_path / "pairs.jsonl").write_text("\n".join(records))
    return {"dataset": tmp_path / "pairs.jsonl", "chat_template": "chatml", "max_length": 60}


@pytest.mark.parametrize("start", ["pretrained", "warm", "random", "no generation config"])
def test_every_output_stops_where_a_response_ends(tmp_path, chat_base, chats, start):
    options = {"model_name_or_path": chat_base}
    if start == "warm":
        options |= {"warm_start_steps": 2, "ema_decay": 0.5}
    elif start == "random":
        options = {"model_config": chat_base}
    elif start == "no generation config":
        (chat_base / "generation_config.json").unlink()
    for folder in outputs(train(tmp_path / "run", **chats, **options)):
        assert stops(folder) == {"<|endoftext|>", "<|im_end|>"}, folder


def test_a_second_stage_keeps_the_side_files_of_the_first(tmp_path, chat_base, chats, corpus):
    first = train(tmp_path / "first", model_name_or_path=chat_base, **chats) / "adapter"
    edit_json(first / "generation_config.json", max_new_tokens=77)
    (first / "preprocessor_config.json").write_text('{"size": 5}')
    for folder in outputs(train(tmp_path / "run", model_name_or_path=first, dataset=corpus)):
        assert "<|im_end|>" in stops(folder)
        assert GenerationConfig.from_pretrained(folder).max_new_tokens == 77
        assert (folder / "preprocessor_config.json").read_text() == '{"size": 5}'


@pytest.mark.parametrize("method", ["relora", "full"])
def test_an_earlier_releases_checkpoint_merges_to_a_model_that_stops(
    tmp_path, chat_base, chats, method, monkeypatch
):
    run = train(tmp_path / "run", model_name_or_path=chat_base, method=method, **chats)
    manifest = open_checkpoint(old := run / "checkpoint-7").manifest
    monkeypatch.setattr("relora.formats.run_folder.FORMAT_VERSION", 2)
    for name in ("checkpoint.json", "generation_config.json"):
        (old / name).unlink()
    if method == "full":
        shutil.copy(chat_base / "generation_config.json", old)
    write_manifest(old, manifest)
    assert stops(merged(old)) == {"<|endoftext|>", "<|im_end|>"}


def test_another_tools_adapter_stops_at_its_tokenizers_end_token(tmp_path, chat_base):
    adapter = save_adapter(tmp_path / "adapter", chat_base)
    AutoTokenizer.from_pretrained(chat_base, eos_token="<|im_end|>").save_pretrained(adapter)
    assert stops(merged(adapter)) == {"<|endoftext|>", "<|im_end|>"}


def test_named_templates_outlive_a_later_tokenizer_that_has_none(tmp_path):
    named = {"default": "{{ 1 }}", "tool_use": "{{ 2 }}"}
    entries = [{"name": name, "template": text} for name, text in named.items()]
    for name, settings in (("base", {"chat_template": entries}), ("adapter", {}), ("merged", {})):
        (tmp_path / name).mkdir()
        (tmp_path / name / "tokenizer_config.json").write_text(json.dumps(settings))
    copy_side_files(find_side_files([tmp_path / "base", tmp_path / "adapter"]), tmp_path / "merged")
    assert find_chat_templates([tmp_path / "merged"]) == named


def test_the_config_beside_a_starting_adapter_reaches_every_output(tmp_path, chat_base, corpus):
    adapter = save_adapter(tmp_path / "mine", chat_base)
    shutil.copy(chat_base / "config.json", adapter)
    edit_json(adapter / "config.json", eos_token_id=VOCAB + 1, max_position_embeddings=200)
    run = train(tmp_path / "run", model_name_or_path=adapter, dataset=corpus, max_length=80)
    for folder in outputs(run):
        path = folder / "base_model_config.json" if folder.name == "adapter" else folder
        assert AutoConfig.from_pretrained(path).max_position_embeddings == 200
        assert stops(folder) == {"<|endoftext|>", "<|im_end|>"}
    assert not (run / "adapter/config.json").exists()


@pytest.mark.parametrize("step", ["post_processor", "normalizer"])
def test_every_output_tokenises_as_the_run_did(tmp_path, base, corpus, step):
    adapter, tokenizer = save_adapter(tmp_path / "mine", base), AutoTokenizer.from_pretrained(base)
    before = tokenizer(TEXT).input_ids
    opening = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    changed = normalizers.Lowercase() if step == "normalizer" else opening
    setattr(tokenizer.backend_tokenizer, step, changed)
    tokenizer.save_pretrained(adapter)
    for folder in outputs(train(tmp_path / "run", model_name_or_path=adapter, dataset=corpus)):
        found = AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
        assert found == tokenizer(TEXT).input_ids != before


def test_a_byte_level_tokenizer_that_names_llamas_class_keeps_its_spaces(tmp_path, fine_tuning):
    """As DeepSeek's do. Applied to them, that class drops every space and line break."""
    base = shutil.copytree(fine_tuning["model_name_or_path"], tmp_path / "base")
    edit_json(base / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", legacy=True)
    run = train(tmp_path / "run", **fine_tuning | {"model_name_or_path": base}, max_steps=2)
    assert losses(run) == losses(train(tmp_path / "usual", **fine_tuning, max_steps=2))
    exported = AutoTokenizer.from_pretrained(run / "final")
    assert exported.decode(exported.encode(f"{TEXT}\n.")) == f"{TEXT}\n."


def test_a_tokenizer_that_the_export_would_load_otherwise_is_refused(
    tmp_path, base, corpus, refused
):
    tiny_config("qwen2").save_pretrained(tmp_path / "shape")
    options = {"model_config": tmp_path / "shape", "tokenizer": base, "dataset": corpus}
    assert "gives other token ids" in refused(tmp_path / "run", **options)


def test_the_last_adapters_tokenizer_must_have_the_others_tokens(tmp_path, base):
    for name, added in [("none", []), ("a", ["<a>"]), ("b", ["<b>"])]:
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(added)
        tokenizer.save_pretrained(tmp_path / name)
    check_tokenizers(base, [tmp_path / "none", tmp_path / "a"], {})
    files = find_side_files([base, tmp_path / "none", tmp_path / "a"])
    assert files["tokenizer.json"] == tmp_path / "a/tokenizer.json"
    for last in ("none", "b"):
        with pytest.raises(UserError, match="different tokenizers"):
            check_tokenizers(base, [tmp_path / "a", tmp_path / last], {})


@pytest.mark.parametrize("method", ["relora", "full"])
def test_no_output_has_a_stray_file_or_a_path(tmp_path, own_base, corpus, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    strays = ["notes.py", "churn.model", "vocabulary_list.txt", "my_processor.json", "LICENSE.py"]
    for name in strays:
        (own_base / name).write_text("PRIVATE")
    needed = {"processing_x.py": "from .parts import a", "parts.py": "from . import more"}
    needed |= {"more.py": "import notes", "LICENSE-MODEL.txt": ""}
    needed["processor_config.json"] = '{"auto_map": {"AutoProcessor": "processing_x.X"}}'
    for name, text in needed.items():
        (own_base / name).write_text(text)
    edit_json(own_base / "config.json", _name_or_path="PRIVATE/first", made_in=str(tmp_path))
    edit_json(own_base / "tokenizer_config.json", special_tokens_map_file="PRIVATE/map.json")
    Path("PRIVATE").mkdir()
    options = {"dataset": shutil.copy(corpus, "PRIVATE/text.jsonl"), "method": method}
    for folder in outputs(train(tmp_path / "run", model_name_or_path=own_base, **options)):
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        files.pop("adapter_config.json", None)
        assert needed.keys() <= files.keys()
        assert not files.keys() & {"checkpoint.json", "metrics.jsonl", "optimizer.json"}
        for word in (b"PRIVATE", bytes(tmp_path)):
            assert not [name for name, content in files.items() if word in content], folder


@pytest.mark.parametrize("options", [{}, {"warm_start_steps": 2, "adapter_rank": 2}], ids=str)
def test_every_output_states_the_length_that_was_trained(tmp_path, fine_tuning, options):
    run = train(tmp_path / "run", **fine_tuning, **options, max_length=80)
    AutoModelForCausalLM.from_pretrained(run / "adapter")  # which a config.json there would break
    for folder in outputs(run):
        path = folder / "base_model_config.json" if folder.name == "adapter" else folder
        assert AutoConfig.from_pretrained(path).max_position_embeddings == 80, folder


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "yarn", "factor": 2.0},
        {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
        | {"original_max_position_embeddings": 32},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_stating_the_length_changes_no_prediction(key, rope):
    def model_of(entries):
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**json.loads(json.dumps(entries)))
        )

    config = tiny_config().to_diff_dict()
    del config["rope_parameters"]
    model = model_of(config := config | {key: rope})
    longer = model_of(with_length(config, model.config, 200))
    assert longer.config.max_position_embeddings == (64 if rope["rope_type"] == "dynamic" else 200)
    ids = torch.arange(150)[None]
    assert torch.equal(model(ids).logits, longer(ids).logits)
