"""From the options to rows that are ready to train on."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from relora.data.cache import digest
from relora.data.encode import Encoder
from relora.data.held_out import Groups, held_out_count, hold_out
from relora.data.mixture import AnyRows, joined
from relora.data.options import DataOptions
from relora.data.overlap import describe_overlap
from relora.data.paths import STDLIB, named_for_evaluation
from relora.data.sources import Source, first_records, open_source
from relora.data.tokenised import Tokenised, describe, map_in_place, tokenise, warn_of_losses
from relora.errors import UserError, warn
from relora.terminal import printable


@dataclass(frozen=True)
class Data:
    train: AnyRows
    eval: AnyRows
    fingerprint: str
    _notes: dict[str, str]
    eval_sources: dict[str, AnyRows] = field(default_factory=dict)  # if there are several
    end_token: str | None = None  # of the responses, if there are any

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


def prepare_data(
    options: DataOptions,
    tokenizer: PreTrainedTokenizerBase,
    vocab_size: int,
    rows_needed: int | None,
    stop_ids: Iterable[int] = (),
) -> Data:
    """Tokenise into the cache, or find the result there, and set the template that was used."""
    if not options.dataset and not options.eval_dataset:
        raise UserError("there is no data: give --dataset.")
    encoder = Encoder(tokenizer, options, vocab_size, stop_ids)
    eval_names = options.eval_dataset or (options.dataset if options.eval_split else [])
    held_out = _evaluation_groups(eval_names, encoder, options) if eval_names else []
    needs_training = options.dataset and not (eval_names and rows_needed == 0)
    train = _training_groups(encoder, options, rows_needed) if needs_training else []

    parts = {"train": [*chain(*train)], "eval": [*chain(*held_out)]}
    counts = {
        name: sum((part.counts for part in own), Counter[str]()) for name, own in parts.items()
    }
    notes = {
        name: describe(counts[name])
        + "; read no further than needed" * any(part.is_partial for part in own)
        for name, own in parts.items()
        if own
    }
    warn_of_losses(total := counts["train"] + counts["eval"])
    if not eval_names:
        train, held_out = hold_out(train, options)
        notes["eval"] = "held out of the training data"
    if train:
        notes["eval"] += f"; {_overlap(train, held_out)}"
    if (options.chat_template or total["chats"]) and encoder.chat.replaces_own:
        tokenizer.chat_template = encoder.chat.template

    sources = [joined([part.rows for part in group]) for group in held_out]
    weights = options.dataset_weights if train[1:] else None
    train_rows = joined([joined([part.rows for part in group]) for group in train], weights)
    if weights:
        shares = zip(_short_names(options.dataset), weights, train, strict=True)
        notes["train"] += "; drawn from " + ", ".join(
            f"{name} {weight / sum(weights):.1%} ({sum(len(part.rows) for part in group):,} rows)"
            for name, weight, group in shares
        )
    every = [*parts["train"], *parts["eval"]]
    order = [sum(map(len, sources)), train_rows.shuffle_window, *(weights or [])]
    names = _short_names(eval_names or options.dataset)
    return Data(
        train_rows,
        joined(sources),
        digest([[part.hash for part in every], order]),
        notes,
        dict(zip(names, sources, strict=True)) if sources[1:] else {},
        encoder.chat.end_token if counts["train"]["chats"] else None,
    )


def _evaluation_groups(names: list[str], encoder: Encoder, options: DataOptions) -> Groups:
    sources = [open_source(name, options, options.eval_split) for name in names]
    limit = options.max_eval_samples
    groups = []
    for number, (name, source) in enumerate(zip(names, sources, strict=True)):
        share = limit and max(1, len(range(number, limit, len(names))))
        if source.mapped:
            groups.append(
                _some_rows(map_in_place(source, options, encoder.vocab_size, None), share)
            )
        else:
            groups.append([tokenise([name], [source], encoder, options, share)])
    return groups


def _some_rows(parts: list[Tokenised], limit: int | None) -> list[Tokenised]:
    """Of files that are mapped whole: evenly spaced ones."""
    if limit is None:
        return parts
    share = max(1, limit // len(parts))
    return [
        replace(part, rows=part.rows.hold_out(min(share, len(part.rows)), len(part.rows))[1])
        for part in parts[:limit]
    ]


def _training_groups(encoder: Encoder, options: DataOptions, rows_needed: int | None) -> Groups:
    sources = [open_source(name, options, options.dataset_split) for name in options.dataset]
    _check_training_files(options, sources)
    named = [
        (n, first_records(s, options.max_train_samples))
        for n, s in zip(options.dataset, sources, strict=True)
    ]
    if not (weights := options.dataset_weights):
        return [_training_parts(named, encoder, options, rows_needed)]
    shares = (
        rows_needed and math.ceil(rows_needed * w / sum(weights)) + len(weights) for w in weights
    )
    return [
        _training_parts([pair], encoder, options, share)
        for pair, share in zip(named, shares, strict=True)
    ]


def _training_parts(
    named: list[tuple[str, Source]], encoder: Encoder, options: DataOptions, rows_needed: int | None
) -> list[Tokenised]:
    mapped = [
        part
        for _, source in named
        if source.mapped
        for part in map_in_place(source, options, encoder.vocab_size, options.max_train_samples)
    ]
    names = [name for name, source in named if not source.mapped]
    sources = [source for _, source in named if not source.mapped]
    streaming = options.streaming
    if streaming is None:
        streaming = rows_needed is not None and any(source.is_large for source in sources)
    if not (sources and streaming):
        return [tokenise(names, sources, encoder, options, None), *mapped] if sources else mapped
    if mapped:
        raise UserError("to mix streamed data with Megatron's files, give --dataset_weights.")
    # Whole windows, so that reading further never changes the order of the rows before.
    window, limit = options.shuffle_window, None
    if rows_needed is not None:
        limit = max(1, math.ceil(rows_needed / window)) * window + held_out_count(window, options)
    return [tokenise(names, sources, encoder, options, limit, window)]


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


def _overlap(*sides: Groups) -> str:
    parts = [[*chain(*groups)] for groups in sides]
    if not all(part.folder for side in parts for part in side):
        return "mapped tokens are not compared with the training data"
    return describe_overlap(*([(Path(str(p.folder)), p.rows) for p in side] for side in parts))


def _short_names(names: list[str]) -> list[str]:
    """Each file's name without its ending; or as it was given, where two would be alike."""
    short = [
        re.sub(r"(\.[a-z]+)?(\.(gz|bz2|xz|zst))?$", "", Path(name).name, count=1, flags=re.I)
        or name
        for name in names
    ]
    given = [name if short.count(own) > 1 else own for name, own in zip(names, short, strict=True)]
    return [f"{name}#{n + 1}" if given.count(name) > 1 else name for n, name in enumerate(given)]
