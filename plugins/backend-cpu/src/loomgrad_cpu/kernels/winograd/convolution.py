"""Fused Winograd convolution, for the forward pass and the input gradient.

Each block of tiles has its input transform, 16 GEMMs and output transform done in the cache.
"""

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
    size_hint,
)
from loomgrad.kernels.simd import (
    CACHE_LINE,
    block_length,
    group_count,
    largest,
    parallel_for,
    prefetch,
    smallest,
)
from loomgrad_cpu.kernels.blocking import MicroTile, micro_tiles, step_cycles
from loomgrad_cpu.kernels.microkernel import Microkernel
from loomgrad_cpu.kernels.staging import StagingBuffer, TileExtent
from loomgrad_cpu.kernels.windows import SlidingWindows
from loomgrad_cpu.kernels.winograd.overflow import AbsMax, may_overflow
from loomgrad_cpu.kernels.winograd.transforms import (
    COMPONENTS,
    Components,
    Tiling,
    WinogradBase,
    transform_2d,
    transform_filter,
    transform_output,
)

_MAX_TILES = 96
_FILTER_CYCLES = 250  # to gather, transform and store a vector of filters
_CACHE_MISS_CYCLES = 2  # for a vector that is not in the core's L2 cache


class WinogradConvolution(WinogradBase):
    """One function transforms the filters into scratch memory, and a second convolves.

    The filters are in the order of reading, followed by each panel's absolute maximum. Constant
    filters are prepacked.
    """

    def __init__(self, kernel: Contraction, windows: SlidingWindows, target: Target) -> None:
        super().__init__(kernel, windows, target)
        self.is_prepacked = is_constant(windows.other)
        padded = (self.channels + self.outputs + 8 * self.width) * self.dtype.itemsize
        capacity = target.local_bytes // padded - 8 * self.width  # less the ends of the staged rows
        most = min(_MAX_TILES, capacity // (COMPONENTS + 8))  # each tile has 8 staged pixels too
        options = [self._estimate(each) for each in Tiling.options(windows, max(most, 1))]
        self.cycles, self.tiling, self.tile = min(options, key=lambda option: option[0])
        self.cycles = self.cycles if most > 0 else math.inf
        self.panels = math.ceil(self.outputs / self.width / self.tile.vectors)
        self.panel_size = self.channels * self.tile.vectors * self.width
        self.component_size = self.panels * self.panel_size + CACHE_LINE  # avoids set conflicts
        self.absmax_start = self.batch * COMPONENTS * self.component_size
        size = self.absmax_start + self.batch * self.panels * self.width
        self.filters = scratch(self.dtype, size, prepacked=self.is_prepacked)

    def _estimate(self, tiling: Tiling) -> tuple[float, Tiling, MicroTile]:
        windows, target, width, tiles = self.windows, self.target, self.width, tiling.typical_tiles
        in_vectors, out_vectors = (math.ceil(n / width) for n in (self.channels, self.outputs))
        tile = next(each for each in micro_tiles(tiles, out_vectors, target) if each.rows <= tiles)
        passes = COMPONENTS * math.ceil(tiles / tile.rows) * math.ceil(out_vectors / tile.vectors)
        block = passes * (self.channels * step_cycles(tile) + 2 * tile.rows * tile.vectors)
        block += tiles * in_vectors * tiling.cycles([windows.image], windows.channels, width, 4)
        storing = tiling.cycles(self.kernel.stores, windows.out_channels, width, 2)
        block += tiles * out_vectors * storing
        own = COMPONENTS * tiles * (in_vectors + out_vectors)
        shared = COMPONENTS * self.channels * out_vectors
        if (own + shared) * target.vector_bytes > target.cache_bytes:
            block += shared * _CACHE_MISS_CYCLES
        if own * target.vector_bytes > target.cache_bytes:
            block += 2 * own * _CACHE_MISS_CYCLES
        each = _CACHE_MISS_CYCLES * COMPONENTS if self.is_prepacked else _FILTER_CYCLES
        filters = self.batch * self.channels * out_vectors * each / target.cores
        return (
            math.ceil(self.batch * size_hint(tiling.blocks) / target.cores) * block + filters,
            tiling,
            tile,
        )

    def proposal(self) -> Proposal:
        return Proposal("cpu winograd", (self._transform_filters(), self._convolve()))

    def _offset(self, point: Point, component: Size, panel: UOp, channel: UOp, vector: Size) -> UOp:
        batch = point(position_in(self.kernel.batch))
        start = (batch * COMPONENTS + component) * self.component_size
        return start + panel * self.panel_size + (channel * self.tile.vectors + vector) * self.width

    def _absmax_offset(self, point: Point, panel: UOp) -> UOp:
        number = point(position_in(self.kernel.batch)) * self.panels + panel
        return number * self.width + self.absmax_start + lanes(self.width)

    def _transform_filters(self) -> Draft:
        windows, width, vectors = self.windows, self.width, self.tile.vectors
        groups = group_count(self.batch * self.panels, 8 * self.filters.arg.size, self.target)
        b = Builder(f"filters_{self.outputs}_{self.channels}", groups)
        taps = b.private(self.dtype, 9 * width)
        with parallel_for(b, self.kernel.batch, self.panels) as (point, panel):
            absmax = AbsMax(b, width)
            with b.loop(self.channels) as channel, b.loop(vectors) as vector:
                here = point.at(windows.channels, channel, TRUE)
                with b.loop(9) as tap, b.loop(width) as lane:
                    output = ((panel * vectors + vector) * width + lane).minimum(self.outputs - 1)
                    weight = here.at(windows.out_channels, output, TRUE).at(self.taps, tap, TRUE)
                    b.write(taps, tap * width + lane, weight(windows.other).cast(self.dtype))
                square = [b.read(taps, tap * width + lanes(width)) for tap in range(9)]
                for value in square:
                    absmax.take(value)
                for component, value in enumerate(transform_2d(transform_filter, square)):
                    start = self._offset(point, component, panel, channel, vector)
                    b.write(self.filters, start + lanes(width), value)
            b.write(self.filters, self._absmax_offset(point, panel), absmax.vector())
        return b.finish()

    def _convolve(self) -> Draft:
        tiling, width, cores = self.tiling, self.width, self.target.cores
        groups = largest(smallest(self.batch * tiling.blocks, 16 * cores), 1) if cores > 1 else 1
        b = Builder(kernel_name(self.kernel), groups)
        inputs = Components(b, self.dtype, width, tiling.tiles, math.ceil(self.channels / width))
        products = Components(b, self.dtype, width, tiling.tiles, self.panels * self.tile.vectors)
        channels = TileExtent(self.windows.channels, as_index(0), self.channels, self.channels)
        with parallel_for(b, self.kernel.batch, tiling.blocks) as (point, block):
            image, filters = AbsMax(b, width), AbsMax(b, width)
            inputs.transform_tiles(tiling, point, block, self.windows.image, channels, image)
            with b.loop(self.panels) as panel:
                filters.take(b.read(self.filters, self._absmax_offset(point, panel)))
            overflows = b.emit(may_overflow(image, filters, 9 * self.channels))
            self._multiply(b, point, inputs, products, tiling.rows_in(block) * tiling.columns)
            with b.when(overflows):
                self._sum_directly(b, point, block, products)
            self._epilogue(b, point, block, products)
        return b.finish()

    def _multiply(
        self, b: Builder, point: Point, inputs: Components, products: Components, tiles: UOp
    ) -> None:
        rows, vectors = self.tile
        with (
            b.loop(COMPONENTS) as component,
            b.loop(self.panels) as panel,
            b.loop(ceil_div(tiles, rows)) as group,
        ):
            top = (group * rows).minimum(tiles - rows).maximum(0)  # the last overlaps
            microkernel = Microkernel(b, self.dtype, self.width, rows, vectors)
            with b.loop(self.channels) as channel:
                offset = self._offset(point, component, panel, channel, 0)
                microkernel.add(
                    lambda row: inputs.element(component, top + row, channel),
                    lambda at: b.read(self.filters, offset + at * self.width + lanes(self.width)),
                )
                prefetch(b, load(self.filters, offset + self.panel_size))
            for (row, vector), total in microkernel.items():
                products.write(component, top + row, panel * vectors + vector, total)

    def _sum_directly(self, b: Builder, point: Point, block: UOp, products: Components) -> None:
        """The overflow fallback: a direct convolution, stored in the tiles' corner components.

        The output transform passes those through, at most negated.
        """
        windows = self.windows
        products.clear()
        with b.loop(products.vectors) as vector, b.loop(9 * self.channels) as step:
            point = point.at((*windows.channels, *self.taps), step, TRUE)
            weights = self.gather_other(b, point, vector * self.width)
            for here, tile, down, right in self.tiling.pixels(b, point, block):
                pixel = here(windows.image).cast(self.dtype)
                signed = down.eq(right).where(pixel, -pixel)
                products.add(12 * down + 3 * right, tile, vector, signed, weights)

    def _epilogue(self, b: Builder, point: Point, block: UOp, products: Components) -> None:
        tiling, kernel = self.tiling, self.kernel
        outputs = TileExtent(self.windows.out_channels, as_index(0), self.outputs, self.outputs)
        stage = StagingBuffer(b, self.dtype, self.width, 2, tiling.column_extent(block, 0), outputs)
        with b.loop(tiling.rows_in(block)) as row:
            with b.loop(tiling.columns) as column, b.loop(stage.vectors) as vector:
                tile = row * tiling.columns + column
                for pixel, value in enumerate(products.transformed(transform_output, tile, vector)):
                    stage.write(pixel // 2, 2 * column + pixel % 2, vector, value)
            image, top = tiling.locate(point, block, row)
            with b.loop(block_length(2, tiling.height, top)) as line:
                start = image.at([self.windows.y.position], top + line, TRUE)
                for here, total in stage.vectors_for(line, start, kernel.stores):
                    b.store_all(here.knowing(kernel.product, total).all(kernel.stores))
