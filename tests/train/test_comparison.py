"""The script that runs a recipe beside its baselines."""

import csv
import shlex
import signal
import subprocess
import sys

import psutil
import pytest
import yaml
from tiny import arguments, assert_identical, eval_losses, losses, rows, train

import compare_methods
import plot_runs
import train_relora
from relora.analysis import jobs
from relora.analysis.tuning import at_learning_rate
from relora.run.cli.parse import parse_config

ROWS = compare_methods.BASELINES | compare_methods.ABLATION


@pytest.fixture
def compare(tmp_path, pretraining, monkeypatch):
    """The script, with each row trained in this process. Returns the rows that it started."""
    (tmp_path / "tiny.yaml").write_text("method: relora\n")

    def run(*flags, interrupted=None, options=pretraining):
        started = []

        def start_row(command, flags, folder, share):
            started.append(folder.name)
            if folder.name == interrupted:
                return subprocess.Popen(["sh", "-c", "exit 143"])
            resume = ["--resume_from_checkpoint", "auto"]
            train_relora.main([*flags, "--output_dir", str(folder), *resume])
            return subprocess.Popen(["true"])

        monkeypatch.setattr(jobs, "start_row", start_row)
        argv = arguments(output_dir=tmp_path / "runs", **options)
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
    table = map(str.split, capsys.readouterr().out.splitlines())
    assert ["lora", ours, ours, "0.005", "34.17"] in table
    assert (tmp_path / "runs" / "curves.png").is_file()
    assert [name for name, run in runs.items() if (run / "warm_start").exists()] == ["full"]
    assert_identical(runs["relora"], train(tmp_path / "alone", **pretraining))
    assert len({tuple(losses(run)) for run in runs.values()}) == len(ROWS)


def options_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


@pytest.mark.slow
def test_a_pretrained_model_is_compared_from_full_training_to_4_bits(
    tmp_path, fine_tuning, compare
):
    started = compare(options=fine_tuning | {"learning_rate": None})
    runs = [options_of(tmp_path / "runs" / name) for name in started]
    assert [(run["method"], run["optim"], run["quantize"]) for run in runs] == [
        ("full", "adamw", None),
        ("full", "stateless", None),
        ("lora", "adamw", None),
        ("relora", "adamw", None),
        ("lora", "adamw", "nf4"),
        ("relora", "adamw", "nf4"),
    ]
    assert runs[0]["learning_rate"] < runs[2]["learning_rate"]


def test_tuning_ends_between_two_worse_rates_and_other_seeds_take_the_best(
    tmp_path, fine_tuning, compare
):
    options = fine_tuning | {"learning_rate": 0.0075, "max_steps": 4}
    started = compare("--tune", "--rows", "lora", "--seeds", "1", "2", options=options)
    trials = {
        options_of(run)["learning_rate"]: eval_losses(run)[-1]
        for run in (tmp_path / "runs" / "seed_1").glob("*/")
    }
    best = min(trials, key=trials.get)
    assert best > 0.0075
    assert {best / 2, best * 2} <= set(trials)
    (other_seed,) = (tmp_path / "runs" / "seed_2").glob("*/")
    assert options_of(other_seed)["learning_rate"] == best
    assert len(started) == len(trials) + 1


def test_a_run_that_max_loss_has_stopped_counts_as_diverged(tmp_path, fine_tuning):
    with pytest.raises(SystemExit):
        train(tmp_path, **fine_tuning, max_loss=0.5, logging_steps=100)
    assert jobs._has_diverged(tmp_path)


@pytest.mark.parametrize("cycle", [None, 4])
def test_a_relora_row_that_never_restarted_is_pointed_out(compare, fine_tuning, capsys, cycle):
    compare("--rows", "lora", "relora", options=fine_tuning | {"relora_steps": cycle})
    assert ("never restarted: relora." in capsys.readouterr().err) == (cycle is None)


def test_a_row_that_the_recipe_lacks_is_refused(compare, capsys):
    with pytest.raises(SystemExit, match="2"):
        compare("--rows", "qlora")
    assert "--rows qlora is unknown. This recipe has: full, relora," in capsys.readouterr().err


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


def test_own_rows_at_several_rates_and_seeds_give_a_table_and_a_plot(
    tmp_path, fine_tuning, compare, capsys
):
    folder = tmp_path / "runs"
    folder.mkdir()
    (folder / "results.csv").write_text("my notes")
    rates, own = ["0.002", "0.02"], "mine=--optimizer_reset zero --run_name 'my idea'"
    flags = ["--rows", "lora", "--row", own, "--learning_rates", *rates, "--seeds", "1", "2"]
    assert compare(*flags, options=fine_tuning | {"max_steps": 4}) == ["lora", "mine"] * 4

    table = list(csv.DictReader((folder / "results.csv").read_text().splitlines()))
    assert [(line["row"], line["learning_rate"]) for line in table] == [
        (name, rate) for rate in rates for name in ("lora", "mine")
    ]
    for line in table:
        runs = [folder / f"lr_{line['learning_rate']}/seed_{n}" / line["row"] for n in (1, 2)]
        options = options_of(runs[1])
        assert (options["learning_rate"], options["seed"]) == (float(line["learning_rate"]), 2)
        assert (options["optimizer_reset"] == "zero") == (line["row"] == "mine")
        first, second = (eval_losses(run)[-1] for run in runs)
        assert float(line["loss_mean"]) == pytest.approx((first + second) / 2, rel=1e-5)
        assert float(line["loss_std"]) == pytest.approx(abs(first - second) / 2**0.5, rel=1e-3)
    assert (folder / "loss_by_rate.png").is_file()
    assert (folder / "results.superseded-1.csv").read_text() == "my notes"

    capsys.readouterr()
    plot_runs.main([str(folder), "--no_spectra", "--output_dir", str(tmp_path / "plots")])
    means = capsys.readouterr().out.split("mean perplexity")[1].split("\n\n")[0].splitlines()[1:]
    assert [line.split()[:2] for line in means] == [
        [f"lr_{rate}/{name}", "2"] for rate in rates for name in ("lora", "mine")
    ]


def test_a_swept_rate_is_the_adapters_and_the_recipes_other_rates_follow_it():
    recipe = ["--learning_rate", "1e-3", "--lora_learning_rate", "4e-3"]
    swept = parse_config([*recipe, *at_learning_rate(parse_config(recipe), 2e-3)])
    assert (swept.learning_rate, swept.lora_learning_rate) == (5e-4, 2e-3)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--row", "../up=--seed 1"], "NAME="),
        (["--row", "a=", "--row", "a=--seed 1"], "two rows are named a"),
        (["--row", "a=--run_name 'open"], "quotation"),
        (["--row", "a=", "--row", "b=--lora_rr 4"], "--lora_r"),
        (["--learning_rates", "0"], "above 0"),
        (["--learning_rates", "1e-3", "--tune"], "--tune"),
    ],
)
def test_a_mistake_in_a_row_is_refused_before_any_run(tmp_path, compare, capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        compare(*flags)
    assert cause in capsys.readouterr().err and not (tmp_path / "runs").exists()
