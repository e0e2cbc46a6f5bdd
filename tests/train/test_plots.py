import shutil
from dataclasses import replace

import pytest
import torch
from data.support import make_tokenizer
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.text import Text
from tiny import rows, train, weights

import plot_runs
from relora.analysis.grouping import group_seeds
from relora.analysis.history import read_runs, seeds_table
from relora.analysis.spectra import update_ranks, update_spectra

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, pretraining, fine_tuning):
    folder = tmp_path_factory.mktemp("runs")
    pretraining = pretraining | {
        "max_steps": 14,
        "save_steps": 7,
    }  # whole cycles, so that each adds its rank
    train(folder / "relora", **pretraining)
    train(folder / "shared", **pretraining, method="lora", warm_start_from=folder / "relora")
    train(folder / "cold", **pretraining | {"warm_start_steps": 0, "max_steps": 6})
    train(folder / "tuned", **fine_tuning, max_steps=9, save_steps=3)
    return folder


def history(folder):
    return read_runs([folder], None)[0]


def plot(tmp_path, *argv):
    plot_runs.main([*map(str, argv), "--output_dir", str(tmp_path / "plots")])


@pytest.mark.parametrize(
    ("name", "rank"), [("relora", 12), ("shared", 3), ("cold", 6), ("tuned", 9)]
)
def test_the_update_is_taken_from_where_the_adapters_began(runs, name, rank):
    spectra = update_spectra(history(runs / name))
    assert len(spectra) == 7
    for values in spectra["mlp.up_proj"]:
        assert (values > 1e-4 * values[0]).sum() == rank


def test_the_spectrum_is_that_of_the_saved_weights(runs, base):
    update = weights(runs / "tuned" / "final")[UP] - weights(base)[UP]
    found = update_spectra(history(runs / "tuned"))["mlp.up_proj"][1]
    torch.testing.assert_close(found, torch.linalg.svdvals(update))


def test_restarts_are_marked_where_they_happened(runs):
    assert history(runs / "relora").restart_steps == [5, 8, 11]
    assert history(runs / "shared").restart_steps == []


def test_the_rank_grows_cycle_by_cycle_and_loras_stays(runs):
    assert update_ranks(history(runs / "tuned")) == {3: 3, 6: 6, 9: 9}
    assert update_ranks(history(runs / "relora")) == {7: 6, 14: 12}
    assert update_ranks(history(runs / "shared")) == {7: 3, 14: 3}


def test_the_rate_is_drawn_at_every_step_unless_the_log_contradicts_it(runs):
    run = history(runs / "relora")
    sparse = replace(run, rows=[row for row in run.rows if row["step"] % 7 == 0])
    assert sparse.rates() == pytest.approx(run.series("lr"))
    forked = replace(sparse, config=replace(run.config, min_lr_ratio=0.9))
    assert forked.rates() == sparse.series("lr")


def test_runs_that_cannot_be_compared_are_named_and_seeds_are_summed_up(
    tmp_path, runs, fine_tuning, capsys
):
    plot(tmp_path, runs / "relora", runs / "cold", "--labels", "a", "--labels", "a", "--no_spectra")
    output = capsys.readouterr()
    assert "mean perplexity" in output.out and not output.err
    make_tokenizer(vocab_size=270).save_pretrained(tmp_path / "tokenizer")
    for cause, options in [
        ("--max_length", {"max_length": 12}),
        ("their tokenizers", {"tokenizer": tmp_path / "tokenizer"}),
    ]:
        other = train(tmp_path / cause.strip("-"), **fine_tuning, **options, max_steps=1)
        plot(tmp_path, runs / "tuned", other, "--labels", "a", "a", "--no_spectra")
        shown = capsys.readouterr().out
        assert f"cannot be compared: they differ in {cause}." in shown
        assert "a [held-out set 2]" in shown and "mean perplexity" not in shown


def test_no_mean_takes_in_an_unfinished_or_a_diverged_run(runs):
    whole = history(runs / "relora")
    begun = replace(whole, rows=whole.rows[:7])
    skipped = [{"step": step, "loss": None, "skipped": True} for step in range(7, 12)]
    diverged = replace(whole, rows=begun.rows + skipped)
    assert seeds_table([whole, begun])[1][2:] == ["unfinished"] * 3
    finished = f"{whole.last('eval_perplexity'):.2f}"
    assert seeds_table([whole, diverged])[1][2:] == ["diverges", finished, "diverges"]


def test_the_tables_and_pictures(tmp_path, runs, capsys):
    plot(tmp_path, runs / "relora", runs / "shared", "--threshold", 1e-6)
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if "relora " in line]
    perplexity = rows(runs / "relora", "eval_loss")[-1]["eval_perplexity"]
    assert lines[0][:4] == ["relora", "14", f"{perplexity:.2f}", "22,280"]
    assert lines[1][1:4] == [str(2 * (32 - 12)), "of", "64"]
    for name in ("curves", "spectra", "rank"):
        assert imread(tmp_path / "plots" / f"{name}.png").std() > 0.05


def test_a_run_in_progress_is_drawn_as_far_as_it_has_come(tmp_path, runs, capsys):
    run = shutil.copytree(runs / "relora", tmp_path / "run", ignore=shutil.ignore_patterns("final"))
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[:7]) + lines[7][:30])
    plot(tmp_path, run)
    output = capsys.readouterr()
    assert "0 of 14" in output.out and (tmp_path / "plots" / "curves.png").exists()
    assert "half-written line" in output.err and "no final/ yet" in output.err


def test_mistakes_are_named(tmp_path, runs, capsys):
    broken = shutil.copytree(runs / "tuned", tmp_path / "broken")
    (broken / "metrics.jsonl").write_text('{"step": 1}\nloss 3\n{"step": 2}\n')
    mistakes = {
        "is not a run": [tmp_path / "absent"],
        "give one each": [runs / "tuned", "--labels", "a", "b"],
        "line 2: not a JSON object": [broken],
    }
    for message, argv in mistakes.items():
        with pytest.raises(SystemExit, match="2"):
            plot(tmp_path, *argv)
        assert message in capsys.readouterr().err


def test_labels_are_drawn_as_they_were_typed(tmp_path, runs, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: figures.append(f) or save(f, *a, **k))
    labels = ["$x^$", "$5 or $6", "_mine"]
    plot(tmp_path, runs / "relora", runs / "cold", runs / "tuned", "--labels", *labels)
    for figure, copies in zip(figures[:2], (2, 1), strict=True):
        texts = [
            text
            for text in figure.findobj(Text)
            if text.get_text() in labels and text.get_visible()
        ]
        assert sorted(text.get_text() for text in texts) == sorted(labels * copies)
        assert not any(text.get_parse_math() for text in texts)


def test_seeds_are_grouped_but_not_a_fork_and_its_baseline(runs):
    def labels(**seeds):
        run = history(runs / "tuned")
        copies = [
            replace(run, folder=runs / name, label=name, config=replace(run.config, seed=seed))
            for name, seed in seeds.items()
        ]
        return [run.label for run in group_seeds([*copies, history(runs / "cold")])][:-1]

    assert labels(a=1, b=2) == ["a and its other seeds"] * 2
    assert labels(base=1, fork=1) == ["base", "fork"]
    assert labels(base_seed1=1, base_seed2=2, fork_seed1=1) == ["base", "base", "fork"]
    assert labels(seed_1=1, seed_2=2) == [runs.name] * 2
