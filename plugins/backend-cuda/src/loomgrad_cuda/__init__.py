"""The CUDA backend: CUDA C++ through NVRTC, run by the driver.

Looking for devices imports this module everywhere, so each hook imports only what it needs.
"""

from __future__ import annotations

from loomgrad.backend import (
    Allocator,
    Compiler,
    DeviceError,
    DeviceInfo,
    Renderer,
    Runtime,
    Target,
    hookimpl,
)

API_VERSION = 1


@hookimpl
def loomgrad_devices() -> list[DeviceInfo]:
    raise DeviceError("the CUDA backend runs only on its simulator")


@hookimpl
def loomgrad_target(index: int) -> Target:
    raise DeviceError("the CUDA backend runs only on its simulator")


@hookimpl
def loomgrad_renderer() -> Renderer:
    from loomgrad_cuda.renderer import CUDARenderer

    return CUDARenderer()


@hookimpl
def loomgrad_compiler(target: Target) -> Compiler:
    from loomgrad_cuda.compiler import NVRTCCompiler

    return NVRTCCompiler(target.arch)


@hookimpl
def loomgrad_allocator(index: int) -> Allocator:
    raise DeviceError("the CUDA backend runs only on its simulator")


@hookimpl
def loomgrad_runtime(index: int) -> Runtime:
    raise DeviceError("the CUDA backend runs only on its simulator")


@hookimpl
def loomgrad_simulator() -> object:
    try:
        from loomgrad_cuda.simulator import simulator
    except ModuleNotFoundError as error:
        raise DeviceError(f"the simulator needs loomgrad-conformance ({error})") from error

    return simulator()
