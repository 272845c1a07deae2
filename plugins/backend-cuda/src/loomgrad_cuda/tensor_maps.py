"""The arguments that the host works out for a wgmma kernel: sizes, and encoded tensor maps."""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from loomgrad.backend import Scalar, Signature
from loomgrad_cuda.driver import Context, check
from loomgrad_cuda.hopper.extras import View, formulas_for

MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_MOST_ADDRESSES = 128  # whose maps one encoder keeps


class ExtraArguments:
    """Those of one function. A model's layers share it, and so work out new sizes once."""

    def __init__(self, context: Context, signature: Signature) -> None:
        self._context, self._extras = context, signature.extra
        self._formulas = formulas_for(signature)
        self._slots = [signature.buffers.index(view.buffer) for view in signature.extra.maps]
        self._numbers: list[int] | None = None
        self._sizes, self._encoders = b"", list[_Encoder]()

    def packed(self, buffers: Sequence[int], scalars: Sequence[Scalar]) -> tuple[bytes, bytes]:
        """The sizes in 64-bit words, and the maps."""
        if (numbers := self._formulas(scalars)) is not self._numbers:
            sizes, views = self._extras.at(numbers)
            self._encoders = [_encoder(self._context, view) for view in views]
            self._sizes, self._numbers = struct.pack(f"<{len(sizes)}q", *sizes), numbers
        addresses = map(buffers.__getitem__, self._slots)
        return self._sizes, b"".join(map(operator.getitem, self._encoders, addresses))


class _Encoder(dict[int, bytes]):
    """One view's maps, by the address of its buffer. Only the first is encoded in full."""

    def __init__(self, context: Context, view: View) -> None:
        self._context, self._view = context, view
        self._room = ctypes.create_string_buffer(MAP_BYTES + _MAP_ALIGNMENT)
        start = -ctypes.addressof(self._room) % _MAP_ALIGNMENT
        self._bytes = (ctypes.c_char * MAP_BYTES).from_buffer(self._room, start)
        self._map: Any = None

    def __missing__(self, address: int) -> bytes:
        with self._context:
            if self._map is None:
                self._bytes.raw = _encode(self._view, address)
                self._map = cu.CUtensorMap(_ptr=ctypes.addressof(self._bytes))
            else:
                check(cu.cuTensorMapReplaceAddress(self._map, address + self._view.start))
        if len(self) >= _MOST_ADDRESSES:
            self.clear()
        self[address] = encoded = self._bytes.raw
        return encoded


_encoder = functools.lru_cache(maxsize=1024)(_Encoder)


def _encode(view: View, address: int) -> bytes:
    encoded = cu.cuTensorMapEncodeTiled(
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,  # they are only copied
        len(view.sizes),
        address + view.start,
        [*map(cu.cuuint64_t, view.sizes)],
        [*map(cu.cuuint64_t, view.strides)],
        [*map(cu.cuuint32_t, view.box)],
        [*map(cu.cuuint32_t, view.steps)],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # zeros
    )
    return ctypes.string_at(check(encoded).getPtr(), MAP_BYTES)
