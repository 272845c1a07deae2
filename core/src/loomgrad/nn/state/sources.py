"""The bytes that a loader reads, and the tensors that it finds in them."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from loomgrad.dtype import DType, dtypes
from loomgrad.errors import FileFormatError, LoomError
from loomgrad.helpers.files import refuse_lfs_pointer
from loomgrad.tensor import Tensor
from loomgrad.tensor.disk import DiskCell, MappedFile

Loadable: TypeAlias = Tensor | str | os.PathLike[str]

_MAX_REPEATED = 1 << 28  # the elements of a view that has more of them than its data has bytes


class Source:
    """A file, which is opened only for reading, or a 1-D tensor of bytes."""

    def __init__(self, given: Loadable) -> None:
        if not isinstance(given, Tensor):
            file = MappedFile(Path(given), writable=False)
            given = Tensor._at(DiskCell(file, file.bytes))
        if given.ndim != 1 or given.dtype is not dtypes.uint8:
            raise ValueError(f"a file is a 1-D uint8 tensor, not {given.dtype.name} {given.shape}")
        self.tensor, cell = given, given._place.cell
        self.file = cell.file if isinstance(cell, DiskCell) else None
        self.name = str(self.file.path) if self.file else f"the tensor of {len(given):,} bytes"
        self.bytes = np.ascontiguousarray(given._elements()).view()
        self.bytes.flags.writeable = False

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(TensorIO(self))

    def part(self, start: int, nbytes: int) -> npt.NDArray[np.uint8]:
        if self.file is not None:
            self.file.check_whole()
        if not 0 <= start <= start + nbytes <= self.bytes.size:
            raise EOFError(f"it is cut off at byte {self.bytes.size:,}, before {start + nbytes:,}")
        return self.bytes[start : start + nbytes]

    def tensor_over(
        self,
        data: npt.NDArray[np.uint8],
        dtype: DType = dtypes.uint8,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        offset: int = 0,
    ) -> Tensor:
        """A tensor of elements in `data`: lazy and on disk if this source is."""
        shape = (data.size,) if shape is None else shape
        steps = None if strides is None else [stride * dtype.itemsize for stride in strides]
        array: npt.NDArray[Any]
        if 0 in shape:
            array = np.empty(shape, dtype.numpy)
        elif not data.size or offset < 0:
            raise EOFError(f"a tensor of shape {shape} lies outside its data")
        elif math.prod(shape) > max(data.size, _MAX_REPEATED):
            raise ValueError(f"a tensor claims the shape {shape} for {data.size:,} bytes")
        else:  # NumPy checks that every element is within the buffer
            array = np.ndarray(shape, dtype.numpy, data, offset * dtype.itemsize, steps)
        if self.file is None:
            return Tensor(array, self.tensor.device)
        return Tensor._at(DiskCell(self.file, array))

    @contextmanager
    def parsing(self, kind: str) -> Iterator[None]:
        """Whatever a parser trips over in damaged data becomes one error that names the file."""
        try:
            yield
        except LoomError:
            raise
        except Exception as error:
            if self.file is not None:
                refuse_lfs_pointer(self.file.path)
            cause = str(error) or type(error).__name__
            if isinstance(error, LookupError):  # its text is a bare key or index
                cause = f"it refers to a part that it lacks ({cause})"
            raise FileFormatError(f"cannot read {self.name} as {kind}: {cause}") from error


class TensorIO(io.RawIOBase):
    """A read-only binary file over a 1-D uint8 tensor.

    >>> file = TensorIO(Tensor(b"loomgrad"))
    >>> file.seek(4), file.read(3)
    (4, b'gra')
    """

    def __init__(self, t: Loadable | Source) -> None:
        self._source, self._position = t if isinstance(t, Source) else Source(t), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        size = self._source.bytes.size
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: size}[whence]
        self._position = min(max(origin + offset, 0), size)
        return self._position

    def readinto(self, buffer: Any) -> int:
        target, start = memoryview(buffer).cast("B"), self._position
        count = self.seek(len(target), os.SEEK_CUR) - start
        target[:count] = self._source.part(start, count).data
        return count
