"""A convolution: each block of tiles is transformed, multiplied and transformed back in cache."""

from __future__ import annotations

import math

from loomgrad.backend import (
    TRUE,
    Builder,
    Contraction,
    Draft,
    Point,
    Proposal,
    Size,
    Target,
    UOp,
    as_index,
    ceil_div,
    is_constant,
    kernel_name,
    lanes,
    load,
    position_in,
    scratch,
)
from loomgrad_cpu.kernels.blocking import Tile, register_tiles, step_cycles
from loomgrad_cpu.kernels.simd import (
    CACHE_LINE,
    RegisterTile,
    group_count,
    prefetch,
    shared_loops,
    up_to,
)
from loomgrad_cpu.kernels.staging import Stage, Stretch
from loomgrad_cpu.kernels.windows import Windows
from loomgrad_cpu.kernels.winograd.overflow import Peak, may_overflow
from loomgrad_cpu.kernels.winograd.transforms import (
    TERMS,
    Template,
    Terms,
    Tiling,
    both_ways,
    mix_filter,
    unmix,
)

_MOST_TILES = 96
_FILTER_CYCLES = 250  # to gather, transform and store a vector of filters
_FAR_CYCLES = 2  # for a vector that is not in a core's own cache


class Convolution(Template):
    """The transformed filters are in scratch memory, in the order in which a block reads them.

    After them comes the peak of each panel's filters.
    """

    def __init__(self, kernel: Contraction, windows: Windows, target: Target) -> None:
        super().__init__(kernel, windows, target)
        self.is_steady = is_constant(windows.other)
        padded = (self.channels + self.outputs + 8 * self.width) * self.dtype.itemsize
        room = target.local_bytes // padded - 8 * self.width  # less the ends of the staged rows
        most = min(_MOST_TILES, room // (TERMS + 8))  # each tile has 8 staged pixels too
        options = [self._estimate(each) for each in Tiling.options(windows, max(most, 1))]
        self.cycles, self.tiling, self.tile = min(options, key=lambda option: option[0])
        self.cycles = self.cycles if most > 0 else math.inf
        self.panels = math.ceil(self.outputs / self.width / self.tile.vectors)
        self.panel_size = self.channels * self.tile.vectors * self.width
        self.term_size = self.panels * self.panel_size + CACHE_LINE  # spreads the terms over sets
        self.peaks_start = self.batch * TERMS * self.term_size
        size = self.peaks_start + self.batch * self.panels * self.width
        self.filters = scratch(self.dtype, size, prepacked=self.is_steady)

    def _estimate(self, tiling: Tiling) -> tuple[float, Tiling, Tile]:
        windows, target, width, tiles = self.windows, self.target, self.width, tiling.tiles
        given, made = math.ceil(self.channels / width), math.ceil(self.outputs / width)
        tile = next(each for each in register_tiles(tiles, made, target) if each.rows <= tiles)
        passes = TERMS * math.ceil(tiles / tile.rows) * math.ceil(made / tile.vectors)
        block = passes * (self.channels * step_cycles(tile) + 2 * tile.rows * tile.vectors)
        block += tiles * given * tiling.cycles([windows.image], windows.channels, width, 4)
        block += tiles * made * tiling.cycles(self.kernel.stores, windows.outputs, width, 2)
        own, shared = TERMS * tiles * (given + made), TERMS * self.channels * made
        if (own + shared) * target.vector_bytes > target.cache_bytes:
            block += shared * _FAR_CYCLES
        if own * target.vector_bytes > target.cache_bytes:
            block += 2 * own * _FAR_CYCLES
        each = _FAR_CYCLES * TERMS if self.is_steady else _FILTER_CYCLES
        filters = self.batch * self.channels * made * each / target.cores
        return math.ceil(self.batch * tiling.blocks / target.cores) * block + filters, tiling, tile

    def proposal(self) -> Proposal:
        return Proposal("cpu winograd", (self._transform_filters(), self._convolve()))

    def _place(self, point: Point, term: Size, panel: UOp, channel: UOp, vector: Size) -> UOp:
        start = (point(position_in(self.kernel.batch)) * TERMS + term) * self.term_size
        return start + panel * self.panel_size + (channel * self.tile.vectors + vector) * self.width

    def _place_of_peak(self, point: Point, panel: UOp) -> UOp:
        number = point(position_in(self.kernel.batch)) * self.panels + panel
        return number * self.width + self.peaks_start + lanes(self.width)

    def _transform_filters(self) -> Draft:
        windows, width, vectors = self.windows, self.width, self.tile.vectors
        groups = group_count(self.batch * self.panels, 8 * self.filters.arg.size, self.target)
        b = Builder(f"filters_{self.outputs}_{self.channels}", groups)
        taps = b.private(self.dtype, 9 * width)
        with shared_loops(b, self.kernel.batch, self.panels) as (point, panel):
            peak = Peak(b, width)
            with b.loop(self.channels) as channel, b.loop(vectors) as vector:
                here = point.at(windows.channels, channel, TRUE)
                with b.loop(9) as tap, b.loop(width) as lane:
                    output = ((panel * vectors + vector) * width + lane).minimum(self.outputs - 1)
                    place = here.at(windows.outputs, output, TRUE).at(self.taps, tap, TRUE)
                    b.write(taps, tap * width + lane, place(windows.other).cast(self.dtype))
                square = [b.read(taps, tap * width + lanes(width)) for tap in range(9)]
                for value in square:
                    peak.take(value)
                for term, value in enumerate(both_ways(mix_filter, square)):
                    start = self._place(point, term, panel, channel, vector)
                    b.write(self.filters, start + lanes(width), value)
            b.write(self.filters, self._place_of_peak(point, panel), peak.vector())
        return b.finish()

    def _convolve(self) -> Draft:
        tiling, width, cores = self.tiling, self.width, self.target.cores
        groups = min(self.batch * tiling.blocks, 16 * cores) if cores > 1 else 1
        b = Builder(kernel_name(self.kernel), groups)
        given = Terms(b, self.dtype, width, tiling.tiles, math.ceil(self.channels / width))
        made = Terms(b, self.dtype, width, tiling.tiles, self.panels * self.tile.vectors)
        channels = Stretch(self.windows.channels, as_index(0), self.channels, self.channels)
        with shared_loops(b, self.kernel.batch, tiling.blocks) as (point, block):
            image, filters = Peak(b, width), Peak(b, width)
            given.take_tiles(tiling, point, block, self.windows.image, channels, image)
            with b.loop(self.panels) as panel:
                filters.take(b.read(self.filters, self._place_of_peak(point, panel)))
            is_extreme = b.emit(may_overflow(image, filters, 9 * self.channels))
            self._multiply(b, point, given, made, tiling.rows_in(block) * tiling.columns)
            with b.when(is_extreme):
                self._sum_directly(b, point, block, made)
            self._finish(b, point, block, made)
        return b.finish()

    def _multiply(self, b: Builder, point: Point, given: Terms, made: Terms, tiles: UOp) -> None:
        rows, vectors = self.tile
        with (
            b.loop(TERMS) as term,
            b.loop(self.panels) as panel,
            b.loop(ceil_div(tiles, rows)) as group,
        ):
            top = (group * rows).minimum(tiles - rows).maximum(0)  # the last goes back
            totals = RegisterTile(b, self.dtype, self.width, rows, vectors)
            with b.loop(self.channels) as channel:
                place = self._place(point, term, panel, channel, 0)
                totals.add(
                    lambda row: given.element(term, top + row, channel),
                    lambda at: b.read(self.filters, place + at * self.width + lanes(self.width)),
                )
                prefetch(b, load(self.filters, place + self.panel_size))
            for (row, vector), total in totals.items():
                made.write(term, top + row, panel * vectors + vector, total)

    def _sum_directly(self, b: Builder, point: Point, block: UOp, made: Terms) -> None:
        """Leaves each result in a corner of its tile's terms, which `unmix` at most negates."""
        windows = self.windows
        made.clear()
        with b.loop(made.vectors) as vector, b.loop(9 * self.channels) as step:
            point = point.at((*windows.channels, *self.taps), step, TRUE)
            weights = self.gather_other(b, point, vector * self.width)
            for here, tile, down, right in self.tiling.pixels(b, point, block):
                pixel = here(windows.image).cast(self.dtype)
                signed = down.eq(right).where(pixel, -pixel)
                made.add(12 * down + 3 * right, tile, vector, signed, weights)

    def _finish(self, b: Builder, point: Point, block: UOp, made: Terms) -> None:
        tiling, kernel = self.tiling, self.kernel
        outputs = Stretch(self.windows.outputs, as_index(0), self.outputs, self.outputs)
        stage = Stage(b, self.dtype, self.width, 2, tiling.stretch(block, 0), outputs)
        with b.loop(tiling.rows_in(block)) as row:
            with b.loop(tiling.columns) as column, b.loop(stage.vectors) as vector:
                results = made.transformed(unmix, row * tiling.columns + column, vector)
                for pixel, value in enumerate(results):
                    stage.write(pixel // 2, 2 * column + pixel % 2, vector, value)
            image, top = tiling.locate(point, block, row)
            with b.loop(up_to(2, tiling.height, top)) as line:
                start = image.at([self.windows.down.position], top + line, TRUE)
                for here, total in stage.vectors_for(line, start, kernel.stores):
                    b.store_all(here.knowing(kernel.product, total).all(kernel.stores))
