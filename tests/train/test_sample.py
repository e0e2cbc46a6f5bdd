"""What --sample_prompt shows."""

import json
import shutil

from tiny import train
from transformers import AutoTokenizer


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
