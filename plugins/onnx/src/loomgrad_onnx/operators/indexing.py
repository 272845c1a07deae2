"""Gathers, scatters and selections."""

import math
from typing import Literal, TypeAlias

import numpy as np

from loomgrad import Tensor, dtypes
from loomgrad_onnx.registry import implements
from loomgrad_onnx.tracing import require_computed
from loomgrad_onnx.values import (
    SymbolicArray,
    Value,
    along,
    elements_of,
    from_start,
    take,
    to_tensor,
)

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


@implements("Gather")
def gather(x: Tensor, indices: Value, *, axis: int = 0) -> Tensor:
    if isinstance(indices, np.ndarray | SymbolicArray):
        size, positions = x.shape[axis], elements_of(indices)
        if outside := [at for at in positions if not -size <= at < size]:
            raise IndexError(f"index {outside[0]} is out of range for an axis of size {size}")
        if not indices.shape:
            return take(x, axis, positions[0])
    return take(x, axis, to_tensor(indices))


@implements("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, indices)


@implements("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    rank = indices.ndim - 1
    batch = [along(Tensor.arange(x.shape[axis]), axis, rank) for axis in range(batch_dims)]
    picks = (*batch, *(indices[..., at] for at in range(indices.shape[-1])))
    return x[picks] if picks else x.expand(*indices.shape[:-1], *x.shape)


@implements("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@implements("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    depth, count = indices.shape[-1], math.prod(indices.shape[:-1])
    rows, width = math.prod(x.shape[:depth]), math.prod(x.shape[depth:])
    row = Tensor.zeros(count, dtype=dtypes.int64)
    for axis, size in enumerate(x.shape[:depth]):  # indexing wraps and checks each coordinate
        row = row * size + Tensor.arange(size)[indices.reshape(count, depth)[:, axis]]
    targets = row.unsqueeze(1).expand(count, width)
    matrix, updates = x.reshape(rows, width), updates.reshape(count, width)
    return scatter_elements(matrix, targets, updates, reduction=reduction).reshape(x.shape)


@implements("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    at = along(Tensor.arange(update.shape[axis]), axis, cache.ndim)
    at = at if starts is None else at + along(starts, 0, cache.ndim)
    at = at % cache.shape[axis] if mode == "circular" else at
    return cache.scatter(axis, at.expand(update.shape), update)


@implements("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    time = along(Tensor.arange(x.shape[time_axis]), time_axis, x.ndim)
    ends = along(lengths, batch_axis, x.ndim)
    return x.gather(time_axis, (time < ends).where(ends - 1 - time, time).expand(x.shape))


@implements("OneHot")
def one_hot(indices: Tensor, depth: float, values: Tensor, *, axis: int = -1) -> Tensor:
    count = math.trunc(depth)
    classes = along(Tensor.arange(count), axis, indices.ndim + 1)
    hot = (indices < 0).where(indices.long() + count, indices.long()).unsqueeze(axis) == classes
    return hot.where(values[1], values[0])


@implements("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return require_computed(x).nonzero().T.long()


@implements("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    kept = require_computed(condition).nonzero().flatten()
    return x.flatten()[kept] if axis is None else take(x, axis, kept)


@implements("TopK")
def top_k(
    x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    values, indices = x.topk(k, axis, bool(largest))
    return values, indices.long()


@implements("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    """The distinct slices, where each first occurs, which one each slice is, and their counts."""
    require_computed(x)
    x, axis = (x.flatten(), 0) if axis is None else (x, from_start(axis, x.ndim))
    count = x.shape[axis]
    if not count:
        return x, *[Tensor.zeros(0, dtype=dtypes.int64)] * 3
    others = [each for each in range(x.ndim) if each != axis]
    rows = x.permute(axis, *others).reshape(count, x.numel() // count)
    order = Tensor.arange(count)
    for column in reversed(range(rows.shape[1])):  # stable sorts, the last key first
        order = order[rows[order, column].argsort()].realize()
    before, after = rows[order[:-1]], rows[order[1:]]
    differs = (before != after) & ~(before.isnan() & after.isnan())
    begins = differs.any(1).pad((1, 0), value=True).realize()
    starts = begins.nonzero().flatten()
    first, counts = order[starts], starts[1:].pad((0, 1), value=count) - starts
    inverse = order.scatter(0, order, begins.int().cumsum() - 1)
    if not sorted:
        seen = first.argsort()
        first, counts, inverse = first[seen], counts[seen], seen.argsort()[inverse]
    return take(x, axis, first), first.long(), inverse.long(), counts.long()
