"""The AMD backend: HIP C++ through hipRTC, run by the HIP runtime.

Looking for devices imports this module everywhere, so each hook imports only what it needs.
"""

from __future__ import annotations

import importlib.util
import os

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

API_VERSION = 2

_DRIVER = "/dev/kfd"
_WSL_DRIVER = "/dev/dxg"


@hookimpl
def loomgrad_devices() -> list[DeviceInfo]:
    node = next(filter(os.path.exists, (_DRIVER, _WSL_DRIVER)), None)  # quicker than loading ROCm
    if node is None:
        raise DeviceError(f"there is no AMD GPU driver ({_DRIVER} and {_WSL_DRIVER} do not exist)")
    if not os.access(node, os.R_OK | os.W_OK):
        raise DeviceError(f"this user may not open {node}: join the group that owns it")
    if node == _WSL_DRIVER:
        os.environ.setdefault("HSA_ENABLE_DXG_DETECTION", "1")  # or ROCm does not load librocdxg
    if importlib.util.find_spec("rocm") is None:
        raise DeviceError("hip-python is not installed: it exists only for x86-64 Linux")
    from loomgrad_amd.driver import devices

    return devices()


@hookimpl
def loomgrad_target(index: int) -> Target:
    from loomgrad_amd.driver import target_of

    return target_of(index)


@hookimpl
def loomgrad_renderer() -> Renderer:
    from loomgrad_amd.renderer import HIPRenderer

    return HIPRenderer()


@hookimpl
def loomgrad_compiler(target: Target) -> Compiler:
    from loomgrad_amd.compiler import HIPRTCCompiler

    return HIPRTCCompiler(target.arch)


@hookimpl
def loomgrad_allocator(index: int) -> Allocator:
    from loomgrad_amd.allocator import HIPAllocator
    from loomgrad_amd.driver import context_of

    return HIPAllocator(context_of(index))


@hookimpl
def loomgrad_runtime(index: int) -> Runtime:
    from loomgrad_amd.driver import context_of
    from loomgrad_amd.runtime import HIPRuntime

    return HIPRuntime(context_of(index))


@hookimpl
def loomgrad_simulator() -> object:
    from loomgrad_amd.simulator import Simulator

    return Simulator()
