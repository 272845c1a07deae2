"""Encodes TMA's tensor maps, and keeps them by their sizes and addresses."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from cuda.bindings import driver as cu

from loomgrad_cuda.driver import Context, check
from loomgrad_cuda.hopper.extras import View

MAP_BYTES, _MAP_ALIGNMENT = 128, 64
_MOST_ADDRESSES = 128  # whose maps one encoder keeps


class MapEncoder(dict[int, bytes]):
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


encoder_of = functools.lru_cache(maxsize=1024)(MapEncoder)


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
