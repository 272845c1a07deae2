"""Staging: copies rows of an image to local memory in channels-last order, from any layout."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loomgrad.backend import (
    TRUE,
    Builder,
    DType,
    Point,
    Ranges,
    Size,
    UOp,
    as_index,
    ceil_div,
    lanes,
    transpose,
    upper,
)
from loomgrad.kernels.simd import access_cycles, block_length


class TileExtent(NamedTuple):
    """A tile's extent along the flattened `ranges`: `length` from `start`, clipped at `limit`."""

    ranges: Ranges
    start: UOp
    length: Size
    limit: Size

    def at(self, point: Point, offset: Size, inside: UOp | None = None) -> Point:
        position = self.start + offset
        return point.at(self.ranges, position, position < self.limit if inside is None else inside)

    @property
    def valid_length(self) -> UOp:
        return block_length(self.length, self.limit, self.start)


def needs_transpose(roots: Sequence[UOp], column_axis: UOp, channels: Ranges, width: int) -> bool:
    """Whether to vectorise `roots` along the image's rows and transpose, rather than by channel."""
    return access_cycles(roots, [column_axis]) + math.log2(width) < access_cycles(roots, channels)


class StagingBuffer:
    def __init__(
        self,
        b: Builder,
        dtype: DType,
        width: int,
        rows: Size,
        columns: TileExtent,
        channels: TileExtent,
    ) -> None:
        self.b, self.width, self.columns, self.channels = b, width, columns, channels
        self.vectors = math.ceil(upper(channels.length) / width)
        self._blocks = ceil_div(columns.length, width)
        self._row_length = upper(self._blocks) * width
        self._pitch = self.vectors | 1  # spreads a block of columns over the cache's sets
        self._memory = b.local(dtype, upper(rows) * self._row_length * self._pitch * width)

    def read(self, row: Size, column: Size, vector: UOp) -> UOp:
        return self.b.read(self._memory, self._offset(row, column, vector))

    def write(self, row: Size, column: Size, vector: UOp, value: UOp) -> None:
        self.b.write(self._memory, self._offset(row, column, vector), value)

    def _offset(self, row: Size, column: Size, vector: UOp) -> UOp:
        pixel = as_index(row) * self._row_length + column
        return (pixel * self._pitch + vector) * self.width + lanes(self.width)

    def _needs_transpose(self, roots: Sequence[UOp]) -> bool:
        return needs_transpose(roots, self.columns.ranges[0], self.channels.ranges, self.width)

    def fill(self, row: Size, point: Point, image: UOp) -> None:
        """Stages one row of `image`, with zeros past its ends."""
        b, width = self.b, self.width

        def value(column: Size, channel: Size) -> UOp:
            here = self.channels.at(self.columns.at(point, column), channel)
            return here.inside.where(here(image), 0).cast(self._memory.dtype)

        if not self._needs_transpose([image]):
            with b.loop(self.columns.length) as column, b.loop(self.vectors) as vector:
                self.write(row, column, vector, value(column, vector * width + lanes(width)))
            return
        tile = b.private(self._memory.dtype, width * width)
        with b.loop(self.vectors) as vector, b.loop(self._blocks) as block:
            with b.loop(width) as lane:
                line = value(block * width + lanes(width), vector * width + lane)
                b.write(tile, lane * width + lanes(width), line)
            lines = [b.read(tile, lane * width + lanes(width)) for lane in range(width)]
            for at, pixel in enumerate(transpose(lines, width)):
                self.write(row, block * width + at, vector, pixel)

    def vectors_for(
        self, row: Size, point: Point, stores: Sequence[UOp]
    ) -> Iterator[tuple[Point, UOp]]:
        """Yields each vector's point and value, in loops over a row ordered to suit `stores`."""
        b, width, columns, channels = self.b, self.width, self.columns, self.channels
        if not self._needs_transpose(stores):
            with b.loop(columns.valid_length) as column, b.loop(self.vectors) as vector:
                here = channels.at(columns.at(point, column, TRUE), vector * width + lanes(width))
                yield here, self.read(row, column, vector)
            return
        tile = b.private(self._memory.dtype, width * width)
        with b.loop(self.vectors) as vector, b.loop(self._blocks) as block:
            pixels = [self.read(row, block * width + column, vector) for column in range(width)]
            for at, line in enumerate(transpose(pixels, width)):
                b.write(tile, at * width + lanes(width), line)
            with b.loop((channels.valid_length - vector * width).minimum(width)) as lane:
                column = block * width + lanes(width)
                here = columns.at(point, column, column < columns.valid_length)
                here = channels.at(here, vector * width + lane, TRUE)
                yield here, b.read(tile, lane * width + lanes(width))
