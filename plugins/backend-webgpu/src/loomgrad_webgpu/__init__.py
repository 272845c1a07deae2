"""The WebGPU backend: WGSL, run by wgpu on Vulkan, Metal or Direct3D 12.

Looking for devices imports this module everywhere, so each hook imports only what it needs.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from loomgrad.backend import Allocator, Compiler, DeviceInfo, Renderer, Runtime, Target, hookimpl

if TYPE_CHECKING:
    from loomgrad_webgpu.target import WebGPUTarget

API_VERSION = 2

# By kind of adapter. A vendor's own backend has 100, and the CPU backend 10.
PRIORITIES = {"DiscreteGPU": 50, "IntegratedGPU": 40, "Unknown": 2, "CPU": 1}
_GPU_NODES = ("dri/renderD*", "nvidiactl", "dxg", "mali*", "kgsl*")


@hookimpl
def loomgrad_highest_priority() -> int:
    """On Linux, a GPU has a node in /dev."""
    if sys.platform == "linux" and not any(any(Path("/dev").glob(each)) for each in _GPU_NODES):
        return PRIORITIES["Unknown"]
    return PRIORITIES["DiscreteGPU"]


@hookimpl
def loomgrad_devices() -> list[DeviceInfo]:
    from loomgrad_webgpu.driver import devices

    return devices()


@hookimpl
def loomgrad_target(index: int) -> Target:
    from loomgrad_webgpu.driver import context_of
    from loomgrad_webgpu.probes import target_of

    return target_of(context_of(index))


@hookimpl
def loomgrad_renderer(target: WebGPUTarget) -> Renderer:
    from loomgrad_webgpu.renderer import WGSLRenderer

    return WGSLRenderer(target)


@hookimpl
def loomgrad_compiler() -> Compiler:
    from loomgrad_webgpu.compiler import WGSLCompiler

    return WGSLCompiler()


@hookimpl
def loomgrad_allocator(index: int) -> Allocator:
    from loomgrad_webgpu.allocator import WebGPUAllocator
    from loomgrad_webgpu.driver import context_of

    return WebGPUAllocator(context_of(index))


@hookimpl
def loomgrad_runtime(index: int) -> Runtime:
    from loomgrad_webgpu.driver import context_of
    from loomgrad_webgpu.runtime import WebGPURuntime

    return WebGPURuntime(context_of(index))
