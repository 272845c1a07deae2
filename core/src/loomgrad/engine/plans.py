"""The schedule cache: a graph of a known structure is neither scheduled nor compiled again.

The compiler is imported here when it is first needed, which keeps `import loomgrad` quick.
"""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from loomgrad.device import Device, engine_lock
from loomgrad.dtype import Scalar
from loomgrad.engine.outline import Outline
from loomgrad.engine.recent import Recent
from loomgrad.records.steps import Schedule
from loomgrad.settings import VIZ, compilation_key
from loomgrad.uop.lines import inherit_line
from loomgrad.uop.node import UOp

if TYPE_CHECKING:
    from loomgrad.engine.executable import Executable

_EXACT_VARIANTS = 2  # sets of literals that get code of their own, before those that differ vary
_MANY_LITERALS = 200  # past this many distinct ones, all vary, so that kernels repeat


@dataclass
class _Family:
    """The executables for graphs that differ only in their literals."""

    exact: dict[tuple[object, ...], Executable] = field(default_factory=dict)
    varying: list[int] = field(default_factory=list)
    general: Executable | None = None


_families: Recent[object, _Family] = Recent(512)


def clear_caches() -> None:
    """Forgets the schedules and programs in memory, so that their events are emitted again."""
    from loomgrad.engine.programs import forget_kernels

    with engine_lock:
        _families.entries.clear()
        forget_kernels()


def schedule_for(
    outline: Outline,
    outputs: Sequence[UOp],
    into: Sequence[int | None],
    varying: Sequence[int] = (),
) -> Schedule:
    from loomgrad.schedule.scheduler import create_schedule
    from loomgrad.schedule.sharding import unshard

    nodes, params = outline.graph(varying)
    for node, number in outline.numbers.items() if VIZ.value else ():
        inherit_line(nodes[number], node)
    graph = UOp.sink(*[nodes[outline.numbers[output]] for output in outputs])
    if outline.sharded:
        graph, params, into = unshard(graph, params, into)
    return create_schedule(graph, params, into, lambda name: Device[name].target)


def _compile(
    outline: Outline,
    outputs: Sequence[UOp],
    into: Sequence[int | None],
    varying: Sequence[int],
    steady: Sequence[int],
) -> Executable:
    from loomgrad.engine.executable import Executable
    from loomgrad.engine.weights import with_steady_operands

    collecting = gc.isenabled()
    gc.disable()  # nodes make no cycles, and looking for some would take a seventh of the time
    try:
        schedule = schedule_for(outline, outputs, into, varying)
        return Executable(with_steady_operands(schedule, set(steady)) if steady else schedule)
    finally:
        if collecting:
            gc.enable()


def plan(
    outline: Outline,
    outputs: Sequence[UOp],
    into: Sequence[int | None],
    exact: bool = False,
    steady: tuple[int, ...] = (),
) -> tuple[Executable, list[Scalar]]:
    """An executable for the outlined graph, and its launch arguments.

    `exact` asks for one with this graph's own literals built in, as suits a recording. Only a
    recording can have `steady` inputs, whose packed copies it must then keep.
    """
    numbers = map(outline.numbers.__getitem__, outputs)
    key = tuple(outline.entries), *numbers, *into, steady, compilation_key()
    family = _families.get(key) or _families.put(key, _Family())
    literals = tuple(outline.literals)
    if (executable := family.exact.get(literals)) is not None:
        return executable, outline.scalars(())
    varying: Sequence[int] = range(len(literals))
    if len(literals) <= _MANY_LITERALS or len(set(literals)) <= _MANY_LITERALS:
        if exact or len(family.exact) < _EXACT_VARIANTS:
            executable = _compile(outline, outputs, into, (), steady)
            if len(family.exact) < _EXACT_VARIANTS:
                family.exact[literals] = executable
            return executable, outline.scalars(())
        varying = [at for at in varying if any(old[at] != literals[at] for old in family.exact)]
    if family.general is None or not set(varying).issubset(family.varying):
        varying = sorted({*varying, *family.varying})
        family.general = _compile(outline, outputs, into, varying, steady)
        family.varying = varying
    return family.general, outline.scalars(family.varying)
