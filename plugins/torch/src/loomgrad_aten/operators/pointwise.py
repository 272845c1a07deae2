"""Elementwise operators. Operands are promoted as PyTorch does, and 16-bit floats widened."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from loomgrad import Tensor, dtypes
from loomgrad.backend import DType
from loomgrad_aten.dtypes import converted, result_type, scalar, working
from loomgrad_aten.table import Out, aten, lowers

F = TypeVar("F", bound=Callable[..., Any])

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715


def operand(x: Any, dtype: DType, device: str) -> Any:
    """A tensor or a number as a tensor of `dtype`. None stays None."""
    if isinstance(x, Tensor):
        return converted(x, dtype)
    return None if x is None else Out(dtype, device).full((), x)


def pointwise(*operators: Any, operands: int = 1) -> Callable[[F], F]:
    """The function gets its first `operands` as tensors of the result's working dtype."""

    def register(function: F) -> F:
        @lowers(*operators)
        def rule(out: Out, *args: Any) -> Any:
            dtype = working(out.dtype)
            given = [operand(each, dtype, out.device) for each in args[:operands]]
            return function(*given, *args[operands:])

        return function

    return register


def predicate(*operators: Any) -> Callable[[F], F]:
    """The function gets all its operands in their common dtype."""

    def register(function: F) -> F:
        @lowers(*operators)
        def rule(out: Out, *args: Any) -> Any:
            dtype = result_type(args)
            return function(*[operand(each, dtype, out.device) for each in args])

        return function

    return register


for _name in """
    abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh erf exp exp2 expm1 floor log
    log10 log1p log2 neg reciprocal relu rsqrt sigmoid sin sinh sqrt tan tanh trunc
""".split():
    pointwise(getattr(aten, _name))(getattr(Tensor, _name))

for _name in "atan2 bitwise_and bitwise_or bitwise_xor copysign fmod hypot logaddexp".split():
    pointwise(getattr(aten, _name), operands=2)(getattr(Tensor, _name))

for _name in "eq ne lt le gt ge".split():
    predicate(getattr(aten, _name))(getattr(operator, _name))

pointwise(aten.square.default)(Tensor.square)
pointwise(aten.remainder, operands=2)(Tensor.mod)
pointwise(aten.bitwise_left_shift, aten.__lshift__, operands=2)(Tensor.lshift)
pointwise(aten.bitwise_right_shift, aten.__rshift__, operands=2)(Tensor.rshift)
pointwise(aten.logical_not)(Tensor.logical_not)
pointwise(aten.logical_and, operands=2)(operator.and_)
pointwise(aten.logical_or, operands=2)(operator.or_)
pointwise(aten.logical_xor, operands=2)(operator.xor)
pointwise(aten.lerp, operands=3)(Tensor.lerp)
predicate(aten.isnan)(Tensor.isnan)
predicate(aten.isinf)(Tensor.isinf)


def _times(x: Tensor, alpha: float) -> Tensor:
    return x if alpha == 1 else x * scalar(alpha, x.dtype)


@pointwise(aten.add, operands=2)
def _add(a: Tensor, b: Tensor, alpha: float) -> Tensor:
    return a + _times(b, alpha)


@pointwise(aten.sub, operands=2)
def _sub(a: Tensor, b: Tensor, alpha: float) -> Tensor:
    return a - _times(b, alpha)


@pointwise(aten.mul, operands=2)
def _mul(a: Tensor, b: Tensor) -> Tensor:
    return a * b


@pointwise(aten.div, aten.true_divide.Tensor, operands=2)  # tracing adds the second, for floats
def _div(a: Tensor, b: Tensor, rounding_mode: str | None = None) -> Tensor:
    return a.div(b, rounding_mode=rounding_mode)


@pointwise(aten.floor_divide, operands=2)
def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    return a // b


@pointwise(aten.addcmul, operands=3)
def _addcmul(x: Tensor, a: Tensor, b: Tensor, value: float) -> Tensor:
    return x + a * scalar(value, x.dtype) * b


@pointwise(aten.addcdiv, operands=3)
def _addcdiv(x: Tensor, a: Tensor, b: Tensor, value: float) -> Tensor:
    return x + a * value / b


@pointwise(aten.pow)
def _pow(base: Tensor, exponent: Tensor | float) -> Tensor:
    is_tensor = isinstance(exponent, Tensor)
    return base.pow(operand(exponent, base.dtype, base.device) if is_tensor else exponent)


@pointwise(aten.maximum, operands=2)
def maximum(a: Tensor, b: Tensor) -> Tensor:
    return ((a > b) | a.isnan()).where(a, b) if a.dtype.is_float else a.maximum(b)


@pointwise(aten.minimum, operands=2)
def minimum(a: Tensor, b: Tensor) -> Tensor:
    return ((a < b) | a.isnan()).where(a, b) if a.dtype.is_float else a.minimum(b)


@pointwise(aten.fmax, operands=2)
def _fmax(a: Tensor, b: Tensor) -> Tensor:
    return ((a > b) | b.isnan()).where(a, b)


@pointwise(aten.fmin, operands=2)
def _fmin(a: Tensor, b: Tensor) -> Tensor:
    return ((a < b) | b.isnan()).where(a, b)


@pointwise(aten.clamp, operands=3)
def _clamp(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@pointwise(aten.sign, aten.sgn)
def _sign(x: Tensor) -> Tensor:
    return x if x.dtype is dtypes.bool else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


@predicate(aten.signbit)
def _signbit(x: Tensor) -> Tensor:
    return (x.const_like(1).copysign(x) if x.dtype.is_float else x) < 0


@pointwise(aten.round)
def _round(x: Tensor, decimals: int = 0) -> Tensor:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (x / scale).round() * scale
    return (x * scale).round() / scale if decimals else x.round()


@lowers(aten.where.self)
def _where(out: Out, condition: Tensor, a: Any, b: Any) -> Tensor:
    return condition.where(operand(a, out.dtype, out.device), operand(b, out.dtype, out.device))


@lowers(aten.masked_fill)
def _masked_fill(out: Out, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return _where(out, mask, value, x)


@pointwise(aten.silu)
def _silu(x: Tensor) -> Tensor:
    return x * x.sigmoid()


@pointwise(aten.silu_backward, operands=2)
def _silu_backward(g: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return g * gate * (1 + x * (1 - gate))


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return (x * (x * x * _GELU_CUBIC + _GELU_LINEAR)).sigmoid()
    return (x * math.sqrt(0.5)).erf() * 0.5 + 0.5


@pointwise(aten.gelu)
def _gelu(x: Tensor, approximate: str) -> Tensor:
    return x * _gelu_gate(x, approximate)


@pointwise(aten.gelu_backward, operands=2)
def _gelu_backward(g: Tensor, x: Tensor, approximate: str) -> Tensor:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        return g * (gate + gate * (1 - gate) * x * (x * x * (3 * _GELU_CUBIC) + _GELU_LINEAR))
    return g * (gate + x * (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi)))


@pointwise(aten.tanh_backward, operands=2)
def _tanh_backward(g: Tensor, y: Tensor) -> Tensor:
    return g * (1 - y * y)


@pointwise(aten.sigmoid_backward, operands=2)
def _sigmoid_backward(g: Tensor, y: Tensor) -> Tensor:
    return g * (1 - y) * y


@pointwise(aten.hardshrink_backward, aten.softshrink_backward, operands=3)
def _shrink_backward(g: Tensor, x: Tensor, limit: Tensor) -> Tensor:
    return (x.abs() <= limit).where(0, g)
