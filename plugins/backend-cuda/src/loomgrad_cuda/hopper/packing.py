"""Packing: copies an operand to scratch memory, in a layout that TMA accepts."""

from __future__ import annotations

from loomgrad.backend import (
    Builder,
    Draft,
    Ops,
    Point,
    Ranges,
    Size,
    UOp,
    ceil_div,
    extent,
    lanes,
    load,
    scratch,
    size_hint,
    symbolic_stride,
    tidy,
    volume,
)
from loomgrad_cuda.hopper.boxes import at_vector
from loomgrad_cuda.hopper.sizes import is_multiple, quotient, round_up
from loomgrad_cuda.hopper.template_slots import VECTOR
from loomgrad_cuda.hopper.tma import BOX

_THREADS = 256
_LINES_FOR_A_WARP = 16


def memory_stride(node: UOp, axis: UOp) -> int:
    """How far apart in memory `node` reads at the first two steps of `axis`."""
    offsets = [each.src[1] for each in node.toposort() if each.op is Ops.LOAD]
    distances = [0]
    for offset in offsets:
        stride = symbolic_stride(offset, axis)
        if stride is None:
            origin = {each: each.const_like(0) for each in offset.ranges}
            second = offset.substitute(origin | {axis: axis.const_like(1)})
            stride = tidy(second - offset.substitute(origin))
        distances.append(abs(size_hint(stride)))
    return max(distances)


def pack(
    name: str, number: int, node: UOp, across: Ranges, line: UOp, unit: int, spare_lines: Size
) -> tuple[Draft, UOp]:
    """A function that copies `node`, and the load that reads the copy.

    Lines are filled out with zeros to a multiple of `unit`, and boxes may overhang the last
    by `spare_lines` and a little.
    """
    pitch, lines = round_up(extent(line), unit), volume(across)
    memory = scratch(node.dtype, (lines + spare_lines) * pitch + BOX, number)
    vectors = quotient(pitch, VECTOR)

    # Where the source runs across the lines, so do the threads, in pairs that write whole sectors.
    crosswise = bool(across) and memory_stride(node, across[-1]) < memory_stride(node, line)
    side, pair = _LINES_FOR_A_WARP if crosswise else 1, 1 + is_multiple(vectors, 2)
    b = Builder(name, ceil_div(round_up(lines, side) * vectors, _THREADS), _THREADS)
    pairs = quotient(vectors, pair)
    nth = (b.group * _THREADS + b.thread).floordiv(pair)
    row = nth.floordiv(side * pairs) * side + nth.floormod(side)
    vector = nth.floordiv(side).floormod(pairs) * pair + b.thread.floormod(pair)
    point = at_vector(Point().at(across, row), (line,), vector, VECTOR)
    value = point.guard([line]).where(point(node), 0)
    b.write(memory, row * pitch + vector * VECTOR + lanes(VECTOR), value, row < lines)
    steps = (axis * (volume(across[i + 1 :]) * pitch) for i, axis in enumerate(across))
    return b.finish(), load(memory, sum(steps, line).simplify())
