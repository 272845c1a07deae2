"""Arithmetic, logic and activations."""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np

from loomgrad import Tensor
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import (
    Value,
    to_tensor,
    widened,
)

_METHODS: dict[str, Callable[..., Tensor]] = {
    "Abs": Tensor.abs,
    "Acos": Tensor.acos,
    "Acosh": Tensor.acosh,
    "Add": Tensor.add,
    "And": Tensor.bitwise_and,
    "Asin": Tensor.asin,
    "Asinh": Tensor.asinh,
    "Atan": Tensor.atan,
    "Atanh": Tensor.atanh,
    "BitwiseAnd": Tensor.bitwise_and,
    "BitwiseNot": Tensor.bitwise_not,
    "BitwiseOr": Tensor.bitwise_or,
    "BitwiseXor": Tensor.bitwise_xor,
    "Ceil": Tensor.ceil,
    "Celu": Tensor.celu,
    "Cos": Tensor.cos,
    "Cosh": Tensor.cosh,
    "Elu": Tensor.elu,
    "Equal": Tensor.eq,
    "Erf": Tensor.erf,
    "Exp": Tensor.exp,
    "Expm1": Tensor.expm1,
    "Floor": Tensor.floor,
    "Greater": Tensor.__gt__,
    "GreaterOrEqual": Tensor.__ge__,
    "HardSwish": Tensor.hardswish,
    "IsInf": Tensor.isinf,
    "IsNaN": Tensor.isnan,
    "Less": Tensor.__lt__,
    "LessOrEqual": Tensor.__le__,
    "Log": Tensor.log,
    "Log1p": Tensor.log1p,
    "Mish": Tensor.mish,
    "Mul": Tensor.mul,
    "Neg": Tensor.neg,
    "Not": Tensor.logical_not,
    "Or": Tensor.bitwise_or,
    "Reciprocal": Tensor.reciprocal,
    "Relu": Tensor.relu,
    "Round": Tensor.round,
    "Sigmoid": Tensor.sigmoid,
    "Sign": Tensor.sign,
    "Sin": Tensor.sin,
    "Sinh": Tensor.sinh,
    "Softplus": Tensor.softplus,
    "Softsign": Tensor.softsign,
    "Sqrt": Tensor.sqrt,
    "Sub": Tensor.sub,
    "Tan": Tensor.tan,
    "Tanh": Tensor.tanh,
    "Where": Tensor.where,
    "Xor": Tensor.bitwise_xor,
}
for _name, _method in _METHODS.items():
    implements(_name)(_method)


@implements("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.dtype.is_float else a.idiv(b)


@implements("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    if fmod:
        return a.fmod(b)
    rest = a.mod(b)
    return rest.copysign(b) if a.dtype.is_float else rest  # a zero has the divisor's sign too


@implements("Pow")
def power(base: Tensor, exponent: Value) -> Tensor:
    if base.dtype.is_float and isinstance(exponent, np.ndarray) and not exponent.ndim:
        return base.pow(exponent.item())  # a square becomes a product
    y = to_tensor(exponent)
    x = base.double() if y.dtype.is_float and base.dtype.is_int else base
    return x.pow(y if x.dtype.is_float else y.cast(x.dtype)).cast(base.dtype)


@implements("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << count if direction == "LEFT" else x >> count


@implements("Max")
def maximum(*operands: Tensor) -> Tensor:
    return functools.reduce(Tensor.maximum, operands)


@implements("Min")
def minimum(*operands: Tensor) -> Tensor:
    return functools.reduce(Tensor.minimum, operands)


@implements("Sum")
def total(*operands: Tensor) -> Tensor:
    return functools.reduce(Tensor.add, map(widened, operands)).cast(operands[0].dtype)


@implements("Mean")
def mean(*operands: Tensor) -> Tensor:
    return (total(*map(widened, operands)) / len(operands)).cast(operands[0].dtype)


@implements("Clip")
def clip(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


@implements("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return x.gelu(approximate)


@implements("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return x.hardsigmoid(alpha, beta)


@implements("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return x.leaky_relu(alpha)


@implements("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return (x < 0).where(x * slope, x)


@implements("Selu", since=6)
def selu(
    x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Tensor:
    return x.selu(alpha, gamma)
