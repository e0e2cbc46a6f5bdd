"""The options that a resumed run keeps from its checkpoint."""

import dataclasses
from pathlib import Path
from typing import Any

from relora.config import Config, EvaluationOptions
from relora.dialects.translate import Settings, is_axolotl
from relora.formats.run_folder import Manifest
from relora.methods.table import ignored_options
from relora.run.checkpoint.own_files import written_options
from relora.run.default_rates import RATES
from relora.util.errors import warn

_DEFAULTS = dataclasses.asdict(Config())
# These may change on resume: models and data are checked by content, and the length is free.
_MAY_CHANGE_ON_RESUME = ["model_name_or_path", "model_config", "tokenizer", "dataset"]
_MAY_CHANGE_ON_RESUME += ["eval_dataset", "cache_dir", "max_steps", "num_train_epochs"]
# The defaults of these depend on the machine or the release, so a resume reuses the saved values.
_KEPT_UNLESS_GIVEN = ["mixed_precision", "dtype", "total_batch_size", "max_length", "relora_steps"]
_KEPT_UNLESS_GIVEN += ["rounding", "ema_steps", "llamapro_blocks", "hub_commits", *RATES]
_KEPT_UNLESS_GIVEN += ["warm_start_from"]
# A resume that leaves these out goes on judging the run as before.
_EVALUATION_OPTIONS = [option.name for option in dataclasses.fields(EvaluationOptions)]
_KEPT_UNLESS_GIVEN += _EVALUATION_OPTIONS
# Releases up to checkpoint format 2 derived other values for these from an Axolotl file.
_AXOLOTL_CHANGED = {"momentum", "warmup_steps", "lora_embedding_learning_rate"}
_AXOLOTL_CHANGED |= {"packing", "separate_documents", "drop_long_examples"}
_TRANSLATION_CHANGED = {"freeze_modules", "trainable_modules", "target_modules", "tuner_options"}


def with_meaning_of_run(
    config: Config,
    resumed: Manifest,
    in_file: Settings,
    flags: Settings,
    merged: Settings,
    is_shipped_recipe: bool,
) -> Config:
    """Keep what the command meant when the run began. A recipe or our parsing may have changed."""
    given_by_flags = {key for key, (_, where) in merged.items() if where.startswith("--")}
    if is_shipped_recipe:
        config = _with_saved_values(config, resumed.options, _DEFAULTS.keys() - given_by_flags)
    elif resumed.first_format <= 3:
        changed = _changed_since_format_3(in_file, flags, merged)
        if resumed.first_format <= 2:
            changed |= _changed_since_format_2(config, in_file, flags, merged)
        lengths: dict[str, Any] = dict.fromkeys(changed & {"max_steps", "num_train_epochs"})
        config = dataclasses.replace(config, **lengths)  # the run had our default of one epoch
        config = _with_saved_values(config, resumed.options, changed)
    if resumed.first_format > 3:  # earlier releases' epochs may have another length
        stated = given_by_flags if is_shipped_recipe else merged.keys()
        if not any(getattr(config, name) for name in stated & {"max_steps", "num_train_epochs"}):
            length = resumed.options["max_steps"]
            config = dataclasses.replace(config, max_steps=length, num_train_epochs=None)
    return config


def _changed_since_format_3(in_file: Settings, flags: Settings, merged: Settings) -> set[str]:
    """Return the options that formats up to 3 derived differently from ms-swift or paper flags."""
    if is_axolotl(in_file):
        return set()
    given = in_file | flags
    stated = {setting.where for setting in given.values()}
    implied = {name for name, setting in merged.items() if setting.where not in stated}
    if "num_epochs" in given:
        implied.discard("num_train_epochs")
    return implied | (_TRANSLATION_CHANGED & merged.keys() - given.keys())


def _changed_since_format_2(
    config: Config, in_file: Settings, flags: Settings, merged: Settings
) -> set[str]:
    """Return the options that releases of checkpoint format 1 or 2 may have parsed differently."""
    names = set()
    if in_file:  # another tool's file could override these flags
        names |= {"quantize", "relora_warmup_steps"} & flags.keys()
    if config.warmup_ratio == 0:  # back then, a ratio of 0 overrode --warmup_steps
        names.add("warmup_steps")
    if is_axolotl(in_file):
        stated = {setting.where for setting in [*in_file.values(), *flags.values()]}
        names |= {
            name for name in _AXOLOTL_CHANGED & merged.keys() if merged[name].where not in stated
        }
    return names


def _with_saved_values(config: Config, resumed: dict[str, Any], names: set[str]) -> Config:
    """Keep the resumed run's values for `names`, since a recipe or our parsing may have changed."""
    saved = _DEFAULTS | resumed
    unset = [name for name in _KEPT_UNLESS_GIVEN if getattr(config, name) is None]
    may_differ = {*_MAY_CHANGE_ON_RESUME, *unset, "warmup_ratio"}  # saved as warmup_steps
    if config.warmup_ratio:
        may_differ.add("warmup_steps")
    kept = {
        option.name: saved[option.name]
        for option in dataclasses.fields(config)
        if option.name in names - may_differ
        and not option.metadata["harmless"]
        and getattr(config, option.name) != saved[option.name]
    }
    if changed := [name for name in kept if getattr(config, name) is not None]:
        shown = ", ".join(f"--{name} {kept[name]}" for name in changed)
        warn(f"the recipe differs from the run that is resumed, which keeps its own {shown}.")
    return dataclasses.replace(config, **kept)


def with_defaults_of_run(config: Config, resumed: dict[str, Any]) -> Config:
    """Fill in the options that the command leaves out with the values that the run resolved."""
    saved: dict[str, Any] = _DEFAULTS | {"ema_steps": 1} | resumed  # format 1 always used 1
    if config.resume_from_checkpoint == "auto":  # an attempt may have set these, and not saved
        latest = written_options(Path(str(config.output_dir))) or {}
        saved |= {name: latest[name] for name in _EVALUATION_OPTIONS if name in latest}
    if saved["early_stopping_patience"] and config.early_stopping_patience == 0:
        # The patience had implied that the best step is exported, and its checkpoint kept.
        saved["load_best_model_at_end"] = saved["load_best_model_at_end"] is not False
    names = set(_KEPT_UNLESS_GIVEN) - set(ignored_options(config))
    kept = {name: saved[name] for name in names if getattr(config, name) is None}
    if config.learning_rate is not None and saved["learning_rate"]:
        # The rates that are not given follow a new --learning_rate, in proportion.
        factor = config.learning_rate / saved["learning_rate"]
        if factor != 1:
            kept |= {name: float(f"{kept[name] * factor:.3g}") for name in RATES if kept.get(name)}
    return dataclasses.replace(config, **kept)
