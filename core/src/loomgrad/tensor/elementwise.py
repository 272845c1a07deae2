"""Elementwise functions."""

from __future__ import annotations

import math
from typing import Self

from loomgrad.dtype import least_upper_float
from loomgrad.tensor.arithmetic import Operand
from loomgrad.tensor.casts import Casts
from loomgrad.uop.op import Ops

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715
_GELU_SATURATED = 24  # past this, its gate is 0 or 1 even in float64


class Elementwise(Casts):
    def _float_function(self, op: Ops) -> Self:
        return self._derive(self._node.cast(least_upper_float(self.dtype)).alu(op))

    def sign(self) -> Self:
        """-1, 0 or 1; NaN stays NaN."""
        x = self._node
        unit = (x > 0).where(x.const_like(1), (x < 0).where(x.const_like(-1), x.const_like(0)))
        return self._derive(x.ne(x).where(x, unit))

    def isnan(self) -> Self:
        """Whether each element is NaN."""
        return self.ne(self)

    def square(self) -> Self:
        """Each element times itself."""
        return self * self

    def sqrt(self) -> Self:
        """The square root."""
        return self._float_function(Ops.SQRT)

    def rsqrt(self) -> Self:
        """One over the square root."""
        return self._as_float().sqrt().reciprocal()._rounded_like(self)

    def reciprocal(self) -> Self:
        """One over each element."""
        return self._float_function(Ops.RECIP)

    def exp(self) -> Self:
        """e to the power of each element."""
        return self._float_function(Ops.EXP)

    def log(self) -> Self:
        """The natural logarithm."""
        return self._float_function(Ops.LOG)

    def sin(self) -> Self:
        """The sine."""
        return self._float_function(Ops.SIN)

    def cos(self) -> Self:
        """The cosine."""
        return self._float_function(Ops.COS)

    def tanh(self) -> Self:
        """The hyperbolic tangent."""
        return self._float_function(Ops.TANH)

    def erf(self) -> Self:
        """The error function."""
        return self._float_function(Ops.ERF)

    def clamp(self, min_: Operand | None = None, max_: Operand | None = None) -> Self:
        """Each element moved into the bounds. On a bound, the gradient passes."""
        if min_ is None and max_ is None:
            raise RuntimeError("clamp needs min_, max_ or both")
        result = self if min_ is None else (self < min_).where(min_, self)
        return result if max_ is None else (result > max_).where(max_, result)

    def sigmoid(self) -> Self:
        """1 / (1 + exp(-x))."""
        return self._float_function(Ops.SIGMOID)

    def relu(self) -> Self:
        """The element if it is positive, else 0."""
        x = self._node
        return self._derive((x <= 0).where(0, x))

    def silu(self) -> Self:
        """x * sigmoid(x)."""
        x = self._as_float()
        return (x * x.sigmoid())._rounded_like(self)

    def gelu(self, approximate: str = "tanh") -> Self:
        """The Gaussian error linear unit: its tanh form, or with "none" the exact one."""
        if approximate not in ("tanh", "none"):
            raise RuntimeError(f"gelu's approximate is 'tanh' or 'none', not {approximate!r}")
        x = self._as_float()
        floored = x.clamp(-_GELU_SATURATED)
        if approximate == "none":
            return (floored * 0.5 * (1 + (floored * math.sqrt(0.5)).erf()))._rounded_like(self)
        value = floored * _gelu_gate(floored)
        return value._with_gradient(_gelu_gradient, x)._rounded_like(self)


def _gelu_gate(x: Elementwise) -> Elementwise:
    return (x * (x * x * _GELU_CUBIC + _GELU_LINEAR)).sigmoid()


def _gelu_gradient(g: Elementwise, _: Elementwise, x: Elementwise) -> tuple[Elementwise]:
    x = x.clamp(-_GELU_SATURATED, _GELU_SATURATED)
    gate = _gelu_gate(x)
    return (g * (gate + gate * (1 - gate) * x * (x * x * (3 * _GELU_CUBIC) + _GELU_LINEAR)),)
