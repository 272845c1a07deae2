"""float64 `exp` and `tanh` as vector arithmetic, where libm would take one lane at a time."""

from __future__ import annotations

import math

from loomgrad.backend import Ops, PatternMatcher, UOp, UPat, dtypes

double_rules = PatternMatcher()

_x = UPat.var("x", dtypes.float64)
_LN2_HIGH, _LN2_LOW = 0.693147180369123816490, 1.90821492927058770002e-10  # multiples are exact
_ROUNDER = 1.5 * 2**52  # adding it leaves the nearest integer in the low bits
_BIAS, _TERMS = 1023, 14


def _reduced(x: UOp) -> tuple[UOp, UOp]:
    """An integer n, and expm1(x - n * ln 2) by Taylor's series."""
    shifted = x.alu(Ops.MULACC, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    rest = whole.alu(Ops.MULACC, -_LN2_LOW, whole.alu(Ops.MULACC, -_LN2_HIGH, x))
    series = x.const_like(1 / math.factorial(_TERMS))
    for power in reversed(range(2, _TERMS)):
        series = series.alu(Ops.MULACC, rest, 1 / math.factorial(power))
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
    sign = x.bitcast(dtypes.int64) & dtypes.int64.min
    return ((expm1 / (expm1 + 2)).bitcast(dtypes.int64) | sign).bitcast(dtypes.float64)
