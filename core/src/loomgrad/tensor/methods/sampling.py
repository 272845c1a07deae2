"""Reading an image between its pixels: at evenly spaced points, or at given ones."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

from loomgrad.errors import MismatchError
from loomgrad.ops.resampling import cubic_weights, resample
from loomgrad.tensor.arguments import as_size
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.tracing import exceeds
from loomgrad.uop import tensors

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor

# For each mode that blends, that of `resample` without and with aligned corners.
_BLENDS = {"linear": ("linear", "corners"), "bicubic": ("cubic", "cubic corners")}


class Sampling(TensorBase):
    def interpolate(
        self: Tensor, size: Sequence[int], mode: str = "linear", align_corners: bool = False
    ) -> Tensor:
        """Resizes the trailing axes to `size`: "linear", "bicubic", "nearest" or "nearest-exact".

        >>> Tensor([0.0, 4.0]).interpolate((4,)).tolist()
        [0.0, 1.0, 3.0, 4.0]
        """
        if mode not in (*_BLENDS, "nearest", "nearest-exact"):
            raise MismatchError(
                f"the modes are linear, bicubic, nearest and nearest-exact, not {mode!r}"
            )
        if align_corners and mode not in _BLENDS:
            raise MismatchError(f"align_corners needs the linear or bicubic mode, not {mode!r}")
        sizes = tuple(map(as_size, size))
        if any(exceeds(1, each) for each in sizes):
            raise MismatchError(f"expected {len(size)} numbers of at least 1, not {size}")
        if not 0 < len(sizes) <= self.ndim or 0 in self.shape[-len(sizes) :]:
            raise MismatchError(f"cannot resize shape {self.shape} to {sizes}")
        x = self._as_float() if mode in _BLENDS else self
        for axis, new in reversed(list(enumerate(sizes, self.ndim - len(sizes)))):
            how = _BLENDS[mode][bool(align_corners)] if mode in _BLENDS else mode
            x = x._derive(resample(x._node, tensors.iota(new), axis=axis, mode=how))
        if mode in _BLENDS and not self.dtype.is_float:
            x = (x.clamp(self.dtype.min, self.dtype.max) if mode == "bicubic" else x).round()
        return x.cast(self.dtype)

    def grid_sample(
        self: Tensor,
        grid: Tensor,
        mode: str = "bilinear",
        padding_mode: str = "zeros",
        align_corners: bool = False,
    ) -> Tensor:
        """Reads (batch, channels, ...) at the points of a (batch, ..., coordinates) grid.

        Coordinates run from -1 to 1, and start with the last axis's. `mode` is "bilinear",
        "nearest" or "bicubic". Outside are "zeros", the "border" or a "reflection".

        >>> Tensor([[[0.0, 4.0]]]).grid_sample(Tensor([[[0.0], [0.5]]])).tolist()
        [[[2.0, 4.0]]]
        """
        if mode not in ("bilinear", "nearest", "bicubic"):
            raise ValueError(f"the modes are bilinear, nearest and bicubic, not {mode!r}")
        if padding_mode not in ("zeros", "border", "reflection"):
            raise ValueError(f"padding_mode is zeros, border or reflection, not {padding_mode!r}")
        rank = self.ndim - 2
        fits = rank > 0 and grid.ndim == self.ndim and 0 not in self.shape[2:]
        if not fits or grid.shape[0] != self.shape[0] or grid.shape[-1] != rank:
            raise MismatchError(f"a grid of shape {grid.shape} cannot sample shape {self.shape}")
        (x, points), coordinates = self._as_floats(grid)[0], []
        for axis, size in enumerate(x.shape[2:]):
            at = points[..., rank - 1 - axis] + 1
            coordinates.append(at / 2 * (size - 1) if align_corners else (at * size - 1) / 2)
        return sample_pixels(x, coordinates, mode, padding_mode, align_corners)._rounded_like(self)


def sample_pixels(
    x: Tensor,
    coordinates: Sequence[Tensor],
    mode: str = "bilinear",
    padding: str = "zeros",
    aligns: bool = False,
) -> Tensor:
    """`grid_sample` by a (batch, ...) tensor for each axis, in which whole numbers are pixels."""
    axes = []
    for at, size in zip(coordinates, x.shape[2:], strict=True):
        taps = _taps(at.unsqueeze(1), size, mode, padding, aligns)
        axes.append([((p > -1).where(p.minimum(size), -1).int()._node, w) for p, w in taps])
    shape = (*x.shape[:2], *coordinates[0].shape[1:])
    lead = [tensors.positions(shape, axis) for axis in (0, 1)]
    first, *others = (
        x._derive(tensors.gather(x._node, [*lead, *places]))
        * functools.reduce(operator.mul, weights)
        for places, weights in (zip(*each, strict=True) for each in itertools.product(*axes))
    )
    total: Tensor = sum(others, first)
    return total


def _taps(
    at: Tensor, size: int, mode: str, padding: str, aligns: bool
) -> list[tuple[Tensor, Tensor]]:
    """The whole positions that a coordinate reads, each with its weight."""
    if mode == "bicubic":
        weights = cubic_weights(at - (first := at.floor().detach()))
        return [(_inside(first + n, size, padding, aligns), w) for n, w in enumerate(weights, -1)]
    at = _inside(at, size, padding, aligns)
    if mode == "nearest":
        return [(at.round().detach(), at.const_like(1))]
    first = at.floor().detach()
    return [(first, first + 1 - at), (first + 1, at - first)]


def _inside(at: Tensor, size: int, padding: str, aligns: bool) -> Tensor:
    """A coordinate brought into the image, where it has no gradient on the border."""
    if padding == "zeros":
        return at
    low, span = (0.0, size - 1) if aligns else (-0.5, size)
    if padding == "reflection" and span != 0:
        distance = (at - low).abs()
        turns = (distance / span).floor()
        rest = distance - turns * span
        at = (turns % 2).eq(0).where(rest, span - rest) + low
    return (at > 0).where((at < size - 1).where(at, size - 1), 0)
