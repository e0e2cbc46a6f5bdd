"""Tokenising a control token as plain text when it appears inside a message.

A tokenizer cannot tell the template's `</s>` from one that a user typed. So the typed one is
replaced by an alias while the template runs. Afterwards the two spellings are swapped, and the text
goes to a copy of the tokenizer that knows the control tokens only by their aliases.
"""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import Encoding, Tokenizer
from transformers import PreTrainedTokenizerBase

from relora.util.errors import UserError

_RARE_CHARACTER = "\u2e2d"


class ControlTokens:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, tokens: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        # An alias has its token's length, so that character offsets stay valid.
        self._aliases = {token: _RARE_CHARACTER + token[1:] for token in tokens}
        self._swapped = self._aliases | {alias: token for token, alias in self._aliases.items()}
        self._token = any_of(self._aliases)
        self._either = any_of(self._swapped)

    def with_aliases(self, value: Any) -> Any:
        """Return the messages or tools with every control token replaced by its alias."""
        if isinstance(value, list):
            return [self.with_aliases(item) for item in value]
        if isinstance(value, dict):
            return {self.with_aliases(key): self.with_aliases(item) for key, item in value.items()}
        if isinstance(value, str):
            return self._token.sub(lambda match: self._aliases[match[0]], value)
        return value

    def has_aliases(self, text: str) -> bool:
        return _RARE_CHARACTER in text

    def encode(self, text: str) -> Encoding:
        swapped = self._either.sub(lambda match: self._swapped[match[0]], text)
        return self._renamed_tokenizer.encode(swapped, add_special_tokens=False)

    @cached_property
    def _renamed_tokenizer(self) -> Tokenizer:
        if not self._tokenizer.is_fast:
            raise UserError(
                "a message contains a control token, which this tokenizer cannot read as text. "
                "Use one with a tokenizer.json."
            )
        saved = json.loads(self._tokenizer.backend_tokenizer.to_str())
        model = saved["model"]
        aliases = self._aliases
        for token in saved["added_tokens"]:
            token["content"] = aliases.get(token["content"], token["content"])
        if model["type"] == "Unigram":
            model["vocab"] = [[aliases.get(token, token), score] for token, score in model["vocab"]]
        else:
            model["vocab"] = {aliases.get(token, token): n for token, n in model["vocab"].items()}
            model["unk_token"] = aliases.get(model["unk_token"], model["unk_token"])
        if "merges" in model:
            model["merges"] = [
                pair for pair in model["merges"] if not aliases.keys() & {*pair, "".join(pair)}
            ]
        return Tokenizer.from_str(json.dumps(saved | {"truncation": None, "padding": None}))


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of the tokens, longest first, or nothing if empty."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
