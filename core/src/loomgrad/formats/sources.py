"""The bytes that a loader reads, and the tensors that it finds in them."""

from __future__ import annotations

import io
import math
import operator
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from loomgrad.dtype import DType, dtypes
from loomgrad.errors import FileFormatError, LoomError
from loomgrad.helpers.files import check_unpacked_size, refuse_lfs_pointer
from loomgrad.tensor import Tensor
from loomgrad.tensor.storage.disk import DiskStorage
from loomgrad.tensor.storage.file_arrays import FileArray
from loomgrad.tensor.storage.file_bytes import ByteArray, Bytes, FileBytes, MemoryBytes

Loadable: TypeAlias = Tensor | str | os.PathLike[str]

_MAX_REPEATED = 1 << 28  # the elements of a view that has more of them than its data has bytes
MAX_AXES = 64
_MAX_SIZES = 1 << 59  # their product, zeros aside


class Source:
    """A file, which is opened only for reading, or a 1-D tensor of bytes."""

    def __init__(self, given: Loadable) -> None:
        if not isinstance(given, Tensor):
            given = Tensor._at(DiskStorage(FileArray.whole(FileBytes(Path(given), writable=False))))
        if given.ndim != 1 or given.dtype is not dtypes.uint8:
            raise ValueError(f"a file is a 1-D uint8 tensor, not {given.dtype.name} {given.shape}")
        if given._on_disk:
            array = given._file_array()
            array = array if array.is_dense else array.holding(array.read())
        else:
            array = FileArray.whole(MemoryBytes(given._read(), None))
        self.tensor, self.size, self.path = given, array.nbytes, array.source.path
        self.name = str(self.path or f"the tensor of {self.size:,} bytes")
        self._bytes, self._copied = _ReadOnly(array), 0

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(TensorIO(self))

    def _require(self, start: int, nbytes: int) -> None:
        if not 0 <= start <= start + nbytes <= self.size:
            raise EOFError(f"it is cut off at byte {self.size:,}, before {start + nbytes:,}")

    def part(self, start: int, nbytes: int) -> FileArray:
        """Some of the bytes, which are not read yet."""
        self._require(start, nbytes)
        return FileArray(self._bytes, start, dtypes.uint8, (nbytes,), (1,))

    def read(self, start: int, nbytes: int) -> bytes:
        self._require(start, nbytes)
        return self._bytes.read(start, nbytes).tobytes()

    def tensor_over(
        self,
        data: FileArray,
        dtype: DType = dtypes.uint8,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        offset: int = 0,
    ) -> Tensor:
        """A tensor of elements in `data`: lazy and on disk if this source is."""
        shape = data.shape if shape is None else shape
        if dtype.is_complex:
            halves = None if strides is None else [*[2 * each for each in strides], 1]
            pairs = self.tensor_over(data, dtype.part, [*shape, 2], halves, 2 * offset)
            return pairs._into_complex()
        if len(shape) > MAX_AXES:
            raise ValueError(f"a tensor claims {len(shape):,} axes, and the limit is {MAX_AXES}")
        shape = tuple(map(operator.index, shape))
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _MAX_SIZES:
            raise ValueError(f"a tensor claims the shape {shape}")
        start = data.offset + operator.index(offset) * dtype.itemsize
        array = FileArray.dense(data.source, start, dtype, shape)
        if array.nbytes:
            if math.prod(shape) > max(data.nbytes, _MAX_REPEATED):
                raise ValueError(f"a tensor claims the shape {shape} for {data.nbytes:,} bytes")
            if strides is not None:
                steps = tuple(operator.index(stride) * dtype.itemsize for stride in strides)
                array = array._replace(strides=steps)
            if (span := array.span).start < data.offset or span.stop > data.offset + data.nbytes:
                raise EOFError(f"a tensor of shape {shape} lies outside its data")
        if self.path is not None:
            return Tensor._at(DiskStorage(array))
        self._copied += array.nbytes
        check_unpacked_size(self._copied, self.size)
        return Tensor(array.read(), self.tensor.device)

    @contextmanager
    def parsing(self, kind: str) -> Iterator[None]:
        """Whatever a parser trips over in damaged data becomes one error that names the file."""
        try:
            yield
        except LoomError:
            raise
        except Exception as error:
            if self.path is not None:
                with suppress(OSError):  # the file may be gone by now
                    refuse_lfs_pointer(self.path)
            cause = str(error) or type(error).__name__
            if isinstance(error, LookupError):  # its text is a bare key or index
                cause = f"it refers to a part that it lacks ({cause})"
            raise FileFormatError(f"cannot read {self.name} as {kind}: {cause}") from error


class _ReadOnly(Bytes):
    def __init__(self, array: FileArray) -> None:
        self._array, self.path, self.size = array, array.source.path, array.nbytes

    def read_into(self, target: ByteArray, offset: int) -> None:
        self._array.source.read_into(target, self._array.offset + offset)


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
        size = self._source.size
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: size}[whence]
        self._position = min(max(origin + offset, 0), size)
        return self._position

    def readinto(self, buffer: Any) -> int:
        target, start = memoryview(buffer).cast("B"), self._position
        count = self.seek(len(target), os.SEEK_CUR) - start
        target[:count] = self._source.read(start, count)
        return count
