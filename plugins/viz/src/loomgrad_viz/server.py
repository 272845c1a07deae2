"""`loomgrad viz`: serves the page and one trace, to this machine alone."""

from __future__ import annotations

import inspect
import re
import sys
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

from loomgrad.extend import LoomError
from loomgrad_viz.answers import QUESTIONS, Answers
from loomgrad_viz.files import newest_trace
from loomgrad_viz.perfetto import to_perfetto
from loomgrad_viz.records import encode
from loomgrad_viz.trace import Trace, read_trace

_PAGE = Path(__file__).with_name("page")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_BUNDLE = {
    f"/{path.relative_to(_PAGE).as_posix()}": path
    for path in _PAGE.rglob("*")
    if path.suffix in _TYPES
} | {"/": _PAGE / "index.html"}
# Another name that leads here belongs to a website that wants to read the trace.
_OUR_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def viz(file: Path | None, port: int, perfetto: Path | None) -> int:
    file = file or newest_trace()
    trace = read_trace(file)
    if trace.is_cut:
        print(f"{file} is cut short, and only its whole records are read", file=sys.stderr)
    if perfetto is not None:
        try:
            if perfetto.exists() and perfetto.samefile(file):
                raise LoomError(f"{perfetto} is the trace itself: export to another file")
            perfetto.write_bytes(to_perfetto(trace))
        except OSError as error:
            raise LoomError(f"cannot write {perfetto}: {error.strerror}") from None
        return 0
    try:
        server = Server(trace, port)
    except (OSError, OverflowError) as error:
        raise LoomError(f"cannot serve on port {port}: {error}") from None
    with server:
        if trace.started is not None:
            print(f"{trace.program} started on {time.ctime(trace.started)}")
        print(f"{file} is at http://127.0.0.1:{server.server_port}/ until Ctrl-C", flush=True)
        server.serve_forever()
    return 0


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # the page asks for all its modules at once

    def __init__(self, trace: Trace, port: int) -> None:
        self.trace, self.answers = trace, Answers(trace)
        super().__init__(("127.0.0.1", port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    error_message_format = (
        '<!doctype html><title>loomgrad viz</title><link rel="icon" href="/icon.svg">'
        '<link rel="stylesheet" href="/style.css">'
        '<p class="problem">%(message)s. <a href="/">Open the trace</a></p>'
    )

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if not _OUR_HOST.fullmatch(self.headers.get("Host", "")):
            self.send_error(HTTPStatus.FORBIDDEN, "Open this page as 127.0.0.1 or localhost")
        elif path in _BUNDLE:
            self._send(_BUNDLE[path].read_bytes(), _TYPES[_BUNDLE[path].suffix])
        elif path == "/perfetto.json":
            self._send(to_perfetto(self.server.trace), "application/json")
        elif path.startswith("/api/") and (name := path.removeprefix("/api/")) in QUESTIONS:
            self._answer(name, query)
        else:
            self.send_error(HTTPStatus.NOT_FOUND, "The viewer has no such page")

    def _answer(self, name: str, query: str) -> None:
        method = getattr(self.server.answers, name)
        try:
            numbers = {key: int(value) for key, value in parse_qsl(query)}
            inspect.signature(method).bind(**numbers)
        except (TypeError, ValueError):
            self.send_error(HTTPStatus.BAD_REQUEST, "These are not the question's numbers")
            return
        try:
            self._send(encode(method(**numbers)), "application/json")
        except LookupError:
            self.send_error(HTTPStatus.NOT_FOUND, "The trace has no such part")

    def _send(self, body: bytes, content_type: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def end_headers(self) -> None:
        """Also for an error, since the page must first know that the trace is still its own."""
        self.send_header("X-Trace", self.server.trace.identity.hexdigest())
        super().end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass
