"""The keys that a flash attention workgroup visits: skipping masked blocks, and split-K."""

from __future__ import annotations

import dataclasses
import math

from loomgrad.codegen.builder import scratch
from loomgrad.codegen.point import Point
from loomgrad.kernels.online_softmax import weight_of
from loomgrad.kernels.split_k import JOIN, PART, position_in
from loomgrad.plugin.kernels import Attention, FlashAttention, Reduction
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import extent, load, store, volume
from loomgrad.uop.shapes import ceil_div
from loomgrad.uop.simplify import conjunction


def keys_for_tile(kernel: FlashAttention, point: Point, first: UOp, count: Size) -> UOp:
    """The end of the keys that any of the `count` queries from `first` can see."""
    low, high = _at_ends(kernel, kernel.key_limit, point, first, count)
    return low.maximum(high).minimum(kernel.keys.src[0]).maximum(0).simplify()


def first_key_for_tile(kernel: FlashAttention, point: Point, first: UOp, count: Size) -> UOp:
    """The start of those keys, which may be past their end."""
    low, high = _at_ends(kernel, kernel.key_start, point, first, count)
    return low.minimum(high).maximum(0).simplify()


def _at_ends(
    kernel: FlashAttention, bound: UOp, point: Point, first: UOp, count: Size
) -> list[UOp]:
    return [point.at(kernel.queries, at)(bound) for at in (first, first + (count - 1))]


def split_keys(kernel: Attention, parts: int, block: int) -> tuple[Attention, Reduction]:
    """Split-K: attention over each part of the keys, and a kernel that combines the parts.

    The parts follow a symbolic size, so they stay even however few keys there are.
    """
    part, join = UOp.range(parts, PART), UOp.range(parts, JOIN)
    length = ceil_div(extent(kernel.keys), parts * block) * block
    start, limit = (part * length).simplify(), ((part + 1) * length).simplify()
    rows, dtype = kernel.batch + kernel.queries, kernel.result.dtype
    saved = {kernel.result: rows + kernel.width, kernel.row_max: rows, kernel.row_sum: rows}
    stores, loads = [], []
    for number, (node, ranges) in enumerate(saved.items()):
        memory = scratch(dtype, volume((part, *ranges)), number)
        stores.append(store(memory, position_in((part, *ranges)), node))
        loads.append(load(memory, position_in((join, *ranges))))
    within = (start <= kernel.keys) & (kernel.keys < limit)
    partial = dataclasses.replace(
        kernel,
        ranges=(part, *kernel.ranges),
        stores=tuple(stores),
        batch=(part, *kernel.batch),
        score=within.where(kernel.score, -math.inf),
        key_start=kernel.key_start.maximum(start),
        key_limit=kernel.key_limit.minimum(limit),
    )
    return partial, _joining(kernel, join, *loads)


def _joining(kernel: Attention, join: UOp, average: UOp, row_max: UOp, row_sum: UOp) -> Reduction:
    def over_parts(op: Ops, terms: UOp) -> UOp:
        return UOp(Ops.REDUCE, terms.dtype, (terms, join), op)

    overall = over_parts(Ops.MAX, row_max)
    weight, unseen = row_sum * weight_of(row_max, overall), row_sum.eq(0)
    sums = [over_parts(Ops.ADD, each) for each in (weight * unseen.where(0, average), weight)]
    once = conjunction([axis < 1 for axis in kernel.width])
    by_row = [
        each.with_src(*each.src[:2], each.src[2] & once, each.src[3]) for each in kernel.row_stores
    ]
    known = {kernel.result: sums[0] / sums[1], kernel.row_max: overall, kernel.row_sum: sums[1]}
    stores = UOp.sink(*kernel.result_stores, *by_row).substitute(known).src
    return Reduction(kernel.ranges, stores, kernel.ranges, (join,), (overall, *sums))
