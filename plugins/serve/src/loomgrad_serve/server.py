"""`loomgrad serve`."""

from __future__ import annotations

import os
import socket
import sys
from argparse import Namespace

import uvicorn

from loomgrad.extend import collecting_seldom
from loomgrad_models.embeddings import Embedder
from loomgrad_models.errors import ModelError
from loomgrad_models.language import load
from loomgrad_serve.completions import LanguageModel
from loomgrad_serve.engine import Engine, Sampling
from loomgrad_serve.guard import Guard, is_loopback
from loomgrad_serve.metrics import Metrics
from loomgrad_serve.routes import Routes

_USUAL_TEMPERATURE = 1.0  # OpenAI's
_SHUTDOWN_SECONDS = 10  # for the answers that are under way


def serve(arguments: Namespace) -> int:
    with _bound(arguments) as listener:
        server = make_server(arguments)
        listener.listen()
        host, port = listener.getsockname()[:2]
        _note(f"serving at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        server.run([listener])
    return 0


def _bound(arguments: Namespace) -> socket.socket:
    """Before the model is loaded, so that a mistake shows at once."""
    host, port = arguments.host, arguments.port
    if not is_loopback(host) and _api_key(arguments) is None:
        raise ModelError(f"listening on {host!r} needs a key: set LOOM_API_KEY, or give --api-key")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns off Nagle's algorithm only for a socket that names its protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise ModelError(f"cannot listen on {host}, port {port}: {error}") from None
    return listener


def _api_key(arguments: Namespace) -> str | None:
    return arguments.api_key or os.environ.get("LOOM_API_KEY") or None


@collecting_seldom()
def make_server(arguments: Namespace) -> uvicorn.Server:
    """Loads the models and compiles their passes."""
    if not (arguments.model or arguments.embedding_model):
        raise ModelError("give --model, --embedding-model or both")
    if arguments.max_queue < 0 or arguments.max_bytes < 1:
        raise ModelError("--max-queue must be 0 or more, and --max-bytes 1 or more")
    models: dict[str, LanguageModel | Embedder] = {}
    if arguments.model:
        models[arguments.name or arguments.model] = _language_model(arguments)
    if source := arguments.embedding_model:
        models[source] = Embedder(source, arguments.dtype)
    metrics = Metrics()
    app = Guard(
        Routes(models, arguments.max_batch + arguments.max_queue, metrics),
        [arguments.host, *arguments.allow_host],
        _api_key(arguments),
        arguments.max_bytes,
        lambda status: metrics.responses.labels(status).inc(),
    )
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="on",
        log_level="warning",
        proxy_headers=False,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)


def _language_model(arguments: Namespace) -> LanguageModel:
    model, vocabulary = load(arguments.model, arguments.dtype, frozen=True)
    stated = model.generation_settings
    usual = stated.sampler(_USUAL_TEMPERATURE if stated.temperature is None else None)
    defaults = Sampling(
        usual.temperature,
        usual.top_k,
        usual.top_p or 1.0,
        repetition_penalty=usual.repetition_penalty,
    )
    if unapplied := stated.unapplied:
        _note(f"the model's generation settings ask for {', '.join(unapplied)}: not applied")
    engine = Engine(model, arguments.context, arguments.max_batch, arguments.cache_tokens)
    _note(f"compiling for {engine.max_batch} texts at once, of up to {engine.context} tokens")
    engine.warm_up(defaults)
    return LanguageModel(engine, vocabulary, defaults)


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
