"""Every chat template in TRL's package, on chats with and without reasoning and tools."""

import json
import re
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from relora.data.chat.format import ChatFormat
from relora.data.chat.templates import Template, _in_form
from relora.data.options import DataOptions
from relora.data.records.parse import parse_record
from relora.util.errors import UserError

TEMPLATES = sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
# What ends generation in each family, by its name. The first is the end token.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "gemma4|diffusion_gemma": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "mistral|llava": ["</s>"],
    "phi3|phi4_mini": ["<|endoftext|>", "<|end|>"],
    "laguna": ["</assistant>"],
    "muse": ["<|eot|>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "": ["<|im_end|>", "<|endoftext|>"],
}
TEXT = {"type": "string", "description": "a place"}
TOOL = {
    "name": "look",
    "description": "looks",
    "parameters": {"type": "object", "properties": {"city": TEXT}},
}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*cities, **more):
    calls = [{"name": "look", "arguments": {"city": city}} for city in cities]
    return turn("assistant", "", tool_calls=calls, **more)


# Words with a Q must never be trained, and words with an A always.
TWO_TURNS = [
    turn("user", "Q1Q"),
    turn("assistant", "A1A"),
    turn("user", "Q2Q"),
    turn("assistant", "A2A"),
]
CHATS = {
    "plain": TWO_TURNS,
    "system": [turn("system", "Q0Q"), *TWO_TURNS],
    "reasoning": [*TWO_TURNS[:3], turn("assistant", "A2A", reasoning_content="A3A")],
    "tags": [TWO_TURNS[0], turn("assistant", "<think>\nA3A\n</think>\n\nA1A"), *TWO_TURNS[2:]],
    "reasoning twice": [
        *(TWO_TURNS[0], turn("assistant", "A1A", reasoning_content="A3A")),
        *(TWO_TURNS[2], turn("assistant", "A2A", reasoning_content="A4A")),
    ],
    "calls in two rounds": [
        *(TWO_TURNS[0], calling("A3A"), turn("tool", "Q3Q"), TWO_TURNS[1]),
        *(TWO_TURNS[2], calling("A4A"), turn("tool", "Q4Q"), TWO_TURNS[3]),
    ],
    "call": [TWO_TURNS[0], calling("A3A", thinking="A4A")],
    "tools": [
        *(turn("system", "Q0Q"), TWO_TURNS[0], calling("A3A", reasoning_content="A4A")),
        *(turn("tool", "Q3Q"), *TWO_TURNS[1:]),
    ],
    "two calls": [
        TWO_TURNS[0],
        calling("A3A", "A4A"),
        turn("tool", "Q3Q"),
        turn("tool", "Q4Q"),
        TWO_TURNS[1],
    ],
}


# The families whose thinking switch is not `enable_thinking`: its name, on and off.
SWITCHES = {
    "deepseekv3_v[56]": ("thinking", True, False),
    "inkling|mistral_medium": ("reasoning_effort", "high", "none"),
    "": ("enable_thinking", True, False),
}


def of_family(table, path):
    return next(value for family, value in table.items() if re.match(family, path.stem))


def words(text, letter):
    return sorted(re.findall(rf"{letter}\d{letter}", text))


def chat_format(path):
    template, stops = path.read_text(), of_family(STOPS, path)
    bare = Tokenizer(models.WordLevel({"<unk>": 0}, "<unk>"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bare, bos_token="<s>", eos_token=stops[0], chat_template=template
    )
    tokenizer.add_tokens(stops + re.findall(r"<\|[\w]+\|>", template))
    return ChatFormat(tokenizer, None, [], tokenizer.convert_tokens_to_ids(stops)), tokenizer


def client_prompt(path, tokenizer, record, response):
    """What transformers renders for the exported model, with thinking on if the round reasons."""
    users = [n for n, message in enumerate(record.messages) if message["role"] == "user"]
    start = max(n for n in users if n < response)
    end = min((n for n in users if n > response), default=None)
    name, on, off = of_family(SWITCHES, path)
    reasons = re.search("think|reasoning", json.dumps(record.messages[start:end]))
    # A client writes calls, tools and parts of messages in the shape that its model takes.
    template = Template(tokenizer, path.read_text())
    fitted = template.fit(record)
    earlier = fitted.messages[:response]
    form = template._calling_form if "tool_calls" in json.dumps(earlier) else template._form
    return tokenizer.apply_chat_template(
        _in_form(earlier, form),
        tools=fitted.tools or None,
        add_generation_prompt=True,
        tokenize=False,
        **{name: on if reasons else off},
    )


@pytest.mark.slow
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_training_sequence_is_the_exported_models_prompt_followed_by_the_response(
    path, monkeypatch
):
    training_day = SimpleNamespace(now=lambda: datetime(2025, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", training_day)
    chat, tokenizer = chat_format(path)
    for name, messages in CHATS.items():
        tools = [TOOL] if "tool_calls" in json.dumps(messages) else []
        record = parse_record({"messages": messages, "tools": tools}, DataOptions())
        tokenizer.chat_template = chat.exported(has_tools=bool(tools))
        try:
            sequences = chat.render(record)
        except UserError as error:
            assert name != "plain"
            if "leaves out" not in str(error):
                with pytest.raises(Exception):  # noqa: B017  (whatever the template raises)
                    tokenizer.apply_chat_template(record.messages, tools=tools or None)
            continue
        trained = [(text[:a], text[a:b]) for text, spans, _ in sequences for a, b in spans]
        assert len(trained) == len(record.responses), (name, trained)
        for index in record.responses:
            expected = words(json.dumps(messages[index]), "A")
            [(prompt, response)] = [pair for pair in trained if words(pair[1], "A") == expected]
            assert prompt == client_prompt(path, tokenizer, record, index), (name, index)
            assert words(prompt, "Q") == words(json.dumps(messages[:index]), "Q"), (name, prompt)
            assert response.endswith(tuple(chat.stop_tokens)), (name, response)
            assert not words(response, "Q"), (name, response)
            # The response closes the reasoning that the prompt opens, and opens no second one.
            tags = re.findall("</?think>", re.split(r"Q\dQ", prompt)[-1] + response)
            assert tags in ([], ["</think>"], ["<think>", "</think>"]), (name, prompt, response)
