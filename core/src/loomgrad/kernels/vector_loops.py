"""Vector loops with peeling: threads read a row in aligned vectors, wherever the row starts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from loomgrad.codegen.builder import lanes
from loomgrad.codegen.point import Point
from loomgrad.kernels.workgroups import (
    at_vector,
    common_alignment,
    contiguous_starts,
    vector_volume,
)
from loomgrad.plugin.kernels import Ranges
from loomgrad.plugin.target import Target
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp, as_index, toposort
from loomgrad.uop.linear import Linear
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import volume, volume_hint
from loomgrad.uop.shapes import tidy

_FEWEST_VECTORS = 64  # in a row whose ends are worth peeling
_FEWEST_SYMBOLIC_VECTORS = 16  # such a row is never known to be aligned, and may grow


class VectorLoop(NamedTuple):
    """Vectors of `width` over `ranges`.

    With `start`, the offset of a row that is not aligned, the vectors begin at its first aligned
    element. Fewer than `2 * width` elements are then left at its two ends.
    """

    ranges: Ranges
    width: int = 1
    start: UOp | None = None

    @staticmethod
    def of(roots: Sequence[UOp], ranges: Ranges, target: Target) -> VectorLoop:
        """The loop with the widest vectors that the accesses of `roots` allow."""
        widest, starts = contiguous_starts(roots, ranges[-1], target)
        aligned = common_alignment(widest, [*starts, ranges[-1].src[0]])
        shifted = common_alignment(widest, [start - starts[0] for start in starts])
        fewest = _FEWEST_VECTORS if isinstance(volume(ranges), int) else _FEWEST_SYMBOLIC_VECTORS
        is_long = len(ranges) == 1 and volume_hint(ranges) >= fewest * shifted
        if is_long and shifted > aligned and all(n.op is not Ops.REDUCE for n in toposort(starts)):
            return VectorLoop(ranges, shifted, starts[0])
        return VectorLoop(ranges, aligned)

    @property
    def vectors(self) -> Size:
        """The most vectors that a row has."""
        if self.start is None:
            return vector_volume(self.ranges, self.width)
        return tidy(as_index(volume(self.ranges)).floordiv(self.width))

    def vector(self, point: Point, number: UOp) -> Point:
        """`point` at one of its row's vectors, or past their end."""
        if self.start is None:
            return at_vector(point, self.ranges, number, self.width)
        head, count = self._body(point, self.start)
        position = head + number * self.width + lanes(self.width)
        return point.at(self.ranges, position, number < count)

    def peeled(self, point: Point, member: UOp, members: int) -> list[Point]:
        """`point` at this member's share of the unaligned head and tail, which are in no vector."""
        if self.start is None:
            return []
        head, count = self._body(point, self.start)
        numbers = [member + first for first in range(0, 2 * self.width, members)]
        return [
            point.at(self.ranges, (each < head).where(each, each + count * self.width))
            for each in numbers
        ]

    def _body(self, point: Point, start: UOp) -> tuple[UOp, UOp]:
        """The elements before a row's first vector, and the number of its vectors."""
        form, width = Linear.of(point(start).simplify()), self.width
        short = Linear({atom: -f % width for atom, f in form.terms.items()}, -form.constant % width)
        head = short.node().floormod(width).simplify()
        return head, (as_index(volume(self.ranges)) - head).floordiv(width).maximum(0)
