"""Device buffers, and the caching allocator behind them."""

from __future__ import annotations

import functools
import gc
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from loomgrad.errors import OutOfMemoryError
from loomgrad.pickling import loader, reduction
from loomgrad.runtime.counters import DeviceCounters, GlobalCounters, count_freed, freed
from loomgrad.runtime.device import Device, OpenDevice, engine_lock
from loomgrad.settings import MAX_BUFFER_SIZE

_ALWAYS_CACHED = 256 << 20
stamps = itertools.count()
_free: Callable[[Any], None] = freed.append


class Pool:
    """Caches freed memory by size class, up to the peak that was in use at once."""

    def __init__(self, name: str) -> None:
        self.device = Device[name]
        self.allocator = self.device.allocator
        self.idle: dict[int, list[Any]] = defaultdict(list)
        self._held = self._peak = 0
        self.counters = GlobalCounters.devices.setdefault(name, DeviceCounters())

    def release_idle(self) -> None:
        count_freed()
        for size, handles in list(self.idle.items()):
            while handles:
                self.allocator.free(handles.pop())
                self._held -= size

    def allocate(self, nbytes: int) -> Any:
        idle = sum(size * len(handles) for size, handles in list(self.idle.items()))
        near_peak = (
            self._held - idle + nbytes > self._peak * 3 // 4
        )  # where cached memory would raise the peak
        if idle > _ALWAYS_CACHED and (near_peak or idle > self._peak):
            self.release_idle()
            idle = 0
        try:
            handle = self.allocator.allocate(nbytes)
        except MemoryError:
            gc.collect()
            self.release_idle()
            idle = 0
            try:
                handle = self.allocator.allocate(nbytes)
            except MemoryError as error:
                raise OutOfMemoryError(
                    f"device {self.device.name} is out of memory: cannot allocate {nbytes:,} bytes"
                    f" with {self._held:,} bytes in use{f' ({error})' if str(error) else ''}"
                ) from None
        self._held += nbytes
        self._peak = max(self._peak, self._held - idle)
        return handle


@functools.cache
def pool_of(device: str) -> Pool:
    return Pool(device)


@dataclass(frozen=True, slots=True)
class AllocationRequest:
    """A request for `nbytes` that is within the limits, and the `size` that it is rounded to."""

    pool: Pool
    device: str
    nbytes: int
    size: int

    def take(self) -> Buffer:
        request: AllocationRequest | None
        entry: tuple[AllocationRequest, Any] | None
        try:
            request, handle = entry = freed.pop()
        except IndexError:
            request = entry = None
        if request is self:  # the fast path: reuses the buffer freed last, so no counter changes
            self.pool.allocator.reuse(handle)
        else:
            freed.extend([entry] if entry else ())
            request = entry = handle = None  # or the pool could not give that memory back
            entry = self, (handle := self._from_pool())
        buffer = Buffer()
        buffer.pool, buffer.device, buffer.nbytes = self.pool, self.device, self.nbytes
        buffer.handle, buffer.release = handle, functools.partial(_free, entry)
        buffer.stamp = next(stamps)
        return buffer

    def _from_pool(self) -> Any:
        count_freed()
        pool, own = self.pool, self.pool.counters
        try:
            pool.allocator.reuse(handle := pool.idle[self.size].pop())
        except IndexError:
            with engine_lock:
                handle = pool.allocate(self.size)
        for counters in (GlobalCounters, own):
            counters.allocated = used = counters.allocated + self.nbytes
            if used > counters.mem_peak:
                counters.mem_peak = used
        return handle


def request_for(device: str, nbytes: int) -> AllocationRequest:
    return _request_for(device, nbytes, MAX_BUFFER_SIZE.value)


@functools.lru_cache(maxsize=1024)
def _request_for(device: str, nbytes: int, cap: int) -> AllocationRequest:
    """Rounds up by at most a sixteenth, so that similar sizes share memory."""
    target = Device[device].target
    for limit in (target.max_buffer_bytes, target.computes and cap):
        if limit and nbytes > limit:
            raise OutOfMemoryError(
                f"a buffer of {nbytes:,} bytes is over the limit of {limit:,} on {device}"
            )
    unit = 1 << max(nbytes.bit_length() - 5, 8)
    size = max(-(-nbytes // unit), 1) * unit
    return AllocationRequest(
        pool_of(device), device, nbytes, min(size, target.max_buffer_bytes or size)
    )


class Buffer:
    """Bytes on a device, from `AllocationRequest.take` or `borrow`."""

    __slots__ = ("__weakref__", "device", "handle", "nbytes", "owner", "pool", "release", "stamp")
    device: str
    handle: Any
    nbytes: int
    owner: object
    """What keeps borrowed memory alive."""
    pool: Pool
    release: Callable[[], object]
    stamp: int
    """Equal stamps mean equal contents. Whatever writes to an input buffer must renew it."""
    __del__ = property(attrgetter("release"))  # runs no Python code, and so no signal handler

    @staticmethod
    def new(device: str, nbytes: int) -> Buffer:
        return request_for(device, nbytes).take()

    @staticmethod
    def borrow(device: str, nbytes: int, handle: Any, owner: object) -> Buffer:
        """Memory that `owner` keeps alive, by a `handle` from the allocator's `adopt`."""
        buffer = Buffer()
        buffer.stamp = next(stamps)
        buffer.release, buffer.handle, buffer.owner = tuple, handle, owner
        buffer.pool, buffer.device, buffer.nbytes = pool_of(device), device, nbytes
        return buffer

    def __reduce__(self) -> tuple[Any, ...]:
        data = self.to_array((self.nbytes,), np.dtype(np.uint8))
        return reduction("buffer", device=self.device, array=data)

    @staticmethod
    @loader("buffer")
    def from_array(device: str, array: npt.NDArray[Any]) -> Buffer:
        """A copy of an array's bytes, in row-major order."""
        buffer = Buffer.new(device, array.nbytes)
        if array.nbytes:
            with engine_lock:
                buffer.pool.allocator.copy_in(buffer.handle, _bytes_of(np.ascontiguousarray(array)))
        return buffer

    def part(self, offset: int, nbytes: int) -> Buffer:
        handle = self.pool.allocator.part(self.handle, offset, nbytes)
        return Buffer.borrow(self.device, nbytes, handle, self)

    def to_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
        """A copy of its first bytes, once the launches before this call have run."""
        array = np.empty(shape, dtype)
        if array.nbytes > self.nbytes:
            raise ValueError(
                f"{array.nbytes:,} bytes cannot be read from a buffer of {self.nbytes:,}"
            )
        if array.nbytes:
            with engine_lock:
                self.pool.allocator.copy_out(_bytes_of(array), self.handle)
        return array

    def copy_from(self, source: Buffer, nbytes: int) -> None:
        if not nbytes:
            return
        self.stamp = next(stamps)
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
        twin = Buffer.new(self.device, self.nbytes)
        twin.copy_from(self, self.nbytes)
        return twin


class DeviceMemory(NamedTuple):
    """A buffer as a plugin's function sees it: `handle` is for `device.allocator`."""

    device: OpenDevice
    handle: Any
    nbytes: int


def _bytes_of(array: npt.NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
