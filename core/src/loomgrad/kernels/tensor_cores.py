"""Tile MMA (matrix multiply-accumulate) from LOCAL memory: on tensor cores, or SIMT.

A MatrixUnit describes a tensor core instruction of any vendor: mma.sync, WMMA, MFMA or a simdgroup
matrix.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from loomgrad.codegen.builder import Builder, lanes, multiply_add
from loomgrad.codegen.fragments import row_runs, transposed
from loomgrad.dtype import DType
from loomgrad.kernels.workgroups import default_threads
from loomgrad.plugin.target import Fragment, MatrixUnit, Target
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops

PADDING_BYTES = 16  # added to each line of a tile, to avoid bank conflicts
_UNROLLED = 16  # steps along k; with more, compilers hold too many reads in registers

# Reads an operand's tile at (row of A or column of B, k). Either index may be a vector.
TileReader: TypeAlias = Callable[[UOp, UOp], UOp]


class Tile(NamedTuple):
    m: int
    n: int
    k: int


class AccumulatorSlice(NamedTuple):
    """`width` accumulators from `column` on, in one row of the tile, and their register offset."""

    row: UOp
    column: UOp
    width: int
    value: UOp
    place: UOp


def simt_threads(side: int, target: Target) -> int:
    """How many threads a SimtMMA has, for a tile whose shorter side is `side`."""
    return min(1 << (default_threads(target).bit_length() - 1) // 2, side // 2) ** 2


class SimtMMA:
    """Register tiling with plain FMAs. Threads form a square, and their patches interleave."""

    def __init__(self, b: Builder, tile: Tile, dtype: DType) -> None:
        self.b, self.tile, self.dtype = b, tile, dtype
        self.side = side = 1 << (b.threads.bit_length() - 1) // 2
        self.rows, self.columns = tile.m // side, tile.n // side
        self.accumulators = b.private(dtype, self.rows * self.columns)
        with b.loop(self.rows, unroll=True) as row:
            place = row * self.columns + lanes(self.columns)
            b.write(self.accumulators, place, UOp.const(dtype, 0))

    def _start(self, patch: UOp, owner: UOp, count: int) -> UOp:
        return (patch * self.side + owner) * min(count, 4)

    def multiply(self, read_a: TileReader, read_b: TileReader) -> None:
        b = self.b
        run = min(self.tile.k, _UNROLLED)
        with b.loop(self.tile.k // run) as step, b.loop(run, unroll=True) as within:
            k = step * run + within
            column = self._load(read_a, k, b.thread // self.side, self.rows)
            loaded = self._load(read_b, k, b.thread % self.side, self.columns)
            line = b.read(loaded, lanes(self.columns))
            with b.loop(self.rows, unroll=True) as row:
                place = row * self.columns + lanes(self.columns)
                factor, total = b.read(column, row), b.read(self.accumulators, place)
                b.write(self.accumulators, place, multiply_add(factor, line, total))

    def _load(self, read: TileReader, k: UOp, owner: UOp, count: int) -> UOp:
        values, width = self.b.private(self.dtype, count), min(count, 4)
        with self.b.loop(count // width, unroll=True) as patch:
            vector = read(self._start(patch, owner, count) + lanes(width), k)
            self.b.write(values, patch * width + lanes(width), vector)
        return values

    def slices(self) -> Iterator[AccumulatorSlice]:
        b, height, width = self.b, min(self.rows, 4), min(self.columns, 4)
        with (
            b.loop(self.rows, unroll=True) as row,
            b.loop(self.columns // width, unroll=True) as patch,
        ):
            place = row * self.columns + patch * width + lanes(width)
            yield AccumulatorSlice(
                self._start(row // height, b.thread // self.side, self.rows) + row % height,
                self._start(patch, b.thread % self.side, self.columns),
                width,
                b.read(self.accumulators, place),
                place,
            )


class TensorCoreMMA:
    """Subgroups (warps) form a grid, `subgroups_n` wide. Each has a warp tile of whole MMAs."""

    def __init__(self, b: Builder, tile: Tile, unit: MatrixUnit, subgroups_n: int) -> None:
        self.b, self.tile, self.unit = b, tile, unit
        size = len(unit.c_layout)
        self.lane, subgroup = b.thread % size, b.thread // size
        self.rows, self.columns = (
            tile.m // (b.threads // size // subgroups_n) // unit.m,
            tile.n // subgroups_n // unit.n,
        )
        self.top, self.left = (
            subgroup // subgroups_n * self.rows * unit.m,
            subgroup % subgroups_n * self.columns * unit.n,
        )
        self.fragment_size = count = len(unit.c_layout[0])
        self.accumulators = b.private(unit.accumulator, self.rows * self.columns * count)
        with b.loop(self.rows * self.columns, unroll=True) as number:
            place = number * count + lanes(count)
            b.write(self.accumulators, place, UOp.const(unit.accumulator, 0))

    def multiply(self, read_a: TileReader, read_b: TileReader) -> None:
        b, unit, count = self.b, self.unit, self.fragment_size
        b_layout = transposed(unit.b_layout)
        with b.loop(self.tile.k // unit.k, unroll=True) as step:
            a = self._load(read_a, unit.a_layout, self.top, self.rows, unit.m, step * unit.k)
            others = self._load(read_b, b_layout, self.left, self.columns, unit.n, step * unit.k)
            with b.loop(self.rows, unroll=True) as row, b.loop(self.columns, unroll=True) as column:
                place = (row * self.columns + column) * count + lanes(count)
                operands = a(row), others(column), b.read(self.accumulators, place)
                total = b.effect(Ops.MMA, unit.accumulator, *operands, arg=unit)
                b.write(self.accumulators, place, total)

    def _load(
        self, read: TileReader, layout: Fragment, first: UOp, count: int, pitch: int, k: UOp
    ) -> Callable[[UOp], UOp]:
        """Loads this thread's part of `count` fragments, and returns a function that reads one."""
        b, fragment_size = self.b, len(layout[0])
        fragments = b.private(self.unit.operand, count * fragment_size)
        with b.loop(count, unroll=True) as number:
            for element, row, column, width in row_runs(self.unit, layout, self.lane):
                value = read(first + number * pitch + row, k + column + lanes(width))
                b.write(fragments, number * fragment_size + element + lanes(width), value)
        return lambda number: b.read(fragments, number * fragment_size + lanes(fragment_size))

    def slices(self) -> Iterator[AccumulatorSlice]:
        b, unit = self.b, self.unit
        with b.loop(self.rows, unroll=True) as row, b.loop(self.columns, unroll=True) as column:
            for element, down, right, width in row_runs(unit, unit.c_layout, self.lane):
                place = (row * self.columns + column) * self.fragment_size + element + lanes(width)
                top, left = self.top + row * unit.m + down, self.left + column * unit.n + right
                yield AccumulatorSlice(top, left, width, b.read(self.accumulators, place), place)


TileMMA: TypeAlias = SimtMMA | TensorCoreMMA
