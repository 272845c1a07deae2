"""`logcumsumexp`, which is a scan by `LOGADDEXP`, and its gradient."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from loomgrad.ops.stages import stage_number
from loomgrad.uop import tensors
from loomgrad.uop.args import Size, Slice
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import ceil_div, size_hint, tidy, upper

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor

_LONGEST = 8192  # in one run; later terms would be lost in the rounding of the logarithm
_BLOCK = 1024
_STAGE_BITS = 2


def logcumsumexp(x: Tensor, axis: int) -> Tensor:
    return x._derive(_scan(x._node, axis))._with_gradient(_gradient, x, axis=axis)


def _scan(x: UOp, axis: int) -> UOp:
    """A long axis is scanned in blocks, each of which then takes in the total before it."""
    if size_hint(length := x.shape[axis]) <= _LONGEST:
        return tensors.scan(x, Ops.LOGADDEXP, axis)
    blocks, outer, inner = tidy(ceil_div(length, _BLOCK)), x.shape[:axis], x.shape[axis + 1 :]
    padded = _padded(x, axis, 0, tidy(blocks * _BLOCK - length))
    within = _scan(tensors.reshape(padded, (*outer, blocks, _BLOCK, *inner)), axis + 1)
    totals = _scan(_narrowed(within, axis + 1, _BLOCK - 1, 1), axis)
    before = _narrowed(_padded(totals, axis, 1, 0), axis, 0, blocks)
    before = (tensors.positions(before.shape, axis) > 0).where(before, -math.inf)
    whole = tensors.reshape(within.alu(Ops.LOGADDEXP, before), padded.shape)
    return _narrowed(whole, axis, 0, length)


def _padded(x: UOp, axis: int, before: Size, after: Size) -> UOp:
    sides = [(before, after) if at == axis else (0, 0) for at in range(len(x.shape))]
    return tensors.pad_or_crop(x, sides)


def _narrowed(x: UOp, axis: int, start: int, size: Size) -> UOp:
    slices = [Slice(start, size) if at == axis else Slice(0, n) for at, n in enumerate(x.shape)]
    return tensors.shrink(x, slices)


def _gradient(g: Tensor, y: Tensor, x: Tensor, *, axis: int) -> tuple[Tensor]:
    """x[j] has the share exp(x[j] - y[i]) in each y[i] from j on.

    Each stage lengthens the run of g[i] * exp(y[j] - y[i]) that an element has summed. A scan of
    logarithms would have to sum the two signs apart, and lose digits where they cancel.
    """
    largest = float(np.finfo(y.dtype.numpy).max)
    y, length, positions = y.clamp(-largest, largest), y.shape[axis], tensors.iota(y.shape[axis])
    stages = ceil_div(max(upper(length) - 1, 0).bit_length(), _STAGE_BITS)
    for stage in range(stages):
        reach = stage_number(1 << stage * _STAGE_BITS, 1 << stages * _STAGE_BITS)
        g = sums = g.contiguous()
        for step in range(1, 1 << _STAGE_BITS):
            exists = y._derive(tensors.positions(y.shape, axis) + step * reach < as_index(length))
            later_y, later_sum = (each._take(axis, positions + step * reach) for each in (y, sums))
            g = g + exists.where(y - later_y, -math.inf).exp() * later_sum
    return (g * (x.minimum(largest) - y).exp(),)
