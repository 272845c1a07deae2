"""Tool calls that a model makes of its own accord, which a random one never does."""

import json

import pytest
from tokenizers import Tokenizer

from loomgrad_serve.choices import Choice, Delta
from loomgrad_serve.engine import Event, Job
from loomgrad_serve.grammars import Grammars
from loomgrad_serve.protocol import ChatRequest, Function, parse
from loomgrad_serve.tool_calls import CLOSE, OPEN, conversation

CALL = f'{OPEN}\n{{"name": "f", "arguments": {{"x": 1}}}}\n{CLOSE}'
FUNCTION = Function("f", parameters={"properties": {"x": {"type": "integer"}}})


@pytest.fixture(params=["text", "added", "special"])
def tagged(request, tokenizer):
    """With each kind of token that the tags may be."""
    copy = Tokenizer.from_str(tokenizer.to_str())
    adders = {"text": len, "added": copy.add_tokens, "special": copy.add_special_tokens}
    adders[request.param]([OPEN, CLOSE])
    return copy


def answer(tokenizer, text, finish):
    choice, whole = Choice(job := Job([0], 99), tokenizer, [], ["f"]), Delta()
    *tokens, last = tokenizer.encode(text).ids
    for event in [*(Event(job, token) for token in tokens), Event(job, last, finish=finish)]:
        whole.extend(choice.add(event))
    return whole.text, [call["function"] for call in whole.calls], whole.finish


def test_whole_calls_are_taken_out_of_the_text(tagged):
    called = {"name": "f", "arguments": '{"x": 1}'}
    assert answer(tagged, f"a<t {CALL}\n{CALL}<end>", "stop") == (
        "a<t ",
        [called] * 2,
        "tool_calls",
    )
    for text in CALL[:30], CALL.replace('"f"', '"g"'), "a <tool":
        assert answer(tagged, text, "length") == (text, [], "length")


def test_the_grammar_holds_from_the_opening_tag_on(tagged):
    constraint = Grammars(tagged, 257, [256]).constraint(None, [FUNCTION], False, True)
    follower = constraint.copy()
    assert constraint.allowed() is None
    for token in tagged.encode(f"Well: {CALL}\n{CALL}").ids:
        constraint.accept(token)
    assert int.from_bytes(constraint.allowed(), "little") >> 256 & 1
    with pytest.raises(ValueError, match="grammar"):
        for token in tagged.encode(CALL.replace("1", "true")).ids:
            follower.accept(token)


def test_a_template_that_knows_tools_gets_them_and_another_gets_text():
    call = {"id": "1", "function": {"name": "f", "arguments": '{"x": 1}'}}
    tools = [{"type": "function", "function": {"name": "f"}}]
    messages = [{"role": "developer", "content": "S"}, {"role": "assistant", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": each} for each in "12"]
    request = parse(json.dumps({"model": "", "messages": messages, "tools": tools}), ChatRequest)
    given, listed = conversation(request, OPEN)
    assert (given[1]["tool_calls"][0]["function"]["arguments"], listed) == ({"x": 1}, tools)
    (system, assistant, user), listed = conversation(request, "")
    assert (system["content"][:2], assistant["content"], listed) == ("S\n", CALL, [])
    assert json.dumps(tools[0]) in system["content"]
    assert user["content"].count("<tool_response>") == 2
