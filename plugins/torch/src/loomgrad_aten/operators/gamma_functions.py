"""The gamma function's relatives. Their terms cancel, so they use float64 where there is one."""

from __future__ import annotations

import math

from loomgrad import Tensor
from loomgrad.extend import BERNOULLI, stirling_remainder
from loomgrad_aten.dtypes import widest
from loomgrad_aten.operators.pointwise import operand, pointwise
from loomgrad_aten.quadrature import QUADRATURE
from loomgrad_aten.table import Out, aten, lowers

_LARGE = 10  # from here on the asymptotic series are exact to rounding


@pointwise(aten.lgamma)
def _lgamma(x: Tensor) -> Tensor:
    return widest(x).lgamma()


@pointwise(aten.digamma)
def _digamma(x: Tensor) -> Tensor:
    return widest(x).digamma()


def _positive_zeta(s: Tensor, q: Tensor) -> Tensor:
    """Some terms of the sum, and the rest by the Euler-Maclaurin formula."""
    steps = Tensor.arange(_LARGE, dtype=q.dtype, device=q.device)
    total = ((q.unsqueeze(-1) + steps).log() * -s.unsqueeze(-1)).exp().sum(-1)
    far = q + _LARGE
    power = (far.log() * -s).exp()
    total, term = total + (far.log() * (1 - s)).exp() / (s - 1) + power / 2, power * s / far
    for k, b in BERNOULLI:
        total = total + term * (b / math.factorial(2 * k))
        term = term * (s + (2 * k - 1)) / far * (s + 2 * k) / far
    return total


@pointwise(aten.special_zeta, operands=2)
def _zeta(s: Tensor, q: Tensor) -> Tensor:
    """Hurwitz's. The negative terms of its sum are the difference of two more."""
    s, q = widest(s), widest(q)
    is_negative, fraction = q <= 0, q - q.floor()
    found = _positive_zeta(s, is_negative.where(fraction, q))
    below = _positive_zeta(s, q.ceil() - q) - _positive_zeta(s, 1 - q)
    whole = (s == s.floor()).where(found + (s % 2).eq(0).where(below, -below), math.nan)
    found = is_negative.where((q == q.floor()).where(math.inf, whole), found)
    return s.eq(1).where(math.inf, (s < 1).where(math.nan, found))


@lowers(aten.polygamma)
def _polygamma(out: Out, n: int, x: Tensor) -> Tensor:
    if n < 0:
        raise RuntimeError("polygamma(n, x) does not support negative n.")
    if n == 0:
        return _digamma(x)
    factor = math.factorial(n) if n <= 170 else math.inf
    order = operand(n + 1, (x := widest(x)).dtype, x.device)
    return _zeta(order, x) * ((-1.0) ** (n + 1) * factor)


def _incomplete(a: Tensor, x: Tensor, is_upper: bool) -> Tensor:
    """The lesser tail, by quadrature from `x` outwards, which costs the same for any arguments."""
    a, x = widest(a), widest(x)
    is_below = (x < a) | (x < 1)
    rate = is_below.where(a + 1, a)  # P(a, x) is P(a + 1, x) and one term
    width = is_below.where(-1.0, 1.0).cast(a.dtype) / ((rate - x).abs() + x.sqrt())
    points, weights = Tensor(QUADRATURE, a.device, a.dtype).T
    u = width.unsqueeze(-1) * points
    heights = ((rate - x).unsqueeze(-1) * u - x.unsqueeze(-1) * (u.expm1() - u)).exp()
    area = (heights * weights).sum(-1) * width.abs()
    excess = (x - a) / a
    log_ratio = (excess > -0.5).where(excess.log1p(), (x / a).log())
    log_density = (a < _LARGE).where(
        a * x.log() - x - a.lgamma(), a * (log_ratio - excess) + a.log() / 2 - stirling_remainder(a)
    )
    tail = log_density.exp() * is_below.where((area * x + 1) / a, area)
    tail = (x.eq(0) | a.eq(0) | x.isinf() | a.isinf()).where(0, tail)
    found = ((is_below & a.ne(0)) == is_upper).where(1 - tail, tail)
    is_defined = (a >= 0) & (x >= 0) & ((a != x) | ((a > 0) & ~a.isinf()))
    return is_defined.where(found, math.nan)


@pointwise(aten.igamma, operands=2)
def _igamma(a: Tensor, x: Tensor) -> Tensor:
    return _incomplete(a, x, False)


@pointwise(aten.igammac, operands=2)
def _igammac(a: Tensor, x: Tensor) -> Tensor:
    return _incomplete(a, x, True)
