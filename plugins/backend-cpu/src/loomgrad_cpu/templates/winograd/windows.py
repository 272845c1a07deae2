"""Finds the 3×3 windows, a step apart, in a contraction."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from loomgrad.backend import Contraction, Ranges, UOp, as_index, extent


class Slide(NamedTuple):
    """Two ranges of which an operand uses only the sum."""

    position: UOp
    tap: UOp


class Windows(NamedTuple):
    """`image` slides `down` and `across`, and has `channels` and `images` besides.

    The `other` operand alone has `outputs`. It is the filters, or if the kernel `sums_positions`,
    the gradient of a convolution's result.
    """

    kernel: Contraction
    image: UOp
    other: UOp
    down: Slide
    across: Slide
    images: Ranges
    channels: Ranges
    outputs: Ranges
    sums_positions: bool


def windows_of(kernel: Contraction) -> Windows | None:
    if not all(isinstance(extent(axis), int) for axis in kernel.ranges + kernel.k):
        return None
    sides = (kernel.a, kernel.m), (kernel.b, kernel.n)
    for (image, own), (other, outputs) in (sides, sides[::-1]):
        for positions, taps in ((own, kernel.k), (kernel.k, own)):
            slides = _slides(image, positions, taps)
            used = {axis for slide in slides for axis in slide}
            images, channels = (
                tuple(axis for axis in ranges if axis not in used) for ranges in (positions, taps)
            )
            if len(used) == 4 and channels:
                parts = slides[0], slides[1], images, channels, outputs
                return Windows(kernel, image, other, *parts, sums_positions=positions is kernel.k)
    return None


def _slides(image: UOp, positions: Ranges, taps: Ranges) -> list[Slide]:
    """The last two. In a volume, the third is part of the images and of the channels."""
    return [
        Slide(position, tap)
        for position, tap in itertools.product(positions, taps)
        if extent(tap) == 3
        and tap in image.ranges
        and image.substitute({position: position + tap, tap: as_index(0)}).simplify() is image
    ][-2:]
