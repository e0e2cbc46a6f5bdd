"""Checks for data options that contradict each other or name missing files."""

import re

from relora.data.files.paths import STDLIB, find_paths, has_dataset_card
from relora.data.options import SLICE, DataOptions
from relora.util.errors import UserError, warn


def check_data_options(options: DataOptions) -> None:
    """Refuse contradictions and missing files, without reading any data."""
    if options.text_column and (options.prompt_column or options.response_column):
        raise UserError(
            "--text_column contradicts --prompt_column and --response_column: "
            "give the first for plain text, or the other two for examples."
        )
    if options.eval_split == options.dataset_split and not (
        options.eval_dataset or options.eval_slice
    ):
        raise UserError(
            f"--eval_split {options.eval_split} is the split that is trained on. "
            "Name another, or leave it out to split an eval set off the training data."
        )
    for name in ("dataset_slice", "eval_slice"):
        if (bounds := getattr(options, name)) is not None and not re.fullmatch(SLICE, bounds):
            raise UserError(f"--{name} {bounds} is not a slice such as :1000, :20% or 95%:.")
    if options.eval_slice and not (options.eval_dataset or options.eval_split):
        raise UserError("--eval_slice needs --eval_dataset or --eval_split. Give one of them.")
    found = [
        find_paths(name) for name in [*options.dataset, *options.eval_dataset] if name != STDLIB
    ]
    if options.dataset_config and all(paths and not has_dataset_card(paths[0]) for paths in found):
        if any(paths[0].is_dir() for paths in found):
            raise UserError(
                f"--dataset_config {options.dataset_config} cannot choose among the files of a "
                "plain folder. Name the subfolder to read, and give --dataset_config none."
            )
        warn("--dataset_config is ignored: the files are named one by one.")
    if options.dataset_revision and all(found):
        raise UserError(
            "--dataset_revision is only for Hub datasets, and these are local. "
            "Check out that revision yourself, and leave the flag out."
        )
    if options.val_set_size and (options.eval_dataset or options.eval_split):
        warn("--val_set_size is ignored, since the evaluation data is given.")
    weights = options.dataset_weights
    if weights and (len(weights) != len(options.dataset) or not all(0 < w < 1e15 for w in weights)):
        raise UserError(
            f"--dataset_weights needs a number above 0 for each of the {len(options.dataset)} "
            f"source(s) of --dataset, not {' '.join(f'{weight:g}' for weight in weights)}."
        )
    try:
        "a".encode(options.encoding or "utf-8")
    except LookupError:
        raise UserError(
            f"--encoding {options.encoding} is not known. Use a name such as cp1250 or shift_jis."
        ) from None
    options.read_chat_template()
