"""Tokenising records, and marking which tokens count towards the loss."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from relora.data.chat.format import ChatFormat
from relora.data.chat.sequences import Sequence, Span
from relora.data.eval_split.hashes import Hashes, hash_passages, hash_record, hash_sentences
from relora.data.options import DataOptions
from relora.data.records.parse import Chat, Located, Record, Text, Tokens, located
from relora.data.tokens.cache import digest
from relora.data.tokens.sequences import STARTS_EXAMPLE, UNTRAINED
from relora.util.errors import UserError

USUAL_LENGTH = 1024  # default --max_length for running text and packed examples
_NO_LIMIT = 10**8
_BATCH_CHARACTERS = 2**18
_BATCH_RECORDS = 1024
_COUNTED_IF_ANY = {
    "too long": "dropped as too long",
    "marked": "marked as not to be learned",
    "copies": "left out as copies of evaluation records",
    "trained before": "left out as already trained on",
}


@dataclass
class EncodedRecord:
    hashes: Hashes
    tags: set[str]  # labels such as "cut", which the data summary counts
    examples: list[np.ndarray] = field(default_factory=list)
    sentences: list[int] = field(default_factory=list)
    passages: list[tuple[int, Hashes]] = field(default_factory=list)  # each one's first token


class Encoder:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: DataOptions,
        vocab_size: int,
        stop_ids: Iterable[int] = (),
        positions: int | None = None,
    ):
        self._tokenizer = tokenizer
        self._options = options
        self._vocab_size = vocab_size
        self.joins_text = options.packing is not False
        self.max_length = options.max_length or positions or _NO_LIMIT
        self.sequence_length = options.max_length or min(self.max_length, USUAL_LENGTH)
        # Find the special tokens that the tokenizer adds before a text (`opening`, such as BOS) and
        # after it. A document that is tokenised in pieces must get them only once.
        bare = tokenizer.encode("a", add_special_tokens=False)
        enclosed = tokenizer.encode("a")
        start = enclosed.index(bare[0]) if bare else 0
        self.opening = enclosed[:start]
        self._own_closing = enclosed[start + len(bare) :]
        self._closing = self._own_closing or [tokenizer.eos_token_id]
        if len(self.opening) >= self.sequence_length:
            raise UserError("the tokenizer's start tokens alone fill --max_length. Raise it.")
        self.chat = ChatFormat(tokenizer, options.read_chat_template(), self.opening, stop_ids)

    @cached_property
    def identity(self) -> str:
        """The tokenizer's and model's part of the cache key. It survives saving and reloading."""
        tokenizer = self._tokenizer
        rules: Any = [type(tokenizer).__name__, tokenizer.get_vocab()]
        if tokenizer.is_fast:
            saved = json.loads(tokenizer.backend_tokenizer.to_str())
            rules = [
                saved[part] for part in ("added_tokens", "normalizer", "pre_tokenizer", "model")
            ]
        specials = [self.opening, self._own_closing, tokenizer.bos_token, tokenizer.eos_token]
        sizes = [self.max_length, self.sequence_length, self._vocab_size]
        return digest([rules, specials, self.chat.templates, self.chat.stop_tokens, sizes])

    def checked(self, ids: Any) -> np.ndarray:
        """Return the ids as uint32, the cache's type. Refuse an id outside the vocabulary."""
        tokens = np.array(ids, np.int64)
        outside = tokens[(tokens < 0) | (tokens >= self._vocab_size)]
        if len(outside):
            raise UserError(
                f"the token {outside[0]} is outside the model's vocabulary of "
                f"{self._vocab_size}. Use the model's own tokenizer."
            )
        return tokens.astype(np.uint32)

    def encode(self, batch: list[Located]) -> list[EncodedRecord]:
        results, texts, pending = [], [], []
        for where, record in batch:
            result = EncodedRecord(hash_record(record), set(record.notes))
            results.append(result)
            if not isinstance(record, Text) or record.starts:
                result.tags.add("records")
            with located(where):
                rendered = self._render(record)
                if isinstance(record, Tokens) and record.ids:
                    self._add(result, record, record.ids, record.trained)
                elif not rendered and "marked" not in record.notes:
                    result.tags.add("empty")
            for text, spans, thinking in rendered:
                if thinking is not None:
                    result.tags.add("thinking on" if thinking else "thinking off")
                texts.append(text)
                pending.append((where, record, result, spans))

        # One call for the whole batch, which the tokenizer spreads over its threads.
        encoded = self._tokenizer(
            texts or [""], add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        for index, (where, record, result, spans) in enumerate(pending):
            ids = encoded["input_ids"][index]
            text = texts[index]
            encoding = encoded.encodings[index] if encoded.encodings else None
            with located(where):
                if isinstance(record, Text):
                    result.sentences = hash_sentences(text)
                    if self.joins_text:
                        result.passages = self._passages(record, result.hashes, ids, encoding)
                    self._add(result, record, self._enclose(ids, record), None)
                    continue
                if self.chat.control_tokens.has_aliases(text):
                    encoding = self.chat.control_tokens.encode(text)
                    ids = encoding.ids
                trained = None if self._options.train_on_prompts else _within(spans, encoding)
                self._add(result, record, ids, trained)
        return results

    def _render(self, record: Record) -> list[Sequence]:
        if isinstance(record, Chat) and record.responses:
            if self._options.chat_template == "own" and not self.chat.has_own:
                raise UserError(
                    "the model has no chat template of its own. Give --chat_template a Jinja file "
                    "or chatml, or set --tokenizer to the model's instruction-tuned version."
                )
            chat = self.chat.within(record, self.max_length)
            return self.chat.render(chat, self._options.train_on_prompts)
        if not isinstance(record, Text):
            return []
        is_blank = record.starts and record.ends and not record.text.strip()
        return [] if is_blank else [Sequence(record.text, [])]

    def _passages(
        self, piece: Text, document: Hashes, ids: list[int], encoding: Any
    ) -> list[tuple[int, Hashes]]:
        """Return each passage's first position in the output of `_enclose`, and its hashes."""
        is_opened = piece.starts and ids[: len(self.opening)] != self.opening
        found: dict[int, Hashes] = {}
        for character, hashes in hash_passages(piece.text, document):
            token = encoding.char_to_token(character) if encoding else None
            if token is None:  # a slow tokenizer has no offsets
                token = len(ids) * character // len(piece.text or " ")
            found[token + len(self.opening) * is_opened if character else 0] = hashes
        return sorted(found.items())

    def _enclose(self, ids: list[int], piece: Text) -> list[int]:
        if piece.starts and ids[: len(self.opening)] != self.opening:
            ids = self.opening + ids
        if piece.ends and ids[-1:] != self._closing[-1:]:
            ids = ids + self._closing
        return ids

    def _add(
        self, result: EncodedRecord, record: Record, ids: list[int], trained: np.ndarray | None
    ) -> None:
        """Add the tokens to `result`. A long example is cut or dropped, and tagged as such."""
        tokens = self.checked(ids)
        if isinstance(record, Text) and self.joins_text:
            result.tags.add("running text")
            if record.starts and self._options.separate_documents:
                tokens[0] |= STARTS_EXAMPLE | UNTRAINED
            result.examples.append(tokens)
            return
        if trained is not None and not self._options.train_on_prompts:
            tokens[~trained] |= UNTRAINED
        if self._options.drop_long_examples and len(tokens) > self.max_length:
            result.tags.add("too long")
            return
        tokens = tokens[: self.max_length]
        if (tokens[1:] & UNTRAINED).all():
            result.tags.add("cut" if result.examples else "dropped")  # a chat may have several
            return
        if isinstance(record, Text) and self._own_closing:
            # Keep the end token, as this tokenizer's own truncation did in the paper's runs.
            tokens[-1] = self._own_closing[-1]
        if len(tokens) < len(ids):
            result.tags.add("cut")
        if isinstance(record, Chat):
            result.tags.add("chats")
            if len(record.responses) > 1:
                result.tags.add("several responses")
        result.examples.append(tokens)


def _within(spans: list[Span], encoding: Any) -> np.ndarray:
    """Return a mask of the tokens that lie inside the character ranges `spans`."""
    if encoding is None:
        raise UserError(
            "this tokenizer cannot locate the responses among its tokens. "
            "Use one with a tokenizer.json, or --train_on_prompts."
        )
    starts, ends = np.array(encoding.offsets).reshape(-1, 2).T.copy()
    trained = np.zeros(len(starts), bool)
    for start, end in spans:
        # Some tokenizers give a whitespace token an empty offset range, placed at its end.
        last = max(starts.searchsorted(end), ends.searchsorted(end, "right"))
        trained[ends.searchsorted(start, "right") : last] = True
    return trained


def record_batches(records: Iterable[Located]) -> Iterator[list[Located]]:
    batch = []
    size = 0
    for where, record in records:
        batch.append((where, record))
        if isinstance(record, Chat):
            size += sum(len(message["content"]) for message in record.messages)
        else:
            size += len(record.text if isinstance(record, Text) else record.ids)
        if size > _BATCH_CHARACTERS or len(batch) == _BATCH_RECORDS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def describe_counts(counts: Counter[str]) -> str:
    """Describe for the data summary how many records were cut, dropped and so on."""
    text = (
        f"of {counts['records']:,} records, {counts['cut']:,} cut at --max_length, "
        f"{counts['dropped']:,} dropped with nothing left to predict, {counts['empty']:,} empty"
    )
    for tag, meaning in _COUNTED_IF_ANY.items():
        if counts[tag]:
            text += f", {counts[tag]:,} {meaning}"
    if splits := sorted(tag.removeprefix("split:") for tag in counts if tag.startswith("split:")):
        text += f"; splits read: {', '.join(splits[:20])}"
    unused = sorted(tag.removeprefix("unused:") for tag in counts if tag.startswith("unused:"))
    if len(unused) > 20:
        unused[20:] = ["..."]
    if unused:
        text += f"; fields not used: {', '.join(unused)}"
    return text
