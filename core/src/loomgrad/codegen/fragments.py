"""Chooses a tensor core instruction, and says which elements of its matrices a thread holds."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence

from loomgrad.dtype import DType
from loomgrad.errors import PluginError
from loomgrad.plugin.target import Fragment, MatrixUnit, Target
from loomgrad.settings import ALLOW_TF32, TC
from loomgrad.uop.graph import ZERO, UOp

BLOCK = 8  # the side of a block of LOAD_MATRICES


def matrix_unit_for(
    operands: Sequence[DType], accumulator: DType, target: Target
) -> MatrixUnit | None:
    for unit in target.matrix_units if TC.value else ():
        fits = all(each is unit.operand for each in operands) and unit.accumulator is accumulator
        if fits and (ALLOW_TF32.value or not unit.reduced_precision):
            return unit
    return None


def transposed(layout: Fragment) -> Fragment:
    return tuple(tuple((column, row) for row, column in held) for held in layout)


def lane_steps(unit: MatrixUnit, layout: Fragment, axis: int) -> list[int]:
    """A fragment as a linear layout: what each bit of a lane's id adds to its position."""
    bits = range(len(layout).bit_length() - 1)
    steps = [layout[1 << bit][0][axis] - layout[0][0][axis] for bit in bits]
    for lane, held in enumerate(layout):
        shift = sum(step for bit, step in enumerate(steps) if lane >> bit & 1)
        if [at[axis] for at in held] != [at[axis] + shift for at in layout[0]]:
            raise PluginError(f"matrix unit {unit.name}'s layout is not a sum over a thread's bits")
    return steps


def lane_offset(unit: MatrixUnit, layout: Fragment, axis: int, lane: UOp) -> UOp:
    steps = enumerate(lane_steps(unit, layout, axis))
    return sum((lane // (1 << bit) % 2 * step for bit, step in steps), ZERO)


@functools.cache
def blocks_of(layout: Fragment) -> tuple[tuple[int, int], ...]:
    """The corners of the blocks that LOAD_MATRICES would deal as `layout` does, if it can."""
    corners = layout[0][::2]
    dealt = [[divmod(2 * lane + x, BLOCK) for x in (0, 1)] for lane in range(BLOCK * BLOCK // 2)]
    expected = tuple(tuple((x + i, y + j) for x, y in corners for i, j in each) for each in dealt)
    is_grid = len(corners) < 3 or corners[3:] == (tuple(map(operator.add, *corners[1:3])),)
    return corners if layout == expected and is_grid else ()


def row_runs(unit: MatrixUnit, layout: Fragment, lane: UOp) -> Iterator[tuple[int, UOp, UOp, int]]:
    """A lane's elements in runs along a row: first element, row, column and length."""
    row, column = (lane_offset(unit, layout, axis, lane) for axis in (0, 1))
    runs = itertools.groupby(enumerate(layout[0]), lambda item: (item[1][0], item[1][1] - item[0]))
    for _, items in runs:
        (element, (down, right)), *rest = items
        yield element, row + down, column + right, 1 + len(rest)
