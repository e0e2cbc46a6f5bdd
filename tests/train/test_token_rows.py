"""A frozen head whose end token has untrained twins."""

import functools
import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tiny import (
    SHAPES,
    VOCAB,
    arguments,
    assert_alike,
    assert_identical,
    eval_losses,
    load,
    run_process,
    save_base,
    tiny_model,
    torchrun,
    train,
    weights,
)
from transformers import AutoTokenizer

import merge_lora
from relora.fast import head
from relora.run.model import new_token_embeddings

TWINS = ["<|call|>", "<|spare|>", "<|idle|>", "<|end|>"]
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}a:{% endif %}"
CALL, END = VOCAB, VOCAB + 3
EVERY_TOKEN = torch.arange(VOCAB - 4, VOCAB + 4)[None]


@pytest.fixture(scope="module")
def chatting(tmp_path_factory, corpus):
    """The options that tune such a base on chats."""
    data = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    pairs = ({"prompt": f"q{n}", "completion": "yes"} for n in range(40))
    data.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))

    @functools.cache
    def options(kind="llama", row="twin", dtype=torch.float32):
        shape = SHAPES["gpt2"] | {"rotary_dim": 4} if kind == "gptj" else {}  # its head has a bias
        model = tiny_model(
            kind, **shape, vocab_size=VOCAB + 4, eos_token_id=END, initializer_range=0.3
        )
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            if row == "twin":
                layer.weight.data[CALL:] = layer.weight.data[CALL].clone()
            elif row == "zero":
                layer.weight.data[END] = 0
        folder = save_base(tmp_path_factory.mktemp(kind), corpus, model.to(dtype))
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens([f"<{n}>" for n in range(len(tokenizer), VOCAB)])
        tokenizer.add_tokens(TWINS, special_tokens=True)
        tokenizer.chat_template = TEMPLATE
        tokenizer.save_pretrained(folder)
        return {"model_name_or_path": folder, "dataset": data, "export_dtype": "float32"}

    return options


def changed_rows(settings, folder):
    """Of the embedding and of the head."""
    models = load(settings["model_name_or_path"]), load(folder)
    embeddings = [model.get_input_embeddings().weight for model in models]
    heads = [model.get_output_embeddings().weight for model in models]
    return [(a != b).any(1).nonzero().flatten().tolist() for a, b in (embeddings, heads)]


@torch.no_grad()
def assert_adapter_is_final(base, run, adapter="adapter"):
    models = PeftModel.from_pretrained(load(base), run / adapter), load(run / "final")
    found, wanted = (model.eval()(input_ids=EVERY_TOKEN).logits for model in models)
    torch.testing.assert_close(found, wanted, rtol=0, atol=2e-4)


def test_the_model_learns_to_stop_with_one_row_of_each_matrix(tmp_path, chatting, capsys):
    settings = chatting() | {"max_steps": 40, "relora_steps": 20, "learning_rate": 0.03}
    run = train(tmp_path / "run", **settings, weight_decay=0.1)
    assert "token rows trained in lm_head: <|end|>\n" in capsys.readouterr().out
    tokens = AutoTokenizer.from_pretrained(run / "final")("u:q7<|end|>a:yes", return_tensors="pt")
    assert load(run / "final")(**tokens).logits[0, -1].softmax(0)[END] > 0.9
    assert changed_rows(settings, run / "final") == [[END], [END]]
    for name in ("optimizer", "adapter_model"):
        saved = load_file(run / "checkpoint-40" / f"{name}.safetensors")
        assert not any(VOCAB + 4 in tensor.shape for tensor in saved.values())


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_the_merge_and_the_closest_adapter_have_the_rows(tmp_path, chatting, kind):
    run = train(tmp_path / "run", **chatting(kind), adapter_rank=32)
    assert_adapter_is_final(chatting(kind)["model_name_or_path"], run)
    merge_lora.main(["--adapter", str(run), "--output_dir", str(tmp_path / "merged"), "--verify"])
    torch.testing.assert_close(weights(tmp_path / "merged"), weights(run / "final"))


@pytest.mark.parametrize(("row", "expected"), [("zero", [END]), ("distinct", [])])
def test_a_zero_row_is_trained_and_a_distinct_one_is_not(tmp_path, chatting, row, expected):
    settings = chatting("qwen2", row)
    assert changed_rows(settings, train(tmp_path, **settings) / "final") == [expected] * 2


def test_every_twin_that_running_text_has_is_trained(tmp_path, chatting):
    (tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"text": f"{n}<|call|>f<|end|>"}) + "\n" for n in range(40))
    )
    settings = chatting() | {"dataset": tmp_path / "a.jsonl"}
    run = train(tmp_path / "run", **settings)
    assert changed_rows(settings, run / "final") == [[CALL, END]] * 2


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen2", {"dtype": "bfloat16", "ema_decay": 0.5}),
        ("llama", {"quantize": "nf4", "mixed_precision": "bf16", "optim": "muon"}),
        ("gemma2", {"use_dora": True}),
        ("qwen2", {"target_modules": ["all-linear", "embed_tokens"]}),
        ("gptj", {"train_bias": "all"}),
        ("qwen2", {"method": "ia3", "dtype": "bfloat16"}),
        ("qwen2", {"warm_start_steps": 1, "learning_rate": 1e-3, "dtype": "bfloat16"}),
        ("qwen2", {"method": "llamapro", "dtype": "bfloat16"}),
        ("llama", {"method": "full", "freeze_modules": "lm_head"}),
    ],
    ids=str,
)
def test_rows_resume_and_are_in_every_export(tmp_path, chatting, kind, options):
    settings = chatting(kind, dtype=torch.bfloat16) | options | {"save_steps": 4}
    run = train(tmp_path / "run", **settings)
    resume = {"resume_from_checkpoint": run / "checkpoint-4"}
    assert_identical(train(tmp_path / "again", **settings, **resume), run)
    assert "lm_head" in json.loads((run / "checkpoint-4/trained_tokens.json").read_text())
    if "warm_start_steps" not in options:
        assert changed_rows(settings, run / "final")[1] == [END]
    if "ema_decay" in options:
        assert changed_rows(settings, run / "ema") == [[END], [END]]
    if (run / "adapter").exists():
        for adapter in ("adapter", "checkpoint-7"):
            assert_adapter_is_final(settings["model_name_or_path"], run, adapter)


@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "llama"])
def test_both_losses_train_the_exported_model(tmp_path, chatting, monkeypatch, kind):
    settings = chatting(kind) | {"optim": "sgd"}
    calls, chunked = [], head.chunked_loss

    def counted(*arguments, **options):
        calls.append(arguments)
        return chunked(*arguments, **options)

    monkeypatch.setattr(head, "chunked_loss", counted)
    run = train(tmp_path / "fast", **settings)
    assert bool(calls) == (kind != "gemma2")  # which caps its logits
    assert_alike(run, train(tmp_path / "plain", **settings, fast_paths=False))
    again = train(tmp_path / "again", **settings | {"model_name_or_path": run / "final"})
    assert eval_losses(again)[0] == pytest.approx(eval_losses(run)[-1], abs=1e-5)


@pytest.mark.parametrize("options", [{"ema_decay": 0.5, "optim": "muon"}, {"method": "ia3"}])
def test_a_checkpoint_without_rows_gains_them(tmp_path, chatting, monkeypatch, options):
    settings = chatting("qwen2") | options | {"save_steps": 4, "weight_decay": 0.1}
    with monkeypatch.context() as before:
        before.setattr(new_token_embeddings, "special_targets", lambda *_: [])
        old = train(tmp_path / "old", **settings)
    run = train(tmp_path / "run", **settings, resume_from_checkpoint=old / "checkpoint-4")
    assert changed_rows(settings, old / "final") == [[], []]
    assert changed_rows(settings, run / "final") == [[END], [END]]


def test_rows_join_an_inherited_update_of_the_head(tmp_path, chatting):
    settings = chatting("qwen2") | {"save_steps": 4}
    first = train(tmp_path / "first", **settings, target_modules="lm_head")
    onward = settings | {"model_name_or_path": first / "adapter"}
    run = train(tmp_path / "run", **onward)
    assert eval_losses(run)[0] == pytest.approx(eval_losses(first)[-1], abs=1e-5)
    assert_adapter_is_final(settings["model_name_or_path"], run)
    resume = {"resume_from_checkpoint": run / "checkpoint-4"}
    assert_identical(train(tmp_path / "again", **onward, **resume), run)


@pytest.mark.slow
def test_two_processes_equal_one(tmp_path, chatting, request):
    jobs = {
        "ddp": chatting("llama"),
        "fsdp": chatting("llama") | {"fsdp": True},
        "tied": chatting("qwen2") | {"fsdp": True, "dtype": "bfloat16", "ema_decay": 0.5},
    }
    jobs["resumed"] = jobs["tied"] | {"resume_from_checkpoint": tmp_path / "tied/checkpoint-4"}
    listed = [
        {"argv": arguments(output_dir=tmp_path / name, save_steps=4, **options)}
        for name, options in jobs.items()
    ]
    (tmp_path / "jobs.json").write_text(json.dumps(listed))
    done = run_process(torchrun(2, request.path.with_name("jobs.py"), tmp_path / "jobs.json"))
    assert done.returncode == 0, done.stderr
    assert_identical(tmp_path / "resumed", tmp_path / "tied")
    for name in ("ddp", "fsdp", "tied"):
        alone = train(tmp_path / f"{name}_alone", **jobs[name] | {"fsdp": None})
        assert_alike(tmp_path / name, alone, tolerance=2e-4)
        assert_adapter_is_final(jobs[name]["model_name_or_path"], tmp_path / name)
