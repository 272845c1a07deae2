"""Stable LSD radix sort of rows of pairs on a GPU, and top-k as a tournament of sorted tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias, cast

from loomgrad.codegen.builder import Builder, lanes, reduce_lanes, scratch
from loomgrad.codegen.claims import Array, NamedKernel
from loomgrad.dtype import DType, dtypes
from loomgrad.kernels.block_sort import BITS, DIGITS, BlockSort, Shape, Source, shape_for
from loomgrad.kernels.workgroups import (
    clamped,
    grid_position,
    new_accumulator,
    scan_threads,
    with_power_of_two_threads,
)
from loomgrad.ops.sorting import radix_key
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import Target
from loomgrad.uop.args import Size
from loomgrad.uop.graph import ZERO, UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import unravel
from loomgrad.uop.shapes import ceil_div, product, size_hint, tidy, upper

Sink: TypeAlias = Callable[[Builder, UOp, UOp, UOp, UOp, UOp], None]
"""Takes a row, a rank, a key and a value, where a gate is true."""

_SHORTEST = 32  # elements in a row; shorter ones would leave most of a workgroup idle
_FEWEST_LEADERS = 4  # fewer are found as fast one at a time
_SHARE_KEPT = 4  # a round of top-k keeps one in this many of a tile, at most
_COUNTS = 8  # that a thread scans together


@dataclass(frozen=True)
class Pairs:
    """Rows of keys and values in scratch memory, in two halves between which passes alternate."""

    key: DType
    rows: Size
    length: Size
    slot: int = 0

    def _places(self, half: Size, row: UOp, position: UOp) -> list[tuple[UOp, UOp]]:
        size, offset = 2 * self.rows * self.length, (row * 2 + half) * self.length + position
        kinds = enumerate((self.key, dtypes.int32), self.slot)
        return [(scratch(dtype, size, slot), offset) for slot, dtype in kinds]

    def source(self, half: Size) -> Source:
        def read(b: Builder, row: UOp, position: UOp, gate: UOp) -> tuple[UOp, UOp]:
            key, value = (b.read(*each, gate) for each in self._places(half, row, position))
            return key, value

        return read

    def sink(self, half: Size) -> Sink:
        def write(b: Builder, row: UOp, rank: UOp, key: UOp, value: UOp, gate: UOp) -> None:
            for place, each in zip(self._places(half, row, rank), (key, value), strict=True):
                b.write(*place, each, gate)

        return write


@dataclass(frozen=True)
class RadixSort:
    """Sorts by the low `bits` of unsigned keys. It uses the first five scratch buffers."""

    rows: Size
    key: DType
    bits: int
    shape: Shape
    target: Target

    @property
    def passes(self) -> int:
        return ceil_div(self.bits, BITS)

    def _tiles(self, name: str, length: Size) -> tuple[Builder, UOp, UOp]:
        tiles = ceil_div(length, self.shape.size)
        b = Builder(name, tidy(as_index(self.rows) * tiles), self.shape.threads)
        row, tile = grid_position(b, self.rows, tiles)
        return b, row, tile

    def tiles_apart(self, length: Size, source: Source, sink: Sink, kept: Size) -> Draft:
        """Sorts each tile, and gives `sink` the first `kept` of each, end to end."""
        b, row, tile = self._tiles("sort_tiles", length)
        block = BlockSort(b, self.shape, self.key, self.target)
        block.fill(source, row, tile * self.shape.size, length)
        with b.loop(self.passes) as number:
            block.sort_by(number)
        for slot in block.slots():
            pair = b.read(block.keys, slot), b.read(block.values, slot)
            sink(b, row, tile * kept + slot, *pair, slot < as_index(kept))
        return b.finish()

    def whole_rows(self, length: Size, source: Source, sink: Sink) -> list[Draft]:
        """Each pass counts the tiles' digits, scans the counts, and moves each tile's pairs.

        A row's number of the pass is in memory, so that all passes are the same three functions.
        """
        pairs, tiles = Pairs(self.key, self.rows, length), ceil_div(length, self.shape.size)
        counts = scratch(dtypes.int32, self.rows * DIGITS * tiles, 2)
        numbers = scratch(dtypes.int32, self.rows, 3)
        totals = scratch(dtypes.int32, self.rows * DIGITS, 4)

        def source_for(number: UOp) -> Source:
            def read(b: Builder, row: UOp, position: UOp, gate: UOp) -> tuple[UOp, UOp]:
                given = source(b, row, position, gate & (number < 1))
                moved = pairs.source(number & 1)(b, row, position, gate & (number > 0))
                key, value = ((number < 1).where(*each) for each in zip(given, moved, strict=True))
                return key, value

            return read

        b = Builder("sort_start", self.rows)
        b.write(numbers, b.group, UOp.const(dtypes.int32, 0))
        starting = b.finish()

        b, row, tile = self._tiles("sort_count", length)
        block, keys = BlockSort(b, self.shape, self.key, self.target), []
        number = clamped(b.read(numbers, row), self.passes)
        for item in range(self.shape.items):
            position = tile * self.shape.size + item * b.threads + b.thread
            key, _ = source_for(number)(b, row, position, inside := position < as_index(length))
            keys.append(inside.where(key, self.key.max))
        block.rank(keys, number)
        found = block.start_of(b.thread + 1) - block.start_of(b.thread)
        b.write(counts, (row * DIGITS + b.thread) * tiles + tile, found, b.thread < DIGITS)
        counting = b.finish()

        b, row, tile = self._tiles("sort_move", length)
        block = BlockSort(b, self.shape, self.key, self.target)
        number = clamped(b.read(numbers, row) - 1, self.passes)
        block.fill(source_for(number), row, tile * self.shape.size, length)
        block.sort_by(number)
        shifts = b.local(dtypes.int32, DIGITS)  # from a slot of the tile to a rank in the row
        with b.when(b.thread < DIGITS):
            own = b.thread.floormod(DIGITS)
            lower = b.read(totals, row * DIGITS + lanes(DIGITS), lanes(DIGITS) < own)
            earlier = b.read(counts, (row * DIGITS + own) * tiles + tile) - block.start_of(own)
            b.write(shifts, own, reduce_lanes(lower, Ops.ADD, DIGITS) + earlier)
        b.barrier()
        is_last = number.eq(self.passes - 1)
        for is_chosen, write in (
            (is_last, sink),
            (is_last.logical_not(), pairs.sink(number + 1 & 1)),
        ):
            with b.when(is_chosen):
                for slot in block.slots():
                    shift = b.read(shifts, block.digit(key := b.read(block.keys, slot), number))
                    rank = (shift.cast(dtypes.index) + slot).maximum(0)
                    write(b, row, rank, key, b.read(block.values, slot), rank < as_index(length))

        one_pass = [counting, self._scan(counts, tiles, totals, numbers), b.finish()]
        return [starting, *one_pass * self.passes]

    def _scan(self, counts: UOp, tiles: Size, totals: UOp, numbers: UOp) -> Draft:
        """Turns each digit's counts into starts, and moves each row on to its next pass."""
        b = Builder("sort_scan", tidy(as_index(self.rows) * DIGITS), self.shape.threads)
        total, start = new_accumulator(b, Ops.ADD, dtypes.int32), b.group * tiles
        with b.loop(ceil_div(tiles, b.threads * _COUNTS)) as step:
            own = [(step * b.threads + b.thread) * _COUNTS + each for each in range(_COUNTS)]
            found = [b.read(counts, start + at, at < as_index(tiles)) for at in own]
            before = scan_threads(b, total, sum(found[1:], found[0]), self.target)
            for at, count in zip(own, found, strict=True):
                b.write(counts, start + at, before, at < as_index(tiles))
                before += count
        b.write(totals, b.group, total.get(), b.thread.eq(ZERO))
        row, is_first = b.group.floordiv(DIGITS), b.thread.eq(ZERO) & b.group.floormod(DIGITS).eq(0)
        b.write(numbers, row, b.read(numbers, row, is_first) + 1, is_first)
        return b.finish()


def radix_sort_proposals(kernel: NamedKernel, target: Target) -> Iterator[Proposal]:
    (x,), result = kernel.operands, cast(Array, kernel.results[0])
    (*outer, length), count = x.shape, result.shape[-1]
    (key, bits), rows = radix_key(x.node, False), product(outer)
    shape = shape_for(upper(length), key.dtype, target := with_power_of_two_threads(target))
    if shape is None or size_hint(length) < _SHORTEST or upper(count) < _FEWEST_LEADERS:
        return

    def given(_: Builder, row: UOp, position: UOp, gate: UOp) -> tuple[UOp, UOp]:
        element = x.point_at((*unravel(row, tuple(outer)), position), gate)(x.node)
        return radix_key(element, kernel.attributes["descending"])[0], position.cast(dtypes.int32)

    def store(b: Builder, row: UOp, rank: UOp, _: UOp, position: UOp, gate: UOp) -> None:
        gate &= rank < as_index(count)
        point = result.point_at((*unravel(row, tuple(outer)), rank), gate)
        b.store_all(kernel.store_at(0, point, gate, position))

    sort, drafts = RadixSort(rows, key.dtype, bits, shape, target), list[Draft]()
    source: Source = given
    while upper(length) > shape.size >= _SHARE_KEPT * upper(count):
        winners = Pairs(
            key.dtype, rows, tidy(ceil_div(length, shape.size) * count), 2 * len(drafts)
        )
        drafts.append(sort.tiles_apart(length, source, winners.sink(0), count))
        source, length = winners.source(0), winners.length
    if upper(length) <= shape.size:
        yield Proposal(
            "block radix sort", (*drafts, sort.tiles_apart(length, source, store, count))
        )
    elif upper(length) < 1 << 30:
        yield Proposal("radix sort", tuple(sort.whole_rows(length, source, store)))
