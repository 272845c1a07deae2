"""Attention and its gradients, which never hold more than a block of scores.

Queries lie in the lanes throughout, so the running maximum and sum of each are plain vectors, and
keys and values are only ever broadcast. A task has several strips of queries, each as wide as the
register tile, which share the packing of a block of keys.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from loomgrad.backend import (
    TRUE,
    Attention,
    Builder,
    Draft,
    FlashAttention,
    Ops,
    Point,
    Proposal,
    Ranges,
    Size,
    Target,
    UOp,
    as_index,
    ceil_div,
    dtypes,
    extent,
    first_key_for_tile,
    kernel_name,
    keys_for_tile,
    lanes,
    max_volume,
    upper,
    volume,
)
from loomgrad_cpu.kernels.simd import (
    RegisterTile,
    group_count,
    shared_loops,
    transpose,
    up_to,
)

_ROWS = 6  # of the register tile
_KEYS = 16 * _ROWS
_QUERIES = 128
_F32 = dtypes.float32
_LARGEST, _TOTAL, _FADING = range(3)  # the lines of the softmax's state


def streamed_sums(kernel: FlashAttention, target: Target) -> Proposal:
    if isinstance(kernel, Attention):
        return Proposal("cpu attention", (_Softmax(kernel, target).build(),))
    return Proposal("cpu chain", (_Chain(kernel, target).build(),))


class _Lines:
    """For each strip, `count` lines that each have a value for all the strip's queries."""

    def __init__(self, b: Builder, strips: int, count: int, vectors: int, width: int) -> None:
        self.b, self.count, self.vectors, self.width = b, count, vectors, width
        self.memory = b.local(_F32, strips * count * vectors * width)

    def _place(self, strip: Size, line: Size, vector: Size) -> UOp:
        number = (as_index(strip) * self.count + line) * self.vectors + vector
        return number * self.width + lanes(self.width)

    def read(self, strip: Size, line: Size, vector: Size) -> UOp:
        return self.b.read(self.memory, self._place(strip, line, vector))

    def write(self, strip: Size, line: Size, vector: Size, value: UOp) -> None:
        self.b.write(self.memory, self._place(strip, line, vector), value)


class _Packed:
    """A block of keys or of values, a row for each."""

    def __init__(self, b: Builder, operand: UOp, ranges: Ranges, width: int) -> None:
        self.b, self.operand, self.ranges, self.width = b, operand, ranges, width
        self.pitch = math.ceil(max_volume(ranges) / width) * width
        self.memory = b.local(_F32, _KEYS * self.pitch)

    def pack(self, point: Point, row: UOp) -> None:
        with self.b.loop(ceil_div(volume(self.ranges), self.width)) as step:
            position = step * self.width + lanes(self.width)
            value = point.at(self.ranges, position)(self.operand).cast(_F32)
            self.b.write(self.memory, row * self.pitch + position, value)

    def down(self, row: UOp, column: UOp, offset: int) -> UOp:
        return self.b.read(self.memory, (row + offset) * self.pitch + column)

    def across(self, row: UOp, column: UOp, offset: int) -> UOp:
        return self.b.read(self.memory, row * self.pitch + column + offset)


class _Keys(NamedTuple):
    """The keys that a strip takes from a block. The first is `start`, packed in `row`."""

    start: UOp
    row: UOp
    length: UOp


class _Chain:
    """The weights are the scores themselves."""

    def __init__(self, kernel: FlashAttention, target: Target) -> None:
        self.kernel, self.width = kernel, (width := target.vector_bytes // _F32.itemsize)
        queries, batch = max_volume(kernel.queries), max_volume(kernel.batch)
        self.vectors = min((target.vector_registers - 1) // (_ROWS + 1), math.ceil(queries / width))
        self.strip = self.vectors * width
        wanted = max(math.ceil(queries / _QUERIES), math.ceil(2 * target.cores / batch))
        self.strips = math.ceil(queries / wanted / self.strip)
        self.tasks = ceil_div(volume(kernel.queries), self.strips * self.strip)
        work = max_volume((*kernel.ranges, kernel.keys))
        self.b = b = Builder(
            kernel_name(kernel), group_count(batch * upper(self.tasks), work, target)
        )

        self.keys = [_Packed(b, each.key, (each.depth,), width) for each in kernel.products]
        self.values = _Packed(b, kernel.value, kernel.width, width)
        self.lines = partial(_Lines, b, vectors=self.vectors, width=width)
        self.queries = [self.lines(self.strips, keys.pitch) for keys in self.keys]
        self.products = [self.lines(1, _KEYS) for _ in self.keys]
        self.weights = self.products[0]
        self.sums = self.lines(self.strips, self.values.pitch)

    def build(self) -> Draft:
        b, kernel = self.b, self.kernel
        with shared_loops(b, kernel.batch, self.tasks) as (point, task):
            first = task * self.strips * self.strip
            strips = up_to(
                self.strips, ceil_div(volume(kernel.queries), self.strip), task * self.strips
            )
            with b.loop(strips) as strip, b.loop(self.vectors) as vector:
                self._start(point, first + strip * self.strip + vector * self.width, strip, vector)
            low, high = self._keys_for(point, first, self.strips * self.strip)
            with b.loop(ceil_div(high - low, _KEYS)) as block:
                start = low + block * _KEYS
                with b.loop(ceil_div((high - start).minimum(_KEYS), _ROWS) * _ROWS) as row:
                    for packed in [*self.keys, self.values]:
                        packed.pack(point.at([kernel.keys], start + row), row)
                with b.loop(strips) as strip:
                    self._take_block(point, first + strip * self.strip, strip, start)
            with b.loop(strips) as strip, b.loop(self.vectors) as vector:
                self._finish(point, first + strip * self.strip + vector * self.width, strip, vector)
        return b.finish()

    def _keys_for(self, point: Point, first: UOp, count: int) -> tuple[UOp, UOp]:
        """The start and end of the keys that the `count` queries from `first` see between them."""
        tile = self.kernel, point, first, count
        return first_key_for_tile(*tile), keys_for_tile(*tile)

    def _start(self, point: Point, first: UOp, strip: UOp, vector: UOp) -> None:
        """Turns a vector's worth of queries into the lanes, and clears their sums."""
        b, width = self.b, self.width
        for product, turned in zip(self.kernel.products, self.queries, strict=True):
            with b.loop(turned.count // width) as step:
                here = point.at([product.depth], step * width + lanes(width))
                rows = [here.at(self.kernel.queries, first + lane) for lane in range(width)]
                lines = transpose([at(product.query).cast(_F32) for at in rows], width)
                for number, line in enumerate(lines):
                    turned.write(strip, step * width + number, vector, line)
        with b.loop(self.sums.count) as line:
            self.sums.write(strip, line, vector, UOp.const(_F32, 0))

    def _take_block(self, point: Point, first: UOp, strip: UOp, start: UOp) -> None:
        b, kernel = self.b, self.kernel
        low, high = self._keys_for(point, first, self.strip)
        row = ((low - start).maximum(0).floordiv(_ROWS) * _ROWS).simplify()
        keys = _Keys(start + row, row, (high - start).minimum(_KEYS) - row)
        with b.when(keys.length > 0):
            for number in range(len(kernel.products)):
                self._multiply_keys(number, strip, keys)
            with b.loop(self.vectors) as vector:
                here = point.at(kernel.queries, first + vector * self.width + lanes(self.width))
                self._weigh(here, strip, vector, keys)
            tiles, rest = divmod(max_volume(kernel.width), _ROWS)
            with b.loop(tiles) as tile:
                self._multiply_values(strip, keys, tile * _ROWS, _ROWS)
            if rest:
                self._multiply_values(strip, keys, as_index(tiles * _ROWS), rest)

    def _multiply_keys(self, number: int, strip: UOp, keys: _Keys) -> None:
        b = self.b
        with b.loop(ceil_div(keys.length, _ROWS)) as tile:
            totals = RegisterTile(b, _F32, self.width, _ROWS, self.vectors)
            with b.loop(extent(self.kernel.products[number].depth)) as step:
                factor_at = partial(self.keys[number].down, keys.row + tile * _ROWS, step)
                totals.add(factor_at, partial(self.queries[number].read, strip, step))
            for (row, vector), total in totals.items():
                self.products[number].write(0, tile * _ROWS + row, vector, total)

    def _score(self, point: Point, vector: UOp, keys: _Keys, key: UOp) -> UOp:
        point = point.at([self.kernel.keys], keys.start + key, TRUE)
        for product, lines in zip(self.kernel.products, self.products, strict=True):
            point = point.knowing(product.node, lines.read(0, key, vector))
        return point(self.kernel.score).cast(_F32)

    def _weigh(self, point: Point, strip: UOp, vector: UOp, keys: _Keys) -> None:
        with self.b.loop(keys.length) as key:
            self.weights.write(0, key, vector, self._score(point, vector, keys, key))

    def _multiply_values(self, strip: UOp, keys: _Keys, column: UOp, columns: int) -> None:
        totals = RegisterTile(self.b, _F32, self.width, columns, self.vectors)
        with self.b.loop(keys.length) as key:
            factor_at = partial(self.values.across, keys.row + key, column)
            totals.add(factor_at, partial(self.weights.read, 0, key))
        for (offset, vector), part in totals.items():
            earlier = self.sums.read(strip, column + offset, vector)
            self.sums.write(
                strip, column + offset, vector, self._join(strip, vector, earlier, part)
            )

    def _join(self, strip: UOp, vector: int, earlier: UOp, part: UOp) -> UOp:
        return earlier + part

    def _finish(self, point: Point, first: UOp, strip: UOp, vector: UOp) -> None:
        self._store(self.kernel.stores, point, first, strip, vector, UOp.const(_F32, 1))

    def _store(
        self, stores: Sequence[UOp], point: Point, first: UOp, strip: UOp, vector: UOp, scale: UOp
    ) -> None:
        b, kernel, width = self.b, self.kernel, self.width
        tile = b.private(_F32, width * width)
        across = lanes(width if kernel.width else 1)  # a broadcast value has no width
        with b.loop(ceil_div(volume(kernel.width), width)) as step:
            lines = [
                self.sums.read(strip, step * width + at, vector) * scale for at in range(width)
            ]
            for number, row in enumerate(transpose(lines, width)):
                b.write(tile, number * width + lanes(width), row)
            with b.loop(width) as lane:
                here = point.at(kernel.queries, first + lane)
                here = here.at(kernel.width, step * width + across)
                result = b.read(tile, lane * width + across)
                b.store_all(here.knowing(kernel.result, result).all(stores))


class _Softmax(_Chain):
    """The weights are relative to the largest score so far, and the sums fade as that grows."""

    kernel: Attention

    def __init__(self, kernel: Attention, target: Target) -> None:
        super().__init__(kernel, target)
        self.state = self.lines(self.strips, 3)

    def _start(self, point: Point, first: UOp, strip: UOp, vector: UOp) -> None:
        super()._start(point, first, strip, vector)
        self.state.write(strip, _LARGEST, vector, UOp.const(_F32, -math.inf))
        self.state.write(strip, _TOTAL, vector, UOp.const(_F32, 0))

    def _weigh(self, point: Point, strip: UOp, vector: UOp, keys: _Keys) -> None:
        b, state = self.b, self.state
        before = state.read(strip, _LARGEST, vector)
        largest, total = b.register(_F32, 0, self.width), b.register(_F32, 0, self.width)
        largest.set(before)
        with b.loop(keys.length) as key:
            self.weights.write(0, key, vector, score := self._score(point, vector, keys, key))
            so_far = largest.get()
            largest.set((score > so_far).where(score, so_far))  # a NaN shows in the total instead
        after = largest.get()
        with b.loop(keys.length) as key:
            weight = (self.weights.read(0, key, vector) - _base(after)).alu(Ops.EXP)
            self.weights.write(0, key, vector, weight)
            total.set(total.get() + weight)
        fading = (before - _base(after)).alu(Ops.EXP)
        state.write(strip, _LARGEST, vector, after)
        state.write(strip, _TOTAL, vector, state.read(strip, _TOTAL, vector) * fading + total.get())
        state.write(strip, _FADING, vector, fading)

    def _join(self, strip: UOp, vector: int, earlier: UOp, part: UOp) -> UOp:
        return earlier.alu(Ops.MULACC, self.state.read(strip, _FADING, vector), part)

    def _finish(self, point: Point, first: UOp, strip: UOp, vector: UOp) -> None:
        kernel = self.kernel
        largest, total = (self.state.read(strip, line, vector) for line in (_LARGEST, _TOTAL))
        self._store(kernel.result_stores, point, first, strip, vector, 1 / total)
        here = point.at(kernel.queries, first + lanes(self.width))
        here = here.knowing(kernel.row_max, _base(largest)).knowing(kernel.row_sum, total)
        self.b.store_all(here.all(kernel.row_stores))


def _base(largest: UOp) -> UOp:
    """What is taken from the scores. While all are masked, that must not make them NaN."""
    return largest.eq(-math.inf).where(0, largest)
