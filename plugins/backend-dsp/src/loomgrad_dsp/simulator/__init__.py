"""A Hexagon in `qemu-hexagon`, which runs the binaries that the backend's compiler makes."""

from __future__ import annotations

from functools import cached_property

from loomgrad.backend import Allocator, DeviceInfo, Runtime, hookimpl
from loomgrad_dsp.simulator.allocator import EmulatedAllocator
from loomgrad_dsp.simulator.emulator import Emulator, find_qemu
from loomgrad_dsp.simulator.runtime import EmulatedRuntime


class Simulator:
    """The target, the renderer and the compiler stay the backend's."""

    @cached_property
    def _allocator(self) -> EmulatedAllocator:
        return EmulatedAllocator(Emulator())

    @hookimpl
    def loomgrad_devices(self) -> list[DeviceInfo]:
        find_qemu()
        return [DeviceInfo("Hexagon V66 with HVX, simulated by QEMU", simulated=True)]

    @hookimpl
    def loomgrad_allocator(self) -> Allocator:
        return self._allocator

    @hookimpl
    def loomgrad_runtime(self) -> Runtime:
        return EmulatedRuntime(self._allocator)
