"""Tool calls and reasoning that a model writes of its own accord, which a random one never does."""

import json
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from loomgrad_models.language import Vocabulary
from loomgrad_serve.choices import Delta
from loomgrad_serve.completions import ChatCompletion, LanguageModel
from loomgrad_serve.engine import Event, Sampling
from loomgrad_serve.errors import ApiError
from loomgrad_serve.protocol import ChatRequest, parse

END, X = 256, '{"x": 1}'
MARKERS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"]
OBJECT = f'{{"name": "f", "arguments": {X}}}'
CALL = f"<tool_call>\n{OBJECT}\n</tool_call>"
PARAMETERS = {"properties": {"x": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
WITH_TOOLS = "{{ tools | tojson }}" + PLAIN + "{{ messages[-1].tool_calls }}"
LLAMA_3 = WITH_TOOLS + 'Answer {"name": function name, "parameters": their values}.'
FORMS = [  # a template, what its model writes, and the number of calls in that
    (PLAIN, f"{CALL}\n{CALL}", 2),
    (WITH_TOOLS + "<tool_call>", f"{CALL}{CALL}", 2),
    (LLAMA_3, f'{{"name": "f", "parameters": {X}}}', 1),
    (LLAMA_3, f'{{"type": "function", "name": "f", "parameters": {X}}}', 1),
    (WITH_TOOLS + "[TOOL_CALLS]", f"[TOOL_CALLS] [{OBJECT}, {OBJECT}]", 2),
    (WITH_TOOLS + "[TOOL_CALLS][ARGS]", f"[TOOL_CALLS]f[ARGS]{X}" * 2, 2),
]


@pytest.fixture(params=["text", "added", "special"])
def tagged(request, tokenizer):
    """With each kind of token that the markers may be."""
    copy = Tokenizer.from_str(tokenizer.to_str())
    adders = {"text": len, "added": copy.add_tokens, "special": copy.add_special_tokens}
    adders[request.param](MARKERS)
    return copy


def chat(tokenizer, template, **fields):
    engine = SimpleNamespace(check=bool, context=999, vocabulary_size=tokenizer.get_vocab_size())
    model = LanguageModel(
        engine, Vocabulary(tokenizer, eos=END, chat_template=template), Sampling()
    )
    asked = {"model": "", "messages": [{"role": "user", "content": "U"}], "tools": TOOLS} | fields
    return ChatCompletion(model, parse(json.dumps(asked), ChatRequest))


def answer(tokenizer, template, text, **fields):
    """What a client gets if the model writes `text`, which the grammar must allow."""
    (choice,), whole = chat(tokenizer, template, **fields).choices, Delta()
    job, tokens = choice.job, tokenizer.encode(text).ids
    for count, token in enumerate(tokens, 1):
        if job.constraint:
            mask = job.constraint.allowed()
            if mask and not int.from_bytes(mask, "little") >> token & 1:
                raise ValueError("the grammar forbids it")
            job.constraint.accept(token)
        finish = "stop" if token == END else "length" if count == len(tokens) else None
        whole.extend(choice.add(Event(job, token, finish=finish)))
    return whole


@pytest.mark.parametrize(("template", "text", "count"), FORMS, ids=range(len(FORMS)))
def test_each_form_is_held_to_its_schema_and_taken_out_of_the_text(tagged, template, text, count):
    for before, choice in ("a<t {[", "auto"), ("", "required"):
        found = answer(tagged, template, f"{before}{text}<end>", tool_choice=choice)
        assert (found.text, found.finish) == (before, "tool_calls")
        assert [x["function"] for x in found.calls] == [{"name": "f", "arguments": X}] * count
        assert all(len(x["id"]) == 9 and x["id"].isalnum() for x in found.calls)
    with pytest.raises(ValueError, match="grammar"):
        answer(tagged, template, text.replace("1", "true"))
    for cut in text[: text.rindex("1")], "a <tool", '{"name": "Ann"}':
        assert answer(tagged, template, cut) == Delta(cut, finish="length")


def chain(length):
    links = {f"d{at}": {"items": {"$ref": f"#/$defs/d{at + 1}"}} for at in range(length)}
    return {"$defs": links | {f"d{length}": {}}, "properties": {"x": {"$ref": "#/$defs/d0"}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (chain(5000), r"5001 different \$refs"),
        ({"required": [*map(str, range(40000))]}, "different names"),
        ({"const": dict.fromkeys(map(str, range(6000)))}, "different names"),
        ({"patternProperties": {f"^{at}$": {} for at in range(101)}}, "101 patternProperties"),
        ({"properties": {"x": {"enum": [0, [2**53 + 1]]}}}, "9007199254740993"),
    ],
    ids=["references", "properties", "constant", "patterns", "integer"],
)
def test_a_schema_that_would_end_the_process_or_be_rounded_is_refused(tokenizer, schema, cause):
    with pytest.raises(ApiError, match=f"in tools: .*{cause}"):
        chat(tokenizer, PLAIN, tools=tools_with(schema))
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    with pytest.raises(ApiError, match=f"in response_format: .*{cause}"):
        chat(tokenizer, PLAIN, response_format=form)


def tools_with(parameters):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def test_parameters_are_an_object_and_may_have_many_definitions(tokenizer):
    assert answer(tokenizer, PLAIN, f"{CALL}<end>", tools=tools_with(chain(240))).calls
    with pytest.raises(ApiError, match='parameters of f need the type "object"'):
        chat(tokenizer, PLAIN, tools=tools_with({"type": "array"}))


def test_a_form_that_would_go_unnoticed_is_refused(tokenizer):
    template = WITH_TOOLS + "to=functions."
    with pytest.raises(ApiError, match="form that is not supported"):
        chat(tokenizer, template)
    assert answer(tokenizer, template, f"{CALL}<end>", tool_choice="required").calls


def test_a_template_that_knows_tools_gets_them_and_another_gets_text(tokenizer):
    def prompt(template, *messages):
        job = chat(tokenizer, template, messages=messages).choices[0].job
        return tokenizer.decode(job.prompt)

    user, results = {"role": "user", "content": "U"}, [{"role": "tool", "content": "R"}] * 2
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}
    call["tool_calls"][0]["function"]["arguments"] = X
    own = prompt(WITH_TOOLS + "<tool_call>", {"role": "developer", "content": "S"}, call)
    assert own.startswith(json.dumps(TOOLS) + "system:S;") and "'arguments': {'x': 1}" in own
    for template in PLAIN, PLAIN + "{# <tool_call> #}":
        first, assistant, last, _ = prompt(template, user, call, *results).split(";")
        assert first.startswith("user:") and first.endswith("\nU") and json.dumps(TOOLS[0]) in first
        assert (assistant, last.count("<tool_response>")) == (f"assistant:{CALL}", 2)


def test_a_variable_that_the_template_does_not_take_is_refused(tokenizer):
    with pytest.raises(ApiError, match="does not take thinking"):
        chat(tokenizer, PLAIN + "{{ enable_thinking }}", chat_template_kwargs={"thinking": False})


def test_the_reasoning_of_gpt_oss_is_set_apart(tokenizer):
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.add_special_tokens(["<|start|>", "<|channel|>", "<|message|>", "<|end|>"])
    text = "<|channel|>analysis<|message|>Hm, é.<|end|>"
    text += "<|start|>assistant<|channel|>final<|message|>Yes, é."
    found = answer(copy, PLAIN, text, tools=None, stop=".")
    assert found == Delta("Yes, é", finish="stop", reasoning="Hm, é.")
