"""Activation functions. They and their gradients are finite wherever the true value is."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Self, TypeVar

from loomgrad.tensor.functions import Functions

T = TypeVar("T", bound=Functions)

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715
# Past these, even in float64, GELU's gate is 0 or 1, any other gate too, and softsign is ±1.
_GELU_SATURATED, _GATE_SATURATED, _SOFTSIGN_SATURATED = 24, 800, 2.0**60


class Activations(Functions):
    def relu(self) -> Self:
        """The element if it is positive, else 0.

        >>> Tensor([-1, 2]).relu().tolist()
        [0, 2]
        """
        x = self._node
        value = self._derive((x <= 0).where(0, x))
        # By the result, which the next layer keeps anyway, so that the input need not be kept.
        return value._with_gradient(lambda g, y, _: ((y <= 0).where(0, g),), self)

    def leaky_relu(self, neg_slope: float = 0.01) -> Self:
        """The element if it is positive, else `neg_slope` times it.

        >>> Tensor([-1, 2]).leaky_relu(0.5).tolist()
        [-0.5, 2.0]
        """
        x = self._as_float()
        return (x > 0).where(x, x * neg_slope)._rounded_like(self)

    def hardtanh(self, min_val: float = -1, max_val: float = 1) -> Self:
        """`clamp`, except that the gradient on a bound is 0.

        >>> Tensor([-3.0, 0.5, 3.0]).hardtanh().tolist()
        [-1.0, 0.5, 1.0]
        """
        if self.dtype.is_int:
            min_val, max_val = max(min_val, self.dtype.min), min(max_val, self.dtype.max)
        return (self >= max_val).where(max_val, (self <= min_val).where(min_val, self))

    def relu6(self) -> Self:
        """`relu`, but at most 6.

        >>> Tensor([-1, 2, 9]).relu6().tolist()
        [0, 2, 6]
        """
        return self.hardtanh(0, 6)

    def hardsigmoid(self, alpha: float = 1 / 6, beta: float = 0.5) -> Self:
        """`alpha * x + beta`, kept between 0 and 1.

        >>> Tensor([-4, 0, 4]).hardsigmoid().tolist()
        [0.0, 0.5, 1.0]
        """
        x = self._as_float()
        # In this form the corners are exact, whether or not a multiply-add is fused.
        line = (x + beta / alpha) * alpha if alpha else x * alpha + beta
        return line.hardtanh(0, 1)._rounded_like(self)

    def _gated(self, gate: Callable[[Self], Self]) -> Self:
        """x * gate(x). The bounds keep an infinite x from meeting a gate, or a slope, of 0."""
        floored = self._as_float().clamp(-_GATE_SATURATED)
        return (floored * gate(floored.clamp(max_=_GATE_SATURATED)))._rounded_like(self)

    def hardswish(self) -> Self:
        """x * hardsigmoid(x).

        >>> Tensor([-1.5, 0, 4]).hardswish().tolist()
        [-0.375, 0.0, 4.0]
        """
        return self._gated(lambda x: x.hardsigmoid())

    def silu(self) -> Self:
        """x * sigmoid(x).

        >>> round(Tensor([1.0]).silu().item(), 4)
        0.7311
        """
        return self._gated(lambda x: x.sigmoid())

    swish = silu

    def mish(self) -> Self:
        """x * tanh(softplus(x)).

        >>> round(Tensor([1.0]).mish().item(), 4)
        0.8651
        """
        return self._gated(lambda x: x.softplus().tanh())

    def quick_gelu(self) -> Self:
        """x * sigmoid(1.702 x), which is close to `gelu`.

        >>> round(Tensor([1.0]).quick_gelu().item(), 4)
        0.8458
        """
        return self._gated(lambda x: (x * 1.702).sigmoid())

    def gelu(self, approximate: str = "tanh") -> Self:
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

    def _exponential_unit(self, alpha: float, width: float = 1, scale: float = 1) -> Self:
        x = self._as_float()
        below = ((x > 0).where(0, x) / width)._expm1() * alpha
        return ((x > 0).where(x, below) * scale)._rounded_like(self)

    def elu(self, alpha: float = 1.0) -> Self:
        """The element if it is positive, else `alpha * (exp(x) - 1)`.

        >>> round(Tensor([-1.0]).elu().item(), 4)
        -0.6321
        """
        return self._exponential_unit(alpha)

    def celu(self, alpha: float = 1.0) -> Self:
        """The element if it is positive, else `alpha * (exp(x / alpha) - 1)`.

        >>> round(Tensor([-1.0]).celu(2).item(), 4)
        -0.7869
        """
        return self._exponential_unit(alpha, width=alpha)

    def selu(self, alpha: float = 1.67326, gamma: float = 1.0507) -> Self:
        """`gamma * elu(alpha)`.

        >>> round(Tensor([-1.0]).selu().item(), 4)
        -1.1113
        """
        return self._exponential_unit(alpha, scale=gamma)

    def softplus(self, beta: float = 1.0) -> Self:
        """log(1 + exp(beta * x)) / beta.

        >>> round(Tensor([0.0]).softplus().item(), 4)
        0.6931
        """
        return self._composed(
            lambda x: (x * beta > 0).where(x, 0) + (-(x * beta).abs()).exp()._log1p() / beta,
            lambda x: (x * beta).sigmoid(),
        )

    def logsigmoid(self) -> Self:
        """The logarithm of `sigmoid`, without its underflow.

        >>> Tensor([-200.0]).logsigmoid().item()
        -200.0
        """
        return self.softplus(-1)

    def softsign(self) -> Self:
        """x / (1 + abs(x)).

        >>> Tensor([-1, 3]).softsign().tolist()
        [-0.5, 0.75]
        """

        def value(x: Self) -> Self:
            x = x.clamp(-_SOFTSIGN_SATURATED, _SOFTSIGN_SATURATED)
            return x / (1 + x.abs())

        return self._composed(value, lambda x: (1 + x.abs()).reciprocal().square())


def _gelu_gate(x: T) -> T:
    return (x * (x * x * _GELU_CUBIC + _GELU_LINEAR)).sigmoid()


def _gelu_gradient(g: T, _: T, x: T) -> tuple[T]:
    x = x.clamp(-_GELU_SATURATED, _GELU_SATURATED)
    gate = _gelu_gate(x)
    return (g * (gate + gate * (1 - gate) * x * (x * x * (3 * _GELU_CUBIC) + _GELU_LINEAR)),)
