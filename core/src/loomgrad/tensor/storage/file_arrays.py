"""Strided arrays in a file: their views, which read nothing, and their reads and writes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from loomgrad.dtype import DType, dtypes, from_numpy, unsigned_of
from loomgrad.tensor.storage.file_bytes import ByteArray, Bytes, FileBytes, MemoryBytes
from loomgrad.tensor.storage.host_data import bound_argument, move_on_host
from loomgrad.tensor.storage.strides import row_major
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops

# A strided array is read in pieces, each with the gaps between its elements.
_LARGEST_PIECE = 1 << 22
_SMALLEST_PIECE = 1 << 16  # reading this much costs about what one more piece does
_MOST_WASTE = 16


def bytes_of(array: npt.NDArray[Any]) -> ByteArray:
    """An array's bytes in row-major order, with no copy if that is how they lie."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class FileArray(NamedTuple):
    """Elements within `source`. `offset` and `strides` count bytes."""

    source: Bytes
    offset: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def dense(source: Bytes, offset: int, dtype: DType, shape: Sequence[int]) -> FileArray:
        strides = tuple(stride * dtype.itemsize for stride in row_major(shape))
        return FileArray(source, offset, dtype, tuple(shape), strides)

    @staticmethod
    def whole(source: Bytes) -> FileArray:
        return FileArray.dense(source, 0, dtypes.uint8, (source.size,))

    def holding(self, array: npt.NDArray[Any]) -> FileArray:
        """A read-only array in memory, which counts as part of this one's file."""
        source = MemoryBytes(bytes_of(array), self.source.path)
        return FileArray.dense(source, 0, from_numpy(array.dtype), array.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether the elements lie in row-major order, with no gaps."""
        axes = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return all(size == 1 or step == run * self.dtype.itemsize for size, step, run in axes)

    @property
    def span(self) -> range:
        """The bytes from its lowest element to the end of its highest."""
        low, high = self.offset, self.offset + self.dtype.itemsize
        for size, stride in zip(self.shape, self.strides, strict=True):
            reach = (size - 1) * stride
            low, high = (low + reach, high) if reach < 0 else (low, high + reach)
        return range(low, high)

    def after(self, moves: list[UOp]) -> tuple[FileArray, list[UOp]]:
        """The view that the first of some movement ops make, and the rest, which need a copy."""
        array = self
        for at, move in enumerate(moves):
            if (moved := array._moved(move.op, bound_argument(move))) is None:
                return array, moves[at:]
            array = moved
        return array, []

    def _moved(self, op: Ops, arg: Any) -> FileArray | None:
        offset, shape, strides = self.offset, list(self.shape), list(self.strides)
        if op is Ops.RESHAPE:
            return self._reshaped(arg)
        if op is Ops.PERMUTE:
            shape, strides = [shape[axis] for axis in arg], [strides[axis] for axis in arg]
        elif op is Ops.EXPAND:
            kept = [step if size > 1 else 0 for size, step in zip(shape, strides, strict=True)]
            shape, strides = arg, [0] * (len(arg) - len(shape)) + kept
        elif op is Ops.SHRINK:
            for axis, part in enumerate(arg):
                offset += part.start * strides[axis]
                shape[axis], strides[axis] = part.size, strides[axis] * part.step
        else:
            count = (shape[arg.axis] - (arg.size - 1) * arg.dilation - 1) // arg.step + 1
            shape, strides = [*shape, arg.size], [*strides, strides[arg.axis] * arg.dilation]
            shape[arg.axis], strides[arg.axis] = count, strides[arg.axis] * arg.step
        return self._replace(offset=offset, shape=tuple(shape), strides=tuple(strides))

    def _reshaped(self, shape: tuple[int, ...]) -> FileArray | None:
        """Each new axis must lie within a run of old ones that step through memory evenly."""
        if 0 in shape:
            return FileArray.dense(self.source, 0, self.dtype, shape)
        old = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] > 1]
        strides, left, stride = [], 1, 0
        for size in reversed(shape):
            while left % size:
                more, step = old.pop()
                if left > 1 and step != left * stride:
                    return None
                left, stride = left * more, stride if left > 1 else step
            strides.append(stride)
            left, stride = left // size, stride * size
        return self._replace(shape=shape, strides=tuple(strides[::-1]))

    def bitcast(self, dtype: DType) -> FileArray:
        """The last axis is rescaled, and must hold a whole number of the new elements."""
        old, new = self.dtype.itemsize, dtype.itemsize
        if old == new:
            return self._replace(dtype=dtype)
        array = (
            self if self.shape[-1] == 1 or self.strides[-1] == old else self.holding(self.read())
        )
        shape, strides = (*array.shape[:-1], array.shape[-1] * old // new), array.strides[:-1]
        return array._replace(dtype=dtype, shape=shape, strides=(*strides, new))

    def read_bytes(self) -> ByteArray:
        """Those of the elements, in row-major order. NumPy need not know the dtype."""
        return bytes_of(self.bitcast(unsigned_of(self.dtype)).read())

    def read(self) -> npt.NDArray[Any]:
        """A row-major copy of the elements."""
        result = np.empty(self.shape, self.dtype.numpy)
        if result.size and self.is_dense:
            self.source.read_into(bytes_of(result), self.offset)
        elif result.size:
            for piece, target in self._pieces(result):
                target[...] = piece._over(self.source.read(piece.span.start, len(piece.span)))
        return result

    def write(self, file: FileBytes, values: npt.NDArray[Any], moves: list[UOp]) -> None:
        """Sets the elements that are left after `moves`. `file` is this array's source."""
        if not self.nbytes:
            return
        if moves:
            positions = np.arange(math.prod(self.shape)).reshape(self.shape)
            positions = move_on_host(positions, moves)
            data = file.read_for_writing(self.span.start, len(self.span))
            self._over(data).flat[positions] = np.broadcast_to(values, positions.shape)
            file.write(data, self.span.start)
            return
        for piece, part in self._pieces(np.broadcast_to(values, self.shape)):
            if piece.is_dense:
                file.write(bytes_of(part), piece.offset)
            else:
                data = file.read_for_writing(piece.span.start, len(piece.span))
                piece._over(data)[...] = part
                file.write(data, piece.span.start)

    def _over(self, data: ByteArray) -> npt.NDArray[Any]:
        """The elements, given the bytes of `span`."""
        start = self.offset - self.span.start
        return np.ndarray(self.shape, self.dtype.numpy, data, start, self.strides)

    def _pieces(self, array: npt.NDArray[Any]) -> Iterator[tuple[FileArray, npt.NDArray[Any]]]:
        """Parts whose spans are worth reading whole, each with that part of an array like this."""
        if len(self.span) <= max(min(_MOST_WASTE * self.nbytes, _LARGEST_PIECE), _SMALLEST_PIECE):
            yield self, array
            return
        long = (axis for axis, size in enumerate(self.shape) if size > 1)
        axis = max(long, key=lambda axis: abs(self.strides[axis]))
        middle = self.shape[axis] // 2
        for start, half in zip((0, middle), np.split(array, [middle], axis), strict=True):
            offset = self.offset + start * self.strides[axis]
            yield from self._replace(offset=offset, shape=half.shape)._pieces(half)
