"""Proposes attention.cu for softmax attention."""

from __future__ import annotations

import math

from loomgrad.backend import (
    TRUE,
    Attention,
    Builder,
    Intrinsic,
    Ops,
    Point,
    Proposal,
    Target,
    UOp,
    dtypes,
    kernel_name,
    keys_for_tile,
    lanes,
    max_volume,
)
from loomgrad_cuda.hopper.holes import Holes, at_vector, type_name, wgmma
from loomgrad_cuda.hopper.operands import DEPTH, operand_of, suits_wgmma

_TILE = 128  # queries in a tile, and keys in a block
_WIDEST = 128  # the sums of a wider head would not fit in registers
_STAGES = 2


def propose_attention(kernel: Attention, target: Target) -> Proposal | None:
    ranges = (*kernel.ranges, kernel.keys, kernel.depth)
    if not suits_wgmma((kernel.query, kernel.key, kernel.value), kernel.product, ranges):
        return None
    q = operand_of(kernel.query, kernel.queries, (kernel.depth,))
    k = operand_of(kernel.key, (kernel.keys,), (kernel.depth,))
    v = operand_of(kernel.value, kernel.width, (kernel.keys,))
    if q is None or k is None or v is None or v.rows != kernel.width:
        return None
    depth, width = (-(-size // DEPTH) * DEPTH for size in (q.depth, max_volume(v.rows)))
    if max(depth, width) > _WIDEST or max_volume(kernel.queries) < 32:
        return None
    down, matrices = -(-max_volume(kernel.queries) // _TILE), max_volume(kernel.batch)
    uneven = not kernel.key_limit.ranges.isdisjoint(kernel.queries)
    turns = 2 if uneven and matrices * down > target.cores else 1

    holes = Holes(target)
    point = Point().at(kernel.batch, holes.position("tile.matrix", matrices))
    _add_limits(holes, kernel, point, holes.position("tile.number", down) * _TILE)
    query = point.at(kernel.queries, holes.position("query", down * _TILE))
    keys = holes.position("pair", -(-v.depth // _TILE) * _TILE // 2) * 2 + lanes(2)
    _add_score(holes, "edge_score", kernel, kernel.score, query.at([kernel.keys], keys))
    _add_score(holes, "inner_score", kernel, _unmasked(kernel), query.at([kernel.keys], keys, TRUE))
    holes.add_epilogue(
        kernel,
        kernel.average,
        (down * _TILE, width),
        max_volume(kernel.width[-1:]),
        lambda row, nth, count: at_vector(point.at(kernel.queries, row), kernel.width, nth, count),
    )
    source = holes.source(
        "attention.cu",
        kernel_name(kernel, "wgmma"),
        min(matrices * -(-down // turns), target.cores),
        _TILE * (depth + _STAGES * (depth + width)) * kernel.query.dtype.itemsize,
        [q.tensor_map(_TILE), k.tensor_map(_TILE), v.tensor_map(width)],
        matrices=matrices,
        down=down,
        turns=turns,
        depth=depth,
        width=width,
        stages=_STAGES,
        element_type=type_name(kernel.value.dtype),
        q_transposed=int(q.transposed),
        k_transposed=int(k.transposed),
        v_transposed=int(v.transposed),
        q_matrix=q.matrix(kernel.batch),
        k_matrix=k.matrix(kernel.batch),
        v_matrix=v.matrix(kernel.batch),
        wgmma=wgmma("query_times_key", _TILE, q, k) + wgmma("weights_times_value", width, None, v),
    )
    return Proposal("wgmma attention", (source,))


def _add_limits(holes: Holes, kernel: Attention, point: Point, first: UOp) -> None:
    """How many keys any query of a tile sees, and how many all of them do."""
    ends = [point.at(kernel.queries, at)(kernel.key_limit) for at in (first, first + (_TILE - 1))]
    all_see = ends[0].minimum(ends[1]).minimum(kernel.keys.src[0]).maximum(0)
    any_sees, b = keys_for_tile(kernel, point, first, _TILE), Builder("limits")
    b.effect(Ops.INTRINSIC, dtypes.void, any_sees, all_see, arg=Intrinsic("limits.set"))
    holes.add(b)


def _add_score(holes: Holes, name: str, kernel: Attention, score: UOp, point: Point) -> None:
    b = Builder(name)
    product = b.effect(Ops.INTRINSIC, dtypes.float32, arg=Intrinsic("scores.get", (2,)))
    value = point.guard([kernel.keys]).where(
        point.knowing(kernel.product, product)(score), -math.inf
    )
    b.effect(Ops.INTRINSIC, dtypes.void, value, arg=Intrinsic("scores.set"))
    holes.add(b)


def _unmasked(kernel: Attention) -> UOp:
    """The score of a key under `key_limit`, without the choice that the limit was read from."""
    choice = kernel.score
    while choice.op is Ops.CAST:
        choice = choice.src[0]
    if kernel.key_limit is kernel.keys.src[0] or choice.op is not Ops.WHERE:
        return kernel.score
    _, first, second = choice.src
    return kernel.score.substitute({choice: second if first.op is Ops.CONST else first})
