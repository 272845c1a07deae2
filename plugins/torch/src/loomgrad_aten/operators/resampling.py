"""Interpolation and adaptive pooling, an axis at a time, and sampling on a grid."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch._decomp import get_decompositions

from loomgrad import Tensor, dtypes, ops
from loomgrad.backend import Ops
from loomgrad_aten.decompositions import decomposes
from loomgrad_aten.dtypes import widened
from loomgrad_aten.operators.gradients import vjp
from loomgrad_aten.operators.indexing import rows, scattered
from loomgrad_aten.operators.reductions import positions
from loomgrad_aten.table import Out, aten, lowers, positional

_MODES, _PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


class Taps(NamedTuple):
    """For each result, a row of the places that it sums and a row of their weights."""

    places: Tensor
    weights: Tensor


def _numbers(count: int, like: Tensor) -> Tensor:
    return Tensor.arange(count, dtype=dtypes.int32, device=like.device)


def _resampled(x: Tensor, axis: int, taps: Taps) -> Tensor:
    picked = x[(*[slice(None)] * axis, taps.places)]
    weights = taps.weights.reshape(*taps.weights.shape, *[1] * (x.ndim - 1 - axis))
    return weights.eq(0).where(0, picked * weights).sum(axis + 1)


def _spread(g: Tensor, axis: int, taps: Taps, size: int) -> Tensor:
    """The transpose of `_resampled`, back to an axis of this size."""
    g = g.transpose(0, axis)
    weights = taps.weights.reshape(*taps.weights.shape, *[1] * (g.ndim - 1))
    zeros = Out(g.dtype, g.device).full((size, *g.shape[1:]), 0)
    parts = weights.eq(0).where(0, g.unsqueeze(1) * weights)
    return scattered(zeros, parts, [taps.places], Ops.ADD).transpose(0, axis)


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).relu()


def _cubic(distance: Tensor, a: float = -0.75) -> Tensor:
    near, far = ops.cubic(x := distance.abs(), a)
    return (x < 1).where(near, (x < 2).where(far, 0))


def _step(size: int, count: int, aligns: bool, scale: float | None) -> float:
    if aligns:
        return (size - 1) / (count - 1) if count > 1 else 0.0
    return 1 / scale if scale else size / count


def _nearest(offset: float, x: Tensor, size: int, count: int, step: float) -> Taps:
    places = ((_numbers(count, x).float() + offset) * step).int().minimum(size - 1).unsqueeze(1)
    return Taps(places, places.ones_like(dtype=x.dtype))


def _interpolating(radius: int, x: Tensor, size: int, count: int, step: float, aligns: Any) -> Taps:
    at = _numbers(count, x).cast(x.dtype).unsqueeze(1)
    centers = at * step if aligns else (at + 0.5) * step - 0.5
    places = centers.floor() + (_numbers(2 * radius, x) + (1 - radius))
    weights = (_triangle if radius == 1 else _cubic)(places - centers)
    return Taps(places.int().clamp(0, size - 1), weights)


def _antialiasing(radius: int, x: Tensor, size: int, count: int, step: float, _: Any) -> Taps:
    """The kernel widens with the step, as in Pillow."""
    width = max(step, 1.0)
    centers = (_numbers(count, x).cast(x.dtype).unsqueeze(1) + 0.5) * step
    first = (centers - radius * width + 0.5).int().maximum(0)
    places = first + _numbers(2 * math.ceil(radius * width) + 1, x)
    distances = (places - centers + 0.5) / width
    weights = (places < size).where(
        _triangle(distances) if radius == 1 else _cubic(distances, -0.5), 0
    )
    total = weights.sum(1, keepdim=True)
    return Taps(places.minimum(size - 1), total.eq(0).where(0, weights / total))


def _taps(kind: Any, x: Tensor, sizes: Sequence[int], counts: Sequence[int], options: Any) -> Any:
    """Each axis with its taps. `options` are `align_corners`, if there is one, and the scales."""
    aligns, scales = options[: -len(counts)], options[-len(counts) :]
    for axis, (size, count, scale) in enumerate(zip(sizes[2:], counts, scales, strict=True), 2):
        yield axis, kind(x, size, count, _step(size, count, any(aligns), scale), *aligns)


def _upsample(kind: Any, out: Out, x: Tensor, counts: Sequence[int], *options: Any) -> Tensor:
    """Bytes are rounded after each axis, from the last."""
    x, is_image = widened(x) if x.dtype.is_float else x.float(), x.dtype is dtypes.uint8
    for axis, taps in reversed([*_taps(kind, x, x.shape, counts, options)]):
        x = x if x.shape[axis] == counts[axis - 2] else _resampled(x, axis, taps)
        x = (x + 0.5).floor().clamp(0, 255) if is_image else x
    return x


def _heeded(name: str, sizes: Sequence[int], counts: Sequence[int], options: Any) -> list[Any]:
    """PyTorch's kernels ignore a scale that is given for some ratios of sizes."""
    ratios = (1,) if "linear" in name and "aa" not in name else (1, 2) * ("nearest2d" in name)
    axes = zip(sizes[2:], counts, options[-len(counts) :], strict=True)
    scales = [None if x and any(m == n * r for r in ratios) else x for n, m, x in axes]
    return [*options[: -len(counts)], *scales]


def _decompose_forward(name: str) -> None:
    op = getattr(aten, name).default
    whole = get_decompositions([op])[op]

    @decomposes(op)
    def upsample(x: Any, counts: Sequence[int], *options: Any) -> Any:
        given = positional(op, (x, counts, *options), {})[2:]
        return whole(x, counts, *_heeded(name, x.shape, counts, given))


def _upsample_backward(name: str, kind: Any, out: Out, g: Tensor, *options: Any) -> Tensor:
    counts, sizes = options[:2]
    rest = _heeded(name, sizes, counts, options[2:])
    for axis, taps in _taps(kind, g := widened(g), sizes, counts, rest):
        g = _spread(g, axis, taps, sizes[axis])
    return g


def _register(name: str, rule: Callable[..., Any], *first: Any) -> None:
    lowers(getattr(aten, name).default)(functools.partial(rule, *first))


_KINDS: dict[str, Any] = {"upsample_bicubic2d": functools.partial(_interpolating, 2)}
for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _KINDS[f"upsample_nearest{_rank}d"] = functools.partial(_nearest, 0.0)
    _KINDS[f"_upsample_nearest_exact{_rank}d"] = functools.partial(_nearest, 0.5)
    _KINDS[f"upsample_{_linear}{_rank}d"] = functools.partial(_interpolating, 1)
    _decompose_forward(f"upsample_{_linear}{_rank}d")
_decompose_forward("upsample_nearest2d")
for _radius, _name in enumerate(("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"), 1):
    _KINDS[_name] = functools.partial(_antialiasing, _radius)
    _register(_name, _upsample, _KINDS[_name])
for _name, _kind in _KINDS.items():
    _register(f"{_name}_backward", _upsample_backward, _name, _kind)


def _windows(x: Tensor, size: int, count: int) -> Taps:
    """Those of adaptive pooling. A short one repeats its last place, with no weight."""
    at = _numbers(count, x).unsqueeze(1)
    start, stop = at * size // count, ((at + 1) * size + (count - 1)) // count
    places = start + _numbers(size // count + (2 if size % count else 0), x)
    weights = (places < stop).cast(x.dtype) / (stop - start)
    return Taps(places.minimum(stop - 1), weights)


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def _adaptive_average(out: Out, x: Tensor, counts: Sequence[int]) -> Tensor:
    x, lead = widened(x), x.ndim - len(counts)
    if 0 in (shape := (*x.shape[:lead], *counts)):
        return out.full(shape, 0)
    for axis, count in enumerate(counts, lead):
        if (size := x.shape[axis]) % count:
            x = _resampled(x, axis, _windows(x, size, count))
        else:
            x = x.unflatten(axis, (count, size // count)).mean(axis + 1)
    return x


@lowers(aten._adaptive_avg_pool2d_backward, aten._adaptive_avg_pool3d_backward)
def _adaptive_average_backward(out: Out, g: Tensor, x: Tensor) -> Tensor:
    g = widened(g)
    for axis, (size, count) in enumerate(zip(x.shape, g.shape, strict=True)):
        if size != count and size % count:
            g = _spread(g, axis, _windows(g, size, count), size)
        elif size != count:
            g = g.repeat_interleave(size // count, axis) / (size // count)
    return g


def _largest(x: Tensor, windows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The first maximum or last NaN, and its flat place. Windows end in a result and a tap axis."""
    rank, lead = len(windows), x.ndim - len(windows)
    flat: Any = 0
    for at, each in enumerate(windows):
        count, taps = ([n if axis == at else 1 for axis in range(rank)] for n in each.shape[-2:])
        flat = flat * x.shape[lead + at] + each.reshape(*each.shape[:-2], *count, *taps)
    x, axes = x.flatten(lead), tuple(range(-rank, 0))
    outer = [
        positions(x, axis).reshape(-1, *[1] * (lead - 1 - axis + 2 * rank)) for axis in range(lead)
    ]
    picked = rows(x, *outer, flat)
    first = (picked == picked.max(axes, keepdim=True)).where(flat, x.shape[-1]).min(axes)
    last_nan = picked.isnan().where(flat, -1).max(axes)
    places = (last_nan < 0).where(first, last_nan)
    return x.gather(-1, places.flatten(lead), strict=False).reshape(places.shape), places


@lowers(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def _adaptive_max(out: Out, x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    if 0 in (shape := (*x.shape[: -len(counts)], *counts)):
        return out.full(shape, 0), out.full(shape, 0)
    pairs = zip(x.shape[-len(counts) :], counts, strict=True)
    return _largest(x, [_windows(x, size, count).places for size, count in pairs])


@lowers(aten.fractional_max_pool2d, aten.fractional_max_pool3d)
def _fractional_max(out: Out, x: Tensor, spans: Any, counts: Any, draws: Tensor) -> Any:
    rank, windows = len(counts), []
    draws = widened(draws.flip(-1) if rank == 2 else draws)
    draws = draws[0] if x.ndim == rank + 1 else draws[: x.shape[0]]
    for axis, (size, span, count) in enumerate(zip(x.shape[-rank:], spans, counts, strict=True)):
        at, draw = _numbers(count, x), draws[..., axis : axis + 1]
        step = (size - span) / max(count - 1, 1)
        starts = (at < count - 1).where(
            ((at + draw) * step).int() - (draw * step).int(), size - span
        )
        windows.append(starts.unsqueeze(-1) + _numbers(span, x))
    return _largest(x, windows)


def _unpooled(rank: int, out: Out, g: Tensor, x: Tensor, *options: Any) -> Tensor:
    """The gradient of a pool that has given the places of its maxima."""
    zeros, places = widened(x).flatten(-rank).zeros_like(), options[-1].flatten(-rank)
    picks = [*[positions(places, axis) for axis in range(x.ndim - rank)], places]
    return scattered(zeros, widened(g).flatten(-rank), picks, Ops.ADD).reshape(x.shape)


for _rank, _name in itertools.product((2, 3), ("adaptive", "fractional")):
    _register(f"{_name}_max_pool{_rank}d_backward", _unpooled, _rank)


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d)
def _grid_sample(out: Out, x: Tensor, grid: Tensor, mode: int, padding: int, aligns: bool) -> Any:
    return x.grid_sample(grid, _MODES[mode], _PADDINGS[padding], aligns)


@lowers(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def _grid_sample_backward(out: Out, g: Tensor, x: Tensor, grid: Tensor, *options: Any) -> Any:
    g, x, grid = widened(g), widened(x), widened(grid)
    return vjp(lambda x, grid: _grid_sample(out, x, grid, *options[:3]), g, x, grid)
