"""Depthwise convolutions with large windows, and the gradients of depthwise filters.

A patch of the image is staged with its padding, so that the sums need no masks and have channels
in their lanes.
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
    ceil_div,
    kernel_name,
    lanes,
    max_volume,
    multiply_add,
    volume,
)
from loomgrad_cpu.kernels.simd import (
    GATHER_CYCLES,
    access_cycles,
    even_share,
    group_count,
    shared_loops,
)
from loomgrad_cpu.kernels.staging import Stage, Stretch
from loomgrad_cpu.kernels.windows import Slide, Windows, windows_of

_TOGETHER = 9  # sums in registers, which is enough to hide the latency of each
_MOST_VECTORS = 4  # of channels in a patch
_MOST_COLUMNS = 128
_LONGEST_SIDE = 32  # of a square window; a flat one may have as many taps
_WIDEST_STRIDE = 4


def depthwise(kernel: Reduction, target: Target) -> Iterator[Proposal]:
    """One proposal, if the kernel has this form."""
    if (windows := windows_of(kernel)) is not None and _suits(windows, target):
        patches = _Patches(windows, target)
        draft = patches.sum_positions() if windows.sums_positions else patches.sum_taps()
        yield Proposal("cpu depthwise", (draft,))


def _suits(windows: Windows, target: Target) -> bool:
    """Whether its channels fill half a vector, its image can be read in runs, and a patch fits."""
    channels, down, across = windows.channels, windows.down, windows.across
    if not channels or not set(channels) <= set(windows.kernel.ranges):
        return False
    reading = min(access_cycles([windows.pixels], along) for along in (channels, [across.tap]))
    return (
        2 * max_volume(channels) * windows.total.dtype.itemsize >= target.vector_bytes
        and reading < GATHER_CYCLES
        and down.taps * max(across.taps, _LONGEST_SIDE) <= _LONGEST_SIDE**2
        and across.stride <= _WIDEST_STRIDE
    )


class _Patches:
    """A patch has the windows at `rows` by `columns` positions, for `vectors` of channels."""

    def __init__(self, windows: Windows, target: Target) -> None:
        self.windows, self.dtype = windows, windows.total.dtype
        self.width = width = target.vector_bytes // self.dtype.itemsize
        down, across, kernel = windows.down, windows.across, windows.kernel
        self.taps = down.tap, across.tap
        all_vectors = math.ceil(max_volume(windows.channels) / width)
        share = all_vectors // (2 * target.cores) if windows.sums_positions else all_vectors
        self.vectors = even_share(all_vectors, max(1, min(share, _MOST_VECTORS)))
        self.bands = math.ceil(all_vectors / self.vectors)
        self.block = even_share(across.positions, _TOGETHER)
        most = max(1, _MOST_COLUMNS // across.stride // self.block)
        self.columns = even_share(math.ceil(across.positions / self.block), most) * self.block
        row_bytes = across.span(self.columns) * self.vectors * target.vector_bytes
        fitting = max(target.cache_bytes // 4 // row_bytes, 3 * down.taps) - down.taps
        self.rows = even_share(down.positions, fitting // down.stride + 1)
        self.pieces = math.ceil(across.positions / self.columns)
        self.patches = math.ceil(down.positions / self.rows) * self.pieces
        shares = 1 if windows.sums_positions else max_volume(windows.images) * self.patches
        groups = group_count(self.bands * shares, max_volume(windows.image.ranges), target)
        self.b = Builder(kernel_name(kernel), groups)
        self.table = self.b.local(self.dtype, max_volume(self.taps) * self.vectors * width)

    def _channels(self, band: UOp) -> Stretch:
        length, ranges = self.vectors * self.width, self.windows.channels
        return Stretch(ranges, band * length, length, max_volume(ranges))

    def _place(self, tap: UOp, vector: UOp) -> UOp:
        return (vector * volume(self.taps) + tap) * self.width + lanes(self.width)

    def _at_filter(self, band: UOp, tap: UOp, vector: UOp) -> Point:
        point = Point().at(self.taps, tap, TRUE)
        return self._channels(band).at(point, vector * self.width + lanes(self.width))

    def _positions(self, patch: UOp) -> tuple[Stretch, Stretch]:
        """Those of a patch's windows, down and across."""
        down, across = self.windows.down, self.windows.across
        top = patch.floordiv(self.pieces) * self.rows
        left = patch.floormod(self.pieces) * self.columns
        return (
            Stretch((down.position,), top, self.rows, down.positions),
            Stretch((across.position,), left, self.columns, across.positions),
        )

    def _stage_image(self, point: Point, patch: UOp, band: UOp) -> Stage:
        down, across = self._positions(patch)
        rows, columns = _under(down, self.windows.down), _under(across, self.windows.across)
        stage = Stage(self.b, self.dtype, self.width, rows.length, columns, self._channels(band))
        with self.b.loop(rows.present) as row:
            stage.fill(row, rows.at(point, row, TRUE), self.windows.pixels)
        return stage

    def _pixel(self, image: Stage, row: UOp, column: UOp, tap: tuple[UOp, UOp], vector: UOp) -> UOp:
        down, across = self.windows.down.stride, self.windows.across.stride
        return image.read(row * down + tap[0], column * across + tap[1], vector)

    def _registers(self, first: UOp, count: int) -> dict[UOp, Register]:
        return {first + at: self.b.register(self.dtype, 0, self.width) for at in range(count)}

    def sum_taps(self) -> Draft:
        b, windows, stores = self.b, self.windows, self.windows.kernel.stores
        with shared_loops(b, windows.images, self.patches * self.bands) as (point, task):
            patch, band = task.floordiv(self.bands), task.floormod(self.bands)
            with b.loop(self.vectors) as vector, b.loop(volume(self.taps)) as tap:
                weight = self._at_filter(band, tap, vector)(windows.other)
                b.write(self.table, self._place(tap, vector), weight)
            image, (rows, columns) = self._stage_image(point, patch, band), self._positions(patch)
            results = Stage(b, self.dtype, self.width, 1, columns, self._channels(band))
            with b.loop(rows.present) as row:
                self._sum_row(image, row, results)
                for here, value in results.vectors_for(0, rows.at(point, row, TRUE), stores):
                    b.store_all(here.knowing(windows.total, value).all(stores))
        return b.finish()

    def _sum_row(self, image: Stage, row: UOp, results: Stage) -> None:
        b, down, across = self.b, self.windows.down, self.windows.across
        blocks = ceil_div(results.columns.present, self.block)
        with b.loop(self.vectors) as vector, b.loop(blocks) as block:
            totals = self._registers(block * self.block, self.block)
            with b.loop(down.taps) as line, b.loop(across.taps) as step:
                weight = b.read(self.table, self._place(line * across.taps + step, vector))
                for column, total in totals.items():
                    pixel = self._pixel(image, row, column, (line, step), vector)
                    total.set(multiply_add(pixel, weight, total.get()))
            for column, total in totals.items():
                results.write(0, column, vector, total.get())

    def sum_positions(self) -> Draft:
        """For accuracy, a row is summed first, then a patch, and then all."""
        b, windows, count = self.b, self.windows, max_volume(self.taps) * self.vectors
        sums = b.local(self.dtype, self.table.arg.size)
        with shared_loops(b, (), self.bands) as (_, band):
            with b.loop(volume(windows.images) * self.patches) as turn:
                point = Point().at(windows.images, turn.floordiv(self.patches), TRUE)
                self._sum_patch(point, turn.floormod(self.patches), band)
                with b.loop(count) as number:
                    place = number * self.width + lanes(self.width)
                    b.write(sums, place, b.read(sums, place, turn > 0) + b.read(self.table, place))
            with b.loop(self.vectors) as vector, b.loop(volume(self.taps)) as tap:
                total = b.read(sums, self._place(tap, vector))
                here = self._at_filter(band, tap, vector).knowing(windows.total, total)
                b.store_all(here.all(windows.kernel.stores))
        return b.finish()

    def _sum_patch(self, point: Point, patch: UOp, band: UOp) -> None:
        b, taps, length = self.b, max_volume(self.taps), self.windows.across.taps
        image, (rows, columns) = self._stage_image(point, patch, band), self._positions(patch)
        factors = Stage(b, self.dtype, self.width, 1, columns, self._channels(band))
        together = even_share(taps, _TOGETHER)
        with b.loop(rows.present) as row:
            factors.fill(0, rows.at(point, row, TRUE), self.windows.other)
            with b.loop(self.vectors) as vector, b.loop(math.ceil(taps / together)) as group:
                totals = self._registers(group * together, together)
                with b.loop(columns.present) as column:
                    factor = factors.read(0, column, vector)
                    for number, total in totals.items():
                        tap = number.minimum(taps - 1)
                        within = tap.floordiv(length), tap.floormod(length)
                        pixel = self._pixel(image, row, column, within, vector)
                        total.set(multiply_add(pixel, factor, total.get()))
                for tap, total in totals.items():
                    place, exists = self._place(tap, vector), tap < taps
                    earlier = b.read(self.table, place, exists & (row > 0))
                    b.write(self.table, place, earlier + total.get(), exists)


def _under(positions: Stretch, slide: Slide) -> Stretch:
    """The pixels under the windows at `positions`."""
    _, start, length, limit = positions
    return Stretch((slide.tap,), start * slide.stride, slide.span(length), slide.span(limit))
