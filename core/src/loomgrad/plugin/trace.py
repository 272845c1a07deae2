"""Hands trace events to tool plugins, and prints those that `DEBUG` asks for."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from loomgrad.plugin.hooks import hookimpl
from loomgrad.plugin.host import tools
from loomgrad.records.events import Built, Event, FusionRefused, Launched
from loomgrad.settings import DEBUG


def emit(event: Event) -> None:
    tools().hook.loomgrad_trace(event=event)
    if DEBUG.value >= 2:
        for line in _debug_lines(event, DEBUG.value):
            print(line, file=sys.stderr)


class _Collector:
    def __init__(self) -> None:
        self.events: list[Event] = []

    @hookimpl
    def loomgrad_trace(self, event: Event) -> None:
        self.events.append(event)


@contextmanager
def collect_events() -> Iterator[list[Event]]:
    """A list that fills with the events of the block."""
    collector = _Collector()
    tools().register(collector)
    try:
        yield collector.events
    finally:
        tools().unregister(collector)


def _debug_lines(event: Event, level: int) -> Iterator[str]:
    match event:
        case Launched(device, name, flops, nbytes, seconds):
            giga = max(seconds, 1e-9) * 1e9
            rates = f"{flops / giga:10.1f} GFLOP/s {nbytes / giga:8.1f} GB/s"
            yield f"{device:8} {name:48} {seconds * 1e6:10.1f} us {rates}"
        case FusionRefused(node, reason) if level >= 3:
            yield f"storing {node.op.name} {node.dtype.name}{list(node.shape)}: {reason}"
        case Built(_, kernel, template, sources) if level >= 3:
            names = ", ".join(source.signature.name for source in sources)
            yield f"{type(kernel).__name__} built by {template}: {names}"
            if level >= 5:
                yield from (store.render() for store in kernel.stores)
            if level >= 4:
                yield from (source.text for source in sources)
