"""Runs a schedule's steps: one by one, timed, or as device graphs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from operator import attrgetter, is_not
from typing import Any, NamedTuple, TypeAlias

from loomgrad.dtype import Scalar
from loomgrad.plugin.events import Launched, Run
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.protocols import Call, Graph, Runtime
from loomgrad.plugin.steps import Copy, Invoke, Launch, Step
from loomgrad.plugin.trace import emit
from loomgrad.runtime.buffer import Buffer, DeviceMemory
from loomgrad.runtime.counters import GlobalCounters
from loomgrad.runtime.device import Device, OpenDevice
from loomgrad.runtime.kernel_cache import Loaded
from loomgrad.runtime.loops import LoopRunner
from loomgrad.settings import scoped
from loomgrad.uop.args import Size
from loomgrad.uop.formulas import Formulas
from loomgrad.uop.graph import UOp, as_index, toposort
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import tidy

_handle_of = attrgetter("handle")
_looping: ContextVar[Run | None] = ContextVar("looping", default=None)


class Bound(NamedTuple):
    """One function of a Launch. The last one carries the kernel's counts."""

    device: OpenDevice
    call: Call
    kernel: Kernel
    name: str
    flops: Size
    nbytes: Size


Ready: TypeAlias = Bound | Copy | Invoke | LoopRunner
Launcher: TypeAlias = Callable[[Sequence[Buffer], Sequence[Scalar]], None]


def by_slot(size: Size, slots: Callable[[UOp], int]) -> Size:
    """`size`, with each variable named by its slot among a run's scalars."""
    if isinstance(size, int):
        return size
    leaves = [node for node in size.toposort() if node.op is Ops.DEFINE_VAR]
    named = {x: x.replace(arg=x.arg._replace(name=f"v{slots(x)}"), tag=None) for x in leaves}
    return tidy(size.substitute(named))


def of_launch(size: Size, step: Launch) -> Size:
    """`by_slot`, for a size that is written with a kernel's own variables."""
    return by_slot(size, lambda each: step.scalars[step.kernel.variables.index(each)])


def formulas_of(sizes: Sequence[Size]) -> Formulas:
    """Their values from a run's scalars. They must be written `by_slot`."""
    leaves = [node for node in toposort(map(as_index, sizes)) if node.op is Ops.DEFINE_VAR]
    return Formulas(sizes, {leaf: int(leaf.arg.name[1:]) for leaf in leaves})


def bind(step: Launch, loaded: Loaded) -> Iterator[Bound]:
    functions, scratch, flops, nbytes, _ = loaded
    flops, nbytes = of_launch(flops, step), of_launch(nbytes, step)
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
    if isinstance(step, LoopRunner):
        return step
    if isinstance(step, Copy):
        return functools.partial(_copy, step, formulas_of([step.nbytes]))
    if isinstance(step, Invoke):
        return functools.partial(_invoke, step)
    (function, slots, numbers), runtime = step.call, step.device.runtime

    def launch(buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
        handles = []
        for slot in slots:
            handles.append(buffers[slot].handle)
        runtime.launch(function, handles, [*map(scalars.__getitem__, numbers)] if numbers else ())

    return launch


def _copy(step: Copy, size: Formulas, buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
    buffers[step.buffers[0]].copy_from(buffers[step.buffers[1]], *size(scalars))


def _invoke(step: Invoke, buffers: Sequence[Buffer], _: Sequence[Scalar]) -> None:
    given = zip(map(buffers.__getitem__, step.buffers), step.sizes, strict=True)
    step.function(*itertools.starmap(_as_device_memory, given))


def _as_device_memory(buffer: Buffer, nbytes: int) -> DeviceMemory:
    return DeviceMemory(buffer.pool.device, buffer.handle, nbytes)


def run_timed(
    steps: Iterable[tuple[Ready, Step]],
    like: Run,
    buffers: Sequence[Buffer],
    scalars: Sequence[Scalar],
) -> None:
    """Takes each step with the one that was scheduled. A loop's body is part of the outer run."""
    earlier, run = 0.0, _looping.get() or replace(like)
    for step, scheduled in steps:
        work = functools.partial(_launcher(step), buffers, scalars)
        if isinstance(step, LoopRunner):
            with scoped(_looping, run):
                work()  # which times its own steps
            continue
        if isinstance(step, Bound):
            device, _, kernel, name, *counts = step
            flops, nbytes = formulas_of(counts)(scalars)
            seconds = device.runtime.time(work)
            emit(
                Launched(device.name, name, flops, nbytes, seconds, kernel, earlier, scheduled, run)
            )
            earlier = 0.0 if nbytes else earlier + seconds
        else:
            device = buffers[step.buffers[0]].pool.device
            seconds = Runtime.time(device.runtime, work)  # a host step, so by the host's clock
            name, size = ("copy", step.nbytes) if isinstance(step, Copy) else (step.name, 0)
            (nbytes,) = formulas_of([size])(scalars)
            emit(Launched(device.name, name, 0, nbytes, seconds, step=scheduled, run=run))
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

    def forget(self) -> None:
        """Lets the next run change any slot."""
        self._handles = None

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
