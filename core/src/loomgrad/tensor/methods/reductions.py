"""Reductions, scans and sorting along axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from loomgrad import ops
from loomgrad.dtype import DType, DTypeLike, accumulator_of, dtypes, to_dtype
from loomgrad.ops.sorting import position_dtype
from loomgrad.runtime.device import Device
from loomgrad.tensor import log_scans
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.methods.arithmetic import Operand
from loomgrad.tensor.tracing import exceeds
from loomgrad.uop import tensors
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import product, upper

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


Axes: TypeAlias = int | Sequence[int] | None


def as_positions(found: Tensor, size: Size) -> Tensor:
    """Clamps what lies on an axis already, so that its use as an index is seen to need no check."""
    return found._derive(found._node.maximum(0).alu(Ops.MIN, max(upper(size) - 1, 0)))


class Reductions(TensorBase):
    def _reduce(
        self: Tensor, op: Ops, axis: Axes, keepdim: bool, within: DType, result: DType
    ) -> Tensor:
        axes = self._axes(axis)
        node = tensors.reduce(self._node.cast(within), op, axes).cast(result)
        kept = tuple(size for each, size in enumerate(self.shape) if each not in axes)
        return self._derive(node if keepdim else tensors.reshape(node, kept))

    def _sum_dtypes(self: Tensor, dtype: DTypeLike | None) -> tuple[DType, DType]:
        """The dtype in which a sum is kept, and that of its result."""
        if dtype is not None:
            asked = to_dtype(dtype)
            return accumulator_of(asked) if asked.is_float else asked, asked
        wide = accumulator_of(self.dtype)
        return wide, self.dtype if self.dtype.is_float else wide

    def sum(
        self: Tensor, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None
    ) -> Tensor:
        """The sum, kept in at least 32 bits.

        >>> Tensor([[1, 2], [3, 4]]).sum(0).tolist()
        [4, 6]
        """
        return self._reduce(Ops.ADD, axis, keepdim, *self._sum_dtypes(dtype))

    def prod(
        self: Tensor, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None
    ) -> Tensor:
        """The product, in this tensor's dtype unless another is given.

        >>> Tensor([[1, 2], [3, 4]]).prod(0).tolist()
        [3, 8]
        """
        result = to_dtype(dtype or self.dtype)
        return self._reduce(Ops.MUL, axis, keepdim, accumulator_of(result), result)

    def _extreme(self: Tensor, op: Ops, axis: Axes, keepdim: bool) -> Tensor:
        within = accumulator_of(self.dtype) if self.dtype.is_float else self.dtype
        return self._reduce(op, axis, keepdim, within, self.dtype)

    def max(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """The largest element, or NaN if there is one. Ties share the gradient.

        >>> Tensor([[1, 2], [3, 4]]).max(1).tolist()
        [2, 4]
        """
        return self._extreme(Ops.MAX, axis, keepdim)

    def min(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """The smallest element, or NaN if there is one. Ties share the gradient.

        >>> Tensor([[1, 2], [3, 4]]).min().item()
        1
        """
        return self._extreme(Ops.MIN, axis, keepdim)

    def any(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """Whether some element is not zero.

        >>> Tensor([0, 2]).any().item()
        True
        """
        return self.bool().max(axis, keepdim)

    def all(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """Whether no element is zero.

        >>> Tensor([0, 2]).all().item()
        False
        """
        return self.bool().min(axis, keepdim)

    def allclose(
        self: Tensor,
        other: Operand,
        rtol: float = 1e-5,
        atol: float = 1e-8,
        equal_nan: bool = False,
    ) -> np.bool_:
        """Whether `isclose` holds everywhere, computed now.

        >>> print(Tensor([1.0, 2.0]).allclose(Tensor([1.0, 2.000001])))
        True
        """
        return np.bool_(self.isclose(other, rtol, atol, equal_nan).all().item())

    def logsumexp(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """The logarithm of the sum of exp(x), without overflow.

        >>> round(Tensor([1000.0, 1000.0]).logsumexp().item(), 2)
        1000.69
        """
        x = self._as_float()
        top = x.detach().max(axis, keepdim=True)
        top = top.isfinite().where(top, 0)
        total = (x - top).exp().sum(axis, keepdim).log()
        return (total + top.reshape(total.shape))._rounded_like(self)

    def _count(self: Tensor, axis: Axes) -> int | UOp:
        return product(self.shape[each] for each in self._axes(axis))

    def mean(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """The arithmetic mean.

        >>> Tensor([1, 2]).mean().item()
        1.5
        """
        return (self._as_float().sum(axis, keepdim) / self._count(axis))._rounded_like(self)

    def var_mean(
        self: Tensor, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> tuple[Tensor, Tensor]:
        """`var` and `mean`.

        >>> [each.item() for each in Tensor([1, 3]).var_mean()]
        [2.0, 2.0]
        """
        return self.var(axis, keepdim, correction), self.mean(axis, keepdim)

    def var(
        self: Tensor, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> Tensor:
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

    def std(
        self: Tensor, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> Tensor:
        """The square root of `var`. Where it is 0, so is its gradient.

        >>> Tensor([1, 3, 5]).std().item()
        2.0
        """
        return self._as_float().var(axis, keepdim, correction)._root_of_sum()._rounded_like(self)

    def _root_of_sum(self: Tensor) -> Tensor:
        """`sqrt` of a sum of squares, whose gradient at 0 is taken to be 0."""
        zero = self.eq(0)
        return zero.where(0, zero.where(1, self).sqrt())

    def std_mean(
        self: Tensor, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> tuple[Tensor, Tensor]:
        """`std` and `mean`.

        >>> [each.item() for each in Tensor([1, 3, 5]).std_mean()]
        [2.0, 3.0]
        """
        return self.std(axis, keepdim, correction), self.mean(axis, keepdim)

    def _position_of(self: Tensor, op: Ops, axis: int | None, keepdim: bool) -> Tensor:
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

    def argmax(self: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
        """The position of the first largest element, or of the first NaN.

        >>> Tensor([1, 5, 5]).argmax().item()
        1
        """
        return self._position_of(Ops.MAX, axis, keepdim)

    def argmin(self: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
        """The position of the first smallest element, or of the first NaN.

        >>> Tensor([1, 5, 1]).argmin().item()
        0
        """
        return self._position_of(Ops.MIN, axis, keepdim)

    def _scan(self: Tensor, op: Ops, axis: int, result: DType) -> Tensor:
        axis, x = self._axis(axis), self._node.cast(accumulator_of(self.dtype))
        return self._derive((tensors.scan(x, op, axis) if self.ndim else x).cast(result))

    def cumsum(self: Tensor, axis: int = 0) -> Tensor:
        """The running sum, in the dtype that `sum` gives.

        >>> Tensor([1, 2, 3]).cumsum().tolist()
        [1, 3, 6]
        """
        return self._scan(Ops.ADD, axis, self._sum_dtypes(None)[1])

    def cumprod(self: Tensor, axis: int = 0) -> Tensor:
        """The running product.

        >>> Tensor([2, 3, 4]).cumprod(0).tolist()
        [2, 6, 24]
        """
        return self._scan(Ops.MUL, axis, self.dtype)

    def cummax(self: Tensor, axis: int = 0) -> Tensor:
        """The running maximum, without its positions.

        >>> Tensor([2, 1, 3]).cummax().tolist()
        [2, 2, 3]
        """
        return self._scan(Ops.MAX, axis, self.dtype)

    def cummin(self: Tensor, axis: int = 0) -> Tensor:
        """The running minimum, without its positions.

        >>> Tensor([2, 3, 1]).cummin().tolist()
        [2, 2, 1]
        """
        return self._scan(Ops.MIN, axis, self.dtype)

    def logcumsumexp(self: Tensor, axis: int = 0) -> Tensor:
        """The logarithm of the running sum of exp(x), without overflow or underflow.

        >>> [round(each, 2) for each in Tensor([-500.0, 500.0, 500.0]).logcumsumexp().tolist()]
        [-500.0, 500.0, 500.69]
        """
        axis, x = self._axis(axis), self._as_float()
        return (log_scans.logcumsumexp(x, axis) if self.ndim else x)._rounded_like(self).clone()

    def _leading_positions(
        self: Tensor, dim: int, descending: bool, count: int | None = None
    ) -> Tensor:
        """The positions of the first `count` elements in sorted order, or of all."""
        axis = self._axis(dim)
        if not self.ndim:
            return self._derive(UOp.const(dtypes.int32, 0))
        rows, known = self.detach().transpose(axis, -1)._node, count if type(count) is int else None
        has_int64 = Device[self.device].target.supports(dtypes.int64)
        order = ops.argsort(rows, descending=bool(descending), count=known, has_int64=has_int64)
        found = as_positions(self._derive(order), rows.shape[-1])
        found = found if count is None else found._narrow(self.ndim - 1, 0, count)
        return found.transpose(axis, -1).clone()

    def argsort(self: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
        """The positions that `sort` takes its elements from.

        >>> Tensor([30, 10, 20]).argsort().tolist()
        [1, 2, 0]
        """
        return self._leading_positions(dim, descending)

    def sort(self: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
        """The sorted values, and their positions. Ties keep their order, and NaN is largest.

        >>> [each.tolist() for each in Tensor([30, 10, 20]).sort()]
        [[10, 20, 30], [1, 2, 0]]
        """
        positions = self.argsort(dim, descending)
        return self._gather(dim, positions), positions

    def topk(
        self: Tensor, k: int, dim: int = -1, largest: bool = True, sorted_: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The `k` largest or smallest values, always in order, and their positions.

        >>> [each.tolist() for each in Tensor([30, 10, 20]).topk(2)]
        [[30, 20], [0, 2]]
        """
        if exceeds(0, k) or exceeds(k, self.size(dim) if self.ndim else 1):
            raise ValueError(f"cannot take the top {k} on axis {dim} of {self.shape}")
        positions = self._leading_positions(dim, largest, k)
        return self._gather(dim, positions), positions

    def unique(
        self: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
    ) -> Any:
        """The distinct values, always in order and with at most one NaN.

        If asked, a tuple that also has each element's place among them, and how often each occurs.

        >>> [each.tolist() for each in Tensor([3, 1, 3]).unique(return_counts=True)]
        [[1, 3], [1, 2]]
        """
        values, order = self.flatten().sort()
        count, earlier = values.shape[0], values.roll(1)
        differs = (values != earlier) & ~(values.isnan() & earlier.isnan())
        is_first = differs | self._derive(tensors.iota(count).eq(0))
        starts = is_first._true_positions()
        found = [values._rows(starts)]
        if return_inverse:
            places = is_first.cast(order.dtype).cumsum() - 1
            found.append(order._scatter(0, order, places, None).reshape(self.shape))
        if return_counts:
            found.append(starts.pad((0, 1), value=count)[1:] - starts)
        return tuple(found) if len(found) > 1 else found[0]
