"""A few rows of an image in local memory with their channels last, however they are stored."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loomgrad.backend import TRUE, Builder, DType, Point, Ranges, Size, UOp, as_index, lanes
from loomgrad_cpu.kernels.simd import access_cycles, transpose, up_to


class Stretch(NamedTuple):
    """Part of `ranges`, taken as one axis: `length` from `start`, but nothing from `limit` on."""

    ranges: Ranges
    start: UOp
    length: int
    limit: int

    def at(self, point: Point, offset: Size, inside: UOp | None = None) -> Point:
        position = self.start + offset
        return point.at(self.ranges, position, position < self.limit if inside is None else inside)

    @property
    def present(self) -> UOp:
        return up_to(self.length, self.limit, self.start)


def is_turned(roots: Sequence[UOp], across: UOp, channels: Ranges, width: int) -> bool:
    """Whether to access `roots` along their rows, and transpose that in registers."""
    return access_cycles(roots, [across]) + math.log2(width) < access_cycles(roots, channels)


class Stage:
    def __init__(
        self, b: Builder, dtype: DType, width: int, rows: int, columns: Stretch, channels: Stretch
    ) -> None:
        self.b, self.width, self.columns, self.channels = b, width, columns, channels
        self.vectors = math.ceil(channels.length / width)
        self._blocks = math.ceil(columns.length / width)
        self._pitch = self.vectors | 1  # spreads a block of columns over the cache's sets
        self._memory = b.local(dtype, rows * self._blocks * width * self._pitch * width)

    def read(self, row: Size, column: Size, vector: UOp) -> UOp:
        return self.b.read(self._memory, self._place(row, column, vector))

    def write(self, row: Size, column: Size, vector: UOp, value: UOp) -> None:
        self.b.write(self._memory, self._place(row, column, vector), value)

    def _place(self, row: Size, column: Size, vector: UOp) -> UOp:
        pixel = as_index(row) * self._blocks * self.width + column
        return (pixel * self._pitch + vector) * self.width + lanes(self.width)

    def _is_turned(self, roots: Sequence[UOp]) -> bool:
        return is_turned(roots, self.columns.ranges[0], self.channels.ranges, self.width)

    def fill(self, row: Size, point: Point, image: UOp) -> None:
        """Computes a row of `image`, with zeros past its ends."""
        b, width = self.b, self.width

        def value(column: Size, channel: Size) -> UOp:
            here = self.channels.at(self.columns.at(point, column), channel)
            return here.inside.where(here(image), 0).cast(self._memory.dtype)

        if not self._is_turned([image]):
            with b.loop(self.columns.length) as column, b.loop(self.vectors) as vector:
                self.write(row, column, vector, value(column, vector * width + lanes(width)))
            return
        square = b.private(self._memory.dtype, width * width)
        with b.loop(self.vectors) as vector, b.loop(self._blocks) as block:
            with b.loop(width) as lane:
                line = value(block * width + lanes(width), vector * width + lane)
                b.write(square, lane * width + lanes(width), line)
            lines = [b.read(square, lane * width + lanes(width)) for lane in range(width)]
            for at, pixel in enumerate(transpose(lines, width)):
                self.write(row, block * width + at, vector, pixel)

    def vectors_for(
        self, row: Size, point: Point, stores: Sequence[UOp]
    ) -> Iterator[tuple[Point, UOp]]:
        """Yields once, in loops over a row as suits `stores`: a vector's point, and its values."""
        b, width, columns, channels = self.b, self.width, self.columns, self.channels
        if not self._is_turned(stores):
            with b.loop(columns.present) as column, b.loop(self.vectors) as vector:
                here = channels.at(columns.at(point, column, TRUE), vector * width + lanes(width))
                yield here, self.read(row, column, vector)
            return
        square = b.private(self._memory.dtype, width * width)
        with b.loop(self.vectors) as vector, b.loop(self._blocks) as block:
            pixels = [self.read(row, block * width + column, vector) for column in range(width)]
            for at, line in enumerate(transpose(pixels, width)):
                b.write(square, at * width + lanes(width), line)
            with b.loop((channels.present - vector * width).minimum(width)) as lane:
                column = block * width + lanes(width)
                here = columns.at(point, column, column < columns.present)
                here = channels.at(here, vector * width + lane, TRUE)
                yield here, b.read(square, lane * width + lanes(width))
