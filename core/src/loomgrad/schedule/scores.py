"""Builds ATTEND nodes, whose scores exist only inside their kernels.

Scores are (..., rows, keys). Factors are (..., rows, 1, depth) and (..., 1, keys, depth), the value
is (..., 1, width, keys), and the result (..., rows, width, 1). In the scores, an EMPTY stands for
each product of two factors.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from loomgrad.dtype import DType, dtypes
from loomgrad.uop import tensors
from loomgrad.uop.args import Shape
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import ELEMENTWISE, Ops
from loomgrad.uop.shapes import left_pad


class Factors(NamedTuple):
    """A product of `query` and `key`, and the dtype in which it enters the scores."""

    query: UOp
    key: UOp
    dtype: DType

    def transposed(self) -> Factors:
        return Factors(last_axes(self.key, 1, 0, 2), last_axes(self.query, 1, 0, 2), self.dtype)


def last_axes(x: UOp, *order: int) -> UOp:
    """`x` with its last axes in this order."""
    x = tensors.reshape(x, left_pad(x.shape, len(order)))
    first = len(x.shape) - len(order)
    return tensors.permute(x, (*range(first), *[first + axis for axis in order]))


def elementwise_under(scores: UOp) -> list[UOp]:
    return toposort([scores], lambda node: _is_within(node, scores))


def has_more_ops(scores: UOp, most: int) -> bool:
    """Whether over `most` nodes are `elementwise_under` it. The walk ends there."""
    found, pending = set[UOp](), [scores]
    while pending and len(found) <= most:
        if (node := pending.pop()) not in found and _is_within(node, scores):
            found.add(node)
            pending += node.src
    return len(found) > most


def _is_within(node: UOp, scores: UOp) -> bool:
    return node.op in ELEMENTWISE and node.shape == scores.shape


def leaves_of(scores: UOp) -> list[UOp]:
    """What `scores` is an elementwise expression of."""
    chain = dict.fromkeys(elementwise_under(scores))
    sources = [source for node in chain for source in node.src] or [scores]
    return [source for source in dict.fromkeys(sources) if source not in chain]


def attend(
    scores: UOp, value: UOp, products: Mapping[UOp, Factors], softmax: bool, transposed: bool
) -> UOp:
    """Weighs `value` by `scores`, or by their transpose. `products` are among their leaves."""
    turn: Callable[[UOp], UOp] = (lambda x: last_axes(x, 1, 0)) if transposed else (lambda x: x)
    rebuilt = {leaf: turn(leaf) if leaf.shape else leaf for leaf in leaves_of(scores)}
    factors: list[UOp] = []
    for number, (leaf, product) in enumerate(products.items()):
        rebuilt[leaf] = _stand_in(rebuilt[leaf].shape, number).cast(product.dtype)
        factors += (product.transposed() if transposed else product)[:2]
    for node in elementwise_under(scores):
        sources = [rebuilt[source] for source in node.src]
        rebuilt[node] = (
            sources[0].cast(node.dtype) if node.op is Ops.CAST else node.with_src(*sources)
        )
    weights = rebuilt[scores].cast(dtypes.float32)
    return UOp(Ops.ATTEND, dtypes.float32, (weights, value, *factors), softmax)


def _stand_in(shape: Shape, number: int) -> UOp:
    return UOp(Ops.EMPTY, dtypes.float32, (), shape, tag=f"product {number}")


def products_in(attend: UOp) -> Sequence[UOp]:
    """The EMPTYs that stand for the products in an ATTEND's scores."""
    return [_stand_in(attend.src[0].shape, number) for number in range(len(attend.src) // 2 - 1)]


def score_nodes(attend: UOp) -> set[UOp]:
    """The nodes that are computed from those products."""
    found = set(products_in(attend))
    for node in elementwise_under(attend.src[0]):
        if not found.isdisjoint(node.src):
            found.add(node)
    return found


def attend_under(statistic: UOp) -> UOp:
    node = statistic
    while node.op is not Ops.ATTEND:
        node = node.src[0]
    return node
