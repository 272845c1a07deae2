"""float32 transcendentals as branch-free arithmetic, good to a few units in the last place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from loomgrad.codegen.decompose.angles import half_turns_in_doubles, half_turns_in_words
from loomgrad.dtype import dtypes, signed_of
from loomgrad.plugin.target import Target
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.pattern import PatternMatcher, UPat
from loomgrad.uop.series import horner

_F32, _I32 = dtypes.float32, dtypes.int32
_LN2 = math.log(2)
_LN2_HIGH = 355 / 512  # few enough bits that its multiples are exact
_BIAS = 127  # of the exponent
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Interpolating at Chebyshev points comes close to the best polynomial."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(each) for each in series.convert(kind=np.polynomial.Polynomial).coef]


def _expm1_over_x(x: float) -> float:
    return math.expm1(x) / x if x else 1.0


def _nearest(x: UOp, scale: float, bias: int = _BIAS) -> tuple[UOp, UOp]:
    """The integer nearest to x * scale as a float, and an int with that plus `bias` at its end."""
    shifted = x.alu(Ops.MULACC, scale, _ROUNDER + bias)
    return shifted - (_ROUNDER + bias), shifted.bitcast(_I32)


def _two_to(biased: UOp) -> UOp:
    return (biased << 23).bitcast(_F32)


def with_sign_of(size: UOp, x: UOp) -> UOp:
    """`size`, whose sign bit must be clear, with that of `x`."""
    word = signed_of(x.dtype)
    return (size.bitcast(word) | (x.bitcast(word) & word.min)).bitcast(x.dtype)


def _at_most(x: UOp, bound: float) -> UOp:
    """min(x, bound) in a form that keeps NaN and is one instruction."""
    return (x > bound).where(bound, x)


def _less_multiple_of_ln2(x: UOp, whole: UOp) -> UOp:
    return whole.alu(Ops.MULACC, _LN2_HIGH - _LN2, whole.alu(Ops.MULACC, -_LN2_HIGH, x))


def _expm1_series(scale: float) -> list[float]:
    """For expm1(scale * x) / x, while scale * x is within ln(2) / 2 of zero."""
    series = [1.0, *_fit(_expm1_over_x, -_LN2 / 2, _LN2 / 2, 5)[1:]]
    return [each * scale**power for power, each in enumerate(series, 1)]


def _exp(x: UOp, base_two: bool = False) -> UOp:
    unit = 1 if base_two else _LN2
    vanishes = x < -150 * unit  # left out of the arithmetic, where underflow is slow
    x = vanishes.where(0, _at_most(x, 129 * unit))
    whole, twice_biased = _nearest(x, 1 / unit, 2 * _BIAS)
    rest = x - whole if base_two else _less_multiple_of_ln2(x, whole)
    near_one = horner(rest, [1.0, *_expm1_series(_LN2 / unit)])
    half = twice_biased >> 1  # two factors reach both the subnormals and infinity
    return vanishes.where(0, near_one * _two_to(half) * _two_to(twice_biased - half))


def _sigmoid(x: UOp) -> UOp:
    """Scales by one power of two: underflow is lost beside 1, and overflow is harmless."""
    x = _at_most((x < -89).where(-89, x), 20)
    whole, biased = _nearest(x, -1 / _LN2)
    near_one = horner(_less_multiple_of_ln2(x, -whole), [1.0, *_expm1_series(-1)])
    return 1 / near_one.alu(Ops.MULACC, _two_to(biased), 1)


def _tanh(x: UOp) -> UOp:
    size = _at_most(x.alu(Ops.ABS), 10)
    whole, biased = _nearest(size, 2 / _LN2)
    rest = whole.alu(Ops.MULACC, -_LN2 / 2, size)  # its error grows only where tanh is flat
    power = _two_to(biased)
    expm1 = horner(rest, _expm1_series(2)).alu(Ops.MULACC, rest * power, power - 1)
    return with_sign_of(expm1 / (expm1 + 2), x)


def _log(x: UOp, base_two: bool = False) -> UOp:
    tiny = x < 2.0**-126
    bits = tiny.where(x * 2.0**24, x).bitcast(_I32)
    n = (bits - 0x3F3504F3) >> 23  # leaves a mantissa between the square roots of 1/2 and 2
    f = (bits - (n << 23)).bitcast(_F32) - 1
    s = f / (f + 2)
    series = s * s * horner(s * s, [2 / odd for odd in (3, 5, 7, 9)])
    small = s.alu(Ops.MULACC, series - f, f)  # 2 * atanh(s), since 2 * s is f - s * f
    whole = tiny.where(n - 24, n).cast(_F32)
    if base_two:
        result = small.alu(Ops.MULACC, 1 / _LN2, whole)
    else:
        result = whole.alu(Ops.MULACC, _LN2_HIGH, whole.alu(Ops.MULACC, _LN2 - _LN2_HIGH, small))
    special = x.eq(0).where(-math.inf, (x < 0).where(math.nan, x))
    return ((x > 0) & (x < math.inf)).where(result, special)


def _sine_tail(square: float) -> float:
    return (math.sin(math.sqrt(square)) / math.sqrt(square) - 1) / square


def _sin(x: UOp, is_cosine: bool, has_doubles: bool) -> UOp:
    reduce = half_turns_in_doubles if has_doubles else half_turns_in_words
    fraction, sign = reduce(x, is_cosine)
    rest = (fraction * math.pi).cast(_F32)
    tail = horner(rest * rest, _fit(_sine_tail, 0, math.pi**2 / 4, 4))
    value = (rest * rest * tail).alu(Ops.MULACC, rest, rest)
    value = (value.bitcast(_I32) ^ sign).bitcast(_F32)
    return (x.alu(Ops.ABS) < 2.0**-12).where(x.const_like(1) if is_cosine else x, value)


def _atan_over_x(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def _atan(x: UOp) -> UOp:
    size = x.alu(Ops.ABS)
    z = (size > 1).where(1 / size, size)
    angle = z * horner(z * z, _fit(_atan_over_x, 0, 1, 9))
    return with_sign_of((size > 1).where(math.pi / 2 - angle, angle), x)


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log_erfc_past_one(x: float) -> float:
    return math.log(math.erfc(x + 1))


def _erf(x: UOp) -> UOp:
    size = x.alu(Ops.ABS)
    near = size * horner(size * size, _fit(_erf_over_x, 0, 1, 6))
    tail = horner(_at_most(size, 4) - 1, _fit(_log_erfc_past_one, 0, 3, 8))
    return with_sign_of((size < 1).where(near, 1 - tail.alu(Ops.EXP)), x)


_EXPANSIONS: dict[Ops, Callable[[UOp], UOp]] = {
    Ops.EXP: _exp,
    Ops.EXP2: functools.partial(_exp, base_two=True),
    Ops.LOG: _log,
    Ops.LOG2: functools.partial(_log, base_two=True),
    Ops.ATAN: _atan,
    Ops.TANH: _tanh,
    Ops.ERF: _erf,
}
function_rules = PatternMatcher()


@function_rules.rule(UPat(_EXPANSIONS, _F32, name="node"))
def expand_function(ctx: Target, node: UOp) -> UOp | None:
    """A function that the target lacks is computed from its argument's bits and a polynomial."""
    return None if node.op in ctx.native_functions else _EXPANSIONS[node.op](node.src[0])


@function_rules.rule(UPat((Ops.SIN, Ops.COS), _F32, name="node"))
def expand_sine(ctx: Target, node: UOp) -> UOp | None:
    """sin(x) is ±sin(x - nπ), and cos(x) is sin(x + π/2)."""
    if node.op in ctx.native_functions:
        return None
    return _sin(node.src[0], node.op is Ops.COS, dtypes.float64 in ctx.native_dtypes)


@function_rules.rule(UPat(Ops.SIGMOID, (_F32, dtypes.float64), name="node"))
def expand_sigmoid(ctx: Target, node: UOp) -> UOp | None:
    """sigmoid(x) is 1 / (1 + exp(-x))."""
    if node.dtype is _F32 and Ops.SIGMOID in ctx.native_functions:
        return None
    if node.dtype is _F32 and Ops.EXP not in ctx.native_functions:
        return _sigmoid(node.src[0])
    return 1 / ((-node.src[0]).alu(Ops.EXP) + 1)


def _log1p_tail(x: float) -> float:
    return (math.log1p(x) / x - 1) / x


@function_rules.rule(UPat(Ops.LOGADDEXP, (_F32, dtypes.float64), (UPat.var("a"), UPat.var("b"))))
def expand_logaddexp(a: UOp, b: UOp) -> UOp:
    """log(exp(a) + exp(b)) is max(a, b) + log1p(exp(-|a - b|)), where like infinities are equal."""
    share = (-a.eq(b).where(0, a - b).alu(Ops.ABS)).alu(Ops.EXP)
    if a.dtype is _F32:
        series = horner(share, [1.0, *_fit(_log1p_tail, 0, 1, 8)])
        return series.alu(Ops.MULACC, share, a.maximum(b))
    rounded = share + 1
    return a.maximum(b) + (rounded.alu(Ops.LOG) + (share - (rounded - 1)) / rounded)


@function_rules.rule(UPat(Ops.RECIP, (_F32, dtypes.float64), (UPat.var("x"),)))
def divide_one(x: UOp) -> UOp:
    """The reciprocal is a division."""
    return 1 / x
