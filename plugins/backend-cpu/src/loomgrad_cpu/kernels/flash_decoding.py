"""Attention for a few queries, as in decoding a token, which is bound by reading keys and values.

Nothing is packed. A task has a row for each of the queries that share their keys, whatever their
heads, and takes a block of keys through all its rows while that is in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from loomgrad.backend import (
    Attention,
    Builder,
    Draft,
    FlashAttention,
    Ops,
    Point,
    Proposal,
    Target,
    UOp,
    accesses_in,
    as_index,
    ceil_div,
    dtypes,
    first_key_for_tile,
    kernel_name,
    keys_for_tile,
    max_volume,
    reduce_lanes,
    split_keys,
    stride_of,
    upper,
    volume,
    weight_of,
)
from loomgrad_cpu.kernels.reductions import draft_for
from loomgrad_cpu.kernels.simd import even_share, group_count, shared_loops, up_to
from loomgrad_cpu.kernels.small_gemm import (
    RUNS,
    Interval,
    LocalRows,
    Multiplier,
    Spread,
    Upcoming,
    or_zero,
    vectors_in,
)

_F32 = dtypes.float32
_FEW = 8  # queries, or as many as a vector has lanes
_TILE_ROWS, _TASK_ROWS = 4, 16
_SHORTEST_RUN = 8  # keys; short, so that two blocks fit in the first cache
_UNBROKEN_BLOCK = 128  # for keys that lie side by side, and whose channels are far apart already
_SHORTEST_PART = 256  # keys; for fewer, a second launch does not repay itself


def has_few_queries(kernel: FlashAttention, target: Target) -> bool:
    return max_volume(kernel.queries) <= max(target.vector_bytes // _F32.itemsize, _FEW)


def few_queries(kernel: FlashAttention, target: Target) -> Iterator[Proposal]:
    """Keys are split among threads where the tasks alone would leave cores idle."""
    if not isinstance(kernel, Attention):
        yield Proposal("cpu decoding chain", (_Chain(kernel, target).build(),))
        return
    whole = _Softmax(kernel, target)
    most = max_volume([kernel.keys]) // _SHORTEST_PART
    parts = group_count(whole.tasks * most, whole.work, target) // whole.tasks
    if parts > 1 and whole.tasks % target.cores:
        each_part, joining = split_keys(kernel, parts, whole.width)
        drafts = _Softmax(each_part, target).build(), draft_for(joining, target)
        yield Proposal("cpu split decoding attention", drafts)
    yield Proposal("cpu decoding attention", (whole.build(),))


class _Chain:
    """The weights are the scores themselves."""

    def __init__(self, kernel: FlashAttention, target: Target) -> None:
        self.kernel, self.width = kernel, target.vector_bytes // _F32.itemsize
        keys = [product.key for product in kernel.products]
        varying = UOp.sink(*keys, kernel.value, kernel.key_start, kernel.key_limit).ranges
        self.outer = tuple(axis for axis in kernel.batch if axis in varying)
        self.rows = tuple(axis for axis in kernel.batch if axis not in varying) + kernel.queries
        rows = even_share(max_volume(self.rows), _TASK_ROWS)
        tile_rows = even_share(rows, _TILE_ROWS)
        self.height = math.ceil(rows / tile_rows) * tile_rows
        self.pieces = ceil_div(volume(self.rows), self.height)
        self.tasks = max_volume(self.outer) * upper(self.pieces)

        depths = [(product.depth,) for product in kernel.products]
        read = max_volume((*self.outer, kernel.keys)) * sum(
            map(max_volume, [*depths, kernel.width])
        )
        self.work = 2 * read * (max_volume(self.rows) + 1)
        self.b = b = Builder(kernel_name(kernel), group_count(self.tasks, self.work, target))
        self.tile = Multiplier(b, tile_rows, target)
        loads = accesses_in([*keys, kernel.value])
        self.spreads = all(stride_of(each, [kernel.keys]) != 1 for each in loads)
        self.block = RUNS * max(self.width, _SHORTEST_RUN) if self.spreads else _UNBROKEN_BLOCK
        self.queries = [
            LocalRows(b, self.height, self.tile.room_for(max_volume(each))) for each in depths
        ]
        self.products = [LocalRows(b, tile_rows, self.tile.room_for(self.block)) for _ in depths]
        self.weights = self.products[0]
        self.sums = LocalRows(b, self.height, self.tile.room_for(max_volume(kernel.width)))

    def build(self) -> Draft:
        b, kernel = self.b, self.kernel
        with shared_loops(b, self.outer, self.pieces) as (point, piece):
            first = piece * self.height
            rows = Interval(self.rows, first, up_to(self.height, volume(self.rows), first))
            with b.loop(self.height) as row:
                self._start(rows.clamped(point, row), row)
            all_queries = kernel, point, as_index(0), max_volume(kernel.queries)
            start = first_key_for_tile(*all_queries)
            length = (keys_for_tile(*all_queries) - start).maximum(0).simplify()
            seen = Interval((kernel.keys,), start, length)
            with b.loop(blocks := ceil_div(length, self.block)) as number:
                numbers = number, (number + 1).minimum(blocks - 1)
                keys, following = (Spread.of(seen, at, self.block, self.spreads) for at in numbers)
                with b.loop(ceil_div(rows.length, self.tile.rows)) as tile:
                    self._take_block(point, rows, tile, keys, following)
            with b.loop(rows.length) as row:
                self._finish(rows.at(point, row), row)
        return b.finish()

    def _start(self, point: Point, row: UOp) -> None:
        for product, queries in zip(self.kernel.products, self.queries, strict=True):
            for offset in vectors_in(self.b, volume([product.depth]), self.width):
                queries.write(
                    row, offset, or_zero(point.at([product.depth], offset), product.query)
                )
        for offset in vectors_in(self.b, self.sums.length, self.width):
            self.sums.write(row, offset, UOp.const(_F32, 0))

    def _take_block(
        self, point: Point, rows: Interval, tile: UOp, keys: Spread, following: Spread
    ) -> None:
        """Values are prefetched while keys are multiplied, and the following keys in turn."""
        kernel, multiply = self.kernel, self.tile.multiply
        top, tiles = tile * self.tile.rows, self.height // self.tile.rows
        upcoming = Upcoming(kernel.value, keys, kernel.width, tile, tiles)
        for each, queries, into in zip(kernel.products, self.queries, self.products, strict=True):
            depth = Interval.over(each.depth)
            multiply(point, queries.below(top), each.key, depth, keys, into.write, upcoming)
        with self.b.loop(self.tile.rows) as row:
            self._weigh(rows.clamped(point, top + row), top, row, keys)
        first, width = kernel.products[0], Interval.over(*kernel.width)
        upcoming = Upcoming(first.key, following, (first.depth,), tile, tiles)
        multiply(point, self.weights, kernel.value, keys, width, self.sums.below(top).add, upcoming)

    def _scores(self, point: Point, row: UOp, keys: Spread, outside: float) -> Iterator[UOp]:
        """Yields inside a loop, each vector of scores as it replaces the products."""
        for offset in vectors_in(self.b, keys.length, self.width):
            here = keys.at(point, offset)
            for product, products in zip(self.kernel.products, self.products, strict=True):
                here = here.knowing(product.node, products.read(row, offset))
            score = here.inside.where(here(self.kernel.score).cast(_F32), outside)
            self.weights.write(row, offset, score)
            yield score

    def _weigh(self, point: Point, top: UOp, row: UOp, keys: Spread) -> None:
        for _ in self._scores(point, row, keys, 0):
            pass

    def _finish(self, point: Point, row: UOp) -> None:
        self._store(self.kernel.stores, point, row, UOp.const(_F32, 1))

    def _store(self, stores: Sequence[UOp], point: Point, row: UOp, scale: UOp) -> None:
        kernel = self.kernel
        width = self.width if kernel.width else 1  # a broadcast value has no width
        for offset in vectors_in(self.b, volume(kernel.width), width):
            result = self.sums.read(row, offset) * scale
            here = point.at(kernel.width, offset).knowing(kernel.result, result)
            self.b.store_all(here.all(stores))


class _Softmax(_Chain):
    """The weights are relative to the largest score so far, and the sums fade as that grows."""

    kernel: Attention

    def __init__(self, kernel: Attention, target: Target) -> None:
        super().__init__(kernel, target)
        self.largest, self.total = (
            LocalRows(self.b, self.height, 1),
            LocalRows(self.b, self.height, 1),
        )

    def _start(self, point: Point, row: UOp) -> None:
        super()._start(point, row)
        self.largest.write(row, 0, UOp.const(_F32, -math.inf))
        self.total.write(row, 0, UOp.const(_F32, 0))

    def _weigh(self, point: Point, top: UOp, row: UOp, keys: Spread) -> None:
        b, width, before = self.b, self.width, self.largest.read(top + row, 0)
        largest, total = b.register(_F32, 0, width), b.register(_F32, 0, width)
        largest.set(before)
        for score in self._scores(point, row, keys, -math.inf):
            so_far = largest.get()
            largest.set((score > so_far).where(score, so_far))  # a NaN shows in the total instead
        after = reduce_lanes(largest.get(), Ops.MAX, width)
        for offset in vectors_in(b, keys.length, width):
            weight = weight_of(self.weights.read(row, offset), after)
            self.weights.write(row, offset, weight)
            total.set(total.get() + weight)
        row, fading = top + row, weight_of(before, after)
        added = reduce_lanes(total.get(), Ops.ADD, width)
        self.largest.write(row, 0, after)
        self.total.write(row, 0, self.total.read(row, 0) * fading + added)
        for offset in vectors_in(b, volume(self.kernel.width), width):
            self.sums.write(row, offset, self.sums.read(row, offset) * fading)

    def _finish(self, point: Point, row: UOp) -> None:
        kernel, largest, total = self.kernel, self.largest.read(row, 0), self.total.read(row, 0)
        self._store(kernel.result_stores, point, row, 1 / total)
        here = point.knowing(kernel.row_max, largest).knowing(kernel.row_sum, total)
        self.b.store_all(here.all(kernel.row_stores))
