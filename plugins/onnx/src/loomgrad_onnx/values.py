"""What flows along a graph's edges.

A small value that follows from constants and shapes alone is a NumPy array on the host, where an
operator can use it as a shape or an axis without waiting for the device. A sequence is a list, and
an optional that is empty is None. While a recording is made for sizes that change, an array that
holds some of them is a `SymbolicArray`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx

from loomgrad import Tensor, dtypes
from loomgrad.dtype import DType
from loomgrad_onnx.tracing import break_graph


@dataclass(frozen=True, eq=False)
class SymbolicArray:
    """NumPy would ask for each element's value, which would tie a recording to that value."""

    elements: list[Any]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


Array: TypeAlias = npt.NDArray[Any]
HostValue: TypeAlias = Array | SymbolicArray
Value: TypeAlias = Tensor | HostValue | list[Tensor] | None

HOST_LIMIT = 64  # elements

_DTYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in dtypes.all
}


def dtype_of(code: int) -> DType:
    """The dtype that ONNX's `TensorProto.DataType` names."""
    if code not in _DTYPES:
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code) if known else code
        raise NotImplementedError(f"the element type {name} is not supported")
    return _DTYPES[code]


def code_of(value: Tensor | HostValue) -> int:
    """The `TensorProto.DataType` of a value's elements."""
    dtype = value.dtype.numpy if isinstance(value, Tensor) else value.dtype
    return onnx.helper.np_dtype_to_tensor_dtype(dtype)


def is_symbolic(number: Any) -> bool:
    """Whether it stands for an int or a float that changes from call to call."""
    return type(number) is not number.__class__


def host_value(elements: Iterable[Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostValue:
    flat = list(elements)
    if any(map(is_symbolic, flat)):
        return SymbolicArray(flat, shape, dtype)
    return np.array(flat, dtype).reshape(shape)


def elements_of(value: Value) -> list[Any]:
    """Python's numbers, some of which may be symbolic."""
    if isinstance(value, SymbolicArray):
        return list(value.elements)
    return list(to_array(value).ravel().tolist())


def number_of(value: Value) -> Any:
    is_single = isinstance(value, SymbolicArray) and len(value.elements) == 1
    return elements_of(value)[0] if is_single else to_array(value).item()


def to_tensor(value: Value) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, SymbolicArray):
        dtype = dtype_of(code_of(value))
        parts = [Tensor(each, dtype=dtype) for each in value.elements]
        return Tensor.stack(*parts).reshape(value.shape)
    array = to_array(value)
    if array.size == 1:  # a literal in the kernel, with no buffer
        return Tensor.full(array.shape, array.item(), dtype=dtype_of(code_of(array)))
    return Tensor(array)


def to_array(value: Value) -> Array:
    if isinstance(value, Tensor):
        break_graph()
        return value.numpy().astype(value.dtype.numpy, copy=False)
    if isinstance(value, SymbolicArray):
        numbers = [each.__class__(each) for each in value.elements]
        return np.array(numbers, value.dtype).reshape(value.shape)
    if not isinstance(value, np.ndarray):
        found = "an empty optional" if value is None else "a sequence"
        raise TypeError(f"expected a tensor, not {found}")
    return value


def tensors_in(values: Iterable[Value]) -> list[Tensor]:
    found: list[Tensor] = []
    for each in values:
        found += each if isinstance(each, list) else [each] if isinstance(each, Tensor) else ()
    return found


def shape_of(value: Value) -> tuple[int, ...]:
    return value.shape if isinstance(value, Tensor | SymbolicArray) else to_array(value).shape


def widened(x: Tensor) -> Tensor:
    """Narrow floats as float32, so that an operator of several steps rounds once."""
    return x.float() if x.dtype.is_narrow_float else x


def from_start(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise IndexError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one of `rank` axes."""
    return x.reshape(x.numel(), *[1] * (rank - 1 - from_start(axis, rank)))


def take(x: Tensor, axis: int, index: Tensor | slice | int) -> Tensor:
    return x[(slice(None),) * from_start(axis, x.ndim) + (index,)]
