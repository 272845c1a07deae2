"""Hands each message to its method. Only the methods in these tables can be named."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from loomgrad import Context
from loomgrad.extend import OpenDevice, compiler_settings
from loomgrad_remote.protocol import Bytes, Failure
from loomgrad_remote.worker.codegen import CodeGenerator
from loomgrad_remote.worker.devices import Devices
from loomgrad_remote.worker.execution import Executor


@dataclass
class _Timer:
    device: OpenDevice
    seconds: float = 0.0


def _by_name(*methods: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {method.__name__: method for method in methods}


class Server:
    """A method gets its message's arguments, and then the payload if there is one.

    A method that answers gives a result and a payload. An error in any other is a fault of the
    client's or the worker's own, and ends the worker.
    """

    def __init__(self) -> None:
        self._devices = devices = Devices()
        self._executor = run = Executor(devices)
        self._generator = build = CodeGenerator(devices)
        self._commands = _by_name(
            run.allocate, run.part, run.reuse, run.copy_in, run.copy, run.launch, run.graph,
            run.replay, self.drop,
        )  # fmt: skip
        self._preparations = _by_name(run.load, self.start_timing, self.stop_timing)
        self._waits = _by_name(
            devices.devices, run.copy_out, run.synchronize, run.most_threads, self.seconds
        )
        self._questions = _by_name(
            devices.open, build.interests, build.propose, build.claim, build.rewrite, build.render,
            build.assembly,
        )  # fmt: skip
        self._timers: list[_Timer] = []
        self._timed: deque[Callable[[], None]] = deque()
        """Commands that are held back to run in one go, so that the link's delays are not timed."""
        self._seconds = 0.0

    def tell(self, command: str, arguments: list[Any], payload: bytearray) -> None:
        arguments += [payload] if payload else []
        if command in self._preparations:
            self._preparations[command](*arguments)
        elif self._timers:
            self._timed.append(functools.partial(self._commands[command], *arguments))
        else:
            self._executor.finish_loads()
            self._commands[command](*arguments)

    def ask(
        self, command: str, arguments: list[Any], payload: bytearray
    ) -> tuple[Failure | None, object, Bytes]:
        arguments += [payload] if payload else []
        if command in self._waits:
            self._catch_up()
            method, settings = self._waits[command], {}
        else:
            method, theirs = self._questions[command], arguments.pop(0)
            settings = {name: theirs[name] for name in compiler_settings()}
        try:
            with Context(**settings):
                result, data = method(*arguments)
        except Exception as error:
            return Failure.of(error), None, b""
        return None, result, data

    def drop(self, number: int) -> None:
        self._generator.drop(number)
        self._executor.drop(number)

    def start_timing(self, index: int) -> None:
        self._catch_up()
        self._timers.append(_Timer(self._devices[index]))

    def stop_timing(self) -> None:
        self._catch_up()
        self._seconds = self._timers.pop().seconds

    def seconds(self) -> tuple[float, Bytes]:
        self._executor.raise_unreported()
        return self._seconds, b""

    def _catch_up(self) -> None:
        self._executor.finish_loads()
        if not self._timed:
            return
        try:
            seconds = self._timers[-1].device.runtime.time(self._run_timed)
        except Exception as error:
            self._executor.report(Failure.of(error))
            self._run_timed()  # whatever the error kept from running
        else:
            for timer in self._timers:
                timer.seconds += seconds

    def _run_timed(self) -> None:
        while self._timed:
            self._timed.popleft()()
