"""Cells that start out with data: on a device, from a file, or in one."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from loomgrad.dtype import DType, from_numpy
from loomgrad.engine.shards import store_array
from loomgrad.engine.storage import Cell, Version
from loomgrad.tensor.arguments import DeviceLike, checked_device
from loomgrad.tensor.disk import DiskCell, disk_path
from loomgrad.tensor.host_data import to_array


def stored_cell(array: npt.NDArray[Any], device: DeviceLike) -> Cell:
    """A cell with a copy of `array`."""
    if (path := disk_path(device)) is not None:
        return DiskCell.holding(path, array)
    dtype = from_numpy(array.dtype)
    buffer = store_array(checked_device(device, dtype), np.asarray(array, order="C"))
    return Cell(Version.holding(buffer, dtype, array.shape))


def cell_with_file(data: object, device: DeviceLike, dtype: DType | None) -> Cell:
    """The cell of a tensor that is made from a file, or in one."""
    if not isinstance(data, os.PathLike):
        scalar = isinstance(data, int | float)
        array = to_array([data] if scalar else data, dtype)[0]
        return stored_cell(array.reshape(()) if scalar else array, device)
    cell = DiskCell.of_file(Path(data))
    if dtype is not None:
        whole = cell.array.size - cell.array.size % dtype.itemsize
        cell = DiskCell(cell.file, cell.array[:whole].view(dtype.numpy))
    return cell if device is None or disk_path(device) else stored_cell(cell.array, device)
