"""`t[index]` and `t[index] = value`."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from loomgrad.dtype import dtypes
from loomgrad.errors import MismatchError
from loomgrad.tensor.base import TensorBase, as_size
from loomgrad.tensor.movement import bound_value, check_inside
from loomgrad.tensor.reductions import Reductions
from loomgrad.uop import tensors
from loomgrad.uop.args import Size, Slice
from loomgrad.uop.node import UOp
from loomgrad.uop.shapes import broadcast, ceil_div, tidy

T = TypeVar("T")


class _Selection(NamedTuple, Generic[T]):
    """A view, then `picks` on its leading axes, then a permutation of the result's axes."""

    view: T
    picks: list[UOp]
    order: list[int]


class Indexing(Reductions):
    def __getitem__(self, indices: Any) -> Self:
        view, picks, order = self._select(indices)
        if not picks:
            return view
        return self._derive(tensors.permute(tensors.gather(view._node, picks), order))

    def __setitem__(self, indices: Any, value: object) -> None:
        view, picks, order = self._select(indices)
        if isinstance(value, TensorBase) and not picks and _same_elements(value, view):
            return  # the second half of `t[i] += x`, whose first half has written already
        if not picks:
            view._write(view._value_to_write(value, view.shape, convert=True), value)
            return
        shape = tensors.permute(tensors.gather(view._node, picks), order).shape
        values = tensors.expand(self._value_to_write(value, shape, convert=True), shape)
        values = tensors.permute(values, sorted(range(len(order)), key=order.__getitem__))
        view._write(tensors.scatter(view._node, values, picks), value)

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def _select(self, indices: Any) -> _Selection[Self]:
        given = [
            self._as_index(each) for each in (indices if isinstance(indices, tuple) else (indices,))
        ]
        entries = _fill_ellipsis(given, self.shape)
        slices: list[Slice] = []
        shape: list[Size] = []
        pickers: dict[int, UOp] = {}  # by axis of the view
        for entry in entries:
            if entry is None:
                shape.append(1)
                continue
            size = self.shape[len(slices)]
            if isinstance(entry, TensorBase):
                pickers[len(shape)] = _from_the_end(entry._node, size)
                entry = slice(None)
            slices.append(
                _slice_of(entry, size) if isinstance(entry, slice) else _element_of(entry, size)
            )
            shape += [slices[-1].size] * isinstance(entry, slice)
        view = self._view(lambda x: tensors.reshape(tensors.shrink(x, slices), tuple(shape)))
        if not pickers:
            return _Selection(view, [], [])
        try:
            rank = len(broadcast(*(pick.shape for pick in pickers.values())))
        except ValueError as error:
            raise IndexError(f"index tensors do not fit each other: {error}") from None
        others = [axis for axis in range(len(shape)) if axis not in pickers]
        # As in NumPy, the picked axes stay in place only if nothing came between their indices.
        picking = [at for at, each in enumerate(given) if isinstance(each, TensorBase | int | UOp)]
        before = min(pickers) if picking[-1] - picking[0] < len(picking) else 0
        order = [
            *range(rank, rank + before),
            *range(rank),
            *range(rank + before, rank + len(others)),
        ]
        return _Selection(view.permute([*pickers, *others]), list(pickers.values()), order)

    def _as_index(self, entry: Any) -> Any:
        if entry is None or entry is Ellipsis or isinstance(entry, slice | UOp):
            return entry
        if isinstance(entry, list | tuple | range | np.ndarray):
            entry = type(self)(entry, self.device, None if np.size(entry) else dtypes.int32)
        if isinstance(entry, TensorBase):
            if not entry.dtype.is_int:
                raise IndexError(f"an index tensor must hold integers, not {entry.dtype.name}")
            if entry.device != self.device:
                raise RuntimeError(
                    f"an index on {entry.device} cannot index a tensor on {self.device}"
                )
            return entry
        if isinstance(entry, bool | np.bool_) or not hasattr(entry, "__index__"):
            raise IndexError(f"{entry!r} is not an index")
        return operator.index(entry)

    def _picks_along(self, dim: int, index: TensorBase) -> list[UOp]:
        """Indices for every axis: `index` on `dim`, and each element's own position elsewhere."""
        axis = self._axis(dim)
        sizes = zip(index.shape, self.shape, strict=False)
        if index.ndim != self.ndim or any(
            bound_value(a) > bound_value(b) for each, (a, b) in enumerate(sizes) if each != axis
        ):
            raise MismatchError(
                f"an index of shape {index.shape} does not fit {self.shape} along axis {dim}"
            )
        if not index.dtype.is_int:
            raise IndexError(f"an index tensor must hold integers, not {index.dtype.name}")
        return [
            index._node if each == axis else tensors.positions(index.shape, each)
            for each in range(self.ndim)
        ]

    def gather(self, dim: int, index: TensorBase) -> Self:
        """The elements that `index` names along `dim`; 0 where it is out of range."""
        if not self.ndim:
            return self.reshape(1).gather(dim, self._of(index._node).reshape(1)).reshape(())
        return self._derive(tensors.gather(self._node, self._picks_along(dim, index)), index)

    def _take(self, axis: int, positions: UOp) -> Self:
        """The slices along `axis` that 1-D `positions` name; zeros where one is out of range."""
        picked = tensors.gather(self.transpose(0, axis)._node, [positions])
        return self._derive(self._derive(picked).transpose(0, axis)._node)

    def _rows(self, index: TensorBase) -> Self:
        """`self[index]`, except that a negative index is out of range and reads as 0."""
        return self._derive(tensors.gather(self._node, [index._node]), index)


def _same_elements(a: TensorBase, b: TensorBase) -> bool:
    return a._use().cell is b._place.cell and a._place.region is b._place.region


def _fill_ellipsis(entries: list[Any], shape: tuple[Size, ...]) -> list[Any]:
    dots = [at for at, entry in enumerate(entries) if entry is Ellipsis]
    missing = len(shape) - sum(entry is not None and entry is not Ellipsis for entry in entries)
    if len(dots) > 1:
        raise IndexError("an index can have only one ellipsis")
    if missing < 0:
        raise IndexError(f"too many indices for shape {shape}")
    at = dots[0] if dots else len(entries)
    return entries[:at] + [slice(None)] * missing + entries[at + 1 :]


def _from_the_end(index: UOp, size: Size) -> UOp:
    if index.dtype.kind == "unsigned":
        return index
    fits = not isinstance(size, int) or size <= dtypes.int32.max
    index = index.cast(max(index.dtype, dtypes.int32 if fits else dtypes.int64))
    return (index < 0).where(
        index + (size if isinstance(size, int) else size.cast(index.dtype)), index
    )


def _element_of(entry: Size, size: Size) -> Slice:
    at = as_size(entry)
    if not -bound_value(size) <= bound_value(at) < bound_value(size):
        raise IndexError(
            f"index {bound_value(at)} is out of range for an axis of size {bound_value(size)}"
        )
    return Slice(_counted_from_start(at, size), 1)


def _counted_from_start(at: Size, size: Size) -> Size:
    if isinstance(at, int):
        return tidy(at + size) if at < 0 else at
    return tidy((at < 0).where(at + size, at))


def _slice_of(entry: slice, size: Size) -> Slice:
    if entry.step == 0:
        raise ValueError("a slice's step cannot be 0")
    if (
        isinstance(size, int)
        and not isinstance(entry.start, UOp)
        and not isinstance(entry.stop, UOp)
    ):
        chosen = range(*entry.indices(size))
        return Slice(
            chosen.start if chosen else 0, len(chosen), chosen.step if len(chosen) > 1 else 1
        )
    step = entry.step or 1
    start, stop = (0, size) if step > 0 else (tidy(size - 1), -1)
    start = start if entry.start is None else _counted_from_start(as_size(entry.start), size)
    stop = stop if entry.stop is None else _counted_from_start(as_size(entry.stop), size)
    # A symbolic slice is not clipped, since its size would then be a mere maximum.
    check_inside(*((start, stop) if step > 0 else (stop + 1, start + 1)), size)
    return Slice(start, ceil_div(tidy((stop - start) * (1 if step > 0 else -1)), abs(step)), step)
