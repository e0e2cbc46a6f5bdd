"""Templates that stop, check, drop or reshape in their own ways."""

import pytest
from data.support import aside, make_tokenizer, prepare_whole, trained_texts, write_jsonl

from relora.data.chat.templates import Template
from relora.data.options import DataOptions
from relora.data.prepare import prepare_data
from relora.util.errors import UserError


def each_turn(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(value):
    return {"name": "f", "arguments": {"x": value}}


SIMPLE = each_turn("<{{ m.role }}>{{ m.content }}</s>")
PAIR = [turn("user", "Q"), turn("assistant", "A")]
USE = [PAIR[0], turn("assistant", "", tool_calls=[call("1")]), turn("tool", "RESULT"), PAIR[1]]


@pytest.fixture
def laid_out(tmp_path):
    def build(template, messages, stops=(), **record):
        tokenizer = make_tokenizer(chat_template=template)
        path = str(write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, **record}]))
        options = DataOptions(dataset=[path], eval_dataset=[aside()], max_length=512)
        stop_ids = tokenizer.convert_tokens_to_ids(list(stops))
        sequences = prepare_data(options, tokenizer, len(tokenizer), None, stop_ids).train
        text = " | ".join(tokenizer.decode(sequence.input_ids) for sequence in sequences)
        return text, [part for sequence in sequences for part in trained_texts(sequence, tokenizer)]

    return build


def test_a_response_is_trained_up_to_the_token_that_stops_generation(laid_out):
    next_role = each_turn("{{ '<|start|>' if m.role == 'user' else '<|end|>' }}{{ m.content }}")
    assert laid_out(next_role, PAIR * 2, ["<|start|>"])[1] == ["A<|start|>", "A</s>"]
    assert laid_out(SIMPLE.replace("</s>", "<|end|></s>"), PAIR)[1] == ["A<|end|></s>"]


@pytest.mark.parametrize(
    ("body", "trained_call"),
    [
        (  # the calling turn writes the result
            "{% if m.tool_calls %}<assistant>{{ m.tool_calls[0].function.name }}()<|end|>"
            "{{ m.tool_calls[0].function.name }}={{ messages[loop.index].content }}"
            "{% elif m.role != 'tool' %}<{{ m.role }}>{{ m.content }}</s>{% endif %}",
            "f()<|end|>",
        ),
        (  # it checks the order of turns
            "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('') }}"
            "{% endif %}<{{ m.role }}>"
            "{{ m.tool_calls[0].function.name + '()' if m.tool_calls else m.content }}</s>",
            "f()</s>",
        ),
        (  # it wants arguments as text
            "<{{ m.role }}>"
            "{{ 'f' + m.tool_calls[0].function.arguments if m.tool_calls else m.content }}</s>",
            'f{"x": "1"}</s>',
        ),
        (  # it wants an id, and no content
            "<{{ m.role }}>{% if m.content is not string %}{{ m.tool_calls[0].function.name }}"
            "{{ m.tool_calls[0].id[:4] + '()' }}{% else %}{{ m.content }}{% endif %}</s>",
            "fcall()</s>",
        ),
        (  # it wants parts
            "<{{ m.role }}>{% for p in m.content %}{{ p.text }}{% endfor %}</s>",
            '{"name": "f", "arguments": {"x": "1"}}</s>',
        ),
    ],
)
def test_a_chat_reaches_a_template_in_the_form_that_it_wants(laid_out, body, trained_call):
    text, trained = laid_out(each_turn(body), USE, ["<|end|>"])
    assert trained == [trained_call, "A</s>"] and "RESULT" in text


@pytest.mark.parametrize("wanted", ["t.name", "t.function.name"])
@pytest.mark.parametrize(
    "tool", [{"name": "look"}, {"type": "function", "function": {"name": "look"}}]
)
def test_tools_are_wrapped_or_not_as_the_template_wants(laid_out, wanted, tool):
    template = "{% for t in tools or [] %}{{ " + wanted + " }}{% endfor %}" + SIMPLE
    assert laid_out(template, PAIR, tools=[tool])[0].startswith("look<user>")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (SIMPLE, "<think>\nR\n</think>\n\nA</s>"),
        (SIMPLE.replace("{{ m.content", "{{ m.thinking }}{{ m.content"), "RA</s>"),
    ],
)
def test_reasoning_is_trained_under_any_name(laid_out, template, expected):
    assert laid_out(template, [PAIR[0], turn("assistant", "A", reasoning_content="R")])[1] == [
        expected
    ]


@pytest.mark.parametrize(
    ("template", "messages", "lost"),
    [
        (
            SIMPLE.replace("m.content", "m.content.split('</think>') | last"),
            [PAIR[0], turn("assistant", "<think>seven c</think>A")],
            "text or reasoning of a turn of the assistant",
        ),
        (
            SIMPLE.replace(
                "m.content", "m.tool_calls[0].function.arguments.x if m.tool_calls else m.content"
            ),
            [PAIR[0], turn("assistant", "", tool_calls=[call("A"), call("B")]), *PAIR],
            "a call",
        ),
        (
            SIMPLE.replace("in messages", "in messages if m.role != 'system'"),
            [turn("system", "four"), *PAIR],
            "of the system",
        ),
    ],
)
def test_a_template_that_throws_text_away_is_refused(laid_out, template, messages, lost):
    with pytest.raises(UserError, match=f"line 1: the chat template leaves out .*{lost}"):
        laid_out(template, messages)


def test_the_renderings_of_a_chat_do_not_grow_with_its_turns(laid_out, monkeypatch):
    calls, apply = [], Template.apply
    monkeypatch.setattr(Template, "apply", lambda *a: calls.append(1) or apply(*a))
    assert laid_out(SIMPLE, PAIR * 2)[1] == ["A</s>"] * 2
    few = len(calls)
    assert laid_out(SIMPLE, PAIR * 15)[1] == ["A</s>"] * 15
    assert len(calls) == 2 * few


@pytest.mark.parametrize("said", ["a </s> b", "<|end|>b<|start|>", "<s>x"])
def test_text_that_spells_a_control_token_stays_text(tmp_path, said):
    template = each_turn("<|start|>{{ m.content }}<|end|>")
    tokenizer = make_tokenizer(chat_template=template)
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": said, "completion": f"{said}!"}])
    sequence = prepare_whole(path, tokenizer).train[0]
    question, answer = (
        tokenizer.encode(text, split_special_tokens=True) for text in (said, f"{said}!")
    )
    assert sequence.input_ids.tolist() == [2, *question, 3, 2, *answer, 3]
    assert trained_texts(sequence, tokenizer) == [f"{said}!<|end|>"]


def test_markers_that_a_template_expects_and_running_text_keep_their_tokens(tmp_path):
    template = SIMPLE.replace("{{ m.content", "{{ '<|start|>' in m.content }}{{ m.content")
    tokenizer = make_tokenizer(chat_template=template)
    records = [{"prompt": "Q", "completion": "<|start|>A"}, {"text": "a<|end|>b"}]
    chat, text = prepare_whole(write_jsonl(tmp_path / "a.jsonl", records), tokenizer).train
    assert 2 in chat.labels and 3 in text.labels


@pytest.mark.parametrize("template", [None, SIMPLE, "<s><|start|>" + SIMPLE])
def test_a_chat_opens_once_as_every_text_does_and_so_does_its_prompt(tmp_path, template):
    tokenizer = make_tokenizer("<s> <|start|> $A", template)
    sequence = prepare_whole(
        write_jsonl(tmp_path / "a.jsonl", [{"messages": PAIR}]), tokenizer
    ).train[0]
    ids = sequence.input_ids.tolist()
    assert ids[:2] == [0, 2] and not {0, 2} & set(ids[2:])
    assert tokenizer.apply_chat_template(PAIR)["input_ids"] == ids


def test_a_template_that_repeats_the_chat_trains_no_user_text(laid_out):
    assert laid_out(SIMPLE * 2, PAIR * 2)[1] == ["A</s>"] * 2


def test_a_response_of_nothing_but_tags_is_trained(laid_out):
    assert laid_out("<yes>" + SIMPLE, [PAIR[0], turn("assistant", "<yes>")])[1] == ["<yes></s>"]


def test_a_control_token_in_the_name_of_an_argument_stays_text(tmp_path):
    template = each_turn("<|start|>{{ m.content }}{{ m.tool_calls or '' }}<|end|>")
    calling = turn("assistant", "", tool_calls=[{"name": "f", "arguments": {"<|end|>": 1}}])
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [PAIR[0], calling]}])
    sequence = prepare_whole(path, make_tokenizer(chat_template=template), max_length=512).train[0]
    assert sequence.input_ids.tolist().count(3) == 2
