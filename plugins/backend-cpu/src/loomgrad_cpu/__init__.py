"""The CPU backend: LLVM IR with explicit vectors, run on a native thread pool."""

from __future__ import annotations

from collections.abc import Iterable

from loomgrad.backend import (
    Allocator,
    Compiler,
    DeviceInfo,
    Kernel,
    PatternMatcher,
    Proposal,
    Renderer,
    Runtime,
    Target,
    hookimpl,
)
from loomgrad_cpu.allocator import HostAllocator
from loomgrad_cpu.compiler import LLVMCompiler
from loomgrad_cpu.doubles import double_rules
from loomgrad_cpu.kernels import propose
from loomgrad_cpu.renderer import LLVMRenderer
from loomgrad_cpu.runtime import HostRuntime
from loomgrad_cpu.target import Processor, host_processor, target_for, thread_count

API_VERSION = 2


@hookimpl
def loomgrad_devices() -> list[DeviceInfo]:
    processor = host_processor()
    description = f"{processor.cpu}, {processor.simd}, {thread_count()} threads"
    return [DeviceInfo(description, priority=10, partitions=64)]


@hookimpl
def loomgrad_target() -> Target:
    return target_for(host_processor(), thread_count())


@hookimpl
def loomgrad_renderer(target: Target) -> Renderer:
    return LLVMRenderer(Processor.of(target))


@hookimpl
def loomgrad_compiler(target: Target) -> Compiler:
    return LLVMCompiler(Processor.of(target))


@hookimpl
def loomgrad_allocator() -> Allocator:
    return HostAllocator()


@hookimpl
def loomgrad_runtime() -> Runtime:
    return HostRuntime()


@hookimpl
def loomgrad_propose(kernel: Kernel, target: Target) -> Iterable[Proposal]:
    return propose(kernel, target)


@hookimpl
def loomgrad_rewrites(stage: str) -> PatternMatcher | None:
    return double_rules if stage == "program" else None
