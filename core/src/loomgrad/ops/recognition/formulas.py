"""Reads an element as Σ exp(score - shifts) · value / Σ exp(score - shifts), however it is spelt.

The shifts cancel, so they may be any reductions of the scores that are the same for all keys.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from loomgrad.ops.flash import argument
from loomgrad.ops.products import dot_op
from loomgrad.ops.recognition.terms import DeclinedError, Term, Walker
from loomgrad.ops.registry import is_call
from loomgrad.uop.graph import ZERO, UOp, as_index
from loomgrad.uop.indexing import fresh_index
from loomgrad.uop.opcodes import ELEMENTWISE, Ops
from loomgrad.uop.ranges import extent, unravel
from loomgrad.uop.shapes import count_hint, product, tidy

_KEY_NUMBER = 64  # of the range over the keys; those over the products' depths follow
_MOST_TERMS, _DEEPEST = 400, 32  # in a score, with its masks


@dataclass
class Formula:
    """`score` is a body whose arguments stand for the `products` and the `captured` terms."""

    root: Term
    keys: UOp
    value: Term
    score: UOp = ZERO
    products: dict[UOp, tuple[Term, Term, UOp]] = field(default_factory=dict)
    """The query, the key and the range of their depth."""
    captured: dict[UOp, Term] = field(default_factory=dict)
    sink: Term | None = None
    """A further score in each row, which has no value."""
    written_products: list[UOp] = field(default_factory=list)
    interior: set[UOp] = field(default_factory=set)
    inputs: Collection[UOp] = ()

    @property
    def score_terms(self) -> list[Term]:
        factors = [term for query, key, _ in self.products.values() for term in (query, key)]
        return [*factors, *self.captured.values(), *filter(None, [self.sink])]


def read_formula(root: UOp) -> Formula | None:
    """None if `root` is no softmax times values."""
    return _Reader().read(Term(root, fresh_index(root.shape, 0)))


def _reduces(shift: UOp, scores: UOp) -> bool:
    """Whether `shift` is made from a reduction of as much as the scores, as a row max is.

    Any other may be a mask, whose size is meant to swallow the scores.
    """
    nearest = [shift]
    for _ in range(_DEEPEST):
        sums = [node for node in nearest if node.op is Ops.REDUCE_AXIS]
        if any(count_hint(node.src[0].shape) >= count_hint(scores.shape) for node in sums):
            return True
        sources = (x for node in nearest if node not in sums for x in node.src if x.dtype.is_float)
        nearest = list(dict.fromkeys(sources))[:_DEEPEST]
    return False


class _Reader(Walker):
    keys: UOp
    formula: Formula

    def read(self, root: Term) -> Formula | None:
        total, divisor = self._quotient(root)
        if not is_call(total.node, dot_op):
            return None
        self.keys, factors = self._factors(total, _KEY_NUMBER)
        for weights, value in factors, factors[::-1]:
            power, inner = self._quotient(weights)
            if power.node.op is Ops.EXP and not (divisor and inner):
                self.formula = Formula(root, self.keys, value, interior=self.visited)
                if (score := self._normalised(power, divisor or inner)) is not None:
                    return self._with_score(score)
        return None

    def _factors(self, total: Term, number: int) -> tuple[UOp, list[Term]]:
        """One range for all that a `dot` sums, and its two factors."""
        sizes = total.node.arg.operation.loop.sizes(total.node)
        summed = UOp.range(product(sizes), number)
        return summed, total.summed(total.node.arg.keywords["axes"], unravel(summed, sizes))

    def _quotient(self, term: Term) -> tuple[Term, Term | None]:
        term = self.see(term)
        if term.node.op is Ops.FDIV:
            return self.see(term.operands[0]), term.operands[1]
        pairs = [term.operands, term.operands[::-1]] if term.node.op is Ops.MUL else []
        for dividend, other in pairs:
            if (divisor := self._inverted(self.see(other))) is not None:
                return self.see(dividend), divisor
        return term, None

    def _inverted(self, term: Term) -> Term | None:
        if term.node.op is Ops.FDIV:
            one = self.see(term.operands[0]).node
            return term.operands[1] if one.op is Ops.CONST and one.arg == 1 else None
        return term.operands[0] if term.node.op is Ops.RECIP else None

    def _addends(self, term: Term) -> list[Term]:
        term = self.see(term)
        return list(map(self.see, term.operands)) if term.node.op is Ops.ADD else [term]

    def _shifted(self, power: Term) -> tuple[Term, Counter[Term]]:
        """The score under an EXP, and what is taken from all of its row."""
        score, shifts = power.operands[0], Counter[Term]()
        while (parts := self._difference(score)) is not None:
            if self.keys in self.see(parts[1]).ranges or not _reduces(parts[1].node, score.node):
                break
            score = parts[0]
            shifts.update(self._addends(parts[1]))
        return score, shifts

    def _difference(self, term: Term) -> list[Term] | None:
        """The a and b of a - b, or of a + -b."""
        term = self.see(term)
        for first, second in (
            [term.operands, term.operands[::-1]] if term.node.op is Ops.ADD else ()
        ):
            if (negated := self.see(second)).node.op is Ops.NEG:
                return [first, *negated.operands]
        return term.operands if term.node.op is Ops.SUB else None

    def _normalised(self, power: Term, divisor: Term | None) -> Term | None:
        """The score, if the power is divided by its row's sum or shifted by that sum's log."""
        score, shifts = self._shifted(power)
        if divisor is None:
            if len(logs := [each for each in shifts if each.node.op is Ops.LOG]) != 1:
                return None
            divisor, shifts = logs[0].operands[0], shifts - Counter(logs)
        addends = self._addends(divisor)
        for total, *others in (addends, addends[::-1]):
            for term, extra in self._row_terms(total):
                if term.node.op is not Ops.EXP:
                    continue
                theirs, their_shifts = self._shifted(term)
                if (self.see(theirs), their_shifts) == (self.see(score), shifts):
                    self.formula.sink = self._sink([*extra, *others], shifts)
                    return score
        return None

    def _row_terms(self, total: Term) -> Iterator[tuple[Term, list[Term]]]:
        """What a sum adds for each key, and for one more element at either end of the row."""
        if total.node.op is not Ops.REDUCE_AXIS or total.node.arg.op is not Ops.ADD:
            return
        axes, count = total.node.arg.axes, extent(self.keys)
        sizes = tuple(total.node.src[0].shape[axis] for axis in axes)

        def at(*entries: UOp) -> Term:
            return self.see(total.summed(axes, tuple(each.simplify() for each in entries))[0])

        if product(sizes) == count:
            yield at(*unravel(self.keys, sizes)), []
        elif sizes == (tidy(count + 1),):
            yield at(self.keys), [at(as_index(count))]
            yield at(self.keys + 1), [at(ZERO)]

    def _sink(self, extras: list[Term], shifts: Counter[Term]) -> Term | None:
        if not extras:
            return None
        if len(extras) == 1 and extras[0].node.op is Ops.EXP:
            sink, left = extras[0].operands[0], shifts.copy()
            while +left:
                if (seen := self.see(sink)).node.op is Ops.NEG:  # a sink of zero
                    sink, shift = Term(seen.node.const_like(0), ()), seen.operands[0]
                elif (parts := self._difference(seen)) is not None:
                    sink, shift = parts
                else:
                    break
                left.subtract(self._addends(shift))
            if not any(left.values()):
                return self._outside_the_row(sink)
        raise DeclinedError("its divisor has more than the sum of its row and one sink")

    def _outside_the_row(self, sink: Term) -> Term:
        """The piece that a sink was joined to the scores from, if it was."""
        seen = self.see(sink, skips_casts=False)
        is_widened = seen.node.op is Ops.CAST and seen.node.src[0].dtype < seen.node.dtype
        return self.see(seen.operands[0], skips_casts=False) if is_widened else seen

    def _with_score(self, score: Term) -> Formula:
        self._bodies: dict[Term, UOp | None] = {}
        if self.narrowest < max(self.formula.value.node.dtype.itemsize, 2):
            raise DeclinedError("its weights are rounded to less than its values' precision")
        if (body := self._body(score, 0)) is None:
            raise DeclinedError("its scores are not made from a product of queries and keys")
        self.formula.score = body
        self.formula.inputs = self.inputs_under([self.formula.value, *self.formula.score_terms])
        return self.formula

    def _body(self, term: Term, depth: int) -> UOp | None:
        """`term` as a score body. None if it has no product, and so may be captured whole."""
        term = self.see(term, skips_casts=False)
        if term not in self._bodies:
            self._bodies[term] = None
            if self.keys in term.ranges and len(self._bodies) < _MOST_TERMS and depth < _DEEPEST:
                self._bodies[term] = self._new_body(term, depth)
        return self._bodies[term]

    def _new_body(self, term: Term, depth: int) -> UOp | None:
        if is_call(term.node, dot_op):
            return self._product(term)
        if term.node.op not in ELEMENTWISE:
            return None
        parts = [self._body(each, depth + 1) for each in term.operands]
        if all(part is None for part in parts):
            return None
        pairs = zip(parts, term.operands, strict=True)
        return term.node.with_src(
            *[self._capture(x) if part is None else part for part, x in pairs]
        )

    def _argument(self, like: Term) -> UOp:
        return argument(len(self.formula.products) + len(self.formula.captured), like.node.dtype)

    def _capture(self, term: Term) -> UOp:
        for known, other in self.formula.captured.items():
            if other == term:
                return known
        self.formula.captured[new := self._argument(term)] = term
        return new

    def _product(self, term: Term) -> UOp | None:
        depth, factors = self._factors(term, _KEY_NUMBER + 1 + len(self.formula.products))
        query, key = sorted(factors, key=lambda factor: self.keys in factor.ranges)
        if self.keys in query.ranges or not query.node.dtype.is_float:
            return None
        self.formula.products[new := self._argument(term)] = query, key, depth
        self.formula.written_products.append(self.written.get(term.node, term.node))
        return new
