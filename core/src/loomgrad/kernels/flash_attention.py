"""Flash attention, forward and backward: a workgroup loops over blocks of keys for a query tile.

The score matrix is never stored. A block's scores pass through LOCAL memory between the two GEMMs,
so either may run on tensor cores or on plain arithmetic. With few query tiles, the keys are split
among workgroups (split-KV), and a second kernel combines the results.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from loomgrad.codegen.builder import Builder, kernel_name, lanes, reduce_lanes
from loomgrad.codegen.fragments import matrix_unit_for
from loomgrad.codegen.point import Point
from loomgrad.dtype import DType, dtypes
from loomgrad.kernels.flash_decoding import flash_decoding_proposals
from loomgrad.kernels.key_ranges import first_key_for_tile, keys_for_tile, split_keys, weight_of
from loomgrad.kernels.reductions import reduction_draft
from loomgrad.kernels.tensor_cores import (
    PADDING_BYTES,
    SimtMMA,
    TensorCoreMMA,
    Tile,
    TileMMA,
    TileReader,
    simt_threads,
)
from loomgrad.kernels.workgroups import (
    aligned_width,
    at_vector,
    grid_position,
    reduce_threads,
)
from loomgrad.plugin.kernels import Attention, AttentionBackward, FlashAttention, Product, Ranges
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import MatrixUnit, Target
from loomgrad.uop.graph import TRUE, UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import max_volume, volume, volume_hint
from loomgrad.uop.shapes import ceil_div, next_power_of_two

K = TypeVar("K", bound=FlashAttention)

_F32 = dtypes.float32
_TILE_SIZES, _SMALL_TILE_SIZES = (64, 32, 16), (8, 4)
_FEWEST_BLOCKS = 8  # in a part of the keys


def flash_attention_proposals(
    kernel: Attention | AttentionBackward, target: Target
) -> Iterator[Proposal]:
    if isinstance(kernel, Attention):
        yield from flash_decoding_proposals(kernel, target)
    for plan in _plans(kernel, target):
        tile_size, suffix = plan.tile_size, f" ({plan.unit.name})" if plan.unit else ""
        if isinstance(kernel, AttentionBackward):
            yield Proposal(f"flash attention backward{suffix}", (_Backward(kernel, plan).draft(),))
            continue
        blocks = volume_hint([kernel.keys]) // tile_size
        parts = min(blocks // _FEWEST_BLOCKS, 4 * target.cores // plan.groups(kernel))
        if parts >= 4:
            partial, combining = split_keys(kernel, parts, tile_size)
            drafts = _Forward(partial, plan).draft(), reduction_draft(combining, target)
            yield Proposal(f"split-KV flash attention{suffix}", drafts)
        yield Proposal(f"flash attention{suffix}", (_Forward(kernel, plan).draft(),))


def _plans(kernel: FlashAttention, target: Target) -> list[_Plan]:
    """The plans that fit the target: on tensor cores if any do, or else SIMT, then small tiles."""
    operands = [each for product in kernel.products for each in (product.query, product.key)]
    offered = matrix_unit_for([x.dtype for x in (*operands, kernel.value)], _F32, target)
    queries = volume_hint(kernel.queries)
    for unit, tile_sizes in (offered, _TILE_SIZES), (None, _TILE_SIZES), (None, _SMALL_TILE_SIZES):
        plans = [
            _Plan(tile_size, unit, target, _subgroups_n(kernel, tile_size, unit, target))
            for tile_size in tile_sizes
            if tile_size == tile_sizes[-1] or tile_size < 2 * queries
        ]
        if fitting := [plan for plan in plans if plan.fits(kernel)]:
            return fitting
    return []


def _padded_size(ranges: Ranges) -> int:
    return max(16, next_power_of_two(max_volume(ranges)))


def _subgroups_n(
    kernel: FlashAttention, tile_size: int, unit: MatrixUnit | None, target: Target
) -> int:
    """Two, if one would lack registers for the backward's accumulators and fragments."""
    if unit is None or not isinstance(kernel, AttentionBackward):
        return 1
    width = _padded_size(kernel.width)
    accumulators = (width + tile_size * len(kernel.products)) * unit.m // target.subgroup_size
    fragments = width // unit.n * len(unit.b_layout[0]) * unit.operand.itemsize // 4
    has_threads = 2 * tile_size // unit.m * target.subgroup_size <= target.max_threads
    can_halve = has_threads and min(tile_size, width) >= 2 * unit.n
    return 2 if can_halve and accumulators + fragments >= 2 * target.vector_registers else 1


class _Plan(NamedTuple):
    """Tiles of `tile_size` queries, and blocks of as many keys. `subgroups_n` share a row."""

    tile_size: int
    unit: MatrixUnit | None
    target: Target
    subgroups_n: int

    @property
    def dtype(self) -> DType:
        return self.unit.operand if self.unit else _F32

    @property
    def threads(self) -> int:
        if self.unit:
            return self.tile_size // self.unit.m * self.subgroups_n * self.target.subgroup_size
        return simt_threads(self.tile_size, self.target)

    def groups(self, kernel: FlashAttention) -> int:
        """At typical sizes."""
        return volume_hint(kernel.batch) * -(-volume_hint(kernel.queries) // self.tile_size)

    def fits(self, kernel: FlashAttention) -> bool:
        depths = [_padded_size((product.depth,)) for product in kernel.products]
        lines = [*depths, max(*depths, _padded_size(kernel.width)), self.tile_size]
        nbytes = self.tile_size * sum(each * self.dtype.itemsize + PADDING_BYTES for each in lines)
        if isinstance(kernel, Attention):
            if self.threads < self.tile_size:  # each query needs a thread
                return False
            # The float32 tile of scores, and the memory for the row reductions.
            nbytes += self.tile_size * (4 * self.tile_size + PADDING_BYTES) + 16 * self.threads
        return nbytes + 512 <= self.target.local_bytes and self.threads <= self.target.max_threads


class _LocalTile(NamedTuple):
    """A tile in LOCAL memory. Rows `run` apart are stored together, to avoid bank conflicts."""

    memory: UOp
    rows: int
    columns: int
    run: int = 1

    def offset(self, row: UOp, column: UOp) -> UOp:
        line = row % self.run * (self.rows // self.run) + row // self.run
        pitch: int = self.memory.arg.size // self.rows
        return line * pitch + column

    def reader(self, b: Builder, transposed: bool = False) -> TileReader:
        if transposed:
            return lambda row, k: b.read(self.memory, self.offset(k, row))
        return lambda row, k: b.read(self.memory, self.offset(row, k))


class _FlashKernel(ABC, Generic[K]):
    """The main loop of both directions. `block` holds a block of keys, and then its values."""

    def __init__(self, kernel: K, plan: _Plan) -> None:
        self.kernel, self.plan, self.tile_size = kernel, plan, plan.tile_size
        matrices, tiles = volume(kernel.batch), ceil_div(volume(kernel.queries), self.tile_size)
        self.b = b = Builder(kernel_name(kernel), matrices * tiles, plan.threads)
        matrix, tile = grid_position(b, matrices, tiles)
        self.point = Point().at(kernel.batch, matrix, TRUE)
        # Under a causal mask the tiles that see most keys start first.
        grows = not kernel.key_limit.ranges.isdisjoint(kernel.queries)
        self.first = ((tiles - 1 - tile).maximum(0) if grows else tile) * self.tile_size
        self.queries = {
            each: self._local_tile(_padded_size((each.depth,))) for each in kernel.products
        }
        self.width = _padded_size(kernel.width)
        block = self._local_tile(max(self.width, *(each.columns for each in self.queries.values())))
        self.block = block._replace(run=1 if plan.unit else self.tile_size // math.isqrt(b.threads))
        self.weights = self._local_tile(self.tile_size)
        self.output = self._mma(Tile(self.tile_size, self.width, self.tile_size))

    @abstractmethod
    def _compute_weights(self, start: UOp) -> None:
        """Fills `weights`, and `block` with values, for the keys from `start`; then a barrier."""

    @abstractmethod
    def _finish(self) -> None: ...

    def draft(self) -> Draft:
        b, kernel, tile_size = self.b, self.kernel, self.tile_size
        for product, matrix in self.queries.items():
            self._stage(matrix, product.query, kernel.queries, self.first, (product.depth,))
        start = first_key_for_tile(kernel, self.point, self.first, tile_size).floordiv(tile_size)
        end = ceil_div(keys_for_tile(kernel, self.point, self.first, tile_size), tile_size)
        with b.loop((-start + end).maximum(0)) as step:
            self._compute_weights((start + step) * tile_size)
            self.output.multiply(self.weights.reader(b), self.block.reader(b, transposed=True))
            b.barrier()
        self._finish()
        return b.finish()

    def _local_tile(self, columns: int, dtype: DType | None = None) -> _LocalTile:
        dtype = dtype or self.plan.dtype
        pitch = columns + PADDING_BYTES // dtype.itemsize
        return _LocalTile(self.b.local(dtype, self.tile_size * pitch), self.tile_size, columns)

    def _mma(self, tile: Tile) -> TileMMA:
        unit = self.plan.unit
        return (
            TensorCoreMMA(self.b, tile, unit, self.plan.subgroups_n)
            if unit
            else SimtMMA(self.b, tile, _F32)
        )

    def _stage(
        self, matrix: _LocalTile, operand: UOp, rows: Ranges, first: UOp, along: Ranges
    ) -> None:
        """Fills `matrix` with rows of `operand` from `first` on, and with zeros past its ends."""
        b, columns, dtype = self.b, _padded_size(along), self.plan.dtype
        width = aligned_width([operand], along[-1], self.plan.target) if along else 1
        width = min(width, PADDING_BYTES // dtype.itemsize, self.tile_size * columns // b.threads)
        with b.loop(self.tile_size * columns // (width * b.threads), unroll=True) as nth:
            number, per_row = nth * b.threads + b.thread, columns // width
            row, vector = number // per_row, number % per_row
            here = at_vector(self.point.at(rows, first + row), along, vector, width)
            value = here.guard(rows + along).where(here(operand), 0).cast(dtype)
            b.write(matrix.memory, matrix.offset(row, vector * width + lanes(width)), value)

    def _stage_values(self, start: UOp) -> None:
        self._stage(self.block, self.kernel.value, (self.kernel.keys,), start, self.kernel.width)

    def _multiply(self, product: Product, start: UOp) -> TileMMA:
        b, queries = self.b, self.queries[product]
        self._stage(self.block, product.key, (self.kernel.keys,), start, (product.depth,))
        b.barrier()
        mma = self._mma(Tile(self.tile_size, self.tile_size, queries.columns))
        mma.multiply(queries.reader(b), self.block.reader(b))
        return mma

    def _store(self, stores: tuple[UOp, ...], row: UOp, columns: UOp, result: UOp) -> None:
        kernel = self.kernel
        here = self.point.at(kernel.queries, self.first + row).at(kernel.width, columns)
        self.b.store_all(here.knowing(kernel.result, result).all(stores))


class _Backward(_FlashKernel[AttentionBackward]):
    """Attention backward. All products have one register layout, so weights are computed there."""

    def _compute_weights(self, start: UOp) -> None:
        b, kernel = self.b, self.kernel
        products = {}
        for product in sorted(kernel.products, key=self._key_is_value):
            products[product.node] = mma = self._multiply(product, start)
            if len(products) < len(kernel.products) or not self._key_is_value(product):
                b.barrier()
        if not self._key_is_value(product):
            self._stage_values(start)
        for row, column, count, _, place in mma.slices():
            columns = column + lanes(count)
            here = self.point.at(kernel.queries, self.first + row).at(
                [kernel.keys], start + columns
            )
            for node, each in products.items():
                here = here.knowing(node, b.read(each.accumulators, place))
            weight = here.guard([kernel.keys]).where(here(kernel.score), 0).cast(self.plan.dtype)
            b.write(self.weights.memory, self.weights.offset(row, columns), weight)
        b.barrier()

    def _key_is_value(self, product: Product) -> bool:
        width = self.kernel.width
        alike = len(width) == 1 and width[0].src == product.depth.src
        return (
            alike
            and product.key.substitute({product.depth: width[0]}).simplify() is self.kernel.value
        )

    def _finish(self) -> None:
        for row, column, count, value, _ in self.output.slices():
            self._store(self.kernel.stores, row, column + lanes(count), value)


class _Forward(_FlashKernel[Attention]):
    """Attention forward. A team of threads keeps each query's row max and row sum."""

    def __init__(self, kernel: Attention, plan: _Plan) -> None:
        super().__init__(kernel, plan)
        b = self.b
        self.products = self._local_tile(self.tile_size, _F32)
        self.row_scales = b.local(_F32, self.tile_size)
        self.row_max, self.row_sum = b.register(_F32, -math.inf), b.register(_F32, 0)
        self.team = b.threads // self.tile_size
        self.row, self.member = b.thread // self.team, b.thread % self.team
        self.query = self.point.at(kernel.queries, self.first + self.row)

    def _compute_weights(self, start: UOp) -> None:
        b, products = self.b, self.products
        for row, column, count, value, _ in self._multiply(self.kernel.product, start).slices():
            b.write(products.memory, products.offset(row, column + lanes(count)), value)
        b.barrier()
        self._stage_values(start)
        self._share_row_scale(self._online_softmax(start))
        for row, _, _, value, place in self.output.slices():
            b.write(self.output.accumulators, place, value * b.read(self.row_scales, row))

    def _finish(self) -> None:
        b, kernel = self.b, self.kernel
        row_sum = self._reduce_team(self.row_sum.get(), Ops.ADD)
        self._share_row_scale(1 / row_sum)
        for row, column, count, value, _ in self.output.slices():
            average = value * b.read(self.row_scales, row)
            self._store(kernel.result_stores, row, column + lanes(count), average)
        if kernel.row_stores:
            here = self.query.knowing(kernel.row_max, self.row_max.get())
            here = here.knowing(kernel.row_sum, row_sum)
            with b.when(self.member.eq(0)):
                b.store_all(here.all(kernel.row_stores))

    def _reduce_team(self, value: UOp, op: Ops) -> UOp:
        return reduce_threads(self.b, value, op, self.team, 1, self.plan.target)

    def _share_row_scale(self, scale: UOp) -> None:
        self.b.write(self.row_scales, self.row, scale, self.member.eq(0))
        self.b.barrier()

    def _online_softmax(self, start: UOp) -> UOp:
        """Writes exp(score - row max) to `weights`, and returns the rescale of earlier results."""
        b, kernel, per_thread = self.b, self.kernel, self.tile_size // self.team
        products, weights, width = self.products, self.weights, min(per_thread, 4)
        scores, old_max = b.private(_F32, per_thread), self.row_max.get()

        def columns(step: UOp) -> UOp:
            return (step * self.team + self.member) * width + lanes(width)

        with b.loop(per_thread // width, unroll=True) as step:
            product = b.read(products.memory, products.offset(self.row, columns(step)))
            here = self.query.at([kernel.keys], start + columns(step))
            score = here.knowing(kernel.product.node, product)(kernel.score)
            score = here.guard([kernel.keys]).where(score, -math.inf)
            b.write(scores, step * width + lanes(width), score)
            self.row_max.set(self.row_max.get().maximum(reduce_lanes(score, Ops.MAX, width)))
        new_max = self._reduce_team(self.row_max.get(), Ops.MAX)
        rescale = weight_of(old_max, new_max)
        self.row_max.set(new_max)
        self.row_sum.set(self.row_sum.get() * rescale)
        with b.loop(per_thread // width, unroll=True) as step:
            weight = weight_of(b.read(scores, step * width + lanes(width)), new_max)
            self.row_sum.set(self.row_sum.get() + reduce_lanes(weight, Ops.ADD, width))
            offset = weights.offset(self.row, columns(step))
            b.write(weights.memory, offset, weight.cast(self.plan.dtype))
        return rescale
