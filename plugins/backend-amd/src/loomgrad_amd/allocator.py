"""Device memory, whose handles are addresses."""

# mypy: allow-untyped-calls

from __future__ import annotations

from rocm.bindings import hip

from loomgrad.backend import Allocator
from loomgrad_amd.driver import Context, check

_DLPACK_ROCM = 10
_ALIGNMENT = 16  # of vectors
_Kind = hip.hipMemcpyKind


class HIPAllocator(Allocator):
    """Copies to and from the host wait for the stream, and the runtime stages them itself."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def allocate(self, nbytes: int) -> int:
        if nbytes >> 63:
            raise MemoryError("more than an address space")
        with self.context.current():
            return int(check(hip.hipMalloc(max(nbytes, 1))))

    def free(self, handle: int) -> None:
        with self.context.current():
            check(hip.hipFree(handle))  # which waits for the device

    def copy_in(self, handle: int, data: memoryview) -> None:
        kind, stream = _Kind.hipMemcpyHostToDevice, self.context.stream
        with self.context.current():
            check(hip.hipMemcpyWithStream(handle, data, len(data), kind, stream))

    def copy_out(self, data: memoryview, handle: int) -> None:
        kind, stream = _Kind.hipMemcpyDeviceToHost, self.context.stream
        with self.context.current():
            check(hip.hipMemcpyWithStream(data, handle, len(data), kind, stream))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        kind, stream = _Kind.hipMemcpyDeviceToDevice, self.context.stream
        with self.context.current():
            check(hip.hipMemcpyAsync(target, source, nbytes, kind, stream))

    def copy_from_peer(self, target: int, peer: Allocator, source: int, nbytes: int) -> bool:
        assert isinstance(peer, HIPAllocator)
        ours, theirs = self.context, peer.context
        ours.wait_stream(ours.stream, theirs, theirs.stream)
        with ours.current():
            places = target, ours.index, source, theirs.index
            check(hip.hipMemcpyPeerAsync(*places, nbytes, ours.stream))
        theirs.wait_stream(theirs.stream, ours, ours.stream)  # or it could overwrite the source
        return True

    def part(self, handle: int, offset: int, nbytes: int) -> int:
        return handle + offset

    def export(self, handle: int) -> tuple[int, int, int]:
        return _DLPACK_ROCM, self.context.index, handle

    def adopt(self, address: int, nbytes: int) -> int | None:
        with self.context.current():
            check(hip.hipDeviceSynchronize())  # its owner may be writing to it on any stream
        return self.borrow(address, nbytes)

    def borrow(self, address: int, nbytes: int) -> int | None:
        return None if address % _ALIGNMENT else address
