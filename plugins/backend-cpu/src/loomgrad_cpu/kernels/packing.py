"""GEMM packing and prepacking: copies blocks of A and B into the layouts the microkernel reads.

Packing evaluates the operands' expressions, so a fused prologue or a convolution's im2col costs
nothing in the inner loop, and the whole im2col matrix is never stored (implicit GEMM).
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
    transpose,
    upper,
    volume,
)
from loomgrad.kernels.simd import (
    CACHE_LINE,
    block_length,
    choose,
    divide,
    divide_up,
    group_count,
    parallel_for,
    prefetch,
    prefetch_ahead,
)
from loomgrad_cpu.kernels.amx import AmxOperand
from loomgrad_cpu.kernels.blocking import Blocking, KBlocking, kept_tiles
from loomgrad_cpu.kernels.gemm_plan import PackMode
from loomgrad_cpu.kernels.vnni import WordFormat

_ROWS_PACKED_TOGETHER = 128  # when A is read along m, so that its cache lines are used up
_PREPACKED_SCRATCH = 1  # the number of the scratch memory; split-K has 0
_PREFETCH_DISTANCE = 8  # steps of k; the hardware does not prefetch short, distant reads


class KBlock(NamedTuple):
    """A block of k: `runs` of its outer ranges from `run`, by `length` of its last from `start`."""

    k: Ranges
    number: UOp
    run: UOp
    runs: UOp
    start: UOp
    length: UOp

    @staticmethod
    def of(k: Ranges, k_blocking: KBlocking, number: UOp) -> KBlock:
        run = number.floordiv(k_blocking.pieces) * k_blocking.runs
        start = number.floormod(k_blocking.pieces) * k_blocking.length
        runs = block_length(k_blocking.runs, volume(k[:-1]), run)
        length = block_length(k_blocking.length, volume(k[-1:]), start).maximum(0)
        return KBlock(k, number, run, runs, start, length)

    @property
    def size(self) -> UOp:
        return (self.runs * self.length).simplify()

    def padding(self, amx_size: int) -> UOp:
        """The steps of zeros that complete its last AMX tile."""
        return (ceil_div(self.size, amx_size) * amx_size - self.size).simplify()

    @contextmanager
    def each(
        self,
        b: Builder,
        point: Point,
        vectors: WordFormat | None = None,
        flat: bool = False,
        runs_inside: bool = False,
    ) -> Iterator[tuple[Point, UOp]]:
        """Loops over the block by words or by `vectors`. Yields the point and its step of k."""
        width, part = (vectors.width, vectors.along) if vectors else (1, ())
        k, length = self.k, self.size if flat else self.length.simplify()
        counts = [as_index(1) if flat else self.runs, ceil_div(length, width)]
        order = -1 if runs_inside else 1
        with b.loop(counts[::order][0]) as first, b.loop(counts[::order][1]) as second:
            run, step = (first, second)[::order]
            vnni_factor = max_volume(part)
            within = step * width * vnni_factor + lanes(width * vnni_factor)
            inside = TRUE if width == 1 else within < length * vnni_factor
            if flat:
                start = self.run * volume(k[-1:]) + self.start
                here = point.at(k + part, start * vnni_factor + within, inside)
            else:
                here = point.at(k[:-1], self.run + run, TRUE)
                here = here.at(k[-1:] + part, self.start * vnni_factor + within, inside)
            yield here, run * length + step * width


def _prefetch(b: Builder, point: Point, operand: UOp, block: KBlock, words: WordFormat) -> None:
    for at in range(words.vnni_factor):
        prefetch_ahead(b, point.at(words.part, at, TRUE), operand, block.k[-1], _PREFETCH_DISTANCE)


class PackedB:
    """B packed in panels as wide as the register tile: one cache block, or all if prepacked."""

    def __init__(self, b: Builder, blocking: Blocking) -> None:
        self.b, self.plan, self.pitch = b, blocking.plan, blocking.pitch
        self.vectors, self.width = blocking.tile.vectors, self.plan.columns.width
        kernel, columns = self.plan.kernel, self.plan.columns
        along_n = self.plan.b.mode is PackMode.ALONG_MN
        self.by_rows = len(kernel.k) == 1 and along_n and not columns.outer
        self.tasks, self.panel_size = blocking.tasks, self.vectors * self.width * (self.pitch + 1)
        self.memory = b.local(self.plan.words.dtype, upper(self.tasks.panels) * self.panel_size)
        if self.plan.prepacked:
            self.blocks = upper(blocking.k_blocking.blocks)
            self.panels = math.ceil(upper(columns.vectors) / self.vectors)
            size = max_volume(kernel.batch) * self.blocks * self.panels * self.panel_size
            self.memory = scratch(self.memory.dtype, size, _PREPACKED_SCRATCH, prepacked=True)

    def slot(self, point: Point, block: UOp, panel: UOp) -> UOp:
        """The index of a block's first panel in the packed memory."""
        if not self.plan.prepacked:
            return as_index(0)
        batch = point(position_in(self.plan.kernel.batch))
        return (batch * self.blocks + block) * self.panels + panel

    def prefetch_next(
        self, point: Point, block: KBlock, first_panel: UOp, call: UOp, step: UOp
    ) -> None:
        """If B is prepacked, each `call` of the microkernel prefetches part of the next block."""
        if not self.plan.prepacked:
            return
        following, (tiles, panels, _) = block.number + 1, self.tasks
        panel = first_panel + following.floordiv(self.blocks) * panels  # after the last block of k
        start = self.slot(point, following.floormod(self.blocks), panel) * self.panel_size
        share, pace = divide(self.panel_size, tiles), divide_up(self.vectors * self.width, tiles)
        prefetch(self.b, load(self.memory, start + call * share + step * pace))

    def read(self, panel: UOp, step: UOp, vector: int) -> UOp:
        return self.b.read(self.memory, self._offset(panel, vector, step))

    def amx_operand(self, panel: UOp, step: UOp, vector: int) -> AmxOperand:
        stride = self.width * (self.vectors if self.by_rows or self.plan.prepacked else 1)
        return AmxOperand(self.memory, self._start(panel, vector, step), stride)

    def _offset(self, panel: UOp, vector: Size, step: UOp) -> UOp:
        return self._start(panel, vector, step) + lanes(self.width)

    def _start(self, panel: UOp, vector: Size, step: UOp) -> UOp:
        """A vector's offset. Vectors are in the order of packing, or if prepacked, of reading."""
        if self.by_rows or self.plan.prepacked:
            number = (panel * (self.pitch + 1) + step) * self.vectors + vector
        else:
            number = (panel * self.vectors + vector) * (self.pitch + 1) + step
        return number * self.width

    def pack(self, point: Point, block: KBlock, first_panel: UOp, panels: UOp) -> None:
        b, width, columns, mode = self.b, self.width, self.plan.columns, self.plan.b.mode
        first, count, words = first_panel * self.vectors, panels * self.vectors, self.plan.words
        padded = ceil_div(columns.vectors, self.vectors) * self.vectors != columns.vectors
        slot = self.slot(point, block.number, first_panel)

        def column(here: Point, vector: UOp, lane: Size) -> UOp:
            exists = first + vector < as_index(columns.vectors) if padded else TRUE
            return words.of(self.plan.kernel.b, columns.at(here, first + vector, lane, exists))

        def put(vector: UOp, step: UOp, value: UOp) -> None:
            panel, within = vector.floordiv(self.vectors), vector.floormod(self.vectors)
            b.write(self.memory, self._offset(slot + panel, within, step), value)

        if self.by_rows:
            with block.each(b, point) as (here, step), b.loop(panels) as panel:
                for vector in (panel * self.vectors + at for at in range(self.vectors)):
                    put(vector, step, column(here, vector, lanes(width)))
                for at in range(0, self.vectors, CACHE_LINE // self.memory.dtype.itemsize // width):
                    start = columns.at(here, first + panel * self.vectors + at, 0, TRUE)
                    _prefetch(b, start, self.plan.kernel.b, block, words)
        elif mode is PackMode.ALONG_MN:
            # A window's padding mask is costly, and may be the same in every run.
            gated = UOp.sink(*[each.src[2] for each in accesses_in([self.plan.kernel.b])]).ranges
            same = block.k[-1] in gated and gated.isdisjoint(block.k[:-1])
            with b.loop(count) as vector, block.each(b, point, None, False, same) as (here, step):
                put(vector, step, column(here, vector, lanes(width)))
        else:
            flat = mode is PackMode.ALONG_FLAT_K
            with b.loop(count) as vector, block.each(b, point, words, flat) as (here, step):
                rows = transpose([column(here, vector, lane) for lane in range(width)], width)
                for number, row in enumerate(rows):
                    put(vector, step + number, row)
        if (padding := block.padding(words.amx_size)).vmax > 0:
            with b.loop(count) as vector, b.loop(padding) as step:
                put(vector, block.size + step, self.memory.const_like(0))


def prepack(blocking: Blocking, target: Target) -> Draft:
    """The function that prepacks a constant B. Its source is the same for any number of rows."""
    kernel = blocking.plan.kernel
    groups = group_count(target.cores, max_volume(kernel.batch + kernel.n + kernel.k), target)
    b = Builder(f"pack_{max_volume(kernel.n)}_{max_volume(kernel.k)}", groups)
    packed = PackedB(b, blocking)
    with (
        parallel_for(b, kernel.batch, packed.panels) as (point, panel),
        b.loop(packed.blocks) as number,
    ):
        packed.pack(point, KBlock.of(kernel.k, blocking.k_blocking, number), panel, as_index(1))
    return b.finish()


class PackedA:
    """A task's rows of A, which are packed a `strip` of tiles at a time, or read in place."""

    def __init__(self, b: Builder, blocking: Blocking, target: Target) -> None:
        self.b, self.kernel, self.mode = b, blocking.plan.kernel, blocking.plan.a.mode
        self.rows, self.height, self.pitch = (
            blocking.tile.rows,
            blocking.tile.height,
            blocking.pitch,
        )
        self.words, self.tiles = blocking.plan.words, blocking.tasks.tiles
        together = _ROWS_PACKED_TOGETHER // self.height if self.mode is PackMode.ALONG_MN else 1
        slots = self.strip = min(together, upper(self.tiles))
        self.is_kept = (as_index(blocking.tasks.blocks) > 1).simplify()
        if self.is_kept.vmax:
            most = kept_tiles(blocking.tile, self.pitch, self.words.dtype.itemsize, target)
            slots = max(slots, min(upper(blocking.k_blocking.blocks) * upper(self.tiles), most))
        self.memory = b.local(self.words.dtype, slots * self.height * self.pitch)

    def slot(self, block: KBlock, strip: UOp) -> UOp:
        """The index of a strip's first tile in the packed memory."""
        return as_index(choose(self.is_kept, block.number * self.tiles + strip * self.strip, 0))

    def read(self, point: Point, block: KBlock, slot: UOp, top: UOp, step: UOp, row: int) -> UOp:
        """An element of the tile that starts at the row `top` of A."""
        if self.mode is not PackMode.IN_PLACE:
            return self.b.read(self.memory, self._offset(slot, row, step))
        kernel, position = self.kernel, top + row
        m = volume(kernel.m)
        if row >= ((m % self.rows or self.rows) if isinstance(m, int) else 1):
            position = position.minimum(as_index(m) - 1)
        here = point.at(kernel.m, position, TRUE).at(kernel.k, block.start + step, TRUE)
        return self.b.emit(here(kernel.a))

    def amx_operand(self, slot: UOp, step: UOp, row: int) -> AmxOperand:
        stride = self.height if self.mode is PackMode.ALONG_MN else self.pitch
        return AmxOperand(self.memory, self._offset(slot, row, step), stride)

    def _offset(self, slot: UOp, row: Size, step: UOp) -> UOp:
        """The layout is [tile][k][row] if A is read along m, and otherwise [tile][row][k]."""
        if self.mode is PackMode.ALONG_MN:
            return (slot * self.pitch + step) * self.height + row
        return (slot * self.rows + row) * self.pitch + step

    def pack(self, point: Point, block: KBlock, slot: UOp, top: UOp, tiles: UOp) -> None:
        b, kernel, words = self.b, self.kernel, self.words
        if self.mode is PackMode.ALONG_MN:
            rows = lanes(self.height)
            with block.each(b, point) as (here, step), b.loop(tiles) as tile:
                value = words.of(kernel.a, here.at(kernel.m, top + tile * self.rows + rows))
                b.write(self.memory, self._offset(slot + tile, rows, step), value)
                _prefetch(
                    b, here.at(kernel.m, top + tile * self.rows, TRUE), kernel.a, block, words
                )
            if words.amx_size > 1:
                with b.loop(tiles) as tile:
                    self._transpose_amx_tiles(block, slot + tile)
        elif self.mode is not PackMode.IN_PLACE:
            with b.loop(self.rows) as row:
                line, steps = point.at(kernel.m, top + row), lanes(words.width)
                with block.each(b, line, words, self.mode is PackMode.ALONG_FLAT_K) as (here, step):
                    offset = self._offset(slot, row, step + steps)
                    b.write(self.memory, offset, words.of(kernel.a, here))
                if block.padding(words.amx_size).vmax > 0:
                    offset = self._offset(slot, row, block.size + steps)
                    b.write(self.memory, offset, self.memory.const_like(0))

    def _transpose_amx_tiles(self, block: KBlock, slot: UOp) -> None:
        """Transposes each 16 × 16 tile in place, since the rows of an AMX register run along k."""
        b, amx_size = self.b, self.words.amx_size
        with b.loop(ceil_div(block.size, amx_size)) as along, b.loop(self.rows // amx_size) as down:
            steps = [along * amx_size + at for at in range(amx_size)]
            offsets = [
                self._offset(slot, down * amx_size + lanes(amx_size), step) for step in steps
            ]
            packed = zip(offsets, steps, strict=True)
            lines = [b.read(self.memory, offset, step < block.size) for offset, step in packed]
            for offset, line in zip(offsets, transpose(lines, amx_size), strict=True):
                b.write(self.memory, offset, line)
