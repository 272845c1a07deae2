"""Mathematical functions and activations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from loomgrad.dtype import least_upper_float
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.composites import composite
from loomgrad.tensor.methods.arithmetic import Operand
from loomgrad.uop.opcodes import Ops

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


_HUGE = 2.0**28  # from here on, x² + 1 is x² even in float64

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715
# Past these, even in float64, GELU's gate is 0 or 1, any other gate too, and softsign is ±1.
_GELU_SATURATED, _GATE_SATURATED, _SOFTSIGN_SATURATED = 24, 800, 2.0**60


class Functions(TensorBase):
    def _float_function(self: Tensor, op: Ops) -> Tensor:
        if self.dtype.is_float:
            return self._derive(self._node.alu(op))
        return self._derive(self._as_float()._node.alu(op).cast(least_upper_float(self.dtype)))

    def _composed(
        self: Tensor, value: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """A function whose formula is accurate, but would be a poor one to differentiate."""
        x = self._as_float()
        return value(x)._with_gradient(lambda g, _, x: (g * slope(x),), x)._rounded_like(self)

    def sqrt(self: Tensor) -> Tensor:
        """The square root.

        >>> Tensor([4, 9]).sqrt().tolist()
        [2.0, 3.0]
        """
        return self._float_function(Ops.SQRT)

    def rsqrt(self: Tensor) -> Tensor:
        """One over the square root.

        >>> Tensor([4, 16]).rsqrt().tolist()
        [0.5, 0.25]
        """
        return self._as_float().sqrt().reciprocal()._rounded_like(self)

    def reciprocal(self: Tensor) -> Tensor:
        """One over each element.

        >>> Tensor([2, 0]).reciprocal().tolist()
        [0.5, inf]
        """
        return self._float_function(Ops.RECIP)

    def exp(self: Tensor) -> Tensor:
        """e to the power of each element.

        >>> round(Tensor([1.0]).exp().item(), 4)
        2.7183
        """
        return self._float_function(Ops.EXP)

    def exp2(self: Tensor) -> Tensor:
        """2 to the power of each element.

        >>> Tensor([3, -1]).exp2().tolist()
        [8.0, 0.5]
        """
        return self._float_function(Ops.EXP2)

    @composite
    def expm1(self: Tensor) -> Tensor:
        """exp(x) - 1, which is exact near 0.

        >>> f"{Tensor([1e-10]).expm1().item():.2e}"
        '1.00e-10'
        """

        def value(x: Tensor) -> Tensor:
            half = (x * 0.5).tanh()
            return (x < 0.5).where(half * 2 / (1 - half), x.exp() - 1)

        return self._composed(value, lambda x: x.exp())

    def log(self: Tensor) -> Tensor:
        """The natural logarithm.

        >>> round(Tensor([2.0]).log().item(), 4)
        0.6931
        """
        return self._float_function(Ops.LOG)

    def log2(self: Tensor) -> Tensor:
        """The logarithm to base 2.

        >>> Tensor([8, 0]).log2().tolist()
        [3.0, -inf]
        """
        return self._float_function(Ops.LOG2)

    def log10(self: Tensor) -> Tensor:
        """The logarithm to base 10.

        >>> round(Tensor([1000.0]).log10().item(), 4)
        3.0
        """
        return (self._as_float().log2() * math.log10(2))._rounded_like(self)

    @composite
    def log1p(self: Tensor) -> Tensor:
        """log(1 + x), which is exact near 0.

        >>> f"{Tensor([1e-10]).log1p().item():.2e}"
        '1.00e-10'
        """

        def value(x: Tensor) -> Tensor:
            rounded = x + 1
            kept = rounded - 1  # what survived of x, by which the logarithm is corrected
            return kept.eq(0).where(x, rounded.log() * (kept == x).where(1, _ratio(x, kept)))

        return self._composed(value, lambda x: 1 / (x + 1))

    @composite
    def logaddexp(self: Tensor, other: Operand) -> Tensor:
        """log(exp(x) + exp(other)), without overflow.

        >>> round(Tensor([1000.0]).logaddexp(1000).item(), 2)
        1000.69
        """
        (a, b), dtype = self._as_floats(other)
        value = a._derive(a._node.alu(Ops.LOGADDEXP, b._node), b)
        return value._with_gradient(_logaddexp_gradient, a, b).cast(dtype)

    def sigmoid(self: Tensor) -> Tensor:
        """1 / (1 + exp(-x)).

        >>> Tensor([-200.0, 0.0, 200.0]).sigmoid().tolist()
        [0.0, 0.5, 1.0]
        """
        return self._float_function(Ops.SIGMOID)

    def erf(self: Tensor) -> Tensor:
        """The error function.

        >>> round(Tensor([1.0]).erf().item(), 4)
        0.8427
        """
        return self._float_function(Ops.ERF)

    def sin(self: Tensor) -> Tensor:
        """The sine.

        >>> round(Tensor([1.0]).sin().item(), 4)
        0.8415
        """
        return self._float_function(Ops.SIN)

    def cos(self: Tensor) -> Tensor:
        """The cosine.

        >>> round(Tensor([1.0]).cos().item(), 4)
        0.5403
        """
        return self._float_function(Ops.COS)

    def tan(self: Tensor) -> Tensor:
        """The tangent.

        >>> round(Tensor([1.0]).tan().item(), 4)
        1.5574
        """
        return self._composed(lambda x: _ratio(x.sin(), x.cos()), lambda x: 1 / x.cos().square())

    def asin(self: Tensor) -> Tensor:
        """The inverse sine.

        >>> round(Tensor([1.0]).asin().item(), 4)
        1.5708
        """
        return self._composed(
            lambda x: (x / _one_less_square(x).sqrt()).atan(), lambda x: _one_less_square(x).rsqrt()
        )

    def acos(self: Tensor) -> Tensor:
        """The inverse cosine.

        >>> round(Tensor([-1.0]).acos().item(), 4)
        3.1416
        """
        return self._composed(
            lambda x: ((1 - x) / (1 + x)).sqrt().atan() * 2, lambda x: -_one_less_square(x).rsqrt()
        )

    def atan(self: Tensor) -> Tensor:
        """The inverse tangent.

        >>> round(Tensor([1.0]).atan().item(), 4)
        0.7854
        """
        return self._float_function(Ops.ATAN)

    def sinh(self: Tensor) -> Tensor:
        """The hyperbolic sine.

        >>> round(Tensor([1.0]).sinh().item(), 4)
        1.1752
        """
        return self._composed(lambda x: x.tanh() * x.cosh(), lambda x: x.cosh())

    def cosh(self: Tensor) -> Tensor:
        """The hyperbolic cosine.

        >>> round(Tensor([1.0]).cosh().item(), 4)
        1.5431
        """

        def value(x: Tensor) -> Tensor:
            root = (x.abs() * 0.5).exp()  # exp(x) itself overflows before the result does
            return root * 0.5 * root + 0.5 / root.square()

        return self._composed(value, lambda x: x.sinh())

    def tanh(self: Tensor) -> Tensor:
        """The hyperbolic tangent.

        >>> round(Tensor([1.0]).tanh().item(), 4)
        0.7616
        """
        return self._float_function(Ops.TANH)

    def asinh(self: Tensor) -> Tensor:
        """The inverse hyperbolic sine.

        >>> round(Tensor([1.0]).asinh().item(), 4)
        0.8814
        """

        def value(x: Tensor) -> Tensor:
            size, square = x.abs(), x.square()
            root = x._derive((square + 1)._node.approximate(Ops.SQRT))
            return _log1p_or_twice(size + _ratio(square, 1 + root), size).copysign(x)

        return self._composed(value, lambda x: (x.square() + 1).rsqrt())

    def acosh(self: Tensor) -> Tensor:
        """The inverse hyperbolic cosine.

        >>> round(Tensor([2.0]).acosh().item(), 4)
        1.317
        """

        def value(x: Tensor) -> Tensor:
            return _log1p_or_twice(x - 1 + (x - 1).sqrt() * (x + 1).sqrt(), x)

        return self._composed(value, lambda x: ((x - 1) * (x + 1)).rsqrt())

    def atanh(self: Tensor) -> Tensor:
        """The inverse hyperbolic tangent.

        >>> round(Tensor([0.5]).atanh().item(), 4)
        0.5493
        """
        return self._composed(
            lambda x: ((x.abs() * 2 / (1 - x.abs())).log1p() * 0.5).copysign(x),
            lambda x: 1 / _one_less_square(x),
        )

    @composite
    def relu(self: Tensor) -> Tensor:
        """The element if it is positive, else 0.

        >>> Tensor([-1, 2]).relu().tolist()
        [0, 2]
        """
        x = self._node
        value = self._derive((x <= 0).where(0, x))
        # By the result, which the next layer keeps anyway, so that the input need not be kept.
        return value._with_gradient(lambda g, y, _: ((y <= 0).where(0, g),), self)

    def leaky_relu(self: Tensor, neg_slope: float = 0.01) -> Tensor:
        """The element if it is positive, else `neg_slope` times it.

        >>> Tensor([-1, 2]).leaky_relu(0.5).tolist()
        [-0.5, 2.0]
        """
        x = self._as_float()
        return (x > 0).where(x, x * neg_slope)._rounded_like(self)

    def hardtanh(self: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
        """`clamp`, except that the gradient on a bound is 0.

        >>> Tensor([-3.0, 0.5, 3.0]).hardtanh().tolist()
        [-1.0, 0.5, 1.0]
        """
        if self.dtype.is_int:
            min_val, max_val = max(min_val, self.dtype.min), min(max_val, self.dtype.max)
        return (self >= max_val).where(max_val, (self <= min_val).where(min_val, self))

    def relu6(self: Tensor) -> Tensor:
        """`relu`, but at most 6.

        >>> Tensor([-1, 2, 9]).relu6().tolist()
        [0, 2, 6]
        """
        return self.hardtanh(0, 6)

    def hardsigmoid(self: Tensor, alpha: float = 1 / 6, beta: float = 0.5) -> Tensor:
        """`alpha * x + beta`, kept between 0 and 1.

        >>> Tensor([-4, 0, 4]).hardsigmoid().tolist()
        [0.0, 0.5, 1.0]
        """
        x = self._as_float()
        # In this form the corners are exact, whether or not a multiply-add is fused.
        line = (x + beta / alpha) * alpha if alpha else x * alpha + beta
        return line.hardtanh(0, 1)._rounded_like(self)

    def _gated(self: Tensor, gate: Callable[[Tensor], Tensor]) -> Tensor:
        """x * gate(x). The bounds keep an infinite x from meeting a gate, or a slope, of 0."""
        floored = self._as_float().clamp(-_GATE_SATURATED)
        return (floored * gate(floored.clamp(max_=_GATE_SATURATED)))._rounded_like(self)

    def hardswish(self: Tensor) -> Tensor:
        """x * hardsigmoid(x).

        >>> Tensor([-1.5, 0, 4]).hardswish().tolist()
        [-0.375, 0.0, 4.0]
        """
        return self._gated(lambda x: x.hardsigmoid())

    @composite
    def silu(self: Tensor) -> Tensor:
        """x * sigmoid(x).

        >>> round(Tensor([1.0]).silu().item(), 4)
        0.7311
        """
        return self._gated(lambda x: x.sigmoid())

    swish = silu

    def mish(self: Tensor) -> Tensor:
        """x * tanh(softplus(x)).

        >>> round(Tensor([1.0]).mish().item(), 4)
        0.8651
        """
        return self._gated(lambda x: x.softplus().tanh())

    def quick_gelu(self: Tensor) -> Tensor:
        """x * sigmoid(1.702 x), which is close to `gelu`.

        >>> round(Tensor([1.0]).quick_gelu().item(), 4)
        0.8458
        """
        return self._gated(lambda x: (x * 1.702).sigmoid())

    @composite
    def gelu(self: Tensor, approximate: str = "tanh") -> Tensor:
        """The Gaussian error linear unit: its tanh form, or with "none" the exact one.

        >>> round(Tensor([1.0]).gelu().item(), 4)
        0.8412
        """
        if approximate not in ("tanh", "none"):
            raise RuntimeError(f"gelu's approximate is 'tanh' or 'none', not {approximate!r}")
        if approximate == "none":
            return self._gated(lambda x: (x * math.sqrt(0.5)).erf() * 0.5 + 0.5)
        x = self._as_float()
        floored = x.clamp(-_GELU_SATURATED)
        value = floored * _gelu_gate(floored)
        return value._with_gradient(_gelu_gradient, x)._rounded_like(self)

    def _exponential_unit(self: Tensor, alpha: float, width: float = 1, scale: float = 1) -> Tensor:
        x = self._as_float()
        below = ((x > 0).where(0, x) / width).expm1() * alpha
        return ((x > 0).where(x, below) * scale)._rounded_like(self)

    def elu(self: Tensor, alpha: float = 1.0) -> Tensor:
        """The element if it is positive, else `alpha * (exp(x) - 1)`.

        >>> round(Tensor([-1.0]).elu().item(), 4)
        -0.6321
        """
        return self._exponential_unit(alpha)

    def celu(self: Tensor, alpha: float = 1.0) -> Tensor:
        """The element if it is positive, else `alpha * (exp(x / alpha) - 1)`.

        >>> round(Tensor([-1.0]).celu(2).item(), 4)
        -0.7869
        """
        return self._exponential_unit(alpha, width=alpha)

    def selu(self: Tensor, alpha: float = 1.67326, gamma: float = 1.0507) -> Tensor:
        """`gamma * elu(alpha)`.

        >>> round(Tensor([-1.0]).selu().item(), 4)
        -1.1113
        """
        return self._exponential_unit(alpha, scale=gamma)

    def softplus(self: Tensor, beta: float = 1.0) -> Tensor:
        """log(1 + exp(beta * x)) / beta.

        >>> round(Tensor([0.0]).softplus().item(), 4)
        0.6931
        """
        return self._composed(
            lambda x: (x * beta > 0).where(x, 0) + (-(x * beta).abs()).exp().log1p() / beta,
            lambda x: (x * beta).sigmoid(),
        )

    def logsigmoid(self: Tensor) -> Tensor:
        """The logarithm of `sigmoid`, without its underflow.

        >>> Tensor([-200.0]).logsigmoid().item()
        -200.0
        """
        return self.softplus(-1)

    def softsign(self: Tensor) -> Tensor:
        """x / (1 + abs(x)).

        >>> Tensor([-1, 3]).softsign().tolist()
        [-0.5, 0.75]
        """

        def value(x: Tensor) -> Tensor:
            x = x.clamp(-_SOFTSIGN_SATURATED, _SOFTSIGN_SATURATED)
            return x / (1 + x.abs())

        return self._composed(value, lambda x: (1 + x.abs()).reciprocal().square())


def _one_less_square(x: Tensor) -> Tensor:
    """1 - x², without cancellation near ±1."""
    return (1 - x) * (1 + x)


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    """A fast a / b with no gradient, for a divisor that is neither tiny nor huge."""
    return a._derive(a._node.approximate(Ops.FDIV, b._node), b)


def _log1p_or_twice(usual: Tensor, size: Tensor) -> Tensor:
    """log1p(usual), or for a huge size, at which that may overflow, log(2 * size)."""
    is_huge = size > _HUGE
    found = is_huge.where(size - 1, usual).log1p()
    return is_huge.where(found + math.log(2), found)


def _gap(a: Tensor, b: Tensor) -> Tensor:
    """a - b, which is 0 for two like infinities."""
    return ((a == b) & a.isinf()).where(0, a - b)


def _logaddexp_gradient(g: Tensor, _: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return g * _gap(a, b).sigmoid(), g * _gap(b, a).sigmoid()


def _gelu_gate(x: Tensor) -> Tensor:
    return (x * (x * x * _GELU_CUBIC + _GELU_LINEAR)).sigmoid()


def _gelu_gradient(g: Tensor, _: Tensor, x: Tensor) -> tuple[Tensor]:
    x = x.clamp(-_GELU_SATURATED, _GELU_SATURATED)
    gate = _gelu_gate(x)
    return (g * (gate + gate * (1 - gate) * x * (x * x * (3 * _GELU_CUBIC) + _GELU_LINEAR)),)
