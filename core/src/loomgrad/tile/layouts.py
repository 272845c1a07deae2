"""Which elements of a tile each thread of a workgroup holds, and in which of its registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from loomgrad.codegen.builder import lanes
from loomgrad.codegen.fragments import lane_offset, lane_steps
from loomgrad.plugin.target import MatrixUnit
from loomgrad.tile.lowering import Index, Run
from loomgrad.uop.graph import ZERO, UOp
from loomgrad.uop.ranges import unravel
from loomgrad.uop.shapes import ceil_div, next_power_of_two

_SIMT_PATCH = 4  # neighbouring rows or columns of one thread, which it reads as a vector


class Spread(NamedTuple):
    """A thread's runs along one axis: `repeats` patches, `span` apart, from `first` on."""

    first: UOp
    repeats: int
    span: int
    steps: tuple[int, ...]
    """What each bit of a run's number within its patch adds to its position."""
    width: int
    bits: int
    """Those of a thread's id on which its runs depend."""
    capacity: int
    """The positions that the threads have together."""

    @property
    def patch(self) -> int:
        return 1 << len(self.steps)

    @property
    def runs(self) -> int:
        return self.repeats * self.patch

    def run(self, number: UOp) -> Run:
        repeat, *bits = unravel(number, (self.repeats, *[2] * len(self.steps)))
        within = sum(bit * step for bit, step in zip(reversed(bits), self.steps, strict=True))
        return Run((self.first + repeat * self.span + within).simplify(), self.width, self, number)


Layout: TypeAlias = tuple[Spread, ...]
"""A thread has each combination of its runs. Only the last axis has runs of several positions."""


def elements_in(layout: Layout) -> int:
    return math.prod(each.runs * each.width for each in layout)


def register_of(layout: Layout, index: Index) -> UOp:
    """Where a thread keeps its own elements: patch by patch, as a tensor core needs them."""
    patch = within = ZERO
    for spread, run in zip(layout, index, strict=True):
        patch = patch * spread.repeats + run.number.floordiv(spread.patch)
        within = within * spread.patch + run.number.floormod(spread.patch)
    size, width = math.prod(x.patch for x in layout), math.prod(x.width for x in layout)
    return (patch * size + within) * width + lanes(width)


def _steps(offsets: Sequence[int]) -> tuple[int, ...]:
    return tuple(offsets[1 << bit] for bit in range(len(offsets).bit_length() - 1))


def _dealt(size: int, thread: UOp, count: int, stride: int, width: int, patch: int = 1) -> Spread:
    """Patches go in turn to `count` threads, which are `stride` apart."""
    span = count * width * patch
    own = thread.floordiv(stride).floormod(count) * (width * patch) if count > 1 else ZERO
    repeats, bits = ceil_div(size, span), (count - 1) * stride
    return Spread(own.simplify(), repeats, span, _steps(range(patch)), width, bits, repeats * span)


def blocked(
    sizes: Sequence[int], thread: UOp, threads: int, widest: int, most_across: int | None = None
) -> Layout:
    """Neighbouring threads have neighbouring vectors of the last axis, so accesses coalesce."""
    if not sizes:
        return ()
    share = max(next_power_of_two(math.prod(sizes)) // threads, 1)
    width = min(widest, share, next_power_of_two(sizes[-1]))
    across = min(threads, next_power_of_two(ceil_div(sizes[-1], width)))
    if most_across is not None:
        across = min(across, max(most_across, threads // next_power_of_two(sizes[0])))
    down = min(threads // across, next_power_of_two(sizes[0]))
    columns = _dealt(sizes[-1], thread, across, 1, width)
    return (_dealt(sizes[0], thread, down, across, 1), columns) if sizes[1:] else (columns,)


def simt_accumulators(rows: int, columns: int, thread: UOp, threads: int) -> Layout:
    """The threads form a square, so that each reads little for its many multiply-adds."""
    across = 1 << threads.bit_length() // 2
    down = 1 if rows == 1 else threads // across
    height, width = (
        min(_SIMT_PATCH, max(next_power_of_two(size) // count, 1))
        for size, count in ((rows, down), (columns, across))
    )
    own = _dealt(columns, thread, 1 if columns == 1 else across, 1, width)
    return _dealt(rows, thread, down, across, 1, height), own


class Subgroups(NamedTuple):
    """A grid of subgroups (warps), each with a warp tile of whole tensor core matrices."""

    unit: MatrixUnit
    thread: UOp
    sizes: tuple[int, int]
    counts: tuple[int, int]

    @property
    def lane(self) -> UOp:
        return self.thread.floormod(len(self.unit.c_layout))

    def matrix(self, axis: int) -> int:
        return self.unit.n if axis else self.unit.m

    def repeats(self, axis: int) -> int:
        """The matrices of a warp tile along the rows or the columns."""
        return ceil_div(self.sizes[axis], self.matrix(axis) * self.counts[axis])

    def _stride(self, axis: int) -> int:
        return len(self.unit.c_layout) * (1 if axis else self.counts[1])

    def corner(self, axis: int) -> UOp:
        own = self.thread.floordiv(self._stride(axis)).floormod(self.counts[axis])
        return own * (self.repeats(axis) * self.matrix(axis))

    def accumulators(self, axis: int) -> Spread:
        unit, count, span = self.unit, self.counts[axis], self.matrix(axis)
        offsets = sorted({at[axis] for at in unit.c_layout[0]})
        width = len(offsets) if axis and offsets == list(range(len(offsets))) else 1
        moving = enumerate(lane_steps(unit, unit.c_layout, axis))
        bits = sum(1 << bit for bit, step in moving if step) | (count - 1) * self._stride(axis)
        first = (self.corner(axis) + lane_offset(unit, unit.c_layout, axis, self.lane)).simplify()
        repeats, steps = self.repeats(axis), _steps(offsets[::width])
        return Spread(first, repeats, span, steps, width, bits, repeats * span * count)


def subgroups_for(
    unit: MatrixUnit, sizes: tuple[int, int], thread: UOp, threads: int, whole_rows: bool
) -> Subgroups:
    """The grid whose warp tiles are smallest, and then squarest, since those read least."""
    count = threads // len(unit.c_layout)
    widths = [1] if whole_rows else [1 << bit for bit in reversed(range(count.bit_length()))]

    def cost(grid: Subgroups) -> tuple[int, int]:
        height, width = (grid.repeats(axis) * grid.matrix(axis) for axis in (0, 1))
        return height * width, height + width

    return min((Subgroups(unit, thread, sizes, (count // x, x)) for x in widths), key=cost)


def has_patches(unit: MatrixUnit) -> bool:
    """Whether a thread's accumulators are some rows by some columns, as a `Spread` can say."""
    axes = [sorted(set(each)) for each in zip(*unit.c_layout[0], strict=True)]
    sums = [itertools.product(*[(0, step) for step in reversed(_steps(x))]) for x in axes]
    is_linear = all([*map(sum, each)] == offsets for each, offsets in zip(sums, axes, strict=True))
    return is_linear and list(itertools.product(*axes)) == list(unit.c_layout[0])
