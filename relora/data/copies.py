"""Finding the copies of a record: the same text, or the same prompt with another answer.

Each record is hashed as it is tokenised, whatever its letter case or spacing. The cache keeps an
index of these hashes, with the place of each record in the rows.
"""

import hashlib
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from relora.data.records import Chat, Record, Text
from relora.data.rows import INDEX_ENTRY, SENTENCE_ENTRY, Part

NO_PROMPT = 0
_TELLING_CHARACTERS = 32  # a shorter prompt, such as "Hi", is shared by unrelated chats
_LONG_SENTENCE = re.compile(r"[^.\n]{60,}")
_ENTRIES_AT_ONCE = 2**20


class RecordHashes(NamedTuple):
    record: int
    prompt: int


def hash_record(record: Record) -> RecordHashes:
    prompt = ""
    if isinstance(record, Text):
        text = record.text
    elif isinstance(record, Chat):
        turns = record.messages
        text = " ".join(f"{turn['content']} {turn.get('tool_calls', '')}" for turn in turns)
        for turn in turns:
            if turn["role"] == "user" and len(prompt) < _TELLING_CHARACTERS:
                prompt += turn["content"].strip() + " "
    else:
        text = str(record.ids)
        if record.ids and record.trained.argmax() > 1:
            prompt = str(record.ids[: record.trained.argmax()])
    return RecordHashes(_hash_text(text), _hash_text(prompt) if prompt.strip() else NO_PROMPT)


def hash_sentences(text: str) -> list[int]:
    """They show that one text is an excerpt of another."""
    return [_hash_text(sentence) for sentence in _LONG_SENTENCE.findall(text)]


def index_of(parts: list[Part]) -> np.ndarray:
    """The index entries of the records in the parts' rows."""
    return np.concatenate([chunk for part in parts for chunk in _entries(part)])


def find_copies(parts: list[Part], originals: np.ndarray) -> list[np.ndarray]:
    """For each part, the index entries that repeat one of `originals`."""
    records = np.unique(originals["record"])
    prompts = np.setdiff1d(originals["prompt"], [NO_PROMPT])

    def matching(entries: np.ndarray, prompts: np.ndarray) -> np.ndarray:
        return entries[np.isin(entries["record"], records) | np.isin(entries["prompt"], prompts)]

    found = [np.concatenate([matching(e, prompts) for e in _entries(part)]) for part in parts]

    # A prompt that much of the data has, such as "Write a poem", does not tell records apart.
    distinct, uses = np.unique(np.concatenate(found)["prompt"], return_counts=True)
    total = sum(part.counts["records"] for part in parts)
    telling_prompts = np.setdiff1d(prompts, distinct[uses > max(2, total / 4)])
    return [matching(entries, telling_prompts) for entries in found]


def excerpt_share(evaluation: list[Part], training: list[Part]) -> float:
    """The share of the evaluation's long sentences that lie inside other training documents."""
    chunks = [chunk for part in evaluation for chunk in _read(part, "sentences", SENTENCE_ENTRY)]
    wanted = np.concatenate(chunks)
    if not len(wanted):
        return 0.0
    sentences = np.unique(wanted["sentence"])
    records = np.unique(wanted["record"])
    is_trained = np.zeros(len(sentences), bool)
    for part in training:
        for chunk in _read(part, "sentences", SENTENCE_ENTRY):
            is_trained |= np.isin(sentences, chunk["sentence"][~np.isin(chunk["record"], records)])
    return float(is_trained.mean())


def _hash_text(text: str) -> int:
    words = unicodedata.normalize("NFKC", text).casefold().split()
    digest = hashlib.blake2b(" ".join(words).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _entries(part: Part) -> Iterator[np.ndarray]:
    for chunk in _read(part, "index", INDEX_ENTRY):
        yield chunk[part.rows.includes(chunk)]


def _read(part: Part, name: str, entry: np.dtype) -> Iterator[np.ndarray]:
    """At least one chunk, which may be empty. Megatron's files have no index."""
    yield np.empty(0, entry)
    if part.folder:
        with (part.folder / name).open("rb") as file:
            while len(chunk := np.fromfile(file, entry, _ENTRIES_AT_ONCE)):
                yield chunk
