"""Creates storages with initial data: from an array, from a file, or in a file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from loomgrad.dtype import DType, dtypes, from_numpy
from loomgrad.runtime.buffer import Buffer
from loomgrad.runtime.device import Device, engine_lock
from loomgrad.runtime.shards import AnyBuffer, store_array
from loomgrad.tensor.arguments import DeviceLike, checked_device
from loomgrad.tensor.storage import dlpack
from loomgrad.tensor.storage.disk import DiskStorage, disk_path
from loomgrad.tensor.storage.file_arrays import FileArray
from loomgrad.tensor.storage.host_data import to_array
from loomgrad.tensor.storage.versions import Storage, StorageVersion

_CHUNK_BYTES = 1 << 19  # stays in the processor's cache between the read and the copy
_SMALL_BYTES = 1 << 15  # for which one more copy costs less than avoiding it


def stored_storage(array: npt.NDArray[Any], device: DeviceLike) -> Storage:
    """A storage with a copy of `array`."""
    if (path := disk_path(device)) is not None:
        return DiskStorage.holding(path, array)
    dtype = from_numpy(array.dtype)
    buffer = store_array(checked_device(device, dtype), np.asarray(array, order="C"))
    return Storage(StorageVersion.holding(buffer, dtype, array.shape))


def loaded_storage(array: FileArray, device: DeviceLike) -> Storage:
    """A storage with a copy of `array`. Where it can, that takes no other memory of its size."""
    if disk_path(device):
        return stored_storage(array.read(), device)
    name, is_large = checked_device(device, array.dtype), array.nbytes > _SMALL_BYTES
    buffer: AnyBuffer
    if is_large and array.is_dense and type(name) is str and Device[name].target.divisible_memory:
        _fill(buffer := Buffer.new(name, array.nbytes), array)
    else:
        buffer = store_array(name, array.read_bytes())
    return Storage(StorageVersion.holding(buffer, array.dtype, array.shape))


def _fill(buffer: Buffer, array: FileArray) -> None:
    """Reads straight into the host's memory, and into any other by chunks."""
    allocator = buffer.pool.allocator
    with engine_lock:
        shared = allocator.export(buffer.handle)
    if shared is not None and shared[0] == dlpack.CPU:
        Device[buffer.device].synchronize()  # a kernel may still use this memory's last tensor
        descriptor = dlpack.Descriptor(shared[:2], shared[2], dtypes.uint8, (array.nbytes,), None)
        array.source.read_into(dlpack.array_at(descriptor, buffer), array.offset)
        return
    chunk = np.empty(_CHUNK_BYTES, np.uint8)
    for start in range(0, array.nbytes, _CHUNK_BYTES):
        data = chunk[: array.nbytes - start]
        array.source.read_into(data, array.offset + start)
        with engine_lock:
            allocator.copy_in(buffer.part(start, data.size).handle, data.data)


def storage_with_file(data: object, device: DeviceLike, dtype: DType | None) -> Storage:
    """The storage of a tensor that is made from a file, or in one."""
    if not isinstance(data, os.PathLike):
        scalar = isinstance(data, int | float)
        array = to_array([data] if scalar else data, dtype)[0]
        return stored_storage(array.reshape(()) if scalar else array, device)
    storage = DiskStorage.of_file(Path(data), dtype or dtypes.uint8)
    return storage if device is None or disk_path(device) else loaded_storage(storage.array, device)
