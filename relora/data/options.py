"""The options that say what to train on."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from relora.util.errors import UserError
from relora.util.option import option
from relora.util.textfile import read_text

# A resume checks that these options still give the same rows, so their values may change, as they
# do when data is moved. It compares any other option by value, which is right for a new one.
COMPARED_BY_TOKENS = (
    *("dataset", "dataset_config", "dataset_split", "dataset_revision", "dataset_weights"),
    *("train_on_test_files", "max_train_samples", "encoding", "cache_dir"),
    *("eval_dataset", "eval_split", "val_set_size", "max_eval_samples"),
    *("text_column", "prompt_column", "response_column", "label_means", "ignore_fields"),
    *("chat_template", "special_tokens", "train_on_prompts"),
    *("max_length", "drop_long_examples", "packing", "streaming", "shuffle_window"),
    *("dataset_slice", "eval_slice", "draw_records", "drop_duplicates", "separate_documents"),
    *("drop_system_messages", "hub_commits"),
)
SLICE = r"(-?\d{1,15}%?)?:(-?\d{1,15}%?)?"


@dataclass(frozen=True)
class DataOptions:
    dataset: list[str] = option(
        list, "files, globs, folders or hub ids to train on, or python-stdlib"
    )
    dataset_config: str | None = option(None, "the configuration of a hub dataset, such as en")
    dataset_split: str = option("train", "the split to train on, where the dataset has splits")
    dataset_revision: str | None = option(None, "a branch, tag or commit of the hub datasets")
    hub_commits: list[str] | None = option(
        None, "what names on the hub stand for, as NAME=COMMIT (default: as at the first step)"
    )
    dataset_slice: str | None = option(
        None, "the part of each source's records to train on, such as :20% or 100:600"
    )
    draw_records: int | None = option(
        None, "draw so many of each source at random, repeating a smaller one", within="[1, 1e9]"
    )
    drop_duplicates: bool = option(False, "train only on the first of records that are equal")
    dataset_weights: list[float] | None = option(
        None, "each source's share of the training rows (default: as their sizes)"
    )
    train_on_test_files: bool = option(
        False, "also train on files and `split` values that are named like evaluation data"
    )
    max_train_samples: int | None = option(
        None, "the most records to take from each source", within="[1, 1e15]"
    )
    encoding: str | None = option(
        None, "of the text files that are not Unicode, such as cp1252 or gbk"
    )
    eval_dataset: list[str] = option(
        list, "data to evaluate on (default: one record in 50 of --dataset is held out)"
    )
    eval_split: str | None = option(
        None, "the split to evaluate on, of --eval_dataset or else of --dataset"
    )
    eval_slice: str | None = option(None, "the part of those records to evaluate on, such as 95%:")
    val_set_size: float | None = option(
        None,
        "the share of records to hold out, or from 1 on their number (default: 0.02, up to 1000)",
        within="[0, 1e15]",
    )
    max_eval_samples: int | None = option(
        None,
        "the most rows to evaluate on (default: all of --eval_dataset, or 1000 held out)",
        within="[1, 1e15]",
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
        "a Jinja template, its file, plain, alpaca, chatml, or own, which demands the "
        "tokenizer's (default: the tokenizer's, or else plain)",
    )
    drop_system_messages: bool = option(False, "leave the system messages out of chats")
    special_tokens: list[str] | None = option(
        None, "tokens for these roles, as eos_token=TOKEN; one that the vocabulary lacks is added"
    )
    add_tokens: list[str] | None = option(
        None, "words or chat markers to add to the vocabulary; their rows are trained"
    )
    add_template_tokens: bool = option(
        False, "add the chat template's markers that the vocabulary lacks, such as <|im_start|>"
    )
    train_on_prompts: bool = option(False, "train on whole examples, not only the responses")
    max_length: int | None = option(
        None,
        "the most tokens in a row (default: the longest example, and 1024 for running text)",
        within="[3, 1e8]",
    )
    drop_long_examples: bool = option(False, "drop longer examples instead of cutting them")
    packing: bool | None = option(
        None, "fill each row from several records (default: true for plain text, else false)"
    )
    separate_documents: bool = option(
        False, "keep the documents in a row of running text from attending to each other"
    )
    streaming: bool | None = option(
        None, "read only as far as --max_steps needs (default: for hub datasets over 1 GB)"
    )
    shuffle_window: int = option(
        10_000, "how many rows of streamed data are shuffled together", within="[2, 1e15]"
    )
    cache_dir: str = option(
        lambda: os.environ.get("RELORA_CACHE") or "~/.cache/relora",
        "where tokens are kept (default: $RELORA_CACHE, else ~/.cache/relora)",
    )

    def commit_of(self, name: str) -> str | None:
        pairs = (entry.rpartition("=") for entry in self.hub_commits or [])
        return next((commit for known, _, commit in pairs if known == name), None)

    def read_chat_template(self) -> str | None:
        """`--chat_template`, with a file's name replaced by its text. None for the tokenizer's."""
        template = None if self.chat_template == "own" else self.chat_template
        if template is None or template in ("plain", "alpaca", "chatml") or "{{" in template:
            return template
        path = Path(template).expanduser()
        if not path.is_file():
            raise UserError(
                f"--chat_template {template} is not a file, a Jinja template, "
                "plain, alpaca, chatml or own."
            )
        return read_text(path)
