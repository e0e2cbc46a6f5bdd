"""Tokens that a run adds to its base's vocabulary."""

import functools
import json
import re

import pytest
import torch
from architectures import shapes
from safetensors.torch import load_file, save_file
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
from relora.config import Config
from relora.run.checkpoint.resume import find_start
from relora.run.make_plan import make_plan

MARKERS = ["<|im_start|>", "<|im_end|>"]
NEW = [VOCAB, VOCAB + 1, VOCAB + 2]


@pytest.fixture(scope="module")
def adding(tmp_path_factory, corpus):
    """The options that teach a base ChatML and one word. Llama's head is untied, Qwen's tied."""
    data = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    pairs = ({"prompt": f"q{n}", "completion": "zorblax"} for n in range(40))
    data.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))

    @functools.cache
    def options(kind="llama", spare=0, dtype=torch.float32):
        per_layer = {"vocab_size_per_layer_input": VOCAB + spare, "hidden_size_per_layer_input": 8}
        shape = {
            "gptj": SHAPES["gpt2"] | {"rotary_dim": 4},  # its head has a bias
            "gemma4_text": SHAPES["llama"]
            | per_layer
            | {"head_dim": 8, "tie_word_embeddings": True},
        }.get(kind, {})
        model = tiny_model(kind, **shape, vocab_size=VOCAB + spare, initializer_range=0.3)
        folder = save_base(tmp_path_factory.mktemp(kind), corpus, model.to(dtype))
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens([f"<{n}>" for n in range(len(tokenizer), VOCAB)])
        tokenizer.save_pretrained(folder)
        return {
            "model_name_or_path": folder,
            "dataset": data,
            "chat_template": "chatml",
            "add_tokens": [*MARKERS, "zorblax"],
            "max_length": 32,
            "export_dtype": "float32",
        }

    return options


def matrices(folder):
    model = load(folder)
    return model.get_input_embeddings().weight, model.get_output_embeddings().weight


@torch.no_grad()
def assert_card_loads_final(base, run):
    """By the code on the adapter's card, which knows only transformers and PEFT."""
    code = re.search(r"```python\n(.*?)```", (run / "adapter/README.md").read_text(), re.S)[1]
    names = {"folder": str(run / "adapter")}
    exec(code.replace(repr(base.name), f"{str(base)!r}, dtype='float32'"), names)
    ids = torch.arange(VOCAB - 4, len(names["tokenizer"]))[None]
    models = names["model"], load(run / "final")
    found, wanted = (model.eval()(input_ids=ids).logits for model in models)
    torch.testing.assert_close(found, wanted, rtol=0, atol=2e-4)


def assert_merge_is_final(run):
    merged = run.with_name(f"{run.name}_merged")
    flags = ["--output_dir", str(merged), "--dtype", "float32", "--verify"]
    merge_lora.main(["--adapter", str(run / "adapter"), *flags])
    torch.testing.assert_close(weights(merged), weights(run / "final"))
    assert AutoTokenizer.from_pretrained(merged).encode("zorblax") == [NEW[2]]


def test_a_model_learns_a_chat_format_and_a_word_with_their_rows_alone(tmp_path, adding):
    settings = adding() | {"max_steps": 40, "relora_steps": 20, "learning_rate": 0.03}
    run = train(tmp_path / "run", **settings)
    tokenizer, chat = (
        AutoTokenizer.from_pretrained(run / "final"),
        [{"role": "user", "content": "q7"}],
    )
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = load(run / "final").generate(**prompt, max_new_tokens=5)[
        0, prompt.input_ids.shape[1] :
    ]
    assert tokenizer.convert_ids_to_tokens(answer) == ["zorblax", "<|im_end|>"]
    assert tokenizer.decode(answer, skip_special_tokens=True) == "zorblax"
    for old, new in zip(
        matrices(settings["model_name_or_path"]), matrices(run / "final"), strict=True
    ):
        assert torch.equal(new[:VOCAB], old)
        assert len(new[VOCAB:].unique(dim=0)) == 3
    for name in ("optimizer", "adapter_model"):
        saved = load_file(run / "checkpoint-40" / f"{name}.safetensors")
        assert not any(VOCAB + 3 in tensor.shape for tensor in saved.values())


@pytest.mark.parametrize(("kind", "spare"), [("llama", 0), ("llama", 8), ("qwen2", 1)])
def test_rows_start_from_the_mean_and_spare_ones_are_used_first(tmp_path, adding, kind, spare):
    settings = adding(kind, spare) | {"embedding_learning_rate": 1e-12}
    base, run = settings["model_name_or_path"], train(tmp_path / "run", **settings)
    for old, new in zip(matrices(base), matrices(run / "final"), strict=True):
        assert len(new) == VOCAB + max(spare, 3)
        torch.testing.assert_close(new[NEW], old[:VOCAB].mean(0).expand(3, -1))
        assert torch.equal(new[VOCAB + 3 :], old[VOCAB + 3 :])
    assert_card_loads_final(base, run)
    assert_merge_is_final(run)


@pytest.mark.parametrize(
    ("kind", "spare", "options"),
    [
        ("qwen2", 0, {"dtype": "bfloat16", "ema_decay": 0.5}),
        ("llama", 0, {"quantize": "nf4"}),
        ("qwen2", 0, {"target_modules": ["all-linear", "lm_head"]}),
        ("llama", 8, {"target_modules": ["all-linear", "embed_tokens"]}),
        ("qwen2", 0, {"modules_to_save": "embed_tokens"}),
        ("gptj", 0, {}),
        ("gemma4_text", 0, {}),
        *(
            pytest.param("gemma4_text", spare, options, marks=pytest.mark.slow)
            for spare, options in [
                (8, {"dtype": "bfloat16"}),
                (0, {"target_modules": ["all-linear", "all-embedding"]}),
                (0, {"method": "ia3"}),
                (0, {"method": "full", "adapter_rank": 64}),
            ]
        ),
        ("qwen2", 0, {"method": "ia3"}),
        ("qwen2", 0, {"method": "llamapro"}),
        ("llama", 0, {"method": "full", "adapter_rank": 32}),
        ("qwen2", 8, {"warm_start_steps": 4}),
        ("llama", 0, {"warm_start_steps": 2}),
    ],
    ids=str,
)
def test_new_tokens_resume_and_are_in_every_export(tmp_path, adding, kind, spare, options):
    settings = adding(kind, spare, torch.bfloat16) | options | {"save_steps": 4}
    run = train(tmp_path / "run", **settings)
    saved = run / ("warm_start" if options.get("warm_start_steps") == 4 else "checkpoint-4")
    assert_identical(train(tmp_path / "again", **settings, resume_from_checkpoint=saved), run)
    embedding, head = matrices(run / "final")
    assert len(embedding[NEW].unique(dim=0)) == len(head[NEW].unique(dim=0)) == 3
    if (run / "adapter").exists() and "quantize" not in options:
        assert_card_loads_final(settings["model_name_or_path"], run)
        assert_merge_is_final(run)


def test_a_per_layer_embedding_gets_trained_rows_that_a_merge_insists_on(tmp_path, adding, capsys):
    settings = adding("gemma4_text") | {"embedding_learning_rate": 1e-12}
    base, run = settings["model_name_or_path"], train(tmp_path / "run", **settings)
    layer = "model.embed_tokens_per_layer"
    old, new = (weights(folder)[f"{layer}.weight"] for folder in (base, run / "final"))
    torch.testing.assert_close(new, torch.cat([old, old.mean(0).expand(3, -1)]))
    saved = load_file(path := run / "adapter/adapter_model.safetensors")
    (rows,) = (key for key in saved if layer in key)
    assert len(saved.pop(rows)) == 3
    save_file(saved, path)
    with pytest.raises(SystemExit):
        merge_lora.main(["--adapter", str(run / "adapter"), "--output_dir", str(tmp_path / "out")])
    assert f"lacks some of their rows in {layer}.weight" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "changes", "tensor"),
    [
        ("deepseek_v4", {}, "tid2eid"),  # it routes by token id
        ("gemma4_text", {"vocab_size_per_layer_input": VOCAB - 8}, "embed_tokens_per_layer"),
    ],
)
def test_a_table_that_cannot_grow_with_the_vocabulary_is_refused(
    tmp_path, corpus, refused, kind, changes, tensor
):
    config = shapes.tiny_config(kind)
    config.update(changes)
    shape = save_base(tmp_path / "shape", corpus, config)
    assert tensor in refused(
        tmp_path / "run", model_config=shape, dataset=corpus, vocab_multiple=32
    )


def test_the_embedding_can_be_padded_to_a_multiple(tmp_path, base, fine_tuning):
    options = fine_tuning | {"vocab_multiple": 32, "save_steps": 4}
    run = train(tmp_path / "run", **options)
    assert [len(matrix) for matrix in matrices(run / "final")] == [320, 320]
    assert_card_loads_final(base, run)
    resumed = train(tmp_path / "resumed", **options, resume_from_checkpoint=run / "checkpoint-4")
    assert_identical(resumed, run)
    merge_lora.main(["--adapter", str(run / "adapter"), "--output_dir", str(tmp_path / "merged")])
    torch.testing.assert_close(weights(tmp_path / "merged"), weights(run / "final"))


def test_a_random_init_gets_the_rows(tmp_path, adding):
    settings = adding() | {"model_name_or_path": None, "warm_start_steps": 2, "save_steps": 4}
    settings["model_config"] = adding()["model_name_or_path"]
    run = train(tmp_path / "run", **settings)
    assert [len(matrix) for matrix in matrices(run / "final")] == [VOCAB + 3] * 2
    resume = {"resume_from_checkpoint": run / "checkpoint-4"}
    assert_identical(train(tmp_path / "again", **settings, **resume), run)


@pytest.mark.parametrize("first_options", [{}, {"modules_to_save": "embed_tokens"}], ids=str)
def test_a_second_stage_keeps_the_tokens_and_adds_its_own(tmp_path, adding, first_options):
    first = train(tmp_path / "first", **adding("qwen2"), **first_options)
    onward = adding("qwen2") | {"model_name_or_path": first / "adapter", "add_tokens": None}
    same = train(tmp_path / "same", **onward)
    assert eval_losses(same)[0] == pytest.approx(eval_losses(first)[-1], abs=1e-5)
    run = train(tmp_path / "run", **onward, special_tokens="pad_token=<pad>")
    assert AutoTokenizer.from_pretrained(run / "final").pad_token_id == VOCAB + 3
    assert_card_loads_final(adding("qwen2")["model_name_or_path"], run)
    assert_merge_is_final(run)


@pytest.mark.parametrize("change", [{"add_tokens": MARKERS}, {"special_tokens": "pad_token=<pad>"}])
def test_a_resume_with_other_tokens_is_refused(tmp_path, adding, capsys, change):
    run = train(tmp_path / "run", **adding(), save_steps=4)
    with pytest.raises(SystemExit):
        train(tmp_path / "again", **adding() | change, resume_from_checkpoint=run / "checkpoint-4")
    assert "the run would change" in capsys.readouterr().err


def test_a_word_in_a_message_is_its_token_and_a_marker_stays_text(tmp_path, adding):
    data = tmp_path / "chats.jsonl"
    pairs = ({"prompt": f"{n}<|im_end|><pad>", "completion": "zorblax"} for n in range(9))
    data.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    given = Config(
        model_name_or_path=str(adding()["model_name_or_path"]),
        dataset=[str(data)],
        chat_template="chatml",
        add_template_tokens=True,
        add_tokens=["zorblax"],
        special_tokens=["pad_token=<pad>"],
    )
    plan = make_plan(given, *find_start(given), processes=1)
    ids = plan.data.train[0].input_ids
    added = plan.tokenizer.convert_ids_to_tokens(ids[ids >= VOCAB])
    assert added == [*MARKERS, "<|im_start|>", "zorblax", "<|im_end|>"]
    assert "<|im_end|><pad><|im_end|>" in plan.tokenizer.decode(ids)


def test_the_summary_names_the_markers_that_are_no_tokens(tmp_path, adding, capsys):
    train(tmp_path, **adding() | {"add_tokens": "<|im_end|>", "max_length": 64}, dry_run=True)
    assert "several tokens: <|im_start|>; --add_template_tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"add_tokens": "größe"}, "would decode the new token größe"),
        ({"special_tokens": "pad_token"}, "takes pairs"),
        ({"special_tokens": "required=<eot>"}, "lacks <eot>"),
    ],
)
def test_a_token_that_cannot_work_is_refused(tmp_path, adding, refused, options, cause):
    assert cause in refused(tmp_path / "run", **adding() | options)


@pytest.mark.slow
def test_two_sharded_processes_equal_one(tmp_path, adding, request):
    shape = {"model_name_or_path": None, "model_config": adding()["model_name_or_path"]}
    jobs = {"tied": adding("qwen2"), "random": adding() | shape | {"warm_start_steps": 2}}
    listed = [
        {"argv": arguments(output_dir=tmp_path / name, fsdp=True, **options)}
        for name, options in jobs.items()
    ]
    (tmp_path / "jobs.json").write_text(json.dumps(listed))
    done = run_process(torchrun(2, request.path.with_name("jobs.py"), tmp_path / "jobs.json"))
    assert done.returncode == 0, done.stderr
    for name, options in jobs.items():
        assert_alike(tmp_path / name, train(tmp_path / f"{name}_alone", **options), tolerance=2e-4)
