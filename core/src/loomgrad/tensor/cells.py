"""Cells that start out with data: on a device, from a file, or in one."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from loomgrad.device import Device, engine_lock
from loomgrad.dtype import DType, dtypes, from_numpy
from loomgrad.engine.buffer import Buffer
from loomgrad.engine.shards import store_array
from loomgrad.engine.storage import Cell, Version
from loomgrad.tensor import dlpack
from loomgrad.tensor.arguments import DeviceLike, checked_device
from loomgrad.tensor.disk import DiskCell, disk_path
from loomgrad.tensor.file_arrays import FileArray
from loomgrad.tensor.host_data import to_array

_CHUNK_BYTES = 1 << 19  # stays in the processor's cache between the read and the copy
_SMALL_BYTES = 1 << 15  # for which one more copy costs less than avoiding it


def stored_cell(array: npt.NDArray[Any], device: DeviceLike) -> Cell:
    """A cell with a copy of `array`."""
    if (path := disk_path(device)) is not None:
        return DiskCell.holding(path, array)
    dtype = from_numpy(array.dtype)
    buffer = store_array(checked_device(device, dtype), np.asarray(array, order="C"))
    return Cell(Version.holding(buffer, dtype, array.shape))


def loaded_cell(array: FileArray, device: DeviceLike) -> Cell:
    """A cell with a copy of `array`. Where it can, that takes no other memory of its size."""
    dtype = from_numpy(array.dtype)
    if not disk_path(device) and array.nbytes > _SMALL_BYTES and array.is_dense:
        name = checked_device(device, dtype)
        if isinstance(name, str) and Device[name].target.divisible_memory:
            _fill(buffer := Buffer.new(name, array.nbytes), array)
            return Cell(Version.holding(buffer, dtype, array.shape))
    return stored_cell(array.read(), device)


def _fill(buffer: Buffer, array: FileArray) -> None:
    """Reads straight into the host's memory, and into any other by chunks."""
    allocator = buffer.pool.allocator
    with engine_lock:
        shared = allocator.export(buffer.handle)
    if shared is not None and shared[0] == dlpack.CPU:
        Device[buffer.device].synchronize()  # a kernel may still use this memory's last tensor
        layout = dlpack.Layout(shared[:2], shared[2], dtypes.uint8, (array.nbytes,), None)
        array.source.read_into(dlpack.array_at(layout, buffer), array.offset)
        return
    chunk = np.empty(_CHUNK_BYTES, np.uint8)
    for start in range(0, array.nbytes, _CHUNK_BYTES):
        data = chunk[: array.nbytes - start]
        array.source.read_into(data, array.offset + start)
        with engine_lock:
            allocator.copy_in(buffer.part(start, data.size).handle, data.data)


def cell_with_file(data: object, device: DeviceLike, dtype: DType | None) -> Cell:
    """The cell of a tensor that is made from a file, or in one."""
    if not isinstance(data, os.PathLike):
        scalar = isinstance(data, int | float)
        array = to_array([data] if scalar else data, dtype)[0]
        return stored_cell(array.reshape(()) if scalar else array, device)
    cell = DiskCell.of_file(Path(data), dtype or dtypes.uint8)
    return cell if device is None or disk_path(device) else loaded_cell(cell.array, device)
