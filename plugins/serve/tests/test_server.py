"""The official client drives the server."""

import argparse
import gc
import http.client
import json
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from loomgrad import GlobalCounters
from loomgrad_models.errors import ModelError
from loomgrad_serve.plugin import add_arguments
from loomgrad_serve.server import serve

HELLO = [{"role": "user", "content": "Héllo"}]
WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "hot": {"type": "boolean"}},
    "required": ["city", "hot"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
NO_END = {"256": -100}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # /v1/completions, says the client


def chat(client, messages=HELLO, **options):
    options = {"model": "tiny", "temperature": 0, "max_tokens": 12} | options
    return client.chat.completions.create(messages=messages, **options)


def complete(client, prompt, **options):
    return client.completions.create(prompt=prompt, **{"model": "tiny", "temperature": 0} | options)


def send(client, body, path="/v1/chat/completions", method="POST", **headers):
    """Gives the connection, with the reply unread."""
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=300)
    usual = {"Authorization": "Bearer key", "Content-Type": "application/json"}
    connection.request(method, path, body, usual | headers)
    return connection


def ask(*arguments, **headers):
    reply = (connection := send(*arguments, **headers)).getresponse()
    status, body = reply.status, json.loads(reply.read())
    connection.close()
    return status, body


def body(**fields):
    return json.dumps({"model": "tiny", "messages": HELLO} | fields)


def wait_until_idle(metrics):
    while any((now := metrics())[x] for x in ("held", "running", "waiting", "cache_usage_ratio")):
        time.sleep(0.01)
    return now


def test_chat_matches_transformers_whole_and_streamed(client, llama, tokenizer, greedy):
    prompt = tokenizer.encode("u:Héllo<end>a:").ids
    expected = tokenizer.decode(greedy(llama[1], prompt, 12))
    whole = chat(client)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        expected,
        "length",
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 12)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant"
    assert (chunks[-1].choices[0].finish_reason, last.usage) == ("length", whole.usage)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]


def test_a_long_prompt_is_run_in_pieces_and_then_shared(client, llama, tokenizer, greedy):
    start = random.Random(0).choices(range(256), k=300)
    for prompt, shared in (start, 0), (start[:290] + [1, 2, 3], 288), (start[:33], 32):
        reply = complete(client, prompt, max_tokens=6)
        assert reply.choices[0].text == tokenizer.decode(greedy(llama[1], prompt, 6))
        assert reply.usage.prompt_tokens_details.cached_tokens == shared


def test_eight_clients_get_the_text_that_each_would_get_alone(client, metrics):
    def answer(number):
        prompt = "a shared start of over a page " + "abc"[number % 3] * 5 * number
        options = {"temperature": number % 2, "seed": number, "frequency_penalty": number // 4}
        return complete(client, prompt, max_tokens=24, logit_bias=NO_END, **options).choices[0].text

    alone = [answer(number) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, range(8))) == alone
    assert len(set(alone)) == 8
    # One request's choices arrive together, and so are sure to outgrow the cache.
    before = metrics()["preemptions_total"]
    options = {"max_tokens": 20, "logit_bias": NO_END, "presence_penalty": 1}
    prompts = [letter * 40 for letter in "abcdefgh"]
    together = [x.text for x in complete(client, prompts, **options).choices]
    assert metrics()["preemptions_total"] > before
    assert together == [complete(client, x, **options).choices[0].text for x in prompts]


def test_stop_strings_end_the_text_and_are_never_sent(client, tokenizer):
    letters = {str(tokenizer.token_to_id(letter)): 100 for letter in "abcdefgh"}
    options = {"max_tokens": 30, "logit_bias": letters, "temperature": 2, "seed": 1}
    text = complete(client, "x", **options).choices[0].text
    stops = [text[12:15], text[4:6] + "!"]
    chunks = list(complete(client, "x", stop=stops, stream=True, echo=True, **options))
    assert "".join(x.choices[0].text for x in chunks) == "x" + text[: text.index(stops[0])]
    assert chunks[-1].choices[0].finish_reason == "stop"
    ended = chat(client, logit_bias={"256": 100}).choices[0]
    assert (ended.message.content, ended.finish_reason) == ("", "stop")


def test_seeds_repeat_and_choices_differ(client):
    first, again, other = (
        [x.message.content for x in chat(client, temperature=1, seed=seed, n=2).choices]
        for seed in (1, 1, -1)
    )
    assert first == again
    assert len({*first, *other}) == 4


def test_logprobs_match_transformers(client, llama, tokenizer, greedy):
    prompt = tokenizer.encode("u:Héllo<end>a:").ids
    logits = llama[1](torch.tensor([prompt + greedy(llama[1], prompt, 4)])).logits[0, -5:-1]
    expected = logits.log_softmax(-1).topk(3).values
    choice = chat(client, max_tokens=4, logprobs=True, top_logprobs=3).choices[0]
    scored = choice.logprobs.content
    found = [[each.logprob for each in token.top_logprobs] for token in scored]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    spelt = bytes(byte for token in scored for byte in token.bytes)
    assert spelt.decode(errors="replace") == choice.message.content
    older = complete(client, prompt, max_tokens=4, logprobs=3).choices[0].logprobs
    np.testing.assert_allclose(older.token_logprobs, expected[:, 0], atol=1e-4)
    assert [len(each) for each in older.top_logprobs] == [3] * 4


def test_the_repetition_penalty_matches_transformers(client, llama, tokenizer, greedy):
    prompt = [*range(0, 256, 3)]
    expected = greedy(llama[1], prompt, 20, repetition_penalty=3.0)
    reply = complete(client, prompt, max_tokens=20, extra_body={"repetition_penalty": 3})
    assert reply.choices[0].text == tokenizer.decode(expected)
    assert expected != greedy(llama[1], prompt, 20)


def test_an_answer_fits_its_schema(client):
    form = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER}}
    for choice in chat(client, response_format=form, max_tokens=60, temperature=1, n=3).choices:
        answer = json.loads(choice.message.content)
        assert (answer["city"] in ("Oslo", "Lima"), type(answer["hot"])) == (True, bool)
        assert choice.finish_reason == "stop"


def test_a_tool_is_called_and_its_result_is_taken(client):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    options |= {"model": "tiny", "max_tokens": 90, "temperature": 0}
    choice = chat(client, **options).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, [*json.loads(call.function.arguments)]) == (
        "weather",
        ["city", "hot"],
    )
    with client.chat.completions.stream(messages=HELLO, **options) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments
    result = {"role": "tool", "tool_call_id": call.id, "content": "warm"}
    later = chat(client, [*HELLO, choice.message, result], max_tokens=1)
    assert later.usage.prompt_tokens == len("u:Héllo.a:<tool_call>Oslo.t:warm.a:".encode())


def test_a_special_token_in_a_message_stays_text(client, llama, tokenizer, greedy):
    prompt = [*tokenizer.encode("u:<en").ids, *tokenizer.encode("d><end>a:").ids]
    reply = chat(client, [{"role": "user", "content": [{"type": "text", "text": "<end>"}]}])
    assert reply.usage.prompt_tokens == len(prompt) == 10
    assert reply.choices[0].message.content == tokenizer.decode(greedy(llama[1], prompt, 12))


BAD = [
    ("{", 400, "JSON"),
    ("[]", 400, "not an object"),
    ("[" * 5000 + "]" * 5000, 400, "JSON"),
    ('{"model": "\\ud800"}', 400, "JSON"),
    (" " * 20001, 413, "20000 bytes"),
    (body(model="other"), 404, "only tiny"),
    (body(messages=[]), 400, "messages"),
    (body(messages=[{"role": "user"}]), 400, "content"),
    (body(messages=[{"role": "user", "content": [{"type": "image_url"}]}]), 400, "image_url"),
    (body(messages=[{"role": "user", "content": "a" * 500}]), 400, "context of 480"),
    (body(temperature=-1), 400, "temperature"),
    (body(max_tokens=0), 400, "max_tokens"),
    (body(n=17), 400, "`n`"),
    (body(n=13), 429, "queue is full"),
    (body(stop=[""]), 400, "stop"),
    (body(logit_bias={"257": 1}), 400, "token 257"),
    (body(top_logprobs=2), 400, "needs logprobs"),
    (body(min_p=0.1), 400, "min_p is not supported"),
    (body(reasoning_effort="low"), 400, "reasoning_effort"),
    (body(tool_choice="required"), 400, "tool_choice"),
    (
        body(response_format={"type": "json_schema", "json_schema": {"schema": {"$ref": "#"}}}),
        400,
        "cannot follow",
    ),
    (
        body(response_format={"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}),
        400,
        "schema in response_format",
    ),
]


def test_bad_input_gets_an_error_that_names_its_cause(client):
    for text, expected, cause in BAD:
        status, reply = ask(client, text)
        assert (status, [*reply["error"]]) == (expected, ["message", "type", "param", "code"])
        assert cause in reply["error"]["message"]
    with pytest.raises(openai.BadRequestError) as raised:
        complete(client, "a", suffix="b")
    assert raised.value.param == "suffix"
    with pytest.raises(openai.BadRequestError, match="cannot serve"):
        client.embeddings.create(model="tiny", input="a")
    assert [ask(client, "", path, "GET")[0] for path in ("/nothing", "/v1/completions")] == [
        404,
        405,
    ]


def test_the_host_the_key_and_the_type_are_checked(client):
    def status(**headers):
        return ask(client, body(max_tokens=1), **headers)[0]

    assert [status(Host=x) for x in ("localhost:1", "[::1]:1", "other.invalid")] == [200, 200, 403]
    assert [status(Authorization=x) for x in ("", "Bearer é", "Basic key")] == [401] * 3
    assert status(**{"Content-Type": "text/plain"}) == 415
    assert ask(client, "", "/health", "GET", Authorization="") == (200, {"status": "ok"})


def test_another_address_needs_a_key(monkeypatch):
    monkeypatch.delenv("LOOM_API_KEY", raising=False)
    monkeypatch.setattr("socket.socket", None)  # it is refused before any is opened
    add_arguments(parser := argparse.ArgumentParser())
    with pytest.raises(ModelError, match="needs a key"):
        serve(parser.parse_args(["--model", "m", "--host", "0.0.0.0"]))


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_slot(client, metrics, stream):
    before = wait_until_idle(metrics)["generated_tokens_total"]
    connection = send(client, body(stream=stream, n=12, logit_bias=NO_END))
    while metrics()["generated_tokens_total"] == before:
        time.sleep(0.001)
    connection.close()
    assert wait_until_idle(metrics)["generated_tokens_total"] - before < 12 * (480 - 11)


@pytest.mark.extended
def test_embeddings_match_transformers(serving, saved, tokenizer):
    folder, model = saved("bert", transformers.AutoModel)
    texts = ["one", "and a longer one"]
    tokens = [tokenizer.encode(text).ids for text in texts]
    expected = [model(torch.tensor([each])).last_hidden_state[0].mean(0) for each in tokens]
    with serving("--embedding-model", folder) as client:
        for options in {"input": texts}, {"input": tokens, "encoding_format": "float"}:
            reply = client.embeddings.create(model=str(folder), **options)
            np.testing.assert_allclose([x.embedding for x in reply.data], expected, atol=1e-4)
            assert reply.usage.prompt_tokens == 19
        assert (
            client.embeddings.create(model=str(folder), input="a" * 512).usage.total_tokens == 512
        )
        with pytest.raises(openai.BadRequestError, match="more than the model's 512 tokens"):
            client.embeddings.create(model=str(folder), input=["a", "a" * 513])
        for options in {"input": "a", "dimensions": 3}, {"input": [999]}, {"input": ""}:
            with pytest.raises(openai.BadRequestError):
                client.embeddings.create(model=str(folder), **options)


@pytest.mark.extended
def test_a_thousand_requests_lose_no_reply_and_leak_no_memory(client, metrics):
    patient = client.with_options(max_retries=20)  # the queue may be full of those that have left

    def answer(number):
        messages = [{"role": "user", "content": str(number % 20) * (number % 20 + 1)}]
        chunks = chat(patient, messages, temperature=1, seed=number % 20, max_tokens=6, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    def request(number):
        if number % 3 == 0:
            assert answer(number) == expected[number % 20]
        elif number % 3 == 1:
            text, status, _ = BAD[number // 3 % len(BAD)]
            assert ask(client, text)[0] in (status, 429)
        else:
            connection = send(client, body(stream=number % 2 == 0, logit_bias=NO_END))
            if number % 4 == 0:
                connection.getresponse().close()
            connection.close()

    def memory_after(count):
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(request, range(count)))
        request(0)  # so that the latest step is always the same
        wait_until_idle(metrics)
        gc.collect()
        for _ in range(30):  # until the connections that are kept alive have expired
            if not any(type(each) is AutoHTTPProtocol for each in gc.get_objects()):
                break
            time.sleep(1)
            gc.collect()
        # These two caches of Python's are bounded, but take thousands of requests to fill.
        re.purge()
        sys._clear_type_cache()
        gc.collect()
        return np.array([sys.getallocatedblocks(), GlobalCounters.mem_used])

    expected = [answer(number) for number in range(20)]
    before = memory_after(200)
    # A leak shows in every round. What is kept for each new length stops growing.
    for _ in range(4):
        blocks, device_bytes = (after := memory_after(1000)) - before
        if blocks < 1000 and device_bytes <= 0:
            break
        before = after
    assert blocks < 1000  # under one object for each request
    assert device_bytes <= 0
