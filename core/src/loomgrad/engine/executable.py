"""A schedule with its kernels loaded, and the two ways to run it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from loomgrad.device import Device, OpenDevice, engine_lock
from loomgrad.dtype import Scalar
from loomgrad.engine.buffer import Buffer, DeviceMemory
from loomgrad.engine.counters import GlobalCounters
from loomgrad.engine.programs import load_kernels
from loomgrad.plugin.protocols import Call, Graph, Runtime
from loomgrad.plugin.trace import emit, launches_are_timed
from loomgrad.records.events import Launched
from loomgrad.records.kernels import Kernel
from loomgrad.records.steps import Allocation, Copy, Invoke, Launch, Schedule
from loomgrad.settings import JIT


class _Bound(NamedTuple):
    """One function of a Launch. The last one carries the kernel's counts."""

    device: OpenDevice
    call: Call
    kernel: Kernel
    name: str
    flops: int
    nbytes: int


_Ready: TypeAlias = _Bound | Copy | Invoke


class Executable:
    """`allocations` are the schedule's buffers, and then its kernels' scratch."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.allocations = list(schedule.buffers)
        self.steps: list[_Ready] = []
        self.launches = [step for step in schedule.steps if isinstance(step, Launch)]
        self._scratch: dict[tuple[str, int], int] = {}
        loaded = load_kernels((step.kernel, step.device) for step in self.launches)
        for step in schedule.steps:
            if not isinstance(step, Launch):
                self.steps.append(step)
                continue
            functions, flops, nbytes = loaded[step.kernel, step.device]
            for number, (signature, function) in enumerate(functions, 1):
                buffers = tuple(self._slot(step, memory) for memory in signature.buffers)
                scalars = tuple(
                    step.scalars[step.kernel.variables.index(v)] for v in signature.variables
                )
                counts = (flops, nbytes) if number == len(functions) else (0, 0)
                call = Call(function, buffers, scalars)
                device = Device[step.device]
                self.steps.append(_Bound(device, call, step.kernel, signature.name, *counts))
        self._flops = sum(step.flops for step in self.steps if isinstance(step, _Bound))
        self._nbytes = sum(step.nbytes for step in self.steps if not isinstance(step, Invoke))

    def _slot(self, step: Launch, memory: Any) -> int:
        number, size = memory.arg
        if number < len(step.buffers):
            return int(step.buffers[number])
        slot = self._scratch.setdefault((step.device, number), len(self.allocations))
        if slot == len(self.allocations):
            self.allocations.append(Allocation(step.device, 0))
        nbytes = max(self.allocations[slot].nbytes, size * memory.dtype.itemsize)
        self.allocations[slot] = Allocation(step.device, nbytes)
        return slot

    def allocate(self, inputs: list[Buffer]) -> list[Buffer]:
        """All the buffers of one run."""
        return inputs + self.allocate_from(len(inputs))

    def allocate_from(self, first: int) -> list[Buffer]:
        made: list[Buffer] = []
        for device, nbytes, within in self.allocations[first:]:
            if within is None:
                made.append(Buffer(device, nbytes))
            else:
                made.append(made[within[0] - first].part(within[1], nbytes))
        return made

    def run(self, buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
        if launches_are_timed():
            _run_timed(self.steps, buffers, scalars)
            self.count()
        else:
            self.launch(buffers, scalars)

    def launch(self, buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
        for step in self.steps:
            _run_step(step, buffers, scalars)
        self.count()

    def count(self) -> None:
        GlobalCounters.kernel_count += len(self.launches)
        GlobalCounters.global_ops += self._flops
        GlobalCounters.global_mem += self._nbytes


def _run_step(step: _Ready, buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
    if isinstance(step, Copy):
        buffers[step.buffers[0]].copy_from(buffers[step.buffers[1]], step.nbytes)
        return
    if isinstance(step, Invoke):
        given = zip((buffers[slot] for slot in step.buffers), step.sizes, strict=True)
        step.function(*[DeviceMemory(each.pool.device, each.handle, size) for each, size in given])
        return
    runtime, (function, buffer_slots, scalar_slots) = step.device.runtime, step.call
    handles = [buffers[slot].handle for slot in buffer_slots]
    runtime.launch(function, handles, [scalars[slot] for slot in scalar_slots])


def _run_timed(steps: list[_Ready], buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
    earlier = 0.0
    for step in steps:
        work = functools.partial(_run_step, step, buffers, scalars)
        if isinstance(step, _Bound):
            device, _, kernel, name, flops, nbytes = step
            seconds = device.runtime.time(work)
            emit(Launched(device.name, name, flops, nbytes, seconds, kernel, earlier))
            earlier = 0.0 if nbytes else earlier + seconds
        else:
            device = buffers[step.buffers[0]].pool.device
            seconds = Runtime.time(device.runtime, work)  # by the host's clock, since it takes part
            name, nbytes = ("copy", step.nbytes) if isinstance(step, Copy) else (step.name, 0)
            emit(Launched(device.name, name, 0, nbytes, seconds))
        GlobalCounters.time_sum_s += seconds


class Replayer:
    """Runs one executable again and again: it keeps its temporaries, and launches device graphs."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        schedule = executable.schedule
        self._results = [slot for slot in schedule.outputs if slot >= schedule.inputs]
        self._given = schedule.inputs + len(self._results)  # results come straight after inputs
        self._temporaries = executable.allocate_from(self._given)
        self._parts: list[Graph | _Ready] = []
        for device, run in itertools.groupby(
            executable.steps, lambda step: getattr(step, "device", None)
        ):
            steps = list(run)
            calls = [step.call for step in steps if isinstance(step, _Bound)]
            graph = device.runtime.graph(calls) if device and len(calls) > 1 else None
            self._parts += steps if graph is None else [graph]
        self._has_graphs = any(not isinstance(part, tuple) for part in self._parts)
        self._needs = [need[:2] for need in executable.allocations[schedule.inputs : self._given]]
        self._handles: list[Any] | None = None  # as the graphs last saw them

    def __reduce__(self) -> tuple[Any, ...]:
        schedule = self.executable.schedule
        # Listed sources first, the nodes are pickled without recursion.
        nodes = [launch.kernel.nodes for launch in self.executable.launches]
        return _restore_replayer, (nodes, schedule)

    def allocate(self, inputs: list[Buffer]) -> list[Buffer]:
        return [*inputs, *itertools.starmap(Buffer, self._needs), *self._temporaries]

    def run(self, buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
        self.launcher()(buffers, scalars)

    def launcher(self) -> Callable[[Sequence[Buffer], Sequence[Scalar]], None]:
        """What `run` does under the present settings."""
        if launches_are_timed():
            return self.executable.run
        return self._run_graphs if self._has_graphs and JIT.value != 2 else self.executable.launch

    def _run_graphs(self, buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
        seen, self._handles = self._handles, None
        handles = [buffer.handle for buffer in (buffers[: self._given] if seen else buffers)]
        if seen:
            changed = {slot: new for slot, new in enumerate(handles) if new is not seen[slot]}
        else:
            changed = dict(enumerate(handles))
        values = dict(enumerate(scalars))
        for part in self._parts:
            if isinstance(part, tuple):
                _run_step(part, buffers, scalars)
            else:
                part.replay(changed, values)
        self._handles = handles
        self.executable.count()


def _restore_replayer(_nodes: object, schedule: Schedule) -> Replayer:
    with engine_lock:
        return Replayer(Executable(schedule))
