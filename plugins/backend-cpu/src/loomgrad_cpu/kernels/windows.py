"""Recognises a convolution, or its weight gradient, by the sliding windows of an operand."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator
from typing import NamedTuple

from loomgrad.backend import (
    Contraction,
    Kernel,
    Ops,
    Ranges,
    Reduction,
    Size,
    UOp,
    accesses_in,
    as_index,
    exact_quotient,
    extent,
    max_volume,
    symbolic_stride,
    tidy,
    volume,
)

_ZERO = as_index(0)


class SpatialAxis(NamedTuple):
    """An axis of a convolution. The image is indexed by `position * stride + tap`."""

    position: UOp
    tap: UOp
    stride: int

    @property
    def positions(self) -> Size:
        return extent(self.position)

    @property
    def taps(self) -> int:
        return max_volume([self.tap])

    def span(self, positions: Size) -> Size:
        """The number of input pixels that so many consecutive windows cover."""
        return tidy((positions - 1) * self.stride + self.taps)


_UNIT_AXIS = SpatialAxis(UOp.range(1, 914), UOp.range(1, 915), 1)  # a 1-D image's y axis


class SlidingWindows(NamedTuple):
    """A convolution: `total` sums `image * other`, with `images` as the batch.

    `other` is the filters, or if `is_weight_gradient`, the gradient of the convolution's output.
    Only it has `out_channels`. `channels` are the filters' remaining ranges: the input channels.
    """

    kernel: Kernel
    total: UOp
    image: UOp
    other: UOp
    y: SpatialAxis
    x: SpatialAxis
    images: Ranges
    channels: Ranges
    out_channels: Ranges
    is_weight_gradient: bool

    @property
    def pixels(self) -> UOp:
        """The image, with the ranges of the taps standing for its rows and columns."""
        return self.image.substitute({self.y.position: _ZERO, self.x.position: _ZERO})


class _Operands(NamedTuple):
    """One assignment of a sum's operands to image and other, and the result's ranges by operand."""

    total: UOp
    image: UOp
    other: UOp
    only_image: Ranges
    only_other: Ranges = ()
    channels: Ranges = ()  # of a depthwise sum: a contraction's batch is left to its template


def match_convolution(kernel: Contraction | Reduction) -> SlidingWindows | None:
    """The kernel as a convolution, if it is one. Only the images and positions may be symbolic.

    With a stride of 1, positions and taps are interchangeable, so the match with fewer taps wins.
    """
    summed = kernel.reduced if isinstance(kernel, Reduction) else kernel.k
    found = (
        _windows(kernel, operands, summed, is_weight_gradient)
        for operands in _operands_of(kernel)
        for is_weight_gradient in (False, True)
    )
    return min(filter(None, found), key=lambda it: it.y.taps * it.x.taps, default=None)


def _operands_of(kernel: Contraction | Reduction) -> Iterator[_Operands]:
    if isinstance(kernel, Contraction):
        yield _Operands(kernel.product, kernel.a, kernel.b, kernel.m, kernel.n)
        yield _Operands(kernel.product, kernel.b, kernel.a, kernel.n, kernel.m)
        return
    total, *others = kernel.reductions
    if others or kernel.columns or (total.arg, total.src[0].op) != (Ops.ADD, Ops.MUL):
        return
    for image, other in itertools.permutations(total.src[0].src):
        if image.ranges >= {*kernel.rows, *kernel.reduced}:
            own = _without(kernel.rows, other.ranges)
            yield _Operands(total, image, other, own, channels=_without(kernel.rows, own))


def _windows(
    kernel: Kernel, operands: _Operands, summed: Ranges, is_weight_gradient: bool
) -> SlidingWindows | None:
    total, image, other, own, out_channels, channels = operands
    positions, taps = (summed, own) if is_weight_gradient else (own, summed)
    if not isinstance(volume(taps + out_channels + channels), int):
        return None
    axes = list(_spatial_axes(image, positions, taps))[-2:]  # in 3-D, depth joins the rest
    used = {axis for spatial in axes for axis in (spatial.position, spatial.tap)}
    images, rest = _without(positions, used), _without(taps, used)
    if not axes or len(used) < 2 * len(axes) or (channels and rest):
        return None
    y, x = [_UNIT_AXIS, *axes][-2:]
    channels += rest
    return SlidingWindows(
        kernel, total, image, other, y, x, images, channels, out_channels, is_weight_gradient
    )


def _spatial_axes(image: UOp, positions: Ranges, taps: Ranges) -> Iterator[SpatialAxis]:
    """Guesses each stride from the first load, and checks it against the whole expression."""
    for access in accesses_in([image])[:1]:
        for position, tap in itertools.product(positions, taps):
            far, near = (symbolic_stride(access.src[1], axis) for axis in (position, tap))
            stride = None if far is None or near is None else exact_quotient(far, near)
            if isinstance(stride, int) and 0 < stride < max_volume([tap]):
                moved = {tap: position * stride + tap, position: _ZERO}
                if image.substitute(moved).simplify() is image:
                    yield SpatialAxis(position, tap, stride)


def _without(ranges: Ranges, others: Container[UOp]) -> Ranges:
    return tuple(axis for axis in ranges if axis not in others)
