"""Brings blocks of a contraction's operands into the layouts that its inner loop reads.

Packing evaluates the operands' expressions, so a prologue or a convolution's windows cost nothing
in the inner loop.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from loomgrad.backend import (
    TRUE,
    Builder,
    Draft,
    Point,
    Ranges,
    Size,
    Target,
    UOp,
    accesses_in,
    as_index,
    ceil_div,
    lanes,
    load,
    max_volume,
    position_in,
    scratch,
    upper,
    volume,
)
from loomgrad_cpu.kernels.amx import Square
from loomgrad_cpu.kernels.blocking import Blocking, Depth
from loomgrad_cpu.kernels.gemm_plan import Way
from loomgrad_cpu.kernels.simd import (
    CACHE_LINE,
    group_count,
    prefetch,
    prefetch_ahead,
    shared_loops,
    transpose,
    up_to,
)
from loomgrad_cpu.kernels.vnni import Words

_ROWS_PACKED_TOGETHER = 128  # when A is read along m, so that its cache lines are used up
_PACKED = 1  # the number of its scratch memory, after a split sum's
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

    def padding(self, side: int) -> UOp:
        """The steps of zeros that complete its last square."""
        return (ceil_div(self.size, side) * side - self.size).simplify()

    @contextmanager
    def each(
        self,
        b: Builder,
        point: Point,
        vectors: Words | None = None,
        flat: bool = False,
        runs_inside: bool = False,
    ) -> Iterator[tuple[Point, UOp]]:
        """Steps through it by words or by `vectors`. Gives the point, and its place in it."""
        width, part = (vectors.width, vectors.along) if vectors else (1, ())
        k, length = self.k, self.size if flat else self.length.simplify()
        counts = [as_index(1) if flat else self.runs, ceil_div(length, width)]
        order = -1 if runs_inside else 1
        with b.loop(counts[::order][0]) as first, b.loop(counts[::order][1]) as second:
            run, step = (first, second)[::order]
            group = max_volume(part)
            within = step * width * group + lanes(width * group)
            inside = TRUE if width == 1 else within < length * group
            if flat:
                start = self.run * volume(k[-1:]) + self.start
                here = point.at(k + part, start * group + within, inside)
            else:
                here = point.at(k[:-1], self.run + run, TRUE)
                here = here.at(k[-1:] + part, self.start * group + within, inside)
            yield here, run * length + step * width


def _prefetch(b: Builder, point: Point, operand: UOp, block: Block, words: Words) -> None:
    for at in range(words.group):
        prefetch_ahead(b, point.at(words.part, at, TRUE), operand, block.k[-1], _STEPS_AHEAD)


class Columns:
    """B as panels that are each as wide as the register tile: a block, or if packed once, all."""

    def __init__(self, b: Builder, blocking: Blocking) -> None:
        self.b, self.plan, self.pitch = b, blocking.plan, blocking.pitch
        self.vectors, self.width = blocking.tile.vectors, self.plan.columns.width
        kernel, columns = self.plan.kernel, self.plan.columns
        self.by_rows = len(kernel.k) == 1 and self.plan.b.way is Way.ACROSS and not columns.outer
        self.tasks, self.panel_size = blocking.tasks, self.vectors * self.width * (self.pitch + 1)
        self.memory = b.local(self.plan.words.dtype, self.tasks.panels * self.panel_size)
        if self.plan.packs_once:
            self.blocks = blocking.depth.blocks
            self.panels = math.ceil(upper(columns.vectors) / self.vectors)
            size = max_volume(kernel.batch) * self.blocks * self.panels * self.panel_size
            self.memory = scratch(self.memory.dtype, size, _PACKED, prepacked=True)

    def slot(self, point: Point, block: UOp, panel: UOp) -> UOp:
        """Where the first panel of a block is packed."""
        if not self.plan.packs_once:
            return as_index(0)
        batch = point(position_in(self.plan.kernel.batch))
        return (batch * self.blocks + block) * self.panels + panel

    def prefetch_next(
        self, point: Point, block: Block, first_panel: UOp, turn: UOp, step: UOp
    ) -> None:
        """If it is packed once, each `turn` of a tile asks for a share of the next block."""
        if not self.plan.packs_once:
            return
        following, (tiles, panels, _) = block.number + 1, self.tasks
        panel = first_panel + following.floordiv(self.blocks) * panels  # after the last block of k
        start = self.slot(point, following.floormod(self.blocks), panel) * self.panel_size
        share, pace = self.panel_size // tiles, math.ceil(self.vectors * self.width / tiles)
        prefetch(self.b, load(self.memory, start + turn * share + step * pace))

    def read(self, panel: UOp, step: UOp, vector: int) -> UOp:
        return self.b.read(self.memory, self._place(panel, vector, step))

    def square(self, panel: UOp, step: UOp, vector: int) -> Square:
        stride = self.width * (self.vectors if self.by_rows or self.plan.packs_once else 1)
        return Square(self.memory, self._start(panel, vector, step), stride)

    def _place(self, panel: UOp, vector: Size, step: UOp) -> UOp:
        return self._start(panel, vector, step) + lanes(self.width)

    def _start(self, panel: UOp, vector: Size, step: UOp) -> UOp:
        """It lies in the order in which it is packed, or if that is done once, read."""
        if self.by_rows or self.plan.packs_once:
            number = (panel * (self.pitch + 1) + step) * self.vectors + vector
        else:
            number = (panel * self.vectors + vector) * (self.pitch + 1) + step
        return number * self.width

    def pack(self, point: Point, block: Block, first_panel: UOp, panels: UOp) -> None:
        b, width, columns, way = self.b, self.width, self.plan.columns, self.plan.b.way
        first, count, words = first_panel * self.vectors, panels * self.vectors, self.plan.words
        padded = ceil_div(columns.vectors, self.vectors) * self.vectors != columns.vectors
        slot = self.slot(point, block.number, first_panel)

        def column(here: Point, vector: UOp, lane: Size) -> UOp:
            exists = first + vector < as_index(columns.vectors) if padded else TRUE
            return words.of(self.plan.kernel.b, columns.at(here, first + vector, lane, exists))

        def put(vector: UOp, step: UOp, value: UOp) -> None:
            panel, within = vector.floordiv(self.vectors), vector.floormod(self.vectors)
            b.write(self.memory, self._place(slot + panel, within, step), value)

        if self.by_rows:
            with block.each(b, point) as (here, step), b.loop(panels) as panel:
                for vector in (panel * self.vectors + at for at in range(self.vectors)):
                    put(vector, step, column(here, vector, lanes(width)))
                for at in range(0, self.vectors, CACHE_LINE // self.memory.dtype.itemsize // width):
                    start = columns.at(here, first + panel * self.vectors + at, 0, TRUE)
                    _prefetch(b, start, self.plan.kernel.b, block, words)
        elif way is Way.ACROSS:
            # A window's padding mask is costly, and may be the same in every run.
            gated = UOp.sink(*[each.src[2] for each in accesses_in([self.plan.kernel.b])]).ranges
            same = block.k[-1] in gated and gated.isdisjoint(block.k[:-1])
            with b.loop(count) as vector, block.each(b, point, None, False, same) as (here, step):
                put(vector, step, column(here, vector, lanes(width)))
        else:
            flat = way is Way.FLAT
            with b.loop(count) as vector, block.each(b, point, words, flat) as (here, step):
                rows = transpose([column(here, vector, lane) for lane in range(width)], width)
                for number, row in enumerate(rows):
                    put(vector, step + number, row)
        if (padding := block.padding(words.side)).vmax > 0:
            with b.loop(count) as vector, b.loop(padding) as step:
                put(vector, block.size + step, self.memory.const_like(0))


def pack_all(blocking: Blocking, target: Target) -> Draft:
    """The function that packs a steady B. Its text is the same for any number of rows."""
    kernel = blocking.plan.kernel
    groups = group_count(target.cores, max_volume(kernel.batch + kernel.n + kernel.k), target)
    b = Builder(f"pack_{max_volume(kernel.n)}_{max_volume(kernel.k)}", groups)
    packed = Columns(b, blocking)
    with (
        shared_loops(b, kernel.batch, packed.panels) as (point, panel),
        b.loop(packed.blocks) as number,
    ):
        packed.pack(point, Block.of(kernel.k, blocking.depth, number), panel, as_index(1))
    return b.finish()


class Rows:
    """A task's rows of A, which are packed a `strip` of tiles at a time, or read where they are."""

    def __init__(self, b: Builder, blocking: Blocking) -> None:
        self.b, self.kernel, self.way = b, blocking.plan.kernel, blocking.plan.a.way
        self.rows, self.height, self.pitch = (
            blocking.tile.rows,
            blocking.tile.height,
            blocking.pitch,
        )
        self.words, self.tiles = blocking.plan.words, blocking.tasks.tiles
        together = _ROWS_PACKED_TOGETHER // self.height if self.way is Way.ACROSS else 1
        self.strip = min(together, self.tiles)
        self.is_kept = blocking.tasks.blocks > 1
        slots = blocking.depth.blocks * self.tiles if self.is_kept else self.strip
        self.memory = b.local(self.words.dtype, slots * self.height * self.pitch)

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

    def square(self, slot: UOp, step: UOp, row: int) -> Square:
        stride = self.height if self.way is Way.ACROSS else self.pitch
        return Square(self.memory, self._place(slot, row, step), stride)

    def _place(self, slot: UOp, row: Size, step: UOp) -> UOp:
        """It is laid out as [tile][k][row] or as [tile][row][k], whichever it is read along."""
        if self.way is Way.ACROSS:
            return (slot * self.pitch + step) * self.height + row
        return (slot * self.rows + row) * self.pitch + step

    def pack(self, point: Point, block: Block, slot: UOp, top: UOp, tiles: UOp) -> None:
        b, kernel, words = self.b, self.kernel, self.words
        if self.way is Way.ACROSS:
            rows = lanes(self.height)
            with block.each(b, point) as (here, step), b.loop(tiles) as tile:
                value = words.of(kernel.a, here.at(kernel.m, top + tile * self.rows + rows))
                b.write(self.memory, self._place(slot + tile, rows, step), value)
                _prefetch(
                    b, here.at(kernel.m, top + tile * self.rows, TRUE), kernel.a, block, words
                )
            if words.side > 1:
                with b.loop(tiles) as tile:
                    self._turn_squares(block, slot + tile)
        elif self.way is not Way.IN_PLACE:
            with b.loop(self.rows) as row:
                line, steps = point.at(kernel.m, top + row), lanes(words.width)
                with block.each(b, line, words, self.way is Way.FLAT) as (here, step):
                    place = self._place(slot, row, step + steps)
                    b.write(self.memory, place, words.of(kernel.a, here))
                if block.padding(words.side).vmax > 0:
                    place = self._place(slot, row, block.size + steps)
                    b.write(self.memory, place, self.memory.const_like(0))

    def _turn_squares(self, block: Block, slot: UOp) -> None:
        """A matrix register's rows run along k, so each square is transposed where it lies."""
        b, side = self.b, self.words.side
        with b.loop(ceil_div(block.size, side)) as along, b.loop(self.rows // side) as down:
            steps = [along * side + at for at in range(side)]
            places = [self._place(slot, down * side + lanes(side), step) for step in steps]
            packed = zip(places, steps, strict=True)
            lines = [b.read(self.memory, place, step < block.size) for place, step in packed]
            for place, line in zip(places, transpose(lines, side), strict=True):
                b.write(self.memory, place, line)
