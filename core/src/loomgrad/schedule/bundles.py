"""Gathers small updates that do not depend on each other, such as an optimizer's, into bundles."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field

from loomgrad.plugin.target import Target
from loomgrad.records.kernels import Bundle, Kernel
from loomgrad.records.steps import Launch, Step
from loomgrad.uop.node import UOp
from loomgrad.uop.op import STREAMED, Ops
from loomgrad.uop.ranges import max_volume

_SMALL = 1 << 20  # elements, past which a launch costs little beside their memory
_MOST_NODES = 120  # in a part: equal kernels are compiled once, but each part has its own code


@dataclass
class _Waiting:
    """Updates that have been put off, by their positions among the steps."""

    positions: list[int] = field(default_factory=list)
    touched: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)


def gather_updates(
    steps: Sequence[Step], lasting: Set[int], target_of: Callable[[str], Target]
) -> Iterator[list[int]]:
    """The positions of the steps in a new order, with those of each bundle together.

    An update writes only `lasting` buffers. It is put off until another step conflicts with it.
    """
    waiting: dict[str, _Waiting] = {}
    for position, step in enumerate(steps):
        touched, written = set(step.buffers), _written_by(step)
        for device, others in list(waiting.items()):
            if touched & others.written or written & others.touched:
                yield waiting.pop(device).positions
        if not (isinstance(step, Launch) and written <= lasting and _is_small_update(step.kernel)):
            yield [position]
            continue
        others = waiting.setdefault(step.device, _Waiting())
        if len(others.touched | touched) > target_of(step.device).max_buffers:
            yield others.positions
            others = waiting[step.device] = _Waiting()
        others.positions.append(position)
        others.touched |= touched
        others.written |= written
    yield from (each.positions for each in waiting.values())


def _written_by(step: Step) -> set[int]:
    if not isinstance(step, Launch):
        return {step.buffers[0]}
    if type(step.kernel) is not Kernel:
        return set(step.buffers)
    return {step.buffers[each.src[0].arg.slot] for each in step.kernel.stores}


def _is_small_update(kernel: Kernel) -> bool:
    """Whether it is a short map of two tensors or more, which leaves out casts and fills."""
    if type(kernel) is not Kernel or len(kernel.nodes) > _MOST_NODES or kernel.premises:
        return False
    if any(node.op in (Ops.REDUCE, Ops.PREFIX, *STREAMED) for node in kernel.nodes):
        return False
    points = max_volume(kernel.ranges)
    read = {node.src[0] for node in kernel.nodes if node.op is Ops.LOAD}
    return points <= _SMALL and sum(memory.arg.size == points for memory in read) >= 2


def bundle(launches: Sequence[Launch]) -> Launch:
    """One launch for them all, with their arguments numbered from zero."""
    buffers: dict[tuple[int, object], UOp] = {}
    scalars: dict[int, UOp] = {}
    parts = []
    for kernel, _, slots, values in launches:
        renamed = {}
        for memory in kernel.buffers:
            own = memory.replace(arg=memory.arg._replace(slot=len(buffers)))
            renamed[memory] = buffers.setdefault((slots[memory.arg.slot], memory.dtype), own)
        for variable, slot in zip(kernel.variables, values, strict=True):
            own = variable.replace(arg=variable.arg._replace(name=f"v{len(scalars)}"))
            renamed[variable] = scalars.setdefault(slot, own)
        ranges, stores = (
            UOp.sink(*nodes).substitute(renamed).src for nodes in (kernel.ranges, kernel.stores)
        )
        parts.append(dataclasses.replace(kernel, ranges=ranges, stores=stores))
    whole = Bundle.of(parts)
    slot_of = {variable: slot for slot, variable in scalars.items()}
    given = tuple(slot for slot, _ in buffers), tuple(map(slot_of.__getitem__, whole.variables))
    return Launch(whole, launches[0].device, *given)
