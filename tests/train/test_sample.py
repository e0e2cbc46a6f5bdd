"""What --sample_prompt shows."""

import json
import shutil
import weakref

import pytest
from huggingface_hub import list_repo_files
from tiny import train
from transformers import AutoTokenizer

import train_relora
from relora.run.export import sample
from relora.weights.precision import QuantizedLinear


def test_a_chat_is_sampled_through_its_template_until_it_stops(tmp_path, base, capsys):
    chats = tmp_path / "chats.jsonl"
    chats.write_text(json.dumps([{"prompt": f"fox {n}", "response": "tree"} for n in range(20)]))
    options = {"method": "full", "max_steps": 40, "learning_rate": 0.02, "max_length": 60}
    train(
        tmp_path / "run", model_name_or_path=base, dataset=chats, sample_prompt="fox 3", **options
    )
    shown = capsys.readouterr().out
    assert "### User:\nfox 3\n\n### Assistant:\ntree<|endoftext|>\n" in shown
    assert "stopped by itself" in shown


def test_text_is_continued_as_far_as_there_is_room(tmp_path, fine_tuning, capsys):
    train(tmp_path, **fine_tuning, max_steps=1, sample_prompt="é" * 31)  # 62 of 64 positions
    shown = capsys.readouterr().out
    assert f"A sample:\n\n{'é' * 31}" in shown and "had not stopped after 2 tokens" in shown
    train(
        tmp_path, **fine_tuning, max_steps=1, sample_prompt="é" * 40, resume_from_checkpoint="auto"
    )
    assert "No sample" in capsys.readouterr().out


def test_the_sample_and_the_exports_prompt_as_training_did(tmp_path, base, capsys):
    default = (
        "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"
        "{% if add_generation_prompt and enable_thinking is false %}[quick]{% endif %}"
    )
    named = {"default": default, "tool_use": "{{ tools | tojson }}" + default}
    shutil.copytree(base, model := tmp_path / "model")
    AutoTokenizer.from_pretrained(base, chat_template=named).save_pretrained(model)
    chats = tmp_path / "chats.jsonl"
    chats.write_text(json.dumps([{"prompt": f"fox {n}", "response": "tree"} for n in range(20)]))
    options = {"dataset": chats, "method": "lora", "max_steps": 1, "sample_prompt": "fox"}
    first = train(tmp_path / "first", model_name_or_path=model, **options)
    assert "A sample:\n\nfox[quick]" in capsys.readouterr().out
    assert "enable_thinking: false" in (first / "final/README.md").read_text()
    second = train(tmp_path / "second", model_name_or_path=first / "adapter", **options)
    for export in (first / "final", first / "adapter", second / "final"):
        assert AutoTokenizer.from_pretrained(export).chat_template == named


@pytest.mark.parametrize("options", [{"warm_start_steps": 2}, {"quantize": "nf4"}], ids=str)
def test_a_model_loads_only_once_the_last_is_freed(tmp_path, fine_tuning, monkeypatch, options):
    earlier, quantized, load_weights = [], [], train_relora.load_weights

    def watched(*arguments):
        assert not any(parameter() is not None for parameter in earlier)
        weights, selection = load_weights(*arguments)
        earlier.extend(map(weakref.ref, weights.model.parameters()))
        quantized.append(any(isinstance(m, QuantizedLinear) for m in weights.model.modules()))
        return weights, selection

    for module in (train_relora, sample):
        monkeypatch.setattr(module, "load_weights", watched)
    train(tmp_path, **fine_tuning, **options, sample_prompt="fox")
    assert quantized == ([True] * 2 if "quantize" in options else [False] * 3)


def test_a_failed_sample_does_not_cost_the_upload(tmp_path, fine_tuning, hub, refused, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    monkeypatch.setattr(sample, "generate", fail)
    upload = {"push_to_hub": True, "hub_model_id": "me/tuned"}
    assert "while sampling" in refused(tmp_path, **fine_tuning, **upload, sample_prompt="fox")
    assert "model.safetensors" in list_repo_files("me/tuned")
