"""From source texts to functions: found on disk, or compiled in threads while more are built."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from loomgrad.plugin.events import Compiled
from loomgrad.plugin.programs import Signature, Source
from loomgrad.plugin.trace import emit, phase
from loomgrad.runtime import disk_cache
from loomgrad.runtime.device import OpenDevice, engine_lock
from loomgrad.runtime.interrupts import Uninterrupted
from loomgrad.settings import DEBUG, VIZ

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

Key: TypeAlias = tuple[str, str]  # a toolchain and a function's text


class Batch:
    """Use it as a context under `compiler_lock`, so that no fork finds its threads at work."""

    def __init__(self) -> None:
        self._jobs: dict[Key, tuple[OpenDevice, Source]] = {}
        self._found: dict[Key, bytes] = {}
        self._waiting: list[Key] = []
        self._started: dict[Key, Future[bytes]] = {}
        self._threads: ThreadPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        if self._threads is not None:
            with Uninterrupted():
                self._threads.shutdown(cancel_futures=True)

    def add(self, device: OpenDevice, source: Source) -> None:
        if (key := (device.toolchain, source.text)) in self._jobs:
            return
        self._jobs[key] = device, source
        if device.target.computes and (hit := disk_cache.get(*key)):
            self._found[key] = hit
        elif device.compiler.parallel:
            self._waiting.append(key)

    def start(self) -> None:
        """Has what was added compiled in the background, as far as its compilers allow."""
        if self._waiting and self._threads is None:
            self._threads = _thread_pool()
        while self._waiting and self._threads:
            try:
                job = self._threads.submit(self._compile, key := self._waiting.pop(0))
            except RuntimeError:  # no thread can start, or Python is exiting: `finish` compiles it
                continue
            self._started[key] = job

    @phase("compile")
    def finish(self) -> dict[Key, bytes]:
        if len(self._waiting) > 1:  # this thread can compile a single one
            self.start()
        missing = [key for key in self._jobs if key not in self._found]
        fresh = {key: self._compile(key) for key in missing if key not in self._started}
        fresh |= {key: job.result() for key, job in self._started.items()}
        for key, (device, source) in self._jobs.items():
            if key in fresh and device.target.computes:
                disk_cache.put(*key, fresh[key])
            is_shown = VIZ.value or DEBUG.value >= 7
            assembly = device.compiler.assembly(source.text) if is_shown else None
            emit(Compiled(device.name, source, key in self._found, assembly))
        return self._found | fresh

    def _compile(self, key: Key) -> bytes:
        device, source = self._jobs[key]
        with Uninterrupted():  # a library's bindings may otherwise free an object twice
            return device.compiler.compile(source.text)


def load(
    kernels: Sequence[tuple[OpenDevice, Sequence[Source]]], binaries: Mapping[Key, bytes]
) -> list[tuple[tuple[Signature, Any], ...]]:
    """Each kernel's functions, with their signatures."""
    jobs = [(device, source) for device, sources in kernels for source in sources]

    def load_one(job: tuple[OpenDevice, Source]) -> tuple[Signature, Any]:
        device, source = job
        binary = binaries[device.toolchain, source.text]
        return source.signature, device.runtime.load(binary, source.signature)

    with engine_lock, Uninterrupted():
        if len(jobs) > 1 and all(device.runtime.loads_in_parallel for device, _ in jobs):
            with _thread_pool() as threads:
                functions = threads.map(load_one, jobs)
        else:
            functions = map(load_one, jobs)
        return [tuple(next(functions) for _ in sources) for _, sources in kernels]


def _thread_pool() -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(os.cpu_count())
