"""Direct depthwise convolution with large windows, and the depthwise weight gradient.

A patch of the image is staged channels-last with its padding, so that the sums need no masks and
are vectorised over channels. A band is the channels of one patch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from loomgrad.backend import (
    TRUE,
    Builder,
    Draft,
    Point,
    Proposal,
    Reduction,
    Register,
    Target,
    UOp,
    as_index,
    ceil_div,
    kernel_name,
    lanes,
    max_volume,
    multiply_add,
    tidy,
    upper,
    volume,
)
from loomgrad.kernels.simd import (
    GATHER_CYCLES,
    access_cycles,
    balanced_size,
    divide_up,
    even_share,
    group_count,
    largest,
    length_hint,
    parallel_for,
)
from loomgrad_cpu.kernels.staging import StagingBuffer, TileExtent
from loomgrad_cpu.kernels.windows import SlidingWindows, SpatialAxis, match_convolution

_ACCUMULATORS = 9  # enough to hide the latency of a multiply-add
_MAX_VECTORS = 4  # of channels in a patch
_MAX_COLUMNS = 128
_MAX_SIDE = 32  # of a square window; a flat one may have as many taps
_MAX_STRIDE = 4


def propose_depthwise(kernel: Reduction, target: Target) -> Iterator[Proposal]:
    """One proposal, if the kernel has this form."""
    if (windows := match_convolution(kernel)) is not None and _suits(windows, target):
        patches = _Depthwise(windows, target)
        draft = patches.weight_gradient() if windows.is_weight_gradient else patches.convolve()
        yield Proposal("cpu depthwise", (draft,))


def _suits(windows: SlidingWindows, target: Target) -> bool:
    """Whether the channels fill half a vector, the image needs no gathers, and a patch fits."""
    channels, y, x = windows.channels, windows.y, windows.x
    if not channels or not set(channels) <= set(windows.kernel.ranges):
        return False
    reading = min(access_cycles([windows.pixels], along) for along in (channels, [x.tap]))
    return (
        2 * max_volume(channels) * windows.total.dtype.itemsize >= target.vector_bytes
        and reading < GATHER_CYCLES
        and y.taps * max(x.taps, _MAX_SIDE) <= _MAX_SIDE**2
        and x.stride <= _MAX_STRIDE
    )


class _Depthwise:
    """A patch has the windows at `rows` by `columns` positions, for `vectors` of channels."""

    def __init__(self, windows: SlidingWindows, target: Target) -> None:
        self.windows, self.dtype = windows, windows.total.dtype
        self.width = width = target.vector_bytes // self.dtype.itemsize
        y, x, kernel = windows.y, windows.x, windows.kernel
        self.taps = y.tap, x.tap
        all_vectors = math.ceil(max_volume(windows.channels) / width)
        share = all_vectors // (2 * target.cores) if windows.is_weight_gradient else all_vectors
        self.vectors = balanced_size(all_vectors, max(1, min(share, _MAX_VECTORS)))
        self.bands = math.ceil(all_vectors / self.vectors)
        self.block = balanced_size(length_hint(x.positions), _ACCUMULATORS)
        most = max(1, _MAX_COLUMNS // x.stride // self.block)
        self.columns = tidy(even_share(ceil_div(x.positions, self.block), most) * self.block)
        row_bytes = upper(x.span(self.columns)) * self.vectors * target.vector_bytes
        fitting = max(target.cache_bytes // 4 // row_bytes, 3 * y.taps) - y.taps
        self.rows = even_share(y.positions, fitting // y.stride + 1)
        self.pieces = largest(divide_up(x.positions, self.columns), 1)
        self.patches = tidy(divide_up(y.positions, self.rows) * self.pieces)
        shares = 1 if windows.is_weight_gradient else volume(windows.images) * self.patches
        groups = group_count(
            self.bands * shares, volume(windows.kernel.ranges + windows.total.src[1:]), target
        )
        self.b = Builder(kernel_name(kernel), groups)
        self.table = self.b.local(self.dtype, max_volume(self.taps) * self.vectors * width)

    def _channels(self, band: UOp) -> TileExtent:
        length, ranges = self.vectors * self.width, self.windows.channels
        return TileExtent(ranges, band * length, length, max_volume(ranges))

    def _offset(self, tap: UOp, vector: UOp) -> UOp:
        return (vector * volume(self.taps) + tap) * self.width + lanes(self.width)

    def _at_filter(self, band: UOp, tap: UOp, vector: UOp) -> Point:
        point = Point().at(self.taps, tap, TRUE)
        return self._channels(band).at(point, vector * self.width + lanes(self.width))

    def _positions(self, patch: UOp) -> tuple[TileExtent, TileExtent]:
        """The output rows and columns of a patch."""
        y, x = self.windows.y, self.windows.x
        top = patch.floordiv(self.pieces) * self.rows
        left = patch.floormod(self.pieces) * self.columns
        return (
            TileExtent((y.position,), top, self.rows, y.positions),
            TileExtent((x.position,), left, self.columns, x.positions),
        )

    def _stage_image(self, point: Point, patch: UOp, band: UOp) -> StagingBuffer:
        y, x = self._positions(patch)
        rows, columns = _receptive_field(y, self.windows.y), _receptive_field(x, self.windows.x)
        stage = StagingBuffer(
            self.b, self.dtype, self.width, rows.length, columns, self._channels(band)
        )
        with self.b.loop(rows.valid_length) as row:
            stage.fill(row, rows.at(point, row, TRUE), self.windows.pixels)
        return stage

    def _pixel(
        self, image: StagingBuffer, row: UOp, column: UOp, tap: tuple[UOp, UOp], vector: UOp
    ) -> UOp:
        y, x = self.windows.y, self.windows.x
        return image.read(row * y.stride + tap[0], column * x.stride + tap[1], vector)

    def _registers(self, first: UOp, count: int) -> dict[UOp, Register]:
        return {first + at: self.b.register(self.dtype, 0, self.width) for at in range(count)}

    def convolve(self) -> Draft:
        b, windows, stores = self.b, self.windows, self.windows.kernel.stores
        with parallel_for(b, windows.images, self.patches * self.bands) as (point, task):
            patch, band = task.floordiv(self.bands), task.floormod(self.bands)
            with b.loop(self.vectors) as vector, b.loop(volume(self.taps)) as tap:
                weight = self._at_filter(band, tap, vector)(windows.other)
                b.write(self.table, self._offset(tap, vector), weight)
            image, (rows, columns) = self._stage_image(point, patch, band), self._positions(patch)
            results = StagingBuffer(b, self.dtype, self.width, 1, columns, self._channels(band))
            with b.loop(rows.valid_length) as row:
                self._sum_row(image, row, results)
                for here, value in results.vectors_for(0, rows.at(point, row, TRUE), stores):
                    b.store_all(here.knowing(windows.total, value).all(stores))
        return b.finish()

    def _sum_row(self, image: StagingBuffer, row: UOp, results: StagingBuffer) -> None:
        b, y, x = self.b, self.windows.y, self.windows.x
        blocks = ceil_div(results.columns.valid_length, self.block)
        with b.loop(self.vectors) as vector, b.loop(blocks) as block:
            totals = self._registers(block * self.block, self.block)
            with b.loop(y.taps) as line, b.loop(x.taps) as step:
                weight = b.read(self.table, self._offset(line * x.taps + step, vector))
                for column, total in totals.items():
                    pixel = self._pixel(image, row, column, (line, step), vector)
                    total.set(multiply_add(pixel, weight, total.get()))
            for column, total in totals.items():
                results.write(0, column, vector, total.get())

    def weight_gradient(self) -> Draft:
        """For accuracy, sums each row first, then each patch, and then all the patches."""
        b, windows, count = self.b, self.windows, max_volume(self.taps) * self.vectors
        sums = b.local(self.dtype, self.table.arg.size)
        with parallel_for(b, (), self.bands) as (_, band):
            if as_index(steps := tidy(volume(windows.images) * self.patches)).vmin <= 0:
                with b.loop(count) as number:
                    b.write(sums, number * self.width + lanes(self.width), sums.const_like(0))
            with b.loop(steps) as step:
                point = Point().at(windows.images, step.floordiv(self.patches), TRUE)
                self._sum_patch(point, step.floormod(self.patches), band)
                with b.loop(count) as number:
                    offset = number * self.width + lanes(self.width)
                    earlier = b.read(sums, offset, step > 0)
                    b.write(sums, offset, earlier + b.read(self.table, offset))
            with b.loop(self.vectors) as vector, b.loop(volume(self.taps)) as tap:
                total = b.read(sums, self._offset(tap, vector))
                here = self._at_filter(band, tap, vector).knowing(windows.total, total)
                b.store_all(here.all(windows.kernel.stores))
        return b.finish()

    def _sum_patch(self, point: Point, patch: UOp, band: UOp) -> None:
        b, taps, length = self.b, max_volume(self.taps), self.windows.x.taps
        image, (rows, columns) = self._stage_image(point, patch, band), self._positions(patch)
        gradients = StagingBuffer(b, self.dtype, self.width, 1, columns, self._channels(band))
        unroll = balanced_size(taps, _ACCUMULATORS)
        with b.loop(rows.valid_length) as row:
            gradients.fill(0, rows.at(point, row, TRUE), self.windows.other)
            with b.loop(self.vectors) as vector, b.loop(math.ceil(taps / unroll)) as group:
                totals = self._registers(group * unroll, unroll)
                with b.loop(columns.valid_length) as column:
                    gradient = gradients.read(0, column, vector)
                    for number, total in totals.items():
                        tap = number.minimum(taps - 1)
                        within = tap.floordiv(length), tap.floormod(length)
                        pixel = self._pixel(image, row, column, within, vector)
                        total.set(multiply_add(pixel, gradient, total.get()))
                for tap, total in totals.items():
                    offset, exists = self._offset(tap, vector), tap < taps
                    earlier = b.read(self.table, offset, exists & (row > 0))
                    b.write(self.table, offset, earlier + total.get(), exists)


def _receptive_field(positions: TileExtent, axis: SpatialAxis) -> TileExtent:
    """The input pixels that the windows at `positions` cover."""
    _, start, length, limit = positions
    return TileExtent((axis.tap,), start * axis.stride, axis.span(length), axis.span(limit))
