"""Finds the windows that slide over an operand of a sum of products."""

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
    UOp,
    accesses_in,
    as_index,
    extent,
    max_volume,
    stride_of,
)

_ZERO = as_index(0)


class Slide(NamedTuple):
    """Two ranges of which an operand uses only `position * stride + tap`."""

    position: UOp
    tap: UOp
    stride: int

    @property
    def positions(self) -> int:
        return max_volume([self.position])

    @property
    def taps(self) -> int:
        return max_volume([self.tap])

    def span(self, positions: int) -> int:
        """The pixels under that many windows."""
        return (positions - 1) * self.stride + self.taps


_STILL = Slide(UOp.range(1, 914), UOp.range(1, 915), 1)  # down an image that has one axis


class Windows(NamedTuple):
    """`total` sums `image * other`. The image slides `down` and `across`, at each of `images`.

    `other` is the filters, or if the kernel `sums_positions`, the gradient of a convolution's
    result. It alone has `outputs`. `channels` are what else the filters have.
    """

    kernel: Kernel
    total: UOp
    image: UOp
    other: UOp
    down: Slide
    across: Slide
    images: Ranges
    channels: Ranges
    outputs: Ranges
    sums_positions: bool

    @property
    def pixels(self) -> UOp:
        """The image, with the ranges of the taps standing for its rows and columns."""
        return self.image.substitute({self.down.position: _ZERO, self.across.position: _ZERO})


class _Operands(NamedTuple):
    """One way to take a sum's operands, with the ranges of its result by which of them has each."""

    total: UOp
    image: UOp
    other: UOp
    only_image: Ranges
    only_other: Ranges = ()
    channels: Ranges = ()  # of a depthwise sum: a contraction's batch is left to its template


def windows_of(kernel: Contraction | Reduction) -> Windows | None:
    """With a stride of 1, positions and taps can stand for each other. The taps are the fewer."""
    summed = kernel.reduced if isinstance(kernel, Reduction) else kernel.k
    if not all(isinstance(extent(axis), int) for axis in kernel.ranges + summed):
        return None
    found = (
        _windows(kernel, operands, summed, sums_positions)
        for operands in _operands_of(kernel)
        for sums_positions in (False, True)
    )
    return min(filter(None, found), key=lambda it: it.down.taps * it.across.taps, default=None)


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
    kernel: Kernel, operands: _Operands, summed: Ranges, sums_positions: bool
) -> Windows | None:
    total, image, other, own, outputs, channels = operands
    positions, taps = (summed, own) if sums_positions else (own, summed)
    slides = list(_slides(image, positions, taps))[-2:]  # a volume's third stays among the rest
    used = {axis for slide in slides for axis in (slide.position, slide.tap)}
    images, rest = _without(positions, used), _without(taps, used)
    if not slides or len(used) < 2 * len(slides) or (channels and rest):
        return None
    down, across = [_STILL, *slides][-2:]
    channels += rest
    return Windows(
        kernel, total, image, other, down, across, images, channels, outputs, sums_positions
    )


def _slides(image: UOp, positions: Ranges, taps: Ranges) -> Iterator[Slide]:
    """The first load suggests a stride, and the whole expression must then bear it out."""
    for access in accesses_in([image])[:1]:
        for position, tap in itertools.product(positions, taps):
            far, near = stride_of(access, [position]), stride_of(access, [tap])
            if far and near and 0 < (stride := far // near) < max_volume([tap]):
                moved = {tap: position * stride + tap, position: _ZERO}
                if image.substitute(moved).simplify() is image:
                    yield Slide(position, tap, stride)


def _without(ranges: Ranges, others: Container[UOp]) -> Ranges:
    return tuple(axis for axis in ranges if axis not in others)
