"""Index expressions as polynomials, which they are where sizes, and so strides, are symbolic."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from typing import TypeAlias

from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.linear import Linear, canonical_order
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import tidy

Monomial: TypeAlias = tuple[UOp, ...]
"""Factors in canonical order. The constant term has none."""


def factors_of(atom: UOp) -> Monomial:
    return (*factors_of(atom.src[0]), *factors_of(atom.src[1])) if atom.op is Ops.MUL else (atom,)


def product_of(factors: Monomial) -> UOp:
    """The canonical node: variables first, so that their product can be hoisted."""
    return functools.reduce(operator.mul, sorted(factors, key=canonical_order))


class Polynomial(dict[Monomial, int]):
    """The coefficient of each monomial, none of which is zero."""

    @staticmethod
    def of(size: Size) -> Polynomial:
        """`size` must be simplified."""
        terms, constant = Linear.of(as_index(size))
        found = Polynomial({factors_of(atom): factor for atom, factor in terms.items()})
        return found.plus(Polynomial({(): constant}))

    def size(self) -> Size:
        terms = {product_of(monomial): factor for monomial, factor in self.items() if monomial}
        return Linear(terms, self.get((), 0)).node() if terms else self.get((), 0)

    def plus(self, other: Polynomial, scale: int = 1, times: Monomial = ()) -> Polynomial:
        """`self + other * scale * times`."""
        total = dict(self)
        for monomial, factor in other.items():
            key = tuple(sorted(monomial + times, key=canonical_order))
            total[key] = total.get(key, 0) + factor * scale
        return Polynomial({monomial: factor for monomial, factor in total.items() if factor})

    def divided(self, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
        """The quotient and the remainder of long division."""
        lead, quotient, rest = max(divisor, key=_degree), Polynomial(), self
        while divisible := [
            each for each in rest if rest[each] % divisor[lead] == 0 and _holds(each, lead)
        ]:
            term = max(divisible, key=_degree)
            scale, times = rest[term] // divisor[lead], _without(term, lead)
            quotient = quotient.plus(Polynomial({times: scale}))
            rest = rest.plus(divisor, -scale, times)
        return quotient, rest

    def coefficient(self, factor: UOp) -> Polynomial:
        """Of the terms that have `factor`."""
        return Polynomial({_without(m, (factor,)): f for m, f in self.items() if factor in m})

    def least(self) -> int:
        """A lower bound, which knows that a range or a remainder is less than its symbolic end."""
        worst = self
        for atom in dict.fromkeys(each for monomial in self for each in monomial):
            if atom.op is Ops.RANGE or atom.op is Ops.FLOORMOD:
                slope = worst.coefficient(atom)
                low, high = Linear.of(as_index(slope.size())).bounds()
                if low < 0 < high or any(atom in monomial for monomial in slope):
                    continue
                worst = worst.plus(slope, -1, (atom,))
                for monomial, factor in slope.items() if low < 0 else ():
                    worst = worst.plus(Polynomial.of(tidy(atom.src[-1] - 1)), factor, monomial)
        return Linear.of(as_index(worst.size())).bounds()[0]


def _degree(monomial: Monomial) -> tuple[int, list[tuple[bool, int, int]]]:
    """The graded lexicographic order, under which long division ends."""
    return len(monomial), [canonical_order(each) for each in reversed(monomial)]


def _holds(monomial: Monomial, part: Monomial) -> bool:
    return Counter(part) <= Counter(monomial)


def _without(monomial: Monomial, part: Monomial) -> Monomial:
    return tuple((Counter(monomial) - Counter(part)).elements())


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if that is whole at every value of their variables."""
    if type(size) is int and type(divisor) is int:
        return size // divisor if divisor and size % divisor == 0 else None
    if not (under := Polynomial.of(divisor)):
        return None
    quotient, rest = Polynomial.of(size).divided(under)
    return None if rest else quotient.size()


def symbolic_stride(offset: UOp, axis: UOp) -> Size | None:
    """As `stride_along`, but a stride may depend on variables."""
    form = Polynomial.of(offset)
    if any(each is not axis and axis in each.ranges for monomial in form for each in monomial):
        return None
    stride = form.coefficient(axis).size()
    return None if isinstance(stride, UOp) and stride.ranges else stride
