"""Runs a schedule's steps: one by one, timed, or as device graphs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter, is_not
from typing import Any, NamedTuple, TypeAlias

from loomgrad.dtype import Scalar
from loomgrad.plugin.events import Launched
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.protocols import Call, Graph, Runtime
from loomgrad.plugin.steps import Copy, Invoke, Launch
from loomgrad.plugin.trace import emit
from loomgrad.runtime.buffer import Buffer, DeviceMemory
from loomgrad.runtime.counters import GlobalCounters
from loomgrad.runtime.device import Device, OpenDevice
from loomgrad.runtime.kernel_cache import Loaded

_handle_of = attrgetter("handle")


class Bound(NamedTuple):
    """One function of a Launch. The last one carries the kernel's counts."""

    device: OpenDevice
    call: Call
    kernel: Kernel
    name: str
    flops: int
    nbytes: int


Ready: TypeAlias = Bound | Copy | Invoke
Launcher: TypeAlias = Callable[[Sequence[Buffer], Sequence[Scalar]], None]


def bind(step: Launch, loaded: Loaded) -> Iterator[Bound]:
    functions, scratch, flops, nbytes, _ = loaded
    own = range(len(step.buffers) - len(scratch))
    slots = dict(zip([*own, *scratch], step.buffers, strict=True))
    for number, (signature, function) in enumerate(functions, 1):
        buffers = tuple(slots[memory.arg.slot] for memory in signature.buffers)
        scalars = tuple(step.scalars[step.kernel.variables.index(v)] for v in signature.variables)
        counts = (flops, nbytes) if number == len(functions) else (0, 0)
        call = Call(function, buffers, scalars)
        yield Bound(Device[step.device], call, step.kernel, signature.name, *counts)


def launcher_of(steps: Sequence[Ready]) -> Launcher:
    """What runs them one by one."""
    launchers = list(map(_launcher, steps))

    def run_all(buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
        for launch in launchers:
            launch(buffers, scalars)

    return launchers[0] if len(launchers) == 1 else run_all


def _launcher(step: Ready) -> Launcher:
    if not isinstance(step, Bound):
        return functools.partial(_run_on_host, step)
    (function, slots, numbers), runtime = step.call, step.device.runtime

    def launch(buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
        handles = []
        for slot in slots:
            handles.append(buffers[slot].handle)
        runtime.launch(function, handles, [*map(scalars.__getitem__, numbers)] if numbers else ())

    return launch


def _run_on_host(step: Copy | Invoke, buffers: Sequence[Buffer], _: Sequence[Scalar]) -> None:
    if isinstance(step, Copy):
        buffers[step.buffers[0]].copy_from(buffers[step.buffers[1]], step.nbytes)
    else:
        given = zip(map(buffers.__getitem__, step.buffers), step.sizes, strict=True)
        step.function(*itertools.starmap(_as_device_memory, given))


def _as_device_memory(buffer: Buffer, nbytes: int) -> DeviceMemory:
    return DeviceMemory(buffer.pool.device, buffer.handle, nbytes)


def run_timed(steps: Iterable[Ready], buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
    earlier = 0.0
    for step in steps:
        work = functools.partial(_launcher(step), buffers, scalars)
        if isinstance(step, Bound):
            device, _, kernel, name, flops, nbytes = step
            seconds = device.runtime.time(work)
            emit(Launched(device.name, name, flops, nbytes, seconds, kernel, earlier))
            earlier = 0.0 if nbytes else earlier + seconds
        else:
            device = buffers[step.buffers[0]].pool.device
            seconds = Runtime.time(device.runtime, work)  # a host step, so by the host's clock
            name, nbytes = ("copy", step.nbytes) if isinstance(step, Copy) else (step.name, 0)
            emit(Launched(device.name, name, 0, nbytes, seconds))
        GlobalCounters.time_sum_s += seconds


class DeviceGraphs:
    """Steps with consecutive launches as device graphs. Only `changing` slots may change."""

    def __init__(self, parts: list[Graph | Launcher], changing: int) -> None:
        self._parts, self._changing = parts, changing
        self._handles: list[Any] | None = None  # as the graphs last saw them

    @staticmethod
    def of(steps: Iterable[Ready], changing: int) -> DeviceGraphs | None:
        """None if no device makes a graph of them."""
        parts: list[Graph | Launcher] = []
        for device, run in itertools.groupby(steps, lambda step: getattr(step, "device", None)):
            steps = list(run)
            calls = [step.call for step in steps if isinstance(step, Bound)]
            graph = device.runtime.graph(calls) if device and len(calls) > 1 else None
            parts.append(launcher_of(steps) if graph is None else graph)
        return None if all(map(callable, parts)) else DeviceGraphs(parts, changing)

    def run(self, buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
        seen, self._handles = self._handles, None
        handles = [*map(_handle_of, buffers if seen is None else buffers[: self._changing])]
        changed: dict[int, Any] = {}
        if seen is None:
            changed = dict(enumerate(handles))
        elif any(map(is_not, handles, seen)):
            changed = dict(itertools.compress(enumerate(handles), map(is_not, handles, seen)))
        values = dict(enumerate(scalars)) if scalars else {}
        for part in self._parts:
            if callable(part):
                part(buffers, scalars)
            else:
                part.replay(changed, values)
        self._handles = handles
