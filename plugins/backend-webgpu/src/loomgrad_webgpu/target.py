"""The Target of an adapter."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from loomgrad.backend import REQUIRED_DTYPES, Ops, Target, dtypes

_CORES = {"DiscreteGPU": 64, "IntegratedGPU": 16}  # WebGPU does not tell, so these are typical
_METAL_BUFFERS = 31 - 2  # of Metal's slots, the uniform takes one and wgpu's table of sizes another


@dataclass(frozen=True)
class WebGPUTarget(Target):
    max_iterations: int | None = None
    """How often a thread may go round all its loops together, if the driver would stop it."""
    exact_division: bool = False
    """Whether the driver rounds quotients and square roots correctly, which WGSL does not ask."""
    has_int64: bool = False
    """Whether the adapter has 64-bit integers. If not, the renderer makes them of two words."""


def target_for(
    kind: str,
    limits: Mapping[str, int],
    *,
    on_metal: bool = False,
    int64: bool = False,
    subgroup_size: int = 1,
    max_iterations: int | None = None,
) -> WebGPUTarget:
    """`kind` is the adapter's type, and `limits` has WebGPU's names."""
    threads = min(
        limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"], 256
    )
    nbytes = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**31 - 1)
    local_bytes = limits["max-compute-workgroup-storage-size"]
    buffers = limits["max-storage-buffers-per-shader-stage"]
    return WebGPUTarget(
        "wgsl",
        native_dtypes=REQUIRED_DTYPES | {dtypes.int64, dtypes.uint64},
        # Even where there is an f16, the driver chooses how a cast to it rounds and overflows.
        emulated_dtypes=frozenset(dtype for dtype in dtypes.floats if dtype.is_narrow_float),
        native_functions=frozenset({Ops.SIN, Ops.COS, Ops.POW, Ops.FMOD}),  # in library.wgsl
        vector_bytes=16,
        vector_registers=64,
        max_threads=1 << threads.bit_length() - 1,
        subgroup_size=subgroup_size,
        local_bytes=local_bytes,
        cores=_CORES.get(kind, 4),
        cache_bytes=local_bytes,
        max_buffers=min(buffers, _METAL_BUFFERS if on_metal else 128),
        max_buffer_bytes=nbytes // 256 * 256,
        attention_width=128 if local_bytes >= 32 << 10 else 64,
        attention_queries=1 if subgroup_size >= 16 else 2,
        max_iterations=max_iterations,
        exact_division=kind == "CPU",
        has_int64=int64,
    )
