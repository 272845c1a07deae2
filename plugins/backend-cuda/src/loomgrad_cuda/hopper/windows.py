"""Implicit GEMM: finds a convolution's sliding windows in an operand, so no im2col is stored."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from loomgrad.backend import Ops, Ranges, Size, UOp, as_index, extent, size_hint, stride_along, tidy
from loomgrad_cuda.hopper.sizes import usual_size

_FIRST_SPAN = 800  # numbers for the new ranges
_LEAST_OVERLAP = 1.2


class Window(NamedTuple):
    """Two ranges that an operand uses only as `position * step + tap * dilation`.

    The number of taps is fixed.
    """

    position: UOp
    tap: UOp
    step: int
    dilation: int

    @property
    def place(self) -> UOp:
        """Where in the span a tap lies."""
        lowest = min(0, self.dilation * (usual_size(self.tap) - 1))
        return self.position * self.step + self.tap * self.dilation - lowest

    @property
    def span(self) -> Size:
        reach = abs(self.dilation) * (usual_size(self.tap) - 1)
        return tidy((extent(self.position) - 1) * self.step + reach + 1)

    @property
    def overlap(self) -> float:
        return usual_size(self.position) * usual_size(self.tap) / size_hint(self.span)

    def along(self, node: UOp, axis: UOp) -> UOp | None:
        """`node` in terms of one axis over the span, if it can be put so."""
        zero = as_index(0)
        total = axis - self.place.substitute({self.position: zero, self.tap: zero})
        values = (total, zero) if self.step == 1 else (zero, total * self.dilation)
        merged = node.substitute(dict(zip((self.position, self.tap), values, strict=True)))
        same = merged.substitute({axis: self.place}).simplify() is node.simplify()
        return merged if same else None


def merge_windows(node: UOp, own: Ranges, k: Ranges) -> tuple[UOp, dict[UOp, Window]]:
    """An operand over new ranges, and the window that each of them stands for.

    The shorter range of a window is taken for its taps. They are among `k` for a convolution, and
    among the operand's `own` ranges for the gradient of its weights.
    """
    candidates = []
    offsets = [each.src[1] for each in node.toposort() if each.op is Ops.LOAD]
    for offset, pair in itertools.product(offsets, itertools.product(k, own)):
        tap, position = sorted(pair, key=usual_size)
        step, dilation = stride_along(offset, position), stride_along(offset, tap)
        if step and dilation and step > 0 and isinstance(extent(tap), int):
            unit = math.gcd(step, dilation)
            candidates.append(Window(position, tap, step // unit, dilation // unit))
    windows: dict[UOp, Window] = {}
    for window in sorted(candidates, key=lambda window: -window.overlap):
        if window.overlap > _LEAST_OVERLAP and {window.position, window.tap} <= node.ranges:
            axis = UOp.range(window.span, _FIRST_SPAN + len(windows))
            if (merged := window.along(node, axis)) is not None:
                node, windows[axis] = merged, window
    return node.simplify(), windows
