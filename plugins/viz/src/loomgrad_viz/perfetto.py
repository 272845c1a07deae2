"""The timeline in Chrome's trace event format, which Perfetto opens."""

from __future__ import annotations

from typing import Any

from loomgrad_viz.answers import titles_of
from loomgrad_viz.records import encode
from loomgrad_viz.trace import Trace


def to_perfetto(trace: Trace) -> bytes:
    """The compiler, replays and each device are threads of one process. Memory is its counter."""
    tracks = {"compiler": 1}
    events: list[dict[str, Any]] = []

    def span(track: str, name: str, start: float, seconds: float, **args: float) -> None:
        thread = tracks.setdefault(track, len(tracks) + 1)
        times = {"ts": start * 1e6, "dur": seconds * 1e6}
        events.append({"ph": "X", "tid": thread, "name": name, "args": args} | times)

    for phase, title in zip(trace.phases, titles_of(trace.phases), strict=True):
        if phase.seconds:
            span("compiler", title, phase.start, phase.seconds)
    replays: dict[int, tuple[float, float]] = {}
    for launch in trace.launches:
        if launch.replay is not None:
            first, _ = replays.get(launch.replay, (launch.start, 0))
            replays[launch.replay] = first, launch.start + launch.seconds
    for number, (first, last) in replays.items():
        span("TinyJit", trace.replays[number], first, last - first)
    memory = None
    for launch in trace.launches:
        giga = max(launch.seconds + launch.earlier, 1e-9) * 1e9
        rates = {"GFLOP/s": launch.flops / giga, "GB/s": launch.nbytes / giga}
        span(launch.device, launch.name, launch.start, launch.seconds, **rates)
        if launch.memory != memory:
            memory, start = launch.memory, launch.start * 1e6
            events.append({"ph": "C", "name": "memory", "ts": start, "args": {"bytes": memory}})
    for track, thread in tracks.items():
        events.append({"ph": "M", "tid": thread, "name": "thread_name", "args": {"name": track}})
    events.append({"ph": "M", "name": "process_name", "args": {"name": trace.program}})
    return encode({"traceEvents": [event | {"pid": 1} for event in events]})
