"""Two Mac GPUs on the host, which run the same kernel text through the same runtime code."""

from __future__ import annotations

import dataclasses

from loomgrad.backend import Allocator, Compiler, DeviceInfo, Runtime, Signature, Target, hookimpl
from loomgrad_conformance.simulator import find_clang
from loomgrad_metal.allocator import MetalAllocator
from loomgrad_metal.compiler import MetalCompiler
from loomgrad_metal.driver import Driver
from loomgrad_metal.runtime import Function, MetalRuntime
from loomgrad_metal.simulator.library import compile_kernel, host_compiler
from loomgrad_metal.simulator.stand_in import modules


class _Compiler(MetalCompiler):
    """Adds the host's binary to the source, so that the core caches it."""

    parallel = True

    @property
    def toolchain(self) -> str:
        return f"{super().toolchain} {host_compiler().toolchain}"

    def compile(self, text: str) -> bytes:
        source = super().compile(text)
        return source + b"\0" + compile_kernel(source.decode()).binary


class _Runtime(MetalRuntime):
    loads_in_parallel = False  # it has nothing to compile, and tells the device of one function

    def load(self, binary: bytes, signature: Signature) -> Function:
        source, _, self.queue.gpu.precompiled = binary.partition(b"\0")
        self.queue.gpu.signature = signature
        return super().load(source, signature)


class Simulator:
    """The backend's own objects, over a stand-in for the framework."""

    def __init__(self) -> None:
        self.driver = Driver(*modules())

    @hookimpl
    def loomgrad_devices(self) -> list[DeviceInfo]:
        find_clang()
        found = self.driver.devices()
        return [dataclasses.replace(each, priority=None, simulated=True) for each in found]

    @hookimpl
    def loomgrad_target(self, index: int) -> Target:
        return self.driver.target_of(index)

    @hookimpl
    def loomgrad_compiler(self) -> Compiler:
        return _Compiler()

    @hookimpl
    def loomgrad_allocator(self, index: int) -> Allocator:
        return MetalAllocator(self.driver.queue_of(index))

    @hookimpl
    def loomgrad_runtime(self, index: int) -> Runtime:
        return _Runtime(self.driver.queue_of(index))
