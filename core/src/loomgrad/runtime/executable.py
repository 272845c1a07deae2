"""A compiled graph, and the one path by which every graph runs."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from loomgrad import settings
from loomgrad.dtype import Scalar
from loomgrad.pickling import loader, reduction
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.protocols import Call
from loomgrad.plugin.steps import Allocation, Invoke, Launch, Schedule
from loomgrad.plugin.trace import launches_are_timed
from loomgrad.runtime.buffer import AllocationRequest, Buffer, request_for, stamps
from loomgrad.runtime.counters import GlobalCounters
from loomgrad.runtime.device import Device, engine_lock
from loomgrad.runtime.kernel_cache import Loaded, load_kernels
from loomgrad.runtime.launches import (
    Bound,
    DeviceGraphs,
    Launcher,
    Ready,
    bind,
    launcher_of,
    run_timed,
)
from loomgrad.runtime.prepacking import Packer, Prepacked
from loomgrad.runtime.shards import AnyBuffer, Sharding, as_shards, parts_of
from loomgrad.schedule.memory import plan_memory


@settings.cached
def _launch_mode() -> tuple[bool, bool]:
    """Whether launches are timed, and whether device graphs are used."""
    return launches_are_timed(), settings.JIT.value != 2


class Executable:
    """What `compile` gives: a schedule with its kernels loaded and its memory planned.

    A run's buffers are in this order: the inputs, the new outputs, the prepacked constants and
    the temporaries. A sharded value has one for each of its devices.
    """

    def __init__(self, schedule: Schedule, shardings: Sequence[Sharding | None] | None) -> None:
        self.schedule, self._shardings = schedule, shardings
        self.is_sharded = shardings is not None
        launches = [step for step in schedule.steps if isinstance(step, Launch)]
        self.kernels = [launch.kernel for launch in launches]
        loaded = load_kernels((step.kernel, step.device) for step in launches)
        planned = plan_memory(_with_scratch(schedule, loaded), lambda name: Device[name].target)
        needs = planned.buffers[schedule.inputs :]
        requests = [request_for(need.device, need.nbytes) for need in needs]
        self._outputs = planned.outputs[: len(schedule.outputs)]
        self._donated = [slot for slot in self._outputs if slot < schedule.inputs]
        self._steps: list[Ready] = []
        packers: list[Packer] = []
        for step in planned.steps:
            if not isinstance(step, Launch):
                self._steps.append(step)
                continue
            kernel = loaded[step.kernel, step.device]
            for bound, identity in zip(bind(step, kernel), kernel.identities, strict=True):
                if identity:
                    request = requests[bound.call.buffers[-1] - schedule.inputs]
                    packers.append(_packer(bound, identity, request))
                else:
                    self._steps.append(bound)
        self._results = requests[: len(self._outputs) - len(self._donated)]
        self._prepacked = Prepacked(packers) if packers else None
        self._first_temporary = schedule.inputs + (kept := len(self._results) + len(packers))
        self._temporary_needs = list(zip(requests[kept:], needs[kept:], strict=True))
        self._temporaries: list[Buffer] | None = None
        self._graphs: DeviceGraphs | None = None
        self._one_by_one = launcher_of(self._steps)
        self._flops = sum(step.flops for step in self._steps if isinstance(step, Bound))
        self._nbytes = sum(step.nbytes for step in self._steps if not isinstance(step, Invoke))

    def __reduce__(self) -> tuple[Any, ...]:
        # Listed sources first, the nodes are pickled without recursion.
        nodes = [kernel.nodes for kernel in self.kernels]
        fields = {"schedule": self.schedule, "shardings": self._shardings}
        is_resident = self._temporaries is not None
        return reduction("executable", nodes=nodes, **fields, resident=is_resident)

    def __copy__(self) -> Self:
        vars(twin := object.__new__(type(self))).update(vars(self))
        return twin

    def resident(self) -> Self:
        """A copy for many runs: it keeps its temporaries, and launches as device graphs."""
        twin = copy.copy(self)
        with engine_lock:
            twin._temporaries = self._new_temporaries()
            twin._prepacked = self._prepacked and Prepacked(self._prepacked.packers)
            twin._graphs = DeviceGraphs.of(self._steps, self._first_temporary)
        return twin

    def run(
        self, buffers: Sequence[AnyBuffer], scalars: Sequence[Scalar] = (), stream: Any = None
    ) -> list[Any]:
        """Starts a run on a buffer for each input and a number for each variable.

        Gives a buffer for each output. With another library's `stream`, the run follows what is
        queued on it and comes before what is queued next, and the host does not wait.
        """
        self._check(parts_of(buffers), scalars)
        devices = {need.device for need in self.schedule.buffers} if stream is not None else ()
        if len(devices) > 1:
            raise ValueError(f"a stream is of one device, but this run uses {sorted(devices)}")
        with engine_lock, ExitStack() as stack:
            for name in devices:
                stack.enter_context(Device[name].runtime.on_stream(stream))
            slots, results = self.allocate(list(buffers))
            self.launch(slots, scalars)
        return results

    def _check(self, buffers: list[Buffer], scalars: Sequence[Scalar]) -> None:
        needs, variables = self.schedule.buffers[: self.schedule.inputs], self.schedule.variables
        if (len(buffers), len(scalars)) != (len(needs), len(variables)):
            raise ValueError(
                f"this executable takes {len(needs)} buffers and {len(variables)} scalars,"
                f" not {len(buffers)} and {len(scalars)}"
            )
        for slot, (buffer, need) in enumerate(zip(buffers, needs, strict=True)):
            if buffer.device != need.device or buffer.nbytes < need.nbytes:
                raise ValueError(
                    f"input {slot} needs {need.nbytes:,} bytes on {need.device},"
                    f" not {buffer.nbytes:,} on {buffer.device}"
                )
            if slot in self._donated and buffers.count(buffer) > 1:
                raise ValueError(f"input {slot} is donated, so it cannot be another input too")
        for (name, low, high), value in zip(variables, scalars, strict=True):
            if value < low or value > high:
                raise ValueError(f"{value} is outside the bounds of {name}, {low} to {high}")

    def allocate(self, inputs: list[Any]) -> tuple[list[Buffer], list[Any]]:
        """The first half of `run`, unchecked: all the run's buffers, and those of its outputs.

        It changes no input, so a lack of memory loses nothing. Hold `engine_lock` for both halves.
        """
        buffers: list[Buffer] = inputs if self._shardings is None else parts_of(inputs)
        for request in self._results:
            buffers.append(request.take())
        if self._prepacked is not None:
            buffers += self._prepacked.copies_of(buffers)
        if self._temporary_needs:
            buffers += self._temporaries or self._new_temporaries()
        results = []
        for slot in self._outputs:  # as elsewhere on a replay's path, a loop is the quickest
            results.append(buffers[slot])
        return buffers, results if self._shardings is None else as_shards(results, self._shardings)

    def launch(self, buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
        """The second half of `run`."""
        if self.schedule.fixed_scalars:
            scalars = [*scalars, *self.schedule.fixed_scalars]
        for slot in self._donated:
            buffers[slot].stamp = next(stamps)
        self._launcher()(buffers, scalars)
        GlobalCounters.kernel_count += len(self.kernels)
        GlobalCounters.global_ops += self._flops
        GlobalCounters.global_mem += self._nbytes

    def _launcher(self) -> Launcher:
        is_timed, allows_graphs = _launch_mode()
        if is_timed:
            return functools.partial(run_timed, self._steps)
        return self._graphs.run if self._graphs and allows_graphs else self._one_by_one

    def runner(self, scalars: Sequence[Scalar]) -> Callable[[list[Buffer]], list[Buffer]]:
        """`allocate` and `launch` under the present settings, with all that is fixed looked up.

        It is for a resident executable with no donated or sharded input.
        """
        scalars, launch = [*scalars, *self.schedule.fixed_scalars], self._launcher()
        takes, outputs = [each.take for each in self._results], self.schedule.inputs
        prepacked, temporaries = self._prepacked, self._temporaries or []
        kernels, flops, nbytes = len(self.kernels), self._flops, self._nbytes

        def run(buffers: list[Buffer]) -> list[Buffer]:
            buffers += map(operator.call, takes)
            results = buffers[outputs:]
            if prepacked is not None:
                buffers += prepacked.copies_of(buffers)
            launch(buffers + temporaries, scalars)
            GlobalCounters.kernel_count += kernels
            GlobalCounters.global_ops += flops
            GlobalCounters.global_mem += nbytes
            return results

        return run

    def _new_temporaries(self) -> list[Buffer]:
        made: list[Buffer] = []
        for request, need in self._temporary_needs:
            if need.within is None:
                made.append(request.take())
            else:
                arena, offset = need.within
                made.append(made[arena - self._first_temporary].part(offset, need.nbytes))
        return made


@loader("executable")
def _restored(nodes: Iterable[object], schedule: Schedule, shardings: Any, resident: bool) -> Any:
    executable = Executable(schedule, shardings)
    return executable.resident() if resident else executable


def _packer(step: Bound, identity: bytes, request: AllocationRequest) -> Packer:
    function, (*sources, _), _ = step.call
    alone = step._replace(call=Call(function, tuple(range(len(sources) + 1)), ()))
    return Packer(identity, tuple(sources), request, launcher_of([alone]))


def _with_scratch(schedule: Schedule, loaded: Mapping[tuple[Kernel, str], Loaded]) -> Schedule:
    """Gives each launch its scratch as further buffers, so that it is planned with the rest.

    Prepacked scratch must last, and so counts as an output.
    """
    buffers, steps, outputs = list(schedule.buffers), list(schedule.steps), list(schedule.outputs)
    for number, step in enumerate(steps):
        if isinstance(step, Launch):
            first, scratch = len(buffers), loaded[step.kernel, step.device].scratch
            buffers += [Allocation(step.device, nbytes) for nbytes, _ in scratch.values()]
            outputs += [slot for slot, (_, lasts) in enumerate(scratch.values(), first) if lasts]
            steps[number] = step._replace(buffers=(*step.buffers, *range(first, len(buffers))))
    return replace(schedule, buffers=tuple(buffers), outputs=tuple(outputs), steps=tuple(steps))
