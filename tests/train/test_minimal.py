"""minimal_relora.py is the trainer's specification: on the same batches, both give one model."""

import json
import re
import sys

import pytest
import torch
from tiny import (
    ROOT,
    arguments,
    eval_losses,
    losses,
    run_process,
    save_base,
    tiny_model,
    torchrun,
    train,
    weights,
    write_corpus,
)
from transformers import AutoTokenizer

import minimal_relora

SCRIPT = ROOT / "minimal_relora.py"
RECORDS = 6  # each step takes them all, since the two scripts shuffle differently
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def write_data(path, kind, seed, count):
    lines = write_corpus(path, seed, 4 * count).read_text().splitlines()
    if kind == "text":
        path.write_text("\n".join(lines[:count]))
        return path
    texts = iter(json.loads(line)["text"][:30].strip() for line in lines)
    turns = (["user", "assistant"] * (1 + number % 2) for number in range(count))
    chats = ([{"role": role, "content": next(texts)} for role in roles] for roles in turns)
    path.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    return path


@pytest.fixture
def options_for(tmp_path, corpus, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))

    def make(kind, model):
        base = save_base(tmp_path / "base", corpus, model)
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.chat_template = TEMPLATE
        tokenizer.save_pretrained(base)
        options = {"model_name_or_path": base, "max_length": 128, "max_steps": 8}
        options |= {"dataset": write_data(tmp_path / "train.jsonl", kind, 1, RECORDS)}
        options |= {"eval_dataset": write_data(tmp_path / "eval.jsonl", kind, 2, 3)}
        options |= {"warmup_steps": 2, "relora_warmup_steps": 2, "eval_steps": 4, "save_steps": 4}
        batch = {"per_device_train_batch_size": RECORDS, "total_batch_size": None}
        return options | batch | {"logging_steps": None}

    return make


def printed_losses(printed, kind):
    return [float(loss) for loss in re.findall(rf"step \d+: {kind} (\S+)", printed)]


def assert_like_the_trainer(folder, printed, options):
    run = train(folder.with_name("trainer"), **options | {"logging_steps": 1}, packing=False)
    assert printed_losses(printed, "loss") == pytest.approx(losses(run), abs=1e-5)
    assert printed_losses(printed, "eval loss") == pytest.approx(eval_losses(run), abs=1e-5)
    torch.testing.assert_close(weights(folder / "final"), weights(run / "final"), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("kind", "architecture", "shape"),
    [
        ("text", "llama", {}),
        ("chats", "qwen2", {}),
        ("text", "gpt2", {"n_positions": 128, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    ],
)
def test_it_equals_the_trainer(tmp_path, options_for, capsys, kind, architecture, shape):
    options = options_for(kind, tiny_model(architecture, **shape))
    minimal_relora.main(arguments(output_dir=tmp_path / "minimal", **options))
    assert_like_the_trainer(tmp_path / "minimal", capsys.readouterr().out, options)


def test_a_resume_is_exact_and_a_used_folder_is_refused(tmp_path, options_for, capsys):
    """With dropout, tied embeddings, and batches that cross the end of an epoch."""
    options = options_for("text", tiny_model("gpt2", n_positions=128))
    options["per_device_train_batch_size"] = 4
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    minimal_relora.main(arguments(output_dir=whole, **options))
    resume = {"resume_from_checkpoint": whole / "checkpoint-4"}
    minimal_relora.main(arguments(output_dir=resumed, **options, **resume))
    torch.testing.assert_close(weights(whole / "final"), weights(resumed / "final"), rtol=0, atol=0)
    with pytest.raises(SystemExit, match="2"):
        minimal_relora.main(arguments(output_dir=whole, **options))
    assert "--output_dir" in capsys.readouterr().err


def test_a_template_that_rewrites_earlier_turns_is_refused(base):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = "{{ messages | length }}" + TEMPLATE
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    with pytest.raises(SystemExit, match=r"train_relora\.py"):
        minimal_relora.tokenize({"messages": chat}, tokenizer, 64)


@pytest.mark.slow
def test_two_processes_equal_the_trainer(tmp_path, options_for):
    options = options_for("chats", tiny_model())
    halves = options | {"per_device_train_batch_size": RECORDS // 2}
    done = run_process(torchrun(2, SCRIPT, *arguments(output_dir=tmp_path / "two", **halves)))
    assert done.returncode == 0, done.stderr
    assert_like_the_trainer(tmp_path / "two", done.stdout, options)


@pytest.mark.slow
def test_it_takes_the_launchers_precision(tmp_path, options_for):
    options = options_for("text", tiny_model())
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--mixed_precision", "bf16"]
    launcher += ["--config_file", ROOT / "launch" / "single.yaml"]
    done = run_process([*launcher, SCRIPT, *arguments(output_dir=tmp_path / "bf16", **options)])
    assert done.returncode == 0, done.stderr
    exact = losses(train(tmp_path / "exact", **options | {"logging_steps": 1}, packing=False))
    found = printed_losses(done.stdout, "loss")
    assert found == pytest.approx(exact, abs=0.02) and found != pytest.approx(exact, abs=1e-5)


@pytest.mark.slow
def test_it_loads_little_of_the_package():
    code = """import sys, minimal_relora
ours = [m for name, m in sys.modules.items() if name.split(".")[0] == "relora"]
print(sum(len(open(module.__file__).readlines()) for module in ours))"""
    assert 200 < int(run_process([sys.executable, "-c", code]).stdout) < 700
