"""Records into tokens, each marked as trained or not."""

import copy
import json
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from relora.data.cache import digest
from relora.data.chat import ChatFormat, Span
from relora.data.journal import Encoded, Journal, Position
from relora.data.keys import Keys, keys_of, sentence_keys
from relora.data.located_records import Located, located
from relora.data.options import DataOptions
from relora.data.parallel import parallel_map
from relora.data.records import Chat, Record, Text, Tokens
from relora.data.rows import UNTRAINED
from relora.util.errors import UserError

USUAL_LENGTH = 1024  # of a row of running text or packed examples, with no --max_length
_NO_LIMIT = 10**8
_BATCH_CHARACTERS = 2**18
_BATCH_RECORDS = 1024


@dataclass
class _Result:
    """What has become of one record."""

    keys: Keys
    tags: Counter[str]  # what the summary counts it as
    examples: list[np.ndarray] = field(default_factory=list)
    sentences: list[int] = field(default_factory=list)


class Encoder:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: DataOptions,
        vocab_size: int,
        stop_ids: Iterable[int] = (),
        positions: int | None = None,
    ):
        self._tokenizer, self._options, self.vocab_size = tokenizer, options, vocab_size
        self.max_length = options.max_length or positions or _NO_LIMIT
        self.row_length = options.max_length or min(self.max_length, USUAL_LENGTH)
        # Find what the tokenizer puts around a text, to put it around a document only once.
        bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
        start = whole.index(bare[0]) if bare else 0
        self.opening, self._own_closing = whole[:start], whole[start + len(bare) :]
        self._closing = self._own_closing or [tokenizer.eos_token_id]
        if len(self.opening) >= self.row_length:
            raise UserError("the tokens that open every text fill --max_length. Raise it.")
        self.chat = ChatFormat(tokenizer, options.read_chat_template(), self.opening, stop_ids)

    @cached_property
    def identity(self) -> str:
        """Changes when the tokens would, and not when the tokenizer is saved and loaded."""
        tokenizer, options = self._tokenizer, self._options
        rules: Any = [type(tokenizer).__name__, tokenizer.get_vocab()]
        if tokenizer.is_fast:
            saved = json.loads(tokenizer.backend_tokenizer.to_str())
            rules = [
                saved[part] for part in ("added_tokens", "normalizer", "pre_tokenizer", "model")
            ]
        specials = [self.opening, self._own_closing, tokenizer.bos_token, tokenizer.eos_token]
        lengths = [self.max_length, self.row_length, options.drop_long_examples]
        layout = [options.packing, options.train_on_prompts, self.vocab_size]
        return digest([rules, specials, self.chat.template, self.chat.stop_tokens, lengths, layout])

    def encode(
        self, records: Iterable[Located], journal: Journal
    ) -> Iterator[tuple[Encoded, list[int]]]:
        """Yield each example or piece of running text, with the keys of its sentences."""
        positions: deque[Position] = deque()  # reading is some batches ahead

        def batches() -> Iterator[list[Located]]:
            for batch in _batches(records):
                positions.append(copy.deepcopy(journal.position))
                yield batch

        for results in parallel_map(self._encode_batch, batches()):
            for result in results:
                journal.counts.update(result.tags)
                is_running_text = "running text" in result.tags
                for tokens in result.examples:
                    journal.encoded += 1
                    encoded = Encoded(tokens, *result.keys, journal.encoded, is_running_text)
                    yield encoded, result.sentences
            journal.save_if_due(positions.popleft())

    def _encode_batch(self, batch: list[Located]) -> list[_Result]:
        results, texts, pending = [], [], []
        for where, record in batch:
            result = _Result(keys_of(record), Counter(record.notes))
            results.append(result)
            if not isinstance(record, Text) or record.starts:
                result.tags["records"] = 1
            with located(where):
                rendered = self._render(record)
                if isinstance(record, Tokens) and record.ids:
                    self._add(result, record, record.ids, record.trained)
                elif not rendered and "marked" not in record.notes:
                    result.tags["empty"] = 1
            for text, spans in rendered:
                texts.append(text)
                pending.append((where, record, result, spans))

        # One call for the whole batch, which the tokenizer spreads over its threads.
        encoded = self._tokenizer(
            texts or [""], add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        for index, (where, record, result, spans) in enumerate(pending):
            ids, text = encoded["input_ids"][index], texts[index]
            with located(where):
                if isinstance(record, Text):
                    result.sentences = sentence_keys(text)
                    self._add(result, record, self._enclose(ids, record), None)
                    continue
                encoding = encoded.encodings[index] if encoded.encodings else None
                if self.chat.control_tokens.has_aliases(text):
                    encoding = self.chat.control_tokens.encode(text)
                    ids = encoding.ids
                trained = None if self._options.train_on_prompts else _within(spans, encoding)
                self._add(result, record, ids, trained)
        return results

    def _render(self, record: Record) -> list[tuple[str, list[Span]]]:
        if isinstance(record, Chat) and record.responses:
            return self.chat.render(record)
        if not isinstance(record, Text):
            return []
        is_blank = record.starts and record.ends and not record.text.strip()
        return [] if is_blank else [(record.text, [])]

    def _enclose(self, ids: list[int], piece: Text) -> list[int]:
        if piece.starts and ids[: len(self.opening)] != self.opening:
            ids = self.opening + ids
        return ids + self._closing if piece.ends and ids[-1:] != self._closing[-1:] else ids

    def _add(
        self, result: _Result, record: Record, ids: list[int], trained: np.ndarray | None
    ) -> None:
        """Add the tokens to `result` as far as they fit in a row, and count what does not."""
        tokens = np.array(ids, np.int64)
        if len(outside := tokens[(tokens < 0) | (tokens >= self.vocab_size)]):
            raise UserError(
                f"the token {outside[0]} is outside the model's vocabulary of "
                f"{self.vocab_size}. Use the model's own tokenizer."
            )
        tokens = tokens.astype(np.uint32)
        if isinstance(record, Text) and self._options.packing is not False:
            result.tags["running text"] = 1
            result.examples.append(tokens)
            return
        if trained is not None and not self._options.train_on_prompts:
            tokens[~trained] |= UNTRAINED
        if self._options.drop_long_examples and len(tokens) > self.max_length:
            result.tags["too long"] = 1
            return
        tokens = tokens[: self.max_length]
        if (tokens[1:] & UNTRAINED).all():
            result.tags["dropped"] = 1
            return
        if isinstance(record, Text) and self._own_closing:
            # As such a tokenizer's own truncation does, which the paper's runs used.
            tokens[-1] = self._own_closing[-1]
        if len(tokens) < len(ids):
            result.tags["cut"] = 1
        if isinstance(record, Chat):
            result.tags["chats"] = 1
        result.examples.append(tokens)


def _within(spans: list[Span], encoding: Any) -> np.ndarray:
    """Which tokens lie in the spans of characters."""
    if encoding is None:
        raise UserError(
            "this tokenizer cannot locate the responses among its tokens. "
            "Use one with a tokenizer.json, or --train_on_prompts."
        )
    starts, ends = np.array(encoding.offsets).reshape(-1, 2).T.copy()
    trained = np.zeros(len(starts), bool)
    for start, end in spans:
        # Some tokenizers give a token of spaces no width, at its end.
        last = max(starts.searchsorted(end), ends.searchsorted(end, "right"))
        trained[ends.searchsorted(start, "right") : last] = True
    return trained


def _batches(records: Iterable[Located]) -> Iterator[list[Located]]:
    batch, size = [], 0
    for where, record in records:
        batch.append((where, record))
        if isinstance(record, Chat):
            size += sum(len(message["content"]) for message in record.messages)
        else:
            size += len(record.text if isinstance(record, Text) else record.ids)
        if size > _BATCH_CHARACTERS or len(batch) == _BATCH_RECORDS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
