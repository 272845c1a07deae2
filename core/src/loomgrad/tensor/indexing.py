"""`t[index]` and `t[index] = value`."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from loomgrad.device import engine_lock
from loomgrad.dtype import dtypes
from loomgrad.tensor.arguments import as_size
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.checks import index_into
from loomgrad.tensor.movement import bound_value, check_inside
from loomgrad.tensor.selection import Selection
from loomgrad.tensor.tracing import exceeds
from loomgrad.uop import tensors
from loomgrad.uop.args import Size, Slice
from loomgrad.uop.node import UOp
from loomgrad.uop.shapes import broadcast, ceil_div, tidy, upper

T = TypeVar("T")


class _Picked(NamedTuple, Generic[T]):
    """A view, then `picks` on its leading axes, then a permutation of the result's axes."""

    view: T
    picks: list[UOp]
    order: list[int]


class Indexing(Selection):
    def __getitem__(self, indices: Any) -> Self:
        """PyTorch's indexing. Integers, slices and None give a view; tensors and masks give a copy.

        >>> t = Tensor([[1, 2], [3, 4]])
        >>> t[::-1, 0].tolist(), t[t > 1].tolist()
        ([3, 1], [2, 3, 4])
        """
        view, picks, order = self._select(self._entries(indices))
        if not picks:
            return view
        return self._derive(tensors.permute(tensors.gather(view._node, picks), order))

    def __setitem__(self, indices: Any, value: object) -> None:
        """Writes `value`, broadcast and cast, to the elements that `t[indices]` would read.

        >>> t = Tensor([1, 2, 3])
        >>> t[t > 1] = 0
        >>> t.tolist()
        [1, 0, 0]
        """
        entries = self._entries(indices)
        if self._fill_under_mask(entries, value):
            return
        view, picks, order = self._select(entries)
        if picks:
            shape = tensors.permute(tensors.gather(view._node, picks), order).shape
            values = tensors.expand(self._value_to_write(value, shape, convert=True), shape)
            values = tensors.permute(values, sorted(range(len(order)), key=order.__getitem__))
            with engine_lock:  # the rest is written back too, which must not undo a thread's write
                view._write(tensors.scatter(view._node, values, picks), value)
        elif not (isinstance(value, TensorBase) and _same_elements(value, view)):
            # The same elements come back at the end of `t[i] += x`, which has written already.
            view._write(view._value_to_write(value, view.shape, convert=True), value)

    def _fill_under_mask(self, entries: list[Any], value: object) -> bool:
        """Writes a scalar under a mask without counting its elements, which TinyJit forbids."""
        others = [at for at, entry in enumerate(entries) if not isinstance(entry, slice)]
        others = [at for at in others if entries[at] is not Ellipsis]
        single = value.shape == () if isinstance(value, TensorBase) else np.isscalar(value)
        if not single or len(others) != 1 or not _is_mask(mask := entries[others[0]]):
            return False
        filled = _fill_ellipsis(entries, self.shape)
        axis = next(at for at, entry in enumerate(filled) if entry is mask)
        _check_mask(mask, self.shape, axis)
        view = self[(*filled[:axis], *[slice(None)] * mask.ndim, *filled[axis + 1 :])]
        chosen = mask.reshape(mask.shape + (1,) * (len(filled) - axis - 1))._node
        filler = self._value_to_write(value, (), convert=True)
        with engine_lock:
            view._write(chosen.where(filler, view._node), value)
        return True

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def _entries(self, indices: Any) -> list[Any]:
        given = indices if isinstance(indices, tuple) else (indices,)
        return [self._as_index(each) for each in given]

    def _select(self, given: list[Any]) -> _Picked[Self]:
        slices: list[Slice] = []
        shape: list[Size] = []
        pickers: dict[int, UOp] = {}  # by axis of the view
        for entry in _fill_ellipsis(given, self.shape):
            axis = len(slices)
            if entry is None:
                shape.append(1)
            elif isinstance(entry, TensorBase):
                sizes = self.shape[axis : axis + _axes_taken(entry)]
                pickers |= enumerate(self._picks_of(entry, axis), len(shape))
                slices += [Slice(0, size) for size in sizes]
                shape += sizes or [1]
            elif isinstance(entry, slice):
                slices.append(_slice_of(entry, self.shape[axis]))
                shape.append(slices[-1].size)
            else:
                slices.append(_element_of(entry, self.shape[axis]))
        view = self._view(lambda x: tensors.reshape(tensors.shrink(x, slices), tuple(shape)))
        if not pickers:
            return _Picked(view, [], [])
        try:
            rank = len(broadcast(*(pick.shape for pick in pickers.values())))
        except ValueError as error:
            raise IndexError(f"index tensors do not fit each other: {error}") from None
        others = [axis for axis in range(len(shape)) if axis not in pickers]
        # The picked axes stay in place only if no axis of the view lies between them.
        before = min(pickers) if max(pickers) - min(pickers) < len(pickers) else 0
        order = [
            *range(rank, rank + before),
            *range(rank),
            *range(rank + before, rank + len(others)),
        ]
        return _Picked(view.permute([*pickers, *others]), list(pickers.values()), order)

    def _picks_of(self, index: Any, axis: int) -> list[UOp]:
        """The positions that an index tensor names, on each axis that it takes from `axis` on."""
        if not _is_mask(index):
            return [index_into(index, self.shape[axis])]
        _check_mask(index, self.shape, axis)
        return [column._node for column in index.reshape(index.shape or 1).nonzero().T]

    def _as_index(self, entry: Any) -> Any:
        if entry is None or entry is Ellipsis or isinstance(entry, slice | UOp):
            return entry
        if isinstance(entry, list | tuple | range | np.ndarray):
            array = np.asarray(entry)
            # Every device has int32, and NumPy's default is wider.
            fits = array.dtype.kind == "i" and np.array_equal(array, array.astype(np.int32))
            fits |= not array.size and array.dtype.kind != "b"
            entry = type(self)(array, self.device, dtypes.int32 if fits else None)
        if isinstance(entry, TensorBase):
            if entry.device != self.device:
                raise RuntimeError(
                    f"an index on {entry.device} cannot index a tensor on {self.device}"
                )
            return entry
        if isinstance(entry, bool | np.bool_) or not hasattr(entry, "__index__"):
            raise IndexError(f"{entry!r} is not an index")
        return operator.index(entry)


def _same_elements(a: TensorBase, b: TensorBase) -> bool:
    return a._use().cell is b._place.cell and a._place.region is b._place.region


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, TensorBase) and entry.dtype is dtypes.bool


def _check_mask(mask: TensorBase, shape: tuple[Size, ...], axis: int) -> None:
    if mask.shape != shape[axis : axis + mask.ndim]:
        raise IndexError(f"a mask of shape {mask.shape} does not fit {shape} at axis {axis}")


def _axes_taken(entry: Any) -> int:
    return int(entry.ndim) if _is_mask(entry) else int(entry is not None and entry is not Ellipsis)


def _fill_ellipsis(entries: list[Any], shape: tuple[Size, ...]) -> list[Any]:
    dots = [at for at, entry in enumerate(entries) if entry is Ellipsis]
    missing = len(shape) - sum(map(_axes_taken, entries))
    if len(dots) > 1:
        raise IndexError("an index can have only one ellipsis")
    if missing < 0:
        raise IndexError(f"too many indices for shape {shape}")
    at = dots[0] if dots else len(entries)
    return entries[:at] + [slice(None)] * missing + entries[at + 1 :]


def _element_of(entry: Size, size: Size) -> Slice:
    at = as_size(entry)
    if exceeds(-size, at) or exceeds(at, size - 1):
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
    if step > 0 and isinstance(entry.stop, int) and entry.stop >= upper(size):
        entry = slice(entry.start, None)
    if step > 0 and isinstance(entry.start, int) and entry.start <= -upper(size):
        entry = slice(None, entry.stop)
    start, stop = (0, size) if step > 0 else (tidy(size - 1), -1)
    start = start if entry.start is None else _counted_from_start(as_size(entry.start), size)
    stop = stop if entry.stop is None else _counted_from_start(as_size(entry.stop), size)
    # Otherwise a symbolic slice is not clipped, since its size would then be a mere maximum.
    check_inside(*((start, stop) if step > 0 else (stop + 1, start + 1)), size)
    return Slice(start, ceil_div(tidy((stop - start) * (1 if step > 0 else -1)), abs(step)), step)
