"""Score modification, as in FlexAttention: flash_attention.cu's slots for scale, bias and mask."""

from __future__ import annotations

import math

from loomgrad.backend import (
    TRUE,
    Attention,
    AttentionBackward,
    Builder,
    FlashAttention,
    Intrinsic,
    Ops,
    Point,
    UOp,
    as_index,
    dtypes,
    extent,
    lanes,
    max_volume,
    toposort,
    volume,
)
from loomgrad_cuda.hopper.boxes import at_vector
from loomgrad_cuda.hopper.template_slots import TemplateSlots

_MOST_TERMS = 4
_WARP_ROWS = 16


def add_limits(
    slots: TemplateSlots, kernel: FlashAttention, point: Point, first: UOp, count: int
) -> None:
    """Fills `limits`: the keys that any of `count` queries sees, and those that all of them do."""
    ends = [point.at(kernel.queries, at) for at in (first, first + (count - 1))]
    (a, b), (c, d) = ([end(cut) for end in ends] for cut in (kernel.key_start, kernel.key_limit))
    limits = a.minimum(b), c.maximum(d), a.maximum(b), c.minimum(d)
    builder = Builder("limits")
    _call(builder, "limits.set", *(x.minimum(extent(kernel.keys)).maximum(0) for x in limits))
    slots.add(builder)


def add_scores(
    slots: TemplateSlots, kernel: FlashAttention, point: Point, query: UOp, block: int
) -> dict[str, int]:
    """Fills the score slots. Returns the constants that go with them."""
    # Rows past the end repeat the last, so that their loads need no gates.
    row = point.at(kernel.queries, query.minimum(volume(kernel.queries) - 1), TRUE)
    keys = (kernel.keys,)
    covered, few = -(-max_volume(keys) // block) * block, block // 32
    by_row, by_key = _hoisted_terms(kernel)
    few_keys = at_vector(row, keys, slots.position("few_keys", covered // few), few)
    for name, terms, place in ("row_terms", by_row, row), ("key_terms", by_key, few_keys):
        b = Builder(name)
        for number, value in enumerate(place.all(terms)):
            _call(b, "terms.set", as_index(number), value.bitcast(dtypes.float32))
        slots.add(b)

    # In parts, so that what a score reads is at fixed offsets from one address.
    pair = slots.position("block", covered // block) * (block // 2)
    pair += slots.position("i / 2", block // 8) * 4 + slots.position("lane % 4", 4)
    softmax, products = isinstance(kernel, Attention), [each.node for each in kernel.products]
    kept = kernel.kept if isinstance(kernel, Attention) else TRUE
    masked = -math.inf if softmax else 0.0
    for name, score, place in (
        ("edge", kernel.score, at_vector(row, keys, pair, 2)),
        ("inner", kernel.inner_score, row.at(keys, pair * 2 + lanes(2), TRUE)),
    ):
        b = Builder(f"{name}_score")
        at = _given(b, place, "scores.product", products, (2,))
        at = _given(b, _given(b, at, "scores.key_term", by_key, (2,)), "scores.row_term", by_row)
        _call(b, "scores.set", at.guard(keys).where(at(_unrounded(kernel, score)), masked))
        slots.add(b, approximate=not softmax)

        b = Builder(f"{name}_dropout")
        if kept is not TRUE:  # by then, the weights have replaced the product
            at = _given(b, place, "scores.product", products, (2,))
            _call(b, "scores.set", at(kept.where(products[0], 0)))
        slots.add(b)

    b = Builder("save")
    if isinstance(kernel, Attention):
        statistics = [kernel.row_max, kernel.row_sum]
        known = _given(b, point.at(kernel.queries, query), "statistics.get", statistics)
        b.store_all(known.all(kernel.row_stores))
    slots.add(b)
    return {"row_count": len(by_row), "key_count": len(by_key), "dropout": int(kept is not TRUE)}


def _unrounded(kernel: FlashAttention, score: UOp) -> UOp:
    """`score` without its last rounding, which the template makes anyway."""
    casts = score.op is Ops.CAST and score.src[0].op is Ops.CAST
    if isinstance(kernel, AttentionBackward) and casts and score.src[0].dtype is kernel.value.dtype:
        return score.src[0].src[0].cast(score.dtype)
    return score


def _hoisted_terms(kernel: FlashAttention) -> tuple[list[UOp], list[UOp]]:
    """The largest parts of the score that read memory and depend only on the row, or on the key.

    A word of dropout's bits counts as a key's, where a warp's rows all share it.
    """
    products = {product.node for product in kernel.products}

    def is_term(node: UOp) -> bool:
        if node.dtype not in (dtypes.float32, dtypes.uint32):
            return False
        parts = node.toposort()
        if not products.isdisjoint(parts) or not any(part.op is Ops.LOAD for part in parts):
            return False
        return kernel.keys not in node.ranges or _is_same_in_a_warp(node, kernel.queries[0])

    outer = toposort([kernel.inner_score], lambda node: not (node in products or is_term(node)))
    sources = dict.fromkeys(source for node in outer for source in node.src)
    terms = [node for node in sources if is_term(node)]
    by_key = [node for node in terms if kernel.keys in node.ranges]
    return [node for node in terms if node not in by_key][:_MOST_TERMS], by_key[:_MOST_TERMS]


def _is_same_in_a_warp(node: UOp, query: UOp) -> bool:
    within = UOp.variable("row in a warp", 0, _WARP_ROWS - 1)
    return within not in node.substitute({query: query * _WARP_ROWS + within}).simplify().toposort()


def _call(b: Builder, function: str, *arguments: UOp) -> None:
    b.effect(Ops.INTRINSIC, dtypes.void, *arguments, arg=Intrinsic(function))


def _given(
    b: Builder, point: Point, getter: str, nodes: list[UOp], shape: tuple[int, ...] = ()
) -> Point:
    """`point` with the nth of `nodes` replaced by the C++ call `getter(n)`."""
    for number, node in enumerate(nodes):
        call = Intrinsic(getter, shape)
        value = b.effect(Ops.INTRINSIC, dtypes.float32, as_index(number), arg=call)
        point = point.knowing(node, value.bitcast(node.dtype))
    return point
