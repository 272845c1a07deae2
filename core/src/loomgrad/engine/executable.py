"""A schedule with its kernels loaded and its memory planned."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from loomgrad.device import Device, OpenDevice
from loomgrad.dtype import Scalar
from loomgrad.engine.buffer import Buffer, DeviceMemory, room_for
from loomgrad.engine.counters import GlobalCounters
from loomgrad.engine.programs import Loaded, load_kernels
from loomgrad.engine.weights import Preparation
from loomgrad.plugin.protocols import Call, Runtime
from loomgrad.plugin.trace import emit, launches_are_timed
from loomgrad.records.events import Launched
from loomgrad.records.kernels import Kernel
from loomgrad.records.steps import Allocation, Copy, Invoke, Launch, Schedule
from loomgrad.schedule.memory import plan_memory


class Bound(NamedTuple):
    """One function of a Launch. The last one carries the kernel's counts."""

    device: OpenDevice
    call: Call
    kernel: Kernel
    name: str
    flops: int
    nbytes: int


Ready: TypeAlias = Bound | Copy | Invoke


class Executable:
    """A schedule that is ready to run.

    Its slots are in this order: the inputs, the new `outputs`, a copy for each of the
    `preparations`, and the temporaries.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.launches = [step for step in schedule.steps if isinstance(step, Launch)]
        loaded = load_kernels((step.kernel, step.device) for step in self.launches)
        planned = plan_memory(_with_scratch(schedule, loaded), lambda name: Device[name].target)
        self.outputs = planned.outputs[: len(schedule.outputs)]
        self.rooms = [
            (room_for(*need[:2]), need.within) for need in planned.buffers[schedule.inputs :]
        ]
        """For each buffer after the inputs."""
        self.steps: list[Ready] = []
        self.preparations: list[Preparation] = []
        for step in planned.steps:
            if not isinstance(step, Launch):
                self.steps.append(step)
                continue
            kernel = loaded[step.kernel, step.device]
            for bound, identity in zip(_bind(step, kernel), kernel.identities, strict=True):
                if identity:
                    self.preparations.append(self._preparation(bound, identity))
                else:
                    self.steps.append(bound)
        self._flops = sum(step.flops for step in self.steps if isinstance(step, Bound))
        self._nbytes = sum(step.nbytes for step in self.steps if not isinstance(step, Invoke))

    def _preparation(self, step: Bound, identity: bytes) -> Preparation:
        function, (*sources, copy), _ = step.call
        alone = step._replace(call=Call(function, tuple(range(len(sources) + 1)), ()))
        fill = functools.partial(run_step, alone)
        room, _ = self.rooms[copy - self.schedule.inputs]
        return Preparation(identity, tuple(sources), room, fill)

    def allocate(self, inputs: list[Buffer]) -> list[Buffer]:
        """All the buffers of one run."""
        return inputs + self.allocate_from(len(inputs))

    def allocate_from(self, first: int) -> list[Buffer]:
        made: list[Buffer] = []
        for room, within in self.rooms[first - self.schedule.inputs :]:
            if within is None:
                made.append(room.take())
            else:
                made.append(made[within[0] - first].part(within[1], room.nbytes))
        return made

    def run(self, buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
        if launches_are_timed():
            _run_timed(self.steps, buffers, scalars)
            self.count()
        else:
            self.launch(buffers, scalars)

    def launch(self, buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
        for step in self.steps:
            run_step(step, buffers, scalars)
        self.count()

    def count(self) -> None:
        GlobalCounters.kernel_count += len(self.launches)
        GlobalCounters.global_ops += self._flops
        GlobalCounters.global_mem += self._nbytes


def _with_scratch(schedule: Schedule, loaded: Mapping[tuple[Kernel, str], Loaded]) -> Schedule:
    """Gives each launch its scratch as further buffers, so that it is planned with the rest.

    Steady scratch must last, and so counts as an output.
    """
    buffers, steps, outputs = list(schedule.buffers), list(schedule.steps), list(schedule.outputs)
    for number, step in enumerate(steps):
        if isinstance(step, Launch):
            first, scratch = len(buffers), loaded[step.kernel, step.device].scratch
            buffers += [Allocation(step.device, nbytes) for nbytes, _ in scratch.values()]
            outputs += [slot for slot, (_, lasts) in enumerate(scratch.values(), first) if lasts]
            steps[number] = step._replace(buffers=(*step.buffers, *range(first, len(buffers))))
    return Schedule(tuple(buffers), schedule.inputs, tuple(outputs), tuple(steps))


def _bind(step: Launch, loaded: Loaded) -> Iterator[Bound]:
    functions, scratch, flops, nbytes, _ = loaded
    own = range(len(step.buffers) - len(scratch))
    slots = dict(zip([*own, *scratch], step.buffers, strict=True))
    for number, (signature, function) in enumerate(functions, 1):
        buffers = tuple(slots[memory.arg.slot] for memory in signature.buffers)
        scalars = tuple(step.scalars[step.kernel.variables.index(v)] for v in signature.variables)
        counts = (flops, nbytes) if number == len(functions) else (0, 0)
        call = Call(function, buffers, scalars)
        yield Bound(Device[step.device], call, step.kernel, signature.name, *counts)


def run_step(step: Ready, buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
    if isinstance(step, Bound):
        call, handles = step.call, []
        for slot in call.buffers:
            handles.append(buffers[slot].handle)
        values = list(map(scalars.__getitem__, call.scalars)) if scalars else ()
        step.device.runtime.launch(call.function, handles, values)
    elif isinstance(step, Copy):
        buffers[step.buffers[0]].copy_from(buffers[step.buffers[1]], step.nbytes)
    else:
        given = zip(map(buffers.__getitem__, step.buffers), step.sizes, strict=True)
        step.function(*[DeviceMemory(each.pool.device, each.handle, size) for each, size in given])


def _run_timed(steps: list[Ready], buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
    earlier = 0.0
    for step in steps:
        work = functools.partial(run_step, step, buffers, scalars)
        if isinstance(step, Bound):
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
