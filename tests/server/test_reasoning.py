"""Reasoning and tool calls of each family, through OpenAI's client."""

import json

import jsonschema
import pytest

from epd.engine.sampling.grammar import GrammarMatcher
from tests.support.dialects import FAMILIES, calls_in, speaker_of, tool
from tests.support.local import serve_locally
from tests.support.pictures import ask, noise

pytestmark = pytest.mark.slow

HELLO = ask("Hello")
THOUGHT = "Hm.\n\nIs it {é}?"
YES = {"choice": ["yes"]}
FIELDS = {"city": {"type": "string", "enum": ["1234", "Oslo"]}, "days": {"enum": [1, 2]}}
TRIP = tool("trip", {"type": "object", "properties": FIELDS, "required": list(FIELDS)})
OSLO = {"city": "1234", "days": 2}


@pytest.fixture(scope="module", params=FAMILIES)
def speaker(models, request):
    return speaker_of(models, request.param)


@pytest.fixture(scope="module")
def thinker(speaker):
    with serve_locally(speaker.folder) as server:
        yield server


def complete(server, messages=HELLO, tools=(), **extra):
    """The whole answer, after checking that the streamed one is the same."""
    extra = {"reasoning_effort": "high", "return_token_ids": True, "max_tokens": 400} | extra
    fields = {"model": server.model, "messages": messages, "seed": 0, "tools": list(tools)}
    fields |= {"temperature": 0, "extra_body": extra}
    whole = server.client.chat.completions.create(**fields)
    *chunks, last = server.client.chat.completions.create(
        **fields, stream=True, stream_options={"include_usage": True}
    )
    assert last.usage.completion_tokens_details == whole.usage.completion_tokens_details
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[-1].finish_reason == choice.finish_reason
        for key in ("content", "reasoning", "reasoning_content"):
            streamed = "".join(getattr(each.delta, key, None) or "" for each in own)
            assert streamed == (getattr(choice.message, key) or "")
        pieces = [piece for each in own for piece in each.delta.tool_calls or ()]
        assert [
            (c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()
        ] == [
            (p.function.name, "".join(q.function.arguments for q in pieces if q.index == p.index))
            for p in pieces
            if p.id
        ]
    return whole


def said(completion, index=0):
    choice = completion.choices[index]
    assert choice.message.reasoning == choice.message.reasoning_content
    return choice.message.reasoning, choice.message.content, choice.finish_reason


def test_reasoning_comes_apart_and_is_counted_for_every_choice(speaker, thinker):
    with speaker.saying(speaker.thinks(THOUGHT) + "It is.\n"):
        completion = complete(thinker, n=2, logprobs=True)
        hidden = complete(thinker, include_reasoning=False)
    assert said(completion) == said(completion, 1) == (THOUGHT, "It is.\n", "stop")
    assert said(hidden) == (None, "It is.\n", "stop")
    start, end = speaker.dialect.tokens.split()[:2]
    inside = speaker.thinks(THOUGHT).removeprefix(start).partition(end)[0].encode()
    assert completion.usage.completion_tokens_details.reasoning_tokens == 2 * len(inside)
    assert hidden.usage.completion_tokens_details.reasoning_tokens == len(inside)
    assert len(completion.choices[0].logprobs.content) == completion.usage.completion_tokens / 2


def test_with_thinking_off_all_is_content_and_a_grammar_holds_at_once(speaker, thinker):
    with speaker.saying("\nIt is."):
        completion = complete(thinker, reasoning_effort="none")
    assert said(completion) == (None, "\nIt is.", "stop")
    assert completion.usage.completion_tokens_details.reasoning_tokens == 0
    with speaker.saying(speaker.thinks("Hm")):
        forced = complete(thinker, reasoning_effort="none", structured_outputs=YES)
    assert (said(forced), forced.usage.completion_tokens) == ((None, "yes", "stop"), 4)


def test_a_thought_that_max_tokens_cuts_leaves_no_content(speaker, thinker):
    with speaker.saying(speaker.thinks("x" * 50)):
        reasoning, content, finish = said(complete(thinker, max_tokens=20, structured_outputs=YES))
    assert (set(reasoning), content, finish) == ({"x"}, None, "length")


def test_stop_strings_end_the_answer_and_not_the_thought(speaker, thinker):
    end = speaker.dialect.tokens.split()[1]
    with speaker.saying(speaker.thinks(THOUGHT) + "It is.\nMore"):
        assert said(complete(thinker, stop=["\n", "Hm"])) == (THOUGHT, "It is.", "stop")
        at_marker = complete(thinker, stop=end)
    assert (said(at_marker), at_marker.choices[0].stop_reason) == ((THOUGHT, "", "stop"), end)


def test_a_start_marker_inside_the_answer_opens_no_thought(speaker, thinker):
    start = speaker.dialect.tokens.split()[0]
    with speaker.saying(f"Use {start} so."):
        completion = complete(thinker, reasoning_effort="none", skip_special_tokens=False)
    assert said(completion) == (None, f"Use {start} so.", "stop")


def test_a_grammar_begins_after_the_thought(speaker, thinker):
    thought = f"Not {speaker.calls(('trip', OSLO))}."
    with speaker.saying(speaker.thinks(thought) + "no"):
        completion = complete(thinker, structured_outputs=YES, skip_special_tokens=False)
    assert said(completion) == (thought, "yes", "stop")


def test_a_grammar_changes_no_token_of_the_thought(speaker, thinker):
    opening = speaker.thinks("\0").partition("\0")[0]
    if speaker.name == "gemma4":  # its template drops a thought that has no end
        opening = "<|channel>"
    fields = {"max_tokens": 40, "temperature": 1, "min_tokens": 40}
    fields["logit_bias"] = {speaker.planner.parsers.thought.end_id: -100}
    with speaker.saying(opening):
        free, held = (complete(thinker, **fields, structured_outputs=form) for form in (None, YES))
    assert held.choices[0].token_ids == free.choices[0].token_ids
    assert len(set(held.choices[0].token_ids)) > 10


def test_a_continued_message_goes_on_where_it_ends(speaker, thinker):
    def continued(content, **extra):
        messages = [*HELLO, {"role": "assistant", "content": content}]
        return said(complete(thinker, messages, continue_final_message=True, **extra))

    start, end = speaker.dialect.tokens.split()[:2]
    with speaker.saying(f"\nmore{end}no"):
        assert continued(speaker.thinks("Hm") + "So", structured_outputs=YES)[:2] == (None, "yes")
        if speaker.name != "gemma4":  # its template drops a thought that has no end
            assert continued(f"{start}Hm", structured_outputs=YES)[:2] == ("\nmore", "yes")


def test_a_raw_completion_keeps_the_thought_in_its_text(speaker, thinker):
    start, end = speaker.dialect.tokens.split()[:2]
    fields = {"structured_outputs": YES, "skip_special_tokens": False}
    for prompt, script, text in [(start, f"Hm{end}", f"Hm{end}"), ("Hi", f"{start}Hm", "")]:
        with speaker.saying(script + "yes"):
            body = thinker.post("/v1/completions", prompt=prompt, **fields).json()
        assert body["choices"][0]["text"] == text + "yes"


@pytest.mark.parametrize("strict", [False, True])
def test_calls_are_read_after_the_thought_and_can_be_sent_back(speaker, thinker, strict):
    tools = [tool("trip", TRIP["function"]["parameters"], strict=strict)]
    script = speaker.thinks(speaker.calls(("trip", {}))) + "On it.\n"
    with speaker.saying(script + speaker.calls(("trip", OSLO), ("trip", OSLO))):
        completion = complete(thinker, tools=tools)
        single = complete(thinker, tools=tools, parallel_tool_calls=False)
    message = completion.choices[0].message
    assert said(completion)[1:] == ("On it.", "tool_calls")
    assert "trip" in message.reasoning
    assert calls_in(message) == calls_in(single.choices[0].message) * 2 == [("trip", OSLO)] * 2
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": "Done"} for c in message.tool_calls
    ]
    again = thinker.answer([*HELLO, message, *results], 1, tools=tools)
    assert speaker.calls(("trip", OSLO)) in speaker.tokenizer.decode(again.prompt_token_ids)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "trip"}}])
def test_a_forced_call_follows_the_thought(speaker, thinker, choice):
    with speaker.saying(speaker.thinks(THOUGHT) + "No tools for me."):
        completion = complete(thinker, tools=[TRIP], tool_choice=choice)
    assert said(completion) == (THOUGHT, None, "tool_calls")
    [(name, arguments)] = calls_in(completion.choices[0].message)
    assert name == "trip"
    jsonschema.validate(arguments, TRIP["function"]["parameters"])


def test_a_call_that_the_model_leaves_unfinished_is_not_reported_as_made(speaker, thinker):
    with speaker.saying(speaker.calls(("trip", OSLO)).partition("34")[0]):
        [choice] = complete(thinker, tools=[TRIP], reasoning_effort="none").choices
    assert choice.finish_reason == "stop"
    assert choice.message.tool_calls[0].function.arguments == '{"city": "12'


@pytest.mark.parametrize(("topology", "role"), [("1E1P1D", "D"), ("1E1PD", "PD")])
@pytest.mark.parametrize("steps", [8, 30], ids=["in the thought", "in the answer"])
def test_a_worker_dies_and_the_answer_resumes_where_it_was(models, topology, role, steps):
    speaker, schema = speaker_of(models, "qwen3"), {"const": {"a": list(range(9))}}
    with serve_locally(speaker.folder, topology) as server, speaker.saying(speaker.thinks(THOUGHT)):
        worker = server.local[f"{role}0"]
        worker.compute.after = steps, worker.die
        completion = complete(server, ask(noise(), "?"), structured_outputs={"json": schema})
        assert server.local[f"{role}0"] is not worker
    reasoning, content, _ = said(completion)
    assert (reasoning, json.loads(content)) == (THOUGHT, schema["const"])


@pytest.mark.parametrize(
    ("form", "answer"),
    [
        ({"regex": "\n[ab]"}, "\na"),
        ({"grammar": 'root ::= "x" [yz]'}, "xy"),
        ({"grammar": 'start: "x" "y"\n%ignore " "'}, "x y"),
        ({"grammar": '{"grammars": [{"name": "g", "lark_grammar": "start: /x/ @g?"}]}'}, "xx"),
    ],
)
def test_every_kind_of_grammar_can_follow_a_thought(speaker, thinker, form, answer):
    with speaker.saying(speaker.thinks("Hm").rstrip("\n") + "\n\n" + answer):
        assert said(complete(thinker, structured_outputs=form)) == ("Hm", answer, "stop")


def test_a_long_thought_stays_within_the_grammar_engines_limits(models):
    planner = speaker_of(models, "qwen3").planner
    thought = planner.parsers.thought
    grammar = thought.before_grammar('start: "a"', [257], may_open=True)
    output = [thought.start_id, *[65] * 100_000, thought.end_id, planner.tokenizer.token_to_id("a")]
    bits = GrammarMatcher(planner.vocabulary, grammar).allowed(output)
    assert int.from_bytes(bits, "little") == 1 << 257


def test_a_model_that_does_not_reason_ignores_the_effort(server):
    completion = server.chat(HELLO, 4, reasoning_effort="high")
    assert completion.choices[0].token_ids == server.answer(HELLO, 4).token_ids
    assert completion.usage.completion_tokens_details is None
    assert server.refusal(HELLO, reasoning_effort="great")["param"] == "reasoning_effort"


@pytest.mark.parametrize("kind", ["input_audio", "audio_url"])
def test_audio_is_refused_by_name(server, kind):
    error = server.refusal(ask("Listen", {"type": kind, kind: {"data": "", "format": "wav"}}))
    assert error["param"] == "messages[0].content[1]"
    assert "audio is not supported" in error["message"]
