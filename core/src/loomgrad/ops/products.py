"""`dot`, the sum of products behind every matrix product, einsum and convolution."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

from loomgrad.dtype import DType, Scalar, accumulator_of, least_upper_dtype
from loomgrad.ops.batching import along_axes
from loomgrad.ops.registry import Loop, Read, ValueType, operation
from loomgrad.uop import tensors
from loomgrad.uop.args import Shape
from loomgrad.uop.graph import UOp
from loomgrad.uop.indexing import Index, broadcast_index, fresh_index, ranges_used, reduced_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import broadcast, count_hint, left_pad

_MOST_FACTORS = 8
_LONGEST_UNROLLED = 4  # terms, up to which a sum is written out rather than tiled


@operation("dot", symbolic=True)
def dot_op(a: UOp, b: UOp, *, axes: tuple[int, ...], dtype: DType) -> UOp:
    """Broadcasts and multiplies in `dtype`, and sums `axes` down to size 1."""
    return tensors.reduce(a.cast(dtype) * b.cast(dtype), Ops.ADD, axes)


@dot_op.register_types
def _types(a: UOp, b: UOp, *, axes: tuple[int, ...], dtype: DType) -> list[ValueType]:
    sizes = enumerate(broadcast(a.shape, b.shape))
    return [(tuple(1 if axis in axes else size for axis, size in sizes), dtype)]


@dot_op.register_vjp
def _vjp(g: UOp, _: UOp, a: UOp, b: UOp, *, axes: tuple[int, ...], dtype: DType) -> list[UOp]:
    def for_factor(x: UOp, other: UOp) -> UOp:
        shape = left_pad(x.shape, len(g.shape))
        part = dot(g, other, [axis for axis, size in enumerate(shape) if size == 1], dtype)
        return tensors.reshape(tensors.expand(part, shape), x.shape).cast(x.dtype)

    return [for_factor(a, b), for_factor(b, a)]


def dot(a: UOp, b: UOp, axes: Iterable[int], dtype: DType | None = None) -> UOp:
    """The sum of `a * b` over `axes`, which keep size 1. `dtype` is that of the accumulator."""
    dtype = dtype or accumulator_of(least_upper_dtype(a.dtype, b.dtype))
    shape = broadcast(a.shape, b.shape)
    summed = tuple(sorted(axis % len(shape) for axis in axes if shape[axis] != 1))
    if not summed:
        return a.cast(dtype) * b.cast(dtype)
    node: UOp = dot_op(tensors.as_stored(a), tensors.as_stored(b), axes=summed, dtype=dtype)
    return node


def matmul(a: UOp, b: UOp, dtype: DType | None = None) -> UOp:
    """`a @ b` for matrices, or batches of them. The result has the accumulator's `dtype`."""
    rows, columns = tensors.unsqueeze(a, -2), tensors.unsqueeze(tensors.transpose(b), -3)
    total = dot(rows, columns, [-1], dtype)
    return tensors.reshape(total, total.shape[:-1])


dot_op.register_batching(along_axes)


@dot_op.register_loop
class _Gemm(Loop):
    def sizes(self, node: UOp) -> Shape:
        shape = broadcast(*[each.shape for each in node.src])
        return tuple(shape[axis] for axis in node.arg.keywords["axes"])

    def reads(self, node: UOp, index: Index, loop: Index) -> list[Read]:
        at = reduced_index(index, node.arg.keywords["axes"], loop)
        terms = count_hint(node.shape) * count_hint(self.sizes(node))
        counts = [count_hint(each.shape) for each in node.src]
        return [
            Read(broadcast_index(at, each.shape), count, reuse=terms / count)
            for each, count in zip(node.src, counts, strict=True)
        ]

    def elements(self, node: UOp, operands: list[UOp], index: Index, loop: Index) -> list[UOp]:
        a, b = (each.cast(node.dtype) for each in operands)
        return [UOp(Ops.REDUCE, node.dtype, (a * b, *loop), Ops.ADD)]


def is_gemm(node: UOp) -> bool:
    """Whether a `dot` is long enough for tiles, and uses each factor for several results."""
    shape = broadcast(*[each.shape for each in node.src])
    sizes = [shape[axis] for axis in node.arg.keywords["axes"]]
    if 0 in shape or (UOp not in map(type, sizes) and count_hint(sizes) <= _LONGEST_UNROLLED):
        return False
    index = fresh_index(shape, 0)
    summed = {index[axis] for axis in node.arg.keywords["axes"]}
    a, b = (ranges_used(each, broadcast_index(index, each.shape)) for each in node.src)
    return bool(a - b - summed and b - a - summed and a & b & summed)


class WrittenDot(NamedTuple):
    product: UOp
    scaled: UOp
    """The `dot` with the sum's constant factors applied."""
    factors: list[UOp]
    """The other factors, as they were written."""


def as_dot(total: UOp, see: Callable[[UOp], UOp] = lambda node: node) -> WrittenDot | None:
    """A hand-written sum of products as a `dot`.

    `see` looks through the nodes that only stand for another.
    """
    if total.arg.op is not Ops.ADD:
        return None
    factors, scales = _factors(total.src[0], see)
    written = factors.copy()
    while len(factors) > 2:  # join the two whose product is smallest
        pairs = itertools.combinations(factors, 2)
        a, b = min(pairs, key=lambda pair: count_hint(broadcast(pair[0].shape, pair[1].shape)))
        factors[factors.index(a)] = a.cast(total.dtype) * b.cast(total.dtype)
        factors.remove(b)
    if len(factors) < 2 or broadcast(*[each.shape for each in factors]) != total.src[0].shape:
        return None
    product = dot(factors[0], factors[1], total.arg.axes, total.dtype)
    return WrittenDot(product, functools.reduce(operator.mul, scales, product), written)


def _factors(terms: UOp, see: Callable[[UOp], UOp]) -> tuple[list[UOp], list[Scalar]]:
    """What multiplies to `terms`. Only a product that is larger than its factors is opened."""
    found, scales, node = list[UOp](), list[Scalar](), terms
    for _ in range(_MOST_FACTORS):
        node = see(node)
        whole = [each for each in node.src if each.shape == terms.shape]
        others = [each for each in node.src if each not in whole]
        constant = see(others[0]) if len(others) == len(whole) == 1 else node
        scale = constant.arg if constant.op is Ops.CONST and math.isfinite(constant.arg) else None
        if node.op is Ops.MUL and not whole:
            return [*node.src, *found], scales
        if node.op is Ops.MUL and len(whole) == 1 and scale is None:
            found += others
        elif node.op is Ops.MUL and scale is not None:
            scales.append(scale)
        elif node.op is Ops.FDIV and scale and whole[0] is node.src[0]:
            scales.append(1 / scale)
        elif node.op is Ops.NEG:
            scales.append(-1)
        elif not (node.op is Ops.CAST and _only_rounds(node)):
            break
        node = whole[0]
    plain = see(terms)
    plain = see(plain.src[0]) if plain.op is Ops.CAST and _only_rounds(plain) else plain
    return [*plain.src] if plain.op is Ops.MUL else [], []


def _only_rounds(cast: UOp) -> bool:
    """Whether leaving it out only makes a product more exact."""
    (source,), sizes = cast.src, range(2, max(cast.dtype.itemsize, 4) + 1)
    return all(each.dtype.is_float and each.dtype.itemsize in sizes for each in (cast, source))
