"""Rendering a conversation, and finding the responses in the result."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import groupby, takewhile
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from relora.data.marks import MARK, Marked, Point, find_points, mark, mark_of
from relora.data.records import Chat
from relora.data.templates import BUILT_IN, Template
from relora.errors import UserError

Span = tuple[int, int]
_REPLY = {"role": "assistant", "content": mark_of(9_999_999)}
_NEVER = "(?!)"


class Rendered(NamedTuple):
    text: str
    spans: Iterator[Span]  # what is trained on, found as far as it is asked for
    lost: int  # characters of the conversation that the template has left out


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
        adds_bos: bool,
        stop_ids: Iterable[int] = (),
    ) -> None:
        self._tokenizer, own = tokenizer, tokenizer.chat_template
        name = chosen or (own.get("default") if isinstance(own, dict) else own) or "plain"
        self.template: str = (
            "{{ bos_token }}" * adds_bos + BUILT_IN[name] if name in BUILT_IN else name
        )
        self.replaces_own = bool(chosen or not own)
        self._template = Template(tokenizer, self.template)
        stops = tokenizer.convert_ids_to_tokens([i for i in stop_ids if 0 <= i < len(tokenizer)])
        self.stop_tokens = sorted({*stops, tokenizer.eos_token} & {*tokenizer.get_added_vocab()})
        self._stop = _any_of(self.stop_tokens)

    def render(self, chat: Chat) -> tuple[str, Iterator[Span]]:
        """The text, and lazily the span of each response in it, with its end token."""
        return self.lay_out(chat)[:2]

    def lay_out(self, chat: Chat) -> Rendered:
        chat, eos = self._template.fit(chat), self._tokenizer.eos_token or ""
        for index in chat.responses:  # the template adds the end token
            chat.messages[index]["content"] = chat.messages[index]["content"].removesuffix(eos)
        text, marked = self._template.apply(chat.messages, chat.tools), mark(chat, self.template)
        points = find_points(self._template.apply(marked.messages, chat.tools), text)
        runs = [run for run in _runs(points, marked, chat, len(text)) if run.turn in chat.responses]
        spans = self._spans(runs, text, marked, chat)
        if runs and eos and not self._added_token.search(self._closing):
            # Without an end token the model would never learn to stop.
            *earlier, (start, end) = [*spans] or [(0, 0)]
            if end and not text[:end].endswith(tuple(self.stop_tokens)):
                text, end = text[:end] + eos, end + len(eos)
            spans = iter([*earlier, (start, end)])
        return Rendered(text, spans, marked.lost(points))

    @cached_property
    def end_token(self) -> str | None:
        """The token with which a model must learn to end a response."""
        found = self._stop.search(self._closing) or self._added_token.search(self._closing)
        return found[0] if found else self._tokenizer.eos_token

    def _spans(self, runs: list[_Run], text: str, marked: Marked, chat: Chat) -> Iterator[Span]:
        end = 0
        for run in runs:
            start = self._start(run, text, marked, chat)
            if start is None or (stop := self._end(run, start, text, marked, chat)) is None:
                continue
            start, end = max(start, end), stop
            for point in run.points:
                if not marked.piece_at(point).is_learned:
                    if point.number % 2 == 0 and start < point.position:
                        yield start, point.position
                    start = point.position
            yield start, end

    def _start(self, run: _Run, text: str, marked: Marked, chat: Chat) -> int | None:
        """Where a model would begin to write: after as much of the prompt as is there."""
        first = run.points[0].position if run.points else run.limit
        origin = run.before.position if run.before else 0
        gap, earlier, shared = text[origin:first], marked.messages[: run.turn], 0
        can_prompt = "add_generation_prompt" in self.template and bool(earlier)
        for prompting in (True, False) if can_prompt else (False,):
            with suppress(UserError):  # a template may refuse a conversation that ends here
                prompt = self._template.apply(
                    earlier + [_REPLY] * (not prompting), chat.tools, prompting
                )
                header = _after(prompt.partition(_REPLY["content"])[0], run.before)
                if header is not None and gap.startswith(header):
                    return origin + len(header)
                shared = shared or len(_shared_start(gap, header))
        if not run.points:
            return None
        inside_tag = re.search(r"[<\[][^\s<>\[\]]*$", gap[:shared])
        return origin + (inside_tag.start() if inside_tag else shared) if shared else first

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
        messages = [{"role": "user", "content": "?"}, _REPLY]
        return self._template.apply(messages, []).rpartition(_REPLY["content"])[2]

    @cached_property
    def _added_token(self) -> re.Pattern[str]:
        return _any_of(filter(str.strip, self._tokenizer.get_added_vocab()))

    @cached_property
    def _end_of_turn(self) -> re.Pattern[str]:
        token = self._added_token.match(self._closing.lstrip())
        return _any_of([token[0]] if token else self._closing.split()[:1])


def _runs(points: list[Point], marked: Marked, chat: Chat, length: int) -> Iterator[_Run]:
    """A response with no marks of its own may still lie after those of the turn before."""
    seen, own = set(), []
    for point in points:  # a call's name may come again beside its result
        is_own = point.number not in seen or marked.piece_at(point).turn not in chat.responses
        own += [point] if is_own else []
        seen.add(point.number)
    groups = [(turn, [*run]) for turn, run in groupby(own, lambda p: marked.piece_at(p).turn)]
    shown, before = {turn for turn, _ in groups}, None
    for index, (turn, run) in enumerate(groups):
        limit = groups[index + 1][1][0].position if groups[index + 1 :] else length
        yield _Run(turn, run, before, limit)
        before = run[-1]
        if turn + 1 not in shown:
            yield _Run(turn + 1, [], before, limit)


def _after(rendered: str, point: Point | None) -> str | None:
    """What follows that mark, or the beginning if there is no such point; None if it is absent."""
    _, found, rest = rendered.partition(mark_of(point.number)) if point else ("", "-", rendered)
    return MARK.sub("", rest) if found else None


def _shared_start(text: str, other: str | None) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(text, other or "", strict=False))
    return text[: sum(1 for _ in pairs)]


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or _NEVER)
