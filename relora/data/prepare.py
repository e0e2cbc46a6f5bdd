"""`prepare_data`: from the data options to the tokenised training set and eval set."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from relora.data.encode import Encoder, describe_counts
from relora.data.eval_split import by_hash
from relora.data.eval_split.by_position import evenly_spaced
from relora.data.eval_split.trained import TrainedRecords
from relora.data.files.megatron import map_token_files
from relora.data.files.sources import Source, open_sources
from relora.data.files.subsets import sliced, training_subset, without_duplicates
from relora.data.options import DataOptions
from relora.data.tokens.cache import digest
from relora.data.tokens.index import distinct
from relora.data.tokens.mixture import AnySequences, join_sequences, sequences_by_group
from relora.data.tokens.sequences import Part, Parts
from relora.data.tokens.token_cache import tokenise
from relora.util.errors import UserError, warn
from relora.util.terminal import printable


@dataclass(frozen=True)
class Data:
    train: AnySequences
    eval: AnySequences
    fingerprint: str
    _notes: dict[str, str]
    eval_sources: dict[str, AnySequences]  # empty unless there are several
    end_token: str | None  # the token that ends a response; None without chats
    longest: int  # the length of the longest sequence
    train_parts: Parts
    # For each thinking mode (on or off) in the training data, the most common first: its
    # `apply_chat_template` arguments, and the number of records.
    thinking_modes: list[tuple[dict[str, bool | str], int]]
    eval_parts: Parts
    trained_records: Callable[[], TrainedRecords]  # what a finished run will have trained on

    @property
    def packs_examples(self) -> bool:
        return self.train.packs_examples or self.eval.packs_examples

    @property
    def is_streamed(self) -> bool:
        return any(part.sequences.shuffle_window for part in self.train_parts)

    @property
    def usual_length(self) -> int:
        return self.train.count_all()[0] // len(self.train)

    def summary(self) -> list[str]:
        lines = []
        for name, note in self._notes.items():
            sequences = self.train if name == "train" else self.eval
            tokens, targets = sequences.count_all()
            lines.append(
                f"{name} data: {len(sequences):,} sequences, {tokens:,} tokens, "
                f"{targets:,} predicted; {note}"
            )
        for kwargs, count in self.thinking_modes:
            lines.append(f"thinking: {count:,} records have prompts with the arguments {kwargs}")
        return lines

    def examples(self, tokenizer: PreTrainedTokenizerBase) -> str:
        sequences = self.train or self.eval
        shown = ["Tokens that are trained on are between « and »."]
        for index in sorted({0, len(sequences) // 2, len(sequences) - 1}):
            sequence = sequences[index]
            text = ""
            pairs = zip(sequence.input_ids.tolist(), sequence.labels.tolist(), strict=True)
            for is_trained, run in groupby(pairs, key=lambda pair: pair[1] != -100):
                part = tokenizer.decode([token for token, _ in run])
                if len(part) > 600:
                    part = f"{part[:300]} [...] {part[-300:]}"
                text += f"«{part}»" if is_trained else part
            shown.append(f"--- sequence {index + 1:,}, {len(sequence.input_ids):,} tokens\n{text}")
        return printable("\n".join(shown))


def prepare_data(
    options: DataOptions,
    tokenizer: PreTrainedTokenizerBase,
    vocab_size: int,
    sequences_needed: int | None,
    stop_ids: Iterable[int] = (),
    positions: int | None = None,
    trained_before: TrainedRecords | None = None,
    by_position: bool = False,
) -> Data:
    """Tokenise the data, or load it from the cache, and split it into a training and an eval set.

    Also sets `tokenizer.chat_template` to the template that was used. `positions` is the model's
    maximum sequence length. Records in `trained_before` are kept out of the eval set, which may
    leave it empty. `by_position` splits the data as checkpoint formats 1 to 3 did.
    """
    encoder = Encoder(tokenizer, options, vocab_size, stop_ids, positions)
    eval_names = options.eval_dataset or (options.dataset if options.eval_split else [])
    evaluation = _evaluation_parts(eval_names, encoder, options) if eval_names else []
    needs_training = options.dataset and not (eval_names and sequences_needed == 0)
    read = partial(_training_parts, encoder, options, sequences_needed) if needs_training else None
    split, trained, tokens_hash = _split(read, evaluation, options, trained_before, by_position)
    training = split.train
    evaluation = split.eval if eval_names else _within_cap(split.eval, options)
    fingerprint = tokens_hash
    if not eval_names and len(split.by_position) < len(training):
        fingerprint = digest([tokens_hash, distinct(evaluation, "record").tolist()])

    every = training + evaluation
    if options.read_chat_template() or _has_chats(every):
        tokenizer.chat_template = encoder.chat.exported(has_tools=_count(every, "tools") > 0)
    if pairs := _count(training, "preference pair"):
        warn(
            f"{pairs:,} records are preference pairs. They are trained as plain examples, and the "
            "rejected answers are not used. For DPO, use TRL's trainer: see docs/library.md."
        )
    main_parts = training or evaluation  # --eval_only may have no training data
    thinking = {on: _count(main_parts, f"thinking {'on' if on else 'off'}") for on in (True, False)}

    groups = sequences_by_group(training)
    weights = options.dataset_weights if len(groups) > 1 else None
    train_sequences = join_sequences(groups, weights)
    named = zip(
        _short_names(eval_names or options.dataset), sequences_by_group(evaluation), strict=False
    )
    eval_sources = {name: sequences for name, sequences in named if len(sequences)}

    notes = {"train": _describe(training)} if training else {}
    if weights:
        shares = zip(_short_names(options.dataset), weights, groups, strict=True)
        notes["train"] += "; drawn from " + ", ".join(
            f"{name} {weight / sum(weights):.1%} ({len(sequences):,} sequences)"
            for name, weight, sequences in shares
        )
    if eval_names:
        notes["eval"] = _describe(evaluation)
    else:
        notes["eval"] = "held out of --dataset"
        if len(trained.hashes) and trained.fingerprint != tokens_hash:
            notes["eval"] += ", from records that the model has not been trained on"
    if training and not all(part.folder for part in every):
        notes["eval"] += "; Megatron files are not searched for copies"

    return Data(
        train_sequences,
        join_sequences(list(eval_sources.values())),
        fingerprint,
        notes,
        eval_sources if len(eval_sources) > 1 else {},
        encoder.chat.end_token if _has_chats(main_parts) else None,
        options.max_length or max(part.longest for part in every),
        training,
        [(encoder.chat.switch_kwargs(on), n) for on, n in (+Counter(thinking)).most_common()],
        evaluation,
        partial(split.trained_records, trained, tokens_hash),
    )


def _split(
    read_training: Callable[[float], Parts] | None,
    evaluation: Parts,
    options: DataOptions,
    trained: TrainedRecords | None,
    by_position: bool,
) -> tuple[by_hash.Split, TrainedRecords, str]:
    """Return the split, the trained records that it took into account, and the tokens' hash."""
    trained = trained or TrainedRecords()
    # The eval records and their copies are removed from a stream, so read more than is needed.
    read_factor = 1 + 2 * (by_hash.eval_share(options) or 0.02)
    while True:
        training = read_training(read_factor) if read_training else []
        tokens_hash = _tokens_hash(training, evaluation, options)
        if by_position:
            trained = TrainedRecords(fingerprint=tokens_hash, by_position=(*range(len(training)),))
        is_same_data = tokens_hash == trained.fingerprint
        if evaluation:
            split = by_hash.keep_apart(training, evaluation, trained, is_same_data)
        else:
            split = by_hash.hold_out(training, options, trained, is_same_data)
        shortfalls = [
            part.sequences_needed / len(part.sequences) for part in split.train if part.is_partial
        ]
        if max(shortfalls, default=0) <= 1:
            split = replace(split, train=list(map(_only_needed_sequences, split.train)))
            return split, trained, tokens_hash
        read_factor *= 1.25 * max(shortfalls)


def _tokens_hash(training: Parts, evaluation: Parts, options: DataOptions) -> str:
    """Hash the tokens and the options that split and order them. Resuming compares this hash."""
    counts = [len(p.sequences) for p in evaluation] or by_hash.eval_sequence_counts(
        training, options
    )
    groups = sequences_by_group(training)
    weights = options.dataset_weights if len(groups) > 1 else None
    order = [sum(counts), join_sequences(groups).shuffle_window, *(weights or [])]
    return digest([[part.hash for part in training + evaluation], order])


def _only_needed_sequences(part: Part) -> Part:
    if part.sequences_needed and len(part.sequences) > part.sequences_needed:
        return replace(part, sequences=part.sequences.head(part.sequences_needed))
    return part


def _within_cap(parts: Parts, options: DataOptions) -> Parts:
    """Apply the eval set's cap to sequences too, since one document may fill many of them."""
    cap, total = by_hash.max_eval_records(options), sum(len(part.sequences) for part in parts)
    if cap is None or total <= cap + len(parts) - 1:  # each part's share was rounded up
        return parts
    return [
        _some_sequences([part], math.ceil(cap * len(part.sequences) / total) or None)[0]
        for part in parts
    ]


def _evaluation_parts(names: list[str], encoder: Encoder, options: DataOptions) -> Parts:
    """Load the eval data. Each source is a group with an equal share of `--max_eval_samples`."""
    parts: Parts = []
    for group, source in enumerate(open_sources(names, options, options.eval_split)):
        source = sliced(source, options.eval_slice)
        limit = options.max_eval_samples
        if limit:
            limit = max(1, math.ceil((limit - group) / len(names)))
        if source.token_files:
            own = _some_sequences(map_token_files(source.token_files, encoder, None), limit)
        else:
            own = [tokenise([source], encoder, options, limit)]
        parts += [replace(part, group=group) for part in own]
    return parts


def _some_sequences(parts: Parts, limit: int | None) -> Parts:
    if limit is None:
        return parts
    kept = []
    for part in parts[:limit]:
        count = min(max(1, limit // len(parts)), len(part.sequences))
        chosen = evenly_spaced(count, len(part.sequences))
        kept.append(replace(part, sequences=part.sequences.take(chosen)))
    return kept


def _training_parts(
    encoder: Encoder, options: DataOptions, sequences_needed: int | None, read_factor: float
) -> Parts:
    """Load the training data: a group per source with `--dataset_weights`, else a single group."""
    sources = open_sources(options.dataset, options, options.dataset_split)
    if not any(source.shards or source.token_files for source in sources):
        raise UserError(
            f"every file of {', '.join(options.dataset)} is also in --eval_dataset. Keep the two "
            "apart, or leave out --eval_dataset to split off an eval set."
        )
    weights = options.dataset_weights
    if not weights:
        return _group_parts(sources, encoder, options, sequences_needed, read_factor)
    parts: Parts = []
    for group, (source, weight) in enumerate(zip(sources, weights, strict=True)):
        share = sequences_needed and math.ceil(sequences_needed * weight / sum(weights)) + len(
            weights
        )
        own = _group_parts([source], encoder, options, share, read_factor)
        parts += [replace(part, group=group) for part in own]
    return parts


def _group_parts(
    sources: list[Source],
    encoder: Encoder,
    options: DataOptions,
    sequences_needed: int | None,
    read_factor: float,
) -> Parts:
    """Return one part for all sources that need tokenising, and one for each Megatron file."""
    mapped: Parts = []
    to_read = []
    for source in sources:
        source = training_subset(source, options)
        if source.token_files:
            mapped += map_token_files(source.token_files, encoder, options.max_train_samples)
        else:
            to_read.append(source)
    if not any(source.shards for source in to_read):
        return mapped
    streaming = options.streaming
    if streaming is None:
        streaming = sequences_needed is not None and any(source.is_large for source in to_read)
    if options.drop_duplicates:
        to_read = [without_duplicates(to_read, mix=streaming)]
    if not streaming:
        return [tokenise(to_read, encoder, options, None), *mapped]
    if mapped:
        raise UserError("to mix streamed data with Megatron's files, give --dataset_weights.")
    window = options.shuffle_window
    if sequences_needed is None:
        return [tokenise(to_read, encoder, options, None, window)]
    # Read whole shuffle windows, so that reading further never reorders the earlier sequences.
    sequences_needed = max(1, math.ceil(sequences_needed / window)) * window
    part = tokenise(to_read, encoder, options, math.ceil(sequences_needed * read_factor), window)
    return [replace(part, sequences_needed=sequences_needed)]


def _has_chats(parts: Parts) -> bool:
    return _count(parts, "chats") > 0


def _count(parts: Parts, tag: str) -> int:
    return sum(part.counts[tag] for part in parts)


def _describe(parts: Parts) -> str:
    note = describe_counts(sum((part.counts for part in parts), Counter[str]()))
    if any(part.is_partial for part in parts):
        note += "; read no further than needed"
    return note


def _short_names(names: list[str]) -> list[str]:
    """Return the file names without extensions, or the full arguments where those would clash."""
    ending = re.compile(r"(\.[a-z]+)?(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
    short = [ending.sub("", Path(name).name, count=1) or name for name in names]
    uses = Counter(short)
    given = [name if uses[own] > 1 else own for name, own in zip(names, short, strict=True)]
    uses = Counter(given)
    return [f"{name}#{n + 1}" if uses[name] > 1 else name for n, name in enumerate(given)]
