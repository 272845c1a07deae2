"""The CUDA backend: CUDA C++ through NVRTC, run by the driver.

Looking for devices imports this module everywhere, so each hook imports only what it needs.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable

from loomgrad.backend import (
    TC,
    Allocator,
    Compiler,
    Contraction,
    DeviceError,
    DeviceInfo,
    FlashAttention,
    Kernel,
    Proposal,
    Renderer,
    Runtime,
    Target,
    hookimpl,
)

API_VERSION = 2

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@hookimpl
def loomgrad_devices() -> list[DeviceInfo]:
    try:
        ctypes.CDLL(_DRIVER)  # far quicker than importing the bindings
    except OSError:
        raise DeviceError(f"there is no NVIDIA driver ({_DRIVER} cannot be loaded)") from None
    from loomgrad_cuda.driver import devices

    return devices()


@hookimpl
def loomgrad_target(index: int) -> Target:
    from loomgrad_cuda.driver import target_of

    return target_of(index)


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
    from loomgrad_cuda.allocator import CUDAAllocator
    from loomgrad_cuda.driver import context_of

    return CUDAAllocator(context_of(index))


@hookimpl
def loomgrad_runtime(index: int) -> Runtime:
    from loomgrad_cuda.driver import context_of
    from loomgrad_cuda.runtime import CUDARuntime

    return CUDARuntime(context_of(index))


@hookimpl
def loomgrad_propose(kernel: Kernel, target: Target) -> Iterable[Proposal]:
    if target.arch == "sm_90a" and TC.value:
        from loomgrad_cuda.hopper import flash_attention, gemm

        if isinstance(kernel, Contraction):
            return gemm.propose_gemm(kernel, target)
        if isinstance(kernel, FlashAttention):
            return flash_attention.propose_attention(kernel, target)
    return ()


@hookimpl
def loomgrad_simulator() -> object:
    from loomgrad_cuda.simulator import simulator

    return simulator()
