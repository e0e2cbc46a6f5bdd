"""A run that starts from an adapter ends with one adapter for the original base, or is refused."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tiny import (
    IDS,
    assert_identical,
    eval_losses,
    load,
    logits,
    save_base,
    tiny_model,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = {"trainable_token_indices": IDS[0, :3].tolist()}
HEAD_ROWS = {"trainable_token_indices": {"lm_head": [9, 4]}}
DORA = {"use_dora": True}


def start_from(folder, corpus, kind, lora):
    """The options of a run from another tool's adapter, and that adapter's logits."""
    base = save_base(folder / "base", corpus, tiny_model(kind))
    lora = {"r": 5, "lora_alpha": 3, "target_modules": ["q_proj", "v_proj"]} | lora
    model = get_peft_model(load(base), LoraConfig(**lora))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder / "theirs")
    return {"model_name_or_path": folder / "theirs", "dataset": corpus}, logits(model)


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "lora", "options"),
    [
        ("llama", DORA, DORA),
        ("llama", {"use_rslora": True}, DORA | {"lora_init": "pissa"}),
        ("qwen2", {"lora_bias": True}, {}),
        ("qwen2", ROWS | DORA, DORA),
        ("qwen2", ROWS, {"target_modules": ["q_proj", "lm_head"]}),
        ("qwen2", ROWS, {"modules_to_save": "lm_head"}),
        ("qwen2", ROWS | {"target_modules": ["q_proj", "lm_head"]}, {}),
        ("qwen2", HEAD_ROWS, {}),
        ("llama", ROWS | {"modules_to_save": ["lm_head"]}, {"dtype": "bfloat16"}),
        ("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, {}),
        ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, {}),
    ],
    ids=str,
)
def test_the_adapter_holds_both(tmp_path, corpus, kind, lora, options):
    settings, theirs = start_from(tmp_path, corpus, kind, lora)
    settings |= options | {"save_steps": 4}
    idle = train(tmp_path / "idle", **settings, learning_rate=0, max_steps=1)
    assert_close(logits(load(idle / "final")), theirs)
    run = train(tmp_path / "run", **settings)
    adapted = PeftModel.from_pretrained(load(tmp_path / "base"), run / "adapter")
    assert_close(logits(adapted), logits(load(run / "final")))
    shutil.rmtree(tmp_path / "theirs")
    again = train(tmp_path / "again", **settings, resume_from_checkpoint=run / "checkpoint-4")
    assert_identical(run, again)


@pytest.mark.parametrize(
    ("lora", "options", "cause"),
    [
        (DORA, {}, "no --use_dora"),
        ({}, DORA | {"target_modules": "q_proj"}, "must include its"),
        ({}, {"method": "ia3"}, "is not LoRA"),
        ({"init_lora_weights": "pissa"}, {}, "the init pissa"),
        ({"lora_bias": True}, {}, "a bias"),
    ],
    ids=str,
)
def test_what_no_adapter_could_hold_is_refused(tmp_path, corpus, refused, lora, options, cause):
    settings, _ = start_from(tmp_path, corpus, "llama", lora)
    message = refused(tmp_path / "run", **settings, **options)
    assert cause in message and "Merge it with merge_lora.py" in message


@pytest.mark.parametrize("options", [{"method": "full"}, {"adapter_rank": 52}], ids=str)
def test_a_run_that_promises_no_exact_adapter_takes_any(tmp_path, corpus, capsys, options):
    settings, theirs = start_from(tmp_path, corpus, "qwen2", DORA | ROWS)
    idle = train(tmp_path / "idle", **settings, **options, learning_rate=0, max_steps=1)
    assert_close(logits(load(idle / "final")), theirs)
    if "adapter_rank" in options:
        adapted = PeftModel.from_pretrained(load(tmp_path / "base"), idle / "adapter")
        assert_close(logits(adapted), theirs)
    train(tmp_path / "evaluated", **settings, eval_only=True)
    row = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert row["eval_loss"] == pytest.approx(eval_losses(idle)[0], abs=1e-5)


def test_a_new_run_starts_from_a_dora_checkpoint(tmp_path, base, fine_tuning):
    first = train(tmp_path / "first", **fine_tuning, **DORA)
    run = train(tmp_path / "run", **fine_tuning | {"model_name_or_path": first}, **DORA)
    assert eval_losses(run)[0] == pytest.approx(eval_losses(first)[-1], abs=1e-5)
    adapted = PeftModel.from_pretrained(load(base), run / "adapter")
    assert_close(logits(adapted), logits(load(run / "final")))


@pytest.mark.parametrize("options", [{}, {"warm_start_steps": 1}], ids=str)
def test_the_config_beside_an_adapter_is_trained_with_and_kept(tmp_path, corpus, options):
    settings, _ = start_from(tmp_path, corpus, "llama", {})
    scaling = {"rope_scaling": {"type": "linear", "factor": 8.0}}
    (tmp_path / "theirs/config.json").write_text(json.dumps(scaling))
    settings |= options | {"save_steps": 4}
    run = train(tmp_path / "run", **settings)
    shutil.rmtree(tmp_path / "theirs")
    again = train(tmp_path / "again", **settings, resume_from_checkpoint=run / "checkpoint-4")
    assert_identical(run, again)
    assert load(again / "final").config.rope_parameters["factor"] == 8
