"""The Metal backend: the Metal Shading Language, compiled and run by macOS through PyObjC.

Looking for devices imports this module everywhere, so each hook imports only what it needs.
"""

from __future__ import annotations

import functools
import importlib
import sys
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from loomgrad_metal.driver import Driver

API_VERSION = 2


@functools.cache
def _driver() -> Driver:
    if (platform := sys.platform) != "darwin":
        raise DeviceError(f"Metal needs macOS, and this is {platform}")
    from loomgrad_metal.driver import Driver

    return Driver(importlib.import_module("Metal"), importlib.import_module("objc"))


@hookimpl
def loomgrad_devices() -> list[DeviceInfo]:
    return _driver().devices()


@hookimpl
def loomgrad_target(index: int) -> Target:
    return _driver().target_of(index)


@hookimpl
def loomgrad_renderer() -> Renderer:
    from loomgrad_metal.renderer import MetalRenderer

    return MetalRenderer()


@hookimpl
def loomgrad_compiler() -> Compiler:
    from loomgrad_metal.compiler import MetalCompiler

    return MetalCompiler()


@hookimpl
def loomgrad_allocator(index: int) -> Allocator:
    from loomgrad_metal.allocator import MetalAllocator

    return MetalAllocator(_driver().queue_of(index))


@hookimpl
def loomgrad_runtime(index: int) -> Runtime:
    from loomgrad_metal.runtime import MetalRuntime

    return MetalRuntime(_driver().queue_of(index))


@hookimpl
def loomgrad_simulator() -> object:
    from loomgrad_metal.simulator import Simulator

    return Simulator()
