"""From the options to rows that are ready to train on."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from relora.data.cache import digest
from relora.data.encode import Encoder
from relora.data.held_out import (
    Parts,
    check_is_no_excerpt,
    evenly_spaced,
    held_out_count,
    held_out_counts,
    hold_out,
    untrained_only,
    without_copies,
)
from relora.data.mixture import AnyRows, joined
from relora.data.options import DataOptions
from relora.data.sources import Source, first_records, open_sources
from relora.data.tokenised import describe, map_in_place, tokenise
from relora.util.errors import UserError
from relora.util.terminal import printable

_Groups = list[Parts]  # each has a weight, or a held-out loss, of its own


@dataclass(frozen=True)
class Data:
    train: AnyRows
    eval: AnyRows
    fingerprint: str
    _notes: dict[str, str]
    eval_sources: dict[str, AnyRows]  # if there are several
    end_token: str | None  # of the responses, if there are any
    longest: int  # the tokens of the longest row
    train_parts: Parts

    @property
    def packs_examples(self) -> bool:
        return self.train.packs_examples or self.eval.packs_examples

    @property
    def usual_length(self) -> int:
        return self.train.count_all()[0] // len(self.train)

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
    positions: int | None = None,
    trained_before: Parts | None = None,
) -> Data:
    """Tokenise into the cache, or find the result there, and set the template that was used.

    `positions` is the model's limit on a row. What it has `trained_before` is not evaluated on.
    """
    if not options.dataset and not options.eval_dataset:
        raise UserError("there is no data: give --dataset.")
    encoder = Encoder(tokenizer, options, vocab_size, stop_ids, positions)
    eval_names = options.eval_dataset or (options.dataset if options.eval_split else [])
    held_out = _evaluation_groups(eval_names, encoder, options) if eval_names else []
    needs_training = options.dataset and not (eval_names and rows_needed == 0)
    train = _training_groups(encoder, options, rows_needed) if needs_training else []
    every = list(chain(*train, *held_out))
    if (options.chat_template or _counts(every)["chats"]) and encoder.chat.replaces_own:
        tokenizer.chat_template = encoder.chat.template

    eval_counts = [len(part.rows) for part in chain(*held_out)]
    if not eval_names:
        eval_counts = held_out_counts(every, options)
        train, held_out = _hold_out(train, eval_counts, options)
    elif train:
        train = _keep_apart(train, held_out)
    if trained_before:
        held_out = _untrained(held_out, trained_before)
    train_parts = list(chain(*train))
    notes = {"train": _describe(train_parts)} if train else {}
    if eval_names:
        notes["eval"] = _describe(list(chain(*held_out)))
    else:
        notes["eval"] = "the rows of --dataset that a run with these options holds out"
    if train and not all(part.folder for part in every):
        notes["eval"] += "; mapped tokens are not searched for copies"

    weights = options.dataset_weights if train[1:] else None
    train_rows = joined([_rows_of(group) for group in train], weights)
    if weights:
        shares = zip(_short_names(options.dataset), weights, train, strict=True)
        notes["train"] += "; drawn from " + ", ".join(
            f"{name} {weight / sum(weights):.1%} ({len(_rows_of(group)):,} rows)"
            for name, weight, group in shares
        )
    named = zip(_short_names(eval_names or options.dataset), map(_rows_of, held_out), strict=False)
    sources = {name: rows for name, rows in named if len(rows)}
    eval_rows = joined(list(sources.values()))
    order = [sum(eval_counts), train_rows.shuffle_window, *(weights or [])]
    return Data(
        train_rows,
        eval_rows,
        digest([[part.hash for part in every], order]),
        notes,
        sources if len(sources) > 1 else {},
        encoder.chat.end_token if _counts(train_parts)["chats"] else None,
        options.max_length or max(part.longest for part in every),
        train_parts,
    )


def _hold_out(groups: _Groups, counts: list[int], options: DataOptions) -> tuple[_Groups, _Groups]:
    train, held_out = (_regroup(side, groups) for side in hold_out(list(chain(*groups)), counts))
    if not all(len(_rows_of(group)) for group in train):
        raise UserError(
            f"the records of {', '.join(options.dataset)} are copies of each other, so none can "
            "be held out. Add data, or give --eval_dataset."
        )
    if not any(len(_rows_of(group)) for group in held_out):
        raise UserError(
            f"{', '.join(options.dataset)} fills only one row, so none can be held out. "
            "Add data, lower --max_length or give --eval_dataset."
        )
    return train, held_out


def _keep_apart(train: _Groups, held_out: _Groups) -> _Groups:
    training, evaluation = list(chain(*train)), list(chain(*held_out))
    train = _regroup(without_copies(training, evaluation), train)
    if not all(len(_rows_of(group)) for group in train):
        raise UserError(
            "every record of a --dataset is also in the evaluation data. Keep the two apart, "
            "or leave out --eval_dataset to hold out a share."
        )
    check_is_no_excerpt(evaluation, training)
    return train


def _untrained(held_out: _Groups, training: Parts) -> _Groups:
    evaluation = list(chain(*held_out))
    untrained = untrained_only(evaluation, training)
    if not len(_rows_of(untrained)):
        raise UserError(
            "the model was trained on every record of this evaluation. Give other data, or for "
            "its run's own held-out rows, --config with that run's config.yaml."
        )
    check_is_no_excerpt(evaluation, training)
    return _regroup(untrained, held_out)


def _regroup(parts: Parts, like: _Groups) -> _Groups:
    left = iter(parts)
    return [list(islice(left, len(group))) for group in like]


def _rows_of(parts: Parts) -> AnyRows:
    return joined([part.rows for part in parts])


def _counts(parts: Parts) -> Counter[str]:
    return sum((part.counts for part in parts), Counter[str]())


def _describe(parts: Parts) -> str:
    note = describe(_counts(parts))
    if any(part.is_partial for part in parts):
        note += "; read no further than needed"
    return note


def _evaluation_groups(names: list[str], encoder: Encoder, options: DataOptions) -> _Groups:
    sources = open_sources(names, options, options.eval_split)
    limit = options.max_eval_samples
    groups = []
    for number, (name, source) in enumerate(zip(names, sources, strict=True)):
        share = limit and max(1, len(range(number, limit, len(names))))
        if source.mapped:
            groups.append(_some_rows(map_in_place(source, options, encoder, None), share))
        else:
            groups.append([tokenise([name], [source], encoder, options, share)])
    return groups


def _some_rows(parts: Parts, limit: int | None) -> Parts:
    """Of files that are mapped whole: evenly spaced ones."""
    if limit is None:
        return parts
    share = max(1, limit // len(parts))
    return [
        replace(
            part, rows=part.rows.keep(evenly_spaced(min(share, len(part.rows)), len(part.rows)))
        )
        for part in parts[:limit]
    ]


def _training_groups(encoder: Encoder, options: DataOptions, rows_needed: int | None) -> _Groups:
    sources = open_sources(options.dataset, options, options.dataset_split)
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
) -> Parts:
    mapped = [
        part
        for _, source in named
        if source.mapped
        for part in map_in_place(source, options, encoder, options.max_train_samples)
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


def _short_names(names: list[str]) -> list[str]:
    """Each file's name without its ending; or as it was given, where two would be alike."""
    short = [
        re.sub(r"(\.[a-z]+)?(\.(gz|bz2|xz|zst))?$", "", Path(name).name, count=1, flags=re.I)
        or name
        for name in names
    ]
    given = [name if short.count(own) > 1 else own for name, own in zip(names, short, strict=True)]
    return [f"{name}#{n + 1}" if given.count(name) > 1 else name for n, name in enumerate(given)]
