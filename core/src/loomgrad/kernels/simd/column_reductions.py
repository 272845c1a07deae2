"""Column (outer) reductions, such as `sum(0)` or batch norm, in which each lane has its own result.

A strip is the results that are accumulated in registers at once. A band is the strips of one task,
whose accumulators are in memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from loomgrad.codegen.accumulate import accumulate, passes_of
from loomgrad.codegen.builder import Accumulator, Builder, kernel_name, lanes
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import accesses_in, stride_of
from loomgrad.kernels.simd.costs import group_count, is_heavy, vector_width, work_in
from loomgrad.kernels.simd.loops import (
    CACHE_LINE,
    block_length,
    parallel_for,
    prefetch_ahead,
    vector_count,
)
from loomgrad.kernels.simd.sizes import divide, divide_up, high_hint, largest, low_hint, smallest
from loomgrad.kernels.split_k import can_split, stores_by_role
from loomgrad.plugin.kernels import Reduction
from loomgrad.plugin.programs import Draft
from loomgrad.plugin.target import Target
from loomgrad.uop.args import Size
from loomgrad.uop.graph import TRUE, UOp, as_index
from loomgrad.uop.ranges import extent, max_volume, volume, volume_hint
from loomgrad.uop.shapes import ceil_div, size_hint, tidy, upper

_SHORT = 64  # terms; up to this, cache lines stay cached from one strip to the next
_MIN_BAND, _MAX_BAND = 256, 2048
_MIN_TERMS_PER_SPLIT = 512  # for fewer, a thread's own partial sums do not pay
_STEPS_PER_VISIT = 4
_MAX_TOTALS = 8192  # they are on the stack


def _strip_width(kernel: Reduction, axis: UOp, target: Target) -> int:
    """The number of lanes that are accumulated in registers at once."""
    width = vector_width(kernel, target)
    heavy = is_heavy([each.src[0] for each in kernel.reductions]) or is_heavy(kernel.stores)
    most = 1 if heavy else min(8 // len(kernel.reductions), low_hint([axis]) // width)
    return width << max(most, 1).bit_length() - 1


def _band_strips(kernel: Reduction, axis: UOp, target: Target) -> Size:
    """The number of strips in a task. A long reduction takes many, for long contiguous reads."""
    strip, size = _strip_width(kernel, axis, target), extent(axis)
    if high_hint(volume(kernel.reduced)) <= _SHORT:
        return 1
    others = volume_hint(each for each in kernel.rows if each is not axis)
    bands = smallest(math.ceil(target.cores / others), divide(size, _MIN_BAND))
    if can_split(kernel) and volume_hint(kernel.reduced) >= _MIN_TERMS_PER_SPLIT * target.cores:
        bands = 1  # the threads split the reduction instead, for longer contiguous reads
    bands = largest(bands, ceil_div(size, _MAX_BAND), 1)
    return largest(smallest(divide_up(size, bands * strip), _MAX_BAND // strip), 1)


def _taps(kernel: Reduction, axis: UOp, most: int) -> list[UOp]:
    """The row ranges that share a large load, such as a depthwise filter's taps. A band has all."""
    for access in accesses_in(each.src[0] for each in kernel.reductions):
        taps = [each for each in kernel.rows if each not in access.ranges]
        if {axis, *kernel.reduced} <= access.ranges and max_volume(taps) <= most and taps:
            return taps
    return []


def column_reduction_tasks(kernel: Reduction, axis: UOp, target: Target) -> int:
    """How many tasks `column_reduction` has for the threads."""
    return size_hint(_ColumnReduction(kernel, axis, target).tasks)


def column_reduction(kernel: Reduction, axis: UOp, target: Target) -> Draft:
    return _ColumnReduction(kernel, axis, target).build()


@dataclass
class _Band(Accumulator):
    """Accumulators in memory, for `strips` of `width` lanes."""

    width: int
    strips: Size

    def offset(self, strip: UOp) -> UOp:
        return strip * self.width + lanes(self.width)

    def at(self, strip: UOp) -> UOp:
        return self.builder.read(self.memory, self.offset(strip))

    def put(self, strip: UOp, value: UOp) -> None:
        self.builder.write(self.memory, self.offset(strip), value)

    def clear(self) -> Self:
        with self.builder.loop(self.strips) as strip:
            self.put(strip, self.identity)
        return self

    def absorb(self, other: Self) -> None:
        with self.builder.loop(self.strips) as strip:
            self.put(strip, self.at(strip).alu(self.op, other.at(strip)))


class _ColumnReduction:
    def __init__(self, kernel: Reduction, axis: UOp, target: Target) -> None:
        self.kernel, self.axis = kernel, axis
        self.width = _strip_width(kernel, axis, target)
        self.strips = _band_strips(kernel, axis, target)
        self.band = upper(self.strips) * self.width
        self.taps = _taps(kernel, axis, _MAX_TOTALS // self.band) if self.band > self.width else []
        self.outer = [each for each in kernel.rows if each not in (axis, *self.taps)]
        self.bands = divide_up(vector_count([axis], self.width), self.strips)
        work = work_in(kernel, kernel.ranges + kernel.reduced)
        self.tasks = tidy(volume(self.outer) * self.bands)
        self.b = Builder(kernel_name(kernel), group_count(self.tasks, work, target))
        self.finished: dict[UOp, _Band] = {}

    def build(self) -> Draft:
        b, kernel = self.b, self.kernel
        by_row, by_column = stores_by_role(kernel)
        with parallel_for(b, self.outer, self.bands) as (point, band):
            for reductions in passes_of(kernel.reductions):
                self._reduce(point, band, reductions)
            if by_column:
                with b.loop(volume(kernel.columns)) as step, self._strips(point, band) as (here, _):
                    b.store_all(here.at(kernel.columns, step, TRUE).all(by_column))
            if by_row:
                with self._strips(point, band) as (here, _):
                    b.store_all(here.all(by_row))
        return b.finish()

    @contextmanager
    def _strips(self, point: Point, band: UOp, stores: bool = True) -> Iterator[tuple[Point, UOp]]:
        """Loops over a band's strips. A short last one overlaps, so that loads need no mask."""
        most, size = self.strips, extent(self.axis)
        strips = block_length(most, vector_count([self.axis], self.width), band * most)
        with self.b.loop(volume(self.taps)) as tap, self.b.loop(strips) as number:
            start = (band * most + number) * self.width
            position, inside = start + lanes(self.width), None
            if isinstance(size, int) and size > self.width and size % self.width:
                position = start.minimum(size - self.width) + lanes(self.width)
                inside = position >= start if stores else TRUE
            point = point.at(self.taps, tap, TRUE).at([self.axis], position, inside)
            strip = tap * most + number
            for reduction, totals in self.finished.items():
                point = point.knowing(reduction, totals.at(strip))
            yield point, strip

    def _prefetch(self, strip: Point, terms: list[UOp], steps: int) -> None:
        """Prefetches the strip `steps` ahead: the hardware follows only a few short streams."""
        start = strip.known[self.axis].substitute({lanes(self.width): as_index(0)})
        for access in accesses_in(terms):
            if stride_of(access, [self.axis]) == 1 and self.kernel.reduced[-1] in access.ranges:
                for skip in range(0, self.width, CACHE_LINE // access.dtype.itemsize):
                    line = strip.at([self.axis], start + skip, TRUE)
                    prefetch_ahead(self.b, line, access, self.kernel.reduced[-1], steps)

    def _reduce(self, point: Point, band: UOp, reductions: list[UOp]) -> None:
        b, reduced, terms = self.b, self.kernel.reduced, [each.src[0] for each in reductions]
        steps = 1 if is_heavy(terms) or self.band == self.width else _STEPS_PER_VISIT

        def take(number: UOp, totals: Sequence[_Band]) -> None:
            first = number * steps
            with self._strips(point, band, stores=False) as (here, strip):
                parts = [b.accumulator(each, self.width) for each in reductions]
                for part, total in zip(parts, totals, strict=True):
                    part.set(total.at(strip))
                with b.loop(block_length(steps, volume(reduced), first)) as step:
                    row = here.at(reduced, first + step, TRUE)
                    for part, term in zip(parts, row.all(terms), strict=True):
                        part.take(term)
                    if steps > 1:
                        self._prefetch(row, terms, steps)
                for part, total in zip(parts, totals, strict=True):
                    total.put(strip, part.get())

        size, strips = max_volume(self.taps) * self.band, volume(self.taps) * self.strips
        totals = [
            _Band(b, b.private(each.dtype, size), each.arg, self.width, strips).clear()
            for each in reductions
        ]
        accumulate(b, totals, ceil_div(volume(reduced), steps), take, weight=steps)
        self.finished |= zip(reductions, totals, strict=True)
