"""Runs a GPU backend's unchanged kernel text on the host.

The backend gives headers that define its language's built-ins by way of `simulator.h`, and returns
a `Simulator` from its `loomgrad_simulator` hook. To test its own runtime too, it builds a
stand-in for the vendor's library from the parts that `Simulator` is made of.
"""

from __future__ import annotations

from loomgrad.backend import Allocator, Compiler, DeviceInfo, Runtime, Target, hookimpl
from loomgrad_conformance.simulator.compiler import (
    ClangCompiler,
    Dialect,
    find_clang,
    shared_library,
)
from loomgrad_conformance.simulator.runtime import (
    Block,
    Function,
    GuardedAllocator,
    Launch,
    SimulatedRuntime,
    scalars_from,
)

__all__ = [
    "Block",
    "ClangCompiler",
    "Dialect",
    "Function",
    "GuardedAllocator",
    "Launch",
    "SimulatedRuntime",
    "Simulator",
    "find_clang",
    "scalars_from",
    "shared_library",
]


class Simulator:
    """A plugin with two devices like `target`. The backend keeps its other hooks."""

    def __init__(self, target: Target, dialect: Dialect) -> None:
        self.target, self.dialect = target, dialect

    @hookimpl
    def loomgrad_devices(self) -> list[DeviceInfo]:
        find_clang()
        return [DeviceInfo(f"{self.target.arch}, simulated on the host", simulated=True)] * 2

    @hookimpl
    def loomgrad_target(self) -> Target:
        return self.target

    @hookimpl
    def loomgrad_compiler(self) -> Compiler:
        return ClangCompiler(self.dialect)

    @hookimpl
    def loomgrad_allocator(self) -> Allocator:
        return GuardedAllocator()

    @hookimpl
    def loomgrad_runtime(self) -> Runtime:
        return SimulatedRuntime(self.target)
