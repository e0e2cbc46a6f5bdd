"""The model card of an export, in the hub's format. It holds no path beyond a file's name."""

import dataclasses
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard

from relora.config import Config
from relora.hub import base_entries
from relora.saved import Manifest

_LOADING = {
    "transformers": """from transformers import {auto}, AutoTokenizer

model = {auto}.from_pretrained(folder)  # this folder, or its id on the hub
""",
    "peft": """from peft import PeftModel
from transformers import {auto}, AutoTokenizer

base = {auto}.from_pretrained({base})
model = PeftModel.from_pretrained(base, folder)  # this folder, or its id on the hub
""",
}


def write_card(
    folder: Path, library: str, auto_class: str, config: Config, state: Manifest, note: str = ""
) -> None:
    """`library` is transformers for a plain model, and peft for an adapter."""
    named = base_entries(state.base)
    origin, revision = named["base_model_name_or_path"], named.get("revision")
    base = origin and _without_path(origin)
    header = {
        "library_name": library,
        "pipeline_tag": "text-generation",
        "base_model": base if base and _is_hub_id(origin) else None,
        **_licence(origin),
        "datasets": list(filter(_is_hub_id, config.dataset)),
        "tags": [config.method],
    }
    defaults = Config()
    options = {
        option.name: _without_path(getattr(config, option.name))
        for option in dataclasses.fields(config)
        if getattr(config, option.name) != getattr(defaults, option.name)
        and not option.metadata.get("harmless")
        and option.name != "cache_dir"
    }
    facts = {
        "base": base or "a random init",
        "licence of the base": header.get("license", "not stated") if base else None,
        "data": _without_path(config.dataset),
        "steps": state.step,
        "tokens": state.tokens,
        "held-out loss, as trained": state.eval_loss and round(state.eval_loss, 4),
        "this export": note,
    }
    loading = _LOADING[library].format(
        auto=auto_class, base=repr(base) + f", revision={revision!r}" * bool(revision)
    )
    loading += "tokenizer = AutoTokenizer.from_pretrained(folder)\n"
    kind = "An adapter" if library == "peft" else "A model"
    (folder / "README.md").write_text(
        f"---\n{_as_yaml(header)}---\n\n# {kind} trained with relora\n\n{_fenced(_as_yaml(facts))}"
        f"\n## Loading\n\n```python\n{loading}```"
        f"\n\n## Options\n\nThose that differ from the defaults:\n\n{_fenced(_as_yaml(options))}",
        encoding="utf-8",
    )


def _licence(base: str | None) -> dict[str, Any]:
    with suppress(Exception):  # no card, no network or a broken header: the licence is unknown
        card = Path(str(base), "README.md") if base and Path(base).is_dir() else base
        stated = ModelCard.load(card).data.to_dict() if card else {}
        return {
            key: stated.get(key)
            for key in ("license", "license_name", "license_link")
            if key in stated
        }
    return {}


def _is_hub_id(name: Any) -> bool:
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name)
    return match is not None and not Path(name).exists()


def _without_path(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_path, value))
    is_path = isinstance(value, str) and "{{" not in value and not _is_hub_id(value)
    return Path(value).name if is_path else value


def _as_yaml(values: dict[str, Any]) -> str:
    given = {key: value for key, value in values.items() if value not in (None, "", [])}
    return yaml.safe_dump(given, sort_keys=False, allow_unicode=True)


def _fenced(text: str) -> str:
    """A fence longer than any in the text, so that a user's words stay words."""
    fence = max(["``", *re.findall("`+", text)], key=len) + "`"
    return f"{fence}yaml\n{text}{fence}\n"
