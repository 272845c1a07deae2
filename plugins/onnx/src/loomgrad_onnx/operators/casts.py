"""Changes of element type."""

from typing import Literal, TypeAlias

import ml_dtypes
import numpy as np

from loomgrad import Tensor, dtypes
from loomgrad.dtype import DType
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import Value, dtype_of, to_tensor

RoundMode: TypeAlias = Literal["up", "down", "nearest"]  # concerns FLOAT8E8M0 alone


def converted(x: Tensor, dtype: DType, saturate: int) -> Tensor:
    """A cast that, to a float8 type and with `saturate`, stops at the largest finite value."""
    if saturate and dtype in dtypes.fp8s:
        largest = float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]
        x = (x if x.dtype is dtypes.float64 else x.float()).clamp(-largest, largest)
    return x.cast(dtype)


@implements("Cast", since=6)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: RoundMode = "up") -> Tensor:
    return converted(x, dtype_of(to), saturate)


@implements("CastLike")
def cast_like(x: Value, like: Tensor, *, saturate: int = 1, round_mode: RoundMode = "up") -> Value:
    if isinstance(x, np.ndarray) and like.dtype not in dtypes.fp8s:
        with np.errstate(all="ignore"):
            return x.astype(like.dtype.numpy)  # only `like`'s type matters, so this stays known
    return converted(to_tensor(x), like.dtype, saturate)


@implements("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise ValueError(f"{x.dtype.name} and {dtype.name} differ in width")
    return x.bitcast(dtype)
