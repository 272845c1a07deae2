"""Winograd's F(2×2, 3×3) transforms, and the blocks of tiles that they apply to.

Along one axis, two results are `transform_output(transform_input(d) * transform_filter(g))` for
four pixels d and three taps g: Aᵀ[(Bᵀd) ⊙ (Gg)]. The weight gradient uses the transposes, A and Gᵀ.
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
    ceil_div,
    lanes,
    max_volume,
    multiply_add,
    size_hint,
    tidy,
    volume,
)
from loomgrad.kernels.simd import (
    access_cycles,
    balanced_size,
    block_length,
    divide,
    divide_up,
    even_share,
    high_hint,
)
from loomgrad_cpu.kernels.staging import TileExtent, needs_transpose
from loomgrad_cpu.kernels.windows import SlidingWindows
from loomgrad_cpu.kernels.winograd.overflow import AbsMax, AbsMaxBuffer

COMPONENTS = 16  # of a transformed tile
Transform: TypeAlias = Callable[..., list[UOp]]


def transform_input(a: UOp, b: UOp, c: UOp, d: UOp) -> list[UOp]:
    return [a - c, b + c, c - b, b - d]


def transform_filter(a: UOp, b: UOp, c: UOp) -> list[UOp]:
    return [a, (a + c + b) * 0.5, (a + c - b) * 0.5, c]


def transform_output(a: UOp, b: UOp, c: UOp, d: UOp) -> list[UOp]:
    return [a + b + c, b - c - d]


def transform_output_gradient(a: UOp, b: UOp) -> list[UOp]:
    return [a, a + b, a - b, -b]


def transform_filter_gradient(a: UOp, b: UOp, c: UOp, d: UOp) -> list[UOp]:
    return [a + (b + c) * 0.5, (b - c) * 0.5, d + (b + c) * 0.5]


def transform_2d(transform: Transform, square: Sequence[UOp]) -> list[UOp]:
    """Transforms the columns and then the rows of a square that is listed row by row."""
    side = math.isqrt(len(square))
    columns = [transform(*square[column::side]) for column in range(side)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]


class WinogradBase:
    """The sizes that both Winograd kernels use. `cycles` is the estimate for the slowest thread."""

    cycles: float

    def __init__(self, kernel: Contraction, windows: SlidingWindows, target: Target) -> None:
        self.kernel, self.windows, self.target = kernel, windows, target
        self.dtype, self.batch = kernel.product.dtype, max_volume(kernel.batch)
        self.width = target.vector_bytes // self.dtype.itemsize
        self.channels, self.outputs = map(max_volume, (windows.channels, windows.out_channels))
        self.taps = windows.y.tap, windows.x.tap

    def gather_other(self, b: Builder, point: Point, first: UOp) -> UOp:
        """A vector of the other operand from output channel `first` on, clamped to the last one."""
        vector = b.private(self.dtype, self.width)
        with b.loop(self.width) as lane:
            output = (first + lane).minimum(self.outputs - 1)
            here = point.at(self.windows.out_channels, output, TRUE)
            b.write(vector, lane, here(self.windows.other).cast(self.dtype))
        return b.read(vector, lanes(self.width))


class Tiling(NamedTuple):
    """A block is `rows` × `columns` of tiles, `tiles` at most. Rows may span several images."""

    windows: SlidingWindows
    rows: Size
    columns: Size
    tiles: int

    @staticmethod
    def options(windows: SlidingWindows, most: int) -> Iterator[Tiling]:
        """The tilings of up to `most` tiles that split a row evenly, into the fewest pieces.

        At a symbolic width, a block has as many rows as fit.
        """
        one = Tiling(windows, 1, 1, 1)
        if isinstance(one.all_columns, int):
            across = balanced_size(one.all_columns, most)
            for rows in range(1, min(most // across, high_hint(one.all_rows)) + 1):
                yield Tiling(windows, rows, across, rows * across)
            return
        for tiles in sorted({max(most * eighths // 8, 1) for eighths in (2, 3, 4, 6, 8)}):
            columns = even_share(one.all_columns, tiles)
            yield Tiling(windows, divide(tiles, columns), columns, tiles)

    @property
    def height(self) -> Size:
        return self.windows.y.positions

    @property
    def length(self) -> Size:
        return self.windows.x.positions

    @property
    def all_rows(self) -> Size:
        return tidy(volume(self.windows.images) * ceil_div(self.height, 2))

    @property
    def all_columns(self) -> Size:
        return ceil_div(self.length, 2)

    @property
    def typical_tiles(self) -> int:
        return min(size_hint(self.rows * self.columns), self.tiles)

    @property
    def pieces(self) -> Size:
        return divide_up(self.all_columns, self.columns)

    @property
    def blocks(self) -> Size:
        return tidy(divide_up(self.all_rows, self.rows) * self.pieces)

    def rows_in(self, block: UOp) -> UOp:
        return block_length(self.rows, self.all_rows, block.floordiv(self.pieces) * self.rows)

    def column_extent(self, block: UOp, overlap: int) -> TileExtent:
        """The columns of pixels in a block, with a halo of `overlap`."""
        start, axis = block.floormod(self.pieces) * 2 * self.columns, self.windows.x.position
        return TileExtent((axis,), start, 2 * self.columns + overlap, self.length + overlap)

    def locate(self, point: Point, block: UOp, row: UOp) -> tuple[Point, UOp]:
        """The image that one of a block's rows is in, and its first row of pixels."""
        number, each = block.floordiv(self.pieces) * self.rows + row, ceil_div(self.height, 2)
        return point.at(self.windows.images, number.floordiv(each), TRUE), number.floormod(each) * 2

    def pixels(self, b: Builder, point: Point, block: UOp) -> Iterator[tuple[Point, UOp, UOp, UOp]]:
        """Yields in loops over a block's results: the point, its tile, and its row and column."""
        columns = self.column_extent(block, 0)
        with b.loop(self.rows_in(block)) as row:
            image, top = self.locate(point, block, row)
            with (
                b.loop(block_length(2, self.height, top)) as line,
                b.loop(columns.valid_length) as column,
            ):
                here = image.at([self.windows.y.position], top + line, TRUE)
                tile = row * self.columns + column.floordiv(2)
                yield columns.at(here, column, TRUE), tile, line, column.floormod(2)

    def cycles(self, roots: Sequence[UOp], channels: Sequence[UOp], width: int, side: int) -> float:
        """The cycles to stage and transform one vector of channels of a `side` × `side` tile."""
        x, tiles = self.windows.x.position, size_hint(self.columns)
        columns = 2 * tiles + side - 2
        each = access_cycles(roots, channels) + 2.0
        if needs_transpose(roots, x, tuple(channels), width):
            each = access_cycles(roots, [x]) + 2 * math.log2(width)
            columns += -columns % width
        return 2 * COMPONENTS + each * side * columns / tiles


class Components:
    """A matrix in local memory for each of the 16 components. Rows are `vectors` long."""

    def __init__(self, b: Builder, dtype: DType, width: int, rows: int, vectors: int) -> None:
        self.b, self.width, self.vectors, self.dtype = b, width, vectors, dtype
        # Rows or components that are a power of two apart would conflict in the cache's sets.
        self._pitch = vectors + 2 * (vectors % 16 == 0)
        self._size = (math.ceil(rows * self._pitch / 2) | 1) * 2
        self._memory = b.local(dtype, COMPONENTS * self._size * width)

    def _offset(self, component: Size, row: Size, vector: Size) -> UOp:
        number = as_index(component) * self._size + as_index(row) * self._pitch + vector
        return number * self.width

    def element(self, component: UOp, row: UOp, column: UOp) -> UOp:
        return self.b.read(self._memory, self._offset(component, row, 0) + column)

    def read(self, component: Size, row: UOp, vector: UOp, gate: UOp = TRUE) -> UOp:
        offset = self._offset(component, row, vector) + lanes(self.width)
        return self.b.read(self._memory, offset, gate)

    def write(self, component: Size, row: UOp, vector: UOp, value: UOp) -> None:
        self.b.write(self._memory, self._offset(component, row, vector) + lanes(self.width), value)

    def add(self, component: Size, row: UOp, vector: UOp, a: UOp, b: UOp) -> None:
        self.write(component, row, vector, multiply_add(a, b, self.read(component, row, vector)))

    def clear(self) -> None:
        with self.b.loop(COMPONENTS * self._size) as vector:
            self.write(0, as_index(0), vector, UOp.const(self.dtype, 0))

    def transformed(self, transform: Transform, row: UOp, vector: UOp) -> list[UOp]:
        return transform_2d(transform, [self.read(each, row, vector) for each in range(COMPONENTS)])

    def transform_tiles(
        self,
        tiling: Tiling,
        point: Point,
        block: UOp,
        operand: UOp,
        channels: TileExtent,
        absmax: AbsMax,
    ) -> None:
        """Transforms a block's tiles of `operand`, each into one row, and updates `absmax`."""
        b, windows = self.b, tiling.windows
        side, transform = (
            (4, transform_input) if operand is windows.image else (2, transform_output_gradient)
        )
        if operand is windows.image:
            point = point.at([windows.y.tap, windows.x.tap], 0, TRUE)
        stage = AbsMaxBuffer(b, absmax, side, tiling.column_extent(block, side - 2), channels)
        with b.loop(tiling.rows_in(block)) as row:
            image, top = tiling.locate(point, block, row)
            with b.loop(side) as line:
                inside = top + line < tiling.height + side - 2
                stage.fill(line, image.at([windows.y.position], top + line, inside), operand)
            with b.loop(tiling.columns) as column, b.loop(stage.vectors) as vector:
                positions = (divmod(pixel, side) for pixel in range(side * side))
                pixels = [stage.read(y, 2 * column + x, vector) for y, x in positions]
                for component, value in enumerate(transform_2d(transform, pixels)):
                    self.write(component, row * tiling.columns + column, vector, value)
