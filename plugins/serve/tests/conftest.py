"""A server on the loopback address, with a small Llama of random weights."""

import argparse
import contextlib
import socket
import threading
import urllib.request

import openai
import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from loomgrad_serve.plugin import add_arguments
from loomgrad_serve.server import make_server

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function.arguments.city }}{% endfor %}"
    "<end>{% endfor %}a:"
)


@pytest.fixture(scope="session")
def tokenizer():
    """One token for each byte, and 256 for the end."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: at for at, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


@pytest.fixture(scope="session")
def saved(tmp_path_factory, tokenizer):
    """Makes a model, and gives its folder and transformers' model."""

    def make(model_type, kind=transformers.AutoModelForCausalLM, **options):
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "vocab_size": 257, "max_position_embeddings": 512}
        config = transformers.AutoConfig.for_model(
            model_type, bos_token_id=256, eos_token_id=256, initializer_range=0.3, **sizes | options
        )
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = kind.from_config(config).eval().requires_grad_(False)
        model.save_pretrained(folder := tmp_path_factory.mktemp(model_type))
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        return folder, model

    return make


@pytest.fixture(scope="session")
def llama(saved):
    return saved("llama", num_key_value_heads=2)


@pytest.fixture(scope="session")
def greedy():
    """The tokens that transformers adds to a prompt."""

    def generate(model, prompt, count, **options):
        ids = torch.tensor([prompt])
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options
        )
        return output[0, len(prompt) :].tolist()

    return generate


@pytest.fixture(scope="session")
def serving():
    """Runs a server in a thread, and gives a client of it."""

    @contextlib.contextmanager
    def run(*options):
        add_arguments(parser := argparse.ArgumentParser())
        server = make_server(parser.parse_args([*map(str, options), "--api-key", "key"]))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            direct = openai.DefaultHttpxClient(trust_env=False)
            thread.start()
            with openai.OpenAI(base_url=url, api_key="key", http_client=direct) as client:
                yield client.with_options(max_retries=0, timeout=300)
            server.should_exit = True
            thread.join()

    return run


@pytest.fixture(scope="module")
def client(serving, llama):
    """Its cache is so small that eight answers do not fit."""
    limits = "--context 480 --cache-tokens 480 --max-batch 8 --max-queue 4 --max-bytes 20000"
    with serving("--model", llama[0], "--name", "tiny", *limits.split()) as client:
        yield client


@pytest.fixture(scope="module")
def metrics(client):
    def read():
        url = str(client.base_url.join("/metrics"))
        request = urllib.request.Request(url, headers={"Authorization": "Bearer key"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return {x.name.removeprefix("loomgrad_"): x.value for f in families for x in f.samples}

    return read
