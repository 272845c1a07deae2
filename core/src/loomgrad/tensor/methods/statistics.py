"""Norms, order statistics, searches and counts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from loomgrad.dtype import DTypeLike, accumulator_of, dtypes
from loomgrad.errors import MismatchError
from loomgrad.ops.sorting import position_dtype
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.checks import require
from loomgrad.tensor.methods.arithmetic import Operand
from loomgrad.tensor.methods.reductions import Axes
from loomgrad.uop import tensors
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import upper

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor

_INTERPOLATIONS = ("linear", "lower", "higher", "nearest", "midpoint")


class Statistics(TensorBase):
    def norm(
        self: Tensor,
        p: float | str | None = "fro",
        dim: Axes = None,
        keepdim: bool = False,
        dtype: DTypeLike | None = None,
    ) -> Tensor:
        """The `p`-norm of the elements over `dim`. Where it is 0, so is its gradient.

        "fro" is the 2-norm, and "nuc" the sum of the singular values over two axes.

        >>> Tensor([[3.0, -4.0]]).norm().item(), Tensor([[3.0, -4.0]]).norm(1, dim=1).tolist()
        (5.0, [7.0])
        """
        given = self if dtype is None else self.cast(dtype)
        x = given._as_float()
        if p in ("fro", None, 2):
            norm = x.square().sum(dim, keepdim)._root_of_sum()
        elif p == "nuc":
            norm = _nuclear_norm(x, self._axes(dim), keepdim)
        elif p is None or isinstance(p, str):
            raise ValueError(f"norm's p is a number, 'fro' or 'nuc', not {p!r}")
        elif p == 0:
            norm = x.ne(0).sum(dim, keepdim, dtype=x.dtype)
        elif p == 1:
            norm = x.abs().sum(dim, keepdim)
        elif math.isinf(p):
            if any(self.shape[axis] == 0 for axis in self._axes(dim)):
                raise IndexError(f"shape {self.shape} has no elements for a norm of order {p}")
            norm = (x.abs().max if p > 0 else x.abs().min)(dim, keepdim)
        else:
            norm = _power(_power(x.abs(), p).sum(dim, keepdim), 1 / p)
        return norm._rounded_like(given)

    def median(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        """The lower of the middle elements, or NaN if there is one. With `dim`, also its position.

        >>> Tensor([4, 1, 3, 2]).median().item()
        2
        """
        return _median(self, dim, keepdim, skips_nan=False)

    def nanmedian(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        """The `median` of the elements that are not NaN.

        >>> [each.item() for each in Tensor([3.0, float("nan"), 1.0, 2.0]).nanmedian(0)]
        [2.0, 3]
        """
        return _median(self, dim, keepdim, skips_nan=True)

    def quantile(
        self: Tensor,
        q: float | Sequence[float] | Tensor,
        dim: int | None = None,
        keepdim: bool = False,
        interpolation: str = "linear",
    ) -> Tensor:
        """The value that a share `q` of the elements lies under. Several shares add a first axis.

        `interpolation` is "linear", "lower", "higher", "nearest" or "midpoint".

        >>> Tensor([0.0, 10.0, 20.0]).quantile([0.25, 1]).tolist()
        [5.0, 20.0]
        """
        if interpolation not in _INTERPOLATIONS:
            raise ValueError(f"interpolation is one of {_INTERPOLATIONS}, not {interpolation!r}")
        x = self._as_float()
        is_flat, axes = dim is None or not self.ndim, self._axes(dim)
        others = [axis for axis in range(x.ndim) if axis not in axes]
        rows = (x.flatten() if is_flat else x.permute(*others, *axes)).sort()[0]
        shares = q.cast(x.dtype) if isinstance(q, TensorBase) else type(x)(q, x.device, x.dtype)
        if shares.ndim > 1 or rows.shape[-1] == 0:
            raise MismatchError(f"shape {self.shape} has no quantiles for a q of {shares.shape}")
        shares = require(shares, (shares >= 0) & (shares <= 1), "a quantile must be in [0, 1]")
        last = rows.shape[-1] - 1
        rank = shares.flatten() * last
        if interpolation in ("lower", "higher", "nearest"):
            rank = {"lower": rank.floor, "higher": rank.ceil, "nearest": rank.round}[
                interpolation
            ]()
        low, high = (
            rows._take(rows.ndim - 1, at.cast(position_dtype(last)).minimum(last)._node)
            for at in (rank.floor(), rank.ceil())
        )
        if interpolation in ("linear", "midpoint"):
            low = low.lerp(high, rank - rank.floor() if interpolation == "linear" else 0.5)
        found = rows[..., -1:].isnan().where(rows[..., -1:], low)
        sizes = [1 if at in axes else n for at, n in enumerate(x.shape) if keepdim or at in others]
        found = found.permute(-1, *range(found.ndim - 1)).reshape((*shares.shape, *sizes))
        return found._rounded_like(self).clone()

    def searchsorted(
        self: Tensor,
        values: Operand,
        right: bool = False,
        side: str | None = None,
        sorter: Tensor | None = None,
    ) -> Tensor:
        """Where `values` would go in this sorted vector, or each row of them in its own row.

        They go before equal elements, or after them if `right`. `sorter` is the `argsort` of
        rows that are not sorted.

        >>> Tensor([1, 3, 3, 5]).searchsorted(Tensor([3, 9]), right=True).tolist()
        [3, 4]
        """
        if side not in (None, "left", "right") or (right and side == "left"):
            raise RuntimeError(f"searchsorted's side cannot be {side!r} with right={right}")
        edges = self if sorter is None else self.gather(-1, sorter)
        table, x = (edges._derive(each, values) for each in edges._promote(edges, values))
        if not self.ndim or (self.ndim > 1 and x.shape[:-1] != self.shape[:-1]):
            raise MismatchError(f"cannot search rows of shape {self.shape} for those of {x.shape}")
        size = table._node.shape[-1]
        kind = position_dtype(2 * upper(size))
        rows = [tensors.positions(x.shape, axis) for axis in range(self.ndim - 1)]
        low = x.zeros_like(dtype=kind)
        high = low + self.shape[-1]
        for _ in range(upper(size).bit_length()):  # PyTorch's own steps, so as to agree on NaNs
            middle = (low + high) >> 1
            edge = x._derive(tensors.gather(table._node, [*rows, middle._node]))
            is_before = (edge > x if right or side == "right" else edge >= x) | (low >= high)
            low, high = is_before.where(low, middle + 1), is_before.where(middle, high)
        return low

    def bincount(self: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
        """How often each number from 0 up occurs in this vector, or the sum of its weights.

        >>> Tensor([1, 3, 1]).bincount().tolist()
        [0, 2, 0, 1]
        """
        if self.ndim != 1 or not self.dtype.is_int:
            raise MismatchError(f"bincount needs a vector of integers, not {self!r}")
        if weights is not None and weights.shape != self.shape:
            raise MismatchError(f"weights of shape {weights.shape} do not fit {self.shape}")
        if minlength < 0:
            raise ValueError(f"bincount's minlength cannot be {minlength}")

        def count(x: Tensor) -> Tensor:
            bins = x.max().cast(accumulator_of(x.dtype)) + 1 if x.numel() != 0 else x.sum()
            return require(bins.maximum(minlength), x >= 0, "bincount got a negative number")

        bins, size = self._measured(count)
        if weights is None:
            weights = self.ones((), device=self.device, dtype=position_dtype(self.numel() + 1))
        wide, result = weights._sum_dtypes(None)
        zeros = tensors.full((size,), 0, wide, self.device)
        sums = tensors.scatter(zeros, weights._node.cast(wide), [bins._node], Ops.ADD)
        return bins._derive(sums.cast(result), weights)


def _power(x: Tensor, p: float) -> Tensor:
    """Of what is not negative. At 0 and at infinity its gradient is taken to be 0."""
    is_edge = x.eq(0) | x.eq(math.inf)
    return is_edge.where(x.detach().pow(p), is_edge.where(1, x).pow(p))


def _nuclear_norm(x: Tensor, axes: tuple[int, ...], keepdim: bool) -> Tensor:
    if len(axes) != 2:
        raise MismatchError(f"the nuclear norm needs two axes, not {axes} of shape {x.shape}")
    matrices = x.permute(*[axis for axis in range(x.ndim) if axis not in axes], *axes)
    norm = matrices.svd(full_matrices=False)[1].sum(-1)
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return norm.reshape(kept) if keepdim else norm


def _median(x: Tensor, dim: int | None, keepdim: bool, skips_nan: bool) -> Any:
    if dim is None:
        value = _median(x.flatten(), 0, False, skips_nan)[0]
        value = value._with_gradient(_shared_by_ties, x) if x.dtype.is_float else value
        return value.reshape((1,) * x.ndim) if keepdim else value
    axis = x._axis(dim)
    if not x.ndim:
        return x.clone(), x.zeros_like(dtype=dtypes.int32)
    if x.shape[axis] == 0:
        raise IndexError(f"axis {dim} of shape {x.shape} has no elements to choose from")
    numbers = x.eq(x).sum(axis, keepdim=True)  # the NaNs are sorted after them
    middle = (numbers - 1).maximum(0) // 2
    rank = middle if skips_nan else (numbers < x.shape[axis]).where(numbers, middle)
    place = x.argsort(axis)._gather(axis, rank)
    value = x._gather(axis, place)
    return (value, place) if keepdim else (value.squeeze(axis), place.squeeze(axis))


def _shared_by_ties(g: Tensor, value: Tensor, x: Tensor) -> tuple[Tensor]:
    is_tied = x.eq(value) | (x.isnan() & value.isnan())
    return (is_tied.where(g._as_float() / is_tied.sum(), 0),)
