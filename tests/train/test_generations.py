"""--eval_generations: the answers, their score and their file."""

import json
import os
import shutil
import signal

import pytest
import torch
from tiny import load, losses, rows, save_base, tiny_model, train, weights, write_questions
from transformers import AutoTokenizer, GenerationConfig

from relora.config import Config
from relora.run.metrics import answers as scoring


@pytest.fixture(scope="module")
def questions(tmp_path_factory, base):
    data = write_questions(tmp_path_factory.mktemp("questions") / "questions.jsonl")
    settings = {"model_name_or_path": base, "dataset": data, "max_length": 64, "val_set_size": 8}
    return settings | {"eval_generations": 6, "eval_max_new_tokens": 5}


@pytest.fixture(scope="module")
def learnt(tmp_path_factory, questions):
    settings = questions | {"method": "full", "learning_rate": 0.01, "max_steps": 60}
    settings |= {"eval_steps": 20, "save_steps": 20, "resume_from_checkpoint": "auto"}
    return settings, train(tmp_path_factory.mktemp("learnt"), **settings)


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, generate = [], scoring.generate
    monkeypatch.setattr(scoring, "generate", lambda *a: sizes.append(len(a[1])) or generate(*a))
    return sizes


def answers(run, step=None):
    found = map(json.loads, (run / "generations.jsonl").read_text("utf-8").splitlines())
    return [row for row in found if step in (None, row["step"])]


def greedy(folder, prompt, limit):
    """One prompt, with no padding and no cache."""
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    ids, new = tokenizer(prompt, add_special_tokens=False).input_ids, []
    while len(new) < limit:
        token = int(model(torch.tensor([ids + new])).logits[0, -1].argmax())
        if token == tokenizer.eos_token_id:
            break
        new.append(token)
    return tokenizer.decode(new)


def test_a_model_that_learns_the_task_goes_from_wrong_to_right(learnt, capsys):
    settings, run = learnt
    accuracies = {row["step"]: row["eval_accuracy"] for row in rows(run, "eval_accuracy")}
    assert list(accuracies) == [0, 20, 40, 60] and (accuracies[0], accuracies[60]) == (0, 1)
    assert [row["step"] for row in answers(run)] == sorted([*accuracies] * 6)
    for row in answers(run, 60):
        assert row["prompt"].startswith("### User:\n") and row["prompt"].endswith("Assistant:\n")
        assert row["answer"] == row["reference"] == ("tree" if "fox" in row["prompt"] else "water")
        assert row["stopped"] and row["correct"]
    train(run, **settings)
    shown = capsys.readouterr().out
    assert "Accuracy: 0.0% (0 of 6) before, 100.0% (6 of 6) after." in shown
    assert shown.count("--- answer (right)") == 2
    assert "held-out accuracy, as trained: 1.0" in (run / "final/README.md").read_text()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_batched_answers_equal_plain_greedy_ones(tmp_path, corpus, questions, kind, batch_sizes):
    model = tiny_model(kind, initializer_range=0.3)  # so that the answers depend on the prompts
    model.generation_config = GenerationConfig(
        do_sample=True, num_beams=3, repetition_penalty=5.0, eos_token_id=0
    )
    settings = questions | {"model_name_or_path": save_base(tmp_path / "base", corpus, model)}
    run = train(tmp_path / "run", **settings, packing=True, gradient_checkpointing=True)
    found = answers(run, 7)
    assert len({len(row["prompt"]) for row in found}) > 1
    assert [row["answer"] for row in found] == [
        greedy(run / "final", r["prompt"], 5) for r in found
    ]
    assert GenerationConfig.from_pretrained(run / "final").repetition_penalty == 5
    assert batch_sizes == [6, 6]


def test_a_model_that_reads_its_padding_answers_one_prompt_at_a_time(
    tmp_path, corpus, questions, batch_sizes
):
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "context_length": 64}
    base = save_base(tmp_path / "base", corpus, tiny_model("rwkv", **shape))
    run = train(tmp_path / "run", **questions | {"model_name_or_path": base}, method="full")
    assert set(batch_sizes) == {1}
    for row in answers(run, 7):
        assert row["answer"] == greedy(run / "final", row["prompt"], 5)


@pytest.mark.parametrize(
    "options",
    [
        {"packing": True, "gradient_checkpointing": True, "lora_dropout": 0.2},
        {"quantize": "nf4", "mixed_precision": "bf16"},
        {"method": "full", "optim": "stateless"},
    ],
    ids=str,
)
def test_generating_leaves_training_bit_identical(tmp_path, questions, options):
    settings = questions | options | {"eval_steps": 2, "max_steps": 5}
    run = train(tmp_path / "run", **settings)
    plain = train(tmp_path / "plain", **settings | {"eval_generations": None})
    assert len(answers(run)) == 4 * 6 and not (plain / "generations.jsonl").exists()
    assert losses(run) == losses(plain)
    torch.testing.assert_close(weights(run / "final"), weights(plain / "final"), rtol=0, atol=0)


def test_the_prompts_do_not_depend_on_packing_or_on_what_is_trained(tmp_path, questions):
    def prompts(name, **options):
        run = train(tmp_path / name, **questions, **options, max_steps=1)
        return [(row["prompt"], row["reference"]) for row in answers(run, 0)]

    assert prompts("a") == prompts("b", packing=True) == prompts("c", train_on_prompts=True)


def test_a_chat_is_asked_its_last_question_and_a_cut_response_is_left_out(
    tmp_path, questions, capsys
):
    def chat(*texts):
        roles = ["user", "assistant"] * 2
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}

    held_out = tmp_path / "held_out.json"
    held_out.write_text(json.dumps([chat("a", "b", "c", "żółw"), chat("long", "z" * 200)]))
    settings = questions | {"val_set_size": None, "eval_dataset": held_out, "max_length": 90}
    (row,) = answers(train(tmp_path / "run", **settings, max_steps=1), 0)
    assert row["reference"] == "żółw" and "\nb<|endoftext|>" in row["prompt"]
    assert "generations: 1 prompts (all that are held out)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("answer", "reference", "pattern", "expected"),
    [
        (" 42\n", "42", None, True),
        ("42.", "42", None, False),
        ("#### 7 no, #### 42", "6 * 7\n#### 42", r"#### (\d+)", True),
        ("#### 42 no, #### 7", "#### 42", r"#### (\d+)", False),
        ("42", "#### 42", r"#### (\d+)", False),
        ("none", "none", r"#### (\d+)", False),
        ("so #### 42", "42", r"#### (\d+)", True),
        ("it is 42!", "42 it is", r"\d+", True),
        ("1/3", "1/2", r"(\d)/(\d)", False),
    ],
)
def test_scoring(answer, reference, pattern, expected):
    assert scoring.is_correct(answer, reference, Config(answer_pattern=pattern)) is expected


def test_a_fork_replaces_the_scoring_in_one_place(tmp_path, questions, monkeypatch, capsys):
    monkeypatch.setattr(scoring, "is_correct", lambda answer, reference, _: reference == "tree")
    run = train(tmp_path, **questions, max_steps=1)
    trees = sum(row["reference"] == "tree" for row in answers(run, 1))
    assert 0 < trees < 6 and rows(run, "eval_accuracy")[-1]["eval_accuracy"] == trees / 6
    assert f"({trees} of 6) after" in capsys.readouterr().out


def test_a_resume_leaves_no_gap_and_no_repeat(tmp_path, learnt):
    settings, straight = learnt
    killed = shutil.copytree(straight, tmp_path / "killed")
    for name in ("checkpoint-60", "final"):
        shutil.rmtree(killed / name)
    with (killed / "generations.jsonl").open("a") as file:
        file.write('{"step": 60, "pro')
    assert answers(train(killed, **settings | {"eval_generations": None})) == answers(straight)
    elsewhere = settings | {"resume_from_checkpoint": straight / "checkpoint-40"}
    assert answers(train(tmp_path / "elsewhere", **elsewhere)) == answers(straight)


def test_answers_that_a_signal_cut_short_are_not_logged(tmp_path, questions, monkeypatch):
    settings = questions | {"eval_steps": 2, "max_steps": 4, "resume_from_checkpoint": "auto"}
    straight, calls, generate = train(tmp_path / "straight", **settings), [], scoring.generate

    def signalled(*arguments):
        if len(calls) == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        calls.append(generate(*arguments))
        return calls[-1]

    monkeypatch.setattr(scoring, "generate", signalled)
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path / "run", **settings)
    assert {len(tokens) for tokens in calls[1]} == {1} and not answers(tmp_path / "run", 2)
    assert answers(train(tmp_path / "run", **settings)) == answers(straight)


def test_a_users_file_of_that_name_is_never_lost(tmp_path, questions):
    own = shutil.copy(questions["dataset"], tmp_path / "generations.jsonl")
    content, settings = own.read_bytes(), questions | {"resume_from_checkpoint": "auto"}
    train(tmp_path, **settings | {"eval_generations": None}, max_steps=1)
    assert own.read_bytes() == content and not (tmp_path / "checkpoint-1" / own.name).exists()
    assert len(answers(train(tmp_path, **settings, max_steps=2))) == 6
    assert (tmp_path / "superseded-1" / own.name).read_bytes() == content


@pytest.mark.parametrize("options", [{}, {"separate_documents": True}, {"packing": False}], ids=str)
def test_text_has_no_prompts(tmp_path, fine_tuning, refused, options):
    message = refused(tmp_path / "run", **fine_tuning, **options, eval_generations=2)
    assert "needs instructions or chats" in message and not (tmp_path / "run/config.yaml").exists()


def test_a_bad_pattern_is_named(tmp_path, questions, refused, capsys):
    assert "--answer_pattern is not a regex" in refused(tmp_path, **questions, answer_pattern="(")
    train(tmp_path, **questions, answer_pattern="###(.)", dry_run=True)
    assert "matches nothing in 6 of 6 references" in capsys.readouterr().err


def test_eval_only_compares_the_base_a_checkpoint_and_an_export(
    tmp_path, learnt, questions, capsys
):
    run = learnt[1]
    models = {0: questions["model_name_or_path"], 20: run / "checkpoint-20", 60: run / "final"}
    for step, model in models.items():
        settings = questions | {"model_name_or_path": model, "sample_prompt": "fox 1"}
        found = answers(train(tmp_path / str(step), **settings, eval_only=True))
        assert [row | {"step": step} for row in found] == answers(run, step)
        shown = capsys.readouterr().out
        assert "A sample:\n\n### User:\nfox 1" in shown
        accuracy = json.loads(shown.splitlines()[-1])["eval_accuracy"]
        assert accuracy == sum(row["correct"] for row in found) / 6


def test_eval_only_samples_a_chat_with_no_training_data(tmp_path, learnt, questions, capsys):
    data = write_questions(tmp_path / "other.jsonl", range(900, 903))
    settings = {"model_name_or_path": learnt[1] / "final", "eval_dataset": data, "max_length": 64}
    train(tmp_path / "eval", **settings, eval_only=True, sample_prompt="fox 1")
    assert "fox 1\n\n### Assistant:\ntree<|endoftext|>" in capsys.readouterr().out
