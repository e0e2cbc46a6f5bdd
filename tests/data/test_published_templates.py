"""Every chat template in TRL's package, on chats with a system turn, reasoning and tools."""

import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from relora.data.chat import ChatFormat
from relora.data.options import DataOptions
from relora.data.records import parse_record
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


@cache
def chat_format(path):
    template = path.read_text()
    stops = next(tokens for family, tokens in STOPS.items() if re.match(family, path.stem))
    bare = Tokenizer(models.WordLevel({"<unk>": 0}, "<unk>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bare, bos_token="<s>", eos_token=stops[0])
    tokenizer.add_tokens(stops + re.findall(r"<\|[\w]+\|>", template))
    return ChatFormat(tokenizer, template, [], tokenizer.convert_tokens_to_ids(stops)), tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_responses_are_trained_to_their_end_and_nothing_else_is(path):
    chat, tokenizer = chat_format(path)
    for name, messages in CHATS.items():
        tools = [TOOL] if "tool_calls" in json.dumps(messages) else []
        record = parse_record({"messages": messages, "tools": tools}, DataOptions())
        try:
            examples = chat.render(record)
        except UserError as error:
            assert name != "plain"
            if "leaves out" not in str(error):
                with pytest.raises(Exception):  # noqa: B017  (whatever the template raises)
                    tokenizer.apply_chat_template(record.messages, chat_template=path.read_text())
            continue
        trained = [text[start:end] for text, spans in examples for start, end in spans]
        learned = {*re.findall(r"[AQ]\d[AQ]", " ".join(trained))}
        assert learned == {*re.findall(r"A\dA", json.dumps(messages))}, (name, trained)
        asked = {*re.findall(r"Q\dQ", " ".join(text for text, _ in examples))}
        assert asked == {*re.findall(r"Q\dQ", json.dumps(messages))}, (name, examples)
        # gpt-oss closes an earlier answer with a token that it writes in no last one.
        ends = (*chat.stop_tokens, *["<|end|>"] * path.stem.startswith("gptoss"))
        assert all(part.endswith(ends) for part in trained), (name, trained)
