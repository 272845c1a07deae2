"""The transforms, and blocks of transformed tiles.

Along one axis, two results are `unmix(mix_image(d) * mix_filter(g))` for four pixels d and three
taps g. A filter's gradient is the same sum, differentiated: each transform's transpose.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from loomgrad.backend import (
    TRUE,
    Builder,
    Contraction,
    DType,
    Point,
    Size,
    Target,
    UOp,
    as_index,
    lanes,
    max_volume,
    multiply_add,
)
from loomgrad_cpu.kernels.simd import access_cycles, even_share, up_to
from loomgrad_cpu.kernels.staging import Stretch, is_turned
from loomgrad_cpu.kernels.windows import Windows
from loomgrad_cpu.kernels.winograd.overflow import Peak, WatchedStage

TERMS = 16  # of a transformed tile
Transform: TypeAlias = Callable[..., list[UOp]]


def mix_image(a: UOp, b: UOp, c: UOp, d: UOp) -> list[UOp]:
    return [a - c, b + c, c - b, b - d]


def mix_filter(a: UOp, b: UOp, c: UOp) -> list[UOp]:
    return [a, (a + c + b) * 0.5, (a + c - b) * 0.5, c]


def unmix(a: UOp, b: UOp, c: UOp, d: UOp) -> list[UOp]:
    return [a + b + c, b - c - d]


def mix_results(a: UOp, b: UOp) -> list[UOp]:
    return [a, a + b, a - b, -b]


def unmix_filter(a: UOp, b: UOp, c: UOp, d: UOp) -> list[UOp]:
    return [a + (b + c) * 0.5, (b - c) * 0.5, d + (b + c) * 0.5]


def both_ways(transform: Transform, square: Sequence[UOp]) -> list[UOp]:
    """Transforms the columns and then the rows of a square that is listed row by row."""
    side = math.isqrt(len(square))
    columns = [transform(*square[column::side]) for column in range(side)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]


class Template:
    """The sizes that both templates go by. `cycles` is the estimate for the slowest thread."""

    cycles: float

    def __init__(self, kernel: Contraction, windows: Windows, target: Target) -> None:
        self.kernel, self.windows, self.target = kernel, windows, target
        self.dtype, self.batch = kernel.product.dtype, max_volume(kernel.batch)
        self.width = target.vector_bytes // self.dtype.itemsize
        self.channels, self.outputs = max_volume(windows.channels), max_volume(windows.outputs)
        self.taps = windows.down.tap, windows.across.tap

    def gather_other(self, b: Builder, point: Point, first: UOp) -> UOp:
        """A vector of the other operand, from output `first` on. It stops at the last output."""
        vector = b.private(self.dtype, self.width)
        with b.loop(self.width) as lane:
            here = point.at(self.windows.outputs, (first + lane).minimum(self.outputs - 1), TRUE)
            b.write(vector, lane, here(self.windows.other).cast(self.dtype))
        return b.read(vector, lanes(self.width))


class Tiling(NamedTuple):
    """A block has `rows` of tiles, which run on from image to image, and `columns` of them."""

    windows: Windows
    rows: int
    columns: int

    @staticmethod
    def options(windows: Windows, most: int) -> Iterator[Tiling]:
        """Those with up to `most` tiles that cut a row evenly, and no more often than they must."""
        one = Tiling(windows, 1, 1)
        columns = even_share(one.all_columns, most)
        for rows in range(1, min(most // columns, one.all_rows) + 1):
            yield Tiling(windows, rows, columns)

    @property
    def height(self) -> int:
        return max_volume([self.windows.down.position])

    @property
    def length(self) -> int:
        return max_volume([self.windows.across.position])

    @property
    def all_rows(self) -> int:
        return max_volume(self.windows.images) * math.ceil(self.height / 2)

    @property
    def all_columns(self) -> int:
        return math.ceil(self.length / 2)

    @property
    def tiles(self) -> int:
        return self.rows * self.columns

    @property
    def pieces(self) -> int:
        return math.ceil(self.all_columns / self.columns)

    @property
    def blocks(self) -> int:
        return math.ceil(self.all_rows / self.rows) * self.pieces

    def rows_in(self, block: UOp) -> UOp:
        return up_to(self.rows, self.all_rows, block.floordiv(self.pieces) * self.rows)

    def stretch(self, block: UOp, overlap: int) -> Stretch:
        """The pixels along a block's rows."""
        start, axis = block.floormod(self.pieces) * 2 * self.columns, self.windows.across.position
        return Stretch((axis,), start, 2 * self.columns + overlap, self.length + overlap)

    def locate(self, point: Point, block: UOp, row: UOp) -> tuple[Point, UOp]:
        """The image that one of a block's rows is in, and its first row of pixels."""
        number, each = block.floordiv(self.pieces) * self.rows + row, math.ceil(self.height / 2)
        return point.at(self.windows.images, number.floordiv(each), TRUE), number.floormod(each) * 2

    def pixels(self, b: Builder, point: Point, block: UOp) -> Iterator[tuple[Point, UOp, UOp, UOp]]:
        """Yields once, in loops over a block's results: a point, its tile, and its place there."""
        columns = self.stretch(block, 0)
        with b.loop(self.rows_in(block)) as row:
            image, top = self.locate(point, block, row)
            with b.loop(up_to(2, self.height, top)) as line, b.loop(columns.present) as column:
                here = image.at([self.windows.down.position], top + line, TRUE)
                tile = row * self.columns + column.floordiv(2)
                yield columns.at(here, column, TRUE), tile, line, column.floormod(2)

    def cycles(self, roots: Sequence[UOp], channels: Sequence[UOp], width: int, side: int) -> float:
        """What it takes to move and transform a vector of a tile that has `side` rows of pixels."""
        across, columns = self.windows.across.position, 2 * self.columns + side - 2
        each = access_cycles(roots, channels) + 2.0
        if is_turned(roots, across, tuple(channels), width):
            each = access_cycles(roots, [across]) + 2 * math.log2(width)
            columns += -columns % width
        return 2 * TERMS + each * side * columns / self.columns


class Terms:
    """For each of the 16 terms, a matrix in local memory whose rows are `vectors` long."""

    def __init__(self, b: Builder, dtype: DType, width: int, rows: int, vectors: int) -> None:
        self.b, self.width, self.vectors, self.dtype = b, width, vectors, dtype
        # Neither the rows nor the terms may lie a power of two apart, in one set of the cache.
        self._pitch = vectors + 2 * (vectors % 16 == 0)
        self._size = (math.ceil(rows * self._pitch / 2) | 1) * 2
        self._memory = b.local(dtype, TERMS * self._size * width)

    def _place(self, term: Size, row: Size, vector: Size) -> UOp:
        return (as_index(term) * self._size + as_index(row) * self._pitch + vector) * self.width

    def element(self, term: UOp, row: UOp, column: UOp) -> UOp:
        return self.b.read(self._memory, self._place(term, row, 0) + column)

    def read(self, term: Size, row: UOp, vector: UOp, gate: UOp = TRUE) -> UOp:
        return self.b.read(self._memory, self._place(term, row, vector) + lanes(self.width), gate)

    def write(self, term: Size, row: UOp, vector: UOp, value: UOp) -> None:
        self.b.write(self._memory, self._place(term, row, vector) + lanes(self.width), value)

    def add(self, term: Size, row: UOp, vector: UOp, a: UOp, b: UOp) -> None:
        self.write(term, row, vector, multiply_add(a, b, self.read(term, row, vector)))

    def clear(self) -> None:
        with self.b.loop(TERMS * self._size) as vector:
            self.write(0, as_index(0), vector, UOp.const(self.dtype, 0))

    def transformed(self, transform: Transform, row: UOp, vector: UOp) -> list[UOp]:
        return both_ways(transform, [self.read(term, row, vector) for term in range(TERMS)])

    def take_tiles(
        self, tiling: Tiling, point: Point, block: UOp, operand: UOp, channels: Stretch, peak: Peak
    ) -> None:
        """Fills a row with each of the block's tiles of `operand`, which `peak` sees too."""
        b, windows = self.b, tiling.windows
        side, transform = (4, mix_image) if operand is windows.image else (2, mix_results)
        if operand is windows.image:
            point = point.at([windows.down.tap, windows.across.tap], 0, TRUE)
        stage = WatchedStage(b, peak, side, tiling.stretch(block, side - 2), channels)
        with b.loop(tiling.rows_in(block)) as row:
            image, top = tiling.locate(point, block, row)
            with b.loop(side) as line:
                inside = top + line < tiling.height + side - 2
                stage.fill(line, image.at([windows.down.position], top + line, inside), operand)
            with b.loop(tiling.columns) as column, b.loop(stage.vectors) as vector:
                places = (divmod(pixel, side) for pixel in range(side * side))
                pixels = [stage.read(down, 2 * column + right, vector) for down, right in places]
                for term, value in enumerate(both_ways(transform, pixels)):
                    self.write(term, row * tiling.columns + column, vector, value)
