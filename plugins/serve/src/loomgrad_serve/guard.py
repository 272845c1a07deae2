"""Checks each request's host, key and body, and watches for its client to leave."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import ipaddress
import logging
import re
from collections.abc import Callable, Collection

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loomgrad_models.errors import ModelError
from loomgrad_serve.errors import ApiError

_BODY_SECONDS = 30
_log = logging.getLogger(__name__)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    """Runs `app` until it has answered or its client has gone, and turns its errors into replies.

    The app finds the body in `scope["body"]`. The `ExitStack` in `scope["cleanup"]` is closed as
    the request ends, however it does.
    """

    def __init__(
        self,
        app: ASGIApp,
        hosts: Collection[str],
        api_key: str | None,
        max_body: int,
        on_status: Callable[[int], None],
    ) -> None:
        self._app, self._api_key, self._max_body = app, api_key, max_body
        self._hosts, self._on_status = {"localhost", *map(str.lower, hosts)}, on_status

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        has_started = False

        async def noting_status(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                self._on_status(message["status"])
            await send(message)

        try:
            self._check(Headers(scope=scope), scope)
            scope["body"] = await self._read(Request(scope, receive))
            with contextlib.ExitStack() as scope["cleanup"]:
                await self._run(scope, receive, noting_status)
        except ClientDisconnect:
            pass
        except Exception as raised:
            if has_started:
                raise
            error = _as_api_error(raised)
            headers = {"Retry-After": "1"} if error.status == 429 else None
            await JSONResponse(error.body(), error.status, headers)(scope, receive, noting_status)

    def _check(self, headers: Headers, scope: Scope) -> None:
        if not self._is_own(host := headers.get("host", "")):
            raise ApiError(f"the host {host[:100]!r} is not allowed: see --allow-host", status=403)
        if self._api_key is not None and scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.encode("latin-1"), self._api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise ApiError("the API key is missing or wrong", None, 401, "invalid_api_key")
        # A web page may post other types to any address, without the browser asking first.
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        if scope["method"] == "POST" and kind != "application/json":
            raise ApiError("the Content-Type must be application/json", status=415)

    def _is_own(self, host: str) -> bool:
        """DNS rebinding needs a name, so any numeric address is safe."""
        name = re.sub(r":\d+$", "", host).lower()
        try:
            ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
        except ValueError:
            return name in self._hosts
        return True

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > self._max_body:
                        raise ApiError(f"the body is over {self._max_body} bytes", status=413)
        except TimeoutError:
            raise ApiError(f"the body took over {_BODY_SECONDS} seconds", status=408) from None
        return bytes(body)

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def nothing_more() -> Message:
            return await asyncio.Future[Message]()

        # After the body, all that can be received is the end of the connection or of the reply.
        gone = asyncio.ensure_future(receive())
        answering = asyncio.ensure_future(self._app(scope, nothing_more, send))
        try:
            await asyncio.wait([gone, answering], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            gone.cancel()
            answering.cancel()


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ModelError):
        return ApiError(str(error))
    _log.error("a request failed", exc_info=error)
    return ApiError("the server failed: see its log", status=500)
