"""Resize, one axis at a time. Which taps an output takes, and their weights, follow from shapes."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal, TypeAlias

import numpy as np

from loomgrad import Tensor, dtypes
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import Array, along, from_start, take

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Transformation: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]


def _sources(old: int, new: int, scale: float, how: Transformation, crop: Sequence[float]) -> Array:
    """The position in the input of each element of the output."""
    at = np.arange(new, dtype=np.float64)
    match how:
        case "asymmetric":
            return at / scale
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "align_corners":
            return at * (old - 1) / max(new - 1, 1)
        case "tf_crop_and_resize":
            start, end = crop
            return (start + (end - start) * (at / (new - 1) if new > 1 else at + 0.5)) * (old - 1)
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / (old * scale)) + (at + 0.5) / scale - 0.5
        case "pytorch_half_pixel" if new == 1:
            return at
    return (at + 0.5) / scale - 0.5


def _nearest(sources: Array, rounding: Rounding) -> Array:
    sources = sources.round(9)  # a ratio of sizes may fall just short of a tie
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    rounded: Array = (np.ceil if rounding in ("ceil", "round_prefer_floor") else np.floor)(
        sources + shift
    )
    return rounded


def cubic(distance: Any, a: float) -> tuple[Any, Any]:
    """Keys' kernel, for distances up to 1 and from 1 to 2."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1, (
        ((distance - 5) * distance + 8) * distance - 4
    ) * a


def _taps(sources: Array, mode: Mode, shrink: float, a: float) -> tuple[Array, Array]:
    """Positions and their weights, as (tap, output). A `shrink` under 1 widens the filter."""
    reach = math.ceil((1 if mode == "linear" else 2) / shrink)
    taps = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(taps - sources) * shrink
    if mode == "linear":
        return taps, np.maximum(1 - distance, 0)
    return taps, np.select([distance <= 1, distance < 2], cubic(distance, a))


def _positions(taps: Array, size: int) -> Tensor:
    return Tensor(taps.clip(0, size - 1).astype(np.int32))


@implements("Resize", since=11)
def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:
    axes = [from_start(axis, x.ndim) for axis in axes or range(x.ndim)]
    olds = [x.shape[axis] for axis in axes]
    sizes, scales = _targets(olds, sizes, scales, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    roi = roi or [0.0] * len(axes) + [1.0] * len(axes)
    y = x if mode == "nearest" else x.cast(max(x.dtype, dtypes.float32))
    for at, (axis, old, new, scale) in enumerate(zip(axes, olds, sizes, scales, strict=True)):
        sources = _sources(old, new, scale, coordinate_transformation_mode, roi[at :: len(axes)])
        if (scale == 1 and not crops) or np.array_equal(sources, np.arange(old)):
            continue
        if mode == "nearest":
            y = take(y, axis, _positions(_nearest(sources, nearest_mode), old))
        else:
            taps, weights = _taps(sources, mode, min(scale, 1) if antialias else 1, cubic_coeff_a)
            if exclude_outside:
                weights = weights * ((taps >= 0) & (taps < old))
            weights = weights / np.where(weights.any(0), weights.sum(0), 1)
            spread = Tensor(weights, dtype=y.dtype).reshape(*taps.shape, *[1] * (x.ndim - 1 - axis))
            y = (take(y, axis, _positions(taps, old)) * spread).sum(axis)
        if crops:
            inside = along(Tensor((sources >= 0) & (sources <= old - 1)), axis, x.ndim)
            y = inside.where(y, y.dtype.convert(extrapolation_value))
    if mode != "nearest" and x.dtype.is_int:
        y = y.round().clamp(x.dtype.min, x.dtype.max)
    return y.cast(x.dtype)


def _targets(
    olds: list[int], sizes: list[int] | None, scales: list[float] | None, policy: str
) -> tuple[list[int], list[float]]:
    """The new sizes and the scales, from whichever was given."""
    if sizes:
        ratios = [new / old for new, old in zip(sizes, olds, strict=True)]
        if policy == "stretch":
            return sizes, ratios
        scale = min(ratios) if policy == "not_larger" else max(ratios)
        return [int(old * scale + 0.5) for old in olds], [scale] * len(olds)
    if not scales:
        raise ValueError("resizing needs scales or sizes")
    exact = [_intended(scale) for scale in scales]
    return [int(old * scale) for old, scale in zip(olds, exact, strict=True)], list(
        map(float, exact)
    )


def _intended(scale: float) -> Fraction:
    """The simple fraction that a float32 stands for, so that 10 elements times 0.7 are 7."""
    simple = Fraction(scale).limit_denominator(1000)
    return simple if np.float32(float(simple)) == np.float32(scale) else Fraction(scale)


@implements("Resize", "Upsample", since=7)
def upsample(
    x: Tensor, scales: list[float], *, mode: Literal["nearest", "linear"] = "nearest"
) -> Tensor:
    if mode == "nearest" and min(scales) < 1:
        raise NotImplementedError("before opset 11, the rounding of a shrunken axis is undefined")
    return resize(
        x,
        None,
        scales,
        coordinate_transformation_mode="asymmetric",
        mode=mode,
        nearest_mode="floor",
    )
