"""Attention and its gradients for GPUs: a workgroup takes a tile of queries through the keys.

Scores pass through LOCAL memory between the products, so any multiplier serves for them all.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from loomgrad.codegen.builder import Builder, kernel_name, lanes, reduce_lanes
from loomgrad.codegen.point import Point
from loomgrad.dtype import DType, dtypes
from loomgrad.kernels.flash_decoding import decoding_attention
from loomgrad.kernels.key_ranges import first_key_for_tile, keys_for_tile, split_keys, weight_of
from loomgrad.kernels.reductions import draft_for
from loomgrad.kernels.tensor_cores import (
    PADDING_BYTES,
    Multiplier,
    PlainMultiplier,
    Tile,
    TileReader,
    UnitMultiplier,
    square_threads,
    unit_for,
)
from loomgrad.kernels.workgroups import (
    aligned_width,
    at_vector,
    combine_threads,
    power_of_two,
)
from loomgrad.plugin.kernels import Attention, AttentionBackward, FlashAttention, Product, Ranges
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import MatrixUnit, Target
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import max_volume
from loomgrad.uop.shapes import ceil_div

K = TypeVar("K", bound=FlashAttention)

_F32 = dtypes.float32
_SIDES, _SMALL_SIDES = (64, 32, 16), (8, 4)
_FEWEST_BLOCKS = 8  # in a part of the keys


def streamed_proposals(kernel: Attention | AttentionBackward, target: Target) -> Iterator[Proposal]:
    if isinstance(kernel, Attention):
        yield from decoding_attention(kernel, target)
    for plan in _plans(kernel, target):
        side, suffix = plan.side, f" ({plan.unit.name})" if plan.unit else ""
        if isinstance(kernel, AttentionBackward):
            yield Proposal(f"streamed chain{suffix}", (_Chain(kernel, plan).draft(),))
            continue
        blocks = max_volume([kernel.keys]) // side
        parts = min(blocks // _FEWEST_BLOCKS, 4 * target.cores // plan.groups(kernel))
        if parts >= 4:
            partial, joining = split_keys(kernel, parts, side)
            drafts = _Attention(partial, plan).draft(), draft_for(joining, target)
            yield Proposal(f"split streamed attention{suffix}", drafts)
        yield Proposal(f"streamed attention{suffix}", (_Attention(kernel, plan).draft(),))


def _plans(kernel: FlashAttention, target: Target) -> list[_Plan]:
    """Those of the first kind that the target has room for."""
    operands = [each for product in kernel.products for each in (product.query, product.key)]
    offered = unit_for([*operands, kernel.value], _F32, target)
    queries = max_volume(kernel.queries)
    for unit, sides in (offered, _SIDES), (None, _SIDES), (None, _SMALL_SIDES):
        plans = [
            _Plan(side, unit, target, _subgroups_across(kernel, side, unit, target))
            for side in sides
            if side == sides[-1] or side < 2 * queries
        ]
        if fitting := [plan for plan in plans if plan.fits(kernel)]:
            return fitting
    return []


def _columns(ranges: Ranges) -> int:
    return max(16, power_of_two(max_volume(ranges)))


def _subgroups_across(
    kernel: FlashAttention, side: int, unit: MatrixUnit | None, target: Target
) -> int:
    """Two, if one would run out of registers for a chain's sums, products and fragments."""
    if unit is None or not isinstance(kernel, AttentionBackward):
        return 1
    width = _columns(kernel.width)
    sums = (width + side * len(kernel.products)) * unit.m // target.subgroup_size
    fragments = width // unit.n * len(unit.b_layout[0]) * unit.operand.itemsize // 4
    has_room = 2 * side // unit.m * target.subgroup_size <= target.max_threads
    can_halve = has_room and min(side, width) >= 2 * unit.n
    return 2 if can_halve and sums + fragments >= 2 * target.vector_registers else 1


class _Plan(NamedTuple):
    """Tiles of `side` queries, and blocks of as many keys. `across` subgroups share a row."""

    side: int
    unit: MatrixUnit | None
    target: Target
    across: int

    @property
    def dtype(self) -> DType:
        return self.unit.operand if self.unit else _F32

    @property
    def threads(self) -> int:
        if self.unit:
            return self.side // self.unit.m * self.across * self.target.subgroup_size
        return square_threads(self.side, self.target)

    def groups(self, kernel: FlashAttention) -> int:
        return max_volume(kernel.batch) * -(-max_volume(kernel.queries) // self.side)

    def fits(self, kernel: FlashAttention) -> bool:
        depths = [_columns((product.depth,)) for product in kernel.products]
        lines = [*depths, max(*depths, _columns(kernel.width)), self.side]
        nbytes = self.side * sum(each * self.dtype.itemsize + PADDING_BYTES for each in lines)
        if isinstance(kernel, Attention):
            if self.threads < self.side:  # each query needs a thread
                return False
            # Its products, and what its rows' threads exchange.
            nbytes += self.side * (4 * self.side + PADDING_BYTES) + 16 * self.threads
        return nbytes + 512 <= self.target.local_bytes and self.threads <= self.target.max_threads


class _Matrix(NamedTuple):
    """Rows that are `run` apart lie together, for neighbouring threads that each read a run."""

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


class _Stream(ABC, Generic[K]):
    """What the two kinds share. Each block of keys and of values takes its turn in one matrix."""

    def __init__(self, kernel: K, plan: _Plan) -> None:
        self.kernel, self.plan, self.side = kernel, plan, plan.side
        self.b = b = Builder(kernel_name(kernel), plan.groups(kernel), plan.threads)
        tiles = -(-max_volume(kernel.queries) // self.side)
        self.point, tile = Point().at(kernel.batch, b.group // tiles), b.group % tiles
        # Under a causal mask the tiles that see most keys start first.
        grows = not kernel.key_limit.ranges.isdisjoint(kernel.queries)
        self.first = (tiles - 1 - tile if grows else tile) * self.side
        self.queries = {each: self._matrix(_columns((each.depth,))) for each in kernel.products}
        self.width = _columns(kernel.width)
        block = self._matrix(max(self.width, *(each.columns for each in self.queries.values())))
        self.block = block._replace(run=1 if plan.unit else self.side // math.isqrt(b.threads))
        self.weights = self._matrix(self.side)
        self.sums = self._multiplier(Tile(self.side, self.width, self.side))

    @abstractmethod
    def _weigh(self, start: UOp) -> None:
        """Fills `weights`, and `block` with values, for the keys from `start`; then a barrier."""

    @abstractmethod
    def _finish(self) -> None: ...

    def draft(self) -> Draft:
        b, kernel, side = self.b, self.kernel, self.side
        for product, matrix in self.queries.items():
            self._stage(matrix, product.query, kernel.queries, self.first, (product.depth,))
        start = first_key_for_tile(kernel, self.point, self.first, side).floordiv(side)
        end = ceil_div(keys_for_tile(kernel, self.point, self.first, side), side)
        with b.loop((-start + end).maximum(0)) as step:
            self._weigh((start + step) * side)
            self.sums.multiply(self.weights.reader(b), self.block.reader(b, transposed=True))
            b.barrier()
        self._finish()
        return b.finish()

    def _matrix(self, columns: int, dtype: DType | None = None) -> _Matrix:
        dtype = dtype or self.plan.dtype
        pitch = columns + PADDING_BYTES // dtype.itemsize
        return _Matrix(self.b.local(dtype, self.side * pitch), self.side, columns)

    def _multiplier(self, tile: Tile) -> Multiplier:
        unit = self.plan.unit
        return (
            UnitMultiplier(self.b, tile, unit, self.plan.across)
            if unit
            else PlainMultiplier(self.b, tile, _F32)
        )

    def _stage(
        self, matrix: _Matrix, operand: UOp, rows: Ranges, first: UOp, along: Ranges
    ) -> None:
        """Fills `matrix` with rows of `operand` from `first` on, and with zeros past its ends."""
        b, columns, dtype = self.b, _columns(along), self.plan.dtype
        width = aligned_width([operand], along[-1], self.plan.target) if along else 1
        width = min(width, PADDING_BYTES // dtype.itemsize, self.side * columns // b.threads)
        with b.loop(self.side * columns // (width * b.threads), unroll=True) as turn:
            number, per_row = turn * b.threads + b.thread, columns // width
            row, vector = number // per_row, number % per_row
            here = at_vector(self.point.at(rows, first + row), along, vector, width)
            value = here.guard(rows + along).where(here(operand), 0).cast(dtype)
            b.write(matrix.memory, matrix.offset(row, vector * width + lanes(width)), value)

    def _stage_values(self, start: UOp) -> None:
        self._stage(self.block, self.kernel.value, (self.kernel.keys,), start, self.kernel.width)

    def _multiply(self, product: Product, start: UOp) -> Multiplier:
        b, queries = self.b, self.queries[product]
        self._stage(self.block, product.key, (self.kernel.keys,), start, (product.depth,))
        b.barrier()
        multiplier = self._multiplier(Tile(self.side, self.side, queries.columns))
        multiplier.multiply(queries.reader(b), self.block.reader(b))
        return multiplier

    def _store(self, stores: tuple[UOp, ...], row: UOp, columns: UOp, result: UOp) -> None:
        kernel = self.kernel
        here = self.point.at(kernel.queries, self.first + row).at(kernel.width, columns)
        self.b.store_all(here.knowing(kernel.result, result).all(stores))


class _Chain(_Stream[AttentionBackward]):
    """All products lie alike in the threads' registers, where they become weights."""

    def _weigh(self, start: UOp) -> None:
        b, kernel = self.b, self.kernel
        products = {}
        for product in sorted(kernel.products, key=self._key_is_value):
            products[product.node] = multiplier = self._multiply(product, start)
            if len(products) < len(kernel.products) or not self._key_is_value(product):
                b.barrier()
        if not self._key_is_value(product):
            self._stage_values(start)
        for row, column, count, _, place in multiplier.results():
            columns = column + lanes(count)
            here = self.point.at(kernel.queries, self.first + row).at(
                [kernel.keys], start + columns
            )
            for node, each in products.items():
                here = here.knowing(node, b.read(each.sums, place))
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
        for row, column, count, value, _ in self.sums.results():
            self._store(self.kernel.stores, row, column + lanes(count), value)


class _Attention(_Stream[Attention]):
    """A team of threads has each query's scores, its largest so far and its total."""

    def __init__(self, kernel: Attention, plan: _Plan) -> None:
        super().__init__(kernel, plan)
        b = self.b
        self.products, self.factors = self._matrix(self.side, _F32), b.local(_F32, self.side)
        self.largest, self.total = b.register(_F32, -math.inf), b.register(_F32, 0)
        self.team = b.threads // self.side
        self.row, self.member = b.thread // self.team, b.thread % self.team
        self.query = self.point.at(kernel.queries, self.first + self.row)

    def _weigh(self, start: UOp) -> None:
        b, products = self.b, self.products
        for row, column, count, value, _ in self._multiply(self.kernel.product, start).results():
            b.write(products.memory, products.offset(row, column + lanes(count)), value)
        b.barrier()
        self._stage_values(start)
        self._publish(self._soften(start))
        for row, _, _, value, place in self.sums.results():
            b.write(self.sums.sums, place, value * b.read(self.factors, row))

    def _finish(self) -> None:
        b, kernel = self.b, self.kernel
        total = self._across_team(self.total.get(), Ops.ADD)
        self._publish(1 / total)
        for row, column, count, value, _ in self.sums.results():
            average = value * b.read(self.factors, row)
            self._store(kernel.result_stores, row, column + lanes(count), average)
        if kernel.row_stores:
            here = self.query.knowing(kernel.row_max, self.largest.get()).knowing(
                kernel.row_sum, total
            )
            with b.when(self.member.eq(0)):
                b.store_all(here.all(kernel.row_stores))

    def _across_team(self, value: UOp, op: Ops) -> UOp:
        return combine_threads(self.b, value, op, self.team, 1, self.plan.target)

    def _publish(self, factor: UOp) -> None:
        self.b.write(self.factors, self.row, factor, self.member.eq(0))
        self.b.barrier()

    def _soften(self, start: UOp) -> UOp:
        """Turns products into weights, relative to the largest score; returns how old ones fade."""
        b, kernel, share = self.b, self.kernel, self.side // self.team
        products, weights, width = self.products, self.weights, min(share, 4)
        scores, before = b.private(_F32, share), self.largest.get()

        def columns(step: UOp) -> UOp:
            return (step * self.team + self.member) * width + lanes(width)

        with b.loop(share // width, unroll=True) as step:
            product = b.read(products.memory, products.offset(self.row, columns(step)))
            here = self.query.at([kernel.keys], start + columns(step))
            score = here.knowing(kernel.product.node, product)(kernel.score)
            score = here.guard([kernel.keys]).where(score, -math.inf)
            b.write(scores, step * width + lanes(width), score)
            self.largest.set(self.largest.get().maximum(reduce_lanes(score, Ops.MAX, width)))
        after = self._across_team(self.largest.get(), Ops.MAX)
        fading = weight_of(before, after)
        self.largest.set(after)
        self.total.set(self.total.get() * fading)
        with b.loop(share // width, unroll=True) as step:
            weight = weight_of(b.read(scores, step * width + lanes(width)), after)
            self.total.set(self.total.get() + reduce_lanes(weight, Ops.ADD, width))
            offset = weights.offset(self.row, columns(step))
            b.write(weights.memory, offset, weight.cast(self.plan.dtype))
        return fading
