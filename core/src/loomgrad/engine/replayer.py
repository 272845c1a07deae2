"""Runs one executable again and again, as device graphs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter, is_not
from typing import Any

from loomgrad.device import engine_lock
from loomgrad.dtype import Scalar
from loomgrad.engine.buffer import Buffer, Room
from loomgrad.engine.executable import Bound, Executable, Ready, run_step
from loomgrad.engine.weights import PackedWeights
from loomgrad.plugin.protocols import Graph
from loomgrad.plugin.trace import launches_are_timed
from loomgrad.records.steps import Schedule
from loomgrad.settings import JIT

_handle_of = attrgetter("handle")


class Replayer:
    """It keeps its temporaries, so that only the inputs and results change between runs."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        schedule = executable.schedule
        results = [slot for slot in executable.outputs if slot >= schedule.inputs]
        self.needs = [room for room, _ in executable.rooms[: len(results)]]
        self.weights = PackedWeights(executable.preparations)
        self._given = schedule.inputs + len(results) + len(executable.preparations)
        self.temporaries = executable.allocate_from(self._given)
        self._parts: list[Graph | Ready] = []
        for device, run in itertools.groupby(
            executable.steps, lambda step: getattr(step, "device", None)
        ):
            steps = list(run)
            calls = [step.call for step in steps if isinstance(step, Bound)]
            graph = device.runtime.graph(calls) if device and len(calls) > 1 else None
            self._parts += steps if graph is None else [graph]
        self._has_graphs = any(not isinstance(part, tuple) for part in self._parts)
        self._handles: list[Any] | None = None  # as the graphs last saw them

    def __reduce__(self) -> tuple[Any, ...]:
        schedule = self.executable.schedule
        # Listed sources first, the nodes are pickled without recursion.
        nodes = [launch.kernel.nodes for launch in self.executable.launches]
        return _restore_replayer, (nodes, schedule)

    def allocate(self, inputs: list[Buffer]) -> list[Buffer]:
        return [*inputs, *map(Room.take, self.needs), *self.weights.copies, *self.temporaries]

    def run(self, buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
        self.launcher()(buffers, scalars)

    def launcher(self) -> Callable[[Sequence[Buffer], Sequence[Scalar]], None]:
        """What `run` does under the present settings."""
        if launches_are_timed():
            return self.executable.run
        return self._run_graphs if self._has_graphs and JIT.value != 2 else self.executable.launch

    def _run_graphs(self, buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
        seen, self._handles = self._handles, None
        handles = list(map(_handle_of, buffers[: self._given] if seen else buffers))
        slots = itertools.count()
        moved = (
            itertools.compress(slots, map(is_not, handles, seen)) if seen else range(len(handles))
        )
        changed = {slot: handles[slot] for slot in moved}
        values = dict(enumerate(scalars))
        for part in self._parts:
            if isinstance(part, tuple):
                run_step(part, buffers, scalars)
            else:
                part.replay(changed, values)
        self._handles = handles
        self.executable.count()


def _restore_replayer(_nodes: object, schedule: Schedule) -> Replayer:
    with engine_lock:
        return Replayer(Executable(schedule))
