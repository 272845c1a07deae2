"""Bessel's and Airy's functions: power series near zero, and beyond it fits in 1 / x."""

from __future__ import annotations

import functools
import math

from loomgrad import Tensor
from loomgrad.extend import fitted, polynomial
from loomgrad_aten.dtypes import widest
from loomgrad_aten.operators.pointwise import pointwise
from loomgrad_aten.quadrature import QUADRATURE
from loomgrad_aten.table import aten

_EULER = 0.5772156649015329
_NEAR, _NEAR_FOR_I = 2, 8


def _terms(order: float, count: int) -> list[float]:
    return [1 / (math.factorial(k) * math.gamma(k + order + 1)) for k in range(count)]


def _first_kind(order: int, sign: int, x: Tensor, count: int = 13) -> Tensor:
    """The power series of I for a `sign` of 1, and of J for -1."""
    series = polynomial(x * x * (sign / 4), _terms(order, count))
    return series * x / 2 if order else series


def _second_kind(order: int, sign: int, x: Tensor) -> Tensor:
    """The power series of K for a `sign` of 1, and of -Y π / 2 for -1."""
    harmonic = [math.fsum(1 / each for each in range(1, k + 1)) for k in range(14)]
    terms = [x * (harmonic[k] + harmonic[k + order]) / 2 for k, x in enumerate(_terms(order, 13))]
    series = polynomial(x * x * (sign / 4), terms)
    log = (x.log() + (_EULER - math.log(2))) * _first_kind(order, sign, x)
    found = 1 / x + (log - series * x / 2) * sign if order else series - log
    return x.eq(0).where(math.inf, found)


@fitted(0, 1 / _NEAR)
def _hankel(inverse: float, order: float, turn: complex, part: str = "real") -> float:
    """The slowly varying factor in Hankel's integral: of K for a `turn` of 1, and of H for i."""
    power = order - 0.5
    terms = (w * math.exp(-u) * (u + turn * inverse * u * u / 2) ** power for u, w in QUADRATURE)
    return float(getattr(sum(terms), part)) / math.gamma(order + 0.5)


@fitted(0, 1 / _NEAR_FOR_I)
def _far_scaled_i(inverse: float, order: int) -> float:
    """I(x) √x / exp(x), by the midpoint rule over the angles that matter."""
    step = min(math.pi, 12 * math.sqrt(inverse)) / 64
    angles = [(at + 0.5) * step for at in range(64)]
    heights = (math.exp(-2 * math.sin(x / 2) ** 2 / inverse) * math.cos(order * x) for x in angles)
    return math.fsum(heights) * step / math.pi / math.sqrt(inverse)


def _waves(order: float, x: Tensor) -> tuple[Tensor, Tensor]:
    """J and Y far from zero. The phase is not subtracted from `x`, which would round it."""
    p, q = _hankel(1 / x, order, 1j), _hankel(1 / x, order, 1j, "imag")
    phase, size = (order / 2 + 0.25) * math.pi, x.rsqrt() * math.sqrt(2 / math.pi)
    cos = x.cos() * math.cos(phase) + x.sin() * math.sin(phase)
    sin = x.sin() * math.cos(phase) - x.cos() * math.sin(phase)
    return (p * cos - q * sin) * size, (p * sin + q * cos) * size


def _far_scaled_k(order: float, x: Tensor) -> Tensor:
    return _hankel(1 / x, order, 1) * x.rsqrt() * math.sqrt(math.pi / 2)


def _j(order: int, x: Tensor) -> Tensor:
    far = _waves(order, x.abs())[0]
    return (x.abs() < _NEAR).where(_first_kind(order, -1, x), far * x.sign() if order else far)


def _y(order: int, x: Tensor) -> Tensor:
    return (x < _NEAR).where(_second_kind(order, -1, x) * (-2 / math.pi), _waves(order, x)[1])


def _i(order: int, is_scaled: bool, x: Tensor) -> Tensor:
    size = x.abs()
    near, far = _first_kind(order, 1, x, 24), _far_scaled_i(1 / size, order) * size.rsqrt()
    near, far = (near * (-size).exp(), far) if is_scaled else (near, far * size.exp())
    return (size < _NEAR_FOR_I).where(near, far.copysign(x) if order else far)


def _k(order: int, is_scaled: bool, x: Tensor) -> Tensor:
    near, far = _second_kind(order, 1, x := widest(x)), _far_scaled_k(order, x)
    return (x < _NEAR).where(*((near * x.exp(), far) if is_scaled else (near, far * (-x).exp())))


pointwise(aten.i0)(functools.partial(_i, 0, False))
pointwise(aten.special_i1)(functools.partial(_i, 1, False))
for _order in (0, 1):
    for _name, _function in {
        "bessel_j{}": functools.partial(_j, _order),
        "bessel_y{}": functools.partial(_y, _order),
        "modified_bessel_i{}": functools.partial(_i, _order, False),
        "i{}e": functools.partial(_i, _order, True),
        "modified_bessel_k{}": functools.partial(_k, _order, False),
        "scaled_modified_bessel_k{}": functools.partial(_k, _order, True),
    }.items():
        pointwise(getattr(aten, f"special_{_name.format(_order)}"))(_function)


@pointwise(aten.special_spherical_bessel_j0)
def _spherical_j0(x: Tensor) -> Tensor:
    return x.eq(0).where(1, x.isinf().where(0, x.sin() / x))


@pointwise(aten.special_airy_ai)
def _airy(x: Tensor) -> Tensor:
    """In terms of Bessel's functions of order 1/3."""
    root, cube = (x := widest(x)).abs().sqrt(), x * x * x / 9
    even, odd = (polynomial(cube, _terms(order, 14)) for order in (-1 / 3, 1 / 3))
    near, phase = even * 3 ** (-2 / 3) - odd * x * 3 ** (-4 / 3), x.abs() * root * (2 / 3)
    j, y = _waves(1 / 3, phase)
    decay = _far_scaled_k(1 / 3, phase) * (-phase).exp() / (math.pi * math.sqrt(3))
    return (phase < _NEAR).where(near, (x < 0).where((j - y / math.sqrt(3)) / 2, decay) * root)
