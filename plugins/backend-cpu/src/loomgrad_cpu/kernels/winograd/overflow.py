"""Winograd's overflow check: finds operands on which it may differ from the direct sum.

The transforms subtract, which turns an infinity into NaN; they may overflow where no product does,
and cancel products that would. So a block whose operands are that large is computed again,
directly.
"""

from __future__ import annotations

from loomgrad.backend import Builder, Ops, Size, UOp, dtypes, reduce_lanes
from loomgrad_cpu.kernels.staging import StagingBuffer, TileExtent

_OVERFLOW = 2.0**128
_GROWTH = 128  # bounds how much the transforms amplify magnitudes, with a margin for rounding


class AbsMax:
    """Each lane's running absolute maximum, at least 1. Bits are compared, so NaN is largest."""

    def __init__(self, b: Builder, width: int) -> None:
        self.width, self._bits = width, b.register(dtypes.int32, 0x3F80_0000, width)

    def take(self, value: UOp) -> None:
        self._bits.set(self._bits.get().maximum(value.bitcast(dtypes.int32) & dtypes.int32.max))

    def vector(self) -> UOp:
        return self._bits.get().bitcast(dtypes.float32)

    def overall(self) -> UOp:
        return reduce_lanes(self._bits.get(), Ops.MAX, self.width).bitcast(dtypes.float32)


def may_overflow(one: AbsMax, other: AbsMax, terms: int) -> UOp:
    """Whether a sum of that many products may meet an infinity or NaN, by either method."""
    return (one.overall() * other.overall() < _OVERFLOW / _GROWTH / terms).eq(False)


class AbsMaxBuffer(StagingBuffer):
    """A staging buffer that tracks the absolute maximum of all that is written to it."""

    def __init__(
        self, b: Builder, absmax: AbsMax, rows: int, columns: TileExtent, channels: TileExtent
    ) -> None:
        super().__init__(b, dtypes.float32, absmax.width, rows, columns, channels)
        self.absmax = absmax

    def write(self, row: Size, column: Size, vector: UOp, value: UOp) -> None:
        super().write(row, column, vector, value)
        self.absmax.take(value)
