"""Horizontal fusion: small independent updates, such as an optimizer's, share one launch."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from loomgrad.plugin.events import Fused
from loomgrad.plugin.kernels import HorizontalFusion, Kernel
from loomgrad.plugin.steps import Copy, Invoke, Launch, Step
from loomgrad.plugin.target import Target
from loomgrad.plugin.trace import emit
from loomgrad.schedule.problem import Problem
from loomgrad.settings import NOOPT
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import max_volume

_SMALL = 1 << 20  # elements, past which a launch costs little beside their memory
_MOST_POINTS = 1 << 24  # of deferred updates, which keep their operands alive
_MOST_NODES = 120  # in a part: equal kernels are compiled once, but each part has its own code


@dataclass
class _Waiting:
    """Deferred updates, by their positions among the steps."""

    target: Target
    updates: dict[int, Launch] = field(default_factory=dict)
    touched: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)
    points: int = 0

    def batches(self) -> Iterator[list[int]]:
        """Spreads equal kernels evenly, so that the fused launches are equal and compile once."""
        kinds: dict[Kernel, list[int]] = defaultdict(list)
        for position, update in self.updates.items():
            kinds[update.kernel].append(position)
        fewest = math.ceil(len(self.updates) / (most_parts := self._capacity()))
        count = min(
            range(fewest, 2 * fewest),
            key=lambda count: sum(sum(divmod(len(each), count)) for each in kinds.values()),
        )
        rest = [each.pop() for each in kinds.values() for _ in range(len(each) % count)]
        spread = [position for each in kinds.values() for position in each]
        yield from (spread[first::count] for first in range(count if spread else 0))
        yield from (rest[start : start + most_parts] for start in range(0, len(rest), most_parts))

    def _capacity(self) -> int:
        """How many of the updates are sure to fit in a function's arguments."""
        users = Counter(slot for update in self.updates.values() for slot in update.buffers)
        own = max(sum(users[slot] == 1 for slot in each.buffers) for each in self.updates.values())
        shared = sum(uses > 1 for uses in users.values())
        widest = max(len(each.buffers) for each in self.updates.values())
        most = self.target.max_buffers
        return max((most - shared) // max(own, 1), most // widest, 1)


def fuse_horizontally(problem: Problem) -> None:
    schedule, fused = problem.schedule, list[Step]()
    lasting = set() if NOOPT.value else {*range(schedule.inputs), *schedule.outputs}
    for batch in _batched(schedule.steps, lasting, problem.targets):
        steps: list[Any] = [schedule.steps[position] for position in batch]
        fused.append(step := steps[0] if len(steps) == 1 else _merged(steps))
        if isinstance(step, Launch):
            stored, reads = zip(*[problem.fused[position] for position in batch], strict=True)
            emit(Fused(step.kernel, sum(stored, ()), frozenset().union(*reads), step))
    problem.schedule = dataclasses.replace(schedule, steps=tuple(fused))


def _batched(
    steps: Sequence[Step], lasting: Set[int], targets: Mapping[str, Target]
) -> Iterator[list[int]]:
    """The positions of the steps in a new order, with those of each launch together.

    An update writes only `lasting` buffers. It is put off until another step conflicts with it.
    """
    waiting: dict[str, _Waiting] = {}
    for position, step in enumerate(steps):
        touched, written = set(step.buffers), _written_by(step)
        for device, others in list(waiting.items()):
            if touched & others.written or written & others.touched or others.points > _MOST_POINTS:
                yield from waiting.pop(device).batches()
        if not (isinstance(step, Launch) and written <= lasting and _is_small_update(step.kernel)):
            yield [position]
            continue
        others = waiting.setdefault(step.device, _Waiting(targets[step.device]))
        others.updates[position] = step
        others.touched |= touched
        others.written |= written
        others.points += max_volume(step.kernel.ranges)
    for others in waiting.values():
        yield from others.batches()


def _written_by(step: Step) -> set[int]:
    if isinstance(step, Copy | Invoke):
        return {step.buffers[0]}
    if not isinstance(step, Launch) or type(step.kernel) is not Kernel:
        return set(step.buffers)
    return {step.buffers[each.src[0].arg.slot] for each in step.kernel.stores}


def _is_small_update(kernel: Kernel) -> bool:
    """Whether it is a short map of two tensors or more, which leaves out casts and fills."""
    if type(kernel) is not Kernel or len(kernel.nodes) > _MOST_NODES or kernel.premises:
        return False
    if any(node.op in (Ops.REDUCE, Ops.PREFIX) for node in kernel.nodes):
        return False
    points = max_volume(kernel.ranges)
    read = {node.src[0] for node in kernel.nodes if node.op is Ops.LOAD}
    return points <= _SMALL and sum(memory.arg.size == points for memory in read) >= 2


def _merged(launches: Sequence[Launch]) -> Launch:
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
    whole = HorizontalFusion.of(parts)
    slot_of = {variable: slot for slot, variable in scalars.items()}
    given = tuple(slot for slot, _ in buffers), tuple(map(slot_of.__getitem__, whole.variables))
    return Launch(whole, launches[0].device, *given)
