"""Operators that rearrange elements."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from loomgrad import Tensor, dtypes
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import (
    HostValue,
    Value,
    elements_of,
    from_start,
    host_value,
    shape_of,
    take,
)


@implements("Identity")
def identity(x: Value) -> Value:
    return x


@implements("Shape")
def shape(x: Value, *, start: int = 0, end: int | None = None) -> HostValue:
    sizes = shape_of(x)[start:end]
    return host_value(sizes, (len(sizes),), np.dtype(np.int64))


@implements("Size")
def size(x: Value) -> HostValue:
    return host_value([math.prod(shape_of(x))], (), np.dtype(np.int64))


def reshaped(old: Sequence[int], new: Sequence[int], allowzero: int) -> list[int]:
    return [size if size or allowzero else old[axis] for axis, size in enumerate(new)]


@implements("Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    return x.reshape(reshaped(x.shape, shape, allowzero))


@implements("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else from_start(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@implements("Squeeze")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    if axes is None:
        return x.squeeze()
    gone = {from_start(axis, x.ndim) for axis in axes}
    if any(x.shape[axis] != 1 for axis in gone):
        raise ValueError(f"cannot squeeze axes {axes} of shape {x.shape}")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in gone])


@implements("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    added = sorted(from_start(axis, x.ndim + len(axes)) for axis in axes)
    return functools.reduce(Tensor.unsqueeze, added, x)


@implements("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(list(reversed(range(x.ndim))) if perm is None else perm)


@implements("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    pairs = list(itertools.zip_longest(x.shape[::-1], shape[::-1], fillvalue=1))[::-1]
    if any(new < 0 or (old != 1 and new != 1 and old != new) for old, new in pairs):
        raise ValueError(f"cannot broadcast shape {x.shape} with {tuple(shape)}")
    sizes = tuple(new if old == 1 else old for old, new in pairs)
    return x if len(sizes) == x.ndim and sizes == x.shape else x.expand(sizes)


@implements("Tile", since=6)
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@implements("Concat", since=4)
def concat(*parts: Tensor, axis: int) -> Tensor:
    return Tensor.cat(*parts, dim=axis)


@implements("Split")
def split(
    x: Tensor, split: list[int] | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Tensor, ...]:
    if split is None:
        length, count = x.shape[axis], num_outputs or outputs
        most = -(-length // count)
        split = [max(0, min(most, length - part * most)) for part in range(count)]
    return x.split(split, axis)


def slices(
    shape: Sequence[int],
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> tuple[slice, ...]:
    chosen = [slice(None)] * len(shape)
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        # Unlike Python's, a backward slice that starts before the first element includes it.
        chosen[axis] = slice(max(start, -shape[axis]), end, step)
    return tuple(chosen)


@implements("Slice")
def slice_(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    return x[slices(x.shape, starts, ends, axes, steps)]


@implements("Pad", since=2)
def pad(
    x: Tensor,
    pads: list[int],
    value: Value = None,
    axes: list[int] | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    padding, half = [(0, 0)] * x.ndim, len(pads) // 2
    chosen = range(x.ndim) if axes is None else axes
    for axis, before, after in zip(chosen, pads[:half], pads[half:], strict=True):
        padding[axis] = (before, after)
    if mode == "constant":
        if isinstance(value, Tensor):
            return (
                x.ones_like(dtype=dtypes.bool).pad(padding).where(x.pad(padding), value.reshape(()))
            )
        fill = [] if value is None else [value] if isinstance(value, float) else elements_of(value)
        return x.pad(padding, value=fill[0] if fill else 0)
    x = x.pad([(min(before, 0), min(after, 0)) for before, after in padding])
    for axis, (before, after) in enumerate(padding):
        if before > 0 or after > 0:
            x = take(x, axis, _sources(x.shape[axis], max(before, 0), max(after, 0), mode))
    return x


def _sources(size: int, before: int, after: int, mode: str) -> Tensor:
    """Where each element of a padded axis comes from. The padding may exceed the size."""
    if not size:
        raise ValueError(f"cannot pad an empty axis in the mode {mode!r}")
    at, last = Tensor.arange(-before, size + after), size - 1
    if mode == "wrap":
        return at % size
    return (
        at.clamp(0, last) if mode == "edge" or not last else last - (at % (2 * last) - last).abs()
    )


@implements("Trilu")
def trilu(x: Tensor, k: int = 0, *, upper: int = 1) -> Tensor:
    return x.triu(k) if upper else x.tril(k)


@implements("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    depth = "i j c" if mode == "DCR" else "c i j"
    return x.rearrange(f"n ({depth}) h w -> n c (h i) (w j)", i=blocksize, j=blocksize)


@implements("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    depth = "i j c" if mode == "DCR" else "c i j"
    return x.rearrange(f"n c (h i) (w j) -> n ({depth}) h w", i=blocksize, j=blocksize)
