"""The GGUF format: typed metadata, a table of tensors, and then their data."""

from __future__ import annotations

import math
import struct
from typing import Any

from loomgrad.dtype import dtypes
from loomgrad.formats.ggml import Packed, format_of
from loomgrad.formats.sources import Loadable, Source
from loomgrad.tensor import Tensor

_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))  # in `struct`'s letters
_TEXT, _ARRAY = 8, 9

_MAX_ENTRIES = 1 << 16  # of the metadata, and of the table of tensors
_MAX_ELEMENTS = 1 << 24  # of all arrays together
_MAX_HEADER_BYTES = 1 << 28
_MAX_NESTING = 8
_MAX_AXES = 8


def gguf_load(tensor: Loadable) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and tensors of a GGUF file.

    Plain tensors stay on disk. Quantised ones are float32 expressions over their packed bytes.
    """
    metadata, packed = gguf_load_packed(tensor)
    return metadata, {name: each.decode() for name, each in packed.items()}


def gguf_load_packed(tensor: Loadable) -> tuple[dict[str, Any], dict[str, Packed]]:
    """As `gguf_load`, but with every tensor left as it is stored, and not yet read."""
    source, found = Source(tensor), {}
    with source.parsing("GGUF"):
        header, total = _Header(source), 0
        for name, (shape, kind, offset) in header.tensors.items():
            stored = format_of(kind, f"the tensor {name} of {source.name}")
            *rows, width = shape or (1,)
            if width % stored.block_elements:
                raise ValueError(f"the rows of {name} are not whole blocks of {stored.name}")
            row_bytes = width // stored.block_elements * stored.block_bytes
            data = source.part(header.data_start + offset, math.prod(rows) * row_bytes)
            # Tensors that overlap would each be loaded, to many times the file's size.
            total = _within(total + data.nbytes, source.size, "bytes of tensors")
            if stored.dtype is not None:
                found[name] = Packed(source.tensor_over(data, stored.dtype, shape))
            else:
                packed = source.tensor_over(data, dtypes.uint8, (*rows, row_bytes))
                found[name] = Packed(packed, stored)
    return header.metadata, found


class _Header:
    """The gguf library's reader sets no limits, and makes an array of each element of a list."""

    def __init__(self, source: Source) -> None:
        self._stream, self._position, self._elements = source.stream(), 0, 0
        self._size = source.size
        if self._take(4) != b"GGUF":
            raise ValueError("it does not start as one does")
        (version,) = self._numbers("I")
        if version not in (2, 3):
            raise ValueError(f"it has version {version}" if version % 256 else "it is big-endian")
        tensor_count, key_count = self._numbers("Q", 2)
        self.metadata: dict[str, Any] = {}
        for _ in range(_within(key_count, _MAX_ENTRIES, "keys")):
            key = self._new_name(self.metadata)
            (self.metadata[key],) = self._values(self._numbers("I")[0], 1)
        self.tensors: dict[str, tuple[tuple[int, ...], int, int]] = {}
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r}")
        for _ in range(_within(tensor_count, _MAX_ENTRIES, "tensors")):
            name = self._new_name(self.tensors)
            rank = _within(self._numbers("I")[0], _MAX_AXES, f"axes in {name}")
            shape, (kind,), (offset,) = self._numbers("Q", rank), *map(self._numbers, "IQ")
            if offset % alignment:
                raise ValueError(f"the data of {name} is not aligned to {alignment} bytes")
            self.tensors[name] = shape[::-1], kind, offset
        self.data_start = self._position + -self._position % alignment

    def _take(self, nbytes: int) -> bytes:
        self._position += nbytes
        if self._position > self._size:
            raise EOFError(f"it is cut off at byte {self._size:,}, before {self._position:,}")
        _within(self._position, _MAX_HEADER_BYTES, "bytes of header")
        return self._stream.read(nbytes)

    def _numbers(self, letter: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{letter}", self._take(count * struct.calcsize(f"<{letter}")))

    def _text(self) -> str:
        return str(self._take(int.from_bytes(self._take(8), "little")), "utf-8")

    def _new_name(self, known: dict[str, Any]) -> str:
        if (name := self._text()) in known:
            raise ValueError(f"it has {name!r} twice")
        return name

    def _values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        self._elements = _within(self._elements + count, _MAX_ELEMENTS, "values")
        if kind in _NUMBERS:
            return list(self._numbers(_NUMBERS[kind], count))
        if kind == _TEXT:
            return [self._text() for _ in range(count)]
        if kind != _ARRAY:
            raise ValueError(f"it has a value of the unknown type {kind}")
        depth = _within(depth + 1, _MAX_NESTING, "levels of arrays")
        return [
            self._values(self._numbers("I")[0], self._numbers("Q")[0], depth) for _ in range(count)
        ]


def _within(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"it claims {count:,} {what}, and the limit is {limit:,}")
    return count
