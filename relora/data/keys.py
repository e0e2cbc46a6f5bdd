"""Hashes by which copies of a record are found, whatever their letter case or spacing."""

import hashlib
import re
import unicodedata
from typing import NamedTuple

from relora.data.records import Chat, Record, Text

NO_PROMPT = 0
_TELLING_CHARACTERS = 32  # a shorter opening, such as "Hi", is shared by unrelated chats
_LONG_SENTENCE = re.compile(r"[^.\n]{60,}")


class Keys(NamedTuple):
    record: int
    prompt: int = NO_PROMPT


def keys_of(record: Record) -> Keys:
    if isinstance(record, Text):
        return Keys(_text_key(record.text))
    if isinstance(record, Chat):
        turns = [f"{turn['content']} {turn.get('tool_calls', '')}" for turn in record.messages]
        return Keys(_text_key(" ".join(turns)), _text_key(_opening_prompt(record)))
    prompt = record.ids[: record.trained.argmax()] if record.ids else []
    prompt_key = _text_key(str(prompt)) if len(prompt) > 1 else NO_PROMPT
    return Keys(_text_key(str(record.ids)), prompt_key)


def sentence_keys(text: str) -> list[int]:
    """They show that one text is an excerpt of another."""
    return [_text_key(sentence) for sentence in _LONG_SENTENCE.findall(text)]


def _opening_prompt(chat: Chat) -> str:
    prompt = ""
    for turn in chat.messages:
        if turn["role"] == "user" and len(prompt) < _TELLING_CHARACTERS:
            prompt += turn["content"].strip() + " "
    return prompt


def _text_key(text: str) -> int:
    words = unicodedata.normalize("NFKC", text).casefold().split()
    digest = hashlib.blake2b(" ".join(words).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
