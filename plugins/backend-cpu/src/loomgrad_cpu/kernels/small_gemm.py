"""A few rows in local memory times a matrix that is read where it lies, a block at a time."""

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
from loomgrad_cpu.kernels.simd import (
    CACHE_LINE,
    RegisterTile,
    access_cycles,
    even_share,
    prefetch,
    sum_each,
    up_to,
)

_F32 = dtypes.float32
RUNS = 4  # in a block
_MOST_COLUMNS = 8


@dataclass(frozen=True)
class Interval:
    """`length` points of `ranges`, from `start`."""

    ranges: Ranges
    start: Size
    length: Size

    @staticmethod
    def over(*ranges: UOp) -> Interval:
        return Interval(ranges, 0, volume(ranges))

    def position(self, offset: UOp) -> UOp:
        return offset + self.start

    def at(self, point: Point, offset: UOp) -> Point:
        """A vector of offsets may pass the end. A single one may not."""
        inside = offset < self.length if offset.shape else TRUE
        return point.at(self.ranges, self.position(offset), inside)

    def clamped(self, point: Point, offset: UOp) -> Point:
        return self.at(point, offset.minimum(as_index(self.length) - 1))


@dataclass(frozen=True)
class Spread(Interval):
    """Runs that lie far `apart`, since memory is fastest when it is read in several places."""

    run: int
    apart: UOp

    @staticmethod
    def of(lines: Interval, number: UOp, size: int, spreads: bool) -> Spread:
        """Each block continues the runs of the one before, but for the last, which are unbroken.

        An odd number are spread: runs that are a power of two apart compete for one bank.
        """
        length, run = as_index(lines.length), size // RUNS
        spread = (length - size).floordiv(2 * size) * 2 + 1 if spreads else as_index(0)
        start = (number < spread).where(number * run, number * size) + lines.start
        apart = (number < spread).where(spread * run, run)
        return Spread(lines.ranges, start, up_to(size, length, number * size), run, apart)

    def position(self, offset: UOp) -> UOp:
        return offset // self.run * self.apart + offset % self.run + self.start


class Upcoming(NamedTuple):
    """`operand` at a block of lines that each go `along`. One share of it is prefetched."""

    operand: UOp
    block: Spread
    along: Ranges
    share: UOp
    shares: int

    def prefetch(self, b: Builder, point: Point, loops: Sequence[tuple[UOp, Size]]) -> None:
        """Asks for a little at each step of `loops`, which are counters and their counts.

        The innermost one moves evenly through as many runs as it has time for.
        """
        block, size = self.block, self.block.run * RUNS
        *outer, (step, steps) = ((at, max(upper(count), 1)) for at, count in loops)
        turn, turns, length = self.share, self.shares, max_volume(self.along)
        for at, count in outer:
            turn, turns = turn * count + at, turns * count
        for access in accesses_in([self.operand]):
            memory, offset = access.src[:2]
            by_line, turned = (stride_of(access, at) == 1 for at in (self.along, block.ranges))
            if not (by_line or turned) or any(each.op is Ops.LOAD for each in offset.toposort()):
                continue
            line = CACHE_LINE // memory.dtype.itemsize
            lines = math.ceil(size * length / (line * turns * steps))
            runs = min(1 << (lines - 1).bit_length(), RUNS)
            groups = RUNS // runs
            advance = min(math.ceil(block.run * length * groups / (turns * steps)), 2 * line)
            for run, skip in itertools.product(range(runs), range(0, advance, line)):
                first = (turn % groups * runs + run) * block.run
                within = (turn // groups * steps + step) * advance + skip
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
    """Yields inside a loop, the offsets of each vector. The last may pass the end."""
    with b.loop(ceil_div(length, width)) as step:
        yield step * width + lanes(width)


def or_zero(point: Point, operand: UOp) -> UOp:
    return point.inside.where(point(operand).cast(_F32), 0)


class Multiplier:
    """Has a register tile of `rows`. The lanes lie along whichever axis is cheaper to read."""

    def __init__(self, b: Builder, rows: int, target: Target) -> None:
        self.b, self.rows, self.width = b, rows, target.vector_bytes // _F32.itemsize
        fitting = (target.vector_registers - 1) // rows - 1
        self.columns = min(1 << fitting.bit_length() - 1, self.width, _MOST_COLUMNS)

    def room_for(self, length: int) -> int:
        """The length of a row that whole tiles can be written to."""
        vectors = math.ceil(length / self.width)
        count = even_share(vectors, self.columns)
        return math.ceil(vectors / count) * count * self.width

    def multiply(
        self,
        point: Point,
        left: LocalRows,
        right: UOp,
        summed: Interval,
        kept: Interval,
        put: Callable[[Size, UOp, UOp], None],
        upcoming: Upcoming,
    ) -> None:
        """Gives `put` each vector of the product, by row and offset, and prefetches `upcoming`."""
        b, width = self.b, self.width
        across = access_cycles([right], kept.ranges[-1:]) <= access_cycles([right], summed.ranges)
        vectors = ceil_div(kept.length, width)
        count = even_share(max(upper(vectors), 1), self.columns) if across else self.columns
        tiles = ceil_div(kept.length, count * width if across else count)

        def tile(number: UOp, columns: list[Point]) -> list[tuple[tuple[int, int], UOp]]:
            totals = RegisterTile(b, _F32, width, count, self.rows)
            size = upcoming.block.run
            runs = ceil_div(summed.length, size) if across else 1
            with b.loop(runs) as run:
                steps = ceil_div(summed.length, width)
                steps = up_to(size, summed.length, run * size) if across else steps
                with b.loop(steps) as step:
                    upcoming.prefetch(b, point, [(number, tiles), (run, runs), (step, steps)])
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
                put(line, vector * width + lanes(width), sum_each(totals))
