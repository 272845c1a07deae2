"""The parts of the Metal framework that the backend uses, with the rules of its validation layer.

A command buffer runs only when it, or a later one, is waited for, so a missing wait shows.
"""

# ruff: noqa: N802 (Metal's names)

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from loomgrad.backend import CompileError, DeviceError, Signature
from loomgrad_conformance.simulator import Block, GuardedAllocator, SimulatedRuntime, scalars_from
from loomgrad_metal.simulator.library import BUFFER_SLOTS, Kernel, compile_kernel
from loomgrad_metal.simulator.selectors import Object, autorelease_pool, pooled, require
from loomgrad_metal.target import target_for

_APPLE7, _METAL_3, _SHARED_STORAGE = 1007, 3 << 16, 0
_MOST_THREADS, _SHARED_BYTES, _MEMORY_BYTES = 1024, 32 << 10, 4 << 30
_INTERNAL_ERROR, _OUT_OF_MEMORY = 1, 8
_MOST_INLINE_BYTES, _MOST_UNFINISHED = 4096, 64
_Size = tuple[int, int, int]


def _error(cause: Exception) -> Any:
    code = _OUT_OF_MEMORY if isinstance(cause, MemoryError) else _INTERNAL_ERROR
    return SimpleNamespace(localizedDescription=lambda: str(cause), code=lambda: code)


class CompileOptions(Object):
    """Its defaults are those of a Python that was built with an old SDK."""

    fast_math, version = True, 1 << 16 | 2

    def setLanguageVersion_(self, version: int) -> None:
        self.version = version

    def setFastMathEnabled_(self, enabled: bool) -> None:
        self.fast_math = enabled


class Library(Object):
    """With one kernel in it, it serves as that function too."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def newFunctionWithName_(self, name: str) -> Library | None:
        return self if name == self.kernel.name else None


class Pipeline(Object):
    def __init__(self, device: Device, kernel: Kernel) -> None:
        self.device, self.kernel, self.signature = device, kernel, device.signature
        self.function = device.machine.load(kernel.binary, device.signature)

    def maxTotalThreadsPerThreadgroup(self) -> int:
        return self.kernel.most_threads


class Buffer(Object):
    def __init__(self, device: Device, block: Block) -> None:
        self.device, self.block = device, block

    def contents(self) -> Any:
        return SimpleNamespace(as_buffer=self._view)

    def _view(self, nbytes: int) -> memoryview:
        require(nbytes <= len(self.block.inside), "the host reaches past the end of a buffer")
        return self.block.inside[:nbytes].data


class _Encoder(Object):
    def __init__(self, commands: CommandBuffer) -> None:
        require(commands.encoder is None, "another encoder is still open")
        require(not commands.committed, "the command buffer has been committed")
        self.commands, commands.encoder = commands, self

    def _add(self, command: Callable[[], None], *resources: Buffer | Pipeline) -> None:
        require(self.commands.encoder is self, "the encoder has ended")
        device = self.commands.queue.device
        require(all(each.device is device for each in resources), "a resource is another GPU's")
        self.commands.work.append(command)

    def endEncoding(self) -> None:
        require(self.commands.encoder is self, "the encoder has ended")
        self.commands.encoder = None


class BlitEncoder(_Encoder):
    def copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(
        self, source: Buffer, start: int, target: Buffer, to: int, size: int
    ) -> None:
        require(not (start | to | size) % 4, "a blit is not of whole words")
        old, new = target.block.inside[to : to + size], source.block.inside[start : start + size]
        require(len(old) == len(new) == size, "a blit reaches past the end of a buffer")
        self._add(lambda: old.__setitem__(slice(None), new), source, target)


class ComputeEncoder(_Encoder):
    def __init__(self, commands: CommandBuffer) -> None:
        super().__init__(commands)
        self.bound: dict[int, Any] = {}
        self.local_bytes = 0

    def setComputePipelineState_(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    def setBuffer_offset_atIndex_(self, buffer: Buffer, offset: int, slot: int) -> None:
        require(slot < BUFFER_SLOTS and offset == 0, f"cannot bind slot {slot} at offset {offset}")
        self.bound[slot] = buffer

    def setBytes_length_atIndex_(self, data: bytes, length: int, slot: int) -> None:
        fits = slot < BUFFER_SLOTS and length <= min(len(data), _MOST_INLINE_BYTES)
        require(fits, f"cannot bind {length} bytes in slot {slot}")
        self.bound[slot] = data[:length]

    def setThreadgroupMemoryLength_atIndex_(self, length: int, slot: int) -> None:
        fits = slot == 0 and length % 16 == 0 and length <= _SHARED_BYTES
        require(fits, f"cannot have {length} bytes of threadgroup memory in slot {slot}")
        self.local_bytes = length

    def dispatchThreadgroups_threadsPerThreadgroup_(self, groups: _Size, threads: _Size) -> None:
        pipeline, signature = self.pipeline, self.pipeline.signature
        require(self.local_bytes >= signature.local_bytes, "threadgroup memory is too small")
        buffers = [self.bound.get(slot) for slot in range(len(signature.buffers))]
        words = self.bound.get(len(buffers)) if signature.variables else b""
        bound = [each for each in buffers if isinstance(each, Buffer)]
        require(bound == buffers and isinstance(words, bytes), "an argument is not bound")
        blocks, scalars = [each.block for each in bound], scalars_from(words or b"", signature)
        expected = (signature.groups_for(scalars), 1, 1), (signature.threads, 1, 1)
        require((groups, threads) == expected and groups[0], f"cannot launch {groups} × {threads}")
        launch = pipeline.device.machine.launch
        self._add(lambda: launch(pipeline.function, blocks, scalars), pipeline, *bound)


class CommandBuffer(Object):
    def __init__(self, queue: CommandQueue) -> None:
        self.queue, self.committed, self.times = queue, False, (0.0, 0.0)
        self.encoder: _Encoder | None = None
        self.work: list[Callable[[], None]] = []
        self.failure: Any = None

    @pooled
    def computeCommandEncoder(self) -> ComputeEncoder:
        return ComputeEncoder(self)

    @pooled
    def blitCommandEncoder(self) -> BlitEncoder:
        return BlitEncoder(self)

    @pooled
    def commit(self) -> None:
        require(self.encoder is None and not self.committed, "it is open, or committed already")
        self.committed = True
        self.queue.unfinished.append(self)
        self.queue.commits += 1

    @pooled
    def waitUntilCompleted(self) -> None:
        require(self.committed, "the wait is for a command buffer that was never committed")
        while self in self.queue.unfinished:
            self.queue.unfinished.popleft()._run()

    def _run(self) -> None:
        start = time.perf_counter()
        try:
            for command in self.work:
                command()
        except (DeviceError, MemoryError) as error:
            self.failure = _error(error)
        self.work, self.times = [], (start, time.perf_counter())

    def error(self) -> Any:
        return self.failure

    def GPUStartTime(self) -> float:
        return self.times[0]

    def GPUEndTime(self) -> float:
        return self.times[1]


class CommandQueue(Object):
    def __init__(self, device: Device) -> None:
        self.device, self.commits = device, 0
        self.unfinished: deque[CommandBuffer] = deque()

    @pooled
    def commandBuffer(self) -> CommandBuffer:
        require(len(self.unfinished) < _MOST_UNFINISHED, "the queue is full")
        return CommandBuffer(self)


class Device(Object):
    signature: Signature
    """That of the next pipeline, which a real one learns from its function."""
    precompiled = b""
    """The next library's binary, if it is known: this serves as macOS's cache."""

    def __init__(self, apple_silicon: bool) -> None:
        self.apple_silicon = apple_silicon
        limits = _MOST_THREADS, _SHARED_BYTES, _MEMORY_BYTES
        self.machine = SimulatedRuntime(target_for(apple_silicon, 1, *limits))

    def name(self) -> str:
        return f"A stand-in on the host for {'Apple silicon' if self.apple_silicon else 'others'}"

    def supportsFamily_(self, family: int) -> bool:
        return self.apple_silicon and family == _APPLE7

    def recommendedMaxWorkingSetSize(self) -> int:
        return 2 * _MEMORY_BYTES

    def maxBufferLength(self) -> int:
        return _MEMORY_BYTES

    def maxThreadgroupMemoryLength(self) -> int:
        return _SHARED_BYTES

    def maxThreadsPerThreadgroup(self) -> Any:
        return SimpleNamespace(width=_MOST_THREADS, height=_MOST_THREADS, depth=_MOST_THREADS)

    def newCommandQueue(self) -> CommandQueue:
        self.queue = CommandQueue(self)
        return self.queue

    @pooled
    def newBufferWithLength_options_(self, nbytes: int, options: int) -> Buffer:
        require(0 < nbytes <= _MEMORY_BYTES, f"a buffer cannot have {nbytes} bytes")
        require(options == _SHARED_STORAGE, "the host cannot read this buffer")
        return Buffer(self, GuardedAllocator().allocate(nbytes))

    @pooled
    def newLibraryWithSource_options_error_(
        self, text: str, options: CompileOptions, _: None
    ) -> tuple[Library | None, Any]:
        require(not options.fast_math, "fast maths would lose NaNs and infinities")
        require(options.version == _METAL_3, "the simulator has only version 3.0 of the language")
        try:
            return Library(compile_kernel(text, self.precompiled)), None
        except CompileError as error:
            return None, _error(error)

    @pooled
    def newComputePipelineStateWithFunction_error_(
        self, function: Library, _: None
    ) -> tuple[Pipeline | None, Any]:
        try:
            return Pipeline(self, function.kernel), None
        except DeviceError as error:
            return None, _error(error)


def modules() -> tuple[Any, Any]:
    """Stand-ins for PyObjC's `Metal` and `objc`."""
    metal = SimpleNamespace(
        MTLCopyAllDevices=lambda: [Device(apple_silicon=True), Device(apple_silicon=False)],
        MTLCommandBufferErrorOutOfMemory=_OUT_OF_MEMORY,
        MTLCompileOptions=SimpleNamespace(new=CompileOptions),
        MTLGPUFamilyApple7=_APPLE7,
        MTLLanguageVersion3_0=_METAL_3,
        MTLResourceStorageModeShared=_SHARED_STORAGE,
    )
    return metal, SimpleNamespace(autorelease_pool=autorelease_pool)
