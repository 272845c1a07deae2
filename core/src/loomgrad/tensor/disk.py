"""Tensors whose storage is a mapped file. They are viewed, read and written on the host."""

from __future__ import annotations

import math
import mmap
import os
import weakref
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from loomgrad.dtype import DType, from_numpy
from loomgrad.engine.storage import Cell, new_version
from loomgrad.errors import DeviceError, FileFormatError
from loomgrad.helpers.files import replacing
from loomgrad.tensor.host_data import view_on_host
from loomgrad.uop.node import UOp

_mapped: weakref.WeakSet[MappedFile] = weakref.WeakSet()


def disk_path(device: object) -> Path | None:
    """The file that a device name such as `DISK:weights.bin` stands for."""
    if isinstance(device, str) and device[:5].upper() == "DISK:":
        return Path(device[5:])
    return None


def _lengthen(path: Path, nbytes: int) -> None:
    """Writes the zeros out: filling a hole through a mapping kills the process on a full disk."""
    with path.open("ab", buffering=0) as file:
        before = file.tell()
        try:
            while missing := nbytes - file.tell():
                file.write(bytes(min(missing, 1 << 22)))
        except OSError as error:
            file.truncate(before)
            raise OSError(error.errno, error.strerror, str(path)) from None


class MappedFile:
    """A file's bytes, which are read only when they are used."""

    def __init__(self, path: Path, writable: bool) -> None:
        self.path, self.resolved = path, path.resolve()
        with path.open("r+b" if writable else "rb") as file:
            size = os.fstat(file.fileno()).st_size
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
            self._map = mmap.mmap(file.fileno(), size, access=access) if size else None
        self.bytes = np.frombuffer(self._map or bytearray(), np.uint8)
        _mapped.add(self)

    def is_all(self, data: npt.NDArray[np.uint8]) -> bool:
        return (data.ctypes.data, data.size) == (self.bytes.ctypes.data, self.bytes.size)

    def release_pages(self) -> None:
        """Stops counting what has been read as this process's memory."""
        if self._map is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)

    def check_whole(self) -> None:
        """Touching mapped bytes that the file no longer has would kill the process."""
        if self._map is not None and (size := self._map.size()) < self.bytes.size:
            raise FileFormatError(
                f"{self.path} has shrunk from {self.bytes.size:,} to {size:,} bytes"
                " since it was opened"
            )


class DiskCell(Cell):
    """`array` lies within `file`. Its version has no value, so no graph can hold it."""

    __slots__ = ("array", "file")

    def __init__(self, file: MappedFile, array: npt.NDArray[Any]) -> None:
        super().__init__(new_version(from_numpy(array.dtype), array.shape, f"DISK:{file.path}"))
        self.file, self.array = file, array

    @staticmethod
    def of_file(path: Path) -> DiskCell:
        file = MappedFile(path, os.access(path, os.W_OK))
        return DiskCell(file, file.bytes)

    @staticmethod
    def empty(path: Path, shape: tuple[int, ...], dtype: DType) -> DiskCell:
        """The start of the file, which is made or lengthened if it has to be."""
        nbytes = math.prod(shape) * dtype.itemsize
        if not path.exists() or path.stat().st_size < nbytes:
            _lengthen(path, nbytes)
        file = DiskCell.of_file(path).file
        return DiskCell(file, file.bytes[:nbytes].view(dtype.numpy).reshape(shape))

    @staticmethod
    def holding(path: Path, array: npt.NDArray[Any]) -> DiskCell:
        """A new file with the elements of `array`."""
        if path.resolve() in [file.resolved for file in _mapped]:
            raise DeviceError(
                f"cannot put a new tensor in {path}, which another tensor is stored in: move that"
                " one with .to(device) to compute with it, or assign() to it to change the file"
            )
        with replacing(path) as partial:
            array.tofile(partial)
        return DiskCell.empty(path, array.shape, from_numpy(array.dtype))

    def read(self) -> NoReturn:
        raise DeviceError(
            f"cannot compute with a tensor on {self.version.device}: move it with .to(device)"
        )

    def elements(self, region: UOp) -> npt.NDArray[Any]:
        """What a view holds. It shares the file's memory unless it reshapes strided elements."""
        self.file.check_whole()
        return view_on_host(self.array, region)

    def store(self, region: UOp, values: npt.NDArray[Any]) -> None:
        if not self.array.flags.writeable:
            raise DeviceError(
                f"cannot write to a tensor in {self.file.path}, which is open only for reading:"
                " move it with .to(device) first"
            )
        target = self.elements(region)
        if target.flags.writeable and np.may_share_memory(target, self.array):
            target[...] = values
        else:
            positions = np.arange(self.array.size).reshape(self.array.shape)
            self.array.flat[view_on_host(positions, region)] = np.broadcast_to(values, target.shape)
