"""Buffers, and the sub-buffers and images that are views of them."""

from __future__ import annotations

from typing import Any

import pyopencl as cl

from loomgrad.backend import Allocator
from loomgrad_opencl.queue import Queue

_TEXEL_BYTES = 16  # of the widest image
_MOST_PARTS = 1024  # of one buffer, that are kept for later runs
# A float image may change NaNs and flush subnormals, so every dtype is read as its bits.
_CHANNELS = {
    1: cl.channel_type.UNSIGNED_INT8,
    2: cl.channel_type.UNSIGNED_INT16,
    4: cl.channel_type.UNSIGNED_INT32,
}


def _whole_texels(nbytes: int) -> int:
    return max(-(-nbytes // _TEXEL_BYTES), 1) * _TEXEL_BYTES


class Memory:
    """A buffer or sub-buffer. Views are slow to make, so it keeps those that are made of it."""

    def __init__(self, buffer: Any, nbytes: int) -> None:
        self.buffer, self.nbytes = buffer, nbytes
        self._images: dict[int, Any] = {}
        self._parts: dict[tuple[int, int], Memory] = {}

    def image(self, queue: Queue, itemsize: int) -> Any:
        """A buffer that was rounded up may be longer than an image, though its tensor is not."""
        if itemsize not in self._images:
            texels = min(self.nbytes // (4 * itemsize), queue.device.image_max_buffer_size)
            layout = cl.ImageFormat(cl.channel_order.RGBA, _CHANNELS[itemsize])
            self._images[itemsize] = cl.create_image(
                queue.context, cl.mem_flags.READ_ONLY, layout, (texels,), buffer=self.buffer
            )
        return self._images[itemsize]

    def part(self, offset: int, nbytes: int) -> Memory:
        if (offset, nbytes) not in self._parts:
            if len(self._parts) >= _MOST_PARTS:  # pyopencl releases one when its last user goes
                del self._parts[next(iter(self._parts))]
            self._parts[offset, nbytes] = Memory(self.buffer.get_sub_region(offset, nbytes), nbytes)
        return self._parts[offset, nbytes]

    def release(self) -> None:
        """The driver keeps the memory for as long as a view or a queued command has it."""
        while self._parts:
            self._parts.popitem()[1].release()
        while self._images:
            self._images.popitem()[1].release()
        self.buffer.release()


class OpenCLAllocator(Allocator):
    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self._held = 0

    def allocate(self, nbytes: int) -> Memory:
        queue, nbytes = self.queue, _whole_texels(nbytes)
        try:
            handle = self._allocate(nbytes)
        except MemoryError:
            queue.wait()  # so that what the core now frees is free at once
            raise
        self._held += nbytes
        return handle

    def _allocate(self, nbytes: int) -> Memory:
        queue, device = self.queue, self.queue.device
        with queue:
            if nbytes > device.max_mem_alloc_size:
                raise MemoryError(f"its largest buffer has {device.max_mem_alloc_size:,} bytes")
            # A driver may hand out more than there is, and then fail the commands that use it.
            if self._held + nbytes > device.global_mem_size:
                raise MemoryError(f"it has {device.global_mem_size:,} bytes")
            try:
                buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, nbytes)
                # Otherwise the memory is taken at its first use, too late for the core to retry.
                undefined = cl.mem_migration_flags.CONTENT_UNDEFINED
                queue.track(cl.enqueue_migrate_mem_objects(queue.commands, [buffer], undefined))
            except cl.Error as error:
                if error.what.is_out_of_memory():  # which includes OUT_OF_RESOURCES
                    raise MemoryError(str(error)) from error
                raise
        return Memory(buffer, nbytes)

    def free(self, handle: Memory) -> None:
        with self.queue:
            handle.release()
        self._held -= handle.nbytes

    def part(self, handle: Memory, offset: int, nbytes: int) -> Memory:
        with self.queue:
            return handle.part(offset, _whole_texels(nbytes))

    def copy_in(self, handle: Memory, data: memoryview) -> None:
        if data.nbytes:
            self._copy(handle.buffer, data, is_blocking=True)

    def copy_out(self, data: memoryview, handle: Memory) -> None:
        self.queue.wait()  # first, so that a failed launch is the error that is reported
        if data.nbytes:
            self._copy(data, handle.buffer, is_blocking=True)
            self.queue.wait()

    def copy(self, target: Memory, source: Memory, nbytes: int) -> None:
        if nbytes and target is not source:
            self._copy(target.buffer, source.buffer, byte_count=nbytes)

    def _copy(self, target: Any, source: Any, **options: Any) -> None:
        with self.queue:
            event = cl.enqueue_copy(self.queue.commands, target, source, **options)
            self.queue.track(event)
