"""TMA boxes: cuts several ranges into boxes of 64 elements, the unit that is loaded."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from loomgrad.backend import Point, Ranges, UOp, ceil_div, lanes, max_volume
from loomgrad_cuda.hopper.tma import BOX, WGMMA_K, TMAOperand
from loomgrad_cuda.hopper.windows import size_of

_SIDES = [1 << bits for bits in range(BOX.bit_length())]
_MOST_WASTE = 4


def at_vector(point: Point, ranges: Ranges, nth: UOp, width: int) -> Point:
    """`point` at the nth vector along `ranges`, with one gate for all lanes if that will do."""
    whole, ragged = divmod(max_volume(ranges), width)
    return point.at(ranges, nth * width + lanes(width), None if ragged else nth < whole)


@dataclass(frozen=True)
class Boxes:
    """Boxes, and the elements in each, are numbered with the last range innermost."""

    sides: dict[UOp, int]

    @property
    def count(self) -> int:
        return math.prod(-(-size_of(axis) // side) for axis, side in self.sides.items())

    @property
    def innermost(self) -> tuple[UOp, int]:
        return next(reversed(self.sides.items()))

    @property
    def last(self) -> int:
        """How much of the last box along the innermost range is not padding, in whole 16s."""
        axis, side = self.innermost
        return BOX - (-size_of(axis) % BOX // WGMMA_K * WGMMA_K if side == BOX else 0)

    @property
    def length(self) -> int:
        return (self.count - 1) * BOX + self.last

    def _digits(self) -> Iterator[tuple[UOp, int, int, int]]:
        """Each range and its side, with what a step along it counts for in boxes and in a box."""
        boxes = elements = 1
        for axis, side in reversed(self.sides.items()):
            yield axis, side, boxes, elements
            boxes, elements = boxes * -(-size_of(axis) // side), elements * side

    def starts(self, number: str) -> dict[UOp, str]:
        """C++ for where a box starts along each range."""
        starts = {}
        for axis, side, boxes, _ in self._digits():
            starts[axis] = f"{number} / {boxes} % {ceil_div(size_of(axis), side)} * {side}"
        return starts

    def place(self, point: Point, nth: UOp, width: int = 1) -> Point:
        """`point` at the nth vector of all the boxes. It must fit in their innermost side."""
        number, outermost = nth.floordiv(BOX // width), next(iter(self.sides))
        for axis, side, boxes, elements in self._digits():
            box = number.floordiv(boxes)
            if axis is not outermost:
                box = box.floormod(ceil_div(size_of(axis), side))
            count = width if elements == 1 else 1
            within = nth.floordiv(max(1, elements // width)).floormod(side // count)
            point = at_vector(point, (axis,), box * (side // count) + within, count)
        return point


def unit_boxes(ranges: Ranges) -> Boxes:
    return Boxes(dict.fromkeys(ranges, 1))


def possible_boxes(ranges: Ranges, operands: Sequence[TMAOperand]) -> list[Boxes]:
    """Those that waste little, with the longest inner sides first.

    Ranges that two operands share are summed, so a box may overhang only where both have zeros.
    """
    lines = {operand.line for operand in operands}.intersection(ranges)
    ranges = tuple(sorted(ranges, key=lambda axis: axis in lines))

    def fits(axis: UOp, side: int) -> bool:
        harmless = len(operands) == 1 or size_of(axis) % side == 0
        return (side == BOX or axis not in lines) and all(
            each.allows(axis, side) and (harmless or each.ends_with(axis)) for each in operands
        )

    choices = [[side for side in _SIDES if fits(axis, side)] for axis in ranges]
    boxes = (box for box in itertools.product(*choices) if math.prod(box) == BOX)
    found = (Boxes(dict(zip(ranges, box, strict=True))) for box in boxes)
    return [each for each in found if each.count <= _MOST_WASTE * -(-max_volume(ranges) // BOX)]
