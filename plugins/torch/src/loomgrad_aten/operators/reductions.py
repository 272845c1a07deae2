"""Reductions, scans and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from loomgrad import Tensor, dtypes
from loomgrad_aten.dtypes import converted, widened, widest, working
from loomgrad_aten.table import Out, aten, lowers

Dims = Sequence[int] | int | None


def axes_of(x: Tensor, dims: Dims) -> tuple[int, ...]:
    """No dims stand for all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return tuple(each % x.ndim for each in listed) if x.ndim else ()


def _accumulated(out: Out, x: Tensor) -> Tensor:
    return widened(converted(x, out.dtype))


@lowers(aten.sum)
def _sum(out: Out, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return _accumulated(out, x).sum(axes_of(x, dims), keepdim)


@lowers(aten.mean)
def _mean(out: Out, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return converted(x, working(out.dtype)).mean(axes_of(x, dims), keepdim)


@lowers(aten.prod)
def _prod(out: Out, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return _accumulated(out, x).prod(axes_of(x, dims), keepdim)


@lowers(aten.any)
def _any(out: Out, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    if dims == []:
        return x.bool()
    return x.any(axes_of(x, dims), keepdim) if x.numel() else x.sum(axes_of(x, dims), keepdim) > 0


@lowers(aten.all)
def _all(out: Out, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return ~_any(out, x.logical_not(), dims, keepdim)


def _with_nan(best: Tensor, x: Tensor, axes: tuple[int, ...], keepdim: bool) -> Tensor:
    """loomgrad's maximum may drop a NaN, which PyTorch's never does."""
    return x.isnan().any(axes, keepdim).where(math.nan, best) if x.dtype.is_float else best


@lowers(aten.amax, aten.max.default)
def amax(out: Out, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return _with_nan(x.max(axes := axes_of(x, dims), keepdim), x, axes, keepdim)


@lowers(aten.amin, aten.min.default)
def amin(out: Out, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return _with_nan(x.min(axes := axes_of(x, dims), keepdim), x, axes, keepdim)


def _first_of(best: Tensor, x: Tensor, dim: int, keepdim: bool) -> Tensor:
    """The first place of `best`, which keeps its axis. A NaN is equal to itself."""
    if not x.ndim:
        return x.zeros_like(dtype=dtypes.int32)
    places = positions(x, dim)
    return (x.eq(best) | x.isnan()).where(places, x.shape[dim]).min(dim, keepdim)


def positions(x: Tensor, dim: int) -> Tensor:
    """The index along `dim`, in a shape that broadcasts to that of `x`."""
    size = x.shape[dim]
    kind = dtypes.int32 if size < 2**31 else dtypes.int64
    trailing = (1,) * (x.ndim - 1 - dim % x.ndim)
    return Tensor.arange(size, dtype=kind, device=x.device).reshape(size, *trailing)


@lowers(aten.max.dim)
def _max(out: Out, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    places = _first_of(amax(out, x, dim, True), x, dim, keepdim)
    return amax(out, x, dim, keepdim), places


@lowers(aten.min.dim)
def _min(out: Out, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    places = _first_of(amin(out, x, dim, True), x, dim, keepdim)
    return amin(out, x, dim, keepdim), places


def _position(extreme: Any, out: Out, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    found: Tensor = extreme(out, x.flatten() if dim is None else x, dim or 0, keepdim)[1]
    return found.reshape((1,) * x.ndim) if dim is None and keepdim else found


@lowers(aten.argmax)
def _argmax(out: Out, *args: Any) -> Tensor:
    return _position(_max, out, *args)


@lowers(aten.argmin)
def _argmin(out: Out, *args: Any) -> Tensor:
    return _position(_min, out, *args)


@lowers(aten.var_mean.correction)
def _var_mean(
    out: Out, x: Tensor, dims: Dims, correction: float | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    if not x.dtype.is_float:
        raise RuntimeError("std and var only support floating point and complex dtypes")
    given: Any = 1 if correction is None else correction
    return widened(x).var_mean(axes_of(x, dims), keepdim, given)


@lowers(aten.var.correction)
def _var(out: Out, *args: Any) -> Tensor:
    return _var_mean(out, *args)[0]


@lowers(aten.cumsum)
def _cumsum(out: Out, x: Tensor, dim: int) -> Tensor:
    return _accumulated(out, x).cumsum(dim)


@lowers(aten.cumprod)
def _cumprod(out: Out, x: Tensor, dim: int) -> Tensor:
    return _accumulated(out, x).cumprod(dim)


@lowers(aten.logcumsumexp, aten._logcumsumexp)
def _logcumsumexp(out: Out, x: Tensor, dim: int) -> Tensor:
    return widest(x).logcumsumexp(dim)  # its gradient magnifies any rounding


@lowers(aten.sort)
def _sort(out: Out, x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return x.sort(*args[-2:])  # it is always stable


@lowers(aten.topk)
def _topk(out: Out, x: Tensor, k: int, dim: int, largest: bool, _: bool) -> tuple[Tensor, Tensor]:
    return x.topk(k, dim, largest)
