"""A compiled graph, and the one path by which every graph runs."""

from __future__ import annotations

import copy
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from loomgrad import settings
from loomgrad.dtype import Scalar
from loomgrad.pickling import loader, reduction
from loomgrad.plugin.events import Run
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.protocols import Call
from loomgrad.plugin.steps import Allocation, Copy, ForLoop, Launch, Schedule, Step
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
    by_slot,
    formulas_of,
    launcher_of,
    of_launch,
    run_timed,
)
from loomgrad.runtime.loops import LoopRunner
from loomgrad.runtime.prepacking import Packer, Prepacked
from loomgrad.runtime.shards import AnyBuffer, Sharding, as_shards, parts_of
from loomgrad.runtime.temporaries import Temporaries
from loomgrad.uop.args import Size
from loomgrad.uop.formulas import Formulas
from loomgrad.uop.graph import UOp
from loomgrad.uop.lines import Lines
from loomgrad.uop.shapes import tidy, upper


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
        launches = list(schedule.all_launches())
        self.kernels = [launch.kernel for launch in launches]
        loaded = load_kernels((step.kernel, step.device) for step in launches)
        whole, lasting = _in_run_order(_with_scratch(schedule, loaded))
        self.planned, self._loaded = whole, loaded
        """The schedule with its kernels' scratch, and with its buffers in the order of a run."""
        self._inputs, needs = whole.buffers[: schedule.inputs], whole.buffers
        self._outputs = whole.outputs[: len(schedule.outputs)]
        self._donated = [slot for slot in self._outputs if slot < schedule.inputs]
        packers = self._bind(whole.steps, schedule.steps)
        self._prepacked = Prepacked(packers) if packers else None
        self._first_temporary = lasting
        self._graphs: DeviceGraphs | None = None
        uses = [[at - lasting for at in step.buffers if at >= lasting] for step in whole.steps]
        sizes = dict.fromkeys(each.nbytes for each in needs[lasting:])
        symbolic = [each for each in sizes if isinstance(each, UOp)]
        self._temporaries = Temporaries(needs[lasting:], uses, symbolic) if sizes else None
        self._results = needs[schedule.inputs : lasting - len(packers)]
        result_sizes = [each.nbytes for each in self._results]
        is_fixed = not symbolic and UOp not in map(type, result_sizes)
        self._sizes = None if is_fixed else formulas_of([*symbolic, *result_sizes])
        self._requests = self._requests_for(result_sizes) if is_fixed else []
        self._is_resident, self._told = False, Run()

    def _bind(self, steps: Sequence[Step], scheduled: Iterable[Step]) -> list[Packer]:
        """Readies the steps for launching. Gives those that prepack, which run apart."""
        self._steps: list[Ready] = []
        self._scheduled: list[Step] = []
        """For each of those, the step by which tools know it."""
        packers, needs = [], self.planned.buffers
        for step, original in zip(steps, scheduled, strict=True):
            if isinstance(step, ForLoop):
                body = Executable(step.body, None)
                self._steps.append(LoopRunner(step, formulas_of([step.length]), body))
            elif not isinstance(step, Launch):
                self._steps.append(step)
            else:
                kernel = self._loaded[step.kernel, step.device]
                for bound, identity in zip(bind(step, kernel), kernel.identities, strict=True):
                    if identity:
                        packers.append(_packer(bound, identity, needs[bound.call.buffers[-1]]))
                    else:
                        self._steps.append(bound)
            self._scheduled += [original] * (len(self._steps) - len(self._scheduled))
        self._launch_count = sum(isinstance(step, Launch) for step in steps)
        self._one_by_one = launcher_of(self._steps)
        self._work = formulas_of(_total_work(self._steps))
        return packers

    def part(self, turns: range, slots: Sequence[int]) -> Self:
        """A copy whose `launch` takes the buffers in `slots`, and runs these `planned` steps."""
        moved, twin = {slot: at for at, slot in enumerate(slots)}.__getitem__, copy.copy(self)
        steps = map(self.planned.steps.__getitem__, turns)
        packers = twin._bind(
            [each._replace(buffers=(*map(moved, each.buffers),)) for each in steps],
            map(self.schedule.steps.__getitem__, turns),
        )
        if any(each.sources for each in packers):
            raise ValueError("an executable with constants cannot be run in parts")
        twin._donated, twin._graphs = [], DeviceGraphs.of(twin._steps, len(slots))
        return twin

    def tables(self) -> dict[int, Buffer]:
        """The prepacked buffers by slot, if they are made from no input, as an FFT's roots are."""
        if self._prepacked is None or any(each.sources for each in self._prepacked.packers):
            return {}
        with engine_lock:
            copies = self._prepacked.copies_of([])
        return dict(enumerate(copies, self._first_temporary - len(copies)))

    def _requests_for(self, sizes: Sequence[Any]) -> list[AllocationRequest]:
        pairs = zip(reversed(self._results), reversed(sizes), strict=False)
        return [request_for(need.device, nbytes) for need, nbytes in pairs][::-1]

    def __reduce__(self) -> tuple[Any, ...]:
        # Listed sources first, the nodes are pickled without recursion.
        nodes = [kernel.nodes for kernel in self.kernels]
        fields = {"schedule": self.schedule, "shardings": self._shardings}
        return reduction("executable", nodes=nodes, **fields, resident=self._is_resident)

    def __copy__(self) -> Self:
        vars(twin := object.__new__(type(self))).update(vars(self))
        return twin

    def resident(self) -> Self:
        """A copy for many runs: it keeps its temporaries, and launches as device graphs."""
        twin = copy.copy(self)
        with engine_lock:
            twin._is_resident, twin._temporaries = True, copy.copy(self._temporaries)
            if twin._temporaries is not None:
                twin._temporaries.make_resident()
            twin.forget_prepacked()
            twin._graphs = DeviceGraphs.of(self._steps, self._first_temporary)
        return twin

    def written_at(self, lines: Lines) -> Self:
        """A copy whose runs are put down to these lines."""
        twin = copy.copy(self)
        twin._told = Run(lines)
        return twin

    def mark_as_replay(self, function: str) -> None:
        """Tools are told that its runs from now on replay this function."""
        self._told = replace(self._told, replayed=function)

    def free_temporaries(self) -> None:
        if self._temporaries is not None:
            self._temporaries.free()
        if self._graphs is not None:
            self._graphs.forget()

    def forget_prepacked(self) -> None:
        self._prepacked = self._prepacked and Prepacked(self._prepacked.packers)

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
            slots, results = self.allocate(list(buffers), scalars)
            self.launch(slots, scalars)
        return results

    def _check(self, buffers: list[Buffer], scalars: Sequence[Scalar]) -> None:
        needs, variables = self._inputs, self.schedule.variables
        if (len(buffers), len(scalars)) != (len(needs), len(variables)):
            raise ValueError(
                f"this executable takes {len(needs)} buffers and {len(variables)} scalars,"
                f" not {len(buffers)} and {len(scalars)}"
            )
        for (name, low, high, _), value in zip(variables, scalars, strict=True):
            if value < low or value > high:
                raise ValueError(f"{value} is outside the bounds of {name}, {low} to {high}")
        sizes = self._input_sizes(scalars)
        for slot, (buffer, need, nbytes) in enumerate(zip(buffers, needs, sizes, strict=True)):
            if buffer.device != need.device or buffer.nbytes < nbytes:
                raise ValueError(
                    f"input {slot} needs {nbytes:,} bytes on {need.device},"
                    f" not {buffer.nbytes:,} on {buffer.device}"
                )
            if slot in self._donated and buffers.count(buffer) > 1:
                raise ValueError(f"input {slot} is donated, so it cannot be another input too")

    @functools.cached_property
    def _input_sizes(self) -> Formulas:
        return formulas_of([each.nbytes for each in self._inputs])

    def allocate(
        self, inputs: list[Any], scalars: Sequence[Scalar]
    ) -> tuple[list[Buffer], list[Any]]:
        """The first half of `run`, unchecked: all the run's buffers, and those of its outputs.

        It changes no input, so a lack of memory loses nothing. Hold `engine_lock` for both halves.
        """
        buffers: list[Buffer] = inputs if self._shardings is None else parts_of(inputs)
        sizes = [] if self._sizes is None else self._sizes(scalars)
        for request in self._requests_for(sizes) if sizes else self._requests:
            buffers.append(request.take())
        if self._prepacked is not None:
            buffers += self._prepacked.copies_of(buffers)
        if self._temporaries is not None:
            plans = self._temporaries.allocations
            buffers += self._temporaries.take(sizes)
            if self._graphs is not None and plans != self._temporaries.allocations:
                self._graphs.forget()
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
        flops, nbytes = self._work(scalars)
        GlobalCounters.kernel_count += self._launch_count
        GlobalCounters.global_ops += flops
        GlobalCounters.global_mem += nbytes

    def _launcher(self) -> Launcher:
        is_timed, allows_graphs = _launch_mode()
        if is_timed:
            steps = [*zip(self._steps, self._scheduled, strict=True)]
            return functools.partial(run_timed, steps, self._told)
        return self._graphs.run if self._graphs and allows_graphs else self._one_by_one

    def runner(self, scalars: Sequence[Scalar]) -> Callable[[list[Any]], list[Buffer]]:
        """`allocate` and `launch` under the present settings, with all that is fixed looked up.

        It is for a resident executable with no donated or sharded input.
        """
        scalars, launch = [*scalars, *self.schedule.fixed_scalars], self._launcher()
        sizes, outputs = self._sizes(scalars) if self._sizes else [], self.schedule.inputs
        takes = [each.take for each in (self._requests_for(sizes) if sizes else self._requests)]
        prepacked, temporaries = (
            self._prepacked,
            self._temporaries.take(sizes) if self._temporaries else [],
        )
        kernels, (flops, nbytes) = self._launch_count, self._work(scalars)

        def run(buffers: list[Any]) -> list[Buffer]:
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


@loader("executable")
def _restored(nodes: Iterable[object], schedule: Schedule, shardings: Any, resident: bool) -> Any:
    executable = Executable(schedule, shardings)
    return executable.resident() if resident else executable


def _packer(step: Bound, identity: bytes, need: Allocation) -> Packer:
    function, (*sources, _), _ = step.call
    alone = step._replace(call=Call(function, tuple(range(len(sources) + 1)), ()))
    request = request_for(need.device, upper(need.nbytes))
    return Packer(identity, tuple(sources), request, launcher_of([alone]))


def _with_scratch(schedule: Schedule, loaded: Mapping[tuple[Kernel, str], Loaded]) -> Schedule:
    """Gives each launch its scratch as further buffers, so that it is planned with the rest.

    Prepacked scratch must last, and so counts as an output. All sizes are written `by_slot`.
    """
    slots = {variable: slot for slot, variable in enumerate(schedule.variables)}
    renamed = functools.cache(lambda size: by_slot(size, lambda variable: slots[variable.arg]))
    buffers = [Allocation(device, renamed(nbytes)) for device, nbytes in schedule.buffers]
    steps, outputs = list(schedule.steps), list(schedule.outputs)
    for number, step in enumerate(steps):
        if isinstance(step, Copy):
            steps[number] = step._replace(nbytes=renamed(step.nbytes))
        elif isinstance(step, ForLoop):
            steps[number] = step._replace(length=renamed(step.length))
        elif isinstance(step, Launch):
            first, scratch = len(buffers), loaded[step.kernel, step.device].scratch.values()
            buffers += [Allocation(step.device, of_launch(each.used, step)) for each in scratch]
            outputs += [slot for slot, each in enumerate(scratch, first) if each.prepacked]
            steps[number] = step._replace(buffers=(*step.buffers, *range(first, len(buffers))))
    return replace(schedule, buffers=tuple(buffers), outputs=tuple(outputs), steps=tuple(steps))


def _in_run_order(schedule: Schedule) -> tuple[Schedule, int]:
    """Puts the buffers in the order of a run, and counts those before the temporaries."""
    lasting = dict.fromkeys([*range(schedule.inputs), *schedule.outputs])
    used = lasting | {slot: None for step in schedule.steps for slot in step.buffers}
    moved = {slot: place for place, slot in enumerate(used)}.__getitem__
    return replace(
        schedule,
        buffers=tuple(schedule.buffers[slot] for slot in used),
        outputs=tuple(map(moved, schedule.outputs)),
        steps=tuple(s._replace(buffers=tuple(map(moved, s.buffers))) for s in schedule.steps),
    ), len(lasting)


def _total_work(steps: Sequence[Ready]) -> list[Size]:
    flops = Counter(step.flops for step in steps if isinstance(step, Bound))
    nbytes = Counter(step.nbytes for step in steps if isinstance(step, Bound | Copy))
    return [tidy(sum(size * count for size, count in each.items())) for each in (flops, nbytes)]
