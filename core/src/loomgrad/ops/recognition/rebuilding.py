"""Builds the `attention` for a formula: sorts its ranges into axes, and moves each term there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from loomgrad.dtype import DType, accumulator_of, least_upper_dtype
from loomgrad.ops.attentions import attention
from loomgrad.ops.flash import apply_body, argument
from loomgrad.ops.recognition.formulas import Formula
from loomgrad.ops.recognition.terms import DeclinedError, Term
from loomgrad.uop import tensors
from loomgrad.uop.args import Slice
from loomgrad.uop.graph import TRUE, UOp
from loomgrad.uop.indexing import Index, ranges_in
from loomgrad.uop.linear import Linear
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import extent, split_digits, volume
from loomgrad.uop.shapes import broadcast, size_hint, tidy

_Form: TypeAlias = tuple[dict[UOp, UOp], UOp | None]
"""A coefficient for each product, and what is added to them."""


class _Axes:
    """The formula's ranges, split until every index is a plain sum of them: a batch that was
    flattened for a product has its parts again."""

    def __init__(self, formula: Formula) -> None:
        queries, keys, depths = zip(*formula.products.values(), strict=True)
        scored = formula.score_terms
        terms, own = [formula.value, *scored], ranges_in(formula.root.at)
        whole = UOp.sink(*[UOp.sink(*term.at) for term in terms])
        split, self.digits = split_digits(whole, [*own, formula.keys, *depths])
        self._index = {term: each.src for term, each in zip(terms, split.src, strict=True)}
        self.result = [digit for axis in own for digit in self.digits[axis]]
        self.query = self._longest(lacked_by=[formula.value, *keys], had_by=queries)
        self.width = self._longest(lacked_by=scored, had_by=[formula.value])
        if not self.width:
            raise DeclinedError("its values are not vectors")
        self.batch = [(digit,) for digit in self.result if digit not in self.query + self.width]

    def _longest(self, lacked_by: Sequence[Term], had_by: Sequence[Term]) -> Index:
        lacked, had = (
            UOp.sink(*[entry for term in terms for entry in self._index[term]]).ranges
            for terms in (lacked_by, had_by)
        )
        found = [digit for digit in self.result if digit in had and digit not in lacked]
        return tuple(sorted(found, key=lambda digit: size_hint(extent(digit)))[-1:])

    def matrix(self, term: Term, rows: Index, columns: Index, is_full: bool = True) -> UOp:
        """`term` as a tensor with the batch axes and two more. Unless `is_full`, they broadcast."""
        if not term.node.shape and not is_full:
            return term.node
        node, digits = _by_digit(term.node, self._index[term])
        groups = [*self.batch, rows, columns]
        order = [digit for group in groups for digit in group]
        if not set(digits) <= set(order):
            raise DeclinedError("an operand varies along an axis that it may not")
        node = tensors.permute(node, [digits.index(each) for each in order if each in digits])
        node = tensors.reshape(node, tuple(extent(x) if x in digits else 1 for x in order))
        kept = [
            g for g in groups if not set(g).isdisjoint(digits) or (is_full and g in (rows, columns))
        ]
        sizes = tuple(extent(x) if group in kept else 1 for group in groups for x in group)
        shape = tuple(volume(group) if group in kept else 1 for group in groups)
        return tensors.reshape(tensors.expand(node, sizes), shape)

    def as_written(self, result: UOp, like: UOp) -> UOp:
        order = [digit for group in (*self.batch, self.query, self.width) for digit in group]
        sizes = (*map(volume, self.batch), *result.shape[-2:])
        result = tensors.reshape(tensors.expand(result, sizes), tuple(map(extent, order)))
        moved = tensors.permute(result, [order.index(digit) for digit in self.result])
        return tensors.split(tensors.reshape(moved, like.shape), like.axis)


def _by_digit(node: UOp, index: Index) -> tuple[UOp, list[UOp]]:
    """The elements at `index`, with an axis for each of its ranges; and those ranges."""
    slices, digits = [], list[UOp]()
    for entry in index:
        steps, start = Linear.of(entry)
        own, size = sorted(steps, key=steps.__getitem__), 1
        for digit in own:
            if digit.op is not Ops.RANGE or digit in digits or steps[digit] != size:
                raise DeclinedError("its scores are sliced or reshaped unevenly")
            size = tidy(extent(digit) * size)  # type: ignore[assignment]
        slices.append(Slice(start, size))
        digits += reversed(own)
    return tensors.reshape(tensors.shrink(node, slices), tuple(map(extent, digits))), digits


def as_attention(formula: Formula) -> UOp:
    """A node that is equal to the formula's root."""
    axes, root = _Axes(formula), formula.root.node
    keys = axes.digits[formula.keys]
    value = axes.matrix(formula.value, keys, axes.width)
    captured = {
        name: axes.matrix(term, axes.query, keys, False) for name, term in formula.captured.items()
    }
    factors = {
        name: (axes.matrix(q, axes.query, axes.digits[d]), axes.matrix(k, keys, axes.digits[d]))
        for name, (q, k, d) in formula.products.items()
    }
    score = formula.score
    wide = accumulator_of(least_upper_dtype(score.dtype, value.dtype, *[x.dtype for x in factors]))
    if len(factors) > 1:
        score, factors = _as_one_product(score, factors, captured, wide)
    ((product, (query, key)),) = factors.items()
    used = [name for name in captured if name in score.toposort()]
    renamed = {name: argument(slot, name.dtype) for slot, name in enumerate(used, 1)}
    renamed[product] = argument(0, wide).cast(product.dtype)
    score, operands = score.substitute(renamed).cast(wide), [captured[name] for name in used]
    attends = TRUE if formula.sink is None else _sees_a_key(score, operands, root)
    query, key, value = (tensors.to_device(each, root.device) for each in (query, key, value))
    result, row_max, row_scale = attention(
        query, key, value, attends, *operands, score=score, dtype=root.dtype
    )
    if formula.sink is not None:  # which takes its share of the weight from all keys alike
        sink = axes.matrix(formula.sink, axes.query, keys, False).cast(wide)
        log_sum_exp = row_max - attends.where(row_scale, 1).alu(Ops.LOG)
        result = (result.cast(wide) * (log_sum_exp - sink).alu(Ops.SIGMOID)).cast(root.dtype)
    return axes.as_written(result, root)


def _sees_a_key(score: UOp, captured: list[UOp], root: UOp) -> UOp:
    """Beside a sink, a row whose keys are all masked is zeros and not NaN."""
    if not any(each.shape for each in captured):
        return TRUE
    allowed = apply_body(score, [score.const_like(0), *captured]).ne(-math.inf)
    last = len(allowed.shape) - 1
    return tensors.reduce(tensors.to_device(allowed, root.device), Ops.MAX, [last])


def _as_one_product(
    score: UOp, factors: dict[UOp, tuple[UOp, UOp]], captured: dict[UOp, UOp], wide: DType
) -> tuple[UOp, dict[UOp, tuple[UOp, UOp]]]:
    """q₁·k₁ + q₂·k₂ is one product, of the queries and of the keys joined along their depth."""
    scales = {name for name, each in captured.items() if each.shape[-1:] in ((), (1,))}
    forms: dict[UOp, _Form | None] = {}
    for node in score.toposort():
        forms[node] = _linear_form(node, forms, factors, scales, wide)
    others = [node for node, form in forms.items() if form is None]
    sums = {x for x in (score, *[x for node in others for x in node.src]) if (forms[x] or [{}])[0]}
    if len(sums) != 1 or (form := forms[total := sums.pop()]) is None:
        raise DeclinedError("its products are not simply added")
    (coefficients, rest), product = form, UOp.variable("joined", wide.min, wide.max, wide)
    queries, keys = map(list, zip(*map(factors.__getitem__, coefficients), strict=True))
    if len(common := set(coefficients.values())) == 1:
        joined = product * common.pop()
    else:
        scaled = zip(queries, coefficients.values(), strict=True)
        queries = [(q.cast(wide) * c.substitute(captured)).cast(q.dtype) for q, c in scaled]
        joined = product
    joined = (joined if rest is None else joined + rest).cast(total.dtype)
    return score.substitute({total: joined}), {product: (_joined(queries), _joined(keys))}


def _linear_form(
    node: UOp,
    forms: dict[UOp, _Form | None],
    products: dict[UOp, tuple[UOp, UOp]],
    scales: set[UOp],
    wide: DType,
) -> _Form | None:
    """None unless `node` is linear in the products, with coefficients that are made of `scales`."""
    if node in products:
        return {node: UOp.const(wide, 1)}, None
    parts = [form for source in node.src if (form := forms[source]) is not None]
    if len(parts) < len(node.src):
        return None
    if not any(coefficients for coefficients, _ in parts):
        return {}, node.cast(wide)
    if node.op is Ops.CAST and node.dtype.is_float and node.dtype.itemsize > 1:
        return parts[0]
    if node.op in (Ops.ADD, Ops.SUB):
        (left, a), (right, b) = (
            parts[0],
            _scaled(parts[1], Ops.MUL, -1 if node.op is Ops.SUB else 1),
        )
        both = {x: left[x] + right[x] for x in left if x in right}
        return left | right | both, a if b is None else b if a is None else a + b
    for at in {Ops.MUL: (0, 1), Ops.FDIV: (0,)}.get(node.op, ()):
        if node.src[1 - at] in scales:
            return _scaled(parts[at], node.op, node.src[1 - at].cast(wide))
    return None


def _scaled(form: _Form, op: Ops, by: UOp | int) -> _Form:
    coefficients, rest = form
    scaled = {name: each.alu(op, by).simplify() for name, each in coefficients.items()}
    return scaled, None if rest is None else rest.alu(op, by)


def _joined(factors: list[UOp]) -> UOp:
    rows = broadcast(*[each.shape[:-1] for each in factors])
    dtype = least_upper_dtype(*[each.dtype for each in factors])
    pieces = [tensors.expand(each.cast(dtype), (*rows, each.shape[-1])) for each in factors]
    return tensors.concatenate(pieces, len(rows))
