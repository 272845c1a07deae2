"""Finds the operands for which Winograd's method and the direct sum may overflow differently.

The transforms subtract, which turns an infinity into NaN; they may overflow where no product does,
and cancel products that would. So work whose operands are that large is done again, directly.
"""

from __future__ import annotations

from loomgrad.backend import Builder, Ops, Size, UOp, dtypes, reduce_lanes
from loomgrad_cpu.kernels.staging import Stage, Stretch

_OVERFLOW = 2.0**128
_GROWTH = 128  # bounds what the transforms make of a sum of magnitudes, with room for rounding


class Peak:
    """The largest magnitude in each lane, and at least 1. As integers, NaNs are the largest."""

    def __init__(self, b: Builder, width: int) -> None:
        self.width, self._bits = width, b.register(dtypes.int32, 0x3F80_0000, width)

    def take(self, value: UOp) -> None:
        self._bits.set(self._bits.get().maximum(value.bitcast(dtypes.int32) & dtypes.int32.max))

    def vector(self) -> UOp:
        return self._bits.get().bitcast(dtypes.float32)

    def overall(self) -> UOp:
        return reduce_lanes(self._bits.get(), Ops.MAX, self.width).bitcast(dtypes.float32)


def may_overflow(one: Peak, other: Peak, terms: int) -> UOp:
    """Whether a sum of that many products may meet an infinity or NaN, by either method."""
    return (one.overall() * other.overall() < _OVERFLOW / _GROWTH / terms).eq(False)


class WatchedStage(Stage):
    """Notes all that it is filled with in `peak`."""

    def __init__(
        self, b: Builder, peak: Peak, rows: int, columns: Stretch, channels: Stretch
    ) -> None:
        super().__init__(b, dtypes.float32, peak.width, rows, columns, channels)
        self.peak = peak

    def write(self, row: Size, column: Size, vector: UOp, value: UOp) -> None:
        super().write(row, column, vector, value)
        self.peak.take(value)
