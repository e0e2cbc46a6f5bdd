"""Which files a `--dataset` argument stands for."""

import functools
import glob
import itertools
import os
import re
import sysconfig
from pathlib import Path

from relora.errors import UserError, did_you_mean, warn
from relora.hub import holds_weights
from relora.saved import is_run_output
from relora.textfile import DECOMPRESSORS

STDLIB = "python-stdlib"
_FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".raw"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **{".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"},
}
_ENDINGS = f"{', '.join(_FORMATS)}, .bin with its .idx; compressed: {', '.join(DECOMPRESSORS)}"
_EVAL_WORDS = {"validation", "valid", "val", "dev", "eval", "test"}
# Training a tokenizer and then tokenising meet the same files twice.
warn_once = functools.cache(warn)


def file_format(path: Path) -> str | None:
    if path.suffix == ".bin" and path.with_suffix(".idx").is_file():
        return "megatron"
    endings = [ending.strip().lower() for ending in path.suffixes]
    if endings and endings[-1] in DECOMPRESSORS:
        endings.pop()
    return _FORMATS.get(endings[-1]) if endings else None


def find_paths(name: str) -> list[Path]:
    """The files and folders that `name` matches; none for a hub id or the built-in corpus."""
    path = Path(name).expanduser()
    if name == STDLIB:
        return []
    tokens = Path(f"{str(path).removesuffix('.idx')}.bin")
    if not path.is_dir() and tokens.is_file() and file_format(tokens):
        return [tokens]
    if name.strip() and path.exists():
        if not path.is_dir() and not file_format(path):
            raise UserError(f"{path} has no known ending ({_ENDINGS}). Convert or rename it.")
        return [path]
    # Path.glob takes no absolute pattern, and would match hidden files.
    if name.strip() and (matches := glob.glob(str(path), recursive=True)):  # noqa: PTH207
        return sorted(map(Path, matches))
    looks_local = path.parent.exists() or file_format(path)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", name) and not looks_local:
        return []
    neighbours = [STDLIB, *map(str, path.parent.glob("*"))]
    raise UserError(
        f"no file or folder matches the dataset {name!r}."
        + (did_you_mean(name, neighbours) or " A hub dataset is written as owner/name.")
    )


def is_saved_dataset(path: Path) -> bool:
    """Whether `datasets.save_to_disk` wrote this folder."""
    return (path / "dataset_dict.json").is_file() or (
        (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    )


def has_dataset_card(path: Path) -> bool:
    """Whether this folder is laid out as a hub repository, with its splits in the README."""
    card = path / "README.md"
    return card.is_file() and bool(re.search(rb"(?m)^configs:", card.read_bytes()))


def data_files(name: str, paths: list[Path], split: str | None, reserved: list[Path]) -> list[Path]:
    """The data files among `paths` and below them, less those `reserved` for evaluation.

    Files that are passed over are named in a warning. If all are reserved, none is left out.
    """
    found = _files_below(name, paths)
    files = _files_of_split(name, found, split)
    held_out = set(map(identity, reserved))
    files = [file for file in files if identity(file) not in held_out] or files
    if left_out := sorted(found.keys() - {*files, *(file.with_suffix(".idx") for file in files)}):
        warn_once(
            f"{name}: {len(left_out)} of {len(found)} files are passed over, being of an unknown "
            f"kind or for another split: {', '.join(found[file] for file in left_out[:5])}"
        )
    return files


def evaluation_files(name: str, split: str | None) -> list[Path]:
    """The local files that an `--eval_dataset` argument stands for."""
    paths = find_paths(name)
    if len(paths) == 1 and (is_saved_dataset(paths[0]) or has_dataset_card(paths[0])):
        return list(_files_below(name, paths))
    return _files_of_split(name, _files_below(name, paths), split) if paths else []


def named_for_evaluation(files: list[Path], split: str) -> list[Path]:
    """Those whose name, or a folder that sets them apart, says `test`, `validation` or the like."""
    paths = [file.absolute() for file in files]
    shared = os.path.commonpath([path.parent for path in paths])
    names = [str(path.relative_to(shared)) for path in paths]
    is_apart = [_is_for_evaluation(name) and split not in _words(name) for name in names]
    return list(itertools.compress(files, is_apart))


def identity(file: Path) -> tuple[int, int]:
    """The same for a file and every link to it."""
    status = file.stat()
    return status.st_dev, status.st_ino


def _files_below(name: str, paths: list[Path]) -> dict[Path, str]:
    """Each file with its name inside its folder."""
    found = {file: file.name for file in paths if not file.is_dir()}
    for folder in filter(Path.is_dir, paths):
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            inner = file.relative_to(folder)
            if not any(part.lower().startswith((".", "readme")) for part in inner.parts):
                found[file] = str(inner)
    # What runs, merges and the cache write is no data, unless the argument itself points there.
    is_output = functools.cache(_is_output)
    named = {Path(name).expanduser(), *Path(name).expanduser().parents}
    return {f: n for f, n in found.items() if not any(map(is_output, {f, *f.parents} - named))}


def _is_output(path: Path) -> bool:
    is_cache_entry = path.name == "content" and (path / "sizes.json").is_file()
    return is_run_output(path) or is_cache_entry or (path.is_dir() and holds_weights(path))


def _files_of_split(name: str, found: dict[Path, str], split: str | None) -> list[Path]:
    files = [file for file in found if file_format(file)]
    # Tokens that lie beside text were most likely made from it.
    files = [file for file in files if file_format(file) != "megatron"] or files
    if not files:
        raise UserError(f"{name} holds no file with a known ending ({_ENDINGS}).")
    # A folder with train.jsonl and test.jsonl must not be trained on as a whole.
    for_eval = [file for file in files if _is_for_evaluation(found[file])]
    has_splits = for_eval and any("train" in _words(found[file]) for file in files)
    if Path(name).expanduser().is_dir() and (has_splits or split not in ("train", None)):
        if split == "train":
            files = sorted(set(files) - set(for_eval))
        else:
            files = [file for file in files if split in _words(found[file])] if split else for_eval
        if not files:
            raise UserError(f"{name} has no file of the split {split}. Name the files instead.")
    return files


def _is_for_evaluation(name: str) -> bool:
    return bool(_words(name) & _EVAL_WORDS) and "train" not in _words(name)


def _words(name: str) -> set[str]:
    return set(re.split("[^a-z]+", name.lower()))


def stdlib_files() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    # Besides tests and packages, leave out what describes this one installation.
    unwanted = re.compile(r"(tests?|idle_test|\w+-packages|config-.*|_sysconfigdata.*)$")
    tops = [top for top in root.iterdir() if not unwanted.match(top.name)]
    return sorted(
        file
        for top in tops
        for file in (top.rglob("*.py") if top.is_dir() else [top])
        if file.suffix == ".py" and not any(map(unwanted.match, file.relative_to(root).parts))
    )
