"""Memory that another library can read and write at any time."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence

from loomgrad.errors import JitError
from loomgrad.runtime.buffer import Buffer, stamps
from loomgrad.runtime.device import engine_lock
from loomgrad.runtime.interrupts import Uninterrupted
from loomgrad.tensor.storage.checks import raise_if_failed
from loomgrad.tensor.storage.provenance import origins_of
from loomgrad.tensor.storage.realize import overwrite, realize
from loomgrad.tensor.storage.versions import Storage, StorageOrView, StorageVersion


def export(storage: Storage) -> Buffer:
    """Pins a storage's buffer for another library. Lazy readers keep a copy of its old value."""
    with engine_lock:
        realize([storage.version])
        raise_if_failed(storage.version)
        buffer = _buffer_of(storage)
        if not storage.exported:
            old, new = (
                weakref.ref(storage.version),
                StorageVersion.holding(buffer, storage.dtype, storage.shape),
            )
            if storage.version.src:  # history that it was told to keep
                new.src, new.keeps_history = (storage.version,), True
            elif not storage.flags.is_leaf:
                new.provenance = origins_of([storage.version])
            with Uninterrupted():
                storage.advance(new)
                storage.exported = True
                storage.note_rearranged()
                overwrite([old], [], lambda: None)
        wait_for([storage])
        return buffer


def snapshot(impl: StorageOrView) -> StorageVersion:
    """A copy of a shared value as it is now, for an expression that is computed later."""
    with engine_lock:
        copy = StorageVersion.of(impl.read())
        if impl.region is impl.storage.region:
            copy.buffer = _buffer_of(impl.storage).clone()
        else:
            copy.keeps_history = True
            realize([copy])
        copy.keeps_history, copy.depth = False, 1  # gradients pass through it, and it is no result
        wait_for([impl.storage])
        return copy


def wait_for(storages: Iterable[Storage]) -> None:
    """Waits for kernels that use these storages, before their owners change or free them."""
    for device in {_buffer_of(storage).pool.device for storage in storages}:
        device.synchronize()


def begin_sharing(shared: Sequence[Storage], written: Sequence[Storage]) -> None:
    """Call it before a run on `shared` storages, whose owners may have changed them.

    A schedule orders reads and writes by storage, and two imports of one array are two storages.
    """
    for storage in shared:
        _buffer_of(storage).stamp = next(stamps)
    for storage, other in itertools.product(filter(shared.__contains__, written), shared):
        (where, start, end), (elsewhere, first, last) = _span(storage), _span(other)
        if storage is not other and where == elsewhere and start < last and first < end:
            raise JitError(
                "a TinyJit cannot write to memory that it also has through another import:"
                " import the array once, and take views of that tensor"
            )


def end_sharing(shared: Sequence[Storage]) -> None:
    """Call it after that run, before their owners can look at them."""
    wait_for(shared)
    for storage in shared:
        raise_if_failed(storage.version)


def _span(storage: Storage) -> tuple[object, int, int]:
    buffer = _buffer_of(storage)
    *where, address = buffer.pool.allocator.export(buffer.handle) or (id(buffer), 0)
    return where, address, address + buffer.nbytes


def _buffer_of(storage: Storage) -> Buffer:
    assert isinstance(storage.version.buffer, Buffer)
    return storage.version.buffer
