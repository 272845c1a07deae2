"""Exact algebra on index expressions, which are unbounded integers."""

from __future__ import annotations

import math

from loomgrad.dtype import dtypes
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.linear import Linear
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.pattern import PatternMatcher, UPat
from loomgrad.uop.polynomials import Polynomial, factors_of, product_of

index_rules = PatternMatcher()
_x, _y = UPat.var("x", dtypes.index), UPat.var("y", dtypes.index)
_c = UPat.cvar("c", dtypes.index)


@index_rules.rule(UPat((Ops.ADD, Ops.SUB, Ops.NEG, Ops.MUL), dtypes.index, name="x"))
def collect_terms(x: UOp) -> UOp:
    """A sum takes its canonical form, in which (a // c) * c + a % c is a."""
    form = Linear.of(x)
    for atom, factor in form.terms.items():
        is_digit = atom.op is Ops.FLOORMOD and atom.src[1].op is Ops.CONST
        if is_digit and (joined := _join_digits(form, atom, factor)) is not None:
            return joined
        if atom.op is Ops.MUL or (atom.op is Ops.FLOORMOD and not is_digit):
            for low in factors_of(atom):
                if low.op is Ops.FLOORMOD and (joined := _join_symbolic(form, low)) is not None:
                    return joined
    return form.node()


def _join_symbolic(form: Linear, low: UOp) -> UOp | None:
    """Writes a % b as a - a // b * b, if a // b then cancels out."""
    whole, base = low.src
    total, high = Polynomial.of(form.node()), Polynomial.of(whole.floordiv(base).simplify())
    digits = {each for monomial in high for each in monomial if each.op is Ops.FLOORDIV}
    if not digits or any(not total.coefficient(each) for each in digits):
        return None
    spelled = Polynomial.of(whole)
    for monomial, factor in high.items():
        spelled = spelled.plus(Polynomial.of(base), -factor, monomial)
    for monomial, factor in total.coefficient(low).items():
        total = total.plus(spelled, factor, monomial).plus(
            Polynomial({(low,): -factor}), 1, monomial
        )
    left = digits.intersection(each for monomial in total for each in monomial)
    return as_index(total.size()) if left <= set(whole.toposort()) and left != digits else None


def _join_digits(form: Linear, low: UOp, factor: int) -> UOp | None:
    whole, base = low.src[0], low.src[1].arg
    quotient = whole.floordiv(base).simplify()
    for high, high_factor in form.terms.items():
        if high_factor != factor * base:
            continue
        if high is quotient:
            joined = whole
        elif high.op is Ops.FLOORMOD and high.src[0] is quotient and high.src[1].op is Ops.CONST:
            joined = whole.floormod(base * high.src[1].arg)
        else:
            continue
        others = {atom: f for atom, f in form.terms.items() if atom not in (low, high)}
        return Linear(others, form.constant).node() + joined * factor
    return None


@index_rules.rule(UPat(Ops.MUL, dtypes.index, (_x, _y)))
def multiply_out(x: UOp, y: UOp) -> UOp | None:
    """A product of two sums is the sum of the products of their atoms, each in canonical order."""
    if Ops.CONST in (x.op, y.op):
        return None
    for total, other in ((x, y), (y, x)):
        form = Linear.of(total)
        if form != Linear({total: 1}):
            terms = (atom * other * factor for atom, factor in form.terms.items())
            return sum(terms, other * form.constant)
    return None if (ordered := product_of(factors_of(x * y))) is x * y else ordered


@index_rules.rule(UPat((Ops.IDIV, Ops.MOD), dtypes.index, (_x, _y), name="node"))
def floor_when_positive(node: UOp, x: UOp, y: UOp) -> UOp | None:
    """Truncating and floor division agree for x >= 0 and y > 0."""
    if x.vmin < 0 or y.vmin <= 0:
        return None
    return x.floordiv(y) if node.op is Ops.IDIV else x.floormod(y)


@index_rules.rule(_x.floordiv(_c))
def divide_by_constant(x: UOp, c: UOp) -> UOp | None:
    """(q * c + r) // c is q + r // c, and (a * g + s) // (d * g) is a // d for 0 <= s < g."""
    if (divisor := int(c.arg)) <= 0:
        return None
    if x.op is Ops.FLOORDIV and x.src[1].op is Ops.CONST:
        return x.src[0].floordiv(x.src[1].arg * divisor)
    if x.op is Ops.FLOORMOD and x.src[1].op is Ops.CONST and x.src[1].arg % divisor == 0:
        return x.src[0].floordiv(c).floormod(x.src[1].arg // divisor)
    whole, rest = Linear.of(x).split(divisor)
    low, high = rest.bounds()
    if low // divisor == high // divisor:
        return whole.node() + low // divisor
    if whole != Linear({}):
        return whole.node() + rest.node().floordiv(c)
    if found := _coarser_digit(rest, divisor):
        return found[1].node().floordiv(divisor // found[0])
    return None


@index_rules.rule(_x.floormod(_c))
def remainder_by_constant(x: UOp, c: UOp) -> UOp | None:
    """(q * c + r) % c is r % c, and (a * g + s) % (d * g) is a % d * g + s for 0 <= s < g."""
    if (divisor := int(c.arg)) <= 0:
        return None
    whole, rest = Linear.of(x).split(divisor)
    low, high = rest.bounds()
    if low // divisor == high // divisor:
        return rest.node() - low // divisor * divisor
    if whole != Linear({}):
        return rest.node().floormod(c)
    if x.op is Ops.FLOORMOD and x.src[1].op is Ops.CONST and x.src[1].arg % divisor == 0:
        return x.src[0].floormod(c)
    if found := _coarser_digit(rest, divisor):
        unit, coarse, fine = found
        return coarse.node().floormod(divisor // unit) * unit + fine.node()
    return None


def _coarser_digit(form: Linear, divisor: int) -> tuple[int, Linear, Linear] | None:
    """(g, a, s) with `form == a * g + s`, for a factor g of `divisor` and 0 <= s < g."""
    for unit in sorted({math.gcd(f, divisor) for f in form.terms.values()} - {1}, reverse=True):
        coarse, fine = form.split(unit)
        low, high = fine.bounds()
        if 0 <= low and high < unit:
            return unit, coarse, fine
    return None


@index_rules.rule(UPat((Ops.FLOORDIV, Ops.FLOORMOD), dtypes.index, (_x, _y), name="node"))
def divide_by_variable(node: UOp, x: UOp, y: UOp) -> UOp | None:
    """(q * y + r) // y is q, and the remainder is r, where 0 <= r < y."""
    if y.op is Ops.CONST:
        return None
    divisor, one = Polynomial.of(y), Polynomial({(): 1})
    quotient, rest = Polynomial.of(x).divided(divisor)
    if rest.least() < 0:  # as where an axis is flipped
        quotient, rest = quotient.plus(one, -1), rest.plus(divisor)
    if rest.least() < 0 or (rest and divisor.plus(rest, -1).least() < 1):
        return None
    return as_index((quotient if node.op is Ops.FLOORDIV else rest).size())


@index_rules.rule(_x <= _y)
def strict_comparison(x: UOp, y: UOp) -> UOp:
    """x <= y is x < y + 1."""
    return x < y + 1


@index_rules.rule(_x < _y)
def compare_difference(x: UOp, y: UOp) -> UOp | None:
    """x < y is decided by the bounds of x - y, and a range is less than its own end."""
    if x.op is Ops.RANGE and x.src[0] is y:
        return UOp.const(dtypes.bool, True)
    low, high = (form := Linear.of(x - y)).bounds()
    if low < 0 <= high and any(
        a.op is Ops.RANGE and a.src[0].op is not Ops.CONST for a in form.terms
    ):
        high = -Polynomial.of((y - x).simplify()).least()
    return UOp.const(dtypes.bool, high < 0) if high < 0 or low >= 0 else None


@index_rules.rule(_x < _c)
def compare_whole_vectors(x: UOp, c: UOp) -> UOp | None:
    """a * g + s < d * g is a < d for 0 <= s < g, so that a vector's lanes share one gate."""
    if x.shape and (found := _coarser_digit(Linear.of(x), c.arg)):
        return found[1].node() < int(c.arg) // found[0]
    return None


@index_rules.rule(_x < _y)
def compare_whole_vectors_with_size(x: UOp, y: UOp) -> UOp | None:
    """The same for a symbolic size y, of which the number of lanes is a factor."""
    if x.shape and not y.shape and y.op is not Ops.CONST and isinstance(count := x.shape[0], int):
        (whole, rest), (limit, spare) = Linear.of(x).split(count), Linear.of(y).split(count)
        low, high = rest.bounds()
        if spare == Linear({}) and 0 <= low and high < count and not whole.node().shape:
            return whole.node() < limit.node()
    return None


@index_rules.rule(_c < _x)
def compare_whole_vectors_from_below(c: UOp, x: UOp) -> UOp | None:
    """c < x is -1 < a where x - c - 1 is a * g + s, for the g lanes s of a vector."""
    if x.shape and isinstance(count := x.shape[0], int):
        whole, rest = Linear.of(x - c - 1).split(count)
        low, high = rest.bounds()
        if 0 <= low and high < count and not whole.node().shape:
            return c.const_like(-1) < whole.node()
    return None
