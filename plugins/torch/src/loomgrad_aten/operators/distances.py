"""Distances between rows, and their gradients."""

from __future__ import annotations

import math

from loomgrad import Tensor
from loomgrad.backend import Ops
from loomgrad_aten.dtypes import widened
from loomgrad_aten.operators.indexing import rows, scattered
from loomgrad_aten.operators.reductions import amax, positions
from loomgrad_aten.table import Out, aten, lowers


def _norm(out: Out, x: Tensor, p: float) -> Tensor:
    if p == 0 or not x.numel():
        return x.sign().abs().sum(-1)
    return amax(out, x.abs(), -1) if p == math.inf else x.abs().pow(p).sum(-1).pow(1 / p)


def _slopes(g: Tensor, x: Tensor, norm: Tensor, p: float) -> Tensor:
    """The gradient of `_norm`, which is zero where it has none."""
    g, norm = widened(g).unsqueeze(-1), widened(norm).unsqueeze(-1)
    share = x.abs() == norm if p == math.inf else (x.abs() / norm).pow(p - 1) if p else 0
    return (x.eq(0) | norm.eq(0)).where(0, x.sign() * g * share)


def _differences(a: Tensor, b: Tensor) -> Tensor:
    return widened(a).unsqueeze(-2) - widened(b).unsqueeze(-3)


@lowers(aten._cdist_forward)
def _cdist(out: Out, a: Tensor, b: Tensor, p: float, _: object) -> Tensor:
    return _norm(out, _differences(a, b), p)


@lowers(aten._cdist_backward)
def _cdist_backward(out: Out, g: Tensor, a: Tensor, b: Tensor, p: float, norm: Tensor) -> Tensor:
    return _slopes(g, _differences(a, b), norm, p).sum(-2)


def _pair_numbers(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Two rows, and the place of their pair in the upper triangle."""
    count, first = x.shape[0], positions(x, 0).long()
    low, high = first.minimum(first.T), first.maximum(first.T)
    return first, first.T, low * count - (low + 1) * (low + 2) // 2 + high


@lowers(aten._pdist_forward)
def _pdist(out: Out, x: Tensor, p: float) -> Tensor:
    first, second, places = _pair_numbers(x)
    places, count = (first < second).where(places, -1), x.shape[0]
    zeros = Out(places.dtype, x.device).full((count * (count - 1) // 2,), 0)
    a, b = (
        scattered(zeros, each.expand(places.shape), [places], Ops.ADD) for each in (first, second)
    )
    return _norm(out, rows(widened(x), a) - rows(widened(x), b), p)


@lowers(aten._pdist_backward)
def _pdist_backward(out: Out, g: Tensor, x: Tensor, p: float, norm: Tensor) -> Tensor:
    if not g.numel():
        return x.zeros_like()
    places = _pair_numbers(x)[2]
    return _cdist_backward(out, rows(g, places), x, x, p, rows(norm, places))
