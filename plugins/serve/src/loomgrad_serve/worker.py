"""Runs the engine in a thread of its own, and passes its events to the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Iterator, Sequence

from loomgrad_serve.engine import Engine, Event, Job
from loomgrad_serve.metrics import Metrics


class Worker:
    """Only the event loop's thread may call its methods."""

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self.engine, self._metrics = engine, metrics
        self._arrived: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._listeners: dict[Job, asyncio.Queue[Event]] = {}
        self._queued_at: dict[Job, float] = {}  # until the first token
        self._thread: threading.Thread | None = None
        metrics.running.set_function(lambda: len(engine.running))
        metrics.waiting.set_function(lambda: len(engine.waiting) + self._arrived.qsize())
        metrics.cache_usage.set_function(lambda: 1 - engine.pool.free / engine.pool.count)

    @property
    def is_alive(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._work, args=[loop], name="engine", daemon=True)
        self._thread.start()
        try:
            yield
        finally:
            self._arrived.put(None)
            self._thread.join()

    @contextlib.contextmanager
    def running(self, jobs: Sequence[Job]) -> Iterator[asyncio.Queue[Event]]:
        """The events of jobs that the engine has checked. Leaving the block cancels them."""
        events: asyncio.Queue[Event] = asyncio.Queue()
        for job in jobs:
            self._listeners[job], self._queued_at[job] = events, time.monotonic()
            self._arrived.put(job)
        try:
            yield events
        finally:
            for job in jobs:
                job.is_cancelled = True
                del self._listeners[job]
                self._queued_at.pop(job, None)

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        engine = self.engine
        while True:
            while engine.is_idle or not self._arrived.empty():
                if (job := self._arrived.get()) is None:
                    return
                engine.add(job)
            preemptions = engine.preemptions
            with self._metrics.step.time():
                events = engine.step()
            self._metrics.preemptions.inc(engine.preemptions - preemptions)
            loop.call_soon_threadsafe(self._deliver, events)

    def _deliver(self, events: list[Event]) -> None:
        self._metrics.generated_tokens.inc(sum(event.error is None for event in events))
        for event in events:
            if (queued_at := self._queued_at.pop(job := event.job, None)) is not None:
                self._metrics.first_token.observe(time.monotonic() - queued_at)
                self._metrics.prompt_tokens.inc(len(job.prompt))
                self._metrics.cached_tokens.inc(job.shared_tokens)
            if job in self._listeners:
                self._listeners[job].put_nowait(event)
