"""A user's `custom_kernel`: statements in order, with independent ranges spread over threads."""

from __future__ import annotations

from loomgrad.codegen.point import Point
from loomgrad.dtype import dtypes
from loomgrad.kernels.loops import builder_for, each_point
from loomgrad.plugin.kernels import Custom, Ranges
from loomgrad.plugin.programs import Draft
from loomgrad.plugin.target import Target
from loomgrad.settings import NOOPT
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.linear import Linear
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import in_order, max_volume, volume


def custom_loops(kernel: Custom, target: Target) -> Draft:
    """Each statement runs inside the loops that it leaves open."""
    written = {node.src[0] for node in kernel.nodes if node.op is Ops.STORE}
    ranges = in_order(node for node in kernel.nodes if node.op is Ops.RANGE)
    spread = () if NOOPT.value else _independent(kernel, ranges, written)
    b = builder_for(kernel.name, volume(spread), max_volume(ranges), target)

    def run(statement: UOp, point: Point) -> None:
        if statement.op is Ops.SINK:
            for part in statement.src:
                run(part, point)
        elif statement.op is Ops.END:
            inside(statement.src[0], statement.src[1:], point)
        elif unopened := in_order(statement.ranges - point.known.keys()):
            inside(statement, unopened, point)
        else:
            known = point.known
            for node in toposort([statement], lambda node: node not in known):
                if node.op is Ops.LOAD and node.src[0] in written:
                    point = point.knowing(node, b.read(*point.all(node.src)))
            b.effect(Ops.STORE, dtypes.void, *point.all(statement.src))

    def inside(statement: UOp, ranges: Ranges, point: Point) -> None:
        if not ranges:
            run(statement, point)
        elif ranges[0] in spread:
            inside(statement, ranges[1:], point)
        else:
            with b.loop(point(ranges[0].src[0])) as index:
                inside(statement, ranges[1:], point.knowing(ranges[0], index))

    with each_point(b, spread) as point:
        run(UOp.sink(*kernel.stores), point)
    return b.finish()


def _independent(kernel: Custom, ranges: Ranges, written: set[UOp]) -> Ranges:
    """Those whose value follows from the offset of any access to what the kernel writes.

    No two of their steps then touch the same element. The one with the least stride comes last.
    """
    accesses = (node for node in kernel.nodes if node.op in (Ops.LOAD, Ops.STORE))
    offsets = [each.src[1].simplify() for each in accesses if each.src[0] in written]
    strides = Linear.of(offsets[0]).terms if offsets else {}
    ends = [node for node in kernel.nodes if node.op is Ops.END]

    def is_digit(axis: UOp) -> bool:
        stride, size = strides[axis], axis.src[0].arg
        bases = {size, *[x // stride for x in strides.values() if x > stride and x % stride == 0]}
        return any(
            all(each.floordiv(stride).floormod(base).simplify() is axis for each in offsets)
            for base in bases
        )

    def is_reopened(axis: UOp) -> bool:
        own = [each for each in ends if axis in each.src[1:]]
        return any(
            end.src.count(axis) > 1 or not set(own).isdisjoint(end.src[0].toposort()) for end in own
        )

    fixed = [x for x in ranges if x.src[0].op is Ops.CONST and x.src[0].arg > 1]
    found = [x for x in fixed if strides.get(x, 0) > 0 and is_digit(x) and not is_reopened(x)]
    return tuple(sorted(found, key=lambda axis: -strides[axis]))
