"""Recognises softmax attention, named or hand-written, so that its scores are never stored."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection

from loomgrad.dtype import dtypes
from loomgrad.plugin.target import Target
from loomgrad.schedule.costs import is_contraction
from loomgrad.uop.node import UOp, toposort
from loomgrad.uop.op import ELEMENTWISE, Ops
from loomgrad.uop.pattern import UPat
from loomgrad.uop.shapes import left_pad

_PRODUCT_TAG = "query · key"
_MOST_SCORE_OPS = 32


def _maybe_cast(pattern: UPat) -> UPat:
    return UPat.any(pattern, pattern.cast(dtypes.floats))


def _reduced(pattern: UPat, name: str) -> UPat:
    return UPat(Ops.REDUCE_AXIS, dtypes.float32, (pattern,), name=name)


_scores = UPat.var("scores")
_powers = UPat(Ops.EXP, src=(_scores - _reduced(_scores, "largest"),), name="powers")
_total = _reduced(UPat.var("powers"), "total")
_softmax = UPat.any(_powers * UPat(Ops.RECIP, src=(_total,)), _powers / _total)
_weights = _maybe_cast(UPat(Ops.RESHAPE, src=(_maybe_cast(_softmax),))).named("weights")
_ATTENTION = _reduced(UPat(Ops.MUL, src=(_weights, UPat.var("value"))), "result")
_PRODUCT = UPat(
    Ops.RESHAPE,
    src=(_maybe_cast(_reduced(UPat(Ops.MUL, src=(UPat.var("query"), UPat.var("key"))), "sum")),),
)


def recognise_attention(
    graph: UOp, wanted: set[UOp], target_of: Callable[[str], Target]
) -> tuple[UOp, set[UOp]]:
    """The graph with ATTEND where nothing else needs the scores, and `wanted` as it is there."""
    nodes = graph.toposort()
    found = [match for node in nodes for match in _ATTENTION.match(node, {})]
    if not found:
        return graph, wanted
    consumers: dict[UOp, set[UOp]] = defaultdict(set)
    for node in nodes:
        for source in node.src:
            consumers[source].add(node)
    fused = {}
    for match in found:
        widest = target_of(str(match["result"].device)).attention_width
        if (attend := _as_attend(match, widest, consumers, wanted)) is not None:
            fused[match["result"]] = attend
    rebuilt: dict[UOp, UOp] = {}
    for node in toposort([graph], sources=lambda node: fused.get(node, node).src):
        new = fused.get(node, node)
        rebuilt[node] = new.with_src(*[rebuilt[source] for source in new.src])
    return rebuilt[graph], {rebuilt[node] for node in wanted if node in rebuilt}


def _as_attend(
    match: dict[str, UOp], widest: int, consumers: dict[UOp, set[UOp]], wanted: Collection[UOp]
) -> UOp | None:
    result, scores = match["result"], match["scores"]
    chain = _elementwise_under(scores)
    leaves = {
        leaf for leaf in {scores}.union(*[n.src for n in chain]) if leaf.shape == scores.shape
    }
    products = [(leaf, factors) for leaf in leaves for factors in _PRODUCT.match(leaf, {})]
    if len(products) != 1 or len(chain) > _MOST_SCORE_OPS:
        return None
    product, factors = products[0]
    if not _fits(match | factors, widest):
        return None
    inner: set[UOp] = set()
    pending = [factors["sum"].src[0]]
    while pending:  # all that uses the product must lead to the result, and to nothing else
        if (node := pending.pop()) is not result and node not in inner:
            if node in wanted or node.op is Ops.SINK or len(inner) > 2 * _MOST_SCORE_OPS:
                return None
            inner.add(node)
            pending += consumers[node]
    stand_in = UOp(Ops.EMPTY, result.dtype, (), scores.shape, tag=_PRODUCT_TAG)
    rebuilt = {product: stand_in.cast(product.dtype)}
    for node in chain:
        rebuilt[node] = node.with_src(*[rebuilt.get(source, source) for source in node.src])
    beside = {match["value"]}.union(*[node.src for node in chain]) - rebuilt.keys()
    sources = rebuilt[scores], factors["query"], factors["key"], match["value"]
    return UOp(Ops.ATTEND, result.dtype, sources) if inner.isdisjoint(beside) else None


def _fits(nodes: dict[str, UOp], widest: int) -> bool:
    """Whether the axes are those of (..., queries, keys) scores, and the heads narrow enough."""
    result, summed, shape = nodes["result"], nodes["sum"], nodes["scores"].shape
    last = len(shape) - 1
    if last < 1 or summed.shape != (*shape, 1) or result.shape[:-2] != shape[:-1]:
        return False
    query, key = (left_pad(nodes[name].shape, last + 2) for name in ("query", "key"))
    return (
        (nodes["largest"].arg, nodes["total"].arg) == ((Ops.MAX, (last,)), (Ops.ADD, (last,)))
        and result.arg == summed.arg == (Ops.ADD, (last + 1,))
        and nodes["weights"].shape == (*shape[:-1], 1, shape[-1])
        and query[-2] == key[-3] == 1
        and query[-1] == key[-1]
        and all(isinstance(size, int) and size <= widest for size in (key[-1], result.shape[-2]))
        and is_contraction(result)
        and is_contraction(summed)
    )


def _elementwise_under(scores: UOp) -> list[UOp]:
    return toposort([scores], lambda node: node.op in ELEMENTWISE and node.shape == scores.shape)


def product_in(attend: UOp) -> UOp:
    """The EMPTY that stands for the product of query and key in an ATTEND's scores."""
    return UOp(Ops.EMPTY, attend.dtype, (), attend.src[0].shape, tag=_PRODUCT_TAG)


def score_nodes(attend: UOp) -> set[UOp]:
    """The nodes that are computed from that product, and so exist only inside the kernel."""
    found = {product_in(attend)}
    for node in _elementwise_under(attend.src[0]):
        if not found.isdisjoint(node.src):
            found.add(node)
    return found
