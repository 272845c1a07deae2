"""Shape arithmetic on symbolic sizes, which does not ask for their values.

Operators that only move elements are folded on the elements' positions. Others go element by
element. A float stays symbolic only while no rounding can tell it from the exact number.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from loomgrad_onnx.values import (
    HOST_LIMIT,
    Array,
    HostValue,
    SymbolicArray,
    code_of,
    dtype_of,
    elements_of,
    host_value,
    is_symbolic,
    to_array,
)

Fold = Callable[..., Any]

# How many of the first inputs hold the elements. The others say where those go.
_MOVES = {
    "Concat": None,
    "Expand": 1,
    "Gather": 1,
    "Reshape": 1,
    "Slice": 1,
    "Squeeze": 1,
    "Transpose": 1,
    "Unsqueeze": 1,
}
_REDUCTIONS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}


def _truncated_quotient(a: Any, b: Any) -> Any:
    return abs(a) // abs(b) * (1 if (a >= 0) == (b >= 0) else -1) if b else None


def _remainder(a: Any, b: Any, fmod: int = 0) -> Any:
    return None if not b else a - b * _truncated_quotient(a, b) if fmod else a % b


_ON_WHOLE_NUMBERS: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "Div": _truncated_quotient,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": lambda *operands: max(operands),
    "Min": lambda *operands: min(operands),
    "Mod": _remainder,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
_OTHERS = ("Cast", "Ceil", "Floor", "Where")


def fold_symbolic(
    name: str, fold: Fold, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> HostValue | None:
    """As `fold` would on the numbers, or None to leave the node to the device."""
    if name in _MOVES:
        return _moved(fold, inputs, attributes, _MOVES[name] or len(inputs))
    if name in _REDUCTIONS:
        return _reduced(_REDUCTIONS[name], fold, inputs, attributes)
    if name in _ON_WHOLE_NUMBERS or name in _OTHERS:
        return _elementwise(name, fold, inputs, attributes)
    return None


def _moved(
    fold: Fold, inputs: Sequence[Any], attributes: Mapping[str, Any], count: int
) -> HostValue | None:
    if SymbolicArray in map(type, inputs[count:]):
        return None
    elements, positions = list[Any](), []
    for each in inputs[:count]:
        positions.append(_positions(each) + len(elements))
        elements += elements_of(each)
    moved = np.asarray(fold(*map(np.asarray, positions), *inputs[count:], **attributes))
    if moved.size > HOST_LIMIT:
        return None
    return host_value((elements[at] for at in moved.flat), moved.shape, inputs[0].dtype)


def _reduced(
    name: str, fold: Fold, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> HostValue | None:
    x, *axes = inputs
    like = fold(np.zeros(x.shape, x.dtype), *map(_fixed, axes), **attributes)
    if like is None or like.size != 1:
        return None
    total = _exact(functools.reduce(_ON_WHOLE_NUMBERS[name], elements_of(x)), x.dtype)
    return None if total is None else host_value([total], like.shape, x.dtype)


def _elementwise(
    name: str, fold: Fold, inputs: Sequence[HostValue], attributes: Mapping[str, Any]
) -> HostValue | None:
    like = fold(*[np.ones(each.shape, each.dtype) for each in inputs], **attributes)
    if like is None:
        return None
    columns = [
        [elements[at] for at in np.broadcast_to(_positions(each), like.shape).flat]
        for each, elements in zip(inputs, map(elements_of, inputs), strict=True)
    ]
    results = []
    for row in zip(*columns, strict=True):
        if not any(map(is_symbolic, row)):
            given = [np.array(x, each.dtype) for x, each in zip(row, inputs, strict=True)]
            results.append(fold(*given, **attributes).item())
        elif (result := _element(name, row, like.dtype, attributes)) is not None:
            results.append(result)
        else:
            return None
    return host_value(results, like.shape, like.dtype)


def _element(
    name: str, row: Sequence[Any], dtype: np.dtype[Any], attributes: Mapping[str, Any]
) -> Any:
    """An element of type `dtype`. A float is an integer, or a quotient of two that it can hold."""
    if name == "Where":
        return row[1] if row[0] else row[2]
    if name in ("Ceil", "Floor"):
        return math.ceil(row[0]) if name == "Ceil" else math.floor(row[0])
    if name == "Cast" and dtype.kind in "biu":
        return bool(row[0]) if dtype.kind == "b" else _exact(math.trunc(row[0]), dtype)
    if name == "Mul" and (ratio := _with_power_of_two(row)):
        name, row = "Div", ratio
    whole = list(map(_as_integer, row))
    if any(each is None for each in whole):
        return None
    if name == "Cast":
        return _exact(whole[0], dtype)
    if name == "Div" and dtype.kind not in "iu":
        return whole[0] / whole[1] if whole[1] and _exact(whole[1], dtype) is not None else None
    result = _ON_WHOLE_NUMBERS[name](*whole, **attributes)
    return result if result is None or dtype.kind == "b" else _exact(result, dtype)


def _with_power_of_two(factors: Sequence[Any]) -> tuple[Any, float] | None:
    """A product by a half, a quarter and so on, as a dividend and a divisor."""
    for x, factor in (factors, factors[::-1]):
        if type(factor) is float and factor < 1 and math.frexp(factor)[0] == 0.5:
            return x, 1 / factor
    return None


def _as_integer(x: Any) -> Any:
    if type(x) is float:
        return int(x) if x.is_integer() else None
    return x if isinstance(x, int) else None


def _exact(x: Any, dtype: np.dtype[Any]) -> Any:
    """The integer `x`, if `dtype` holds it with no rounding or wrapping."""
    kind = dtype_of(code_of(np.empty(0, dtype)))
    limit = 2**kind.mantissa_bits if kind.is_float else 0
    low, high = (-limit, limit) if kind.is_float else (kind.min, kind.max)
    return x if low <= x <= high else None


def _positions(x: HostValue) -> Array:
    return np.arange(math.prod(x.shape)).reshape(x.shape)


def _fixed(x: HostValue | None) -> Array | None:
    return None if x is None else to_array(x)
