"""Orders kernels and assigns buffers. Only this pass knows about write-after-read hazards.

A write in place reuses the buffer of the value that it replaces, so it runs after that value's
readers. Where it cannot, because they need its result or it is such a reader itself, they get a
copy.
"""

from __future__ import annotations

import dataclasses
import functools
import heapq
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from loomgrad.plugin.events import Copied
from loomgrad.plugin.kernels import Custom, Kernel, Scatter
from loomgrad.plugin.steps import Allocation, Copy, Invoke, Launch, Schedule, Step
from loomgrad.plugin.trace import emit
from loomgrad.schedule.calls import in_order_of_calls, stage_of
from loomgrad.schedule.fusion import whole_buffer_sources
from loomgrad.schedule.groups import Group
from loomgrad.schedule.inlining import Inlined, InliningCache
from loomgrad.schedule.layouts import Layouts
from loomgrad.schedule.loops import LoopCall, LoopResult
from loomgrad.schedule.prepare import is_transfer
from loomgrad.schedule.problem import Problem
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import size_hint, upper

_NEGLIGIBLE_BYTES = 1 << 12


@dataclass(eq=False)
class _Task:
    group: Group
    inlined: Inlined | None  # None for a transfer, a call, or a buffer that needs no contents
    reads: set[UOp]
    base: UOp | None  # the initial contents of its result
    missing: int = 0  # values that it reads and that are not computed yet


def order(problem: Problem) -> None:
    ordering, slots = _Ordering(problem), []
    for value, slot in zip(problem.graph.src, problem.donated, strict=True):
        if slot is None and 0 in value.shape:
            ordering.buffers.append(Allocation(str(value.device), 0))
            slot = len(ordering.buffers) - 1
        slots.append(ordering.buffer_of[value] if slot is None else slot)
    problem.schedule = Schedule(
        tuple(ordering.buffers),
        len(problem.inputs),
        tuple(slots),
        tuple(ordering.steps),
        tuple(variable.arg for variable in problem.variables),
        tuple(problem.fixed_scalars.values()),
    )


class _Ordering:
    """After construction `steps`, `buffers` and `buffer_of` are final."""

    def __init__(self, problem: Problem) -> None:
        groups, params, layouts = problem.groups, problem.inputs, Layouts(problem.layouts)
        pairs = zip(problem.graph.src, problem.donated, strict=True)
        into = {x: params[slot] for x, slot in pairs if slot is not None and 0 not in x.shape}
        variables = *problem.variables, *problem.fixed_scalars
        self._slot_of = {variable: slot for slot, variable in enumerate(variables)}
        self._nbytes, self._fused = layouts.nbytes, problem.fused
        self.steps: list[Step] = []
        self.buffers = [Allocation(param.arg.device, self._nbytes(param)) for param in params]
        self.buffer_of = {param: slot for slot, param in enumerate(params)}
        self._outputs = set(problem.outputs)
        cache = InliningCache({node for group in groups for node in group.stored}, layouts)
        self._tasks = in_order_of_calls([_task_for(group, cache) for group in groups])
        self._turns = {task: turn for turn, task in enumerate(self._tasks)}
        self._renamed = functools.cache(_renamed)
        self._replaces = self._choose_replacements(into)
        self._readers: dict[UOp, set[_Task]] = defaultdict(set)
        for task in self._tasks:
            task.missing = sum(value.op is not Ops.PARAM for value in task.reads)
            for value in task.reads:
                self._readers[value].add(task)
        self._loop_results: dict[UOp, list[int]] = {}
        self._run_all()

    def _choose_replacements(self, into: Mapping[UOp, UOp]) -> dict[UOp, UOp]:
        """Maps each value that is written in place to the value whose buffer it reuses."""
        bases = {task.group.root: task.base for task in self._tasks if task.base is not None}
        replaces: dict[UOp, UOp] = {}
        kept = set(self._outputs)

        def take_base(value: UOp) -> bool:
            base = bases.get(value)
            if base is None or base.op is Ops.PARAM or base in kept or value in replaces:
                return False
            replaces[value] = base
            kept.add(base)
            return True

        for value, param in into.items():
            while take_base(value):
                value = replaces[value]
            replaces[value] = param
        for value in reversed(bases):
            take_base(value)
        return replaces

    def _priority(self, task: _Task) -> tuple[int, bool, int]:
        """Kernels that allocate almost nothing go first, since they may let inputs be freed.

        A checkpoint's values are computed again only when nothing else is left to do.
        """
        stored = [value for value in task.group.stored if value not in self._outputs]
        new = sum(size_hint(self._nbytes(value)) for value in stored)
        is_timed = stage_of(task.group.root) in ("start", "finish")
        return task.group.recomputation, is_timed or new > _NEGLIGIBLE_BYTES, self._turns[task]

    def _run_all(self) -> None:
        ready = sorted(self._priority(task) for task in self._tasks if not task.missing)
        waiting: dict[UOp, _Task] = {}  # by the value whose readers it waits for
        while ready or waiting:
            if ready:
                task = self._tasks[heapq.heappop(ready)[-1]]
                if busy := [old for old in self._replaced_by(task) if self._readers[old] - {task}]:
                    waiting[busy[0]] = task
                    continue
            else:
                task = waiting.pop(next(iter(waiting)))
            self._run(task)
            for value in task.reads:
                self._readers[value].discard(task)
                if value in waiting and len(self._readers[value]) <= 1:
                    heapq.heappush(ready, self._priority(waiting.pop(value)))
            for reader in (r for value in task.group.stored for r in self._readers[value]):
                reader.missing -= 1
                if not reader.missing:
                    heapq.heappush(ready, self._priority(reader))

    def _replaced_by(self, task: _Task) -> list[UOp]:
        return [self._replaces[value] for value in task.group.stored if value in self._replaces]

    def _allocate(self, value: UOp, device: str) -> int:
        self.buffers.append(Allocation(device, self._nbytes(value)))
        return len(self.buffers) - 1

    def _copy(self, target: int, source: int, value: UOp) -> None:
        self.steps.append(step := Copy((target, source), self._nbytes(value)))
        emit(Copied(value, step))

    def _run(self, task: _Task) -> None:
        root, device = task.group.root, task.group.device
        for value in task.group.stored:
            old = self._replaces.get(value)
            if old is None:
                self.buffer_of[value] = self._allocate(value, device)
                continue
            self.buffer_of[value] = self.buffer_of[old]
            if self._readers[old] - {task} or _reads_out_of_step(task, old, value):
                self.buffer_of[old] = self._allocate(old, device)
                self._copy(self.buffer_of[old], self.buffer_of[value], old)
        if task.base is not None and self._replaces.get(root) is not task.base:
            self._copy(self.buffer_of[root], self.buffer_of[task.base], root)
        if task.inlined is not None:
            launch = self._launch(task.inlined, device)
            self._fused[len(self.steps)] = tuple(task.group.stored), frozenset(task.reads)
            self.steps.append(launch)
        elif is_transfer(root):
            self._copy(self.buffer_of[root], self.buffer_of[whole_buffer_sources(root)[0]], root)
        elif isinstance(root.arg, LoopCall):
            self._start_loop(root, device)
        elif isinstance(root.arg, LoopResult):
            self._take_over(root, self._loop_results[root.src[0]][root.arg.number])
        elif stage_of(root) == "finish":
            self._invoke(root, values := whole_buffer_sources(root)[: root.arg.operands])
            self._take_over(root, self.buffer_of[values[0]])
        elif root.op is Ops.CALL:
            self._invoke(root, (root, *whole_buffer_sources(root)[: root.arg.operands]))

    def _take_over(self, value: UOp, slot: int) -> None:
        """An earlier step has left `value` in `slot`."""
        if value in self._replaces:
            self._copy(self.buffer_of[value], slot, value)
        else:
            self.buffer_of[value] = slot

    def _invoke(self, call: UOp, values: tuple[UOp, ...]) -> None:
        slots = tuple(self.buffer_of[value] for value in values)
        sizes = tuple(upper(self._nbytes(value)) for value in values)
        self.steps.append(Invoke(call.arg.name, call.arg.function, slots, sizes))

    def _start_loop(self, call: UOp, device: str) -> None:
        step, results, carries, _ = call.arg
        sources = [self.buffer_of[value] for value in whole_buffer_sources(call)]
        slots = self._loop_results[call] = [self._allocate(each, device) for each in results]
        for slot, first, like in zip(slots, sources[:carries], results, strict=False):
            self._copy(slot, first, like)
        self.steps.append(step._replace(buffers=(*slots, *sources[carries:])))

    def _launch(self, inlined: Inlined, device: str) -> Launch:
        kernel, slots = inlined.kernel, dict[tuple[int, object], int]()
        keys = [(self.buffer_of[inlined.values[each]], each.dtype) for each in kernel.buffers]
        renamed = self._renamed(kernel, tuple(slots.setdefault(key, len(slots)) for key in keys))
        scalars = tuple(map(self._slot_of.__getitem__, kernel.variables))
        return Launch(renamed, device, tuple(buffer for buffer, _ in slots), scalars)


def _renamed(kernel: Kernel, slots: tuple[int, ...]) -> Kernel:
    """Numbers the kernel's own arguments from zero, so that equal kernels are one object."""
    renamed = {
        memory: memory.replace(arg=memory.arg._replace(slot=slot))
        for memory, slot in zip(kernel.buffers, slots, strict=True)
    }
    for slot, variable in enumerate(kernel.variables):
        renamed[variable] = variable.replace(arg=variable.arg._replace(name=f"v{slot}"), tag=None)
    fields = {
        name: UOp.sink(*getattr(kernel, name)).substitute(renamed).src
        for name in ("ranges", "stores", "ordered", "premises")
        if hasattr(kernel, name)
    }
    return dataclasses.replace(kernel, **fields)


def _task_for(group: Group, cache: InliningCache) -> _Task:
    root, sources = group.root, whole_buffer_sources(group.root)
    unspecified = (root.src[0] if root.op is Ops.COPY else root).op is Ops.EMPTY
    if is_transfer(root) or root.op is Ops.CALL or unspecified:
        return _Task(group, None, set(sources), None)
    inlined = cache.inline(group)
    reads = {inlined.values[memory] for memory in inlined.kernel.buffers} - group.stored.keys()
    base = sources[root.arg.result if root.op is Ops.CUSTOM else 0] if sources else None
    return _Task(group, inlined, reads.union(sources), base)


def _reads_out_of_step(task: _Task, old: UOp, new: UOp) -> bool:
    """Whether writing `new` over `old` is a write-after-read hazard within the task itself."""
    if task.base is not None and task.base is not old and old in task.reads:
        return True  # copying its base would overwrite `old` first
    if task.inlined is None:
        return stage_of(task.group.root) == "whole" and old in task.reads
    kernel: Kernel = task.inlined.kernel
    values = task.inlined.values
    loads = [node for node in kernel.nodes if node.op is Ops.LOAD and values[node.src[0]] is old]
    if not loads or isinstance(kernel, Scatter | Custom):
        return bool(loads)
    offset = next(each.src[1] for each in kernel.stores if values[each.src[0]] is new)
    if any(each.src[1] is not offset for each in loads) or not offset.ranges >= set(kernel.ranges):
        return True
    # A template may be done with one part of a reduction before it starts on another.
    loops = [node for node in kernel.nodes if node.op in (Ops.REDUCE, Ops.PREFIX)]
    return not set(loads).isdisjoint(UOp.sink(*loops).toposort())
