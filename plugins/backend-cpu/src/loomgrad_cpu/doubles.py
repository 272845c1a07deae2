"""float64 functions as vector arithmetic, where libm would take one lane at a time."""

from __future__ import annotations

import functools
import math

import numpy as np

from loomgrad.backend import Ops, PatternMatcher, UOp, UPat, dtypes, horner, with_sign_of
from loomgrad_cpu.arithmetic import SELDOM_NEEDED

double_rules = PatternMatcher()

_x = UPat.var("x", dtypes.float64)
_LN2_HIGH, _LN2_LOW = 0.693147180369123816490, 1.90821492927058770002e-10  # multiples are exact
_ROUNDER = 1.5 * 2**52  # adding it leaves the nearest integer in the low bits
_BIAS, _TERMS = 1023, 14
_HALF_PI, _HALF_PI_BITS = 0x1921FB54442D18469898CC51701B839A252049C11, 160
_MOST_RADIANS = 2.0**20  # up to which a multiple of a 32-bit piece of π/2 is exact
_ERF_IS_ONE = 6


def _reduced(x: UOp) -> tuple[UOp, UOp]:
    """An integer n, and expm1(x - n * ln 2) by Taylor's series."""
    shifted = x.alu(Ops.MULACC, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    rest = whole.alu(Ops.MULACC, -_LN2_LOW, whole.alu(Ops.MULACC, -_LN2_HIGH, x))
    series = horner(rest, [1 / math.factorial(power) for power in range(2, _TERMS + 1)])
    return shifted.bitcast(dtypes.int64), (series * rest).alu(Ops.MULACC, rest, rest)


def _two_to(n: UOp) -> UOp:
    return ((n + _BIAS) << 52).bitcast(dtypes.float64)


@double_rules.rule(UPat(Ops.EXP, src=(_x,)))
def expand_exp(x: UOp) -> UOp:
    """exp(x) is 2ⁿ exp(x - n ln 2). Two factors reach both the subnormals and infinity."""
    vanishes = x < -746  # left out of the arithmetic, where underflow is slow
    n, small = _reduced(vanishes.where(0, (x > 710).where(710, x)))
    return vanishes.where(0, (small + 1) * _two_to(n >> 1) * _two_to(n - (n >> 1)))


@double_rules.rule(UPat(Ops.TANH, src=(_x,)))
def expand_tanh(x: UOp) -> UOp:
    """tanh |x| is e / (e + 2) for e = expm1(2 |x|)."""
    size = x.alu(Ops.ABS)
    n, small = _reduced((size > 20).where(40, size * 2))
    expm1 = small.alu(Ops.MULACC, _two_to(n), _two_to(n) - 1)
    return with_sign_of(expm1 / (expm1 + 2), x)


@double_rules.rule(UPat((Ops.SIN, Ops.COS), src=(_x,), name="node"))
def expand_sine(node: UOp, x: UOp) -> UOp | None:
    """sin(x) is ±sin(x - nπ), by Cody and Waite's reduction. libm takes a very large x."""
    if node.arg == SELDOM_NEEDED:
        return None
    phase = int(node.op is Ops.COS)
    shifted = x.alu(Ops.MULACC, 1 / math.pi, phase / 2) + _ROUNDER
    quarters, rest = (shifted - _ROUNDER) * 2 - phase, x
    for low in range(_HALF_PI_BITS - 31, 0, -32):
        piece = (_HALF_PI >> low & (1 << 32) - 1) * 2.0 ** (low - _HALF_PI_BITS)
        rest = quarters.alu(Ops.MULACC, -piece, rest)
    tail = horner(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 11)])
    value = (rest * rest * tail).alu(Ops.MULACC, rest, rest).bitcast(dtypes.int64)
    value = (value ^ shifted.bitcast(dtypes.int64) << 63).bitcast(dtypes.float64)
    is_large = x.alu(Ops.ABS) > _MOST_RADIANS
    exact = UOp(node.op, node.dtype, (is_large.where(x, 0),), SELDOM_NEEDED)
    return is_large.where(exact, (x.alu(Ops.ABS) < 2.0**-27).where(1 if phase else x, value))


@functools.cache
def _scaled_erfc() -> list[float]:
    """exp(x²) erfc(x) from 1 to 6, as a polynomial in (x - 3) / (x + 3)."""

    def value(t: float) -> float:
        x = 3 * (1 + t) / (1 - t)
        return math.erfc(x) * math.exp(x * x)

    points = np.polynomial.chebyshev.chebpts1(400) * 5 / 12 - 1 / 12
    series = np.polynomial.Chebyshev.fit(points, list(map(value, points)), 16)
    series += np.polynomial.Chebyshev.fit(points, [value(t) - series(t) for t in points], 16)
    return [float(each) for each in series.convert(kind=np.polynomial.Polynomial).coef]


@double_rules.rule(UPat(Ops.ERF, src=(_x,)))
def expand_erf(x: UOp) -> UOp:
    """erf |x| is Taylor's series below 1, and 1 - erfc |x| from there."""
    size = (x.alu(Ops.ABS) > _ERF_IS_ONE).where(_ERF_IS_ONE, x.alu(Ops.ABS))
    terms = [(-1) ** n / (math.factorial(n) * (n + 0.5) * math.sqrt(math.pi)) for n in range(18)]
    tail = horner((size - 3) / (size + 3), _scaled_erfc()) * (-size * size).alu(Ops.EXP)
    return with_sign_of((size < 1).where(size * horner(size * size, terms), 1 - tail), x)
