"""Labels cover exactly the responses, whatever the record's shape and the template."""

import json
from pathlib import Path

import pytest
from data.support import make_tokenizer, prepare_whole, read, trained_texts, write_jsonl
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st

from relora.data.options import DataOptions
from relora.data.tokens.tokenizer import load_tokenizer
from relora.util.errors import UserError


def each_turn(body, ending=""):
    return "{% for m in messages %}" + body + "{% endfor %}" + ending


PROMPTING = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
MARKED = each_turn("<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n", PROMPTING)
# As reasoning models do, this keeps the thoughts of the last turn only.
REWRITING = MARKED.replace("m.content", "m.content if loop.last else m.content.split('</t>')[-1]")
BRACKETS = "<s>" + each_turn(
    "{% if m.role == 'assistant' %}{{ m.content | trim }} </s>"
    "{% else %}[INST] {{ m.content | trim }} [/INST]{% endif %}"
)
WITH_TOOLS = "{{ tools | tojson }}" + MARKED.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
    "({{ c.function.arguments.city }}){% endfor %}",
)
TOOL_USE = {
    "conversations": [
        {"from": "human", "value": "Weather?"},
        {"from": "function_call", "value": '{"name": "look", "arguments": {"city": "Oslo"}}'},
        {"from": "observation", "value": "rain"},
        {"from": "gpt", "value": "Wet."},
    ],
    "tools": '[{"name": "look"}]',
}


def chat(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]


@pytest.fixture
def sequence_of(tmp_path):
    def build(record, tokenizer, **flags):
        path = write_jsonl(tmp_path / "a.jsonl", [record])
        return prepare_whole(path, tokenizer, **{"max_length": 512, **flags}).train[0]

    return build


# Few distinct words, so that prompts, responses and the template's own text coincide.
words = st.lists(
    st.sampled_from(["assistant", "user", "the", "é🙂", "[/INST]", "a\nb"]), min_size=1
)
exchanges = st.lists(st.tuples(*[words.map(" ".join)] * 2), min_size=1, max_size=4)


@pytest.mark.parametrize(
    ("template", "end"), [(None, "</s>"), (MARKED, "<|end|>"), (BRACKETS, " </s>")]
)
@settings(max_examples=8)
@given(conversations=st.lists(exchanges, min_size=1, max_size=5), packing=st.booleans())
def test_labels_cover_exactly_the_responses(
    tmp_path_factory, template, end, conversations, packing
):
    tokenizer = make_tokenizer(chat_template=template)
    records = [{"messages": chat(*sum(turns, ()))} for turns in conversations]
    path = write_jsonl(tmp_path_factory.mktemp("chat") / "a.jsonl", records)
    sequences = prepare_whole(path, tokenizer, max_length=4096, packing=packing).train
    trained = [text for sequence in sequences for text in trained_texts(sequence, tokenizer)]
    assert sorted(trained) == sorted(r + end for turns in conversations for _, r in turns)


def test_reasoning_that_later_turns_would_hide_is_trained_in_an_example_of_its_own(tmp_path):
    tokenizer = make_tokenizer(chat_template=REWRITING)
    record = {"messages": chat("Q1", "<t>a</t>A1", "Q2", "A2", "Q3", "<t>b</t>A3")}
    path = write_jsonl(tmp_path / "a.jsonl", [record])
    first, second = prepare_whole(path, tokenizer, max_length=512).train
    assert trained_texts(first, tokenizer) == ["<t>a</t>A1<|end|>"]
    assert trained_texts(second, tokenizer) == ["A2<|end|>", "<t>b</t>A3<|end|>"]
    assert tokenizer.decode(second.input_ids).count("<t>") == 1


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ({"system": "S", "prompt": "Q\n\nX", "completion": "A"}, {}),
        ({"system": "S", "instruction": "Q", "input": "X", "output": "A", "text": "?"}, {}),
        ({"System_Prompt": "S", " Question": "Q", "context": "X", "ANSWER": "A"}, {}),
        ({"system": "S", "q": "Q\n\nX", "a": "A"}, {"prompt_column": "q", "response_column": "A"}),
        ({"messages": [{"role": "system", "content": "S"}, *chat("Q\n\nX", "A")]}, {}),
        ({"system": "S", "messages": json.dumps(chat("Q\n\nX", "A"))}, {}),
        ({"system": "S", "talk": chat("Q\n\nX", [{"text": "A"}])}, {"text_column": "talk"}),
        ({"system": "S", "prompt": chat("Q\n\nX"), "completion": chat("", "A")[1:]}, {}),
        (
            {
                "conversations": [
                    {"from": speaker, "value": text}
                    for speaker, text in [("system", "S"), ("Human", "Q\n\nX"), ("gpt", "A</s>")]
                ]
            },
            {},
        ),
    ],
)
def test_every_shape_of_record_gives_the_same_example(sequence_of, tokenizer, record, flags):
    sequence = sequence_of(record, tokenizer, **flags)
    text = "### System:\nS\n\n### User:\nQ\n\nX\n\n### Assistant:\nA</s>\n\n"
    assert tokenizer.decode(sequence.input_ids) == text
    assert trained_texts(sequence, tokenizer) == ["A</s>"]


def test_turns_that_are_only_context_are_not_trained_on(sequence_of, tokenizer):
    history = {"history": [["Q0", "A0"]], "instruction": "Q", "output": "A"}
    weighted = {"messages": chat("Q0", "A0", "Q", "A")}
    weighted["messages"][1]["weight"] = 0
    for record in (history, weighted):
        sequence = sequence_of(record, tokenizer)
        assert "A0" in tokenizer.decode(sequence.input_ids)
        assert trained_texts(sequence, tokenizer) == ["A</s>"]


def test_tools_reach_a_template_that_knows_them_and_one_that_does_not(sequence_of):
    for template, call in [
        (WITH_TOOLS, "look(Oslo)"),
        (MARKED, TOOL_USE["conversations"][1]["value"]),
    ]:
        tokenizer = make_tokenizer(chat_template=template)
        sequence = sequence_of(TOOL_USE, tokenizer)
        assert trained_texts(sequence, tokenizer) == [f"{call}<|end|>", "Wet.<|end|>"]
        assert tokenizer.decode(sequence.input_ids).count(TOOL_USE["tools"]) == 1
        assert "tool\nrain" in tokenizer.decode(sequence.input_ids)


@pytest.mark.parametrize("around", ["$A", "<s> $A", "<s> $A </s>"])
def test_the_saved_template_prompts_as_in_training(sequence_of, tmp_path, around):
    tokenizer = make_tokenizer(around)
    sequence = sequence_of({"messages": chat("Q", "the river")}, tokenizer)
    tokenizer.save_pretrained(tmp_path / "saved")
    saved = load_tokenizer(DataOptions(), tmp_path / "saved", 0, False)
    prompt = saved.apply_chat_template(chat("Q"), add_generation_prompt=True)["input_ids"]
    ids = sequence.input_ids.tolist()
    assert prompt == ids[: (sequence.labels != -100).argmax()]
    assert (ids.count(0), ids.count(1)) == ("<s>" in around, 1)


def test_a_chosen_template_without_an_end_token_gains_one(sequence_of, tmp_path):
    template = each_turn("{{ m.role }}: {{ m.content }}\n")
    (tmp_path / "t.jinja").write_text(template, encoding="utf-16")
    tokenizer = make_tokenizer(chat_template=MARKED)
    sequence = sequence_of(
        {"messages": chat("Q", "A")}, tokenizer, chat_template=str(tmp_path / "t.jinja")
    )
    assert tokenizer.decode(sequence.input_ids) == "user: Q\nassistant: A</s>"
    assert trained_texts(sequence, tokenizer) == ["A</s>"]
    assert tokenizer.chat_template == template


def test_a_date_in_the_template_does_not_follow_the_clock(sequence_of):
    tokenizer = make_tokenizer(chat_template="{{ strftime_now('%d %m %Y') }}" + MARKED)
    sequence = sequence_of({"messages": chat("Q", "A")}, tokenizer)
    assert tokenizer.decode(sequence.input_ids).startswith("01 01 2025<|start|>")


def test_prompts_can_be_trained_on_too(sequence_of, tokenizer):
    sequence = sequence_of({"prompt": "Q", "completion": "A"}, tokenizer, train_on_prompts=True)
    assert sequence.labels.tolist() == [-100, *sequence.input_ids[1:]]


def test_tokenised_records_keep_their_labels_and_lose_their_padding(sequence_of, tokenizer):
    assert sequence_of({"input_ids": [5, 6, 7]}, tokenizer).labels.tolist() == [-100, 6, 7]
    padded = {"input_ids": [1, 5, 6, 7], "labels": [1, 5, -100, 7], "attention_mask": [0, 1, 1, 1]}
    sequence = sequence_of(padded, tokenizer)
    assert (sequence.input_ids.tolist(), sequence.labels.tolist()) == ([5, 6, 7], [-100, -100, 7])
    assert tokenizer.chat_template is None


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        ({"input_ids": [5, 9999]}, None, "9999 is outside the model's vocabulary"),
        ({"input_ids": [5, -1]}, None, "-1 is outside"),
        ({"input_ids": [5, 6], "labels": [6, -100]}, None, "do not shift"),
        ({"input_ids": [5, 6], "labels": [6]}, None, "one for each token"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, None, "a role among"),
        ({"messages": [{"role": "user", "text": "x"}]}, None, "needs role and content"),
        ({"messages": chat([{"type": "file"}], "A")}, None, "not text"),
        ({"messages": chat(*"QA" * 5001)}, None, "over 10,000 turns"),
        (TOOL_USE, "{{ raise_exception('no tools') }}", "no tools.*--chat_template"),
        (TOOL_USE, MARKED.replace("m.content", "m.content | reverse"), "turns cannot be found"),
    ],
)
def test_what_cannot_be_labelled_is_refused(sequence_of, record, template, message):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 1: .*{message}"):
        sequence_of(record, make_tokenizer(chat_template=template))


def test_a_mistyped_column_gets_a_suggestion(tmp_path):
    with pytest.raises(UserError, match="Did you mean content"):
        read(write_jsonl(tmp_path / "a.jsonl", [{"content": "a"}]), text_column="contnet")


@pytest.mark.hub
def test_a_published_template(sequence_of):
    try:
        folder = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["config.json", "tokenizer*"]
        )
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    tokenizer = load_tokenizer(DataOptions(), Path(folder), 0, False)
    messages = chat("Hello", "Hi there.", "And 2+2?", "4")
    sequence = sequence_of({"messages": messages}, tokenizer)
    assert sequence.input_ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert trained_texts(sequence, tokenizer) == ["Hi there.<|im_end|>", "4<|im_end|>"]
