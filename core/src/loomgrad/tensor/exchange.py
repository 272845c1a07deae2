"""Tensors over files and over other libraries' memory, and the reverse."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import numpy.typing as npt

from loomgrad.device import Device, engine_lock
from loomgrad.dtype import DTypeLike, dtypes, to_dtype
from loomgrad.engine.buffer import Buffer
from loomgrad.engine.sharing import export
from loomgrad.engine.storage import Cell, Version
from loomgrad.errors import DeviceError
from loomgrad.helpers import fetch
from loomgrad.tensor import dlpack
from loomgrad.tensor.arguments import DeviceLike, as_tuple, checked_device
from loomgrad.tensor.disk import DiskCell, disk_path
from loomgrad.tensor.network import NetworkOps
from loomgrad.tensor.strides import row_major, span_of, strided, strides_of
from loomgrad.tensor.tracing import active_trace, refuse_while_recording
from loomgrad.uop.node import UOp

_ALIGNMENT = 16


class Exchange(NetworkOps):
    @classmethod
    def empty(
        cls, *shape: Any, device: DeviceLike = None, dtype: DTypeLike | None = None, **kw: Any
    ) -> Self:
        """A tensor whose elements are unspecified. On `DISK:<path>` they are the file's.

        >>> Tensor.empty(2, 3).shape
        (2, 3)
        """
        if (path := disk_path(device)) is None:
            return super().empty(*shape, device=device, dtype=dtype, **kw)
        sizes = _fixed_shape(as_tuple(shape[0], shape[1:]) if shape else ())
        return cls._at(DiskCell.empty(path, sizes, to_dtype(dtype or dtypes.default_float)))

    def bitcast(self, dtype: DTypeLike) -> Self:
        """The same bytes as another dtype. Another width rescales the last axis, little-endian.

        >>> Tensor([1, 2, 0, 0], dtype="uint8").bitcast("int16").tolist()
        [513, 0]
        """
        place, target = self._place, to_dtype(dtype)
        if not isinstance(place.cell, DiskCell):
            return super().bitcast(target)
        array, old = place.cell.view(place.region), self.dtype.itemsize
        if target.itemsize != old and (not array.shape or array.shape[-1] * old % target.itemsize):
            raise RuntimeError(
                f"the last axis of {self.dtype.name} {self.shape}"
                f" is not a whole number of {target.name} elements"
            )
        return self._at(DiskCell(array.bitcast(target.numpy)))

    @classmethod
    def from_uop(cls, y: UOp, **kw: Any) -> Self:
        """A tensor with the value of a node, such as an expression of bound variables.

        >>> Tensor.from_uop(UOp.variable("n", 0, 9).bind(4) * 2).item()
        8
        """
        return cls(y, **kw)

    @classmethod
    def from_url(cls, url: str, gunzip: bool = False, **kw: Any) -> Self:
        """The bytes at `url`, downloaded once: on disk, unless a device is given.

        >>> (path := getfixture("tmp_path") / "data").write_bytes(b"ab")
        2
        >>> Tensor.from_url(str(path)).tolist()
        [97, 98]
        """
        return cls(fetch(url, gunzip=gunzip), **kw)

    @classmethod
    def from_blob(
        cls,
        ptr: int,
        shape: tuple[int, ...],
        device: str | None = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> Self:
        """A tensor over row-major memory at address `ptr`, which the caller keeps alive.

        >>> array = np.arange(3, dtype=np.float32)
        >>> Tensor.from_blob(array.ctypes.data, (3,), device="CPU")[0] = 7
        >>> array.tolist()
        [7.0, 1.0, 2.0]
        """
        layout = dlpack.Layout(
            (0, 0), ptr, to_dtype(dtype or dtypes.default_float), _fixed_shape(shape), None
        )
        return cls._adopt(layout, device, None).requires_grad_(requires_grad)

    @classmethod
    def from_dlpack(cls, x: Any, device: str | None = None) -> Self:
        """A tensor that shares the memory of another library's array, whatever its strides.

        Read-only host memory is copied instead. `device` chooses among the devices that can use
        the memory. An expression copies what it reads of shared memory, except in a replay.

        >>> array = np.zeros(2, np.int32)
        >>> shared = Tensor.from_dlpack(array)
        >>> shared += 3
        >>> array.tolist()
        [3, 3]
        """
        if isinstance(x, Exchange):
            return x.detach()  # type: ignore[return-value]
        try:
            capsule = x.__dlpack__(max_version=(1, 0)) if hasattr(x, "__dlpack__") else x
        except TypeError:  # the protocol's way to meet a library from before its version 1
            capsule = x.__dlpack__()
        if type(capsule).__name__ != "PyCapsule":
            raise TypeError(f"a {type(x).__name__} does not support DLPack")
        layout = dlpack.layout_of(capsule)
        name = _device_for(layout.device, device)
        if layout.read_only and layout.device[0] == dlpack.CPU:
            return cls(dlpack.array_at(layout, capsule).view(layout.dtype.numpy), name)
        return cls._adopt(layout, name, capsule)

    @classmethod
    def _adopt(cls, layout: dlpack.Layout, device: str | None, owner: object) -> Self:
        _, address, dtype, shape, strides, read_only = layout
        device = Device[checked_device(device, dtype)].name
        if (trace := active_trace.get()) is not None:
            trace.refuse("imports another library's memory")
        if 0 in shape:
            return cls.empty(shape, device=device, dtype=dtype)
        if not address or address % dtype.itemsize:
            raise ValueError(f"{dtype.name} elements cannot start at address {address:#x}")
        strides = row_major(shape) if strides is None else strides
        before, count = span_of(shape, strides)
        first, allocator = address - before * dtype.itemsize, Device[device].allocator
        for skip in (0, first % _ALIGNMENT // dtype.itemsize):  # a device may need alignment
            nbytes = (skip + count) * dtype.itemsize
            if (handle := allocator.adopt(first - skip * dtype.itemsize, nbytes)) is not None:
                break
        else:
            raise DeviceError(f"device {device} cannot use the memory at {address:#x} in place")
        buffer = Buffer.borrow(device, nbytes, handle, owner)
        stored, dense = buffer.clone() if read_only else buffer, strides == row_major(shape)
        cell = Cell(
            Version.holding(stored, dtype, shape if dense and not skip else (skip + count,))
        )
        cell.exported = not read_only
        if read_only:
            Device[device].synchronize()  # the copy must be done before the memory is let go
        if dense and not skip:
            return cls._at(cell)
        return cls._at(cell)[skip:]._view(strided, shape, strides)

    def __dlpack_device__(self) -> tuple[int, int]:
        """DLPack's type and id for this tensor's device."""
        elsewhere = disk_path(self.device) or isinstance(self.device, tuple)
        if elsewhere or (found := _dlpack_device(self.device)) is None:
            raise BufferError(f"device {self.device} cannot share its memory: use numpy()")
        return found

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Shares this tensor's memory. From now on, writes to it happen at once and in place.

        >>> tensor = Tensor([1, 2], "CPU")
        >>> np.from_dlpack(tensor)[0] = 5
        >>> tensor.tolist()
        [5, 2]
        """
        refuse_while_recording("share a tensor's memory")
        shape, where = self._static_shape("share"), self.__dlpack_device__()
        if dl_device is not None and tuple(dl_device) != where:
            if dl_device[0] != dlpack.CPU or copy is False:
                raise BufferError(f"a tensor on {self.device} cannot be shared on {dl_device}")
            host = self._read()
            layout = dlpack.Layout((dlpack.CPU, 0), host.ctypes.data, self.dtype, shape, None)
            return dlpack.capsule_of(layout, host, max_version)
        found = None if copy or 0 in shape else strides_of(self._place.region)
        source = self
        # PyTorch aborts the process on negative strides.
        if found is None or min(found[1], default=0) < 0:
            if copy is False and 0 not in shape:
                raise BufferError(f"this view of shape {shape} cannot be shared without a copy")
            source, found = self.detach().clone(), (0, row_major(shape))
        buffer = export(source._place.cell)
        address = buffer.pool.allocator.export(buffer.handle)[2]  # type: ignore[index]
        layout = dlpack.Layout(
            where, address + found[0] * self.dtype.itemsize, self.dtype, shape, found[1]
        )
        return dlpack.capsule_of(layout, buffer, max_version)

    def __array__(
        self, dtype: npt.DTypeLike | None = None, copy: bool | None = None
    ) -> npt.NDArray[Any]:
        """A copy, as `numpy` gives; with `copy=False`, shared memory.

        >>> np.asarray(Tensor([1, 2]))
        array([1, 2], dtype=int32)
        """
        return np.asarray(
            np.from_dlpack(self, copy=False) if copy is False else self.numpy(), dtype
        )


def _fixed_shape(sizes: Any) -> tuple[int, ...]:
    shape = as_tuple(sizes)
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
        raise ValueError(f"a shape over existing memory needs whole numbers, not {shape}")
    return tuple(map(int, shape))


def _dlpack_device(name: str) -> tuple[int, int] | None:
    probe = Buffer.new(name, 1)
    with engine_lock:
        found = probe.pool.allocator.export(probe.handle)
    return found and found[:2]


def _device_for(where: tuple[int, int], asked: str | None) -> str:
    """The device whose own memory is of this DLPack type and id."""
    if _dlpack_device(first := Device.canonicalize(asked)) == where:
        return first
    for backend in () if asked else Device.get_available_devices():
        if (found := _dlpack_device(backend)) and found[0] == where[0]:
            return Device.canonicalize(f"{backend}:{where[1]}")
    raise DeviceError(
        f"{asked or 'no installed device'} {'cannot' if asked else 'can'} use memory of DLPack"
        f" device type {where[0]} and id {where[1]}"
    )
