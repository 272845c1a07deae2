"""Reductions, and the normalisations that are built on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self, TypeAlias

from loomgrad.dtype import DType, DTypeLike, accumulator_of, dtypes, least_upper_float, to_dtype
from loomgrad.tensor.elementwise import Elementwise
from loomgrad.uop import tensors
from loomgrad.uop.node import UOp
from loomgrad.uop.op import Ops
from loomgrad.uop.shapes import capacity, product

Axes: TypeAlias = int | Sequence[int] | None


class Reductions(Elementwise):
    def _reduce(self, op: Ops, axis: Axes, keepdim: bool, within: DType, result: DType) -> Self:
        axes = self._axes(axis)
        node = tensors.reduce(self._node.cast(within), op, axes).cast(result)
        kept = tuple(size for each, size in enumerate(self.shape) if each not in axes)
        return self._derive(node if keepdim else tensors.reshape(node, kept))

    def _sum_dtypes(self, dtype: DTypeLike | None) -> tuple[DType, DType]:
        """The dtype in which a sum is kept, and that of its result."""
        if dtype is not None:
            asked = to_dtype(dtype)
            return accumulator_of(asked) if asked.is_float else asked, asked
        wide = accumulator_of(self.dtype)
        return wide, self.dtype if self.dtype.is_float else wide

    def sum(self, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None) -> Self:
        """The sum, kept in at least 32 bits."""
        return self._reduce(Ops.ADD, axis, keepdim, *self._sum_dtypes(dtype))

    def _extreme(self, op: Ops, axis: Axes, keepdim: bool) -> Self:
        within = accumulator_of(self.dtype) if self.dtype.is_float else self.dtype
        return self._reduce(op, axis, keepdim, within, self.dtype)

    def max(self, axis: Axes = None, keepdim: bool = False) -> Self:
        """The largest element, or NaN if there is one. Ties share the gradient."""
        return self._extreme(Ops.MAX, axis, keepdim)

    def min(self, axis: Axes = None, keepdim: bool = False) -> Self:
        """The smallest element, or NaN if there is one. Ties share the gradient."""
        return self._extreme(Ops.MIN, axis, keepdim)

    def _count(self, axis: Axes) -> int | UOp:
        return product(self.shape[each] for each in self._axes(axis))

    def mean(self, axis: Axes = None, keepdim: bool = False) -> Self:
        """The arithmetic mean."""
        return (self._as_float().sum(axis, keepdim) / self._count(axis))._rounded_like(self)

    def var_mean(
        self, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> tuple[Self, Self]:
        """`var` and `mean`."""
        return self.var(axis, keepdim, correction), self.mean(axis, keepdim)

    def var(self, axis: Axes = None, keepdim: bool = False, correction: float = 1) -> Self:
        """The variance, with `correction` taken off the number of elements."""
        x = self._as_float()
        squares = (x - x.mean(axis, keepdim=True)).square().sum(axis, keepdim)
        count = self._count(axis)
        if isinstance(count, int):
            return (squares / max(count - correction, 0))._rounded_like(self)
        return (squares / (count.cast(x.dtype) - correction).maximum(0))._rounded_like(self)

    def std(self, axis: Axes = None, keepdim: bool = False, correction: float = 1) -> Self:
        """The square root of `var`. Where it is 0, so is its gradient."""
        return self._as_float().var(axis, keepdim, correction)._root_of_sum()._rounded_like(self)

    def _root_of_sum(self) -> Self:
        """`sqrt` of a sum of squares, whose gradient at 0 is taken to be 0."""
        zero = self == 0
        return zero.where(0, zero.where(1, self).sqrt())

    def std_mean(
        self, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> tuple[Self, Self]:
        """`std` and `mean`."""
        return self.std(axis, keepdim, correction), self.mean(axis, keepdim)

    def _position_of(self, op: Ops, axis: int | None, keepdim: bool) -> Self:
        if axis is None or not self.ndim:
            position = self.flatten()._position_of(op, 0, False)
            return position.reshape((1,) * self.ndim) if keepdim else position
        axis = self._axis(axis)
        if self.shape[axis] == 0:
            raise IndexError(f"axis {axis} of shape {self.shape} has no elements to choose from")
        x, best = self._node, self._extreme(op, axis, keepdim=True)._node
        dtype = dtypes.int32 if capacity([self.shape[axis]]) <= 1 << 31 else dtypes.int64
        chosen = (x.eq(best) | x.ne(x)).where(
            tensors.positions(self.shape, axis).cast(dtype), dtype.max
        )
        return self._derive(chosen).min(axis, keepdim)

    def argmax(self, axis: int | None = None, keepdim: bool = False) -> Self:
        """The position of the first largest element, or of the first NaN."""
        return self._position_of(Ops.MAX, axis, keepdim)

    def argmin(self, axis: int | None = None, keepdim: bool = False) -> Self:
        """The position of the first smallest element, or of the first NaN."""
        return self._position_of(Ops.MIN, axis, keepdim)

    def _scan(self, op: Ops, axis: int, within: DType, result: DType) -> Self:
        axis, x = self._axis(axis), self._node.cast(within)
        return self._derive((tensors.scan(x, op, axis) if self.ndim else x).cast(result))

    def cumsum(self, axis: int = 0) -> Self:
        """The running sum."""
        return self._scan(Ops.ADD, axis, *self._sum_dtypes(None))

    def cummax(self, axis: int = 0) -> Self:
        """The running maximum."""
        return self._scan(Ops.MAX, axis, accumulator_of(self.dtype), self.dtype)

    def _below_max(self, axis: Axes, dtype: DTypeLike | None) -> tuple[Self, Self, DType]:
        """The float input, its distance below its maximum, and the dtype of the result."""
        given = self if dtype is None else self.cast(dtype)
        x = given._as_float()
        return x, x - x.detach().max(axis, keepdim=True), least_upper_float(given.dtype)

    def softmax(self, axis: Axes = -1, dtype: DTypeLike | None = None) -> Self:
        """exp(x), scaled to sum to 1."""
        x, shifted, result = self._below_max(axis, dtype)
        powers = shifted.exp()
        value = powers * powers.sum(axis, keepdim=True).reciprocal()
        return value._with_gradient(_softmax_gradient, x, axis=axis).cast(result)

    def log_softmax(self, axis: Axes = -1, dtype: DTypeLike | None = None) -> Self:
        """The logarithm of `softmax`, without its underflow."""
        x, shifted, result = self._below_max(axis, dtype)
        value = shifted - shifted.exp().sum(axis, keepdim=True).log()
        return value._with_gradient(_log_softmax_gradient, x, axis=axis).cast(result)

    def _standardized(self, axis: Axes, eps: float) -> tuple[Self, Self]:
        """This float tensor with zero mean and unit variance, and the factor that scaled it."""
        centered = self - self.mean(axis, keepdim=True)
        scale = (centered.square().mean(axis, keepdim=True) + eps).rsqrt()
        return centered * scale, scale

    def layernorm(self, axis: Axes = -1, eps: float = 1e-5) -> Self:
        """Zero mean and unit variance over `axis`, with no affine part."""
        x = self._as_float()
        value = x._standardized(axis, eps)[0]
        return value._with_gradient(_layernorm_gradient, x, axis=axis, eps=eps)._rounded_like(self)


def _softmax_gradient(g: Reductions, y: Reductions, _: Reductions, axis: Axes) -> tuple[Reductions]:
    return (y * (g - (g * y).sum(axis, keepdim=True)),)


def _log_softmax_gradient(
    g: Reductions, y: Reductions, _: Reductions, axis: Axes
) -> tuple[Reductions]:
    return (g - y.exp() * g.sum(axis, keepdim=True),)


def _layernorm_gradient(
    g: Reductions, _: Reductions, x: Reductions, axis: Axes, eps: float
) -> tuple[Reductions]:
    y, scale = x._standardized(axis, eps)
    return ((g - g.mean(axis, keepdim=True) - y * (g * y).mean(axis, keepdim=True)) * scale,)
