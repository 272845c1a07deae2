"""Storage buffers. WebGPU copies only whole words, so a shader writes any trailing bytes."""

from __future__ import annotations

import struct
from functools import cached_property
from typing import Any

from loomgrad.backend import Allocator
from loomgrad_webgpu.driver import STORAGE, Context
from loomgrad_webgpu.native import Dispatch

_VECTOR_BYTES = 16
_STAGE_BYTES = 32 << 20  # wgpu stages a transfer in a buffer of its size

_MERGE = """
struct Tail { word: u32, place: u32, mask: u32 }
@group(0) @binding(0) var<storage, read> tail: Tail;
@group(0) @binding(1) var<storage, read_write> words: array<u32>;
@compute @workgroup_size(1) fn main() {
  words[tail.place] = (words[tail.place] & ~tail.mask) | (tail.word & tail.mask);
}"""


class WebGPUAllocator(Allocator):
    def __init__(self, context: Context) -> None:
        self.context = context
        # wgpu releases a buffer that is collected in a cycle, even if the core then reuses it.
        self._live: set[Any] = set()
        self._tail = self.allocate(12)

    def allocate(self, nbytes: int) -> Any:
        size = max(-(-nbytes // _VECTOR_BYTES), 1) * _VECTOR_BYTES
        if size > (limit := self.context.device.limits["max-buffer-size"]):
            raise MemoryError(f"the adapter's largest buffer has {limit:,} bytes")
        with self.context:
            handle = self.context.device.create_buffer(size=size, usage=STORAGE)
        self._live.add(handle)
        return handle

    def free(self, handle: Any) -> None:
        with self.context:
            self._live.remove(handle)
            self.context.flush()
            handle.destroy()  # wgpu keeps the memory until submitted work is done with it

    def copy_in(self, handle: Any, data: memoryview) -> None:
        whole = data[: len(data) // 4 * 4]
        with self.context:
            for start in range(0, len(whole), _STAGE_BYTES):
                self.context.queue.write_buffer(handle, start, whole[start : start + _STAGE_BYTES])
            if len(data) % 4:
                self.context.queue.write_buffer(
                    self._tail, 0, struct.pack("4s", bytes(data[len(whole) :]))
                )
                self._merge_tail(handle, len(data))

    def copy_out(self, data: memoryview, handle: Any) -> None:
        with self.context:
            for start in range(0, len(data), _STAGE_BYTES):
                part = data[start : start + _STAGE_BYTES]
                words = self.context.queue.read_buffer(handle, start, -(-len(part) // 4) * 4)
                part[:] = words[: len(part)]

    def copy(self, target: Any, source: Any, nbytes: int) -> None:
        if target is source:
            return
        whole = nbytes // 4 * 4
        with self.context:
            encoder = self.context.device.create_command_encoder()
            encoder.copy_buffer_to_buffer(source, 0, target, 0, whole)
            if nbytes % 4:
                encoder.copy_buffer_to_buffer(source, whole, self._tail, 0, 4)
            self.context.queue.submit([encoder.finish()])
            if nbytes % 4:
                self._merge_tail(target, nbytes)

    @cached_property
    def _merge(self) -> tuple[Any, Any]:
        return self.context.pipeline(_MERGE, ["read-only-storage", "storage"])

    def _merge_tail(self, handle: Any, nbytes: int) -> None:
        """Ends a copy of `nbytes` with the word that waits in `_tail`."""
        place, count = divmod(nbytes, 4)
        self.context.queue.write_buffer(self._tail, 4, struct.pack("<II", place, 256**count - 1))
        pipeline, layout = self._merge
        self.context.submit([Dispatch(pipeline, self.context.bind(layout, self._tail, handle))])
