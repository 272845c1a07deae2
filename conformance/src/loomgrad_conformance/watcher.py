"""Follows each kernel through a device's compiler and runtime, and notes it in the journal."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from loomgrad import Device
from loomgrad.backend import Call, Runtime, Signature, Source
from loomgrad.extend import Built, Event, collect_events
from loomgrad_conformance import journal

_built: dict[int, tuple[Source, str]] = {}  # in this case, by the id of their signatures


def announce(source: Source, template: str) -> None:
    """Names the origin of a function that is about to be compiled."""
    kernel = f"{source.signature.name}, built by {template}:\n{source.text}"
    _built[id(source.signature)] = source, kernel


class Watcher:
    """Wraps methods of the default device's objects, which keep their classes.

    If `blocking`, each launch is waited for, so that a fault comes while its own kernel is noted.
    """

    def __init__(self, blocking: bool) -> None:
        device = Device.default
        self._blocking = blocking
        self._is_asynchronous = type(device.runtime).synchronize is not Runtime.synchronize
        self._loaded: dict[int, str] = {}  # by the id of their handles, which it must not keep
        self._launched: dict[str, None] = {}
        self._unfinished: dict[str, str] = {}
        self._events: list[Event] = []
        self._announced = 0
        self._lock = threading.Lock()
        if not device.fallback:
            _wrap(device.compiler, "compile", self._compile)
        _wrap(device.runtime, "load", self._load)
        _wrap(device.runtime, "launch", self._launch)
        _wrap(device.runtime, "graph", self._graph)
        _wrap(device.runtime, "synchronize", self._wait)
        _wrap(device.allocator, "copy_out", self._wait)

    @contextmanager
    def case(self) -> Iterator[list[Event]]:
        """The block's events."""
        for record in (_built, self._launched, self._unfinished):
            record.clear()
        with collect_events() as events:
            self._events, self._announced = events, 0
            yield events

    def kernels(self) -> list[str]:
        """All that the case built or launched, the unfinished ones first."""
        built = (kernel for _, kernel in self._built().values())
        return list(dict.fromkeys([*self._unfinished, *self._launched, *built]))

    def _built(self) -> dict[int, tuple[Source, str]]:
        with self._lock:
            for event in (new := self._events[self._announced :]):
                if isinstance(event, Built):
                    for source in event.sources:
                        announce(source, event.template)
            self._announced += len(new)
            return dict(_built)

    @contextmanager
    def _working_on(self, kernel: str, stage: str) -> Iterator[None]:
        with self._lock:
            self._unfinished[kernel] = stage
            journal.note(unfinished=dict(self._unfinished))
        yield
        with self._lock:
            self._unfinished.pop(kernel, None)
            journal.note(unfinished=dict(self._unfinished))

    def _compile(self, compile: Callable[[str], bytes], text: str) -> bytes:
        known = (kernel for source, kernel in self._built().values() if source.text == text)
        with self._working_on(next(known, f"a candidate:\n{text}"), "compiling"):
            return compile(text)

    def _load(self, load: Callable[..., Any], binary: bytes, signature: Signature) -> Any:
        _, kernel = self._built().get(id(signature), (None, f"{signature.name}, a candidate:\n"))
        with self._working_on(kernel, "loading"):
            function = load(binary, signature)
        self._loaded[id(function)] = kernel
        return function

    def _start(self, kernels: Sequence[str], start: Callable[..., None], *arguments: Any) -> None:
        self._launched |= dict.fromkeys(kernels)
        self._unfinished |= dict.fromkeys(kernels, "running")
        journal.note(last=kernels[-1], unfinished=dict(self._unfinished))
        start(*arguments)
        if not self._is_asynchronous:
            self._finish()
        elif self._blocking:
            Device.default.runtime.synchronize()

    def _launch(self, launch: Callable[..., None], function: Any, *arguments: Any) -> None:
        self._start([self._kernel_of(function)], launch, function, *arguments)

    def _graph(self, make: Callable[..., Any], calls: Sequence[Call]) -> Any:
        if (graph := None if self._blocking else make(calls)) is not None:
            kernels = [self._kernel_of(call.function) for call in calls]
            _wrap(graph, "replay", functools.partial(self._start, kernels))
        return graph

    def _kernel_of(self, function: Any) -> str:
        return self._loaded.get(id(function), "a function of the backend's own:\n")

    def _wait(self, wait: Callable[..., None], *arguments: Any) -> None:
        wait(*arguments)
        self._finish()

    def _finish(self) -> None:
        with self._lock:
            others = {each: stage for each, stage in self._unfinished.items() if stage != "running"}
            if len(others) < len(self._unfinished):
                self._unfinished = others
                journal.note(unfinished=dict(others))


def _wrap(owner: object, method: str, wrapper: Callable[..., Any]) -> None:
    setattr(owner, method, functools.partial(wrapper, getattr(owner, method)))
