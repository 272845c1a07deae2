"""A tensor on the device is a plain PyTorch one, whose storage holds a lazy value and no memory.

So PyTorch itself keeps the views' sizes and strides, and knows which tensors alias.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from loomgrad import Device, Tensor, dtypes
from loomgrad.backend import DType
from loomgrad.extend import without_provenance
from loomgrad_aten.dtypes import FROM_TORCH, converted
from loomgrad_aten.errors import as_in_pytorch
from loomgrad_aten.layouts import Layout, storage_order
from loomgrad_aten.table import aten

NAME = "loom"
ON_THE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
"""Redispatches to the CPU's kernel, which for a view only sets sizes and strides."""

_MOST_PENDING = 20_000  # writes; a program that never reads a result must not grow without end
_FIRST_ADDRESS = 1 << 60  # no process has such addresses. Libraries compare them to find ties.


class Cell:
    """The elements of a storage, in any shape, or None before they are first used."""

    __slots__ = ("__weakref__", "nbytes", "number", "value", "view")

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.number = nbytes, -1
        self.value: Tensor | None = None
        self.view: tuple[object, Tensor] | None = None
        """The last view that was read since a write, by its layout: a weight's transpose, say."""

    def elements(self, dtype: DType) -> Tensor:
        count = self.nbytes // dtype.itemsize
        if self.value is None:
            self.value = Tensor.zeros(count, dtype=dtype).clone()
        elif self.value.dtype is not dtype and count * dtype.itemsize == self.nbytes:
            self.value = self.value.flatten().bitcast(dtype)
            _pending.note(self)
        elif self.value.dtype is not dtype:  # a view of the bytes, short of the odd ones
            return self.elements(dtypes.uint8)[: count * dtype.itemsize].bitcast(dtype)
        return self.value


class _Pending:
    """The live cells that have been written to and not yet computed, in program order."""

    def __init__(self) -> None:
        self._cells: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()
        self._numbers, self._first = itertools.count(), 0
        self._lock = threading.RLock()

    def note(self, cell: Cell) -> None:
        with self._lock:
            self._cells.pop(cell.number, None)
            cell.number, cell.view = next(self._numbers), None
            self._cells[cell.number] = cell
        if cell.number - self._first > _MOST_PENDING:
            self.compute()

    def compute(self) -> None:
        with self._lock:
            values = [each.value for each in self._cells.values() if each.value is not None]
            self._cells.clear()
            self._first = next(self._numbers)
        if values:
            with without_provenance():
                Tensor.realize(*values)


_pending = _Pending()
compute_pending = _pending.compute
"""Computes every live tensor in one graph, so that nothing is computed again for a later read."""

_end, _end_lock = _FIRST_ADDRESS, threading.Lock()
_cells: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()
"""By address, since PyTorch's C++ makes further storages over the same one."""


def new_storage(nbytes: int) -> torch.UntypedStorage:
    global _end
    with _end_lock:
        address, _end = _end, _end + nbytes + 512 - nbytes % 512
    made: Any = torch._C._construct_storage_from_data_pointer(
        address, torch.device(NAME, 0), nbytes
    )
    made._cell = _cells[address] = Cell(nbytes)
    return made  # type: ignore[no-any-return]


def new_tensor(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    storage = new_storage(Layout(tuple(shape), tuple(strides)).span * dtype.itemsize)
    tensor = torch._C._acc.create_empty_tensor((0,), dtype)
    aten.set_.source_Storage_storage_offset.redispatch(
        ON_THE_CPU, tensor, storage, 0, shape, strides
    )
    return tensor


def is_loom(tensor: torch.Tensor) -> bool:
    return tensor.device.type == NAME


def cell_of(tensor: torch.Tensor) -> Cell:
    return _cells[tensor.untyped_storage().data_ptr()]


def _dtype_of(tensor: torch.Tensor) -> DType:
    if (found := FROM_TORCH.get(tensor.dtype)) is None:
        raise TypeError(f"the {NAME} device cannot hold {tensor.dtype}")
    return found


def _place_of(tensor: torch.Tensor, capacity: int) -> tuple[slice, Any]:
    """The part of its storage that a view is in, and its `Box` or `Layout` there."""
    layout = Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
    if (box := layout.box(capacity)) is not None:
        return slice(None), box
    first, length, place = layout.window(capacity)
    return slice(first, first + length), place


def _part(whole: Tensor, window: slice) -> Tensor:
    return whole if window.start is None else whole.flatten()[window]


def read(tensor: torch.Tensor) -> Tensor:
    """A view of its elements, which later writes to part of its storage may change."""
    dtype, shape = _dtype_of(tensor), tuple(tensor.shape)
    if 0 in shape:
        return Tensor.zeros(shape, dtype=dtype)
    cell = cell_of(tensor)
    whole = cell.elements(dtype)
    if tensor.nbytes == cell.nbytes and tensor.is_contiguous():
        return whole if whole.shape == shape else whole.reshape(shape)
    layout = shape, tensor.stride(), tensor.storage_offset(), dtype
    if (view := cell.view) is not None and view[0] == layout:
        return view[1]
    window, place = _place_of(tensor, whole.numel())
    found: Tensor = place.read(_part(whole, window))
    cell.view = None if isinstance(place, Layout) else (layout, found)  # a gather is no view
    return found


def write(tensor: torch.Tensor, value: Tensor) -> None:
    """`value` is cast and broadcast to fit."""
    dtype, shape, cell = _dtype_of(tensor), tuple(tensor.shape), cell_of(tensor)
    if 0 in shape:
        return
    value = converted(value if value.shape == shape else value.expand(shape), dtype)
    is_whole = tensor.nbytes == cell.nbytes
    if is_whole and tensor.is_contiguous():
        cell.value = value.clone()
    elif is_whole and Layout(shape, tensor.stride()).is_dense:
        cell.value = value.permute(storage_order(tensor.stride())).clone()
    else:
        value, whole, cell.view = value.clone(), cell.elements(dtype), None
        window, place = _place_of(tensor, whole.numel())
        place.write(_part(whole, window), value)
        if whole is not cell.value:
            cell.elements(dtypes.uint8)[: whole.nbytes()].assign(whole.bitcast(dtypes.uint8))
    _pending.note(cell)


def upload(host: torch.Tensor) -> Tensor:
    dtype = _dtype_of(host)
    data = host.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    return Tensor(data.view(dtype.numpy).reshape(host.shape), Device.DEFAULT, dtype)


def download(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous copy on the CPU."""
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    cell = cell_of(tensor)
    compute_pending()
    is_whole = tensor.nbytes == cell.nbytes and tensor.is_contiguous()
    value = cell.value if is_whole and cell.value is not None else read(tensor)
    try:
        data = value.reshape(-1).data().cast("B")
    except (IndexError, ValueError) as error:
        raise as_in_pytorch(error) from None
    return torch.frombuffer(data, dtype=tensor.dtype).reshape(tensor.shape)
