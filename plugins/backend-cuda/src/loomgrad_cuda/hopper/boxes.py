"""TMA boxes: cuts several ranges into boxes of 64 elements, the unit that is loaded."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from loomgrad.backend import (
    Point,
    Ranges,
    Size,
    UOp,
    ceil_div,
    extent,
    lanes,
    tidy,
    volume,
    volume_hint,
)
from loomgrad_cuda.hopper.sizes import is_multiple, quotient, usual_size
from loomgrad_cuda.hopper.tma import BOX, WGMMA_K, TMAOperand

_SIDES = [1 << bits for bits in range(BOX.bit_length())]
_MOST_WASTE = 4


def at_vector(point: Point, ranges: Ranges, nth: UOp, width: int) -> Point:
    """`point` at the nth vector along `ranges`, with one gate for all lanes if that will do."""
    size = volume(ranges)
    inside = nth < quotient(size, width) if is_multiple(size, width) else None
    return point.at(ranges, nth * width + lanes(width), inside)


@dataclass(frozen=True)
class Boxes:
    """Boxes, and the elements in each, are numbered with the last range innermost."""

    sides: dict[UOp, int]

    @property
    def count(self) -> Size:
        return tidy(math.prod(ceil_div(extent(axis), side) for axis, side in self.sides.items()))

    @property
    def usual_count(self) -> int:
        return math.prod(-(-usual_size(axis) // side) for axis, side in self.sides.items())

    @property
    def innermost(self) -> tuple[UOp, int]:
        return next(reversed(self.sides.items()))

    @property
    def last(self) -> int:
        """How much of the last box along the innermost range is not padding, in whole 16s."""
        axis, side = self.innermost
        if side != BOX or not isinstance(size := extent(axis), int):
            return BOX
        return BOX - -size % BOX // WGMMA_K * WGMMA_K

    @property
    def length(self) -> Size:
        return tidy((self.count - 1) * BOX + self.last)

    def _digits(self) -> Iterator[tuple[UOp, int, Size, int]]:
        """Each range and its side, with what a step along it counts for in boxes and in a box."""
        boxes: Size = 1
        elements = 1
        for axis, side in reversed(self.sides.items()):
            yield axis, side, boxes, elements
            boxes, elements = tidy(boxes * ceil_div(extent(axis), side)), elements * side

    def starts(self, number: str, text: Callable[[Size], str]) -> dict[UOp, str]:
        """C++ for where one of the boxes starts along each range. `text` gives C++ for a size."""
        starts = {}
        for axis, side, boxes, _ in self._digits():
            count = ceil_div(extent(axis), side)
            is_needless = isinstance(count, UOp) and axis is next(iter(self.sides))
            wrap = "" if is_needless else f" % {text(count)}"
            starts[axis] = f"{number} / {text(boxes)}{wrap} * {side}"
        return starts

    def place(self, point: Point, nth: UOp, width: int = 1) -> Point:
        """`point` at the nth vector of all the boxes. It must fit in their innermost side."""
        number, outermost = nth.floordiv(BOX // width), next(iter(self.sides))
        for axis, side, boxes, elements in self._digits():
            box = number.floordiv(boxes)
            if axis is not outermost:
                box = box.floormod(ceil_div(extent(axis), side))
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
        harmless = len(operands) == 1 or is_multiple(extent(axis), side)
        return (side == BOX or axis not in lines) and all(
            each.allows(axis, side) and (harmless or each.ends_with(axis)) for each in operands
        )

    choices = [[side for side in _SIDES if fits(axis, side)] for axis in ranges]
    boxes = (box for box in itertools.product(*choices) if math.prod(box) == BOX)
    found = (Boxes(dict(zip(ranges, box, strict=True))) for box in boxes)
    return [
        each for each in found if each.usual_count <= _MOST_WASTE * -(-volume_hint(ranges) // BOX)
    ]
