"""P1: what a user types stays text, in every family and every field."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from epd.config import Config
from epd.errors import RequestError
from epd.frontend.planner import Planner
from epd.frontend.query import Chat, Message, Text, ToolCall
from tests.support.pictures import ask, noise, turn

FRAGMENTS = ["<image>", "<end_of_utterance>", "<|im_start|>", "<ima", "ge>", "<", "a", "\0", "猫"]
MARKUP = "<image><video><|image_pad|><|video_pad|><|im_end|><end_of_utterance></s></tool_response>"


@cache
def tokenizing(model, override=None):
    return Planner(model.family, Config(chat_template=override))._prompt_tokenizer


def rendered(model, chat, override=None):
    return model.oracle.tokenizer.decode(tokenizing(model, override).encode(chat, [])[0])


def every_field(text):
    function = {"name": text, "description": text, "parameters": {"properties": {text: {}}}}
    return Chat(
        [
            Message("system", (text, " one"), name=text),
            Message("user", (text, " two"), name=text),
            Message("assistant", (), tool_calls=(ToolCall(text, text, f'{{"{text}": "three"}}'),)),
            Message("tool", (text, " four"), tool_call_id=text),
            Message("assistant", (text, " five")),
            Message("system", (text, " six")),
            Message("user", ()),
        ],
        tools=[{"type": "function", "function": function}],
        template_variables={"extra": text},
    )


@given(parts=st.lists(st.lists(st.sampled_from(FRAGMENTS)).map("".join), min_size=1, max_size=3))
def test_typed_special_tokens_are_text_even_when_split_over_parts(models, parts):
    model = models("smolvlm")
    tokenizer = model.oracle.tokenizer
    expected = [
        *tokenizer.encode("<|im_start|>user\n"),
        *tokenizer.encode("".join(parts), split_special_tokens=True),
        *tokenizer.encode("<end_of_utterance>\n<|im_start|>assistant\n"),
    ]
    assert tokenizing(model).encode(Chat([Message("user", tuple(parts))]), [])[0] == expected


def test_markup_in_any_field_adds_no_special_token(model):
    def special_tokens(text):
        return [
            token for token in tokenizing(model).encode(every_field(text), [])[0] if token >= 256
        ]

    assert special_tokens(MARKUP) == special_tokens("plain")
    assert rendered(model, every_field(MARKUP)) == rendered(model, every_field("Ω")).replace(
        "Ω", MARKUP
    )


def test_every_role_is_shown_in_order_under_every_template(model):
    text = rendered(model, every_field("x"))
    places = [text.index(word) for word in ("one", "two", "three", "four", "five", "six")]
    assert places == sorted(places)
    assert '"description": "x"' in text
    assert "'type'" not in text
    assert "None" not in text


def test_a_template_with_tools_gives_transformers_ids(models):
    model, tools = (
        models("qwen3_vl"),
        [{"type": "function", "function": {"name": "f", "description": "a < é"}}],
    )
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    theirs = [
        turn("user", "Hi"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        turn("tool", "2"),
    ]
    ours = [
        Message("user", ("Hi",)),
        Message("assistant", (), tool_calls=(ToolCall("id", "f", '{"x":1}'),)),
        Message("tool", ("2",)),
    ]
    expected = model.oracle.tokenizer.apply_chat_template(
        theirs, tools=tools, add_generation_prompt=True
    )
    assert tokenizing(model).encode(Chat(ours, tools), [])[0] == expected["input_ids"]


def test_a_template_that_takes_only_strings_gets_them(models):
    template = "{% for m in messages %}{{ m.role + ': ' + m.content }}{{ extra }}{% endfor %}"
    chat = Chat(
        [Message("system", ("a", "b")), Message("user", ("c",))], template_variables={"extra": ";"}
    )
    assert rendered(models("smolvlm"), chat, template) == "system: ab;user: c;"


def test_the_final_message_can_be_continued(model):
    chat = Chat(
        [Message("user", ("Hi",)), Message("assistant", ("It is",))], continue_final_message=True
    )
    assert rendered(model, chat).endswith("It is")


def test_a_template_runs_in_the_sandbox(models):
    with pytest.raises(RequestError, match="unsafe"):
        rendered(models("smolvlm"), Chat([Message("user", ("",))]), "{{ ''.__class__.__mro__[1] }}")


def test_a_raw_prompt_has_its_special_tokens_but_no_slot_without_media(models):
    model = models("smolvlm")
    ids, _ = tokenizing(model).encode(Text("<|im_start|><image>"), [])
    assert ids == [256, *model.oracle.tokenizer.encode("<image>", split_special_tokens=True)]


@pytest.mark.parametrize("images", [0, 1])
def test_p1_typed_markers_take_no_slot_and_end_no_turn(server, images):
    def special_tokens(text):
        messages = [turn("system", text), turn("assistant", text), *ask(text, *[noise(0)] * images)]
        return [token for token in server.answer(messages, 2).prompt_token_ids if token >= 256]

    assert special_tokens(MARKUP) == special_tokens("plain")
