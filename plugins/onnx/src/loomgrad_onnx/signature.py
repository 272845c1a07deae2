"""The declared types of a graph's inputs and outputs."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from loomgrad import Tensor
from loomgrad.dtype import DType
from loomgrad_onnx.values import Value, code_of, dtype_of


@dataclass(frozen=True)
class ValueSpec:
    """A dynamic axis is its name in `shape`, or None. `shape` is None if even the rank is open."""

    shape: tuple[int | str | None, ...] | None
    element_type: int
    is_sequence: bool = False
    is_optional: bool = False

    @property
    def dtype(self) -> DType:
        return dtype_of(self.element_type)

    @functools.cached_property
    def _fixed_sizes(self) -> list[tuple[int, int]]:
        return [(axis, size) for axis, size in enumerate(self.shape or ()) if isinstance(size, int)]

    @staticmethod
    def of(proto: onnx.TypeProto) -> "ValueSpec":
        if proto.HasField("optional_type"):
            return replace(ValueSpec.of(proto.optional_type.elem_type), is_optional=True)
        if proto.HasField("sequence_type"):
            return replace(ValueSpec.of(proto.sequence_type.elem_type), is_sequence=True)
        tensor = proto.tensor_type
        shape = tuple(
            axis.dim_value
            if axis.HasField("dim_value") and axis.dim_value >= 0
            else axis.dim_param or None
            for axis in tensor.shape.dim
        )
        return ValueSpec(shape if tensor.HasField("shape") else None, tensor.elem_type)

    def accept(self, name: str, given: Any, device: str) -> Value:
        """A caller's input, checked and on `device`."""
        if given is None:
            if not self.is_optional:
                raise ValueError(f"the input {name!r} is missing")
            return None
        if not self.is_sequence:
            tensor = self._converted(name, given, device)
            self._check_shape(name, tensor.shape)
            return tensor
        if not isinstance(given, list | tuple):
            raise TypeError(f"the input {name!r} must be a list of tensors")
        return [self._converted(name, each, device) for each in given]

    def _converted(self, name: str, given: Any, device: str) -> Tensor:
        if isinstance(given, Tensor) and given.dtype is self.dtype and given.device == device:
            return given
        data = given if isinstance(given, Tensor) else np.asarray(given)
        have, want = dtype_of(code_of(data)), self.dtype
        fits = have.is_int and want.is_int and want.min <= have.min and have.max <= want.max
        if not (have is want or fits or (have.is_float and want.is_float)):
            raise TypeError(f"the input {name!r} must be {want.name}, not {have.name}")
        if not isinstance(data, Tensor):
            return Tensor(data, device, want)
        data = data if data.device == device else data.to(device)
        return data if have is want else data.cast(want)

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if self.shape is not None and (
            len(shape) != len(self.shape)
            or [axis for axis, size in self._fixed_sizes if shape[axis] != size]
        ):
            raise ValueError(f"the input {name!r} must have shape {self.shape}, not {shape}")
