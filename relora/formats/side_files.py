"""The tokenizer, chat template, generation and processor files that go with the weights.

Exports get published, so a file is taken only if transformers would read it, or it is a licence.
"""

import ast
import json
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from relora.formats.model_config import TRAINED_CONFIG
from relora.util.errors import UserError
from relora.util.hub import read_json

GENERATION_CONFIG = "generation_config.json"

_VOCABULARY = (
    r"(tokenizer|vocab|tekken|emoji)\.json|vocab\.txt"
    r"|(tokenizer|spiece|spm|tiktoken|sentencepiece(\.bpe)?)\.model(\.v\d+)?|.*\.tiktoken"
)
_CUSTOM_VOCABULARY = r".*vocab.*\.(json|txt)|.*\.(model|spm)"  # of a tokenizer with its own code
_TOKENIZER = (
    rf"{_VOCABULARY}|(tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|merges\.txt|bpe\.codes"
)
_TEMPLATE = r"chat_template\.(jinja|json)|additional_chat_templates(/.+)?"
_PROCESSOR = r"((audio|image|video)_)?(pre)?processor_config\.json"
_SETTINGS = rf"((generation|tokenizer|base_model)_)?config\.json|{_PROCESSOR}"
_LICENCE = r"(LICEN[CS]E|NOTICE)([-_.][A-Z][\w-]*)?(\.(txt|md|rst|pdf))?"
_OTHER = rf"(generation_config|base_model_config|normalizer)\.json|{_PROCESSOR}|{_LICENCE}"
_ABSOLUTE_PATH = r"(~|[A-Za-z]:)?[/\\][\w. -]+[/\\].*"
_SAMPLE_TEXT = " It's 12345 o'Clock,\n\n\tsaid  Zoe\u0308: \uff21\u4e16\u754c! x_y(1.5) "


def find_side_files(folders: list[Path]) -> dict[str, Path | str]:
    """Map each output file's name to its source path or its text. A later folder wins."""
    chosen: dict[str, Path | str] = {}
    tokenizer: list[str] = []
    for folder in folders:
        own_tokenizer = _tokenizer_files(folder)
        files = (
            _matching(folder, f"{_TEMPLATE}|{_OTHER}") | _custom_code_files(folder) | own_tokenizer
        )
        # A later tokenizer or template drops all files of the earlier one, which could override it.
        if _embedded_templates(files) or any(_is(_TEMPLATE, name) for name in files):
            chosen = {name: path for name, path in chosen.items() if not _is(_TEMPLATE, name)}
        elif "tokenizer_config.json" in files and "chat_template.jinja" not in chosen:
            chosen |= _embedded_templates(chosen)
        if any(_is(f"{_VOCABULARY}|{_CUSTOM_VOCABULARY}", name) for name in own_tokenizer):
            chosen = {name: path for name, path in chosen.items() if name not in tokenizer}
        chosen |= files
        tokenizer += own_tokenizer
    return chosen


def copy_side_files(files: Mapping[str, Path | str], output: Path) -> None:
    """Copy the files into `output`, and remove local paths from its config files."""
    for name, source in files.items():
        if name == TRAINED_CONFIG and (output / "config.json").exists():
            continue
        if isinstance(source, str):
            (output / name).parent.mkdir(exist_ok=True)
            (output / name).write_text(source, encoding="utf-8")
        elif source.is_dir():
            (output / name).mkdir()
            copy_side_files(_matching(source, r".*\.jinja"), output / name)
        else:
            shutil.copyfile(source, output / name)
    remove_paths(output)


def remove_paths(folder: Path) -> None:
    """Remove local paths, which older transformers versions saved, from the folder's configs."""
    for path in _matching(folder, _SETTINGS).values():
        settings = read_json_or_empty(path)
        cleaned = _without_paths(settings, has_own_code="auto_map" in settings)
        if cleaned != settings:
            path.write_text(json_text(cleaned), encoding="utf-8")


def read_tokenizer(folder: Path, trust_remote_code: bool, config: Any = None) -> Any:
    """Load a tokenizer. If its class would drop spaces, follow tokenizer.json alone.

    DeepSeek's byte-level tokenizers name Llama's class, which transformers 5.17 applies to them.
    """
    from transformers import PreTrainedTokenizerFast

    tokenizer = _auto_tokenizer(folder, trust_remote_code, config)
    if (folder / "tokenizer.json").is_file() and not _keeps_spaces(tokenizer):
        as_written = PreTrainedTokenizerFast.from_pretrained(folder)
        return as_written if _keeps_spaces(as_written) else tokenizer
    return tokenizer


def _keeps_spaces(tokenizer: Any) -> bool:
    return "a b" in tokenizer.decode(tokenizer.encode("a b", add_special_tokens=False))


def _auto_tokenizer(folder: Path, trust_remote_code: bool, config: Any = None) -> Any:
    """The tokenizer as the folder's users will get it from transformers."""
    from transformers import AutoTokenizer  # slow to import, and most merges do not need it

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # each backend raises its own types
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise UserError(
            f"cannot load a tokenizer from {folder}: {cause}. Name one with --tokenizer."
        ) from error
    # From a folder with only config.json, transformers makes a tokenizer with no vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"{folder} has no tokenizer files. Name a tokenizer with --tokenizer.")
    return tokenizer


def restore_tokenizer(base: Path, folder: Path, trust_remote_code: bool) -> None:
    """Use the base's tokenizer files, which older tools read, if they give the same tokenizer."""
    with tempfile.TemporaryDirectory() as name, suppress(UserError):  # the base may have none
        trial = Path(name)
        # Include config.json, since transformers may choose the tokenizer's class from it.
        copy_side_files(_matching(folder, rf"config\.json|.*\.py|{_TEMPLATE}"), trial)
        copy_side_files(_tokenizer_files(base), trial)
        _embed_own_template(trial)
        ours, its = (_auto_tokenizer(place, trust_remote_code) for place in (folder, trial))
        if _tokenizer_state(ours) == _tokenizer_state(its):
            for path in _tokenizer_files(folder).values():
                path.unlink()
            copy_side_files(_tokenizer_files(trial), folder)


def tokenises_alike(tokenizer: Any, folder: Path, trust_remote_code: bool) -> bool:
    saved = _auto_tokenizer(folder, trust_remote_code)
    return saved(_SAMPLE_TEXT).input_ids == tokenizer(_SAMPLE_TEXT).input_ids


def stop_ids(generation: dict[str, Any]) -> list[int]:
    stated = generation.get("eos_token_id")
    if stated is None:
        return []
    return stated if isinstance(stated, list) else [stated]


def read_json_or_empty(path: Path | None) -> dict[str, Any]:
    """Read a JSON file, or return {} if it is missing or invalid: a merge copies it regardless."""
    with suppress(UserError):
        return read_json(path) if path else {}
    return {}


def vocabulary_files(folder: Path) -> dict[str, Path]:
    return _matching(folder, _VOCABULARY)


def json_text(settings: dict[str, Any]) -> str:
    return json.dumps(settings, indent=2) + "\n"


def _tokenizer_state(tokenizer: Any) -> list[Any]:
    """Return everything that determines how a tokenizer encodes a text."""
    settings = ["special_tokens_map", "chat_template", "model_max_length", "split_special_tokens"]
    settings += ["padding_side", "truncation_side"]
    steps = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
    return [
        [getattr(tokenizer, name, None) for name in settings],
        {name: step for name, step in steps.items() if name not in ("padding", "truncation")},
        tokenizer.get_vocab(),
        tokenizer(_SAMPLE_TEXT).input_ids,
    ]


def _tokenizer_files(folder: Path) -> dict[str, Path]:
    has_own_code = "auto_map" in read_json_or_empty(folder / "tokenizer_config.json")
    return _matching(folder, f"{_TOKENIZER}|{_CUSTOM_VOCABULARY}" if has_own_code else _TOKENIZER)


def _custom_code_files(folder: Path) -> dict[str, Path]:
    """Return the Python files that the folder's `auto_map` entries name, and their imports."""
    modules = []
    for path in _matching(folder, _SETTINGS).values():
        settings = read_json_or_empty(path)
        for part in (settings, *settings.values()):
            if isinstance(part, dict):  # an entry is "module.Class", or a list of such
                modules += re.findall(r'"([\w-]+)\.\w+"', json.dumps(part.get("auto_map")))
    found: dict[str, Path] = {}
    while modules:
        path = folder / f"{modules.pop()}.py"
        if path.is_file() and path.name not in found:
            found[path.name] = path
            modules += _relative_imports(path)
    return found


def _relative_imports(path: Path) -> list[str]:
    modules = []
    with suppress(SyntaxError, ValueError):  # a merge only copies the file, whatever it holds
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level == 1:
                modules += [node.module] if node.module else [name.name for name in node.names]
    return modules


def _without_paths(settings: dict[str, Any], has_own_code: bool) -> dict[str, Any]:
    """Drop local paths. Custom code may need any entry, so it loses only transformers' entries."""
    kept = {}
    for key, value in settings.items():
        if isinstance(value, dict) and not has_own_code:
            value = _without_paths(value, has_own_code)
        elif isinstance(value, str):
            is_source = key.endswith("name_or_path") or (key.endswith("_file") and "/" in value)
            if is_source or (_is(_ABSOLUTE_PATH, value) and not has_own_code):
                continue
        kept[key] = value
    return kept


def _embed_own_template(folder: Path) -> None:
    """Update a template embedded in tokenizer_config.json, since older tools read only that."""
    template, settings = folder / "chat_template.jinja", folder / "tokenizer_config.json"
    embedded = _embedded_templates({settings.name: settings}).get(template.name)
    if embedded and template.is_file() and embedded != template.read_text("utf-8"):
        changed = read_json(settings) | {"chat_template": template.read_text("utf-8")}
        settings.write_text(json_text(changed), encoding="utf-8")


def _embedded_templates(files: dict) -> dict[str, str]:
    """Return the templates in tokenizer_config.json, keyed by the file names they would have."""
    found = read_json_or_empty(files.get("tokenizer_config.json")).get("chat_template") or []
    entries = found if isinstance(found, list) else [{"name": "default", "template": found}]
    return {_template_file(entry["name"]): entry["template"] for entry in entries}


def _template_file(name: str) -> str:
    if name == "default":
        return "chat_template.jinja"
    return f"additional_chat_templates/{Path(name).name}.jinja"


def _matching(folder: Path, pattern: str) -> dict[str, Path]:
    paths = (path for path in sorted(folder.iterdir()) if _is(pattern, path.name))
    return {path.name: path for path in paths if path.is_file() or _is(_TEMPLATE, path.name)}


def _is(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, name) is not None
