"""What a launch costs when its kernel does next to nothing."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from loomgrad import Device
from loomgrad.backend import Builder, Call, dtypes, scratch
from loomgrad_conformance.bench.results import Ceiling, Latency
from loomgrad_conformance.bench.timing import Timer
from loomgrad_conformance.compare import require
from loomgrad_conformance.direct import Function, allocated, contents

_LAUNCHES = 100


def launch_latency(timer: Timer) -> Latency:
    """The kernel counts its launches, so that one that is dropped shows."""
    runtime, zero = Device.default.runtime, np.zeros(1, np.int32)
    counter, b = scratch(dtypes.int32, 1), Builder("counting")
    b.write(counter, 0, b.read(counter, 0) + 1)
    function, expected = Function(b).handle, 0

    def seconds_of(work: Callable[[], object], launches: int) -> float:
        def counted() -> None:
            nonlocal expected
            expected += launches
            work()

        return timer.best(counted, on_host=True) / launches

    def wait_for_one() -> None:
        runtime.launch(function, buffers, ())
        runtime.synchronize()

    def queue_many() -> None:
        for _ in range(_LAUNCHES):
            runtime.launch(function, buffers, ())

    with allocated(zero) as handle:
        buffers, in_graph = [handle], None
        round_trip, queued = seconds_of(wait_for_one, 1), seconds_of(queue_many, _LAUNCHES)
        if (graph := runtime.graph([Call(function, (0,), ())] * _LAUNCHES)) is not None:
            graph.replay({0: handle}, {})
            expected += _LAUNCHES
            in_graph = seconds_of(lambda: graph.replay({}, {}), _LAUNCHES)
        counted = contents(handle, zero).view(np.uint32).item()
    require(counted == expected % 2**32, f"{counted} of {expected} launches took effect")
    return Latency(round_trip, queued, in_graph)


def launch_ceiling(latency: Latency) -> Ceiling:
    if latency.in_graph is not None and latency.in_graph < latency.queued:
        return Ceiling("launch", "launches", 1 / latency.in_graph, "Runtime.graph")
    return Ceiling("launch", "launches", 1 / latency.queued, "Runtime.launch")
