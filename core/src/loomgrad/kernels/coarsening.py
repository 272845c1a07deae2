"""Gives a thread several neighbouring points of a kernel, which then share loads and arithmetic."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, TypeVar

from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import stride_of
from loomgrad.dtype import dtypes
from loomgrad.plugin.kernels import Map, Ranges, Reduction
from loomgrad.uop.graph import ZERO, UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import extent, max_volume
from loomgrad.uop.shapes import ceil_div

K = TypeVar("K", bound=Map | Reduction)

_OUTER, _INNER = 910, 911  # numbers for the new ranges
_TURNS = (4, 3, 5, 7, 2)  # in order of preference
MOST_NODES = 600  # in all of a thread's points
_MOST_PHASES = 9
_RUN = 256  # how far apart a thread's points are, if it takes them along the last range


class Repeat(NamedTuple):
    """`turns` neighbours along `axis` have this `share` of their work in common."""

    axis: UOp
    turns: int
    share: float


def best_repeat(kernel: Map | Reduction, last: UOp, width: int) -> Repeat:
    """For threads that lie along `last`, in vectors of `width`."""
    costs = {
        node: (4 if node.op in (Ops.LOAD, Ops.STORE) else 1) * (width if last in node.ranges else 1)
        for node in kernel.nodes
        if node.src and node.dtype is not dtypes.index
    }
    loads = {node.src[:2] for node in costs if node.op is Ops.LOAD}

    def is_shared(node: UOp, axis: UOp) -> bool:
        """A window's next position loads much of what this one does."""
        if node.op is Ops.LOAD and (step := stride_of(node, [axis])):
            written_out = (node.src[0], (node.src[1] + step).simplify()) in loads
            return written_out or (isinstance(kernel, Reduction) and bool(sliding(kernel, axis)))
        return axis not in node.ranges

    def option(axis: UOp) -> Repeat:
        turns = next((each for each in _TURNS if max_volume([axis]) % each == 0), _TURNS[0])
        shared = sum(cost for node, cost in costs.items() if is_shared(node, axis))
        return Repeat(axis, turns, shared / sum(costs.values()))

    others = [axis for axis in reversed(kernel.ranges) if axis is not last]
    return max(map(option, others or [last]), key=lambda r: (1 - 1 / r.turns) * (r.share + 1 / 4))


def sliding(kernel: Reduction, axis: UOp) -> Ranges:
    """The reduced ranges that move a load as `axis` does: they run within its windows."""
    steps = {node: stride_of(node, [axis]) for node in kernel.nodes if node.op is Ops.LOAD}
    return tuple(
        within
        for within in kernel.reduced
        if any(step and step == stride_of(load, [within]) for load, step in steps.items())
    )


def without_phases(kernel: Map) -> Map:
    """With each thread taking all of the short ranges that indices divide, which then need not.

    The gradient of strided windows has them: which windows reach a point depends on its phase.
    """
    divided = UOp.sink(*(n for n in kernel.nodes if n.op in (Ops.FLOORDIV, Ops.FLOORMOD))).ranges
    phases = [a for a in kernel.ranges if a in divided and extent(a) in range(2, _MOST_PHASES + 1)]
    folded = kernel
    for axis in phases if max_volume(phases) <= _MOST_PHASES else ():
        folded = repeated(folded, axis, max_volume([axis]))
    return folded if len(folded.nodes) <= MOST_NODES else kernel


def repeated(kernel: K, axis: UOp, turns: int, interleaved: bool = False) -> K:
    """The same work with `turns` points of `axis` in one. A reduction must have no columns."""
    run = _RUN if interleaved else 1
    count = ceil_div(extent(axis), turns * run)
    part, within = (
        ZERO if size == 1 else UOp.range(size, number)
        for size, number in ((count, _OUTER), (run, _INNER))
    )
    points = (Point().at([axis], (part * turns + turn) * run + within) for turn in range(turns))
    stores = UOp.sink(*(each for point in points for each in point.all(kernel.stores))).simplify()
    parts = tuple(each for each in (part, within) if each is not ZERO)
    ranges = tuple(new for old in kernel.ranges for new in (parts if old is axis else (old,)))
    changes: dict[str, Any] = {"ranges": ranges, "stores": stores.src}
    if isinstance(kernel, Reduction):
        reductions = tuple(node for node in stores.toposort() if node.op is Ops.REDUCE)
        changes |= {"rows": ranges, "reductions": reductions}
    return dataclasses.replace(kernel, **changes)
