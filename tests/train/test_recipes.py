"""The shipped recipes, and the script that runs a recipe's comparison."""

import shlex
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from tiny import ROOT, arguments, assert_identical, eval_losses, losses, rows, train
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import TorchDispatchMode

import compare_methods
import train_relora
from relora.formats.transformers_model import build_empty_model, read_model_config
from relora.methods.table import make_trainable, method_named
from relora.run.checks import check_options
from relora.run.cli import parse_config
from relora.run.estimate import count_trainable, optimizer_bytes

ROWS = compare_methods.BASELINES | compare_methods.ABLATION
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
    check_options(parse_config(["--config", path.stem, "--dataset", "python-stdlib"]))
    assert "no effect" not in capsys.readouterr().err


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


@pytest.mark.parametrize("recipe", ["small_relora_lean", "small_relora_best"])
def test_only_a_warm_start_forms_dense_gradients_and_state(recipe, tmp_path, base, corpus):
    shapes, is_lean = {(96, 96), (256, 96), (96, 256)}, recipe == "small_relora_lean"
    short = "--max_steps 4 --warmup_steps 1 --relora_steps 2 --total_batch_size 5"
    short += " --warm_start_steps 1" * (not is_lean)
    local = f"--dataset {corpus} --tokenizer {base} --output_dir {tmp_path}"
    stepped = set()
    note = register_optimizer_step_post_hook(
        lambda optimizer, *_: stepped.update(tuple(p.shape) for p in optimizer.state)
    )
    with note, WeightSizedProducts(5 * 64, shapes) as products:
        train_relora.main(f"--config {recipe} {short} {local}".split())
    assert rows(tmp_path)[-1]["restarts"] == 1
    assert products.found == stepped & shapes == (set() if is_lean else shapes)


def test_the_laptop_recipe_has_the_papers_protocol():
    mini, paper = (parse_config(["--config", recipe]) for recipe in ("paper_mini", "paper_130m"))
    same = ["method", "optim", "restart_init", "optimizer_reset", "prune_ratio", "min_lr_ratio"]
    for name in [*same, "lr_scheduler_type", "new_schedule_after_warm_start", "weight_decay"]:
        assert getattr(mini, name) == getattr(paper, name), name
    for name in ("warm_start_steps", "warmup_steps"):
        assert getattr(mini, name) / mini.max_steps == getattr(paper, name) / paper.max_steps


@pytest.fixture
def compare(tmp_path, pretraining, monkeypatch):
    """The script, with each row trained in this process. Returns the rows that it started."""
    (tmp_path / "tiny.yaml").write_text("method: relora\n")

    def run(*flags, interrupted=None):
        started = []

        def start_row(launcher, flags, folder, share):
            started.append(folder.name)
            if folder.name == interrupted:
                return subprocess.Popen(["sh", "-c", "exit 143"])
            resume = ["--resume_from_checkpoint", "auto"]
            train_relora.main([*flags, "--output_dir", str(folder), *resume])
            return subprocess.Popen(["true"])

        monkeypatch.setattr(compare_methods, "start_row", start_row)
        argv = arguments(output_dir=tmp_path / "runs", **pretraining)
        compare_methods.main([str(tmp_path / "tiny.yaml"), *argv, "--jobs", "1", *flags])
        return started

    return run


@pytest.mark.slow
def test_the_comparison_shares_a_warm_start_and_goes_on_after_an_interruption(
    tmp_path, pretraining, compare, capsys
):
    with pytest.raises(SystemExit, match="143"):
        compare(interrupted="lora_warm_start")
    assert compare("--ablation") == list(ROWS)
    runs = {name: tmp_path / "runs" / name for name in ROWS}
    ours = f"{rows(runs['lora'], 'eval_loss')[-1]['eval_perplexity']:.2f}"
    assert ["lora", ours, ours, "34.17"] in map(str.split, capsys.readouterr().out.splitlines())
    assert (tmp_path / "runs" / "curves.png").is_file()
    assert [name for name, run in runs.items() if (run / "warm_start").exists()] == ["full"]
    assert_identical(runs["relora"], train(tmp_path / "alone", **pretraining))
    assert len({tuple(losses(run)) for run in runs.values()}) == len(ROWS)


def test_rows_run_side_by_side_over_seeds_and_wait_for_their_warm_start(tmp_path, capfd):
    script = (
        "import os, pathlib, sys, time; value = lambda flag: sys.argv[sys.argv.index(flag) + 1];"
        "assert '--warm_start_from' not in sys.argv or os.path.isdir(value('--warm_start_from'));"
        "time.sleep(0.3 * ('full' in sys.argv)); os.mkdir(value('--output_dir'));"
        "print(value('--seed'), os.environ['OMP_NUM_THREADS'])"
    )
    flags = [
        "--launcher",
        shlex.join([sys.executable, "-c", script]),
        "--output_dir",
        str(tmp_path),
    ]
    compare_methods.main(["demo", *flags, "--seeds", "1", "--seeds", "2", "--jobs", "8"])
    logs = {str(log.relative_to(tmp_path)): log.read_text() for log in tmp_path.rglob("*.log")}
    assert logs == {
        f"seed_{n}/{row}.log": f"{n} 1\n" for n in (1, 2) for row in compare_methods.BASELINES
    }
    with pytest.raises(SystemExit, match="1"):  # the folders are there already
        compare_methods.main(["demo", *flags, "--seeds", "1", "--jobs", "2"])
    assert "full has stopped with status 1. See" in capfd.readouterr().out


# A trainer that saves on SIGTERM. Once both rows are up, it signals the comparison, if asked to.
STAND_IN = """
import os, pathlib, signal, sys, time
folder = pathlib.Path(sys.argv[sys.argv.index("--output_dir") + 1])
def save(*_):
    time.sleep(0.3)
    (folder / "saved").write_text(str(os.getpid()))
    sys.exit(143)
signal.signal(signal.SIGTERM, save)
folder.mkdir()
if folder.name == "lora":
    while not folder.with_name("full").exists():
        time.sleep(0.01)
    os.kill(int(sys.argv[1]), int(sys.argv[2]))
time.sleep(60)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_the_comparison_makes_its_trainers_save_and_stop(tmp_path, number):
    own = psutil.Process()
    shell = ["sh", "-c", '"$@"; exit $?', "sh"]  # a launcher that passes no signal on
    launcher = shlex.join([*shell, sys.executable, "-c", STAND_IN, str(own.pid), str(int(number))])
    flags = ["--launcher", launcher, "--jobs", "2", "--output_dir", str(tmp_path)]
    with pytest.raises(SystemExit, match=str(128 + number)):
        compare_methods.main(["demo", *flags])
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == ["full", "lora"]
    for row in ("full", "lora"):
        assert not psutil.pid_exists(int((tmp_path / row / "saved").read_text()))


def test_an_error_of_the_comparisons_own_stops_its_trainers(tmp_path):
    (tmp_path / "lora.log").mkdir()
    launcher = shlex.join([sys.executable, "-c", "import time; time.sleep(60)"])
    before = psutil.Process().children()
    with pytest.raises(IsADirectoryError):
        compare_methods.main(
            ["demo", "--launcher", launcher, "--jobs", "2", "--output_dir", str(tmp_path)]
        )
    assert psutil.Process().children() == before


def test_the_comparison_uses_the_launcher_and_names_one_that_is_missing(tmp_path, capfd):
    echo = shlex.join([sys.executable, "-c", "import sys; print('got', *sys.argv[1:])"])
    compare_methods.main(["demo", "--launcher", echo, "--output_dir", str(tmp_path), "--seed", "7"])
    started = [line for line in capfd.readouterr().out.splitlines() if line.startswith("got ")]
    assert len(started) == 4
    assert all("--seed 7" in line and "--resume_from_checkpoint auto" in line for line in started)
    with pytest.raises(SystemExit, match="2"):
        compare_methods.main(["demo", "--launcher", str(tmp_path / "absent")])
    assert "cannot run --launcher" in capfd.readouterr().err
