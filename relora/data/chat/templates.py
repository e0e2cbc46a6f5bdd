"""The built-in chat templates, and adapting conversations to the format that a template expects."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import product
from typing import Any

from transformers import PreTrainedTokenizerBase

from relora.data.records.parse import Chat
from relora.data.records.turns import REASONING, has_reasoning, split_inline_reasoning
from relora.util.errors import UserError

BUILT_IN = {
    "plain": (
        "{% for message in messages %}"
        "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
        "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
    ),
    # The prompt of Stanford Alpaca, which models tuned on its format expect word for word.
    "alpaca": (
        "{% if messages[0].role != 'system' %}Below is an instruction that describes a task"
        "{% if '### Input:' in messages[0].content %}"
        ", paired with an input that provides further context{% endif %}"
        "{{ '. Write a response that appropriately completes the request.\\n\\n' }}{% endif %}"
        "{% for message in messages %}"
        "{% if message.role == 'assistant' %}"
        "{{ '### Response:\\n' + message.content + eos_token + ('' if loop.last else '\\n\\n') }}"
        "{% else %}"
        "{{ ('' if message.role == 'system' else '### Instruction:\\n') + message.content }}"
        "{{ '\\n\\n' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '### Response:\\n' }}{% endif %}"
    ),
    "chatml": (
        "{% for message in messages %}"
        "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
}
TRY_ANOTHER = "Choose another template with --chat_template; `plain` takes any conversation."
_TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")

# To find the message format that a template expects, we render these test conversations in each
# format. The format whose output has the most of their upper-case words wins.
_ASKED = {"role": "user", "content": "ASKED"}
_ANSWERED = {"role": "assistant", "content": "ANSWERED"}
_WITH_SYSTEM = [{"role": "system", "content": "SYSTEM"}, _ASKED, _ANSWERED]
_CALL = {"type": "function", "function": {"name": "CALLED", "arguments": {"key": "ARGUMENT"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "RESULT"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "d"}}}
_TOOL = {"name": "OFFERED", "description": "DESCRIBED", "parameters": _PARAMETERS}
# The template arguments that turn thinking on or off: (name, value for on, value for off).
_SWITCHES: list[tuple[str, bool | str, bool | str]] = [
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning_effort", "high", "none"),
]


@dataclass(frozen=True)
class _Form:
    as_parts: tuple[str, ...] = ()  # the roles whose content is a list of parts
    arguments_as_text: bool = False
    null_content: bool = False  # in a turn that only calls
    with_ids: bool = False  # each call has an id, which its result repeats with its name


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, text: str, has_tools: bool = False):
        """With `has_tools`, the template always gets a list of tools, since it may loop over it."""
        self._tokenizer = tokenizer
        self._no_tools: list[Any] | None = [] if has_tools else None
        self.text = text
        # Today's date in the text would make tomorrow's tokens differ, and a resume fail.
        self._undated = _TODAY.sub(lambda m: repr(date(2025, 1, 1).strftime(m[2])), text)

    def apply(
        self,
        messages: list[Any],
        tools: list[Any],
        prompting: bool = False,
        kwargs: dict[str, Any] | None = None,
    ) -> str:
        calls = any("tool_calls" in message for message in messages)
        form = self._calling_form if calls else self._form
        return self._apply(form, messages, tools, prompting, kwargs)

    def trial(
        self, messages: list[Any], prompting: bool = False, kwargs: dict[str, Any] | None = None
    ) -> str | None:
        """Return the rendered messages, or None if the template raises an error."""
        with suppress(UserError):
            return self.apply(messages, [], prompting, kwargs)
        return None

    def fit(self, chat: Chat) -> Chat:
        """Convert tools, calls and reasoning to the template's format, or else to plain text."""
        chat = replace(
            chat, messages=list(map(dict, chat.messages)), untrained=dict(chat.untrained)
        )
        for index, message in enumerate(chat.messages):
            if message["role"] == "assistant":
                self._fit_reasoning(chat, index)
            if "tool_calls" not in self.text:
                calls = [_as_json(call["function"]) for call in message.pop("tool_calls", [])]
                message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        return replace(chat, tools=[self._fit_tool(tool) for tool in chat.tools])

    def offering_tools(self) -> str:
        """Return the template's source, extended to list `tools` first if it ignores them."""
        if re.search(r"\btools\b", self.text):
            return self.text

        def content(role: str, text: str) -> str:
            return f"[{{'type': 'text', 'text': {text}}}]" if role in self._form.as_parts else text

        def turns(role: str, first_content: str, rest: str) -> str:
            return f"[{{'role': {role}, 'content': {first_content}}}] + {rest}"

        offer = "'Tools: ' + tools | tojson"
        if self._score(self._form, _WITH_SYSTEM, []) < 0:  # it refuses a system turn
            before = content("user", offer + r" + '\n\n'") + " + messages[0].content"
            messages = turns("messages[0].role", before, "messages[1:]")
        else:
            after = "messages[0].content + " + content("system", r"'\n\n' + " + offer)
            extended = turns("'system'", after, "messages[1:]")
            inserted = turns("'system'", content("system", offer), "messages")
            messages = f"({extended}) if messages[0].role == 'system' else ({inserted})"
        return "{% if tools %}{% set messages = " + messages + " %}{% endif %}" + self.text

    def thinking_mode(self, chat: Chat, reasons: bool) -> bool | None:
        """Whether thinking is on for a response. None if the template has no thinking switch."""
        if self._switch is None:
            return None
        name, _, off = self._switch
        if name not in chat.template_kwargs:
            return reasons
        if chat.template_kwargs[name] == off and reasons:
            raise UserError(
                f"chat_template_kwargs turns thinking off with {name}, but a response has "
                "reasoning. Change either, or give --ignore_fields chat_template_kwargs."
            )
        return chat.template_kwargs[name] != off

    def switch_kwargs(self, thinking: bool | None) -> dict[str, bool | str]:
        """The argument of `apply_chat_template` that turns thinking on or off, if there is one."""
        if self._switch is None:
            return {}
        name, on, off = self._switch
        return {name: on if thinking else off}

    @cached_property
    def reasoning_tags(self) -> tuple[str, str]:
        """The tag that opens the reasoning, and the text between the reasoning and the answer."""
        text = self._with_reasoning(self._reasoning_field or REASONING[0])
        found = re.search(r"([<\[][^<\[]*?)\s*THOUGHT(\s*\S.*)ANSWERED", text, re.DOTALL)
        return (found[1], found[2]) if found else ("<think>", "\n</think>\n\n")

    @cached_property
    def _switch(self) -> tuple[str, bool | str, bool | str] | None:
        for name, on, off in _SWITCHES:
            # Some templates print any reasoning effort verbatim, and have no value that means off.
            is_known = off is False or re.search(f"""["']{off}["']""", self.text)
            prompts = {self.trial([_ASKED], True, {name: value}) for value in (on, off)}
            if is_known and len(prompts - {None}) == 2:
                return name, on, off
        return None

    @cached_property
    def _reasoning_field(self) -> str | None:
        """The field of a message that the template renders as reasoning, if there is one."""
        return next((key for key in REASONING if "THOUGHT" in self._with_reasoning(key)), None)

    def _with_reasoning(self, field: str) -> str:
        messages = [_ASKED, _ANSWERED | {field: "THOUGHT"}]
        return self.trial(messages, kwargs=self.switch_kwargs(True)) or ""

    def _fit_reasoning(self, chat: Chat, index: int) -> None:
        """Move reasoning to the field that the template renders, or else into the content."""
        message = chat.messages[index]
        content = message["content"]
        if not has_reasoning(message):
            return
        thoughts = [message.pop(key) for key in REASONING if isinstance(message.get(key), str)]
        spans = chat.untrained.get(index, [])
        if self._reasoning_field:
            inline, message["content"] = split_inline_reasoning(content)
            if inline and any(start < content.find(inline) + len(inline) for start, _ in spans):
                raise UserError("reasoning cannot be left untrained as a part. Mark its turn.")
            thoughts = list(dict.fromkeys(filter(None, [*thoughts, inline])))
        # Some templates render the field only beside a tool call.
        if thoughts and (self._reasoning_field or "reasoning_content" in self.text):
            message[self._reasoning_field or "reasoning_content"] = "\n\n".join(thoughts)
        elif thoughts:
            message["content"] = f"<think>\n{thoughts[0]}\n</think>\n\n{content}"
        shift = len(message["content"]) - len(content)
        chat.untrained[index] = [(max(0, a + shift), b + shift) for a, b in spans if b + shift > 0]

    def _fit_tool(self, tool: Any) -> Any:
        if not isinstance(tool, dict):
            return tool
        bare, wrapped = self._tool_scores
        if "function" in tool:
            return tool["function"] if bare > wrapped else tool
        return _wrapped(tool) if wrapped > bare else tool

    @cached_property
    def _form(self) -> _Form:
        roles = [(), ("user", "assistant"), ("system", "user", "assistant", "tool")]
        return self._best(map(_Form, roles), [[_ASKED, _ANSWERED], _WITH_SYSTEM])

    @cached_property
    def _calling_form(self) -> _Form:
        switches = sorted(product([False, True], repeat=3), key=sum)
        forms = (_Form(self._form.as_parts, *choice) for choice in switches)
        return self._best(forms, [[_ASKED, _CALLING], [_ASKED, _CALLING, _RESULT, _ANSWERED]])

    @cached_property
    def _tool_scores(self) -> list[float]:
        tools = _TOOL, _wrapped(_TOOL)
        return [self._score(self._form, [_ASKED, _ANSWERED], [tool]) for tool in tools]

    def _best(self, forms: Iterable[_Form], trials: list[list[Any]]) -> _Form:
        return max(forms, key=lambda form: sum(self._score(form, trial, []) for trial in trials))

    def _score(self, form: _Form, messages: list[Any], tools: list[Any]) -> float:
        try:
            text = self._apply(form, messages, tools)
        except UserError:
            return -1
        words = set(re.findall("[A-Z]{5,}", _as_json([messages, tools])))
        # A Python dict in the output means that the template got an object where it expected text.
        penalty = 0.5 if "{'" in text else 0
        return sum(word in text for word in words) - penalty

    def _apply(
        self,
        form: _Form,
        messages: list[Any],
        tools: list[Any],
        prompting: bool = False,
        kwargs: dict[str, Any] | None = None,
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages if form == _Form() else _in_form(messages, form),
                tools=tools or self._no_tools,
                chat_template=self._undated,
                add_generation_prompt=prompting,
                tokenize=False,
                **kwargs or {},
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise UserError(f"the chat template failed: {error}. {TRY_ANOTHER}") from error


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": tool}


def _in_form(messages: list[Any], form: _Form) -> list[Any]:
    formed = []
    unanswered = []
    for index, message in enumerate(map(dict, messages)):
        calls = [
            {**call, "function": dict(call["function"])} for call in message.get("tool_calls", [])
        ]
        for number, call in enumerate(calls):
            if form.arguments_as_text and not isinstance(call["function"]["arguments"], str):
                call["function"]["arguments"] = _as_json(call["function"]["arguments"])
            if form.with_ids:  # of nine letters and digits, as Mistral's templates demand
                call.setdefault("id", f"call{index % 1000:03}{number % 100:02}")
        if calls:
            message["tool_calls"] = calls
            unanswered = list(calls)
        if form.with_ids and message["role"] == "tool" and unanswered:
            call = unanswered.pop(0)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        if calls and form.null_content and not message["content"]:
            message["content"] = None
        elif message["role"] in form.as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        formed.append(message)
    return formed
