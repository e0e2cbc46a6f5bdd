"""Records into tokens, each marked as trained or not."""

import copy
import json
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from relora.data.cache import digest
from relora.data.chat import ChatFormat, Rendered
from relora.data.journal import Journal, Position
from relora.data.located_records import Located, located
from relora.data.options import DataOptions
from relora.data.parallel import parallel_map
from relora.data.records import Chat, Record, Text, Tokens
from relora.data.rows import UNTRAINED
from relora.errors import UserError

_BATCH_CHARACTERS = 2**18
_BATCH_RECORDS = 1024


class Encoder:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        options: DataOptions,
        vocab_size: int,
        stop_ids: Iterable[int] = (),
    ):
        assert options.max_length is not None
        self._tokenizer, self._options, self.vocab_size = tokenizer, options, vocab_size
        self.max_length = options.max_length
        # Find what the tokenizer puts around a text, to put it around a document only once.
        bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
        start = whole.index(bare[0]) if bare else 0
        self._opening, self._own_closing = whole[:start], whole[start + len(bare) :]
        eos = tokenizer.eos_token_id
        self._closing = self._own_closing or ([] if eos is None else [eos])
        adds_bos = self._opening == [tokenizer.bos_token_id]
        self.chat = ChatFormat(tokenizer, options.read_chat_template(), adds_bos, stop_ids)

    def identity(self) -> str:
        """Changes when the tokens would, and not when the tokenizer is saved and loaded."""
        tokenizer, options = self._tokenizer, self._options
        rules: Any = [type(tokenizer).__name__, tokenizer.get_vocab()]
        if tokenizer.is_fast:
            saved = json.loads(tokenizer.backend_tokenizer.to_str())
            rules = [
                saved[part] for part in ("added_tokens", "normalizer", "pre_tokenizer", "model")
            ]
        specials = [self._opening, self._own_closing, tokenizer.bos_token, tokenizer.eos_token]
        layout: list = [self.max_length, options.packing, options.train_on_prompts, self.vocab_size]
        layout += ["drop"] * options.drop_long_examples
        return digest([rules, specials, self.chat.template, layout])

    def encode(
        self, records: Iterable[Located], counts: Counter[str], journal: Journal | None = None
    ) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield each record's tokens, and whether they are running text to be cut anywhere."""
        positions: deque[Position] = deque()  # reading is some batches ahead

        def batches() -> Iterator[list[Located]]:
            for batch in _batches(records):
                positions.append(copy.deepcopy(journal.position) if journal else Position())
                yield batch

        for batch in parallel_map(self._encode_batch, batches()):
            for tokens, tags in batch:
                counts.update(tags)
                if tokens is not None:
                    yield tokens, "running text" in tags
            position = positions.popleft()
            if journal:
                journal.save_if_due(position)

    def _encode_batch(self, batch: list[Located]) -> list[tuple[np.ndarray | None, Counter[str]]]:
        rendered = []
        for where, record in batch:
            with located(where):
                rendered.append(self._render(record))
        texts = [part.text for part in rendered]
        encoded = self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        results = []
        for index, (where, record) in enumerate(batch):
            ids, trained = encoded["input_ids"][index], None
            with located(where):
                if isinstance(record, Tokens):
                    ids, trained = record.ids, record.trained
                elif ids and isinstance(record, Text):
                    ids = self._enclose(ids, record)
                elif ids and not self._options.train_on_prompts:
                    trained = self._within(rendered[index].spans, encoded.encodings, index)
                tokens, tags = self._fit(record, ids, trained)
            counts = Counter([*tags, *record.notes])
            if lost := rendered[index].lost:
                counts.update({"shortened": 1, "lost characters": lost})
            results.append((tokens, counts))
        return results

    def _render(self, record: Record) -> Rendered:
        if isinstance(record, Chat) and record.responses:
            return self.chat.lay_out(record)
        if isinstance(record, Text) and (
            record.text.strip() or not (record.starts and record.ends)
        ):
            return Rendered(record.text, iter([]), 0)
        return Rendered("", iter([]), 0)

    def _enclose(self, ids: list[int], piece: Text) -> list[int]:
        if piece.starts and ids[: len(self._opening)] != self._opening:
            ids = self._opening + ids
        return ids + self._closing if piece.ends and ids[-1:] != self._closing[-1:] else ids

    def _fit(
        self, record: Record, ids: list[int], trained: np.ndarray | None
    ) -> tuple[np.ndarray | None, list[str]]:
        """The tokens to store, if any, and what to count this record as."""
        tags = [] if isinstance(record, Text) and not record.starts else ["records"]
        if not ids:
            return None, tags + ["empty"] * ("marked" not in record.notes)
        tokens = np.array(ids)
        if len(outside := tokens[(tokens < 0) | (tokens >= self.vocab_size)]):
            raise UserError(
                f"the token {outside[0]} is outside the model's vocabulary of "
                f"{self.vocab_size}. Use the model's own tokenizer."
            )
        tokens = tokens.astype(np.uint32)
        if isinstance(record, Text) and self._options.packing is not False:
            return tokens, [*tags, "running text"]
        if trained is not None and not self._options.train_on_prompts:
            tokens[~trained] |= UNTRAINED
        if self._options.drop_long_examples and len(tokens) > self.max_length:
            return None, [*tags, "too long"]
        tokens = tokens[: self.max_length]
        if (tokens[1:] & UNTRAINED).all():
            return None, [*tags, "dropped"]
        if isinstance(record, Text) and self._own_closing:
            # As such a tokenizer's own truncation does, which the paper's runs used.
            tokens[-1] = self._own_closing[-1]
        return tokens, tags + ["cut"] * (len(tokens) < len(ids)) + ["chats"] * isinstance(
            record, Chat
        )

    def _within(self, spans: Iterable[tuple[int, int]], encodings: Any, index: int) -> np.ndarray:
        if not encodings:
            raise UserError(
                "this tokenizer cannot locate the responses among its tokens. "
                "Use one with a tokenizer.json, or --train_on_prompts."
            )
        starts, ends = np.array(encodings[index].offsets).T
        trained = np.zeros(len(starts), bool)
        for start, end in spans:
            # Some tokenizers give a token of spaces no width, at its end.
            trained |= (ends > start) & ((starts < end) | (ends == end))
            if end > ends[: self.max_length][-1]:
                break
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
