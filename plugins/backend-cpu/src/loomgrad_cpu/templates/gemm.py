"""Contractions: operands are packed block by block, and multiplied in a tile of registers.

Packing evaluates the operands' expressions, so a prologue or a convolution's windows cost nothing
in the inner loop. The epilogue runs on each strip of results while that is still in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from loomgrad.backend import (
    TRUE,
    Builder,
    Contraction,
    Draft,
    Point,
    Proposal,
    Size,
    Strided,
    Target,
    UOp,
    as_index,
    ceil_div,
    kernel_name,
    lanes,
    load,
    max_volume,
    split_contraction,
    stride_of,
    upper,
    volume,
)
from loomgrad_cpu.templates import blocking
from loomgrad_cpu.templates.reductions import draft_for
from loomgrad_cpu.templates.simd import (
    CACHE_LINE,
    access_cycles,
    multiply_tile,
    prefetch,
    shared_loops,
    transpose,
)

_FLOPS_FOR_A_GROUP = 1 << 19
_TILES_PACKED_TOGETHER = 8  # when A is read along m, so that its cache lines are used up


def packed_contraction(kernel: Contraction, target: Target) -> Proposal:
    m, n, k, batch = map(max_volume, (kernel.m, kernel.n, kernel.k, kernel.batch))
    if batch < target.cores and k >= 4096 and k >= 8 * max(m, n):
        partial, joining = split_contraction(kernel, 2 * target.cores)
        return Proposal(
            "cpu split gemm", (_Gemm(partial, target).build(), draft_for(joining, target))
        )
    return Proposal("cpu gemm", (_Gemm(kernel, target).build(),))


def _up_to(most: int, total: Size, start: UOp) -> UOp:
    """The length of a block of `most` at `start`, where the last block may be short."""
    if isinstance(total, int) and total % most == 0:
        return as_index(most)
    return (as_index(total) - start).minimum(most).simplify()


class _Block(NamedTuple):
    """A block of k: `runs` of its outer ranges from `run`, by `length` of its last from `start`."""

    run: UOp
    runs: UOp
    start: UOp
    length: UOp

    @property
    def size(self) -> UOp:
        return self.runs * self.length


class _Gemm:
    def __init__(self, kernel: Contraction, target: Target) -> None:
        self.dtype = dtype = kernel.product.dtype
        self.width = width = target.vector_bytes // dtype.itemsize
        self.plan = plan = blocking.orient(blocking.join_taps(kernel), width)
        self.kernel = kernel = plan.kernel
        self.columns = plan.columns
        self.tile = tile = blocking.register_tile(
            max_volume(kernel.m), upper(self.columns.vectors), target
        )
        self.depth = depth = blocking.depth_block(kernel.k, width, dtype.itemsize)
        self.tasks = tasks = blocking.plan_tasks(plan, tile, depth, target)
        self.all_tiles = ceil_div(volume(kernel.m), tile.rows)
        self.all_panels = ceil_div(self.columns.vectors, tile.vectors)
        self.row_tasks = math.ceil(upper(self.all_tiles) / tasks.tiles)
        self.column_tasks = math.ceil(upper(self.all_panels) / (tasks.panels * tasks.blocks))
        count = max_volume(kernel.batch) * self.row_tasks * self.column_tasks
        flops = 2 * max_volume(kernel.ranges + kernel.k)
        groups = max(1, min(count, 8 * target.cores, flops // _FLOPS_FOR_A_GROUP))
        self.b = b = Builder(kernel_name(kernel), groups)

        self.a_reading = blocking.along_depth(kernel.a, kernel.k, width)
        self.a_by_rows = self.a_reading.cycles <= 3 * (access_cycles([kernel.a], kernel.m) + 1)
        strip = 1 if self.a_by_rows else _TILES_PACKED_TOGETHER
        self.strip = tasks.tiles if tasks.blocks > 1 else min(strip, tasks.tiles)
        # A vector along k may pass the block's end; an odd pitch spreads rows over cache sets.
        self.pitch = (math.ceil(depth.size / width) + 1 | 1) * width
        self.panel_width = tile.vectors * width
        self.packed_a = b.local(dtype, self.strip * blocking.MOST_TILE_ROWS * self.pitch)
        self.b_by_rows = len(kernel.k) == 1 and not (plan.transposes or self.columns.outer)
        self.packed_b = b.local(dtype, tasks.panels * self.panel_width * (self.pitch + 1))
        self.in_one_block = depth.size >= max_volume(kernel.k)
        kept_rows = tile.rows * (1 if self.in_one_block else tasks.tiles)
        self.sums = b.local(dtype, kept_rows * tasks.panels * self.panel_width)

    def build(self) -> Draft:
        b, tasks, k = self.b, self.tasks, self.kernel.k
        blocks = ceil_div(volume(k[:-1]), self.depth.runs) * self.depth.pieces
        blocks = as_index(blocks).maximum(1).simplify()  # the epilogue runs even if k is empty
        with shared_loops(b, self.kernel.batch, self.row_tasks * self.column_tasks) as (
            point,
            task,
        ):
            first_tile = task.floormod(self.row_tasks) * tasks.tiles
            tiles = _up_to(tasks.tiles, self.all_tiles, first_tile)
            first_block = task.floordiv(self.row_tasks) * tasks.blocks
            all_blocks = ceil_div(self.all_panels, tasks.panels)
            with (
                b.loop(_up_to(tasks.blocks, all_blocks, first_block)) as turn,
                b.loop(blocks) as number,
            ):
                first_panel = (first_block + turn) * tasks.panels
                panels = _up_to(tasks.panels, self.all_panels, first_panel)
                block, first_vector = self._block(number), first_panel * self.tile.vectors
                self._pack_b(point, block, first_vector, panels * self.tile.vectors)
                with b.loop(ceil_div(tiles, self.strip)) as strip:
                    top = strip * self.strip
                    count = (tiles - top).minimum(self.strip) if self.strip > 1 else as_index(1)
                    with b.when(turn.eq(0)):
                        self._pack_a(point, block, (first_tile + top) * self.tile.rows, count)
                    with b.loop(count) as within:
                        kept_row = (
                            as_index(0) if self.in_one_block else (top + within) * self.tile.rows
                        )
                        row = (first_tile + top + within) * self.tile.rows
                        with b.loop(panels) as panel:
                            self._prefetch_a(point, block, row + self.tile.rows, panel)
                            self._prefetch_results(point, row, first_panel + panel)
                            self._multiply(block.size, within, panel, kept_row, number > 0)
                        with b.when(number.eq(blocks - 1)):
                            self._finish(point, row, kept_row, first_vector)
        return b.finish()

    def _block(self, number: UOp) -> _Block:
        depth, k = self.depth, self.kernel.k
        run, start = (
            number.floordiv(depth.pieces) * depth.runs,
            number.floormod(depth.pieces) * depth.length,
        )
        runs, length = (
            _up_to(depth.runs, volume(k[:-1]), run),
            _up_to(depth.length, volume(k[-1:]), start),
        )
        return _Block(run, runs, start, length.maximum(0))

    @contextmanager
    def _each_k(
        self, point: Point, block: _Block, width: int, flat: bool = False
    ) -> Iterator[tuple[Point, UOp]]:
        """Steps through a block `width` at a time. Gives the point, and its place in the block."""
        b, k = self.b, self.kernel.k
        length = (block.size if flat else block.length).simplify()
        counts = [as_index(1) if flat else block.runs, ceil_div(length, width)]
        # Across a window's taps only the padding mask changes, and it is costly to compute.
        order = -1 if width == 1 and self.depth.length < self.depth.runs else 1
        with b.loop(counts[::order][0]) as first, b.loop(counts[::order][1]) as second:
            run, step = (first, second)[::order]
            within = step * width + lanes(width)
            inside = TRUE if width == 1 else within < length
            if flat:
                here = point.at(k, block.run * volume(k[-1:]) + block.start + within, inside)
            else:
                here = point.at(k[:-1], block.run + run, TRUE).at(
                    k[-1:], block.start + within, inside
                )
            yield here, run * length + step * width

    def _place_in_b(self, panel: UOp, vector: Size, step: UOp) -> UOp:
        """B is laid out in the order in which it is packed, so that its stores are sequential."""
        if self.b_by_rows:
            number = (panel * self.pitch + step) * self.tile.vectors + vector
        else:
            number = (panel * self.tile.vectors + vector) * (self.pitch + 1) + step
        return number * self.width + lanes(self.width)

    def _pack_b(self, point: Point, block: _Block, first: UOp, count: UOp) -> None:
        b, width, operand = self.b, self.width, self.kernel.b

        def column(here: Point, vector: UOp, lane: Size) -> UOp:
            padded = self.all_panels * self.tile.vectors != self.columns.vectors
            exists = first + vector < as_index(self.columns.vectors) if padded else TRUE
            return self.columns.at(here, first + vector, lane, exists)(operand).cast(self.dtype)

        def put(vector: UOp, place: UOp, value: UOp) -> None:
            panel, within = vector.floordiv(self.tile.vectors), vector.floormod(self.tile.vectors)
            b.write(self.packed_b, self._place_in_b(panel, within, place), value)

        if self.plan.transposes:
            flat = blocking.along_depth(operand, self.kernel.k, width).flat
            with b.loop(count) as vector, self._each_k(point, block, width, flat) as (here, place):
                rows = transpose([column(here, vector, lane) for lane in range(width)], width)
                for step, row in enumerate(rows):
                    put(vector, place + step, row)
        elif self.b_by_rows:
            with self._each_k(point, block, 1) as (here, place), b.loop(count) as vector:
                put(vector, place, column(here, vector, lanes(width)))
        else:
            with b.loop(count) as vector, self._each_k(point, block, 1) as (here, place):
                put(vector, place, column(here, vector, lanes(width)))

    def _place_in_a(self, tile: UOp, row: Size, step: UOp) -> UOp:
        """A is laid out as [tile][row][k] or as [tile][k][row], whichever it is read along."""
        if self.a_by_rows:
            return (tile * self.tile.rows + row) * self.pitch + step
        return (tile * self.pitch + step) * blocking.MOST_TILE_ROWS + row

    def _pack_a(self, point: Point, block: _Block, first_row: UOp, tiles: UOp) -> None:
        b, kernel = self.b, self.kernel
        if self.a_by_rows:
            with b.loop(tiles * self.tile.rows) as row:
                line = point.at(kernel.m, first_row + row)
                with self._each_k(line, block, self.width, self.a_reading.flat) as (here, place):
                    offset = self._place_in_a(as_index(0), row, place + lanes(self.width))
                    b.write(self.packed_a, offset, here(kernel.a).cast(self.dtype))
            return
        rows = lanes(blocking.MOST_TILE_ROWS)
        with self._each_k(point, block, 1) as (here, place), b.loop(tiles) as tile:
            value = here.at(kernel.m, first_row + tile * self.tile.rows + rows)(kernel.a)
            b.write(self.packed_a, self._place_in_a(tile, rows, place), value.cast(self.dtype))

    def _prefetch_a(self, point: Point, block: _Block, first_row: UOp, panel: UOp) -> None:
        """Each panel brings in a share of the rows that are packed next, while it multiplies."""
        b, kernel, share = self.b, self.kernel, math.ceil(self.tile.rows / self.tasks.panels)
        is_matrix = len(kernel.k) == 1 and Strided.of(kernel.a) is not None
        if self.strip > 1 or not (is_matrix and self.a_by_rows):
            return
        line = CACHE_LINE // kernel.a.dtype.itemsize
        rows = (self.tile.rows - panel * share).minimum(share)
        with b.loop(rows) as row, b.loop(ceil_div(block.length, line)) as step:
            here = point.at(kernel.m, first_row + panel * share + row)
            prefetch(b, here.at(kernel.k, block.start + step * line)(kernel.a))

    def _prefetch_results(self, point: Point, first_row: UOp, panel: UOp) -> None:
        b, result = self.b, self.kernel.stores[0]
        if not self.in_one_block or stride_of(result, self.columns.inner) != 1:
            return
        with b.loop(self.tile.rows) as row, b.loop(self.tile.vectors) as vector:
            here = point.at(self.kernel.m, first_row + row)
            here = self.columns.at(here, panel * self.tile.vectors + vector, 0, TRUE)
            prefetch(b, load(result.src[0], here(result.src[1])))

    def _multiply(self, steps: UOp, tile: UOp, panel: UOp, kept_row: UOp, continues: UOp) -> None:
        b, width = self.b, self.width
        totals = multiply_tile(
            b,
            self.dtype,
            width,
            self.tile,
            steps,
            lambda row, step: b.read(self.packed_a, self._place_in_a(tile, row, step)),
            lambda step, vector: b.read(self.packed_b, self._place_in_b(panel, vector, step)),
        )
        for (row, vector), total in totals.items():
            start = ((kept_row + row) * self.tasks.panels + panel) * self.panel_width
            offset = start + vector * width + lanes(width)
            if not self.in_one_block:
                total += b.read(self.sums, offset, continues)
            b.write(self.sums, offset, total)

    def _finish(self, point: Point, first_row: UOp, kept_row: UOp, first_vector: UOp) -> None:
        b, kernel, per_row = self.b, self.kernel, self.tasks.panels * self.tile.vectors
        with (
            b.loop(_up_to(self.tile.rows, volume(kernel.m), first_row)) as row,
            b.loop(_up_to(per_row, self.columns.vectors, first_vector)) as vector,
        ):
            total = b.read(
                self.sums, ((kept_row + row) * per_row + vector) * self.width + lanes(self.width)
            )
            here = point.at(kernel.m, first_row + row, TRUE).knowing(kernel.product, total)
            here = self.columns.at(here, first_vector + vector, lanes(self.width), TRUE)
            b.store_all(here.all(kernel.stores))
