"""Parsing a recipe and command-line flags into a Config."""

import argparse
import dataclasses
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from relora.config import Config
from relora.dialects.rules import thousands_hint
from relora.dialects.translate import Setting, takes_list, translate
from relora.formats.run_folder import manifest_to_resume
from relora.run.cli.launcher import with_launcher_settings
from relora.run.cli.recipes import find_model_config, find_recipe, flat, is_shipped, read_settings
from relora.run.cli.resumed import with_defaults_of_run, with_meaning_of_run
from relora.util.errors import ArgumentParser, UserError, did_you_mean

_TYPES = get_type_hints(Config)
# --help lists these first.
_COMMON = ["model_name_or_path", "dataset", "eval_dataset", "output_dir", "method", "quantize"]
_COMMON += ["lora_r", "relora_steps", "learning_rate", "max_steps", "num_train_epochs"]
_COMMON += ["max_length", "per_device_train_batch_size", "total_batch_size"]
_COMMON += ["gradient_checkpointing", "resume_from_checkpoint", "dry_run"]
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


def parse_config(argv: Sequence[str] | None = None) -> Config:
    """Parse the command line. With no arguments, use the demo recipe.

    An option comes from the first of: a flag, the recipe, the launcher, the run being resumed.
    Otherwise it has its default, or stays None until `resolve_options`.
    """
    argv = list(sys.argv[1:] if argv is None else argv) or ["--config", "demo"]
    namespace, unknown = _parser().parse_known_args(argv)
    flags = vars(namespace) | _other_flags(unknown)
    names = flags.pop("config", [])
    if "training_config" in flags:
        names.append(str(flags.pop("training_config")))
    if len(set(names)) > 1:
        raise UserError(f"a run has one recipe, not {' and '.join(names)}. Put them in one file.")
    recipe = find_recipe(names[0]) if names else None
    in_file = {
        key: Setting(value, f"{recipe}, line {line}: {key}")
        for key, (line, value) in (read_settings(recipe) if recipe else {}).items()
    }
    in_file.pop("rules_version", None)  # checkpoint format 2 wrote this into config.yaml
    given = {key: Setting(value, f"--{key}") for key, value in flags.items()}
    settings = translate(in_file, given, _TYPES)
    values = {
        key: _convert(key, flat(value, where), where) for key, (value, where) in settings.items()
    }

    given_by_flags = {key for key, (_, where) in settings.items() if where.startswith("--")}
    asks_for_auto = "auto_find_batch_size" in given_by_flags
    if "per_device_train_batch_size" in given_by_flags and not asks_for_auto:
        values["auto_find_batch_size"] = False  # a number in a flag replaces the recipe's auto
    for name in ("method", "optim", "warm_start_optim"):
        if values.get(name):
            values[name] = values[name].strip().lower()
    config = _with_paths(Config(**values), recipe)

    resumed = manifest_to_resume(config.output_dir, config.resume_from_checkpoint)
    if resumed:
        is_ours = bool(recipe and is_shipped(recipe))
        config = with_meaning_of_run(config, resumed, in_file, given, settings, is_ours)
    config = with_launcher_settings(config, is_resumed=bool(resumed))
    return with_defaults_of_run(config, resumed.options) if resumed else config


def _with_paths(config: Config, recipe: Path | None) -> Config:
    output_dir = config.output_dir and str(Path(config.output_dir).expanduser())
    if not output_dir and (not config.eval_only or config.resume_from_checkpoint == "auto"):
        output_dir = f"runs/{recipe.stem if recipe else config.method}"
    model_config = config.model_config and find_model_config(config.model_config, recipe)
    return dataclasses.replace(config, output_dir=output_dir, model_config=model_config)


def _parser() -> argparse.ArgumentParser:
    parser = ArgumentParser(
        description="Train a causal language model with ReLoRA. With no arguments, run the demo.",
        epilog="Each flag is also a recipe key. In a flag, - may stand for _.",
        usage="%(prog)s [--config RECIPE] [flags]",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    common = parser.add_argument_group("common")
    common.add_argument(
        "--config",
        action="append",
        metavar="RECIPE",
        help="a shipped recipe's name, or a YAML file in our format or Axolotl's",
    )
    fields = {option.name: option for option in dataclasses.fields(Config)}
    for name in _COMMON:
        _add_flag(common, fields[name])
    for options in reversed(Config.__bases__):
        group = parser.add_argument_group(options.__name__.removesuffix("Options").lower())
        for option in dataclasses.fields(options):
            if option.name not in _COMMON:
                _add_flag(group, option)
    return parser


def _add_flag(group: Any, option: dataclasses.Field) -> None:
    kind, is_list, _ = _describe(option.name)
    settings = {
        "metavar": "|".join(get_args(kind)) or kind.__name__.upper(),
        "action": "extend" if is_list else "store",
        "nargs": "+" if is_list else "?" if kind is bool else None,
        "const": "true" if kind is bool else None,
    }
    group.add_argument(f"--{option.name}", help=_help_text(option).replace("%", "%%"), **settings)
    if "_" in option.name:
        group.add_argument(f"--{option.name.replace('_', '-')}", help=argparse.SUPPRESS, **settings)


def _help_text(option: dataclasses.Field) -> str:
    """Append the default and the allowed range. A computed default is in the text already."""
    text, default = option.metadata["help"], option.default
    if default not in (None, dataclasses.MISSING) and default is not False:
        text += f" (default: {default})"
    if interval := option.metadata["within"]:
        text += f"; within {interval}"
    return text


def _other_flags(words: list[str]) -> dict[str, Any]:
    """Parse unknown flags, which may be another tool's. A flag with no value means true."""
    own_lists = [name for name in _TYPES if _describe(name)[1]]
    values: dict[str, list[str]] = {}
    for word in words:
        if re.match("--?[a-zA-Z]", word):
            flag, has_value, value = word.lstrip("-").partition("=")
            name = flag.replace("-", "_")
            earlier = values.get(name, []) if takes_list(name, own_lists) else []
            last = values[name] = [*earlier, value] if has_value else earlier
        elif values:
            last.append(word)
        else:
            raise UserError(f"{word} belongs to no flag. To name a recipe, use --config {word}.")
    return {name: texts if texts[1:] else [*texts, "true"][0] for name, texts in values.items()}


def _describe(name: str) -> tuple[Any, bool, bool]:
    """An option's item type, whether it is a list, and whether it may be None."""
    kind = _TYPES[name]
    optional = get_origin(kind) in (Union, UnionType)
    kind = get_args(kind)[0] if optional else kind
    is_list = get_origin(kind) is list
    return get_args(kind)[0] if is_list else kind, is_list, optional


def _convert(name: str, text: Any, where: str) -> Any:
    kind, is_list, optional = _describe(name)
    if is_list:
        return [_scalar(kind, item, where) for item in ([text] if isinstance(text, str) else text)]
    if not isinstance(text, str):
        raise UserError(f"{where} takes one value, not a list.")
    if optional and text.lower() in ("none", "null"):
        return None
    is_count = kind is int or name == "val_set_size"
    if is_count and (hint := thousands_hint(text)):
        raise UserError(f"{where} {text} is ambiguous as a count. {hint}.")
    return _scalar(kind, text, where)


def _scalar(kind: Any, text: str, where: str) -> Any:
    word = text.strip().lower()
    if get_origin(kind) is Literal:
        if word not in get_args(kind):
            choices = ", ".join(get_args(kind))
            hint = did_you_mean(word, get_args(kind))
            raise UserError(f"{where} must be one of {choices}, not {text!r}.{hint}")
        return word
    readers: dict[type, tuple[Callable[[str], Any], str]] = {
        str: (lambda _: text, "text"),
        bool: (_BOOLEANS.__getitem__, "true or false"),
        float: (float, "a number"),
        int: (_whole_number, "a whole number"),
    }
    read, expected = readers[kind]
    try:
        return read(word)
    except (KeyError, ValueError):
        raise UserError(f"{where} must be {expected}, not {text!r}.") from None


def _whole_number(text: str) -> int:
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))
