"""Reductions, scans and products."""

from __future__ import annotations

import math
from typing import Any, Self

import numpy as np

from loomgrad.backend import DType, dtypes
from loomgrad_conformance.reference.pointwise import Pointwise
from loomgrad_conformance.reference.tape import Node, Values
from loomgrad_conformance.reference.views import held


def _sum_dtype(dtype: DType) -> DType:
    if dtype.is_float:
        return dtype
    return max(dtype, dtypes.uint32 if dtype.kind == "unsigned" else dtypes.int32)


class Reductions(Pointwise):
    def _axes(self, axis: Any) -> tuple[int, ...]:
        if axis is None or not self.ndim:
            return tuple(range(self.ndim))
        return tuple(int(each) % self.ndim for each in np.atleast_1d(axis))

    def _reduced(self, node: Node, axis: Any, keepdim: bool, dtype: DType | None = None) -> Self:
        result = self._new(node, dtype)
        kept = [size for at, size in enumerate(self.shape) if at not in self._axes(axis)]
        return result if keepdim else result.reshape(kept).clone()

    def sum(self, axis: Any = None, keepdim: bool = False) -> Self:
        x, dtype = self.node, _sum_dtype(self.dtype)
        total = held(x.value.sum(self._axes(axis), keepdims=True), dtype)
        return self._reduced(Node(total, (x, np.asarray)), axis, keepdim, dtype)

    def prod(self, axis: Any = None, keepdim: bool = False) -> Self:
        """The gradient holds only where no element is zero."""
        x = self.node
        total = held(x.value.prod(self._axes(axis), keepdims=True), self.dtype)
        return self._reduced(Node(total, (x, lambda g: g * total / x.value)), axis, keepdim)

    def _extreme(self, function: Any, axis: Any, keepdim: bool) -> Self:
        x, axes = self.node, self._axes(axis)
        best = function(x.value, axes, keepdims=True)
        ties = np.asarray(x.value == best)
        node = Node(best, (x, lambda g: g * ties / ties.sum(axes, keepdims=True)))
        return self._reduced(node, axis, keepdim)

    def max(self, axis: Any = None, keepdim: bool = False) -> Self:
        return self._extreme(np.max, axis, keepdim)

    def min(self, axis: Any = None, keepdim: bool = False) -> Self:
        return self._extreme(np.min, axis, keepdim)

    def any(self, axis: Any = None, keepdim: bool = False) -> Self:
        return self.cast(dtypes.bool).max(axis, keepdim)

    def all(self, axis: Any = None, keepdim: bool = False) -> Self:
        return self.cast(dtypes.bool).min(axis, keepdim)

    def argmax(self, axis: Any = None, keepdim: bool = False) -> Self:
        return self.of(np.asarray(self.numpy().argmax(axis, keepdims=keepdim), np.int32))

    def argmin(self, axis: Any = None, keepdim: bool = False) -> Self:
        return self.of(np.asarray(self.numpy().argmin(axis, keepdims=keepdim), np.int32))

    def _count(self, axis: Any) -> int:
        return math.prod(self.shape[each] for each in self._axes(axis))

    def _divided(self, count: Any) -> Self:
        return self._unary(lambda x: x / count, lambda _: 1 / count)

    def mean(self, axis: Any = None, keepdim: bool = False) -> Self:
        return self.floating().sum(axis, keepdim)._divided(self._count(axis))

    def var(self: Any, axis: Any = None, keepdim: bool = False, correction: int = 1) -> Any:
        squares = (self - self.mean(axis, keepdim=True)).square()
        return squares.sum(axis, keepdim)._divided(self._count(axis) - correction)

    def std(self, axis: Any = None, keepdim: bool = False) -> Any:
        return self.var(axis, keepdim).sqrt()

    def logsumexp(self: Any, axis: Any = None, keepdim: bool = False) -> Any:
        below = self - self.detach().max(axis, keepdim=True)
        return below.exp().sum(axis, keepdim).log() + self.detach().max(axis, keepdim)

    def cumsum(self, axis: int = 0) -> Self:
        x, dtype = self.node, _sum_dtype(self.dtype)
        edge = x, lambda g: np.flip(np.flip(g, axis).cumsum(axis), axis)
        return self._new(Node(held(x.value.cumsum(axis), dtype), edge), dtype)

    def cumprod(self, axis: int) -> Self:
        """Has no gradient, nor has `cummax`."""
        return self._new(Node(held(self.numpy().cumprod(axis), self.dtype)))

    def logcumsumexp(self: Any, axis: int = 0) -> Any:
        """For values whose exponentials fit a float64."""
        return self.exp().cumsum(axis).log()

    def cummax(self, axis: int = 0) -> Self:
        return self._new(Node(np.maximum.accumulate(self.numpy(), axis)))

    def scatter_reduce(self, dim: int, index: Self, src: Self, reduce: str) -> Self:
        """Only a sum has a gradient."""
        base = self.clone()
        positions, x, new = base._along(dim, index), base.node, src.node
        combine = {"sum": np.add, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}
        value = x.value.flatten()
        combine[reduce].at(value, positions, new.value)
        value = value.reshape(self.shape)
        if reduce != "sum":
            return self._new(Node(value))
        return self._new(Node(value, (x, np.asarray), (new, lambda g: g.ravel()[positions])))

    @staticmethod
    def einsum(formula: str, left: Any, right: Any) -> Any:
        """Each letter must be in at least two of the three terms."""
        first, second = left._promote(left, right)
        a, b = first.node, second.node
        one, two, out = formula.replace("->", ",").split(",")

        def product(formula: str, x: Values, y: Values) -> Any:
            return np.einsum(formula, x, y, optimize=True)

        return first._new(
            Node(
                held(product(formula, a.value, b.value), first.dtype),
                (a, lambda g: product(f"{out},{two}->{one}", g, b.value)),
                (b, lambda g: product(f"{out},{one}->{two}", g, a.value)),
            )
        )

    def matmul(self, other: Self) -> Any:
        if self.shape[-1] != other.shape[-min(other.ndim, 2)]:
            raise ValueError(f"cannot multiply {self.shape} and {other.shape}")
        batch = np.broadcast_shapes(self.shape[:-2], other.shape[:-2])
        a, b = (each.expand(*batch, *each.shape[-2:]) for each in (self, other))
        z, m, n = "abcdef"[: len(batch)], "m" * (self.ndim > 1), "n" * (other.ndim > 1)
        return self.einsum(f"{z}{m}k,{z}k{n}->{z}{m}{n}", a, b)

    __matmul__ = dot = matmul
