"""Turning a conversation into training sequences: a generation prompt, then the response.

Usually the rendered conversation starts with the prompt of each of its responses, so one sequence
trains them all. But many templates render a response differently once later turns follow, for
example without its reasoning. Such a response gets a sequence of its own, which ends with it.
"""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, groupby, takewhile
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from relora.data.chat import sentinels
from relora.data.chat.control_tokens import any_of
from relora.data.chat.sentinels import SENTINEL, Piece, Sentinel, sentinel_text
from relora.data.chat.templates import TRY_ANOTHER, Template
from relora.data.records.parse import Chat
from relora.data.records.turns import has_reasoning
from relora.util.errors import UserError

Span = tuple[int, int]
QUESTION = {"role": "user", "content": sentinel_text(9_999_998)}
REPLY = {"role": "assistant", "content": sentinel_text(9_999_999)}
_UNFINISHED_TAG = re.compile(r"[<\[][^\s<>\[\]]*$")


class Sequence(NamedTuple):
    text: str
    spans: list[Span]  # what is trained: each response with its end token
    thinking: bool | None = None  # whether thinking is on; None if the template has no switch


class _Response(NamedTuple):
    turn: int
    sentinels: list[Sentinel]
    before: Sentinel | None  # the last sentinel of the previous turn
    limit: int  # where the next turn's text begins

    @property
    def position(self) -> int:
        return self.sentinels[0].position

    def gap(self, text: str) -> str:
        """What the template writes between the turn before and this response's text."""
        return text[self.before.position if self.before else 0 : self.position]

    def moved_to(self, position: int) -> "_Response":
        shift = position - self.position
        moved = [mark._replace(position=mark.position + shift) for mark in self.sentinels]
        return self._replace(sentinels=moved, limit=self.limit + shift)


class SequenceBuilder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, template: Template, stop_tokens: list[str]
    ):
        self._tokenizer = tokenizer
        self._stop_tokens = stop_tokens
        self.template = template

    def build(self, chat: Chat, train_on_prompts: bool) -> list[Sequence]:
        chat = self.template.fit(chat)
        # At inference, thinking is on or off for a whole round: a user turn and all replies to it.
        rounds = list(accumulate(message["role"] == "user" for message in chat.messages))
        reasoning_rounds = {rounds[n] for n in chat.responses if has_reasoning(chat.messages[n])}
        modes = [self.template.thinking_mode(chat, n in reasoning_rounds) for n in rounds]
        sequences = []
        while True:
            sequence, left = self._longest(chat, rounds, modes, train_on_prompts)
            if sequence.spans:
                sequences.append(sequence)
            if not left:
                return sequences[::-1]
            chat = replace(chat, messages=chat.messages[: left[-1] + 1], responses=left)

    @cached_property
    def end_token(self) -> str:
        """The token with which a model must learn to end a response."""
        closing = self._closing
        found = any_of(self._stop_tokens).search(closing) or self._added_token.search(closing)
        return found[0] if found else self._tokenizer.eos_token

    def _longest(
        self, chat: Chat, rounds: list[int], modes: list[bool | None], train_on_prompts: bool
    ) -> tuple[Sequence, list[int]]:
        """Return the whole chat's sequence, and the responses that need a shorter sequence."""
        last, final_turn = chat.responses[-1], len(chat.messages) - 1
        probe, pieces = sentinels.add_sentinels(chat, self.template.text)
        text = self._render(chat, modes[last])
        with_sentinels = self._render(probe, modes[last])
        found = sentinels.find_sentinels(with_sentinels, text, pieces)
        if lost := sentinels.lost_pieces(pieces, with_sentinels):
            # Some of Mistral's templates render the system turn only in a prompt.
            prompt = self._prompt(probe, last, modes[last])
            _refuse_lost_text(chat, sentinels.lost_pieces(pieces, with_sentinels + prompt))
        # A round's reasoning is in the prompts of that round, even if later prompts drop it.
        shortened = {rounds[piece.turn] for piece in lost if _is_reply(chat, piece.turn)}
        left = {turn for turn in chat.responses if rounds[turn] in shortened} - {final_turn}

        # Rendering a prompt processes all earlier turns, so do it once per kind of response.
        kinds: dict[tuple, tuple[str, str, bool]] = {}
        spans: list[Span] = []
        for response in _responses(found, chat, len(text)):
            turn = response.turn
            if turn in left:
                continue
            kind = response.gap(text), modes[turn], rounds[turn] == rounds[last], turn == final_turn
            if kind not in kinds:
                prompt, lead = self._prompt_and_lead(response, text, chat, probe, modes[turn])
                kinds[kind] = prompt, lead, prompt + lead == text[: response.position]
            prompt, lead, follows_its_prompt = kinds[kind]
            if not follows_its_prompt and turn == final_turn:
                text = prompt + lead + text[response.position :]
                response = response.moved_to(len(prompt + lead))
                if not train_on_prompts:
                    left, spans = set(chat.responses) - {turn}, []
            end = self._end(response, text, probe, modes[last])
            # gpt-oss writes the token that stops generation only after a last response.
            lacks_stop = self.end_token in self._closing and not self._stops(text, end)
            fits = follows_its_prompt and not lacks_stop
            # With --train_on_prompts, this sequence trains the response wherever it stands.
            if fits or turn == final_turn or train_on_prompts:
                start = max(response.position - len(lead), spans[-1][1] if spans else 0)
                spans += _trained_spans(response, start, end)
            else:
                left.add(turn)
        return self._with_end_token(Sequence(text, spans, modes[last])), sorted(left)

    def _render(self, chat: Chat, thinking: bool | None, prompting: bool = False) -> str:
        kwargs = self.template.switch_kwargs(thinking) | chat.template_kwargs
        return self.template.apply(chat.messages, chat.tools, prompting, kwargs)

    def _prompt(self, chat: Chat, turn: int, thinking: bool | None) -> str:
        """Return the generation prompt for `turn`, or "" if it is first or the template fails."""
        with suppress(UserError):
            return self._render(replace(chat, messages=chat.messages[:turn]), thinking, True)
        return ""

    def _prompt_and_lead(
        self, response: _Response, text: str, chat: Chat, probe: Chat, thinking: bool | None
    ) -> tuple[str, str]:
        """Return the prompt, and the lead: the tags that a model writes before its first text."""
        prompt, gap = self._prompt(chat, response.turn, thinking), response.gap(text)
        before = text[: response.position]
        lead = before[len(prompt) :] if before.startswith(prompt) else None
        opening, closing = self.template.reasoning_tags
        if prompt.rstrip().endswith(opening):
            if has_reasoning(chat.messages[response.turn]):
                return prompt, lead if lead and lead.isspace() else ""
            # Spaces on both sides of the prompt's end would merge into one token.
            closing = closing.lstrip() if prompt[-1].isspace() else closing
            return prompt, closing + self._own_lead(response, gap, probe, thinking)
        if lead is None:
            header = _after(self._prompt(probe, response.turn, thinking), response.before)
            if header is not None and gap.startswith(header):
                return prompt, gap[len(header) :]
            return prompt, self._own_lead(response, gap, probe, thinking)
        if prompt and "add_generation_prompt" in self.template.text:
            return prompt, lead
        # A role's header is not trained, but a lone space is, such as that after Mistral's [/INST].
        header = lead.removesuffix(self._own_lead(response, gap, probe, thinking))
        return (prompt, lead) if header.isspace() else (prompt + header, lead[len(header) :])

    def _own_lead(self, response: _Response, gap: str, probe: Chat, thinking: bool | None) -> str:
        """Return the end of `gap` that a plain text reply would not have, such as `<tool_call>`."""
        plain = replace(probe, messages=[*probe.messages[: response.turn], REPLY])
        header = None
        with suppress(UserError):  # a template may refuse a conversation that ends here
            rendered = self._render(plain, thinking)
            header = _after(rendered.partition(REPLY["content"])[0], response.before)
        if header is not None and gap.startswith(header):
            return gap[len(header) :]
        # The two headers differ. Treat their common prefix as the header, without splitting a tag.
        shared = _shared_start(gap, header)
        return gap[len(_UNFINISHED_TAG.sub("", shared)) :] if shared else ""

    def _end(self, response: _Response, text: str, probe: Chat, thinking: bool | None) -> int:
        """Return the response's end: after its stop token, or else after what closes the turn."""
        last = response.sentinels[-1]
        for ending in (self._stop, self._end_of_turn):
            if found := ending.search(text, last.position, response.limit):
                return found.end()
        if last.piece.call is None:
            found = self._added_token.match(text, last.position, response.limit)
            return found.end() if found else last.position
        closing = ""
        with suppress(UserError):  # a call ends where the template ends it, if nothing follows
            ending_here = replace(probe, messages=probe.messages[: response.turn + 1])
            alone = self._render(ending_here, thinking)
            closing = _shared_start(text[last.position : response.limit], _after(alone, last))
        return last.position + len(closing.rstrip())

    def _stops(self, text: str, end: int) -> bool:
        return text.endswith((self.end_token, *self._stop_tokens), 0, end)

    def _with_end_token(self, sequence: Sequence) -> Sequence:
        """Append the end token if it is missing, or the model would never learn to stop."""
        if not sequence.spans or self._stops(sequence.text, sequence.spans[-1][1]):
            return sequence
        *earlier, (start, end) = sequence.spans
        text = sequence.text[:end] + self.end_token
        return sequence._replace(text=text, spans=[*earlier, (start, len(text))])

    @cached_property
    def _closing(self) -> str:
        """What the template writes after a last response."""
        return self.template.apply([QUESTION, REPLY], []).rpartition(REPLY["content"])[2]

    @cached_property
    def _stop(self) -> re.Pattern[str]:
        return any_of([*self._stop_tokens, self.end_token])

    @cached_property
    def _added_token(self) -> re.Pattern[str]:
        return any_of(filter(str.strip, self._tokenizer.get_added_vocab()))

    @cached_property
    def _end_of_turn(self) -> re.Pattern[str]:
        token = self._added_token.match(self._closing.lstrip())
        return any_of([token[0]] if token else self._closing.split()[:1])


def _is_reply(chat: Chat, turn: int) -> bool:
    return chat.messages[turn]["role"] == "assistant"


def _refuse_lost_text(chat: Chat, lost: list[Piece]) -> None:
    """Raise if the template dropped any text, except from the assistant's earlier turns."""
    final_turn = len(chat.messages) - 1
    for piece in lost:
        if not _is_reply(chat, piece.turn) or piece.turn == chat.responses[-1] == final_turn:
            what = "text or reasoning" if piece.call is None else "a call"
            role = chat.messages[piece.turn]["role"]
            raise UserError(
                f"the chat template leaves out {what} of a turn of the {role}. {TRY_ANOTHER}"
            )


def _responses(found: list[Sentinel], chat: Chat, length: int) -> list[_Response]:
    seen = set()
    own = []
    for sentinel in found:  # a call's name may come again with its result
        if sentinel.number not in seen or not _is_reply(chat, sentinel.piece.turn):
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


def _trained_spans(response: _Response, start: int, end: int) -> list[Span]:
    """Return the range from `start` to `end`, without the parts marked as not to be learned."""
    spans = []
    for sentinel in response.sentinels:
        if not sentinel.piece.is_trained:
            if sentinel.number % 2 == 0 and start < sentinel.position:
                spans.append((start, sentinel.position))
            start = sentinel.position
    return [*spans, (start, end)]


def _after(rendered: str, sentinel: Sentinel | None) -> str | None:
    """Return the text after `sentinel` (all of it for None), or None if the sentinel is absent."""
    if sentinel:
        _, is_there, rendered = rendered.partition(sentinel_text(sentinel.number))
        if not is_there:
            return None
    return SENTINEL.sub("", rendered)


def _shared_start(text: str, other: str | None) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(text, other or "", strict=False))
    return text[: len(list(pairs))]
