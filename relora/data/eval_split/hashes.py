"""Hashes of a record's content, ignoring case and spacing. They decide the eval set.

Checkpoints store these hashes, so a change to them needs a migration.
"""

import hashlib
import json
import re
import unicodedata
import zlib
from typing import NamedTuple

from relora.data.records.parse import Chat, Record, Text

NO_GROUP = 0
_LONG_SENTENCE = re.compile(r"[^.\n]{60,}")
_SENTENCE = re.compile(r"[^.。\n]{1,400}[.。\s]*")
# Passage lengths, in characters other than whitespace.
_MIN_PASSAGE, _USUAL_PASSAGE, _MAX_PASSAGE = 300, 700, 2000


class Hashes(NamedTuple):
    record: int  # of the whole record; in running text, of one passage
    group: int  # of all but the responses; in running text, of the passage's document
    # Checkpoint formats 1 to 3 found copies by these two. Such runs still do: see by_position.py.
    old_record: int
    old_prompt: int


def hash_record(record: Record) -> Hashes:
    if isinstance(record, Text):
        whole = hash_text(record.text)
        return Hashes(whole, NO_GROUP, whole, NO_GROUP)
    if isinstance(record, Chat):
        return _hash_chat(record)
    whole = hash_text(str(record.ids))
    if not record.ids or record.trained.argmax() <= 1:
        return Hashes(whole, NO_GROUP, whole, NO_GROUP)
    context = [token for token, used in zip(record.ids, record.trained, strict=True) if not used]
    first_prompt = record.ids[: record.trained.argmax()]
    return Hashes(whole, hash_text(str(context)), whole, hash_text(str(first_prompt)))


def hash_passages(text: str, document: Hashes) -> list[tuple[int, Hashes]]:
    """Cut a document into passages, and return each one's first character and hashes.

    A sentence's own content decides whether it ends a passage, so an edit moves only nearby cuts.
    """
    starts, size = [0], 0
    for sentence in _SENTENCE.finditer(text):
        letters = "".join(sentence[0].casefold().split())
        size += len(letters)
        is_cut = zlib.crc32(letters.encode()) % (_USUAL_PASSAGE - _MIN_PASSAGE) < len(letters)
        is_due = size >= _MAX_PASSAGE or (size >= _MIN_PASSAGE and is_cut)
        if is_due and len(text) - sentence.end() >= _MIN_PASSAGE:
            starts.append(sentence.end())
            size = 0
    return [
        (start, document._replace(record=hash_text(text[start:end]), group=document.record))
        for start, end in zip(starts, [*starts[1:], len(text)], strict=True)
    ]


def hash_sentences(text: str) -> list[int]:
    """Hash the long sentences, which reveal whether one text is an excerpt of another."""
    return [hash_text(sentence) for sentence in _LONG_SENTENCE.findall(text)]


def hash_text(text: str) -> int:
    words = unicodedata.normalize("NFKC", text).casefold().split()
    digest = hashlib.blake2b(" ".join(words).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _hash_chat(chat: Chat) -> Hashes:
    turns = [f"{turn['content']} {turn.get('tool_calls', '')}" for turn in chat.messages]
    is_response = set(chat.responses).__contains__
    context = [turn for number, turn in enumerate(turns) if not is_response(number)]
    tools = json.dumps(chat.tools, sort_keys=True, default=str)
    first_prompt = ""
    for turn in chat.messages:
        if turn["role"] == "user" and len(first_prompt) < 32:
            first_prompt += turn["content"].strip() + " "
    has_prompt = bool(first_prompt.strip())
    return Hashes(
        hash_text(" | ".join([tools, *turns])),
        hash_text(" | ".join([tools, *context])) if has_prompt else NO_GROUP,
        hash_text(" ".join(turns)),
        hash_text(first_prompt) if has_prompt else NO_GROUP,
    )
