"""The OpenCL backend: OpenCL C, compiled and run by the device's driver through pyopencl.

Looking for devices imports this module everywhere, so each hook imports only what it needs.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from loomgrad.backend import Allocator, Compiler, DeviceInfo, Renderer, Runtime, Target, hookimpl
from loomgrad_opencl.priority import DISCRETE, may_have_gpu

if TYPE_CHECKING:
    from loomgrad_opencl.target import OpenCLTarget

API_VERSION = 2


@hookimpl
def loomgrad_highest_priority() -> int:
    return DISCRETE if may_have_gpu() else 0


@hookimpl
def loomgrad_devices() -> list[DeviceInfo]:
    from loomgrad_opencl.driver import devices

    return devices()


@hookimpl
def loomgrad_target(index: int) -> Target:
    from loomgrad_opencl.driver import queue_of
    from loomgrad_opencl.probes import target_of

    return target_of(queue_of(index))


@hookimpl
def loomgrad_renderer(target: OpenCLTarget) -> Renderer:
    from loomgrad_opencl.renderer import OpenCLRenderer

    return OpenCLRenderer(target)


@hookimpl
def loomgrad_compiler(target: OpenCLTarget) -> Compiler:
    from loomgrad_opencl.compiler import OpenCLCompiler

    return OpenCLCompiler(target)


@hookimpl
def loomgrad_allocator(index: int) -> Allocator:
    from loomgrad_opencl.allocator import OpenCLAllocator
    from loomgrad_opencl.driver import queue_of

    return OpenCLAllocator(queue_of(index))


@hookimpl
def loomgrad_runtime(index: int) -> Runtime:
    from loomgrad_opencl.driver import queue_of
    from loomgrad_opencl.runtime import OpenCLRuntime

    return OpenCLRuntime(queue_of(index))
