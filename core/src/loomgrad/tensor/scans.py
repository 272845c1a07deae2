"""Running sums, products and extremes."""

from __future__ import annotations

from typing import Self

from loomgrad.dtype import DType, accumulator_of
from loomgrad.tensor.reductions import Reductions
from loomgrad.tensor.stages import stage_number
from loomgrad.uop import tensors
from loomgrad.uop.op import Ops
from loomgrad.uop.shapes import upper


class Scans(Reductions):
    def _scan(self, op: Ops, axis: int, result: DType) -> Self:
        axis, x = self._axis(axis), self._node.cast(accumulator_of(self.dtype))
        return self._derive((tensors.scan(x, op, axis) if self.ndim else x).cast(result))

    def cumsum(self, axis: int = 0) -> Self:
        """The running sum, in the dtype that `sum` gives.

        >>> Tensor([1, 2, 3]).cumsum().tolist()
        [1, 3, 6]
        """
        return self._scan(Ops.ADD, axis, self._sum_dtypes(None)[1])

    def cumprod(self, axis: int = 0) -> Self:
        """The running product.

        >>> Tensor([2, 3, 4]).cumprod(0).tolist()
        [2, 6, 24]
        """
        return self._scan(Ops.MUL, axis, self.dtype)

    def cummax(self, axis: int = 0) -> Self:
        """The running maximum, without its positions.

        >>> Tensor([2, 1, 3]).cummax().tolist()
        [2, 2, 3]
        """
        return self._scan(Ops.MAX, axis, self.dtype)

    def cummin(self, axis: int = 0) -> Self:
        """The running minimum, without its positions.

        >>> Tensor([2, 3, 1]).cummin().tolist()
        [2, 2, 1]
        """
        return self._scan(Ops.MIN, axis, self.dtype)

    def logcumsumexp(self, axis: int = 0) -> Self:
        """The logarithm of the running sum of exp(x), without overflow or underflow.

        >>> [round(each, 2) for each in Tensor([-500.0, 500.0, 500.0]).logcumsumexp().tolist()]
        [-500.0, 500.0, 500.69]
        """
        axis, x = self._axis(axis), self._as_float()
        length = upper(self.shape[axis]) if self.ndim else 1
        # No one shift suits every prefix, so each stage doubles the run that an element sums.
        for stage in range(max(length - 1, 0).bit_length()):
            reach = stage_number(1 << stage, length)
            x = x.contiguous()
            joined = x.logaddexp(x._take(axis, tensors.iota(self.shape[axis]) - reach))
            alone = tensors.positions(self.shape, axis) < reach
            x = x._derive(alone.where(x._node, joined._node))
        return x._rounded_like(self).clone()
