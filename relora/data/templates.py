"""Chat templates: the built-in ones, and the form in which any template wants a conversation."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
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
MEND = "Give another with --chat_template; `plain` takes any conversation."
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
        self._tokenizer, self.text = tokenizer, text
        # Today's date in the text would make tomorrow's tokens differ, and a resume fail.
        self._undated = _TODAY.sub(lambda m: repr(date(2025, 1, 1).strftime(m[2])), text)

    def apply(self, messages: list[Any], tools: list[Any], prompting: bool = False) -> str:
        calls = any("tool_calls" in message for message in messages)
        form = self._calling_form if calls else self._form
        return self._apply(form, messages, tools, prompting)

    def fit(self, chat: Chat) -> Chat:
        """Tools, calls and reasoning as this template takes them. What it lacks becomes text."""
        messages = [dict(message) for message in chat.messages]
        untrained = dict(chat.untrained)
        for index, message in enumerate(messages):
            keys = [key for key in REASONING if isinstance(message.get(key), str) and message[key]]
            if keys and message["role"] == "assistant" and not set(keys) & {*self._reasoning_keys}:
                thought = message.pop(keys[0])
                if self._reasoning_keys:
                    message[self._reasoning_keys[0]] = thought
                else:
                    lead = f"<think>\n{thought}\n</think>\n\n"
                    message["content"] = lead + message["content"]
                    untrained[index] = [
                        (a + len(lead), b + len(lead)) for a, b in untrained.get(index, [])
                    ]
            if "tool_calls" not in self.text:
                calls = [as_json(call["function"]) for call in message.pop("tool_calls", [])]
                message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if not chat.tools or re.search(r"\btools\b", self.text):
            return Chat(messages, chat.responses, list(map(self._fit_tool, chat.tools)), untrained)
        if self._refuses_system:
            messages[0]["content"] = f"Tools: {as_json(chat.tools)}\n\n{messages[0]['content']}"
            return Chat(messages, chat.responses, [], untrained)
        added = messages[0]["role"] != "system"
        system = "" if added else messages.pop(0)["content"] + "\n\n"
        messages.insert(0, {"role": "system", "content": f"{system}Tools: {as_json(chat.tools)}"})
        untrained = {index + added: parts for index, parts in untrained.items()}
        return Chat(messages, [index + added for index in chat.responses], [], untrained)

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
        return shown or [key for key in REASONING[:1] if key in self.text]

    def _best(self, forms: Iterable[_Form], trials: list[list[Any]]) -> _Form:
        return max(forms, key=lambda form: sum(self._score(form, trial, []) for trial in trials))

    def _score(self, form: _Form, messages: list[Any], tools: list[Any]) -> float:
        try:
            text = self._apply(form, messages, tools)
        except UserError:
            return -1
        words = set(re.findall("[A-Z]{5,}", as_json([messages, tools])))
        # Python's own notation shows that a template has printed an object where it expected text.
        return sum(word in text for word in words) - 0.5 * ("{'" in text)

    def _apply(
        self, form: _Form, messages: list[Any], tools: list[Any], prompting: bool = False
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages if form == _Form() else _in_form(messages, form),
                tools=tools or None,
                chat_template=self._undated,
                add_generation_prompt=prompting,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise UserError(f"the chat template failed: {error}. {MEND}") from error


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": tool}


def _in_form(messages: list[Any], form: _Form) -> list[Any]:
    formed, unanswered = [], []
    for index, message in enumerate(map(dict, messages)):
        calls = [
            {**call, "function": dict(call["function"])} for call in message.get("tool_calls", [])
        ]
        for number, call in enumerate(calls):
            if form.arguments_as_text and not isinstance(call["function"]["arguments"], str):
                call["function"]["arguments"] = as_json(call["function"]["arguments"])
            if form.with_ids:  # of nine letters and digits, as Mistral's templates demand
                call.setdefault("id", f"call{index % 1000:03}{number % 100:02}")
        if calls:
            message["tool_calls"], unanswered = calls, list(calls)
        if form.with_ids and message["role"] == "tool" and unanswered:
            call = unanswered.pop(0)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        if calls and form.null_content and not message["content"]:
            message["content"] = None
        elif message["role"] in form.as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        formed.append(message)
    return formed
