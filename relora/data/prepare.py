"""From the options to rows that are ready to train on."""

import json
import math
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from relora.data.cache import cached, digest
from relora.data.encode import Encoder
from relora.data.journal import Journal
from relora.data.options import DataOptions
from relora.data.overlap import describe_overlap, index_records
from relora.data.packing import make_rows
from relora.data.paths import STDLIB, named_for_evaluation
from relora.data.rows import Rows, open_rows, write_rows
from relora.data.sources import Source, open_source, read_sources
from relora.errors import UserError, warn
from relora.terminal import printable, say

_HOLD_OUT_ONE_IN = 50
_MOST_HELD_OUT = 1000


@dataclass(frozen=True)
class Data:
    train: Rows
    eval: Rows
    fingerprint: str
    _notes: dict[str, str]

    @property
    def packs_examples(self) -> bool:
        return self.train.packs_examples or self.eval.packs_examples

    def summary(self) -> list[str]:
        lines = []
        for name, note in self._notes.items():
            rows = self.train if name == "train" else self.eval
            tokens, targets = rows.count_all()
            lines.append(
                f"{name} data: {len(rows):,} rows, {tokens:,} tokens, {targets:,} predicted; {note}"
            )
        return lines

    def examples(self, tokenizer: PreTrainedTokenizerBase) -> str:
        rows = self.train or self.eval
        shown = ["Tokens that are trained on are between « and »."]
        for index in sorted({0, len(rows) // 2, len(rows) - 1}):
            row, text = rows[index], ""
            pairs = zip(row.input_ids.tolist(), row.labels.tolist(), strict=True)
            for is_trained, run in groupby(pairs, key=lambda pair: pair[1] != -100):
                part = tokenizer.decode([token for token, _ in run])
                if len(part) > 600:
                    part = f"{part[:300]} [...] {part[-300:]}"
                text += f"«{part}»" if is_trained else part
            shown.append(f"--- row {index + 1:,}, {len(row.input_ids):,} tokens\n{text}")
        return printable("\n".join(shown))


@dataclass(frozen=True)
class _Tokenised:
    rows: Rows
    hash: str
    note: str
    has_conversations: bool
    folder: Path


def prepare_data(
    options: DataOptions,
    tokenizer: PreTrainedTokenizerBase,
    vocab_size: int,
    rows_needed: int | None,
) -> Data:
    """Tokenise into the cache, or find the result there, and set the template that was used."""
    if not options.dataset and not options.eval_dataset:
        raise UserError("there is no data: give --dataset.")
    encoder = Encoder(tokenizer, options, vocab_size)
    eval_names = options.eval_dataset or (options.dataset if options.eval_split else [])
    parts: dict[str, _Tokenised] = {}
    if eval_names:
        sources = [open_source(name, options, options.eval_split) for name in eval_names]
        parts["eval"] = _tokenise(eval_names, sources, encoder, options, options.max_eval_samples)
    if options.dataset and not (eval_names and rows_needed == 0):
        parts = {"train": _tokenise_training_data(encoder, options, rows_needed), **parts}

    notes = {name: part.note for name, part in parts.items()}
    if eval_names:
        eval_rows = parts["eval"].rows
        train_rows = parts["train"].rows if "train" in parts else eval_rows.none()
    else:
        train_rows, eval_rows = _hold_out(parts["train"].rows, options)
        notes["eval"] = "held out of the training data"
    if "train" in parts:
        train, held_out = parts["train"].folder, parts.get("eval", parts["train"]).folder
        notes["eval"] += f"; {describe_overlap((train, train_rows), (held_out, eval_rows))}"
    is_used = options.chat_template or any(part.has_conversations for part in parts.values())
    if is_used and encoder.chat.replaces_own:
        tokenizer.chat_template = encoder.chat.template
    order = [len(eval_rows), train_rows.shuffle_window]
    return Data(train_rows, eval_rows, digest([[p.hash for p in parts.values()], order]), notes)


def _tokenise_training_data(
    encoder: Encoder, options: DataOptions, rows_needed: int | None
) -> _Tokenised:
    sources = [open_source(name, options, options.dataset_split) for name in options.dataset]
    _check_training_files(options, sources)
    streaming = options.streaming
    if streaming is None:
        streaming = rows_needed is not None and any(source.is_large for source in sources)
    if not streaming:
        return _tokenise(options.dataset, sources, encoder, options, None)
    # Whole windows, so that reading further never changes the order of the rows before.
    window, limit = options.shuffle_window, None
    if rows_needed is not None:
        limit = max(1, math.ceil(rows_needed / window)) * window + _held_out_count(window, options)
    return _tokenise(options.dataset, sources, encoder, options, limit, window)


def _check_training_files(options: DataOptions, sources: list[Source]) -> None:
    if not any(source.files or source.version for source in sources):
        raise UserError(
            f"every file of {', '.join(options.dataset)} is also in --eval_dataset. Keep the two "
            "apart, or leave out --eval_dataset to hold out a share."
        )
    local = zip(options.dataset, sources, strict=True)
    files = [file for name, source in local if name != STDLIB for file in source.files]
    is_deliberate = len(files) == 1 and Path(options.dataset[0]).expanduser().is_file()
    if (
        files
        and not is_deliberate
        and (found := named_for_evaluation(files, options.dataset_split))
    ):
        warn(
            f"{len(found)} file(s) named like evaluation data are trained on: "
            f"{', '.join(map(str, found[:5]))}. To hold them out, give them as --eval_dataset."
        )


def _held_out_count(rows: int, options: DataOptions) -> int:
    return min(math.ceil(rows / _HOLD_OUT_ONE_IN), options.max_eval_samples or _MOST_HELD_OUT)


def _hold_out(rows: Rows, options: DataOptions) -> tuple[Rows, Rows]:
    if len(rows) < 2:
        raise UserError(
            f"{', '.join(options.dataset)} fills only one row, so none can be held out. "
            "Add data, lower --max_length or give --eval_dataset."
        )
    among_first = min(len(rows), rows.shuffle_window or len(rows))
    return rows.hold_out(_held_out_count(among_first, options), among_first)


def _tokenise(
    names: list[str],
    sources: list[Source],
    encoder: Encoder,
    options: DataOptions,
    limit: int | None,
    window: int | None = None,
) -> _Tokenised:
    def build(folder: Path) -> None:
        work = folder.with_name("unfinished")  # which outlives an interruption
        work.mkdir(exist_ok=True)
        journal = Journal.load(work)
        counts, left = journal.counts, limit and limit - journal.rows
        if journal.sizes:
            say(f"tokenising goes on after {counts['records']:,} records of {', '.join(names)}")

        def lay_out(encoded: Iterable[tuple[np.ndarray, bool]]) -> Iterator[list[np.ndarray]]:
            return islice(
                make_rows(encoded, encoder.max_length, bool(options.packing), journal), left
            )

        size = sum(file.stat().st_size for source in sources for file in source.files)
        by_bytes = size > 0 and limit is None and not journal.sizes
        with _progress_bar(total=size, unit="B", disable=not by_bytes) as bar:
            records = read_sources(sources, bool(limit or window), bar.update, journal.position)
            rows = index_records(work, encoder.encode(records, counts, journal), journal, lay_out)
            counted = _progress_bar(iterable=rows, total=left, unit=" rows", disable=by_bytes)
            facts = write_rows(work, counted, window, journal)
        for name in ("tokens", "totals", "records"):
            (work / name).rename(folder / name)
        shutil.rmtree(work)
        if not facts["rows"]:
            mend = "Raise --max_length" if counts["dropped"] else "Check the file and its columns"
            raise UserError(
                f"{', '.join(names)} has nothing to train on: {_describe(counts)}. {mend}."
            )
        (folder / "facts.json").write_text(json.dumps({**facts, "counts": counts}))

    key = [[source.identity(options) for source in sources], encoder.identity(), limit, window]
    folder = cached(options, "tokens", key, build)
    facts = json.loads((folder / "facts.json").read_text())
    counts = Counter(facts["counts"])
    note = _describe(counts) + ("; read no further than needed" if facts["rows"] == limit else "")
    rows = open_rows(folder, facts["packs_examples"], window)
    return _Tokenised(rows, facts["hash"], note, counts["chats"] > 0, folder)


def _progress_bar(**settings: Any) -> tqdm:
    seconds = 0.5 if sys.stderr.isatty() else 30  # a log file keeps every refresh
    return tqdm(desc="tokenising", unit_scale=True, delay=2, mininterval=seconds, **settings)


def _describe(counts: Counter[str]) -> str:
    return (
        f"of {counts['records']:,} records, {counts['cut']:,} cut at --max_length, "
        f"{counts['dropped']:,} dropped with nothing left to predict, {counts['empty']:,} empty"
    )
