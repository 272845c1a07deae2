"""Elementwise operations, as tables of functions and their derivatives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from loomgrad.backend import DType, dtypes
from loomgrad.dtype import least_upper_dtype, least_upper_float
from loomgrad_conformance.reference.tape import Node, Values
from loomgrad_conformance.reference.views import Views, held

Function = Callable[..., Any]
_erf = np.vectorize(math.erf, otypes=[np.float64])


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _gated(gate: Function) -> tuple[Function, Function]:
    """`x * gate(x)`, where the gate closes fast enough for the limit at -inf to be zero."""
    return _smooth(lambda x: np.where(x == -math.inf, 0, x * gate(x)))


def _smooth(function: Function) -> tuple[Function, Function]:
    """An analytic function's derivative is the imaginary part of a tiny complex step."""
    return function, lambda x: function(x + 1e-30j).imag * 1e30


def _steps(function: Function) -> tuple[Function, Function]:
    return function, np.zeros_like


# These give floats.
FLOAT_FUNCTIONS: dict[str, tuple[Function, Function]] = {
    "sqrt": _smooth(np.sqrt),
    "rsqrt": _smooth(lambda x: 1 / np.sqrt(x)),
    "reciprocal": _smooth(np.reciprocal),
    "exp": _smooth(np.exp),
    "exp2": _smooth(np.exp2),
    "log": _smooth(np.log),
    "log2": _smooth(np.log2),
    "log10": _smooth(np.log10),
    "sin": _smooth(np.sin),
    "cos": _smooth(np.cos),
    "tan": _smooth(np.tan),
    "asin": _smooth(np.arcsin),
    "acos": _smooth(np.arccos),
    "atan": _smooth(np.arctan),
    "sinh": _smooth(np.sinh),
    "cosh": _smooth(np.cosh),
    "tanh": _smooth(np.tanh),
    "asinh": _smooth(np.arcsinh),
    "acosh": _smooth(np.arccosh),
    "atanh": _smooth(np.arctanh),
    "erf": (_erf, lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x)),
    "sigmoid": (_sigmoid, lambda x: _sigmoid(x) * _sigmoid(-x)),
    "logsigmoid": (lambda x: -np.logaddexp(0, -x), lambda x: _sigmoid(-x)),
    "softplus": (lambda x: np.logaddexp(0, x), _sigmoid),
    "silu": _gated(_sigmoid),
    "gelu": _gated(lambda x: _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
    "quick_gelu": _gated(lambda x: _sigmoid(1.702 * x)),
    "mish": _gated(lambda x: np.tanh(np.log(1 + np.exp(x)))),
    "elu": (lambda x: np.where(x > 0, x, np.expm1(x)), lambda x: np.exp(np.minimum(x, 0))),
    "leaky_relu": (lambda x: np.where(x > 0, x, x / 100), lambda x: np.where(x > 0, 1, 0.01)),
    "softsign": (lambda x: np.sign(x) / (1 + 1 / abs(x)), lambda x: (1 + abs(x)) ** -2),
}
# These keep the dtype.
FUNCTIONS: dict[str, tuple[Function, Function]] = {
    "neg": (np.negative, lambda x: -1),
    "abs": (np.abs, np.sign),
    "square": (np.square, lambda x: 2 * x),
    "relu": (lambda x: np.maximum(x, 0), lambda x: x > 0),
    "sign": _steps(np.sign),
    "trunc": _steps(np.trunc),
    "floor": _steps(np.floor),
    "ceil": _steps(np.ceil),
    "round": _steps(np.round),
    "bitwise_not": _steps(np.invert),
}
_TESTS = ("isnan", "isinf", "isfinite", "logical_not")


def _truncating_divide(a: Values, b: Values) -> Any:
    return np.floor_divide(a - np.fmod(a, b), b)


def _share(a: Values, b: Values) -> Any:
    return (a > b) + (a == b) / 2


# The function, and its derivatives by each operand.
BINARY: dict[str, tuple[Function, ...]] = {
    "add": (np.add, lambda a, b: 1, lambda a, b: 1),
    "sub": (np.subtract, lambda a, b: 1, lambda a, b: -1),
    "mul": (np.multiply, lambda a, b: b, lambda a, b: a),
    "truediv": (np.divide, lambda a, b: 1 / b, lambda a, b: -a / b / b),
    "pow": (np.power, lambda a, b: b * a ** (b - 1), lambda a, b: np.log(a) * a**b),
    "maximum": (np.maximum, _share, lambda a, b: _share(b, a)),
    "minimum": (np.minimum, lambda a, b: _share(b, a), _share),
    "logaddexp": (np.logaddexp, lambda a, b: _sigmoid(a - b), lambda a, b: _sigmoid(b - a)),
    "mod": (np.mod,),
    "fmod": (np.fmod,),
    "floordiv": (np.floor_divide,),
    "idiv": (_truncating_divide,),
    "and": (np.bitwise_and,),
    "or": (np.bitwise_or,),
    "xor": (np.bitwise_xor,),
    "lshift": (np.left_shift,),
    "rshift": (np.right_shift,),
}
COMPARISONS: dict[str, Function] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}


class Pointwise(Views):
    def __getattr__(self, name: str) -> Any:
        """The methods that the tables define."""
        if name in FLOAT_FUNCTIONS:
            return lambda: self.floating()._unary(*FLOAT_FUNCTIONS[name])
        if name in FUNCTIONS:
            return lambda: self._unary(*FUNCTIONS[name])
        if name in _TESTS:
            return lambda: self.of(np.asarray(getattr(np, name)(self.numpy())))
        if name in BINARY:
            return lambda other: self._binary(name, self, other)
        raise AttributeError(f"the reference has no {name}")

    def floating(self) -> Self:
        return self if self.dtype.is_float else self.cast(least_upper_float(self.dtype))

    def labelled(self, dtype: DType) -> Self:
        """These floats as another float dtype, unrounded."""
        return self._new(self.node, dtype)

    def _unary(self, function: Function, derivative: Function) -> Self:
        x = self.node
        value = held(function(x.value), self.dtype)
        return self._new(Node(value, (x, lambda g: g * derivative(x.value))))

    def _promote(self, *operands: Any, to_float: bool = False) -> list[Self]:
        strong = [each.dtype for each in operands if isinstance(each, Views)]
        dtype = least_upper_dtype(dtypes.bool, *strong)
        for kind in (dtypes.from_py(each) for each in operands if not isinstance(each, Views)):
            if not dtype.is_float and (kind.is_float or not dtype.is_int):
                dtype = least_upper_dtype(dtype, kind)
        dtype = least_upper_float(dtype) if to_float else dtype
        arrays: list[Any] = [
            each if isinstance(each, Views) else self._scalar(each, dtype) for each in operands
        ]
        return [each if each.dtype is dtype else each.cast(dtype) for each in arrays]

    def _scalar(self, value: Any, dtype: DType) -> Self:
        """A Python scalar keeps float32 precision beside a narrow float."""
        if dtype.is_narrow_float:
            return self.of(np.array(value, np.float32)).labelled(dtype)
        return self.of(np.array(value, dtype.numpy))

    def _binary(self, name: str, *operands: Any) -> Self:
        first, second = self._promote(*operands, to_float=name in ("truediv", "logaddexp"))
        a, b = first.node, second.node
        if name in COMPARISONS:
            return self.of(np.asarray(COMPARISONS[name](a.value, b.value)))
        function, *derivatives = BINARY[name]

        def pullback(derivative: Function, gradient: Values) -> Any:
            return gradient * derivative(a.value, b.value)

        pullbacks = [functools.partial(pullback, each) for each in derivatives]
        value = held(function(a.value, b.value), first.dtype)
        return first._new(Node(value, *zip((a, b), pullbacks, strict=False)))

    def where(self, x: Any, y: Any) -> Self:
        chosen = self.numpy().astype(bool)
        first, second = self._promote(x, y)
        a, b = first.node, second.node
        edges = (a, lambda g: np.where(chosen, g, 0)), (b, lambda g: np.where(chosen, 0, g))
        return first._new(Node(np.where(chosen, a.value, b.value), *edges))

    def masked_fill(self, mask: Self, value: Any) -> Self:
        return mask.where(value, self)

    def clip(self, low: float, high: float) -> Self:
        return self._unary(lambda x: np.clip(x, low, high), lambda x: (low <= x) & (x <= high))


def _add_operators(name: str) -> None:
    operators: dict[str, Function] = {
        f"__{name}__": lambda x, y: x._binary(name, x, y),
        f"__r{name}__": lambda x, y: x._binary(name, y, x),
        f"__i{name}__": lambda x, y: x.assign(x._binary(name, x, y)),
    }
    for operator, method in operators.items():
        setattr(Pointwise, operator, method)


for _name in (*BINARY, *COMPARISONS):
    _add_operators(_name)
for _operator, _name in (("__neg__", "neg"), ("__invert__", "bitwise_not")):
    setattr(Pointwise, _operator, functools.partialmethod(Pointwise._unary, *FUNCTIONS[_name]))
