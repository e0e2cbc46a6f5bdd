"""Rendering a conversation, and finding the responses in the result."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import groupby, takewhile
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from relora.data.control_tokens import ControlTokens, any_of
from relora.data.marks import MARK, Marked, Piece, Point, find_points, mark, mark_of
from relora.data.records import Chat
from relora.data.templates import BUILT_IN, MEND, Template
from relora.util.errors import UserError

Span = tuple[int, int]
_QUESTION = {"role": "user", "content": mark_of(9_999_998)}
_REPLY = {"role": "assistant", "content": mark_of(9_999_999)}
# What a template looks for in a message's text, as in `'</think>' in content`.
_LOOKED_FOR = re.compile(
    r"""(?:split|startswith|endswith|replace)\((["'])(.+?)\1|(["'])([^"']+)\3 (?:not )?in """
)
_WRITTEN_IN_MESSAGES = re.compile("think|tool_call|tool_response", re.IGNORECASE)


class _Run(NamedTuple):
    """The marks of one turn that stand together, and those of other turns around them."""

    turn: int
    points: list[Point]
    before: Point | None
    limit: int


class ChatFormat:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        chosen: str | None,
        opening: list[int],
        stop_ids: Iterable[int] = (),
    ) -> None:
        """`opening` is what the tokenizer puts before every text. The template gains it."""
        self._tokenizer, own = tokenizer, tokenizer.chat_template
        own = own.get("default") if isinstance(own, dict) else own
        name = chosen or own or "plain"
        self.template: str = _with_opening(BUILT_IN.get(name, name), tokenizer, opening)
        self.replaces_own = self.template != own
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
        chat, examples = self._template.fit(replace(chat, messages=messages, tools=tools)), []
        while True:
            text, marked = (
                self._template.apply(chat.messages, chat.tools),
                mark(chat, self.template),
            )
            points = find_points(self._template.apply(marked.messages, chat.tools), text)
            shortened = _shortened_responses(chat, marked.lost(points))
            if whole := sorted(set(chat.responses) - set(shortened)):
                examples.append(self._example(text, points, marked, replace(chat, responses=whole)))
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
            if token in looked_for or _WRITTEN_IN_MESSAGES.search(token):
                continue
            is_frame = token in frames and (added.special or token[0] in "<[")
            if is_frame or (added.special and token not in self.template):
                tokens.add(token)
        return ControlTokens(self._tokenizer, [token for token in tokens if len(token.strip()) > 1])

    def _example(
        self, text: str, points: list[Point], marked: Marked, chat: Chat
    ) -> tuple[str, list[Span]]:
        spans = list(
            self._spans(_response_runs(points, marked, chat, len(text)), text, marked, chat)
        )
        if spans and not self._added_token.search(self._closing):
            # Without an end token the model would never learn to stop.
            (start, end), eos = spans[-1], self._tokenizer.eos_token
            if not text[:end].endswith((eos, *self.stop_tokens)):
                text, spans[-1] = text[:end] + eos, (start, end + len(eos))
        return text, spans

    def _spans(self, runs: list[_Run], text: str, marked: Marked, chat: Chat) -> Iterator[Span]:
        # Finding a header renders all earlier turns, so it is done once for each kind of gap.
        header_lengths: dict[tuple[str, bool], int | None] = {}
        end = 0
        for run in runs:
            origin = run.before.position if run.before else 0
            gap = text[origin : run.points[0].position if run.points else run.limit]
            if (kind := (gap, bool(run.points))) not in header_lengths:
                header_lengths[kind] = self._header_length(run, gap, marked, chat)
            if (length := header_lengths[kind]) is None:
                continue
            start = origin + length
            if (stop := self._end(run, start, text, marked, chat)) is None:
                continue
            start, end = max(start, end), stop
            for point in run.points:
                if not marked.piece_at(point).is_learned:
                    if point.number % 2 == 0 and start < point.position:
                        yield start, point.position
                    start = point.position
            yield start, end

    def _header_length(self, run: _Run, gap: str, marked: Marked, chat: Chat) -> int | None:
        """How much of the gap before a response is prompt, after which a model begins to write."""
        earlier, shared = marked.messages[: run.turn], 0
        can_prompt = "add_generation_prompt" in self.template and bool(earlier)
        for prompting in (True, False) if can_prompt else (False,):
            with suppress(UserError):  # a template may refuse a conversation that ends here
                prompt = self._template.apply(
                    earlier + [_REPLY] * (not prompting), chat.tools, prompting
                )
                header = _after(prompt.partition(_REPLY["content"])[0], run.before)
                if header is not None and gap.startswith(header):
                    return len(header)
                shared = shared or len(_shared_start(gap, header))
        if not run.points:
            return None
        inside_tag = re.search(r"[<\[][^\s<>\[\]]*$", gap[:shared])
        if not shared:
            return len(gap)
        return inside_tag.start() if inside_tag else shared

    def _end(self, run: _Run, start: int, text: str, marked: Marked, chat: Chat) -> int | None:
        """After the token that stops generation, or else after what closes a turn."""
        last = run.points[-1].position if run.points else start
        if stop := self._stop.search(text, last, run.limit):
            return stop.end()
        if not run.points:
            return None
        closing = self._end_of_turn.search(text, last, run.limit)
        if marked.piece_at(run.points[-1]).call is None:
            closing = closing or self._added_token.match(text, last, run.limit)
            return closing.end() if closing else last
        with suppress(UserError):  # a call ends where the template ends it, if nothing follows
            alone = _after(
                self._template.apply(marked.messages[: run.turn + 1], chat.tools), run.points[-1]
            )
            last += len(_shared_start(text[last : run.limit], alone).rstrip())
        return closing.end() if closing else last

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
    responses, shortened = set(chat.responses), set()
    for piece in lost:
        role = chat.messages[piece.turn]["role"]
        if piece.turn in responses and piece.turn < len(chat.messages) - 1:
            shortened.add(piece.turn)
        elif piece.turn in responses or role != "assistant":
            what = "text or reasoning" if piece.call is None else "a call"
            raise UserError(f"the chat template leaves out {what} of a turn of the {role}. {MEND}")
    return sorted(shortened)


def _response_runs(points: list[Point], marked: Marked, chat: Chat, length: int) -> list[_Run]:
    """A response with no marks of its own may still lie after those of the turn before."""
    seen, own = set(), []
    for point in points:  # a call's name may come again beside its result
        role = chat.messages[marked.piece_at(point).turn]["role"]
        if point.number not in seen or role != "assistant":
            own.append(point)
        seen.add(point.number)
    groups = [(turn, [*run]) for turn, run in groupby(own, lambda p: marked.piece_at(p).turn)]
    limits = [run[0].position for _, run in groups[1:]] + [length]
    shown, before, runs = {turn for turn, _ in groups}, None, []
    for (turn, run), limit in zip(groups, limits, strict=False):
        runs.append(_Run(turn, run, before, limit))
        before = run[-1]
        if turn + 1 not in shown:
            runs.append(_Run(turn + 1, [], before, limit))
    responses = set(chat.responses)
    return [run for run in runs if run.turn in responses]


def _after(rendered: str, point: Point | None) -> str | None:
    """What follows that mark, or the beginning if there is no such point; None if it is absent."""
    _, found, rest = rendered.partition(mark_of(point.number)) if point else ("", "-", rendered)
    return MARK.sub("", rest) if found else None


def _shared_start(text: str, other: str | None) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(text, other or "", strict=False))
    return text[: sum(1 for _ in pairs)]
