"""Python and NumPy data as arrays that a tensor can hold."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from loomgrad.dtype import DType, check_fits, dtypes, from_numpy
from loomgrad.tensor.storage import dlpack
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import MOVEMENT, SIZED, Ops
from loomgrad.uop.shapes import map_sizes, tidy


def to_array(data: object, dtype: DType | None) -> tuple[npt.NDArray[Any], DType]:
    """A C-contiguous array in native byte order, which may share memory with `data`."""
    if isinstance(data, bytes | bytearray | memoryview):
        dtype = dtype or dtypes.uint8
        return np.frombuffer(data, dtype.numpy), dtype
    if not isinstance(data, np.ndarray | np.generic | list | tuple | range):
        data = () if data is None else _foreign_array(data)
    if isinstance(data, np.ndarray | np.generic):
        dtype = dtype or from_numpy(data.dtype)
        _check_imaginary_parts(data, dtype)
        return np.asarray(data, dtype.numpy, order="C"), dtype
    try:
        array = np.array(data)
    except ValueError as error:
        raise ValueError(f"a tensor's rows must have equal lengths: {error}") from None
    if array.dtype.kind == "c":
        _check_imaginary_parts(array, dtype := dtype or dtypes.from_py(1j))
        return array.astype(dtype.numpy), dtype
    if array.dtype.kind not in "biu" and not (array.dtype.kind == "f" and array.size == 0):
        return _from_floats_or_huge_ints(data, array, dtype)
    dtype = dtype or {"b": dtypes.bool, "f": dtypes.default_float}.get(
        array.dtype.kind, dtypes.default_int
    )
    if array.size and array.dtype.kind != "b":
        check_fits(int(array.min()), dtype)
        check_fits(int(array.max()), dtype)
    return array.astype(dtype.numpy), dtype


def _check_imaginary_parts(data: npt.NDArray[Any] | np.generic, dtype: DType) -> None:
    if data.dtype.kind == "c" and not dtype.is_complex:
        raise TypeError(f"{dtype.name} cannot hold complex numbers: take their real parts")


def to_pairs(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Contiguous complex numbers, with a new last axis for their parts."""
    return array[..., None].view(array.real.dtype)


def from_pairs(pairs: npt.NDArray[Any]) -> npt.NDArray[Any]:
    return np.ascontiguousarray(pairs).view(f"c{2 * pairs.itemsize}")[..., 0]


def _foreign_array(data: Any) -> npt.NDArray[Any]:
    if hasattr(data, "resolve_neg"):  # PyTorch's, of which NumPy takes no bfloat16 and no history
        if data.is_complex():
            return np.asarray(data.numpy(force=True))
        capsule = data.detach().cpu().resolve_conj().resolve_neg().contiguous().__dlpack__()
        found = dlpack.descriptor_of(capsule)
        if 0 in found.shape:
            return np.empty(found.shape, found.dtype.numpy)
        return dlpack.array_at(found, capsule).view(found.dtype.numpy)
    if hasattr(data, "__array__") or hasattr(data, "__array_interface__"):
        return np.asarray(data)
    raise RuntimeError(f"cannot make a tensor from a {type(data).__name__}")


def _from_floats_or_huge_ints(
    data: object, array: npt.NDArray[Any], dtype: DType | None
) -> tuple[npt.NDArray[Any], DType]:
    """NumPy makes floats or objects of ints that fit no one 64-bit type."""
    if array.dtype.kind not in "fOV":
        raise RuntimeError(f"cannot make a tensor from elements of type {array.dtype}")
    if array.dtype.kind == "O" or np.abs(array).max() >= 2.0**63:
        items = np.array(data, object)
        dtype = dtype or dtypes.from_py(items.ravel().tolist())
        if dtype.is_int:
            for item in items.flat:
                check_fits(item, dtype)
            return items.astype(dtype.numpy), dtype
    dtype = dtype or dtypes.default_float
    with np.errstate(over="ignore"):
        return array.astype(dtype.numpy), dtype


def moves_of(region: UOp) -> list[UOp]:
    """The movement ops that lead from a storage to a view, in order."""
    return toposort([region], lambda node: node.op in MOVEMENT)


def bound_argument(move: UOp) -> Any:
    """The argument of a movement op, with each variable at its bound value."""
    return map_sizes(move.arg, _value_of) if move.op in SIZED else move.arg


def view_on_host(array: npt.NDArray[Any], region: UOp) -> npt.NDArray[Any]:
    """Applies the movement ops of `region` to a host array, with no copy where NumPy needs none."""
    return move_on_host(array, moves_of(region))


def move_on_host(array: npt.NDArray[Any], moves: list[UOp]) -> npt.NDArray[Any]:
    for move in moves:
        arg = bound_argument(move)
        if move.op is Ops.RESHAPE:
            array = array.reshape(arg)
        elif move.op is Ops.PERMUTE:
            array = array.transpose(arg)
        elif move.op is Ops.EXPAND:
            array = np.broadcast_to(array, arg)
        elif move.op is Ops.SHRINK:
            array = array[tuple(slice(part.start, None, part.step) for part in arg)]
            array = array[tuple(slice(part.size) for part in arg)]
        else:
            span = (arg.size - 1) * arg.dilation + 1
            windows = np.lib.stride_tricks.sliding_window_view(array, span, arg.axis)
            steps = (slice(None),) * arg.axis + (slice(None, None, arg.step),)
            array = windows[steps][..., :: arg.dilation]
    return array


def _value_of(size: Size) -> Size:
    assert isinstance(size, UOp)
    binds = {node: node.src[1] for node in size.toposort() if node.op is Ops.BIND}
    return tidy(size.substitute(binds))
