"""Sources as rows of tokens: from the cache, which is filled if need be, or mapped in place."""

import json
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from relora.data.cache import cached, digest
from relora.data.encode import Encoder
from relora.data.journal import Encoded, Journal
from relora.data.megatron import mapped_rows
from relora.data.options import DataOptions
from relora.data.packing import make_rows
from relora.data.rows import SENTENCE_ENTRY, Rows, open_rows, write_rows
from relora.data.sources import Source, read_sources
from relora.util.errors import UserError
from relora.util.terminal import say

_COUNTED_IF_ANY = {
    "too long": "dropped as too long",
    "marked": "marked as not to be learned",
    "copies": "left out as copies of the other side's records",
}


@dataclass(frozen=True)
class Tokenised:
    rows: Rows
    hash: str
    counts: Counter[str]
    longest: int  # the tokens of the longest row
    folder: Path | None  # in the cache
    is_partial: bool = False


def map_in_place(
    source: Source, options: DataOptions, encoder: Encoder, documents: int | None
) -> list[Tokenised]:
    parts, layout = [], (encoder.row_length, options.packing is not False)
    for file in source.mapped:
        count = len(file) if documents is None else min(len(file), documents)
        documents = documents and documents - count
        if len(rows := mapped_rows(file, count, *layout, encoder.opening, encoder.vocab_size)):
            cut = 0 if layout[1] else int((np.diff(file.starts(count)) > layout[0]).sum())
            name = digest([file.fingerprint(), count, layout, *encoder.opening])
            parts.append(Tokenised(rows, name, Counter(records=count, cut=cut), layout[0], None))
    if not parts:
        raise UserError(f"{source.mapped[0].path} has too few tokens to train on.")
    return parts


def tokenise(
    names: list[str],
    sources: list[Source],
    encoder: Encoder,
    options: DataOptions,
    limit: int | None,
    window: int | None = None,
) -> Tokenised:
    def build(folder: Path) -> None:
        work = folder.with_name("unfinished")  # which outlives an interruption
        work.mkdir(exist_ok=True)
        journal = Journal.load(work)
        counts, left = journal.counts, limit and limit - journal.rows
        if journal.sizes:
            say(f"tokenising goes on after {counts['records']:,} records of {', '.join(names)}")

        size = sum(file.stat().st_size for source in sources for file in source.files)
        by_bytes = size > 0 and limit is None and not journal.sizes
        with (
            _progress_bar(total=size, unit="B", disable=not by_bytes) as bar,
            journal.open(work / "sentences") as sentence_file,
        ):
            records = read_sources(sources, bool(limit or window), bar.update, journal.position)
            encoded = _noting_sentences(encoder.encode(records, journal), sentence_file)
            layout = encoder.row_length, encoder.opening, bool(options.packing)
            rows = islice(make_rows(encoded, *layout, journal), left)
            counted = _progress_bar(iterable=rows, total=left, unit=" rows", disable=by_bytes)
            facts = write_rows(work, counted, window, journal)
        for name in ("tokens", "totals", "index", "sentences"):
            (work / name).rename(folder / name)
        shutil.rmtree(work)
        if not facts["rows"]:
            mend = (
                "Raise --max_length"
                if counts["dropped"] + counts["too long"]
                else "Check the file and its columns"
            )
            raise UserError(
                f"{', '.join(names)} has nothing to train on: {describe(counts)}. {mend}."
            )
        (folder / "facts.json").write_text(json.dumps({**facts, "counts": counts}))

    key = [[source.identity(options) for source in sources], encoder.identity, limit, window]
    folder = cached(options, "tokens", key, build)
    facts = json.loads((folder / "facts.json").read_text())
    rows = open_rows(folder, facts["packs_examples"], window)
    counts = Counter(facts["counts"])
    return Tokenised(rows, facts["hash"], counts, facts["longest"], folder, len(rows) == limit)


def _noting_sentences(
    encoded: Iterable[tuple[Encoded, list[int]]], file: IO[bytes]
) -> Iterator[Encoded]:
    for record, sentences in encoded:
        if sentences:
            entries = [(sentence, record.record) for sentence in sentences]
            file.write(np.array(entries, SENTENCE_ENTRY).tobytes())
        yield record


def describe(counts: Counter[str]) -> str:
    unused = sorted(name.removeprefix("unused:") for name in counts if name.startswith("unused:"))
    return (
        f"of {counts['records']:,} records, {counts['cut']:,} cut at --max_length, "
        f"{counts['dropped']:,} dropped with nothing left to predict, {counts['empty']:,} empty"
        + "".join(f", {counts[key]:,} {how}" for key, how in _COUNTED_IF_ANY.items() if counts[key])
        + f"; fields not used: {', '.join(unused[:20] + ['...'] * bool(unused[20:]))}"
        * bool(unused)
    )


def _progress_bar(**settings: Any) -> tqdm:
    seconds = 0.5 if sys.stderr.isatty() else 30  # a log file keeps every refresh
    return tqdm(desc="tokenising", unit_scale=True, delay=2, mininterval=seconds, **settings)
