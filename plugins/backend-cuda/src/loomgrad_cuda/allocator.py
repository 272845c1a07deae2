"""Device memory, whose handles are addresses, and copies through pinned host memory."""

from __future__ import annotations

import ctypes
from functools import cached_property
from typing import cast

from cuda.bindings import driver as cu

from loomgrad.backend import Allocator
from loomgrad_cuda.driver import Context, check

_DLPACK_CUDA = 2
_ALIGNMENT = 16  # of vectors and tensor maps
_STAGING_BYTES = 4 << 20


class _StagingBuffer:
    """Pinned memory, and an event that follows the last copy that used it."""

    def __init__(self) -> None:
        self.address = int(check(cu.cuMemAllocHost(_STAGING_BYTES)))
        pinned = (ctypes.c_char * _STAGING_BYTES).from_address(self.address)
        self.data = memoryview(pinned).cast("B")
        self.event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self.used = 0


class CUDAAllocator(Allocator):
    def __init__(self, context: Context) -> None:
        self.context = context

    @cached_property
    def _staging(self) -> list[_StagingBuffer]:
        """Double buffering: the host works on one while the device works on the other."""
        return [_StagingBuffer(), _StagingBuffer()]

    def allocate(self, nbytes: int) -> int:
        if nbytes >> 63:
            raise MemoryError("more than an address space")
        with self.context:
            return int(check(cu.cuMemAlloc(max(nbytes, 1))))

    def free(self, handle: int) -> None:
        self.context.synchronize()
        with self.context:
            check(cu.cuMemFree(handle))

    def copy_in(self, handle: int, data: memoryview) -> None:
        """Small copies share a staging buffer, so the host seldom waits for the device."""
        stream = self.context.stream
        with self.context:
            for start in range(0, len(data), _STAGING_BYTES):
                part, stage = data[start : start + _STAGING_BYTES], self._staging[0]
                if stage.used + len(part) > _STAGING_BYTES:
                    check(cu.cuEventRecord(stage.event, stream))
                    self._staging.reverse()
                    stage = self._staging[0]
                    check(cu.cuEventSynchronize(stage.event))
                    stage.used = 0
                stage.data[stage.used : stage.used + len(part)] = part
                source = stage.address + stage.used
                stage.used += -(-len(part) // 256) * 256
                check(cu.cuMemcpyHtoDAsync(handle + start, source, len(part), stream))

    def copy_out(self, data: memoryview, handle: int) -> None:
        stream, starts = self.context.stream, range(0, len(data), _STAGING_BYTES)
        parts = [data[start : start + _STAGING_BYTES] for start in starts]
        with self.context:
            for number in range(len(parts) + 1):
                filling, filled = self._staging[number % 2], self._staging[1 - number % 2]
                if number < len(parts):
                    source, size = handle + starts[number], len(parts[number])
                    check(cu.cuMemcpyDtoHAsync(filling.address, source, size, stream))
                    check(cu.cuEventRecord(filling.event, stream))
                if number:
                    check(cu.cuEventSynchronize(filled.event))
                    parts[number - 1][:] = filled.data[: len(parts[number - 1])]

    def copy(self, target: int, source: int, nbytes: int) -> None:
        with self.context:
            check(cu.cuMemcpyDtoDAsync(target, source, nbytes, self.context.stream))

    def part(self, handle: int, offset: int, nbytes: int) -> int:
        return handle + offset

    def copy_from_peer(self, target: int, peer: Allocator, source: int, nbytes: int) -> bool:
        theirs, ours = cast(CUDAAllocator, peer).context, self.context
        ours.wait_stream(ours.stream, theirs, theirs.stream)
        with ours:
            check(
                cu.cuMemcpyPeerAsync(
                    target, ours.handle, source, theirs.handle, nbytes, ours.stream
                )
            )
        theirs.wait_stream(theirs.stream, ours, ours.stream)  # or it could overwrite the source
        return True

    def export(self, handle: int) -> tuple[int, int, int]:
        return _DLPACK_CUDA, self.context.index, handle

    def adopt(self, address: int, nbytes: int) -> int | None:
        with self.context:
            check(cu.cuCtxSynchronize())  # its owner may be writing to it on any stream
        return self.borrow(address, nbytes)

    def borrow(self, address: int, nbytes: int) -> int | None:
        return None if address % _ALIGNMENT else address
