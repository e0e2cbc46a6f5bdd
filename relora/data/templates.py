"""Chat templates: the built-in ones, and the form in which any template wants a conversation."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import product
from typing import Any

from transformers import PreTrainedTokenizerBase

from relora.data.records import Chat
from relora.data.turns import REASONING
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
TRY_ANOTHER = "Give another with --chat_template; `plain` takes any conversation."
_TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")

# Each trial conversation has words in capitals, and the form that shows most of them wins.
_ASKED = {"role": "user", "content": "ASKED"}
_ANSWERED = {"role": "assistant", "content": "ANSWERED"}
_WITH_SYSTEM = [{"role": "system", "content": "SYSTEM"}, _ASKED, _ANSWERED]
_CALL = {"type": "function", "function": {"name": "CALLED", "arguments": {"key": "ARGUMENT"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "RESULT"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "d"}}}
_TOOL = {"name": "OFFERED", "description": "DESCRIBED", "parameters": _PARAMETERS}


@dataclass(frozen=True)
class _Form:
    as_parts: tuple[str, ...] = ()  # the roles whose content is a list of parts
    arguments_as_text: bool = False
    null_content: bool = False  # in a turn that only calls
    with_ids: bool = False  # each call has an id, which its result repeats with its name


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, text: str) -> None:
        self._tokenizer = tokenizer
        # Today's date in the text would make tomorrow's tokens differ, and a resume fail.
        self._text = _TODAY.sub(lambda m: repr(date(2025, 1, 1).strftime(m[2])), text)

    def apply(self, messages: list[Any], tools: list[Any], prompting: bool = False) -> str:
        calls = any("tool_calls" in message for message in messages)
        form = self._calling_form if calls else self._form
        return self._apply(form, messages, tools, prompting)

    def fit(self, chat: Chat) -> Chat:
        """Tools, calls and reasoning as this template takes them. What it lacks becomes text."""
        chat = replace(
            chat, messages=list(map(dict, chat.messages)), untrained=dict(chat.untrained)
        )
        for index, message in enumerate(chat.messages):
            if message["role"] == "assistant":
                self._fit_reasoning(chat, index)
            if "tool_calls" not in self._text:
                calls = [_as_json(call["function"]) for call in message.pop("tool_calls", [])]
                message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if not chat.tools or re.search(r"\btools\b", self._text):
            return replace(chat, tools=[self._fit_tool(tool) for tool in chat.tools])
        tools = f"Tools: {_as_json(chat.tools)}"
        first = chat.messages[0]
        if self._refuses_system:
            first["content"] = f"{tools}\n\n{first['content']}"
        elif first["role"] == "system":
            chat.messages[0] = {"role": "system", "content": f"{first['content']}\n\n{tools}"}
        else:
            chat.messages.insert(0, {"role": "system", "content": tools})
            chat.responses = [index + 1 for index in chat.responses]
            chat.untrained = {index + 1: spans for index, spans in chat.untrained.items()}
        return replace(chat, tools=[])

    def _fit_reasoning(self, chat: Chat, index: int) -> None:
        message = chat.messages[index]
        key = next((key for key in REASONING if isinstance(message.get(key), str)), None)
        if key is None or key in self._reasoning_keys:
            return
        if self._reasoning_keys:
            message[self._reasoning_keys[0]] = message.pop(key)
            return
        lead = f"<think>\n{message.pop(key)}\n</think>\n\n"
        message["content"] = lead + message["content"]
        spans = chat.untrained.get(index, [])
        chat.untrained[index] = [(start + len(lead), end + len(lead)) for start, end in spans]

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
    def _refuses_system(self) -> bool:
        return self._score(self._form, _WITH_SYSTEM, []) < 0

    @cached_property
    def _tool_scores(self) -> list[float]:
        tools = _TOOL, _wrapped(_TOOL)
        return [self._score(self._form, [_ASKED, _ANSWERED], [tool]) for tool in tools]

    @cached_property
    def _reasoning_keys(self) -> list[str]:
        """Those that the template shows; or else reads, as one that always drops reasoning does."""
        plain = self._score(self._form, [_ASKED, _ANSWERED], [])
        trials = {key: [_ASKED, _ANSWERED | {key: "THOUGHT"}] for key in REASONING}
        shown = [key for key, trial in trials.items() if self._score(self._form, trial, []) > plain]
        if not shown and "reasoning_content" in self._text:
            return ["reasoning_content"]
        return shown

    def _best(self, forms: Iterable[_Form], trials: list[list[Any]]) -> _Form:
        return max(forms, key=lambda form: sum(self._score(form, trial, []) for trial in trials))

    def _score(self, form: _Form, messages: list[Any], tools: list[Any]) -> float:
        try:
            text = self._apply(form, messages, tools)
        except UserError:
            return -1
        words = set(re.findall("[A-Z]{5,}", _as_json([messages, tools])))
        # Python's own notation shows that a template has printed an object where it expected text.
        penalty = 0.5 if "{'" in text else 0
        return sum(word in text for word in words) - penalty

    def _apply(
        self, form: _Form, messages: list[Any], tools: list[Any], prompting: bool = False
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages if form == _Form() else _in_form(messages, form),
                tools=tools or None,
                chat_template=self._text,
                add_generation_prompt=prompting,
                tokenize=False,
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
