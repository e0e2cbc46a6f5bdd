"""From the settings of a config file and of flags, in any tool's names, to our own options."""

import os
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from relora.dialects import tables
from relora.dialects.rules import Options, Rule, Unsupported, count, is_off, number, word
from relora.util.errors import UserError, did_you_mean, warn

# A flag for one of these replaces the file's value for the others.
_ALTERNATIVES = [
    {"max_steps", "num_train_epochs", "_epochs"},
    {"model_name_or_path", "model_config"},
    {"warmup_steps", "warmup_ratio"},
    {"eval_steps", "evals_per_epoch", "_eval_share", "_eval"},
    {"save_steps", "saves_per_epoch", "_save_share", "_save"},
    {"total_batch_size", "_accumulation", "_rows_a_process"},
    {"method", "_adapter"},
    {"chat_template", "_jinja"},
    {"packing", "_packing"},
]
_ADDED_UP = (
    "target_modules",
    "tuner_options",
    "special_tokens",
    "report_to",
    "freeze_modules",
    "trainable_modules",
)
# These add up when flags give them under several names. In a file, that is a contradiction.
_ADDED_UP_IN_FLAGS = ("dataset", "eval_dataset", "modules_to_save", "rank_pattern", "alpha_pattern")
# Other tools' settings whose rule is a function of a list.
_LISTS = ("datasets", "test_datasets", "pretraining_dataset", "tokens", "eot_tokens")
_OF_RELORA = {"relora_warmup_steps", "prune_ratio"}
_OF_LORA = {"lora_r", "lora_dropout"}


class Setting(NamedTuple):
    value: Any  # text, or lists and mappings of text
    where: str  # its file, line and key, or its flag


Settings = dict[str, Setting]


def translate(in_file: Settings, flags: Settings, own: Collection[str]) -> Settings:
    """Flags override the file. Warns once of what has no bearing, and raises once for all else."""
    is_axolotl = bool(in_file.keys() & {"base_model", "datasets", "pretraining_dataset"})
    names = (in_file or flags).keys()
    tool = (
        "Axolotl" if is_axolotl else "the paper's authors" if "num_training_steps" in names else ""
    )
    problems: list[tuple[str, str]] = []  # each with the option that would settle it
    idle: list[str] = []
    first = _layer(in_file, own, is_axolotl, problems, idle)
    of_file = len(problems)
    second = _layer(flags, own, False, problems, idle)
    messages = [
        text for n, (text, unless) in enumerate(problems) if n >= of_file or unless not in second
    ]
    if "method" in first and second.keys() & {"_galore", "_restarts"}:  # these vary its method
        method, where = first.pop("method")
        first["_adapter"] = Setting("lora" if word(method) == "relora" else word(method), where)
    for layer in (first, second):
        messages += _against_method(layer)
    replaced = set().union(*(group for group in _ALTERNATIVES if group & second.keys()))
    settings = {name: first[name] for name in first if name not in replaced} | second

    options: Options = {name: setting.value for name, setting in settings.items()}
    try:
        _settle(options, tool)
    except Unsupported as error:
        messages.append(f"{error.reason}.")
    if messages:
        raise UserError(" ".join(messages))
    if taken := _take_defaults(options, tool):
        warn(f"these are the defaults of {tool}, and not ours: {' '.join(taken)}.")
    if idle:
        warn(f"these settings have no bearing on the result here: {', '.join(idle)}.")
    return {
        name: Setting(value, settings[name].where if name in settings else f"--{name}")
        for name, value in options.items()
        if not name.startswith("_")
    }


def takes_list(key: str, own_lists: Collection[str]) -> bool:
    """Whether another tool's flag stands for a list option, and so adds up when it is repeated."""
    return key in _LISTS or _rule(key, (), is_axolotl=False) in own_lists


def _layer(
    given: Settings,
    own: Collection[str],
    is_axolotl: bool,
    problems: list[tuple[str, str]],
    idle: list[str],
) -> Settings:
    result: Settings = {}
    joined = set[str]()
    for key, (value, where) in given.items():
        rule = _rule(key, own, is_axolotl)
        if rule is None and not (is_axolotl and value is None):
            place = where.removesuffix(key)
            kind, dashes = ("flag", "--") if place == "--" else ("key", "")
            known = [dashes + name for name in [*own, *_plain_keys()]]
            hint = did_you_mean(dashes + key, known) or " See --help."
            problems.append((f"{place.removesuffix('--')}unknown {kind} {dashes}{key}.{hint}", ""))
        if rule is None or value is None:
            continue
        try:
            options = {rule: value} if isinstance(rule, str) else rule(value)
        except Unsupported as error:
            shown = "" if isinstance(value, list | dict) else f" {value:.40}"
            problems.append((f"{where}{shown}: {error.reason}.", error.unless))
            continue
        is_default = is_off(value) or word(value) == "auto"
        idle += [] if options or key in own or is_default else [key]
        for name, new in options.items():
            old = result.get(name)
            is_flag = where.startswith("--")
            if old and (name in _ADDED_UP or (is_flag and name in _ADDED_UP_IN_FLAGS)):
                new = [*dict.fromkeys([*_items(old.value), *_items(new)])]
                joined.add(name)
            elif (
                old
                and old.value != new
                and not (name == "chat_template" and "alpaca" in (old.value, new))
            ):
                problems.append((f"{where} contradicts {old.where}.", name))
            elif old and old.value == "alpaca":  # that type of dataset has a prompt of its own
                continue
            result[name] = Setting(new, where)
    if "dataset" in joined and result.keys() & {"dataset_weights", "max_train_samples"}:
        problems.append(("with weights or a cap, name every source by --dataset.", ""))
    return result


def _items(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _against_method(layer: Settings) -> list[str]:
    """Another tool's switch for a method, beside our --method, which says otherwise."""
    method = layer.get("method")
    return [
        f"{layer[name].where} contradicts {method.where}."
        for name, means in (("_galore", "galore"), ("_restarts", "relora"))
        if method and name in layer and layer[name].value != (word(method.value) == means)
    ]


def _rule(key: str, own: Collection[str], is_axolotl: bool) -> Rule | None:
    def find(*searched: dict[str, Rule]) -> Rule | None:
        rows = (row for table in searched for row in table.items())
        return next((rule for pattern, rule in rows if re.fullmatch(pattern, key)), None)

    # Among Axolotl's keys, the exact names come before ours, and its wide patterns after.
    if is_axolotl and (rule := find({p: r for p, r in tables.AXOLOTL.items() if ".*" not in p})):
        return rule
    if key in own:
        return tables.OWN.get(key, key)
    common = find(tables.TRANSFORMERS, tables.SWIFT, tables.AUTHORS)
    rule = common or find(tables.AXOLOTL)
    is_wide = not any(key == name for name in _plain_keys())
    # Outside an Axolotl file, its patterns for what has no bearing would hide our users' typos.
    return None if not (common or is_axolotl) and is_wide else rule


def _plain_keys() -> list[str]:
    every = {**tables.TRANSFORMERS, **tables.SWIFT, **tables.AUTHORS, **tables.AXOLOTL}
    return [
        name
        for pattern in every
        if "(" not in pattern
        for name in pattern.split("|")
        if name.isidentifier()
    ]


def _settle(options: Options, tool: str) -> None:
    """The options that follow from several settings together."""
    _settle_method(options, tool)
    if "_start_from" in options:
        options["model_name_or_path"] = options["_start_from"]
    if "_jinja" in options and options.get("chat_template") != "alpaca":
        options["chat_template"] = options["_jinja"]
    if "_packing" in options and not options.get("_is_text"):  # running text is always packed
        options["packing"] = options["_packing"]
    if options.get("quantize") == "nf4":
        options["quantize"] = options.get("_4bit_type", "nf4")
        if double := options.get("_double_if_4bit", options.get("_double")):
            options.setdefault("double_quantization", double)
    if options.get("_no_wandb"):
        options["report_to"] = [name for name in options.get("report_to", []) if name != "wandb"]
    if options.get("_no_bf16"):
        options.setdefault("mixed_precision", "no")
    if "_epochs" in options and "max_steps" not in options:
        options["num_train_epochs"] = options["_epochs"]

    processes = int(os.environ.get("WORLD_SIZE", 1))
    rows = options.get("_rows_a_process")
    if "_accumulation" in options:
        size = options.get("per_device_train_batch_size", 1 if tool == "Axolotl" else 8)
        rows = count(size) * count(options["_accumulation"])
    if rows is not None:
        total = count(rows) * processes
        if count(options.setdefault("total_batch_size", f"{total:.12g}")) != total:
            raise Unsupported(
                f"gradient accumulation makes a step of {total:g} rows, not --total_batch_size"
            )
    for action in ("eval", "save"):
        if share := options.get(f"_{action}_share"):
            if "max_steps" in options:
                options[f"{action}_steps"] = str(
                    max(1, round(number(share) * number(options["max_steps"])))
                )
            else:
                options[f"{action}s_per_epoch"] = str(
                    1 / number(share) / number(options.get("num_train_epochs", 1))
                )
        options |= options.get(f"_{action}", {})


def _settle_method(options: Options, tool: str) -> None:
    restarts = options.get("_restarts")
    if options.get("_jagged") and not restarts:
        raise Unsupported("jagged_restart_steps without relora: dips come only with restarts here")
    is_ours = options.keys() & {"relora_steps", "lora_r"} and tool != "Axolotl"
    adapter = options.get("_adapter", "full" if tool and not is_ours else None)
    if restarts and adapter == "full" and "method" not in options:
        raise Unsupported("ReLoRA needs `adapter: lora` or --use_peft")
    has_cycle = restarts or (restarts is None and "relora_steps" in options)
    if adapter or restarts is not None:
        method = "relora" if has_cycle and adapter in ("lora", None) else adapter or "lora"
        options.setdefault("method", "galore" if options.get("_galore") else method)
    elif options.get("_galore"):
        options.setdefault("method", "galore")
    if cycle := options.get("_cycle_length"):
        period = options.get("max_steps" if options.get("_no_dips") else "relora_steps")
        if (
            period is None
            and not options.get("_no_dips")
            and options.get("method", "relora") == "relora"
        ):
            options["relora_steps"] = cycle
        elif period is None or count(period) != count(cycle):
            raise Unsupported(
                "cycle_length must be that of --relora, with --scheduler cosine_restarts: "
                "the rate dips at the restarts, and nowhere else"
            )
    if options.get("method", "relora") == "relora":
        if options.get("_no_dips"):
            options["relora_warmup_steps"] = "0"
        reset = options.get("_reset", "random" if tool == "the paper's authors" else None)
        if reset and options.setdefault("optimizer_reset", reset) == "random":
            options.setdefault("prune_ratio", "0.999")  # what both call a reset


def _take_defaults(options: Options, tool: str) -> list[str]:
    defaults, method = dict(tables.DEFAULTS.get(tool, {})), word(options.get("method", "relora"))
    unused = set[str]()
    if method != "relora":
        unused |= _OF_RELORA
    if method not in ("relora", "lora"):
        unused |= _OF_LORA
    if word(options.get("lr_scheduler_type")) == "constant":
        unused.add("min_lr_ratio")
    if options.keys() & {"eval_dataset", "eval_split"}:
        unused.add("val_set_size")
    if options.keys() & {"warmup_steps", "warmup_ratio"}:
        unused.add("warmup_steps")
    elif tool == "Axolotl":
        defaults |= {"warmup_ratio": "0.03", "warmup_steps": "100"}
    if tool == "Axolotl" and not options.keys() & {"save_steps", "saves_per_epoch"}:
        defaults["saves_per_epoch"] = "1"
    if tool == "the paper's authors" and "model_name_or_path" in options and "lora" in method:
        defaults["modules_to_save"] = "all-embedding,all-norm,(lm_head|embed_out)"
    taken = {name: value for name, value in defaults.items() if name not in {*unused, *options}}
    options |= taken
    return [f"--{name} {value}" for name, value in taken.items()]
