"""Translates Axolotl's lists of datasets. Its options are per dataset; ours apply to all."""

import json
import re
from pathlib import Path
from typing import Any

from relora.dialects.rules import Options, Unsupported, applied, is_off, listed, sliced_split, word

_TYPES: dict[str, Options] = {
    "alpaca": {"chat_template": "alpaca"},
    "chat_template": {"_is_chat": True},
    "sharegpt": {"_is_chat": True},
    "completion": {"_has_text": True},
    "pretrain": {"_has_text": True},
    "none": {},
}
# Template names that we translate to the tokenizer's own chat template.
_MODELS_OWN = (
    r"(tokenizer_default|mistral|gemma|cohere|llama|phi|deepseek|jamba|qwen|falcon|nemotron|exaone"
    r"|pixtral|llava|command|aya)\w*"
)
_COLUMNS = ("field", "text_column", "field_messages")
# For each key, a regex of the values that match what our data loading does anyway.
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
    "template_thinking_key": "reasoning_content|thinking|reasoning",
}
_PROMPT_DEFAULTS = {
    "field_instruction": "instruction",
    "field_output": "output",
    "field_system": "system",
    "system_prompt": "",
    "system_format": "{system}",
    "no_input_format": "{instruction} ",
}


def _template(value: Any) -> Options:
    name = word(value)
    if name == "jinja":
        return {}
    if name in ("chatml", "alpaca", "plain") or "{{" in name or Path(str(value)).is_file():
        return {"chat_template": value}
    if re.fullmatch(_MODELS_OWN, name):
        return {"chat_template": "own"}
    raise Unsupported(
        f"the template {value} is not shipped here; write tokenizer_default or give a file",
        unless="chat_template",
    )


def fallback_template(value: Any) -> Options:
    """Translate the top-level `chat_template`. If it names the model's own, a dataset's wins."""
    options = _template(value)
    return {"_own_template": True} if options == {"chat_template": "own"} else options


def training_sets(value: Any) -> Options:
    return _sets(value, "dataset", "dataset_split", "dataset_slice")


def evaluation_sets(value: Any) -> Options:
    return _sets(value, "eval_dataset", "eval_split", "eval_slice")


def pretraining_sets(value: Any) -> Options:
    return training_sets(value) | {"_has_text": True, "_is_pretraining": True, "streaming": "true"}


def _sets(value: Any, flag: str, split_flag: str, slice_flag: str) -> Options:
    entries = [entry if isinstance(entry, dict) else {"path": entry} for entry in listed(value)]
    problems: list[str] = []
    names = [name for entry in entries for name in _names(entry, problems)]
    each = [_options(entry, split_flag, slice_flag, problems) for entry in entries]
    options: Options = {}
    for own in each:
        options |= own
    if 0 < sum("prompt_column" in own for own in each) < len(each):
        problems.append("a type with its own prompt beside other types")
    has_chats = any(own.get("_is_chat") and "chat_template" not in own for own in each)
    if has_chats and options.get("chat_template") == "alpaca":
        problems.append(
            "type: alpaca beside chats, since one template serves all datasets "
            "(remove that line, and its records take the chats' template)"
        )
    for name in options:
        must_all_agree = name in (
            split_flag,
            slice_flag,
            "dataset_revision",
            "drop_system_messages",
        )
        if len({own.get(name) for own in each if must_all_agree or name in own}) > 1:
            problems.append(f"different values of --{name} for its datasets")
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
        problems.append("data_files of a Hub dataset (download them)")
    return files


def _options(
    entry: dict[str, Any], split_flag: str, slice_flag: str, problems: list[str]
) -> Options:
    options: Options = {}
    for key, value in entry.items():
        is_unset = is_off(value) and not (key.startswith("train_on_") and value == "none")
        if key in ("path", "name", "data_files") or is_unset:
            continue
        if key == "type" and isinstance(value, dict):
            options |= _own_prompt(value, problems)
        elif key == "type" and (known := _TYPES.get(word(value))) is not None:
            options |= known
        elif key in _COLUMNS:
            if value not in ("text", "messages", "conversations"):
                options["text_column"] = str(value)
        elif key == "split" and re.fullmatch(r"[\w.]+(\[[^][]*\])?", str(value)):
            options |= applied(sliced_split(split_flag, slice_flag), value)
            is_one_file = Path(str(entry.get("path"))).is_file()
            if options[split_flag] == "train" and (is_one_file or split_flag == "dataset_split"):
                del options[split_flag]  # it is the default
        elif key == "drop_system_message":
            options["drop_system_messages"] = value
        elif key == "revision":
            options["dataset_revision"] = str(value)
        elif key == "chat_template_jinja":
            options["chat_template"] = str(value)
        elif key in ("chat_template", "conversation"):
            try:
                options |= _template(value)
            except Unsupported:
                problems.append(f"{key}: {value} (write tokenizer_default)")
        elif not re.fullmatch(_AS_READ.get(key, "(?!)"), word(value)):
            problems.append(f"{key}: {value!s:.40}")
    return options


def _own_prompt(given: dict[str, Any], problems: list[str]) -> Options:
    """Turn a `type` that defines its own prompt format into a chat template."""
    spec = _PROMPT_DEFAULTS | {key: value for key, value in given.items() if value is not None}
    prompt = str(spec["no_input_format"])
    is_simple = spec.get("format") == prompt and spec["field_system"] == "system"
    if not is_simple or spec.keys() - {"format", *_PROMPT_DEFAULTS}:
        problems.append(
            "a type whose format is not given, or is not its no_input_format "
            "(use --chat_template, --prompt_column and --response_column)"
        )
    template = (
        "{% set system = messages[0].content if messages[0].role == 'system' "
        f"else {json.dumps(spec['system_prompt'], ensure_ascii=False)} %}}"
        f"{{% if system %}}{_filled(spec['system_format'], '{system}', 'system')}{{% endif %}}"
        "{% for message in messages %}{% if message.role == 'user' %}"
        f"{_filled(prompt, '{instruction}', 'message.content')}"
        "{% elif message.role == 'assistant' %}{{ message.content + eos_token }}"
        "{% endif %}{% endfor %}"
    )
    columns = {"prompt_column": spec["field_instruction"], "response_column": spec["field_output"]}
    if "input" not in columns.values():  # the prompt has no place for it
        columns["ignore_fields"] = "input"
    return columns | {"chat_template": template}


def _filled(text: str, placeholder: str, variable: str) -> str:
    """Return a Jinja expression for `text`, with `variable` in place of `placeholder`."""
    parts = (json.dumps(part, ensure_ascii=False) for part in text.split(placeholder))
    return "{{ " + f" + {variable} + ".join(parts) + " }}"
