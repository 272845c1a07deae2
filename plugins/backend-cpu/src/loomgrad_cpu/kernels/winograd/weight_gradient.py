"""Winograd weight gradient: sums the products of transformed tiles, and transforms back once."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from loomgrad.backend import (
    TRUE,
    Builder,
    Contraction,
    Draft,
    Kernel,
    Map,
    Point,
    Proposal,
    Size,
    Target,
    UOp,
    as_index,
    ceil_div,
    classify,
    kernel_name,
    lanes,
    load,
    max_volume,
    position_in,
    scratch,
    size_hint,
)
from loomgrad.kernels.simd import balanced_size, high_hint, parallel_for, smallest, vector_map
from loomgrad_cpu.kernels.blocking import MicroTile, micro_tiles, step_cycles
from loomgrad_cpu.kernels.microkernel import Microkernel
from loomgrad_cpu.kernels.staging import TileExtent
from loomgrad_cpu.kernels.windows import SlidingWindows
from loomgrad_cpu.kernels.winograd.overflow import AbsMax, may_overflow
from loomgrad_cpu.kernels.winograd.transforms import (
    COMPONENTS,
    Components,
    Tiling,
    WinogradBase,
    transform_filter_gradient,
)

_MAX_TILES = 96
_CHANNEL_BLOCKS = (128, 64, 32)  # the block sizes to try, for input and for output channels
_MAX_PARTS = 16
_ACCUMULATE_CYCLES = 4  # for a vector of sums, after each block of tiles
_COMBINE_CYCLES = 16  # for a vector of one part's results


class _Tasks(NamedTuple):
    """A task has a block of input and output channels, and one of `parts` of the tiles."""

    tiling: Tiling
    tile: MicroTile
    channels: int
    outputs: int
    parts: int


class WinogradWeightGradient(WinogradBase):
    """Split-K: each part leaves its sums in scratch memory, and a second function adds them."""

    def __init__(self, kernel: Contraction, windows: SlidingWindows, target: Target) -> None:
        super().__init__(kernel, windows, target)
        *_, tiling = Tiling.options(windows, _MAX_TILES)
        sizes = itertools.product(_CHANNEL_BLOCKS, repeat=2)
        options = [self._tasks(tiling, *each) for each in sizes]
        self.tasks = min(options, key=self._estimate)
        self.cycles = self._estimate(self.tasks)
        self.pitch = self.outputs + -self.outputs % self.tasks.outputs
        self.part_size = self.batch * 9 * self.channels * self.pitch
        self.sums = scratch(self.dtype, self.tasks.parts * self.part_size)

    def _channel_blocks(self, channels: int, outputs: int) -> int:
        """How many tasks each part has, for each point of the batch."""
        return math.ceil(self.channels / channels) * math.ceil(self.outputs / outputs)

    def _tasks(self, tiling: Tiling, most_channels: int, most_outputs: int) -> _Tasks:
        channels = balanced_size(self.channels, most_channels)
        vectors = math.ceil(balanced_size(self.outputs, most_outputs) / self.width)
        tile = micro_tiles(channels, vectors, self.target)[0]
        channels += -channels % tile.rows
        outputs = (vectors + -vectors % tile.vectors) * self.width
        wanted = 4 * self.target.cores if self.target.cores > 1 else 1
        blocks = self._channel_blocks(channels, outputs)
        parts = min(math.ceil(wanted / self.batch / blocks), _MAX_PARTS)
        share = math.ceil(high_hint(tiling.blocks) / parts)
        return _Tasks(tiling, tile, channels, outputs, math.ceil(high_hint(tiling.blocks) / share))

    def _estimate(self, tasks: _Tasks) -> float:
        windows, width, (tiling, tile, channels, outputs, parts) = self.windows, self.width, tasks
        in_vectors, out_vectors = math.ceil(channels / width), outputs // width
        each = COMPONENTS * channels * out_vectors * step_cycles(tile) / (tile.rows * tile.vectors)
        each += in_vectors * tiling.cycles([windows.image], windows.channels, width, 4)
        each += out_vectors * tiling.cycles([windows.other], windows.out_channels, width, 2)
        block = (
            tiling.typical_tiles * each + COMPONENTS * channels * out_vectors * _ACCUMULATE_CYCLES
        )
        task = math.ceil(size_hint(tiling.blocks) / parts) * block
        task += 9 * channels * out_vectors * _COMBINE_CYCLES
        count = self.batch * self._channel_blocks(channels, outputs) * parts
        return math.ceil(count / self.target.cores) * task

    def proposal(self) -> Proposal:
        functions = self._sum_parts(), *self._combine().functions
        return Proposal("cpu winograd weight gradient", functions)

    def _offset(self, batch: Size, tap: Size, channel: UOp, output: UOp) -> UOp:
        return ((as_index(batch) * self.channels + channel) * 9 + tap) * self.pitch + output

    def _sum_parts(self) -> Draft:
        windows, width, (tiling, _, channels, outputs, parts) = self.windows, self.width, self.tasks
        across, count = self.pitch // outputs, parts * self._channel_blocks(channels, outputs)
        b = Builder(kernel_name(self.kernel), self.batch * count if self.target.cores > 1 else 1)
        images = Components(b, self.dtype, width, tiling.tiles, math.ceil(channels / width))
        gradients = Components(b, self.dtype, width, tiling.tiles, outputs // width)
        sums = Components(b, self.dtype, width, channels, gradients.vectors)
        share = ceil_div(tiling.blocks, parts)
        with parallel_for(b, self.kernel.batch, count) as (point, task):
            part, channel_block = task.floormod(parts), task.floordiv(parts)
            top = channel_block.floordiv(across) * channels
            left = channel_block.floormod(across) * outputs
            rows = TileExtent(windows.channels, top, channels, self.channels)
            columns = TileExtent(windows.out_channels, left, outputs, self.outputs)
            blocks = as_index(
                share
                if tiling.blocks == share * parts
                else smallest(tiling.blocks - part * share, share)
            )
            absmaxes = AbsMax(b, width), AbsMax(b, width)
            if isinstance(tiling.blocks, UOp):  # a part may then be empty
                with b.when(blocks < 1):
                    sums.clear()
            with b.loop(blocks) as step:
                block = part * share + step
                images.transform_tiles(tiling, point, block, windows.image, rows, absmaxes[0])
                gradients.transform_tiles(tiling, point, block, windows.other, columns, absmaxes[1])
                tiles = tiling.rows_in(block) * tiling.columns
                self._multiply(b, images, gradients, sums, rows.valid_length, tiles, step > 0)
            first = self._offset(point(position_in(self.kernel.batch)), 0, top, left)
            corner = part * self.part_size + first + lanes(width)
            with b.loop(rows.valid_length) as channel, b.loop(sums.vectors) as vector:
                taps = sums.transformed(transform_filter_gradient, channel, vector)
                for tap, value in enumerate(taps):
                    offset = corner + self._offset(0, tap, channel, vector * width)
                    b.write(self.sums, offset, value)
            overflows = may_overflow(*absmaxes, max_volume(self.kernel.k))
            with b.when(overflows), b.loop(blocks) as step:
                self._sum_directly(b, point, part * share + step, rows, columns, sums)
                with (
                    b.loop(rows.valid_length) as channel,
                    b.loop(9) as component,
                    b.loop(sums.vectors) as at,
                ):
                    offset = corner + self._offset(0, component, channel, at * width)
                    earlier = b.read(self.sums, offset, step > 0)
                    b.write(self.sums, offset, earlier + sums.read(component, channel, at))
        return b.finish()

    def _sum_directly(
        self,
        b: Builder,
        point: Point,
        block: UOp,
        rows: TileExtent,
        columns: TileExtent,
        sums: Components,
    ) -> None:
        """The overflow fallback: leaves one block's direct sums in the first nine components."""
        sums.clear()
        for here, *_ in self.tasks.tiling.pixels(b, point, block):
            with b.loop(sums.vectors) as vector:
                gradient = self.gather_other(b, here, columns.start + vector * self.width)
                with b.loop(rows.valid_length) as channel, b.loop(9) as tap:
                    pixel = rows.at(here, channel, TRUE).at(self.taps, tap, TRUE)(
                        self.windows.image
                    )
                    sums.add(tap, channel, vector, pixel.cast(self.dtype), gradient)

    def _multiply(
        self,
        b: Builder,
        images: Components,
        gradients: Components,
        sums: Components,
        channels: UOp,
        tiles: UOp,
        continues: UOp,
    ) -> None:
        rows, vectors = self.tasks.tile
        with (
            b.loop(COMPONENTS) as component,
            b.loop(ceil_div(channels, rows)) as group,
            b.loop(sums.vectors // vectors) as panel,
        ):
            microkernel = Microkernel(b, self.dtype, self.width, rows, vectors)
            with b.loop(tiles) as tile:
                microkernel.add(
                    lambda row: images.element(component, tile, group * rows + row),
                    lambda vector: gradients.read(component, tile, panel * vectors + vector),
                )
            for (row, vector), total in microkernel.items():
                index = component, group * rows + row, panel * vectors + vector
                sums.write(*index, total + sums.read(*index, continues))

    def _combine(self) -> Proposal:
        windows, kernel = self.windows, self.kernel
        axes = kernel.batch, self.taps, windows.channels, windows.out_channels
        offset = self._offset(*map(position_in, axes))
        starts = range(0, self.sums.arg.size, self.part_size)
        first, *rest = (load(self.sums, start + offset) for start in starts)
        stores = UOp.sink(*kernel.stores).substitute({kernel.product: sum(rest, first)})
        combine = classify(Kernel(kernel.ranges, stores.simplify().src))
        assert isinstance(combine, Map)
        return vector_map(combine, self.target)
