"""The scheduler's passes, in order."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from loomgrad.codegen.classify import classify
from loomgrad.plugin.events import Fused, Passed, Scheduled
from loomgrad.plugin.kernels import Contraction, Kernel
from loomgrad.plugin.steps import Allocation, Launch, Schedule, Step
from loomgrad.plugin.target import Target
from loomgrad.plugin.trace import emit, phase
from loomgrad.schedule.attention import recognise_attention
from loomgrad.schedule.fusion import fuse, whole_buffer_sources
from loomgrad.schedule.horizontal_fusion import bundle, gather_updates
from loomgrad.schedule.layouts import Layouts, choose_layouts
from loomgrad.schedule.ordering import Ordering
from loomgrad.schedule.prepare import holder, prepare_rules
from loomgrad.schedule.problem import Problem
from loomgrad.schedule.sharding import unshard
from loomgrad.settings import NOOPT, PACK_LIMIT, SPEC
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.rewrite import graph_rewrite
from loomgrad.uop.spec import verify


@phase("schedule")
def create_schedule(problem: Problem) -> Schedule:
    problem = unshard(problem)
    graph, params, into = problem.graph, problem.inputs, problem.donated
    target_of = problem.targets.__getitem__
    emit(Passed("tensor graph", graph))
    if SPEC.value:
        verify(graph.toposort(), "tensor")
    wanted: set[UOp] = set()
    prepared = graph_rewrite(graph, prepare_rules, wanted, name="prepare")
    if not NOOPT.value:
        prepared, wanted = recognise_attention(prepared, wanted, target_of)
        emit(Passed("attention", prepared))
    outputs: dict[UOp, int | None] = {}
    for number, (value, asked) in enumerate(zip(prepared.src, graph.src, strict=True)):
        value = holder(value)
        if value.op is Ops.PARAM or value.device is None or value in outputs:
            # Every output needs a buffer of its own; the tag keeps this idle op apart.
            value = UOp(Ops.RESHAPE, value.dtype, (value,), value.shape, tag=number)
            if value.device is None:
                value = UOp(Ops.COPY, value.dtype, (value,), asked.device)
        outputs[value] = into[number]
    filled = [value for value in outputs if 0 not in value.shape]
    homes = {value: params[slot] for value in filled if (slot := outputs[value]) is not None}
    groups = fuse(filled, wanted, target_of)
    whole = {*filled, *[value for group in groups for value in whole_buffer_sources(group.root)]}
    layouts = Layouts() if NOOPT.value else choose_layouts(groups, whole)
    ordering = Ordering(groups, params, filled, homes, layouts, problem.variables)
    slots = []
    for value, slot in outputs.items():
        if slot is None and 0 in value.shape:
            ordering.buffers.append(Allocation(str(value.device), 0))
            slot = len(ordering.buffers) - 1
        slots.append(ordering.buffer_of[value] if slot is None else slot)
    steps = tuple(_bundled(ordering, {*range(len(params)), *slots}, target_of))
    schedule = Schedule(
        tuple(ordering.buffers),
        len(params),
        tuple(slots),
        steps,
        tuple(each.arg for each in problem.variables),
    )
    schedule = with_constant_operands(
        schedule, {params.index(x) for x in problem.constants}, target_of
    )
    emit(Scheduled(graph, schedule))
    return schedule


def _bundled(
    ordering: Ordering, lasting: set[int], target_of: Callable[[str], Target]
) -> Iterator[Step]:
    for run in gather_updates(ordering.steps, set() if NOOPT.value else lasting, target_of):
        steps: list[Any] = [ordering.steps[position] for position in run]
        step = steps[0] if len(steps) == 1 else bundle(steps)
        if isinstance(step, Launch):
            stored, reads = zip(*[ordering.fused[position] for position in run], strict=True)
            emit(Fused(step.kernel, sum(stored, ()), frozenset().union(*reads)))
        yield step


def with_constant_operands(schedule: Schedule, inputs: Any, target_of: Any) -> Schedule:
    """Marks these inputs where contractions multiply by them, as far as `PACK_LIMIT` allows."""
    steps, room = list(schedule.steps), PACK_LIMIT.value
    operands_of = functools.cache(_operand_buffers)
    for number, step in enumerate(steps):
        if not isinstance(step, Launch) or not target_of(step.device).packs_weights:
            continue
        slots = {memory: step.buffers[memory.arg.slot] for memory in step.kernel.buffers}
        found = [memory for memory in operands_of(step.kernel) if slots[memory] in inputs]
        nbytes = sum(schedule.buffers[slots[memory]].nbytes for memory in found)
        if found and nbytes <= room:
            room -= nbytes
            marked = {each: each.replace(arg=each.arg._replace(constant=True)) for each in found}
            stores = UOp.sink(*step.kernel.stores).substitute(marked).src
            steps[number] = step._replace(kernel=dataclasses.replace(step.kernel, stores=stores))
    return dataclasses.replace(schedule, steps=tuple(steps))


def _operand_buffers(kernel: Kernel) -> list[UOp]:
    if not isinstance(product := classify(kernel), Contraction):
        return []
    read = set(UOp.sink(product.a, product.b).toposort())
    return [memory for memory in kernel.buffers if memory in read]
