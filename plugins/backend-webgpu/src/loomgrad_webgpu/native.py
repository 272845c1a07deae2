"""Calls to wgpu's C library, for what its Python package lacks or does slowly."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from wgpu.backends.wgpu_native._api import GPUShaderModule, ffi, lib, libf


class Dispatch(NamedTuple):
    pipeline: Any
    bind_group: Any
    grid: tuple[int, int] = (1, 1)


def trusted_module(device: Any, text: str) -> Any:
    """A shader without the bounds checks and loop counters that wgpu adds for a web page's sake."""
    code = ffi.new("char[]", encoded := text.encode())
    source = ffi.new("WGPUShaderSourceWGSL *", {"code": [code, len(encoded)]})
    source.chain.sType = lib.WGPUSType_ShaderSourceWGSL
    descriptor = ffi.new("WGPUShaderModuleDescriptor *", [ffi.addressof(source.chain)])
    handle = libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, 0)
    return GPUShaderModule("", handle, device)


def submit(device: Any, dispatches: Iterable[Dispatch]) -> None:
    """Runs them in order, as one command buffer.

    Only calls through `libf` raise errors. An encoder keeps its first error until it is finished.
    """
    encoder = lib.wgpuDeviceCreateCommandEncoder(device._internal, ffi.NULL)
    compute, current = lib.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL), None
    try:
        for pipeline, bind_group, grid in dispatches:
            if pipeline is not current:
                lib.wgpuComputePassEncoderSetPipeline(compute, (current := pipeline)._internal)
            lib.wgpuComputePassEncoderSetBindGroup(compute, 0, bind_group._internal, 0, ffi.NULL)
            lib.wgpuComputePassEncoderDispatchWorkgroups(compute, *grid, 1)
        libf.wgpuComputePassEncoderEnd(compute)
        commands = libf.wgpuCommandEncoderFinish(encoder, ffi.NULL)
        try:
            libf.wgpuQueueSubmit(device.queue._internal, 1, [commands])
        finally:
            lib.wgpuCommandBufferRelease(commands)
    finally:
        lib.wgpuComputePassEncoderRelease(compute)
        lib.wgpuCommandEncoderRelease(encoder)
