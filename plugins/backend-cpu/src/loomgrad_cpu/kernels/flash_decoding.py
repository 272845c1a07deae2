"""Flash decoding: attention for a few queries, with split-K over the keys. It is memory-bound.

Nothing is packed. A task has a row for each of the queries that share their keys, whatever their
heads (grouped-query attention), and applies a block of keys to all its rows while that is in the
cache.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from loomgrad.backend import (
    Attention,
    Builder,
    Draft,
    FlashAttention,
    Point,
    Proposal,
    Target,
    UOp,
    accesses_in,
    as_index,
    ceil_div,
    dtypes,
    extent,
    first_key_for_tile,
    kernel_name,
    keys_for_tile,
    max_volume,
    size_hint,
    split_keys,
    stride_of,
    tidy,
    upper,
    volume,
    volume_hint,
    weight_of,
)
from loomgrad.kernels.simd import (
    balanced_size,
    block_length,
    draft_for,
    group_count,
    high_hint,
    parallel_for,
)
from loomgrad_cpu.kernels.online_softmax import SoftmaxBlock
from loomgrad_cpu.kernels.small_gemm import (
    RUNS,
    Interval,
    LocalRows,
    Prefetcher,
    SmallGemm,
    StridedBlock,
    or_zero,
    vectors_in,
)

_F32 = dtypes.float32
_MAX_QUERIES = 8  # queries, or as many as a vector has lanes
_TILE_ROWS, _TASK_ROWS = 4, 16
_MIN_RUN = 8  # keys; short, so that two blocks fit in the L1 cache
_CONTIGUOUS_BLOCK = 128  # keys, if stored transposed: each channel is then a stream of its own
_MIN_KEYS_PER_SPLIT = 256  # for fewer, the launch that combines the splits does not pay


def has_few_queries(kernel: FlashAttention, target: Target) -> bool:
    """A symbolic number counts as few beside many more keys. Otherwise both may well grow."""
    most, typical = (
        max(target.vector_bytes // _F32.itemsize, _MAX_QUERIES),
        volume_hint(kernel.queries),
    )
    return max_volume(kernel.queries) <= most or (
        typical <= most and volume_hint([kernel.keys]) >= most * typical
    )


def propose_flash_decoding(kernel: FlashAttention, target: Target) -> Iterator[Proposal]:
    """Keys are split among threads where the tasks alone would leave cores idle."""
    if not isinstance(kernel, Attention):
        yield Proposal("cpu flash decoding backward", (_FlashDecoding(kernel, target).build(),))
        return
    unsplit = _OnlineSoftmax(kernel, target)
    most, tasks = high_hint(extent(kernel.keys)) // _MIN_KEYS_PER_SPLIT, size_hint(unsplit.tasks)
    splits = upper(group_count(tasks * most, high_hint(unsplit.work), target)) // tasks
    if splits > 1 and tasks % target.cores:
        split, combine = split_keys(kernel, splits, unsplit.width)
        drafts = _OnlineSoftmax(split, target).build(), draft_for(combine, target)
        yield Proposal("cpu split-k flash decoding", drafts)
    yield Proposal("cpu flash decoding", (unsplit.build(),))


class _FlashDecoding:
    """The loop over blocks of keys, with the scores as the weights, as attention backward needs."""

    def __init__(self, kernel: FlashAttention, target: Target) -> None:
        self.kernel, self.width = kernel, target.vector_bytes // _F32.itemsize
        keys = [product.key for product in kernel.products]
        varying = UOp.sink(*keys, kernel.value, kernel.key_start, kernel.key_limit).ranges
        self.outer = tuple(axis for axis in kernel.batch if axis in varying)
        self.rows = tuple(axis for axis in kernel.batch if axis not in varying) + kernel.queries
        rows = balanced_size(volume_hint(self.rows), _TASK_ROWS)
        tile_rows = balanced_size(rows, _TILE_ROWS)
        self.height = math.ceil(rows / tile_rows) * tile_rows
        self.pieces = ceil_div(volume(self.rows), self.height)
        self.tasks = tidy(volume(self.outer) * self.pieces)

        depths = [(product.depth,) for product in kernel.products]
        read = volume((*self.outer, kernel.keys)) * sum(map(volume, [*depths, kernel.width]))
        self.work = tidy(2 * read * (volume(self.rows) + 1))
        self.b = b = Builder(kernel_name(kernel), group_count(self.tasks, self.work, target))
        self.gemm = SmallGemm(b, tile_rows, target)
        loads = accesses_in([*keys, kernel.value])
        self.interleaves = all(stride_of(each, [kernel.keys]) != 1 for each in loads)
        self.block = RUNS * max(self.width, _MIN_RUN) if self.interleaves else _CONTIGUOUS_BLOCK
        self.queries = [
            LocalRows(b, self.height, self.gemm.padded_length(max_volume(each))) for each in depths
        ]
        self.products = [
            LocalRows(b, tile_rows, self.gemm.padded_length(self.block)) for _ in depths
        ]
        self.weights = self.products[0]
        self.sums = LocalRows(b, self.height, self.gemm.padded_length(max_volume(kernel.width)))

    def build(self) -> Draft:
        b, kernel = self.b, self.kernel
        with parallel_for(b, self.outer, self.pieces) as (point, piece):
            first = piece * self.height
            rows = Interval(self.rows, first, block_length(self.height, volume(self.rows), first))
            with b.loop(self.height) as row:
                self._start(rows.clamped(point, row), row)
            all_queries = kernel, point, as_index(0), max_volume(kernel.queries)
            start = first_key_for_tile(*all_queries)
            length = (keys_for_tile(*all_queries) - start).maximum(0).simplify()
            seen = Interval((kernel.keys,), start, length)
            with b.loop(blocks := ceil_div(length, self.block)) as number:
                numbers = number, (number + 1).minimum(blocks - 1)
                keys, following = (
                    StridedBlock.of(seen, at, self.block, self.interleaves) for at in numbers
                )
                with b.loop(ceil_div(rows.length, self.gemm.rows)) as tile:
                    self._attend_block(point, rows, tile, keys, following)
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

    def _attend_block(
        self, point: Point, rows: Interval, tile: UOp, keys: StridedBlock, following: StridedBlock
    ) -> None:
        """Prefetches the values during Q @ Kᵀ, and the following keys during P @ V."""
        kernel, multiply = self.kernel, self.gemm.multiply
        top, tiles = tile * self.gemm.rows, self.height // self.gemm.rows
        ahead = Prefetcher(kernel.value, keys, kernel.width, tile, tiles)
        for each, queries, into in zip(kernel.products, self.queries, self.products, strict=True):
            depth = Interval.over(each.depth)
            multiply(point, queries.below(top), each.key, depth, keys, into.write, ahead)
        with self.b.loop(self.gemm.rows) as row:
            self._compute_weights(rows.clamped(point, top + row), top, row, keys)
        first, width = kernel.products[0], Interval.over(*kernel.width)
        ahead = Prefetcher(first.key, following, (first.depth,), tile, tiles)
        multiply(point, self.weights, kernel.value, keys, width, self.sums.below(top).add, ahead)

    def _scores(self, point: Point, row: UOp, keys: StridedBlock, outside: float) -> Iterator[UOp]:
        """Overwrites the products with the scores, and yields each vector inside the loop."""
        for offset in vectors_in(self.b, keys.length, self.width):
            here = keys.at(point, offset)
            for product, products in zip(self.kernel.products, self.products, strict=True):
                here = here.knowing(product.node, products.read(row, offset))
            score = here.inside.where(here(self.kernel.score).cast(_F32), outside)
            self.weights.write(row, offset, score)
            yield score

    def _compute_weights(self, point: Point, top: UOp, row: UOp, keys: StridedBlock) -> None:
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


class _OnlineSoftmax(_FlashDecoding):
    """The forward pass: weights are exp(score - row max). Sums are rescaled as the max grows."""

    kernel: Attention

    def __init__(self, kernel: Attention, target: Target) -> None:
        super().__init__(kernel, target)
        self.row_max, self.row_sum = (
            LocalRows(self.b, self.height, 1),
            LocalRows(self.b, self.height, 1),
        )

    def _start(self, point: Point, row: UOp) -> None:
        super()._start(point, row)
        self.row_max.write(row, 0, UOp.const(_F32, -math.inf))
        self.row_sum.write(row, 0, UOp.const(_F32, 0))

    def _compute_weights(self, point: Point, top: UOp, row: UOp, keys: StridedBlock) -> None:
        b, width, old_max = self.b, self.width, self.row_max.read(top + row, 0)
        scores = self._scores(point, row, keys, -math.inf)
        block = SoftmaxBlock(b, width, old_max, scores, weight_of, lanes_are_keys=True)
        for offset in vectors_in(b, keys.length, width):
            self.weights.write(row, offset, block.add(self.weights.read(row, offset)))
        row = top + row
        self.row_max.write(row, 0, block.row_max)
        self.row_sum.write(row, 0, block.row_sum(self.row_sum.read(row, 0)))
        for offset in vectors_in(b, volume(self.kernel.width), width):
            self.sums.write(row, offset, self.sums.read(row, offset) * block.rescale)

    def _finish(self, point: Point, row: UOp) -> None:
        kernel, row_max, row_sum = self.kernel, self.row_max.read(row, 0), self.row_sum.read(row, 0)
        self._store(kernel.result_stores, point, row, 1 / row_sum)
        here = point.knowing(kernel.row_max, row_max).knowing(kernel.row_sum, row_sum)
        self.b.store_all(here.all(kernel.row_stores))
