"""Indexing, gathers and scatters."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

from loomgrad.dtype import Scalar, accumulator_of, dtypes
from loomgrad.errors import MismatchError
from loomgrad.ops.sorting import position_dtype
from loomgrad.runtime.device import engine_lock
from loomgrad.tensor.arguments import as_size
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.checks import class_labels, index_into
from loomgrad.tensor.methods.movement import check_inside
from loomgrad.tensor.tracing import active_trace, exceeds
from loomgrad.uop import tensors
from loomgrad.uop.args import Size, Slice
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.scalar import identity_of
from loomgrad.uop.shapes import broadcast, ceil_div, product, tidy, upper
from loomgrad.uop.simplify import bound_value

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


T = TypeVar("T")


class _Picked(NamedTuple, Generic[T]):
    """A view, then `picks` on its leading axes, then a permutation of the result's axes."""

    view: T
    picks: list[UOp]
    order: list[int]


_COMBINERS = {"sum": Ops.ADD, "prod": Ops.MUL, "mean": Ops.ADD, "amax": Ops.MAX, "amin": Ops.MIN}


class Indexing(TensorBase):
    def __getitem__(self: Tensor, indices: Any) -> Tensor:
        """PyTorch's indexing. Integers, slices and None give a view; tensors and masks give a copy.

        >>> t = Tensor([[1, 2], [3, 4]])
        >>> t[::-1, 0].tolist(), t[t > 1].tolist()
        ([3, 1], [2, 3, 4])
        """
        view, picks, order = self._select(self._entries(indices))
        if not picks:
            return view
        return self._derive(tensors.permute(tensors.gather(view._node, picks), order))

    def __setitem__(self: Tensor, indices: Any, value: object) -> None:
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

    def _fill_under_mask(self: Tensor, entries: list[Any], value: object) -> bool:
        """Writes a scalar under a mask without counting its elements, which TinyJit forbids."""
        others = [at for at, entry in enumerate(entries) if not isinstance(entry, slice)]
        others = [at for at in others if entries[at] is not Ellipsis]
        single = value.shape == () if isinstance(value, TensorBase) else np.isscalar(value)
        if not single or len(others) != 1 or not _is_mask(mask := entries[others[0]]):
            return False
        filled = fill_ellipsis(entries, self.shape)
        axis = next(at for at, entry in enumerate(filled) if entry is mask)
        _check_mask(mask, self.shape, axis)
        view = self[(*filled[:axis], *[slice(None)] * mask.ndim, *filled[axis + 1 :])]
        chosen = mask.reshape(mask.shape + (1,) * (len(filled) - axis - 1))._node
        filler = self._value_to_write(value, (), convert=True)
        with engine_lock:
            view._write(chosen.where(filler, view._node), value)
        return True

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def _entries(self: Tensor, indices: Any) -> list[Any]:
        given = indices if isinstance(indices, tuple) else (indices,)
        return [self._as_index(each) for each in given]

    def _select(self: Tensor, given: list[Any]) -> _Picked[Tensor]:
        slices: list[Slice] = []
        shape: list[Size] = []
        pickers: dict[int, UOp] = {}  # by axis of the view
        for entry in fill_ellipsis(given, self.shape):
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

    def _picks_of(self: Tensor, index: Any, axis: int) -> list[UOp]:
        """The positions that an index tensor names, on each axis that it takes from `axis` on."""
        if not _is_mask(index):
            return [index_into(index, self.shape[axis])]
        _check_mask(index, self.shape, axis)
        return [column._node for column in index.reshape(index.shape or 1).nonzero().T]

    def _as_index(self: Tensor, entry: Any) -> Any:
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
        return as_size(entry)

    def _picks_along(self: Tensor, dim: int, index: UOp) -> list[UOp]:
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

    def _index_along(self: Tensor, dim: int, index: Tensor, strict: bool) -> Tensor:
        """`index` counted from the start, and checked if `strict`."""
        return index._derive(index_into(index, self.size(dim) if self.ndim else 1, strict))

    def gather(self: Tensor, dim: int, index: Tensor, strict: bool = True) -> Tensor:
        """The elements that `index` names along `dim`. Negative indices count from the end.

        One that is out of range is an `IndexError`, or reads as 0 if not `strict`.

        >>> Tensor([[1, 2], [3, 4]]).gather(1, Tensor([[-1], [7]]), strict=False).tolist()
        [[2], [0]]
        """
        return self._gather(dim, self._index_along(dim, index, strict))

    def _gather(self: Tensor, dim: int, index: Tensor) -> Tensor:
        """`gather` with no check: an index that is negative or too large reads as 0."""
        if not self.ndim and not index.ndim:
            return self.reshape(1)._gather(dim, index.reshape(1)).reshape(())
        return self._derive(tensors.gather(self._node, self._picks_along(dim, index._node)), index)

    def _rows(self: Tensor, index: TensorBase) -> Tensor:
        """`self[index]` with no check, as in `_gather`."""
        return self._derive(tensors.gather(self._node, [index._node]), index)

    def _scatter(
        self: Tensor, dim: int, index: Tensor, src: Tensor | Scalar, combine: Ops | None
    ) -> Tensor:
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
        self: Tensor,
        dim: int,
        index: Tensor,
        src: Tensor | Scalar,
        reduce: str | None = None,
        strict: bool = True,
    ) -> Tensor:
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
        self: Tensor,
        dim: int,
        index: Tensor,
        src: Tensor | Scalar,
        reduce: str,
        include_self: bool = True,
        strict: bool = True,
    ) -> Tensor:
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

    def _measured(
        self: Tensor, size_of: Callable[[Tensor], Tensor], most: Size | None = None
    ) -> tuple[Tensor, int]:
        """This value, computed now, and a size that depends on it. A recording gets a symbol."""
        if (trace := active_trace.get()) is None:
            return self, size_of(self.realize()).item()
        from loomgrad.tensor.jit.stages import measure  # which is written with tensors

        node, size = measure(trace, self, size_of(self), most)
        return self._derive(node), size

    def _true_positions(self: Tensor, size: int | None = None) -> Tensor:
        """The flat positions of the nonzero elements. With `size`, cut or filled up with -1."""
        kind = position_dtype(self.numel() + 1)
        mask = self.flatten().ne(0)
        if size is None:
            mask, size = mask._measured(lambda each: each.sum(dtype=kind), mask._node.shape[0])
        chosen = mask.cast(kind)
        slots = (chosen.cumsum() * chosen - 1)._node
        unset = self.full(size, -1, device=self.device, dtype=kind)._node
        return self._derive(tensors.scatter(unset, tensors.iota(self.numel()).cast(kind), [slots]))

    def nonzero(self: Tensor, size: int | None = None, fill_value: int = 0) -> Tensor:
        """A row of coordinates for each nonzero element. `size` fixes the number of rows.

        >>> Tensor([[0, 5], [6, 0]]).nonzero().tolist()
        [[0, 1], [1, 0]]
        """
        sizes, flat = self.shape, self._true_positions(size)
        if not sizes:
            return self.zeros(flat.shape[0], 0, device=self.device, dtype=flat.dtype)
        columns = [flat.idiv(product(sizes[at + 1 :])).fmod(each) for at, each in enumerate(sizes)]
        return (flat < 0).unsqueeze(1).where(fill_value, columns[0].stack(*columns[1:], dim=1))

    def masked_select(
        self: Tensor, mask: Tensor, size: int | None = None, fill_value: Scalar = 0
    ) -> Tensor:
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

    def one_hot(self: Tensor, num_classes: int = -1) -> Tensor:
        """A new last axis with 1 at each element's class. -1 takes the classes that there are.

        >>> Tensor([2, 0]).one_hot().tolist()
        [[0, 0, 1], [1, 0, 0]]
        """
        if not self.dtype.is_int:
            raise RuntimeError(f"one_hot needs integers, not {self.dtype.name}")
        if num_classes == -1:
            self, num_classes = self._measured(lambda each: each.int().max().maximum(-1) + 1)
        if num_classes < 0:
            raise ValueError(f"one_hot cannot have {num_classes} classes")
        labels = class_labels(self.unsqueeze(-1), num_classes).cast(accumulator_of(self.dtype))
        hot = labels.eq(tensors.iota(num_classes).cast(labels.dtype))
        return self._derive(hot.cast(dtypes.default_int))


def _same_elements(a: TensorBase, b: TensorBase) -> bool:
    return a._use().storage is b._impl.storage and a._impl.region is b._impl.region


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, TensorBase) and entry.dtype is dtypes.bool


def _check_mask(mask: TensorBase, shape: tuple[Size, ...], axis: int) -> None:
    if mask.shape != shape[axis : axis + mask.ndim]:
        raise IndexError(f"a mask of shape {mask.shape} does not fit {shape} at axis {axis}")


def _axes_taken(entry: Any) -> int:
    return int(entry.ndim) if _is_mask(entry) else int(entry is not None and entry is not Ellipsis)


def fill_ellipsis(entries: list[Any], shape: tuple[Size, ...]) -> list[Any]:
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


def _clipped(entry: slice, size: int) -> Slice:
    """As `slice.indices`, which would need the values of symbolic numbers."""
    step = 1 if entry.step is None else operator.index(entry.step)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def place(given: Any, default: int) -> int:
        if given is None:
            return default
        at = cast(int, as_size(given))
        return (at + size if at + size >= low else low) if at < 0 else at if at <= high else high

    start, stop = map(place, (entry.start, entry.stop), (low, high)[:: 1 if step > 0 else -1])
    count = (stop - start + step - (1 if step > 0 else -1)) // step
    return Slice(start, count, step) if count > 1 else Slice(start, 1) if count > 0 else Slice(0, 0)


def _slice_of(entry: slice, size: Size) -> Slice:
    if entry.step == 0:
        raise ValueError("a slice's step cannot be 0")
    if (
        isinstance(size, int)
        and not isinstance(entry.start, UOp)
        and not isinstance(entry.stop, UOp)
    ):
        return _clipped(entry, size)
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
