"""Softmax attention and its backward pass, which flash attention computes with no score stored.

Queries are (..., M, depth), keys (..., N, depth) and values (..., N, width). A *score body* is an
elementwise expression of scalar `argument`s: first the products of queries and keys, and then the
captured operands, such as masks, which broadcast to (..., M, N).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from loomgrad.dtype import DType, accumulator_of, least_upper_dtype
from loomgrad.ops.autodiff import vjp
from loomgrad.ops.batching import along_axes, over_leading_axes
from loomgrad.ops.flash import FlashBackward, FlashForward, apply_body, argument, scores_shape
from loomgrad.ops.products import matmul
from loomgrad.ops.registry import ValueType, operation
from loomgrad.uop import tensors
from loomgrad.uop.graph import TRUE, UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.placement import batched_placement
from loomgrad.uop.shapes import env_of, left_pad


def _scores(body: UOp, factors: Sequence[UOp], captured: Sequence[UOp]) -> UOp:
    """A body applied to whole tensors. `factors` has a pair for each of its products."""
    pairs = zip(factors[::2], factors[1::2], strict=True)
    products = [matmul(a, tensors.transpose(b), _wide(body, *factors)) for a, b in pairs]
    return apply_body(body, [*products, *captured])


def _wide(*nodes: UOp) -> DType:
    return accumulator_of(least_upper_dtype(*[each.dtype for each in nodes]))


def _weighted(weights: UOp, value: UOp) -> UOp:
    """As in the fused kernels, weights are rounded to the dtype of the values."""
    rounded = weights.cast(value.dtype) if value.dtype.itemsize == 2 else weights
    return matmul(rounded, value, _wide(weights, value))


def _or_zero(attends: UOp, x: UOp) -> UOp:
    return x if attends is TRUE else attends.where(x, 0)


def _softmax_parts(scores: UOp) -> tuple[UOp, UOp, UOp]:
    """exp(score - row max), the row max and the row scale."""
    row_max = tensors.reduce(scores, Ops.MAX, [len(scores.shape) - 1])
    powers = (scores - row_max).alu(Ops.EXP)
    return powers, row_max, tensors.reduce(powers, Ops.ADD, [len(scores.shape) - 1]).alu(Ops.RECIP)


@operation("attention", symbolic=True)
def attention(
    query: UOp, key: UOp, value: UOp, attends: UOp, *captured: UOp, score: UOp, dtype: DType
) -> list[UOp]:
    """`softmax(score(query @ keyᵀ, *captured)) @ value` in `dtype`, and each row's statistics.

    Those are a row max, and the row scale 1 / Σ exp(score - row max). Their log-sum-exp alone would
    lose the sum where a mask adds a huge finite number. Any shift may stand for the row max, so no
    gradient flows through it. A row is all zeros where the column `attends` is false.
    """
    shape = scores_shape((query, key), (value,), (attends, *captured))
    powers, row_max, row_scale = _softmax_parts(_scores(score, (query, key), captured))
    result = _or_zero(attends, _weighted(powers * row_scale, value)).cast(dtype)
    rows = (tensors.expand(_or_zero(attends, x), (*shape[:-1], 1)) for x in (row_max, row_scale))
    return [result, *rows]


@attention.register_types
def _types(
    query: UOp, key: UOp, value: UOp, *others: UOp, score: UOp, dtype: DType
) -> list[ValueType]:
    *rows, _ = scores_shape((query, key), (value,), others)
    return [((*rows, value.shape[-1]), dtype), *[((*rows, 1), score.dtype)] * 2]


@attention.register_vjp
def attention_gradients(
    gs: Sequence[UOp | None],
    results: Sequence[UOp],
    *operands: UOp,
    score: UOp,
    dtype: DType,
    factor: UOp | None = None,
) -> list[UOp | None]:
    """`factor` is a body by which the weights were multiplied, as dropout does."""
    (g, _, of_scale), (result, row_max, row_scale) = gs, results
    query, key, value, attends, *captured = operands
    g = tensors.full_like(result, 0) if g is None else tensors.as_stored(g)
    of_scale = None if of_scale is None else of_scale * row_scale

    def row_sums(terms: UOp) -> UOp:
        delta = tensors.reduce(terms, Ops.ADD, [len(terms.shape) - 1])
        return delta if of_scale is None else delta + of_scale

    @functools.cache
    def exact_rows() -> list[UOp]:
        """From stored scores, whose own sums cancel more exactly along a row."""
        _, *statistics = _softmax_parts(_or_zero(attends, _scores(score, (query, key), captured)))
        given = [_or_zero(attends, each) for each in statistics]
        weights = _scores(weights_body(score, 1, 3, factor), (query, key), (*given, *captured))
        return [*given, row_sums(weights * matmul(g, tensors.transpose(value), score.dtype))]

    def of_captured(slot: int, x: UOp) -> UOp:
        body, factors = _gradient_body(score, slot, x.dtype, factor), (query, key, g, value)
        if x.shape[-2:] != (query.shape[-2], key.shape[-2]) or 1 in x.shape[-2:]:
            return _scores(body, factors, (*exact_rows(), *captured))
        summed = tuple(at for at, size in enumerate(left_pad(x.shape, len(g.shape))) if size == 1)
        body = body.cast(score.dtype)
        total: UOp = summed_scores(*factors, *rows, *captured, score=body, axes=summed)
        return total

    # Σ softmax · (g @ valueᵀ) over a row is Σ g · result, which needs no scores.
    rows = row_max, row_scale, row_sums(g.cast(score.dtype) * result.cast(score.dtype))
    parts = attention_backward(query, key, value, g, *rows, *captured, score=score, factor=factor)
    pairs = zip(parts, operands, strict=False)
    found = [tensors.sum_to(part, x.shape).cast(x.dtype) for part, x in pairs]
    return [*found, None] + [
        of_captured(slot, x) if x.dtype.is_float and x.device is not None else None
        for slot, x in enumerate(captured, 1)
    ]


@operation("attention_backward", symbolic=True)
def attention_backward(
    query: UOp, key: UOp, value: UOp, g: UOp, *captured: UOp, score: UOp, factor: UOp | None = None
) -> list[UOp]:
    """The gradients of query, key and value, for each batch, recomputing the weights.

    Before `attention`'s captured operands come its statistics, and each row's Σ g · result.
    """
    row_max, row_scale, _, *others = captured
    both: dict[str, Any] = {"score": _gradient_body(score, 0, score.dtype, factor), "products": 2}
    weights: dict[str, Any] = {"score": weights_body(score, 1, 3, factor), "products": 1}
    return [
        score_product(key, query, key, g, value, *captured, **both, transposed=False),
        score_product(query, query, key, g, value, *captured, **both, transposed=True),
        score_product(g, query, key, row_max, row_scale, *others, **weights, transposed=True),
    ]


@attention_backward.register_types
def _backward_types(
    query: UOp, key: UOp, value: UOp, g: UOp, *_: UOp, score: UOp, factor: UOp | None = None
) -> list[ValueType]:
    batch = g.shape[:-2]
    return [((*batch, *each.shape[-2:]), score.dtype) for each in (query, key, value)]


def _renumbered(score: UOp, first: int) -> UOp:
    """The body, with its captured operands numbered from `first`."""
    slots = {node: int(node.arg.name[1:]) for node in score.toposort() if node.op is Ops.DEFINE_VAR}
    moved = {node: argument(first + at - 1, node.dtype) for node, at in slots.items() if at}
    return score.substitute(moved)


@functools.lru_cache(maxsize=256)
def weights_body(score: UOp, statistics: int, captured: int, factor: UOp | None = None) -> UOp:
    """The softmax's weights, given the first slots of the statistics and the captured operands."""
    row_max, row_scale = argument(statistics, score.dtype), argument(statistics + 1, score.dtype)
    weights = (_renumbered(score, captured) - row_max).alu(Ops.EXP) * row_scale
    return weights if factor is None else weights * _renumbered(factor, captured)


@functools.lru_cache(maxsize=256)
def _gradient_body(score: UOp, slot: int, dtype: DType, factor: UOp | None) -> UOp:
    """The gradient of one of `score`'s arguments, as a body of `attention_backward`'s operands."""
    of_weights, delta = argument(1, score.dtype), argument(4, score.dtype)
    of_weights = of_weights if factor is None else of_weights * _renumbered(factor, 5)
    of_score = weights_body(score, 2, 5) * (of_weights - delta)
    wanted = argument(slot and slot + 4, dtype)
    return vjp({_renumbered(score, 5): of_score}, [wanted]).get(wanted, wanted.const_like(0))


@operation("summed_scores", symbolic=True)
def summed_scores(*operands: UOp, score: UOp, axes: tuple[int, ...]) -> UOp:
    """Scores of two products, summed over some of the batch's axes, as a bias's gradient is."""
    factors, captured = operands[:4], operands[4:]
    scores = tensors.expand(_scores(score, factors, captured), scores_shape(factors, (), captured))
    return tensors.reduce(scores, Ops.ADD, axes)


@summed_scores.register_types
def _summed_types(*operands: UOp, score: UOp, axes: tuple[int, ...]) -> list[ValueType]:
    shape = scores_shape(operands[:4], (), operands[4:])
    return [(tuple(1 if at in axes else size for at, size in enumerate(shape)), score.dtype)]


@operation("score_product", symbolic=True)
def score_product(value: UOp, *operands: UOp, score: UOp, products: int, transposed: bool) -> UOp:
    """Scores, or their transpose, times `value`. The operands start with pairs of factors."""
    factors, captured = operands[: 2 * products], operands[2 * products :]
    shape = scores_shape(factors, (value,), captured)
    scores = tensors.expand(_scores(score, factors, captured), shape)
    return _weighted(tensors.transpose(scores) if transposed else scores, value)


@score_product.register_types
def _product_types(
    value: UOp, *operands: UOp, score: UOp, products: int, transposed: bool
) -> list[ValueType]:
    *batch, m, n = scores_shape(operands[: 2 * products], (value,), operands[2 * products :])
    return [((*batch, n if transposed else m, value.shape[-1]), score.dtype)]


attention.register_fixed_sizes(lambda *operands: [each.shape[-1] for each in operands[:3]])
for _each in (attention, attention_backward, score_product):
    _each.register_batching(over_leading_axes)
summed_scores.register_batching(along_axes)
attention.register_loop(FlashForward)
score_product.register_loop(FlashBackward)
attention.register_sharding(lambda *operands, **_: batched_placement(operands, 2))
score_product.register_sharding(lambda *operands, **_: batched_placement(operands, 2))


def scaled_dot_product_attention(
    query: UOp, key: UOp, value: UOp, mask: UOp | None = None, is_causal: bool = False
) -> UOp:
    """`softmax(query @ keyᵀ / sqrt(depth) + mask) @ value`, of floats.

    A bool mask selects, and a query that may attend to nothing gives zeros.
    """
    operands, attributes = attention_arguments(query, key, value, mask, is_causal)
    result: UOp = attention(*operands, **attributes)[0]
    return result


def attention_arguments(
    query: UOp, key: UOp, value: UOp, mask: UOp | None, is_causal: bool, scale: float | None = None
) -> tuple[list[UOp], dict[str, Any]]:
    """The operands and attributes of `attention` for `scaled_dot_product_attention`."""
    dtype = least_upper_dtype(query.dtype, key.dtype, value.dtype)
    wide = _wide(query, key, value, *[mask] if mask is not None and mask.dtype.is_float else [])
    *_, m, n = shape = scores_shape((query, key), (value,), [] if mask is None else [mask])
    query = tensors.expand(query, (*query.shape[:-2], m, query.shape[-1]))
    key = tensors.expand(key, (*key.shape[:-2], n, key.shape[-1]))
    depth: Any = query.shape[-1]
    depth = env.fixed(depth) if (env := env_of(depth)) else depth
    scale = 1 / math.sqrt(max(depth, 1)) if scale is None else scale
    score, attends = argument(0, wide) * scale, TRUE
    if is_causal:
        mask = tensors.positions(shape[-2:], 1) - tensors.positions(shape[-2:], 0) <= 0
    elif mask is not None:
        allowed = mask.ne(-math.inf) if mask.dtype.is_float else mask
        attends = tensors.reduce(allowed, Ops.MAX, range(len(mask.shape))[-1:])
    if mask is not None:
        given = argument(1, mask.dtype)
        score = score + given.cast(wide) if mask.dtype.is_float else given.where(score, -math.inf)
    masks = [] if mask is None else [mask]
    return [query, key, value, attends, *masks], {"score": score, "dtype": dtype}
