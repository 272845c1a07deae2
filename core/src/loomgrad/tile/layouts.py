"""Which elements of a tile each thread of a workgroup holds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from loomgrad.codegen.fragments import lane_offset, lane_steps
from loomgrad.plugin.target import MatrixUnit
from loomgrad.tile.lowering import Index, Run
from loomgrad.uop.graph import ZERO, UOp
from loomgrad.uop.shapes import next_power_of_two


class Spread(NamedTuple):
    """A thread's runs along one axis. Together the threads have `capacity` positions."""

    runs: tuple[Run, ...]
    bits: int
    """Those of a thread's id on which its runs depend."""
    capacity: int


Layout: TypeAlias = tuple[Spread, ...]
"""A thread has each combination of its runs. At most one axis has runs of several positions."""


def indices(layout: Layout) -> list[Index]:
    return list(itertools.product(*[spread.runs for spread in layout]))


def elements_in(layout: Layout) -> int:
    return math.prod(len(each.runs) * each.runs[0].width for each in layout)


def _spread(
    size: int, span: int, own: UOp, bits: int, offsets: Sequence[int], width: int = 1
) -> Spread:
    """Repeats a pattern of `span` positions until it covers `size`."""
    starts = [first + offset for first in range(0, size, span) for offset in offsets]
    runs = tuple(Run((own + start).simplify(), width) for start in starts)
    return Spread(runs, bits, -(-size // span) * span)


def _dealt(size: int, thread: UOp, count: int, stride: int, width: int) -> Spread:
    """Runs go in turn to `count` threads, which are `stride` apart."""
    own = thread.floordiv(stride).floormod(count) * width if count > 1 else ZERO
    return _spread(size, count * width, own, (count - 1) * stride, [0], width)


def blocked(sizes: Sequence[int], thread: UOp, threads: int, widest: int) -> Layout:
    """Neighbouring threads have neighbouring vectors of the last axis, so accesses coalesce."""
    if not sizes:
        return ()
    share = max(next_power_of_two(math.prod(sizes)) // threads, 1)
    width = min(widest, share, next_power_of_two(sizes[-1]))
    across = min(threads, next_power_of_two(-(-sizes[-1] // width)))
    down = min(threads // across, next_power_of_two(sizes[0]))
    columns = _dealt(sizes[-1], thread, across, 1, width)
    return (_dealt(sizes[0], thread, down, across, 1), columns) if sizes[1:] else (columns,)


def simt_accumulators(rows: int, columns: int, thread: UOp, threads: int) -> Layout:
    """The threads form a square, so that each reads little for its many multiply-adds."""
    across = 1 << threads.bit_length() // 2
    down = 1 if rows == 1 else threads // across
    width = min(4, max(next_power_of_two(columns) // across, 1))
    own = _dealt(columns, thread, 1 if columns == 1 else across, 1, width)
    return _dealt(rows, thread, down, across, 1), own


class Subgroups(NamedTuple):
    """A grid of subgroups, which take turns at the matrices of a tensor core."""

    unit: MatrixUnit
    thread: UOp
    down: int
    across: int

    @property
    def lane(self) -> UOp:
        return self.thread.floormod(len(self.unit.c_layout))

    def corners(self, axis: int, size: int) -> list[UOp]:
        """Where this subgroup's matrices start along the rows or the columns."""
        step, count, stride = self._along(axis)
        own = self.thread.floordiv(stride).floormod(count) * step if count > 1 else ZERO
        return [own + first for first in range(0, size, step * count)]

    def _along(self, axis: int) -> tuple[int, int, int]:
        lanes = len(self.unit.c_layout)
        return ((self.unit.m, self.down, lanes * self.across), (self.unit.n, self.across, lanes))[
            axis
        ]

    def accumulators(self, rows: int, columns: int) -> Layout:
        return self._accumulators_along(0, rows), self._accumulators_along(1, columns)

    def _accumulators_along(self, axis: int, size: int) -> Spread:
        unit, (step, count, stride) = self.unit, self._along(axis)
        offsets = sorted({at[axis] for at in unit.c_layout[0]})
        steps = lane_steps(unit, unit.c_layout, axis)
        bits = sum(1 << bit for bit, each in enumerate(steps) if each) | (count - 1) * stride
        is_run = axis == 1 and offsets == list(range(len(offsets)))
        width = len(offsets) if is_run else 1
        own = self.corners(axis, size)[0] + lane_offset(unit, unit.c_layout, axis, self.lane)
        return _spread(size, step * count, own, bits, offsets[::width], width)


def is_rectangular(unit: MatrixUnit) -> bool:
    """Whether a thread's accumulators are all the combinations of some rows and some columns."""
    rows, columns = map(set, zip(*unit.c_layout[0], strict=True))
    return len(rows) * len(columns) == len(unit.c_layout[0])
