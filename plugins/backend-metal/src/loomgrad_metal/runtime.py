"""Compiles functions on the device, and encodes their launches into its queue's batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set

from loomgrad.backend import (
    Call,
    CompileError,
    DeviceError,
    Graph,
    Runtime,
    Scalar,
    Signature,
    TrackedGraph,
    entry_name,
    scalar_packer,
)
from loomgrad_metal.allocator import Buffer
from loomgrad_metal.queue import Queue


class Function:
    """A compute pipeline, compiled from source. macOS keeps its own cache of those."""

    def __init__(self, queue: Queue, text: str, signature: Signature) -> None:
        gpu, driver, name = queue.gpu, queue.driver, signature.name
        driver.forks.check()
        with driver.autorelease_pool():
            options = driver.metal.MTLCompileOptions.new()
            options.setFastMathEnabled_(False)  # unlike setMathMode:, every macOS has it
            # The default is that of the SDK which Python was built with, and may be years old.
            options.setLanguageVersion_(driver.metal.MTLLanguageVersion3_0)
            library, error = gpu.newLibraryWithSource_options_error_(text, options, None)
            if library is None:
                raise CompileError(
                    f"Metal could not compile {name}: {error.localizedDescription()}"
                )
            if (entry := library.newFunctionWithName_(entry_name(name))) is None:
                raise CompileError(f"the text of {name} has no kernel named {entry_name(name)}")
            pipeline, error = gpu.newComputePipelineStateWithFunction_error_(entry, None)
            if pipeline is None:
                raise CompileError(f"Metal could not load {name}: {error.localizedDescription()}")
        # Metal would skip a larger launch in silence.
        if (most := pipeline.maxTotalThreadsPerThreadgroup()) < signature.threads:
            raise DeviceError(f"{name} needs {signature.threads} threads, but Metal allows {most}")
        self.pipeline, self.local_bytes = pipeline, signature.local_bytes
        self.groups_for, self.threads = signature.groups_for, (signature.threads, 1, 1)
        self.pack_scalars = scalar_packer(signature)
        self.written = [signature.buffers.index(each) for each in signature.written]


class MetalGraph(TrackedGraph):
    """Encodes the calls anew, and starts the last batch without waiting for it to fill."""

    def __init__(self, runtime: MetalRuntime, calls: Sequence[Call]) -> None:
        super().__init__(calls)
        self._runtime = runtime

    def launch(self, stale: Set[int]) -> None:
        for number, call in enumerate(self.calls):
            self._runtime.launch(call.function, *self.arguments(number))
        self._runtime.queue.commit()


class MetalRuntime(Runtime):
    loads_in_parallel = True

    def __init__(self, queue: Queue) -> None:
        self.queue = queue

    def load(self, binary: bytes, signature: Signature) -> Function:
        return Function(self.queue, binary.decode(), signature)

    def launch(
        self, function: Function, buffers: Sequence[Buffer], scalars: Sequence[Scalar]
    ) -> None:
        encoder = self.queue.encoder("compute")  # serial, so each launch sees the last one's stores
        if self.queue.failures:
            for buffer in buffers:  # those that it writes too, since it may write only a part
                self.queue.check_written_by(buffer.writer)
        for slot in function.written:
            buffers[slot].writer = self.queue.batch
        encoder.setComputePipelineState_(function.pipeline)
        for slot, buffer in enumerate(buffers):
            encoder.setBuffer_offset_atIndex_(buffer.memory, 0, slot)
            buffer.batch = self.queue.batch
        if words := function.pack_scalars(scalars):
            encoder.setBytes_length_atIndex_(words, len(words), len(buffers))
        if function.local_bytes:
            encoder.setThreadgroupMemoryLength_atIndex_(function.local_bytes, 0)
        groups = function.groups_for(scalars), 1, 1
        encoder.dispatchThreadgroups_threadsPerThreadgroup_(groups, function.threads)

    def synchronize(self) -> None:
        self.queue.synchronize()

    def time(self, work: Callable[[], object]) -> float:
        self.synchronize()
        before = self.queue.seconds
        work()
        self.synchronize()
        return self.queue.seconds - before

    def graph(self, calls: Sequence[Call]) -> Graph:
        return MetalGraph(self, calls)
