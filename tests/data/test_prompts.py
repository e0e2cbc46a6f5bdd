"""Each response follows the prompt that the exported model gets: thinking, tools and more."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from data.support import make_tokenizer, prepare_whole, token_lists, write_jsonl

from relora.data.chat.templates import Template
from relora.data.tokens.tokenizer import find_chat_templates
from relora.util.errors import UserError

PUBLISHED = Path(find_spec("trl").origin).with_name("chat_templates")
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
PROMPTING = TURNS + "{% if add_generation_prompt %}<assistant>{% endif %}"
TOOLS = [{"name": "f"}]
QUESTION = {"role": "user", "content": "Q"}
EMPTY_BLOCK = "<think>\n\n</think>\n\n"


def published(name):
    return (PUBLISHED / f"{name}.jinja").read_text()


def answer(content="A", **more):
    return {"role": "assistant", "content": content, **more}


@pytest.fixture
def sequences(tmp_path):
    """Each sequence of a record, with what is trained between « and »."""

    def build(template, messages, flags=None, **record):
        build.tokenizer = tokenizer = make_tokenizer(chat_template=template)
        tokenizer.add_tokens(["<|im_end|>", "<turn|>"])
        path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, **record}])
        data = prepare_whole(path, tokenizer, max_length=512, **flags or {})
        return [text.partition("\n")[2].rstrip() for text in data.examples(tokenizer).split("---")][
            1:
        ]

    return build


@pytest.mark.parametrize(
    ("name", "response", "kwargs", "ending"),
    [
        ("qwen3", answer(), None, f"assistant\n{EMPTY_BLOCK}«A<|im_end|>»"),
        ("qwen3", answer(EMPTY_BLOCK + "A"), None, f"assistant\n{EMPTY_BLOCK}«A<|im_end|>»"),
        ("qwen3", answer(), '{"enable_thinking": true}', f"«{EMPTY_BLOCK}A<|im_end|>»"),
        ("qwen3", answer(), {"enable_thinking": None}, f"{EMPTY_BLOCK}«A<|im_end|>»"),
        ("gemma4_v10", answer(), None, "model\n<|channel>thought\n<channel|>«A<turn|>»"),
        ("qwen3_thinking_2507", answer(), None, "assistant\n<think>\n«</think>\n\nA<|im_end|>»"),
    ],
)
def test_a_response_without_reasoning(sequences, name, response, kwargs, ending):
    [text] = sequences(published(name), [QUESTION, response], chat_template_kwargs=kwargs)
    assert text.endswith(ending)


def test_a_records_template_arguments_reach_the_template(sequences):
    template = "{{ style }}" + PROMPTING
    [text] = sequences(template, [QUESTION, answer()], chat_template_kwargs={"style": "Be brief"})
    assert text == "Be brief<user>Q</s><assistant>«A</s>»"


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [({"enable_thinking": False}, "turns thinking off"), ("yes", "must be a JSON object")],
)
def test_template_arguments_that_cannot_be_honoured_are_refused(sequences, kwargs, message):
    with pytest.raises(UserError, match=f"line 1: chat_template_kwargs {message}"):
        sequences(published("qwen3"), [QUESTION, answer(thinking="R")], chat_template_kwargs=kwargs)


@pytest.mark.parametrize("content", ["<think>\nR\n</think>\n\nA", "R\n</think>\nA"])
def test_reasoning_in_a_response_is_text_only_if_the_template_has_no_field(sequences, content):
    inline = [QUESTION, answer(content)]
    in_field = [QUESTION, answer(reasoning_content="R")]
    assert sequences(published("qwen3_8"), inline) == sequences(published("qwen3_8"), in_field)
    assert sequences(PROMPTING, inline) == [f"<user>Q</s><assistant>«{content}</s>»"]


def test_a_header_before_untagged_reasoning_opens_no_block(sequences):
    untagged = PROMPTING.replace("{{ m.content", "{{ m.thinking + ' ' if m.thinking }}{{ m.content")
    assert sequences(untagged, [QUESTION, answer()]) == ["<user>Q</s><assistant>«A</s>»"]


def test_tags_later_in_a_response_are_no_reasoning(sequences):
    [text] = sequences(published("qwen3_8"), [QUESTION, answer("Write <think>R</think>.")])
    assert text.endswith(f"{EMPTY_BLOCK}«Write <think>R</think>.<|im_end|>»")


def test_a_marked_part_stays_untrained_after_inline_reasoning(sequences):
    parts = ["<think>R</think>one ", {"type": "text", "text": "two", "train": False}, " three"]
    [text] = sequences(published("qwen3_8"), [QUESTION, answer(parts)])
    assert text.endswith("«R\n</think>\n\none »two« three<|im_end|>»")


def test_an_earlier_response_gets_its_own_sequence_only_where_that_changes_its_prompt(sequences):
    chat = [QUESTION, answer("one"), QUESTION, answer("two")]
    first, second = sequences(published("qwen3"), chat)
    assert first.endswith(f"{EMPTY_BLOCK}«one<|im_end|>»") and second.count("«") == 1
    assert len(sequences(published("qwen3_8"), chat)) == 1
    assert len(sequences(published("qwen3"), chat, {"train_on_prompts": True})) == 1


def test_responses_beyond_max_length_are_not_rendered_one_by_one(tmp_path, monkeypatch):
    renderings, apply = [], Template.apply
    monkeypatch.setattr(Template, "apply", lambda *a: renderings.append(1) or apply(*a))

    def prepared(rounds):
        renderings.clear()
        chat = [QUESTION, answer("the quick river " * 5)] * rounds
        path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat}])
        data = prepare_whole(path, make_tokenizer(chat_template=published("qwen3")), max_length=150)
        assert "1 cut at --max_length, 0 dropped" in data.summary()[0]
        return token_lists(data.train), len(renderings)

    (short, _), (long, count), (_, longer_count) = map(prepared, [16, 50, 500])
    assert short == long and count == longer_count


def test_a_system_turn_that_only_the_prompt_shows_is_kept(sequences):
    template = (
        "{% for m in messages[1:] %}"
        "{{ messages[0].content if loop.last and m.role == 'user' else '' }}"
        "{{ '[' + m.content + ']' if m.role == 'user' else m.content + '</s>' }}{% endfor %}"
    )
    chat = [{"role": "system", "content": "S"}, QUESTION, answer(), QUESTION, answer("B")]
    assert sequences(template, chat) == ["S[Q]«A</s>»", "[Q]A</s>S[Q]«B</s>»"]


@pytest.mark.parametrize(
    "template",
    [
        None,
        PROMPTING,
        PROMPTING.replace(
            "{{ m.role }}", "{{ raise_exception('') if m.role == 'system' else m.role }}"
        ),
        {"default": PROMPTING, "tool_use": "Offered: {{ tools | tojson }}" + PROMPTING},
        {"tool_use": "{% for tool in tools %}{{ tool.name }}{% endfor %}" + PROMPTING},
    ],
    ids=["plain", "no tools", "no system turn", "named", "no default"],
)
def test_the_export_offers_tools_as_training_did(sequences, template):
    [text] = sequences(template, [QUESTION, answer()], tools=TOOLS)
    prompt = sequences.tokenizer.apply_chat_template(
        [QUESTION], tools=TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert text == prompt + "«A</s>»" and "f" in prompt.replace("Offered", "")


def test_named_templates_are_exported_even_if_training_took_only_the_default(sequences):
    named = {"default": PROMPTING, "tool_use": "{{ tools }}" + PROMPTING, "rag": "{{ documents }}"}
    assert sequences(named, [QUESTION, answer()]) == ["<user>Q</s><assistant>«A</s>»"]
    assert sequences.tokenizer.chat_template == named


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_found_after_a_folder_that_has_none(tmp_path, file):
    make_tokenizer().save_pretrained(tmp_path / "adapter")
    (tmp_path / file).write_text(json.dumps({"chat_template": TURNS}))
    assert find_chat_templates([tmp_path / "adapter", tmp_path]) == TURNS


@pytest.mark.parametrize("as_files", [True, False])
def test_named_templates_are_found_as_transformers_saves_them(tmp_path, as_files):
    named = {"default": TURNS, "tool_use": PROMPTING}
    make_tokenizer(chat_template=named).save_pretrained(tmp_path, save_jinja_files=as_files)
    assert find_chat_templates([tmp_path]) == named


@pytest.mark.parametrize(
    ("record", "is_pair"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "no"}, True),
        ({"messages": [QUESTION, answer()], "rejected_response": "B"}, True),
        ({"prompt": "Q", "completion": "A", "rejected": False}, False),
    ],
)
def test_preference_pairs_get_a_warning_that_points_to_dpo(tmp_path, capsys, record, is_pair):
    prepare_whole(write_jsonl(tmp_path / "a.jsonl", [record]), make_tokenizer())
    assert ("DPO" in capsys.readouterr().err) == is_pair
