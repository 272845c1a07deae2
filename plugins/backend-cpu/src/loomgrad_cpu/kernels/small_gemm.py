"""Small GEMM without packing, for flash decoding: a few local rows times a matrix read in place."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loomgrad.backend import (
    TRUE,
    Builder,
    Ops,
    Point,
    Ranges,
    Size,
    Target,
    UOp,
    accesses_in,
    as_index,
    ceil_div,
    dtypes,
    lanes,
    load,
    max_volume,
    stride_of,
    upper,
    volume,
)
from loomgrad.kernels.simd import CACHE_LINE, access_cycles, balanced_size, block_length, prefetch
from loomgrad_cpu.kernels.microkernel import Microkernel, horizontal_sums

_F32 = dtypes.float32
RUNS = 4  # in a block
_MAX_COLUMNS = 8


@dataclass(frozen=True)
class Interval:
    """`length` consecutive points of `ranges`, from `start`."""

    ranges: Ranges
    start: Size
    length: Size

    @staticmethod
    def over(*ranges: UOp) -> Interval:
        return Interval(ranges, 0, volume(ranges))

    def position(self, offset: UOp) -> UOp:
        return offset + self.start

    def at(self, point: Point, offset: UOp) -> Point:
        """The point at `offset`. A vector is masked past the end; a scalar must be within it."""
        inside = offset < self.length if offset.shape else TRUE
        return point.at(self.ranges, self.position(offset), inside)

    def clamped(self, point: Point, offset: UOp) -> Point:
        return self.at(point, offset.minimum(as_index(self.length) - 1))


@dataclass(frozen=True)
class StridedBlock(Interval):
    """A block of `RUNS` contiguous runs, `spacing` apart: several streams read memory fastest."""

    run: int
    spacing: UOp

    @staticmethod
    def of(lines: Interval, number: UOp, size: int, interleaves: bool) -> StridedBlock:
        """Block `number` of `lines`. Its runs continue the previous block's. The last are dense.

        An odd number of blocks are interleaved, since a spacing that is a power of two causes bank
        conflicts.
        """
        length, run = as_index(lines.length), size // RUNS
        interleaved = (length - size).floordiv(2 * size) * 2 + 1 if interleaves else as_index(0)
        start = (number < interleaved).where(number * run, number * size) + lines.start
        spacing = (number < interleaved).where(interleaved * run, run)
        count = block_length(size, length, number * size)
        return StridedBlock(lines.ranges, start, count, run, spacing)

    def position(self, offset: UOp) -> UOp:
        return offset // self.run * self.spacing + offset % self.run + self.start


class Prefetcher(NamedTuple):
    """Software prefetch of one of `shares` of a block of `operand`, whose rows run `along`."""

    operand: UOp
    block: StridedBlock
    along: Ranges
    share: UOp
    shares: int

    def prefetch(self, b: Builder, point: Point, loops: Sequence[tuple[UOp, Size]]) -> None:
        """Spreads the prefetches over the iterations of `loops`, which are (counter, count) pairs.

        The innermost loop advances evenly through as many runs as its count allows.
        """
        block, size = self.block, self.block.run * RUNS
        *outer, (step, steps) = ((at, max(upper(count), 1)) for at, count in loops)
        iteration, iterations, length = self.share, self.shares, max_volume(self.along)
        for at, count in outer:
            iteration, iterations = iteration * count + at, iterations * count
        for access in accesses_in([self.operand]):
            memory, offset = access.src[:2]
            by_line, transposed = (stride_of(access, at) == 1 for at in (self.along, block.ranges))
            is_gather = any(each.op is Ops.LOAD for each in offset.toposort())
            if is_gather or not (by_line or transposed):
                continue
            line = CACHE_LINE // memory.dtype.itemsize
            lines = math.ceil(size * length / (line * iterations * steps))
            runs = min(1 << (lines - 1).bit_length(), RUNS)
            groups = RUNS // runs
            advance = min(math.ceil(block.run * length * groups / (iterations * steps)), 2 * line)
            for run, skip in itertools.product(range(runs), range(0, advance, line)):
                first = (iteration % groups * runs + run) * block.run
                within = (iteration // groups * steps + step) * advance + skip
                if by_line:
                    row, column = block.position(first) + within // length, within % length
                else:
                    within += first * length
                    row, column = block.position(within % size), within // size
                here = point.at(block.ranges, row, TRUE).at(self.along, column, TRUE)
                prefetch(b, load(memory, here(offset)))


class LocalRows:
    """Local memory with `length` values for each row."""

    def __init__(self, b: Builder, rows: int, length: int) -> None:
        self.b, self.length = b, length
        self.memory, self.first = b.local(_F32, rows * length), as_index(0)

    def below(self, top: UOp) -> LocalRows:
        """The same memory, with rows counted from `top`."""
        lower = copy.copy(self)
        lower.first = self.first + top
        return lower

    def read(self, row: Size, offset: Size) -> UOp:
        return self.b.read(self.memory, (self.first + row) * self.length + offset)

    def write(self, row: Size, offset: Size, value: UOp) -> None:
        self.b.write(self.memory, (self.first + row) * self.length + offset, value)

    def add(self, row: Size, offset: Size, value: UOp) -> None:
        self.write(row, offset, self.read(row, offset) + value)


def vectors_in(b: Builder, length: Size, width: int) -> Iterator[UOp]:
    """Yields each vector's offsets inside a loop. The last vector may pass the end."""
    with b.loop(ceil_div(length, width)) as step:
        yield step * width + lanes(width)


def or_zero(point: Point, operand: UOp) -> UOp:
    return point.inside.where(point(operand).cast(_F32), 0)


class SmallGemm:
    """A register tile of `rows` rows, vectorised along n or k, whichever is cheaper to read."""

    def __init__(self, b: Builder, rows: int, target: Target) -> None:
        self.b, self.rows, self.width = b, rows, target.vector_bytes // _F32.itemsize
        fitting = (target.vector_registers - 1) // rows - 1
        self.columns = min(1 << fitting.bit_length() - 1, self.width, _MAX_COLUMNS)

    def padded_length(self, length: int) -> int:
        """`length` rounded up to whole register tiles."""
        vectors = math.ceil(length / self.width)
        count = balanced_size(vectors, self.columns)
        return math.ceil(vectors / count) * count * self.width

    def multiply(
        self,
        point: Point,
        left: LocalRows,
        right: UOp,
        summed: Interval,
        kept: Interval,
        put: Callable[[Size, UOp, UOp], None],
        prefetcher: Prefetcher,
    ) -> None:
        """Computes `left @ right`, and calls `put(row, offsets, vector)` for each result vector."""
        b, width = self.b, self.width
        across = access_cycles([right], kept.ranges[-1:]) <= access_cycles([right], summed.ranges)
        vectors = ceil_div(kept.length, width)
        count = balanced_size(max(upper(vectors), 1), self.columns) if across else self.columns
        tiles = ceil_div(kept.length, count * width if across else count)

        def tile(number: UOp, columns: list[Point]) -> list[tuple[tuple[int, int], UOp]]:
            totals = Microkernel(b, _F32, width, count, self.rows)
            size = prefetcher.block.run
            runs = ceil_div(summed.length, size) if across else 1
            with b.loop(runs) as run:
                steps = ceil_div(summed.length, width)
                steps = block_length(size, summed.length, run * size) if across else steps
                with b.loop(steps) as step:
                    prefetcher.prefetch(b, point, [(number, tiles), (run, runs), (step, steps)])
                    offset = run * size + step if across else step * width + lanes(width)
                    factors = [or_zero(summed.at(each, offset), right) for each in columns]
                    totals.add(factors.__getitem__, lambda row: left.read(row, offset))
            return totals.items()

        if across:
            with b.loop(tiles) as number:
                offsets = [(number * count + at) * width + lanes(width) for at in range(count)]
                for (column, row), total in tile(number, [kept.at(point, at) for at in offsets]):
                    put(row, offsets[column], total)
            return
        lines = LocalRows(b, self.rows, width * width)
        with b.loop(vectors) as vector:
            with b.loop(width // count) as part:
                number = vector * (width // count) + part
                columns = [kept.clamped(point, number * count + at) for at in range(count)]
                for (column, row), total in tile(number, columns):
                    lines.write(row, (part * count + column) * width + lanes(width), total)
            with b.loop(self.rows) as line:
                totals = [lines.read(line, at * width + lanes(width)) for at in range(width)]
                put(line, vector * width + lanes(width), horizontal_sums(totals))
