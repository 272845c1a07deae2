"""Sums, extremes and statistics over axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self, TypeAlias, TypeVar

import numpy as np

from loomgrad.dtype import DType, DTypeLike, accumulator_of, dtypes, to_dtype
from loomgrad.tensor.activations import Activations
from loomgrad.tensor.promotion import Operand
from loomgrad.uop import tensors
from loomgrad.uop.args import Size
from loomgrad.uop.node import UOp
from loomgrad.uop.op import Ops
from loomgrad.uop.shapes import product, upper

Axes: TypeAlias = int | Sequence[int] | None
T = TypeVar("T", bound=Activations)


def as_positions(found: T, size: Size) -> T:
    """Clamps what lies on an axis already, so that its use as an index is seen to need no check."""
    return found._derive(found._node.maximum(0).alu(Ops.MIN, max(upper(size) - 1, 0)))


def position_dtype(size: Size) -> DType:
    """The dtype of positions on an axis of this size."""
    return dtypes.int32 if upper(size) <= 1 << 31 else dtypes.int64


class Reductions(Activations):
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
        """The sum, kept in at least 32 bits.

        >>> Tensor([[1, 2], [3, 4]]).sum(0).tolist()
        [4, 6]
        """
        return self._reduce(Ops.ADD, axis, keepdim, *self._sum_dtypes(dtype))

    def prod(
        self, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None
    ) -> Self:
        """The product, in this tensor's dtype unless another is given.

        >>> Tensor([[1, 2], [3, 4]]).prod(0).tolist()
        [3, 8]
        """
        result = to_dtype(dtype or self.dtype)
        return self._reduce(Ops.MUL, axis, keepdim, accumulator_of(result), result)

    def _extreme(self, op: Ops, axis: Axes, keepdim: bool) -> Self:
        within = accumulator_of(self.dtype) if self.dtype.is_float else self.dtype
        return self._reduce(op, axis, keepdim, within, self.dtype)

    def max(self, axis: Axes = None, keepdim: bool = False) -> Self:
        """The largest element, or NaN if there is one. Ties share the gradient.

        >>> Tensor([[1, 2], [3, 4]]).max(1).tolist()
        [2, 4]
        """
        return self._extreme(Ops.MAX, axis, keepdim)

    def min(self, axis: Axes = None, keepdim: bool = False) -> Self:
        """The smallest element, or NaN if there is one. Ties share the gradient.

        >>> Tensor([[1, 2], [3, 4]]).min().item()
        1
        """
        return self._extreme(Ops.MIN, axis, keepdim)

    def any(self, axis: Axes = None, keepdim: bool = False) -> Self:
        """Whether some element is not zero.

        >>> Tensor([0, 2]).any().item()
        True
        """
        return self.bool().max(axis, keepdim)

    def all(self, axis: Axes = None, keepdim: bool = False) -> Self:
        """Whether no element is zero.

        >>> Tensor([0, 2]).all().item()
        False
        """
        return self.bool().min(axis, keepdim)

    def allclose(
        self, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> np.bool_:
        """Whether `isclose` holds everywhere, computed now.

        >>> print(Tensor([1.0, 2.0]).allclose(Tensor([1.0, 2.000001])))
        True
        """
        return np.bool_(self.isclose(other, rtol, atol, equal_nan).all().item())

    def logsumexp(self, axis: Axes = None, keepdim: bool = False) -> Self:
        """The logarithm of the sum of exp(x), without overflow.

        >>> round(Tensor([1000.0, 1000.0]).logsumexp().item(), 2)
        1000.69
        """
        x = self._as_float()
        top = x.detach().max(axis, keepdim=True)
        top = top.isfinite().where(top, 0)
        total = (x - top).exp().sum(axis, keepdim).log()
        return (total + top.reshape(total.shape))._rounded_like(self)

    def _count(self, axis: Axes) -> int | UOp:
        return product(self.shape[each] for each in self._axes(axis))

    def mean(self, axis: Axes = None, keepdim: bool = False) -> Self:
        """The arithmetic mean.

        >>> Tensor([1, 2]).mean().item()
        1.5
        """
        return (self._as_float().sum(axis, keepdim) / self._count(axis))._rounded_like(self)

    def var_mean(
        self, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> tuple[Self, Self]:
        """`var` and `mean`.

        >>> [each.item() for each in Tensor([1, 3]).var_mean()]
        [2.0, 2.0]
        """
        return self.var(axis, keepdim, correction), self.mean(axis, keepdim)

    def var(self, axis: Axes = None, keepdim: bool = False, correction: float = 1) -> Self:
        """The variance, with `correction` taken off the number of elements.

        >>> Tensor([1, 3]).var(correction=0).item()
        1.0
        """
        x = self._as_float()
        squares = (x - x.mean(axis, keepdim=True)).square().sum(axis, keepdim)
        count = self._count(axis)
        if isinstance(count, int):
            return (squares / max(count - correction, 0))._rounded_like(self)
        return (squares / (count.cast(x.dtype) - correction).maximum(0))._rounded_like(self)

    def std(self, axis: Axes = None, keepdim: bool = False, correction: float = 1) -> Self:
        """The square root of `var`. Where it is 0, so is its gradient.

        >>> Tensor([1, 3, 5]).std().item()
        2.0
        """
        return self._as_float().var(axis, keepdim, correction)._root_of_sum()._rounded_like(self)

    def _root_of_sum(self) -> Self:
        """`sqrt` of a sum of squares, whose gradient at 0 is taken to be 0."""
        zero = self.eq(0)
        return zero.where(0, zero.where(1, self).sqrt())

    def std_mean(
        self, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> tuple[Self, Self]:
        """`std` and `mean`.

        >>> [each.item() for each in Tensor([1, 3, 5]).std_mean()]
        [2.0, 3.0]
        """
        return self.std(axis, keepdim, correction), self.mean(axis, keepdim)

    def _position_of(self, op: Ops, axis: int | None, keepdim: bool) -> Self:
        if axis is None or not self.ndim:
            position = self.flatten()._position_of(op, 0, False)
            return position.reshape((1,) * self.ndim) if keepdim else position
        axis = self._axis(axis)
        if self.shape[axis] == 0:
            raise IndexError(f"axis {axis} of shape {self.shape} has no elements to choose from")
        x, best = self._node, self._extreme(op, axis, keepdim=True)._node
        dtype = position_dtype(self.shape[axis])
        chosen = (x.eq(best) | x.ne(x)).where(
            tensors.positions(self.shape, axis).cast(dtype), dtype.max
        )
        return as_positions(self._derive(chosen).min(axis, keepdim), self.shape[axis])

    def argmax(self, axis: int | None = None, keepdim: bool = False) -> Self:
        """The position of the first largest element, or of the first NaN.

        >>> Tensor([1, 5, 5]).argmax().item()
        1
        """
        return self._position_of(Ops.MAX, axis, keepdim)

    def argmin(self, axis: int | None = None, keepdim: bool = False) -> Self:
        """The position of the first smallest element, or of the first NaN.

        >>> Tensor([1, 5, 1]).argmin().item()
        0
        """
        return self._position_of(Ops.MIN, axis, keepdim)
