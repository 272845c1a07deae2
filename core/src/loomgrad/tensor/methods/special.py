"""Functions of a point in the plane, and the gamma function's logarithm."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.composites import composite
from loomgrad.tensor.methods.arithmetic import Operand
from loomgrad.tensor.series import BERNOULLI, fitted, polynomial, stirling_remainder

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor

_LARGE = 10  # from here on the asymptotic series are exact to rounding


class SpecialFunctions(TensorBase):
    @composite
    def atan2(self: Tensor, other: Operand) -> Tensor:
        """The angle of the point (`other`, this), from -π to π. At the origin its gradient is 0.

        >>> round(Tensor([1.0]).atan2(-1).item(), 4)
        2.3562
        """
        (y, x), dtype = self._as_floats(other)
        ratio = (y.eq(0) & ~x.isnan()).where(0, y.abs() / x.abs())
        angle = (y.isinf() & x.isinf()).where(1, ratio).atan()
        angle = (x.const_like(1).copysign(x) < 0).where(math.pi - angle, angle).copysign(y)
        return angle._with_gradient(_atan2_gradient, y, x).cast(dtype)

    @composite
    def hypot(self: Tensor, other: Operand) -> Tensor:
        """sqrt(x² + other²), without overflow. At the origin its gradient is 0.

        >>> Tensor([3.0]).hypot(4).tolist()
        [5.0]
        """
        (a, b), dtype = self._as_floats(other)
        # A power of two scales exactly, and brings both squares into range.
        step, size = 2.0 ** (3 << a.dtype.exponent_bits - 3), a.abs().maximum(b.abs())
        edge = 2.0 ** (3 << a.dtype.exponent_bits - 4)
        scale = (size > edge).where(1 / step, (size < 1 / edge).where(step, a.const_like(1)))
        length = ((a * scale).square() + (b * scale).square()).sqrt() / scale
        length = (a.isinf() | b.isinf()).where(math.inf, length)
        return length._with_gradient(_hypot_gradient, a, b).cast(dtype)

    @composite
    def lgamma(self: Tensor) -> Tensor:
        """The logarithm of the gamma function's magnitude.

        >>> round(Tensor([4.0]).lgamma().exp().item(), 4)
        6.0
        """

        def value(x: Tensor) -> Tensor:
            size, sine = x.abs(), ((x - x.round()) * math.pi).sin().abs()
            positive = _positive_lgamma(size)
            reflected = math.log(math.pi) - size.log() - sine.log() - positive
            return (x < 0).where((size == size.floor()).where(math.inf, reflected), positive)

        return self._composed(value, lambda x: x.digamma())

    @composite
    def digamma(self: Tensor) -> Tensor:
        """The derivative of `lgamma`.

        >>> round(Tensor([1.0]).digamma().item(), 4)
        -0.5772
        """
        positive = ((x := self._as_float()) < 0).where(1 - x, x)
        far = positive + _LARGE
        series = polynomial(1 / (far * far), [0, *[b / (2 * k) for k, b in BERNOULLI]])
        found = far.log() - 0.5 / far - series
        for step in range(_LARGE - 1, 0, -1):
            found = found - 1 / (positive + step)
        found, fraction = found - 1 / positive, (x < 0).where(x - x.round(), 0.25)
        reflected = fraction.eq(0).where(math.nan, found - math.pi / (fraction * math.pi).tan())
        return (x < 0).where(reflected, found)._rounded_like(self)


def _hypot_gradient(g: Tensor, length: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    length = length.eq(0).where(math.inf, length)
    return g * (a / length), g * (b / length)


def _atan2_gradient(g: Tensor, _: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    length = (length := y.hypot(x)).eq(0).where(math.inf, length)
    return g * (x / length) / length, -g * (y / length) / length


@fitted(0, math.log(_LARGE))
def _lgamma_over_roots(log_x: float) -> float:
    x = math.exp(log_x)
    return math.log(math.gamma(x)) / ((x - 1) * (x - 2))


def _positive_lgamma(x: Tensor) -> Tensor:
    log, is_small = x.log(), x < 1
    roots = (x - 1) * is_small.where(x, x - 2)
    near = roots * _lgamma_over_roots(is_small.where(x + 1, x).log()) - is_small.where(log, 0)
    return (x < _LARGE).where(near + 0.0, (x - 0.5) * (log - 1) - 0.5 + stirling_remainder(x))
