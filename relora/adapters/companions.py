"""The tokenizer, chat template, generation and processor files that go with the weights."""

import filecmp
import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from relora.errors import UserError, warn
from relora.hub import read_json

_VOCABULARY = r"tokenizer\.json|vocab.*\.(json|txt)|tekken\.json|.*\.(model|spm|tiktoken)(\.v\d+)?"
_TOKENIZER = (
    rf"{_VOCABULARY}|(tokenizer_config|special_tokens_map|added_tokens)\.json|merges\.txt|.*\.codes"
)
_TEMPLATE = r"chat_template\.(jinja|json)|additional_chat_templates"
_OTHER = r"(generation_config|normalizer|.*processor.*)\.json|.*\.py|(LICEN[CS]E|NOTICE).*"


def find_companions(folders: list[Path]) -> dict[str, Path | str]:
    """The file, or the text, for each name in the output. A later folder wins."""
    chosen: dict[str, Path | str] = {}
    for position, folder in enumerate(folders):
        wanted = re.compile(f"{_TOKENIZER}|{_TEMPLATE}|{_OTHER}")
        files = {path.name: path for path in folder.iterdir() if wanted.fullmatch(path.name)}
        files = {
            name: path for name, path in files.items() if path.is_file() or _is(_TEMPLATE, name)
        }
        # A tokenizer or a template wins whole: a file left from the other might override it.
        if _embedded_template(files) or any(_is(_TEMPLATE, name) for name in files):
            chosen = {name: path for name, path in chosen.items() if not _is(_TEMPLATE, name)}
        elif "tokenizer_config.json" in files and (template := _embedded_template(chosen)):
            chosen.setdefault("chat_template.jinja", template)
        if vocabularies := [name for name in files if _is(_VOCABULARY, name)]:
            earlier = [chosen[n] for n in vocabularies if n in chosen and position > 1]
            if any(Path(p).parent != folders[0] and _differs(Path(p), folder) for p in earlier):
                warn(f"the adapters have different tokenizers; the output gets that of {folder}")
            chosen = {name: path for name, path in chosen.items() if not _is(_TOKENIZER, name)}
        chosen |= files
    return chosen


def copy_companions(companions: dict[str, Path | str], output: Path) -> None:
    for name, source in companions.items():
        if isinstance(source, str):
            (output / name).write_text(source, encoding="utf-8")
        elif source.is_dir():
            (output / name).mkdir()
            copy_companions({path.name: path for path in source.iterdir()}, output / name)
        else:
            shutil.copyfile(source, output / name)


def finish_tokenizer(
    run_options: dict[str, Any], base: Path, folder: Path, trust_remote_code: bool = False
) -> None:
    """In a run's output, stop `generate` at the end token that the run trained with.

    A tokenizer that is still the base's gets the base's files, which older tools read.
    """
    from relora.data.options import DataOptions
    from relora.data.tokenizer import load_tokenizer  # which imports transformers

    with suppress(UserError):  # the base may have no tokenizer
        ours = load_tokenizer(DataOptions(), folder, 0, trust_remote_code)
        if run_options.get("tokenizer") or run_options.get("special_tokens"):
            _stop_also_at(ours.eos_token_id, base, folder)
        if not run_options.get("tokenizer"):
            its = load_tokenizer(DataOptions(), base, 0, trust_remote_code)
            same_roles = ours.special_tokens_map == its.special_tokens_map
            if same_roles and ours.get_vocab() == its.get_vocab():
                _restore_tokenizer(base, folder)


def count_tokens(files: dict[str, Path | str]) -> int:
    """One more than the highest id of an added token, or 0."""

    def read(name: str) -> dict:
        with suppress(KeyError, UserError):  # a merge only copies these files, whatever they hold
            return read_json(Path(files[name]))
        return {}

    ids = [token.get("id") for token in read("tokenizer.json").get("added_tokens") or ()]
    ids += [*read("added_tokens.json").values()]
    ids += read("tokenizer_config.json").get("added_tokens_decoder") or ()
    return max((int(number) + 1 for number in ids if str(number).isdigit()), default=0)


def _restore_tokenizer(base: Path, folder: Path) -> None:
    """The template stays the folder's."""
    for path in [path for path in folder.iterdir() if _is(_TOKENIZER, path.name)]:
        path.unlink()
    copy_companions({p.name: p for p in base.iterdir() if _is(_TOKENIZER, p.name)}, folder)
    template, settings = folder / "chat_template.jinja", folder / "tokenizer_config.json"
    embedded = _embedded_template(find_companions([base]))
    if embedded and template.is_file() and embedded != template.read_text("utf-8"):
        changed = read_json(settings) | {"chat_template": template.read_text("utf-8")}
        settings.write_text(json.dumps(changed, indent=2) + "\n", encoding="utf-8")


def _stop_also_at(token: int | None, base: Path, folder: Path) -> None:
    path = folder / "generation_config.json"
    settings = next((read_json(p) for p in (path, base / path.name) if p.is_file()), {})
    stops = settings.get("eos_token_id", read_json(base / "config.json").get("eos_token_id"))
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if token not in (None, *stops):
        settings["eos_token_id"] = [*stops, token]
        path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _is(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, name) is not None


def _differs(path: Path, folder: Path) -> bool:
    return not filecmp.cmp(path, folder / path.name, shallow=False)


def _embedded_template(files: dict) -> str | None:
    path = files.get("tokenizer_config.json")
    template = read_json(path).get("chat_template") if path else None
    if isinstance(template, list):  # several, by name
        return next((t["template"] for t in template if t["name"] == "default"), None)
    return template
