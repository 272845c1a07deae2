"""Flash attention, forward and backward: a workgroup loops over blocks of keys for a query tile.

The score matrix is never stored. With few query tiles, the keys are split among workgroups
(split-KV), and a second kernel combines the results.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from loomgrad import tile
from loomgrad.codegen.fragments import matrix_unit_for
from loomgrad.codegen.point import Point
from loomgrad.dtype import DType, dtypes
from loomgrad.kernels.flash_decoding import flash_decoding_proposals
from loomgrad.kernels.key_ranges import first_key_for_tile, keys_for_tile, split_keys
from loomgrad.kernels.online_softmax import fast_exp, online_softmax, weight_of
from loomgrad.kernels.reductions import reduction_draft
from loomgrad.plugin.kernels import Attention, AttentionBackward, FlashAttention, Product, Ranges
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import MatrixUnit, Target
from loomgrad.tile.blocks import local_budget, simt_threads
from loomgrad.tile.dots import chains, usable_unit
from loomgrad.tile.fused import TilePoint, serial_drafts, workgroup_draft
from loomgrad.tile.local_tiles import tile_bytes
from loomgrad.tile.lowering import TooLargeError, round_up
from loomgrad.tile.tiles import Tile, elementwise
from loomgrad.uop.graph import TRUE, ZERO, UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import max_volume, volume, volume_hint
from loomgrad.uop.shapes import ceil_div

_F32 = dtypes.float32
_FEWEST_BLOCKS = 8  # in a part of the keys
_SUBGROUPS = 4


class _Plan(NamedTuple):
    """Tiles of `rows` queries, and blocks of `keys` keys."""

    rows: int
    keys: int
    stages: int
    threads: int
    unit: MatrixUnit | None

    @property
    def dtype(self) -> DType:
        return self.unit.operand if self.unit else _F32

    def groups(self, kernel: FlashAttention) -> int:
        """At typical sizes."""
        return volume_hint(kernel.batch) * ceil_div(volume_hint(kernel.queries), self.rows)


class _QueryTile:
    """One workgroup's queries, and what both directions do with them."""

    def __init__(self, kernel: FlashAttention, plan: _Plan, matrix: Tile, number: Tile) -> None:
        self.kernel, self.plan, self.batch = kernel, plan, TilePoint().at(kernel.batch, matrix)
        if not kernel.key_limit.ranges.isdisjoint(kernel.queries):
            number = _tile_count(kernel, plan) - 1 - number  # those that see most keys start first
        self.first = number.maximum(0) * plan.rows
        self.point = self.batch.at(kernel.queries, self.first + tile.arange(plan.rows)[:, None])
        self.queries = [self._rows(self.point, x.query, [x.depth]) for x in kernel.products]

    def _rows(self, point: TilePoint, operand: UOp, along: Ranges | list[UOp]) -> Tile:
        return point.at(along, _columns(along)).load(operand, self.plan.dtype)

    def key_blocks(self) -> Any:
        """The loop over those that any of the queries can see."""
        kernel, plan, here = self.kernel, self.plan, self.batch.at(self.kernel.queries, self.first)
        span = kernel, Point(), kernel.queries[0] if kernel.queries else ZERO, plan.rows
        start = here(first_key_for_tile(*span).floordiv(plan.keys))
        stop = here(ceil_div(keys_for_tile(*span), plan.keys))
        return tile.range(start, stop, block=1, stages=plan.stages)

    def _keys(self, block: Tile) -> Tile:
        return block * self.plan.keys + tile.arange(self.plan.keys)

    def at_scores(self, block: Tile) -> TilePoint:
        return self.point.at([self.kernel.keys], self._keys(block)[None, :])

    def scores_and_values(self, block: Tile, score: UOp, hidden: float) -> tuple[Tile, Tile]:
        kernel, keys = self.kernel, self._keys(block)
        down = self.batch.at([kernel.keys], keys[:, None])
        here = self.at_scores(block)
        visible = here((kernel.key_start <= kernel.keys) & (kernel.keys < kernel.key_limit))
        visible &= keys[None, :] < TilePoint()(volume([kernel.keys]))
        values = self._rows(down, kernel.value, kernel.width)
        for product, queries in zip(kernel.products, self.queries, strict=True):
            is_value = _is_value(kernel, product)
            others = values if is_value else self._rows(down, product.key, [product.depth])
            here = here.knowing(product.node, queries @ others.T)
        return visible.where(here(score), hidden), values

    def zeros(self) -> Tile:
        return tile.zeros(self.plan.rows, max_volume(self.kernel.width))

    def store(self, stores: tuple[UOp, ...], result: Tile) -> None:
        here = self.point.at(self.kernel.width, _columns(self.kernel.width))
        here.knowing(self.kernel.result, result).store(stores)


def _forward(kernel: Attention, queries: _QueryTile) -> None:
    plan, total = queries.plan, queries.zeros()
    row_max, row_sum = tile.full([plan.rows, 1], -math.inf, _F32), tile.zeros(plan.rows, 1)
    for block in queries.key_blocks():
        scores, values = queries.scores_and_values(block, kernel.inner_score, -math.inf)
        step = online_softmax([scores], row_max, row_sum, _weigh, _over_keys)
        (weights,), rescale, row_max, row_sum = step
        if kernel.kept is not TRUE:
            weights = queries.at_scores(block)(kernel.kept).where(weights, 0)
        total = total * rescale + weights.cast(plan.dtype) @ values
    queries.store(kernel.result_stores, total * (1 / row_sum))
    if kernel.row_stores:
        here = queries.point.knowing(kernel.row_max, row_max).knowing(kernel.row_sum, row_sum)
        here.store(kernel.row_stores)


def _backward(kernel: AttentionBackward, queries: _QueryTile) -> None:
    powers = [node for node in kernel.inner_score.toposort() if _is_weight(node, kernel)]
    score = kernel.inner_score.substitute({x: fast_exp(x.src[0]) for x in powers[-1:]})
    total = queries.zeros()
    for block in queries.key_blocks():
        weights, values = queries.scores_and_values(block, score, 0)
        total += weights.cast(queries.plan.dtype) @ values
    queries.store(kernel.stores, total)


def _weigh(scores: Tile, row_max: Tile) -> Tile:
    return elementwise(weight_of, scores, row_max)


def _over_keys(x: Tile, op: Ops) -> Tile:
    return x.max(1, keepdim=True) if op is Ops.MAX else x.sum(1, keepdim=True)


def _columns(along: Ranges | list[UOp]) -> Tile:
    return tile.arange(max_volume(along))[None, :]


def _is_weight(node: UOp, kernel: FlashAttention) -> bool:
    """Whether it is exp(score - row max)."""
    is_power = node.op is Ops.EXP and node.src[0].op is Ops.SUB and node.dtype is _F32
    return is_power and any(each.node in node.toposort() for each in kernel.products)


def _is_value(kernel: FlashAttention, product: Product) -> bool:
    """Whether its keys are also the values, as in two of the three gradients."""
    width = kernel.width
    alike = len(width) == 1 and width[0].src == product.depth.src
    return alike and product.key.substitute({product.depth: width[0]}).simplify() is kernel.value


def _tile_count(kernel: FlashAttention, plan: _Plan) -> Tile:
    return TilePoint()(as_index(ceil_div(volume(kernel.queries), plan.rows)))


def _flash(kernel: Attention | AttentionBackward, plan: _Plan) -> None:
    sizes = TilePoint()(volume(kernel.batch)), _tile_count(kernel, plan)
    for matrix, number in tile.grid(*sizes, blocks=(1, 1)):
        if isinstance(kernel, Attention):
            _forward(kernel, _QueryTile(kernel, plan, matrix, number))
        else:
            _backward(kernel, _QueryTile(kernel, plan, matrix, number))


def _draft(kernel: Attention | AttentionBackward, plan: _Plan, target: Target) -> Draft:
    body = functools.partial(_flash, kernel, plan)
    return workgroup_draft(kernel, body, plan.threads, plan.unit, target)


def serial_flash_attention_proposals(
    kernel: Attention | AttentionBackward, target: Target
) -> Iterator[Proposal]:
    """For one thread with vectors."""
    name = "simd flash attention" + " backward" * isinstance(kernel, AttentionBackward)
    for size in 64, 32, 16, 8:
        plan = _Plan(min(size, max_volume(kernel.queries)), size, 1, 1, None)
        for draft in serial_drafts(kernel, functools.partial(_flash, kernel, plan), target):
            yield Proposal(name, (draft,))


def flash_attention_proposals(
    kernel: Attention | AttentionBackward, target: Target
) -> Iterator[Proposal]:
    if isinstance(kernel, Attention):
        yield from flash_decoding_proposals(kernel, target)
    for plan in _plans(kernel, target):
        with suppress(TooLargeError):
            yield from _proposals(kernel, plan, target)


def _proposals(
    kernel: Attention | AttentionBackward, plan: _Plan, target: Target
) -> Iterator[Proposal]:
    suffix = f" ({plan.unit.name})" if plan.unit else ""
    if isinstance(kernel, AttentionBackward):
        yield Proposal(f"flash attention backward{suffix}", (_draft(kernel, plan, target),))
        return
    blocks = volume_hint([kernel.keys]) // plan.keys
    parts = min(blocks // _FEWEST_BLOCKS, 4 * target.cores // plan.groups(kernel))
    if parts >= 4:
        partial, combining = split_keys(kernel, parts, plan.keys)
        drafts = _draft(partial, plan, target), reduction_draft(combining, target)
        yield Proposal(f"split-KV flash attention{suffix}", drafts)
    yield Proposal(f"flash attention{suffix}", (_draft(kernel, plan, target),))


def _plans(kernel: FlashAttention, target: Target) -> Iterator[_Plan]:
    """Those that fit, largest first, and on tensor cores before SIMT."""
    operands = [each for product in kernel.products for each in (product.query, product.key)]
    unit = usable_unit(matrix_unit_for([x.dtype for x in (*operands, kernel.value)], _F32, target))
    queries = volume_hint(kernel.queries)
    for plan in _tensor_core_plans(kernel, unit, target) if unit else ():
        is_needed = plan.rows == plan.unit.m or plan.rows < 2 * queries  # type: ignore[union-attr]
        is_parallel = plan.rows <= 64 or plan.groups(kernel) >= 2 * target.cores
        if is_needed and is_parallel and _fits(kernel, plan, target):
            yield plan
    for size in 64, 32, 16, 8, 4:
        threads = simt_threads(size, target)
        held = size * (max_volume(kernel.width) + size * len(kernel.products))
        is_roomy = size == 64 and 2 * held <= threads * target.vector_registers
        plan = _Plan(size, size, 1, max(threads >> is_roomy, 1), None)
        is_held = size == 4 or held <= 2 * plan.threads * target.vector_registers
        if is_held and (size <= 16 or size < 2 * queries) and _fits(kernel, plan, target):
            yield plan


def _tensor_core_plans(kernel: FlashAttention, unit: MatrixUnit, target: Target) -> Iterator[_Plan]:
    """Each subgroup has whole rows: two matrices of them if it can, to read each key less often."""
    most = min(_SUBGROUPS * max(16 // unit.m, 1), target.max_threads // target.subgroup_size)
    shapes = [(most, 2), *[(most >> x, 1) for x in range(most.bit_length())]]
    for subgroups, matrices in shapes:
        for keys, stages in ((x, y) for y in (2, 1) for x in (64, 32)):
            columns = max_volume(kernel.width) + keys * len(kernel.products)
            held = columns * matrices * unit.m // target.subgroup_size
            if held <= 3 * target.vector_registers and (stages == 1 or target.async_copies):
                rows, threads = subgroups * matrices * unit.m, subgroups * target.subgroup_size
                yield _Plan(rows, keys, stages, threads, unit)


def _fits(kernel: FlashAttention, plan: _Plan, target: Target) -> bool:
    def nbytes(rows: int, columns: int) -> int:
        step = plan.unit.k if plan.unit else math.isqrt(plan.threads)
        sizes = rows, round_up(columns, step)
        return tile_bytes(plan.dtype, sizes, target if plan.unit else None)

    depths = [max_volume([each.depth]) for each in kernel.products]
    others = [x for x, y in zip(depths, kernel.products, strict=True) if not _is_value(kernel, y)]
    blocks = [nbytes(plan.keys, each) for each in (*others, max_volume(kernel.width))]
    total = sum(nbytes(plan.rows, each) for each in depths)
    total += plan.stages * sum(blocks) if plan.stages > 1 else max(blocks)
    total += 0 if plan.unit and chains(plan.unit) else nbytes(plan.rows, plan.keys)
    if isinstance(kernel, Attention) and target.subgroup_size < math.isqrt(2 * plan.threads):
        total += plan.rows * math.isqrt(2 * plan.threads) * _F32.itemsize  # to reduce the rows
    return total <= (local_budget(target) if plan.unit else target.local_bytes)
