"""Roots, exponentials, logarithms and trigonometry. Integers give the default float."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Self, TypeVar

from loomgrad.dtype import least_upper_float
from loomgrad.tensor.elementwise import Elementwise
from loomgrad.tensor.promotion import Operand
from loomgrad.uop.op import Ops

T = TypeVar("T", bound="Functions")

_HUGE = 2.0**28  # from here on, x² + 1 is x² even in float64


class Functions(Elementwise):
    def _float_function(self, op: Ops) -> Self:
        if self.dtype.is_float:
            return self._derive(self._node.alu(op))
        return self._derive(self._as_float()._node.alu(op).cast(least_upper_float(self.dtype)))

    def _composed(self, value: Callable[[Self], Self], slope: Callable[[Self], Self]) -> Self:
        """A function whose formula is accurate, but would be a poor one to differentiate."""
        x = self._as_float()
        return value(x)._with_gradient(lambda g, _, x: (g * slope(x),), x)._rounded_like(self)

    def sqrt(self) -> Self:
        """The square root.

        >>> Tensor([4, 9]).sqrt().tolist()
        [2.0, 3.0]
        """
        return self._float_function(Ops.SQRT)

    def rsqrt(self) -> Self:
        """One over the square root.

        >>> Tensor([4, 16]).rsqrt().tolist()
        [0.5, 0.25]
        """
        return self._as_float().sqrt().reciprocal()._rounded_like(self)

    def reciprocal(self) -> Self:
        """One over each element.

        >>> Tensor([2, 0]).reciprocal().tolist()
        [0.5, inf]
        """
        return self._float_function(Ops.RECIP)

    def exp(self) -> Self:
        """e to the power of each element.

        >>> round(Tensor([1.0]).exp().item(), 4)
        2.7183
        """
        return self._float_function(Ops.EXP)

    def exp2(self) -> Self:
        """2 to the power of each element.

        >>> Tensor([3, -1]).exp2().tolist()
        [8.0, 0.5]
        """
        return self._float_function(Ops.EXP2)

    def _expm1(self) -> Self:
        def value(x: Self) -> Self:
            half = (x * 0.5).tanh()
            return (x < 0.5).where(half * 2 / (1 - half), x.exp() - 1)

        return self._composed(value, lambda x: x.exp())

    def log(self) -> Self:
        """The natural logarithm.

        >>> round(Tensor([2.0]).log().item(), 4)
        0.6931
        """
        return self._float_function(Ops.LOG)

    def log2(self) -> Self:
        """The logarithm to base 2.

        >>> Tensor([8, 0]).log2().tolist()
        [3.0, -inf]
        """
        return self._float_function(Ops.LOG2)

    def log10(self) -> Self:
        """The logarithm to base 10.

        >>> round(Tensor([1000.0]).log10().item(), 4)
        3.0
        """
        return (self._as_float().log2() * math.log10(2))._rounded_like(self)

    def _log1p(self) -> Self:
        def value(x: Self) -> Self:
            rounded = x + 1
            kept = rounded - 1  # what survived of x, by which the logarithm is corrected
            return kept.eq(0).where(x, rounded.log() * (kept == x).where(1, x / kept))

        return self._composed(value, lambda x: 1 / (x + 1))

    def logaddexp(self, other: Operand) -> Self:
        """log(exp(x) + exp(other)), without overflow.

        >>> round(Tensor([1000.0]).logaddexp(1000).item(), 2)
        1000.69
        """
        (a, b), dtype = self._as_floats(other)
        value = a.maximum(b) + (-_gap(a, b).abs()).exp()._log1p()
        return value._with_gradient(_logaddexp_gradient, a, b).cast(dtype)

    def sigmoid(self) -> Self:
        """1 / (1 + exp(-x)).

        >>> Tensor([-200.0, 0.0, 200.0]).sigmoid().tolist()
        [0.0, 0.5, 1.0]
        """
        return self._float_function(Ops.SIGMOID)

    def erf(self) -> Self:
        """The error function.

        >>> round(Tensor([1.0]).erf().item(), 4)
        0.8427
        """
        return self._float_function(Ops.ERF)

    def sin(self) -> Self:
        """The sine.

        >>> round(Tensor([1.0]).sin().item(), 4)
        0.8415
        """
        return self._float_function(Ops.SIN)

    def cos(self) -> Self:
        """The cosine.

        >>> round(Tensor([1.0]).cos().item(), 4)
        0.5403
        """
        return self._float_function(Ops.COS)

    def tan(self) -> Self:
        """The tangent.

        >>> round(Tensor([1.0]).tan().item(), 4)
        1.5574
        """
        return self._composed(lambda x: x.sin() / x.cos(), lambda x: 1 / x.cos().square())

    def asin(self) -> Self:
        """The inverse sine.

        >>> round(Tensor([1.0]).asin().item(), 4)
        1.5708
        """
        return self._composed(
            lambda x: (x / _one_less_square(x).sqrt()).atan(), lambda x: _one_less_square(x).rsqrt()
        )

    def acos(self) -> Self:
        """The inverse cosine.

        >>> round(Tensor([-1.0]).acos().item(), 4)
        3.1416
        """
        return self._composed(
            lambda x: ((1 - x) / (1 + x)).sqrt().atan() * 2, lambda x: -_one_less_square(x).rsqrt()
        )

    def atan(self) -> Self:
        """The inverse tangent.

        >>> round(Tensor([1.0]).atan().item(), 4)
        0.7854
        """
        return self._float_function(Ops.ATAN)

    def sinh(self) -> Self:
        """The hyperbolic sine.

        >>> round(Tensor([1.0]).sinh().item(), 4)
        1.1752
        """
        return self._composed(lambda x: x.tanh() * x.cosh(), lambda x: x.cosh())

    def cosh(self) -> Self:
        """The hyperbolic cosine.

        >>> round(Tensor([1.0]).cosh().item(), 4)
        1.5431
        """

        def value(x: Self) -> Self:
            root = (x.abs() * 0.5).exp()  # exp(x) itself overflows before the result does
            return root * 0.5 * root + 0.5 / root.square()

        return self._composed(value, lambda x: x.sinh())

    def tanh(self) -> Self:
        """The hyperbolic tangent.

        >>> round(Tensor([1.0]).tanh().item(), 4)
        0.7616
        """
        return self._float_function(Ops.TANH)

    def asinh(self) -> Self:
        """The inverse hyperbolic sine.

        >>> round(Tensor([1.0]).asinh().item(), 4)
        0.8814
        """

        def value(x: Self) -> Self:
            size, square = x.abs(), x.square()
            usual = (size + square / (1 + (square + 1).sqrt()))._log1p()
            return (size > _HUGE).where(size.log() + math.log(2), usual).copysign(x)

        return self._composed(value, lambda x: (x.square() + 1).rsqrt())

    def acosh(self) -> Self:
        """The inverse hyperbolic cosine.

        >>> round(Tensor([2.0]).acosh().item(), 4)
        1.317
        """

        def value(x: Self) -> Self:
            usual = (x - 1 + (x - 1).sqrt() * (x + 1).sqrt())._log1p()
            return (x > _HUGE).where(x.log() + math.log(2), usual)

        return self._composed(value, lambda x: ((x - 1) * (x + 1)).rsqrt())

    def atanh(self) -> Self:
        """The inverse hyperbolic tangent.

        >>> round(Tensor([0.5]).atanh().item(), 4)
        0.5493
        """
        return self._composed(
            lambda x: ((x.abs() * 2 / (1 - x.abs()))._log1p() * 0.5).copysign(x),
            lambda x: 1 / _one_less_square(x),
        )


def _one_less_square(x: T) -> T:
    """1 - x², without cancellation near ±1."""
    return (1 - x) * (1 + x)


def _gap(a: T, b: T) -> T:
    """a - b, which is 0 for two like infinities."""
    return ((a == b) & a.isinf()).where(0, a - b)


def _logaddexp_gradient(g: T, _: T, a: T, b: T) -> tuple[T, T]:
    return g * _gap(a, b).sigmoid(), g * _gap(b, a).sigmoid()
