"""Tensors whose storage is a file. They are viewed, read and written on the host."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, NoReturn

import numpy.typing as npt

from loomgrad.dtype import DType, from_numpy
from loomgrad.errors import DeviceError
from loomgrad.helpers.files import replacing
from loomgrad.tensor.storage.file_arrays import FileArray
from loomgrad.tensor.storage.file_bytes import FileBytes, is_open, own_change
from loomgrad.tensor.storage.host_data import move_on_host, moves_of
from loomgrad.tensor.storage.versions import Storage, new_version
from loomgrad.uop.graph import UOp


def disk_path(device: object) -> Path | None:
    """The file that a device name such as `DISK:weights.bin` stands for."""
    if isinstance(device, str) and device[:5].upper() == "DISK:":
        return Path(device[5:])
    return None


def _lengthen(path: Path, nbytes: int) -> None:
    """Writes the zeros out, so that a full disk is an error now and not halfway through a write."""
    with path.open("ab", buffering=0) as file, own_change(os.fstat(file.fileno())):
        before = file.tell()
        try:
            while missing := nbytes - file.tell():
                file.write(bytes(min(missing, 1 << 22)))
        except OSError as error:
            file.truncate(before)
            raise OSError(error.errno, error.strerror, str(path)) from None


class DiskStorage(Storage):
    """A storage in a file. Its version has no value, so no graph can use it."""

    __slots__ = ("array",)

    def __init__(self, array: FileArray) -> None:
        device = f"DISK:{array.source.path}"
        super().__init__(new_version(array.dtype, array.shape, device))
        self.array = array

    @staticmethod
    def of_file(path: Path, dtype: DType, shape: tuple[int, ...] | None = None) -> DiskStorage:
        """The start of the file, or with no `shape` all of its whole elements."""
        file = FileBytes(path, os.access(path, os.W_OK))
        shape = (file.size // dtype.itemsize,) if shape is None else shape
        return DiskStorage(FileArray.dense(file, 0, dtype, shape))

    @staticmethod
    def empty(path: Path, shape: tuple[int, ...], dtype: DType) -> DiskStorage:
        """The start of the file, which is made or lengthened if it has to be."""
        nbytes = math.prod(shape) * dtype.itemsize
        if not path.exists() or path.stat().st_size < nbytes:
            _lengthen(path, nbytes)
        return DiskStorage.of_file(path, dtype, shape)

    @staticmethod
    def holding(path: Path, array: npt.NDArray[Any]) -> DiskStorage:
        """A new file with the elements of `array`."""
        if is_open(path):
            raise DeviceError(
                f"cannot put a new tensor in {path}, which another tensor is stored in: move that"
                " one with .to(device) to compute with it, or assign() to it to change the file"
            )
        with replacing(path) as partial:
            array.tofile(partial)
        return DiskStorage.empty(path, array.shape, from_numpy(array.dtype))

    def read(self) -> NoReturn:
        raise DeviceError(
            f"cannot compute with a tensor on {self.version.device}: move it with .to(device)"
        )

    def view(self, region: UOp) -> FileArray:
        """What a view holds. It is in the file, unless the view reshapes strided elements."""
        array, moves = self.array.after(moves_of(region))
        return array.holding(move_on_host(array.read(), moves)) if moves else array

    def store(self, region: UOp, values: npt.NDArray[Any]) -> None:
        file = self.array.source
        if not (isinstance(file, FileBytes) and file.writable):
            raise DeviceError(
                f"cannot write to a tensor in {file.path}, which is open only for reading:"
                " move it with .to(device) first"
            )
        if self.array.nbytes > len(self.array.span):  # a bitcast of a view that repeats
            raise RuntimeError(f"cannot write to this view of {file.path}: its elements overlap")
        array, moves = self.array.after(moves_of(region))
        with file.writing():
            array.write(file, values, moves)
