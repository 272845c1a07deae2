"""Matrix products. Each is a sum of a product, which the compiler recognises."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from loomgrad.dtype import DTypeLike, accumulator_of, least_upper_dtype, to_dtype
from loomgrad.tensor.distributions import Distributions
from loomgrad.uop import tensors
from loomgrad.uop.op import Ops


class Products(Distributions):
    def _sum_of_products(
        self,
        other: Self,
        axes: Sequence[int],
        dtype: DTypeLike | None = None,
        bias: Self | None = None,
    ) -> Self:
        """Broadcasts, multiplies, sums `axes` away and adds `bias`, rounding once."""
        common = least_upper_dtype(self.dtype, other.dtype)
        result = common if dtype is None else to_dtype(dtype)
        wide = accumulator_of(least_upper_dtype(common, result))
        terms = self._node.cast(common).cast(wide) * other._node.cast(common).cast(wide)
        summed = [axis % len(terms.shape) for axis in axes]
        kept = tuple(size for axis, size in enumerate(terms.shape) if axis not in summed)
        total = tensors.reduce(terms, Ops.ADD, summed)
        if bias is None:
            return self._derive(tensors.reshape(total.cast(result), kept), other)
        biased = self._derive(tensors.reshape(total, kept), other) + bias
        return biased.cast(least_upper_dtype(result, bias.dtype) if dtype is None else result)

    def dot(self, w: Self, dtype: DTypeLike | None = None) -> Self:
        """The matrix product, with NumPy's rules for vectors and batches.

        >>> Tensor([[1, 2], [3, 4]]).dot(Tensor([1, 10])).tolist()
        [21, 43]
        """
        return self._dot(w, dtype)

    image_dot = dot

    def _dot(self, w: Self, dtype: DTypeLike | None, bias: Self | None = None) -> Self:
        if not self.ndim or not w.ndim or self.shape[-1] != w.shape[-min(w.ndim, 2)]:
            raise RuntimeError(f"cannot multiply matrices of shapes {self.shape} and {w.shape}")
        if w.ndim == 1:
            return self._sum_of_products(w, [-1], dtype, bias)
        columns = w.transpose(-1, -2)
        if self.ndim == 1:
            return self._sum_of_products(columns, [-1], dtype, bias)
        return self.unsqueeze(-2)._sum_of_products(columns.unsqueeze(-3), [-1], dtype, bias)

    def matmul(self, x: Self, reverse: bool = False, dtype: DTypeLike | None = None) -> Self:
        """`dot`, or with `reverse` that of `x` and this tensor.

        >>> Tensor([[1, 2], [3, 4]]).matmul(Tensor([1, 10]), reverse=True).tolist()
        [31, 42]
        """
        return x.dot(self, dtype) if reverse else self.dot(x, dtype)

    def __matmul__(self, x: Self) -> Self:
        return self.dot(x)

    def __rmatmul__(self, x: Self) -> Self:
        return x.dot(self)

    def __imatmul__(self, x: Self) -> Self:
        return self.assign(self.dot(x))
