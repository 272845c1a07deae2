"""Reads and makes DLPack capsules. NumPy's own capsules carry the references and deleters."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from loomgrad.dtype import DType, dtypes

CPU = 1
_READ_ONLY = 1
_CODES = {dtypes.bfloat16: 4, dtypes.bool: 6} | dict(
    zip(dtypes.fp8s, (10, 12, 11, 13), strict=True)
)
_KINDS = {"signed": 0, "unsigned": 1, "float": 2}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Descriptor(NamedTuple):
    """Elements in memory. `device` is DLPack's type and id, and strides count elements."""

    device: tuple[int, int]
    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    read_only: bool = False


def _code_of(dtype: DType) -> int:
    return _CODES[dtype] if dtype in _CODES else _KINDS[dtype.kind]


def _open(capsule: object) -> tuple[_DLTensor, int]:
    name = _name_of(capsule)
    if name == b"dltensor":
        return _DLTensor.from_address(_pointer_of(capsule, name)), 0
    if name != b"dltensor_versioned":
        raise BufferError(f"a capsule named {name!r} is not an unused DLPack capsule")
    managed = _Versioned.from_address(_pointer_of(capsule, name))
    return managed.tensor, managed.flags


def descriptor_of(capsule: object) -> Descriptor:
    """What a capsule describes. It stays unconsumed, so that memory lives as long as it does."""
    raw, flags = _open(capsule)
    known = {(_code_of(dtype), 8 * dtype.itemsize, 1): dtype for dtype in dtypes.all}
    if (dtype := known.get((raw.code, raw.bits, raw.lanes))) is None:
        raise BufferError(f"a tensor cannot hold DLPack's type {raw.code} of {raw.bits} bits")
    return Descriptor(
        (raw.device_type, raw.device_id),
        (raw.data or 0) + raw.byte_offset,
        dtype,
        tuple(raw.shape[: raw.ndim]) if raw.ndim else (),
        tuple(raw.strides[: raw.ndim]) if raw.strides else None,
        bool(flags & _READ_ONLY),
    )


class _Described:
    """Gives NumPy an address, which it never reads, and keeps the memory's owner alive."""

    def __init__(self, descriptor: Descriptor, owner: object) -> None:
        self.owner, width = owner, descriptor.dtype.itemsize
        self.__array_interface__ = {
            "version": 3,
            "data": (descriptor.address, False),
            "typestr": np.dtype(f"u{width}").str,
            "shape": descriptor.shape,
            "strides": descriptor.strides
            and tuple(stride * width for stride in descriptor.strides),
        }


def array_at(descriptor: Descriptor, owner: object) -> np.ndarray[Any, Any]:
    """An array of unsigned integers over the elements."""
    return np.asarray(_Described(descriptor, owner))


def capsule_of(descriptor: Descriptor, owner: object, max_version: tuple[int, int] | None) -> Any:
    capsule = array_at(descriptor, owner).__dlpack__(max_version=max_version)
    raw = _open(capsule)[0]
    (raw.device_type, raw.device_id), raw.code = descriptor.device, _code_of(descriptor.dtype)
    return capsule
