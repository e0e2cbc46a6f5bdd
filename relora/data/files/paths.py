"""Which files a `--dataset` argument stands for."""

import functools
import glob
import itertools
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from fsspec.utils import glob_translate

from relora.formats.run_folder import is_run_output
from relora.util.errors import UserError, did_you_mean, warn
from relora.util.hub import holds_weights

STDLIB = "python-stdlib"
_FORMATS = {
    **dict.fromkeys([".txt", ".text", ".md", ".raw"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **{".csv": "table", ".tsv": "table", ".parquet": "parquet"},
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_ENDINGS = f"{', '.join(_FORMATS)}, .bin with its .idx; compressed: {', '.join(_COMPRESSED)}"
_NOTES = re.compile(r"readme.*|licen[cs]e(\.\w+)?", re.IGNORECASE)
# Files that often come with data and hold none. Any other unknown file may be data.
_NO_DATA = re.compile(
    r".*\.(png|jpe?g|gif|svg|webp|py|pyc|ipynb|sh|sbatch|ya?ml|toml|ini|cfg|cff|jinja|log|out|err"
    r"|lock|md5|sha\d+|crc|dvc|idx|bak|swp)|.*~|lock|_success|makefile|thumbs\.db|\w+sums|~\$.*",
    re.IGNORECASE,
)
# Training a tokenizer and then tokenising read the same files, which would warn twice.
warn_once = functools.cache(warn)


def file_format(path: Path) -> str | None:
    if path.suffix == ".bin" and path.with_suffix(".idx").is_file():
        return "megatron"
    endings = [ending.strip().lower() for ending in path.suffixes]
    if endings and endings[-1] in _COMPRESSED:
        endings.pop()
    return _FORMATS.get(endings[-1]) if endings else None


def find_paths(name: str) -> list[Path]:
    """The files and folders that `name` matches; none for a Hub id or the built-in corpus."""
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
    if name.strip() and (matches := _glob(path)):
        return matches
    looks_local = path.parent.exists() or file_format(path)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", name) and not looks_local:
        return []
    neighbours = [STDLIB, *map(str, path.parent.glob("*"))]
    raise UserError(
        f"no file or folder matches the dataset {name!r}."
        + (did_you_mean(name, neighbours) or " A Hub dataset is written as owner/name.")
    )


def is_saved_dataset(path: Path) -> bool:
    """Whether `datasets.save_to_disk` wrote this folder."""
    return (path / "dataset_dict.json").is_file() or (
        (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    )


def has_dataset_card(path: Path) -> bool:
    """Whether this folder is laid out as a Hub repository, with its splits in the README."""
    card = path / "README.md"
    return card.is_file() and bool(re.search(rb"(?m)^configs:", card.read_bytes()))


def is_plain(name: str) -> bool:
    """Whether `name` stands for files that are read one by one, and not through `datasets`."""
    found = find_paths(name)
    if len(found) == 1:
        return not (is_saved_dataset(found[0]) or has_dataset_card(found[0]))
    return bool(found)


def data_files(name: str) -> dict[Path, Path]:
    """Return the data files among `files_below`. Raise for an unknown file that may be data."""
    found = files_below(name)
    files = {file: label for file, label in found.items() if file_format(file)}
    if not files:
        raise UserError(f"{name} holds no file with a known ending ({_ENDINGS}).")
    for file in found:
        if file not in files and not _NO_DATA.fullmatch(file.name):
            raise UserError(
                f"{file} has no known ending ({_ENDINGS}). Convert it, or if it is not data, move "
                "it or name the other files with a glob such as 'folder/**/*.jsonl'."
            )
    kinds = set(map(file_format, files))
    if "megatron" in kinds and len(kinds) > 1:
        raise UserError(
            f"{name} holds both Megatron's tokens and text, from which they may have been made. "
            "Name the files to read, with a glob such as 'folder/*.bin'."
        )
    return files


def files_below(name: str) -> dict[Path, Path]:
    """Map each file that `name` matches to its path below the folder that `name` spells out."""
    argument = Path(name).expanduser()
    files = []
    for path in find_paths(name):
        if path.is_dir():
            files += [file for file in _walk(path) if not _NOTES.fullmatch(file.name)]
        else:
            files.append(path)
    # Skip the outputs of runs, merges and the cache, unless the argument itself points into them.
    is_output = functools.cache(_is_output)
    named = {argument, *argument.parents}
    root = _before_wildcards(argument)
    found = {}
    for file in files:
        if file.is_dir() or any(map(is_output, {file, *file.parents} - named)):
            continue
        if file.exists():
            found[file] = file.relative_to(root) if file.is_relative_to(root) else Path()
        elif not _NO_DATA.fullmatch(file.name):
            raise UserError(f"{file} is a broken link to {file.readlink()}. Fix or remove it.")
    return found


def _glob(pattern: Path) -> list[Path]:
    if "**" not in pattern.parts:
        # Path.glob takes no absolute pattern, and would match hidden files.
        return sorted(map(Path, glob.glob(str(pattern))))  # noqa: PTH207
    # The standard library's ** would follow a loop of links.
    wanted = re.compile(
        glob_translate(re.sub(r"(?<=[^/])\*\*|\*\*(?=[^/])", "*", pattern.as_posix()))
    )
    root = _before_wildcards(pattern)
    return [path for path in _walk(root) if wanted.match(path.as_posix())] if root.is_dir() else []


def _before_wildcards(path: Path) -> Path:
    if path.exists():
        return path
    return Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield all paths that are not hidden, sorted. Follow links, unless they would form a loop."""
    above = (*above, folder.resolve())
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}. Fix or move it.") from error
    for entry in entries:
        if entry.name.startswith((".", "lost+found")):
            continue
        if not entry.is_dir():
            yield entry
        elif not any(place.is_relative_to(entry.resolve()) for place in above):
            yield entry
            yield from _walk(entry, above)


def _is_output(path: Path) -> bool:
    if is_run_output(path):
        return True
    is_cache_entry = re.fullmatch("[0-9a-f]{32}", path.name) and (
        (path / "content" / "sizes.json").is_file() or (path / "unfinished").is_dir()
    )
    return bool(is_cache_entry) or (path.is_dir() and holds_weights(path))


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
