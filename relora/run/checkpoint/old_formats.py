"""Resuming checkpoints of older formats, whose data may be turned into other sequences today."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from relora.config import Config
from relora.data.eval_split.trained import TrainedRecords
from relora.data.prepare import Data
from relora.data.records.do_not_learn import METADATA
from relora.data.tokens.index import distinct
from relora.formats.run_folder import Checkpoint, Manifest
from relora.methods.targets import Selection, takes_adapter
from relora.methods.tuners import SEED_OPTION
from relora.run.checkpoint.optimizer_state import optimized_parameters
from relora.run.plan import Plan
from relora.util.errors import warn

_FIRST_WITH_TODAYS_SEQUENCES = 4
_ALWAYS_READ_ALIKE = (".jsonl", ".json", ".txt", ".parquet")
# If the data has any of these, rendering chats differently can move a record to another sequence.
_SHIFTING_TAGS = ("running text", "several responses", "cut", "dropped", "too long", "copies")


def migrate(checkpoint: Checkpoint, plan: Plan, changed_options: list[str]) -> Manifest:
    """The checkpoint's manifest, updated where only the release makes it differ from `plan`."""
    saved, config = checkpoint.manifest, plan.config
    if checkpoint.format_version >= _FIRST_WITH_TODAYS_SEQUENCES:
        return saved
    options = {"rounding": config.rounding} | saved.options
    if plan.given.max_steps is None:  # an epoch may have another length today
        options["max_steps"] = config.max_steps
    fingerprint = saved.data_fingerprint
    is_changed = fingerprint != plan.data.fingerprint
    if is_changed and not changed_options and _release_matters(plan, checkpoint.format_version):
        outcome = "keeps its held-out records"
        if not len(plan.data.eval):
            outcome = (
                "reports no further held-out loss, since its held-out records cannot be found "
                "again. Judge it with --eval_only --eval_dataset"
            )
        warn(
            f"{checkpoint.folder} is from a release that split this data into other sequences. "
            f"The run continues with this release's sequences, and {outcome}."
        )
        fingerprint = plan.data.fingerprint
    return dataclasses.replace(saved, options=options, data_fingerprint=fingerprint)


def recover_trained_records(
    config: Config,
    prepare: Callable[[Config], Data],
    fingerprint: str | None,
    has_same_files: bool,
    earlier: TrainedRecords,
) -> TrainedRecords:
    """Work out which records a run of format 1 to 3 trained on, since it saved no list of them.

    `prepare` splits the data as those formats did. `fingerprint` is that of the run's data, or None
    if no checkpoint is left. `earlier` has the records of the runs that this one continued. If the
    split cannot be reproduced, every record counts as trained on.
    """
    today = as_then = prepare(config)
    if today.fingerprint != fingerprint:
        # Those formats also trained on the records that these fields now leave out.
        ignored = [*config.ignore_fields, "split", *METADATA]
        as_then = prepare(dataclasses.replace(config, ignore_fields=ignored))
    has_chats = any(part.counts["chats"] for part in as_then.train_parts)
    has_same_sequences = as_then.fingerprint == fingerprint or (
        fingerprint is None and has_same_files and not has_chats
    )
    has_same_records = has_same_sequences or (
        has_same_files and _has_one_chat_per_sequence(as_then, config)
    )

    trained, eval_records = as_then.trained_records(), distinct(as_then.eval_parts, "record")
    hashes = np.union1d(trained.hashes, earlier.hashes)
    if not (has_same_records or config.eval_dataset or config.eval_split):
        hashes = np.union1d(hashes, eval_records)
    keeps_sequences = has_same_sequences and as_then.fingerprint == today.fingerprint
    keeps_sequences = keeps_sequences and not np.isin(eval_records, earlier.hashes).any()
    sentences = np.union1d(trained.sentences, earlier.sentences)
    by_position = trained.by_position if keeps_sequences else ()
    partly_trained = np.union1d(trained.partly_trained, earlier.partly_trained)
    return TrainedRecords(hashes, sentences, today.fingerprint, by_position, partly_trained)


def with_saved_targets(selection: Selection, model: nn.Module, checkpoint: Path) -> Selection:
    """Add the layers that the checkpoint adapts. On some models, format 1 selected more layers."""
    plain = dict(model.named_parameters())
    new = [name for name in optimized_parameters(checkpoint) if name not in plain]
    owners = {parent for name in new for parent in _parents(name)}
    layers = [name for name, layer in model.named_modules() if takes_adapter(layer)]
    owners -= set(selection.adapted)
    more = [name for name in layers if name in owners]
    return dataclasses.replace(selection, adapted=selection.adapted + more)


def with_saved_seeds(config: Config, tuner: dict[str, Any]) -> Config:
    """Use the PEFT tuner's saved seeds (as for FourierFT), which format 1 did not tie to --seed."""
    seeds = [f"{name}={value}" for name, value in tuner.items() if SEED_OPTION.search(name)]
    return dataclasses.replace(config, tuner_options=[*(config.tuner_options or []), *seeds])


def _parents(name: str) -> list[str]:
    return [name[:place] for place, character in enumerate(name) if character == "."]


def _has_one_chat_per_sequence(data: Data, config: Config) -> bool:
    """Whether each sequence is one chat, so that a split by position never depends on rendering."""
    parts = data.train_parts
    if config.packing or any(part.counts[tag] for part in parts for tag in _SHIFTING_TAGS):
        return False
    return all(part.counts["chats"] for part in parts)


def _release_matters(plan: Plan, format_version: int) -> bool:
    """Whether an older release may have tokenized the same files differently.

    False for plain text that every release reads alike. If its tokens differ, the files changed.
    """
    config = plan.config
    tags = {tag for part in plan.data.train_parts + plan.data.eval_parts for tag in part.counts}
    if tags & {"chats", "marked"} or any(tag.startswith("split:") for tag in tags):
        return True
    if format_version == 3:
        return False
    names = [*config.dataset, *config.eval_dataset]
    if len(config.eval_dataset) > 1 or config.text_column or plan.tokenizer("").input_ids:
        return True
    if not all(Path(name).is_file() and name.endswith(_ALWAYS_READ_ALIKE) for name in names):
        return True
    return "empty" in tags
