"""The plots. Runs with the same label, such as seeds, share a colour."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch.nn.utils.rnn import pad_sequence

from relora.analysis.history import History
from relora.analysis.results import Result, mean_and_std
from relora.analysis.spectra import Spectra, kinds_in
from relora.util.files import rename_unless_ours

_SIGNATURE = "relora plot_runs.py"
_MOST_RESTART_MARKS = 60


def colours_for(runs: Sequence[History]) -> dict[str, str]:
    return {label: f"C{n}" for n, label in enumerate(dict.fromkeys(run.label for run in runs))}


def draw_curves(runs: Sequence[History], path: Path) -> None:
    heights = {"loss": 2.6, "eval_loss": 2.0, "eval_accuracy": 1.6, "lr": 1.2}  # in inches
    if not any(run.series("eval_accuracy") for run in runs):
        del heights["eval_accuracy"]
    figure = Figure(figsize=(11, sum(heights.values()) + 1.5), layout="constrained")
    axes = figure.subplot_mosaic(
        [[name, "end"] for name in heights], width_ratios=[2, 1], height_ratios=[*heights.values()]
    )
    loss, rate, end = axes["loss"], axes["lr"], axes["end"]
    for name in list(heights)[:-1]:
        axes[name].sharex(rate)
        axes[name].tick_params(labelbottom=False)
    colours = colours_for(runs)
    settled, lines = [], {}
    for label, colour in colours.items():
        group = [run for run in runs if run.label == label]
        steps, each = _common_series([run.series("loss") for run in group])
        losses = each.mean(0)
        (lines[label],) = loss.plot(steps, losses, color=colour, linewidth=0.7)
        if len(group) > 1:
            loss.fill_between(steps, each.min(0), each.max(0), color=colour, alpha=0.2, linewidth=0)
        rates = group[0].rates()
        rate.plot(list(rates), list(rates.values()), color=colour, linewidth=1.1)
        restarts = group[0].restart_steps if steps else []
        if 0 < len(restarts) <= _MOST_RESTART_MARKS:
            loss.plot(restarts, np.interp(restarts, steps, losses), "|", color=colour, markersize=9)
        if restarts:
            rate.plot(restarts, np.zeros(len(restarts)), "|", color=colour, markersize=7)
        settled += [value for value in losses[len(losses) // 5 :] if math.isfinite(value)]
    _zoom_in(loss, settled)
    for key in ("eval_loss", "eval_accuracy"):
        if key in axes:
            _draw_evaluations(axes[key], key, runs, colours)
    loss.set(ylabel="training loss", title="Training; | marks a restart")
    _legend(figure, lines, loc="outside lower center", ncols=4)
    rate.set(xlabel="step", ylabel="learning rate")

    for place, (label, colour) in enumerate(colours.items()):
        values = [run.final_perplexity for run in runs if run.label == label]
        end.plot(values, [place] * len(values), "o", color=colour, alpha=0.75)
        mean = float(np.mean(values))
        if math.isfinite(mean):
            above = {"xytext": (0, 8), "textcoords": "offset points", "ha": "center"}
            end.annotate(f"{mean:.2f}", (mean, place), **above)  # type: ignore[arg-type]
    end.set_yticks(range(len(colours)), list(colours), parse_math=False)
    end.set(ylim=(len(colours) - 0.5, -0.7), title="Held-out perplexity", xlabel="lower is better")
    end.margins(x=0.15)
    for panel in axes.values():
        panel.grid(alpha=0.25)
    _save(figure, path)


def draw_spectra(spectra: dict[str, Spectra], colours: dict[str, str], path: Path) -> None:
    kinds = kinds_in(spectra)
    columns = min(4, len(kinds) + 1)
    rows = len(kinds) // columns + 1  # with a free panel for the legend
    figure = Figure(figsize=(3 * columns, 2.7 * rows + 0.4), layout="constrained")
    panels = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    lines, top = {}, 0.0
    for kind, panel in zip(kinds, panels, strict=False):
        for label, by_kind in spectra.items():
            if kind in by_kind:
                mean = pad_sequence(by_kind[kind], padding_value=math.nan).nanmean(1)
                (lines[label],) = panel.plot(range(1, len(mean) + 1), mean, color=colours[label])
                top = max(top, float(mean[0]))
        panel.set(title=kind, yscale="log")
        panel.grid(alpha=0.25)
    panels[0].set_ylim(top / 1e4, top * 1.5)  # smaller values are rounding noise
    for panel in panels[len(kinds) :]:
        panel.axis("off")
    _legend(panels[-1], lines, loc="center")
    figure.suptitle("Singular values of the total update, averaged over the blocks")
    figure.supxlabel("position, largest first; a cliff marks the update's rank", fontsize="medium")
    _save(figure, path)


def draw_ranks(
    ranks: dict[str, list[dict[int, float]]], colours: dict[str, str], path: Path
) -> None:
    figure = Figure(figsize=(8.5, 4), layout="constrained")
    panel, lines = figure.subplots(), {}
    for label, series in ranks.items():
        steps, each = _common_series(series)
        (lines[label],) = panel.plot(steps, each.mean(0), "o-", color=colours[label], markersize=4)
    panel.set(title="Rank of the total update, at each checkpoint", xlabel="step", ylim=(0, None))
    panel.set(ylabel="mean over the middle block's matrices")
    panel.grid(alpha=0.25)
    _legend(figure, lines, loc="outside right center")
    _save(figure, path)


def draw_loss_by_rate(results: Sequence[Result], path: Path) -> None:
    figure = Figure(figsize=(8.5, 4), layout="constrained")
    panel, lines = figure.subplots(), {}
    for name in dict.fromkeys(result.name for result in results):
        own = sorted((r.learning_rate, *mean_and_std(r.losses)) for r in results if r.name == name)
        rates, means, deviations = np.nan_to_num(own, nan=np.nan, posinf=np.nan).T
        lines[name] = panel.errorbar(rates, means, deviations, fmt="o-", capsize=3).lines[0]
    ticks = sorted({result.learning_rate for result in results})
    panel.set(xscale="log", xlabel="peak learning rate", ylabel="final held-out loss")
    panel.set_xticks(ticks, [f"{rate:g}" for rate in ticks])
    panel.set_xticks([], minor=True)
    panel.set_title("Mean and standard deviation over the seeds; diverged runs leave a gap")
    panel.grid(alpha=0.25)
    _legend(figure, lines, loc="outside right center")
    _save(figure, path)


def _draw_evaluations(
    panel: Axes, key: str, runs: Sequence[History], colours: dict[str, str]
) -> None:
    for run in runs:
        series = run.series(key)
        panel.plot(list(series), list(series.values()), "o-", color=colours[run.label], ms=3, lw=1)
    later = [v for run in runs for step, v in run.series(key).items() if step and math.isfinite(v)]
    if key == "eval_loss" and len(later) > 2 * len(runs):
        _zoom_in(panel, later)
    panel.set(ylabel=key.replace("eval_", "held-out "))


def _zoom_in(panel: Axes, losses: list[float]) -> None:
    """Show only the range of these later losses, since the early drop would hide differences."""
    if losses and max(losses) > min(losses):
        margin = (max(losses) - min(losses)) / 10
        panel.set_ylim(min(losses) - margin, max(losses) + margin)


def _legend(owner: Axes | Figure, lines: dict[str, Line2D], **placing: Any) -> None:
    """Left to itself, matplotlib hides a label that starts with `_`, and typesets one with `$`."""
    legend = owner.legend(lines.values(), ["label"] * len(lines), frameon=False, **placing)
    for text, label in zip(legend.get_texts(), lines, strict=True):
        text.set(text=label, parse_math=False)


def _save(figure: Figure, path: Path) -> None:
    """Save the figure. An existing file that we did not write is renamed, not overwritten."""
    picture = io.BytesIO()
    figure.savefig(
        picture, format=path.suffix[1:] or None, dpi=110, metadata={"Creator": _SIGNATURE}
    )
    rename_unless_ours(path, _SIGNATURE)
    path.write_bytes(picture.getvalue())


def _common_series(series: Sequence[dict[int, float]]) -> tuple[list[int], np.ndarray]:
    """The steps that every run has, and a row of values for each run."""
    steps = [step for step in series[0] if all(step in other for other in series)]
    return steps, np.array([[values[step] for step in steps] for values in series])
