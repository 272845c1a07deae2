"""Brings blocks of a contraction's operands into the layouts that its inner loop reads.

Packing evaluates the operands' expressions, so a prologue or a convolution's windows cost nothing
in the inner loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from loomgrad.backend import (
    TRUE,
    Builder,
    Point,
    Ranges,
    Size,
    UOp,
    accesses_in,
    as_index,
    ceil_div,
    lanes,
    volume,
)
from loomgrad_cpu.templates.blocking import MOST_TILE_ROWS, Blocking, Depth
from loomgrad_cpu.templates.orientation import Way
from loomgrad_cpu.templates.simd import CACHE_LINE, prefetch_ahead, transpose, up_to

_TILES_PACKED_TOGETHER = 16  # when A is read along m, so that its cache lines are used up
_STEPS_AHEAD = 8  # short runs of memory, far apart, are not prefetched by the processor


class Block(NamedTuple):
    """A block of k: `runs` of its outer ranges from `run`, by `length` of its last from `start`."""

    k: Ranges
    number: UOp
    run: UOp
    runs: UOp
    start: UOp
    length: UOp

    @staticmethod
    def of(k: Ranges, depth: Depth, number: UOp) -> Block:
        run = number.floordiv(depth.pieces) * depth.runs
        start = number.floormod(depth.pieces) * depth.length
        runs = up_to(depth.runs, volume(k[:-1]), run)
        length = up_to(depth.length, volume(k[-1:]), start).maximum(0)
        return Block(k, number, run, runs, start, length)

    @property
    def size(self) -> UOp:
        return (self.runs * self.length).simplify()

    @contextmanager
    def each(
        self, b: Builder, point: Point, width: int, flat: bool = False, runs_inside: bool = False
    ) -> Iterator[tuple[Point, UOp]]:
        """Steps through it `width` at a time. Gives the point, and its place in the block."""
        k, length = self.k, self.size if flat else self.length.simplify()
        counts = [as_index(1) if flat else self.runs, ceil_div(length, width)]
        order = -1 if runs_inside else 1
        with b.loop(counts[::order][0]) as first, b.loop(counts[::order][1]) as second:
            run, step = (first, second)[::order]
            within = step * width + lanes(width)
            inside = TRUE if width == 1 else within < length
            if flat:
                here = point.at(k, self.run * volume(k[-1:]) + self.start + within, inside)
            else:
                here = point.at(k[:-1], self.run + run, TRUE)
                here = here.at(k[-1:], self.start + within, inside)
            yield here, run * length + step * width


class Columns:
    """A block of B, as panels that are each as wide as the register tile."""

    def __init__(self, b: Builder, blocking: Blocking) -> None:
        self.b, self.plan, self.pitch = b, blocking.plan, blocking.pitch
        self.vectors, self.width = blocking.tile.vectors, self.plan.columns.width
        kernel, columns = self.plan.kernel, self.plan.columns
        self.by_rows = len(kernel.k) == 1 and self.plan.b.way is Way.ACROSS and not columns.outer
        size = blocking.tasks.panels * self.vectors * self.width * (self.pitch + 1)
        self.memory = b.local(kernel.product.dtype, size)

    def read(self, panel: UOp, step: UOp, vector: int) -> UOp:
        return self.b.read(self.memory, self._place(panel, vector, step))

    def _place(self, panel: UOp, vector: Size, step: UOp) -> UOp:
        """It is laid out in the order in which it is packed, so that its stores are sequential."""
        if self.by_rows:
            number = (panel * self.pitch + step) * self.vectors + vector
        else:
            number = (panel * self.vectors + vector) * (self.pitch + 1) + step
        return number * self.width + lanes(self.width)

    def pack(self, point: Point, block: Block, first_panel: UOp, panels: UOp) -> None:
        b, width, columns, way = self.b, self.width, self.plan.columns, self.plan.b.way
        first, count = first_panel * self.vectors, panels * self.vectors
        padded = ceil_div(columns.vectors, self.vectors) * self.vectors != columns.vectors

        def column(here: Point, vector: UOp, lane: Size) -> UOp:
            exists = first + vector < as_index(columns.vectors) if padded else TRUE
            value = columns.at(here, first + vector, lane, exists)(self.plan.kernel.b)
            return value.cast(self.memory.dtype)

        def put(vector: UOp, step: UOp, value: UOp) -> None:
            panel, within = vector.floordiv(self.vectors), vector.floormod(self.vectors)
            b.write(self.memory, self._place(panel, within, step), value)

        if self.by_rows:
            with block.each(b, point, 1) as (here, step), b.loop(panels) as panel:
                for vector in (panel * self.vectors + at for at in range(self.vectors)):
                    put(vector, step, column(here, vector, lanes(width)))
                for at in range(0, self.vectors, CACHE_LINE // self.memory.dtype.itemsize // width):
                    start = columns.at(here, first + panel * self.vectors + at, 0, TRUE)
                    prefetch_ahead(b, start, self.plan.kernel.b, block.k[-1], _STEPS_AHEAD)
        elif way is Way.ACROSS:
            # A window's padding mask is costly, and may be the same in every run.
            gated = UOp.sink(*[each.src[2] for each in accesses_in([self.plan.kernel.b])]).ranges
            same = block.k[-1] in gated and gated.isdisjoint(block.k[:-1])
            with b.loop(count) as vector, block.each(b, point, 1, False, same) as (here, step):
                put(vector, step, column(here, vector, lanes(width)))
        else:
            flat = way is Way.FLAT
            with b.loop(count) as vector, block.each(b, point, width, flat) as (here, step):
                rows = transpose([column(here, vector, lane) for lane in range(width)], width)
                for number, row in enumerate(rows):
                    put(vector, step + number, row)


class Rows:
    """A task's rows of A, which are packed a `strip` of tiles at a time, or read where they are."""

    def __init__(self, b: Builder, blocking: Blocking) -> None:
        self.b, self.kernel, self.way = b, blocking.plan.kernel, blocking.plan.a.way
        self.rows, self.pitch = blocking.tile.rows, blocking.pitch
        self.width, self.tiles = blocking.plan.columns.width, blocking.tasks.tiles
        self.strip = min(_TILES_PACKED_TOGETHER, self.tiles) if self.way is Way.ACROSS else 1
        self.is_kept = blocking.tasks.blocks > 1
        slots = blocking.depth.blocks * self.tiles if self.is_kept else self.strip
        self.memory = b.local(self.kernel.product.dtype, slots * MOST_TILE_ROWS * self.pitch)

    def slot(self, block: Block, strip: UOp) -> UOp:
        """Where the first tile of a strip is packed."""
        return block.number * self.tiles + strip * self.strip if self.is_kept else as_index(0)

    def read(self, point: Point, block: Block, slot: UOp, top: UOp, step: UOp, row: int) -> UOp:
        """An element of the tile that starts at the row `top` of A."""
        if self.way is not Way.IN_PLACE:
            return self.b.read(self.memory, self._place(slot, row, step))
        kernel, position = self.kernel, top + row
        if not isinstance(m := volume(kernel.m), int) or row >= (m % self.rows or self.rows):
            position = position.minimum(as_index(m) - 1)
        here = point.at(kernel.m, position, TRUE).at(kernel.k, block.start + step, TRUE)
        return self.b.emit(here(kernel.a))

    def _place(self, slot: UOp, row: Size, step: UOp) -> UOp:
        """It is laid out as [tile][k][row] or as [tile][row][k], whichever it is read along."""
        if self.way is Way.ACROSS:
            return (slot * self.pitch + step) * MOST_TILE_ROWS + row
        return (slot * self.rows + row) * self.pitch + step

    def pack(self, point: Point, block: Block, slot: UOp, top: UOp, tiles: UOp) -> None:
        b, kernel, dtype = self.b, self.kernel, self.memory.dtype
        if self.way is Way.ACROSS:
            rows = lanes(MOST_TILE_ROWS)
            with block.each(b, point, 1) as (here, step), b.loop(tiles) as tile:
                value = here.at(kernel.m, top + tile * self.rows + rows)(kernel.a)
                b.write(self.memory, self._place(slot + tile, rows, step), value.cast(dtype))
                start = here.at(kernel.m, top + tile * self.rows, TRUE)
                prefetch_ahead(b, start, kernel.a, block.k[-1], _STEPS_AHEAD)
        elif self.way is not Way.IN_PLACE:
            with b.loop(self.rows) as row:
                line = point.at(kernel.m, top + row)
                with block.each(b, line, self.width, self.way is Way.FLAT) as (here, step):
                    place = self._place(slot, row, step + lanes(self.width))
                    b.write(self.memory, place, here(kernel.a).cast(dtype))
