"""`Team`: loops over a matrix that mean the same for a workgroup, or for one thread's vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeAlias

from loomgrad.codegen.builder import (
    Accumulator,
    Builder,
    lanes,
    multiply_add,
    reduce_lanes,
    scratch,
)
from loomgrad.codegen.claims import NamedKernel
from loomgrad.codegen.lowering import aligned_bytes
from loomgrad.dtype import DType
from loomgrad.kernels.workgroups import LocalPool, new_accumulator, reduce_threads
from loomgrad.plugin.target import Target
from loomgrad.uop.args import Size
from loomgrad.uop.graph import ZERO, UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import unravel
from loomgrad.uop.shapes import ceil_div, next_power_of_two, product, upper

Element: TypeAlias = Callable[[UOp, UOp], UOp]
"""Gives the element at a row and at some columns."""

_FEWEST_THREADS = 32
_CACHE_LINE = 64
_LONGEST_WALK = 4096  # elements for a GPU's thread in a step; past it, launches for each step win


@dataclass(frozen=True)
class Matrix:
    """Working memory. Its sizes are padded, and an index of one entry is in its first row."""

    b: Builder
    memory: UOp
    start: UOp
    rows: int
    columns: int
    strides: tuple[int, int]

    def _offset(self, index: Size | tuple[Size, Size]) -> UOp:
        row, column = index if isinstance(index, tuple) else (0, index)
        return self.start + row * self.strides[0] + column * self.strides[1]

    def __getitem__(self, index: Size | tuple[Size, Size]) -> UOp:
        return self.b.read(self.memory, self._offset(index))

    def __setitem__(self, index: Size | tuple[Size, Size], value: UOp | float) -> None:
        self.b.write(self.memory, self._offset(index), self.memory.ufix(value))

    def part(self, number: Size, count: int = 2) -> Matrix:
        """One of `count` equal runs of rows."""
        rows = self.rows // count
        return replace(self, start=self._offset((number * rows, 0)), rows=rows)


class Team:
    """The workgroup of one matrix in a batch, or of one of its `parts`.

    Its members, threads or lanes, lie along a row. Between two calls of `sync`, no member may touch
    what another writes. Loops that start from one place give a column to the same member.
    """

    def __init__(self, kernel: NamedKernel, target: Target, columns: int, parts: int = 1) -> None:
        self.kernel, self.target, self.dtype = kernel, target, kernel.operands[0].dtype
        self.is_serial = not target.has_workgroups
        vector = target.vector_bytes // self.dtype.itemsize
        self.width = min(2 * vector, 32) if self.is_serial and vector > 1 else 1
        self.height = 8 if target.vector_registers >= 32 else 4
        """The rows of a register tile."""
        self.alignment = max(self.width, self.height)
        threads = min(max(next_power_of_two(columns), _FEWEST_THREADS), target.max_threads)
        grid = (*kernel.operands[0].shape[:-2], parts)
        self.b = Builder(kernel.name, product(grid), threads)
        *self.batch, self.part = unravel(self.b.group, grid)
        self.is_suitable = True
        self._pool, self._arrays = LocalPool(self.b), 0
        self._room = target.local_bytes - 2 * threads * 8  # less that of reductions

    def padded(self, size: int) -> int:
        return size + -size % self.alignment

    def aligned(self, position: UOp) -> UOp:
        return position.floordiv(self.alignment) * self.alignment

    def vectors(self, count: int, length: int) -> Matrix:
        """Rows that are not padded in number. The first to be asked for get the LOCAL memory."""
        b, columns, itemsize = self.b, self.padded(length), self.dtype.itemsize
        # An odd number of cache lines, or of banks, spreads a column over all of them.
        stride = columns | (_CACHE_LINE // itemsize if self.is_serial else 1)
        memory, start = b.local(self.dtype, size := count * stride), ZERO
        if aligned_bytes(memory) <= self._room:
            self._room -= aligned_bytes(memory)
        else:
            memory, start = scratch(self.dtype, b.groups * size, self._arrays), b.group * size
            self._arrays += 1
            self.is_suitable &= self.is_serial or self.target.barriers_order_globals
        return Matrix(b, memory, start, count, columns, (stride, 1))

    def matrix(self, rows: int, columns: int, count: int = 1) -> Matrix:
        """`count` of them, as the parts of one."""
        walk = rows * ceil_div(columns, self.b.threads) // min(self.b.groups, self.target.cores)
        self.is_suitable &= self.is_serial or walk <= _LONGEST_WALK
        return self.vectors(count * self.padded(rows), columns)

    @contextmanager
    def across(self, stop: Size, start: Size = 0, width: int | None = None) -> Iterator[UOp]:
        """Shares out the columns. Both ends must be aligned, unless `width` is 1."""
        b, width = self.b, width or self.width
        first = b.thread * width + start
        with b.loop(ceil_div(as_index(stop) - first, b.threads * width)) as step:
            yield first + step * (b.threads * width) + lanes(width)

    def first(self, columns: UOp) -> UOp:
        """The first lane's, of the columns that `across` gave."""
        return (columns - lanes(self.width)).simplify()

    def sync(self) -> None:
        if not self.is_serial:
            self.b.barrier()

    def partial(self, op: Ops, dtype: DType | None = None) -> Accumulator:
        """An accumulator for each member."""
        return new_accumulator(self.b, op, dtype or self.dtype, self.width)

    def total(self, partial: Accumulator) -> UOp:
        """Combines the members' accumulators, for all of them. It includes a `sync`."""
        value = reduce_lanes(partial.get(), partial.op, self.width)
        if not self.is_serial:
            threads, pool = self.b.threads, self._pool
            value = reduce_threads(self.b, value, partial.op, threads, 1, self.target, pool=pool)
        self.sync()
        return value

    def fill(self, m: Matrix, element: Element) -> None:
        with self.b.loop(m.rows) as row, self.across(m.columns) as columns:
            m[row, columns] = element(row, columns)

    def operand(self, number: int) -> Element:
        """It reads zero past its ends."""
        array = self.kernel.operands[number]

        def element(row: UOp, columns: UOp) -> UOp:
            inside = ((row < array.shape[-2]) & (columns < array.shape[-1])).simplify()
            return inside.where(array.point_at((*self.batch, row, columns), inside)(array.node), 0)

        return element

    def put(self, result: int, row: UOp, columns: UOp, value: UOp) -> None:
        """Stores elements of a result, unless they are past its ends."""
        if (array := self.kernel.results[result]) is not None:
            inside = ((row < array.shape[-2]) & (columns < array.shape[-1])).simplify()
            point = array.point_at((*self.batch, row, columns), inside)
            self.b.store_all(self.kernel.store_at(result, point, inside, value))

    def put_all(self, result: int, element: Element) -> None:
        if (array := self.kernel.results[result]) is not None:
            rows, length = array.shape[-2], self.padded(upper(array.shape[-1]))
            with self.b.loop(rows) as row, self.across(length) as columns:
                self.put(result, row, columns, element(row, columns))

    @contextmanager
    def tiles(self, rows: Size, columns: Size, is_deep: bool = False) -> Iterator[tuple[UOp, UOp]]:
        """Shares out the register tiles of a block, and gives each one's first row and column.

        They go along rows, or for a deep product down strips, which keeps its right factor cached.
        """
        b, crews = self.b, self.b.threads // (crew := min(self.b.threads, _FEWEST_THREADS))
        own, member = b.thread // crew, b.thread % crew
        down = ceil_div(ceil_div(as_index(rows), self.height) - own, crews)
        along = ceil_div(ceil_div(as_index(columns), self.width) - member, crew)
        with (
            b.loop(along if is_deep else down) as outer,
            b.loop(down if is_deep else along) as inner,
        ):
            strip, tile = (outer, inner) if is_deep else (inner, outer)
            yield (tile * crews + own) * self.height, (strip * crew + member) * self.width

    def products(
        self, first: list[UOp], depth: Size, left: Element, right: Callable[[UOp], UOp]
    ) -> list[UOp]:
        """For each row r of a tile, `first[r]` plus the sum over k of `left(r, k) * right(k)`."""
        sums = [self.partial(Ops.ADD) for _ in first]
        for each, value in zip(sums, first, strict=True):
            each.set(value)
        with self.b.loop(depth) as k:
            shared = right(k)
            for row, each in enumerate(sums):
                each.set(multiply_add(left(as_index(row), k), shared, each.get()))
        return [each.get() for each in sums]
