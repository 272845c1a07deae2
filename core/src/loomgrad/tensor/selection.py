"""Reading and writing the elements that an index tensor or a mask names."""

from __future__ import annotations

import math
from typing import Self

from loomgrad.dtype import Scalar, accumulator_of, dtypes
from loomgrad.errors import MismatchError
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.checks import class_labels, index_into
from loomgrad.tensor.normalization import Normalization
from loomgrad.tensor.reductions import position_dtype
from loomgrad.tensor.tracing import exceeds, refuse_while_recording
from loomgrad.uop import tensors
from loomgrad.uop.node import UOp
from loomgrad.uop.op import Ops
from loomgrad.uop.scalar import identity_of
from loomgrad.uop.shapes import broadcast

_COMBINERS = {"sum": Ops.ADD, "prod": Ops.MUL, "mean": Ops.ADD, "amax": Ops.MAX, "amin": Ops.MIN}


class Selection(Normalization):
    def _picks_along(self, dim: int, index: UOp) -> list[UOp]:
        """Indices for every axis: `index` on `dim`, and each element's own position elsewhere."""
        axis = self._axis(dim)
        sizes = enumerate(zip(index.shape, self.shape, strict=False))
        if len(index.shape) != self.ndim or any(
            exceeds(a, b) for at, (a, b) in sizes if at != axis
        ):
            raise MismatchError(
                f"an index of shape {index.shape} does not fit {self.shape} along axis {dim}"
            )
        return [
            index if each == axis else tensors.positions(index.shape, each)
            for each in range(self.ndim)
        ]

    def _index_along(self, dim: int, index: Self, strict: bool) -> Self:
        """`index` counted from the start, and checked if `strict`."""
        return index._derive(index_into(index, self.size(dim) if self.ndim else 1, strict))

    def gather(self, dim: int, index: Self, strict: bool = True) -> Self:
        """The elements that `index` names along `dim`. Negative indices count from the end.

        One that is out of range is an `IndexError`, or reads as 0 if not `strict`.

        >>> Tensor([[1, 2], [3, 4]]).gather(1, Tensor([[-1], [7]]), strict=False).tolist()
        [[2], [0]]
        """
        return self._gather(dim, self._index_along(dim, index, strict))

    def _gather(self, dim: int, index: Self) -> Self:
        """`gather` with no check: an index that is negative or too large reads as 0."""
        if not self.ndim and not index.ndim:
            return self.reshape(1)._gather(dim, index.reshape(1)).reshape(())
        return self._derive(tensors.gather(self._node, self._picks_along(dim, index._node)), index)

    def _rows(self, index: TensorBase) -> Self:
        """`self[index]` with no check, as in `_gather`."""
        return self._derive(tensors.gather(self._node, [index._node]), index)

    def _scatter(self, dim: int, index: Self, src: Self | Scalar, combine: Ops | None) -> Self:
        if not self.ndim and not index.ndim:
            src = src.reshape(1) if isinstance(src, TensorBase) else src
            return self.reshape(1)._scatter(dim, index.reshape(1), src, combine).reshape(())
        picks = self._picks_along(dim, index._node)
        if isinstance(src, TensorBase) and src.ndim:
            sizes = zip(index.shape, src.shape, strict=False)
            if src.ndim != index.ndim or any(exceeds(a, b) for a, b in sizes):
                raise MismatchError(f"an index of shape {index.shape} outgrows src {src.shape}")
            src = src.shrink_to(index.shape)
        values = self._value_to_write(src, index.shape)
        return self._derive(tensors.scatter(self._node, values, picks, combine), index, src)

    def scatter(
        self,
        dim: int,
        index: Self,
        src: Self | Scalar,
        reduce: str | None = None,
        strict: bool = True,
    ) -> Self:
        """A copy with `src` where `gather` would read: put there, or by "add" or "multiply".

        Of several values that are put in one place the last wins. An index that is out of range is
        an `IndexError`, or is skipped if not `strict`.

        >>> Tensor([0, 0, 0]).scatter(0, Tensor([2, 0, 2]), Tensor([1, 2, 3])).tolist()
        [2, 0, 3]
        """
        if reduce is None:
            return self._scatter(dim, self._index_along(dim, index, strict), src, None)
        if reduce not in ("add", "multiply"):
            raise ValueError(f"scatter's reduce is 'add', 'multiply' or None, not {reduce!r}")
        return self.scatter_reduce(
            dim, index, src, "sum" if reduce == "add" else "prod", True, strict
        )

    def scatter_reduce(
        self,
        dim: int,
        index: Self,
        src: Self | Scalar,
        reduce: str,
        include_self: bool = True,
        strict: bool = True,
    ) -> Self:
        """`scatter`, with the "sum", "prod", "mean", "amax" or "amin" of what meets in a place.

        >>> Tensor([9, 9]).scatter_reduce(0, Tensor([0, 0]), Tensor([1, 2]), "sum", False).tolist()
        [3, 9]
        """
        if reduce not in _COMBINERS:
            raise ValueError(f"reduce is one of {', '.join(_COMBINERS)}, not {reduce!r}")
        index = self._index_along(dim, index, strict)
        combine, start = _COMBINERS[reduce], self.cast(accumulator_of(self.dtype))
        if not include_self:
            start = start._scatter(dim, index, identity_of(combine, start.dtype), None)
        result = start._scatter(dim, index, src, combine)
        if reduce == "mean":
            count = self.full_like(include_self, dtype=dtypes.int32, requires_grad=False)
            count = count._scatter(dim, index, 1, Ops.ADD).maximum(1).cast(result.dtype)
            result = result / count if result.dtype.is_float else result // count
        return result.cast(self.dtype)

    def _true_positions(self, size: int | None = None) -> Self:
        """The flat positions of the nonzero elements. With `size`, cut or filled up with -1."""
        kind = position_dtype(self.numel() + 1)
        chosen = self.flatten().ne(0).cast(kind)
        if size is None:
            refuse_while_recording("make a tensor whose shape depends on data")
            size = chosen.realize().sum().item()
        slots = (chosen.cumsum() * chosen - 1)._node
        unset = self.full(size, -1, device=self.device, dtype=kind)._node
        return self._derive(tensors.scatter(unset, tensors.iota(self.numel()).cast(kind), [slots]))

    def nonzero(self, size: int | None = None, fill_value: int = 0) -> Self:
        """A row of coordinates for each nonzero element. `size` fixes the number of rows.

        >>> Tensor([[0, 5], [6, 0]]).nonzero().tolist()
        [[0, 1], [1, 0]]
        """
        sizes, flat = self._static_shape("search"), self._true_positions(size)
        if not sizes:
            return self.zeros(len(flat), 0, device=self.device, dtype=flat.dtype)
        columns = [
            flat.idiv(math.prod(sizes[at + 1 :])).fmod(each) for at, each in enumerate(sizes)
        ]
        return (flat < 0).unsqueeze(1).where(fill_value, columns[0].stack(*columns[1:], dim=1))

    def masked_select(self, mask: Self, size: int | None = None, fill_value: Scalar = 0) -> Self:
        """The elements where `mask` is true, in a vector. `size` fixes its length.

        >>> Tensor([1, 2, 3]).masked_select(Tensor([True, False, True])).tolist()
        [1, 3]
        """
        if mask.dtype is not dtypes.bool:
            raise MismatchError(f"a mask must hold bools, not {mask.dtype.name}")
        shape = broadcast(self.shape, mask.shape)
        positions = mask.expand(shape)._true_positions(size)
        picked = self.expand(shape).flatten()._rows(positions)
        if size is None:
            return picked
        return (positions < 0).where(picked.full_like(fill_value, requires_grad=False), picked)

    def one_hot(self, num_classes: int = -1) -> Self:
        """A new last axis with 1 at each element's class. -1 takes the classes that there are.

        >>> Tensor([2, 0]).one_hot().tolist()
        [[0, 0, 1], [1, 0, 0]]
        """
        if not self.dtype.is_int:
            raise RuntimeError(f"one_hot needs integers, not {self.dtype.name}")
        if num_classes == -1:
            refuse_while_recording("make a tensor whose shape depends on data")
            num_classes = max(self.max().item() + 1, 0)
        if num_classes < 0:
            raise ValueError(f"one_hot cannot have {num_classes} classes")
        labels = class_labels(self.unsqueeze(-1), num_classes).cast(accumulator_of(self.dtype))
        hot = labels.eq(tensors.iota(num_classes).cast(labels.dtype))
        return self._derive(hot.cast(dtypes.default_int))
