"""Translates the settings of a config file and of flags, in any tool's names, to our options."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from relora.dialects import tables
from relora.dialects.authors import AUTHORS
from relora.dialects.axolotl import AXOLOTL
from relora.dialects.combine import combine, take_defaults
from relora.dialects.rules import Options, Rule, Unsupported, applied, is_off, word
from relora.dialects.swift import SWIFT
from relora.util.errors import UserError, did_you_mean, warn

# A flag for one of these replaces the file's value for the others.
_ALTERNATIVES = [
    {"max_steps", "num_train_epochs", "_epochs"},
    {"model_name_or_path", "model_config", "_base_config"},
    {"warmup_steps", "warmup_ratio", "_no_warmup"},
    {"optim", "_note_optim"},
    {"eval_steps", "evals_per_epoch", "_eval_share", "_eval"},
    {"save_steps", "saves_per_epoch", "_save_share", "_save"},
    {"total_batch_size", "_accumulation", "_batch_per_process"},
    {"method", "_adapter"},
    {"chat_template", "_jinja"},
    {"packing", "_packing"},
    {"relora_warmup_steps", "_restart_warmup"},
    {"target_modules", "_target_regex"},
]
# A flag for one of these also drops what the file's value for it has implied.
_IMPLIED = {
    "lr_scheduler_type": ["_no_warmup", "_constant", "_scheduler"],
    "dataset_split": ["dataset_slice"],
    "eval_split": ["eval_slice"],
    "wandb_mode": ["_no_wandb"],
    "optimizer_reset": ["_prunes"],
}
_ADDED_UP = (
    "target_modules",
    "tuner_options",
    "special_tokens",
    "add_tokens",
    "report_to",
    "freeze_modules",
    "trainable_modules",
)
# These add up when flags give them under several names. In a file, that is a contradiction.
_ADDED_UP_IN_FLAGS = ("dataset", "eval_dataset", "modules_to_save", "rank_pattern", "alpha_pattern")
# Other tools' settings whose rule is a function of a list.
_LISTS: tuple[str, ...] = (
    "datasets",
    "test_datasets",
    "pretraining_dataset",
    "tokens",
    "eot_tokens",
)
_LISTS += ("freeze_parameters", "trainable_parameters", "galore_target_modules", "interleave_prob")


class Setting(NamedTuple):
    value: Any  # text, or lists and mappings of text
    where: str  # its file, line and key, or its flag


Settings = dict[str, Setting]


@dataclass
class _Source:
    """What a config file says, or the flags, in our names."""

    settings: Settings = field(default_factory=dict)
    # Pairs of an error message and the option, if any, whose flag makes the error moot.
    problems: list[tuple[str, str]] = field(default_factory=list)
    without_effect: list[str] = field(default_factory=list)


def translate(in_file: Settings, flags: Settings, own: Collection[str]) -> Settings:
    """Return our options, with flags overriding the file. All problems go into one error."""
    tool = _tool_of(in_file, flags)
    file = _read(in_file, own, in_axolotl_file=tool == tables.AXOLOTL_TOOL)
    line = _read(flags, own, in_axolotl_file=False)
    messages = [text for text, unless in file.problems if unless not in line.settings]
    messages += [text for text, _ in line.problems]
    if "method" in file.settings and line.settings.keys() & {"_galore", "_restarts"}:
        # These flags change the method, so the file's method now only chooses the adapter.
        method, where = file.settings.pop("method")
        adapter = "lora" if word(method) == "relora" else word(method)
        file.settings["_adapter"] = Setting(adapter, where)
    messages += _against_method(file.settings) + _against_method(line.settings)
    start = file.settings.get("_start_from")
    if start and line.settings.keys() & {"model_name_or_path", "model_config"}:
        messages.append(
            f"{start.where} is where the run starts, on the base that this adapter names. "
            "Leave out that key, or the flag that names another model."
        )

    replaced = {name for group in _ALTERNATIVES if group & line.settings.keys() for name in group}
    replaced |= {implied for name in line.settings for implied in _IMPLIED.get(name, [])}
    if "quantize" in flags:  # other tools' flags for 4 bits leave the type to the file
        replaced.add("_4bit_type")
    settings = {name: value for name, value in file.settings.items() if name not in replaced}
    settings |= line.settings
    options: Options = {name: setting.value for name, setting in settings.items()}
    try:
        combine(options, tool)
    except Unsupported as error:
        messages.append(f"{error.reason}.")
    if messages:
        raise UserError(" ".join(messages))
    for name, remark in options.items():
        if name.startswith("_note"):
            warn(remark)
    if taken := take_defaults(options, tool):
        warn(f"these are the defaults of {tool}, and not ours: {' '.join(taken)}.")
    if keys := file.without_effect + line.without_effect:
        warn(f"these settings have no bearing on the result here: {', '.join(keys)}.")
    return {
        name: Setting(value, settings[name].where if name in settings else f"--{name}")
        for name, value in options.items()
        if not name.startswith("_")
    }


def takes_list(key: str, own_lists: Collection[str]) -> bool:
    """Whether another tool's flag stands for a list option, and so adds up when it is repeated."""
    return key in _LISTS or _rule(key, (), in_axolotl_file=False) in own_lists


def is_axolotl(in_file: Settings) -> bool:
    return bool(in_file.keys() & {"base_model", "datasets", "pretraining_dataset"})


def _tool_of(in_file: Settings, flags: Settings) -> str:
    """Return the name of the tool whose defaults apply, or "" for our own defaults."""
    if is_axolotl(in_file):
        return tables.AXOLOTL_TOOL
    keys = (in_file or flags).keys()  # if there is a file, it decides
    if keys & {"model", "model_id_or_path"}:
        return tables.SWIFT_TOOL
    # The paper's code demands a batch size and one of these two.
    is_complete = "batch_size" in keys and keys & {"dataset_path", "megatron_dataset_config"}
    return tables.AUTHORS_TOOL if is_complete or "num_training_steps" in keys else ""


def _read(given: Settings, own: Collection[str], in_axolotl_file: bool) -> _Source:
    source, joins_datasets = _Source(), False
    for key, (value, where) in given.items():
        rule = _rule(key, own, in_axolotl_file)
        if rule is None and not (in_axolotl_file and value is None):
            source.problems.append((_unknown(key, where, own), ""))
        if rule is None or value is None:
            continue
        try:
            options = applied(rule, value)
        except Unsupported as error:
            shown = "" if isinstance(value, list | dict) else f" {value:.40}"
            source.problems.append((f"{where}{shown}: {error.reason}.", error.unless))
            continue
        if not (options or key in tables.OWN or is_off(value) or word(value) in ("auto", "jinja")):
            source.without_effect.append(key)
        if "dataset" in options and "dataset" in source.settings and where.startswith("--"):
            joins_datasets = True
        for name, new in options.items():
            _add(source, name, Setting(new, where))
    if joins_datasets and source.settings.keys() & {
        "dataset_weights",
        "max_train_samples",
        "draw_records",
    }:
        source.problems.append(("with weights or a cap, name every source by --dataset.", ""))
    return source


def _add(source: _Source, name: str, new: Setting) -> None:
    """Record an option. If another key already set it, combine the two or report a conflict."""
    old = source.settings.setdefault(name, new)
    is_flag = new.where.startswith("--")
    if old is new:
        return
    if name in _ADDED_UP or (is_flag and name in _ADDED_UP_IN_FLAGS):
        items = dict.fromkeys([*_items(old.value), *_items(new.value)])
        source.settings[name] = Setting(list(items), new.where)
    elif name == "chat_template" and "alpaca" in (old.value, new.value):
        # That type of dataset has a prompt of its own, whatever template the file names.
        source.settings[name] = old if old.value == "alpaca" else new
    elif old.value != new.value:
        source.problems.append((f"{new.where} contradicts {old.where}.", name))


def _unknown(key: str, where: str, own: Collection[str]) -> str:
    known = [*own, *_plain_keys()]
    if where.startswith("--"):
        hint = did_you_mean(where, [f"--{name}" for name in known])
        return f"unknown flag {where}.{hint or ' See --help.'}"
    return (
        f"{where.removesuffix(key)}unknown key {key}.{did_you_mean(key, known) or ' See --help.'}"
    )


def _items(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _against_method(settings: Settings) -> list[str]:
    """Return an error for each switch, such as --use_galore, that contradicts --method."""
    if not (method := settings.get("method")):
        return []
    return [
        f"{settings[switch].where} contradicts {method.where}."
        for switch, means in (("_galore", "galore"), ("_restarts", "relora"))
        if switch in settings and settings[switch].value != (word(method.value) == means)
    ]


def _rule(key: str, own: Collection[str], in_axolotl_file: bool) -> Rule | None:
    def find(*searched: dict[str, Rule]) -> Rule | None:
        rows = (row for table in searched for row in table.items())
        return next((rule for pattern, rule in rows if re.fullmatch(pattern, key)), None)

    # In an Axolotl file, its exact names take precedence over ours, and ours over its wildcards.
    if in_axolotl_file and (rule := find({p: r for p, r in AXOLOTL.items() if ".*" not in p})):
        return rule
    if key in own:
        return tables.OWN.get(key, key)
    if rule := find(tables.TRANSFORMERS, SWIFT, AUTHORS):
        return rule
    # Outside an Axolotl file, its wildcards for ignored settings would hide typos.
    return find(AXOLOTL) if in_axolotl_file or key in _plain_keys() else None


def _plain_keys() -> list[str]:
    """Return the tables' keys that are plain names and not regexes."""
    every = {**tables.TRANSFORMERS, **SWIFT, **AUTHORS, **AXOLOTL}
    return [
        name
        for pattern in every
        if "(" not in pattern
        for name in pattern.split("|")
        if name.isidentifier()
    ]
