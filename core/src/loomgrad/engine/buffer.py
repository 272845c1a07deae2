"""Device memory, and the cache that spares the allocator most calls."""

from __future__ import annotations

import functools
import gc
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from loomgrad.device import Device, OpenDevice, engine_lock
from loomgrad.engine.counters import DeviceCounters, GlobalCounters
from loomgrad.errors import OutOfMemoryError
from loomgrad.settings import MAX_BUFFER_SIZE

_ALWAYS_CACHED = 256 << 20


class Pool:
    """Keeps freed memory by size class. It idles no more than was ever in use at once."""

    def __init__(self, name: str) -> None:
        self.device = Device[name]
        self.allocator = self.device.allocator
        self._idle: dict[int, list[Any]] = defaultdict(list)
        self._held = self._peak = 0
        self.counters = GlobalCounters.devices.setdefault(name, DeviceCounters())

    def take(self, room: int) -> Any:
        try:
            return self._idle[room].pop()
        except IndexError:
            with engine_lock:
                return self._allocate(room)

    def give_back(self, handle: Any, room: int) -> None:
        self._idle[room].append(handle)

    def release_idle(self) -> None:
        for room, handles in list(self._idle.items()):
            while handles:
                self.allocator.free(handles.pop())
                self._held -= room
            del self._idle[room]

    def _allocate(self, room: int) -> Any:
        idle = sum(size * len(handles) for size, handles in list(self._idle.items()))
        near_peak = self._held - idle + room > self._peak * 3 // 4  # where idle memory would add up
        if idle > _ALWAYS_CACHED and (near_peak or idle > self._peak):
            self.release_idle()
            idle = 0
        try:
            handle = self.allocator.allocate(room)
        except MemoryError:
            gc.collect()
            self.release_idle()
            idle = 0
            try:
                handle = self.allocator.allocate(room)
            except MemoryError as error:
                raise OutOfMemoryError(
                    f"device {self.device.name} is out of memory: cannot allocate {room:,} bytes"
                    f" with {self._held:,} bytes in use{f' ({error})' if str(error) else ''}"
                ) from None
        self._held += room
        self._peak = max(self._peak, self._held - idle)
        return handle


@functools.cache
def pool_of(device: str) -> Pool:
    return Pool(device)


@functools.lru_cache(maxsize=1024)
def _size_class(nbytes: int) -> int:
    """Rounds up by at most a sixteenth, so that similar sizes share memory."""
    unit = 1 << max(nbytes.bit_length() - 5, 8)
    return max(-(-nbytes // unit), 1) * unit


class Buffer:
    """Bytes on a device. `borrowed` is a handle and the object that keeps its memory alive."""

    __slots__ = ("_owner", "_room", "device", "handle", "nbytes", "pool")

    def __init__(
        self, device: str, nbytes: int, borrowed: tuple[Any, object] | None = None
    ) -> None:
        self._room = 0
        self.pool, self.device, self.nbytes = pool_of(device), device, nbytes
        if borrowed is not None:
            self.handle, self._owner = borrowed
            return
        target, room = self.pool.device.target, _size_class(nbytes)
        for limit in (target.max_buffer_bytes, target.computes and MAX_BUFFER_SIZE.value):
            if limit and nbytes > limit:
                raise OutOfMemoryError(
                    f"a buffer of {nbytes:,} bytes is over the limit of {limit:,} on {device}"
                )
        room = min(room, target.max_buffer_bytes or room)
        self.handle = self.pool.take(room)
        self._room = room
        GlobalCounters.mem_used = used = GlobalCounters.mem_used + nbytes
        if used > GlobalCounters.mem_peak:
            GlobalCounters.mem_peak = used
        own = self.pool.counters
        own.mem_used = used = own.mem_used + nbytes
        if used > own.mem_peak:
            own.mem_peak = used

    def __del__(self, counters: type[GlobalCounters] = GlobalCounters) -> None:
        if self._room:
            counters.mem_used -= self.nbytes
            self.pool.counters.mem_used -= self.nbytes
            self.pool.give_back(self.handle, self._room)

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer.from_array, (self.device, self.to_array((self.nbytes,), np.dtype(np.uint8)))

    @staticmethod
    def from_array(device: str, array: npt.NDArray[Any]) -> Buffer:
        """A copy of a C-contiguous array's bytes."""
        buffer = Buffer(device, array.nbytes)
        if array.nbytes:
            with engine_lock:
                buffer.pool.allocator.copy_in(buffer.handle, _bytes_of(array))
        return buffer

    def part(self, offset: int, nbytes: int) -> Buffer:
        return Buffer(
            self.device, nbytes, (self.pool.allocator.part(self.handle, offset, nbytes), self)
        )

    def to_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
        array = np.empty(shape, dtype)
        if array.nbytes:
            with engine_lock:
                self.pool.allocator.copy_out(_bytes_of(array), self.handle)
        return array

    def copy_from(self, source: Buffer, nbytes: int) -> None:
        if not nbytes:
            return
        if source.pool is self.pool:
            self.pool.allocator.copy(self.handle, source.handle, nbytes)
            return
        self.pool.counters.bytes_received += nbytes
        source.pool.counters.bytes_sent += nbytes
        own, peer = self.pool.allocator, source.pool.allocator
        if type(own) is type(peer) and own.copy_from_peer(self.handle, peer, source.handle, nbytes):
            return
        own.copy_in(self.handle, source.to_array((nbytes,), np.dtype(np.uint8)).data)

    def clone(self) -> Buffer:
        twin = Buffer(self.device, self.nbytes)
        twin.copy_from(self, self.nbytes)
        return twin


class DeviceMemory(NamedTuple):
    """A buffer as a plugin's function sees it: `handle` is for `device.allocator`."""

    device: OpenDevice
    handle: Any
    nbytes: int


def _bytes_of(array: npt.NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
