"""A checkpoint of an earlier format goes on under today's rules, which may lay data out anew."""

import dataclasses
from pathlib import Path
from typing import Any

from torch import nn

from relora.config import Config
from relora.formats.run_folder import Checkpoint, Manifest
from relora.methods.targets import Selection, takes_adapter
from relora.methods.tuners import SEED_OPTION
from relora.run.checkpoint import optimized_parameters
from relora.run.plan import Plan
from relora.util.errors import warn

_FIRST_WITH_TODAYS_ROWS = 3
_ALWAYS_READ_ALIKE = (".jsonl", ".json", ".txt", ".parquet")


def migrate(checkpoint: Checkpoint, plan: Plan, changed_options: list[str]) -> Manifest:
    """Its manifest, less the differences from `plan` that are the release's and not the user's."""
    saved, config = checkpoint.manifest, plan.config
    if checkpoint.format_version >= _FIRST_WITH_TODAYS_ROWS:
        return saved
    options = {"rounding": config.rounding} | saved.options
    if plan.given.max_steps is None:  # an epoch may have other rows today
        options["max_steps"] = config.max_steps
    fingerprint = saved.data_fingerprint
    if fingerprint != plan.data.fingerprint and not changed_options and _rules_matter(plan):
        warn(
            f"{checkpoint.folder} is from a release that made other rows of this data. The run "
            "goes on with today's. For a held-out loss to trust, use --eval_dataset."
        )
        fingerprint = plan.data.fingerprint
    return dataclasses.replace(saved, options=options, data_fingerprint=fingerprint)


def with_saved_targets(selection: Selection, model: nn.Module, checkpoint: Path) -> Selection:
    """Format 1 adapted more layers of some models than the same options do today."""
    plain = dict(model.named_parameters())
    new = [name for name in optimized_parameters(checkpoint) if name not in plain]
    owners = {parent for name in new for parent in _parents(name)}
    layers = [name for name, layer in model.named_modules() if takes_adapter(layer)]
    owners -= set(selection.adapted)
    more = [name for name in layers if name in owners]
    return dataclasses.replace(selection, adapted=selection.adapted + more)


def with_saved_seeds(config: Config, tuner: dict[str, Any]) -> Config:
    """In format 1, --seed did not decide what a tuner draws, such as FourierFT's frequencies."""
    seeds = [f"{name}={value}" for name, value in tuner.items() if SEED_OPTION.search(name)]
    return dataclasses.replace(config, tuner_options=[*(config.tuner_options or []), *seeds])


def _parents(name: str) -> list[str]:
    return [name[:place] for place, character in enumerate(name) if character == "."]


def _rules_matter(plan: Plan) -> bool:
    """False for plain text that every release reads alike: other tokens then mean other files."""
    config = plan.config
    names = [*config.dataset, *config.eval_dataset]
    if len(config.eval_dataset) > 1 or config.text_column or plan.tokenizer("").input_ids:
        return True
    if not all(Path(name).is_file() and name.endswith(_ALWAYS_READ_ALIKE) for name in names):
        return True
    kinds = ("chats", "marked", "empty")
    return any(part.counts[kind] for part in plan.data.train_parts for kind in kinds)
