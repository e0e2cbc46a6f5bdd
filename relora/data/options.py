"""The options that say what to train on."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from relora.util.errors import UserError
from relora.util.option import option
from relora.util.textfile import read_text

# These options may change on resume (the data may have moved, say), provided that they still give
# the same sequences. Any option not listed here must keep its value, which is the safe default.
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
        list, "files, globs, folders or Hub ids to train on, or python-stdlib"
    )
    dataset_config: str | None = option(None, "the configuration of a Hub dataset, such as en")
    dataset_split: str = option("train", "the split to train on, where the dataset has splits")
    dataset_revision: str | None = option(None, "a branch, tag or commit of the Hub datasets")
    hub_commits: list[str] | None = option(
        None, "pin Hub names to commits, as NAME=COMMIT (default: those of the run's first step)"
    )
    dataset_slice: str | None = option(
        None, "the part of each source's records to train on, such as :20% or 100:600"
    )
    draw_records: int | None = option(
        None,
        "how many records to sample from each source; a smaller source is repeated",
        within="[1, 1e9]",
    )
    drop_duplicates: bool = option(False, "train on only the first copy of a repeated record")
    dataset_weights: list[float] | None = option(
        None, "each source's share of the training sequences (default: in proportion to size)"
    )
    train_on_test_files: bool = option(
        False, "also train on files and `split` values that are named like evaluation data"
    )
    max_train_samples: int | None = option(
        None, "the most records to take from each source", within="[1, 1e15]"
    )
    encoding: str | None = option(
        None, "the encoding of text files that are not Unicode, such as cp1252 or gbk"
    )
    eval_dataset: list[str] = option(
        list, "data to evaluate on (default: one record in 50 of --dataset is held out)"
    )
    eval_split: str | None = option(
        None, "the split to evaluate on, of --eval_dataset or else of --dataset"
    )
    eval_slice: str | None = option(None, "the part of the eval data to use, such as 95%:")
    val_set_size: float | None = option(
        None,
        "the fraction of records for the eval set, or their number if 1 or more "
        "(default: 0.02, at most 1000 records)",
        within="[0, 1e15]",
    )
    max_eval_samples: int | None = option(
        None,
        "the most sequences to evaluate on (default: all of --eval_dataset, else 1000)",
        within="[1, 1e15]",
    )
    text_column: str | None = option(None, "the column of plain text, or of conversations")
    prompt_column: str | None = option(None, "the column of prompts")
    response_column: str | None = option(None, "the column of responses")
    label_means: Literal["mark", "class"] | None = option(
        None, "whether `label: 0` marks an example to leave out, or names a class"
    )
    ignore_fields: list[str] = option(
        list, "fields of records or turns, or types of message parts, to ignore"
    )
    chat_template: str | None = option(
        None,
        "a Jinja template or its file; plain, alpaca or chatml; or own, to require the "
        "tokenizer's (default: the tokenizer's, or else plain)",
    )
    drop_system_messages: bool = option(False, "leave the system messages out of chats")
    special_tokens: list[str] | None = option(
        None, "special tokens to set, as eos_token=TOKEN; a token not in the vocabulary is added"
    )
    add_tokens: list[str] | None = option(
        None, "words or chat markers to add to the vocabulary; their embeddings are trained"
    )
    add_template_tokens: bool = option(
        False, "add the chat template's markers that the vocabulary lacks, such as <|im_start|>"
    )
    train_on_prompts: bool = option(False, "train on whole examples, not only the responses")
    max_length: int | None = option(
        None,
        "the most tokens in a sequence (default: the longest example, or 1024 for running text)",
        within="[3, 1e8]",
    )
    drop_long_examples: bool = option(False, "drop longer examples instead of cutting them")
    packing: bool | None = option(
        None, "pack several records into a sequence (default: true for plain text, else false)"
    )
    separate_documents: bool = option(
        False, "keep the documents packed into a sequence from attending to each other"
    )
    streaming: bool | None = option(
        None, "read only as far as --max_steps needs (default: for Hub datasets over 1 GB)"
    )
    shuffle_window: int = option(
        10_000, "how many sequences of streamed data are shuffled together", within="[2, 1e15]"
    )
    cache_dir: str = option(
        lambda: os.environ.get("RELORA_CACHE") or "~/.cache/relora",
        "where tokenised data is cached (default: $RELORA_CACHE, else ~/.cache/relora)",
    )

    def commit_of(self, name: str) -> str | None:
        pairs = (entry.rpartition("=") for entry in self.hub_commits or [])
        return next((commit for known, _, commit in pairs if known == name), None)

    def read_chat_template(self) -> str | None:
        """Return `--chat_template`, read from its file if it is one. None means the tokenizer's."""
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
