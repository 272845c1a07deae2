"""Turns the events of scheduling into a trace's steps, and finds the lines of each launch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from loomgrad.backend import Kernel, Ops, UOp, toposort
from loomgrad.extend import (
    BufferRequired,
    Copied,
    Copy,
    Delegated,
    Event,
    ForLoop,
    Fused,
    FusionRefused,
    Invoke,
    Line,
    Passed,
    Run,
    Schedule,
    Scheduled,
    Step,
    line_of,
    position_of,
)
from loomgrad_viz.numbering import Numbering, operation_of, printable
from loomgrad_viz.records import Partition, Phase, Place, Use, Value


@dataclass
class KnownStep:
    """It holds its `step`, so that no other object gets that one's `id`."""

    step: Step
    use: Use
    nodes: list[tuple[int, int, Line]] = field(default_factory=list)
    """The number of each node that has a line, its position, and the line that compiled it."""

    def place(self, number: int, run: Run, numbers: Numbering) -> Place:
        """A run brings no lines if its front end compiles each graph for itself."""
        lines = [(node, run.lines[at] if run.lines else first) for node, at, first in self.nodes]
        return Place(number, [(node, numbers.line(line)) for node, line in lines if line])


class Scheduling:
    """Fills in one schedule's phase. In the end, `steps` lines up with its `uses`."""

    def __init__(
        self, phase: Phase, numbers: Numbering, number_of: Callable[[Kernel], int | None]
    ) -> None:
        self._phase, self._numbers, self._number_of = phase, numbers, number_of
        self._reasons: dict[UOp, str] = {}
        self._refused: dict[tuple[UOp, str], Value] = {}  # but for those that explain a store
        self._operations: dict[int | None, str] = {}  # as they were written, by position
        self._kernels: dict[int, KnownStep] = {}
        self._copied: dict[int, Copied] = {}
        self.steps: list[KnownStep] = []

    def note(self, event: Event) -> None:
        match event:
            case Passed("tensor graph", graph):
                named = (node for node in graph.toposort() if node.op is Ops.NAMED)
                self._operations = {position_of(node): operation_of(node) for node in named}
                self._operations.pop(None, None)
            case BufferRequired(node, reason):
                self._reasons[node] = reason
            case FusionRefused(node, reason):
                self._reasons[node] = reason
                self._refused[node, reason] = self._value(node, reason)
            case Fused(step=step) if step is not None:
                self._kernels[id(step)] = self._kernel(event, step)
            case Copied(step=step):
                self._copied[id(step)] = event
            case Delegated(device, fallback, subgraphs, declined, copies):
                claimed = [[printable(node.name) for node in each.nodes] for each in subgraphs]
                moved = [self._value(x, f"from {x.src[0].device} to {x.device}") for x in copies]
                partition = Partition(device, fallback, claimed, [*map(printable, declined)], moved)
                self._phase.partitions.append(partition)
            case Scheduled(_, schedule):
                self.steps = list(self._steps(schedule, 0))
                self._phase.uses = [each.use for each in self.steps]
                self._phase.refusals = list(self._refused.values())

    def _value(self, node: UOp, reason: str) -> Value:
        return Value(self._numbers.node(node), printable(reason))

    def _stored(self, node: UOp) -> Value:
        self._refused.pop((node, reason := self._reasons.get(node, "")), None)
        return self._value(node, "it is an input" if node.op is Ops.PARAM else reason)

    def _kernel(self, event: Fused, step: Step) -> KnownStep:
        fused = toposort(event.stored, lambda node: node not in event.reads)
        reads = dict.fromkeys(each for node in fused for each in node.src if each in event.reads)
        nodes = self._with_lines(fused) or self._with_lines(reads)  # as for a mere copy
        written = [self._operations.get(position, "") for _, position, _ in nodes]
        use = Use(
            "kernel",
            self._number_of(event.kernel),
            [*map(self._stored, event.stored)],
            [*map(self._stored, reads)],
            [*dict.fromkeys(self._numbers.line(line) for *_, line in nodes)],
            [*filter(None, dict.fromkeys([*written, *map(operation_of, fused)]))],
        )
        return KnownStep(step, use, nodes)

    def _other(self, step: Step, schedule: Schedule) -> KnownStep:
        """A copy that the compiler added has the line of what it moves, if that has one."""
        nodes = []
        if copied := self._copied.get(id(step)):
            moved = copied.node
            while not (nodes := self._with_lines([moved])) and moved.src:
                moved = moved.src[0]
        lines = [self._numbers.line(line) for *_, line in nodes]
        return KnownStep(step, Use(_title(step, schedule), lines=lines), nodes)

    def _with_lines(self, nodes: Iterable[UOp]) -> list[tuple[int, int, Line]]:
        return [
            (self._numbers.node(node), position, line)
            for node in nodes
            if node.device is not None  # constants are shared by all lines
            if (position := position_of(node)) is not None and (line := line_of(node))
        ]

    def _steps(self, schedule: Schedule, depth: int) -> Iterator[KnownStep]:
        for step in schedule.steps:
            known = self._kernels.get(id(step)) or self._other(step, schedule)
            known.use.depth = depth
            yield known
            if isinstance(step, ForLoop):
                yield from self._steps(step.body, depth + 1)


def _title(step: Step, schedule: Schedule) -> str:
    if isinstance(step, Copy):
        target, source = (schedule.buffers[slot].device for slot in step.buffers)
        return f"copy on {target}" if source == target else f"copy from {source} to {target}"
    return printable(step.name) if isinstance(step, Invoke) else "loop"
