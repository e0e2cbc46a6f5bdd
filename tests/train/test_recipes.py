"""The shipped recipes."""

import json

import pytest
import torch
from tiny import ROOT, eval_losses, rows, train
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

import train_relora
from relora.formats.transformers_model import build_empty_model, read_model_config
from relora.methods.table import make_trainable, method_named
from relora.run.cli.parse import parse_config
from relora.run.cli.validate import check_options
from relora.run.memory.peaks import count_trainable, optimizer_bytes

STUDY = sorted(path.stem for path in ROOT.glob("recipes/small_*.yaml"))


def on_meta(recipe):
    config = parse_config(["--config", recipe])
    model = build_empty_model(read_model_config(ROOT / config.model_config, False))
    size, method = model.num_parameters(), method_named(config.method)
    selection = method.select(model, config)
    make_trainable(model, method, selection, config)
    return size, model, selection, config


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_each_recipe_is_found_by_name_and_has_no_idle_option(path, capsys):
    data = ["--dataset", "python-stdlib", "--eval_dataset", "python-stdlib"]
    check_options(parse_config(["--config", path.stem, *data]))
    assert "no effect" not in capsys.readouterr().err


def test_the_finetune_recipe_gives_a_few_short_examples_many_steps(tmp_path, base, capsys):
    examples = (json.dumps({"prompt": f"{n} + 1?", "response": f"{n + 1}"}) for n in range(200))
    (tmp_path / "sums.jsonl").write_text("\n".join(examples))
    flags = f"--model_name_or_path {base} --dataset {tmp_path}/sums.jsonl --val_set_size 8"
    train_relora.main(f"--config finetune {flags} --dry_run --output_dir {tmp_path}/run".split())
    assert "length: 48 steps" in capsys.readouterr().out


def test_a_second_schedule_with_no_second_phase_is_named_as_idle(capsys):
    check_options(parse_config(["--config", "small_full", "--new_schedule_after_warm_start"]))
    assert "(--method full): --new_schedule_after_warm_start." in capsys.readouterr().err


def test_defaults_that_a_run_fills_in_are_not_named_as_idle(tmp_path, fine_tuning, capsys):
    train(tmp_path, **fine_tuning, dry_run=True)
    assert "no effect" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("size", "millions"),
    [
        ("60m", (58.2, 42.9)),
        ("130m", (134.3, 71.7)),
        ("250m", (247.5, 98.9)),
        ("350m", (368.2, 125.6)),
        ("1.3b", (1339.5, 251.1)),
    ],
)
def test_the_papers_models_have_the_papers_parameter_counts(size, millions):
    total, model, *_ = on_meta(f"paper_{size}")
    assert (round(total / 1e6, 1), round(count_trainable(model) / 1e6, 1)) == millions


@pytest.mark.slow
def test_the_60m_recipe_trains_on_documents_of_its_own(tmp_path, base, corpus):
    local = f"--dataset {corpus} --eval_split none --dataset_config none --tokenizer {base}"
    short = "--max_steps 3 --warmup_steps 1 --warm_start_steps 0 --relora_steps 2"
    small = "--relora_warmup_steps 1 --total_batch_size 1 --mixed_precision no"
    train_relora.main(f"--config paper_60m {local} {short} {small} --output_dir {tmp_path}".split())
    assert eval_losses(tmp_path)[-1] < eval_losses(tmp_path)[0]
    assert rows(tmp_path)[-1]["restarts"] == 1


def test_the_study_compares_like_with_like():
    shared = ["model_config", "dataset", "max_length", "total_batch_size", "max_steps"]
    shared += ["warmup_steps", "lr_scheduler_type", "min_lr_ratio", "weight_decay", "adam_beta2"]
    shared += ["embedding_learning_rate"]
    configs = [parse_config(["--config", recipe]) for recipe in STUDY]
    assert len({str([getattr(config, name) for name in shared]) for config in configs}) == 1
    state = {}
    for recipe in STUDY:
        _, model, selection, config = on_meta(recipe)
        state[recipe] = optimizer_bytes(model, selection, config, config.optim)
        rank = config.galore_rank if config.method == "galore" else config.lora_r
        assert config.method == "full" or rank <= model.config.hidden_size / 4
    assert state["small_relora_lean"] == state["small_relora_best"]
    assert state["small_relora_best"] <= state["small_relora"] < state["small_full"]


class WeightSizedProducts(TorchDispatchMode):
    """Notes each product over a batch's tokens that gives a matrix of an adapted weight's shape."""

    def __init__(self, tokens, shapes):
        super().__init__()
        self.tokens, self.shapes, self.found = tokens, shapes, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_over_tokens = function is torch.ops.aten.mm.default and len(args[1]) == self.tokens
        if is_over_tokens and tuple(result.shape) in self.shapes:
            self.found.add(tuple(result.shape))
        return result


@pytest.mark.parametrize(
    ("recipe", "warm_start", "has_dense_state"),
    [
        ("small_relora_lean", 0, False),
        ("small_relora_lean", 1, False),
        ("small_relora_best", 1, True),
    ],
)
def test_only_a_warm_start_forms_dense_gradients_and_only_muons_keeps_state(
    recipe, warm_start, has_dense_state, tmp_path, base, corpus
):
    shapes = {(96, 96), (256, 96), (96, 256)}
    short = "--max_steps 4 --warmup_steps 1 --relora_steps 2 --total_batch_size 5"
    short += f" --warm_start_steps {warm_start}"
    local = f"--dataset {corpus} --tokenizer {base} --output_dir {tmp_path}"
    stepped = set()
    note = register_optimizer_step_post_hook(
        lambda optimizer, *_: stepped.update(tuple(p.shape) for p in optimizer.state)
    )
    with note, WeightSizedProducts(5 * 64, shapes) as products:
        train_relora.main(f"--config {recipe} {short} {local}".split())
    assert rows(tmp_path)[-1]["restarts"] == 1
    assert products.found == (shapes if warm_start else set())
    assert stepped & shapes == (shapes if has_dense_state else set())


def test_the_laptop_recipe_has_the_papers_protocol():
    mini, paper = (parse_config(["--config", recipe]) for recipe in ("paper_mini", "paper_130m"))
    same = ["method", "optim", "restart_init", "optimizer_reset", "prune_ratio", "min_lr_ratio"]
    for name in [*same, "lr_scheduler_type", "new_schedule_after_warm_start", "weight_decay"]:
        assert getattr(mini, name) == getattr(paper, name), name
    for name in ("warm_start_steps", "warmup_steps"):
        assert getattr(mini, name) / mini.max_steps == getattr(paper, name) / paper.max_steps
