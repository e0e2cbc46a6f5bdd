"""Templates that stop, check, drop or reshape in their own ways."""

import pytest
from data.support import make_tokenizer, trained_texts, write_jsonl
from tiny import save_base, tiny_model, train

from relora.data.options import DataOptions
from relora.data.prepare import prepare_data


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
        options = DataOptions(dataset=[path], eval_dataset=[path], max_length=512)
        stop_ids = tokenizer.convert_tokens_to_ids(list(stops))
        row = prepare_data(options, tokenizer, len(tokenizer), None, stop_ids).train[0]
        return tokenizer.decode(row.input_ids), trained_texts(row, tokenizer)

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
            "{% endif %}<{{ m.role }}>{{ 'f()' if m.tool_calls else m.content }}</s>",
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
            len("<think>seven c"),
        ),
        (
            SIMPLE.replace(
                "m.content", "m.tool_calls[0].function.arguments.x if m.tool_calls else m.content"
            ),
            [PAIR[0], turn("assistant", "", tool_calls=[call("A"), call("B")])],
            len('{"name": "f", "arguments": {"x": "B"}}'),
        ),
        (
            SIMPLE.replace("in messages", "in messages if m.role != 'system'"),
            [turn("system", "four"), *PAIR],
            4,
        ),
    ],
)
def test_what_a_template_throws_away_is_counted(laid_out, capsys, template, messages, lost):
    assert laid_out(template, messages)[1] == ["A</s>"]
    # The one record is both the training and the evaluation data.
    assert f"template leaves out {2 * lost} characters of 2 of the 2" in capsys.readouterr().err


def test_a_template_that_repeats_the_chat_trains_no_user_text(laid_out):
    assert laid_out(SIMPLE * 2, PAIR * 2)[1] == ["A</s>"] * 2


@pytest.mark.parametrize(
    ("options", "warns"), [({}, True), ({"modules_to_save": "lm_head"}, False)]
)
def test_an_end_token_that_a_frozen_head_cannot_learn_is_warned_of(
    tmp_path, corpus, capsys, options, warns
):
    model, tokenizer = (
        tiny_model(vocab_size=330),
        make_tokenizer(chat_template=SIMPLE.replace("</s>", "<|end|>")),
    )
    model.lm_head.weight.data[3] = model.lm_head.weight.data[2]
    model.config.eos_token_id = model.generation_config.eos_token_id = 3
    tokenizer.save_pretrained(save_base(tmp_path / "base", corpus, model))
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": PAIR}] * 4)
    train(
        tmp_path / "run",
        model_name_or_path=tmp_path / "base",
        dataset=data,
        max_length=40,
        max_steps=1,
        **options,
    )
    assert ("Add --modules_to_save lm_head" in capsys.readouterr().err) == warns
