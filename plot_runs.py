"""Compare runs in a table, and plot their loss, learning rate and the rank of their updates.

python plot_runs.py runs/A runs/B [--labels A B] [--output_dir plots]
python plot_runs.py runs/compare_demo      # every run in this folder, with the seeds grouped
"""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from relora.analysis.figures import colours_for, draw_curves, draw_ranks, draw_spectra
from relora.analysis.grouping import find_runs, group_seeds
from relora.analysis.history import (
    History,
    comparison_table,
    mark_incomparable,
    read_runs,
    seeds_table,
)
from relora.analysis.spectra import Spectra, rank_table, update_ranks, update_spectra
from relora.util.errors import (
    ArgumentParser,
    UserError,
    exit_on_user_error,
    explain_out_of_memory,
    warn,
)
from relora.util.terminal import printable, say


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="output folders, or a folder of them")
    parser.add_argument(
        "--labels", nargs="+", action="extend", help="one per run; equal labels are averaged"
    )
    parser.add_argument("--output_dir", type=Path, default=Path("plots"), help="default: plots")
    parser.add_argument("--no_spectra", action="store_true", help="skip the rank analysis")
    parser.add_argument(
        "--threshold",
        type=float,
        default=0.1,
        help="count singular values below this (default: 0.1)",
    )
    return parser.parse_args(argv)


def print_table(rows: list[list[str]]) -> None:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for label, *cells in rows:
        print(label.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")
    print(flush=True)


def spectra_by_label(runs: Sequence[History]) -> dict[str, Spectra]:
    spectra: dict[str, Spectra] = {}
    for run in runs:
        try:
            for kind, values in update_spectra(run).items():
                spectra.setdefault(run.label, {}).setdefault(kind, []).extend(values)
        except UserError as error:
            warn(f"no rank analysis of {run.folder}: {error}")
    return spectra


def _ranks_by_label(runs: Sequence[History]) -> dict[str, list[dict[int, float]]]:
    ranks: dict[str, list[dict[int, float]]] = {}
    for run in runs:
        with suppress(UserError):  # spectra_by_label has already warned about missing files
            if found := update_ranks(run):
                ranks.setdefault(run.label, []).append(found)
    return ranks


def _analyse_ranks(runs: Sequence[History], threshold: float, folder: Path) -> list[Path]:
    """Print the rank table, draw the rank plots, and return the paths of those that were drawn."""
    pictures = []
    if spectra := spectra_by_label(runs):
        print_table(rank_table(spectra, threshold))
        pictures.append(folder / "spectra.png")
        draw_spectra(spectra, colours_for(runs), pictures[-1])
    if ranks := _ranks_by_label(runs):
        pictures.append(folder / "rank.png")
        draw_ranks(ranks, colours_for(runs), pictures[-1])
    return pictures


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error(), explain_out_of_memory("analysing the runs"):
        args = parse_arguments(argv)
        runs = read_runs(find_runs(args.runs), args.labels)
        runs = mark_incomparable(runs if args.labels else group_seeds(runs))
        print_table(comparison_table(runs))
        seeds = seeds_table(runs)
        if len(seeds) > 1:  # more than its header
            print_table(seeds)
        pictures = [args.output_dir / "curves.png"]
        try:
            args.output_dir.mkdir(parents=True, exist_ok=True)
            draw_curves(runs, pictures[0])
            if not args.no_spectra:
                pictures += _analyse_ranks(runs, args.threshold, args.output_dir)
        except OSError as error:
            raise UserError(f"cannot write {error.filename}: {error.strerror}.") from error
        say(f"Drawn: {' '.join(map(str, pictures))}")


if __name__ == "__main__":
    main()
