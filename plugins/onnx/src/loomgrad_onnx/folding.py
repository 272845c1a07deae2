"""Shape arithmetic on the host.

Exporters compute shapes with ordinary nodes. Reading those results from the device would stall it,
and break the recording, so a node whose inputs are all on the host is evaluated there.
Each function here mirrors the operator of its name, and may return None to leave a case to it.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from loomgrad_onnx.operators.creation import range_length
from loomgrad_onnx.operators.shapes import reshaped, slices
from loomgrad_onnx.symbolic_folding import fold_symbolic
from loomgrad_onnx.values import HOST_LIMIT, Array, HostValue, SymbolicArray, Value, dtype_of


def _cast(x: Array, to: int, **_float8_options: Any) -> Array | None:
    dtype = dtype_of(to)
    return None if dtype.is_float and dtype.itemsize == 1 else x.astype(dtype.numpy)


def _concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


def _constant_of_shape(shape: Array, value: Array | None = None) -> Array:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), shape.tolist())


def _divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, shape.tolist()))


def _gather(x: Array, indices: Array, axis: int = 0) -> Any:
    return x.take(indices, axis)


def _mod(a: Array, b: Array, fmod: int = 0) -> Any:
    return np.fmod(a, b) if fmod else np.mod(a, b)


def _pow(a: Array, b: Array) -> Any:
    return np.power(a, b).astype(a.dtype) if a.dtype.kind == "f" else None


def _range(start: Array, limit: Array, delta: Array, stash_type: int = 1) -> Any:
    count = range_length(start, limit, delta)
    if count > HOST_LIMIT or start.itemsize < 4:
        return None
    return np.arange(count, dtype=start.dtype) * delta + start


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    return x.reshape(reshaped(x.shape, shape.tolist(), allowzero))


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    given = [None if each is None else list(map(int, each)) for each in (axes, steps)]
    return x[slices(x.shape, list(map(int, starts)), list(map(int, ends)), *given)]


def _squeeze(x: Array, axes: Any = None) -> Array:
    return x.squeeze(None if axes is None else tuple(np.ravel(axes)))


def _transpose(x: Array, perm: list[int] | None = None) -> Array:
    return x.transpose(perm)


def _unsqueeze(x: Array, axes: Any) -> Array:
    return np.expand_dims(x, tuple(np.ravel(axes)))


def _variadic(function: np.ufunc, *operands: Array) -> Any:
    return functools.reduce(function, operands)


def _reduce(
    function: np.ufunc, x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    if x.dtype.kind not in "iu" or not x.size or noop_with_empty_axes:
        return None
    chosen = tuple(() if axes is None else np.ravel(axes)) or None
    return function.reduce(x, chosen, x.dtype, keepdims=bool(keepdims))


FOLDS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": _cast,
    "Ceil": np.ceil,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Div": _divide,
    "Equal": np.equal,
    "Expand": _expand,
    "Floor": np.floor,
    "Gather": _gather,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": functools.partial(_variadic, np.maximum),
    "Min": functools.partial(_variadic, np.minimum),
    "Mod": _mod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pow": _pow,
    "Range": _range,
    "Reciprocal": np.reciprocal,
    "ReduceMax": functools.partial(_reduce, np.maximum),
    "ReduceMin": functools.partial(_reduce, np.minimum),
    "ReduceProd": functools.partial(_reduce, np.multiply),
    "ReduceSum": functools.partial(_reduce, np.add),
    "Reshape": _reshape,
    "Slice": _slice,
    "Sqrt": np.sqrt,
    "Squeeze": _squeeze,
    "Sub": np.subtract,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "Where": np.where,
}


def fold(name: str, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> HostValue | None:
    """A node's result, if it is small and the host has all that it takes."""
    kinds = set(map(type, inputs))
    if name not in FOLDS or not kinds <= {type(None), np.ndarray, SymbolicArray}:
        return None
    with np.errstate(all="ignore"):
        if SymbolicArray in kinds:
            result = fold_symbolic(name, FOLDS[name], inputs, attributes)
        else:
            result = FOLDS[name](*inputs, **attributes)
    if result is None or math.prod(result.shape) > HOST_LIMIT:
        return None
    return result if isinstance(result, SymbolicArray) else np.asarray(result)
