"""The routes."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from loomgrad_models.embeddings import Embedder
from loomgrad_serve.completions import ChatCompletion, Completion, LanguageModel, TextCompletion
from loomgrad_serve.errors import ApiError
from loomgrad_serve.metrics import Metrics
from loomgrad_serve.protocol import (
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    parse,
    texts_in,
)
from loomgrad_serve.worker import Worker

T = TypeVar("T")
_MOST_INPUTS = 2048  # of a request for embeddings, as at OpenAI
_INPUTS_A_TURN = 32  # after which other requests go on, and one whose client has gone ends


class Routes:
    """An ASGI app for `Guard` to run. `models` has at most one language model, by its name.

    Up to `most_held` choices and requests for embeddings are served or kept waiting.
    """

    def __init__(
        self, models: dict[str, LanguageModel | Embedder], most_held: int, metrics: Metrics
    ) -> None:
        self._models, self._metrics, self._created = models, metrics, int(time.time())
        self._held, self._most_held = 0, most_held
        languages = [model for model in models.values() if isinstance(model, LanguageModel)]
        self._worker = Worker(languages[0].engine, metrics) if languages else None
        self._preparing, self._embedding = ThreadPoolExecutor(4), ThreadPoolExecutor(1)
        metrics.held.set_function(lambda: self._held)
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._show_metrics),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._show_model),
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/completions", self._continue, methods=["POST"]),
            Route("/v1/embeddings", self._embed, methods=["POST"]),
        ]
        self._router = Router(routes, redirect_slashes=False, lifespan=self._lifespan)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._router({**scope, "app": self}, receive, send)  # in an app, a 404 is raised
        except HTTPException as error:
            problem = f"{error.detail}: {scope['method']} {scope['path']:.100}"
            raise ApiError(problem, status=error.status_code) from None

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: object) -> AsyncIterator[None]:
        worker = self._worker.started() if self._worker else contextlib.nullcontext()
        with self._preparing, self._embedding, worker:
            yield

    async def _health(self, _: Request) -> Response:
        if self._worker and not self._worker.is_alive:
            raise ApiError("the engine has stopped", status=503)
        return _json({"status": "ok"})

    async def _show_metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _list_models(self, _: Request) -> Response:
        return _json({"object": "list", "data": [*map(self._described, self._models)]})

    async def _show_model(self, request: Request) -> Response:
        self._model(name := request.path_params["name"], object)
        return _json(self._described(name))

    def _described(self, name: str) -> dict[str, object]:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "loomgrad"}

    def _model(self, name: str, kind: type[T]) -> T:
        if name not in self._models:
            problem = f"there is no model {name[:100]!r}, only {' and '.join(self._models)}"
            raise ApiError(problem, "model", 404, "model_not_found")
        if not isinstance(model := self._models[name], kind):
            raise ApiError(f"the model {name} cannot serve this route", "model")
        return model

    async def _chat(self, request: Request) -> Response:
        def prepare() -> Completion:
            asked = parse(request.scope["body"], ChatRequest)
            return ChatCompletion(self._model(asked.model, LanguageModel), asked)

        return await self._complete(request, prepare)

    async def _continue(self, request: Request) -> Response:
        def prepare() -> Completion:
            asked = parse(request.scope["body"], CompletionRequest)
            return TextCompletion(self._model(asked.model, LanguageModel), asked)

        return await self._complete(request, prepare)

    async def _complete(self, request: Request, prepare: Callable[[], Completion]) -> Response:
        keep = request.scope["cleanup"].enter_context
        keep(self._holding(1))
        completion = await asyncio.wrap_future(self._preparing.submit(prepare))
        jobs = [choice.job for choice in completion.choices]
        keep(self._holding(len(jobs) - 1))
        assert self._worker
        events = keep(self._worker.running(jobs))
        if not completion.request.stream:
            return _json(await completion.whole(events))
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        return StreamingResponse(completion.stream(events), headers=headers)

    async def _embed(self, request: Request) -> Response:
        request.scope["cleanup"].enter_context(self._holding(1))
        parsing = self._preparing.submit(parse, request.scope["body"], EmbeddingRequest)
        asked = await asyncio.wrap_future(parsing)
        model, texts = self._model(asked.model, Embedder), texts_in(asked.input, "input")
        if asked.dimensions not in (None, model.width):
            raise ApiError(f"this model's vectors have {model.width} dimensions", "dimensions")
        if len(texts) > _MOST_INPUTS or not all(texts):
            raise ApiError(f"input must be up to {_MOST_INPUTS} texts, and none empty", "input")

        def embed(part: list[str | list[int]]) -> tuple[int, list[Any]]:
            tokens = [model.encode(x, cut=False) if isinstance(x, str) else x for x in part]
            rows = model.of_tokens(tokens).astype("<f4")
            if asked.encoding_format == "float":
                return sum(map(len, tokens)), rows.tolist()
            return sum(map(len, tokens)), [base64.b64encode(x.tobytes()).decode() for x in rows]

        total, vectors = 0, []
        for at in range(0, len(texts), _INPUTS_A_TURN):
            turn = self._embedding.submit(embed, texts[at : at + _INPUTS_A_TURN])
            count, found = await asyncio.wrap_future(turn)
            total += count
            vectors += found
        data = [
            {"object": "embedding", "index": at, "embedding": x} for at, x in enumerate(vectors)
        ]
        usage = {"prompt_tokens": total, "total_tokens": total}
        return _json({"object": "list", "data": data, "model": asked.model, "usage": usage})

    @contextlib.contextmanager
    def _holding(self, count: int) -> Iterator[None]:
        if self._held + count > self._most_held:
            raise ApiError("the queue is full: try again later", None, 429, "rate_limit_exceeded")
        self._held += count
        try:
            yield
        finally:
            self._held -= count


def _json(data: object) -> Response:
    return Response(msgspec.json.encode(data), media_type="application/json")
