"""The model card of an export, in the Hub's format. Local paths are cut to their last part."""

import dataclasses
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import yaml

from relora.config import Config
from relora.formats.model_config import TRAINED_CONFIG
from relora.formats.run_folder import MANIFEST, Manifest
from relora.run.publish import is_local
from relora.util.errors import UserError
from relora.util.hub import base_entries, model_folder, read_json

_HEADING = "with relora"
_EARLIER_STAGE = "the model that an earlier stage of training made of that base (earlier_stage)"
_LOADING = {
    "transformers": """from transformers import {auto}, AutoTokenizer

model = {auto}.from_pretrained(folder)  # this folder, or its id on the hub
""",
    "peft": """from peft import PeftModel
from transformers import AutoConfig, {auto}, AutoTokenizer, GenerationConfig

base = {auto}.from_pretrained({base})
{resize}base.generation_config = GenerationConfig.from_pretrained(folder)  # with the stop tokens
model = PeftModel.from_pretrained(base, folder)  # this folder, or its id on the hub
""",
}


def write_card(
    folder: Path,
    library: str,
    auto_class: str,
    config: Config,
    manifest: Manifest,
    note: str,
    metrics: dict[str, float],
    template_kwargs: list[dict[str, bool | str]],
    has_own_config: bool = False,
) -> None:
    """Write the export's README.md.

    `library` is "transformers" for a plain model, and "peft" for an adapter. `metrics` are those of
    the exported step and of final/, under their names in metrics.jsonl.
    """
    named = base_entries(manifest.base)
    origin, revision = named["base_model_name_or_path"], named.get("revision")
    base, is_on_hub, is_later_stage = _pretrained_base(origin)
    licence = _licence(manifest.base)
    header = {
        "library_name": library,
        "pipeline_tag": "text-generation",
        "base_model": base if is_on_hub else None,
        **licence,
        "datasets": list(filter(_is_hub_id, config.dataset)),
        "tags": [config.method],
    }
    defaults = Config()
    options = {
        option.name: _option_value(option.name, getattr(config, option.name))
        for option in dataclasses.fields(config)
        if getattr(config, option.name) != getattr(defaults, option.name)
        and not option.metadata.get("harmless")
        and option.name != "cache_dir"
    }
    if is_later_stage:
        options.pop("model_name_or_path", None)
    facts = {
        "base": base or "a random init",
        "started from": _EARLIER_STAGE if is_later_stage else None,
        "licence of the base": header.get("license", "not stated") if base else None,
        "data": list(map(_public_name, config.dataset)),
        "apply_chat_template arguments in training": template_kwargs or None,
        "steps": manifest.step,
        "tokens": manifest.tokens,
        "held-out loss, as trained": _rounded(manifest.eval_loss),
        "held-out accuracy, as trained": _rounded(metrics.get("eval_accuracy")),
        "changed on resume": manifest.changes,
        "this export": note,
    }
    estimated = " (estimated)" if "sample_share" in metrics else ""
    if library == "transformers":
        facts[f"held-out loss of this export{estimated}"] = _rounded(metrics.get("final_loss"))
    if config.quantize:
        loss = _rounded(metrics.get("exact_base_loss", metrics.get("final_loss")))
        facts[f"held-out loss of the run on the unquantized base{estimated}"] = loss
    # An adapter fits only the weights that it was trained on.
    arguments = "earlier_stage" if is_later_stage else repr(base)
    if revision:
        arguments += f", revision={revision!r}"
    if has_own_config:
        arguments += f', config=AutoConfig.from_pretrained(f"{{folder}}/{TRAINED_CONFIG}")'
    resize = ""
    if manifest.grown_to:
        resize = f"base.resize_token_embeddings({manifest.grown_to})  # the adapter has the rows\n"
    loading = _LOADING[library].format(auto=auto_class, base=arguments, resize=resize)
    loading += "tokenizer = AutoTokenizer.from_pretrained(folder)\n"
    kind = "An adapter" if library == "peft" else "A model"
    (folder / "README.md").write_text(
        f"---\n{_as_yaml(header)}---\n\n# {kind} trained {_HEADING}\n\n{_fenced(_as_yaml(facts))}"
        f"\n## Loading\n\n```python\n{loading}```"
        f"\n\n## Options\n\nThose that differ from the defaults:\n\n{_fenced(_as_yaml(options))}",
        encoding="utf-8",
    )


def write_merged_card(folder: Path, origin: str, create: bool) -> None:
    """Write a short card that names the base, for the Hub and later runs. Keep an edited one."""
    path = folder / "README.md"
    is_unedited = path.is_file() and path.read_bytes() == _merged_card(str(folder))
    if is_unedited or (create and not path.exists()):
        path.write_bytes(_merged_card(origin))


def _merged_card(origin: str) -> bytes:
    base, is_on_hub, _ = _pretrained_base(base_entries(origin)["base_model_name_or_path"])
    header = {"library_name": "transformers", "base_model": base if is_on_hub else None}
    header |= _licence(origin)
    facts = _fenced(_as_yaml({"base": base or "a random init"}))
    return f"---\n{_as_yaml(header)}---\n\n# A model merged {_HEADING}\n\n{facts}".encode()


def _pretrained_base(origin: str | None) -> tuple[str | None, bool, bool]:
    """The pretrained base's name, whether that is a Hub id, and whether a run made `origin`."""
    if origin is None:
        return None, False, False
    if not is_local(origin):
        return origin, True, False
    with suppress(Exception):  # a folder with no card, or with one that is not ours
        card = hub.ModelCard.load(Path(origin, "README.md"))
        facts = card.text.split(f"{_HEADING}\n")[1].split("yaml\n", 1)[1].split("\n```")[0]
        return yaml.safe_load(facts)["base"], bool(card.data.base_model), True
    for checkpoint in (Path(origin), Path(origin).parent):
        with suppress(UserError, RecursionError):  # a run that was moved may name itself
            earlier = base_entries(read_json(checkpoint / MANIFEST)["base"])
            base, is_on_hub, _ = _pretrained_base(earlier["base_model_name_or_path"])
            return base, is_on_hub, True
    return _last_part(origin), False, False


def _licence(origin: str | None) -> dict[str, Any]:
    """The licence entries of the base's model card. A Hub id in `origin` includes its commit."""
    base, is_on_hub, is_later_stage = _pretrained_base(origin)
    names = [origin, base] if is_on_hub and is_later_stage else [origin]  # a checkpoint has no card
    for name in filter(None, names):
        with suppress(Exception):  # no card, no network or a broken header: the licence is unknown
            card = model_folder(name, weights=False) / "README.md"
            stated = hub.ModelCard(card.read_text("utf-8")).data.to_dict()
            return {key: value for key, value in stated.items() if key.startswith("license")}
    return {}


def _is_hub_id(name: Any) -> bool:
    return "/" in name and not is_local(name)


def _public_name(name: str) -> str:
    return name if _is_hub_id(name) else _last_part(name)


def _option_value(name: str, value: Any) -> Any:
    """An option's value for the card, with paths cut to their last part.

    Only data options keep a Hub id. Any other path may be gone by now, and then looks like an id.
    """
    if isinstance(value, list):
        return [_option_value(name, item) for item in value]
    if not isinstance(value, str) or "{{" in value or name.endswith("_tokens"):
        return value
    return _public_name(value) if name in ("dataset", "eval_dataset") else _last_part(value)


def _last_part(path: str) -> str:
    """The last part of a path or URL, without the URL's query, which may hold a secret key."""
    return Path(path.partition("?")[0] if "://" in path else path).name


def _rounded(value: float | None) -> float | None:
    return value and round(value, 4)


def _as_yaml(values: dict[str, Any]) -> str:
    given = {key: value for key, value in values.items() if value not in (None, "", [])}
    return yaml.safe_dump(given, sort_keys=False, allow_unicode=True)


def _fenced(text: str) -> str:
    """`text` as a YAML code block, with a fence longer than any run of backticks inside it."""
    fence = max(["``", *re.findall("`+", text)], key=len) + "`"
    return f"{fence}yaml\n{text}{fence}\n"
