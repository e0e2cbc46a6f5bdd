"""A run's chat templates: which one renders a conversation, and which are saved with the model."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

from transformers import PreTrainedTokenizerBase

from relora.data.chat.control_tokens import ControlTokens
from relora.data.chat.sequences import QUESTION, REPLY, Sequence, SequenceBuilder
from relora.data.chat.templates import BUILT_IN, Template
from relora.data.records.parse import Chat
from relora.data.records.turns import split_inline_reasoning
from relora.util.errors import UserError

# What a template looks for in a message's text, as in `'</think>' in content`.
_LOOKED_FOR = re.compile(
    r"""(?:split|startswith|endswith|replace)\((["'])(.+?)\1|(["'])([^"']+)\3 (?:not )?in """
)
_FEW_RESPONSES = 16  # up to here, `within` is not worth tokenising a chat twice
WRITTEN_IN_MESSAGES = re.compile("think|tool_call|tool_response", re.IGNORECASE)


class ChatFormat:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        chosen: str | None,
        opening: list[int],
        stop_ids: Iterable[int] = (),
    ) -> None:
        """`opening` is what the tokenizer puts before every text. Templates that lack it get it."""
        self._tokenizer = tokenizer
        self.has_own = bool(tokenizer.chat_template)
        named = named_templates(tokenizer, chosen)
        self.templates = {name: _with_opening(named[name], tokenizer, opening) for name in named}
        stops = tokenizer.convert_ids_to_tokens([i for i in stop_ids if 0 <= i < len(tokenizer)])
        self.stop_tokens = sorted({*stops, tokenizer.eos_token} & {*tokenizer.get_added_vocab()})
        default = Template(tokenizer, self.templates["default"])
        self._default = SequenceBuilder(tokenizer, default, self.stop_tokens)

    def render(self, chat: Chat, train_on_prompts: bool = False) -> list[Sequence]:
        messages = [dict(message) for message in chat.messages]
        for index in chat.responses:  # the template adds the end token
            content = messages[index]["content"]
            messages[index]["content"] = content.removesuffix(self._tokenizer.eos_token)
        given = [messages, chat.tools, chat.template_kwargs]
        messages, tools, kwargs = self.control_tokens.with_aliases(given)
        chat = replace(chat, messages=messages, tools=tools, template_kwargs=kwargs)
        return (self._tool_use if tools else self._default).build(chat, train_on_prompts)

    def within(self, chat: Chat, max_length: int) -> Chat:
        """Cut the chat after the first response that starts beyond `max_length` tokens.

        This saves time: each later response might be rendered as its own sequence, only to be cut.
        """
        if len(chat.responses) <= _FEW_RESPONSES:
            return chat
        texts = [split_inline_reasoning(message["content"])[1] for message in chat.messages]
        tokens = self._tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        starts = [0, *accumulate(map(len, tokens))]
        for count, turn in enumerate(chat.responses, 1):
            if starts[turn] > max_length:
                messages, responses = chat.messages[: turn + 1], chat.responses[:count]
                return replace(chat, messages=messages, responses=responses)
        return chat

    def exported(self, has_tools: bool) -> str | dict[str, str]:
        """Return the `chat_template` to save, so that inference renders prompts as training did."""
        templates = dict(self.templates)
        if has_tools and self._tool_use.template.text != templates["default"]:
            templates["tool_use"] = self._tool_use.template.text
        return templates if len(templates) > 1 else templates["default"]

    def switch_kwargs(self, thinking: bool) -> dict[str, bool | str]:
        return self._default.template.switch_kwargs(thinking)

    @property
    def end_token(self) -> str:
        return self._default.end_token

    @cached_property
    def control_tokens(self) -> ControlTokens:
        """The tokens that delimit turns, and the special tokens that the templates never use."""
        frames = ""
        for first in ([], [{"role": "system", "content": "?"}]):
            for last in (QUESTION, {"role": "tool", "content": "?"}):
                for builder in (self._default, self._tool_use):
                    with suppress(UserError):
                        frames += builder.template.apply([*first, QUESTION, REPLY, last], [])
        source = self._default.template.text + self._tool_use.template.text
        looked_for = " ".join(match[2] or match[4] for match in _LOOKED_FOR.finditer(source))
        tokens = {*self.stop_tokens, self.end_token}
        for added in self._tokenizer.added_tokens_decoder.values():
            token = added.content
            if token in looked_for or WRITTEN_IN_MESSAGES.search(token):
                continue
            is_frame = token in frames and (added.special or token[0] in "<[")
            if is_frame or (added.special and token not in source):
                tokens.add(token)
        return ControlTokens(self._tokenizer, [token for token in tokens if len(token.strip()) > 1])

    @cached_property
    def _tool_use(self) -> SequenceBuilder:
        """transformers takes the template named `tool_use`, if any, whenever tools are given."""
        text = self.templates.get("tool_use", self.templates["default"])
        text = Template(self._tokenizer, text).offering_tools()
        template = Template(self._tokenizer, text, has_tools=True)
        return SequenceBuilder(self._tokenizer, template, self.stop_tokens)


def named_templates(tokenizer: PreTrainedTokenizerBase, chosen: str | None) -> dict[str, str]:
    """Return `--chat_template`, or else the tokenizer's templates. One is named `default`."""
    given = chosen or tokenizer.chat_template or {}
    if isinstance(given, dict):
        return {"default": BUILT_IN["plain"]} | given
    return {"default": BUILT_IN.get(given, given)}


def _with_opening(template: str, tokenizer: PreTrainedTokenizerBase, opening: list[int]) -> str:
    text = "".join(tokenizer.convert_ids_to_tokens(opening))
    trials = (Template(tokenizer, template, has_tools) for has_tools in (False, True) if text)
    rendered = next(filter(None, (trial.trial([QUESTION, REPLY]) for trial in trials)), None)
    # If the template fails, a chat will report that, and plain text does not need the template.
    if rendered is None or text in rendered.partition(QUESTION["content"])[0]:
        return template
    return "{{ " + ("bos_token" if text == tokenizer.bos_token else repr(text)) + " }}" + template
