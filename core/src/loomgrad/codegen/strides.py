"""How a kernel's memory accesses move along a range, which decides what to vectorise."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from loomgrad.codegen.point import Point
from loomgrad.uop.graph import TRUE, UOp, toposort
from loomgrad.uop.linear import stride_along
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.polynomials import symbolic_stride
from loomgrad.uop.ranges import volume
from loomgrad.uop.shapes import size_hint

_FLAT = 999  # the number of a range that stands for several


def accesses_in(roots: Iterable[UOp]) -> list[UOp]:
    """The loads and stores of `roots`, without those inside a reduction that they use."""
    nodes = toposort(roots, lambda node: node.op is not Ops.REDUCE)
    return [node for node in nodes if node.op in (Ops.LOAD, Ops.STORE)]


def stride_of(access: UOp, ranges: Sequence[UOp]) -> int | None:
    """The step of an access along `ranges` taken as one axis, or None if it is uneven."""
    if len(ranges) == 1:
        return stride_along(access.src[1], ranges[0])
    flat = UOp.range(volume(ranges), _FLAT)
    return stride_along(Point().at(ranges, flat, TRUE)(access.src[1]).simplify(), flat)


def transposed_loads(stores: Sequence[UOp], ranges: Sequence[UOp]) -> tuple[UOp, list[UOp]] | None:
    """Loads that jump along the innermost range but are contiguous along another, and that one."""
    steps = {
        access: step
        for access in accesses_in(stores)
        if access.op is Ops.LOAD
        and (step := symbolic_stride(access.src[1], ranges[-1])) is not None
    }
    jumping = [access for access, step in steps.items() if abs(size_hint(step)) > 4]
    for axis in reversed(ranges[:-1]):
        if loads := [access for access in jumping if stride_of(access, [axis]) == 1]:
            return axis, loads
    return None
