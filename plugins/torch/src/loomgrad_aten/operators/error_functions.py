"""The error function's complements and inverses."""

from __future__ import annotations

import math
from statistics import NormalDist

from loomgrad import Tensor
from loomgrad.extend import fitted
from loomgrad_aten.operators.pointwise import pointwise
from loomgrad_aten.table import aten

_PIVOT = 3.75  # of Shepherd and Laframboise's map from (0, inf) to (-1, 1)
_TAIL = 6.25  # where the inverse changes series, as in Giles's


@fitted(-1, 1)
def _flattened_erfcx(t: float) -> float:
    x = fraction = _PIVOT * (1 + t) / (1 - t)
    if x < 3:
        return (x + 0.5) * math.exp(x * x) * math.erfc(x)
    for n in range(100, 0, -1):  # Laplace's continued fraction
        fraction = x + n / 2 / fraction
    return (x + 0.5) / fraction / math.sqrt(math.pi)


def _erfcx_of_size(x: Tensor) -> Tensor:
    return _flattened_erfcx(1 - 2 * _PIVOT / (x.abs() + _PIVOT)) / (x.abs() + 0.5)


def _exp_of_square(x: Tensor, sign: int) -> Tensor:
    """Most of the square is exact, since `exp` would magnify its rounding."""
    x = (x.abs() > 30).where(30, x)
    head = (x * 64).trunc() / 64
    return (head * head * sign).exp() * ((x - head) * (x + head) * sign).exp()


@pointwise(aten.erfc)
def _erfc(x: Tensor) -> Tensor:
    tail = _erfcx_of_size(x) * _exp_of_square(x, -1)
    return x.eq(0).where(1, (x < 0).where(2 - tail, tail))


@pointwise(aten.special_erfcx)
def _erfcx(x: Tensor) -> Tensor:
    return (x < 0).where(_exp_of_square(x, 1) * 2 - _erfcx_of_size(x), _erfcx_of_size(x))


def _ratio(w: float) -> float:
    """erfinv(y) / y, where w = -log(1 - y²)."""
    y = math.sqrt(-math.expm1(-w))
    return -NormalDist().inv_cdf(math.exp(-w) / (1 + y) / 2) / math.sqrt(2) / y


_central_ratio = fitted(0, _TAIL)(_ratio)


@fitted(math.log(_TAIL), math.log(705))
def _tail_ratio(log_w: float) -> float:
    return _ratio(math.exp(log_w)) * math.exp(-log_w / 2)


def _inverse(y: Tensor, complement: Tensor) -> Tensor:
    """erfinv(y), given 1 - y² with no cancellation."""
    w = -complement.log()
    ratio = (w < _TAIL).where(_central_ratio(w), _tail_ratio(w.log()) * w.sqrt())
    return complement.eq(0).where(math.inf, ratio) * y


@pointwise(aten.erfinv)
def _erfinv(y: Tensor) -> Tensor:
    return _inverse(y, (1 - y) * (1 + y))


@pointwise(aten.special_ndtri)
def _ndtri(p: Tensor) -> Tensor:
    return _inverse(p * 2 - 1, p * 4 * (1 - p)) * math.sqrt(2)
