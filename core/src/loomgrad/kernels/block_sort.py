"""Block radix sort: a workgroup orders a tile of pairs in local memory, four bits at a time.

Each thread counts the digits of its own run of keys. A scan of all the counts, by digit and then
by thread, gives each key its rank, so the sort is stable and needs no atomics.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from loomgrad.codegen.builder import Builder
from loomgrad.dtype import DType, dtypes
from loomgrad.kernels.workgroups import clamped, default_threads, new_accumulator, scan_threads
from loomgrad.plugin.target import Target
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.opcodes import Ops

BITS = 4
DIGITS = 1 << BITS
_ITEMS = (1, 3, 5, 9, 17)  # for each thread; odd, so that their runs start in different banks
_FEWEST_THREADS, _MOST_THREADS = 32, 512

Source: TypeAlias = Callable[[Builder, UOp, UOp, UOp], tuple[UOp, UOp]]
"""The key and the value at a row and a position, where a gate is true."""


class Shape(NamedTuple):
    threads: int
    items: int

    @property
    def size(self) -> int:
        return self.threads * self.items


def shape_for(length: int, key: DType, target: Target, value: DType = dtypes.int32) -> Shape | None:
    """The smallest tile that holds `length` pairs, or else the largest of a usual workgroup."""
    powers = range(
        _FEWEST_THREADS.bit_length() - 1, min(_MOST_THREADS, target.max_threads).bit_length()
    )
    fitting = [
        Shape(1 << power, items)
        for items in _ITEMS
        for power in powers
        if (1 << power) >= target.subgroup_size
        and (items * (key.itemsize + value.itemsize) + 4 * (DIGITS + 4) << power)
        <= target.local_bytes
    ]
    holding = (each for each in fitting if each.size >= length)
    usual = (each for each in fitting if each.threads <= default_threads(target))
    largest = max(usual, key=lambda each: each.size, default=None)
    return min(holding, key=lambda each: (each.threads, each.items), default=largest)


class BlockSort:
    def __init__(
        self, b: Builder, shape: Shape, key: DType, target: Target, value: DType = dtypes.int32
    ) -> None:
        self.b, self.shape, self.target = b, shape, target
        self.keys, self.values = b.local(key, shape.size), b.local(value, shape.size)
        self._counters = b.local(dtypes.int32, (DIGITS + 1) * shape.threads)

    def slots(self) -> Iterator[UOp]:
        """This thread's share of the tile, such that accesses coalesce."""
        with self.b.loop(self.shape.items, unroll=True) as item:
            yield item * self.shape.threads + self.b.thread

    def fill(self, source: Source, row: UOp, first: UOp, length: Size) -> None:
        """Past the row's end come the largest keys, which therefore stay last."""
        for slot in self.slots():
            inside = first + slot < as_index(length)
            key, value = source(self.b, row, first + slot, inside)
            self.b.write(self.keys, slot, inside.where(key, key.dtype.max))
            self.b.write(self.values, slot, value)
        self.b.barrier()

    def digit(self, key: UOp, number: UOp) -> UOp:
        return ((key >> (number * BITS).cast(key.dtype)) & DIGITS - 1).cast(dtypes.index)

    def _counter(self, digit: UOp, thread: Size) -> UOp:
        """Padded, so that the threads' parts of the scan start in different banks."""
        flat = digit * self.shape.threads + thread
        return flat + flat.floordiv(DIGITS)

    def start_of(self, digit: UOp) -> UOp:
        """After `rank`, how many of the tile's keys have a lower digit."""
        found = self.b.read(self._counters, self._counter(digit, 0), digit < DIGITS)
        return (digit < DIGITS).where(found, self.shape.size)

    def rank(self, keys: Sequence[UOp], number: UOp) -> list[UOp]:
        """Where each of this thread's keys goes, if the tile is ordered by that digit."""
        b, counters, earlier = self.b, self._counters, []
        with b.loop(DIGITS, unroll=True) as digit:
            b.write(counters, self._counter(digit, b.thread), UOp.const(dtypes.int32, 0))
        places = [self._counter(self.digit(key, number), b.thread) for key in keys]
        for place in places:
            earlier.append(b.read(counters, place))
            b.write(counters, place, earlier[-1] + 1)
        b.barrier()
        own = [b.thread * (DIGITS + 1) + each for each in range(DIGITS)]
        counts, total = (
            [b.read(counters, x) for x in own],
            new_accumulator(b, Ops.ADD, dtypes.int32),
        )
        before = scan_threads(b, total, sum(counts[1:], counts[0]), self.target)
        for place, count in zip(own, counts, strict=True):
            b.write(counters, place, before)
            before += count
        b.barrier()
        pairs = zip(places, earlier, strict=True)
        return [clamped(b.read(counters, place) + x, self.shape.size) for place, x in pairs]

    def sort_by(self, number: UOp) -> None:
        b, items = self.b, self.shape.items
        own = [b.thread * items + item for item in range(items)]
        keys, values = ([b.read(memory, at) for at in own] for memory in (self.keys, self.values))
        for rank, key, value in zip(self.rank(keys, number), keys, values, strict=True):
            b.write(self.keys, rank, key)
            b.write(self.values, rank, value)
        b.barrier()
