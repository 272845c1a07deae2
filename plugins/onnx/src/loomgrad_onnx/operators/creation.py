"""Constants, ranges and random values."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from loomgrad import Tensor, dtypes
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import (
    Array,
    HostValue,
    Value,
    code_of,
    dtype_of,
    number_of,
    to_tensor,
    widened,
)


@implements("Constant")
def constant(
    *,
    value: Value = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    if value is not None:
        return value
    if value_float is not None or value_floats is not None:
        return np.array(value_floats if value_float is None else value_float, np.float32)
    return np.array(value_ints if value_int is None else value_int, np.int64)


@implements("ConstantOfShape")
def constant_of_shape(shape: list[int], *, value: Array | None = None) -> Tensor:
    fill = np.zeros((), np.float32) if value is None else value
    return Tensor.full(shape, fill.item(), dtype=dtype_of(code_of(fill)))


def range_length(start: HostValue, limit: HostValue, delta: HostValue) -> int:
    numbers = map(number_of, (start, limit, delta))
    first, end, step = (int(x) if type(x) is float and x.is_integer() else x for x in numbers)
    if step == 0:
        raise ValueError("a range's delta cannot be 0")
    is_whole = all(isinstance(each, int) for each in (first, end, step))
    count: int = -((first - end) // step) if is_whole else math.ceil((end - first) / step)
    return max(0, count)


@implements("Range")
def arange(
    start: HostValue, limit: HostValue, delta: HostValue, *, stash_type: Literal[1] = 1
) -> Tensor:
    first, step = to_tensor(start), widened(to_tensor(delta))
    steps = Tensor.arange(range_length(start, limit, delta), dtype=dtypes.int64).cast(step.dtype)
    return (steps * step + first).cast(first.dtype)


@implements("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = x.shape
    diagonal = Tensor.arange(rows).unsqueeze(1) + k == Tensor.arange(columns)
    return diagonal.cast(dtype_of(dtype or code_of(x)))


@implements("RandomUniform")
def random_uniform(
    *, shape: Sequence[int], dtype: int = 1, low: float = 0.0, high: float = 1.0
) -> Tensor:
    return Tensor.uniform(shape, low=low, high=high, dtype=dtype_of(dtype))


@implements("RandomUniformLike")
def random_uniform_like(
    x: Tensor, *, dtype: int = 0, low: float = 0.0, high: float = 1.0
) -> Tensor:
    return random_uniform(shape=x.shape, dtype=dtype or code_of(x), low=low, high=high)


@implements("RandomNormal")
def random_normal(
    *, shape: Sequence[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    return Tensor.normal(shape, mean=mean, std=scale, dtype=dtype_of(dtype))


@implements("RandomNormalLike")
def random_normal_like(
    x: Tensor, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    return random_normal(shape=x.shape, dtype=dtype or code_of(x), mean=mean, scale=scale)


@implements("Bernoulli")
def bernoulli(x: Tensor, *, dtype: int = 0) -> Tensor:
    return (widened(x).rand_like() < x).cast(dtype_of(dtype or code_of(x)))
