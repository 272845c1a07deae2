"""Resize, one axis at a time. Which taps an output takes, and their weights, follow from shapes.

The host computes them for a fixed size, and the device for a symbolic one.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, TypeAlias

import numpy as np

from loomgrad import Tensor, dtypes
from loomgrad.dtype import DType
from loomgrad.ops import cubic
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import Array, along, from_start, is_symbolic, take

Ratio: TypeAlias = tuple[int, int]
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


def _taps(sources: Array, mode: Mode, shrink: float, a: float) -> tuple[Array, Array]:
    """Positions and their weights, as (tap, output). A `shrink` under 1 widens the filter."""
    reach = math.ceil((1 if mode == "linear" else 2) / shrink)
    taps = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(taps - sources) * shrink
    if mode == "linear":
        return taps, np.maximum(1 - distance, 0)
    return taps, np.select([distance <= 1, distance < 2], cubic(distance, a))


def _positions(taps: Array | Tensor, size: int) -> Tensor:
    if isinstance(taps, Tensor):
        return taps.clamp(0, size - 1).int().contiguous()
    return Tensor(taps.clip(0, size - 1).astype(np.int32))


def _exact_sources(old: int, new: int, scale: Ratio, how: Transformation) -> tuple[Tensor, int]:
    """As `_sources`, but as integers over one denominator, so that ties stay exact."""
    (up, down), at = scale, Tensor.arange(new, dtype=dtypes.int64)
    match how:
        case "asymmetric":
            return at * down, up
        case "tf_half_pixel_for_nn":
            return (2 * at + 1) * down, 2 * up
        case "align_corners":
            return at * (old - 1), max(new - 1, 1)
        case "half_pixel_symmetric":
            return (2 * at + 1) * down + ((old - 1) * up - new * down), 2 * up
        case "pytorch_half_pixel" if new == 1:
            return at, 1
    return (2 * at + 1) * down - up, 2 * up


def _exact_nearest(numerators: Tensor, denominator: int, rounding: Rounding) -> Tensor:
    shifts = {"floor": 0, "ceil": 2 * denominator - 1, "round_prefer_ceil": denominator}
    return (2 * numerators + shifts.get(rounding, denominator - 1)) // (2 * denominator)


def _exact_taps(
    numerators: Tensor, denominator: int, mode: Mode, a: float, dtype: DType
) -> tuple[Tensor, Tensor]:
    """As `_taps`, for a filter of its own width."""
    reach = 1 if mode == "linear" else 2
    steps = Tensor.arange(1 - reach, reach + 1).unsqueeze(1)
    distance = (steps - (numerators % denominator).cast(dtype) / denominator).abs()
    weights = 1 - distance if mode == "linear" else (distance <= 1).where(*cubic(distance, a))
    return numerators // denominator + steps, weights


def _interpolated(y: Tensor, axis: int, positions: Tensor, weights: Tensor) -> Tensor:
    spread = weights.reshape(*weights.shape, *[1] * (y.ndim - 1 - axis))
    return (take(y, axis, positions) * spread).sum(axis)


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
    sizes, ratios = _targets(olds, sizes, scales, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    roi = roi or [0.0] * len(axes) + [1.0] * len(axes)
    y = x if mode == "nearest" else x.cast(max(x.dtype, dtypes.float32))
    for at, (axis, old, new, ratio) in enumerate(zip(axes, olds, sizes, ratios, strict=True)):
        if not crops and ratio[0] == ratio[1]:
            continue
        is_widened = antialias and mode != "nearest" and ratio[0] < ratio[1]
        if any(map(is_symbolic, (old, new, *ratio))) and new and not (crops or is_widened):
            exact = _exact_sources(old, new, ratio, coordinate_transformation_mode)
            if mode == "nearest":
                y = take(y, axis, _positions(_exact_nearest(*exact, nearest_mode), old))
                continue
            places, shares = _exact_taps(*exact, mode, cubic_coeff_a, y.dtype)
            if exclude_outside:
                shares = ((places >= 0) & (places < old)).where(shares, 0)
                shares = shares / (shares != 0).any(0).where(shares.sum(0), 1)
            y = _interpolated(y, axis, _positions(places, old), shares.contiguous())
            continue
        old, new, scale = int(old), int(new), int(ratio[0]) / int(ratio[1])
        sources = _sources(old, new, scale, coordinate_transformation_mode, roi[at :: len(axes)])
        if np.array_equal(sources, np.arange(old)):
            continue
        if mode == "nearest":
            y = take(y, axis, _positions(_nearest(sources, nearest_mode), old))
        else:
            taps, weights = _taps(sources, mode, min(scale, 1) if antialias else 1, cubic_coeff_a)
            if exclude_outside:
                weights = weights * ((taps >= 0) & (taps < old))
            weights = weights / np.where(weights.any(0), weights.sum(0), 1)
            y = _interpolated(y, axis, _positions(taps, old), Tensor(weights, dtype=y.dtype))
        if crops:
            inside = along(Tensor((sources >= 0) & (sources <= old - 1)), axis, x.ndim)
            y = inside.where(y, y.dtype.convert(extrapolation_value))
    if mode != "nearest" and x.dtype.is_int:
        y = y.round().clamp(x.dtype.min, x.dtype.max)
    return y.cast(x.dtype)


def _targets(
    olds: list[int], sizes: list[int] | None, scales: list[float] | None, policy: str
) -> tuple[list[int], list[Ratio]]:
    """The new sizes and the scales, from whichever was given."""
    if sizes:
        ratios = list(zip(sizes, olds, strict=True))
        if policy == "stretch":
            return sizes, ratios
        up, down = (min if policy == "not_larger" else max)(ratios, key=lambda x: x[0] / x[1])
        return [(2 * old * up + down) // (2 * down) for old in olds], [(up, down)] * len(olds)
    if not scales:
        raise ValueError("resizing needs scales or sizes")
    ratios = [_intended(float(scale)).as_integer_ratio() for scale in scales]
    return [old * up // down for old, (up, down) in zip(olds, ratios, strict=True)], ratios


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
