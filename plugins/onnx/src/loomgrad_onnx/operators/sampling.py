"""Reading an image at positions that are computed."""

import functools
import math
from typing import Literal

from loomgrad import Tensor
from loomgrad.extend import sample_pixels
from loomgrad_onnx.operators.convolution import windows_of
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import along, number_of, take, widened


@implements("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    how = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return x.grid_sample(grid, how, padding_mode, bool(align_corners)).cast(x.dtype)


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
    coordinates = []
    for axis in range(rank):
        within = along(Tensor.arange(kernel[axis]) * windows.dilations[axis], axis, 2 * rank)
        start = along(Tensor.arange(sizes[axis]) * windows.strides[axis], axis, rank)
        at = take(shifts, 1 + rank, axis) + (start + within - windows.pads[axis][0])
        coordinates.append(at)
    patches = sample_pixels(x.reshape(planes, -1, *x.shape[2:]), coordinates)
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
