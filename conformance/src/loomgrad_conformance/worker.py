"""Runs cases in a process of their own, so that a crash or a hang fails one case and no more."""

from __future__ import annotations

import dataclasses
import faulthandler
import glob
import multiprocessing
import os
import shlex
import signal
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, Self

from loomgrad.extend import DeviceError
from loomgrad_conformance import journal
from loomgrad_conformance.report import Outcome, Subject

_GRACE = 1  # seconds, in which a process that is out of time prints its stack
_TIME_TO_EXIT = 30


class _EndedError(Exception):
    """The process gave no answer. The message says why."""


class _Attempt(NamedTuple):
    outcome: Outcome
    notes: journal.Notes
    is_fault: bool
    """Whether it ended in a crash or a `DeviceError`."""


class _Process:
    """A `Session` in another process, whose methods are called through a pipe."""

    def __init__(self, device: str, simulated: bool, blocking: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, device, simulated, blocking))
        self._process.start()
        theirs.close()
        self.timed_out = False
        try:
            self.subject: Subject = self.call("subject")
        except BaseException as error:
            self.close()
            if isinstance(error, _EndedError):
                raise DeviceError(f"while opening {device}, {error}") from None
            raise

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        with suppress(EOFError, OSError):
            self._pipe.send((method, arguments))
            limit = timeout and timeout + _GRACE
            if not wait([self._pipe, self._process.sentinel], limit):
                self._process.kill()
                self.timed_out = True
                raise _EndedError(f"timed out: the case ran for over {timeout:g} s")
            if self._pipe.poll():
                if isinstance(answer := self._pipe.recv(), _Raised):
                    raise answer.error
                return answer
        self.close()
        raise _EndedError(f"the process crashed: {_cause(self._process.exitcode or 0)}")

    def close(self) -> None:
        self._pipe.close()
        self._process.join(_TIME_TO_EXIT)
        self._process.kill()  # a driver may wait for ever for a device that is lost
        self._process.join()

    @property
    def was_interrupted(self) -> bool:
        return self._process.exitcode == -signal.SIGINT


def _cause(exit_code: int) -> str:
    if exit_code >= 0:
        return f"it exited with status {exit_code}"
    name = next((each.name for each in signal.Signals if each == -exit_code), -exit_code)
    return f"it was ended by signal {name} ({signal.strsignal(-exit_code)})"


class Worker:
    """One process with the device open in it. It is replaced when it may have been damaged."""

    def __init__(self, device: str, simulated: bool = False, timeout: float = 300) -> None:
        self._device, self._simulated, self._timeout = device, simulated, timeout
        self._process: _Process | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._process is not None:
            self._process.close()
        self._process = None

    def _started(self, blocking: bool = False) -> _Process:
        if self._process is None:
            self._process = _Process(self._device, self._simulated, blocking)
        return self._process

    def subject(self) -> Subject:
        return self._started().subject

    def case_ids(self, quick: bool) -> list[str]:
        return list(self._started().call("case_ids", quick))

    def run(self, case_id: str) -> Outcome:
        outcome, notes, is_fault = self._attempt(case_id)
        if outcome.status != "failed":
            return outcome
        if is_fault and list(notes.unfinished.values()).count("running") > 1:
            # A device that runs behind the host, or a graph, hides which kernel it was.
            again = self._attempt(case_id, blocking=True)
            self.close()
            if again.is_fault:
                outcome, notes, _ = again
        suspects = [*reversed(notes.unfinished)] or [*filter(None, [notes.last])]
        return dataclasses.replace(
            outcome,
            detail="\n".join([outcome.detail, *_whereabouts(notes, not outcome.sources)]),
            sources=outcome.sources or suspects,
            inputs=notes.inputs,
            rerun=self._command(case_id),
        )

    def _attempt(self, case_id: str, blocking: bool = False) -> _Attempt:
        process, start = self._started(blocking), time.perf_counter()
        with tempfile.TemporaryDirectory(prefix="loomgrad-") as folder:
            (path := Path(folder, "journal")).touch()
            try:
                arguments = case_id, path, self._timeout
                outcome, healthy = process.call("run", *arguments, timeout=self._timeout)
            except _EndedError as error:
                seconds = round(time.perf_counter() - start, 4)
                outcome, healthy = Outcome(case_id, "failed", str(error), seconds), False
            if not healthy:
                self.close()
            notes = journal.read(path) if outcome.status == "failed" else journal.Notes()
        return _Attempt(
            outcome, notes, not (healthy or process.timed_out or process.was_interrupted)
        )

    def _command(self, case_id: str) -> str:
        device = ["--device", self._device, *["--simulate"] * self._simulated]
        if (seed := case_id.removeprefix("programs/")) != case_id:
            return shlex.join(["loomgrad", "fuzz", *device, "--seed", seed, "--count", "1"])
        return shlex.join(["loomgrad", "conformance", *device, "-k", glob.escape(case_id)])


def _whereabouts(notes: journal.Notes, has_died: bool) -> list[str]:
    def title(kernel: str) -> str:
        return kernel.partition(":\n")[0]

    lines = [f"while trying {notes.step}"] if notes.step else []
    lines += [f"it was {stage} {title(each)}" for each, stage in notes.unfinished.items()]
    if has_died and notes.last and not notes.unfinished:
        lines += [f"no kernel was running; the last was {title(notes.last)}"]
    return lines


class _Raised(NamedTuple):
    error: Exception


def _serve(pipe: Connection, device: str, simulated: bool, blocking: bool) -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent reports an interruption
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    from loomgrad_conformance.session import Session  # only this process needs the cases

    session = None
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            try:
                session = session or Session(device, simulated, blocking)
                answer = getattr(session, method)(*arguments)
            except Exception as error:
                error.add_note(f"In the worker:\n{traceback.format_exc(limit=-6)}")
                answer = _Raised(error)
            pipe.send(answer)


def _exit_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
