"""Axolotl's lists of datasets. It sets options for each dataset, where ours hold for all."""

import re
from pathlib import Path
from typing import Any

from relora.dialects.rules import Options, Unsupported, is_off, listed, word

_TYPES: dict[str, Options] = {
    "alpaca": {"chat_template": "alpaca"},
    "chat_template": {"_is_chat": True},
    "sharegpt": {"_is_chat": True},
    "completion": {"_is_text": True},
    "pretrain": {"_is_text": True},
    "none": {},
}
_COLUMNS = ("field", "text_column", "field_messages")
# Values that say what the readers here do anyway.
_AS_READ = {
    "ds_type": ".*",
    "trust_remote_code": ".*",
    "preprocess_shards": ".*",
    "message_field_role": "role|from",
    "message_field_content": "content|value",
    "message_field_training": "train|training|weight|loss",
    "message_property_mappings": r"\{('(role': '(role|from)|content': '(content|value))',? ?)*\}",
    "roles": r"\{('(user|assistant|system|tool)': \[('(\2|human|gpt|model)',? ?)*\],? ?)*\}",
    "roles_to_train": r"\[('(assistant|gpt|model)',? ?)+\]",
    "train_on_eos": "turn",
    "train_on_eot": "turn",
    "field_tools": "tools",
    "field_thinking": "reasoning_content|thinking|reasoning",
}


def template(value: Any) -> Options:
    if word(value).startswith("tokenizer_default") or word(value) == "jinja":
        return {}
    if word(value) in ("chatml", "alpaca") or "{{" in str(value) or Path(str(value)).is_file():
        return {"chat_template": value}
    raise Unsupported(
        f"Axolotl's template {value} is not shipped here; write tokenizer_default or give a file",
        unless="chat_template",
    )


def training_sets(value: Any) -> Options:
    return _sets(value, "dataset", "dataset_split")


def evaluation_sets(value: Any) -> Options:
    return _sets(value, "eval_dataset", "eval_split")


def pretraining_sets(value: Any) -> Options:
    return training_sets(value) | {"_is_text": True, "streaming": "true"}


def _sets(value: Any, flag: str, split_flag: str) -> Options:
    entries = [entry if isinstance(entry, dict) else {"path": entry} for entry in listed(value)]
    problems: list[str] = []
    names = [name for entry in entries for name in _names(entry, problems)]
    each = [_options(entry, split_flag, problems) for entry in entries]
    options: Options = {}
    for own in each:
        options |= own
    has_chats = any(own.get("_is_chat") and "chat_template" not in own for own in each)
    if has_chats and options.get("chat_template") == "alpaca":
        problems.append(
            "type: alpaca beside chats, since one template serves all datasets "
            "(remove that line, and its records take the chats' template)"
        )
    for name in options:
        must_all_agree = name in (split_flag, "max_train_samples", "dataset_revision")
        if len({own.get(name) for own in each if must_all_agree or name in own}) > 1:
            problems.append(f"different values of --{name} for its datasets")
    if not all(own.get("_is_text") for own in each):
        options.pop("_is_text", None)
    if problems:
        raise Unsupported(f"cannot honour {', '.join(dict.fromkeys(problems))}")
    return options | {flag: names}


def _names(entry: dict[str, Any], problems: list[str]) -> list[str]:
    path, files = str(entry.get("path") or ""), listed(entry.get("data_files") or [])
    if not files:
        if not path:
            problems.append("a dataset with no path")
        return [f"{path}:{entry['name']}" if entry.get("name") else path]
    if Path(path).is_dir() and all(Path(path, str(file)).exists() for file in files):
        return [str(Path(path, file)) for file in files]
    if "/" in path and not Path(path).exists() and not all(Path(str(f)).exists() for f in files):
        problems.append("data_files of a hub dataset (download them)")
    return files


def _options(entry: dict[str, Any], split_flag: str, problems: list[str]) -> Options:
    options: Options = {}
    for key, value in entry.items():
        if key in ("path", "name", "data_files") or is_off(value):
            continue
        if key == "type" and (known := _TYPES.get(word(value))) is not None:
            options |= known
        elif key in _COLUMNS:
            if value not in ("text", "messages", "conversations"):
                options["text_column"] = str(value)
        elif key == "split" and (split := re.fullmatch(r"([\w.]+)(\[:(\d+)\])?", str(value))):
            is_one_file = split[1] == "train" and Path(str(entry.get("path"))).is_file()
            is_default = is_one_file or (split_flag, split[1]) == ("dataset_split", "train")
            if not is_default:
                options[split_flag] = split[1]
            if split[3]:
                cap = "max_train_samples" if split_flag == "dataset_split" else "max_eval_samples"
                options[cap] = split[3]
        elif key == "revision":
            options["dataset_revision"] = str(value)
        elif key == "chat_template_jinja":
            options["chat_template"] = str(value)
        elif key in ("chat_template", "conversation"):
            try:
                options |= template(value)
            except Unsupported:
                problems.append(f"{key}: {value} (write tokenizer_default)")
        elif not re.fullmatch(_AS_READ.get(key, "(?!)"), word(value)):
            problems.append(f"{key}: {value!s:.40}")
    return options
