"""Reinterpreting bits, and the casts that are named after dtypes."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING

from loomgrad.dtype import DType, DTypeLike, dtypes, to_dtype, unsigned_of
from loomgrad.tensor.arguments import checked_device
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.storage.disk import DiskStorage
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


class Casts(TensorBase):
    def bitcast(self: Tensor, dtype: DTypeLike) -> Tensor:
        """The same bytes as another dtype. Another width rescales the last axis, little-endian.

        >>> Tensor([1, 2, 0, 0], dtype="uint8").bitcast("int16").tolist()
        [513, 0]
        """
        target = to_dtype(dtype)
        old, new = self.dtype.itemsize, target.itemsize
        if old != new and (not self.ndim or self.shape[-1] * old % new):
            raise RuntimeError(
                f"the last axis of {self.dtype.name} {self.shape}"
                f" is not a whole number of {target.name} elements"
            )
        if isinstance(storage := self._impl.storage, DiskStorage):
            return self._at(DiskStorage(storage.view(self._impl.region).bitcast(target)))
        checked_device(self.device, target)
        if old == new:
            return self._derive(_from_bits(_bits_of(self._node), target))
        *rows, length = self.shape
        bits = self._derive(_bits_of(self._node))
        if old > new:
            shifts = (tensors.iota(old // new) * (8 * new)).cast(bits.dtype)
            parts = (bits.unsqueeze(-1)._node >> shifts).cast(unsigned_of(target))
            joined = self._derive(parts).flatten(-2)._node
        else:
            groups = bits.reshape(*rows, length * old // new, new // old)
            placed = [
                part.squeeze(-1)._node.cast(unsigned_of(target)) << 8 * old * at
                for at, part in enumerate(groups.split(1, -1))
            ]
            joined = functools.reduce(operator.or_, placed)
        return self._derive(_from_bits(joined, target))

    def float(self: Tensor) -> Tensor:
        """A cast to float32.

        >>> Tensor([1.5]).float().dtype
        dtypes.float
        """
        return self.cast(dtypes.float32)

    def half(self: Tensor) -> Tensor:
        """A cast to float16.

        >>> Tensor([1.5]).half().dtype
        dtypes.half
        """
        return self.cast(dtypes.float16)

    def bfloat16(self: Tensor) -> Tensor:
        """A cast to bfloat16.

        >>> Tensor([1.5]).bfloat16().dtype
        dtypes.bfloat16
        """
        return self.cast(dtypes.bfloat16)

    def double(self: Tensor) -> Tensor:
        """A cast to float64.

        >>> Tensor([1.5]).double().dtype
        dtypes.double
        """
        return self.cast(dtypes.float64)

    def int(self: Tensor) -> Tensor:
        """A cast to int32.

        >>> Tensor([1.5]).int().dtype
        dtypes.int
        """
        return self.cast(dtypes.int32)

    def long(self: Tensor) -> Tensor:
        """A cast to int64.

        >>> Tensor([1.5]).long().dtype
        dtypes.long
        """
        return self.cast(dtypes.int64)

    def short(self: Tensor) -> Tensor:
        """A cast to int16.

        >>> Tensor([1.5]).short().dtype
        dtypes.short
        """
        return self.cast(dtypes.int16)

    def bool(self: Tensor) -> Tensor:
        """A cast to bool.

        >>> Tensor([1.5]).bool().dtype
        dtypes.bool
        """
        return self.cast(dtypes.bool)


def _bits_of(x: UOp) -> UOp:
    return x.cast(dtypes.uint8) if x.dtype is dtypes.bool else x.bitcast(unsigned_of(x.dtype))


def _from_bits(bits: UOp, dtype: DType) -> UOp:
    return bits.cast(dtype) if dtype is dtypes.bool else bits.bitcast(dtype)
