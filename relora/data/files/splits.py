"""Which local files are trained on, and which are kept for evaluation."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from relora.data.files import paths
from relora.data.options import DataOptions
from relora.util.errors import UserError

_TRAINING = re.compile(r"train(ing)?(set|data|split)?")
_EVALUATION = re.compile(
    r"(test(s|ing)?|val|valid|validation|dev|devtest|eval(s|uation)?|h[eo]ldout)(set|data|split)?"
)
_Labelled = dict[Path, Path]  # each file, with the part of its path that may name a split
_HasSplit = Callable[[Path, str | None], bool]  # whether a file's `split` column has that split


def training_files(options: DataOptions, has_split: _HasSplit) -> dict[str, list[Path]]:
    """Return the files to train on for each `--dataset` that is a plain file, folder or glob."""
    names = list(filter(paths.is_plain, options.dataset))
    are_all_plain = len(names) == len(options.dataset)
    found = _label(names)
    if options.dataset_split != "train":
        found = _choose_split(found, options.dataset_split, are_all_plain, has_split)
    shares_its_files = options.eval_slice and options.dataset_slice  # and each has its slice
    is_same_source = set(options.eval_dataset) <= set(options.dataset)
    is_same_split = (options.eval_split or "train") == options.dataset_split
    reserved = set()
    if not (shares_its_files and is_same_source and is_same_split):
        reserved = _reserved(options, has_split)
    for files in found.values():  # a file with a `split` column serves both sides
        both = [
            file for file in files if _identity(file) in reserved and not is_test_name(file.name)
        ]
        reserved -= {
            _identity(file)
            for file in both
            if has_split(file, options.eval_split) and has_split(file, options.dataset_split)
        }
    kept = {name: _without(files, reserved) for name, files in found.items()}
    for name, files in kept.items():
        if not files and options.dataset_weights:
            raise UserError(f"{name} is all evaluation data. Remove it and its weight.")
        if not files:
            paths.warn_once(f"{name} is left out of training: it is evaluation data.")
        elif not options.train_on_test_files:
            kept[name] = _without_test_files(name, files, options.dataset_split)
    return {name: _once_each(files) for name, files in kept.items()}


def evaluation_files(name: str, split: str | None, has_split: _HasSplit) -> list[Path]:
    """Return the eval files. With no `split`, a folder with training files gives its test files."""
    files = paths.data_files(name)
    if Path(name).expanduser().is_dir():
        if split:
            return _once_each(_of_split(name, files, split, has_split))
        if any(_split_of(label)[0] == "train" for label in files.values()):
            files = _with_counterparts(files) or _test_files(files) or files
    return _once_each(files)


def is_test_name(name: str) -> bool:
    return _split_of(Path(name))[0] == "test"


def is_of_split(value: str | None, split: str | None) -> bool:
    """Whether a value of a `split` column belongs to `split`. None asks for any test split."""
    if split is None:
        return is_test_name(value or "")
    if split == "train":
        return not is_test_name(value or "")
    return _names_split(Path(value or ""), split)


def _label(names: list[str]) -> dict[str, _Labelled]:
    """Label each file with the part of its path that may name a split.

    A shell expands a glob into several arguments, so the path parts that differ among them count.
    """
    found = {name: paths.data_files(name) for name in names}
    places = {name: Path(name).expanduser().absolute() for name in names}
    places = {name: place for name, place in places.items() if place.exists()}
    if len(places) < 2:
        return found
    steps = {step for place in places.values() for step in (place, *place.parents)}
    with_training = {step.parent for step in steps if _names_split(Path(step.name), "train")}
    branches = Counter(step.parent for step in steps)
    for name, place in places.items():
        # Ignore most parent folders: ~/dev/project/a.jsonl is not a dev set.
        folders = [step.name for step in place.parents[::-1] if step.parent in with_training]
        if branches[place.parent.parent] > 1 and _EVALUATION.fullmatch(place.parent.name.lower()):
            folders = [place.parent.name]
        found[name] = {f: Path(*folders, place.name, label) for f, label in found[name].items()}
    return found


def _choose_split(
    found: dict[str, _Labelled], split: str, are_all_plain: bool, has_split: _HasSplit
) -> dict[str, _Labelled]:
    """Keep the files of `split`. If another source has splits, files and globs are kept whole."""
    folders = {name for name in found if Path(name).expanduser().is_dir()}
    for name, files in found.items():
        if name in folders or (are_all_plain and not folders):
            found[name] = _of_split(name, files, split, has_split)
    return found


def _of_split(name: str, files: _Labelled, split: str, has_split: _HasSplit) -> _Labelled:
    chosen = {f: label for f, label in files.items() if _names_split(label / f.name, split)}
    chosen = chosen or {f: label for f, label in files.items() if has_split(f, split)}
    if not chosen:
        raise UserError(
            f"{name} has no file of the split {split}, and no `split` column with that value. "
            "Name the files instead, and leave out --dataset_split or --eval_split."
        )
    return chosen


def _reserved(options: DataOptions, has_split: _HasSplit) -> set[tuple[int, int]]:
    """Return the identities of the files that are read for evaluation."""
    files: list[Path] = []
    for name in options.eval_dataset:
        if paths.is_plain(name):
            files += evaluation_files(name, options.eval_split, has_split)
        else:
            files += paths.files_below(name)
    if options.eval_split and not options.eval_dataset:
        for name in options.dataset:
            if paths.is_plain(name) and Path(name).expanduser().is_dir():
                files += evaluation_files(name, options.eval_split, has_split)
    return set(map(_identity, files))


def _without_test_files(name: str, files: _Labelled, split: str) -> _Labelled:
    """Drop test files that have a training counterpart. Raise for others: they may be misnamed."""
    others = {file: label for file, label in files.items() if not _names_split(label, split)}
    sure = {file: label for file, label in _with_counterparts(files).items() if file in others}
    for file in _test_files(others):
        if file not in sure:
            raise UserError(
                f"{file} is named like evaluation data, but --dataset would train on it. Give it "
                "as --eval_dataset or leave it out; to train on it, give --train_on_test_files."
            )
    if sure:
        listed = ", ".join(map(str, list(sure.values())[:5]))
        paths.warn_once(f"{name}: {len(sure)} evaluation file(s) are not trained on: {listed}")
    return _without(files, set(map(_identity, sure)))


def _test_files(files: _Labelled) -> _Labelled:
    return {file: label for file, label in files.items() if _split_of(label)[0] == "test"}


def _with_counterparts(files: _Labelled) -> _Labelled:
    """The test files, such as en/test/0.txt, that have a counterpart, such as en/train/0.txt."""
    splits = set(map(_split_of, files.values()))
    tests = _test_files(files)
    return {f: label for f, label in tests.items() if ("train", _split_of(label)[1]) in splits}


def _split_of(label: Path) -> tuple[str | None, Path]:
    """Return `train` or `test`, from the path's last word for either, and that word's folder."""
    for step in (label, *label.parents):
        for word in reversed(_words(step.name)):
            if _TRAINING.fullmatch(word):
                return "train", step.parent
            if _EVALUATION.fullmatch(word):
                return "test", step.parent
    return None, label


def _names_split(label: Path, split: str) -> bool:
    if split == "train":
        return _split_of(label)[0] == "train"
    return set(_words(split) or [split]) <= set(_words(str(label)))


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=h[eo]ld)[\W_]out", "out", spaced))


def _without(files: _Labelled, identities: set[tuple[int, int]]) -> _Labelled:
    return {file: label for file, label in files.items() if _identity(file) not in identities}


def _once_each(files: _Labelled) -> list[Path]:
    first: dict[tuple[int, int], Path] = {}
    for file in files:
        first.setdefault(_identity(file), file)
    return list(first.values())


def _identity(file: Path) -> tuple[int, int]:
    """Return the device and inode, which are the same for a file and every link to it."""
    status = file.stat()
    return status.st_dev, status.st_ino
