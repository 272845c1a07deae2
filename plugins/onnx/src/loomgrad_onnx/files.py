"""Reading a model and its constants."""

import copy
import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from loomgrad import Tensor
from loomgrad.extend import FileFormatError, refuse_lfs_pointer
from loomgrad_onnx.values import HOST_LIMIT, Array, dtype_of

_TYPES = onnx.TensorProto
_SUB_BYTE = _TYPES.INT4, _TYPES.INT2, _TYPES.UINT4, _TYPES.UINT2


def read_model(path: Path) -> onnx.ModelProto:
    """The model, without its external data."""
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        refuse_lfs_pointer(path)
        raise FileFormatError(f"{path} is cut off, or is not an ONNX model: {error}") from None


def read_constant(
    proto: onnx.TensorProto, folder: Path | None, widen: bool = False, by_columns: bool = False
) -> Tensor | Array:
    """A stored tensor. `widen` lets integers of under a byte take a signed byte each.

    `by_columns` lays a matrix out as `nn.Linear` does, which a product of few rows reads faster.
    """
    kept = "int8" if widen and proto.data_type in _SUB_BYTE else dtype_of(proto.data_type).numpy
    array = _read_array(proto, folder).astype(kept, copy=False)
    if array.size <= HOST_LIMIT:
        return array
    return Tensor(array.T).T if by_columns and array.ndim == 2 else Tensor(array)


def _read_array(proto: onnx.TensorProto, folder: Path | None) -> Array:
    what = f"tensor {proto.name!r} of shape {tuple(proto.dims)}"
    location = ""
    try:
        if min(proto.dims, default=0) < 0:
            raise ValueError("a size is negative")
        if external_data_helper.uses_external_data(proto):
            location = external_data_helper.ExternalDataInfo(proto).location
            what += f" from {location!r}"
            if folder is None:
                raise ValueError("external data needs a model that is loaded from its path")
            # Loading fills the message, and the model should not hold a second copy of its weights.
            proto = copy.deepcopy(proto)
            external_data_helper.load_external_data_for_tensor(proto, str(folder))
        return numpy_helper.to_array(proto)
    except (ValueError, OSError, onnx.checker.ValidationError) as error:
        if folder is not None and location in os.listdir(folder) and (folder / location).is_file():
            refuse_lfs_pointer(folder / location)
        raise FileFormatError(f"cannot read {what}: {error}") from None
