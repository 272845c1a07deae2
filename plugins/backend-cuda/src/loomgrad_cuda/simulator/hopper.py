"""What the simulator needs beyond hopper.cuh to run the wgmma kernels."""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Sequence

from loomgrad.backend import Compiler, DeviceError, Runtime, Scalar, hookimpl
from loomgrad_conformance.simulator import (
    Block,
    ClangCompiler,
    Function,
    Launch,
    SimulatedRuntime,
    Simulator,
)
from loomgrad_cuda.hopper.extras import View, formulas_for

_BLOCK_BYTES = 228 << 10  # as in hopper.cuh
_WGMMA = re.compile(r"asm volatile\(.*?m64n(\d+)k16\.f32\.(b?)f16.*?adds, 1, 1, (.*?);.*?\);", re.S)


class _Compiler(ClangCompiler):
    def compile(self, text: str) -> bytes:
        call = r"simulated_wgmma<\2float16>(accumulators, a, b, adds, \1, \3);"
        text, count = _WGMMA.subn(call, text)
        if not count:
            return super().compile(text)
        optimizing = ClangCompiler(self.dialect)
        optimizing.flags += ("-O1",)  # here that saves more time than it takes
        cluster = 2 if "CLUSTER = 2" in text else 1
        return optimizing.compile(f"{text}const unsigned simulator_cluster = {cluster};\n")


class _Runtime(SimulatedRuntime):
    def prepare(
        self, function: Function, buffers: Sequence[Block], scalars: Sequence[Scalar]
    ) -> Launch:
        launch, signature = super().prepare(function, buffers, scalars), function.signature
        if signature.extra is None:
            return launch
        sizes, views = signature.extra.at(formulas_for(signature)(scalars))
        blocks = (buffers[signature.buffers.index(each.buffer)] for each in signature.extra.maps)
        words = b"".join([struct.pack(f"<{len(sizes)}q", *sizes), *map(_packed, views, blocks)])
        cluster = ctypes.c_uint.in_dll(function.library, "simulator_cluster").value
        if launch.groups % cluster:
            raise DeviceError(f"{signature.name} has {launch.groups} blocks in clusters of 2")
        ctypes.c_uint.in_dll(function.library, "simulator_blocks").value = launch.groups
        local_bytes = launch.local_bytes + (cluster - 1) * _BLOCK_BYTES
        return Launch(launch.groups // cluster, launch.threads * cluster, local_bytes, words)


def _packed(view: View, block: Block) -> bytes:
    """Refuses what the driver would, and a map that reaches past its buffer."""
    start, sizes, strides, box, steps = view._replace(strides=(2, *view.strides))
    end = start + 2 + sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))
    is_aligned = all(each % 16 == 0 for each in (start, *view.strides))
    if not is_aligned or min(sizes) < 1 or box[0] != 64 or max(box) > 256 or max(steps) > 8:
        raise DeviceError(f"no tensor map can be encoded for {view}")
    if start < 0 or end > len(block.inside):
        raise DeviceError(f"{view} is outside its buffer of {len(block.inside)} bytes")
    return struct.pack("<21q", block.address + start, *sizes, *strides, *box, *steps)


class HopperSimulator(Simulator):
    @hookimpl
    def loomgrad_compiler(self) -> Compiler:
        return _Compiler(self.dialect)

    @hookimpl
    def loomgrad_runtime(self) -> Runtime:
        return _Runtime(self.target)
