"""The files beside the weights of each checkpoint and export: the tokenizer and the configs."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from relora.formats.base_files import with_length
from relora.formats.model_config import TRAINED_CONFIG, changed_config, read_trained_config
from relora.formats.run_folder import DENSE_BASE
from relora.formats.side_files import (
    GENERATION_CONFIG,
    copy_side_files,
    find_side_files,
    json_text,
    remove_paths,
    stop_ids,
    tokenises_alike,
)
from relora.run.plan import Plan, with_end_tokens
from relora.util.errors import UserError
from relora.util.hub import model_folder, read_json


def collect_side_files(plan: Plan, base: str | None) -> dict[str, bytes]:
    """Read the tokenizer and config files once, at the start, as their sources may be deleted."""
    source = plan.source
    names = [base, source.base, source.adapter] if source else []
    folders = [folder for name in dict.fromkeys(names) if (folder := folder_of(name))]
    tokenizer, length = plan.tokenizer, plan.config.max_length or 0
    if _is_lengthened(plan):
        tokenizer.model_max_length = max(tokenizer.model_max_length, length)
    with tempfile.TemporaryDirectory() as name:
        own = Path(name)
        tokenizer.save_pretrained(own)
        files = find_side_files([*folders, own])
        files.pop(TRAINED_CONFIG, None)
        files |= _generation_config(plan, files.get(GENERATION_CONFIG))
        with suppress(UserError):  # the base is gone or has grown, so no adapter will refer to it
            files |= _trained_config(plan, folders) if folder_of(base) else {}
        copy_side_files({name: file for name, file in files.items() if file != own / name}, own)
        paths = filter(Path.is_file, own.rglob("*"))
        found = {path.relative_to(own).as_posix(): path.read_bytes() for path in paths}
        if plan.config.tokenizer:
            _check_tokenizer(plan, own)
    return found


def write_side_files(files: dict[str, bytes], plan: Plan, folder: Path) -> None:
    """Write `files` to `folder`. Call this after the weights and config.json are written."""
    models = [place for place in (folder, folder / DENSE_BASE) if (place / "config.json").is_file()]
    for name, content in files.items():
        if name != TRAINED_CONFIG or not models:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    for place in models:
        if _is_lengthened(plan):
            config = _at_trained_length(read_json(place / "config.json"), plan)
            (place / "config.json").write_text(json_text(config), encoding="utf-8")
        remove_paths(place)


def folder_of(model: str | Path | None) -> Path | None:
    """The model's folder, or None if it is gone. A run with dense checkpoints does not need it."""
    with suppress(UserError):
        return model_folder(str(model), weights=False) if model else None
    return None


def _generation_config(plan: Plan, inherited: Path | str | None) -> dict[str, str]:
    """A generation config that stops at the run's end tokens, or {} if `inherited` already does."""
    source = plan.source
    if inherited:
        settings = read_json(Path(inherited))
    else:
        settings = GenerationConfig.from_model_config(plan.empty_model.config).to_diff_dict()
    stops = stop_ids(settings)
    if source and source.adapter:  # the adapter's config may name another end token
        own = stop_ids(read_trained_config(source.adapter))
        if own != stop_ids(read_trained_config(model_folder(source.base, weights=False))):
            stops = list(dict.fromkeys([*stops, *own]))
    stops = with_end_tokens(plan.config, plan.tokenizer, plan.data, stops)
    if stops != stop_ids(settings):
        return {GENERATION_CONFIG: json_text(settings | {"eos_token_id": stops})}
    return {} if inherited else {GENERATION_CONFIG: json_text(settings)}


def _trained_config(plan: Plan, folders: list[Path]) -> dict[str, str]:
    """The base's config.json with the run's changes, or {} if there are none."""
    base, *later = folders
    trained = original = changed_config(read_json(base / "config.json"), read_trained_config(base))
    for folder in later:
        trained = changed_config(trained, read_trained_config(folder))
    trained = _at_trained_length(trained, plan)
    return {} if trained == original else {TRAINED_CONFIG: json_text(trained)}


def _is_lengthened(plan: Plan) -> bool:
    limit = getattr(plan.empty_model.config.get_text_config(), "max_position_embeddings", None)
    return 0 < (limit or 0) < (plan.config.max_length or 0)


def _at_trained_length(config: dict[str, Any], plan: Plan) -> dict[str, Any]:
    if not _is_lengthened(plan):
        return config
    return with_length(config, plan.empty_model.config, plan.config.max_length or 0)


def _check_tokenizer(plan: Plan, folder: Path) -> None:
    """Refuse a --tokenizer that gives other token ids once it is saved beside the model.

    For some architectures, transformers applies the rules of the architecture's own tokenizer.
    """
    config = plan.empty_model.config
    config.to_json_file(folder / "config.json")
    if not tokenises_alike(plan.tokenizer, folder, plan.config.trust_remote_code):
        raise UserError(
            f"loaded with a {config.model_type} model, the tokenizer {plan.config.tokenizer} gives "
            "other token ids than it does in this run. Choose a --tokenizer of that model family."
        )
