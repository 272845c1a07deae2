"""Order statistics, searches and counts of values."""

from __future__ import annotations

import functools
import math
from typing import Any

from loomgrad import Tensor, dtypes
from loomgrad.backend import Ops
from loomgrad.extend import require
from loomgrad_aten.dtypes import result_type, widened, working
from loomgrad_aten.layouts import inverse as inverse_order
from loomgrad_aten.operators.indexing import checked, rows, scattered
from loomgrad_aten.operators.pointwise import operand
from loomgrad_aten.operators.reductions import amax, amin, positions
from loomgrad_aten.table import Out, always, aten, lowers

Pair = tuple[Tensor, Tensor]


def _ranked(rank_in: Any, x: Tensor, dim: int, keepdim: bool) -> Pair:
    """The element whose rank `rank_in` finds among the sorted values, and its position."""
    if not x.ndim:
        return x, x.zeros_like(dtype=dtypes.int32)
    if not x.shape[dim]:
        raise IndexError(f"Expected reduction dim {dim} to have non-zero size.")
    values, order = x.sort(dim)
    rank = rank_in(values) if x.numel() else order.sum(dim, keepdim=True)
    value, place = (each.gather(dim, rank, strict=False) for each in (values, order))
    return (value, place) if keepdim else (value.squeeze(dim), place.squeeze(dim))


@lowers(aten.kthvalue)
def _kthvalue(out: Out, x: Tensor, k: int, dim: int, keepdim: bool) -> Pair:
    def rank_in(values: Tensor) -> Tensor:
        shape = [1 if at == dim % x.ndim else size for at, size in enumerate(x.shape)]
        return Out(dtypes.int32, x.device).full(shape, k - 1)

    return _ranked(rank_in, x, dim, keepdim)


def _median(method: Any, out: Out, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None and not x.numel():
        return out.full(
            (), math.nan if x.dtype.is_float else x.dtype.min if x.dtype.itemsize > 2 else 0
        )
    return method(x, dim, keepdim)


lowers(aten.median)(functools.partial(_median, Tensor.median))
lowers(aten.nanmedian)(functools.partial(_median, Tensor.nanmedian))


@lowers(aten.mode)
def _mode(out: Out, x: Tensor, dim: int, keepdim: bool) -> Pair:
    def rank_in(values: Tensor) -> Tensor:
        """The end of the first of the longest runs."""
        places = positions(values, dim)
        starts = (values != values.roll(1, dim)).where(places, 0).cummax(dim)
        return (places - starts).argmax(dim, keepdim=True)

    return _ranked(rank_in, x, dim, keepdim)


def _running(scan: Any, out: Out, x: Tensor, dim: int) -> Pair:
    """The last of equal extremes wins, and a NaN beats every number."""
    if not x.ndim or not x.numel():
        return x, x.zeros_like(dtype=dtypes.int32)
    is_poisoned = x.isnan().int().cummax(dim) > 0
    is_best = x.isnan() | ((x == scan(x, dim)) & ~is_poisoned)
    places = is_best.where(positions(x, dim), 0).cummax(dim)
    return x.gather(dim, places, strict=False), places


lowers(aten.cummax)(functools.partial(_running, Tensor.cummax))
lowers(aten.cummin)(functools.partial(_running, Tensor.cummin))


@lowers(aten.searchsorted)
def searchsorted(
    out: Out, edges: Tensor, x: Any, _: bool, right: bool, side: Any = None, sorter: Any = None
) -> Tensor:
    dtype = result_type((edges, x))
    edges, x = (operand(each, dtype, out.device) for each in (edges, x))
    if sorter is not None:
        edges = edges.gather(-1, checked(sorter, edges, -1), strict=False)
    return Tensor.searchsorted(edges, x, right, side)


@lowers(aten.bucketize)
def _bucketize(out: Out, x: Any, edges: Tensor, narrow: bool, right: bool) -> Tensor:
    if edges.ndim != 1:
        raise RuntimeError(f"boundaries tensor must be 1 dimension, but got dim({edges.ndim})")
    return searchsorted(out, edges, x, narrow, right)


def _counts(bins: Tensor, count: int) -> Tensor:
    """A bin that is out of range is not counted."""
    out = Out(dtypes.int32 if bins.numel() < 2**31 else dtypes.int64, bins.device)
    return scattered(out.full((count,), 0), out.full((), 1), [bins], Ops.ADD)


@lowers(aten.bincount, reads_data=always)
def _bincount(out: Out, x: Tensor, weights: Tensor | None, least: int) -> Tensor:
    if least < 0:
        raise RuntimeError("minlength should be >= 0")
    if x.ndim != 1 or (x.numel() and (not x.dtype.is_int or x.min().item() < 0)):
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if weights is not None and weights.shape != x.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")
    if not x.numel():
        return Out(dtypes.int64, x.device).full((least,), 0)
    if weights is None:
        return x.bincount(None, least).long()
    return x.bincount(weights if weights.dtype is dtypes.float32 else weights.double(), least)


@lowers(aten.histc)
def _histc(out: Out, x: Tensor, bins: int, least: float, most: float) -> Tensor:
    x = widened(x.flatten()) if x.dtype.is_float else x.flatten().float()
    low, high = (operand(each, working(x.dtype), x.device) for each in (least, most))
    if least == most and x.numel():
        low, high = amin(out, x), amax(out, x)
    low, high = (low == high).where(low - 1, low), (low == high).where(high + 1, high)
    x = require(x, low.isfinite() & high.isfinite(), "the range of histc is not finite")
    places = ((x - low) * bins / (high - low)).int().minimum(bins - 1)
    return _counts(((x >= low) & (x <= high)).where(places, -1), bins)


def _runs(items: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first of each run of equal items on axis 0, each item's run, and the runs' lengths."""
    if not (count := items.shape[0]):
        return items, *[Out(dtypes.int64, items.device).full((0,), 0)] * 2  # type: ignore[return-value]
    differs = (items != items.roll(1, 0)).reshape(count, -1).any(1)
    starts = (is_first := differs | positions(differs, 0).eq(0)).nonzero().flatten()
    lengths = starts.pad((0, 1), value=count)[1:] - starts
    return rows(items, starts), (is_first.int().cumsum() - 1).long(), lengths.long()


def _distinct(x: Tensor, dim: int | None, sorts: bool, inverse: bool, counts: bool) -> Any:
    axes = [] if dim is None else [dim, *[at for at in range(x.ndim) if at != dim % x.ndim]]
    items = x.flatten() if dim is None else x.permute(axes)
    if dim is not None and not x.numel():
        if x.shape[dim] or x.shape.count(0) > 1:
            raise RuntimeError("There are 0 sized dimensions, so unique cannot be applied")
        return x, *_runs(items)[1:]
    order = positions(items, 0).flatten()
    if sorts and x.numel():
        for column in items.reshape(len(order), -1).T.flip(0):  # stable, from the last key
            order = rows(order, rows(column, order).argsort())
        items = rows(items, order)
    values, runs, lengths = _runs(items)
    runs = scattered(runs, runs, [order], None) if sorts else runs
    if dim is not None:
        return values.permute(inverse_order([at % x.ndim for at in axes])), runs, lengths
    has_inverse = inverse or (counts and sorts)
    return (
        values,
        runs.reshape(x.shape) if has_inverse else runs[:0],
        lengths[: None if counts else 0],
    )


@lowers(aten._unique2, reads_data=always)
def _unique(out: Out, x: Tensor, _: bool, inverse: bool, counts: bool) -> Any:
    return _distinct(x, None, True, inverse, counts)


@lowers(aten._unique, reads_data=always)
def _unique_without_counts(out: Out, x: Tensor, _: bool, inverse: bool) -> Any:
    return _distinct(x, None, True, inverse, False)[:2]


@lowers(aten.unique_dim, reads_data=always)
def _unique_along(out: Out, x: Tensor, dim: int, _: bool, inverse: bool, counts: bool) -> Any:
    return _distinct(x, dim, True, inverse, counts)


@lowers(aten.unique_consecutive, reads_data=always)
def _unique_consecutive(out: Out, x: Tensor, inverse: bool, counts: bool, dim: int | None) -> Any:
    return _distinct(x, None if x.ndim == 0 and dim in (0, -1) else dim, False, inverse, counts)


@lowers(aten.repeat_interleave.Tensor, reads_data=lambda _, total: total is None)
def _repeat_interleave(out: Out, repeats: Tensor, total: int | None) -> Tensor:
    if repeats.ndim != 1 or repeats.dtype not in (dtypes.int32, dtypes.int64):
        raise RuntimeError("repeats has to be a vector of int32 or int64")
    if total is None:
        total = max(int(repeats.sum().item()), 0)
        if not total and repeats.numel() and repeats.any().item():
            raise RuntimeError("repeats can not be negative")
    ends = require(repeats, repeats >= 0, "repeats can not be negative").cumsum()
    ends = require(ends, repeats.sum().eq(total), "output_size is not the sum of the repeats")
    return _counts(ends, total).cumsum().cast(repeats.dtype)
