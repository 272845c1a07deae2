"""Buffers in shared storage, which the host reads and writes in place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from loomgrad.backend import Allocator
from loomgrad_metal.queue import Queue


@dataclass(eq=False)
class Buffer:
    memory: Any
    """The MTLBuffer."""
    nbytes: int
    batch: int = 0
    """The last batch that uses it: the host need wait for no later one."""
    writer: int = 0
    """The last batch that writes its contents, or 0 if they come from none."""


class MetalAllocator(Allocator):
    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self._held = 0

    def allocate(self, nbytes: int) -> Buffer:
        gpu, driver = self.queue.gpu, self.queue.driver
        driver.forks.check()
        if nbytes > gpu.maxBufferLength():
            raise MemoryError("more than Metal allows in one buffer")
        # Metal hands out more than the GPU can use, and then fails the batches that touch it.
        if self._held + nbytes > (most := gpu.recommendedMaxWorkingSetSize()):
            raise MemoryError(f"the GPU's working set is limited to {most:,} bytes")
        if self.queue.ran_out_of_memory:  # the core frees its cache, and asks again
            self.queue.ran_out_of_memory = False
            raise MemoryError("a command buffer ran out of memory")
        shared = driver.metal.MTLResourceStorageModeShared
        with driver.autorelease_pool():
            memory = gpu.newBufferWithLength_options_(max(nbytes, 1), shared)
        if memory is None:
            raise MemoryError("Metal has no memory left")
        self._held += nbytes
        return Buffer(memory, nbytes)

    def free(self, handle: Buffer) -> None:
        self.queue.wait_for(handle.batch)  # the batches that use it keep it until they have run
        with self.queue.driver.autorelease_pool():
            handle.memory = None
        self._held -= handle.nbytes

    def reuse(self, handle: Buffer) -> None:
        handle.writer = 0

    def _contents(self, handle: Buffer, nbytes: int) -> memoryview:
        self.queue.wait_for(handle.batch)
        return memoryview(handle.memory.contents().as_buffer(nbytes)).cast("B")

    def _read(self, handle: Buffer, nbytes: int) -> memoryview:
        contents = self._contents(handle, nbytes)
        self.queue.check_written_by(handle.writer)
        return contents

    def copy_in(self, handle: Buffer, data: memoryview) -> None:
        self._contents(handle, len(data))[:] = data
        handle.writer = 0

    def copy_out(self, data: memoryview, handle: Buffer) -> None:
        data[:] = self._read(handle, len(data))

    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None:
        if nbytes % 4:  # on macOS, a blit moves whole words
            self.copy_in(target, self._read(source, nbytes))
            return
        encoder = self.queue.encoder("blit")
        self.queue.check_written_by(source.writer)
        encoder.copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(
            source.memory, 0, target.memory, 0, nbytes
        )
        source.batch = target.batch = target.writer = self.queue.batch
