"""Orders plugins' asynchronous calls, such as the collectives of fully sharded training.

Every process must make them in one order, whatever the size of its batch, so that order comes from
the graph's structure alone. Each call gets a *time*: the length of the longest chain of calls, and
of readers of repeatable calls, that it has to wait for.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from loomgrad.schedule.groups import Group
from loomgrad.schedule.problem import Problem
from loomgrad.uop.args import PluginCall
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import ELEMENTWISE, MOVEMENT, Ops
from loomgrad.uop.shapes import capacity

_VIEWS = frozenset({*MOVEMENT, *ELEMENTWISE, Ops.CONTIGUOUS})
# In multiples of the largest repeatable result:
_KEPT_ACROSS = 2  # one is kept for its next reader if no more than this is made meanwhile
_IN_FLIGHT = 1  # how far ahead they are started, and how much the other calls may have unfinished


def stage_of(node: UOp) -> str | None:
    return node.arg.stage if type(node.arg) is PluginCall else None


def _is_repeatable(node: UOp) -> bool:
    return stage_of(node) == "finish" and node.arg.is_repeatable


def _nbytes(nodes: Iterable[UOp]) -> int:
    return sum(capacity(node.shape) * node.dtype.itemsize for node in nodes)


class _Event(NamedTuple):
    """One run of a call. `node` is its result."""

    time: int
    node: UOp


def order_calls(problem: Problem) -> None:
    """Chains the calls, and repeats the repeatable ones for readers that are far apart."""
    nodes = problem.graph.toposort()
    if any(stage_of(node) == "finish" for node in nodes):
        problem.graph = _Chain(nodes).graph


class _Chain:
    def __init__(self, nodes: list[UOp]) -> None:
        self._times: dict[UOp, int] = {}
        """When each node's sources are there, apart from repeatable results."""
        self._ready: dict[UOp, int] = {}
        self._under: dict[UOp, dict[UOp, None]] = {}
        """The repeatable results under each value that is only a view or a map of such."""
        wanted = self._assign_times(nodes)
        sizes = [_nbytes([each.node]) for each in wanted if _is_repeatable(each.node)]
        self._largest = max(sizes, default=0)
        self._serving: dict[_Event, _Event] = {}
        """The run whose result the readers at each time get."""
        self._done: dict[UOp, UOp] = {}
        self._started: dict[_Event, UOp] = {}
        self._finished: dict[_Event, UOp] = {}
        self._last: tuple[UOp, ...] = ()
        self._link(self._without_repeats(wanted))
        self.graph = self._rebuilt(nodes[-1])

    def _assign_times(self, nodes: list[UOp]) -> list[_Event]:
        events: dict[_Event, None] = {}
        varying: set[UOp] = set()
        for node in nodes:
            if node.op in (Ops.PARAM, Ops.CALL) or not varying.isdisjoint(node.src):
                varying.add(node)
            time = self._times[node] = max(map(self._ready.__getitem__, node.src), default=0)
            under = {each: None for source in node.src for each in self._under.get(source, ())}
            is_view = node.op in _VIEWS and all(
                each in self._under or each not in varying for each in node.src
            )
            if _is_repeatable(node):
                self._under[node] = {node: None}
            elif under and is_view:
                self._under[node] = under
            else:
                events |= {_Event(time, each): None for each in under}
                time += bool(under)
                if stage_of(node) in ("whole", "finish"):
                    events[_Event(time, node)] = None
                    time += 1
            self._ready[node] = time
        return sorted(events, key=lambda x: (x.time, _is_repeatable(x.node), x.node.arg.name))

    def _without_repeats(self, wanted: list[_Event]) -> list[_Event]:
        latest: dict[UOp, tuple[_Event, int]] = {}
        made = 0
        for event in wanted:
            run, then = latest.get(event.node, (None, 0))
            if run is None or made - then > _KEPT_ACROSS * self._largest:
                run = event
                made += _nbytes([event.node]) if _is_repeatable(event.node) else 0
            self._serving[event], latest[event.node] = run, (run, made)
        return [event for event in wanted if self._serving[event] is event]

    def _link(self, events: list[_Event]) -> None:
        """Software pipelining: repeatable calls start early, and the others finish late."""
        coming = deque(each for each in events if _is_repeatable(each.node))
        for event in events:
            if stage_of(event.node) == "whole":
                sources = self._sources(event.node)
                for each in list(self._started):
                    self._finish(each)
                self._done[event.node] = self._append(event.node, sources)
            elif _is_repeatable(event.node):
                while coming and (event == coming[0] or self._may_prefetch(coming[0], event)):
                    self._start(coming.popleft())
                self._finish(event)
            else:
                self._start(event)
                older = [each for each in self._started if not _is_repeatable(each.node)][:-1]
                while older and self._held_by(older) >= _IN_FLIGHT * self._largest:
                    self._finish(older.pop(0))
        for each in list(self._started):
            self._finish(each)

    def _may_prefetch(self, event: _Event, now: _Event) -> bool:
        ahead = [each.node for each in self._started if _is_repeatable(each.node) and each != now]
        return self._ready[event.node] <= now.time and _nbytes(ahead) < _IN_FLIGHT * self._largest

    def _held_by(self, events: list[_Event]) -> int:
        starts = [each.node.src[0] for each in events]
        return _nbytes(operand for each in starts for operand in each.src[: each.arg.operands])

    def _append(self, call: UOp, sources: Sequence[UOp]) -> UOp:
        self._last = (call.with_src(*sources, *self._last),)
        return self._last[0]

    def _start(self, event: _Event) -> None:
        start = event.node.src[0]
        self._started[event] = self._append(start, self._sources(start))

    def _finish(self, event: _Event) -> UOp:
        """It reads the start's operands too, which keeps them alive and unchanged until then."""
        if (start := self._started.pop(event, None)) is not None:
            sources = start, *start.src[: start.arg.operands]
            call = event.node.replace(arg=event.node.arg._replace(operands=len(sources)))
            self._finished[event] = self._append(call, sources)
        return self._finished[event]

    def _rebuilt(self, root: UOp) -> UOp:
        def sources(node: UOp) -> Sequence[UOp]:
            return () if node in self._under or stage_of(node) == "finish" else node.src

        for node in toposort([root], lambda each: each not in self._done, sources):
            if node in self._under:
                continue
            if stage_of(node) == "finish":
                self._done[node] = self._finish(_Event(self._times[node], node))
            else:
                self._done[node] = node.with_src(*self._sources(node))
        return self._done[root]

    def _sources(self, node: UOp) -> list[UOp]:
        return [self._source(each, self._times[node]) for each in node.src]

    def _source(self, node: UOp, time: int) -> UOp:
        if node not in self._under:
            return self._done[node] if node in self._done else self._rebuilt(node)
        runs = {each: self._serving[_Event(time, each)] for each in self._under[node]}
        return node.substitute({each: self._finish(run) for each, run in runs.items()})


class _Task(Protocol):
    group: Group
    reads: set[UOp]


T = TypeVar("T", bound=_Task)


def in_order_of_calls(tasks: list[T]) -> list[T]:
    """`tasks`, where each repeatable call comes after the readers of earlier ones that can run.

    So their results are freed first. `tasks` are in topological order, and so is what this gives.
    """
    if not any(stage_of(task.group.root) == "finish" for task in tasks):
        return tasks
    for task in tasks:  # if recomputations waited until last, all the gathers could run first
        task.group.recomputation = 0
    makers = {value: at for at, task in enumerate(tasks) for value in task.group.stored}
    needs = [sorted(makers[value] for value in task.reads if value in makers) for task in tasks]
    large: set[UOp] = set()  # repeatable results, and what is made of them alone, such as a cast
    last_calls: list[int] = []
    readers: dict[int, list[int]] = defaultdict(list)
    for at, task in enumerate(tasks):
        is_call = stage_of(task.group.root) is not None
        last_calls.append(at if is_call else max((last_calls[x] for x in needs[at]), default=-1))
        if not is_call and not large.isdisjoint(task.reads):
            readers[last_calls[at]].append(at)
        if _is_repeatable(task.group.root) or (not is_call and task.reads and task.reads <= large):
            large.update(task.group.stored)
    first: list[int] = []
    able: list[int] = []
    for at, task in enumerate(tasks):
        if last_calls[at] == at:
            if task.group.root.arg.is_repeatable:
                first, able = first + able, []
            first.append(at)
            able += readers[at]
    walk: Any = toposort  # which takes any graph
    return [tasks[at] for at in walk([*first, *range(len(tasks))], sources=needs.__getitem__)]
