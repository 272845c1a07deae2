"""Builds the `FlashAttention` record of a kernel, with the keys that its masks let it skip."""

from __future__ import annotations

import math
from collections.abc import Iterator

from loomgrad.dtype import dtypes
from loomgrad.plugin.kernels import (
    Attention,
    AttentionBackward,
    FlashAttention,
    Product,
    Ranges,
    as_stored,
)
from loomgrad.uop.args import AVERAGE, ROW_MAX, ROW_SUM, WEIGHTED_SUM
from loomgrad.uop.graph import FALSE, TRUE, ZERO, UOp, toposort
from loomgrad.uop.linear import stride_along
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import along_keys, extent
from loomgrad.uop.shapes import size_hint

_UNUSED = 998  # a range number that nothing else uses
# Each op's absorbing constants, and in how many of its leading operands they absorb.
_ABSORBED = {
    Ops.ADD: [(-math.inf, 2)],
    Ops.SUB: [(-math.inf, 1)],
    Ops.MUL: [(0.0, 2)],
    Ops.FDIV: [(0.0, 1)],
    Ops.CAST: [(0.0, 1), (-math.inf, 1)],
}


def flash_attention(ranges: Ranges, stores: tuple[UOp, ...]) -> FlashAttention:
    reductions = [node for node in toposort(stores) if node.op is Ops.REDUCE]
    result = next(node for node in reductions if node.arg in (AVERAGE, WEIGHTED_SUM))
    (score, value, *kept), keys = result.src[0].src, result.src[1]
    sums = [node for node in reductions if node.arg is Ops.ADD] or [_empty_product()]
    products = tuple(Product(each, each.src[1], *map(as_stored, each.src[0].src)) for each in sums)
    cuts = list(_cuts(score, keys, -math.inf if result.arg == AVERAGE else 0.0))

    shared = UOp.sink(value, *[product.key for product in products]).ranges
    masked = UOp.sink(*[margin for margin, _ in cuts]).ranges
    own = [axis for axis in ranges if axis not in shared]
    queries = tuple(sorted(own, key=lambda axis: (axis in masked, size_hint(extent(axis))))[-1:])
    by_row = [each for each in stores if result not in each.toposort()]
    rows = UOp.sink(score, *kept, *queries, *filter(_has_statistic, by_row)).ranges
    width = tuple(axis for axis in ranges if axis not in rows)
    batch = tuple(axis for axis in ranges if axis not in queries + width)

    start, limit, inner = ZERO, keys.src[0], score
    for margin, within in cuts:
        if any(stride_along(margin, axis) is None for axis in queries):
            continue
        if stride_along(margin, keys) == -1 and limit is keys.src[0]:
            limit, inner = (margin + keys).simplify(), inner.substitute(within)
        elif stride_along(margin, keys) == 1 and start is ZERO:
            start, inner = (keys + 1 - margin).simplify(), inner.substitute(within)
    fields = batch, queries, width, keys, products, as_stored(value), score, inner.simplify()
    if result.arg == WEIGHTED_SUM:
        return AttentionBackward(ranges, stores, *fields, result, start, limit)
    statistics = (along_keys(kind, keys, score) for kind in (ROW_MAX, ROW_SUM))
    return Attention(ranges, stores, *fields, result, start, limit, *statistics, *kept)


def _empty_product() -> UOp:
    """A dummy product for when a constant mask has replaced every score: templates expect one."""
    zero = UOp.const(dtypes.float32, 0)
    return UOp(Ops.REDUCE, zero.dtype, (zero.alu(Ops.MUL, zero), UOp.range(2, _UNUSED)), Ops.ADD)


def _has_statistic(store: UOp) -> bool:
    return any(node.arg in (ROW_MAX, ROW_SUM) for node in store.toposort())


def _cuts(score: UOp, keys: UOp, weightless: float) -> Iterator[tuple[UOp, dict[UOp, UOp]]]:
    """Finds the comparisons of positions that mask keys, such as a causal mask's.

    Yields an expression that is positive for unmasked keys, and the comparison's value for them.
    """
    for test in toposort([score], lambda node: node.op not in (Ops.LOAD, Ops.REDUCE)):
        if test.op not in (Ops.CMPLT, Ops.CMPLE) or not test.src[0].dtype.is_int:
            continue
        if keys not in test.ranges or any(node.op is Ops.LOAD for node in test.toposort()):
            continue
        low, high = map(_as_index, test.src)
        holds = high - low + int(test.op is Ops.CMPLE)
        for margin, inside, outside in (holds, TRUE, FALSE), (1 - holds, FALSE, TRUE):
            if _absorbed(score.substitute({test: outside}).simplify()) == weightless:
                yield margin.simplify(), {test: inside}


def _as_index(node: UOp) -> UOp:
    """Sums that cannot wrap are redone on indices, in which their strides show."""
    if node.op in (Ops.ADD, Ops.SUB) and node.dtype is not dtypes.index:
        wide = _as_index(node.src[0]).alu(node.op, _as_index(node.src[1])).simplify()
        if node.dtype.min <= wide.vmin and wide.vmax <= node.dtype.max:
            return wide
    return node.cast(dtypes.index)


def _absorbed(score: UOp) -> float | None:
    """The constant that `score` folds to, assuming that its other inputs are finite."""
    known: dict[UOp, float] = {}
    for node in toposort([score], lambda node: node.dtype.is_float):
        op, parts = node.op, [known.get(source) for source in node.src]
        if op is Ops.CONST:
            known[node] = node.arg
        elif op is Ops.EXP and parts[0] == -math.inf:
            known[node] = 0.0
        elif op is Ops.WHERE and parts[1] is not None and parts[1] == parts[2]:
            known[node] = parts[1]
        elif op in _ABSORBED and node.dtype not in dtypes.fp8s:  # some of which have no infinity
            for value, operands in _ABSORBED[op]:
                if value in parts[:operands]:
                    known[node] = value
    return known.get(score)
