"""Flash attention with online softmax, and attention backward. Only a block of scores is stored.

Vectors run along the queries throughout, so the row max and row sum are plain vectors, and keys and
values are only ever broadcast. A task has several strips of queries, each as wide as the register
tile, which share the packing of a block of keys.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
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
    tidy,
    transpose,
    upper,
    volume,
)
from loomgrad.kernels.simd import (
    block_length,
    divide,
    divide_up,
    group_count,
    hoist_loads,
    largest,
    length_hint,
    parallel_for,
    smallest,
)
from loomgrad_cpu.kernels.microkernel import Microkernel
from loomgrad_cpu.kernels.online_softmax import SoftmaxBlock

_ROWS = 6  # of the microkernel
_BLOCK_KEYS = 16 * _ROWS
_TASK_QUERIES = 128
_F32 = dtypes.float32
_ROW_MAX, _ROW_SUM, _RESCALE = range(3)  # the lines of the online softmax's state


def propose_flash_attention(kernel: FlashAttention, target: Target) -> Proposal:
    if isinstance(kernel, Attention):
        return Proposal("cpu flash attention", (_OnlineSoftmax(kernel, target).build(),))
    return Proposal("cpu flash attention backward", (_FlashAttention(kernel, target).build(),))


class _StripBuffer:
    """Local memory laid out as [strip][line][query]. A line is a key, a channel or a statistic."""

    def __init__(self, b: Builder, strips: Size, count: int, vectors: int, width: int) -> None:
        self.b, self.count, self.vectors, self.width = b, count, vectors, width
        self.memory = b.local(_F32, upper(strips) * count * vectors * width)

    def _offset(self, strip: Size, line: Size, vector: Size) -> UOp:
        number = (as_index(strip) * self.count + line) * self.vectors + vector
        return number * self.width + lanes(self.width)

    def read(self, strip: Size, line: Size, vector: Size) -> UOp:
        return self.b.read(self.memory, self._offset(strip, line, vector))

    def write(self, strip: Size, line: Size, vector: Size, value: UOp) -> None:
        self.b.write(self.memory, self._offset(strip, line, vector), value)


class _PackedBlock:
    """A packed block of keys or values, as float32, with a row for each key."""

    def __init__(self, b: Builder, operand: UOp, ranges: Ranges, width: int) -> None:
        self.b, self.operand, self.ranges, self.width = b, operand, ranges, width
        self.pitch = math.ceil(max_volume(ranges) / width) * width
        self.memory = b.local(_F32, _BLOCK_KEYS * self.pitch)

    def pack(self, point: Point, row: UOp) -> None:
        with self.b.loop(ceil_div(volume(self.ranges), self.width)) as step:
            position = step * self.width + lanes(self.width)
            value = point.at(self.ranges, position)(self.operand).cast(_F32)
            self.b.write(self.memory, row * self.pitch + position, value)

    def in_column(self, row: UOp, column: UOp, offset: int) -> UOp:
        return self.b.read(self.memory, (row + offset) * self.pitch + column)

    def in_row(self, row: UOp, column: UOp, offset: int) -> UOp:
        return self.b.read(self.memory, row * self.pitch + column + offset)


class _Keys(NamedTuple):
    """The keys of a block that a strip attends to. The first is `start`, packed in `row`."""

    start: UOp
    row: UOp
    length: UOp


class _FlashAttention:
    """The tiled loop over keys, with the scores as the weights, as attention backward needs."""

    def __init__(self, kernel: FlashAttention, target: Target) -> None:
        self.kernel, self.width = kernel, (width := target.vector_bytes // _F32.itemsize)
        queries, batch = volume(kernel.queries), volume(kernel.batch)
        fitting = (target.vector_registers - 1) // (_ROWS + 1)
        self.vectors = min(fitting, math.ceil(length_hint(queries) / width))
        self.strip = self.vectors * width
        shares = divide_up(2 * target.cores, largest(batch, 1))
        wanted = largest(ceil_div(queries, _TASK_QUERIES), shares, 1)
        strips = divide_up(queries, wanted * self.strip)
        self.strips = largest(smallest(strips, math.ceil(_TASK_QUERIES / self.strip)), 1)
        self.tasks = divide_up(queries, self.strips * self.strip)
        work = volume((*kernel.ranges, kernel.keys))
        self.b = b = Builder(kernel_name(kernel), group_count(batch * self.tasks, work, target))

        self.keys = [_PackedBlock(b, each.key, (each.depth,), width) for each in kernel.products]
        self.values = _PackedBlock(b, kernel.value, kernel.width, width)
        self.lines = partial(_StripBuffer, b, vectors=self.vectors, width=width)
        self.queries = [self.lines(self.strips, keys.pitch) for keys in self.keys]
        self.products = [self.lines(1, _BLOCK_KEYS) for _ in self.keys]
        self.weights = self.products[0]
        self.sums = self.lines(self.strips, self.values.pitch)

    def build(self) -> Draft:
        b, kernel = self.b, self.kernel
        with parallel_for(b, kernel.batch, self.tasks) as (point, task):
            first = task * self.strips * self.strip
            strips = block_length(
                self.strips, ceil_div(volume(kernel.queries), self.strip), task * self.strips
            )
            with b.loop(strips) as strip, b.loop(self.vectors) as vector:
                self._start(point, first + strip * self.strip + vector * self.width, strip, vector)
            low, high = self._keys_for(point, first, self.strips * self.strip)
            with b.loop(ceil_div(high - low, _BLOCK_KEYS)) as block:
                start = low + block * _BLOCK_KEYS
                with b.loop(ceil_div((high - start).minimum(_BLOCK_KEYS), _ROWS) * _ROWS) as row:
                    for packed in [*self.keys, self.values]:
                        packed.pack(point.at([kernel.keys], start + row), row)
                with b.loop(strips) as strip:
                    self._attend_block(point, first + strip * self.strip, strip, start)
            with b.loop(strips) as strip, b.loop(self.vectors) as vector:
                self._finish(point, first + strip * self.strip + vector * self.width, strip, vector)
        return b.finish()

    def _keys_for(self, point: Point, first: UOp, count: Size) -> tuple[UOp, UOp]:
        """The start and end of the keys that any of the `count` queries from `first` attends to."""
        tile = self.kernel, point, first, count
        return first_key_for_tile(*tile), keys_for_tile(*tile)

    def _start(self, point: Point, first: UOp, strip: UOp, vector: UOp) -> None:
        """Packs one vector of queries, transposed, and clears their output accumulators."""
        b, width = self.b, self.width
        for product, transposed in zip(self.kernel.products, self.queries, strict=True):
            with b.loop(ceil_div(extent(product.depth), width)) as step:
                here = point.at([product.depth], step * width + lanes(width))
                rows = [here.at(self.kernel.queries, first + lane) for lane in range(width)]
                lines = transpose([at(product.query).cast(_F32) for at in rows], width)
                for number, line in enumerate(lines):
                    transposed.write(strip, step * width + number, vector, line)
        with b.loop(ceil_div(volume(self.kernel.width), width) * width) as line:
            self.sums.write(strip, line, vector, UOp.const(_F32, 0))

    def _attend_block(self, point: Point, first: UOp, strip: UOp, start: UOp) -> None:
        b, kernel = self.b, self.kernel
        low, high = self._keys_for(point, first, self.strip)
        row = ((low - start).maximum(0).floordiv(_ROWS) * _ROWS).simplify()
        keys = _Keys(start + row, row, (high - start).minimum(_BLOCK_KEYS) - row)
        with b.when(keys.length > 0):
            for number in range(len(kernel.products)):
                self._multiply_keys(number, strip, keys)
            with b.loop(self.vectors) as vector:
                here = point.at(kernel.queries, first + vector * self.width + lanes(self.width))
                hoist_loads(b, here, [kernel.score], kernel.keys)
                self._compute_weights(here, strip, vector, keys)
            tiles = divide(columns := volume(kernel.width), _ROWS)
            with b.loop(tiles) as tile:
                self._multiply_values(strip, keys, tile * _ROWS, _ROWS)
            if isinstance(rest := tidy(columns - tiles * _ROWS), UOp):
                with b.loop(rest) as column:
                    self._multiply_values(strip, keys, column + tiles * _ROWS, 1)
            elif rest:
                self._multiply_values(strip, keys, as_index(tiles * _ROWS), rest)

    def _multiply_keys(self, number: int, strip: UOp, keys: _Keys) -> None:
        b = self.b
        with b.loop(ceil_div(keys.length, _ROWS)) as tile:
            microkernel = Microkernel(b, _F32, self.width, _ROWS, self.vectors)
            with b.loop(extent(self.kernel.products[number].depth)) as step:
                factor_at = partial(self.keys[number].in_column, keys.row + tile * _ROWS, step)
                microkernel.add(factor_at, partial(self.queries[number].read, strip, step))
            for (row, vector), total in microkernel.items():
                self.products[number].write(0, tile * _ROWS + row, vector, total)

    def _scores(self, point: Point, vector: UOp, keys: _Keys) -> Iterator[UOp]:
        """Overwrites the products with the scores, and yields each vector inside the loop."""
        with self.b.loop(keys.length) as key:
            here = point.at([self.kernel.keys], keys.start + key, TRUE)
            for product, lines in zip(self.kernel.products, self.products, strict=True):
                here = here.knowing(product.node, lines.read(0, key, vector))
            self.weights.write(0, key, vector, score := here(self.kernel.score).cast(_F32))
            yield score

    def _compute_weights(self, point: Point, strip: UOp, vector: UOp, keys: _Keys) -> None:
        for _ in self._scores(point, vector, keys):
            pass

    def _multiply_values(self, strip: UOp, keys: _Keys, column: UOp, columns: int) -> None:
        microkernel = Microkernel(self.b, _F32, self.width, columns, self.vectors)
        with self.b.loop(keys.length) as key:
            factor_at = partial(self.values.in_row, keys.row + key, column)
            microkernel.add(factor_at, partial(self.weights.read, 0, key))
        for (offset, vector), part in microkernel.items():
            earlier = self.sums.read(strip, column + offset, vector)
            self.sums.write(
                strip, column + offset, vector, self._accumulate(strip, vector, earlier, part)
            )

    def _accumulate(self, strip: UOp, vector: int, earlier: UOp, part: UOp) -> UOp:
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


class _OnlineSoftmax(_FlashAttention):
    """The forward pass: weights are exp(score - row max). Sums are rescaled as the max grows."""

    kernel: Attention

    def __init__(self, kernel: Attention, target: Target) -> None:
        super().__init__(kernel, target)
        self.state = self.lines(self.strips, 3)

    def _start(self, point: Point, first: UOp, strip: UOp, vector: UOp) -> None:
        super()._start(point, first, strip, vector)
        self.state.write(strip, _ROW_MAX, vector, UOp.const(_F32, -math.inf))
        self.state.write(strip, _ROW_SUM, vector, UOp.const(_F32, 0))

    def _compute_weights(self, point: Point, strip: UOp, vector: UOp, keys: _Keys) -> None:
        state, scores = self.state, self._scores(point, vector, keys)
        old_max = state.read(strip, _ROW_MAX, vector)
        block = SoftmaxBlock(self.b, self.width, old_max, scores, _weight_of)
        with self.b.loop(keys.length) as key:
            self.weights.write(0, key, vector, block.add(self.weights.read(0, key, vector)))
        state.write(strip, _ROW_MAX, vector, block.row_max)
        state.write(strip, _ROW_SUM, vector, block.row_sum(state.read(strip, _ROW_SUM, vector)))
        state.write(strip, _RESCALE, vector, block.rescale)

    def _accumulate(self, strip: UOp, vector: int, earlier: UOp, part: UOp) -> UOp:
        return earlier.alu(Ops.MULACC, self.state.read(strip, _RESCALE, vector), part)

    def _finish(self, point: Point, first: UOp, strip: UOp, vector: UOp) -> None:
        kernel = self.kernel
        row_max, row_sum = (self.state.read(strip, line, vector) for line in (_ROW_MAX, _ROW_SUM))
        self._store(kernel.result_stores, point, first, strip, vector, 1 / row_sum)
        here = point.at(kernel.queries, first + lanes(self.width))
        here = here.knowing(kernel.row_max, _safe_max(row_max)).knowing(kernel.row_sum, row_sum)
        self.b.store_all(here.all(kernel.row_stores))


def _weight_of(score: UOp, row_max: UOp) -> UOp:
    return (score - _safe_max(row_max)).alu(Ops.EXP)


def _safe_max(row_max: UOp) -> UOp:
    """The row max to subtract: 0 while every score is masked, since -inf - -inf is NaN."""
    return row_max.eq(-math.inf).where(0, row_max)
