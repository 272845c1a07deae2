"""The client's end of the pipe.

Only threads of its own touch the pipe, and callers hand them whole frames. So a Ctrl-C cannot tear
a message, and no caller is ever blocked where it could not notice that the link is dead.
"""

from __future__ import annotations

import functools
import io
import itertools
import os
import shlex
import subprocess
import sysconfig
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import Any, cast

from loomgrad.backend import DeviceError, ForkGuard
from loomgrad.extend import wire_version
from loomgrad_remote.protocol import (
    GREETING,
    HEARTBEAT_SECONDS,
    NO_REPLY,
    Bytes,
    Failure,
    FrameReader,
    ProtocolError,
    frame,
)

_WORKER = "loomgrad-remote-worker"  # one plain word, which a remote shell leaves as it is
# A terminal sends Ctrl-C to the command too. Unlike a session of its own, this lets ssh prompt.
_IGNORING_CTRL_C = "/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh"
_START_SECONDS = 60.0  # time to type a password
_EXIT_SECONDS = 2.0
_MOST_QUEUED_BYTES = 16 << 20
_LOG_BYTES, _LOG_LINES = 8192, 20


class Handle:
    """Names an object of the worker's, which lives until `drop` is called."""

    __slots__ = ("drop", "number")

    def __init__(self, link: Link) -> None:
        self.number = next(link.numbers)
        self.drop = functools.partial(link.post, frame((NO_REPLY, "drop", self.number)))


class OwningHandle(Handle):
    """One that drops its object when it is collected."""

    __slots__ = ()
    __del__ = property(attrgetter("drop"))  # runs no Python code, which could swallow a Ctrl-C


class Link:
    """A worker, started by `command`. Any thread may use it, and commands run in their order."""

    def __init__(self, command: Sequence[str], timeout: float) -> None:
        self.name, self.timeout = shlex.join(command), timeout
        self.numbers = itertools.count(GREETING + 1)
        self._outbox: SimpleQueue[bytes | SimpleQueue[None] | None] = SimpleQueue()
        self.post: Callable[[bytes], None] = self._outbox.put
        """Queues a frame. It never waits or raises."""
        self._queued_bytes = 0
        greeting: SimpleQueue[Any] = SimpleQueue()
        self._waiting = {GREETING: greeting}
        self._log = bytearray()
        self._loss: str | None = None
        self._losing = threading.Lock()
        self._fork_guard = ForkGuard("REMOTE")
        self._start(command)
        try:
            _, theirs, _ = self._wait(greeting, max(timeout, _START_SECONDS))
            if theirs != (ours := wire_version()):
                raise DeviceError(
                    f"`{self.name}` has loomgrad {theirs}, and this machine has {ours}:"
                    " install the same version on both"
                )
        except BaseException:
            self.close()
            raise

    def _start(self, command: Sequence[str]) -> None:
        # A command that stays on this machine finds this installation, activated or not.
        path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        pipe, words = subprocess.PIPE, [*_IGNORING_CTRL_C, *command, _WORKER]
        self.process = subprocess.Popen(
            words, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, env=os.environ | {"PATH": path}
        )
        pipes = self.process.stdin, self.process.stdout, self.process.stderr
        self._stdin, self._stdout, self._stderr = (cast(io.FileIO, each) for each in pipes)
        self._frames = FrameReader(self._stdout.read, self._note)
        self._fork_guard.arm()
        os.register_at_fork(after_in_child=self._close_pipes)  # or they would outlast this process
        self._logger = threading.Thread(target=self._read_log, name="REMOTE log", daemon=True)
        self._logger.start()
        threading.Thread(target=self._write, name="REMOTE writer", daemon=True).start()
        threading.Thread(target=self._read, name="REMOTE reader", daemon=True).start()

    def tell(self, command: str, *arguments: object, payload: Bytes = b"") -> None:
        """Sends a command that has no reply. It waits only if much is still to be written."""
        self._send(frame((NO_REPLY, command, *arguments), payload))

    def ask(self, command: str, *arguments: object, payload: Bytes = b"") -> tuple[Any, bytes]:
        """One round trip: gives the reply's result and payload, or raises its error."""
        number = next(self.numbers)
        try:
            reply = self._waiting[number] = SimpleQueue()
            self._send(frame((number, command, *arguments), payload))
            failure, result, data = self._wait(reply, self.timeout)
        finally:
            self._waiting.pop(number, None)
        if failure is not None:
            raise failure.error(f"on `{self.name}`: ")
        return result, data

    def close(self) -> None:
        self._lose("it was closed")

    def _send(self, data: bytes) -> None:
        self._fork_guard.check()
        if self._loss is not None:
            raise DeviceError(self._loss)
        self.post(data)
        self._queued_bytes += len(data)
        if self._queued_bytes > _MOST_QUEUED_BYTES:
            written: SimpleQueue[None] = SimpleQueue()
            self._outbox.put(written)
            self._wait(written, self.timeout)
            self._queued_bytes = 0

    def _wait(self, box: SimpleQueue[Any], timeout: float) -> Any:
        """Silence is counted in steps, so that time for which this process is stopped is not."""
        silence, progress = 0.0, self._frames.progress
        while self._loss is None:
            with suppress(Empty):
                return box.get(timeout=HEARTBEAT_SECONDS)
            seen, progress = progress, self._frames.progress
            silence = silence + HEARTBEAT_SECONDS if seen == progress else 0.0
            if silence >= timeout:
                self._lose(f"it was silent for {timeout:g} s (LOOM_REMOTE_TIMEOUT)")
        raise DeviceError(self._loss)

    def _lose(self, reason: str) -> None:
        """Ends the command. The first reason is the error of every later use."""
        with self._losing:
            if self._loss is None:
                self._outbox.put(None)
                self.process.kill()
                self.process.wait()
                self._logger.join(_EXIT_SECONDS)
                lines = self._log.decode(errors="replace").strip().splitlines()[-_LOG_LINES:]
                output = "\n    ".join([". Its last output was:", *lines]) if lines else ""
                self._loss = f"no connection to `{self.name} {_WORKER}`: {reason}{output}"

    def _write(self) -> None:
        # A broken pipe is left for the reader to report, which also learns how the command ended.
        with suppress(OSError), io.BufferedWriter(self._stdin) as pipe:
            while (item := self._outbox.get()) is not None:
                if isinstance(item, bytes):
                    pipe.write(item)
                else:
                    item.put(None)
                del item  # which may be large, and would be held until the next
                if self._outbox.empty():
                    pipe.flush()

    def _read(self) -> None:
        with self._stdout:
            try:
                while True:
                    self._deliver(*self._frames.next())
            except EOFError:
                self._lose(self._ending())
            except ProtocolError as error:
                self._lose(str(error))
            except Exception as error:
                self._lose(f"its reply could not be read ({error!r})")

    def _deliver(self, message: list[Any], payload: bytearray) -> None:
        number, error, result = message
        failure = None if error is None else Failure(*map(str, error))
        # Nothing waits for a heartbeat, or for the reply to a question that was interrupted.
        if (box := self._waiting.pop(number, None)) is not None:
            box.put((failure, result, payload))

    def _ending(self) -> str:
        try:
            status = self.process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "it closed the pipe"
        if status == 127:
            return "a program was not on the PATH (status 127)"
        return f"it got signal {-status}" if status < 0 else f"it exited with status {status}"

    def _read_log(self) -> None:
        with self._stderr:
            while data := self._stderr.read(_LOG_BYTES):
                self._note(data)

    def _note(self, output: bytes) -> None:
        self._log += output
        del self._log[:-_LOG_BYTES]

    def _close_pipes(self) -> None:
        for pipe in self._stdin, self._stdout, self._stderr:
            pipe.close()
