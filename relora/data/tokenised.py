"""Sources as rows of tokens: from the cache, which is filled if need be, or mapped in place."""

import json
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from relora.data.cache import cached, digest
from relora.data.encode import Encoder
from relora.data.journal import Journal
from relora.data.megatron import mapped_rows
from relora.data.options import DataOptions
from relora.data.overlap import index_records
from relora.data.packing import make_rows
from relora.data.rows import Rows, open_rows, write_rows
from relora.data.sources import Source, read_sources
from relora.errors import UserError, warn
from relora.terminal import say

_COUNTED_IF_ANY = {"too long": "dropped as too long", "marked": "marked as not to be learned"}


@dataclass(frozen=True)
class Tokenised:
    rows: Rows
    hash: str
    counts: Counter[str]
    folder: Path | None  # in the cache
    is_partial: bool = False


def map_in_place(
    source: Source, options: DataOptions, vocab_size: int, documents: int | None
) -> list[Tokenised]:
    parts, layout = [], (options.max_length or 0, options.packing is not False)
    for file in source.mapped:
        count = len(file) if documents is None else min(len(file), documents)
        documents = documents and documents - count
        if len(rows := mapped_rows(file, count, *layout, vocab_size)):
            cut = 0 if layout[1] else int((np.diff(file.starts(count)) > layout[0]).sum())
            name = digest([file.fingerprint(), count, layout])
            parts.append(Tokenised(rows, name, Counter(records=count, cut=cut), None))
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
            mend = (
                "Raise --max_length"
                if counts["dropped"] + counts["too long"]
                else "Check the file and its columns"
            )
            raise UserError(
                f"{', '.join(names)} has nothing to train on: {describe(counts)}. {mend}."
            )
        (folder / "facts.json").write_text(json.dumps({**facts, "counts": counts}))

    key = [[source.identity(options) for source in sources], encoder.identity(), limit, window]
    folder = cached(options, "tokens", [*key, encoder.chat.stop_tokens], build)
    facts = json.loads((folder / "facts.json").read_text())
    rows = open_rows(folder, facts["packs_examples"], window)
    return Tokenised(rows, facts["hash"], Counter(facts["counts"]), folder, len(rows) == limit)


def describe(counts: Counter[str]) -> str:
    unused = sorted(name.removeprefix("unused:") for name in counts if name.startswith("unused:"))
    return (
        f"of {counts['records']:,} records, {counts['cut']:,} cut at --max_length, "
        f"{counts['dropped']:,} dropped with nothing left to predict, {counts['empty']:,} empty"
        + "".join(f", {counts[key]:,} {how}" for key, how in _COUNTED_IF_ANY.items() if counts[key])
        + f"; fields not used: {', '.join(unused[:20] + ['...'] * bool(unused[20:]))}"
        * bool(unused)
    )


def warn_of_losses(counts: Counter[str]) -> None:
    for name, count in counts.items():
        if name.startswith("warning:"):
            warn(name.removeprefix("warning:").replace("{count}", f"{count:,}"))
    if counts["shortened"]:
        warn(
            f"the chat template leaves out {counts['lost characters']:,} characters of "
            f"{counts['shortened']:,} of the {counts['records']:,} records, such as earlier "
            "reasoning, further calls or a role that it does not know. --dry_run shows what stays; "
            "--chat_template plain keeps everything."
        )


def _progress_bar(**settings: Any) -> tqdm:
    seconds = 0.5 if sys.stderr.isatty() else 30  # a log file keeps every refresh
    return tqdm(desc="tokenising", unit_scale=True, delay=2, mininterval=seconds, **settings)
