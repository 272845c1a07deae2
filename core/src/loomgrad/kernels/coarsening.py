"""Thread coarsening: a thread computes several neighbouring points, which share their loads."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, TypeVar

from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import stride_of
from loomgrad.dtype import dtypes
from loomgrad.plugin.kernels import Map, Ranges, Reduction
from loomgrad.uop.graph import ZERO, UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.polynomials import exact_quotient
from loomgrad.uop.ranges import extent, max_volume
from loomgrad.uop.shapes import ceil_div

K = TypeVar("K", bound=Map | Reduction)

_OUTER, _INNER = 910, 911  # numbers for the new ranges
_FACTORS = (4, 3, 5, 7, 2)  # in order of preference
MOST_NODES = 600  # in all of a thread's points
_MOST_PHASES = 9
_INTERLEAVE_STRIDE = 256  # between a thread's points, if it takes them along the last range


class Coarsening(NamedTuple):
    """`factor` neighbours along `axis`, which have the fraction `reuse` of their work in common."""

    axis: UOp
    factor: int
    reuse: float


def best_coarsening(kernel: Map | Reduction, last: UOp, width: int) -> Coarsening:
    """The axis and factor that save most work, for threads along `last` with vectors of `width`."""
    costs = {
        node: (4 if node.op in (Ops.LOAD, Ops.STORE) else 1) * (width if last in node.ranges else 1)
        for node in kernel.nodes
        if node.src and node.dtype is not dtypes.index
    }
    loads = {node.src[:2] for node in costs if node.op is Ops.LOAD}

    def is_shared(node: UOp, axis: UOp) -> bool:
        """Whether neighbours along `axis` both need `node`, as overlapping windows' loads do."""
        if node.op is Ops.LOAD and (step := stride_of(node, [axis])):
            is_loaded = (node.src[0], (node.src[1] + step).simplify()) in loads
            return is_loaded or (
                isinstance(kernel, Reduction) and bool(window_ranges(kernel, axis))
            )
        return axis not in node.ranges

    def option(axis: UOp) -> Coarsening:
        dividing = (each for each in _FACTORS if exact_quotient(extent(axis), each) is not None)
        factor = next(dividing, _FACTORS[0])
        shared = sum(cost for node, cost in costs.items() if is_shared(node, axis))
        return Coarsening(axis, factor, shared / sum(costs.values()))

    others = [axis for axis in reversed(kernel.ranges) if axis is not last]
    return max(map(option, others or [last]), key=lambda r: (1 - 1 / r.factor) * (r.reuse + 1 / 4))


def window_ranges(kernel: Reduction, axis: UOp) -> Ranges:
    """The reduced ranges of windows that slide along `axis`: a load has one stride along both."""
    steps = {node: stride_of(node, [axis]) for node in kernel.nodes if node.op is Ops.LOAD}
    return tuple(
        within
        for within in kernel.reduced
        if any(step and step == stride_of(load, [within]) for load, step in steps.items())
    )


def unroll_phases(kernel: Map) -> Map:
    """Unrolls the short ranges that indices divide, so that the divisions fold into constants.

    The gradient of a strided convolution or pooling has such ranges: which windows reach a point
    depends on its phase, its position modulo the stride.
    """
    divided = UOp.sink(*(n for n in kernel.nodes if n.op in (Ops.FLOORDIV, Ops.FLOORMOD))).ranges
    phases = [a for a in kernel.ranges if a in divided and extent(a) in range(2, _MOST_PHASES + 1)]
    unrolled = kernel
    for axis in phases if max_volume(phases) <= _MOST_PHASES else ():
        unrolled = coarsened(unrolled, axis, max_volume([axis]))
    return unrolled if len(unrolled.nodes) <= MOST_NODES else kernel


def coarsened(kernel: K, axis: UOp, factor: int, interleaved: bool = False) -> K:
    """`kernel` with `factor` points of `axis` for each thread. A reduction must have no columns."""
    stride = _INTERLEAVE_STRIDE if interleaved else 1
    count = ceil_div(extent(axis), factor * stride)
    part, within = (
        ZERO if size == 1 else UOp.range(size, number)
        for size, number in ((count, _OUTER), (stride, _INNER))
    )
    points = (Point().at([axis], (part * factor + nth) * stride + within) for nth in range(factor))
    stores = UOp.sink(*(each for point in points for each in point.all(kernel.stores))).simplify()
    parts = tuple(each for each in (part, within) if each is not ZERO)
    ranges = tuple(new for old in kernel.ranges for new in (parts if old is axis else (old,)))
    changes: dict[str, Any] = {"ranges": ranges, "stores": stores.src}
    if isinstance(kernel, Reduction):
        reductions = tuple(node for node in stores.toposort() if node.op is Ops.REDUCE)
        changes |= {"rows": ranges, "reductions": reductions}
    return dataclasses.replace(kernel, **changes)
