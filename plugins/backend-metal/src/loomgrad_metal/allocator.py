"""Buffers in shared storage, which the host reads and writes in place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from loomgrad.backend import Allocator
from loomgrad_metal.driver import Queue


@dataclass(eq=False)
class Buffer:
    memory: Any
    """The MTLBuffer."""
    batch: int = 0
    """The last batch that uses it: the host need wait for no later one."""


class MetalAllocator(Allocator):
    def __init__(self, queue: Queue) -> None:
        self.queue = queue

    def allocate(self, nbytes: int) -> Buffer:
        gpu, driver = self.queue.gpu, self.queue.driver
        driver.forks.check()
        if nbytes > gpu.maxBufferLength():
            raise MemoryError("more than Metal allows in one buffer")
        shared = driver.metal.MTLResourceStorageModeShared
        with driver.autorelease_pool():
            memory = gpu.newBufferWithLength_options_(max(nbytes, 1), shared)
        if memory is None:
            raise MemoryError("Metal has no memory left")
        return Buffer(memory)

    def free(self, handle: Buffer) -> None:
        with self.queue.driver.autorelease_pool():
            handle.memory = None  # the batches that use it keep it until they have run

    def _contents(self, handle: Buffer, nbytes: int) -> memoryview:
        self.queue.wait_for(handle.batch)
        return memoryview(handle.memory.contents().as_buffer(nbytes)).cast("B")

    def copy_in(self, handle: Buffer, data: memoryview) -> None:
        self._contents(handle, len(data))[:] = data

    def copy_out(self, data: memoryview, handle: Buffer) -> None:
        data[:] = self._contents(handle, len(data))

    def copy(self, target: Buffer, source: Buffer, nbytes: int) -> None:
        if nbytes % 4:  # on macOS, a blit moves whole words
            self.copy_in(target, self._contents(source, nbytes))
            return
        self.queue.encoder("blit").copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(
            source.memory, 0, target.memory, 0, nbytes
        )
        source.batch = target.batch = self.queue.batch
