"""Reading an image at positions that are computed."""

import functools
import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

from loomgrad import Tensor, dtypes
from loomgrad_onnx.operators.convolution import windows_of
from loomgrad_onnx.operators.resizing import cubic
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import along, number_of, take, widened

Padding: TypeAlias = Literal["zeros", "border", "reflection"]
Taps: TypeAlias = list[tuple[Tensor, Tensor]]  # whole positions on one axis, and their weights


def _taps(at: Tensor, mode: str) -> Taps:
    if mode == "nearest":
        return [(at.round(), at.ones_like())]
    below = at.floor()
    part = at - below
    if mode.endswith("linear"):
        return [(below, 1 - part), (below + 1, part)]
    return [
        (below + step, cubic((part - step).abs(), -0.75)[step in (-1, 2)]) for step in range(-1, 3)
    ]


def _blend(x: Tensor, taps: Sequence[Taps]) -> Tensor:
    """Samples (batch, channel, *sizes) at (batch, *points). Taps outside the image count as 0."""
    rank, points = len(taps), taps[0][0][0].ndim
    picks = [along(Tensor.arange(x.shape[0]), 0, rank + points).transpose(0, rank)]
    weight, inside = Tensor.ones((), dtype=widened(x).dtype), Tensor.ones((), dtype=dtypes.bool)
    for axis, (choices, size) in enumerate(zip(taps, x.shape[2:], strict=True)):
        at, share = (Tensor.stack(*parts) for parts in zip(*choices, strict=True))
        shape = (len(choices), *[1] * (rank - 1 - axis), *at.shape[1:])
        picks.append(at.reshape(shape).int().clamp(0, size - 1))
        weight, inside = (
            weight * share.reshape(shape),
            inside & ((at >= 0) & (at < size)).reshape(shape),
        )
    values = x[(picks[0], slice(None), *picks[1:])]  # (*taps, batch, *points, channel)
    total = inside.unsqueeze(-1).where(values * weight.unsqueeze(-1), 0).sum(list(range(rank)))
    return total.permute(0, points, *range(1, points))


def _confined(at: Tensor, size: int, padding: Padding, align_corners: int) -> Tensor:
    if padding == "zeros":
        return at
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    if padding == "reflection" and span:
        at = low + span - ((at - low) % (2 * span) - span).abs()
    return at.clamp(0, size - 1)


@implements("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Padding = "zeros",
) -> Tensor:
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        unit = widened(grid)[..., -1 - axis] + 1
        at = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if mode.endswith("cubic"):
            taps.append(
                [
                    (_confined(tap, size, padding_mode, align_corners), share)
                    for tap, share in _taps(at, mode)
                ]
            )
        else:
            taps.append(_taps(_confined(at, size, padding_mode, align_corners), mode))
    return _blend(x, taps).cast(x.dtype)


@implements("DeformConv")
def deformable_convolution(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    offset_group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    windows = windows_of(x.shape[2:], weight.shape[2:], strides, dilations, pads)
    kernel, sizes = windows.kernel, offset.shape[2:]
    rank, planes = len(kernel), x.shape[0] * offset_group
    shifts = widened(offset).reshape(planes, *kernel, rank, *sizes)
    taps = []
    for axis in range(rank):
        within = along(Tensor.arange(kernel[axis]) * windows.dilations[axis], axis, 2 * rank)
        start = along(Tensor.arange(sizes[axis]) * windows.strides[axis], axis, rank)
        taps.append(
            _taps(take(shifts, 1 + rank, axis) + (start + within - windows.pads[axis][0]), "linear")
        )
    patches = _blend(x.reshape(planes, -1, *x.shape[2:]), taps)
    if mask is not None:
        patches = patches * mask.reshape(planes, 1, *kernel, *sizes)
    filters = weight.reshape(group, len(weight) // group, -1)
    y = (filters @ patches.reshape(x.shape[0], group, -1, math.prod(sizes))).reshape(
        x.shape[0], -1, *sizes
    )
    return (y if bias is None else y + along(bias, 1, y.ndim)).cast(x.dtype)


@implements("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    """Bilinear sampling and the mean over a bin are both separable, so each axis is a matrix."""
    if not rois.shape[0]:
        return Tensor.zeros(0, x.shape[1], output_height, output_width, dtype=x.dtype)
    centered = coordinate_transformation_mode == "half_pixel"
    corners = (widened(rois) * spatial_scale - 0.5 * centered).reshape(-1, 4, 1, 1, 1)
    matrices: list[Tensor] = []
    for column, bins, size in ((1, output_height, x.shape[2]), (0, output_width, x.shape[3])):
        start = corners[:, column]
        extent = corners[:, column + 2] - start
        step = (extent if centered else extent.maximum(1)) / bins
        count = step.full_like(sampling_ratio) if sampling_ratio else step.ceil()
        sample = Tensor.arange(sampling_ratio or max(1, int(number_of(count.max())))).unsqueeze(1)
        at = start + step * (along(Tensor.arange(bins), 0, 3) + (sample + 0.5) / count)
        shares = (1 - (at.clamp(0, size - 1) - Tensor.arange(size)).abs()).relu() / count
        matrices.append(
            ((sample < count) & (at >= -1) & (at <= size)).where(shares, 0).sum(2).unsqueeze(1)
        )
    return (matrices[0] @ x[batch_indices] @ matrices[1].transpose(2, 3)).cast(x.dtype)


implements("RoiAlign", since=10)(
    functools.partial(roi_align, coordinate_transformation_mode="output_half_pixel")
)
