"""`loomgrad-remote-worker`: serves one client on its standard streams, until they close."""

from __future__ import annotations

import faulthandler
import functools
import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from loomgrad import Context
from loomgrad.extend import wire_version
from loomgrad_remote.protocol import (
    GREETING,
    HEARTBEAT_SECONDS,
    NO_REPLY,
    Bytes,
    Failure,
    FrameReader,
    frame,
)
from loomgrad_remote.worker.server import Server

_EXIT_SECONDS = 1.0  # for an orderly exit


class _Pipe:
    """Takes the standard streams for itself, so that no library's print gets into them."""

    def __init__(self) -> None:
        self._input, self._output = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._writing = threading.Lock()
        self._frames = FrameReader(functools.partial(os.read, self._input), lambda _: None)
        self._is_waiting = False
        threading.Thread(target=self._beat, daemon=True).start()

    def receive(self) -> tuple[list[Any], bytearray]:
        self._is_waiting = True
        received = self._frames.next()
        self._is_waiting = False
        return received

    def send(self, number: int, error: Failure | None, result: object, payload: Bytes) -> None:
        rest = memoryview(frame((number, error, result), payload))
        with self._writing:
            while rest:
                rest = rest[os.write(self._output, rest) :]

    def _beat(self) -> None:
        """An idle worker is silent, so that a link which is dead one way shows as dead too."""
        progress = 0
        with suppress(OSError):
            while True:
                time.sleep(HEARTBEAT_SECONDS)
                seen, progress = progress, self._frames.progress
                if seen != progress or not self._is_waiting:
                    self.send(NO_REPLY, None, None, b"")
        time.sleep(_EXIT_SECONDS)
        os._exit(0)  # the client has gone, and the kernel that is running may never end


def _forget_remote() -> None:
    """The client's environment may be inherited, and its choice of REMOTE is not the worker's."""
    for name in "LOOM_DEVICE", "DEV":
        if os.environ.get(name, "").strip().upper().partition(":")[0] == "REMOTE":
            del os.environ[name]
    for name in "REMOTE", "LOOM_REMOTE":
        os.environ.pop(name, None)


def main() -> None:
    if sys.stdin.isatty():
        sys.exit("this program needs a pipe and no terminal: LOOM_REMOTE starts it")
    _forget_remote()
    pipe, server = _Pipe(), Server()
    faulthandler.enable(all_threads=False)
    with suppress(EOFError, BrokenPipeError), Context(DEBUG=0, VIZ=0):
        pipe.send(GREETING, None, wire_version(), b"")
        while True:
            _serve_one(pipe, server)


def _serve_one(pipe: _Pipe, server: Server) -> None:
    (number, command, *arguments), payload = pipe.receive()
    if number == NO_REPLY:
        server.tell(command, arguments, payload)
    else:
        pipe.send(number, *server.ask(command, arguments, payload))
