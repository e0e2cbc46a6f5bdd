"""The default rates of a pretrained model follow the size of its gradients."""

import math
import shutil
import sys
from pydoc_data.topics import topics

import pytest
import yaml
from huggingface_hub import snapshot_download
from launching import FSDP, launch
from tiny import assert_identical, eval_losses, load, save_base, tiny_model, train

import train_relora
from relora.config import Config
from relora.optim import build_optimizer
from relora.run import rate_limits
from relora.run.default_rates import RATES

ROWS = {
    "relora": {"lora_alpha": 64},  # at 32, a run without the limits may recover in time
    "qrelora": {"quantize": "nf4"},
    "pissa": {"lora_init": "pissa"},
    "full": {"method": "full"},
    "stateless": {"method": "full", "optim": "stateless"},
    "sgd": {"method": "full", "optim": "sgd"},
}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory, corpus):
    """Wider than the other tiny models, since the limits are made for many trained weights."""
    folder = tmp_path_factory.mktemp("pretrained")
    base = save_base(folder / "random", corpus, tiny_model(hidden_size=96, intermediate_size=384))
    options = {"model_name_or_path": base, "dataset": corpus, "method": "full", "max_steps": 30}
    return train(folder / "run", **options) / "final"


@pytest.fixture(scope="module")
def sensitive(tmp_path_factory, pretrained, corpus):
    """The same function, with large activations and small weights behind each norm."""
    model = load(pretrained)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data *= 1024
        elif any(layer in name for layer in ("q_", "k_", "v_", "gate_", "up_", "lm_head")):
            parameter.data /= 1024
    base = save_base(tmp_path_factory.mktemp("sensitive"), corpus, model)
    options = {"learning_rate": None, "max_steps": 12, "warmup_steps": 3, "val_set_size": 0.2}
    options |= {"lora_r": 16, "lora_alpha": 32, "relora_steps": 6}
    dataset = base / "new_word_order.jsonl"
    dataset.write_text(corpus.read_text().replace("red fox", "fox red").replace("near ", ""))
    return options | {"model_name_or_path": base, "dataset": dataset}


def rates_of(run):
    options = yaml.safe_load((run / "config.yaml").read_text())
    return {name: options[name] for name in RATES}


@pytest.mark.parametrize("row", ROWS)
def test_a_sensitive_model_improves(tmp_path, sensitive, capsys, row):
    before, after = eval_losses(train(tmp_path, **sensitive | ROWS[row]))
    assert after < before
    printed = capsys.readouterr()
    assert f"--learning_rate {rates_of(tmp_path)['learning_rate']:g}" in printed.out
    assert "worse" not in printed.err


@pytest.mark.parametrize("row", ["relora", "stateless"])
def test_without_the_limits_it_gets_worse_and_says_so_last(
    tmp_path, sensitive, monkeypatch, capsys, row
):
    unlimited = dict.fromkeys(rate_limits._LIMITS["adamw"], math.inf)
    monkeypatch.setattr(rate_limits, "_LIMITS", {"adamw": unlimited})
    monkeypatch.setattr("sys.stderr", sys.stdout)
    before, after = eval_losses(train(tmp_path, **sensitive | ROWS[row]))
    last = capsys.readouterr().out.splitlines()[-1]
    assert after > before
    assert "worse" in last and f"{before:.4f} to {after:.4f}" in last and "--learning_rate" in last


def test_the_advice_after_a_worse_run_halves_each_rate(tmp_path, sensitive, capsys):
    rates = {"learning_rate": 0.02, "embedding_learning_rate": 0.004}
    train(tmp_path, **sensitive | rates | {"max_steps": 4}, method="full")
    assert "--learning_rate 0.01 --embedding_learning_rate 0.002" in capsys.readouterr().err


def test_rates_that_are_given_stay(tmp_path, sensitive):
    short = sensitive | {"max_steps": 2, "warmup_steps": 0, "method": "full"}
    every = rates_of(train(tmp_path / "every", **short | {"learning_rate": 0.01}))
    assert every == dict.fromkeys(RATES) | {"learning_rate": 0.01}
    one = rates_of(train(tmp_path / "one", **short, embedding_learning_rate=0.01))
    assert one["embedding_learning_rate"] == 0.01 and one["learning_rate"] < 1e-3


@pytest.mark.parametrize(
    ("options", "highest", "rate"),
    [
        ({"method": "full"}, {"embeddings": 3.99e-3}, 4e-3),
        ({"lora_learning_rate": 1.26e-3}, {}, 1.26e-3),
    ],
)
def test_rounding_alone_changes_no_rate(
    tmp_path, fine_tuning, monkeypatch, capsys, options, highest, rate
):
    limits = rate_limits._LIMITS["adamw"]
    slopes = {kind: limit / highest.get(kind, math.inf) for kind, limit in limits.items()}
    monkeypatch.setattr(rate_limits, "_loss_slopes", lambda *_: slopes)
    rates = rates_of(train(tmp_path, **fine_tuning, **options, learning_rate=None, max_steps=1))
    assert (rates["learning_rate"], rates["embedding_learning_rate"]) == (rate, None)
    assert "lowered" not in capsys.readouterr().out


def test_the_recorded_rates_resume_and_repeat_the_run(tmp_path, sensitive, capsys):
    options = sensitive | {"warm_start_steps": 3, "warm_start_optim": "stateless", "save_steps": 2}
    whole = train(tmp_path / "whole", **options)
    rates = rates_of(whole)
    assert rates["embedding_learning_rate"] < rates["learning_rate"]
    assert rates["lora_learning_rate"] < 1e-3
    assert_identical(whole, train(tmp_path / "given", **options | rates))
    for step in (2, 6):
        checkpoint = whole / f"checkpoint-{step}"
        resumed = train(tmp_path / str(step), **options, resume_from_checkpoint=checkpoint)
        assert_identical(whole, resumed)

    capsys.readouterr()
    shared = train(tmp_path / "shared", **options, warm_start_from=whole)
    assert rates_of(shared)["lora_learning_rate"] < 1e-3
    assert "differs" not in capsys.readouterr().err


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again(tmp_path, sensitive):
    whole = train(tmp_path / "whole", **sensitive, method="full")
    (killed := tmp_path / "killed").mkdir()
    shutil.copy(whole / "config.yaml", killed)
    train(killed, **sensitive, method="full", resume_from_checkpoint="auto")
    assert_identical(whole, killed)


def test_experts_do_not_take_the_embeddings_rate():
    model, config = tiny_model("mixtral"), Config(learning_rate=1, embedding_learning_rate=2)
    groups = build_optimizer(model, config, "adamw").param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        is_in_a_block = name.startswith("model.layers") and "norm" not in name
        assert rates[parameter] == (1 if is_in_a_block else 2), name


@pytest.mark.slow
def test_the_rates_do_not_depend_on_the_processes(tmp_path, sensitive):
    options = sensitive | {"max_steps": 4}
    splits = [{"tensor_parallel_size": 2}, {"sequence_parallel_size": 2}]
    layouts = dict(enumerate([{}, FSDP, *splits]))
    rows = ("pissa", "stateless", "sgd")
    jobs = [(f"{row}{n}", options | ROWS[row] | layouts[n]) for row in rows for n in layouts]
    done = launch(tmp_path, 2, jobs)
    assert done.returncode == 0, done.stderr
    for row in rows:
        alone = rates_of(train(tmp_path / row, **options | ROWS[row]))
        assert [rates_of(tmp_path / f"{row}{n}") for n in layouts] == [alone] * len(layouts)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("flags", ["", "--method full --optim stateless"])
def test_pythia_improves(tmp_path, flags):
    try:
        model = snapshot_download("EleutherAI/pythia-70m", allow_patterns=["*.json", "*tensors"])
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    (book := tmp_path / "book.txt").write_text("\n\n".join(topics.values())[:200_000], "utf-8")
    flags += f" --config finetune --model_name_or_path {model} --dataset {book} --max_length 128"
    flags += f" --max_steps 12 --max_eval_samples 16 --output_dir {tmp_path / 'run'}"
    train_relora.main(flags.split())
    before, after = eval_losses(tmp_path / "run")
    assert after < before
