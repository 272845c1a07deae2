"""Fusion's cost model: what it takes to rematerialize one element of each value."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from loomgrad.ops.registry import loop_of
from loomgrad.schedule.prepare import is_free, is_transfer
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import ELEMENTWISE, TRANSCENDENTAL, Ops
from loomgrad.uop.shapes import count_hint

BYTES_PER_OP = 0.125  # CPUs and GPUs alike do about eight operations in the time a byte moves
_OPS = {**dict.fromkeys(TRANSCENDENTAL, 12), Ops.GATHER: 12, Ops.PAD: 1}  # others are 1 or free
_MOST_WORK = 1000
_MOST_READS = 16
MOST_NODES = 400  # in a kernel
_UNROLLED = 9  # the longest reduction that is unrolled
_KEEP_ELEMENTS = frozenset({*ELEMENTWISE, Ops.RESHAPE, Ops.PERMUTE})

OWN_KERNEL = frozenset({Ops.UPDATE, Ops.SCATTER, Ops.SCAN, Ops.CUSTOM, Ops.CALL, Ops.RESULT})


class Cost(NamedTuple):
    """`reads` are the stored values of full size that it takes; broadcast ones are in cache.

    `leads_to` is the source on the way to a reduction that feeds this value alone, element for
    element, so that this value could be its epilogue. That `reduction`, which may be the value
    itself, is `steps` away. `own_work` is `work` with what several values need shared out among
    them, as it is when one kernel computes them all.
    """

    work: int = 0
    reads: frozenset[UOp] = frozenset()
    leads_to: UOp | None = None
    own_work: float = 0
    reduction: UOp | None = None
    steps: int = 0
    size: int = 0
    """Its typical number of elements."""

    @property
    def as_bytes(self) -> float:
        return sum(read.dtype.itemsize for read in self.reads) + self.work * BYTES_PER_OP


def reduced_shape(reduce: UOp) -> tuple[int | UOp, ...]:
    if reduce.op is Ops.NAMED:
        return loop_of(reduce).sizes(reduce)
    return tuple(reduce.src[0].shape[axis] for axis in reduce.arg.axes)


def is_loop(node: UOp) -> bool:
    """Whether `node` is a named operation, or a reduction too long to unroll."""
    if node.op is not Ops.REDUCE_AXIS:
        return node.op is Ops.NAMED
    shape = reduced_shape(node)
    return not all(isinstance(size, int) for size in shape) or count_hint(shape) > _UNROLLED


def estimate(nodes: list[UOp], stored: Collection[UOp]) -> dict[UOp, Cost]:
    """The cost of each node, given those that are sure to be materialized."""
    consumers = Counter(source for node in nodes for source in set(node.src))
    costs: dict[UOp, Cost] = {}
    as_source: dict[UOp, Cost] = {}
    epilogues: dict[UOp, Cost] = {}
    for node in nodes:
        cost = costs[node] = _cost(node, as_source, epilogues)
        fixed = node.op is Ops.PARAM or node.op in OWN_KERNEL or is_transfer(node) or node in stored
        ends_reduction = cost.reduction is not None
        if consumers[node] > 1 and not is_free(node):
            fixed = fixed or ends_reduction or cost.as_bytes > 3 * node.dtype.itemsize
        if ends_reduction and not fixed and consumers[node] == 1 and cost.steps < MOST_NODES:
            epilogues[node] = cost
        if fixed or cost.reduction is node:
            cost = Cost(0, frozenset([node]), size=cost.size)
        elif consumers[node] > 1:
            cost = cost._replace(own_work=cost.own_work / consumers[node])
        as_source[node] = cost
    return costs


def _cost(node: UOp, as_source: dict[UOp, Cost], epilogues: dict[UOp, Cost]) -> Cost:
    size = count_hint(node.shape)
    work = _OPS.get(node.op, 0 if is_free(node) else 1)
    own_work: float = work
    reads: frozenset[UOp] = frozenset()
    leads_to = None
    for source in dict.fromkeys(node.src):
        cost = as_source[source]
        work += cost.work
        own_work += cost.own_work
        if cost.size >= size and len(reads) < _MOST_READS:
            reads = reads | cost.reads if reads else cost.reads
        if leads_to is None and source in epilogues and node.op in _KEEP_ELEMENTS:
            leads_to = source if cost.size == size else None
    if node.op in (Ops.REDUCE_AXIS, Ops.NAMED):
        terms = count_hint(reduced_shape(node))
        work, own_work = (work + len(reads) * 4) * terms, (own_work + len(reads) * 4) * terms
    reduction, steps = node if is_loop(node) else None, 0
    if leads_to is not None:
        reduction, steps = epilogues[leads_to].reduction, epilogues[leads_to].steps + 1
    return Cost(min(work, _MOST_WORK), reads, leads_to, own_work, reduction, steps, size)
