"""Rendering a conversation, and finding the responses in the result."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby, takewhile
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from relora.data import sentinels
from relora.data.control_tokens import ControlTokens, any_of
from relora.data.records import Chat
from relora.data.sentinels import SENTINEL, Piece, Sentinel, sentinel_text
from relora.data.templates import BUILT_IN, TRY_ANOTHER, Template
from relora.util.errors import UserError

Span = tuple[int, int]
_QUESTION = {"role": "user", "content": sentinel_text(9_999_998)}
_REPLY = {"role": "assistant", "content": sentinel_text(9_999_999)}
# What a template looks for in a message's text, as in `'</think>' in content`.
_LOOKED_FOR = re.compile(
    r"""(?:split|startswith|endswith|replace)\((["'])(.+?)\1|(["'])([^"']+)\3 (?:not )?in """
)
_UNFINISHED_TAG = re.compile(r"[<\[][^\s<>\[\]]*$")
WRITTEN_IN_MESSAGES = re.compile("think|tool_call|tool_response", re.IGNORECASE)


class _Response(NamedTuple):
    turn: int
    sentinels: list[Sentinel]
    before: Sentinel | None  # the last one of the turn before
    limit: int  # where the next turn's text begins


class ChatFormat:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        chosen: str | None,
        opening: list[int],
        stop_ids: Iterable[int] = (),
    ) -> None:
        """`opening` is what the tokenizer puts before every text. The template gains it."""
        self._tokenizer = tokenizer
        self.template: str = _with_opening(template_text(tokenizer, chosen), tokenizer, opening)
        self.has_own = bool(_own_template(tokenizer))
        self.replaces_own = self.template != _own_template(tokenizer)
        self._template = Template(tokenizer, self.template)
        stops = tokenizer.convert_ids_to_tokens([i for i in stop_ids if 0 <= i < len(tokenizer)])
        self.stop_tokens = sorted({*stops, tokenizer.eos_token} & {*tokenizer.get_added_vocab()})

    def render(self, chat: Chat) -> list[tuple[str, list[Span]]]:
        """Each example's text, and the span of each response in it, with its end token.

        Many templates keep only the last reasoning. An earlier response is then trained in an
        example of its own, which ends with it, as a model sees the chat when it writes that one.
        """
        messages = [dict(message) for message in chat.messages]
        for index in chat.responses:  # the template adds the end token
            content = messages[index]["content"]
            messages[index]["content"] = content.removesuffix(self._tokenizer.eos_token)
        messages, tools = self.control_tokens.with_aliases([messages, chat.tools])
        chat = self._template.fit(replace(chat, messages=messages, tools=tools))
        examples = []
        while True:
            text = self._template.apply(chat.messages, chat.tools)
            probe, pieces = sentinels.add_sentinels(chat, self.template)
            with_sentinels = self._template.apply(probe.messages, probe.tools)
            found = sentinels.find_sentinels(with_sentinels, text, pieces)
            shortened = _shortened_responses(chat, sentinels.lost_pieces(pieces, found))
            probe.responses = sorted(set(chat.responses) - set(shortened))
            if probe.responses:
                examples.append(self._example(text, found, probe))
            if not shortened:
                return examples[::-1]
            chat = replace(chat, messages=chat.messages[: shortened[-1] + 1], responses=shortened)

    @cached_property
    def end_token(self) -> str:
        """The token with which a model must learn to end a response."""
        closing = self._closing
        found = any_of(self.stop_tokens).search(closing) or self._added_token.search(closing)
        return found[0] if found else self._tokenizer.eos_token

    @cached_property
    def control_tokens(self) -> ControlTokens:
        """Those that frame the turns, and the special ones that the template does not know."""
        frames = ""
        for first in ([], [{"role": "system", "content": "?"}]):
            for last in (_QUESTION, {"role": "tool", "content": "?"}):
                with suppress(UserError):
                    frames += self._template.apply([*first, _QUESTION, _REPLY, last], [])
        looked_for = " ".join(match[2] or match[4] for match in _LOOKED_FOR.finditer(self.template))
        tokens = {*self.stop_tokens, self.end_token}
        for added in self._tokenizer.added_tokens_decoder.values():
            token = added.content
            if token in looked_for or WRITTEN_IN_MESSAGES.search(token):
                continue
            is_frame = token in frames and (added.special or token[0] in "<[")
            if is_frame or (added.special and token not in self.template):
                tokens.add(token)
        return ControlTokens(self._tokenizer, [token for token in tokens if len(token.strip()) > 1])

    def _example(self, text: str, found: list[Sentinel], probe: Chat) -> tuple[str, list[Span]]:
        """`probe` is the chat with sentinels."""
        # Finding a header renders all earlier turns, so it is done once for each kind of gap.
        header_lengths: dict[str, int] = {}
        spans = []
        end = 0
        for response in _responses(found, probe, len(text)):
            gap_start = response.before.position if response.before else 0
            gap = text[gap_start : response.sentinels[0].position]
            if gap not in header_lengths:
                header_lengths[gap] = self._header_length(response, gap, probe)
            start = max(gap_start + header_lengths[gap], end)
            end = self._end(response, text, probe)
            for sentinel in response.sentinels:
                if not sentinel.piece.is_trained:
                    if sentinel.number % 2 == 0 and start < sentinel.position:
                        spans.append((start, sentinel.position))
                    start = sentinel.position
            spans.append((start, end))
        # Without an end token the model would never learn to stop.
        eos = self._tokenizer.eos_token
        has_end = self._added_token.search(self._closing)
        if not has_end and not text[:end].endswith((eos, *self.stop_tokens)):
            text = text[:end] + eos
            spans[-1] = start, len(text)
        return text, spans

    def _header_length(self, response: _Response, gap: str, probe: Chat) -> int:
        """How much of the gap before a response is prompt, after which a model begins to write."""
        earlier = probe.messages[: response.turn]
        trials = [([*earlier, _REPLY], False)]
        if earlier and "add_generation_prompt" in self.template:
            trials.insert(0, (earlier, True))
        shared = ""
        for messages, prompting in trials:
            with suppress(UserError):  # a template may refuse a conversation that ends here
                prompt = self._template.apply(messages, probe.tools, prompting)
                header = _after(prompt.partition(_REPLY["content"])[0], response.before)
                if header is not None and gap.startswith(header):
                    return len(header)
                shared = shared or _shared_start(gap, header)
        # The header is written differently here: take what agrees, without cutting a tag in two.
        return len(_UNFINISHED_TAG.sub("", shared)) if shared else len(gap)

    def _end(self, response: _Response, text: str, probe: Chat) -> int:
        """After the token that stops generation, or else after what closes a turn."""
        last = response.sentinels[-1]
        for ending in (self._stop, self._end_of_turn):
            if found := ending.search(text, last.position, response.limit):
                return found.end()
        if last.piece.call is None:
            found = self._added_token.match(text, last.position, response.limit)
            return found.end() if found else last.position
        closing = ""
        with suppress(UserError):  # a call ends where the template ends it, if nothing follows
            alone = self._template.apply(probe.messages[: response.turn + 1], probe.tools)
            closing = _shared_start(text[last.position : response.limit], _after(alone, last))
        return last.position + len(closing.rstrip())

    @cached_property
    def _closing(self) -> str:
        """What the template writes after a last response."""
        return self._template.apply([_QUESTION, _REPLY], []).rpartition(_REPLY["content"])[2]

    @cached_property
    def _stop(self) -> re.Pattern[str]:
        return any_of([*self.stop_tokens, self.end_token])

    @cached_property
    def _added_token(self) -> re.Pattern[str]:
        return any_of(filter(str.strip, self._tokenizer.get_added_vocab()))

    @cached_property
    def _end_of_turn(self) -> re.Pattern[str]:
        token = self._added_token.match(self._closing.lstrip())
        return any_of([token[0]] if token else self._closing.split()[:1])


def template_text(tokenizer: PreTrainedTokenizerBase, chosen: str | None) -> str:
    name = chosen or _own_template(tokenizer) or "plain"
    return BUILT_IN.get(name, name)


def _own_template(tokenizer: PreTrainedTokenizerBase) -> str | None:
    own = tokenizer.chat_template
    return own.get("default") if isinstance(own, dict) else own


def _with_opening(template: str, tokenizer: PreTrainedTokenizerBase, opening: list[int]) -> str:
    text = "".join(tokenizer.convert_ids_to_tokens(opening))
    try:
        rendered = Template(tokenizer, template).apply([_QUESTION, _REPLY], []) if text else ""
    except UserError:  # which a chat will raise again, and plain text does not need the template
        return template
    if text in rendered.partition(_QUESTION["content"])[0]:
        return template
    return "{{ " + ("bos_token" if text == tokenizer.bos_token else repr(text)) + " }}" + template


def _shortened_responses(chat: Chat, lost: list[Piece]) -> list[int]:
    """Those that have lost text because later turns follow. Any other loss is an error."""
    responses = set(chat.responses)
    shortened = set()
    for piece in lost:
        role = chat.messages[piece.turn]["role"]
        if piece.turn in responses and piece.turn < len(chat.messages) - 1:
            shortened.add(piece.turn)
        elif piece.turn in responses or role != "assistant":
            what = "text or reasoning" if piece.call is None else "a call"
            raise UserError(
                f"the chat template leaves out {what} of a turn of the {role}. {TRY_ANOTHER}"
            )
    return sorted(shortened)


def _responses(found: list[Sentinel], chat: Chat, length: int) -> list[_Response]:
    seen = set()
    own = []
    for sentinel in found:  # a call's name may come again with its result
        if sentinel.number not in seen or chat.messages[sentinel.piece.turn]["role"] != "assistant":
            own.append(sentinel)
        seen.add(sentinel.number)
    turns = [list(run) for _, run in groupby(own, key=lambda sentinel: sentinel.piece.turn)]
    trained = set(chat.responses)
    responses = []
    for index, run in enumerate(turns):
        if run[0].piece.turn in trained:
            before = turns[index - 1][-1] if index else None
            limit = turns[index + 1][0].position if index + 1 < len(turns) else length
            responses.append(_Response(run[0].piece.turn, run, before, limit))
    return responses


def _after(rendered: str, sentinel: Sentinel | None) -> str | None:
    """What follows the sentinel, or everything if none is given. None if it is not there."""
    if sentinel:
        _, is_there, rendered = rendered.partition(sentinel_text(sentinel.number))
        if not is_there:
            return None
    return SENTINEL.sub("", rendered)


def _shared_start(text: str, other: str | None) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(text, other or "", strict=False))
    return text[: len(list(pairs))]
