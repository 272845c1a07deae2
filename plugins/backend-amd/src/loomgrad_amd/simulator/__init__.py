"""Four AMD GPUs on the host, which run the same kernel text through the same runtime code."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from loomgrad.backend import Compiler, DeviceInfo, Runtime, Signature, Target, hookimpl
from loomgrad_amd.compiler import HEADER
from loomgrad_amd.driver import context_of, devices
from loomgrad_amd.runtime import Function, HIPRuntime
from loomgrad_amd.simulator.library import install
from loomgrad_amd.simulator.stand_in import StandIn
from loomgrad_conformance.simulator import ClangCompiler, Dialect

_BUILTINS = Path(__file__).with_name("builtins.h")


def host_compiler(target: Target) -> Compiler:
    chip = target.arch.partition(":")[0].removeprefix("gfx")
    flags = "-xc++", f"-DCHIP=0x{chip}", "-include", _BUILTINS.name
    return ClangCompiler(Dialect((_BUILTINS, HEADER), r"^(loom_\w*)\(", flags))


class _Runtime(HIPRuntime):
    stand_in: StandIn

    def load(self, binary: bytes, signature: Signature) -> Function:
        self.stand_in.image = binary, signature  # a real code object describes its arguments
        return super().load(binary, signature)


class Simulator:
    """The targets and the allocator stay the backend's, and are served by the stand-in library."""

    def __init__(self) -> None:
        self.stand_in = StandIn()
        install(self.stand_in)

    @hookimpl
    def loomgrad_devices(self) -> list[DeviceInfo]:
        return [dataclasses.replace(each, priority=None, simulated=True) for each in devices()]

    @hookimpl
    def loomgrad_compiler(self, target: Target) -> Compiler:
        return host_compiler(target)

    @hookimpl
    def loomgrad_runtime(self, index: int) -> Runtime:
        runtime = _Runtime(context_of(index))
        runtime.stand_in = self.stand_in
        return runtime
