"""Gathers and scatters. Only Python's own indexing counts negative indices from the end."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from loomgrad import Tensor, dtypes, ops
from loomgrad.backend import Ops
from loomgrad.extend import call_operation, require, require_index
from loomgrad_aten.dtypes import converted, scalar, widened, working
from loomgrad_aten.layouts import inverse
from loomgrad_aten.operators.pointwise import operand
from loomgrad_aten.table import Out, always, aten, lowers

Indices = Sequence[Tensor | None]


def rows(x: Tensor, *indices: Tensor) -> Tensor:
    """`x[indices]`, where an index out of range reads zero."""
    found: Tensor = call_operation(lambda x, *at: ops.gather(x, at), x, *indices)
    return found


def scattered(x: Tensor, values: Tensor, indices: Sequence[Tensor], how: Ops | None) -> Tensor:
    """`x` with `values` put or combined where `rows` would read."""
    found: Tensor = call_operation(
        lambda x, values, *at: ops.scatter(x, values, at, how), x, values, *indices
    )
    return found


def checked(index: Tensor, x: Tensor, dim: int) -> Tensor:
    if not index.dtype.is_int and index.numel():
        raise IndexError(f"an index must hold integers, not {index.dtype.name}")
    return require_index(index, x.shape[dim] if x.ndim else 1)


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else x.reshape(1)


@lowers(aten.embedding)
def _embedding(out: Out, weight: Tensor, index: Tensor, *_: Any) -> Tensor:
    return rows(weight, checked(index, weight, 0))


@lowers(aten.embedding_dense_backward)
def _embedding_backward(
    out: Out, g: Tensor, index: Tensor, count: int, padding: int, by_frequency: bool
) -> Tensor:
    g, wide = widened(g), out._replace(dtype=working(out.dtype))
    if by_frequency:
        seen = scattered(wide.full((count,), 0), wide.full((), 1), [index], Ops.ADD)
        g = g / rows(seen, index).unsqueeze(-1)
    index = index.eq(padding).where(-1, index) if padding >= 0 else index
    return scattered(wide.full((count, g.shape[-1]), 0), g, [index], Ops.ADD)


@lowers(aten.index_select)
def _index_select(out: Out, x: Tensor, dim: int, index: Tensor) -> Tensor:
    if index.ndim > 1:
        raise IndexError("index_select(): Index is supposed to be a vector")
    picks = checked(index, x, dim).reshape(-1)
    found = rows(_at_least_1d(x).transpose(0, dim), picks).transpose(0, dim)
    return found if x.ndim else found.reshape(())


@lowers(aten.gather)
def _gather(out: Out, x: Tensor, dim: int, index: Tensor, _: bool) -> Tensor:
    if index.numel() == 0:
        return out.full(index.shape, 0)
    picks = _at_least_1d(checked(index, x, dim))
    return _at_least_1d(x).gather(dim, picks, strict=False).reshape(index.shape)


@lowers(aten.scatter_reduce)
def _scatter_reduce(
    out: Out, x: Tensor, dim: int, index: Tensor, source: Any, how: str | None, own: bool = True
) -> Tensor:
    if index.numel() == 0:
        return x
    whole, picks = _at_least_1d(x), _at_least_1d(checked(index, x, dim))
    source = operand(source, x.dtype, x.device)
    if how is None:
        return whole.scatter(dim, picks, source, strict=False).reshape(x.shape)
    found = whole.scatter_reduce(dim, picks, source, how, own, strict=False)
    if how in ("amax", "amin") and x.dtype.is_float:  # whose maximum may drop a NaN
        nans = (
            whole.isnan().int().scatter_reduce(dim, picks, source.isnan().int(), "amax", own, False)
        )
        found = nans.eq(0).where(found, math.nan)
    return found.reshape(x.shape)


@lowers(aten.scatter)
def _scatter(out: Out, x: Tensor, dim: int, index: Tensor, source: Any, how: str = "") -> Tensor:
    return _scatter_reduce(out, x, dim, index, source, {"add": "sum", "multiply": "prod"}.get(how))


@lowers(aten.scatter_add)
def _scatter_add(out: Out, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scatter_reduce(out, x, dim, index, source, "sum")


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8, dtypes.bool, dtypes.uint8)


def _has_mask(_: object, indices: Sequence[Any], *__: Any) -> bool:
    return any(map(_is_mask, indices))


def _entries(indices: Indices) -> tuple[Any, ...]:
    return tuple(slice(None) if x is None else x.bool() if _is_mask(x) else x for x in indices)


@lowers(aten.index.Tensor, aten._unsafe_index, reads_data=_has_mask)
def _index(out: Out, x: Tensor, indices: Indices) -> Tensor:
    return x[_entries(indices)]


def _only_fills(indices: Sequence[Any], values: Any) -> bool:
    """Whether one value goes under one mask, so that the mask's count does not matter."""
    given = [each for each in indices if each is not None]
    return len(given) == 1 and _is_mask(given[0]) and values.ndim == 0


def _counts_a_mask(x: object, indices: Sequence[Any], values: Any, *_: Any) -> bool:
    return _has_mask(x, indices) and not _only_fills(indices, values)


@lowers(aten.index_put, aten._unsafe_index_put, aten._index_put_impl, reads_data=_counts_a_mask)
def _index_put(
    out: Out, x: Tensor, indices: Indices, values: Tensor, adds: bool, *_: Any
) -> Tensor:
    values = converted(values, x.dtype)
    if not adds:
        (result := x.clone())[_entries(indices)] = values
        return result
    if _only_fills(indices, values):
        return x + _index_put(out, x.zeros_like(), indices, values, False)
    picks = _picks(x, indices)
    others = [axis for axis in range(x.ndim) if axis not in picks]
    order, rank = [*picks, *others], max(each.ndim for each in picks.values())
    before = min(picks) if max(picks) - min(picks) < len(picks) else 0
    spread = widened(values).expand(x[_entries(indices)].shape)
    moved = [*range(before, before + rank), *range(before), *range(before + rank, spread.ndim)]
    total = scattered(widened(x).permute(order), spread.permute(moved), [*picks.values()], Ops.ADD)
    return total.permute(inverse(order))


def _picks(x: Tensor, indices: Indices) -> dict[int, Tensor]:
    """The checked positions on each axis that is indexed."""
    picks, axis = {}, 0
    for index in indices:
        if index is None:
            axis += 1
            continue
        for column in index.nonzero().T if _is_mask(index) else [index]:
            picks[axis] = checked((column < 0).where(column + x.shape[axis], column), x, axis)
            axis += 1
    return picks


@lowers(aten.nonzero, reads_data=always)
def _nonzero(out: Out, x: Tensor) -> Tensor:
    return x.nonzero().long()


@lowers(aten.masked_select, reads_data=always)
def _masked_select(out: Out, x: Tensor, mask: Tensor) -> Tensor:
    return x.masked_select(mask)


@lowers(aten.nonzero_static)
def _nonzero_static(out: Out, x: Tensor, size: int, fill: int) -> Tensor:
    return x.nonzero(size, fill) if x.numel() else out.full((size, x.ndim), fill)


@lowers(aten.masked_scatter)
def _masked_scatter(out: Out, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if mask.dtype is not dtypes.bool:
        raise RuntimeError(f"masked_scatter only supports boolean masks, not {mask.dtype.name}")
    mask = mask.expand(mask.where(x, x).shape)
    places = mask.flatten().int().cumsum().reshape(mask.shape) - 1
    message = "Number of elements of source < number of ones in mask"
    found = mask.where(rows(source.flatten(), places), x)
    return require(found, places < source.numel(), message)


@lowers(aten.masked_scatter_backward)
def _masked_scatter_backward(out: Out, g: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    mask = mask.expand(g.shape).flatten()
    places = mask.where(mask.int().cumsum() - 1, -1)
    return scattered(out.full(shape, 0).flatten(), g.flatten(), [places], None).reshape(shape)


@lowers(aten.put)
def _put(out: Out, x: Tensor, index: Tensor, source: Tensor, adds: bool) -> Tensor:
    if index.numel() != source.numel():
        raise IndexError("put: source and index must have the same number of elements")
    if index.dtype is not dtypes.int64 or source.dtype is not x.dtype:
        raise RuntimeError("put: index must be of int64, and source of the tensor's dtype")
    return _index_put(out, x.flatten(), [index.flatten()], source.flatten(), adds).reshape(x.shape)


def _check_slices(x: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    """That `source` holds a slice of `x` for each index."""
    whole, axis = _at_least_1d(x), dim % max(x.ndim, 1)
    fits = (*whole.shape[:axis], index.numel(), *whole.shape[axis + 1 :])
    if index.ndim > 1 or _at_least_1d(source).shape != fits or source.dtype is not x.dtype:
        raise IndexError(f"expected a vector of indices and a {x.dtype.name} source of {fits}")


def _with_slices(x: Tensor, dim: int, index: Tensor, source: Tensor, how: Ops | None) -> Tensor:
    whole, source = (_at_least_1d(each).transpose(0, dim) for each in (x, source))
    found = scattered(whole, source, [checked(index, x, dim).reshape(-1)], how)
    return found.transpose(0, dim).reshape(x.shape)


@lowers(aten.index_add)
def _index_add(out: Out, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float) -> Any:
    _check_slices(x, dim, index, source)
    x, source = widened(x), widened(source)
    source = source if alpha == 1 else source * scalar(alpha, source.dtype)
    return _with_slices(x, dim, index, source, Ops.MAX if x.dtype is dtypes.bool else Ops.ADD)


@lowers(aten.index_copy)
def _index_copy(out: Out, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    _check_slices(x, dim, index, source)
    return _with_slices(x, dim, index, source, None)


@lowers(aten.index_fill)
def _index_fill(out: Out, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    whole = _at_least_1d(x).transpose(0, dim)
    (picks,) = _picks(whole, [index.reshape(-1)]).values()
    marks = Out(dtypes.int32, x.device)
    is_filled = scattered(marks.full(whole.shape[:1], 0), marks.full((), 1), [picks], None)
    is_filled = is_filled.reshape(-1, *[1] * (whole.ndim - 1)).transpose(0, dim) > 0
    return is_filled.where(operand(value, x.dtype, x.device), x).reshape(x.shape)


@lowers(aten.index_reduce)
def _index_reduce(out: Out, x: Tensor, dim: int, index: Tensor, source: Tensor, *how: Any) -> Any:
    _check_slices(x, dim, index, source)
    if how[0] == "sum":
        raise RuntimeError("index_reduce(): Expected reduce to be one of prod, mean, amax or amin")
    source = _at_least_1d(source)
    index = index.reshape(-1, *[1] * (source.ndim - 1 - dim % source.ndim)).expand(source.shape)
    return _scatter_reduce(out, x, dim, index, source, *how)
