"""The options that say what to train on."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from relora.data.paths import STDLIB, find_paths, has_dataset_card
from relora.errors import UserError, warn
from relora.option import option
from relora.textfile import read_text


@dataclass
class DataOptions:
    dataset: list[str] = option(
        list, "files, globs, folders or hub ids to train on, or python-stdlib"
    )
    dataset_config: str | None = option(None, "the configuration of a hub dataset, such as en")
    dataset_split: str = option("train", "the split to train on, where the dataset has splits")
    dataset_revision: str | None = option(None, "a branch, tag or commit of the hub datasets")
    dataset_weights: list[float] | None = option(
        None, "each source's share of the training rows (default: as their sizes)"
    )
    train_on_test_files: bool = option(
        False, "also train on files of --dataset that are named like evaluation data"
    )
    max_train_samples: int | None = option(
        None, "the most records to take from each source", within="[1, 1e15]"
    )
    encoding: str | None = option(
        None, "of the text files that are not Unicode, such as cp1252 or gbk"
    )
    eval_dataset: list[str] = option(
        list, "data to evaluate on (default: one row in 50 of --dataset is held out)"
    )
    eval_split: str | None = option(
        None, "the split to evaluate on, of --eval_dataset or else of --dataset"
    )
    val_set_size: float | None = option(
        None,
        "the share of the rows to hold out, or from 1 on their number (default: 0.02, up to 1000)",
        within="[0, 1e15]",
    )
    max_eval_samples: int | None = option(
        None, "the most rows to evaluate on (default: all of --eval_dataset, or 1000 held out)"
    )
    text_column: str | None = option(None, "the column of plain text, or of conversations")
    prompt_column: str | None = option(None, "the column of prompts")
    response_column: str | None = option(None, "the column of responses")
    label_means: Literal["mark", "class"] | None = option(
        None, "whether `label: 0` marks an example to leave out, or names a class"
    )
    ignore_fields: list[str] = option(
        list, "fields of records and turns, or types of parts, to read as if they were absent"
    )
    chat_template: str | None = option(
        None,
        "a Jinja template, its file, plain, alpaca or chatml (default: the tokenizer's)",
    )
    special_tokens: list[str] | None = option(
        None, "other tokens of the vocabulary for these roles, as eos_token=TOKEN"
    )
    train_on_prompts: bool = option(False, "train on whole examples, not only the responses")
    max_length: int | None = option(
        None, "the most tokens in a row (default: the longest example, and 1024 for running text)"
    )
    drop_long_examples: bool = option(False, "drop longer examples instead of cutting them")
    packing: bool | None = option(
        None, "fill each row from several records (default: true for plain text, else false)"
    )
    streaming: bool | None = option(
        None, "read only as far as --max_steps needs (default: for hub datasets over 1 GB)"
    )
    shuffle_window: int = option(10_000, "how many rows of streamed data are shuffled together")
    cache_dir: str = option(
        lambda: os.environ.get("RELORA_CACHE") or "~/.cache/relora",
        "where tokens are kept (default: $RELORA_CACHE, else ~/.cache/relora)",
    )

    def check_data_options(self) -> None:
        """Refuse contradictions and missing files, without reading any data."""
        if self.text_column and (self.prompt_column or self.response_column):
            raise UserError(
                "--text_column contradicts --prompt_column and --response_column: "
                "give the first for plain text, or the other two for examples."
            )
        limits = {
            "max_length": (3, 1e8),
            "max_eval_samples": (1, 1e15),
            "shuffle_window": (2, 1e15),
        }
        for name, (least, most) in limits.items():
            value = getattr(self, name)
            if value is not None and not least <= value <= most:
                raise UserError(
                    f"--{name} must be at least {least} and at most {most:g}, not {value:.12g}."
                )
        if self.eval_split == self.dataset_split and not self.eval_dataset:
            raise UserError(
                f"--eval_split {self.eval_split} is the split that is trained on. "
                "Name another, or leave it out to hold out a share."
            )
        found = [find_paths(name) for name in [*self.dataset, *self.eval_dataset] if name != STDLIB]
        if self.dataset_config and all(paths and not has_dataset_card(paths[0]) for paths in found):
            if any(paths[0].is_dir() for paths in found):
                raise UserError(
                    f"--dataset_config {self.dataset_config} cannot choose among the files of a "
                    "plain folder. Name the subfolder to read, and give --dataset_config none."
                )
            warn("--dataset_config is ignored: the files are named one by one.")
        if self.dataset_revision and all(found):
            raise UserError(
                "--dataset_revision is only for hub datasets, and these are local. "
                "Check out that revision yourself, and leave the flag out."
            )
        if self.val_set_size and (self.eval_dataset or self.eval_split):
            warn("--val_set_size is ignored, since the evaluation data is given.")
        weights = self.dataset_weights
        if weights and (
            len(weights) != len(self.dataset) or not all(0 < w < 1e15 for w in weights)
        ):
            raise UserError(
                f"--dataset_weights needs a number above 0 for each of the {len(self.dataset)} "
                f"source(s) of --dataset, not {' '.join(f'{weight:g}' for weight in weights)}."
            )
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"--encoding {self.encoding} is not known. Use a name such as cp1250 or shift_jis."
            ) from None
        self.read_chat_template()

    def read_chat_template(self) -> str | None:
        """`--chat_template`, with a file's name replaced by its text."""
        template = self.chat_template
        if template is None or template in ("plain", "alpaca", "chatml") or "{{" in template:
            return template
        path = Path(template).expanduser()
        if not path.is_file():
            raise UserError(
                f"--chat_template {template} is not a file, a Jinja template, "
                "plain, alpaca or chatml."
            )
        return read_text(path)
