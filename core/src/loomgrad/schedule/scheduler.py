"""The scheduler's passes, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from loomgrad.plugin.target import Target
from loomgrad.plugin.trace import emit, phase
from loomgrad.records.events import Fused, Passed, Scheduled
from loomgrad.records.steps import Allocation, Launch, Schedule, Step
from loomgrad.schedule.attention import recognise_attention
from loomgrad.schedule.bundles import bundle, gather_updates
from loomgrad.schedule.fusion import fuse, whole_buffer_sources
from loomgrad.schedule.layouts import Layouts, choose_layouts
from loomgrad.schedule.ordering import Ordering
from loomgrad.schedule.prepare import holder, prepare_rules
from loomgrad.settings import NOOPT, SPEC
from loomgrad.uop.node import UOp
from loomgrad.uop.op import Ops
from loomgrad.uop.rewrite import graph_rewrite
from loomgrad.uop.spec import verify


@phase("schedule")
def create_schedule(
    graph: UOp,
    params: Sequence[UOp],
    into: Sequence[int | None],
    target_of: Callable[[str], Target],
) -> Schedule:
    """Schedules the sources of the SINK `graph`. Each gets a new buffer, or the param in `into`.

    A DEFINE_VAR's tag is the slot of its value.
    """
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
    ordering = Ordering(groups, params, filled, homes, layouts)
    slots = []
    for value, slot in outputs.items():
        if slot is None and 0 in value.shape:
            ordering.buffers.append(Allocation(str(value.device), 0))
            slot = len(ordering.buffers) - 1
        slots.append(ordering.buffer_of[value] if slot is None else slot)
    steps = tuple(_bundled(ordering, {*range(len(params)), *slots}, target_of))
    schedule = Schedule(tuple(ordering.buffers), len(params), tuple(slots), steps)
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
