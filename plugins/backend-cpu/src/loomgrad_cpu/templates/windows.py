"""Finds the windows that slide over an operand of a sum of products."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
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
        return self.image.substitute(
            {each.position: as_index(0) for each in (self.down, self.across)}
        )


def windows_of(kernel: Contraction | Reduction) -> Windows | None:
    """The batch of a contraction is left out; that of a depthwise reduction is its channels."""
    summed = kernel.reduced if isinstance(kernel, Reduction) else kernel.k
    if not all(isinstance(extent(axis), int) for axis in kernel.ranges + summed):
        return None
    found = []
    for total, image, other, own, shared, outputs in _readings(kernel):
        for positions, taps in ((own, summed), (summed, own)):
            slides = list(_slides(image, positions, taps))[-2:]  # a volume has one more
            used = [axis for slide in slides for axis in slide[:2]]
            images, rest = (tuple(a for a in each if a not in used) for each in (positions, taps))
            if slides and len(set(used)) == len(used) and not (shared and rest):
                down, across = [_STILL, *slides][-2:]
                parts = down, across, images, shared + rest, outputs, positions is summed
                found.append(Windows(kernel, total, image, other, *parts))
    # With a stride of 1, positions and taps can stand for each other.
    return min(found, key=lambda each: each.down.taps * each.across.taps, default=None)


def _readings(
    kernel: Contraction | Reduction,
) -> Iterator[tuple[UOp, UOp, UOp, Ranges, Ranges, Ranges]]:
    """The sum; each operand as the image, and the other; its own rows, shared ones, the other's."""
    if isinstance(kernel, Contraction):
        yield kernel.product, kernel.a, kernel.b, kernel.m, (), kernel.n
        yield kernel.product, kernel.b, kernel.a, kernel.n, (), kernel.m
        return
    total, *others = kernel.reductions
    if others or kernel.columns or (total.arg, total.src[0].op) != (Ops.ADD, Ops.MUL):
        return
    for image, other in itertools.permutations(total.src[0].src):
        if image.ranges >= {*kernel.rows, *kernel.reduced}:
            own = tuple(axis for axis in kernel.rows if axis not in other.ranges)
            yield total, image, other, own, tuple(a for a in kernel.rows if a not in own), ()


def _slides(image: UOp, positions: Ranges, taps: Ranges) -> Iterator[Slide]:
    for access in accesses_in([image])[:1]:
        for position, tap in itertools.product(positions, taps):
            far, near = stride_of(access, [position]), stride_of(access, [tap])
            if far and near and 0 < (stride := far // near) < max_volume([tap]):
                moved = {tap: position * stride + tap, position: as_index(0)}
                if image.substitute(moved).simplify() is image:
                    yield Slide(position, tap, stride)
